"""1-Ant and MMAS with one ant, as defined by Doerr, Johannsen and Tang (PPSN 2008)."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from acojax.backend.reductions import count_true
from acojax.bits.active_set import ActiveLeapSampler, ActiveSetSampler
from acojax.bits.base import FULL_VIEW, BitView, Elitist, StepSampler
from acojax.bits.functions.base import LeapableProblem
from acojax.bits.functions.leading_ones import LeadingOnes
from acojax.bits.functions.linear import Linear, OneMax, RandomLinear
from acojax.bits.functions.noise import Noisy
from acojax.bits.kernel import find_bit_kernel
from acojax.bits.leap import LeapSampler
from acojax.bits.packed import find_packed_sampler
from acojax.bits.pheromones import (
    Decay,
    Pheromones,
    Schedule,
    apply_schedule,
    resolve_border,
    validate_border,
    validate_schedule,
)
from acojax.bits.sparse import add_sparse_sampler
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Problem
from acojax.engine.sampler import Sampler
from acojax.pytrees import pytree, static
from acojax.validation import validate_probability

# The lengths from which "active" is the default. On shorter strings, "step" is faster.
_MIN_ACTIVE_BITS = {OneMax: 112, Linear: 80, RandomLinear: 80, LeadingOnes: 256}
_DEFAULT_MIN_ACTIVE_BITS = 48
_MIN_ACTIVE_LEAP_BITS = 256  # It is faster at a high rho, but each of its leaps costs more.


class AntState(NamedTuple):
    """An `ElitistState` with pheromones, which `unscaled_q` [n] and `decay` represent."""

    key: Array
    t: WideCounter
    accepted: WideCounter
    best: Array
    score: Array
    unscaled_q: Array
    decay: Decay
    is_converged: Array
    """Whether every pheromone is on the border, so that an update changes nothing."""
    score_remainder: Array | None = None


@pytree
class SingleAnt(Elitist):
    """An update sets q = max((1 - rho) q, border). A subclass implements `is_update_due`."""

    rho: Array
    strict: bool = static()
    border: Array | None
    schedule: Schedule = static()

    @property
    def is_fusible(self) -> bool:
        return not callable(self.schedule)

    @abstractmethod
    def is_update_due(self, is_accepted: Array) -> Array:
        """Return whether to update the pheromones after an ant that was or was not accepted."""

    def create_state(self, n: int, key: Array, lowest_score: Array) -> AntState:
        return AntState(
            **super().create_state(n, key, lowest_score)._asdict(),
            unscaled_q=jnp.full(n, 0.5, jnp.float32),
            decay=Decay.create(),
            is_converged=jnp.bool_(False),
        )

    def ask(self, state: AntState, view: BitView = FULL_VIEW) -> Array:
        return state.best ^ view.draw_bits(state.key, state.t, self.model(state).q)

    def update_state(self, state: AntState, candidate: Array, score: Array) -> AntState:
        is_accepted, border = self.is_accepted(state, score), self.model(state).lower_border
        best, unscaled = jnp.where(is_accepted, candidate, state.best), state.unscaled_q
        unscaled = jnp.where(best != state.best, state.decay.complement(unscaled, border), unscaled)

        decay = self.update_decay(state, score)
        unscaled = jnp.where(decay.is_rescaling_due, decay.compute_q(unscaled, border), unscaled)
        return state._replace(
            **super().update_counters(state, score),
            best=best,
            score=jnp.where(is_accepted, score, state.score),
            unscaled_q=unscaled,
            decay=decay.reset_if_due(),
            is_converged=count_true(unscaled > border) == 0,
        )

    def update_decay(self, state: Any, score: Array) -> Decay:
        is_due = self.is_update_due(self.is_accepted(state, score))
        rho = apply_schedule(self.rho, self.schedule, state.t.to_float32())
        return state.decay.evaporate(jnp.where(is_due, rho, 0))

    def update_counters(self, state: Any, score: Array) -> dict[str, Any]:
        decay = self.update_decay(state, score).replace_if(state.is_converged, state.decay)
        return super().update_counters(state, score) | {"decay": decay}

    def predict_changes(self, state: Any, score: Array) -> tuple[Array, Array]:
        is_decaying = self.is_update_due(self.is_accepted(state, score)) & ~state.is_converged
        decay = self.update_decay(state, score)
        changes_state = state.t.is_zero() | (is_decaying & decay.is_rescaling_due) | ~decay.is_valid
        return changes_state, is_decaying & (decay.factor != state.decay.factor)

    def model(self, state: AntState) -> Pheromones:
        border = resolve_border(self.border, len(state.best))
        return Pheromones(state.best, state.decay.compute_q(state.unscaled_q, border), self.border)

    def is_valid(self, state: Any) -> Array:
        return state.decay.is_valid

    def get_samplers(self, problem: Problem) -> list[Sampler]:
        if isinstance(problem, Noisy):
            return []
        min_bits = _MIN_ACTIVE_BITS.get(type(problem), _DEFAULT_MIN_ACTIVE_BITS)
        return add_sparse_sampler(StepSampler(self, problem), ActiveSetSampler, min_bits)

    def find_kernel(self, problem: Problem) -> Sampler | None:
        return find_bit_kernel(self, problem)

    def find_lane_sampler(self, sampler: Sampler) -> Sampler | None:
        return find_packed_sampler(sampler)


@pytree
class OneAnt(SingleAnt):
    name = "1ant"

    def is_update_due(self, is_accepted: Array) -> Array:
        return is_accepted

    def get_samplers(self, problem: Problem) -> list[Sampler]:
        if not isinstance(problem, LeapableProblem):
            return super().get_samplers(problem)
        leap, step = LeapSampler(self, problem), StepSampler(self, problem)
        if isinstance(problem, LeadingOnes):  # Its leap draws no rejected ant at any rho.
            return [leap, step]
        return [*add_sparse_sampler(leap, ActiveLeapSampler, _MIN_ACTIVE_LEAP_BITS), step]


@pytree
class MMAS(SingleAnt):
    name = "mmas"

    def is_update_due(self, is_accepted: Array) -> Array:
        return jnp.bool_(True)


def one_ant(
    rho: Any, *, strict: bool = False, border: Any = None, schedule: Schedule = None
) -> OneAnt:
    """Return 1-Ant, which updates only after an accepted ant x:

        p_i <- clip((1 - rho) p_i + rho x_i, border, 1 - border)

    Sampling, acceptance and the arguments are those of `mmas`.
    """
    return OneAnt(*_validate_arguments(rho, strict, border, schedule))


def mmas(rho: Any, *, strict: bool = False, border: Any = None, schedule: Schedule = None) -> MMAS:
    """Return the MAX-MIN Ant System with one ant (Doerr, Johannsen and Tang, 2008).

    An ant sets bit i with probability p_i, initially 1/2, and is accepted as the best string x
    unless it is worse. After every ant,

        p_i <- clip((1 - rho) p_i + rho x_i, border, 1 - border)

    Args:
        rho: The evaporation rate, in [0, 1]. 0 gives random search and 1 the (1+1) EA.
        strict: Whether to reject an ant that ties with x. False by default.
        border: The minimum pheromone, in [0, 1/2]. The default is 1/n.
        schedule: Replaces rho after ant t with `rho / ln(e + t)` ("log"), `rho / sqrt(1 + t)`
            ("sqrt"), `rho / (1 + t)` ("harmonic") or, for a JAX function, `schedule(rho, t)`.
    """
    return MMAS(*_validate_arguments(rho, strict, border, schedule))


def _validate_arguments(rho: Any, strict: bool, border: Any, schedule: Schedule) -> tuple[Any, ...]:
    rho = validate_probability("rho", rho)
    return rho, bool(strict), validate_border(border), validate_schedule(schedule)
