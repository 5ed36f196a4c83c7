"""The (1+1) EA and RLS. They share no update with `single_ant`, so each tests the other."""

from abc import abstractmethod
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from acojax.bits.base import FULL_VIEW, BitView, Elitist, ElitistState, StepSampler
from acojax.bits.functions.noise import Noisy
from acojax.bits.kernel import find_bit_kernel
from acojax.bits.packed import find_packed_sampler
from acojax.bits.pheromones import Pheromones, resolve_border
from acojax.bits.sparse import Gaps, SparseMutationSampler, add_sparse_sampler
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Problem
from acojax.engine.random import Stream, draw_uint32_at, to_index
from acojax.engine.sampler import Sampler
from acojax.pytrees import pytree, static
from acojax.validation import validate_optional

_MIN_SPARSE_BITS = 48  # For shorter strings, one vectorised pass is faster.


class BitFlipMutation(Elitist):
    """A (1+1) algorithm that also runs on the "active" and "kernel" engines.

    A subclass implements `get_flip_probability`. If its flips are not independent, it overrides
    both `ask`, using its `view`, and `draw_gap`, with the same distribution; see `RLS`.
    """

    is_fusible = True

    @abstractmethod
    def get_flip_probability(self, t: WideCounter, n: int) -> Array:
        """Return each bit's probability to flip: 1/2 at t = 0, and a constant afterwards."""

    def ask(self, state: ElitistState, view: BitView = FULL_VIEW) -> Array:
        return state.best ^ view.draw_bits(state.key, state.t, self._get_q(state))

    def draw_gap(self, state: Any, gaps: Gaps, n: int, flip_index: Array) -> Array:
        """Return the distance from the previous flip of this iteration to flip `flip_index`."""
        return gaps.draw(state.t, flip_index)

    def get_border_and_q(self, t: WideCounter, n: int) -> tuple[Array, Array] | None:
        """Return `model` as two scalars for the sparse sampler, or None if there is no model."""
        return None

    def get_samplers(self, problem: Problem) -> list[Sampler]:
        if isinstance(problem, Noisy):
            return []
        cls = type(self)
        if cls.ask is not BitFlipMutation.ask and cls.draw_gap is BitFlipMutation.draw_gap:
            return [StepSampler(self, problem)]  # The sparse sampler would bypass `ask`.
        return add_sparse_sampler(
            StepSampler(self, problem), SparseMutationSampler, _MIN_SPARSE_BITS
        )

    def find_kernel(self, problem: Problem) -> Sampler | None:
        return find_bit_kernel(self, problem)

    def _get_q(self, state: ElitistState) -> Array:
        n = len(state.best)
        return jnp.full(n, self.get_flip_probability(state.t, n), jnp.float32)


@pytree
class EA(BitFlipMutation):
    strict: bool = static()
    rate: Array | None

    name = "ea"

    def get_flip_probability(self, t: WideCounter, n: int) -> Array:
        return jnp.where(t.is_zero(), jnp.float32(0.5), resolve_border(self.rate, n))

    def get_border_and_q(self, t: WideCounter, n: int) -> tuple[Array, Array]:
        return jnp.asarray(resolve_border(self.rate, n)), self.get_flip_probability(t, n)

    def model(self, state: ElitistState) -> Pheromones:
        return Pheromones(state.best, self._get_q(state), self.rate)

    def find_lane_sampler(self, sampler: Sampler) -> Sampler | None:
        return find_packed_sampler(sampler)


@pytree
class RLS(BitFlipMutation):
    strict: bool = static()

    name = "rls"

    def get_flip_probability(self, t: WideCounter, n: int) -> Array:
        return jnp.where(t.is_zero(), jnp.float32(0.5), 0)

    def ask(self, state: ElitistState, view: BitView = FULL_VIEW) -> Array:
        indices, n = view.get_indices(state.best), view.get_length(state.best)
        mutant = state.best ^ (indices == self._draw_index(state, n))
        return jnp.where(state.t.is_zero(), super().ask(state, view), mutant)

    def draw_gap(self, state: Any, gaps: Gaps, n: int, flip_index: Array) -> Array:
        gap = jnp.where(flip_index == 0, self._draw_index(state, n) + 1, n)
        return lax.cond(state.t.is_zero(), partial(gaps.draw, state.t, flip_index), lambda: gap)

    def _draw_index(self, state: Any, n: int) -> Array:
        return to_index(*draw_uint32_at(state.key, state.t, Stream.GAP, jnp.int32(0)), n)


def ea(rate: Any = None, *, strict: bool = False) -> EA:
    """Return the (1+1) EA.

    The parent x starts uniformly random. The child y flips each bit of x independently with
    probability `rate`, and x <- y if f(y) >= f(x).

    Args:
        rate: The mutation rate, in [0, 1]. The default is 1/n.
        strict: Whether to require f(y) > f(x). False by default.
    """
    return EA(bool(strict), validate_optional("rate", rate, 0, 1))


def rls(*, strict: bool = False) -> RLS:
    """Return randomised local search: y flips one uniform bit of x, and x <- y if f(y) >= f(x).

    Args:
        strict: Whether to require f(y) > f(x). False by default.
    """
    return RLS(bool(strict))
