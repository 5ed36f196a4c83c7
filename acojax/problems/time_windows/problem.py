"""The construction problem that `tsptw` and `single_machine` share, and those factories."""

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import materialise, set_item
from acojax.backend.reductions import select_minimum, sum_fixed_order, tree_reduce
from acojax.backend.value_ranges import MAX_EXACT_FLOAT32
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.formats.time_windows import read_machine_instance, read_tsptw_instance
from acojax.hybrids.propagation import propagation
from acojax.padding import add_to_size, get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    bound_sum_error,
    decode_item,
    decode_items,
    decode_tables,
    encode_table,
    find_decimal_scale,
    pad_table,
)
from acojax.problems.base import BuiltinProblem, choose_cost_dtype
from acojax.problems.time_windows.instance import validate_machine_instance, validate_tour_instance
from acojax.problems.time_windows.local_search import (
    RouteData,
    compute_route_cost,
    count_search_steps,
    ruin_and_recreate,
)
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options

_PADDING_STEP = 4  # Of the buckets, since each insertion has vector passes over all nodes.
_URGENT_COUNT = 8  # Propagation checks that the nodes with the next deadlines stay reachable.
_MAX_SHORTEST_PATH_NODES = 600  # All-pairs shortest paths take cubic time.
_FLOAT32_BOUND_FACTOR = np.float32(1 + 2**-14)  # It covers the rounding of sums above 2^24.
_MAX_URGENCY_WEIGHT = 0.5
_MAX_ORIGIN_UNITS = 2**45  # Beyond this, float64 cannot tell whether a time is an integer.
_TYPICAL_FLOAT64_UNITS = 2**10  # In the time to the nearest node.
_MAX_SPACING_RATIO = 1000  # Of a time that counts as typical, to the median time to a nearest node.


class TravelBounds(NamedTuple):
    """Lower bounds for all orders. Travel from i to j takes at least outbound[i] + inbound[j]."""

    outbound: Any
    inbound: Any
    shortest: Any  # [to, from]: a bound on the travel time along any path.
    deadline_order: Any  # The nodes except the depot, sorted by their latest departure.

    @staticmethod
    def from_times(travel: np.ndarray, latest: np.ndarray) -> "TravelBounds":
        off_diagonal = _mask_diagonal(travel)
        outbound = off_diagonal.min(axis=1)
        inbound = (off_diagonal - outbound[:, None]).min(axis=0)
        shortest = outbound[:, None] + inbound
        if len(travel) <= _MAX_SHORTEST_PATH_NODES:  # Floyd-Warshall, never through the depot.
            shortest = travel.copy()
            for via in range(1, len(travel)):
                np.minimum(shortest, shortest[:, via, None] + shortest[via], out=shortest)
        np.fill_diagonal(shortest, 0)
        deadline_order = 1 + np.argsort((latest + outbound)[1:], kind="stable").astype(np.int32)
        return TravelBounds(outbound, inbound, shortest.T.copy(), deadline_order)


class PartialRoute(NamedTuple):
    order: Array
    length: Array
    node: Array
    time: Array  # When service starts at `node`.
    travel_time: Array
    is_unvisited: Array
    urgency_weight: Array  # The ant's weight of a node's deadline against its distance.


@pytree
class TimeWindowProblem(BuiltinProblem):
    """Nodes to visit within time windows. Times are integers in float32, or else float64.

    A solution begins with the depot, node 0. A late one costs `late_cost` plus its lateness, so
    that ants and local search can approach feasibility.
    """

    name: str = label()
    is_makespan: bool = static()  # If so, the cost is the return time, and job j is node j + 1.
    n: int = static()
    travel: Any
    earliest: Any
    latest: Any
    bounds: TravelBounds
    spacing: Any  # A typical time to the nearest node.
    late_cost: Any  # It exceeds the cost of every feasible solution.
    max_rounding_error: Any  # Of a time.
    unit: Any  # The user's cost is `unit` times the search's cost, plus `offset`.
    offset: Any
    optimum: Any = None
    warm_start: Any = None

    local_searches = ("ruin",)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.n, self.n

    @property
    def steps(self) -> int:
        return add_to_size(self.n, -1)

    @property
    def route_data(self) -> RouteData:
        return RouteData(*(getattr(self, name) for name in RouteData._fields))

    def begin(self, uniform: Array) -> PartialRoute:
        order = jnp.zeros(self.n, jnp.int32)
        is_unvisited = mask_padding(lax.iota(np.int32, self.n) > 0, [self.n], False)
        depot, time = jnp.int32(0), decode_item(self.earliest, 0)
        length, zero, weight = depot + 1, jnp.zeros_like(time), _MAX_URGENCY_WEIGHT * uniform
        return PartialRoute(order, length, depot, time, zero, is_unvisited, weight)

    def row(self, partial: PartialRoute) -> Array:
        return partial.node

    def allowed(self, partial: PartialRoute) -> Array:
        return partial.is_unvisited

    def dynamic_heuristic(self, partial: PartialRoute) -> Array:
        """Favour the nodes whose service can start soon, and whose windows close first."""
        late_cost = decode_tables(self.late_cost)
        latest = jnp.minimum(decode_tables(self.latest), late_cost)
        deadlines = jnp.where(partial.is_unvisited, latest, late_cost)
        first_deadline = tree_reduce(lax.min, deadlines, neutral=np.inf)
        distances = self._compute_start_times(partial) - partial.time
        distances += partial.urgency_weight * (latest - first_deadline)
        return 1 / (distances.astype(np.float32) + self.spacing / 4)

    def extend(self, partial: PartialRoute, column: Array) -> PartialRoute:
        travel = decode_item(self.travel.ravel(), partial.node * self.n + column)
        return partial._replace(
            order=set_item(partial.order, partial.length, column),
            length=partial.length + 1,
            node=column,
            time=jnp.maximum(partial.time + travel, decode_item(self.earliest, column)),
            travel_time=partial.travel_time + travel,
            is_unvisited=set_item(partial.is_unvisited, column, np.False_),
        )

    def domain(self, partial: PartialRoute, bound: Array) -> Array:
        """Mask the nodes after which the route may still be feasible and cost at most `bound`."""
        bound = jnp.where(bound < decode_tables(self.late_cost), bound, jnp.inf)
        bounds, latest = decode_tables((self.bounds._replace(shortest=None), self.latest))
        if latest.dtype == np.float32:
            bound = jnp.where(bound < 2**24, bound, bound * _FLOAT32_BOUND_FACTOR)
        else:
            bound = bound + bound * 2.0**-40
        starts = materialise(self._compute_start_times(partial))
        ends, durations = starts + bounds.outbound, bounds.inbound + bounds.outbound

        def add_deadline(rank: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """Require that all unvisited nodes up to this `rank` are served by its deadline."""
            total, min_slack, slacks, urgent_nodes, count = carry
            node = decode_item(bounds.deadline_order, rank)
            is_unvisited = decode_item(partial.is_unvisited, node)
            total += jnp.where(is_unvisited, decode_item(durations, node), 0)
            slack = decode_item(latest, node) + decode_item(bounds.outbound, node) - total
            slack = jnp.where(is_unvisited, slack, jnp.inf)
            urgent_nodes = set_item(urgent_nodes, count, jnp.where(is_unvisited, node, 0))
            count = jnp.minimum(count + is_unvisited, _URGENT_COUNT)
            new_min_slack = select_minimum(slack, min_slack)
            return total, new_min_slack, set_item(slacks, node, min_slack), urgent_nodes, count

        zero, steps = jnp.zeros((), latest.dtype), get_size(self.steps)
        start = zero, zero + jnp.inf, latest, jnp.zeros(_URGENT_COUNT + 1, jnp.int32), 0
        total, min_slack, slacks, urgent, _ = lax.fori_loop(0, steps, add_deadline, start)
        is_last = partial.length == steps
        to_depot = decode_tables(jax.tree.map(lambda leaf: leaf[:, 0], self.travel))
        remaining = jnp.where(is_last, to_depot, total - bounds.inbound + bounds.inbound[0])
        mask = (starts <= latest) & (ends <= slacks) & (ends - durations <= min_slack)
        mask &= starts + remaining <= latest[0]
        for node in urgent[:_URGENT_COUNT]:
            mask &= starts + decode_item(self.bounds.shortest, node) <= decode_items(latest, node)
        costs = starts
        if not self.is_makespan:
            costs = partial.travel_time + decode_item(self.travel, partial.node)
        return mask & (costs + remaining <= bound)

    def estimate(self, partial: PartialRoute) -> Array:
        """Return a lower bound: each node must be entered and left, and before it closes."""
        bounds, is_unvisited = decode_tables(self.bounds), partial.is_unvisited
        durations = jnp.where(is_unvisited, bounds.inbound + bounds.outbound, 0)
        remaining = sum_fixed_order(materialise(durations))
        remaining += decode_item(bounds.outbound, partial.node) + bounds.inbound[0]
        is_missed = is_unvisited & (decode_tables(self.latest) < partial.time)
        is_late = tree_reduce(jnp.logical_or, is_missed)
        cost = partial.time if self.is_makespan else partial.travel_time
        return jnp.where(is_late, decode_tables(self.late_cost), cost + remaining)

    def finish(self, partial: PartialRoute) -> Array:
        return partial.order

    def components(self, solution: Array) -> tuple[Array, Array]:
        return solution[:-1], mask_padding(solution[1:], [self.steps], -1)

    def cost(self, solution: Array) -> Array:
        return compute_route_cost(self.route_data, solution)

    def value(self, score: Array) -> Array:
        late_cost, unit, offset = decode_tables((self.late_cost, self.unit, self.offset))
        return jnp.where(-score < late_cost, score * unit - offset, -jnp.inf)

    def improve(self, solution: Array, search: Search) -> Array:
        return ruin_and_recreate(decode_tables(self).route_data, self.spacing, solution, search.key)

    def search_work(self, method: str) -> int:
        return count_search_steps(self.n) * (10 + self.n)

    def pad(self) -> Self:
        n, bounds = pad_size(self.n, _PADDING_STEP), self.bounds
        return self.with_padded_fields(
            n=n,
            travel=pad_table(self.travel, (n, n)),
            earliest=pad_table(self.earliest, (n,)),
            latest=pad_table(self.latest, (n,)),
            bounds=TravelBounds(
                outbound=pad_table(bounds.outbound, (n,)),
                inbound=pad_table(bounds.inbound, (n,)),
                shortest=pad_table(bounds.shortest, (n, n)),
                deadline_order=pad_array(bounds.deadline_order, [n - 1]),
            ),
        )

    def pad_solution(self, solution: Any) -> Any:
        """Append visits to the depot, which take no time."""
        return pad_array(solution, [pad_size(self.n, _PADDING_STEP)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.n]

    def plain_colony(self, **settings: Any) -> Any:
        defaults: Any = {"ants": 1, "rho": 0.2, "patience": 20, "normalised": True}
        return max_min_ant_system(**defaults | {"local_search": "ruin"} | settings)

    def recommended(self, **settings: Any) -> Any:
        return propagation(self.plain_colony(**settings))

    @property
    def obstacle(self) -> str | None:  # type: ignore[override]
        """A node that is late even if it comes first, or two that each make the other late."""
        shortest, earliest = np.asarray(self.bounds.shortest), np.asarray(self.earliest)
        latest = np.asarray(self.latest) + np.asarray(self.max_rounding_error)
        earliest = np.maximum(earliest, earliest[0] + shortest[:, 0])
        item_name, first_node = ("job", 1) if self.is_makespan else ("node", 0)
        if (is_late := (earliest > latest) | (earliest + shortest[0] > latest[0])).any():
            return f"{item_name} {is_late.argmax() - first_node} is late in any order"
        is_late_after = (earliest + shortest > latest[:, None])[1:, 1:]
        if (is_conflict := is_late_after & is_late_after.T).any():
            a, b = np.array(divmod(int(is_conflict.argmax()), self.n - 1)) + 1 - first_node
            return f"whichever of {item_name}s {a} and {b} comes second is late"
        return None

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray]:
        """A function that sorts the nodes by their deadlines."""
        earliest, latest = np.asarray(self.earliest)[1:], np.asarray(self.latest)[1:]
        return lambda: np.append(0, 1 + np.lexsort((earliest, latest))).astype(np.int32)

    def user_form(self, solution: np.ndarray) -> Any:
        if self.is_dead_end(solution):
            return None
        return solution[1:] - 1 if self.is_makespan else np.array(solution)

    def to_search_form(self, solution: Any) -> np.ndarray:
        order = np.asarray(solution, int)
        return np.r_[0, order + 1] if self.is_makespan else order

    def _compute_start_times(self, partial: PartialRoute) -> Array:
        """Return when service would start at each node, if it came next."""
        arrivals = partial.time + decode_item(self.travel, partial.node)
        return jnp.maximum(arrivals, decode_tables(self.earliest))


def tsptw(
    travel: Any, windows: Any, *, name: str = "tsptw", optimum: Any = None, warm_start: Any = None
) -> TimeWindowProblem:
    """Create a travelling salesman problem with time windows.

    Args:
        travel: [n, n], the time from each row to each column, including the row's service time.
            `inf` is a missing arc.
        windows: [n, 2], the earliest and latest start of service. An early arrival waits, at no
            cost. The tour leaves node 0 when its window opens, and must return before it closes.
        name: The problem's label in results.
        optimum: A target cost. A run that reaches it ends as solved.
        warm_start: [n], an initial visiting order.

    Returns:
        The problem of finding the feasible order, [n] from node 0, with the least travel time.
    """
    tour = validate_tour_instance(travel, windows, name)
    times = _Times(tour.travel, tour.earliest, tour.latest)
    problem = _build_problem(times, tour.name, optimum, is_makespan=False)
    return problem.with_options(tour, optimum, warm_start)


def single_machine(
    durations: Any,
    setups: Any,
    releases: Any = None,
    deadlines: Any = None,
    first_setups: Any = None,
    *,
    name: str = "singlemachine",
    names: Any = None,
    optimum: Any = None,
    warm_start: Any = None,
) -> TimeWindowProblem:
    """Create a single-machine scheduling problem with sequence-dependent setups.

    After job i, job j ends at C_j = max(r_j, C_i + s_ij) + p_j, which must not exceed d_j.

    Args:
        durations: [n], the processing times p.
        setups: [n, n], the times s from each row's job to each column's. With `inf`, the
            column's job cannot directly follow the row's.
        releases: [n], the earliest starts r; by default 0. A setup may precede the release.
        deadlines: [n], the latest ends d; by default `inf`.
        first_setups: [n], what replaces C_i + s_ij for the first job; by default 0.
        name: The problem's label in results.
        names: A name for each job.
        optimum: A target makespan. A run that reaches it ends as solved.
        warm_start: [n], an initial order.

    Returns:
        The problem of finding the feasible order of the jobs, [n], with the least makespan.
    """
    jobs = validate_machine_instance(
        durations, setups, releases, deadlines, first_setups, name, names
    )
    travel = np.zeros((jobs.n + 1, jobs.n + 1))
    travel[0, 1:], travel[1:, 1:] = jobs.first_setups, jobs.setups
    travel[1:] += jobs.durations[:, None]
    times = _Times(travel, np.r_[0, jobs.releases], np.r_[np.inf, jobs.deadlines - jobs.durations])
    problem = _build_problem(times, jobs.name, optimum, is_makespan=True)
    return problem.with_options(jobs, optimum, warm_start)


@forward_options
def read_tsptw(path: str | PathLike[str], **options: Any) -> TimeWindowProblem:
    """Read n, the travel times and the windows from `path`. `options` are those of `tsptw`."""
    return tsptw(**read_tsptw_instance(path) | options)


@forward_options
def read_single_machine(path: str | PathLike[str], **options: Any) -> TimeWindowProblem:
    """Read the jobs and setups from `path`. `options` are those of `single_machine`."""
    return single_machine(**read_machine_instance(path) | options)


class _Times(NamedTuple):
    """Times since `origin`, multiplied by `scale`. inf is a missing arc, or no deadline."""

    travel: np.ndarray
    earliest: np.ndarray
    latest: np.ndarray
    scale: float = 1
    origin: float = 0
    max_rounding_error: float = 0

    def bound_return_time(self) -> float:
        """Return a time by which any tour without a missing arc has returned."""
        longest = self.travel.max(axis=1, where=self.travel < np.inf, initial=0)
        return self.earliest.max() + longest.sum()


def _build_problem(times: _Times, name: str, optimum: Any, is_makespan: bool) -> TimeWindowProblem:
    n, is_missing = len(times.travel), np.isinf(times.travel)
    is_binding = times.latest < times.bound_return_time()
    times = times._replace(latest=np.where(is_binding, times.latest, np.inf))
    durations = times.travel[:, 0] if is_makespan else np.zeros(n)
    float32_times = _convert_to_float32(times, durations, is_makespan, optimum)
    times = float32_times or _convert_to_float64(times, durations)
    travel, earliest, latest, scale, origin, max_rounding_error = times

    off_diagonal, last_return = _mask_diagonal(travel), min(latest[0], times.bound_return_time())
    if is_missing.any():  # Make every tour with a missing arc return late.
        latest[0] = min(latest[0], 2 * last_return)
        travel[is_missing] = 4 * max(last_return, 1)
    bounds = TravelBounds.from_times(travel, latest)
    return TimeWindowProblem(
        name,
        is_makespan,
        n,
        encode_table(travel),
        encode_table(earliest),
        encode_table(latest),
        jax.tree.map(encode_table, bounds),
        spacing=np.float32(max(_estimate_spacing(off_diagonal, is_makespan * bounds.outbound), 1)),
        late_cost=encode_table(2 * max(last_return, 1), travel.dtype),
        max_rounding_error=np.float32(max_rounding_error),
        unit=encode_table(1 / scale, travel.dtype),
        offset=encode_table(origin * is_makespan, travel.dtype),
    )


def _mask_diagonal(travel: np.ndarray) -> np.ndarray:
    return np.where(np.eye(len(travel), dtype=bool), np.inf, travel)


def _estimate_spacing(travel: np.ndarray, unavoidable: np.ndarray) -> float:
    """Return the mean time to the three nearest nodes beyond `unavoidable`, without outliers."""
    nearest = np.sort(travel, axis=1)[:, : min(3, len(travel) - 1)]
    reference = _estimate_nearest_time(travel) or nearest.max(where=nearest < np.inf, initial=0)
    if (is_typical := nearest <= _MAX_SPACING_RATIO * reference).all():
        return nearest.mean() - unavoidable.mean()
    return (nearest - unavoidable[:, None])[is_typical].mean() if is_typical.any() else 1


def _estimate_nearest_time(travel: np.ndarray) -> float:
    """Return the median over the nodes of their least positive finite travel time, or 0."""
    nearest = travel.min(axis=1, where=travel > 0, initial=np.inf)
    return np.median(nearest[nearest < np.inf]) if (nearest < np.inf).any() else 0


def _convert_to_float32(
    times: _Times, durations: np.ndarray, is_makespan: bool, optimum: Any
) -> _Times | None:
    """Return integer times, or None unless float32 holds all their sums and the cost exactly."""
    travel, earliest, latest, *_ = times
    if np.isinf(travel).any():
        return None
    # The origin is as late as possible, so that timestamps in seconds lose no precision.
    origin = max(earliest[0], (earliest - travel[0])[1:].min())
    last_return = min(latest[0], times.bound_return_time())
    last_deadline = latest.max(where=latest < np.inf, initial=0)
    horizon = max(last_return, earliest.max(), last_deadline) - origin
    amounts = np.concatenate([travel.ravel(), earliest, (latest + durations)[latest < np.inf]])
    max_scale = min((MAX_EXACT_FLOAT32 - 1) / (horizon or 1), _MAX_ORIGIN_UNITS / (origin or 1))
    scale, cost_bound = find_decimal_scale(amounts, max_scale), horizon + origin * is_makespan
    if scale is None or choose_cost_dtype([amounts], cost_bound, optimum) == np.float64:
        return None
    shifted = travel, np.maximum(earliest - origin, 0), latest - origin
    travel, earliest, latest = (np.rint(x * scale).astype(np.float32) for x in shifted)
    # Zeros keep the signs that the digests of stored sweeps include.
    travel[travel == 0], earliest[earliest == 0] = -0.0, -0.0
    return _Times(travel, earliest, latest, scale, origin, 0 if scale == 1 else len(travel) + 2)


def _convert_to_float64(times: _Times, durations: np.ndarray) -> _Times:
    """Scale by a power of two, so that the search's sums round like those of the exact check."""
    travel, earliest, latest, *_ = times
    scale = 2.0 ** np.round(np.log2(_TYPICAL_FLOAT64_UNITS / (_estimate_nearest_time(travel) or 1)))
    errors = bound_sum_error(np.where(latest < np.inf, latest + durations, 0), len(travel))
    latest = latest + errors / 2  # The other half covers the rounding of `latest` itself.
    return _Times(travel * scale, earliest * scale, latest * scale, scale, 0, errors.max() * scale)
