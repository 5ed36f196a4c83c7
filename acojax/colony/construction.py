"""The construction of the solutions of one iteration."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_element, map_rows, materialise, update_if
from acojax.backend.reductions import select_maximum
from acojax.colony.ant import (
    MAX_SCALAR_WEIGHTS,
    Weights,
    apply_heuristic,
    choose_by_heuristic,
    choose_greedily,
    choose_largest,
    compute_log_weights,
    compute_row_maxima,
    compute_step_log_weights,
    construct_solution,
    construct_with_deferred_scan,
    exponentiate_weights,
    normalise_weights,
    proportional,
    pseudo_random_proportional,
)
from acojax.colony.interface import ComponentProblem, Search, get_row
from acojax.colony.state import ColonyState, Trails
from acojax.engine.iterative import Ants, CoolingState
from acojax.engine.random import Stream, derive_key, draw_uint32, to_uniform
from acojax.padding import get_size, pad_count, scan_unpadded
from acojax.pytrees import pytree, static
from acojax.validation import validate_choice

_DEFAULT_EVALUATIONS_PER_COMPONENT = 10**4
_MAX_DEFAULT_STEPS = 5 * 10**8
_LOCAL_SEARCH_SLOWDOWN = 20
_CANDIDATES_PER_STEP = 25  # Choosing among this many candidates takes one further step's time.


@pytree
class Construction(ABC):
    """The part of a colony that constructs solutions.

    A subclass is an `acojax.pytree` that implements `build(problem, state, initial, sequential)`.

    Attributes:
        ants: The number of solutions per iteration, or None for `get_default_ant_count`.
        alpha: The exponent of the pheromone tau in a component's weight, tau^alpha eta^beta.
        beta: The exponent of the heuristic eta.
        candidates: The length of the candidate lists, or None to choose among all columns.
        local_search: One of the problem's `local_searches`, applied to every solution, or None.
    """

    ants: Any = static()
    alpha: Array
    beta: Array
    candidates: Any = static()
    local_search: str | None = static()

    temperature: ClassVar[Any] = None  # A number in `Tempered`, for which `solve` calls `adapt`.
    supports_padding: ClassVar[bool] = False  # Whether `ants` and the problem may be padded.

    @abstractmethod
    def build(
        self, problem: Any, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        """Return `state.trails` and the `Ants`: int32 solutions [ants, n] and costs [ants].

        A local update moves the pheromones towards the scalar `initial`. `sequential` is true in a
        single-core loop, and false under `vmap`.
        """

    def check(self, problem: ComponentProblem) -> None:
        """Raise a `ValueError` if the construction does not support `problem`."""
        if self.local_search and not problem.local_searches:
            raise ValueError(f"local_search must be None, since {problem.name} has none")
        if self.local_search:
            validate_choice("local_search", self.local_search, problem.local_searches)

    def adapt(
        self, problem: Any, cooling: CoolingState, iteration: int, spent_fraction: float
    ) -> tuple[Self, CoolingState]:
        """Implement `Iterative.adapt` for a construction that has a `temperature`."""
        return self, cooling

    def pad(self) -> Self:
        """Return the construction with its counts rounded up to buckets, if `supports_padding`."""
        return replace(self, ants=pad_count(self.ants))

    def get_default_ant_count(self, problem: Any) -> int:
        return 25 if self.local_search else min(problem.n, 1000)

    def get_solution_count(self) -> int:
        """Return the number of solutions that `build` returns."""
        return self.ants

    def estimate_steps(self, problem: Any) -> int:
        """Estimate the run time of one ant, in steps that choose among a few candidates."""
        steps = problem.n * (1 + self.candidates // _CANDIDATES_PER_STEP) + problem.cost_steps
        return steps + (problem.search_work(self.local_search) if self.local_search else 0)

    def get_default_iterations(self, problem: Any) -> int:
        """Return the number of iterations that `solve` runs without a budget."""
        slowdown = _LOCAL_SEARCH_SLOWDOWN if self.local_search else 1
        evaluations = _DEFAULT_EVALUATIONS_PER_COMPONENT * problem.n // slowdown
        evaluations = min(evaluations, _MAX_DEFAULT_STEPS // self.estimate_steps(problem))
        return max(1, min(evaluations // self.ants, 100 * problem.n))

    def compute_candidate_weights(self, trails: Trails) -> Array:
        """Compute the weights of the candidates, [rows, k]."""
        logs = compute_log_weights(
            trails.candidate_pheromones, trails.log_heuristic, self.alpha, self.beta
        )
        return normalise_weights(logs)


@pytree
class Stepwise(Construction):
    """The standard construction: each ant adds one component at a time (Blum, 2005, Eqs. 7, 11).

        p(c) = tau_c^alpha eta_c^beta / sum_d tau_d^alpha eta_d^beta

    The sum is over the allowed candidates d. If there is none, the ant takes the allowed column
    with the largest weight.

    Attributes:
        q0: The probability of taking the candidate with the largest weight instead, or None.
        xi: The rate of ACS's local update, tau <- (1 - xi) tau + xi tau_0, or None. With it, the
            ants run sequentially, and each sees the updates of the earlier ones.
    """

    q0: Array | None = None
    xi: Any = None

    supports_padding = True

    def build(
        self, problem: ComponentProblem, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        def improve_and_evaluate(solution: Array, ant: Array) -> Ants:
            if self.local_search:
                key = derive_key(state.key, state.t.add(ant), Stream.SEARCH)
                search = Search(self.local_search, key, sequential)
                solution = update_if(
                    ~problem.is_dead_end(solution),
                    lambda x: jnp.asarray(problem.improve(x, search)).astype(jnp.int32),
                    solution,
                    sequential,
                )
            return Ants(solution, -problem.score(solution))

        trails, ants = state.trails, jnp.arange(self.ants, dtype=jnp.int32)
        if self.xi is None:
            solutions = self.build_solutions(problem, state, ants, sequential)
        else:
            trails, solutions = self._build_with_local_update(problem, state, initial, sequential)
        return trails, map_rows(improve_and_evaluate, (solutions, ants), sequential, self.ants)

    def build_solutions(
        self, problem: Any, state: ColonyState, ants: Array, sequential: bool
    ) -> Array:
        """Return the solutions of the indices `ants`, without local update or local search."""
        weights = self.compute_candidate_weights(state.trails)
        build = functools.partial(self.build_solution, problem, state, weights)
        return map_rows(lambda ant: build(ant, sequential), (ants,), sequential, self.ants)

    def build_solution(
        self, problem: Any, state: ColonyState, weights: Array, ant: Array, sequential: bool
    ) -> Array:
        """Return the solution of the ant whose evaluation is number `state.t + ant`."""
        uniforms, coins = draw_ant_uniforms(problem, state, ant)

        def apply_rule(rule: Callable[..., Array], step: Array, partial: Any) -> Array:
            draws = gather(coins, step), gather(uniforms, step)
            return rule(problem, state.trails, weights, partial, *draws, sequential)

        start_uniform = gather(uniforms, get_size(problem.steps))
        if sequential or state.trails.has_full_lists or not problem.supports_deferred_scan:
            choose = functools.partial(apply_rule, self.choose_column)
            return construct_solution(problem, start_uniform, choose, sequential)
        choose = functools.partial(apply_rule, self._choose_candidate)
        scan_columns = functools.partial(self._scan_columns, problem, state.trails)
        return construct_with_deferred_scan(problem, start_uniform, choose, scan_columns)

    def choose_column(
        self,
        problem: Any,
        trails: Trails,
        weights: Array,
        partial: Any,
        coin: Array,
        uniform: Array,
        sequential: bool,
    ) -> Array:
        """Return the next column, or -1 if none is allowed."""
        draws = coin, uniform
        column = self._choose_candidate(problem, trails, weights, partial, *draws, sequential)
        if problem.has_trail_method:
            return materialise(column)
        column = materialise(column) if sequential else column  # Otherwise XLA samples it twice.
        scan_columns = functools.partial(self._scan_columns, problem, trails, partial)
        return update_if(column < 0, lambda _: scan_columns(), column, sequential)

    def compute_step_weights(
        self, problem: Any, trails: Trails, weights: Array, partial: Any, as_scalars: bool
    ) -> Weights:
        """Return the weights of the next choice, with 0 where it is not allowed.

        With `as_scalars`, those of a short candidate list are a list of scalars.
        """
        if problem.has_trail_method:
            logs = compute_step_log_weights(problem, trails.levels, partial, self.alpha, self.beta)
            return materialise(normalise_weights(materialise(logs)[None])[0])
        row = get_row(problem, partial)
        candidates = trails.candidates
        count, factor = candidates.shape[1], problem.dynamic_heuristic(partial)

        def mask_weight(slot: Any) -> Array:
            if trails.has_full_lists:
                allowed = jnp.asarray(problem.allowed(partial))
            else:  # An unsigned index has only one bound.
                column = get_element(candidates, row, slot).astype(jnp.uint32)
                allowed = problem.allowed_among(partial, column)
            return get_element(weights, row, slot) * allowed.astype(jnp.float32)

        if factor is not None:
            factor = factor if trails.has_full_lists else gather(factor, gather(candidates, row))
            return apply_heuristic(mask_weight(None), factor, self.beta)
        if as_scalars and count <= MAX_SCALAR_WEIGHTS and not trails.has_full_lists:
            return list(map(jax.jit(mask_weight), np.arange(count, dtype=np.int32)))
        return mask_weight(None)

    def sample_index(self, weights: Weights, coin: Array, uniform: Array) -> Array:
        if self.q0 is None:
            return proportional(weights, uniform)
        return pseudo_random_proportional(weights, self.q0, coin, uniform)

    def _build_with_local_update(
        self, problem: ComponentProblem, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Array]:
        """Run the ants sequentially. Each updates the pheromones and weights of its components."""
        trails, xi = state.trails, self.xi
        compute_logs = functools.partial(compute_log_weights, alpha=self.alpha, beta=self.beta)
        logs = materialise(compute_logs(trails.candidate_pheromones, trails.log_heuristic))
        # No local update exceeds both tau and `initial`, so the scale of each row stays valid.
        max_logs = select_maximum(logs, compute_logs(initial, trails.log_heuristic))
        maxima = materialise(compute_row_maxima(materialise(max_logs)))

        def compute_weight(row: Array, tau: Array, log_heuristic: Array) -> Array:
            return exponentiate_weights(compute_logs(tau, log_heuristic), gather(maxima, row))

        def run_ant(carry: tuple[Trails, Array], ant: Array) -> tuple[Any, Array]:
            trails, weights = carry
            ant_state = state._replace(trails=trails)
            solution = self.build_solution(problem, ant_state, weights, ant, sequential)
            update = problem, solution, lambda tau: tau + xi * (initial - tau)
            return trails.update_with_table(*update, weights, compute_weight, sequential), solution

        # Stored for each entry, so that XLA vectorises the exponential.
        offsets = materialise(jnp.broadcast_to(maxima[:, None], logs.shape))
        carry = trails, jnp.pad(materialise(exponentiate_weights(logs, offsets)), ((0, 1), (0, 0)))
        ants = jnp.arange(self.ants, dtype=jnp.int32)
        (trails, _), solutions = scan_unpadded(run_ant, carry, ants, self.ants)
        return trails, solutions

    def _choose_candidate(
        self,
        problem: Any,
        trails: Trails,
        weights: Array,
        partial: Any,
        coin: Array,
        uniform: Array,
        sequential: bool,
    ) -> Array:
        """Sample an allowed candidate, or return -1 if none has a positive weight."""
        compute_weights = functools.partial(
            self.compute_step_weights, problem, trails, weights, partial, sequential
        )
        if sequential and self.q0 is not None and problem.has_candidates:
            get_unmasked = functools.partial(get_element, weights, get_row(problem, partial))
            slot = lax.cond(  # Each branch computes the weights, so that they stay in registers.
                coin <= self.q0,
                lambda: choose_greedily(compute_weights, get_unmasked),
                lambda: proportional(compute_weights(), uniform),
            )
        else:
            slot = self.sample_index(compute_weights(), coin, uniform)
        if problem.has_trail_method or trails.has_full_lists:
            return slot
        row = get_row(problem, partial)
        return jnp.where(slot < 0, -1, get_element(trails.candidates, row, slot))

    def _scan_columns(
        self, problem: ComponentProblem, trails: Trails, partial: Any, is_needed: Any = True
    ) -> Array:
        """Return the allowed column with the largest weight, or -1."""
        if not trails.is_dense:
            return choose_by_heuristic(problem, partial)
        row = get_row(problem, partial) * is_needed  # The other ants read row 0, which is cached.
        logs = trails.approximate_log_weights(self.alpha, self.beta, row)
        return choose_largest(problem.allowed(partial), *logs)


def draw_ant_uniforms(problem: Any, state: ColonyState, ant: Array) -> tuple[Array, Array]:
    """Return the uniforms and coins, [steps + 1], of an ant. Uniform `steps` is for `begin`."""
    first, second = draw_uint32(state.key, state.t.add(ant), Stream.CANDIDATE, problem.steps + 1)
    return to_uniform(first), to_uniform(second)
