"""Samplers, which turn an algorithm on a problem into a sequence of events.

An event skips the iterations that change nothing and then evaluates one candidate. The loops in
`acojax.engine.loops` repeat it.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache, partial, wraps
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from acojax.backend.jaxpr_analysis import is_fusible_jaxpr, iterate_equations
from acojax.backend.jaxpr_rewriting import fix_summation_order
from acojax.backend.primitives import use_full_precision
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Algorithm, Problem
from acojax.pytrees import pytree
from acojax.validation import is_invalid

ELEMENTS_PER_STEP = 100
"""Work is estimated in steps: one choice of an ant, or this many bits or array elements."""

KERNEL = "kernel"
"""The name of every sampler that launches a GPU kernel, or its reference form elsewhere."""


class Proposal(NamedTuple):
    """`skipped` iterations that change nothing, followed by one candidate.

    Attributes:
        skipped: An int32.
        candidate: In any representation that `apply_proposal` takes.
        score: The candidate's score.
        changes_state: Whether it changes more than the counters, and so needs `apply_proposal`.
        changes_model: Whether its counters change the model, as a shared evaporation factor does.
    """

    skipped: Array
    candidate: Any

    score: Array
    changes_state: Array

    changes_model: Array


@pytree
class Sampler(ABC):
    """One way to simulate `algorithm` on `problem`. Its `name` is the engine in results.

    A run has a `state`: a named tuple with the `WideCounter`s `t` and `accepted` and the best true
    `score`. Its `sampler_state` is anything else that the sampler carries from one event to the
    next.
    """

    algorithm: Algorithm
    problem: Problem

    name: ClassVar[str] = "step"
    is_batchable: ClassVar[bool] = True
    """Whether an event has no loop inside it, and so suits `vmap` and a GPU."""
    is_persistent: ClassVar[bool] = False
    """Whether it is a `PersistentSampler`, whose loop over events is inside a kernel."""
    block_length: ClassVar[int] = 64
    """The number of events in one scan of the batched loop."""

    @property
    def is_builtin(self) -> bool:
        """Whether its algorithm and problem declare `is_fusible`, as only acojax's own do.

        Such code is not analysed or rewritten, and stored results hold no digest of it.
        """
        return self.algorithm.is_fusible and self.problem.is_fusible

    @property
    def is_fusible(self) -> bool:
        """Whether `compile_fused` can compile it."""
        if self.is_builtin:
            return True
        leaves, structure = jax.tree.flatten(self)
        return _is_fusible_type(structure, *map(jax.typeof, leaves))

    def pad(self) -> Self:
        """Return the sampler to compile: one with the same runs, but sizes rounded up to buckets.

        Labels, digests and everything else on the host use the original.
        """
        return self

    def trace_fused_code(self) -> Any:
        """Return the closed jaxpr of the code that `compile_fused` would have to compile."""
        return jax.make_jaxpr(trace_one_step)(self)

    @property
    def draws_every_candidate(self) -> bool:
        """Whether each iteration has one evaluated candidate, whose fitness is the metric `f`."""
        return True

    @property
    def state_size(self) -> int:
        """The approximate number of array elements in one run's state."""
        return self.problem.n * (self.algorithm.population or 1)

    @property
    def event_steps(self) -> float:
        """An upper estimate of the duration of an event, in steps."""
        return self.state_size / ELEMENTS_PER_STEP

    def compute_code_digest(self) -> str:
        """Digest the traced code of the user and the library, so compare it within one version."""
        lowered = trace_one_step.trace(self).lower(lowering_platforms=("cpu",))
        text = lowered.as_text().replace("HIGHEST", "DEFAULT")  # A CPU has one matmul precision.
        return hashlib.sha256(text.encode()).hexdigest()

    def has_callback(self) -> bool:
        """Return whether it calls a `jax.pure_callback`, whose body `compute_code_digest` omits."""
        equations = iterate_equations(trace_one_step.trace(self).jaxpr.jaxpr)
        return any(equation.primitive.name == "pure_callback" for equation in equations)

    @abstractmethod
    def start(self, key: Array) -> tuple[Any, Any]:
        """Return the initial `state` and `sampler_state` of the run with `key`."""

    @abstractmethod
    def propose(self, state: Any, sampler_state: Any) -> Proposal: ...

    def update_counters(self, state: Any, proposal: Proposal) -> dict[str, Any]:
        """Return the new counters: scalar fields of `state` that change without an array write."""
        return {}

    @abstractmethod
    def apply_proposal(self, state: Any, sampler_state: Any, proposal: Proposal) -> tuple[Any, Any]:
        """Return the `state` and `sampler_state` after a proposal that has `changes_state`."""

    def get_model(self, state: Any, sampler_state: Any) -> Any:
        return self.algorithm.model(state)

    def get_best(self, state: Any, sampler_state: Any) -> Array:
        return state.best

    def is_valid(self, state: Any, sampler_state: Any) -> Any:
        return self.algorithm.is_valid(state)


def make_reproducible[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function to be jitted, so that user-defined code rounds alike in any batch."""

    @wraps(function)
    def trace(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        nodes = jax.tree.leaves(args, lambda node: isinstance(node, Sampler))
        with use_full_precision():
            if jax.default_backend() == "cpu" or all(getattr(x, "is_builtin", True) for x in nodes):
                return function(*args, **kwargs)
            return fix_summation_order(partial(function, *args, **kwargs))

    return trace


@jax.jit
def trace_one_step(sampler: Sampler) -> Any:
    """Start a run and apply one event, which together use all of the sampler's code."""
    key = jnp.zeros(2, jnp.uint32)
    problem = sampler.problem.instance(key)
    sampler = replace(sampler, problem=problem)
    state, sampler_state = sampler.start(key)
    proposal = sampler.propose(state, sampler_state)
    state, sampler_state = sampler.apply_proposal(state, sampler_state, proposal)
    f_max, model = problem.value(state.score), sampler.get_model(state, sampler_state)
    indicators = None if model is None else problem.indicators(model, f_max)
    flags = problem.is_optimal(state.score), sampler.is_valid(state, sampler_state)
    return state, sampler_state, f_max, indicators, flags


@lru_cache(maxsize=64)
def _is_fusible_type(structure: Any, *types: Any) -> bool:
    return is_fusible_jaxpr(structure.unflatten(types).trace_fused_code())


class ErrorCode(IntEnum):
    """Why a run was aborted. Compiled code cannot raise, so it returns one of these."""

    NONE = 0
    PARAMETER = 1
    FITNESS = 2
    T_MAX = 3


_MESSAGES = {
    ErrorCode.PARAMETER: "a traced or scheduled parameter is out of range, such as a rho above 1",
    ErrorCode.FITNESS: "fitness returned NaN; return -inf for a candidate that is not allowed",
    ErrorCode.T_MAX: "t_max is negative or too large",
}


def raise_error_codes(error_codes: Any) -> None:
    """Raise a `ValueError` if the array `error_codes` has any but `ErrorCode.NONE`."""
    for error_code, message in _MESSAGES.items():
        if (error_codes == error_code).any():
            raise ValueError(message)


class Interval(NamedTuple):
    """Simulate the iterations before `stop`, and sum the indicators of those from `first` on."""

    first: WideCounter
    stop: WideCounter


Counters = dict[str, Any]


class Progress(NamedTuple):
    """Everything that is needed to continue a run."""

    state: Any
    sampler_state: Any
    solved: Array
    error_code: Array

    @property
    def has_ended(self) -> Array:
        return self.solved | (self.error_code != int(ErrorCode.NONE))

    def with_counters(self, counters: Counters) -> "Progress":
        return self._replace(state=self.state._replace(**counters))


class Event(NamedTuple):
    """The next proposal, clipped to an `Interval`."""

    proposal: Proposal
    weight: Array
    """The number of its iterations that count towards the sums."""
    stops: Array
    """Whether the run has ended or the candidate is at or past `stop`, so that it is not applied.
    """
    changes_state: Array
    """That of the proposal, unless the event `stops`."""
    changes_model: Array
    """That of the proposal, unless the event `stops`."""


def start_run(sampler: Sampler, key: Array) -> tuple[Sampler, Progress]:
    """Return the sampler for this run's instance of the problem, and the initial progress."""
    sampler = replace(sampler, problem=sampler.problem.instance(key))
    settings = jax.tree.leaves([sampler.algorithm.settings, sampler.problem.settings])
    has_error = jnp.array([is_invalid(x).any() for x in settings if isinstance(x, Array)]).any()
    error_code = jnp.where(has_error, jnp.int32(ErrorCode.PARAMETER), jnp.int32(ErrorCode.NONE))
    return sampler, Progress(*sampler.start(key), jnp.bool_(False), error_code)


@jax.jit
def compute_next_event(sampler: Sampler, progress: Progress, interval: Interval) -> Event:
    """Return the next event. It depends on `progress` alone, so pausing never changes a run."""
    t = progress.state.t
    proposal = sampler.propose(progress.state, progress.sampler_state)
    remaining = jnp.where(progress.has_ended, 0, t.count_steps_until(interval.stop))
    duration = jnp.minimum(proposal.skipped + 1, remaining)
    weight = jnp.maximum(duration - t.count_steps_until(interval.first), 0)
    stops = proposal.skipped >= remaining
    changes_state = proposal.changes_state | jnp.isnan(proposal.score).any()
    return Event(proposal, weight, stops, changes_state & ~stops, proposal.changes_model & ~stops)


@jax.jit
def advance_counters(sampler: Sampler, progress: Progress, event: Event) -> Counters:
    """Return the counters after `event`, unchanged if it has `stops` or `changes_state`."""
    after = sampler.update_counters(progress.state, event.proposal)
    before = {name: getattr(progress.state, name) for name in after}
    return jax.tree.map(partial(jnp.where, event.stops | event.changes_state), before, after)


def apply_event(sampler: Sampler, proposal: Proposal, progress: Progress) -> Progress:
    """Return the progress after a `proposal` that has `changes_state`."""
    state, sampler_state = sampler.apply_proposal(progress.state, progress.sampler_state, proposal)
    is_valid = sampler.is_valid(state, sampler_state)
    error_code = jnp.where(is_valid, progress.error_code, int(ErrorCode.PARAMETER))
    error_code = jnp.where(jnp.isnan(proposal.score).any(), int(ErrorCode.FITNESS), error_code)
    return Progress(state, sampler_state, sampler.problem.is_optimal(state.score), error_code)
