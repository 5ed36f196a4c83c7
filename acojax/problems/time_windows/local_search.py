"""Ruin and recreate for time windows: remove a few nodes, and reinsert each where it costs least.

A late arrival is charged its lateness and continues from the end of the window (Nagata's time
warp), so the lateness that an insertion adds can be computed in constant time.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module
from acojax.backend.primitives import materialise, set_item
from acojax.backend.reductions import (
    find_first_maximum,
    select_maximum,
    select_minimum,
    sum_fixed_order,
)
from acojax.colony.annealing import ScoredSolution, annealed
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, derive_key, expand_noise
from acojax.padding import get_size, mask_padding
from acojax.problems.arithmetic import decode_item, decode_items, decode_tables

_LATENESS_WEIGHT = np.float32(1000)  # In an insertion's cost.
_DETOUR_WEIGHT = np.float32(0.5)  # Beside the makespan, in which waiting often absorbs a detour.
_STEPS_PER_NODE, _MAX_STEPS_TIMES_NODES = 20, 3 * 10**6
_MAX_RUNS, _MAX_STAGNANT_RUNS = 300, 10  # Annealing runs while a route is late.
_TEMPERATURE, _REPAIR_TEMPERATURE = 1, 4  # Of the first and later runs, in units of `spacing`.
_MAX_STRING_LENGTH, _MAX_SHORT_GAP = 5, 20  # Of the two removed strings, and between them.
_REMOVAL_DRAWS = 5  # The number of random uint32 that select the strings.
_SKIP_THRESHOLD = np.uint32(2**32 // 20)  # An insertion skips each position with probability 1/20.


class RouteData(NamedTuple):
    """The fields of a `TimeWindowProblem` that determine the cost of a route."""

    is_makespan: bool
    n: int
    travel: Any
    earliest: Any
    latest: Any
    late_cost: Any


class RouteEdges(NamedTuple):
    """Entry i of each vector describes the edge from position i of a route to the next."""

    count: Any  # The number of edges without padding.
    origins: Array
    targets: Array
    travel: Array
    earliest: Array  # The target's window.
    latest: Array

    @staticmethod
    def from_route(data: RouteData, route: Array) -> "RouteEdges":
        """`route` begins with the depot, and is padded with it to length n."""
        origins = route.astype(jnp.uint32)  # An unsigned index needs only an upper bound.
        targets = materialise(jnp.roll(origins, -1))
        travel = decode_items(data.travel.ravel(), origins * len(route) + targets)
        times = travel, decode_items(data.earliest, targets), decode_items(data.latest, targets)
        return RouteEdges(get_size(data.n), origins, targets, *materialise(times))

    def compute_departures(self) -> Array:
        """Return when each edge starts. The first starts when the last target, the depot, opens."""

        def advance_time(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            time, times = carry
            travel, earliest, latest = (decode_item(x, index) for x in self[3:])
            next_time = select_minimum(select_maximum(time + travel, earliest), latest)
            return next_time, set_item(times, index, time)

        start = self.earliest[-1], self.travel * 0
        return lax.fori_loop(0, self.count, advance_time, start)[1]

    def compute_deadlines(self) -> Array:
        """Return the latest end of each edge that adds no lateness."""

        def rewind_time(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (time, times), index = carry, self.count - 1 - step
            travel, earliest, latest = (decode_item(x, index) for x in self[3:])
            time = select_maximum(select_minimum(time, latest), earliest)
            return time - travel, set_item(times, index, time)

        start = jnp.full((), jnp.inf, self.travel.dtype), self.travel * 0
        return lax.fori_loop(0, self.count, rewind_time, start)[1]

    def compute_remaining_travel(self) -> Array:
        """Return the total travel time after each edge."""

        def add_edge(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (total, totals), index = carry, self.count - 1 - step
            return total + decode_item(self.travel, index), set_item(totals, index, total)

        start = jnp.zeros((), self.travel.dtype), self.travel * 0
        return lax.fori_loop(0, self.count, add_edge, start)[1]


def compute_route_cost(data: RouteData, route: Array) -> Array:
    edges = RouteEdges.from_route(data, route)
    starts = materialise(select_maximum(edges.compute_departures() + edges.travel, edges.earliest))
    lateness = sum_fixed_order(mask_padding(select_maximum(starts - edges.latest, 0), [data.n]))
    cost = (
        decode_item(starts, edges.count - 1) if data.is_makespan else sum_fixed_order(edges.travel)
    )
    return jnp.where(lateness > 0, decode_tables(data.late_cost) + lateness, cost)


def count_search_steps(n: Any) -> Any:
    xp = get_array_module(n)
    return xp.minimum(_STEPS_PER_NODE * n, _MAX_STEPS_TIMES_NODES // n)


def ruin_and_recreate(data: RouteData, spacing: Array, order: Array, key: Array) -> Array:
    """Anneal `order` once, and again while it is late and that helps. `data` must be decoded."""
    n = get_size(data.n)

    def propose_route(state: ScoredSolution, bits: Array) -> ScoredSolution:
        def insert_next(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            route, pending = carry
            draw, last = decode_item(bits, _REMOVAL_DRAWS + step), count - 1 - step
            index = _to_index(draw, last + 1)
            node, last_node = materialise((decode_item(pending, index), decode_item(pending, last)))
            is_candidate = lax.iota(np.int32, len(route)) < n - 1 - last
            is_candidate &= expand_noise(draw, len(route)) > _SKIP_THRESHOLD
            route = _insert_node(data, route, node, is_candidate)
            return route, set_item(pending, index, last_node)

        route, removed, count = _remove_strings(state.solution, n, bits)
        route, _ = lax.fori_loop(jnp.int32(0), count, insert_next, (route, removed))
        return ScoredSolution(route, compute_route_cost(data, route))

    def run_annealing(carry: tuple[ScoredSolution, Array, Array]) -> Any:
        start, run, stagnant_runs = carry
        run_key = derive_key(key, WideCounter.zero(), Stream.SEARCH, run)
        temperature = jnp.where(run == 0, _TEMPERATURE, _REPAIR_TEMPERATURE) * spacing
        steps, draws = count_search_steps(n), _REMOVAL_DRAWS + 2 * _MAX_STRING_LENGTH
        _, best = annealed(
            propose_route, start, run_key, steps=steps, draws=draws, heat=temperature
        )
        return best, run + 1, jnp.where(best.cost < start.cost, 0, stagnant_runs + 1)

    def should_continue(carry: tuple[ScoredSolution, Array, Array]) -> Array:
        best, run, stagnant_runs = carry
        has_budget = (stagnant_runs < _MAX_STAGNANT_RUNS) & (run < _MAX_RUNS)
        return (run == 0) | ((best.cost > data.late_cost) & has_budget)

    start = ScoredSolution(order, compute_route_cost(data, order)), jnp.int32(0), jnp.int32(0)
    return lax.while_loop(should_continue, run_annealing, start)[0].solution


def _remove_strings(order: Array, n: Any, bits: Array) -> tuple[Array, Array, Array]:
    """Return the route without two random strings of nodes, the removed nodes, and their count."""
    first = 1 + _to_index(bits[0], n - 1)
    length = jnp.minimum(1 + _to_index(bits[1], _MAX_STRING_LENGTH), n - first)
    gap = _to_index(bits[2], jnp.where(bits[4] % 2 == 0, _MAX_SHORT_GAP, n))
    second = jnp.minimum(first + length + gap, n)
    count = length + jnp.minimum(_to_index(bits[3], _MAX_STRING_LENGTH + 1), n - second)
    first, length, second, count = materialise((first, length, second, count))

    indices = lax.iota(np.int32, len(order))
    shifts = jnp.where(indices < first, 0, jnp.where(indices < second - length, length, count))
    sources, offsets = indices + shifts, lax.iota(np.int32, 2 * _MAX_STRING_LENGTH)
    removed = jnp.where(offsets < length, first + offsets, second + offsets - length)
    route = jnp.where(sources < n, decode_items(order, sources), 0)
    return route, decode_items(order, removed), count


def _insert_node(data: RouteData, route: Array, node: Array, is_candidate: Array) -> Array:
    """Insert `node` after the cheapest candidate position or, if there is none, after the depot."""
    n, edges = len(route), RouteEdges.from_route(data, route)
    indices = lax.iota(np.int32, n)
    departures, deadlines = edges.compute_departures(), edges.compute_deadlines()
    travel, unsigned_node = data.travel.ravel(), node.astype(jnp.uint32)
    inbound = decode_items(travel, edges.origins * n + unsigned_node)
    outbound = decode_items(travel, unsigned_node * n + edges.targets)

    time = select_maximum(departures + inbound, decode_item(data.earliest, node))
    start = select_minimum(time, decode_item(data.latest, node))
    old_lateness = select_maximum(departures + edges.travel - deadlines, 0)
    lateness = time - start + select_maximum(start + outbound - deadlines, 0) - old_lateness
    detour = inbound + outbound - edges.travel
    if data.is_makespan:
        detour = _DETOUR_WEIGHT * detour
        last_departure = decode_item(departures, edges.count - 1)
        delay = start + outbound + edges.compute_remaining_travel() - last_departure
        detour += select_maximum(delay, 0)
    if lateness.dtype == np.float64:  # The lateness may be tiny, and a detour huge.
        detour += jnp.where(lateness > data.late_cost * 2.0**-52, data.late_cost, 0)
    scores = jnp.where(is_candidate, -(detour + _LATENESS_WEIGHT * lateness), -jnp.inf)
    position = materialise(find_first_maximum(materialise(scores))[0])
    shifted = jnp.where(indices == position + 1, node, jnp.roll(route, 1))
    return jnp.where(indices <= position, route, shifted)


def _to_index(bits: Array, count: Array | int) -> Array:
    return (bits >> 1).astype(jnp.int32) % count
