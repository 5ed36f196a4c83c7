"""The dynamic program for the lightest k-edge subtree of an l-edge tree (Blum and Blesa, 2005).

They merge the tables of each vertex's children. This version instead lists the vertices in preorder
with the largest child last. A subtree then either takes vertex i's parent edge and continues at
i + 1, or skips its descendants. With g_i[j] the minimum weight of j edges from i to a fixed end,

    g_i[j] = min(weight_i + g_{i+1}[j - 1], g_{i+size_i}[j]).

A heavy path follows largest children, so the subtrees of all its vertices end at the same index.
One backward sweep thus gives g_{i+1}[k], the best subtree rooted at i, for each of them. Only paths
with at least k edges below their head need a sweep.

A row stores g_i by decreasing j from its maximum, since at most l - k edges are skipped. A sweep
takes O(l min(k, l - k)) time and as many decision bits, and keeps one row for each light depth.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import (
    get_element,
    get_item,
    materialise,
    set_item,
    update_in_place_if,
)
from acojax.backend.reductions import count_true
from acojax.padding import PaddedSize, add_to_size, get_size, pad_size
from acojax.problems.arithmetic import decode_item
from acojax.problems.kct.instance import Graph

_SIMD_LANES = 16


class _Node(NamedTuple):
    """One row of the preorder table, [l + 1, 4]."""

    edge: Any  # To its parent, or -1.
    size: Any  # The number of vertices in its subtree, which are the rows from this one.
    depth: Any  # The light depth: the number of heavy paths above its own, at most log2(l + 1).
    is_head: Any  # Whether a heavy path starts here.


def find_lightest_subtree(graph: Graph, edges: Array, k: int) -> Array:
    """Return [k] of `edges`, [l], each of which touches an earlier one or is the padding -1."""
    if len(edges) == k:
        return edges
    edge_count = count_true(edges >= 0) if isinstance(k, PaddedSize) else np.int32(len(edges))
    nodes = _build_preorder(graph, edges, edge_count)

    def visit_node(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        node = _Node(*get_item(nodes, index))
        stop = index + node.size

        def try_path(best: tuple[Array, Array]) -> tuple[Array, Array]:
            weight, root, bits = _sweep_heavy_path(graph, nodes, index, stop, k)
            return update_in_place_if(
                weight < best[0], lambda _: (weight, _trace_back(nodes, bits, root, stop, k)), best
            )

        return update_in_place_if((node.is_head > 0) & (node.size > get_size(k)), try_path, best)

    best = jnp.full((), np.inf, graph.weights.dtype), edges[:k]
    return lax.fori_loop(np.int32(0), edge_count + 1 - get_size(k), visit_node, best)[1]


def count_states(tree_size: int, k: int) -> int:
    """Return the number of states in one sweep over a tree of `tree_size` edges."""
    return tree_size * _compute_row_width(tree_size, k)


def pad_tree_size(edge_count: int) -> Any:
    """Round `edge_count` up so that a row of `edge_count + 1` states fills its SIMD lanes."""
    return add_to_size(pad_size(edge_count + 1, _SIMD_LANES), -1)


def _compute_row_width(tree_size: int, k: int) -> int:
    return -(-(min(k, tree_size - k) + 1) // _SIMD_LANES) * _SIMD_LANES


def _build_preorder(graph: Graph, edges: Array, edge_count: Any) -> Array:
    """Return the `_Node`s of `edges[:edge_count]`. A padding edge becomes a leaf of the root."""
    parents = _find_parents(graph, edges, edge_count)

    def add_child_size(offset: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sizes, heavy_children = carry
        child = edge_count - offset
        parent, size = get_item(parents, child), get_item(sizes, child)
        sibling = get_item(heavy_children, parent)
        is_heavy = (sibling == 0) | (size > get_item(sizes, sibling))
        size += get_item(sizes, parent)
        parent, size, child = materialise((parent, size, jnp.where(is_heavy, child, sibling)))
        return set_item(sizes, parent, size), set_item(heavy_children, parent, child)

    ones = jnp.ones_like(parents)
    sizes, heavy_children = lax.fori_loop(np.int32(0), edge_count, add_child_size, (ones, ones - 1))

    def insert_child(child: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nodes, ranges = carry  # `ranges` holds each vertex's next free index, stop index and depth.
        parent, size = get_item(parents, child), get_item(sizes, child)
        start, stop, depth = get_item(ranges, parent)
        is_head = (get_item(heavy_children, parent) != child).astype(jnp.int32)
        index = jnp.where(is_head, start, stop - size)
        remainder = jnp.stack([start + is_head * size, stop, depth])
        child_range = jnp.stack([index + 1, index + size, depth + is_head])
        node = jnp.stack(_Node(get_item(edges, child - 1), size, depth + is_head, is_head))
        index, remainder, child_range, node = materialise((index, remainder, child_range, node))
        nodes = set_item(nodes, index, node)
        return nodes, set_item(set_item(ranges, parent, remainder), child, child_range)

    root = _Node(-1, edge_count + 1, 0, 1), (1, edge_count + 1, 0)
    carry = tuple(jnp.tile(jnp.array(row, jnp.int32), (len(parents), 1)) for row in root)
    return lax.fori_loop(np.int32(1), edge_count + 1, insert_child, carry)[0]


def _find_parents(graph: Graph, edges: Array, edge_count: Any) -> Array:
    """Return [l + 1] parents, with vertices renumbered so that `edges[i]` adds vertex i + 1."""

    def attach_vertex(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parents, indices = carry
        edge = get_item(edges, index - 1)
        u, v = get_item(graph.endpoints, edge)
        is_u_new = get_item(indices, u) < 0
        parent, child = jnp.where(is_u_new, v, u), jnp.where(is_u_new, u, v)
        parent, child = materialise((jnp.where(edge < 0, 0, get_item(indices, parent)), child))
        return set_item(parents, index, parent), set_item(indices, child, jnp.int32(index))

    indices = jnp.full(graph.vertex_count, -1, jnp.int32)
    indices = set_item(indices, get_item(graph.endpoints, edges[0])[0], np.int32(0))
    carry = jnp.zeros(len(edges) + 1, jnp.int32), indices
    return lax.fori_loop(np.int32(1), edge_count + 1, attach_vertex, carry)[0]


def _sweep_heavy_path(graph: Graph, nodes: Array, head: Array, stop: Array, k: int) -> Any:
    """Return the weight and root of the best subtree rooted on the path, and the decision bits.

    The bits, [l // 32 + 1, width], are set where a state takes its edge: 32 indices in each int32.
    """
    tree_size = len(nodes) - 1
    width, head_depth = _compute_row_width(tree_size, k), _Node(*get_item(nodes, head)).depth
    stride = 2 * width  # `width` infinities precede each row, for shifted reads.

    def get_row_start(depth: Array) -> Array:
        return (depth - head_depth) * stride + width

    def count_edges(index: Array) -> Array:
        """Return the maximum j in the row of `index`."""
        return jnp.minimum(stop - index, get_size(k))

    def compute_row(offset: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, decisions, best_weight, best_root = carry
        index = stop - 1 - offset
        edge, size, depth, is_head = _Node(*get_item(nodes, index))
        weight = jnp.where(edge < 0, jnp.inf, decode_item(graph.weights, edge))
        take_start = get_row_start(depth + (size > 1)) + 1
        take_start -= count_edges(index) - count_edges(index + 1)
        skip_start = get_row_start(depth)
        skip_start -= jnp.minimum(count_edges(index) - count_edges(index + size), width)
        weight, take_start, skip_start, row_start = materialise(
            (weight, take_start, skip_start, get_row_start(depth + 1 - is_head))
        )
        take_row, skip_row = (
            lax.dynamic_slice_in_dim(rows, start, width, allow_negative_indices=False)
            for start in (take_start, skip_start)
        )
        is_taken, block = take_row + weight < skip_row, index >> 5
        bits = lax.dynamic_index_in_dim(decisions, block, 0, False, allow_negative_indices=False)
        row = jnp.where(is_taken, take_row + weight, skip_row)
        row, bits = materialise((row, bits | is_taken.astype(jnp.int32) << (index & 31)))
        root = _Node(*get_item(nodes, index - 1))
        is_best = (root.depth == head_depth) & (root.size > get_size(k)) & (row[0] < best_weight)
        return (
            lax.dynamic_update_slice_in_dim(rows, row, row_start, 0, allow_negative_indices=False),
            set_item(decisions, block, bits),
            jnp.where(is_best, row[0], best_weight),
            jnp.where(is_best, index - 1, best_root),
        )

    infinity = jnp.full((), np.inf, graph.weights.dtype)
    rows = jnp.full((tree_size.bit_length() + 2) * stride + 1, infinity)
    rows = set_item(rows, width, jnp.zeros_like(infinity))
    carry = rows, jnp.zeros(((tree_size >> 5) + 1, width), jnp.int32), infinity, head
    _, decisions, weight, root = lax.fori_loop(jnp.int32(0), stop - 1 - head, compute_row, carry)
    return weight, root, decisions


def _trace_back(nodes: Array, decisions: Array, root: Array, stop: Array, k: int) -> Array:
    """Return the edges, [k], of the subtree at `root` that a sweep's `decisions` encode."""
    size = get_size(k)

    def follow_decision(carry: Any) -> Any:
        index, count, edges = carry
        node = _Node(*get_item(nodes, index))
        column = jnp.minimum(stop - index, size) - (size - count)
        is_taken = get_element(decisions, index >> 5, column) >> (index & 31) & 1
        index += jnp.where(is_taken, 1, node.size)
        index, edge, next_count = materialise((index, node.edge, count + is_taken))
        return index, next_count, set_item(edges, count, edge)

    carry = root + 1, jnp.int32(0), jnp.zeros(k, jnp.int32)
    return lax.while_loop(lambda x: (x[1] < size) & (x[0] < stop), follow_decision, carry)[2]
