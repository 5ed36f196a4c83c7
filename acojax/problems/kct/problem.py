"""The k-cardinality tree as a construction problem, after Blum and Blesa (2005).

Pheromones have the shape [1, edge]. Ants grow a tree of l >= k edges, from which `subtree` extracts
the best k. A generic colony scans all edges at each step; `Growing` uses Prim's algorithm instead.
"""

import heapq
from collections import defaultdict
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_element, get_item, materialise, set_item
from acojax.backend.reductions import sum_compensated
from acojax.colony.ant import (
    MAX_SCALAR_WEIGHTS,
    approximate_log2,
    compute_log_weights,
    normalise_weights,
    proportional,
)
from acojax.colony.construction import Stepwise
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.colony.stagnation import Between
from acojax.colony.state import ColonyState, Trails
from acojax.engine.iterative import Ants
from acojax.engine.random import expand_noise, to_uniform
from acojax.formats.graphs import read_edge_list
from acojax.hybrids.auxiliary import auxiliary
from acojax.hybrids.base import ProblemView
from acojax.limits import MAX_SUBTREE_STATES, check_limit
from acojax.padding import PaddedSize, get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import decode_items, decode_tables
from acojax.problems.base import BuiltinProblem
from acojax.problems.kct.instance import Graph, select_candidate_edges, validate_instance
from acojax.problems.kct.local_search import Frontier, swap_leaves
from acojax.problems.kct.subtree import count_states, find_lightest_subtree, pad_tree_size
from acojax.pytrees import label, pytree, static
from acojax.storage import compute_digest
from acojax.validation import forward_options, validate_size

_PHEROMONE_LIMITS: Any = np.float32(0.01), np.float32(1)
_MAX_DEFAULT_STATES, _STATES_PER_STEP = 2**28, 400  # Of the dynamic program.
_EDGE_BUCKET_STEP = 128
_NOISE_STRIDE = np.uint32(0x9E3779B9)  # As in `expand_noise`, so edge e gets the e-th value.
_LOG2_OF_ONE = 127.001  # An upper bound on `approximate_log2(1)`, with its error.
_KEY_SCALE, _KEY_OFFSET = 2.0**16, 2.0**30  # They convert a logarithm to an int32 key.
_MAX_GREEDY_TREES, _MAX_GREEDY_EDGE_VISITS = 100, 50_000
_MAX_GREEDY_EXTRA_EDGES = 10_000  # Beyond k.


class PartialTree(NamedTuple):
    edges: Array  # [l]: in the order of selection, padded with -1.
    size: Array
    is_in_tree: Array  # [n]
    frontier: Array  # [edge] float32: 1 if exactly one endpoint is in the tree.


@pytree
class KCT(BuiltinProblem):
    """The problem that `kct` returns, or its auxiliary space of larger trees."""

    name: str = label()
    k: int = static()
    tree_size: int = static()  # The edges that an ant adds at most: k, or l in the auxiliary space.
    max_tree_size: int = static()  # The edges of the largest tree in the graph.
    edge_count: int = static()
    obstacle: str | None = static()
    graph: Graph
    original_edges: Any  # [edge]: each edge's index in the instance.
    heuristic_values: Any  # [edge]
    greedy_tree: Any  # [k]
    optimum: Any = None
    warm_start: Any = None

    local_searches = ("leaves",)

    @property
    def n(self) -> int:  # type: ignore[override]
        return self.tree_size

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return 1, self.edge_count

    @property
    def cost_steps(self) -> int:  # type: ignore[override]
        return count_states(self.tree_size, self.k) // _STATES_PER_STEP + self.tree_size

    def begin(self, uniform: Array) -> PartialTree:
        masks = jnp.zeros(self.graph.vertex_count, bool), jnp.zeros(self.shape[1], jnp.float32)
        return PartialTree(jnp.full(self.tree_size, -1, jnp.int32), jnp.int32(0), *masks)

    def row(self, partial: PartialTree) -> Array:
        return jnp.int32(0)

    def allowed(self, partial: PartialTree) -> Array:
        return jnp.where(partial.size == 0, 1, partial.frontier)

    def extend(self, partial: PartialTree, column: Array) -> PartialTree:
        def toggle_edge(edge: Array, _: Array, frontier: Array) -> Array:
            return set_item(frontier, edge, 1 - get_item(frontier, edge))

        edges, size, is_in_tree, frontier = partial
        for side in np.arange(2, dtype=np.int32):
            vertex = get_element(self.graph.endpoints, column, side)
            vertex, is_new = materialise((vertex, ~get_item(is_in_tree, vertex)))
            frontier = self.graph.fold_edges(vertex, toggle_edge, frontier, is_new)
            is_in_tree = set_item(is_in_tree, vertex, True)
        return PartialTree(set_item(edges, size, column), size + 1, is_in_tree, frontier)

    def is_complete(self, partial: PartialTree) -> Array:
        """Accept k edges, since a connected component may be too small for l."""
        return partial.size >= get_size(self.k) if not self.obstacle else jnp.bool_(False)

    def finish(self, partial: PartialTree) -> Array:
        return partial.edges

    def components(self, solution: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(solution), mask_padding(solution, [self.k], -1)

    def cost(self, solution: Array) -> Array:
        weights = materialise(mask_padding(decode_items(self.graph.weights, solution), [self.k]))
        return sum_compensated(jnp.maximum(weights, 0)) - sum_compensated(jnp.maximum(-weights, 0))

    def value(self, score: Array) -> Array:
        return score - get_size(self.k) * decode_tables(self.graph.shift)

    def heuristic(self, row: Array) -> Array:
        return jnp.asarray(self.heuristic_values)

    def improve(self, solution: Array, search: Search) -> Array:
        return swap_leaves(self.graph, solution, self.k)

    def search_work(self, method: str) -> int:
        return 2 * self.graph.estimate_prim_steps(self.k)

    def auxiliary_space(self, size: int | None) -> "KCT":
        """Return the space of trees with `size` edges, or fewer in a small connected component.

        The default is 3k. From about k = 8,000 it is smaller, to bound the time of `extract`.
        """
        if isinstance(size, PaddedSize):  # `pad_auxiliary_size` has validated it.
            return replace(self, tree_size=size)
        if size is None:
            size = self.k + min(2 * self.k, _MAX_DEFAULT_STATES // (2 * self.k))
        size = validate_size("size, the edges in an ant's tree,", size, self.k, 2**31 - 1)
        size = self.k if self.obstacle else min(size, self.max_tree_size)
        name = f"size={size:,} is too far from k={self.k:,}: the dynamic program's state count"
        check_limit(name, count_states(size, self.k), MAX_SUBTREE_STATES)
        return replace(self, tree_size=size)

    def extract(self, tree: Array) -> Array:
        return find_lightest_subtree(self.graph, tree, self.k)

    def pad(self) -> Self:
        # `proportional` orders up to `MAX_SCALAR_WEIGHTS` edges differently from more.
        step = MAX_SCALAR_WEIGHTS if self.edge_count <= MAX_SCALAR_WEIGHTS else _EDGE_BUCKET_STEP
        k, edge_count = pad_tree_size(self.k), pad_size(self.edge_count, step)
        return self.with_padded_fields(
            k=k,
            tree_size=k,
            edge_count=edge_count,
            graph=self.graph.pad(edge_count),
            heuristic_values=pad_array(self.heuristic_values, [edge_count]),  # No ant takes a 0.
            **dict.fromkeys(["max_tree_size", "original_edges", "greedy_tree"]),  # For the host.
        )

    def pad_auxiliary_size(self, size: int | None) -> PaddedSize:
        """Return the size of `auxiliary_space(size)` as the result of `pad` takes it."""
        size, k = self.auxiliary_space(size).tree_size, pad_tree_size(self.k)
        extra_count = pad_tree_size(size - self.k) if size > self.k else 0
        if extra_count >= k:  # Only k then limits the dynamic program's rows, so round up further.
            extra_count = max(extra_count, 2 * k + 1)
        return PaddedSize(k + extra_count, np.int32(size))

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [pad_tree_size(self.k)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.k]

    def plain_colony(self, **settings: Any) -> Any:
        """Return MAX-MIN Ant System with the `Growing` construction and fixed pheromone limits."""
        defaults: Any = {"ants": 5, "beta": 4, "patience": 50, "normalised": True}
        colony: Any = max_min_ant_system(**defaults | {"local_search": "leaves"} | settings)
        update = replace(colony.update, limits=Between(*_PHEROMONE_LIMITS))
        return replace(colony, construction=Growing(**vars(colony.construction)), update=update)

    def recommended(self, **settings: Any) -> Any:
        return auxiliary(self.plain_colony(**settings))

    def build_initial_solution(self) -> np.ndarray:
        return np.asarray(self.greedy_tree)

    def compute_fingerprint(self) -> str:
        return compute_digest([self.exact.edges, self.exact.weights, self.exact.k])

    def user_form(self, solution: np.ndarray) -> np.ndarray | None:
        if self.obstacle or self.is_dead_end(solution):
            return None
        return np.sort(np.asarray(self.original_edges, int)[solution])

    def to_search_form(self, solution: Any) -> np.ndarray:
        """Map each edge to the lightest one with the same endpoints."""
        graph_pairs, solution_pairs = (
            np.sort(self.exact.edges[np.asarray(edges, int)], axis=1) @ [self.exact.n, 1]
            for edges in (self.original_edges, solution)
        )
        return np.flatnonzero(np.isin(graph_pairs, solution_pairs))


@pytree
class Growing(Stepwise):
    """A construction in which each ant runs Prim's algorithm with random priorities.

    The first edge is drawn in proportion to w = tau^alpha * eta^beta. An edge's priority is w
    divided by an exponential variate, so the maximum among edges that enter the frontier together
    also has a probability proportional to w. Unlike in Blum and Blesa's colony, an ant draws once
    for each edge, and not again at each step.
    """

    def check(self, problem: Any) -> None:
        if not isinstance(problem, KCT):
            raise ValueError(f"this colony grows trees, so it needs acojax.kct, not {problem.name}")
        if self.q0 is not None or self.xi is not None:
            raise ValueError("this colony takes no q0 or xi: use acojax.ant_colony_system()")
        Stepwise.check(self, problem)

    def estimate_steps(self, problem: Any) -> int:
        search_steps = problem.search_work(self.local_search) if self.local_search else 0
        return problem.graph.estimate_prim_steps(problem.steps) + problem.cost_steps + search_steps

    def build(
        self, problem: Any, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        trails = state.trails
        logs = compute_log_weights(
            trails.candidate_pheromones, trails.log_heuristic, self.alpha, self.beta
        )
        view: Any = _PrimView(problem, logs[0])
        return Stepwise.build(self, view, state, initial, sequential)

    def choose_column(
        self, problem: Any, trails: Trails, weights: Array, partial: Any, *_: Any
    ) -> Array:
        vertex, key = partial.frontier.queue.find_maximum()
        return jnp.where(key > 0, vertex, -1)


class _PrimState(NamedTuple):
    edges: Array  # [l]: in the order of selection, padded with -1.
    size: Array
    frontier: Frontier
    seed: Array  # The uint32 from which the ant derives all its priorities.


class _PrimView(ProblemView):
    """The problem as `Growing` sees it: a column is the next vertex, not the next edge."""

    def __init__(self, problem: Any, log_weights: Array) -> None:
        super().__init__(problem)
        weights = normalise_weights(log_weights[None])[0]
        self.log_weights, self.start_weights = materialise((log_weights, weights))

    def begin(self, uniform: Array) -> _PrimState:
        uniform = materialise(uniform)  # Otherwise each use compiles its generator again.
        edge = jnp.maximum(proportional(self.start_weights, uniform), 0)
        seed = expand_noise(lax.bitcast_convert_type(uniform, np.uint32), 1)[0]
        edges, frontier = jnp.full(self.steps, -1, jnp.int32), Frontier.create(self.graph)
        root = materialise(get_element(self.graph.endpoints, edge, (seed & 1).astype(jnp.int32)))
        return _PrimState(edges, jnp.int32(0), self._add_vertex(frontier, root, seed), seed)

    def extend(self, partial: _PrimState, vertex: Array) -> _PrimState:
        edges, size, frontier, seed = partial
        vertex, edge = materialise((vertex, get_item(frontier.best_edges, vertex)))
        edges = set_item(edges, size, edge)
        return _PrimState(edges, size + 1, self._add_vertex(frontier, vertex, seed), seed)

    def _add_vertex(self, frontier: Frontier, vertex: Array, seed: Array) -> Frontier:
        def draw_key(edge: Array, _: Array) -> Array:
            random_bits = expand_noise(seed + edge.astype(jnp.uint32) * _NOISE_STRIDE, 1)[0]
            exponential = _LOG2_OF_ONE - approximate_log2(to_uniform(random_bits))
            log2_weight = get_item(self.log_weights, edge) * np.float32(1 / np.log(2))
            log2_priority = log2_weight - approximate_log2(exponential)
            return jnp.maximum(log2_priority * _KEY_SCALE + _KEY_OFFSET, 1).astype(jnp.int32)

        return frontier.add_vertex(self.graph, vertex, draw_key)


def kct(
    edges: Any,
    k: int,
    weights: Any = None,
    *,
    name: str = "kct",
    optimum: Any = None,
    warm_start: Any = None,
) -> KCT:
    """Create a k-cardinality tree problem: minimise the total weight of a tree of exactly k edges.

    The graph is undirected and need not be connected. Loops are ignored, as are all parallel edges
    but the first of the lightest. The default solver follows Blum and Blesa (2005).

    Args:
        edges: [m, 3] rows of (u, v, weight), or [m, 2] rows of (u, v), with integer or named
            vertices. Or a NetworkX graph, indexed in the order of `graph.edges`. Or a SciPy sparse
            adjacency matrix, indexed by sorted (u, v) with u < v.
        k: The number of edges in the tree.
        weights: [m], if `edges` has none. They may be fractional, zero or negative.
        name: The problem's label in results.
        optimum: A target cost. A run that reaches it ends as solved.
        warm_start: A feasible initial solution. By default, a greedy tree.

    Returns:
        A problem whose solutions, [k], are increasing indices into `edges`.
    """
    instance = validate_instance(edges, k, weights, name)
    candidates = select_candidate_edges(instance)
    graph = Graph.from_instance(instance, candidates, optimum)
    tree = np.zeros(1, np.int32) if instance.obstacle else _build_greedy_tree(graph, instance.k)
    if warm_start is None and not instance.obstacle:  # A greedy ant would scan all edges k times.
        warm_start = candidates[tree]
    return KCT(
        name=instance.name,
        k=len(tree),
        tree_size=len(tree),
        max_tree_size=max(1, int(instance.spanning_tree_sizes.max())),
        edge_count=len(candidates),
        obstacle=instance.obstacle,
        graph=graph,
        original_edges=candidates.astype(np.int32),
        heuristic_values=_compute_heuristic(instance.weights[candidates], tree),
        greedy_tree=tree,
    ).with_options(instance, optimum, warm_start)


@forward_options
def read_kct(path: str | PathLike[str], k: int | None = None, **options: Any) -> KCT:
    """Read a graph and return its `kct` problem.

    Args:
        path: A file with one `u v weight` line for each edge.
        k: The number of edges in the tree. It is required.
        **options: Further arguments of `kct`.
    """
    if k is None:
        raise ValueError(f"{path}: k, the number of edges in the tree, is required, as in --k 20")
    return kct(k=k, **read_edge_list(path) | options)


def _compute_heuristic(weights: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Return an analogue of 1 / weight that is invariant to shifting and scaling `weights`."""
    excess = weights - weights[0]
    scale = excess[tree].mean() or excess[excess > 0].min(initial=np.inf)
    return np.maximum(1 / (1 + excess / scale), 1e-30).astype(np.float32)


def _build_greedy_tree(graph: Graph, k: int) -> np.ndarray:
    """Grow oversized trees from the lightest edges, prune or truncate each, and return the best."""
    size = k + min(k, _MAX_GREEDY_EXTRA_EDGES)
    count = _MAX_GREEDY_EDGE_VISITS * graph.vertex_count // (size * len(graph.incident_edges))
    roots = graph.endpoints[: np.clip(count, 1, _MAX_GREEDY_TREES), 0]
    large_trees = [_grow_tree(graph, root, size) for root in roots.tolist()]
    pruned_trees = [_prune_leaves(graph, tree, k) for tree in large_trees]
    trees = np.array(pruned_trees + [tree[:k] for tree in large_trees], np.int32)
    return trees[np.asarray(graph.weights)[trees].sum(axis=1, dtype=float).argmin()]


def _grow_tree(graph: Graph, root: int, size: int) -> list[int]:
    """Return the first `size` edges that Prim's algorithm adds from `root`."""
    parent_edges: dict[int, int] = {}
    heap = [(-1, root)]
    while heap and len(parent_edges) <= size:
        edge, vertex = heapq.heappop(heap)
        if vertex not in parent_edges:
            parent_edges[vertex] = edge
            arcs = slice(graph.offsets[vertex], graph.offsets[vertex + 1])
            edges, neighbours = graph.incident_edges[arcs].tolist(), graph.neighbours[arcs].tolist()
            for edge, neighbour in zip(edges, neighbours, strict=True):
                if neighbour not in parent_edges:
                    heapq.heappush(heap, (edge, neighbour))
    return list(parent_edges.values())[1:]


def _prune_leaves(graph: Graph, tree: list[int], k: int) -> list[int]:
    """Remove the heaviest leaf edge of `tree` until `k` edges remain."""
    endpoints = dict(zip(tree, graph.endpoints[tree].tolist(), strict=True))
    incident_edges = defaultdict(set)
    for edge, pair in endpoints.items():
        for vertex in pair:
            incident_edges[vertex].add(edge)
    heap = sorted(-min(edges) for edges in incident_edges.values() if len(edges) == 1)
    while len(endpoints) > k:
        for vertex in endpoints.pop(edge := -heapq.heappop(heap)):
            incident_edges[vertex].remove(edge)
            if len(incident_edges[vertex]) == 1:
                heapq.heappush(heap, -min(incident_edges[vertex]))
    return list(endpoints)
