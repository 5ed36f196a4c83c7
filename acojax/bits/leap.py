"""The "leap" sampler: skips the ants that 1-Ant rejects, which change nothing.

With an `Envelope` of bound B and parameter theta, it waits a Geometric(B) number of iterations,
draws an ant from the envelope, and keeps it with probability e^(-theta * gain). Each acceptable
ant then has exactly its original probability in each iteration.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from acojax.bits.base import StepSampler
from acojax.bits.functions.base import Envelope, LeapableProblem
from acojax.engine.counter import LOW_WORD_RANGE
from acojax.engine.interfaces import get_lowest_score
from acojax.engine.random import Stream, draw_uint32_at, to_exponential, to_uniform
from acojax.engine.sampler import Proposal
from acojax.pytrees import pytree


@pytree
class LeapSampler(StepSampler):
    """Its `sampler_state` is the envelope of the current pheromones."""

    problem: LeapableProblem

    name: ClassVar[str] = "leap"
    draws_every_candidate = False

    def start(self, key: Array) -> tuple[Any, Envelope]:
        state, _ = super().start(key)
        return state, Envelope.create_untilted(self.algorithm.model(state).q, jnp.float32(0))

    def propose(self, state: Any, sampler_state: Envelope) -> Proposal:
        candidate = state.best ^ self.view.draw_bits(state.key, state.t, sampler_state.q)
        score = self.score_candidate(candidate)
        skipped, score = draw_wait_and_thin(self.problem, sampler_state, state, score)
        proposal = self.build_proposal(state, candidate, score)
        changes_state = proposal.changes_state | proposal.changes_model | sampler_state.is_loose
        return proposal._replace(
            skipped=skipped, changes_state=changes_state, changes_model=jnp.bool_(False)
        )

    def apply_proposal(
        self, state: Any, sampler_state: Envelope, proposal: Proposal
    ) -> tuple[Any, Envelope]:
        state, _ = super().apply_proposal(state, sampler_state, proposal)
        model = self.algorithm.model(state)
        return state, self.problem.compute_envelope(model, sampler_state.next_theta)


def draw_wait_and_thin(
    problem: LeapableProblem, envelope: Envelope, state: Any, score: Array
) -> tuple[Array, Array]:
    """Return the iterations skipped before an ant, and its `score` or, if thinned, the lowest."""
    wait_bits, thinning_bits = draw_uint32_at(state.key, state.t, Stream.WAIT, jnp.int32(0))
    wait = to_exponential(wait_bits) / -_compute_log_complement(envelope.log_bound)
    keep_probability = jnp.exp(-envelope.theta * problem.compute_gain(score, state.score))
    # A wait that overflows the counter's low word ends in a rejection; the next event continues it.
    is_kept = (wait < LOW_WORD_RANGE) & (
        (envelope.theta == 0) | (to_uniform(thinning_bits) <= keep_probability)
    )
    skipped = jnp.where(wait < LOW_WORD_RANGE, wait.astype(jnp.int32), LOW_WORD_RANGE - 1)
    return skipped, jnp.where(is_kept, score, get_lowest_score(score))


def _compute_log_complement(log_x: Array) -> Array:
    """Return log(1 - x), accurately for x near both 0 and 1."""
    return jnp.where(log_x < -1, jnp.log1p(-jnp.exp(log_x)), jnp.log(jnp.abs(jnp.expm1(log_x))))
