"""Reductions in a fixed order.

The order of `.sum()` changes with the batch, and with it the last digits of a float sum and every
decision made from it. These reductions combine terms pairwise, in an order that depends on their
number alone. On a CPU they also vectorise, which XLA's own reductions do not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import materialise

MIN_VECTOR_LENGTH = 32  # XLA unrolls a shorter loop instead of vectorising it.
_TERMS_PER_PASS = 8  # Terms that are combined in one pass over memory.
_MAX_UNSTAGED_LENGTH = 2048  # For more terms, XLA would fuse two passes into a scalar function.
_REDUCTIONS: dict[Any, Any] = {
    lax.add: lax.reduce_sum,
    lax.max: lax.reduce_max,
    lax.min: lax.reduce_min,
}


@partial(jax.jit, static_argnames=("combine", "neutral"))
def tree_reduce[Terms](
    combine: Callable[[Terms, Terms], Terms], terms: Terms, neutral: float = 0
) -> Terms:
    """Reduce the first axis of a pytree of arrays with a commutative, associative `combine`.

    `neutral` is the identity element of `combine`.
    """
    reduce_in_passes, first = (
        partial(_reduce_in_passes, combine, neutral),
        jax.tree.leaves(terms)[0],
    )
    is_float_sum = combine is lax.add and jnp.issubdtype(first.dtype, jnp.inexact)
    if is_float_sum or combine not in _REDUCTIONS or len(first) <= _TERMS_PER_PASS:
        return reduce_in_passes(terms)
    reduce_with_xla = partial(_REDUCTIONS[combine], axes=(0,))  # Exact in any order.
    return lax.platform_dependent(terms, cpu=reduce_in_passes, default=reduce_with_xla)


def tree_reduce_in_stages[Terms](combine: Callable[[Terms, Terms], Terms], terms: Terms) -> Terms:
    """Apply `tree_reduce`, on a GPU with a kernel for each pass, which compiles faster."""
    if jax.default_backend() == "cpu":
        return tree_reduce(combine, terms)
    return _reduce_in_passes(combine, 0, terms, lax.optimization_barrier)


def _reduce_in_passes[Terms](
    combine: Callable[[Terms, Terms], Terms],
    neutral: float,
    terms: Terms,
    store: Callable[[Any], Any] = lambda leaves: leaves,
) -> Terms:
    tree: Any
    leaves, tree = jax.tree.flatten(terms)
    while len(leaves[0]) > 1:
        parts = zip(*(split_rows(x, neutral) for x in leaves), strict=True)
        leaves = jax.tree.leaves(
            combine_pairwise(combine, [tree.unflatten(part) for part in parts])
        )
        leaves = store(leaves)
    return tree.unflatten([lax.squeeze(x, [0]) for x in leaves])


def split_rows(terms: Array, neutral: float = 0, max_count: int = _TERMS_PER_PASS) -> list[Array]:
    """Split `terms` into at most `max_count` rows of equal length, padded with `neutral`."""
    length = len(terms)
    width = -(-length // max_count)
    if length > MIN_VECTOR_LENGTH and terms.ndim == 1:
        width += -width % MIN_VECTOR_LENGTH
    rows = [terms[first : first + width] for first in range(0, length - width + 1, width)]
    if length % width:  # Padding is slow to compile and to run, so overlap the rows and mask.
        is_new = np.arange(width) >= -length % width
        is_new = is_new.reshape(-1, *[1] * (terms.ndim - 1))
        rows.append(jnp.where(is_new, terms[-width:], np.array(neutral, terms.dtype)))
    return rows


def combine_pairwise[Terms](combine: Callable[[Terms, Terms], Terms], parts: list[Terms]) -> Terms:
    """Combine `parts` as a balanced binary tree."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return combine(combine_pairwise(combine, parts[:half]), combine_pairwise(combine, parts[half:]))


def sum_fixed_order(terms: Array) -> Array:
    """Return the sum of `terms` over the first axis."""
    return tree_reduce(lax.add, terms)


def sum_compensated(terms: Array) -> Array:
    """Return the sum of non-negative floats, rounded once, so that their order hardly matters."""
    bound = 2 * sum_fixed_order(terms)
    rounded = (terms + bound) - bound  # Multiples of one unit, whose sum is exact.
    return sum_fixed_order(rounded) + sum_fixed_order(terms - rounded)


def count_true(flags: Array) -> Array:
    """Return the number of true `flags` along the first axis."""
    return sum_fixed_order(flags.astype(jnp.int32))


def find_first_maximum(values: Array | Sequence[Array]) -> tuple[Array, Array]:
    """Return the index of the first maximum of a vector or a list of scalars, and its value."""
    if isinstance(values, Sequence):
        maximum = combine_pairwise(lax.max, list(values))
        indices = [jnp.where(x == maximum, np.int32(k), len(values)) for k, x in enumerate(values)]
        return combine_pairwise(lax.min, indices), maximum
    return lax.platform_dependent(
        values, cpu=_find_maximum_in_two_passes, default=_find_maximum_in_one_reduction
    )


def _find_maximum_in_one_reduction(values: Array) -> tuple[Array, Array]:
    def select_better(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        is_better = (left[1] > right[1]) | ((left[1] == right[1]) & (left[0] < right[0]))
        return jnp.where(is_better, left[0], right[0]), jnp.where(is_better, left[1], right[1])

    initial = np.int32(len(values) - 1), _get_lowest_value(values)
    return lax.reduce((lax.iota(np.int32, len(values)), values), initial, select_better, (0,))


def _find_maximum_in_two_passes(values: Array) -> tuple[Array, Array]:
    def reduce_terms(combine: Any, terms: Array, neutral: float) -> Array:
        if len(terms) > _MAX_UNSTAGED_LENGTH:
            return _reduce_in_passes(combine, neutral, terms, materialise)
        return tree_reduce(combine, terms, neutral=neutral)

    maximum, last = reduce_terms(lax.max, values, _get_lowest_value(values).item()), len(values) - 1
    indices = jnp.where(values == maximum, lax.iota(np.int32, len(values)), last)
    return reduce_terms(lax.min, indices, last), maximum


def _get_lowest_value(values: Array) -> np.ndarray:
    dtype = values.dtype
    return np.array(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)


def select_minimum(left: Array, right: Any) -> Array:
    """Return `jnp.minimum` of floats, without its slow handling of NaN."""
    return jnp.where(left < right, left, right)


def select_maximum(left: Array, right: Any) -> Array:
    return jnp.where(left > right, left, right)
