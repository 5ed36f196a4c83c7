"""The quadratic assignment problem, with two local searches that swap pairs of facilities."""

import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module
from acojax.backend.primitives import gather, get_item, map_rows, materialise, set_item
from acojax.backend.reductions import (
    find_first_maximum,
    select_maximum,
    sum_fixed_order,
    tree_reduce,
)
from acojax.backend.value_ranges import MAX_EXACT_FLOAT32
from acojax.colony.ant import choose_uniformly
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, draw_uint32, to_uniform
from acojax.formats.qaplib import read_qap_instance
from acojax.limits import MAX_FACILITIES
from acojax.padding import get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    decode_items,
    decode_tables,
    encode_table,
    find_index_violation,
    is_integral,
    pad_table,
    sum_exactly,
)
from acojax.problems.arrays import (
    align_square,
    get_node_labels,
    reject_entries,
    validate_magnitude,
    validate_shape,
    validate_square,
)
from acojax.problems.base import BuiltinProblem, choose_cost_dtype
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options

_MAX_SMALL_SIZE = 16  # Facilities. Up to this size, the local search has the dtype of the cost.
_MIN_RESOLVED_GAIN = 2**8  # In float32 rounding errors of one facility's cost.
_MAX_SWAPS_PER_FACILITY = 10  # In a descent, which rounding could otherwise make cycle.
_TABU_STEPS_PER_FACILITY, _MAX_TABU_GAIN_UPDATES = 4, 10**8
_pad_size = partial(pad_size, min_step=4, is_fine=True)  # A swap's time is quadratic in the size.


def qap(
    flows: Any, distances: Any, *, name: str = "qap", optimum: Any = None, warm_start: Any = None
) -> "QAP":
    """Create a quadratic assignment problem, which assigns each facility i a location p[i].

        minimise sum_ij flows[i, j] * distances[p[i], p[j]] over permutations p

    The default solver is MAX-MIN Ant System with tabu search, after Stützle and Hoos (2000).

    Args:
        flows: [n, n], between facilities.
        distances: [n, n], between locations. Both may be asymmetric, with any diagonal and sign.
            No flow may cross a distance of `inf`, and `flows` must then be non-negative.
        name: The problem's label in results.
        optimum: A target cost. A run that reaches it stops and counts as solved.
        warm_start: [n], a feasible initial location for each facility.

    Returns:
        A problem whose solutions are the permutations p.
    """
    instance = validate_instance(flows, distances, name)
    return _prepare_problem(instance, optimum).with_options(instance, optimum, warm_start)


@forward_options
def read_qap(path: str | PathLike[str], **options: Any) -> "QAP":
    """Read a `qap` problem from a QAPLIB file.

    Args:
        path: The file.
        **options: Arguments of `qap`, which override the file's.
    """
    return qap(**read_qap_instance(path) | options)


@dataclass(frozen=True, eq=False)
class Instance:
    """The `HostInstance` of a quadratic assignment. A solution lists each facility's location."""

    flows: np.ndarray  # [n, n]
    distances: np.ndarray  # [n, n]
    name: str
    names: list[str] | None = None

    @property
    def n(self) -> int:
        return len(self.flows)

    def violation(self, solution: Any) -> str | None:
        if violation := find_index_violation(solution, self.n, "location", is_complete=True):
            return violation
        locations = np.asarray(solution, int)
        is_missing = np.isinf(self.distances)[np.ix_(locations, locations)] & (self.flows != 0)
        if not is_missing.any():
            return None
        origin, target = divmod(int(is_missing.argmax()), self.n)
        return f"the flow from facility {origin} to facility {target} needs a missing arc"

    def cost(self, solution: Any) -> float:
        if self.violation(solution):
            return math.inf
        locations = np.asarray(solution, int)
        has_flow = self.flows != 0
        factors = self.flows[has_flow], self.distances[np.ix_(locations, locations)][has_flow]
        if all(map(is_integral, factors)):  # A product may overflow int64 and round in float64.
            return sum(map(operator.mul, *(x.astype(np.int64).tolist() for x in factors)))
        return math.fsum(np.multiply(*factors).tolist())


def validate_instance(flows: Any, distances: Any, name: str = "qap") -> Instance:
    """Return the instance for the arguments of `qap`, or raise a `ValueError`."""
    names = get_node_labels(flows)
    flows = validate_square("flows", flows, "facilities", MAX_FACILITIES, absent=0)
    n = len(flows)
    distances = align_square("distances", distances)
    distances = validate_shape("distances", distances, (n, n), f"{n} by {n} like flows", np.inf)
    distances[np.diag(distances.diagonal() == np.inf)] = 0
    validate_magnitude("flows", flows, is_signed=True)
    validate_magnitude("distances", distances, is_signed=True, has_arcs=True)
    if np.isinf(distances).any():
        reject_entries("flows", flows, flows < 0, "at least 0, since distances has missing arcs")
    return Instance(flows, distances, str(name), names)


class PartialAssignment(NamedTuple):
    locations: Array
    is_free: Array  # [n]: 1.0 for each unassigned location.
    facility: Array  # The next to assign. Ants start at random, so that none always chooses first.


@pytree
class QAP(BuiltinProblem):
    """The problem that `qap` returns. Its pheromones are indexed by [facility, location]."""

    name: str = label()
    n: int = static()
    flows: Any
    distances: Any
    factor_pairs: Any  # (flows, distances) and their transposes; one pair if either is symmetric.
    interactions: Any  # `_compute_interactions` of the flows and of the distances.
    offset: Any = None  # With float64 costs, the constant that the tables omit from every cost.
    cutoff: Any = None  # With float64 costs, a cost this large implies a missing arc.
    optimum: Any = None
    warm_start: Any = None

    local_searches = ("2opt", "tabu")

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.n, self.n

    def begin(self, uniform: Array) -> PartialAssignment:
        first = choose_uniformly(get_size(self.n), uniform)
        is_free = mask_padding(jnp.ones(self.n, jnp.float32), [self.n])
        return PartialAssignment(jnp.zeros(self.n, jnp.int32), is_free, first)

    def row(self, partial: PartialAssignment) -> Array:
        return partial.facility

    def allowed(self, partial: PartialAssignment) -> Array:
        return partial.is_free

    def extend(self, partial: PartialAssignment, column: Array) -> PartialAssignment:
        locations, is_free, facility = partial
        next_facility = jnp.where(facility == get_size(self.n) - 1, 0, facility + 1)
        locations = set_item(locations, facility, column)
        return PartialAssignment(locations, set_item(is_free, column, np.float32(0)), next_facility)

    def finish(self, partial: PartialAssignment) -> Array:
        return partial.locations

    def components(self, solution: Array) -> tuple[Array, Array]:
        return lax.iota(np.int32, self.n), mask_padding(solution, [self.n], -1)

    def cost(self, solution: Array) -> Array:
        flows, distances = decode_tables(self.flows), self.distances.ravel()
        distances = decode_items(distances, solution[:, None] * len(solution) + solution[None])
        return sum_fixed_order(sum_fixed_order(flows * materialise(distances)))

    def value(self, score: Array) -> Array:
        if self.offset is None:
            return score
        is_feasible = -score < decode_tables(self.cutoff)
        return jnp.where(is_feasible, score - decode_tables(self.offset), -jnp.inf)

    def improve(self, solution: Array, search: Search) -> Array:
        if search.method == "tabu":
            return _run_tabu_search(decode_tables(self), solution, search.key)
        return _descend_steepest(decode_tables(self), solution)

    def search_work(self, method: str) -> int:
        tabu_steps = int(_count_tabu_steps(self.n)) if method == "tabu" else 0
        return (self.n + tabu_steps) * (10 + self.n**2 // 50)

    def pad(self) -> Self:
        """Add facilities without flows, which no ant assigns and no local search swaps."""
        n, names = _pad_size(self.n), ("flows", "distances", "factor_pairs", "interactions")
        tables = {name: pad_table(getattr(self, name), (n, n)) for name in names}
        return self.with_padded_fields(n=n, **tables)

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [_pad_size(self.n)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.n]

    def recommended(self, **settings: Any) -> Any:
        defaults: Any = {"local_search": "tabu", "rho": 0.2, "patience": 20, "normalised": True}
        defaults["ants"] = 5 if self.n <= 300 else 1  # Above that, one ant takes about a second.
        return max_min_ant_system(**defaults | settings)

    def build_initial_solution(self) -> np.ndarray:
        """Assign the facilities with the largest total flow to the most central locations."""
        tables = map(np.asarray, (self.flows, self.distances))
        flow_sums, distance_sums = (table.sum(axis=0) + table.sum(axis=1) for table in tables)
        return np.argsort(distance_sums)[np.argsort(np.argsort(-flow_sums))].astype(np.int32)


def _prepare_problem(instance: Instance, optimum: Any) -> QAP:
    flows, distances = instance.flows, instance.distances
    is_missing, offset, cutoff = np.isinf(distances), 0.0, np.inf
    distances = np.where(is_missing, 0, distances)
    cost_bound = np.sort(abs(flows), axis=None) @ np.sort(abs(distances), axis=None)
    dtype = search_dtype = choose_cost_dtype([flows, distances], cost_bound, optimum)
    if is_missing.any():
        dtype = search_dtype = np.float64
        cutoff = 2 * cost_bound or 1
        distances[is_missing] = 2 * cutoff / flows.min(where=flows > 0, initial=np.inf)
    elif dtype == np.float64:
        flows, distances, offset = _remove_offsets(flows, distances)
        if instance.n > _MAX_SMALL_SIZE and _can_resolve_gains_in_float32(flows, distances):
            search_dtype = np.float32

    factor_pairs = [(flows, distances), (flows.T, distances.T)]
    if (distances == distances.T).all():
        factor_pairs = [(flows + flows.T, distances)]
    elif (flows == flows.T).all():
        factor_pairs = [(flows, distances + distances.T)]
    return QAP(
        instance.name,
        instance.n,
        encode_table(flows, dtype),
        encode_table(distances, dtype),
        jax.tree.map(lambda table: encode_table(table, search_dtype), factor_pairs),
        [encode_table(_compute_interactions(table), search_dtype) for table in (flows, distances)],
        offset=encode_table(offset, dtype) if dtype == np.float64 else None,
        cutoff=encode_table(cutoff, dtype) if dtype == np.float64 else None,
    )


def _compute_interactions(table: np.ndarray) -> np.ndarray:
    """Return x[i, i] + x[j, j] - x[i, j] - x[j, i], which corrects a swap's gain for the pair."""
    return np.add.outer(table.diagonal(), table.diagonal()) - table - table.T


def _remove_offsets(flows: np.ndarray, distances: np.ndarray) -> tuple[Any, Any, float]:
    """Return both tables less any dominant off-diagonal offset, and the cost that is removed."""
    is_off_diagonal = ~np.eye(len(flows), dtype=bool)
    tables, shifts, sums = [], [], []
    for table in flows, distances:
        entries = table[is_off_diagonal]
        shift = entries.min() if abs(entries.min()) > 2 * np.ptp(entries) else 0.0
        tables.append(table - shift * is_off_diagonal)
        shifts.append(Fraction(shift))
        sums.append(Fraction(sum_exactly(entries - shift)))
    pair_count = int(is_off_diagonal.sum())
    offset = shifts[0] * sums[1] + shifts[1] * sums[0] + pair_count * shifts[0] * shifts[1]
    return tables[0], tables[1], float(offset)


def _can_resolve_gains_in_float32(flows: np.ndarray, distances: np.ndarray) -> bool:
    """Return whether, at a random assignment, few gains are as small as float32's rounding."""
    locations = np.random.default_rng(0).permutation(len(flows))
    distances = distances[np.ix_(locations, locations)]
    costs = flows @ distances.T + flows.T @ distances
    corrections = _compute_interactions(flows) * _compute_interactions(distances)
    gains = _compute_interactions(costs) - corrections
    gains, rounding = abs(gains[gains != 0]), abs(costs).max() / MAX_EXACT_FLOAT32
    return not len(gains) or bool(np.quantile(gains, 0.1) > _MIN_RESOLVED_GAIN * rounding)


class SwapTables(NamedTuple):
    """An assignment with the gain of every swap, updated in O(n^2). `problem` must be decoded."""

    locations: Array
    costs: Array  # [facility, location]: its cost there, with all facilities at `locations`.
    gains: Array  # [facility, facility]: the decrease of the cost by their swap.

    @staticmethod
    def from_locations(problem: QAP, locations: Array) -> "SwapTables":
        def add_facility(facility: Array, costs: Array) -> Array:
            location = get_item(locations, facility)
            rows = [(get_item(x, facility), get_item(y, location)) for x, y in problem.factor_pairs]
            return costs + _sum_outer_products(rows)

        n, dtype = problem.n, problem.interactions[0].dtype
        costs = lax.fori_loop(0, get_size(n), add_facility, jnp.zeros(problem.shape, dtype))
        compute_row = partial(_compute_gains, problem, locations, costs)
        gains = map_rows(compute_row, (lax.iota(np.int32, n),), sequential=True, row_count=n)
        return SwapTables(locations, costs, mask_padding(gains, [n], -jnp.inf))

    def apply_swap(self, problem: QAP, first: Array, second: Array) -> "SwapTables":
        facilities = lax.iota(np.int32, problem.n)
        old, new = get_item(self.locations, first), get_item(self.locations, second)
        locations = jnp.where(facilities == second, old, self.locations)
        locations = materialise(jnp.where(facilities == first, new, locations))
        deltas = materialise(
            [
                (get_item(x, first) - get_item(x, second), get_item(y, new) - get_item(y, old))
                for x, y in problem.factor_pairs
            ]
        )
        costs = materialise(self.costs + _sum_outer_products(deltas))
        # The gain of any other pair changes only by its terms with `first` and `second`.
        gains = self.gains
        for flow, distance in materialise([(x, gather(y, locations)) for x, y in deltas]):
            gains += (flow[:, None] - flow[None]) * (distance[:, None] - distance[None])
        rows = [(x, _compute_gains(problem, locations, costs, x)) for x in (first, second)]
        return SwapTables(locations, costs, _set_rows_and_columns(gains, rows))


def _descend_steepest(problem: QAP, locations: Array) -> Array:
    """Apply the best swap until none has a positive gain."""

    def apply_best_swap(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        tables, (_, first, second), swap_count = carry
        tables = tables.apply_swap(problem, first, second)
        return tables, _find_best_swap(tables.gains), swap_count + 1

    def should_continue(carry: tuple[Any, ...]) -> Array:
        _, (gain, _, _), swap_count = carry
        return (gain > 0) & (swap_count < _MAX_SWAPS_PER_FACILITY * get_size(problem.n))

    tables = SwapTables.from_locations(problem, locations)
    initial = tables, _find_best_swap(tables.gains), 0
    return lax.while_loop(should_continue, apply_best_swap, initial)[0].locations


def _run_tabu_search(problem: QAP, locations: Array, key: Array) -> Array:
    """Return the best assignment of a short robust tabu search (Taillard, 1991).

    A swap that returns both facilities to recent locations is tabu, unless it yields a new best.
    `move_expiry` [facility * n + location] and `swap_expiry` [facility, facility] hold the step at
    which a tabu ends. `excess` is the current cost minus the best.
    """
    n, size, facilities = len(locations), get_size(problem.n), lax.iota(np.int32, problem.n)
    steps, max_steps = _count_tabu_steps(size), _TABU_STEPS_PER_FACILITY * n
    random_bits, _ = draw_uint32(key, WideCounter.zero(), Stream.SEARCH, max_steps)
    tenures = (size * to_uniform(random_bits)).astype(jnp.int32) + 2

    def apply_best_swap(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        tables, move_expiry, swap_expiry, excess, best = carry
        is_allowed = (swap_expiry <= step) | (tables.gains > excess)
        allowed_gains = materialise(jnp.where(is_allowed, tables.gains, -jnp.inf))
        gain, *pair = materialise(_find_best_swap(allowed_gains))
        for facility in pair:
            index = facility * n + get_item(tables.locations, facility)
            move_expiry = set_item(move_expiry, index, step + get_item(tenures, step))
        tables = tables.apply_swap(problem, *pair)

        def compute_expiry(facility: Array) -> Array:
            location = get_item(tables.locations, facility)
            outgoing = gather(move_expiry, facility * n + tables.locations)
            return jnp.minimum(outgoing, gather(move_expiry, facilities * n + location))

        swap_expiry = _set_rows_and_columns(swap_expiry, [(x, compute_expiry(x)) for x in pair])
        excess -= jnp.where(gain > -jnp.inf, gain, 0)  # If all swaps are tabu, none was applied.
        best = jnp.where(excess < 0, tables.locations, best)
        return tables, move_expiry, swap_expiry, jnp.maximum(excess, 0), best

    zeros = jnp.zeros((n, n), jnp.int32)
    tables = SwapTables.from_locations(problem, locations)
    initial = tables, zeros.ravel(), zeros, jnp.zeros((), tables.gains.dtype), locations
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), apply_best_swap, initial)[-1]


def _count_tabu_steps(n: Any) -> Any:
    xp = get_array_module(n)
    return xp.clip(_MAX_TABU_GAIN_UPDATES // n**2, n, _TABU_STEPS_PER_FACILITY * n)


def _find_best_swap(gains: Array) -> tuple[Array, Array, Array]:
    """Return the maximum of the symmetric matrix `gains`, and its two facilities."""
    maxima = materialise(tree_reduce(select_maximum, gains, neutral=-np.inf))
    first, gain = find_first_maximum(maxima)
    return gain, first, find_first_maximum(get_item(gains, first))[0]


def _compute_gains(problem: QAP, locations: Array, costs: Array, facility: Array) -> Array:
    """Return the gain [n] of swapping `facility` with each one: -inf for itself and padding."""
    n, location = len(locations), get_item(locations, facility)
    others = lax.iota(np.int32, n)
    costs, (flows, distances) = costs.ravel(), problem.interactions
    before = get_item(costs, facility * n + location) + gather(costs, others * n + locations)
    after = gather(costs, facility * n + locations) + gather(costs, others * n + location)
    correction = get_item(flows, facility) * gather(distances.ravel(), location * n + locations)
    gains = jnp.where(others == facility, -jnp.inf, before - after - correction)
    return mask_padding(gains, [problem.n], -jnp.inf)


def _set_rows_and_columns(table: Array, updates: list[tuple[Array, Array]]) -> Array:
    """Return the symmetric `table` with a new row and column for each (facility, values)."""
    rows, columns = (lax.broadcasted_iota(np.int32, table.shape, axis) for axis in (0, 1))
    for facility, values in materialise(updates):
        table = jnp.where(rows == facility, values[None], table)
        table = jnp.where(columns == facility, values[:, None], table)
    return table


def _sum_outer_products(pairs: list[tuple[Array, Array]]) -> Array:
    first, *rest = (x[:, None] * y[None] for x, y in pairs)
    return sum(rest, first)
