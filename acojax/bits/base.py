"""What the algorithms share: the `Elitist` base class, its "step" sampler and argument checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import is_traced
from acojax.backend.precision import DIGIT_COUNT, convert_to_array, split_into_digits
from acojax.backend.reductions import count_true
from acojax.bits.functions.base import validate_shape
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Algorithm, Problem, beats, get_lowest_score
from acojax.engine.random import draw_bernoulli, seed_to_key
from acojax.engine.sampler import ErrorCode, Proposal, Sampler, raise_error_codes
from acojax.limits import validate_bit_count
from acojax.pytrees import pytree


class BitView:
    """The operations on a string that are not elementwise. `kernel.ThreadView` overrides them."""

    def get_length(self, bits: Array) -> Any:
        """Return n, the length of the full string."""
        return len(bits)

    def get_indices(self, bits: Array) -> Array:
        """Return the index of each of `bits` in the full string."""
        return jnp.arange(len(bits), dtype=jnp.int32)

    def draw_bits(self, key: Array, t: WideCounter, probability: Array) -> Array:
        """Return iteration t's independent int32 bits, each 1 with its `probability` [..., bit]."""
        return draw_bernoulli(key, t, probability)

    def any(self, flags: Array) -> Array:
        """Return whether any flag of the full string is true."""
        return count_true(flags) > 0


FULL_VIEW = BitView()


class ElitistState(NamedTuple):
    """The state before iteration `t`: the `best` string [n], its `score` and the `accepted` count.

    If the caller scores the strings, `score` is a float32 and `score_remainder` holds the further
    digits that make comparisons exact. Otherwise `score_remainder` is None.
    """

    key: Array
    t: WideCounter
    accepted: WideCounter
    best: Array
    score: Array
    score_remainder: Array | None = None


class Elitist(Algorithm):
    """An algorithm that keeps one best string, and replaces it with any candidate that is no worse.

    A subclass is a `@pytree` that sets `strict` (whether ties are rejected) and implements `ask`,
    with random numbers derived from `state.key` and `state.t`. The first candidate is always
    accepted, and `state.best` is all zeros before it. Optional overrides:

    - `create_state` and `update_state`, for a named tuple with more fields than `ElitistState`.
    - `model`, which provides the indicators.
    - `get_samplers`, to offer faster samplers. These skip `tell` where they can, and so need
      `update_counters` and `predict_changes` to agree with `update_state`.
    """

    strict: bool
    exact_scores = True

    def init(self, problem: Problem | int, seed: Any) -> Any:
        n, score = get_length_and_lowest_score(problem)
        state = self.create_state(n, jnp.asarray(seed_to_key(seed)), score)
        return _split_score(state) if score.ndim and not isinstance(problem, Problem) else state

    def tell(self, state: Any, candidate: Array, score: Any) -> Any:
        has_remainder = state.score_remainder is not None
        if has_remainder:
            state = state._replace(score=jnp.append(state.score, state.score_remainder))
        candidate, score = validate_tell_arguments(candidate, score, state.best, state.score)
        state = self.update_state(state, candidate, score)
        return _split_score(state) if has_remainder else state

    def reassess(self, state: Any, observe: Callable[[Array, Array], Array]) -> Any:
        return state._replace(score=observe(state.best, state.score))

    def create_state(self, n: int, key: Array, lowest_score: Array) -> Any:
        """Return the state before the first candidate."""
        t, accepted = WideCounter.zero(), WideCounter.zero()
        return ElitistState(key, t, accepted, jnp.zeros(n, jnp.int32), lowest_score)

    def update_state(self, state: Any, candidate: Array, score: Array) -> Any:
        """Implement `tell`, for a `candidate` and a `score` that have the state's dtypes."""
        is_accepted = self.is_accepted(state, score)
        return state._replace(
            **self.update_counters(state, score),
            best=jnp.where(is_accepted, candidate, state.best),
            score=jnp.where(is_accepted, score, state.score),
        )

    def is_accepted(self, state: Any, score: Array) -> Array:
        return state.t.is_zero() | beats(score, state.score, strict=self.strict)

    def update_counters(self, state: Any, score: Array) -> dict[str, Any]:
        """Return the state's scalar fields, except `score`, after a candidate with this score."""
        return {"t": state.t.add(1), "accepted": state.accepted.add(self.is_accepted(state, score))}

    def predict_changes(self, state: Any, score: Array) -> tuple[Array, Array]:
        """Return a `Proposal`'s `changes_state` and `changes_model`, if `best` is unchanged."""
        return state.t.is_zero(), jnp.bool_(False)


@pytree
class StepSampler(Sampler):
    """Calls `ask` in every iteration, and `tell` if that would change an array.

    It defines the distribution that the other samplers are tested against.
    """

    algorithm: Elitist

    @property
    def view(self) -> BitView:
        return FULL_VIEW

    def ask(self, state: Any) -> Array:
        return self.algorithm.ask(state)

    def score_candidate(self, candidate: Array) -> Array:
        return self.problem.score(candidate)

    def start(self, key: Array) -> tuple[Any, Any]:
        return self.algorithm.init(self.problem, key), ()

    def propose(self, state: Any, sampler_state: Any) -> Proposal:
        candidate = self.ask(state)
        return self.build_proposal(state, candidate, self.score_candidate(candidate))

    def build_proposal(self, state: Any, candidate: Array, score: Array) -> Proposal:
        is_due, changes_model = self.algorithm.predict_changes(state, score)
        can_replace = self.algorithm.is_accepted(state, score) & ~is_due
        changes_state = lax.cond(
            can_replace, lambda: self.view.any(candidate != state.best), lambda: is_due
        )
        return Proposal(jnp.int32(0), candidate, score, changes_state, changes_model)

    def update_counters(self, state: Any, proposal: Proposal) -> dict[str, Any]:
        return self.algorithm.update_counters(skip_to_candidate(state, proposal), proposal.score)

    def apply_proposal(self, state: Any, sampler_state: Any, proposal: Proposal) -> tuple[Any, Any]:
        state = skip_to_candidate(state, proposal)
        return self.algorithm.tell(state, proposal.candidate, proposal.score), sampler_state


def skip_to_candidate(state: Any, proposal: Proposal) -> Any:
    """Return `state` with `t` advanced past the iterations that `proposal` skips."""
    return state._replace(t=state.t.add(proposal.skipped))


def get_length_and_lowest_score(problem: Problem | int) -> tuple[int, Array]:
    """Return what `init` needs from a problem, or from a length n if the caller scores strings."""
    if not isinstance(problem, Problem):
        n, score = validate_bit_count(problem), jnp.array(-jnp.inf, float)
        return n, score if jax.enable_x64.value else split_into_digits(score)
    bits, key = jax.ShapeDtypeStruct((problem.n,), jnp.int32), np.zeros(2, np.uint32)
    true_score = jax.eval_shape(problem.score, bits)
    observed_score = jax.eval_shape(problem.observe, bits, true_score, key, WideCounter.zero())
    return problem.n, get_lowest_score(observed_score)


def validate_tell_arguments(
    candidate: Any, score: Any, like_bits: Array, like_score: Array, batch: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Convert them to the shapes and dtypes of `like_bits` and `like_score`, with `batch` axes."""
    bits = validate_shape("candidate", candidate, batch + like_bits.shape).astype(jnp.int32)
    score = convert_to_array(score)
    has_float_digits = like_score.shape == (DIGIT_COUNT,) and like_score.dtype.kind == "f"
    if has_float_digits and score.shape != (*batch, DIGIT_COUNT):
        validate_shape("score", score, batch)
        score = split_into_digits(score)
    score_array = validate_shape("score", score, batch + like_score.shape)
    if not is_traced(candidate) and len(invalid := np.setdiff1d(candidate, [0, 1])):
        raise ValueError(f"candidate must hold only zeros and ones, not {invalid[0]}")
    if not is_traced(score):
        raise_error_codes(np.where(np.isnan(score), ErrorCode.FITNESS, ErrorCode.NONE))
    if score_array.dtype.kind == "f" and like_score.dtype.kind != "f":
        raise ValueError(
            f"score must be an integer, like those of init's problem, not a {score_array.dtype}: "
            "pass n to init instead of a problem to use custom scores"
        )
    score_array = score_array.astype(like_score.dtype)
    # A NaN stored as the best score would reject every later candidate.
    return bits, jnp.where(jnp.isnan(score_array), get_lowest_score(score_array), score_array)


def _split_score(state: Any) -> Any:
    return state._replace(score=state.score[0], score_remainder=state.score[1:])
