"""k-cardinality tree instances: validation, exact costs, random graphs and the search graph.

`Instance` holds the user's n vertices and m edges in float64. `Graph` holds only the edges that an
optimal tree may need, sorted by weight, in compressed sparse row form for compiled code.
"""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_item
from acojax.formats.delimited import normalise_name
from acojax.limits import MAX_EDGE_LIST_EDGES, validate_seed
from acojax.padding import pad_array, pad_size
from acojax.problems.arithmetic import encode_table, find_index_violation, pad_table, sum_exactly
from acojax.problems.arrays import (
    check_length,
    get_node_labels,
    is_adjacency,
    is_graph,
    is_sparse,
    list_edges,
    list_entries,
    list_nodes,
    reject_entries,
    to_float_array,
    validate_magnitude,
    validate_shape,
    validate_square,
)
from acojax.problems.base import choose_cost_dtype
from acojax.problems.components import label_components
from acojax.validation import validate_size

_MAX_RANDOM_WEIGHT = 100
_VERTEX_BUCKET_STEP = 128
_MAX_OFFSET_RATIO = 100  # Of the minimum weight to its distance from the median, without a shift.


@dataclass(frozen=True, eq=False)
class Instance:
    """A weighted graph. A solution is the indices of k edges that form a tree."""

    edges: np.ndarray  # [m, 2]: indices into `labels`.
    weights: np.ndarray  # [m]
    k: int
    name: str
    labels: np.ndarray  # [n]: the user's integer or name for each vertex, sorted.

    plot_name: ClassVar[str] = "tree"

    @property
    def n(self) -> int:
        return len(self.labels)

    @cached_property
    def spanning_tree_sizes(self) -> np.ndarray:
        """[n]: the number of edges in a spanning tree of each vertex's connected component."""
        components = label_components(self.edges, self.n)
        return np.bincount(components)[components] - 1

    @property
    def obstacle(self) -> str | None:
        """The reason why the graph has no tree of k edges, or None."""
        if (vertex_count := int(self.spanning_tree_sizes.max()) + 1) > self.k:
            return None
        reason = f"the largest connected component of the graph has {vertex_count:,}"
        return f"a tree of {self.k:,} edges needs {self.k + 1:,} vertices, but {reason}"

    def violation(self, solution: Any) -> str | None:
        """Describe the first constraint that `solution` violates, or return None."""
        if violation := find_index_violation(solution, len(self.edges), "edge", is_complete=False):
            return violation
        if len(solution) != self.k:
            return f"expected {self.k:,} edges, found {len(solution):,}"
        vertices, endpoints = np.unique(self.edges[np.asarray(solution, int)], return_inverse=True)
        if label_components(endpoints.reshape(-1, 2), len(vertices)).any():
            return "the edges are not connected"
        return None if len(vertices) == self.k + 1 else "the edges contain a cycle"

    def cost(self, solution: Any) -> float:
        """Return the total weight of `solution`, or infinity if it is not a tree of k edges."""
        if self.violation(solution):
            return math.inf
        return sum_exactly(self.weights[np.asarray(solution, int)])


class Graph(NamedTuple):
    """The search graph. Edges are sorted by weight, so comparing indices compares weights."""

    endpoints: Any  # [edge, 2]
    weights: Any  # [edge], minus `shift`. It may be a `WideArray`.
    shift: Any  # Keeps small differences in float32. All trees have k edges, so their order stays.
    offsets: Any  # [n + 1]: where each vertex's range of the next two arrays starts.
    incident_edges: Any  # [2 * edge]: increasing for each vertex.
    neighbours: Any  # [2 * edge]

    @staticmethod
    def from_instance(instance: Instance, edges: np.ndarray, optimum: Any) -> "Graph":
        """Build the graph of `edges`, the result of `select_candidate_edges`."""
        endpoints, weights = instance.edges[edges].astype(np.int32), instance.weights[edges]
        order = np.argsort(endpoints.ravel(), kind="stable")
        offsets = np.searchsorted(endpoints.ravel()[order], np.arange(instance.n + 1))
        lists = (x.astype(np.int32) for x in (offsets, order // 2, endpoints.ravel()[order ^ 1]))
        has_offset = abs(weights[0]) > _MAX_OFFSET_RATIO * (np.median(weights) - weights[0]) > 0
        shift = weights[0] if has_offset else 0
        dtype = choose_cost_dtype([weights], np.sort(abs(weights))[-instance.k :].sum(), optimum)
        weights, shift = encode_table(weights - shift, dtype), encode_table(shift, dtype)
        return Graph(endpoints, weights, shift, *lists)

    @property
    def vertex_count(self) -> int:
        return len(self.offsets) - 1

    def pad(self, edge_count: int) -> "Graph":
        """Return the graph with arrays for `edge_count` edges and its bucket of vertex counts."""
        return self._replace(
            endpoints=pad_array(self.endpoints, [edge_count]),
            weights=pad_table(self.weights, (edge_count,)),
            offsets=pad_array(self.offsets, [pad_size(self.vertex_count, _VERTEX_BUCKET_STEP) + 1]),
            incident_edges=pad_array(self.incident_edges, [2 * edge_count]),
            neighbours=pad_array(self.neighbours, [2 * edge_count]),
        )

    def estimate_prim_steps(self, tree_size: int) -> int:
        """Estimate the time to grow a tree of `tree_size` edges, in construction steps."""
        edge_count = len(self.endpoints)
        return tree_size * (2 + edge_count // self.vertex_count) + edge_count // 50

    def fold_edges[State](
        self, vertex: Array, visit: Callable[..., State], state: State, is_enabled: Any = True
    ) -> State:
        """If `is_enabled`, apply `state = visit(edge, neighbour, state)` to `vertex`'s edges."""

        def visit_edge(index: Array, state: State) -> State:
            edge = get_item(self.incident_edges, index)
            return visit(edge, get_item(self.neighbours, index), state)

        start, stop = get_item(self.offsets, vertex), get_item(self.offsets, vertex + 1)
        return lax.fori_loop(start, jnp.where(is_enabled, stop, start), visit_edge, state)


def select_candidate_edges(instance: Instance) -> np.ndarray:
    """Return edge indices by weight, without loops, heavier parallels and too small components."""
    order = np.argsort(instance.weights, kind="stable")
    if instance.obstacle:  # No search runs, but the arrays must not be empty.
        return order[:1]
    low, high = np.sort(instance.edges[order], axis=1).T
    lightest = np.sort(np.unique(low * instance.n + high, return_index=True)[1])
    return order[
        lightest[((low != high) & (instance.spanning_tree_sizes[low] >= instance.k))[lightest]]
    ]


def validate_instance(edges: Any, k: Any, weights: Any = None, name: str = "kct") -> Instance:
    """Convert the arguments of `kct` to an instance, or raise `ValueError`."""
    if is_adjacency(edges):
        edges, graph_weights = _list_graph_edges(edges)
        weights = graph_weights if weights is None else weights
    edges = edges if isinstance(edges, Sized) or not np.iterable(edges) else list(edges)
    check_length(edges, "edges", 1, MAX_EDGE_LIST_EDGES, "edges")
    table = np.asarray(edges) if hasattr(edges, "shape") else np.array(edges, object)
    if table.ndim != 2 or table.shape[1] != (3 if weights is None else 2):
        raise ValueError(
            "edges must be rows of (u, v, weight), or of (u, v) if weights is passed, not of the "
            f"shape {list(table.shape)}; pass an adjacency matrix as a SciPy sparse array"
        )
    weights = table[:, 2] if weights is None else weights
    weights = validate_shape("weights", weights, table.shape[:1], "one number for each edge")
    labels, endpoints = np.unique(_validate_labels(table[:, :2]), return_inverse=True)
    weights = validate_magnitude("weights", weights, is_signed=True)
    k = validate_size("k", k, 1, MAX_EDGE_LIST_EDGES)
    return Instance(endpoints.reshape(-1, 2), weights, k, str(name), labels)


def grid_graph(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    """Generate a grid graph with uniform integer weights from 1 to 100.

    Args:
        rows: The number of rows. Vertices are numbered from 0, row by row.
        columns: The number of columns.
        seed: The seed of the weights.

    Returns:
        [2 * rows * columns - rows - columns, 3]: sorted rows of (u, v, weight), with u < v.
    """
    rows = validate_size("rows", rows, 1, MAX_EDGE_LIST_EDGES)
    columns = validate_size("columns", columns, 1, MAX_EDGE_LIST_EDGES)
    edge_count = 2 * rows * columns - rows - columns
    validate_size("the number of edges", edge_count, 1, MAX_EDGE_LIST_EDGES)
    grid = np.arange(rows * columns).reshape(rows, columns)
    horizontal, vertical = (grid[:, :-1], grid[:, 1:]), (grid[:-1], grid[1:])
    pairs = np.concatenate([np.stack(x, axis=-1).reshape(-1, 2) for x in (horizontal, vertical)])
    return _add_random_weights(pairs, np.random.default_rng(validate_seed(seed)))


def random_graph(vertices: int, edges: int, seed: int = 0) -> np.ndarray:
    """Generate a connected simple graph with uniform integer weights from 1 to 100.

    Args:
        vertices: The number of vertices, which a path visits in random order.
        edges: The number of edges, at least vertices - 1. Those off the path are drawn uniformly.
        seed: The seed of the edges and weights.

    Returns:
        [edges, 3]: sorted rows of (u, v, weight), with u < v.
    """
    n = validate_size("vertices", vertices, 2, MAX_EDGE_LIST_EDGES)
    rng, pair_count = np.random.default_rng(validate_seed(seed)), n * (n - 1) // 2
    edges = validate_size("edges", edges, n - 1, min(pair_count, MAX_EDGE_LIST_EDGES))
    # Off the path, vertex v has v - 1 possible lower neighbours.
    samples = rng.choice(pair_count - (n - 1), edges - (n - 1), replace=False)
    offsets = np.cumsum(np.arange(n - 1))
    rows = np.searchsorted(offsets, samples, side="right") - 1
    path = np.column_stack([np.arange(n - 1), np.arange(1, n)])
    pairs = np.concatenate([path, np.column_stack([samples - offsets[rows], rows + 2])])
    return _add_random_weights(np.sort(rng.permutation(n)[pairs], axis=1), rng)


def _add_random_weights(pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return np.column_stack([pairs, rng.integers(1, _MAX_RANDOM_WEIGHT + 1, len(pairs))])


def _list_graph_edges(graph: Any) -> tuple[np.ndarray, Any]:
    """Return the endpoints and weights of `graph.edges`, or of a matrix's edges in row order."""
    if is_graph(graph):
        pairs, attributes = list_edges("edges", graph)
        nodes = list_nodes(graph)
        is_numbered = all(isinstance(node, Integral) for node in nodes)
        return np.array(nodes if is_numbered else [*map(str, nodes)], object)[pairs], attributes
    if is_sparse(graph):
        pairs, weights = list_entries("edges", graph)
    else:
        matrix = validate_square("edges", graph, "vertices", MAX_EDGE_LIST_EDGES)
        pairs = np.argwhere(matrix != np.inf)
        weights = matrix[tuple(pairs.T)]
    is_edge = (pairs[:, 0] != pairs[:, 1]) & (weights != np.inf)
    # Both triangles may store an undirected edge, but only with the same weight.
    entries = np.unique(np.column_stack([np.sort(pairs), weights])[is_edge], axis=0)
    pairs = entries[:, :2].astype(int)
    if (is_repeated := (pairs[1:] == pairs[:-1]).all(axis=1)).any():
        u, v = pairs[is_repeated.argmax()]
        raise ValueError(f"edges[{u}, {v}] and edges[{v}, {u}] differ; expected a symmetric matrix")
    labels = get_node_labels(graph)
    return np.array(labels, object)[pairs] if labels else pairs, entries[:, 2]


def _validate_labels(pairs: np.ndarray) -> np.ndarray:
    """Return the vertex labels in `pairs`, [m, 2], as strings or as integers."""
    if pairs.dtype.kind in "iu":
        return pairs
    if pairs.dtype.kind != "f" and any(isinstance(label, str) for label in pairs.flat):
        names = [normalise_name(str(label)) for label in pairs.flat]
        return np.array(names, np.dtypes.StringDType()).reshape(pairs.shape)
    numbers = to_float_array("edges", pairs)
    is_integer = (numbers == np.floor(numbers)) & (abs(numbers) < 2**53)
    reject_entries("edges", numbers, ~is_integer, "an integer or a name for a vertex")
    return numbers.astype(np.int64)
