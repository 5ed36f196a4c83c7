"""The sequential ordering problem: a directed TSP with precedence constraints.

A fixed edge of length 0 from the last node to the first closes the path into a cycle.
"""

import dataclasses
import math
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, set_item, update_in_place_if
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.formats.tsplib import read_sop_instance
from acojax.limits import MAX_NODES
from acojax.padding import pad_array, pad_count
from acojax.problems.arithmetic import find_index_violation, find_missing_arc, sum_exactly
from acojax.problems.arrays import (
    get_node_labels,
    validate_magnitude,
    validate_pairs,
    validate_square,
)
from acojax.problems.base import BuiltinProblem, create_draft, publish_draft
from acojax.problems.tsp.focused import focused_colony
from acojax.problems.tsp.local_search import Move, TourView, descend_first_improvement, wrap_index
from acojax.problems.tsp.problem import TSP, tsp
from acojax.pytrees import pytree
from acojax.validation import forward_options

_MAX_SIZE_WITHOUT_DRAFT = 500  # Nodes. A smaller instance is prepared quickly.
_SUCCESSORS_PER_NODE = 16  # The minimum capacity when padded, which most instances share.
_MAX_LISTED_NODES = 12  # In the error message for a cycle.


def sop(
    matrix: Any,
    precedences: Any = None,
    *,
    name: str = "sop",
    optimum: Any = None,
    warm_start: Any = None,
) -> "SOP":
    """Create a sequential ordering problem: the cheapest path from node 0 to node n - 1.

        minimise sum_k matrix[p[k], p[k + 1]] over orders p of all nodes that obey `precedences`

    The local search follows the SOP-3-exchange of Gambardella and Dorigo (2000).

    Args:
        matrix: [n, n], the cost from each row to each column. `inf` is a missing arc, and the
            diagonal is ignored.
        precedences: Acyclic pairs (before, after) of nodes. By default there are none.
        name: The problem's label in results.
        optimum: A target cost. A run that reaches it stops and counts as solved.
        warm_start: A feasible initial visiting order.

    Returns:
        A problem whose solutions are visiting orders.
    """
    instance = validate_instance(matrix, precedences, name)
    n, precedes = instance.n, instance.precedes
    order_fields: dict[str, Any] = {
        "precedes": precedes.astype(np.int8),
        "predecessor_counts": precedes.sum(axis=0, dtype=np.int32),
    }
    if n > _MAX_SIZE_WITHOUT_DRAFT:
        draft = create_draft(SOP, n=n, name=instance.name, directed=True, **order_fields)
        publish_draft("sop", lambda: draft.with_options(instance, optimum, warm_start))
    is_indirect = precedes.astype(np.float32) @ precedes.astype(np.float32) > 0
    lengths = np.where(precedes.T | is_indirect, np.inf, instance.matrix)
    lengths[-1, 0] = 0
    cycle = tsp(
        matrix=lengths, fixed_edges=[(n - 1, 0)], directed=True, name=instance.name, optimum=optimum
    )
    nodes, successors = np.nonzero(np.column_stack([precedes & ~is_indirect, np.ones(n, bool)]))
    problem = SOP(
        **{field.name: getattr(cycle, field.name) for field in dataclasses.fields(cycle)},
        **order_fields,
        successors=np.where(successors < n, successors, -1).astype(np.int32),
        successor_offsets=np.searchsorted(nodes, np.arange(n)).astype(np.int32),
    )
    return problem.with_options(instance, optimum, warm_start)


@forward_options
def read_sop(path: str | PathLike[str], **options: Any) -> "SOP":
    """Read an `sop` problem from a TSPLIB file.

    Args:
        path: A file of type SOP.
        **options: Arguments of `sop`, which override the file's.
    """
    return sop(**read_sop_instance(path) | options)


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """The `HostInstance` of a sequential ordering. A solution is the visiting order."""

    matrix: np.ndarray  # [n, n], with 0 on the diagonal.
    precedes: np.ndarray  # [n, n]: whether the row must precede the column, transitively closed.
    name: str
    names: list[str] | None = None

    @property
    def n(self) -> int:
        return len(self.matrix)

    def violation(self, solution: Any) -> str | None:
        if violation := find_index_violation(solution, self.n, "node", is_complete=True):
            return violation
        positions = np.argsort(order := np.asarray(solution, int))
        if not (is_violated := self.precedes & (positions[:, None] > positions)).any():
            return find_missing_arc(self.matrix, order, "node")
        before, after = divmod(int(is_violated.argmax()), self.n)
        return f"node {before} must come before node {after}"

    def cost(self, solution: Any) -> float:
        if self.violation(solution):
            return math.inf
        order = np.asarray(solution, int)
        return sum_exactly(self.matrix[order[:-1], order[1:]])


def validate_instance(matrix: Any, precedences: Any = None, name: str = "sop") -> Instance:
    """Return the instance for the arguments of `sop`, or raise a `ValueError`."""
    names = get_node_labels(matrix)
    matrix = validate_square("matrix", matrix, "nodes", MAX_NODES)
    np.fill_diagonal(matrix, 0)
    validate_magnitude("matrix", matrix, is_signed=True, has_arcs=True)
    before, after = validate_pairs("precedences", precedences, len(matrix), "nodes").T
    precedes = np.zeros(matrix.shape, bool)
    precedes[before, after] = precedes[0, 1:] = precedes[:-1, -1] = True
    return Instance(matrix, compute_closure(precedes), str(name), names)


class PartialPath(NamedTuple):
    """An ant's partial solution. The inherited methods of `TSP` read `tour` and `city`."""

    tour: Array
    length: Array
    city: Array
    pending_counts: Array  # [n]: each node's unvisited predecessors, or -1 once it is visited.


@pytree
class SOP(TSP):
    """The problem that `sop` returns. A solution is a cycle, which may begin at any node."""

    precedes: Any = None  # [n, n]: 1 where the row must precede the column.
    predecessor_counts: Any = None  # [n]
    successors: Any = None  # Each node's successors in the transitive reduction, followed by -1.
    successor_offsets: Any = None  # [n]: where each node's list begins in `successors`.

    local_searches = ("3opt",)
    supports_deferred_scan = supports_tour_kernel = False

    def to_search_form(self, solution: Any) -> np.ndarray:
        return np.asarray(solution)

    def begin(self, uniform: Array) -> Any:
        zero = jnp.int32(0)
        empty = PartialPath(jnp.zeros(self.n, jnp.int32), zero, zero, self.predecessor_counts)
        return self.extend(empty, zero)

    def allowed(self, partial: Any) -> Array:
        return partial.pending_counts == 0

    def allowed_among(self, partial: Any, columns: Array) -> Array:
        return gather(partial.pending_counts, columns) == 0

    def extend(self, partial: Any, column: Array) -> Any:
        tour, length, _, counts = partial
        counts = set_item(counts - get_item(self.precedes, column), column, np.int32(-1))
        return PartialPath(set_item(tour, length, column), length + 1, column, counts)

    def is_move_feasible(self, view: TourView, move: Move, is_enabled: Array) -> Array:
        """Allow a swap of adjacent segments unless a node of the first must precede the second."""
        start = get_item(view.indices, np.int32(0))

        def to_path_position(tour_index: Array) -> Array:
            return wrap_index(tour_index - start, view.size)

        def is_feasible(_: Array) -> Array:
            offsets = 0, move.first_cut, move.second_cut
            cuts = (view.origin + view.direction * x + (view.direction < 0) for x in offsets)
            a, b, c = (to_path_position(wrap_index(cut, view.size)) for cut in cuts)
            low, high = jnp.minimum(jnp.minimum(a, b), c), jnp.maximum(jnp.maximum(a, b), c)
            middle = a + b + c - low - high

            def check_successor(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                """Scan the successor lists of the segment [low, middle), from its end."""
                position, slot, _ = carry
                successor = get_item(self.successors, slot)
                target = to_path_position(get_item(view.indices, successor))
                is_violated = (successor >= 0) & (target >= middle) & (target < high)
                previous_node = get_item(view.tour, wrap_index(start + position - 1, view.size))
                next_list = get_item(self.successor_offsets, previous_node)
                position -= successor < 0
                return position, jnp.where(successor < 0, next_list, slot + 1), ~is_violated

            # The last slot holds -1, so the first step moves to the list of position middle - 1.
            initial = middle, jnp.int32(len(self.successors) - 1), jnp.bool_(True)
            return lax.while_loop(lambda x: x[2] & (x[0] >= low), check_successor, initial)[2]

        return update_in_place_if(is_enabled, is_feasible, is_enabled)

    def improve(self, solution: Array, search: Search) -> Array:
        return descend_first_improvement(self, solution, search.method)

    def pad(self) -> Self:
        padded = super().pad()
        n, successor_count = padded.n, max(len(self.successors), _SUCCESSORS_PER_NODE * padded.n)
        return dataclasses.replace(
            padded,
            precedes=pad_array(self.precedes, (n, n)),
            predecessor_counts=pad_array(self.predecessor_counts, [n], -1),
            successors=pad_array(self.successors, [pad_count(successor_count)], -1),
            successor_offsets=pad_array(self.successor_offsets, [n]),
        )

    def recommended(self, **settings: Any) -> Any:
        if settings.get("local_search", "3opt") is None:
            return max_min_ant_system(**settings)
        # Precedences forbid most long jumps, and create local optima that only a restart escapes.
        defaults: Any = {"jumps": 12, "stretch": 15, "cooling": 80, "renews": True}
        return focused_colony(**defaults | settings)

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray] | None:
        return self.build_initial_solution

    def build_initial_solution(self) -> np.ndarray:
        """Return the nearest-neighbour path that obeys the precedences."""
        order, pending_counts = [0], self.predecessor_counts.copy()
        for _ in range(self.n - 1):
            pending_counts -= self.precedes[order[-1]]
            pending_counts[order[-1]] = -1
            candidates = np.flatnonzero(pending_counts == 0)
            order.append(int(candidates[self.exact.matrix[order[-1], candidates].argmin()]))
        return np.array(order, np.int32)

    def user_form(self, solution: np.ndarray) -> np.ndarray:
        return np.roll(solution, -np.argmin(solution))

    def merge_solutions(self, solution: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the TSP's crossover if it is feasible, or else the better parent."""
        child = super().merge_solutions(solution, other)
        is_parent = any(np.array_equal(child, parent) for parent in (solution, other))
        if is_parent or self.exact_cost(child) < np.inf:
            return child
        return BuiltinProblem.merge_solutions(self, solution, other)

    compute_fingerprint = BuiltinProblem.compute_fingerprint


def compute_closure(precedes: np.ndarray) -> np.ndarray:
    """Return the transitive closure of `precedes`, or raise a `ValueError` that lists a cycle."""
    order = _sort_topologically(precedes)
    packed = np.packbits(precedes[np.ix_(order, order)], axis=1, bitorder="little")
    bitsets = [int.from_bytes(row, "little") for row in packed]
    for node in reversed(range(len(order))):
        pending = bitsets[node]
        while pending:  # The earliest successor comes first, since it implies the most others.
            lowest_bit = pending & -pending
            implied = bitsets[lowest_bit.bit_length() - 1]
            bitsets[node] |= implied
            pending &= ~(implied | lowest_bit)
    rows = [np.frombuffer(bits.to_bytes(packed.shape[1], "little"), np.uint8) for bits in bitsets]
    positions = np.argsort(order)
    return np.unpackbits(rows, axis=1, bitorder="little").view(bool)[np.ix_(positions, positions)]


def _sort_topologically(precedes: np.ndarray) -> list[int]:
    pending_counts, order = precedes.sum(axis=0), []
    while len(sources := np.flatnonzero(pending_counts == 0)):
        order += sources.tolist()
        pending_counts -= precedes[sources].sum(axis=0)
        pending_counts[sources] = -1
    if len(order) < len(precedes):
        raise ValueError(_describe_cycle(precedes, is_blocked=pending_counts > 0))
    return order


def _describe_cycle(precedes: np.ndarray, is_blocked: np.ndarray) -> str:
    # Each blocked node has a blocked predecessor, so following them must revisit a node.
    node, path = int(is_blocked.argmax()), list[int]()
    while node not in path:
        path.append(node)
        node = int((precedes[:, node] & is_blocked).argmax())
    cycle = [node, *reversed(path[path.index(node) :])]
    names = [*map(str, cycle)]
    if len(names) > _MAX_LISTED_NODES:
        names[_MAX_LISTED_NODES - 2 : -1] = ["..."]
    last = len(precedes) - 1
    hint = f"; the path starts at node 0 and ends at node {last}" * (0 in cycle or last in cycle)
    return f"the precedences form a cycle, counting nodes from 0: {' before '.join(names)}{hint}"
