"""Tabu search on the disjunctive graph of a shop schedule.

Arcs lead from each operation to its successors on its machine and in its job. The makespan is the
length of a critical (longest) path, whose consecutive operations on one machine or in one job form
a block. A step moves one operation within its block so that the block's first or last changes.
Moves are evaluated without applying them, after Balas and Vazacopoulos (1998).

Arrays are flat and indexed by operation, with index n, after any padding, as the sentinel for no
operation. Functions take a `direction`, so that a backward move is a forward move in the reversed
graph.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module
from acojax.backend.primitives import get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import find_first_maximum, tree_reduce
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, draw_uint32_at
from acojax.padding import get_size

_FORWARD, _BACKWARD = 0, 1  # Directions.
_MACHINE, _JOB = _ARC_TYPES = 0, 1
_NO_ARC = np.int32(-1)
_LEHMER_MULTIPLIER = np.uint32(0x2C9277B5)  # Generates cheap noise that breaks ties.
_MIN_TENURE, _TENURE_RANGE = 7, np.uint32(6)  # In steps.
_OPEN_SHOP_STEPS, _JOB_SHOP_STEPS = 5, 100  # Per operation.
_MAX_STEPS_TIMES_OPERATIONS = 3 * 10**7


class ShopData(NamedTuple):
    """What the search reads of a `Shop`, which documents these fields. No array is encoded."""

    is_job_shop: bool
    n: int
    shape: tuple[int, int]
    resource_count: int
    durations: Array
    machines: Array
    jobs: Array
    rival_rows: Array
    max_load: Array


class Move(NamedTuple):
    """Moves `operation` just past `target`, which follows it in `direction` along `arc_type`."""

    direction: Array
    arc_type: Array
    operation: Array
    target: Array


class DisjunctiveGraph(NamedTuple):
    """A schedule. An operation's tail is its longest path in a direction, itself included."""

    order: Array  # [n]: a topological order of the operations.
    indices: Array  # [n + 1]: each operation's index in `order`.
    successors: Array  # [n + 1, direction, arc_type], flattened.
    tails: Array  # [direction, n + 1], flattened. A backward tail is the earliest end time.
    makespan: Array

    @staticmethod
    def from_order(shop: ShopData, order: Array) -> "DisjunctiveGraph":
        def append_operation(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            successors, last_operations = carry
            operation = get_item(order, index)
            resources = get_item(shop.machines, operation), get_item(shop.jobs, operation)
            predecessors = materialise([get_item(last_operations, x) for x in resources])
            for arc_type, predecessor in enumerate(predecessors):
                successors = _add_arc(successors, _FORWARD, arc_type, predecessor, operation)
                last_operations = set_item(last_operations, resources[arc_type], operation)
            return successors, last_operations

        n, size, zero = shop.n, jnp.int32(get_size(shop.n)), jnp.int32(0)
        carry = tuple(jnp.full(x, n, jnp.int32) for x in (4 * (n + 1), shop.resource_count))
        successors, _ = lax.fori_loop(zero, size, append_operation, carry)
        tails = jnp.zeros(2 * (n + 1), shop.durations.dtype)
        graph = DisjunctiveGraph(order, invert_order(order, n), successors, tails, tails[0])
        return graph._update_tails(shop, zero, size - 1)

    def get_successor(self, direction: Any, arc_type: Any, operation: Array) -> Array:
        return get_item(self.successors, 4 * operation + 2 * direction + arc_type)

    def get_tail(self, direction: Any, operation: Array) -> Array:
        return get_item(self.tails, direction * len(self.indices) + operation)

    def get_next_tail(self, direction: Any, arc_type: Any, operation: Array) -> Array:
        return self.get_tail(direction, self.get_successor(direction, arc_type, operation))

    def can_reach(self, shop: ShopData, direction: Array, first: Array, second: Array) -> Array:
        """Return False only if the tails prove that no path leads from `first` to `second`."""
        tail_gap = self.get_tail(direction, first) - self.get_tail(direction, second)
        head_gap = self.get_tail(1 - direction, second) - self.get_tail(1 - direction, first)
        is_possible = tail_gap >= get_item(shop.durations, first)
        is_possible &= head_gap >= get_item(shop.durations, second)
        return (first == second) | ((first < shop.n) & is_possible)

    def find_critical_path(self, shop: ShopData, noise: Array) -> tuple[Array, Array, Array]:
        """Return its operations from index 1, the type of the arc after each, and their count."""

        def follow_arc(carry: Any) -> Any:
            operation, length, path, arc_types = carry
            machine_tail, job_tail = (
                self.get_next_tail(_FORWARD, x, operation) for x in _ARC_TYPES
            )
            tie_breaker = (noise >> (length & 31).astype(jnp.uint32) & 1).astype(jnp.int32)
            arc_type = (job_tail + tie_breaker > machine_tail).astype(jnp.int32)
            successor = self.get_successor(_FORWARD, arc_type, operation)
            arc_type = jnp.where(successor < shop.n, arc_type, _NO_ARC)
            length += 1
            path = set_item(path, length, operation)
            return successor, length, path, set_item(arc_types, length, arc_type)

        first, _ = find_first_maximum(self.tails[: shop.n])
        empty = jnp.full(shop.n + 1, _NO_ARC)
        carry = first, jnp.int32(0), empty, empty
        _, length, path, arc_types = lax.while_loop(lambda x: x[0] < shop.n, follow_arc, carry)
        return path, arc_types, length

    def apply_move(self, shop: ShopData, move: Move) -> "DisjunctiveGraph":
        direction, arc_type, operation, target = move
        previous = self.get_successor(1 - direction, arc_type, operation)
        old_next, new_next = (self.get_successor(direction, arc_type, x) for x in move[2:])
        start, stop = get_item(self.indices, operation), get_item(self.indices, target)
        previous, old_next, new_next, start, stop = materialise(
            (previous, old_next, new_next, start, stop)
        )
        successors = self.successors
        for arc in (previous, old_next), (target, operation), (operation, new_next):
            successors = _add_arc(successors, direction, arc_type, *arc)
        graph = self._replace(successors=successors)._repair_order(direction, start, stop)
        return graph._update_tails(shop, jnp.minimum(start, stop), jnp.maximum(start, stop))

    def _repair_order(self, direction: Array, start: Array, stop: Array) -> "DisjunctiveGraph":
        """Between these indices, move `order[start]` and its descendants last, keeping order."""
        stride, count = 1 - 2 * direction, abs(stop - start) + 1

        def classify_operation(offset: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            # Delayed operations fill `buffer` from the back, and are marked by an index of -1.
            indices, buffer, kept_count = carry
            operation = get_item(self.order, start + stride * offset)
            has_delayed_parent = [
                get_item(indices, self.get_successor(1 - direction, arc_type, operation)) < 0
                for arc_type in _ARC_TYPES
            ]
            is_delayed = materialise((offset == 0) | has_delayed_parent[0] | has_delayed_parent[1])
            slot = jnp.where(is_delayed, count - 1 - (offset - kept_count), kept_count)
            indices = set_item(indices, operation, -is_delayed.astype(jnp.int32))
            return indices, set_item(buffer, slot, operation), kept_count + ~is_delayed

        zero = jnp.int32(0)
        carry = self.indices, jnp.zeros_like(self.order), zero
        indices, buffer, kept_count = lax.fori_loop(zero, count, classify_operation, carry)

        def write_operation(offset: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            order, indices = carry
            slot = jnp.where(offset < kept_count, offset, count - 1 - offset + kept_count)
            operation, index = get_item(buffer, slot), start + stride * offset
            return set_item(order, index, operation), set_item(indices, operation, index)

        order, indices = lax.fori_loop(zero, count, write_operation, (self.order, indices))
        return self._replace(order=order, indices=indices)

    def _update_tails(self, shop: ShopData, low: Array, high: Array) -> "DisjunctiveGraph":
        """Recompute the tails that a change of `order` from `low` to `high` can affect."""

        def update_tail(direction: int, start: Array, offset: Array, tails: Array) -> Array:
            graph = self._replace(tails=tails)
            operation = get_item(self.order, start + (-offset if direction == _FORWARD else offset))
            next_tail = lax.max(*(graph.get_next_tail(direction, x, operation) for x in _ARC_TYPES))
            tail = next_tail + get_item(shop.durations, operation)
            return set_item(tails, direction * (shop.n + 1) + operation, materialise(tail))

        tails, size = self.tails, get_size(shop.n)
        for direction, start, count in (_BACKWARD, low, size - low), (_FORWARD, high, high + 1):
            loop_body = partial(update_tail, direction, start)
            tails = lax.fori_loop(jnp.int32(0), count, loop_body, tails)
        return self._replace(tails=tails, makespan=tree_reduce(lax.max, tails[: shop.n]))


def invert_order(order: Array, n: int) -> Array:
    """Return [n + 1]: each operation's index in `order`, and n for the sentinel and padding."""

    def write_index(index: Array, indices: Array) -> Array:
        return set_item(indices, get_item(order, index), index)

    size = jnp.int32(get_size(n))
    return lax.fori_loop(jnp.int32(0), size, write_index, jnp.full(n + 1, n, jnp.int32))


def count_tabu_steps(n: Any, is_job_shop: bool) -> Any:
    xp = get_array_module(n)
    steps_per_operation = _JOB_SHOP_STEPS if is_job_shop else _OPEN_SHOP_STEPS
    return xp.minimum(steps_per_operation * n, _MAX_STEPS_TIMES_OPERATIONS // n)


def run_tabu_search(shop: ShopData, order: Array, key: Array) -> Array:
    """Return the best topological order, [n], that a search from `order` visits.

    For each ordered pair of rivals, `expiries` holds the step until which it is tabu to restore.
    """
    step_count = count_tabu_steps(get_size(shop.n), shop.is_job_shop)
    no_move_rank = _get_no_move_rank(shop)

    def run_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, graph, expiries, best_order, best_makespan = carry
        noise, tenure_bits = materialise(
            draw_uint32_at(key, WideCounter(jnp.int32(0), step), Stream.SEARCH, jnp.uint32(0))
        )
        selection = _select_move(shop, graph, expiries, step, best_makespan, noise | 1)
        rank, move, _ = materialise(selection)
        expiry = step + _MIN_TENURE + (tenure_bits % _TENURE_RANGE).astype(jnp.int32)

        def apply_move(state: tuple[DisjunctiveGraph, Array]) -> tuple[DisjunctiveGraph, Array]:
            graph, expiries = state
            expiries = _forbid_reversal(shop, graph, expiries, move, expiry)
            return graph.apply_move(shop, move), expiries

        graph, expiries = update_in_place_if(rank < no_move_rank, apply_move, (graph, expiries))
        is_best = graph.makespan < best_makespan
        best_order = update_in_place_if(is_best, lambda _: graph.order, best_order)
        step = jnp.where(rank < no_move_rank, step + 1, step_count)
        return step, graph, expiries, best_order, jnp.minimum(best_makespan, graph.makespan)

    def should_continue(carry: tuple[Any, ...]) -> Array:
        step, *_, best_makespan = carry
        return (step < step_count) & (best_makespan > shop.max_load)

    graph = DisjunctiveGraph.from_order(shop, order)
    carry = jnp.int32(0), graph, jnp.zeros(np.prod(shop.shape), jnp.int32), order, graph.makespan
    return lax.while_loop(should_continue, run_step, carry)[3]


class _Selection(NamedTuple):
    rank: Array  # The estimated makespan or, for a tabu move, a random larger number.
    move: Move
    noise: Array


def _select_move(
    shop: ShopData,
    graph: DisjunctiveGraph,
    expiries: Array,
    step: Array,
    best_makespan: Array,
    noise: Array,
) -> _Selection:
    """Return the move of lowest rank. An estimate below `best_makespan` lifts a tabu.

    The estimate is the longest path through the operations that the move reorders.
    """
    path, arc_types, length = graph.find_critical_path(shop, noise)

    def scan_block(scan_index: Array, best: _Selection) -> _Selection:
        """Try the moves of one end of a critical arc, towards the other end and beyond."""
        direction, index = scan_index & 1, (scan_index >> 1) + 1 + (scan_index & 1)
        stride, reverse = 1 - 2 * direction, 1 - direction
        operation, arc_type = get_item(path, index), get_item(arc_types, index - direction)
        is_block_start = get_item(arc_types, index - direction - stride) != arc_type
        other_type = 1 - arc_type
        successor = graph.get_successor(direction, other_type, operation)

        def try_next_target(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            # `end` and `longest_path` cover the operations that `operation` has passed.
            index, _, end, longest_path, is_tabu, best = carry
            index += stride
            target = get_item(path, index)
            end = jnp.maximum(end, graph.get_next_tail(reverse, other_type, target))
            end += get_item(shop.durations, target)
            target_path = end + graph.get_next_tail(direction, other_type, target)
            longest_path = jnp.maximum(longest_path, target_path)
            head = jnp.maximum(end, graph.get_next_tail(reverse, other_type, operation))
            tail = graph.get_next_tail(direction, arc_type, target)
            tail = jnp.maximum(tail, graph.get_tail(direction, successor))
            estimate = jnp.maximum(longest_path, head + get_item(shop.durations, operation) + tail)
            pair_index = _get_pair_index(shop, direction, arc_type, target, operation)
            is_tabu |= get_item(expiries, pair_index) > step
            has_next_target = get_item(arc_types, index - direction) == arc_type
            is_acyclic = ~graph.can_reach(shop, direction, successor, target)
            noise = best.noise * _LEHMER_MULTIPLIER
            jitter = (noise >> 24).astype(jnp.int32)
            is_forbidden = is_tabu & (estimate >= best_makespan)
            rank = jnp.where(is_forbidden, no_move_rank // 2 + 1 + jitter, estimate)
            is_candidate = is_acyclic & (is_block_start | ~has_next_target)
            is_best = is_candidate & (rank - (jitter & 1) < best.rank)
            move = Move(direction, arc_type, operation, target)
            move = Move(*(jnp.where(is_best, *x) for x in zip(move, best.move, strict=True)))
            best = _Selection(jnp.where(is_best, rank, best.rank), move, noise)
            return index, has_next_target & is_acyclic, end, longest_path, is_tabu, best

        can_move = (arc_type != _JOB) | (not shop.is_job_shop)
        end = graph.get_next_tail(reverse, arc_type, operation)
        carry = index, can_move, end, jnp.zeros_like(no_move_rank), jnp.bool_(False), best
        return lax.while_loop(lambda x: x[1], try_next_target, carry)[-1]

    zero, no_move_rank = jnp.int32(0), _get_no_move_rank(shop)
    no_move = _Selection(no_move_rank, Move(zero, zero, zero, zero), noise)
    return lax.fori_loop(zero, 2 * (length - 1), scan_block, no_move)


def _forbid_reversal(
    shop: ShopData, graph: DisjunctiveGraph, expiries: Array, move: Move, expiry: Array
) -> Array:
    """Set `expiry` for each ordered pair of operations that `move` is about to reverse."""

    def forbid_pair(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        other = graph.get_successor(move.direction, move.arc_type, carry[0])
        index = _get_pair_index(shop, move.direction, move.arc_type, move.operation, other)
        return other, set_item(carry[1], index, expiry)

    return lax.while_loop(lambda x: x[0] != move.target, forbid_pair, (move.operation, expiries))[1]


def _get_pair_index(shop: ShopData, direction: Array, arc_type: Array, *pair: Array) -> Array:
    """Return the flat index of the component that orders `pair` as given, in `direction`."""
    earlier, later = (jnp.where(direction == _FORWARD, a, b) for a, b in (pair, pair[::-1]))
    return get_item(shop.rival_rows, arc_type * shop.n + later) * shop.n + earlier


def _get_no_move_rank(shop: ShopData) -> Array:
    """Return the maximum rank. The ranks of tabu moves start at half of it."""
    return jnp.asarray(np.iinfo(shop.durations.dtype).max, shop.durations.dtype)


def _add_arc(successors: Array, direction: Any, arc_type: Any, start: Array, end: Array) -> Array:
    successors = set_item(successors, 4 * start + 2 * direction + arc_type, end)
    return set_item(successors, 4 * end + 2 * (1 - direction) + arc_type, start)
