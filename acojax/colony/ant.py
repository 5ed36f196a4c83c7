"""One ant: the rules that choose a component, and the loops that construct a solution.

Component c has the weight tau_c^alpha eta_c^beta, from its pheromone tau and its heuristic eta.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import (
    any_in_batch,
    get_item,
    materialise,
    materialise_on_cpu,
    update_if,
)
from acojax.backend.reductions import (
    combine_pairwise,
    find_first_maximum,
    sum_fixed_order,
    tree_reduce,
)
from acojax.colony.interface import DEAD_END, ComponentProblem, get_allowed_mask
from acojax.padding import get_size

Weights = Array | Sequence[Array]

MAX_SCALAR_WEIGHTS = 32  # Up to this count, weights are scalars that stay in registers.
_PREFIX_GROUP_SIZE = 4  # Prefix sums restart at this interval, to shorten dependency chains.
_GREEDY_PREFIX = 6  # The weights that `choose_greedily` computes first.
_BLOCK_COUNT = 16  # Longer vectors are sampled in two stages: a block, then an entry of it.
_MAX_LOG_WEIGHT = 75.0  # As large as possible without overflow in a float32 sum of weights.
_MIN_LOG_WEIGHT = -1e6  # Below the logarithm of any positive weight.
_INFINITE_HEURISTIC_RATIO = 1000.0  # If larger, a masked infinite eta would underflow the others.
_SCAN_INTERVAL = 11  # Steps among the candidates between two scans of all columns.


def proportional(weights: Weights, uniform: Array) -> Array:
    """Sample index i with probability weights[i] / sum(weights). Return -1 if all weights are 0.

    Args:
        weights: Non-negative float32, as a vector or a list of scalars.
        uniform: A uniform random number in (0, 1].
    """
    if len(weights) <= MAX_SCALAR_WEIGHTS:
        sums = _compute_prefix_sums(list(weights))
        return jnp.where(sums[-1] > 0, _search_prefix_sums(sums, uniform), -1)
    padded = jnp.pad(jnp.asarray(weights), (0, -len(weights) % _BLOCK_COUNT))
    blocks = padded.reshape(-1, _BLOCK_COUNT)
    sums = _compute_prefix_sums(list(sum_fixed_order(blocks)))
    block = _search_prefix_sums(sums, uniform)
    low, high = (get_item(jnp.stack([jnp.float32(0), *sums]), block + side) for side in (0, 1))
    fraction = jnp.clip((uniform * sums[-1] - low) / (high - low), 0, 1)
    entry = proportional(lax.dynamic_index_in_dim(blocks, block, 1, keepdims=False), fraction)
    return jnp.where(sums[-1] > 0, entry * _BLOCK_COUNT + block, -1)


def greedy(weights: Weights) -> Array:
    """Return the first index of the largest of the non-negative `weights`, or -1 if all are 0."""
    index, weight = find_first_maximum(jax.tree.map(_bitcast_to_int32, weights))
    return jnp.where(weight > 0, index, -1)


def choose_greedily(
    compute_weights: Callable[[], Weights], get_bound: Callable[..., Array]
) -> Array:
    """Return `greedy(compute_weights())`, where `get_bound(i)` is at least weight i.

    The largest of the first scalar weights usually exceeds the bounds of the others. Those are
    then not computed, which is why the weights are a function.
    """
    if isinstance(weights := compute_weights(), Array) or len(weights) <= _GREEDY_PREFIX:
        return greedy(weights)
    index, weight = find_first_maximum([*map(_bitcast_to_int32, weights[:_GREEDY_PREFIX])])
    bounds = map(get_bound, np.arange(_GREEDY_PREFIX, len(weights), dtype=np.int32))
    is_decided = weight > combine_pairwise(lax.max, [*map(_bitcast_to_int32, bounds)])
    index, is_decided = materialise((index, is_decided))
    return update_if(~is_decided, lambda _: greedy(compute_weights()), index, True)


def pseudo_random_proportional(weights: Weights, q0: Array, coin: Array, uniform: Array) -> Array:
    """Apply ACS's rule: `greedy(weights)` if `coin <= q0`, else `proportional(weights, uniform)`.

    `coin` and `uniform` are independent uniform random numbers in (0, 1].
    """
    return jnp.where(coin <= q0, greedy(weights), proportional(weights, uniform))


def choose_uniformly(count: int, uniform: Array) -> Array:
    """Map `uniform`, in (0, 1], to a uniformly distributed index below `count`."""
    return jnp.ceil(uniform * count).astype(jnp.int32) - 1


def choose_largest(allowed: Array, logs: Array, has_weight: Array) -> Array:
    """Return the allowed index with the highest `compute_ranks`, or -1 if none is allowed."""
    index, rank = find_first_maximum(materialise_on_cpu(compute_ranks(logs, has_weight, allowed)))
    return jnp.where(rank > 0, index, -1)


def choose_by_heuristic(problem: ComponentProblem, partial: Any) -> Array:
    heuristic = compute_heuristic(problem, partial)
    return choose_largest(problem.allowed(partial), approximate_log2(heuristic), heuristic > 0)


def compute_ranks(logs: Array, has_weight: Array, allowed: Any = True) -> Array:
    """Return int32s ordered as `logs` >= 0: lower where not `has_weight`, 0 where not `allowed`."""
    return _bitcast_to_int32(jnp.where(allowed, jnp.where(has_weight, logs + 2, 1), 0))


def compute_log_weights(trails: Array, log_heuristic: Array, alpha: Array, beta: Array) -> Array:
    """Return ln(tau^alpha eta^beta). It is -inf where eta is 0, even if `beta` is 0."""
    is_zero = log_heuristic == -jnp.inf
    return jnp.where(is_zero, -jnp.inf, alpha * jnp.log(trails) + beta * log_heuristic)


def compute_step_log_weights(
    problem: ComponentProblem, pheromones: Array, partial: Any, alpha: Array, beta: Array
) -> Array:
    """Return the log weights of the next choice, [columns], from the matrix `pheromones`.

    A column has -inf if it is not allowed, and `_MIN_LOG_WEIGHT` if its eta is 0.
    """
    tau = problem.trail(partial, pheromones)
    tau = get_item(pheromones, problem.row(partial)) if tau is None else tau
    allowed = get_allowed_mask(problem, partial)
    heuristic = sanitise_heuristic(jnp.where(allowed, compute_heuristic(problem, partial), 0))
    logs = compute_log_weights(tau, jnp.log(heuristic), alpha, beta)
    return jnp.where(allowed, jnp.where(logs > _MIN_LOG_WEIGHT, logs, _MIN_LOG_WEIGHT), -jnp.inf)


def normalise_weights(logs: Array) -> Array:
    """Return weights in proportion to exp(`logs`) within each row, whatever the scale of `logs`."""
    return exponentiate_weights(logs, compute_row_maxima(logs)[:, None])


def compute_row_maxima(logs: Array) -> Array:
    """Return the maximum of each row, with -inf raised to a finite number."""
    return jnp.maximum(tree_reduce(lax.max, logs.T, neutral=-np.inf), np.finfo(np.float32).min)


def exponentiate_weights(logs: Array, maximum: Array) -> Array:
    return jnp.exp(logs - maximum + _MAX_LOG_WEIGHT)


def compute_heuristic(problem: ComponentProblem, partial: Any) -> Array:
    """Return eta for the next choice, [columns]: the static times the dynamic heuristic."""
    factor = problem.dynamic_heuristic(partial)
    if problem.has_trail_method:
        return jnp.ones(len(problem.allowed(partial)), jnp.float32) if factor is None else factor
    heuristic = jnp.asarray(problem.heuristic(problem.row(partial)))
    return heuristic if factor is None else heuristic * factor


def sanitise_heuristic(heuristic: Array) -> Array:
    """Replace negative values and NaN by 0, and infinity by a multiple of the row's maximum."""
    heuristic = jnp.asarray(heuristic).astype(jnp.float32)
    finite = jnp.where((heuristic > 0) & (heuristic < jnp.inf), heuristic, 0)
    maximum = tree_reduce(lax.max, finite.T)[..., None]
    is_infinite = heuristic == jnp.inf
    capped = jnp.where(maximum > 0, _INFINITE_HEURISTIC_RATIO * maximum, 1)
    return jnp.where(is_infinite, capped, finite)


def apply_heuristic(weights: Array, heuristic: Array, beta: Array) -> Array:
    """Multiply the vector `weights` by heuristic^beta, scaled so that no weight increases."""
    heuristic = sanitise_heuristic(jnp.where(weights > 0, heuristic, 0))
    factor = jnp.exp(beta * jnp.log(heuristic / tree_reduce(lax.max, heuristic)))
    return materialise(jnp.where(heuristic > 0, weights * factor, 0))


def approximate_log2(x: Array) -> Array:
    """Return 127 + log2(x) to within 0.00013, in a third of the time of an exact logarithm."""
    bits = _bitcast_to_int32(x)
    mantissa = (bits & (2**23 - 1)).astype(jnp.float32) * 2.0**-23
    linear, parabola = bits.astype(jnp.float32) * 2.0**-23, mantissa - mantissa * mantissa
    return linear + parabola * (0.43873 + mantissa * (0.08215 * mantissa - 0.23906))


def construct_solution(
    problem: ComponentProblem, uniform: Array, choose: Callable[..., Array], sequential: bool
) -> Array:
    """Construct a solution. `choose(step, partial)` returns a column, or -1 if none is allowed."""
    return construct_with_carry(
        problem, uniform, lambda step, partial, _: (choose(step, partial), None), None, sequential
    )[0]


def construct_with_carry(
    problem: Any, uniform: Array, choose: Callable[..., Any], carry: Any, sequential: bool
) -> tuple[Array, Any]:
    """Return a solution and the last carry. `choose(step, partial, carry)` -> (column, carry)."""

    def advance(loop: tuple[Array, Array, Any, Any]) -> tuple[Array, Array, Any, Any]:
        step, _, partial, carry = loop
        column, carry = choose(step, partial, carry)
        if sequential and not can_stop:  # A dead end exits the loop, and `partial` is discarded.
            return step + 1, column, problem.extend(partial, jnp.maximum(column, 0)), carry
        partial = update_if(column >= 0, lambda x: problem.extend(x, column), partial, sequential)
        return step + 1, column, partial, carry

    loop = jnp.int32(0), jnp.int32(0), problem.begin(uniform), carry
    can_stop, steps = problem.is_complete(loop[2]) is not None, get_size(problem.steps)
    if sequential:
        loop = lax.while_loop(lambda x: (x[0] < steps) & (x[1] >= 0), advance, loop)
    else:
        loop = lax.fori_loop(0, steps, lambda _, x: advance(x), loop)
    _, last_column, partial, carry = loop
    return finish_solution(problem, partial, last_column >= 0), carry


class DeferredScanProblem(Protocol):
    """The further methods that `construct_with_deferred_scan` calls."""

    def begin_deferred(self, uniform: Array) -> Any:
        """Return `begin(uniform)`, optionally in dtypes that suit a large batch of ants."""

    def extend_or_skip(self, partial: Any, column: Array) -> Any:
        """Return `extend(partial, column)`, or an unchanged `partial` if `column` is -1."""


def construct_with_deferred_scan(
    problem: ComponentProblem,
    uniform: Array,
    choose_candidate: Callable[[Array, Any], Array],
    scan_columns: Callable[[Any, Array], Array],
) -> Array:
    """Construct a solution under `vmap`, calling `scan_columns(partial, is_needed)` only rarely.

    At every step some ant of a batch has no allowed candidate, and its scan would slow all ants.
    So such an ant waits for up to `_SCAN_INTERVAL` steps, and each ant counts its steps separately.
    """
    deferrable = cast(DeferredScanProblem, problem)

    def extend(step: Array, partial: Any, column: Array) -> tuple[Array, Any]:
        column = materialise(jnp.where(step < problem.steps, column, -1))
        return step + (column >= 0), deferrable.extend_or_skip(partial, column)

    def run_interval(ant: tuple[Array, Any]) -> tuple[Array, Any]:
        step, partial = lax.fori_loop(
            0, _SCAN_INTERVAL, lambda _, x: extend(x[0], x[1], choose_candidate(*x)), ant
        )
        column = choose_candidate(step, partial)
        column = jnp.where(
            column < 0, scan_columns(partial, (column < 0) & (step < problem.steps)), column
        )
        return extend(jnp.where(column < 0, problem.steps, step), partial, column)

    ant = jnp.int32(0), deferrable.begin_deferred(uniform)
    _, partial = lax.while_loop(lambda ant: any_in_batch(ant[0] < problem.steps), run_interval, ant)
    return finish_solution(problem, partial, jnp.bool_(True))


def construct_greedy_solution(problem: ComponentProblem, uniform: Array) -> Array:
    return construct_solution(problem, uniform, lambda _, x: choose_by_heuristic(problem, x), False)


def finish_solution(problem: ComponentProblem, partial: Any, has_all_steps: Array) -> Array:
    """Return the solution of a stopped ant, filled with `DEAD_END` if it is incomplete."""
    is_complete = problem.is_complete(partial)
    solution = jnp.asarray(problem.finish(partial)).astype(jnp.int32)
    return jnp.where(has_all_steps if is_complete is None else is_complete, solution, DEAD_END)


def _bitcast_to_int32(weights: Array) -> Array:
    """Return the bits of non-negative floats, which have the same order and compare faster."""
    return lax.bitcast_convert_type(weights.astype(jnp.float32), np.int32)


def _compute_prefix_sums(weights: list[Array]) -> list[Array]:
    """Return non-decreasing sums. A weight of 0 repeats a sum exactly, so it is never sampled."""
    sums: list[Array] = []
    for start in range(0, len(weights), _PREFIX_GROUP_SIZE):
        group = list(accumulate(weights[start : start + _PREFIX_GROUP_SIZE], lax.add))
        sums += [lax.add(sums[-1], x) for x in group] if sums else group
    return sums


def _search_prefix_sums(sums: list[Array], uniform: Array) -> Array:
    threshold = jnp.maximum(uniform * sums[-1], np.finfo(np.float32).tiny)
    is_below = [lax.convert_element_type(lax.lt(x, threshold), np.int32) for x in sums[:-1]]
    return combine_pairwise(lax.add, is_below) if is_below else jnp.int32(0)
