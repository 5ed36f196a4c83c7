"""Simulated annealing by ruin and recreate, after Christiaens and Vanden Berghe (2020).

A step removes strings of consecutive customers from neighbouring routes, and reinserts each
customer at its cheapest position. Routes are doubly linked lists, so either takes a few writes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module
from acojax.backend.primitives import gather, get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import find_first_maximum, tree_reduce
from acojax.colony.annealing import AnnealingResult, annealed
from acojax.engine.random import expand_noise, to_uniform
from acojax.padding import get_size
from acojax.problems.arithmetic import decode_item, decode_tables
from acojax.problems.cvrp.instance import RoutingTables

_STEPS_PER_NODE, _MAX_STEPS_TIMES_NODES = 10, 5 * 10**6
_TEMPERATURE = 1  # Relative to `neighbour_distance`.
_MEAN_REMOVED, _MAX_REMOVED, _MAX_STRING_LENGTH = 10, 32, 10  # Customers.
_DRAW_COUNT = _MAX_REMOVED + 30  # One per insertion, then one per string, and four for the ruin.
_NODE_BITS = 13
_BLINK_THRESHOLD = np.uint32(2**32 // 100)  # An insertion skips a position with probability 0.01.
_INFINITE_LENGTHS = {"int32": 2**30, "int64": 2**62, "float64": np.inf}


class Links(NamedTuple):
    """Each customer's neighbours in its route. 0 is the depot, whose entries are meaningless."""

    predecessors: Array
    successors: Array

    def to_visits(self, n: int) -> Array:
        """Return the routes as a solution of a `CVRP` with `n` nodes."""

        def append_customer(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            visits, index, customer = carry
            successor = get_item(self.successors, customer)
            return set_item(visits, index, customer), index + 1 + (successor == 0), successor

        def append_route(customer: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first = jnp.where(get_item(self.predecessors, customer) == 0, customer, 0)
            return lax.while_loop(lambda x: x[2] > 0, append_customer, (*carry, first))[:2]

        empty = jnp.zeros(2 * (n - 1), jnp.int32), jnp.int32(0)
        return lax.fori_loop(jnp.int32(1), jnp.int32(get_size(n)), append_route, empty)[0]


class Routes(NamedTuple):
    """The state of the annealing. Route 0 holds the depot and removed customers, and is full."""

    solution: Links
    route_ids: Array  # [customer]
    edge_lengths: Array  # [customer]: the length to its successor.
    sizes: Array  # [route]
    free_capacities: Array  # [route]
    free_times: Any  # [route], or None without a `max_length`.
    route_count: Array  # Of non-empty routes.
    cost: Array  # Relative to the initial solution.

    @staticmethod
    def from_visits(problem: RoutingTables, visits: Array) -> "Routes":
        def append_customer(carry: tuple[Array, Routes]) -> tuple[Array, Routes]:
            index, routes = carry
            customer = get_item(visits, index)
            before = jnp.where(index > 0, get_item(visits, index - 1), 0)
            route = routes.route_count + (before == 0)
            routes = routes.insert_customer(problem, customer, route, before, jnp.int32(0))
            return index + 1 + (get_item(visits, index + 1) == 0), routes

        n = problem.n
        zeros, is_vehicle_route = jnp.zeros(n, jnp.int32), lax.iota(np.int32, n) > 0
        capacities = jnp.where(is_vehicle_route, decode_tables(problem.capacity), -1)
        times = None if problem.max_length is None else zeros + decode_tables(problem.max_length)
        lengths, cost = jnp.zeros(n, problem.lengths.dtype), jnp.zeros((), problem.score_dtype)
        links = Links(zeros, zeros)
        empty = Routes(links, zeros, lengths, zeros, capacities, times, jnp.int32(0), cost)
        _, routes = lax.while_loop(
            lambda carry: get_item(visits, carry[0]) > 0, append_customer, (jnp.int32(0), empty)
        )
        return routes._replace(cost=cost)

    def insert_customer(
        self, problem: RoutingTables, customer: Array, route: Array, before: Array, after: Array
    ) -> "Routes":
        predecessors, successors = self.solution
        predecessors = set_item(set_item(predecessors, customer, before), after, customer)
        successors = set_item(set_item(successors, customer, after), before, customer)
        length_in = problem.get_length(before, customer)
        length_out = problem.get_length(customer, after)
        routes = self._replace(
            solution=Links(predecessors, successors),
            route_ids=set_item(self.route_ids, customer, route),
            edge_lengths=set_item(
                set_item(self.edge_lengths, customer, length_out), before, length_in
            ),
        )
        detour = length_in + length_out - problem.get_length(before, after)
        return routes._update_totals(problem, customer, route, detour, 1)

    def remove_customer(self, problem: RoutingTables, customer: Array) -> "Routes":
        predecessors, successors = self.solution
        before, after, route = (get_item(x, customer) for x in (*self.solution, self.route_ids))
        direct = problem.get_length(before, after)
        detour = problem.get_length(before, customer) + problem.get_length(customer, after) - direct
        links = Links(set_item(predecessors, after, before), set_item(successors, before, after))
        routes = self._replace(
            solution=links,
            route_ids=set_item(self.route_ids, customer, np.int32(0)),
            edge_lengths=set_item(self.edge_lengths, before, direct),
        )
        return routes._update_totals(problem, customer, route, detour, -1)

    def find_empty_route(self) -> Array:
        return find_first_maximum(-self.sizes[1:])[0] + 1

    def _update_totals(
        self, problem: RoutingTables, customer: Array, route: Array, detour: Array, sign: int
    ) -> "Routes":
        """Account for the insertion (`sign` 1) or removal (-1) of `customer` in `route`."""

        def add_to_route(totals: Array, amount: Any) -> Array:
            return set_item(totals, route, get_item(totals, route) + sign * amount)

        demands, service_times = problem.demands, problem.service_times
        routes = self._replace(
            route_count=self.route_count + sign * (get_item(self.sizes, route) == (sign < 0)),
            sizes=add_to_route(self.sizes, 1),
            free_capacities=add_to_route(self.free_capacities, -decode_item(demands, customer)),
            cost=self.cost + sign * detour.astype(self.cost.dtype),
        )
        if problem.max_length is None:
            return routes
        time_change = -problem.compute_duration(detour) - decode_item(service_times, customer)
        return routes._replace(free_times=add_to_route(self.free_times, time_change))


class Ruin(NamedTuple):
    routes: Routes
    removed: Array  # `priority << _NODE_BITS | customer` for each removal, padded with 0.
    removed_count: Array


def improve_routes(problem: RoutingTables, visits: Array, key: Array) -> Array:
    """Return the best solution of a short annealing from `visits`."""
    steps = count_search_steps(get_size(problem.n))
    result = _run_annealing(problem, visits, key, steps, _TEMPERATURE, True)
    return result.best.solution.to_visits(problem.n)


def perturb_routes(
    problem: RoutingTables, visits: Array, key: Array, steps: int, temperature: Array
) -> Array:
    """Return the last solution of `steps` steps from `visits` at a constant `temperature`."""
    result = _run_annealing(problem, visits, key, steps, temperature, False)
    return result.last.solution.to_visits(problem.n)


def count_search_steps(n: Any) -> Any:
    xp = get_array_module(n)
    return xp.minimum(_STEPS_PER_NODE * n, _MAX_STEPS_TIMES_NODES // n)


def _run_annealing(
    problem: RoutingTables, visits: Array, key: Array, steps: int, temperature: Any, cools: bool
) -> AnnealingResult:
    def propose_routes(current: Routes, random_bits: Array) -> Routes:
        def reinsert_next(index: Array, carry: tuple[Routes, Array]) -> tuple[Routes, Array]:
            routes, removed = carry
            entry = tree_reduce(lax.max, removed)
            customer = entry % 2**_NODE_BITS
            routes = _insert_cheapest(problem, routes, customer, get_item(random_bits, index))
            return routes, jnp.where(removed == entry, 0, removed)

        routes, removed, count = _ruin_routes(problem, current, random_bits)
        routes, _ = lax.fori_loop(jnp.int32(0), count, reinsert_next, (routes, removed))
        new, old = (problem.compute_fleet_penalty(x.route_count) for x in (routes, current))
        cost = routes.cost + (new - old)
        if problem.max_length is not None:  # A removal adds time if the triangle inequality fails.
            cost = jnp.where(tree_reduce(lax.min, routes.free_times) < 0, jnp.inf, cost)
        return routes._replace(cost=cost)

    start = Routes.from_visits(problem, visits)
    temperature = temperature * problem.neighbour_distance
    return annealed(
        propose_routes, start, key, steps=steps, draws=_DRAW_COUNT, heat=temperature, cools=cools
    )


def _ruin_routes(problem: RoutingTables, routes: Routes, random_bits: Array) -> Ruin:
    """Remove one string from each of a few routes near a random customer."""
    customer_count = get_size(problem.n) - 1
    mean_route_size = customer_count / routes.route_count.astype(jnp.float32)
    max_string_length = jnp.minimum(mean_route_size, _MAX_STRING_LENGTH)
    extra_strings = to_uniform(random_bits[-1]) * (4 * _MEAN_REMOVED / (1 + max_string_length) - 1)
    string_count = 1 + extra_strings.astype(jnp.int32)
    centre = 1 + _to_index(random_bits[-2], customer_count)
    ordering, width = _to_index(random_bits[-3], 11), problem.neighbours.shape[1]
    neighbour_count = jnp.minimum(width, customer_count)

    def encode_removal(customer: Array) -> Array:
        """Of 11 orderings, 4 are random, 4 by demand, 2 farthest first and 1 nearest first."""
        ranks, row = problem.insertion_ranks.ravel(), jnp.int32(ordering >= 8) + (ordering >= 10)
        rank = get_item(ranks, row * int(problem.n) + customer)
        hashed = (customer.astype(jnp.uint32) * (random_bits[-4] | 1)) >> (32 - _NODE_BITS)
        random_rank = hashed.astype(jnp.int32)
        return jnp.where(ordering < 4, random_rank, rank) << _NODE_BITS | customer

    def get_neighbour(slot: Array) -> Array:
        return get_item(problem.neighbours.ravel(), centre * width + slot)

    def ruin_next_route(carry: tuple[Ruin, Array, Array]) -> tuple[Ruin, Array, Array]:
        def is_route_ruined(slot: Array) -> Array:
            route = get_item(routes.route_ids, get_neighbour(slot))
            return (slot < neighbour_count) & (
                get_item(ruin.routes.sizes, route) < get_item(routes.sizes, route)
            )

        ruin, slot, string_index = carry
        customer, bits = get_neighbour(slot), get_item(random_bits, _MAX_REMOVED + string_index)
        ruin = _remove_string(
            problem, routes, ruin, customer, max_string_length, encode_removal, bits
        )
        return ruin, lax.while_loop(is_route_ruined, lambda x: x + 1, slot + 1), string_index + 1

    def should_continue(carry: tuple[Ruin, Array, Array]) -> Array:
        return (carry[1] < neighbour_count) & (carry[2] < string_count)

    zero = jnp.int32(0)
    initial = Ruin(routes, jnp.zeros(_MAX_REMOVED, jnp.int32), zero), zero, zero
    return lax.while_loop(should_continue, ruin_next_route, initial)[0]


def _remove_string(
    problem: RoutingTables,
    original: Routes,
    ruin: Ruin,
    customer: Array,
    max_string_length: Array,
    encode_removal: Any,
    random_bits: Array,
) -> Ruin:
    """Remove a string around `customer`. With probability 1/2, keep some in its middle."""
    a, b, c, d = (((random_bits >> shift) & 255).astype(jnp.int32) for shift in (0, 8, 16, 24))
    size = get_item(original.sizes, get_item(original.route_ids, customer))
    length = 1 + (a / np.float32(256) * jnp.minimum(size, max_string_length)).astype(jnp.int32)
    kept_count = jnp.where(
        b < 128, 0, jnp.minimum(1 + ((b - 128) * (size - length) >> 7), size - length)
    )
    kept_start, span = 1 + (c * (length - 1) >> 8), length + kept_count

    def follow_links(links: Array, max_steps: Array) -> tuple[Array, Array]:
        """Return the node reached from `customer`, short of the depot, and the step count."""
        return lax.while_loop(
            lambda carry: (carry[1] < max_steps) & (get_item(links, carry[0]) > 0),
            lambda carry: (get_item(links, carry[0]), carry[1] + 1),
            (customer, jnp.int32(0)),
        )

    predecessors, successors = original.solution
    _, forward_steps = follow_links(successors, d * span >> 8)
    first, _ = follow_links(predecessors, span - 1 - forward_steps)

    def visit_node(carry: tuple[Ruin, Array, Array]) -> tuple[Ruin, Array, Array]:
        ruin, node, index = carry

        def remove_node(ruin: Ruin) -> Ruin:
            removed = set_item(ruin.removed, ruin.removed_count, encode_removal(node))
            return Ruin(ruin.routes.remove_customer(problem, node), removed, ruin.removed_count + 1)

        is_removed = (index < kept_start) | (index >= kept_start + kept_count)
        is_removed &= ruin.removed_count < _MAX_REMOVED
        ruin = update_in_place_if(is_removed, remove_node, ruin)
        return ruin, get_item(successors, node), index + 1

    initial = ruin, first, jnp.int32(0)
    return lax.while_loop(lambda carry: (carry[1] > 0) & (carry[2] < span), visit_node, initial)[0]


def _insert_cheapest(
    problem: RoutingTables, routes: Routes, customer: Array, random_bits: Array
) -> Routes:
    """Insert `customer` at the cheapest feasible position, or in a new route if that is cheaper."""
    predecessors, successors = routes.solution
    lengths_in, lengths_out = problem.get_lengths_to(customer), problem.get_lengths_from(customer)
    infinity = jnp.asarray(_INFINITE_LENGTHS[lengths_in.dtype.name], lengths_in.dtype)
    # An unsigned index needs one bounds check, not two.
    next_nodes, route_ids = successors.astype(jnp.uint32), routes.route_ids.astype(jnp.uint32)
    detours_after = lengths_in + gather(materialise(lengths_out), next_nodes) - routes.edge_lengths
    detours_before = jnp.where(  # Only the first customer of a route needs this position too.
        predecessors == 0, lengths_in[0] + lengths_out - problem.get_lengths_from(0), infinity
    )
    detours = jnp.minimum(detours_after, detours_before)
    can_fit = gather(routes.free_capacities, route_ids) >= decode_item(problem.demands, customer)
    if problem.max_length is not None:
        durations = problem.compute_duration(detours) + decode_item(problem.service_times, customer)
        can_fit &= gather(routes.free_times, route_ids) >= durations
    can_fit &= expand_noise(random_bits, problem.n) > _BLINK_THRESHOLD
    anchor, gain = find_first_maximum(materialise(jnp.where(can_fit, -detours, -infinity)))

    has_vehicle = True if problem.vehicles is None else routes.route_count < problem.vehicles
    is_new_route = (gain == -infinity) | (has_vehicle & (lengths_in[0] + lengths_out[0] < -gain))
    after = get_item(successors, anchor)
    via_length = problem.get_length(anchor, customer) + problem.get_length(customer, after)
    is_first = via_length - get_item(routes.edge_lengths, anchor) > -gain
    before = jnp.where(is_first | is_new_route, 0, anchor)
    after = jnp.where(is_new_route, 0, jnp.where(is_first, anchor, after))
    route = get_item(routes.route_ids, anchor)
    route = update_in_place_if(is_new_route, lambda _: routes.find_empty_route(), route)
    return routes.insert_customer(problem, customer, route, *materialise((before, after)))


def _to_index(random_bits: Array, size: Any) -> Array:
    return (random_bits % jnp.uint32(size)).astype(jnp.int32)
