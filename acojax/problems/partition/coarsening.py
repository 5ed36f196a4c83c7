"""Graph coarsening for multilevel partitioning, as in section 6 of Blum's survey (2005).

`cluster_vertices` merges neighbours by a randomised heavy-edge rating, and `contract_graph` turns
each cluster into a vertex. A graph is stored in compressed sparse row form. A contracted graph
fills the front of arrays of the original shapes, so one compiled program serves all levels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import sum_fixed_order, tree_reduce
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, draw_uint32, expand_noise, to_uniform
from acojax.padding import pad_count, pad_size
from acojax.problems.arithmetic import decode_block, decode_item, encode_traced_table, pad_table

ARC_BLOCK_SIZE = 256  # Arcs that `compute_cut` reads at once.
_ARC_BUCKET_STEP = 2**12  # Smaller buckets are powers of two. Each level copies its padding arcs.
_SHUFFLE_BLOCK_SIZE = 1024
_CLUSTERS_PER_PART = 2, 8  # The range of a part's weight divided by the maximum cluster weight.
# The range of a factor on a clustered neighbour's rating: meshes need pairs, hubs large clusters.
_CLUSTERED_FACTORS = 0.25, 8.0
_RATING_NOISE = 2.0
_STRONG_PHEROMONE_FRACTION = 0.3  # Of the vertex's maximum pheromone value.
_NONE = -1


class Graph(NamedTuple):
    """Each edge is two arcs. All weights past the last vertex or arc in use are 0."""

    size: Any  # The number of vertices in use.
    weights: Any  # [n]: of the vertices.
    degrees: Any  # [n]: the total weight of each vertex's arcs. It may be a `WideArray`.
    offsets: Any  # [n + 1]: the arcs of vertex v are offsets[v] to offsets[v + 1] - 1.
    tails: Any  # [arc], padded to a multiple of `ARC_BLOCK_SIZE` by at least one arc.
    heads: Any  # [arc]
    arc_weights: Any  # [arc]. It may be a `WideArray`.

    def pad(self, n: int) -> "Graph":
        """Return the graph with arrays for `n` vertices, and for its bucket of arc counts."""
        arc_count = pad_size(len(self.heads), min(pad_count(len(self.heads)), _ARC_BUCKET_STEP))
        lengths = n, n, n + 1, arc_count, arc_count, arc_count
        arrays = (pad_table(x, (length,)) for x, length in zip(self[1:], lengths, strict=True))
        return Graph(self.size, *arrays)

    def fold_vertices[State](self, visit: Callable[[Array, State], State], state: State) -> State:
        return lax.fori_loop(jnp.int32(0), self.size, visit, state)

    def fold_arcs[State](self, vertex: Array, visit: Callable[..., State], state: State) -> State:
        """Apply `state = visit(neighbour, weight, state)` for each arc of `vertex`."""

        def visit_arc(arc: Array, state: State) -> State:
            return visit(get_item(self.heads, arc), decode_item(self.arc_weights, arc), state)

        start, stop = get_item(self.offsets, vertex), get_item(self.offsets, vertex + 1)
        return lax.fori_loop(start, stop, visit_arc, state)

    def get_shuffled_vertex(self, random_bits: Array, index: Array) -> Array:
        """Return entry `index` of a random vertex order. It permutes within blocks for locality."""
        stride, offset = (x.astype(jnp.int32) for x in (random_bits >> 1 | 1, random_bits >> 16))
        # Select the largest aligned block of vertices in use that contains `index`.
        mask = jnp.minimum((1 << 31 - lax.clz(index ^ self.size)) - 1, _SHUFFLE_BLOCK_SIZE - 1)
        return index & ~mask | (index * stride + offset) & mask

    def compute_connectivity(self, vertex: Array, solution: Array, part_count: int) -> Array:
        """Return [part]: the weight of the arcs from `vertex` into each part, ignoring part -1."""

        def add_arc(neighbour: Array, weight: Array, sums: Array) -> Array:
            return add_to_item(sums, get_item(solution, neighbour) + 1, weight)

        return self.fold_arcs(vertex, add_arc, jnp.zeros(part_count + 1, self.degrees.dtype))[1:]

    def compute_loads(self, solution: Array, part_count: int) -> Array:
        """Return [part]: the weight of each part, ignoring part -1."""

        def add_vertex(vertex: Array, sums: Array) -> Array:
            return add_to_item(sums, get_item(solution, vertex) + 1, get_item(self.weights, vertex))

        return self.fold_vertices(add_vertex, jnp.zeros(part_count + 1, jnp.int32))[1:]

    def compute_cut(self, solution: Array) -> Array:
        def add_block(block: Array, sums: Array) -> Array:
            arcs = self.tails, self.heads, self.arc_weights
            *endpoints, weights = (decode_block(x, block, ARC_BLOCK_SIZE) for x in arcs)
            tail_parts, head_parts = (gather(solution, x.astype(jnp.uint32)) for x in endpoints)
            return sums + jnp.where(tail_parts < head_parts, weights, 0)

        block_count = get_item(self.offsets, self.size) // ARC_BLOCK_SIZE + 1
        sums = jnp.zeros(ARC_BLOCK_SIZE, self.degrees.dtype)
        return sum_fixed_order(lax.fori_loop(jnp.int32(0), block_count, add_block, sums))


class Clustering(NamedTuple):
    """Each cluster is a linked list of vertices. All arrays are [n], and -1 means none."""

    size: Array  # The number of clusters.
    max_weight: Array  # Among the clusters of several vertices.
    parents: Array  # Each vertex's cluster.
    weights: Array  # Of the clusters.
    last_members: Array  # The vertex that joined each cluster last.
    previous_members: Array  # The vertex that joined the same cluster before each vertex.

    def add_vertex(self, cluster: Array, vertex: Array, weight: Array) -> "Clustering":
        last_member = get_item(self.last_members, cluster)
        weight = get_item(self.weights, cluster) + weight
        cluster, last_member, weight = materialise((cluster, last_member, weight))
        return Clustering(
            jnp.maximum(self.size, cluster + 1),
            jnp.maximum(self.max_weight, jnp.where(last_member == _NONE, 0, weight)),
            set_item(self.parents, vertex, cluster),
            set_item(self.weights, cluster, weight),
            set_item(self.last_members, cluster, vertex),
            set_item(self.previous_members, vertex, last_member),
        )


def cluster_vertices(graph: Graph, rows: Array, pheromones: Array, key: Array) -> Clustering:
    """In random order, merge each vertex with the neighbour of maximum edge weight^2 / weight.

    Vertices merge only if their `rows` of `pheromones`, [n, part], favour the same parts. One with
    no eligible neighbour merges with another such vertex two hops away, as a star's leaves do.
    """
    n, part_count = pheromones.shape
    random_bits = materialise(draw_uint32(key, WideCounter.zero(), Stream.SEARCH, 4)[0])
    min_cluster_count = part_count * _draw_log_uniform(*_CLUSTERS_PER_PART, random_bits[0])
    total_weight = sum_fixed_order(graph.weights).astype(jnp.float32)
    max_weight = materialise((total_weight / min_cluster_count).astype(jnp.int32))
    order_bits, clustered_factor = materialise(
        (random_bits[2], _draw_log_uniform(*_CLUSTERED_FACTORS, random_bits[3]))
    )
    signatures = _hash_favoured_parts(graph, rows, pheromones)
    noise = materialise(expand_noise(random_bits[1], 256))

    def assign_vertex(vertex: Array, carry: tuple[Clustering, Array]) -> tuple[Clustering, Array]:
        # `singletons`, [n + 1], holds an unmerged vertex for each first neighbour, or n for none.
        clusters, singletons = carry
        weight = get_item(graph.weights, vertex)
        weight, signature = materialise((weight, get_item(signatures, vertex)))

        def inspect_partner(other: Array) -> tuple[Array, Array, Array]:
            """Return whether `other` is clustered, the total weight, and if `vertex` can join."""
            cluster = get_item(clusters.parents, other)
            load = jnp.where(
                cluster < 0, get_item(graph.weights, other), get_item(clusters.weights, cluster)
            )
            is_clustered, has_capacity = cluster >= 0, load <= max_weight - weight
            return is_clustered, load, has_capacity & (get_item(signatures, other) == signature)

        def rate_partner(other: Array, arc_weight: Array, best: Any) -> tuple[Array, Array]:
            is_clustered, load, can_join = inspect_partner(other)
            jitter = 1 + _RATING_NOISE * to_uniform(get_item(noise, (other + 31 * vertex) & 255))
            rating = arc_weight.astype(jnp.float32) ** 2 * jitter
            rating /= load.astype(jnp.float32) + 0.01
            rating = jnp.where(is_clustered, clustered_factor, 1) * rating
            rating = materialise(jnp.where(can_join, rating, 0))
            return jnp.maximum(rating, best[0]), jnp.where(rating > best[0], other, best[1])

        _, partner = graph.fold_arcs(vertex, rate_partner, (jnp.float32(0), jnp.int32(_NONE)))
        degree = decode_item(graph.degrees, vertex)
        neighbour = jnp.where(degree, get_item(graph.heads, get_item(graph.offsets, vertex)), n)
        sibling = materialise(get_item(singletons, neighbour))
        is_two_hop = (partner == _NONE) & (sibling != _NONE) & inspect_partner(sibling)[2]
        partner = jnp.where(is_two_hop, sibling, partner)
        partner = materialise(jnp.where(partner == _NONE, vertex, partner))
        cluster, is_single = materialise((get_item(clusters.parents, partner), partner == vertex))
        is_new_pair = (cluster < 0) & ~is_single
        cluster = materialise(jnp.where(cluster < 0, clusters.size, cluster))
        singletons = set_item(singletons, neighbour, jnp.where(is_single, vertex, sibling))

        def add_partner(clusters: Clustering) -> Clustering:
            return clusters.add_vertex(cluster, partner, get_item(graph.weights, partner))

        clusters = update_in_place_if(is_new_pair, add_partner, clusters)
        return clusters.add_vertex(cluster, vertex, weight), singletons

    def visit_vertex(index: Array, carry: tuple[Clustering, Array]) -> tuple[Clustering, Array]:
        vertex = materialise(graph.get_shuffled_vertex(order_bits, index))
        is_unassigned = get_item(carry[0].parents, vertex) == _NONE
        return update_in_place_if(is_unassigned, lambda x: assign_vertex(vertex, x), carry)

    none, zero = jnp.full(n, _NONE, jnp.int32), jnp.int32(0)
    clusters = Clustering(zero, zero, none, jnp.zeros_like(none), none, none)
    return graph.fold_vertices(visit_vertex, (clusters, jnp.append(none, none[:1])))[0]


def contract_graph(graph: Graph, clusters: Clustering) -> Graph:
    """Return the graph of `clusters`. Parallel arcs add up, and those within a cluster vanish."""
    padding_arc = len(graph.heads) - 1  # Receives the writes for arcs within a cluster.

    def add_cluster(cluster: Array, carry: tuple[Graph, Array]) -> tuple[Graph, Array]:
        coarse, last_arcs = carry  # `last_arcs`, [n], holds the latest coarse arc to each cluster.
        start = materialise(get_item(coarse.offsets, cluster))

        def add_arc(neighbour: Array, weight: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            tails, heads, weights, last_arcs, stop, degree = state
            head = get_item(clusters.parents, neighbour)
            arc = get_item(last_arcs, head)
            arc = jnp.where(head == cluster, padding_arc, jnp.where(arc < start, stop, arc))
            arc = materialise(arc)
            weight = jnp.where(arc == padding_arc, 0, weight)
            return (
                set_item(tails, arc, cluster),
                set_item(heads, arc, head),
                add_to_item(weights, arc, weight),
                set_item(last_arcs, head, jnp.where(arc == padding_arc, _NONE, arc)),
                stop + ((arc == stop) & (arc != padding_arc)),
                degree + weight,
            )

        def add_member(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            member, state = carry
            previous_member = get_item(clusters.previous_members, member)
            return previous_member, graph.fold_arcs(member, add_arc, state)

        member = get_item(clusters.last_members, cluster)
        state = *coarse[-3:], last_arcs, start, jnp.zeros((), graph.degrees.dtype)
        _, state = lax.while_loop(lambda x: x[0] != _NONE, add_member, (member, state))
        *arcs, last_arcs, stop, degree = state
        degrees = set_item(coarse.degrees, cluster, degree)
        offsets = set_item(coarse.offsets, cluster + 1, stop)
        return Graph(coarse.size, coarse.weights, degrees, offsets, *arcs), last_arcs

    zeros = (jnp.zeros(array.shape, array.dtype) for array in graph[2:])
    empty = Graph(clusters.size, clusters.weights, *zeros)
    coarse, _ = empty.fold_vertices(add_cluster, (empty, jnp.full_like(clusters.parents, _NONE)))
    degrees, arc_weights = map(encode_traced_table, (coarse.degrees, coarse.arc_weights))
    return coarse._replace(degrees=degrees, arc_weights=arc_weights)


def add_to_item(array: Array, index: Array, amount: Any) -> Array:
    return set_item(array, index, get_item(array, index) + amount)


def _hash_favoured_parts(graph: Graph, rows: Array, pheromones: Array) -> Array:
    """Return [n]: a hash of the set of parts for which each vertex has strong pheromones."""
    part_hashes = expand_noise(jnp.uint32(1), pheromones.shape[1])

    def hash_vertex(vertex: Array, hashes: Array) -> Array:
        values = get_item(pheromones, get_item(rows, vertex))
        is_strong = values >= _STRONG_PHEROMONE_FRACTION * tree_reduce(lax.max, values)
        return set_item(hashes, vertex, sum_fixed_order(jnp.where(is_strong, part_hashes, 0)))

    return graph.fold_vertices(hash_vertex, jnp.zeros(len(rows), np.uint32))


def _draw_log_uniform(low: float, high: float, random_bits: Array) -> Array:
    return low * (high / low) ** to_uniform(random_bits)
