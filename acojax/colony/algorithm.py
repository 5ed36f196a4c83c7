"""The ACO metaheuristic: construct solutions, update the pheromones, and run the daemon."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.backend.primitives import get_item
from acojax.backend.reductions import find_first_maximum
from acojax.colony.ant import construct_greedy_solution
from acojax.colony.construction import Construction
from acojax.colony.interface import ComponentProblem
from acojax.colony.state import ColonyState, Trails
from acojax.colony.tour_kernel import find_tour_kernel
from acojax.colony.update import UpdateRule
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Problem, labelled
from acojax.engine.iterative import Ants, CoolingState, Iterative
from acojax.engine.random import Stream, draw_uint32, to_uniform
from acojax.engine.sampler import ELEMENTS_PER_STEP, Sampler
from acojax.limits import MAX_COLONY_ELEMENTS, check_limit
from acojax.padding import get_size, mask_padding
from acojax.pytrees import is_user_defined, pytree, static
from acojax.validation import validate_choice

_MAX_AUTO_DENSE_COMPONENTS = 3000**2


@pytree
class Colony(Iterative):
    """An ACO algorithm that is assembled from parts (Blum, 2005, Algorithm 1).

    Attributes:
        construction: The `Construction` that builds solutions and applies local search.
        update: The `UpdateRule` for the pheromones.
        name: The label in results.
        trails: Store pheromones for "all" components, or for the "candidates" only. "auto" means
            "all" for up to 3,000 by 3,000 components.
        daemon: `daemon(problem, state)` returns the next `ColonyState` after each update.
    """

    construction: Construction
    update: UpdateRule
    name: str = static(default="colony")
    trails: str = static(default="auto")
    daemon: Callable[[Any, ColonyState], ColonyState] | None = static(default=None)

    is_constructive = True

    @property
    def population(self) -> int | None:  # type: ignore[override]
        return self.construction.ants

    @property
    def is_fusible(self) -> bool:
        is_builtin = self.daemon is None and not any(map(is_user_defined, _iterate_parts(self)))
        return is_builtin and self.update.is_fusible

    @property
    def settings(self) -> dict[str, Any]:
        """The numeric and string fields of its parts, as columns of a sweep."""
        parts = _iterate_parts((self.construction, self.update))
        values = {x.name: getattr(part, x.name) for part in parts for x in fields(part) if x.repr}
        return {
            name: value
            for name, value in values.items()
            if not isinstance(value, tuple | bool) and not is_dataclass(value)
        } | {"trails": self.trails}

    @property
    def is_adaptive(self) -> bool:
        return self.construction.temperature is not None

    def adapt(
        self, problem: Any, cooling: CoolingState, iteration: int, spent_fraction: float
    ) -> tuple["Colony", CoolingState]:
        construction, cooling = self.construction.adapt(problem, cooling, iteration, spent_fraction)
        return replace(self, construction=construction), cooling

    def get_parents(self, states: list[ColonyState]) -> list[Any]:
        return [x.iteration_best.solutions for x in states] + [x.best for x in states]

    def resolve_defaults(self, problem: Problem) -> "Colony":
        if not isinstance(problem, ComponentProblem):
            raise TypeError(
                f"the colony {self.name} needs a problem like acojax.tsp(...), not {problem.name}"
            )
        (rows, columns), construction = problem.shape, self.construction
        construction.check(problem)
        trails = validate_choice("trails", self.trails, ("auto", "all", "candidates"))
        if trails == "auto":
            trails = "all" if rows * columns <= _MAX_AUTO_DENSE_COMPONENTS else "candidates"
        requested = problem.has_candidates and construction.candidates
        candidates = min(requested or columns, problem.max_candidates)
        if problem.has_trail_method:  # `trail` receives the complete matrix.
            trails, candidates = "all", columns
        ants = construction.ants or construction.get_default_ant_count(problem)
        construction = replace(construction, ants=ants, candidates=candidates)
        pheromone_count = rows * (columns if trails == "all" else candidates)
        check_limit(f"the size of trails={trails!r}", pheromone_count, MAX_COLONY_ELEMENTS)
        check_limit("ants * rows", construction.get_solution_count() * rows, MAX_COLONY_ELEMENTS)
        update = self.update.resolve_defaults(construction, problem)
        resolved = replace(self, construction=construction, update=update, trails=trails)
        return labelled(resolved, **self.extra_labels)

    def pad(self, problem: ComponentProblem) -> tuple["Colony", Any]:
        if not (self.construction.supports_padding and self.update.supports_padding):
            return self, problem
        padded, ants, count = problem.pad(), self.construction.ants, self.construction.candidates
        count = int(padded.shape[1]) if count == problem.shape[1] else count
        construction = replace(self.construction.pad(), candidates=count)
        return Colony(construction, self.update.bind_ant_count(ants), trails=self.trails), padded

    def find_kernel(self, problem: Problem) -> Sampler | None:
        return find_tour_kernel(self.resolve_defaults(problem), problem)

    def estimate_state_size(self, problem: ComponentProblem) -> int:
        width = problem.shape[1] if self.trails == "all" else self.construction.candidates
        return problem.shape[0] * width + problem.n * self.construction.get_solution_count()

    def estimate_steps(self, problem: ComponentProblem) -> float:
        ant_steps = self.construction.estimate_steps(problem) * self.construction.ants
        return self.estimate_state_size(problem) / ELEMENTS_PER_STEP + ant_steps

    def get_default_iterations(self, problem: ComponentProblem) -> int:
        return self.construction.get_default_iterations(problem)

    def get_checkpoint_state(self, problem: ComponentProblem, state: ColonyState) -> Any:
        """Keep only `flat` of the `Trails`, since their other fields are constant."""
        state = state.map_solutions(lambda x: problem.trim_solution(np.asarray(x)))
        return state._replace(trails=state.trails.trim_flat(problem.shape))  # type: ignore[arg-type]

    def restore_state(self, problem: Any, stored: Any, initial: ColonyState) -> ColonyState:
        if stored.best.shape != initial.best.shape:
            stored = stored.map_solutions(problem.pad_solution)
        return stored._replace(trails=initial.trails.restore_flat(problem.shape, stored.trails))

    def start(self, problem: ComponentProblem, key: Array) -> ColonyState:
        """Return uniform pheromones, with the warm start or a greedy solution as the best."""
        solution, zero = problem.warm_start, jnp.int32(0)
        if solution is None:
            random_bits = draw_uint32(key, WideCounter.zero(), Stream.CANDIDATE, 1)[0][0]
            solution = construct_greedy_solution(problem, to_uniform(random_bits))
        solution = jnp.asarray(solution, jnp.int32)
        first = Ants(solution, -problem.score(solution))
        tau = self.update.initial_level(problem)
        return ColonyState(
            key=key,
            t=WideCounter.zero(),
            iteration=zero,
            trails=Trails.create_uniform(
                problem, self.construction.candidates, self.trails == "all", tau
            ),
            unit=first.costs,
            iteration_best=first,
            restart_best=first._replace(costs=jnp.full_like(first.costs, jnp.inf)),
            best_so_far=first,
            age=zero,
            idle=zero,
            converged=jnp.bool_(False),
        )

    def build(self, problem: Any, state: ColonyState, sequential: bool) -> tuple[Any, Ants]:
        initial = self.update.initial_level(problem)
        trails, ants = self.construction.build(problem, state, initial, sequential)
        costs = mask_padding(ants.costs, [self.construction.get_solution_count()], jnp.inf)
        t = state.t.add(get_size(self.construction.ants))
        return state._replace(trails=trails, t=t), ants._replace(costs=costs)

    def learn(self, problem: Any, state: ColonyState, ants: Ants, sequential: bool) -> ColonyState:
        is_dead_end = problem.is_dead_end(ants.solutions)
        ants = ants._replace(costs=jnp.where(is_dead_end, jnp.inf, ants.costs))
        index, _ = find_first_maximum(-ants.costs)
        iteration_best = Ants(*(get_item(x, index) for x in ants))

        def update_best(incumbent: Ants) -> Ants:
            is_better = iteration_best.costs < incumbent.costs
            return jax.tree.map(partial(jnp.where, is_better), iteration_best, incumbent)

        best = update_best(state.best_so_far)
        is_unit_valid = (jnp.sign(best.costs) == jnp.sign(state.unit)) & jnp.isfinite(state.unit)
        state = state._replace(
            iteration=state.iteration + 1,
            unit=jnp.where(is_unit_valid, state.unit, best.costs),
            iteration_best=iteration_best,
            restart_best=update_best(state.restart_best),
            best_so_far=best,
            age=state.age + 1,
            idle=jnp.where(iteration_best.costs < state.restart_best.costs, 0, state.idle + 1),
        )
        state = self.update.learn(self.construction, problem, state, ants, sequential)
        return self.daemon(problem, state) if self.daemon else state


def _iterate_parts(node: Any) -> Iterator[Any]:
    """Yield the dataclasses in `node`, recursively through fields and tuples."""
    if is_dataclass(node):
        yield node
        node = tuple(vars(node).values())
    if isinstance(node, tuple):
        for child in node:
            yield from _iterate_parts(child)
