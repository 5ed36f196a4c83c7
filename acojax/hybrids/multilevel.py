"""Multilevel ACO (Blum, 2005, section 6.3): contract a problem, then solve it coarse to fine."""

from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_item, map_rows, set_item, update_if
from acojax.colony.algorithm import Colony
from acojax.colony.interface import DEAD_END, Search
from acojax.colony.state import ColonyState
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import labelled
from acojax.engine.iterative import Ants
from acojax.engine.random import Stream, derive_key
from acojax.engine.sampler import ELEMENTS_PER_STEP
from acojax.hybrids.base import Hybrid, ProblemView, validate_colony
from acojax.limits import MAX_LEVELS, MAX_MULTILEVEL_REPETITIONS
from acojax.padding import PaddedSize, get_size, mask_padding
from acojax.pytrees import pytree, static
from acojax.validation import validate_int32, validate_size

_MAX_SIZE_RATIO = 0.9  # Contraction stops if it would keep this fraction of a level's size.
_MAX_UNPADDED_ANTS = 4  # Padding so few ants would slow the iterations on a small level.


class MultilevelProblem(Protocol):
    """A problem whose levels are instances of its class, with arrays of the same shapes."""

    def contract(self, key: Array, trails: Array) -> Self:
        """Return the next coarser level. `trails` is tau^alpha, [rows, columns]."""

    def expand(self, solution: Array) -> Array:
        """Return `solution` on the next finer level, or unchanged on the finest."""

    def level_size(self) -> Array:
        """Return any scalar measure of this level's size."""


class SupportsAround(Protocol):
    def around(self, solution: Array) -> Self:
        """Return the level for the ants, given that `solution` is its best. Optional."""


def multilevel(
    colony: Any,
    *,
    cycles: int = 2,
    levels: int | None = None,
    coarsest: Any = 4,
    refinements: Any = 1,
) -> "Multilevel":
    """Return a colony that solves successively finer levels of a problem (Blum, 2005, Fig. 8).

    The problem needs `contract`, `expand` and `level_size`; see `MultilevelProblem`.

    Args:
        colony: Any colony that is not tempered, such as `hyper_cube()`.
        cycles: The number of passes through all levels per iteration.
        levels: The maximum number of levels, including the problem. The default is about log2(n).
        coarsest: The number of iterations of `colony` on the coarsest level.
        refinements: The number of its iterations on each finer level.
    """
    return Multilevel(
        validate_colony(colony),
        validate_size("cycles", cycles, 1, MAX_MULTILEVEL_REPETITIONS),
        levels if levels is None else validate_size("levels", levels, 1, MAX_LEVELS),
        validate_int32("coarsest", coarsest, 1, MAX_MULTILEVEL_REPETITIONS),
        validate_int32("refinements", refinements, 0, MAX_MULTILEVEL_REPETITIONS),
    )


@pytree
class Multilevel(Hybrid):
    """The result of `multilevel`, which documents the fields."""

    cycles: int = static()
    levels: Any = static()
    coarsest: Array
    refinements: Array

    protocol = MultilevelProblem
    supports_padding = True

    @property
    def population(self) -> int:  # type: ignore[override]
        return self.cycles

    def resolve_defaults(self, problem: Any) -> Self:
        resolved = super().resolve_defaults(problem)
        if problem.has_host_cost:
            raise ValueError(f"{self.name} needs a cost that JAX can compile, on every level")
        levels = self.levels or _get_default_levels(problem)
        return labelled(replace(resolved, levels=levels), **self.extra_labels)

    def pad(self, problem: Any) -> tuple[Self, Any]:
        hybrid, padded = super().pad(problem)
        colony, levels, ants = hybrid.colony, self.levels, self.colony.population
        if isinstance(colony, Colony) and ants <= _MAX_UNPADDED_ANTS:
            colony = replace(colony, construction=replace(colony.construction, ants=ants))
        if levels == _get_default_levels(problem):
            levels = PaddedSize(_get_default_levels(padded), np.int32(levels))
        return replace(hybrid, colony=colony, levels=levels), padded

    def estimate_state_size(self, problem: Any) -> int:
        level_size = sum(jnp.size(x) for x in jax.tree.leaves(problem))
        return 2 * self.colony.estimate_state_size(problem) + self.levels * level_size

    def estimate_steps(self, problem: Any) -> float:
        copy_steps = self.estimate_state_size(problem) / ELEMENTS_PER_STEP
        return self.cycles * (copy_steps + 4 * self.colony.estimate_steps(problem))

    def get_default_iterations(self, problem: Any) -> int:
        return max(1, self.colony.get_default_iterations(problem) // (4 * self.cycles))

    def build(self, problem: Any, state: ColonyState, sequential: bool) -> tuple[Any, Ants]:
        trails = jnp.exp(self.construction.alpha * jnp.log(state.trails.levels))

        def run_cycle(stack: Any, cycle: Array) -> tuple[Any, Ants]:
            key = derive_key(state.key, state.t.add(cycle), Stream.INSTANCE)
            stack, depth = self._contract_levels(problem, stack, key, trails)
            cycle_state = state._replace(key=key, t=WideCounter.zero())
            return stack, self._solve_levels(stack, depth, cycle_state, sequential)

        stack = jax.tree.map(lambda x: jnp.zeros((self.levels, *jnp.shape(x)), x.dtype), problem)
        _, ants = lax.scan(run_cycle, stack, jnp.arange(self.cycles, dtype=jnp.int32))
        return state._replace(t=state.t.add(self.cycles)), ants

    def _contract_levels(
        self, problem: MultilevelProblem, stack: Any, key: Array, trails: Array
    ) -> tuple[Any, Array]:
        """Write `problem` and its contractions to `stack`. Return it and the number of levels."""

        def push_level(loop: tuple[Any, MultilevelProblem, Array, Any]) -> tuple[Any, ...]:
            stack, level, depth, _ = loop
            stack = jax.tree.map(lambda stacked, x: set_item(stacked, depth, x), stack, level)
            level_key = derive_key(key, WideCounter.zero(), Stream.INSTANCE, depth)
            coarser = level.contract(level_key, trails)
            is_smaller = coarser.level_size() < _MAX_SIZE_RATIO * level.level_size()
            return stack, coarser, depth + 1, is_smaller & (depth + 1 < get_size(self.levels))

        loop = lax.while_loop(lambda x: x[3], push_level, (stack, problem, jnp.int32(0), True))
        return loop[0], loop[2]

    def _solve_levels(self, stack: Any, depth: Array, state: ColonyState, sequential: bool) -> Ants:
        """Solve the levels from the coarsest, and return the best solution of the finest."""

        def solve_and_expand(index: Array, carry: tuple[ColonyState, Array]) -> tuple[Any, Array]:
            level = jax.tree.map(lambda x: get_item(x, depth - 1 - index), stack)
            state = self._solve_level(level, *carry, sequential)
            is_dead_end = level.is_dead_end(state.best)
            expanded = jnp.asarray(level.expand(jnp.where(is_dead_end, 0, state.best)), jnp.int32)
            return state, jnp.where(is_dead_end, DEAD_END, expanded)

        carry = state, jnp.full_like(state.best, DEAD_END)
        return lax.fori_loop(jnp.int32(0), depth, solve_and_expand, carry)[0].best_so_far

    def _solve_level(self, level: Any, state: ColonyState, start: Array, sequential: bool) -> Any:
        """Run the colony on `level`. Unless a dead end, `start` is the only ant of iteration 0."""
        dead_end = Ants(jnp.full_like(start, DEAD_END), jnp.full_like(state.score, jnp.inf))

        def run_iteration(iteration: Array, state: ColonyState) -> ColonyState:
            view = level
            if hasattr(level, "around"):  # See `SupportsAround`.
                is_empty = level.is_dead_end(state.best)
                view = jax.tree.map(partial(jnp.where, is_empty), level, level.around(state.best))

            def build_ants(carry: tuple[ColonyState, Array]) -> tuple[ColonyState, Array]:
                state, ants = self.colony.build(_WithoutLocalSearch(view), carry[0], sequential)
                return state, ants.solutions

            padded = set_item(jnp.tile(dead_end.solutions, (self.colony.population, 1)), 0, start)
            state, solutions = update_if(iteration > 0, build_ants, (state, padded), sequential)
            ants = self._improve_solutions(view, state, solutions, sequential)
            state = self.colony.learn(view, state, ants, sequential)
            # Keep an infeasible solution too, since a finer level may repair it.
            is_empty = level.is_dead_end(state.best)
            best = jnp.where(is_empty, state.iteration_best.solutions, state.best)
            return state._replace(best_so_far=state.best_so_far._replace(solutions=best))

        has_start = ~level.is_dead_end(start)
        state = state._replace(best_so_far=dead_end, restart_best=dead_end)
        state = state._replace(idle=jnp.int32(0), converged=jnp.bool_(False))
        last = jnp.where(has_start, self.refinements, self.coarsest)
        return lax.fori_loop(jnp.int32(1) - has_start, last + 1, run_iteration, state)

    def _improve_solutions(
        self, level: Any, state: ColonyState, solutions: Array, sequential: bool
    ) -> Ants:
        """Apply local search and evaluate. Starts and ants both use this, so it compiles once."""

        def process_ant(solution: Array, index: Array) -> Ants:
            def improve_and_evaluate(ant: Ants) -> Ants:
                solution = ant.solutions
                if method := self.construction.local_search:
                    iteration = WideCounter.zero().add(state.iteration)
                    key = derive_key(state.key, iteration, Stream.SEARCH, index)
                    solution = level.improve(solution, Search(method, key, sequential))
                    solution = jnp.asarray(solution).astype(jnp.int32)
                return Ants(solution, -level.score(solution))

            ant = Ants(solution, jnp.full_like(state.score, jnp.inf))
            return update_if(~level.is_dead_end(solution), improve_and_evaluate, ant, sequential)

        indices, ant_count = jnp.arange(len(solutions), dtype=jnp.int32), self.colony.population
        ants = map_rows(process_ant, (solutions, indices), sequential, ant_count)
        return ants._replace(costs=mask_padding(ants.costs, [ant_count], jnp.inf))


def _get_default_levels(problem: Any) -> int:
    return max(problem.n.bit_length(), 2)


class _WithoutLocalSearch(ProblemView):
    def improve(self, solution: Array, search: Search) -> Array:
        return solution
