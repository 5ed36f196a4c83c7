"""Pheromone limits and restarts, which prevent stagnation."""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import materialise_on_cpu, update_if
from acojax.backend.reductions import count_true, sum_fixed_order, tree_reduce
from acojax.colony.interface import ComponentProblem
from acojax.colony.state import ColonyState, Trails
from acojax.padding import get_size, mask_padding
from acojax.pytrees import pytree

_BRANCHING_THRESHOLD = 0.05  # A pheromone above this fraction of its row's range is a branch.


class Limits(ABC):
    """The pheromone limits of an `Update`. A subclass is an `acojax.pytree` with `bounds`."""

    @abstractmethod
    def bounds(self, problem: ComponentProblem, trails: Trails, best: Array) -> tuple[Any, Any]:
        """Return the scalars (tau_min, tau_max). `best` is the quality F of the best so far."""


@pytree
class Between(Limits):
    """Constant limits: tau_min = `low` and tau_max = `high`."""

    low: Array = field(repr=False)
    high: Array = field(repr=False)

    def bounds(self, problem: ComponentProblem, trails: Trails, best: Array) -> tuple[Any, Any]:
        return self.low, self.high


@pytree
class MaxMin(Limits):
    """The limits of MAX-MIN Ant System, for candidate lists of length k.

        tau_max = F(best so far)
        tau_min = tau_max (p_best^(-1/n) - 1) / floor((k + 1) / 2), and at most tau_max

    Attributes:
        p_best: The probability that an ant of a converged colony constructs the best solution.
            With None, tau_min = tau_max / 2n, which is standard with local search.
    """

    p_best: Array | None

    def bounds(self, problem: ComponentProblem, trails: Trails, best: Array) -> tuple[Any, Any]:
        n = get_size(problem.n)
        if self.p_best is None:
            return best / (2 * n), best
        mean_choices = (get_size(trails.candidate_count) + 1) // 2
        ratio = jnp.expm1(-jnp.log(self.p_best) / n) / mean_choices
        return best * jnp.minimum(ratio, 1), best


class Restart(ABC):
    """The restart criterion of an `Update`. A subclass is an `acojax.pytree` with `verdict`."""

    @abstractmethod
    def verdict(self, problem: ComponentProblem, state: ColonyState) -> tuple[Array, Array]:
        """Return the boolean scalars (has_converged, should_restart) for the updated `state`."""

    def apply(
        self, problem: ComponentProblem, state: ColonyState, pheromone: Array, sequential: bool
    ) -> ColonyState:
        """If a restart is due, reset all pheromones to `pheromone` and discard the restart-best."""

        def reset_state(state: ColonyState) -> ColonyState:
            return state._replace(
                trails=state.trails.map(lambda x: jnp.full_like(x, pheromone)),
                restart_best=state.restart_best._replace(costs=jnp.full_like(state.score, jnp.inf)),
                age=jnp.int32(0),
                converged=jnp.bool_(False),
            )

        has_converged, should_restart = self.verdict(problem, state)
        state = state._replace(converged=state.converged | has_converged)
        return update_if(should_restart, reset_state, state, sequential)


@pytree
class OnStagnation(Restart):
    """Restart if only one solution has high pheromones, and `state.idle` exceeds `patience`."""

    patience: Array

    def verdict(self, problem: ComponentProblem, state: ColonyState) -> tuple[Array, Array]:
        # A mask that is fused with the transpose runs several times slower on a CPU.
        tau = materialise_on_cpu(state.trails.candidate_pheromones.T)
        sizes = state.trails.candidate_count, state.trails.row_count
        low = tree_reduce(lax.min, mask_padding(tau, sizes[:1], np.inf), neutral=np.inf)
        high = tree_reduce(lax.max, mask_padding(tau, sizes[:1], 0))
        is_branch = tau > (low + _BRANCHING_THRESHOLD * (high - low))[None]
        branch_count = count_true(mask_padding(is_branch, sizes, False).ravel())
        _, columns = problem.components(state.restart_best.solutions)
        has_converged = branch_count <= count_true(columns >= 0) * (1 + problem.symmetric)
        return has_converged, has_converged & (state.idle > self.patience)


@pytree
class OnConvergence(Restart):
    """Restart the second time that `convergence_factor(trails, low, high)` exceeds 0.99."""

    low: Array = field(repr=False)
    high: Array = field(repr=False)

    def verdict(self, problem: ComponentProblem, state: ColonyState) -> tuple[Array, Array]:
        has_converged = convergence_factor(state.trails, self.low, self.high) > 0.99
        return has_converged, has_converged & state.converged


def convergence_factor(trails: Trails, low: Array, high: Array) -> Array:
    """Return 2 mean(max(high - tau, tau - low)) / (high - low) - 1, over the candidates' tau.

    It is 0 if all are midway between the limits `low` and `high`, and 1 if each is at a limit.
    """
    tau = trails.candidate_pheromones
    distances = trails.mask_padding(jnp.maximum(high - tau, tau - low), 0)
    count = get_size(trails.row_count) * get_size(trails.candidate_count)
    return 2 * sum_fixed_order(distances.ravel()) / (count * (high - low)) - 1
