"""Partition refinement after Fiduccia and Mattheyses, for any number of parts.

A move's gain is the reduction of the cut. A search moves boundary vertices in order of gain, each
at most once, and then rolls back to its best state. A move may overload a part, and the next must
then leave that part. Even passes are one global search from the complete boundary. Odd passes are
many localised searches, each from one boundary vertex.

Each part has a bucket priority queue of its vertices. Solutions, gains and locks are [n].
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import find_first_maximum, sum_fixed_order, tree_reduce
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, draw_uint32
from acojax.padding import get_size
from acojax.problems.arithmetic import decode_item
from acojax.problems.partition.coarsening import Graph, add_to_item

_EMPTY = 0  # The null entry, and the maximum bucket of an empty queue.
_MIN_ROUNDED_GAIN, _MANTISSA_BITS = 16, 3  # Larger gains share 2^3 buckets per power of two.
_BUCKETS_PER_BYTE = 128  # Of a gain's dtype. Half of them are for negative gains.
_EXTRA_QUEUE_ENTRIES = 2**14  # In addition to two per vertex.
_MIN_INT32, _MAX_INT32 = -(2**31), 2**31 - 1
_MAX_PASSES = 8
_MAX_STAGNANT_MOVES = 1000
_GLOBAL_TOLERANCE, _LOCAL_TOLERANCE = 30, 3  # The number of equal losses that ends a search.
# A vertex with more arcs stays locked for its pass, or every localised search would scan them all.
_MAX_UNLOCKED_DEGREE = 32


class GainQueue(NamedTuple):
    """Buckets are linked stacks. Deletion is lazy: only a vertex's latest entry is valid."""

    max_buckets: Array  # [part]: all higher buckets are empty.
    stack_tops: Array  # [part, bucket], flattened: the latest entry.
    vertices: Array  # [entry], from entry 1.
    stack_indices: Array  # [entry]: its index in `stack_tops`.
    next_entries: Array  # [entry]: the one below it in its stack.
    entry_count: Array

    @staticmethod
    def create(part_count: int, capacity: int, gain_dtype: Any) -> "GainQueue":
        stack_count = _BUCKETS_PER_BYTE * gain_dtype.itemsize * part_count
        shapes = part_count, stack_count, *[capacity + 1] * 3, ()
        return GainQueue(*(jnp.zeros(shape, jnp.int32) for shape in shapes))

    @property
    def buckets_per_part(self) -> int:
        return len(self.stack_tops) // len(self.max_buckets)

    def clear_entries(self) -> "GainQueue":
        def clear_stack(index: Array, stack_tops: Array) -> Array:
            return set_item(stack_tops, get_item(self.stack_indices, index + 1), np.int32(_EMPTY))

        stack_tops = lax.fori_loop(jnp.int32(0), self.entry_count, clear_stack, self.stack_tops)
        zeros = jnp.zeros_like(self.max_buckets)
        return self._replace(max_buckets=zeros, stack_tops=stack_tops, entry_count=jnp.int32(0))

    def push_entry(self, part: Array, vertex: Array, gain: Array) -> "GainQueue":
        """Add an entry, whose index is the new `entry_count`."""
        bucket, entry = _compute_bucket(gain), self.entry_count + 1
        stack = materialise(self.buckets_per_part * part + bucket)
        next_entry, entry = materialise((get_item(self.stack_tops, stack), entry))
        max_bucket = jnp.maximum(get_item(self.max_buckets, part), stack % self.buckets_per_part)
        return GainQueue(
            set_item(self.max_buckets, part, max_bucket),
            set_item(self.stack_tops, stack, entry),
            set_item(self.vertices, entry, vertex),
            set_item(self.stack_indices, entry, stack),
            set_item(self.next_entries, entry, next_entry),
            entry,
        )

    def pop_entry(self, part: Array) -> tuple["GainQueue", Array]:
        """Remove and return the latest entry in the highest bucket of `part`."""
        first_stack = self.buckets_per_part * part
        stack = materialise(first_stack + get_item(self.max_buckets, part))
        entry = materialise(get_item(self.stack_tops, stack))
        stack_tops = set_item(self.stack_tops, stack, get_item(self.next_entries, entry))

        def is_empty(stack: Array) -> Array:
            return (get_item(stack_tops, stack) == _EMPTY) & (stack > first_stack)

        max_bucket = lax.while_loop(is_empty, lambda stack: stack - 1, stack) - first_stack
        max_buckets = set_item(self.max_buckets, part, max_bucket)
        return self._replace(max_buckets=max_buckets, stack_tops=stack_tops), entry


class SearchState(NamedTuple):
    """A partition during refinement. In its methods, `capacity` is the maximum load of a part."""

    solution: Array
    loads: Array  # [part]
    gains: Array  # An upper bound on each vertex's best gain. With two parts it is exact.
    queue: GainQueue
    entries: Array  # Each vertex's latest queue entry or, once it has moved, the negative lock.

    @staticmethod
    def from_solution(graph: Graph, solution: Array, part_count: int) -> "SearchState":
        def set_gain(vertex: Array, gains: Array) -> Array:
            def add_arc(neighbour: Array, weight: Array, gain: Array) -> Array:
                return gain + jnp.where(get_item(solution, neighbour) == part, -weight, weight)

            part = get_item(solution, vertex)
            return set_item(gains, vertex, graph.fold_arcs(vertex, add_arc, jnp.zeros((), dtype)))

        zeros, dtype = jnp.zeros_like(solution), graph.degrees.dtype
        gains = graph.fold_vertices(set_gain, zeros.astype(dtype))
        loads = graph.compute_loads(solution, part_count)
        queue = GainQueue.create(part_count, _count_queue_entries(len(solution)), dtype)
        return SearchState(solution, loads, gains, queue, zeros)

    def compute_overload(self, capacity: Array) -> Array:
        return sum_fixed_order(jnp.maximum(self.loads - capacity, 0))

    def select_part(self, capacity: Array) -> Array:
        """Return the heaviest part if it is overloaded, or else the one with the highest gain."""
        heaviest, load = find_first_maximum(self.loads)
        return jnp.where(load > capacity, heaviest, find_first_maximum(self.queue.max_buckets)[0])

    def find_best_move(self, graph: Graph, vertex: Array, capacity: Array) -> tuple[Array, ...]:
        """Return the best allowed target part, its gain, and the best gain over all parts.

        From an overloaded part, the target must be the lightest or stay below that part's load.
        """
        part, loads = get_item(self.solution, vertex), self.loads
        weights = graph.compute_connectivity(vertex, self.solution, len(loads))
        load, is_other = get_item(loads, part), lax.iota(np.int32, len(loads)) != part
        no_gain = np.iinfo(weights.dtype).min
        no_gains = jnp.full_like(weights, no_gain)
        gains = materialise(jnp.where(is_other, weights - get_item(weights, part), no_gains))
        min_load = tree_reduce(lax.min, loads, neutral=_MAX_INT32)
        is_lighter = loads <= jnp.maximum(load - 1 - get_item(graph.weights, vertex), min_load)
        allowed_gains = materialise(jnp.where(is_lighter | (load <= capacity), gains, no_gains))
        maxima = [tree_reduce(lax.max, x, neutral=no_gain) for x in (allowed_gains, gains)]
        gain, max_gain = materialise(maxima)
        is_best = (allowed_gains == gain) & is_other
        target, _ = find_first_maximum(jnp.where(is_best, -loads, _MIN_INT32))
        return materialise((target, gain, max_gain))

    def enqueue_vertex(self, vertex: Array, gain: Array) -> "SearchState":
        queue = self.queue.push_entry(get_item(self.solution, vertex), vertex, gain)
        return self._replace(queue=queue, entries=set_item(self.entries, vertex, queue.entry_count))

    def move_vertex(self, graph: Graph, vertex: Array, target: Array, lock: Any) -> "SearchState":
        """Unless `lock` is None, also lock `vertex` and enqueue its unlocked neighbours."""
        is_bisection = len(self.loads) == 2
        gain = -get_item(self.gains, vertex) if is_bisection else decode_item(graph.degrees, vertex)
        vertex, origin, reverse_gain = materialise((vertex, get_item(self.solution, vertex), gain))

        def update_neighbour(neighbour: Array, weight: Array, state: SearchState) -> SearchState:
            part = get_item(state.solution, neighbour)
            factor = jnp.where(part == origin, 2, jnp.where(part == target, -1 - is_bisection, 1))
            degree, gain = decode_item(graph.degrees, neighbour), get_item(state.gains, neighbour)
            gain = materialise(gain + jnp.minimum(factor * weight, degree - gain))  # No overflow.
            state = state._replace(gains=set_item(state.gains, neighbour, gain))
            if lock is None:
                return state
            is_free = get_item(state.entries, neighbour) != lock
            return update_in_place_if(is_free, lambda x: x.enqueue_vertex(neighbour, gain), state)

        weight = get_item(graph.weights, vertex)
        state = self._replace(
            solution=set_item(self.solution, vertex, target),
            loads=add_to_item(add_to_item(self.loads, origin, -weight), target, weight),
            gains=set_item(self.gains, vertex, reverse_gain),
            entries=self.entries if lock is None else set_item(self.entries, vertex, lock),
        )
        return graph.fold_arcs(vertex, update_neighbour, state)


class MoveLog(NamedTuple):
    """The moves of one search. States are compared by overload first, and then by cut."""

    moves: Array  # [n]: vertex * part_count + the part that it left.
    length: Array
    best_length: Array  # The number of moves that lead to the best state.
    best_overload: Array
    loss: Array  # The current cut minus that of the best state.
    squared_gain_sum: Array  # Over the moves since the best state.

    def append_move(self, move: Array, gain: Array, overload: Array) -> "MoveLog":
        length, loss = self.length + 1, self.loss - gain
        is_best = (overload < self.best_overload) | ((overload == self.best_overload) & (loss < 0))
        is_best = materialise(is_best)
        return MoveLog(
            set_item(self.moves, self.length, move),
            length,
            jnp.where(is_best, length, self.best_length),
            jnp.minimum(overload, self.best_overload),
            jnp.where(is_best, 0, loss),
            jnp.where(is_best, 0, self.squared_gain_sum + gain.astype(jnp.float32) ** 2),
        )

    def can_improve(self, tolerance: Array) -> Array:
        """Return whether the loss is plausible for a random walk of the gains without drift."""
        squared_loss = jnp.maximum(self.loss, 0).astype(jnp.float32) ** 2
        is_plausible = squared_loss <= tolerance * self.squared_gain_sum
        is_plausible |= self.best_overload > 0
        return is_plausible & (self.length - self.best_length < _MAX_STAGNANT_MOVES)


def refine_partition(
    graph: Graph,
    solution: Array,
    source: Array,
    shape: tuple[int, int],
    capacity: Array,
    key: Array,
) -> Array:
    """Reduce the overload and the cut of `solution`, until two passes in a row improve nothing.

    `shape` is the problem's: n, which may be a `PaddedSize`, and the number of parts.

    `start_passes`, [n], holds the pass in which each vertex starts a localised search: pass 1 where
    `solution` differs from `source`, and the next odd pass after a move that is not rolled back.
    """
    n, part_count = shape
    max_entry_count = _count_queue_entries(get_size(n)) - graph.size  # Leaves space for one move.
    pass_bits = materialise(draw_uint32(key, WideCounter.zero(), Stream.SEARCH, _MAX_PASSES)[0])

    def run_pass(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, moves, start_passes, pass_index, last_improving_pass = carry
        is_global, order_bits, lock = materialise(
            (pass_index % 2 == 0, get_item(pass_bits, pass_index), ~pass_index)
        )

        def enqueue_start(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, start_passes, index = carry

            def should_skip(index: Array) -> Array:
                vertex = graph.get_shuffled_vertex(order_bits, index)
                is_boundary = get_item(state.gains, vertex) > -decode_item(graph.degrees, vertex)
                is_overloaded = get_item(state.loads, get_item(state.solution, vertex)) > capacity
                is_local_start = (get_item(start_passes, vertex) == pass_index) & is_boundary
                is_in_range, is_global_start = index < graph.size, is_boundary | is_overloaded
                return is_in_range & ~jnp.where(is_global, is_global_start, is_local_start)

            index = lax.while_loop(should_skip, lambda x: x + 1, index)
            vertex = materialise(graph.get_shuffled_vertex(order_bits, index))
            is_free = (index < graph.size) & (get_item(state.entries, vertex) != lock)
            state = update_in_place_if(
                is_free, lambda x: x.enqueue_vertex(vertex, get_item(x.gains, vertex)), state
            )
            return state, start_passes, index + 1

        def should_enqueue(carry: tuple[Any, ...]) -> Array:
            state, _, index = carry
            return (index < graph.size) & (is_global | (state.queue.entry_count == 0))

        def run_search(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, moves, start_passes, index, last_improving_pass = carry
            carry = state, start_passes, index
            state, start_passes, index = lax.while_loop(should_enqueue, enqueue_start, carry)
            tolerance = jnp.float32(jnp.where(is_global, _GLOBAL_TOLERANCE, _LOCAL_TOLERANCE))
            state, log = _move_vertices(
                graph, state, moves, capacity, lock, tolerance, max_entry_count
            )
            state, start_passes = _undo_moves(graph, state, log, start_passes, pass_index, lock)
            state = state._replace(queue=state.queue.clear_entries())
            last_improving_pass = jnp.where(log.best_length > 0, pass_index, last_improving_pass)
            return state, log.moves, start_passes, index, last_improving_pass

        carry = state, moves, start_passes, jnp.int32(0), last_improving_pass
        carry = lax.while_loop(lambda x: x[3] < graph.size, run_search, carry)
        return *carry[:3], pass_index + 1, carry[4]

    def should_continue(carry: tuple[Any, ...]) -> Array:
        *_, pass_index, last_improving_pass = carry
        return (pass_index < _MAX_PASSES) & (pass_index - last_improving_pass <= 2)

    state = SearchState.from_solution(graph, solution, part_count)
    start_passes = (solution != source).astype(jnp.int32)
    carry = state, jnp.zeros_like(solution), start_passes, jnp.int32(0), jnp.int32(-1)
    return lax.while_loop(should_continue, run_pass, carry)[0].solution


def _move_vertices(
    graph: Graph,
    state: SearchState,
    moves: Array,
    capacity: Array,
    lock: Array,
    tolerance: Array,
    max_entry_count: Array,
) -> tuple[SearchState, MoveLog]:
    """Move queued vertices while `MoveLog.can_improve`. `moves` is the buffer of the log."""

    def pop_vertex(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, log, part = carry
        part, bucket = materialise((part, get_item(state.queue.max_buckets, part)))
        queue, entry = state.queue.pop_entry(part)
        vertex = materialise(get_item(queue.vertices, entry))

        def try_move(carry: tuple[SearchState, MoveLog]) -> tuple[SearchState, MoveLog]:
            state, log = carry
            target, gain, max_gain = state.find_best_move(graph, vertex, capacity)

            def apply_move(carry: tuple[SearchState, MoveLog]) -> tuple[SearchState, MoveLog]:
                state = carry[0].move_vertex(graph, vertex, target, lock)
                move = vertex * len(state.loads) + part
                return state, carry[1].append_move(move, gain, state.compute_overload(capacity))

            is_best = materialise(_compute_bucket(gain) >= bucket)  # The queue held only a bound.
            state = state._replace(gains=set_item(state.gains, vertex, max_gain))
            state = update_in_place_if(~is_best, lambda x: x.enqueue_vertex(vertex, gain), state)
            return update_in_place_if(is_best, apply_move, (state, log))

        is_latest = get_item(state.entries, vertex) == entry
        state, log = update_in_place_if(is_latest, try_move, (state._replace(queue=queue), log))
        return state, log, state.select_part(capacity)

    def should_continue(carry: tuple[Any, ...]) -> Array:
        state, log, part = carry
        has_queue_capacity = state.queue.entry_count <= max_entry_count
        has_entry = get_item(state.queue.max_buckets, part) != _EMPTY
        return has_entry & has_queue_capacity & log.can_improve(tolerance)

    zero, loss = jnp.int32(0), jnp.zeros((), state.gains.dtype)
    log = MoveLog(moves, zero, zero, state.compute_overload(capacity), loss, jnp.float32(0))
    carry = state, log, state.select_part(capacity)
    return lax.while_loop(should_continue, pop_vertex, carry)[:2]


def _undo_moves(
    graph: Graph, state: SearchState, log: MoveLog, starts: Array, pass_index: Array, lock: Array
) -> tuple[SearchState, Array]:
    """Restore the best state, unlock the moved vertices, and update their passes in `starts`."""

    def revisit_move(offset: Array, carry: tuple[SearchState, Array]) -> tuple[SearchState, Array]:
        state, starts = carry
        index = log.length - 1 - offset
        vertex, part = materialise(divmod(get_item(log.moves, index), len(state.loads)))
        is_kept, start = index < log.best_length, get_item(starts, vertex)
        start = jnp.where(is_kept, pass_index + 1 | 1, jnp.where(start == pass_index, -1, start))
        state = update_in_place_if(
            ~is_kept, lambda x: x.move_vertex(graph, vertex, part, None), state
        )
        degree = get_item(graph.offsets, vertex + 1) - get_item(graph.offsets, vertex)
        entries = set_item(state.entries, vertex, jnp.where(degree > _MAX_UNLOCKED_DEGREE, lock, 0))
        return state._replace(entries=entries), set_item(starts, vertex, start)

    return lax.fori_loop(jnp.int32(0), log.length, revisit_move, (state, starts))


def _count_queue_entries(n: Any) -> Any:
    return 2 * n + _EXTRA_QUEUE_ENTRIES


def _compute_bucket(gain: Array) -> Array:
    """Return a bucket index that is linear in small gains and logarithmic in large ones."""
    bits = lax.bitcast_convert_type(abs(gain).astype(jnp.float32), np.int32)
    bits -= np.float32(_MIN_ROUNDED_GAIN).view(np.int32)
    rounded = _MIN_ROUNDED_GAIN + (bits >> 23 - _MANTISSA_BITS)
    offset = jnp.where(abs(gain) < _MIN_ROUNDED_GAIN, gain, jnp.sign(gain) * rounded)
    return _BUCKETS_PER_BYTE * gain.dtype.itemsize // 2 + offset.astype(np.int32)
