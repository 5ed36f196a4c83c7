"""Algorithms that minimise a cost in iterations, such as colonies and ACO_R, and their samplers.

The evaluation counter t is 0 for the initial solution, and each ant increments it.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from acojax.backend.jaxpr_rewriting import rewrite_for_fusion
from acojax.backend.precision import (
    call_in_x64,
    call_with_precision,
    convert_to_array,
    export_values,
    has_64_bit_leaves,
)
from acojax.backend.primitives import call_by_platform, set_item, update_if
from acojax.engine.cost_problem import CostProblem
from acojax.engine.interfaces import Algorithm, Problem
from acojax.engine.random import seed_to_key
from acojax.engine.sampler import Proposal, Sampler, make_reproducible
from acojax.padding import get_size
from acojax.pytrees import is_user_defined, pytree


class Ants(NamedTuple):
    """One solution and its cost, or a batch of them.

    Attributes:
        solutions: [n], or [ant, n].
        costs: [], or [ant]. Lower is better, and an infeasible solution has infinite cost.
    """

    solutions: Array
    costs: Array


class AskTellState(NamedTuple):
    """The state of `init`, `ask` and `tell`: the algorithm's, and the `solutions` to evaluate."""

    problem: Any
    colony: Any
    solutions: Array


class CoolingState(NamedTuple):
    """The state that `Iterative.adapt` carries between calls, and that a checkpoint stores."""

    cycle: float = 0
    start_iteration: float = 0
    """The iteration at which this cycle started."""
    start_fraction: float = 0
    """The fraction of the budget that was spent by then."""


class Iterative(Algorithm):
    """An algorithm whose iteration is `build`, which samples ants, followed by `learn`.

    Its state is a named tuple with the `WideCounter` `t`, an int32 `iteration`, the `key`, the
    `best` solution, its negated cost `score`, and `accepted`, which is None.

    If `sequential` is true, a method runs as loops on one CPU core. Otherwise it must suit `vmap`
    and a GPU.
    """

    @abstractmethod
    def resolve_defaults(self, problem: Problem) -> Self:
        """Return the algorithm with the defaults that depend on `problem` set and validated."""

    @abstractmethod
    def start(self, problem: Any, key: Array) -> Any:
        """Return the state at t = 0, whose `best` is the warm start or another initial solution."""

    @abstractmethod
    def build(self, problem: Any, state: Any, sequential: bool) -> tuple[Any, Ants]:
        """Return the state with `t` advanced by the number of ants, and the ants."""

    @abstractmethod
    def learn(self, problem: Any, state: Any, ants: Ants, sequential: bool) -> Any:
        """Return the state updated from `ants`, with `iteration` incremented. No cost is NaN."""

    @abstractmethod
    def estimate_state_size(self, problem: Any) -> int:
        """Return the approximate number of array elements in one run."""

    @abstractmethod
    def estimate_steps(self, problem: Any) -> float:
        """Return an upper estimate of an iteration's duration, as in `Sampler.event_steps`."""

    @abstractmethod
    def get_default_iterations(self, problem: Any) -> int:
        """Return the iteration count of a `solve` without a budget."""

    def pad(self, problem: Any) -> tuple[Self, Any]:
        """Return the algorithm and the built-in `problem` for `Sampler.pad`.

        It follows `resolve_defaults`, and its result runs with `sequential` only.
        """
        return self, problem

    def init_state(self, problem: Any, key: Array) -> Any:
        """Return the state before the first ant, in which `t` counts the initial solution."""
        state = self.start(problem, key)
        return state._replace(t=state.t.add(1))

    def iterate(self, problem: Any, state: Any, sequential: bool) -> Any:
        return self.learn(problem, *self.build(problem, state, sequential), sequential)

    def get_samplers(self, problem: Problem) -> list[Sampler]:
        resolved = self.resolve_defaults(problem)
        return [SequentialIterationSampler(resolved, problem), IterationSampler(resolved, problem)]

    def init(self, problem: CostProblem, seed: Any) -> AskTellState:
        arguments = self.resolve_defaults(problem), problem, seed_to_key(seed)
        problem.check(self)
        return AskTellState(problem, *call_with_precision(problem, _init_and_ask, *arguments))

    def ask(self, state: AskTellState) -> Array:
        """Return the solutions of the next iteration after local search, [ant, n]."""
        return export_values(state.solutions)

    def tell(self, state: AskTellState, candidate: Array, score: Any) -> AskTellState:
        """Return the next state, given each solution's `score`: its profit or its negated cost."""
        problem, colony, solutions = state
        candidate, score = convert_to_array(candidate), convert_to_array(score)
        if candidate.shape != solutions.shape:
            raise ValueError(
                f"candidate must have the shape that ask gave, {solutions.shape}, "
                f"not {candidate.shape}"
            )
        if score.shape != solutions.shape[:1]:
            raise ValueError(
                f"score must have one number for each of {len(solutions)} solutions, "
                f"not the shape {score.shape}"
            )

        def advance(algorithm: Iterative, state: AskTellState, candidate: Any, score: Any) -> Any:
            costs = -jnp.asarray(score, state.colony.score.dtype)
            ants = Ants(jnp.asarray(candidate, solutions.dtype), costs)
            return _tell_and_ask(algorithm, state, ants)

        call = partial(call_in_x64, advance) if has_64_bit_leaves(colony) else advance
        return AskTellState(problem, *call(self.resolve_defaults(problem), state, candidate, score))

    # `solve` calls the remaining methods on the host, between chunks of iterations.

    @property
    def is_adaptive(self) -> bool:
        """Whether `solve` calls `adapt`, and merges the solutions of `get_parents`."""
        return False

    def adapt(
        self, problem: Any, cooling: CoolingState, iteration: int, spent_fraction: float
    ) -> tuple[Self, CoolingState]:
        """Return the algorithm for the iterations from `iteration` on, and the next `cooling`.

        It may change leaves only. `spent_fraction` is that of the budget.
        """
        return self, cooling

    def get_parents(self, states: list[Any]) -> list[Any]:
        """Return the solutions that `solve` merges, which include the best of each of `states`."""
        return [state.best for state in states]

    def get_checkpoint_state(self, problem: Any, state: Any) -> Any:
        """Return the part of `state` that a checkpoint stores, without any padding."""
        return state

    def restore_state(self, problem: Any, stored: Any, initial: Any) -> Any:
        """Invert `get_checkpoint_state`, with the omitted parts and the shapes of `initial`."""
        return stored

    def rescore(self, state: Any, evaluate: Callable[[Any, Any], Any]) -> Any:
        """Return `state` with each stored cost replaced by `evaluate(solution, stored_cost)`.

        By default it covers the costs that are held in `Ants` of one solution each.
        """
        return jax.tree.map(
            lambda node: node._replace(costs=evaluate(*node)) if isinstance(node, Ants) else node,
            state,
            is_leaf=lambda node: isinstance(node, Ants),
        )


@pytree
class IterationSampler(Sampler):
    """Each event is one iteration, whose ants are vectorised with `vmap`."""

    algorithm: Any
    problem: Any

    block_length: ClassVar[int] = 4
    is_sequential: ClassVar[bool] = False

    @property
    def is_fusible(self) -> bool:
        return self.is_sequential and super().is_fusible

    @property
    def draws_every_candidate(self) -> bool:
        return False

    @property
    def state_size(self) -> int:
        return self.algorithm.estimate_state_size(self.problem)

    @property
    def event_steps(self) -> float:
        return self.algorithm.estimate_steps(self.problem)

    def start(self, key: Array) -> tuple[Any, None]:
        return self.algorithm.start(self.problem, key), None

    def propose(self, state: Any, sampler_state: None) -> Proposal:
        ant_count = jnp.int32(get_size(self.algorithm.population))
        skipped = jnp.where(state.t.is_zero(), 0, ant_count - 1)
        return Proposal(skipped, None, state.score, jnp.bool_(True), jnp.bool_(False))

    def apply_proposal(
        self, state: Any, sampler_state: None, proposal: Proposal
    ) -> tuple[Any, None]:
        is_initial = state.t.is_zero()
        state = update_if(~is_initial, self.iterate, state, self.is_sequential)
        return state._replace(t=state.t.add(is_initial)), None

    def iterate(self, state: Any) -> Any:
        return self.algorithm.iterate(self.problem, state, self.is_sequential)


@pytree
class SequentialIterationSampler(IterationSampler):
    """The same iterations as loops for one CPU core, which build one ant at a time."""

    name = "walk"
    is_batchable = False
    is_sequential = True

    def pad(self) -> Self:
        if not self.is_builtin or is_user_defined(self.problem):  # Its code would see the padding.
            return self
        algorithm, problem = self.algorithm.pad(self.problem)
        return replace(self, algorithm=algorithm, problem=problem)

    def iterate(self, state: Any) -> Any:
        if self.is_builtin:
            return IterationSampler.iterate(self, state)
        return rewrite_for_fusion(IterationSampler.iterate, self, state)

    def trace_fused_code(self) -> Any:
        """Trace `iterate` only, since `start` runs outside the fused loop."""
        state, _ = jax.eval_shape(SequentialIterationSampler.start, self, jnp.zeros(2, jnp.uint32))
        return jax.make_jaxpr(SequentialIterationSampler.iterate)(self, state)


@make_reproducible
def ask_solutions(algorithm: Iterative, problem: CostProblem, state: Any) -> tuple[Any, Array]:
    """Return the next state and solutions: the part of an iteration before the host evaluates."""
    sampler = SequentialIterationSampler(algorithm, problem)
    build = partial(_build_solutions, False)
    if sampler.is_fusible:
        build = partial(call_by_platform, partial(_build_solutions, True), build)
    next_state, solutions = build(sampler, state)
    if problem.has_host_cost and problem.warm_start is not None:  # Its cost is not known yet.
        solutions = jnp.where(state.iteration == 0, set_item(solutions, 0, state.best), solutions)
    return next_state, solutions


@make_reproducible
def apply_costs(
    algorithm: Iterative, problem: CostProblem, state: Any, ants: Ants, sequential: bool = False
) -> Any:
    """Complete the iteration that `ask_solutions` began. A NaN cost counts as infinite."""

    def learn(sampler: IterationSampler, state: Any, ants: Ants) -> Any:
        return sampler.algorithm.learn(sampler.problem, state, ants, sequential)

    sampler = IterationSampler(algorithm, problem)
    ants = ants._replace(costs=jnp.where(jnp.isnan(ants.costs), jnp.inf, ants.costs))
    if sequential and not sampler.is_builtin:
        return rewrite_for_fusion(learn, sampler, state, ants)
    return learn(sampler, state, ants)


def _build_solutions(sequential: bool, sampler: IterationSampler, state: Any) -> tuple[Any, Array]:
    def build(sampler: IterationSampler, state: Any) -> tuple[Any, Array]:
        next_state, ants = sampler.algorithm.build(sampler.problem, state, sequential)
        return next_state, ants.solutions

    if sequential and not sampler.is_builtin:
        return rewrite_for_fusion(build, sampler, state)
    return build(sampler, state)


@jax.jit
@make_reproducible
def _init_and_ask(algorithm: Iterative, problem: CostProblem, key: Array) -> tuple[Any, Array]:
    return ask_solutions(algorithm, problem, algorithm.init_state(problem, key))


@jax.jit
def _tell_and_ask(algorithm: Iterative, state: AskTellState, ants: Ants) -> tuple[Any, Array]:
    problem, colony, _ = state
    return ask_solutions(algorithm, problem, apply_costs(algorithm, problem, colony, ants))
