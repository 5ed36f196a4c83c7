"""Graph partitioning as a construction problem, for multilevel ACO (Fig. 8 of Blum's survey, 2005).

Pheromones have the shape [n, parts], and a component assigns a vertex to a part. An ant assigns
vertices in breadth-first order: all of them or, once its level has a solution, a region near that
solution's cut. The host computes an initial partition by recursive bisection.
"""

import heapq
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import sum_compensated, tree_reduce
from acojax.colony.interface import Search
from acojax.colony.recipes import hyper_cube
from acojax.engine.random import expand_noise
from acojax.formats.graphs import read_graph
from acojax.hybrids.multilevel import multilevel
from acojax.padding import get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    MAX_INT32_UNITS,
    Units,
    decode_tables,
    encode_table,
    is_wide,
    pad_table,
)
from acojax.problems.base import BuiltinProblem, choose_cost_dtype, create_draft, publish_draft
from acojax.problems.partition.coarsening import (
    ARC_BLOCK_SIZE,
    Graph,
    add_to_item,
    cluster_vertices,
    contract_graph,
)
from acojax.problems.partition.instance import Instance, validate_instance
from acojax.problems.partition.local_search import refine_partition
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options

_UNASSIGNED = -1
_MAX_REGION_SIZE, _REGIONS_PER_PART = 100, 4  # A region has at most a quarter of a part's vertices.
_MIN_HEURISTIC = 0.005  # For a part with no neighbour of the vertex; the best part adds 1.
_MAX_SIZE_WITHOUT_DRAFT = 10**5  # Vertices plus edges. A smaller graph is prepared quickly.


class PartialPartition(NamedTuple):
    solution: Array  # [n]: each vertex's part, or `_UNASSIGNED`.
    loads: Array  # [parts]
    order: Array  # [n]: the first `region_size` entries are the vertices to assign.
    region_size: Array
    assigned_count: Array

    def get_next_vertex(self) -> Array:
        return get_item(self.order, self.assigned_count)


@pytree
class Partition(BuiltinProblem):
    """The problem that `partition` returns, or one of its contracted levels."""

    name: str = label()
    n: int = static()
    parts: int = static()
    obstacle: str | None = static()
    graph: Graph
    unit: Any  # The cost of an arc weight of 1.
    capacity: Any
    slack: Any  # The allowed overload, since a contracted level cannot balance as finely.
    parents: Any  # [n]: maps the vertices of the next finer level to those of this level.
    ancestors: Any  # [n]: maps the original vertices to those of this level.
    representatives: Any  # [n]: for each vertex, an original one whose pheromones it uses.
    source: Any  # [n]: the solution of which ants reassign a region, or all `_UNASSIGNED`.
    exact_edges: Any = None  # With int64 arc weights: the edges, [2, m], and their float64 weights.
    optimum: Any = None
    warm_start: Any = None

    local_searches = ("fm",)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.n, self.parts

    @property
    def max_load(self) -> Array:
        return self.capacity + self.slack

    def begin(self, uniform: Array) -> PartialPartition:
        solution, order, size = _select_region(self.graph, self.source, self.parts, uniform)
        loads = self.graph.compute_loads(solution, self.parts)
        return PartialPartition(solution, loads, order, size, jnp.int32(0))

    def row(self, partial: PartialPartition) -> Array:
        return get_item(self.representatives, partial.get_next_vertex())

    def trail(self, partial: PartialPartition, levels: Array) -> Array:
        """Return the current row. The override avoids computing weights for unvisited rows."""
        # `get_item` would copy `levels`.
        return lax.dynamic_index_in_dim(levels, self.row(partial), keepdims=False)

    def towards(self, partial: PartialPartition, solution: Array) -> Array:
        is_complete = self.is_complete(partial)
        return jnp.where(is_complete, -1, get_item(solution, partial.get_next_vertex()))[None]

    def allowed(self, partial: PartialPartition) -> Array:
        """Allow the parts with capacity, or else the lightest. Local search repairs an overload."""
        max_load = self.max_load - get_item(self.graph.weights, partial.get_next_vertex())
        min_load = tree_reduce(lax.min, partial.loads, neutral=2**31 - 1)
        return (partial.loads <= jnp.maximum(max_load, min_load)) & ~self.is_complete(partial)

    def dynamic_heuristic(self, partial: PartialPartition) -> Array:
        """Return the relative edge weight into each part. If all are 0, favour empty parts."""
        vertex = partial.get_next_vertex()
        weights = self.graph.compute_connectivity(vertex, partial.solution, self.parts)
        weights = weights.astype(jnp.float32)
        max_weight = tree_reduce(lax.max, weights)
        fractions = jnp.where(max_weight > 0, weights / max_weight, partial.loads == 0)
        return _MIN_HEURISTIC + fractions.astype(jnp.float32)

    def extend(self, partial: PartialPartition, column: Array) -> PartialPartition:
        vertex = partial.get_next_vertex()
        return partial._replace(
            solution=set_item(partial.solution, vertex, column),
            loads=add_to_item(partial.loads, column, get_item(self.graph.weights, vertex)),
            assigned_count=partial.assigned_count + 1,
        )

    def is_complete(self, partial: PartialPartition) -> Array:
        return partial.assigned_count == partial.region_size

    def finish(self, partial: PartialPartition) -> Array:
        return partial.solution

    def components(self, solution: Array) -> tuple[Array, Array]:
        parts = mask_padding(gather(solution, self.ancestors), [self.n], -1)
        return lax.iota(np.int32, self.n), parts

    def cost(self, solution: Array) -> Array:
        def compute_exact_cut(_: Array) -> Array:
            endpoints, weights = decode_tables(self.exact_edges)
            first, second = gather(materialise(gather(solution, self.ancestors)), endpoints)
            return sum_compensated(materialise(jnp.where(first != second, weights, 0)))

        load = tree_reduce(lax.max, self.graph.compute_loads(solution, self.parts))
        cut = self.graph.compute_cut(solution).astype(self.score_dtype) * decode_tables(self.unit)
        if self.exact_edges is not None:
            cut = update_in_place_if(self.graph.size == get_size(self.n), compute_exact_cut, cut)
        return jnp.where(load > self.max_load, jnp.inf, cut)

    def improve(self, solution: Array, search: Search) -> Array:
        graph, source = self.graph, self.source
        return refine_partition(graph, solution, source, self.shape, self.max_load, search.key)

    def search_work(self, method: str) -> int:
        return len(self.graph.heads)

    def level_size(self) -> Array:
        return self.graph.size

    def contract(self, key: Array, trails: Array) -> "Partition":
        """Merge the ends of heavy edges, unless their pheromones favour different parts."""
        clusters = cluster_vertices(self.graph, self.representatives, trails, key)
        graph = contract_graph(self.graph, clusters)
        mean_load = -(-tree_reduce(lax.add, graph.weights) // self.parts)
        return replace(
            self,
            graph=graph,
            slack=jnp.maximum(self.slack, clusters.max_weight - (self.capacity - mean_load)),
            parents=clusters.parents,
            ancestors=materialise(gather(clusters.parents, self.ancestors)),
            representatives=gather(self.representatives, clusters.last_members),
        )

    def expand(self, solution: Array) -> Array:
        return gather(solution, self.parents)

    def around(self, solution: Array) -> "Partition":
        return replace(self, source=solution)

    def pad(self) -> Self:
        graph, exact_edges = self.graph.pad(n := pad_size(self.n)), self.exact_edges
        if exact_edges is not None:
            (endpoints, weights), edge_count = exact_edges, len(graph.heads) // 2
            exact_edges = pad_array(endpoints, (2, edge_count)), pad_table(weights, (edge_count,))
        vectors = "parents", "ancestors", "representatives", "source"
        return self.with_padded_fields(
            n=n,
            graph=graph,
            exact_edges=exact_edges,
            **{name: pad_array(getattr(self, name), [n]) for name in vectors},
        )

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [pad_size(self.n)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.n]

    def plain_colony(self, **settings: Any) -> Any:
        """Return the colony that `recommended` runs on each level."""
        defaults: Any = {"ants": 2, "alpha": 4, "rho": 0.5, "local_search": "fm"}
        return hyper_cube(**defaults | settings)

    def recommended(self, **settings: Any) -> Any:
        return multilevel(self.plain_colony(**settings))

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray]:
        """Only a draft needs it: a complete problem has a better `warm_start`."""
        return lambda: _split_by_index(self.exact)

    def build_initial_solution(self) -> np.ndarray:
        return np.asarray(self.warm_start)


def partition(
    graph: Any,
    parts: int = 2,
    imbalance: float = 0.05,
    *,
    n: int | None = None,
    edge_weights: Any = None,
    vertex_weights: Any = None,
    name: str = "partition",
    optimum: Any = None,
    warm_start: Any = None,
) -> Partition:
    """Create a balanced graph partitioning problem.

    The cost of a solution p is its cut: the total weight of the edges (u, v) with p[u] != p[v].

    Args:
        graph: [m, 2] vertex indices, where a repeated edge counts once. Or a NetworkX graph, or a
            dense or sparse [n, n] matrix of edge weights, whose diagonal is ignored and of which
            one triangle is sufficient. A dense 2 by 2 array is two edges.
        parts: The number of parts.
        imbalance: A part may weigh at most (1 + imbalance) * ceil(total weight / parts).
        n: The number of vertices. It is needed only if the last ones have no edges.
        edge_weights: [m], non-negative. By default all are 1.
        vertex_weights: [n] non-negative integers. By default all are 1.
        name: The problem's label in results.
        optimum: A target cut. A run that reaches it ends as solved.
        warm_start: A feasible initial solution. By default, a breadth-first partition.

    Returns:
        A problem whose solutions, [n], are each vertex's part index.
    """
    instance = validate_instance(graph, parts, imbalance, n, edge_weights, vertex_weights, name)
    weights = instance.edge_weights
    static_fields = {x: getattr(instance, x) for x in ("name", "n", "parts", "obstacle")}
    if instance.n + len(instance.edges) > _MAX_SIZE_WITHOUT_DRAFT:
        draft = create_draft(Partition, **static_fields)
        publish_draft("partition", lambda: draft.with_options(instance, optimum, warm_start))
    (graph, unit), identity = _build_graph(instance), np.arange(instance.n, dtype=np.int32)
    dtype, exact_edges = choose_cost_dtype([weights], weights.sum(), optimum), None
    if is_wide(graph.arc_weights):
        dtype = np.float64
        exact_edges = encode_table(instance.edges.T, np.int32), encode_table(weights)
    problem = Partition(
        **static_fields,
        graph=graph,
        unit=encode_table(unit, dtype),
        capacity=np.int32(instance.capacity),
        slack=np.int32(0),
        parents=identity,
        ancestors=identity,
        representatives=identity,
        source=np.full_like(identity, _UNASSIGNED),
        exact_edges=exact_edges,
    ).with_options(instance, optimum, warm_start)
    if warm_start is None:
        return replace(problem, warm_start=_bisect_recursively(instance)).with_instance(instance)
    return problem


@forward_options
def read_partition(path: str | PathLike[str], **options: Any) -> Partition:
    """Read a graph and return its `partition` problem.

    Args:
        path: A METIS or Chaco `.graph` file.
        **options: Further arguments of `partition`.
    """
    return partition(**read_graph(path) | options)


def _select_region(graph: Graph, source: Array, part_count: int, uniform: Array) -> Any:
    """Unassign vertices breadth first. Return the solution, their order, [n], and their count.

    If `source` is unassigned, the region is the complete graph, grown from a random vertex for each
    part. Otherwise it has a random size, and grows from an end of a random cut edge of `source`.
    """
    random_bits = expand_noise(lax.bitcast_convert_type(uniform, np.uint32), part_count + 2)
    samples = materialise((random_bits >> 1).astype(jnp.int32))
    is_global, arc_count = source[0] < 0, get_item(graph.offsets, graph.size)
    max_size = jnp.minimum(graph.size // (_REGIONS_PER_PART * part_count) + 1, _MAX_REGION_SIZE)
    size = jnp.where(is_global, graph.size, 1 + samples[-1] % max_size)

    def add_vertex(vertex: Array, region: tuple[Array, ...]) -> tuple[Array, ...]:
        def append_vertex(region: tuple[Array, ...]) -> tuple[Array, ...]:
            solution = set_item(region[0], vertex, np.int32(_UNASSIGNED))
            return solution, set_item(region[1], count, vertex), count + 1

        solution, _, count = region
        is_new = materialise((get_item(solution, vertex) != _UNASSIGNED) & (count < size))
        return update_in_place_if(is_new, append_vertex, region)

    def get_arc(offset: Array) -> Array:
        return (samples[-2] % jnp.maximum(arc_count, 1) + offset) % jnp.maximum(arc_count, 1)

    def is_uncut(offset: Array) -> Array:
        arc = get_arc(offset)
        first, second = (get_item(source, get_item(x, arc)) for x in (graph.tails, graph.heads))
        return (first == second) & (offset < arc_count) & ~is_global

    cut_arc = get_arc(lax.while_loop(is_uncut, lambda x: x + 1, jnp.int32(0)))
    boundary_vertex = get_item(graph.tails, cut_arc)
    roots = jnp.where(is_global, samples[:part_count] % graph.size, boundary_vertex)

    def expand_vertex(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, next_root, region = carry
        is_queued = index < region[2]  # Otherwise, continue in another connected component.
        vertex = materialise(jnp.where(is_queued, get_item(region[1], index), next_root))
        region = add_vertex(vertex, region)
        region = graph.fold_arcs(vertex, lambda neighbour, _, x: add_vertex(neighbour, x), region)
        return index + 1 * is_queued, next_root + 1 * ~is_queued, region

    region: Any = jnp.maximum(source, 0), jnp.zeros_like(source), jnp.int32(0)
    region = lax.fori_loop(0, part_count, lambda i, x: add_vertex(get_item(roots, i), x), region)
    carry = jnp.int32(0), jnp.int32(0), region
    return lax.while_loop(lambda x: x[2][2] < size, expand_vertex, carry)[2]


def build_adjacency(instance: Instance, weights: np.ndarray) -> Any:
    """Return the symmetric CSR adjacency matrix, [n, n], with these edge `weights`, [m]."""
    from scipy import sparse

    endpoints = np.concatenate([instance.edges, instance.edges[:, ::-1]]).T
    return sparse.csr_array((np.tile(weights, 2), tuple(endpoints)), shape=(instance.n,) * 2)


def _build_graph(instance: Instance) -> tuple[Graph, float]:
    """Return the graph with integer arc weights, and the cost of an arc weight of 1."""
    weights = instance.edge_weights
    # A gain can change by twice a vertex's degree.
    units = Units.from_amounts(weights, weights.sum(), MAX_INT32_UNITS // 2)
    matrix = build_adjacency(instance, units.convert_amounts(weights))
    tails = np.repeat(np.arange(instance.n), np.diff(matrix.indptr))
    padding = (0, ARC_BLOCK_SIZE - matrix.nnz % ARC_BLOCK_SIZE)
    arcs = (np.pad(x, padding) for x in (tails, matrix.indices, matrix.data))
    arrays = instance.n, instance.vertex_weights, matrix.sum(axis=1), matrix.indptr, *arcs
    dtypes = [units.dtype if x in ("degrees", "arc_weights") else np.int32 for x in Graph._fields]
    return Graph(*map(encode_table, arrays, dtypes)), 1 / units.scale


def _bisect_recursively(instance: Instance) -> np.ndarray:
    """Partition along breadth-first orders, then repack growing vertex sets until balanced.

    With unequal vertex weights the result may stay unbalanced, since bin packing is NP-hard.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    weights, solution = instance.vertex_weights, np.zeros(instance.n, np.int32)
    part_members: list[np.ndarray] = []

    def bisect_subgraph(matrix: Any, vertices: np.ndarray, parts: range) -> None:
        if len(parts) == 1 or not len(vertices):
            solution[vertices] = parts[0]
            part_members.append(vertices)
            return
        order, half = reverse_cuthill_mckee(matrix, symmetric_mode=True), len(parts) // 2
        sums = weights[vertices[order]].cumsum()
        split = np.searchsorted(sums, sums[-1] * half // len(parts), "right")
        for side, side_parts in (order[:split], parts[:half]), (order[split:], parts[half:]):
            bisect_subgraph(matrix[side][:, side], vertices[side], side_parts)

    matrix = build_adjacency(instance, np.ones(len(instance.edges), np.int8))
    bisect_subgraph(matrix, np.arange(instance.n), range(instance.parts))
    surplus = np.concatenate([x[weights[x].cumsum() > instance.capacity] for x in part_members])
    heavy_vertices = np.flatnonzero(weights > np.median(weights))
    for vertices in surplus, np.union1d(surplus, heavy_vertices), np.arange(instance.n):
        if not instance.violation(candidate := _repack_vertices(instance, solution, vertices)):
            break
    return candidate


def _split_by_index(instance: Instance) -> np.ndarray:
    """Assign a range of vertices to each part. Repack all vertices if that is unbalanced."""
    weights = instance.vertex_weights
    solution = (weights.cumsum() - weights) * instance.parts // max(int(weights.sum()), 1)
    solution = np.minimum(solution, instance.parts - 1).astype(np.int32)
    if instance.violation(solution):
        return _repack_vertices(instance, solution, np.arange(instance.n))
    return solution


def _repack_vertices(instance: Instance, solution: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Reassign `vertices` in order of decreasing weight, each to the lightest part."""
    weights, solution = instance.vertex_weights[vertices], solution.copy()
    loads = instance.compute_loads(solution) - np.bincount(
        solution[vertices], weights, instance.parts
    )
    heap = sorted(zip(loads.tolist(), range(instance.parts), strict=True))
    for index in np.argsort(-weights, kind="stable").tolist():
        load, part = heap[0]
        solution[vertices[index]] = part
        heapq.heapreplace(heap, (load + weights.item(index), part))
    return solution
