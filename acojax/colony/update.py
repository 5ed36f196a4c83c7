"""Pheromone update rules, and the selection of the solutions that deposit."""

from abc import ABC, abstractmethod
from dataclasses import field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, update_if
from acojax.backend.reductions import find_first_maximum, sum_fixed_order
from acojax.colony.construction import Construction
from acojax.colony.interface import ComponentProblem
from acojax.colony.stagnation import Limits, Restart, convergence_factor
from acojax.colony.state import MIN_PHEROMONE, ColonyState, Trails
from acojax.engine.iterative import Ants
from acojax.padding import get_size
from acojax.pytrees import pytree, static
from acojax.validation import validate_probability

_MIN_QUALITY, _MAX_QUALITY = 1e-12, 1e12  # Without a maximum, a cost of 0 would overflow.
_MIN_RETENTION = 1e-12  # Of 1 - rho, by which deposits are divided.


class UpdateRule(ABC):
    """The part of a colony that updates the pheromones after each iteration.

    A subclass is an `acojax.pytree` that implements `initial_level` and `learn`, and
    `stepwise(name, rule)` makes a colony of it. Its numeric fields become columns of a sweep.
    """

    supports_padding: ClassVar[bool] = False
    """Whether a built-in rule ignores a problem's padding, and padding ants of infinite cost."""

    @abstractmethod
    def initial_level(self, problem: ComponentProblem) -> Array:
        """Return the initial value of all pheromones, a float32 scalar."""

    @abstractmethod
    def learn(
        self, construction: Any, problem: Any, state: ColonyState, ants: Ants, sequential: bool
    ) -> ColonyState:
        """Return `state` with updated `trails`. Its best solutions already include `ants`.

        `ants` has solutions [ants, n] and costs [ants], which are infinite if infeasible.
        `sequential` is true in a single-core loop, and false under `vmap`.
        """

    @property
    def is_fusible(self) -> bool:
        """Whether `compile_fused` supports `learn`. Only user-defined rules are analysed for it.

        A rule inside acojax must return False if it sorts, scatters or calls a library.
        """
        return True

    def validate(self) -> Self:
        """Check the parameters, and return the rule with them in the dtypes that a run needs."""
        return self

    def resolve_defaults(self, construction: Construction, problem: ComponentProblem) -> Self:
        """Return the rule for `construction` and `problem`, or raise a `ValueError`."""
        return self

    def bind_ant_count(self, ant_count: int) -> Self:
        """Return a rule that does not take `ant_count` from the shape of padded arrays."""
        return self


class Selected(NamedTuple):
    """The result of `Selection.select`: m solutions that deposit."""

    ants: Ants  # Solutions [m, n] and costs [m].
    weights: Array  # [m]
    by_quality: bool = True  # Whether a deposit is the weight times the quality F, or the weight.


class Selection(ABC):
    """The solutions that deposit in an `Update`. A subclass is an `acojax.pytree` with `select`."""

    @abstractmethod
    def select(self, state: ColonyState, ants: Ants) -> Selected:
        """Select among `ants` and the best solutions of `state`, which already include `ants`."""


@pytree
class Update(UpdateRule):
    """The standard update (Blum, 2005, Eq. 8), from the selected solutions s with weights w_s.

        tau_c <- (1 - rho) tau_c + rho sum_{s containing c} w_s F(s)

    F is the quality relative to the run's first solution: in proportion to 1 / cost, or to the
    profit. An infeasible solution never deposits. A negative weight removes pheromone, down to the
    lower limit.

    Attributes:
        rho: The evaporation rate.
        selections: The solutions of each of these deposit.
        initial: The initial pheromone, or None for 1/n. A restart resets the pheromones to it, or
            to the upper limit if it is 1.
        limits: The `Limits` that clip the pheromones after the deposits, or None.
        restart: The `Restart` criterion, or None.
        normalised: Whether the positive deposits sum to 1, as in the hyper-cube framework.
        evaporates_everywhere: If false, only pheromones that get a deposit evaporate, as in ACS.
    """

    rho: Array
    selections: tuple[Selection, ...]
    initial: Any = field(default=1.0, repr=False)
    limits: Limits | None = None
    restart: Restart | None = None
    normalised: bool = static(default=False)
    evaporates_everywhere: bool = static(default=True)

    supports_padding = True

    def validate(self) -> Self:
        rho = validate_probability("rho", self.rho)
        return replace(self, rho=rho, selections=tuple(self.selections))

    def bind_ant_count(self, ant_count: int) -> Self:
        elite: Any = np.float32(ant_count)
        selections = (
            Elite(elite) if isinstance(x, Elite) and x.elite is None else x for x in self.selections
        )
        return replace(self, selections=tuple(selections))

    def initial_level(self, problem: ComponentProblem) -> Array:
        return jnp.float32(1 / get_size(problem.n) if self.initial is None else self.initial)

    def learn(
        self, construction: Any, problem: Any, state: ColonyState, ants: Ants, sequential: bool
    ) -> ColonyState:
        def compute_amounts(selected: Selected) -> Array:
            costs = selected.ants.costs
            quality = compute_quality(costs, state.unit) if selected.by_quality else 1
            amounts = selected.weights * quality
            return jnp.where(costs < jnp.inf, amounts, 0).astype(jnp.float32)

        selected = [selection.select(state, ants) for selection in self.selections]
        solutions = jnp.concatenate([x.ants.solutions for x in selected])
        amounts = jnp.concatenate([compute_amounts(x) for x in selected])
        if self.normalised:
            amounts /= jnp.maximum(sum_fixed_order(jnp.maximum(amounts, 0)), MIN_PHEROMONE)

        low, high = 0.0, np.inf
        if self.limits:
            cost = state.best_so_far.costs
            has_unit_quality = self.normalised | jnp.isinf(cost)
            best = jnp.where(has_unit_quality, 1, compute_quality(cost, state.unit))
            low, high = self.limits.bounds(problem, state.trails, best)
        # Deposits come first, scaled up, so that evaporation and limits need one pass over memory.
        retention = jnp.maximum(1 - self.rho, _MIN_RETENTION) if self.evaporates_everywhere else 1
        amounts = self.rho * amounts / retention
        trails = self.add_deposits(problem, state.trails, solutions, amounts, sequential)
        if self.evaporates_everywhere or self.limits:
            flat = _clip(retention * trails.flat, jnp.maximum(low, MIN_PHEROMONE), high)
            trails = replace(trails, flat=flat)
        state = state._replace(trails=trails)
        if not self.restart:
            return state
        initial = self.initial_level(problem)
        pheromone = jnp.where(initial == 1, high, initial) if self.limits else initial
        return self.restart.apply(problem, state, pheromone, sequential)

    def add_deposits(
        self, problem: Any, trails: Trails, solutions: Array, amounts: Array, sequential: bool
    ) -> Trails:
        """Add each of `amounts` along its row of `solutions`, one solution after another."""

        def add_deposit(trails: Trails, ant: tuple[Array, Array]) -> tuple[Trails, None]:
            solution, amount = ant

            def add_amount(tau: Array) -> Array:
                if self.evaporates_everywhere:  # The evaporation pass applies the lower limit.
                    return tau + amount
                return _clip((1 - self.rho) * tau + amount, MIN_PHEROMONE, np.inf)

            def update_trails(trails: Trails) -> Trails:
                return trails.along(problem, solution, add_amount, sequential)

            return update_if(abs(amount) > 0, update_trails, trails, sequential), None

        return lax.scan(add_deposit, trails, (solutions, amounts))[0]


@pytree
class ConcurrentUpdate(Update):
    """An `Update` that evaporates everywhere, with all its deposits added at once for a GPU."""

    def add_deposits(
        self, problem: Any, trails: Trails, solutions: Array, amounts: Array, sequential: bool
    ) -> Trails:
        return trails.add_along_all(problem, solutions, amounts)


@pytree
class AllAnts(Selection):
    """Every solution of the iteration, with weight 1, as in Ant System."""

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        return Selected(ants, jnp.ones(ants.costs.shape, jnp.float32))


@pytree
class IterationBest(Selection):
    """The best solution of the iteration, with weight 1."""

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        return _stack_selected([state.iteration_best], [1])


@pytree
class BestSoFar(Selection):
    """The best solution so far, with the weight `weight`."""

    weight: Any = field(default=1.0, repr=False)

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        return _stack_selected([state.best_so_far], [self.weight])


@pytree
class Elite(Selection):
    """The best solution so far, with the weight `elite`. None stands for the number of ants."""

    elite: Array | None

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        weight = len(ants.costs) if self.elite is None else self.elite
        return _stack_selected([state.best_so_far], [weight])


@pytree
class Ranked(Selection):
    """The iteration's solutions of rank r = 1, ..., `ranks` - 1, with the weights `ranks` - r."""

    ranks: int = static()

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        indices = find_lowest_costs(ants.costs, self.ranks - 1)
        weights = self.ranks - jnp.arange(1, len(indices) + 1, dtype=jnp.float32)
        return Selected(Ants(*(gather(x, indices) for x in ants)), weights)


@pytree
class Alternating(Selection):
    """The selection of MMAS: the iteration-best, but the restart-best every `period` iterations.

    Attributes:
        schedule: Pairs (age, period). Each applies from `age` iterations after a restart. With
            period 1, the best so far replaces a restart-best that is over 50 iterations old.
    """

    schedule: tuple[tuple[int, int], ...] = static(default=((0, 25),))

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        period: Any = self.schedule[0][1]
        for age, later_period in self.schedule[1:]:
            period = jnp.where(state.age >= age, later_period, period)
        is_due = state.iteration % period == 0
        is_stagnant = (period == 1) & (state.idle > 50)
        return _select_best(state, [~is_due, is_due & ~is_stagnant, is_stagnant])


@pytree
class ByConvergence(Selection):
    """The selection of the hyper-cube MMAS, by `convergence_factor(trails, low, high)`.

    The iteration-best and the restart-best have the weights (1, 0) while the factor is below 0.4,
    (2/3, 1/3) below 0.6, (1/3, 2/3) below 0.8, and then (0, 1). Once `state.converged` is set, only
    the best so far deposits. Deposits do not depend on the quality.
    """

    low: Array = field(repr=False)
    high: Array = field(repr=False)

    def select(self, state: ColonyState, ants: Ants) -> Selected:
        factor = convergence_factor(state.trails, self.low, self.high)
        stage = sum((factor >= threshold).astype(jnp.int32) for threshold in (0.4, 0.6, 0.8))
        thirds = jnp.array([[3, 0, 0], [2, 1, 0], [1, 2, 0], [0, 3, 0], [0, 0, 3]], jnp.float32)
        weights = get_item(thirds, jnp.where(state.converged, 4, stage)) / 3
        return _select_best(state, list(weights))._replace(by_quality=False)


def compute_quality(costs: Array, unit: Array, dtype: Any = np.float32) -> Array:
    """Return F: `unit` / cost, or cost / `unit` if `unit`, the cost with F = 1, is negative."""
    quality = jnp.where(unit > 0, unit / abs(costs), jnp.where(unit < 0, costs / unit, costs <= 0))
    return _clip(quality, _MIN_QUALITY, _MAX_QUALITY).astype(dtype)


def find_lowest_costs(costs: Array, count: int) -> Array:
    """Return the indices of up to `count` lowest `costs`, in order of increasing cost."""

    def pop_best(scores: Array, _: None) -> tuple[Array, Array]:
        index = find_first_maximum(scores)[0]
        return jnp.where(np.arange(len(scores)) == index, -jnp.inf, scores), index

    scores = jnp.maximum(-costs, np.finfo(costs.dtype).min)  # -inf marks the popped entries.
    return lax.scan(pop_best, scores, length=min(count, len(costs)))[1]


def _select_best(state: ColonyState, weights: list[Array]) -> Selected:
    return _stack_selected([state.iteration_best, state.restart_best, state.best_so_far], weights)


def _stack_selected(ants: list[Ants], weights: list[Any]) -> Selected:
    stacked = Ants(*map(jnp.stack, zip(*ants, strict=True)))
    return Selected(stacked, jnp.stack([jnp.asarray(x, jnp.float32) for x in weights]))


def _clip(values: Array, low: Any, high: Any) -> Array:
    """Return `jnp.clip(values, low, high)`, without its slow handling of NaN."""
    return jnp.where(values < low, low, jnp.where(values > high, high, values))
