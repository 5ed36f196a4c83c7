"""The multidimensional knapsack problem, and the model for a new built-in problem.

In order: the factory and the reader, the host instance, the problem's pytree, the preparation of
its arrays, and its local search. `acojax.problems.base` says what each part must provide.
"""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module
from acojax.backend.primitives import materialise, set_item, update_if
from acojax.backend.reductions import sum_compensated, sum_fixed_order, tree_reduce
from acojax.colony.annealing import annealed
from acojax.colony.ant import greedy
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.engine.random import expand_noise, to_uniform
from acojax.formats.or_library import read_knapsack_instance
from acojax.limits import MAX_CONSTRAINTS, MAX_ITEMS, MAX_KNAPSACK_WEIGHTS, check_limit
from acojax.padding import get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    Units,
    decode_item,
    decode_tables,
    encode_table,
    find_index_violation,
    is_within_limit,
    pad_table,
    sum_exactly,
)
from acojax.problems.arrays import (
    align_axis,
    check_length,
    get_axis_labels,
    to_float_array,
    validate_magnitude,
    validate_shape,
)
from acojax.problems.base import BuiltinProblem, choose_cost_dtype
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options

_BASE_CORE_SIZE, _CORE_SIZE_PER_CAPACITY, _MAX_CORE_SIZE = 150, 5, 1000
_MAX_PRICING_STEPS, _MAX_PRICING_OPERATIONS = 2000, 2 * 10**8
_FIRST_STEP_SIZE, _LAST_STEP_SIZE = 0.5, 0.002
_LOG_HEURISTIC_PER_GAP, _MAX_LOG_HEURISTIC = 6, 12
_SEARCH_STEPS_PER_ITEM, _MAX_SEARCH_WEIGHT_READS = 5, 10**8
_MAX_REMOVED_ITEMS = 3
_TEMPERATURE = 0.08  # Relative to the gap.
_HALVING_PROFIT = 0.1  # The reduced profit, relative to the gap, that halves an item's priority.


def knapsack(
    profits: Any,
    weights: Any,
    capacities: Any,
    *,
    name: str = "knapsack",
    optimum: Any = None,
    warm_start: Any = None,
) -> "Knapsack":
    """Create a multidimensional knapsack problem with n items and m capacities.

        maximise profits @ x over x in {0, 1}^n, subject to weights @ x <= capacities

    Args:
        profits: [n], of any sign.
        weights: [m, n], non-negative, with one row per capacity; or [n] for a single capacity.
        capacities: [m], or one number.
        name: The problem's label in results.
        optimum: A target profit. A run that reaches it stops and counts as solved.
        warm_start: The item indices of a feasible initial solution.

    Returns:
        A problem whose solutions list the chosen items. A result's `cost` is the profit.
    """
    instance = validate_instance(profits, weights, capacities, name)
    problem = _prepare_problem(instance, optimum, warm_start)
    return problem.with_options(instance, optimum, warm_start)


@forward_options
def read_knapsack(path: str | PathLike[str], **options: Any) -> "Knapsack":
    """Read a `knapsack` problem from an OR-Library file.

    Args:
        path: The file, or `FILE#k` for the k-th of several problems in it.
        **options: Arguments of `knapsack`, which override the file's.
    """
    return knapsack(**read_knapsack_instance(path) | options)


@dataclass(frozen=True, eq=False)
class Instance:
    """The `HostInstance` of a knapsack. A solution lists the indices of the chosen items."""

    profits: np.ndarray  # [n]
    weights: np.ndarray  # [m, n]
    capacities: np.ndarray  # [m]
    name: str

    @property
    def n(self) -> int:
        return len(self.profits)

    def violation(self, solution: Any) -> str | None:
        if violation := find_index_violation(solution, self.n, "item", is_complete=False):
            return violation
        loads = map(sum_exactly, self.weights[:, np.asarray(solution, int)])
        for row, (load, capacity) in enumerate(zip(loads, self.capacities.tolist(), strict=True)):
            if not is_within_limit(load, capacity):
                return f"the items weigh {load:.15g} in constraint {row}, above {capacity:.15g}"
        return None

    def cost(self, solution: Any) -> float:
        """Return the total profit, or -inf if `solution` is infeasible."""
        if self.violation(solution):
            return -math.inf
        return sum_exactly(self.profits[np.asarray(solution, int)])


def validate_instance(
    profits: Any, weights: Any, capacities: Any, name: str = "knapsack"
) -> Instance:
    """Return the instance for the arguments of `knapsack`, or raise a `ValueError`."""
    weights = align_axis(weights, get_axis_labels(capacities, 0), axis=0)
    item_axis = getattr(weights, "ndim", 1) - 1
    weights = align_axis(weights, get_axis_labels(profits, 0), item_axis)
    profits = _validate_vector("profits", profits, "items", MAX_ITEMS)
    capacities = _validate_vector("capacities", capacities, "constraints", MAX_CONSTRAINTS)
    n, m = profits.size, capacities.size
    check_limit("len(profits) * len(capacities)", n * m, MAX_KNAPSACK_WEIGHTS)
    weights = to_float_array("weights", weights, absent=0)
    expected = f"{m:,} by {n:,}, a row for each capacity and a column for each item"
    validate_shape("weights", weights, (n,) if m == weights.ndim == 1 else (m, n), expected)
    return Instance(
        validate_magnitude("profits", profits, is_signed=True).reshape(n),
        validate_magnitude("weights", weights).reshape(m, n),
        validate_magnitude("capacities", capacities).reshape(m),
        str(name),
    )


def _validate_vector(name: str, values: Any, item_name: str, max_length: int) -> np.ndarray:
    if (array := to_float_array(name, values)).ndim > 1:
        raise ValueError(f"{name} must be a vector, not of shape {list(array.shape)}")
    check_length(array, item_name, 1, max_length, name)
    return array


class Packing(NamedTuple):
    """An ant's partial solution, and the state of the local search."""

    solution: Array  # [n]: 1 for each packed item.
    free_capacities: Array  # [m]
    cost: Array


@pytree
class Knapsack(BuiltinProblem):
    """The problem that `knapsack` returns. Its pheromones are one row, with a column per item.

    Ants decide only the n items of the core, and a solution has a 0 or a 1 for each of them.
    """

    name: str = label()
    n: int = static()
    core_items: Any  # [n]: their indices in the instance.
    is_fixed: Any  # For each item of the instance, whether it is packed outside the core.
    fixed_profit: Any  # The total profit of those items.
    profits: Any  # [n], non-negative. An item with 0 is never packed.
    weights: Any  # [m, n], in integer `Units`.
    capacities: Any  # [m], less the weights of the fixed items.
    surrogate_weights: Any  # [n]: the weights at the shadow prices of the linear relaxation.
    gap: Any  # That relaxation's bound minus the profit of a greedy packing.
    optimum: Any = None
    warm_start: Any = None

    minimises = False
    local_searches = ("repack",)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return 1, self.n

    def begin(self, uniform: Array) -> Packing:
        capacities = jnp.asarray(decode_tables(self.capacities))
        cost = jnp.zeros((), self.profits.dtype)
        return Packing(jnp.zeros(self.n, jnp.int32), capacities, cost)

    def row(self, partial: Packing) -> Array:
        return jnp.int32(0)

    def allowed(self, partial: Packing) -> Array:
        excess = decode_tables(self.weights) - partial.free_capacities[:, None]
        can_fit = tree_reduce(lax.max, excess) <= 0
        return can_fit & (partial.solution == 0) & (decode_tables(self.profits) > 0)

    def extend(self, partial: Packing, column: Array) -> Packing:
        return self.update_packing(partial, column, 1)

    def update_packing(self, packing: Packing, item: Array, sign: int) -> Packing:
        """Return `packing` with `item` added if `sign` is 1, or removed if it is -1."""
        weights = lax.dynamic_index_in_dim(decode_tables(self.weights), item, 1, keepdims=False)
        return Packing(
            set_item(packing.solution, item, np.int32(sign > 0)),
            packing.free_capacities - sign * weights,
            packing.cost - sign * decode_item(self.profits, item),
        )

    def is_complete(self, partial: Packing) -> bool:
        return True  # An ant stops when no item fits, which is not a dead end.

    def finish(self, partial: Packing) -> Array:
        return partial.solution

    def components(self, solution: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(solution), jnp.where(solution > 0, lax.iota(np.int32, self.n), -1)

    def cost(self, solution: Array) -> Array:
        profits = jnp.where(solution > 0, decode_tables(self.profits), 0)
        return -sum_compensated(materialise(profits))

    def value(self, score: Array) -> Array:
        return score + decode_tables(self.fixed_profit)

    def compute_reduced_profits(self) -> Array:
        reduced_profits = decode_tables(self.profits) - decode_tables(self.surrogate_weights)
        return reduced_profits.astype(np.float32)

    def heuristic(self, row: Array) -> Array:
        exponents = _LOG_HEURISTIC_PER_GAP * self.compute_reduced_profits() / self.gap
        exponents = jnp.clip(exponents, -_MAX_LOG_HEURISTIC, _MAX_LOG_HEURISTIC)
        return mask_padding(jnp.exp(exponents), [self.n])

    def improve(self, solution: Array, search: Search) -> Array:
        decoded = decode_tables(self)
        free_capacities = decoded.capacities - sum_fixed_order((decoded.weights * solution[None]).T)
        start = Packing(solution, free_capacities, self.cost(solution))
        return _repack_items(decoded, start, search)

    def search_work(self, method: str) -> int:
        return int(_count_search_steps(self)) * (5 + (self.weights.size + 10 * self.n) // 100)

    def pad(self) -> Self:
        """Add items without profit. Only the host reads `core_items` and `is_fixed`."""
        n = pad_size(self.n, is_fine=True)
        return self.with_padded_fields(
            n=n,
            core_items=None,
            is_fixed=None,
            profits=pad_table(self.profits, (n,)),
            weights=pad_table(self.weights, (len(self.weights), n)),
            surrogate_weights=pad_table(self.surrogate_weights, (n,)),
        )

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [pad_size(self.n, is_fine=True)])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.n]

    def recommended(self, **settings: Any) -> Any:
        defaults: Any = {"local_search": "repack", "ants": 5, "patience": 20, "normalised": True}
        return max_min_ant_system(**defaults | settings)

    def build_initial_solution(self) -> np.ndarray:
        tables = self.profits, self.weights, self.capacities, self.surrogate_weights
        return _pack_greedily(*map(np.asarray, tables))

    def user_form(self, solution: np.ndarray) -> np.ndarray:
        return np.union1d(np.flatnonzero(self.is_fixed), self.core_items[np.asarray(solution) > 0])

    def to_search_form(self, solution: Any) -> np.ndarray:
        return np.isin(self.core_items, solution) & (np.asarray(self.profits) > 0)


def _prepare_problem(instance: Instance, optimum: Any, warm_start: Any) -> Knapsack:
    """Select the core, and fix the other items as in `warm_start` or else a greedy packing."""
    constraints = map(_convert_constraint, instance.weights, instance.capacities)
    weights, capacities = map(np.array, zip(*constraints, strict=True))
    is_useful = (instance.profits > 0) & (weights <= capacities[:, None]).all(axis=0)
    profits = np.where(is_useful, instance.profits, 0)
    relative_weights = weights * is_useful / np.maximum(capacities, 1)[:, None]
    surrogate_weights, bound = _solve_relaxation(profits, relative_weights)
    is_packed = _pack_greedily(profits, weights, capacities, surrogate_weights) > 0
    gap = max(bound - profits[is_packed].sum(), bound * 1e-6) or 1
    if warm_start is not None and not instance.violation(warm_start):
        is_packed = np.isin(np.arange(instance.n), warm_start) & is_useful
    core_size = min(_BASE_CORE_SIZE + _CORE_SIZE_PER_CAPACITY * len(capacities), _MAX_CORE_SIZE)
    reduced_profits = np.where(is_useful, profits - surrogate_weights, -np.inf)
    core_items = _select_core(reduced_profits, is_packed, core_size)
    is_fixed = is_packed.copy()
    is_fixed[core_items] = False
    dtype = choose_cost_dtype([profits], profits.sum(), optimum)
    free_capacities = np.maximum(capacities - weights[:, is_fixed].sum(axis=1), 0)
    return Knapsack(
        name=instance.name,
        n=len(core_items),
        core_items=core_items.astype(np.int32),
        is_fixed=is_fixed,
        fixed_profit=encode_table(math.fsum(profits[is_fixed]), dtype),
        profits=encode_table(profits[core_items], dtype),
        weights=encode_table(weights[:, core_items]),
        capacities=encode_table(free_capacities, weights.dtype),
        surrogate_weights=encode_table(surrogate_weights[core_items], dtype),
        gap=np.float32(gap),
    )


def _convert_constraint(weights: np.ndarray, capacity: float) -> tuple[np.ndarray, Any]:
    units = Units.from_amounts(weights, capacity)
    return units.convert_amounts(weights), units.convert_limit(capacity)


def _solve_relaxation(profits: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the surrogate weights [n] and the Lagrangian bound, for capacities scaled to 1.

    Any prices yield a bound, so a few subgradient steps suffice. Each raises the prices of the
    exceeded capacities and lowers the others.
    """
    prices = np.full(len(weights), profits.sum() / max(weights.sum(), 1))
    best_weights, best_bound = np.zeros_like(profits), profits.sum()
    step_count = min(_MAX_PRICING_STEPS, _MAX_PRICING_OPERATIONS // weights.size)
    for step_size in np.geomspace(_FIRST_STEP_SIZE, _LAST_STEP_SIZE, step_count):
        surrogate_weights = prices @ weights
        if (bound := prices.sum() + np.maximum(profits - surrogate_weights, 0).sum()) < best_bound:
            best_weights, best_bound = surrogate_weights, bound
        excess = weights @ (profits > surrogate_weights) - 1
        prices *= np.exp(step_size * excess / (abs(excess).max() or 1))
    return best_weights, best_bound


def _pack_greedily(
    profits: np.ndarray, weights: np.ndarray, capacities: np.ndarray, surrogate_weights: np.ndarray
) -> np.ndarray:
    """Return a 0/1 vector that packs each item that fits, by profit per surrogate weight."""
    solution, items = np.zeros(len(profits), np.int32), np.flatnonzero(profits)
    for item in items[np.argsort(surrogate_weights[items] / profits[items])]:
        if (weights[:, item] <= capacities).all():
            solution[item], capacities = 1, capacities - weights[:, item]
    return solution


def _select_core(reduced_profits: np.ndarray, is_packed: np.ndarray, size: int) -> np.ndarray:
    """Return `size` items: alternately the worst packed one and the best unpacked one."""
    ranks = np.zeros(len(reduced_profits))
    for mask, sign in (is_packed, 1), (~is_packed, -1):
        ranks[mask] = np.argsort(np.argsort(sign * reduced_profits[mask], kind="stable"))
    return np.sort(np.argsort(ranks, kind="stable")[:size])


def _repack_items(problem: Knapsack, start: Packing, search: Search) -> Array:
    """Return the best solution of an annealing whose move removes a few items and refills.

    No better packing omits an item whose reduced profit exceeds the gap, or includes one whose
    reduced profit is below minus the gap. So the gap scales the priorities and the temperature.
    """
    reduced_profits = problem.compute_reduced_profits()
    removal_bias, insertion_bias = materialise(
        [
            1 / (1 + jnp.maximum(loss, 0) / (_HALVING_PROFIT * problem.gap))
            for loss in (reduced_profits, -reduced_profits)
        ]
    )

    def propose_packing(current: Packing, random_bits: Array) -> Packing:
        def remove_item(_: Array, packing: Packing) -> Packing:
            item = greedy(materialise(jnp.where(packing.solution > 0, removal_priorities, 0)))
            return update_if(
                item >= 0, lambda x: problem.update_packing(x, item, -1), packing, search.sequential
            )

        def select_item(packing: Packing) -> Array:
            return greedy(materialise(jnp.where(problem.allowed(packing), insertion_priorities, 0)))

        def insert_item(carry: tuple[Packing, Array]) -> tuple[Packing, Array]:
            packing = problem.extend(*carry)
            return packing, select_item(packing)

        noise = to_uniform(expand_noise(random_bits[0], problem.n))
        removal_priorities = materialise(removal_bias * noise)
        noise = to_uniform(expand_noise(random_bits[1], problem.n))
        # A removed item is reinserted only if no other item fits.
        insertion_priorities = materialise(
            insertion_bias * noise * jnp.where(current.solution > 0, 1e-9, 1)
        )
        removal_count = 1 + (random_bits[2] % _MAX_REMOVED_ITEMS).astype(jnp.int32)
        packing = lax.fori_loop(0, removal_count, remove_item, current)
        return lax.while_loop(lambda x: x[1] >= 0, insert_item, (packing, select_item(packing)))[0]

    steps, temperature = _count_search_steps(problem), _TEMPERATURE * problem.gap
    result = annealed(propose_packing, start, search.key, steps=steps, draws=3, heat=temperature)
    return result.best.solution


def _count_search_steps(problem: Knapsack) -> Any:
    xp = get_array_module(n := get_size(problem.n))
    max_steps = _MAX_SEARCH_WEIGHT_READS // (len(problem.weights) * n)
    return xp.maximum(10, xp.minimum(_SEARCH_STEPS_PER_ITEM * n, max_steps))
