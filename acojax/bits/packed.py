"""The "step" and "leap" samplers in the lane loop, with the best string packed into a few words.

The words have the layout in which the flips are drawn, so a candidate is one XOR for each word.
The rules of the algorithm see the unpacked strings, and every run is the same as without packing.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.reductions import sum_fixed_order
from acojax.bits.base import BitView, StepSampler, skip_to_candidate
from acojax.bits.functions.base import AdditiveProblem
from acojax.bits.functions.leading_ones import LeadingOnes
from acojax.bits.leap import LeapSampler
from acojax.engine.counter import WideCounter
from acojax.engine.lane_loop import LaneSampler
from acojax.engine.random import draw_packed_bernoulli, pack_bits, unpack_bits
from acojax.engine.sampler import Proposal, Sampler
from acojax.pytrees import is_user_defined, pytree

_MAX_LANE_BITS = 128  # A longer string fills the SIMD registers with its own bits.


def find_packed_sampler(sampler: Sampler) -> LaneSampler | None:
    """Return the packed form of `sampler`, whose algorithm must draw its flips from its `model`."""
    algorithm, problem = sampler.algorithm, sampler.problem
    is_builtin = (
        sampler.is_builtin and not is_user_defined(algorithm) and not is_user_defined(problem)
    )
    is_supported = (
        isinstance(problem, AdditiveProblem | LeadingOnes) and problem.n <= _MAX_LANE_BITS
    )
    if not (is_builtin and is_supported and isinstance(sampler, StepSampler)):
        return None
    sampler_type: Any = PackedLeapSampler if isinstance(sampler, LeapSampler) else PackedStepSampler
    return sampler_type(algorithm, problem)


class PackedView(BitView):
    def draw_bits(self, key: Array, t: WideCounter, probability: Array) -> Array:
        return draw_packed_bernoulli(key, t, probability)


@pytree
class PackedStepSampler(LaneSampler, StepSampler):
    @property
    def view(self) -> BitView:
        return PackedView()

    def pack_state(self, state: Any) -> Any:
        return state._replace(best=pack_bits(state.best))

    def unpack_state(self, state: Any) -> Any:
        return state._replace(best=unpack_bits(state.best, self.problem.n))

    def ask(self, state: Any) -> Array:
        model = self.algorithm.model(self.unpack_state(state))
        return state.best ^ self.view.draw_bits(state.key, state.t, model.q)

    def score_candidate(self, candidate: Array) -> Array:
        problem = self.problem
        if isinstance(problem, AdditiveProblem) and not any(map(np.ndim, problem.terms)):
            one_count = sum_fixed_order(lax.population_count(candidate))
            return problem.score_sums([term * one_count for term in problem.terms])
        return problem.score(unpack_bits(candidate, problem.n))

    def apply_proposal(self, state: Any, sampler_state: Any, proposal: Proposal) -> tuple[Any, Any]:
        is_accepted = self.algorithm.is_accepted(skip_to_candidate(state, proposal), proposal.score)
        best = jnp.where(is_accepted, proposal.candidate, state.best)
        proposal = proposal._replace(candidate=unpack_bits(proposal.candidate, self.problem.n))
        state, sampler_state = super().apply_proposal(
            self.unpack_state(state), sampler_state, proposal
        )
        return state._replace(best=best), sampler_state


@pytree
class PackedLeapSampler(PackedStepSampler, LeapSampler):
    pass
