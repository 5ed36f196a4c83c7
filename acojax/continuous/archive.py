"""ACO_R's pheromone model: an archive of the k best points, and sampling its Gaussian kernel.

The equation numbers are those of Blum's survey. The docstring of `aco_r` writes them out.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from acojax.backend.primitives import get_item, materialise, set_item
from acojax.backend.reductions import MIN_VECTOR_LENGTH, count_true, sum_fixed_order, tree_reduce
from acojax.engine.counter import WideCounter
from acojax.engine.iterative import Ants
from acojax.engine.random import Stream, draw_uint32, to_uniform

_ROW_ALIGNMENT = 8  # Elements. A row of float64 then fills its SIMD registers and cache lines.


class Archive(NamedTuple):
    """Members stay in their slots and only their ranks change, so an insertion writes one row.

    Attributes:
        points: [k, n].
        costs: [k]; infinite for an empty slot or an infeasible point.
        ranks: [k], from 0 for the best.
    """

    points: Array
    costs: Array
    ranks: Array

    @staticmethod
    def from_point(point: Array, cost: Array, size: int) -> "Archive":
        ranks = lax.iota(jnp.int32, size)
        return Archive(jnp.tile(point, (size, 1)), jnp.where(ranks == 0, cost, jnp.inf), ranks)

    def get_best_and_worst(self) -> list[Ants]:
        slots = materialise([self._find_slot(0), self._find_slot(len(self.ranks) - 1)])
        return [Ants(get_item(self.points, slot), get_item(self.costs, slot)) for slot in slots]

    def compute_rank(self, cost: Array) -> Array:
        """Return the rank of a new point with this `cost`, or k if it is rejected.

        It ranks after its equals, unless they are infeasible. Newer points then replace those, and
        so approach the feasible members, however small their region is.
        """
        return count_true((self.costs <= cost) & (self.costs < jnp.inf))

    def insert(self, point: Array, cost: Array, rank: Array) -> "Archive":
        """Return the archive with the worst member replaced by `point`, whose `rank` is below k."""
        slot = self._find_slot(len(self.ranks) - 1)
        ranks = set_item(self.ranks + (self.ranks >= rank), slot, rank)
        return Archive(set_item(self.points, slot, point), set_item(self.costs, slot, cost), ranks)

    def compute_guide_weights(self, q: Array) -> Array:
        """Return Eq. 14 without the factor that Eq. 13 cancels, or 0 for an infeasible member."""
        distance = self.ranks.astype(jnp.float32) * (1 / (q * len(self.ranks)))
        return jnp.where(self.costs < jnp.inf, jnp.exp(-0.5 * distance * distance), 0)

    def _find_slot(self, rank: int) -> Array:
        slots = lax.iota(jnp.int32, len(self.ranks))
        return sum_fixed_order(jnp.where(self.ranks == rank, slots, 0))


class RandomSamples(NamedTuple):
    """Independent uint32 values, and for each a standard normal that depends on it alone."""

    bits: Array
    normals: Array

    @staticmethod
    def draw(key: Array, t: WideCounter, ant_count: int, count_per_ant: int) -> "RandomSamples":
        """Return arrays of shape [ant_count, count_per_ant]."""
        count = ant_count * count_per_ant
        padded_count = count + -count % MIN_VECTOR_LENGTH
        bits = materialise(draw_uint32(key, t, Stream.CANDIDATE, padded_count)[0])
        arrays = bits, materialise(_to_normal(bits))
        return RandomSamples(*(x[:count].reshape(ant_count, count_per_ant) for x in arrays))

    def to_fractions(self, dtype: jnp.dtype) -> Array:
        """Return `bits` as uniform numbers in [0, 1]."""
        return (self.bits.astype(dtype) + 0.5) * 2.0**-32


def sample_index(weights: Array, random_bits: Array) -> Array:
    """Return an index with a probability proportional to its weight, or 0 if all weights are 0.

    It descends a tree of sums, whose order does not depend on the batch.
    """
    padding = 2 ** (len(weights) - 1).bit_length() - len(weights)
    levels = [materialise(jnp.pad(weights, (0, padding)))]
    while (half := len(levels[-1]) // 2) > 0:
        levels.append(levels[-1][:half] + levels[-1][half:])
    index, rest = jnp.int32(0), to_uniform(random_bits).astype(weights.dtype) * levels.pop()[0]
    for level in reversed(levels):
        half = len(level) // 2
        left, right = get_item(level, index), get_item(level, index + half)
        is_right = (rest > left) & (right > 0)
        index, rest = materialise(
            (jnp.where(is_right, index + half, index), jnp.where(is_right, rest - left, rest))
        )
    return index


def compute_axis_step(offsets: Array, normals: Array) -> Array:
    """Return an ant's step for xi = 1, given the members' `offsets` [k, n] from its guide."""
    return _compute_mean_distance(offsets) * normals


def compute_rotated_step(offsets: Array, normals: Array, random_bits: Array) -> Array:
    """Return `compute_axis_step` in a random orthonormal basis (Socha and Dorigo 2008).

    Each direction is that of one member's residual: the part of its offset that is orthogonal to
    the earlier directions. The member's probability follows the fourth power of that length.
    """
    member_count = len(offsets)
    # Normalise the offsets, so that no power overflows or underflows.
    unit = tree_reduce(lax.max, tree_reduce(lax.max, jnp.abs(offsets)))
    unit = materialise(jnp.where(unit > jnp.finfo(unit.dtype).tiny, unit, 1))

    def add_direction(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        residuals, step = carry  # [n, k], so that the long axis is contiguous.
        squares = materialise(sum_fixed_order(residuals * residuals))
        member = sample_index((squares * squares)[:member_count], get_item(random_bits, i))
        square = get_item(squares, member)
        # If the archive spans fewer than n dimensions, the remaining directions are 0.
        scale = materialise(jnp.where(square > 0, 1 / jnp.sqrt(square), 0))
        residual = lax.dynamic_index_in_dim(residuals, member, 1, keepdims=False)
        direction = materialise(residual * scale)
        projections = materialise(sum_fixed_order(residuals * direction[:, None]))
        distance = _compute_mean_distance(projections[:member_count])
        length = materialise(distance * get_item(normals, i))
        return residuals - direction[:, None] * projections[None], step + length * direction

    padded_offsets = jnp.pad(offsets, [(0, -member_count % _ROW_ALIGNMENT), (0, 0)])
    initial = padded_offsets.T * (1 / unit), jnp.zeros_like(normals)
    return unit * lax.fori_loop(0, len(normals), add_direction, initial)[1]


def _compute_mean_distance(offsets: Array) -> Array:
    """Return Eq. 15 without xi, given the `offsets` [k, ...] of all members from the guide."""
    return sum_fixed_order(jnp.abs(offsets)) * (1 / (len(offsets) - 1))


def _to_normal(random_bits: Array) -> Array:
    """Invert the normal CDF in float32: a step needs no more digits, whatever it is added to."""
    signed = lax.bitcast_convert_type(random_bits, jnp.int32) >> 8
    return math.sqrt(2) * lax.erf_inv((signed.astype(jnp.float32) + 0.5) * 2.0**-23)
