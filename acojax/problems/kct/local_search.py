"""Prim's algorithm with arbitrary priorities, and the leaf-swap local search that builds on it.

The search replaces a tree by the minimum spanning tree of its vertices. It then swaps the heaviest
leaf for the nearest outside vertex while that lowers the weight, after Blum and Blesa (2005).

A tree is [k] edge indices. Edges are sorted by weight, so all priority keys are int32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import (
    get_block,
    get_element,
    get_item,
    materialise,
    set_item,
    update_in_place_if,
)
from acojax.backend.reductions import MIN_VECTOR_LENGTH, find_first_maximum, tree_reduce
from acojax.padding import get_size
from acojax.problems.kct.instance import Graph

_IN_TREE = np.int32(-1)  # The key of a vertex in the tree.
_MAX_EDGE_KEY = np.int32(2**29)  # Edge e has the key `_MAX_EDGE_KEY - e`.


class PriorityQueue(NamedTuple):
    """A two-level maximum queue over fixed indices. Each level takes one vectorised pass."""

    keys: Array  # [block, block_size], flattened, with about sqrt(size) blocks. 0 means absent.
    block_maxima: Array  # [block]

    @staticmethod
    def create(size: int) -> "PriorityQueue":
        block_size = MIN_VECTOR_LENGTH * max(1, round(size**0.5 / MIN_VECTOR_LENGTH))
        count = -(-size // block_size)
        return PriorityQueue(jnp.zeros(count * block_size, jnp.int32), jnp.zeros(count, jnp.int32))

    @property
    def block_size(self) -> int:
        return len(self.keys) // len(self.block_maxima)

    def find_maximum(self) -> tuple[Array, Array]:
        """Return the first index with the maximum key, and that key."""
        block, key = materialise(find_first_maximum(self.block_maxima))
        offset, _ = find_first_maximum(get_block(self.keys, block, self.block_size))
        return materialise((block * self.block_size + offset, key))

    def increase_key(self, index: Array, key: Array) -> "PriorityQueue":
        """Set a `key` that is at least the current one, in constant time."""
        block = lax.div(index, jnp.int32(self.block_size))
        maximum = jnp.maximum(get_item(self.block_maxima, block), key)
        keys = set_item(self.keys, index, key)
        return PriorityQueue(keys, set_item(self.block_maxima, block, maximum))

    def set_key(self, index: Array, key: Any) -> "PriorityQueue":
        keys, block = set_item(self.keys, index, key), lax.div(index, jnp.int32(self.block_size))
        maximum = tree_reduce(lax.max, get_block(keys, block, self.block_size))
        return PriorityQueue(keys, set_item(self.block_maxima, block, maximum))


class Frontier(NamedTuple):
    """The state of Prim's algorithm: the neighbours of a tree, each with its best edge to it."""

    queue: PriorityQueue  # Of the vertices.
    best_edges: Array  # [n]: the edge that gave each vertex its key.

    @staticmethod
    def create(graph: Graph) -> "Frontier":
        queue = PriorityQueue.create(graph.vertex_count)
        return Frontier(queue, jnp.zeros(graph.vertex_count, jnp.int32))

    def is_in_tree(self, vertex: Array) -> Array:
        return get_item(self.queue.keys, vertex) == _IN_TREE

    def add_vertex(self, graph: Graph, vertex: Array, get_key: Callable[..., Array]) -> "Frontier":
        """Add `vertex` to the tree. `get_key(edge, neighbour)` returns a positive int32."""

        def relax_edge(edge: Array, neighbour: Array, frontier: Frontier) -> Frontier:
            queue, best_edges = frontier
            old_key, key = get_item(queue.keys, neighbour), get_key(edge, neighbour)
            is_better = (old_key != _IN_TREE) & (key > old_key)
            key = jnp.where(is_better, key, old_key)
            edge = jnp.where(is_better, edge, get_item(best_edges, neighbour))
            key, edge = materialise((key, edge))
            queue = queue.increase_key(neighbour, key)
            return Frontier(queue, set_item(best_edges, neighbour, edge))

        frontier = self._replace(queue=self.queue.set_key(vertex, _IN_TREE))
        return graph.fold_edges(vertex, relax_edge, frontier)


class _Tree(NamedTuple):
    """A tree whose edges occupy k slots."""

    edges: Array  # [k]
    degrees: Array  # [n]
    slot_sums: Array  # [n]: over each vertex's edges. For a leaf, the slot of its only edge.
    leaf_queue: PriorityQueue  # Of slots, keyed by edge + 1. Stale for edges that lost their leaf.

    def update_slot(self, graph: Graph, slot: Array, edge: Array, sign: int) -> "_Tree":
        """Insert `edge` into `slot` if `sign` is 1, or remove it if `sign` is -1."""

        def update_endpoint(side: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            vertex, (degrees, sums) = get_element(graph.endpoints, edge, jnp.int32(side)), carry
            degrees = set_item(degrees, vertex, get_item(degrees, vertex) + sign)
            return degrees, set_item(sums, vertex, get_item(sums, vertex) + sign * slot)

        degrees, slot_sums = lax.fori_loop(0, 2, update_endpoint, (self.degrees, self.slot_sums))
        return _Tree(set_item(self.edges, slot, edge), degrees, slot_sums, self.leaf_queue)

    def is_leaf_edge(self, graph: Graph, edge: Array) -> Array:
        u, v = get_item(graph.endpoints, edge)
        return (get_item(self.degrees, u) == 1) | (get_item(self.degrees, v) == 1)

    def push_leaf(self, slot: Array) -> "_Tree":
        queue = self.leaf_queue.increase_key(slot, get_item(self.edges, slot) + 1)
        return self._replace(leaf_queue=queue)

    def pop_leaf(self, graph: Graph) -> tuple[Array, "_Tree"]:
        """Dequeue and return the slot of the heaviest edge that ends in a leaf."""

        def pop_slot(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            slot, key = (queue := carry[2]).find_maximum()
            is_stale = (key > 0) & ~self.is_leaf_edge(graph, key - 1)
            return is_stale, slot, queue.set_key(slot, np.int32(0))

        carry = True, jnp.int32(0), self.leaf_queue
        _, slot, queue = lax.while_loop(lambda x: x[0], pop_slot, carry)
        return slot, self._replace(leaf_queue=queue)


def swap_leaves(graph: Graph, edges: Array, k: int) -> Array:
    """Improve the tree `edges` until its heaviest leaf is the vertex nearest to the rest of it."""

    def swap_leaf(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, frontier, tree = carry
        slot, tree = tree.pop_leaf(graph)
        old_edge = get_item(tree.edges, slot)
        u, v = get_item(graph.endpoints, old_edge)
        leaf = jnp.where(get_item(tree.degrees, u) == 1, u, v)
        slot, old_edge, leaf, parent = materialise((slot, old_edge, leaf, u + v - leaf))
        tree = tree.update_slot(graph, slot, old_edge, -1)
        vertex, frontier = _find_nearest_vertex(graph, frontier, leaf)
        vertex, new_edge = materialise((vertex, get_item(frontier.best_edges, vertex)))
        tree = tree.update_slot(graph, slot, new_edge, 1).push_leaf(slot)
        is_new_leaf = get_item(tree.degrees, parent) == 1
        is_new_leaf, parent_slot = materialise((is_new_leaf, get_item(tree.slot_sums, parent)))
        tree = update_in_place_if(is_new_leaf, lambda x: x.push_leaf(parent_slot), tree)
        has_improved = new_edge < old_edge
        frontier = frontier.add_vertex(graph, vertex, lambda edge, _: _MAX_EDGE_KEY - edge)
        return has_improved, frontier, tree

    carry = True, *_build_spanning_tree(graph, edges, jnp.int32(get_size(k)))
    return lax.while_loop(lambda x: x[0], swap_leaf, carry)[2].edges


def _build_spanning_tree(graph: Graph, edges: Array, k: Any) -> tuple[Frontier, _Tree]:
    """Return the minimum spanning tree of the endpoints of `edges[:k]`, and its frontier."""
    zeros = jnp.zeros(graph.vertex_count, jnp.int32)

    def mark_endpoints(slot: Array, bonuses: Array) -> Array:
        u, v = materialise(tuple(get_item(graph.endpoints, get_item(edges, slot))))
        return set_item(set_item(bonuses, u, _MAX_EDGE_KEY), v, _MAX_EDGE_KEY)

    # They rank the endpoints above the rest.
    bonuses = lax.fori_loop(jnp.int32(0), k, mark_endpoints, zeros)

    def get_key(edge: Array, neighbour: Array) -> Array:
        return get_item(bonuses, neighbour) + _MAX_EDGE_KEY - edge

    def add_edge(slot: Array, carry: tuple[Frontier, _Tree]) -> tuple[Frontier, _Tree]:
        frontier, tree = carry
        vertex, _ = frontier.queue.find_maximum()
        vertex, edge = materialise((vertex, get_item(frontier.best_edges, vertex)))
        return frontier.add_vertex(graph, vertex, get_key), tree.update_slot(graph, slot, edge, 1)

    def enqueue_slot(slot: Array, queue: PriorityQueue) -> PriorityQueue:
        edge = get_item(tree.edges, slot)
        key = materialise(jnp.where(tree.is_leaf_edge(graph, edge), edge + 1, 0))
        return queue.increase_key(slot, key)

    root = materialise(get_item(graph.endpoints, edges[0])[0])
    frontier = Frontier.create(graph).add_vertex(graph, root, get_key)
    tree = _Tree(edges, zeros, zeros, PriorityQueue.create(len(edges)))
    frontier, tree = lax.fori_loop(jnp.int32(0), k, add_edge, (frontier, tree))
    queue = lax.fori_loop(jnp.int32(0), k, enqueue_slot, tree.leaf_queue)
    return frontier, tree._replace(leaf_queue=queue)


def _find_nearest_vertex(graph: Graph, frontier: Frontier, leaf: Array) -> tuple[Array, Frontier]:
    """Remove `leaf` from the tree, and return the vertex with the lightest edge to the rest.

    A key whose edge leads to a removed vertex is recomputed only when it becomes the maximum.
    """

    def recompute_key(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, vertex, frontier = carry

        def relax_edge(edge: Array, neighbour: Array, key: Array) -> Array:
            is_in_tree = frontier.is_in_tree(neighbour)
            return jnp.maximum(key, jnp.where(is_in_tree, _MAX_EDGE_KEY - edge, 0))

        key = graph.fold_edges(vertex, relax_edge, jnp.int32(0))
        queue = frontier.queue.set_key(vertex, key)
        frontier = Frontier(queue, set_item(frontier.best_edges, vertex, _MAX_EDGE_KEY - key))
        vertex, key = queue.find_maximum()
        u, v = get_item(graph.endpoints, _MAX_EDGE_KEY - key)
        is_stale = (key > 0) & ~frontier.is_in_tree(u + v - vertex)
        return is_stale, vertex, frontier

    return lax.while_loop(lambda x: x[0], recompute_key, (True, leaf, frontier))[1:]
