"""2-opt, Or-opt and 3-opt: first-improvement descent for one core, steepest descent for `vmap`.

Moves are built in Lin and Kernighan's notation. A move removes the edge t1-t2, adds t2-t3 from a
neighbour list, removes t3-t4, adds t4-t5, removes t5-t6, and closes the tour with t6-t1. An
*offset* counts along the tour from t2, at offset 0, to t1, at the last offset.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_item, set_item, update_in_place_if
from acojax.padding import add_to_size, get_size
from acojax.problems.arithmetic import decode_item
from acojax.problems.base import BuiltinProblem
from acojax.problems.tsp.distances import CostScale, Lengths
from acojax.pytrees import label, pytree, static

_MAX_OR_OPT_SEGMENT = 3
_MIN_GAIN_EPSILONS = {4: 4, 8: 2}  # By item size, relative to the removed length.
# A length computed from coordinates may round differently in each use, so a descent could cycle.
_MAX_VISITS_PER_CITY, _MAX_PASSES = 1000, 20
_MOVES_PER_SCAN = 16  # Between convergence checks, each of which synchronises with the host.


class Move(NamedTuple):
    """Cuts before the offsets 0, `first_cut` and `second_cut`, and reversals of the segments.

    If t4 follows t3 and t6 follows t5, two segments swap and every edge keeps its direction.
    """

    gain: Array
    first_cut: Array
    second_cut: Array
    t4_follows: Array
    t6_follows: Array

    @staticmethod
    def create_empty(dtype: Any) -> "Move":
        gain = jnp.zeros((), dtype)
        return Move(gain, jnp.int32(0), jnp.int32(0), jnp.bool_(False), jnp.bool_(False))

    def select_better(self, other: "Move") -> "Move":
        is_better = other.gain > self.gain
        return Move(*(jnp.where(is_better, y, x) for x, y in zip(self, other, strict=True)))

    def discard_if(self, condition: Array) -> "Move":
        return self._replace(gain=jnp.where(condition, 0, self.gain))


class PartialMove(NamedTuple):
    """The tour as an open path from `t1` to `path_end`, which is t2 or t4."""

    t1: Array
    path_end: Array
    removed: Array  # The total length of the removed edges.
    added: Array
    cut: Any = 0
    t4_follows: Any = False

    @property
    def partial_gain(self) -> Array:
        """The bound on the next added edge. Another t1 finds the gains that longer edges give."""
        return self.removed - self.added


class TourView(NamedTuple):
    """A tour, read from the index `origin` in `direction`, which is 1 or -1."""

    tour: Array
    indices: Array  # Each city's index in `tour`.
    size: Any  # The number of cities, without padding.
    origin: Array
    direction: Array

    def get_city(self, offset: Any) -> Array:
        return _read_item(self.tour, wrap_index(self.origin + self.direction * offset, self.size))

    def get_adjacent(self, city: Array, follows: Any) -> Array:
        """Return the city after `city` if `follows`, and else the one before it."""
        step = jnp.where(follows, self.direction, -self.direction)
        return _read_item(self.tour, _shift_index(_read_item(self.indices, city), step, self.size))

    def get_offset(self, city: Array) -> Array:
        offset = self.direction * (_read_item(self.indices, city) - self.origin)
        return jnp.where(offset < 0, offset + self.size, offset)


@pytree
class TourProblem(BuiltinProblem):
    """The part of `TSP` that local search reads. Arrays have a row for any dummy city too."""

    n: int = static()
    name: str = label()
    directed: bool = static()
    lengths: Lengths
    scale: CostScale
    nearest_cities: Any  # The ants' candidate lists.
    neighbours: Any  # Local search's lists, by increasing length. The last column is a sentinel.
    neighbour_lengths: Any
    spacing: Array  # The median length of a city's shortest edge.
    length_spread: Array  # The median difference between a city's sixth and first shortest edges.
    fixed_adjacency: Any  # `PathSet.adjacency` of the required edges, or None if there are none.

    @property
    def size(self) -> int:
        """The number of cities, with the dummy city of an open path."""
        return add_to_size(self.n, len(self.neighbours) - self.n)

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return not self.directed

    def get_length(self, origins: Array, targets: Array) -> Array:
        return self.lengths.get_edges(_to_unsigned(origins), _to_unsigned(targets))

    def get_removal_gain(self, origin: Array, target: Array) -> Array:
        """Return the length of an edge, or -inf if it is fixed."""
        if self.fixed_adjacency is None:
            return self.get_length(origin, target)
        successor, predecessor = get_item(self.fixed_adjacency, origin)
        is_fixed = (successor == target) | ((predecessor == target) & self.symmetric)
        return jnp.where(is_fixed, -jnp.inf, self.get_length(origin, target))

    def get_neighbour(self, city: Array, rank: Array) -> tuple[Array, Array]:
        """Return entry `rank` of the neighbour list of `city`, and the length of that edge."""
        index = _to_unsigned(city * self.neighbours.shape[1] + rank)
        neighbour = get_item(self.neighbours.ravel(), index)
        return neighbour, decode_item(self.neighbour_lengths.ravel(), index)

    def is_move_feasible(self, view: TourView, move: Move, is_requested: Array) -> Array:
        """Return whether `move` is requested and feasible. Subclasses add constraints here."""
        return is_requested


def wrap_index(index: Array, size: Any) -> Array:
    """Return `index % size`, for an `index` from `-size` to `2 * size - 1`."""
    return jnp.where(index < 0, index + size, jnp.where(index >= size, index - size, index))


def _shift_index(index: Array, step: Any, size: Any) -> Array:
    """Return `(index + step) % size`, for a valid `index` and a `step` of 1 or -1."""
    index = jnp.where(index + step == size, 0, index + step)
    return jnp.minimum(_to_unsigned(index), _to_unsigned(size - 1)).astype(jnp.int32)


def _to_unsigned(index: Any) -> Array:
    """XLA clamps every index, and an unsigned one on one side only, in half the instructions."""
    return lax.convert_element_type(index, np.uint32)


def _read_item(array: Array, index: Array) -> Array:
    return get_item(array, _to_unsigned(index))


def _write_item(array: Array, index: Array, value: Any) -> Array:
    return set_item(array, _to_unsigned(index), value)


def _start_move(tsp: TourProblem, view: TourView) -> PartialMove:
    t1 = _read_item(view.tour, _shift_index(view.origin, -view.direction, view.size))
    t2 = _read_item(view.tour, view.origin)
    return PartialMove(t1, t2, tsp.get_removal_gain(t2, t1), jnp.zeros((), tsp.lengths.dtype))


def _extend_move(
    tsp: TourProblem, view: TourView, path: PartialMove, rank: Array, t4_follows: Array
) -> PartialMove:
    """Add the edge to neighbour `rank` of t2, and remove t3-t4. If invalid, `removed` is -inf."""
    t3, added = tsp.get_neighbour(path.path_end, rank)
    offset, t4 = view.get_offset(t3), view.get_adjacent(t3, t4_follows)
    is_valid = (offset > (0 if tsp.directed else 1)) & (offset < view.size - 1)
    removed = jnp.where(is_valid, path.removed + tsp.get_removal_gain(t4, t3), -jnp.inf)
    return PartialMove(path.t1, t4, removed, added, offset + t4_follows, t4_follows)


def _close_two_opt(tsp: TourProblem, path: PartialMove) -> Move:
    gain = _compute_gain(path.removed, path.added + tsp.get_length(path.path_end, path.t1))
    gain = jnp.where(path.t4_follows, 0, gain)
    return Move(gain, path.cut, path.cut, path.t4_follows, jnp.bool_(True))


def _should_try_t5(tsp: TourProblem, path: PartialMove, rank: Array, method: str) -> Array:
    """Return whether the t5 of this `rank` can give a gain. If not, no higher rank can."""
    if method == "oropt":
        return rank < _MAX_OR_OPT_SEGMENT
    return tsp.get_neighbour(path.path_end, rank)[1] < path.partial_gain


def _close_three_opt(
    tsp: TourProblem, view: TourView, path: PartialMove, rank: Array, method: str
) -> Move:
    """Return the best move whose t5 is neighbour `rank` of t4 or, for Or-opt, at that offset."""
    if method == "oropt":
        offset, t5 = rank, view.get_city(rank)
        added = tsp.get_length(path.path_end, t5)
    else:
        t5, added = tsp.get_neighbour(path.path_end, rank)
        offset = view.get_offset(t5)

    def close_tour(t6_follows: bool) -> Move:
        cut, t6 = offset + t6_follows, view.get_adjacent(t5, t6_follows)
        is_tour = (cut > 0) & (cut < path.cut)
        if not t6_follows:
            is_tour = jnp.where(path.t4_follows, is_tour, cut > path.cut)
        removed = path.removed + tsp.get_removal_gain(t6, t5)
        gain = _compute_gain(removed, path.added + added + tsp.get_length(t6, path.t1))
        gain = jnp.where(is_tour, gain, 0)
        return Move(gain, path.cut, cut, path.t4_follows, jnp.bool_(t6_follows))

    move = close_tour(True)
    return move if tsp.directed or method == "oropt" else move.select_better(close_tour(False))


def _compute_gain(removed: Array, added: Array) -> Array:
    """Return `removed - added` if that exceeds the rounding error, and otherwise 0."""
    tolerance = _MIN_GAIN_EPSILONS[removed.dtype.itemsize] * np.finfo(removed.dtype).eps
    return jnp.where(added < removed * (1 - tolerance), removed - added, 0)


def _list_t4_sides(tsp: TourProblem, method: str) -> tuple[bool, ...]:
    """Return the values of `t4_follows`: True keeps all directions, and False permits 2-opt."""
    return (True,) if tsp.directed else (False,) if method == "2opt" else (False, True)


def _get_reversal(view: TourView, move: Move, step: Array) -> tuple[Array, Array]:
    """Return the first index and the length of reversal `step` of the three that apply `move`.

    The longest segment is handled last, by reversing the rest of the tour instead. That gives the
    same cycle with fewer writes, and after a swap it restores the direction.
    """
    size, cuts = view.size, (move.first_cut, move.second_cut)
    low, high = jnp.minimum(*cuts), jnp.maximum(*cuts)
    a, b, c = low, high - low, size - high
    longest = jnp.where((a >= b) & (a >= c), 0, jnp.where(b >= c, 1, 2))
    segment = wrap_index(longest + 1 + step, 3)

    def select_by_segment(*values: Any) -> Array:
        return jnp.where(segment == 0, values[0], jnp.where(segment == 1, values[1], values[2]))

    first, length = select_by_segment(0, low, high), select_by_segment(a, b, c)
    first = jnp.where(step == 2, first + length, first)
    length = jnp.where(step == 2, size - length, length)
    t4_follows, t6_follows = move.t4_follows, move.t6_follows
    is_reversed = select_by_segment(
        t4_follows | ~t6_follows, t4_follows | t6_follows, ~t4_follows | t6_follows
    )
    first = jnp.where(view.direction > 0, first, 1 - wrap_index(first + length, size))
    return wrap_index(view.origin + first, size), jnp.where(is_reversed, length, 0)


class CityQueue(NamedTuple):
    """A ring buffer of the cities around which to search, without duplicates."""

    buffer: Array
    is_queued: Array
    head: Array
    length: Array

    @staticmethod
    def create(cities: Array, size: Any, is_full: Any) -> "CityQueue":
        is_queued = jnp.full(len(cities), is_full)
        return CityQueue(cities, is_queued, jnp.int32(0), jnp.int32(size) * is_full)

    def push(self, city: Array) -> "CityQueue":
        def append_city(queue: CityQueue) -> CityQueue:
            buffer, is_queued, head, length = queue
            buffer = _write_item(buffer, wrap_index(head + length, len(buffer)), city)
            return CityQueue(
                buffer, _write_item(is_queued, city, jnp.bool_(True)), head, length + 1
            )

        return update_in_place_if(~_read_item(self.is_queued, city), append_city, self)

    def pop(self) -> tuple["CityQueue", Array]:
        city, head = (
            _read_item(self.buffer, self.head),
            _shift_index(self.head, 1, len(self.buffer)),
        )
        is_queued = _write_item(self.is_queued, city, jnp.bool_(False))
        return CityQueue(self.buffer, is_queued, head, self.length - 1), city


class DescentState(NamedTuple):
    tour: Array
    indices: Array  # Each city's index in `tour`.
    queue: CityQueue
    gain: Array
    size: Array  # The number of cities, without padding.

    @staticmethod
    def from_tour(tsp: TourProblem, tour: Array, is_queue_full: Any) -> "DescentState":
        def store_index(index: Array, indices: Array) -> Array:
            return _write_item(indices, _read_item(tour, index), jnp.int32(index))

        size = jnp.int32(get_size(tsp.size))
        indices = lax.fori_loop(jnp.int32(0), size, store_index, jnp.zeros_like(tour))
        queue = CityQueue.create(tour, size, is_queue_full)
        return DescentState(tour, indices, queue, jnp.zeros((), tsp.lengths.dtype), size)

    def get_view(self, origin: Array, direction: Any) -> TourView:
        return TourView(self.tour, self.indices, self.size, origin, direction)

    def apply_move(self, origin: Array, direction: Any, move: Move) -> "DescentState":
        def apply_reversal(step: Array, state: DescentState) -> DescentState:
            first, length = _get_reversal(state.get_view(origin, direction), move, step)
            return update_in_place_if(length > 0, lambda x: x.reverse_segment(first, length), state)

        return lax.fori_loop(0, 3, apply_reversal, self._replace(gain=self.gain + move.gain))

    def reverse_segment(self, first: Array, length: Array) -> "DescentState":
        """Reverse `length` cities from index `first`, and enqueue the ends of both new edges."""
        size = self.size

        def read_ends(tour: Array, indices: Array, count: Array, low: Array, high: Array) -> Any:
            # Reading one iteration ahead lets XLA write in place.
            return tour, indices, count, low, high, _read_item(tour, low), _read_item(tour, high)

        def swap_ends(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            tour, indices, count, low, high, left, right = carry
            for index, city in (low, right), (high, left):
                tour, indices = _write_item(tour, index, city), _write_item(indices, city, index)
            low, high = _shift_index(low, 1, size), _shift_index(high, -1, size)
            return read_ends(tour, indices, count - 2, low, high)

        def enqueue_end(end: Array, queue: CityQueue) -> CityQueue:
            index = wrap_index(first - 1 + (end & 1) + (end >> 1) * length, size)
            return queue.push(_read_item(tour, index))

        last = wrap_index(first + length - 1, size)
        start = read_ends(self.tour, self.indices, length, first, last)
        tour, indices, *_ = lax.while_loop(lambda carry: carry[2] > 1, swap_ends, start)
        queue = lax.fori_loop(0, 4, enqueue_end, self.queue)
        return self._replace(tour=tour, indices=indices, queue=queue)


def descend_first_improvement(tsp: TourProblem, tour: Array, method: str) -> Array:
    """Repeat passes over all cities until one finds no move: a move can enable a distant one."""

    def run_pass(carry: tuple[DescentState, Array]) -> tuple[DescentState, Array]:
        state, pass_count = carry
        queue = CityQueue.create(state.tour, state.size, True)
        state = state._replace(queue=queue, gain=jnp.zeros_like(state.gain))
        return process_queue(tsp, state, method), pass_count + 1

    state = DescentState.from_tour(tsp, tour, False)._replace(gain=jnp.ones((), tsp.lengths.dtype))
    state, _ = lax.while_loop(
        lambda carry: (carry[0].gain > 0) & (carry[1] < _MAX_PASSES),
        run_pass,
        (state, jnp.int32(0)),
    )
    return state.tour


def process_queue(tsp: TourProblem, state: DescentState, method: str) -> DescentState:
    """Apply the first improving move around each queued city, until the queue is empty."""
    max_visits = _MAX_VISITS_PER_CITY * state.queue.length

    def visit_city(carry: tuple[DescentState, Array]) -> tuple[DescentState, Array]:
        state, visit_count = carry
        queue, city = state.queue.pop()
        origin = _read_item(state.indices, city)

        def try_direction(attempt: tuple[Array, Move]) -> tuple[Array, Move]:
            direction = attempt[0] + 2  # First -1, then 1.
            return direction, _find_first_move(tsp, state.get_view(origin, direction), method)

        def should_continue(attempt: tuple[Array, Move]) -> Array:
            return (attempt[0] < (-1 if tsp.directed else 1)) & (attempt[1].gain == 0)

        start = jnp.int32(-3), Move.create_empty(state.gain.dtype)
        direction, move = lax.while_loop(should_continue, try_direction, start)
        has_move, state = (move.gain > 0) & (visit_count < max_visits), state._replace(queue=queue)
        state = update_in_place_if(has_move, lambda x: x.apply_move(origin, direction, move), state)
        return state, visit_count + 1

    return lax.while_loop(lambda x: x[0].queue.length > 0, visit_city, (state, jnp.int32(0)))[0]


def _find_first_move(tsp: TourProblem, view: TourView, method: str) -> Move:
    start, t4_sides = _start_move(tsp, view), _list_t4_sides(tsp, method)

    def skip_successor(attempt: Array) -> Array:
        """Skip the `attempt` whose t2-t3 is in the tour already. Most lists begin with it."""
        if tsp.directed:
            return attempt
        t3, added = tsp.get_neighbour(start.path_end, attempt >> (len(t4_sides) - 1))
        is_skipped = (t3 == successor) & (added < start.partial_gain)  # Never the sentinel.
        return attempt + len(t4_sides) * is_skipped.astype(jnp.int32)

    successor = view.get_adjacent(start.path_end, True)

    def try_t3(carry: tuple[Array, Move]) -> tuple[Array, Move]:
        rank, side = (carry[0], 0) if len(t4_sides) == 1 else (carry[0] >> 1, carry[0] & 1)
        path = _extend_move(tsp, view, start, rank, (side == 1) | jnp.bool_(t4_sides[0]))
        move = _close_two_opt(tsp, path)

        def try_t5(carry: tuple[Array, Move]) -> tuple[Array, Move]:
            move = _close_three_opt(tsp, view, path, carry[0], method)
            gain = jnp.where(tsp.is_move_feasible(view, move, move.gain > 0), move.gain, 0)
            return carry[0] + 1, move._replace(gain=gain)

        def has_next_t5(carry: tuple[Array, Move]) -> Array:
            return (carry[1].gain == 0) & _should_try_t5(tsp, path, carry[0], method)

        if method != "2opt":
            _, move = lax.while_loop(has_next_t5, try_t5, (jnp.int32(0), move))
        return skip_successor(carry[0] + 1), move

    def has_next_t3(carry: tuple[Array, Move]) -> Array:
        _, added = tsp.get_neighbour(start.path_end, carry[0] >> (len(t4_sides) - 1))
        return (carry[1].gain == 0) & (added < start.partial_gain)

    carry = skip_successor(jnp.int32(0)), Move.create_empty(tsp.lengths.dtype)
    return lax.while_loop(has_next_t3, try_t3, carry)[1]


def descend_steepest(tsp: TourProblem, tour: Array, method: str) -> Array:
    """Evaluate all moves at once and apply the best, until none improves `tour`."""
    size = tsp.size

    def apply_best_move(tour: Array, _: None) -> tuple[Array, Array]:
        indices = jnp.arange(size, dtype=jnp.int32)
        view, move = _find_best_move(tsp, tour, indices.at[tour].set(indices), method)
        for step in (2, 1, 0):  # Map each new index back to the old index of its city.
            first, length = _get_reversal(view, move, jnp.int32(step))
            offsets = wrap_index(indices - first, size)
            mirrored = wrap_index(first + length - 1 - offsets, size)
            indices = jnp.where((offsets < length) & (move.gain > 0), mirrored, indices)
        return tour[indices], move.gain

    def run_scan(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tour, gains = lax.scan(apply_best_move, carry[0], length=_MOVES_PER_SCAN)
        return tour, gains[-1] > 0, carry[2] + _MOVES_PER_SCAN

    start, max_moves = (tour, jnp.bool_(True), jnp.int32(0)), _MAX_VISITS_PER_CITY * size
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < max_moves), run_scan, start)[0]


def _find_best_move(
    tsp: TourProblem, tour: Array, indices: Array, method: str
) -> tuple[TourView, Move]:
    ranks = jnp.arange(tsp.neighbours.shape[1] - 1, dtype=jnp.int32)
    t5_ranks = {"2opt": ranks[:1], "oropt": jnp.arange(_MAX_OR_OPT_SEGMENT), "3opt": ranks}[method]
    directions = jnp.array([-1] if tsp.directed else [-1, 1], jnp.int32)
    t4_sides = jnp.array(_list_t4_sides(tsp, method))

    def build_move(origin: Array, direction: Array, rank: Array, side: Array, t5: Array) -> Move:
        view = TourView(tour, indices, tsp.size, origin, direction)
        start = _start_move(tsp, view)
        path = _extend_move(tsp, view, start, rank, side)
        move = _close_two_opt(tsp, path)
        if method != "2opt":
            three_opt = _close_three_opt(tsp, view, path, t5, method)
            move = move.select_better(three_opt.discard_if(~_should_try_t5(tsp, path, t5, method)))
        return move.discard_if(path.added >= start.partial_gain)

    axes = indices, directions, ranks, t4_sides, t5_ranks.astype(jnp.int32)
    grid = [x.ravel() for x in jnp.meshgrid(*axes, indexing="ij")]
    best_index = jnp.argmax(jax.vmap(build_move)(*grid).gain)
    best = [x[best_index] for x in grid]
    return TourView(tour, indices, tsp.size, best[0], best[1]), build_move(*best)
