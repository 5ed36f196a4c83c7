"""Vehicle routing as a construction problem, and its default solver. A component is an edge."""

import math
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import materialise, set_item, update_if
from acojax.backend.reductions import count_true, sum_compensated
from acojax.colony.algorithm import Colony
from acojax.colony.annealing import Tempered, build_tempered_colony
from acojax.colony.ant import choose_uniformly
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.colony.state import ColonyState, Trails
from acojax.engine.iterative import Ants
from acojax.engine.random import Stream, derive_key
from acojax.formats.cvrplib import read_cvrp_instance
from acojax.padding import PaddedSize, get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    MAX_INT32_UNITS,
    Units,
    decode_block,
    decode_item,
    decode_tables,
    encode_table,
    find_decimal_scale,
    pad_table,
)
from acojax.problems.base import choose_cost_dtype, create_draft, publish_draft
from acojax.problems.cvrp.instance import (
    Instance,
    RoutingTables,
    build_fallback_routes,
    compute_arrivals,
    validate_instance,
)
from acojax.problems.cvrp.local_search import count_search_steps, improve_routes, perturb_routes
from acojax.pytrees import pytree
from acojax.validation import forward_options

_MAX_SIZE_WITHOUT_DRAFT = 500  # Nodes. A smaller instance is prepared quickly.
_MAX_SUMMED_EDGES = 40  # A sum of this many int32 lengths does not overflow.
_MAX_INT32_LENGTH = MAX_INT32_UNITS // _MAX_SUMMED_EDGES
_MAX_ROUNDED_LENGTH_RATIO = 16  # Of the maximum to the median, if lengths are rounded to int32.
_NEIGHBOUR_COUNT = 100
_CYCLE_ANTS_PER_NODE = 5000
_MAX_ANTS_TIMES_NODES = 10**9  # In the default budget.


@forward_options
def cvrp(
    coordinates: Any = None,
    *,
    demands: Any,
    capacity: Any,
    optimum: Any = None,
    warm_start: Any = None,
    **description: Any,
) -> "CVRP":
    """Create a capacitated vehicle routing problem.

    It minimises the total length of routes from a depot that visit every customer once. In each
    route, sum(demands) <= capacity and length + sum(service_time) <= max_length.

    Args:
        coordinates: [n, 2] or [n, 3], including the depot. Alternatively pass `latlon` or a
            non-negative `matrix`. Those, `metric` and `rounding` are as in `tsp`.
        demands: [n], with 0 at the depot.
        capacity: The capacity of each vehicle.
        optimum: A target cost. A run that reaches it stops and counts as solved.
        warm_start: Feasible initial routes.
        **description: The index of the `depot` (default 0); a route's `max_length` and the number
            of `vehicles` (both unlimited); `service_time`, one number or [n], which is no part of
            the cost (0); the problem's `name`; and `display`, [n, 2] coordinates for plots.

    Returns:
        A problem whose solutions are lists of routes, each a list of nodes without the depot.
    """
    instance = validate_instance(coordinates, demands=demands, capacity=capacity, **description)
    if instance.n > _MAX_SIZE_WITHOUT_DRAFT:
        draft = create_draft(CVRP, name=instance.name, n=instance.n)
        publish_draft("cvrp", lambda: draft.with_options(instance, optimum, warm_start))
    return _prepare_problem(instance, optimum).with_options(instance, optimum, warm_start)


@forward_options
def read_cvrp(path: str | PathLike[str], rounding: str | None = None, **options: Any) -> "CVRP":
    """Read a `cvrp` problem from a CVRPLIB file.

    Args:
        path: The .vrp file.
        rounding: How distances are rounded, as in `tsp`. By default the file's rule applies.
        **options: Arguments of `cvrp`, which override the file's.
    """
    return cvrp(**read_cvrp_instance(path, rounding) | options)


@forward_options
def rebuilding_colony(
    *, local_search: str = "ruin", temperature: Any = 3, **options: Any
) -> Colony:
    """Create the default solver for `cvrp`, in which each ant is one step of ruin and recreate.

    The step follows Christiaens and Vanden Berghe (2020). It is accepted with probability
    min(1, exp(-cost_increase / T)). `solve` lowers T to 0 in cycles of 5,000 ants per node, and the
    pheromones construct only the first solution of each later cycle.

    Args:
        local_search: The method whose steps the ants take. `cvrp` has only "ruin".
        temperature: The initial T, in units of the median distance to the nearest node.
        **options: `ants` (default max(2n, 1000)), `rho` (0.02), `alpha` (1), `beta` (2) and
            `candidates`, as in the other colonies.

    Returns:
        The algorithm, for `solve`, `run` or `sweep`.
    """
    return build_tempered_colony(
        Rebuilding, local_search=local_search, temperature=temperature, **options
    )


class PartialRoutes(NamedTuple):
    visits: Array
    visit_count: Array
    node: Array
    is_unserved: Array
    free_capacity: Array
    free_time: Any  # What remains of `max_length` in this route, or None.
    return_block: Any  # The block of `return_times` that this ant uses, or None.


@pytree
class CVRP(RoutingTables):
    """The problem that `cvrp` returns. Its fields are those of `RoutingTables`.

    A solution is a vector of visits: each route followed by a 0 for the depot, padded with 0.
    """

    local_searches = ("ruin",)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.n, self.n

    @property
    def steps(self) -> int:
        steps = 2 * (self.n - 1)
        return PaddedSize(steps, 2 * (self.n.size - 1)) if isinstance(self.n, PaddedSize) else steps

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        return self.exact.infeasibility_reason

    def begin(self, uniform: Array) -> PartialRoutes:
        zero, is_customer = jnp.int32(0), mask_padding(lax.iota(np.int32, self.n), [self.n]) > 0
        capacity, time = decode_tables((self.capacity, self.max_length))
        block = None
        if self.max_length is not None:
            block = choose_uniformly(len(self.return_times) // self.n, uniform)
        visits = jnp.zeros(self.steps, jnp.int32)
        return PartialRoutes(visits, zero, zero, is_customer, capacity, time, block)

    def row(self, partial: PartialRoutes) -> Array:
        return partial.node

    def allowed(self, partial: PartialRoutes) -> Array:
        can_visit = partial.is_unserved & (decode_tables(self.demands) <= partial.free_capacity)
        can_return = partial.node > 0
        if self.max_length is not None:
            times = self.compute_duration(self.get_lengths_from(partial.node))
            reserves = decode_block(self.return_times, partial.return_block, int(self.n))
            can_visit &= times + decode_tables(self.service_times) + reserves <= partial.free_time
            can_return &= times[0] <= partial.free_time
        return jnp.where(lax.iota(np.int32, self.n) == 0, can_return, can_visit)

    def extend(self, partial: PartialRoutes, column: Array) -> PartialRoutes:
        visits, visit_count, node, is_unserved, capacity, time, block = partial
        capacity = jnp.where(
            column == 0, decode_tables(self.capacity), capacity - decode_item(self.demands, column)
        )
        if self.max_length is not None:
            travel_time = self.compute_duration(self.get_length(node, column))
            time -= travel_time + decode_item(self.service_times, column)
            time = jnp.where(column == 0, decode_tables(self.max_length), time)
        is_unserved = set_item(is_unserved, column, np.False_)
        visits = set_item(visits, visit_count, column)
        return PartialRoutes(visits, visit_count + 1, column, is_unserved, capacity, time, block)

    def is_complete(self, partial: PartialRoutes) -> Array:
        is_served = count_true(partial.is_unserved) == 0
        return is_served if self.max_length is None else is_served & (partial.node == 0)

    def finish(self, partial: PartialRoutes) -> Array:
        return partial.visits

    def components(self, solution: Array) -> tuple[Array, Array]:
        origins = jnp.roll(solution, 1)
        return origins, jnp.where(origins == solution, -1, solution)

    def cost(self, solution: Array) -> Array:
        origins = jnp.roll(solution, 1)
        lengths = self.get_length(origins, solution)
        terms = lengths.astype(self.score_dtype)
        if self.missing_length is not None:
            is_missing = lengths == decode_tables(self.missing_length)
            terms = jnp.where(is_missing, decode_tables(self.penalty), terms)
        length = sum_compensated(materialise(terms))
        return length + self.compute_fleet_penalty(count_true((origins == 0) & (solution > 0)))

    def value(self, score: Array) -> Array:
        is_feasible = -score < decode_tables(self.penalty)
        return jnp.where(is_feasible, score * decode_tables(self.length_unit), -jnp.inf)

    def heuristic(self, row: Array) -> Array:
        lengths = self.get_lengths_from(row)
        inverses = 1 / (lengths.astype(jnp.float32) + self.neighbour_distance * np.float32(0.01))
        if self.missing_length is not None:
            inverses = jnp.where(lengths == decode_tables(self.missing_length), 0, inverses)
        return jnp.where(lax.iota(np.int32, self.n) == row, 0, mask_padding(inverses, [self.n]))

    def improve(self, solution: Array, search: Search) -> Array:
        return improve_routes(self, solution, search.key)

    def search_work(self, method: str) -> int:
        return int(count_search_steps(self.n)) * (30 + self.n // 2)

    def pad(self) -> Self:
        """Add customers that count as served. The local search has them in route 0."""
        n = pad_size(self.n, is_fine=True)
        return_times = self.return_times
        if return_times is not None:
            block_count = len(return_times) // self.n
            return_times = pad_table(return_times, (block_count, n), (block_count, self.n))
        return self.with_padded_fields(
            n=n,
            lengths=pad_table(self.lengths, (n, n), self.shape),
            transposed_lengths=pad_table(self.transposed_lengths, (n, n), self.shape),
            demands=pad_table(self.demands, (n,)),
            service_times=pad_table(self.service_times, (n,)),
            return_times=return_times,
            neighbours=pad_array(self.neighbours, (n, min(n - 1, _NEIGHBOUR_COUNT))),
            insertion_ranks=pad_array(self.insertion_ranks, (len(self.insertion_ranks), n)),
        )

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [2 * (pad_size(self.n, is_fine=True) - 1)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.steps]

    def recommended(self, **settings: Any) -> Any:
        if settings.get("local_search", "ruin") is None:
            return max_min_ant_system(**settings)
        return rebuilding_colony(**settings)

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray]:
        return lambda: self.to_search_form(build_fallback_routes(self.exact)).astype(np.int32)

    def merge_solutions(self, solution: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the one with fewer excess routes and missing arcs, and then the shorter one."""

        def compute_sort_key(visits: np.ndarray) -> tuple[Any, ...]:
            if self.is_dead_end(visits):
                return np.inf, 0
            origins = np.roll(visits, 1)
            route_count = np.count_nonzero((origins == 0) & (visits > 0))
            lengths = np.asarray(self.lengths)[origins * self.n + visits]
            violation_count = max(int(route_count) - int(self.vehicles or self.n), 0)
            if self.missing_length is not None:
                violation_count += int((lengths == np.asarray(self.missing_length)).sum())
            return violation_count, math.fsum(lengths.tolist())

        return min(other, solution, key=compute_sort_key)

    def user_form(self, solution: np.ndarray) -> list[list[int]] | None:
        if self.is_dead_end(solution):
            return None
        nodes = _get_node_order(self.exact)
        routes = np.split(solution, np.flatnonzero(solution == 0) + 1)
        return [nodes[route[:-1]].tolist() for route in routes if len(route) > 1]

    def to_search_form(self, solution: Any) -> np.ndarray:
        nodes = [node for route in solution if len(route) for node in (*route, self.exact.depot)]
        visits = _get_node_order(self.exact)[np.array(nodes, int)]
        return np.pad(visits, (0, self.steps - len(visits)))


@pytree
class Rebuilding(Tempered):
    """The construction of `rebuilding_colony`."""

    supports_padding = True

    def get_problem_class(self) -> tuple[type, str]:
        return CVRP, "cvrp"

    def get_default_ant_count(self, problem: Any) -> int:
        # With fewer than 2n ants, the pheromone update would dominate an iteration's time.
        return max(super().get_default_ant_count(problem), 2 * problem.n)

    def get_cycle_length(self, problem: Any) -> float:
        return _CYCLE_ANTS_PER_NODE * problem.n / get_size(self.ants)

    def get_default_iterations(self, problem: Any) -> int:
        total_ants = min(_CYCLE_ANTS_PER_NODE * problem.n, _MAX_ANTS_TIMES_NODES // problem.n)
        return -(-total_ants // self.ants)

    def build(
        self, problem: CVRP, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        key = derive_key(state.key, state.t, Stream.SEARCH)

        def run_ants(visits: Array) -> Array:
            return perturb_routes(problem, visits, key, get_size(self.ants), self.temperature)

        solution, _ = self.get_current_solution(problem, state, sequential)
        solution = update_if(~problem.is_dead_end(solution), run_ants, solution, sequential)
        return state.trails, Ants(solution[None], -problem.score(solution)[None])


class _ScaledLengths(NamedTuple):
    """Lengths and times multiplied by `scale`, with 0 for a missing arc."""

    scale: float
    lengths: np.ndarray
    service_times: np.ndarray
    max_length: Any = None


def _prepare_problem(instance: Instance, optimum: Any) -> CVRP:
    nodes, max_length = _get_node_order(instance), instance.max_length
    matrix, service_times = instance.matrix[np.ix_(nodes, nodes)], instance.service_time[nodes]
    is_missing = np.isinf(matrix)
    matrix[is_missing] = 0
    if max_length is not None and max_length >= instance.n * matrix.max() + service_times.sum():
        max_length = None
    if max_length:
        np.minimum(matrix, 2 * max_length, out=matrix)
    load_units = Units.from_amounts(instance.demands, instance.capacity)
    cost_dtype = choose_cost_dtype([matrix], _bound_total_length(matrix), optimum)
    if is_missing.any() or load_units.dtype == np.int64:
        cost_dtype = np.float64
    if max_length is None:
        scaled = _convert_costs(matrix, cost_dtype, is_missing.any())
    else:
        scaled = _convert_times(matrix, service_times, max_length, is_missing.any())
    scale, lengths, service_times, max_length = scaled
    if lengths.itemsize == 8:
        cost_dtype = np.float64

    penalty = 2 * _bound_total_length(lengths) + 1 if lengths.any() else 1
    return_times = None if max_length is None else encode_table(_compute_return_times(scaled))
    longest = _MAX_INT32_LENGTH if lengths.dtype == np.int32 else lengths.max() or 1
    neighbour_distances = lengths.min(axis=1, where=lengths > 0, initial=longest)
    missing_length = None
    if is_missing.any():
        length = 2 * penalty
        if max_length is not None:
            length = 8 << (int(max(longest, max_length)) - 1).bit_length()
        lengths[is_missing], missing_length = length, encode_table(length, lengths.dtype)
    demands = load_units.convert_amounts(instance.demands[nodes])
    is_symmetric, round_trips = bool((lengths == lengths.T).all()), (lengths + lengths.T)[:, 1:]
    np.fill_diagonal(round_trips[1:], -1)
    depot_trips = lengths[0] + lengths[:, 0]
    ranks = [np.argsort(np.argsort(keys)) for keys in (demands, depot_trips, -depot_trips)]
    return CVRP(
        name=instance.name,
        n=instance.n,
        symmetric=is_symmetric,
        lengths=encode_table(lengths.ravel()),
        transposed_lengths=encode_table(lengths.ravel() if is_symmetric else lengths.T.ravel()),
        length_unit=encode_table(1 / scale, cost_dtype),
        neighbour_distance=np.float32(np.median(neighbour_distances)),
        demands=encode_table(demands),
        capacity=encode_table(load_units.convert_limit(instance.capacity)),
        service_times=encode_table(service_times),
        max_length=None if max_length is None else encode_table(max_length),
        return_times=return_times,
        vehicles=None if instance.vehicles is None else np.int32(instance.vehicles),
        penalty=encode_table(penalty, cost_dtype),
        neighbours=np.array([np.argsort(x)[:_NEIGHBOUR_COUNT] + 1 for x in round_trips], np.int32),
        insertion_ranks=np.array(ranks, np.int32),
        missing_length=missing_length,
    )


def _get_node_order(instance: Instance) -> np.ndarray:
    """Return the permutation that swaps the depot with node 0. It is its own inverse."""
    nodes = np.arange(instance.n)
    nodes[[0, instance.depot]] = instance.depot, 0
    return nodes


def _bound_total_length(lengths: np.ndarray) -> float:
    return lengths.max(axis=1).sum(dtype=float) + lengths[0].sum(dtype=float)


def _convert_costs(matrix: np.ndarray, cost_dtype: Any, has_missing_arcs: bool) -> _ScaledLengths:
    """Without a `max_length`, use int32 if that is as precise as `cost_dtype`, else float64."""
    longest, service_times = matrix.max(), np.zeros(len(matrix), np.int32)
    scale = find_decimal_scale(matrix, _MAX_INT32_LENGTH / longest if longest else 1)
    if scale and not has_missing_arcs:
        return _ScaledLengths(scale, Units(scale, np.int32).convert_amounts(matrix), service_times)
    if cost_dtype == np.float32 and longest <= _MAX_ROUNDED_LENGTH_RATIO * np.median(matrix):
        scale = _MAX_INT32_LENGTH / longest
        lengths = np.minimum(np.ceil(matrix * scale), _MAX_INT32_LENGTH).astype(np.int32)
        return _ScaledLengths(scale, lengths, service_times)
    scale = 2.0 ** -min(np.frexp(longest)[1], 0)  # The 1 added to the penalty must not dominate.
    return _ScaledLengths(scale, matrix * scale, service_times)


def _convert_times(
    matrix: np.ndarray, service_times: np.ndarray, max_length: float, has_missing_arcs: bool
) -> _ScaledLengths:
    """With a `max_length`, use integers, which add up without rounding."""
    max_amount = max(matrix.max(), max_length)
    max_sum = max(_MAX_SUMMED_EDGES * matrix.max(), max_length, 1e-300)
    max_int32_units = MAX_INT32_UNITS * max_amount / max_sum
    units = Units.from_amounts(np.append(matrix, service_times), max_amount, max_int32_units)
    if has_missing_arcs:
        units = units._replace(dtype=np.int64)
    lengths, service_times = units.convert_amounts(matrix), units.convert_amounts(service_times)
    return _ScaledLengths(units.scale, lengths, service_times, units.convert_limit(max_length))


def _compute_return_times(scaled: _ScaledLengths) -> np.ndarray:
    """Return the direct times to the depot, or two blocks of times if some node needs a detour.

    A detour's customers may already be served, so the first block relies on one only where it
    must. The second has all shortest paths, so that every feasible solution can be constructed.
    """
    _, lengths, service_times, max_length = scaled
    if not (is_too_far := lengths[0] + service_times + lengths[:, 0] > max_length).any():
        return lengths[:, 0].copy()
    shortest = compute_arrivals(lengths.T, service_times, 0)
    return np.append(np.where(is_too_far, shortest, lengths[:, 0]), shortest)
