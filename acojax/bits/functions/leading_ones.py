"""Functions of the leading ones of a string: LeadingOnes and DeceptiveLeadingBlocks."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from acojax.backend.primitives import get_item, materialise
from acojax.backend.reductions import MIN_VECTOR_LENGTH, sum_fixed_order, tree_reduce
from acojax.bits.functions.base import BitProblem, Envelope, LeapableProblem
from acojax.bits.pheromones import Pheromones, compute_log, compute_log_product
from acojax.limits import validate_bit_count
from acojax.pytrees import pytree, static

_MOMENT_TOLERANCE = 1e-7  # The relative size of the terms at which the moments' sums stop.


@pytree
class LeadingOnes(LeapableProblem):
    n: int = static()

    name = "leadingones"
    is_fusible = True

    def score(self, candidate: Array) -> Array:
        return _count_leading_ones(self.validate_bits(candidate))

    def score_sums(self, sums: Sequence[Array]) -> Array:
        """As in `AdditiveProblem`. The "active" sampler's only sum is the score itself."""
        return sums[0]

    def is_optimal(self, score: Array) -> Array:
        return score == self.n

    def indicators(self, model: Pheromones, f_max: Array) -> dict[str, Array]:
        return super().indicators(model.to_dense(sequential=True), f_max)

    def compute_moments(self, pheromones: Pheromones) -> tuple[Array, Array]:
        """Sum the tail Pr(f > i), given ones at the leading bits whose pheromone is 1 - 1/n."""
        prefix_length = self.score(pheromones.is_on_border & (pheromones.p >= 0.5))
        size = min(self.n, MIN_VECTOR_LENGTH)
        triangle = np.tri(size, dtype=bool).T  # For prefix sums: `cumsum` does not vectorise.
        best, q = pheromones.best, materialise(pheromones.q)

        def add_block(loop: Any) -> Any:
            first, log_tail, mean, square = loop
            start = jnp.minimum(first, self.n - size)
            block = Pheromones(*(lax.dynamic_slice_in_dim(x, start, size) for x in (best, q)))
            indices = start + np.arange(size, dtype=np.int32)
            log_p = jnp.where(indices >= first, compute_log(block.p, block.p_minus_one), 0)
            prefix_sums = sum_fixed_order(jnp.where(triangle, materialise(log_p)[:, None], 0))
            log_tails = log_tail + materialise(prefix_sums)
            tails = materialise(jnp.where(indices >= first, jnp.exp(log_tails), 0))
            odd_numbers = (2 * (indices - prefix_length) + 1).astype(jnp.float32)
            first, log_tail, mean = first + size, log_tails[-1], mean + sum_fixed_order(tails)
            return first, log_tail, mean, square + sum_fixed_order(odd_numbers * tails)

        def should_continue(loop: Any) -> Array:
            first, log_tail, mean, _ = loop
            return (first < self.n) & (jnp.exp(log_tail) * self.n**2 > _MOMENT_TOLERANCE * mean)

        loop = prefix_length, *np.zeros(3, np.float32)
        *_, mean, square = lax.while_loop(should_continue, add_block, loop)
        return prefix_length.astype(jnp.float32) + mean, square - mean**2

    def compute_acceptance(self, pheromones: Pheromones, f_max: Array) -> Array:
        is_required = _get_suffix_lengths(self.n).astype(np.float32) > self.n - jnp.ceil(f_max)
        return jnp.where(f_max > self.n, 0, jnp.exp(_sum_log_p(pheromones, is_required)))

    def compute_envelope(self, pheromones: Pheromones, theta: Array) -> Envelope:
        """An ant is accepted exactly if it keeps the leading ones, so the bound is P itself."""
        is_leading = _get_suffix_lengths(self.n) > self.n - self.score(pheromones.best)
        log_bound = _sum_log_p(pheromones, is_leading)
        return Envelope.create_untilted(jnp.where(is_leading, 0, pheromones.q), log_bound)


@pytree
class DeceptiveLeadingBlocks(BitProblem):
    n: int = static()

    name = "dlb"
    is_fusible = True

    def score(self, candidate: Array) -> Array:
        bits = self.validate_bits(candidate)
        first_zero = _count_leading_ones(bits)
        other_bit_in_block = get_item(bits, jnp.minimum(first_zero ^ 1, self.n - 1))
        return (first_zero & ~1) + 1 - other_bit_in_block

    def is_optimal(self, score: Array) -> Array:
        return score == self.n


def leading_ones(n: int) -> LeadingOnes:
    """Return LeadingOnes on `n` bits: f(x) = sum_i x_1 ... x_i, the ones before the first zero."""
    return LeadingOnes(validate_bit_count(n))


def deceptive_leading_blocks(n: int) -> DeceptiveLeadingBlocks:
    """Return DeceptiveLeadingBlocks on an even number `n` of bits (Lehre and Nguyen, FOGA 2019).

    In blocks of two bits, with m leading blocks 11, f(x) = 2m + 1 if the next is 00, and else 2m.
    """
    if (n := validate_bit_count(n)) % 2:
        raise ValueError(f"n must be even for DeceptiveLeadingBlocks, not {n}")
    return DeceptiveLeadingBlocks(n)


def _count_leading_ones(bits: Array) -> Array:
    return len(bits) - tree_reduce(lax.max, jnp.where(bits == 1, 0, _get_suffix_lengths(len(bits))))


def _get_suffix_lengths(n: int) -> np.ndarray:
    """Return n, n - 1, ..., 1. XLA would recompute an ascending range element by element."""
    return np.arange(n, 0, -1, dtype=np.int32)


def _sum_log_p(pheromones: Pheromones, mask: ArrayLike) -> Array:
    """Return the log probability that all bits in `mask` are one."""
    p, p_minus_one = jnp.where(mask, pheromones.p, 1), jnp.where(mask, pheromones.p_minus_one, 0)
    return compute_log_product(materialise(p), materialise(p_minus_one), group_size=8)
