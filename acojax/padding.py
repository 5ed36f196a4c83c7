"""Padding to size buckets, so that instances of nearby sizes share a compiled program.

A padded array has its data first and then padding. A size that was a static int becomes a
`PaddedSize`. Shapes use it as before, and every other use reads it with `get_size`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import get_array_module

_MIN_STEP = 16  # The float32 lanes of an AVX-512 register.
_BUCKETS_PER_DOUBLING, _FINE_BUCKETS_PER_DOUBLING = 8, 32


class PaddedSize(int):
    """A capacity, which is its int value, together with the true `size`, an int32 scalar.

    In a `static` field of a `pytree`, the capacity is static and `size` is a leaf.
    """

    size: Any

    def __new__(cls, capacity: int, size: Any = None) -> Self:
        padded = super().__new__(cls, capacity)
        padded.size = size
        return padded


def get_size(size: int) -> Any:
    """Return the true size of a `PaddedSize`, which may be traced, or else the int `size`."""
    return size.size if isinstance(size, PaddedSize) else size


def add_to_size(size: int, increment: int) -> int:
    """Return `size + increment`, as a `PaddedSize` if `size` is one."""
    if isinstance(size, PaddedSize):
        return PaddedSize(size + increment, size.size + np.int32(increment))
    return size + increment


def pad_size(size: int, min_step: int = _MIN_STEP, is_fine: bool = False) -> PaddedSize:
    """Round `size` up to a multiple of `min_step`, or of a larger step that adds at most 1/8.

    With `is_fine` it adds at most 1/32, for code whose run time grows with the padding.
    """
    bucket_count = _FINE_BUCKETS_PER_DOUBLING if is_fine else _BUCKETS_PER_DOUBLING
    step = max(min_step, (1 << (size - 1).bit_length()) // (2 * bucket_count))
    return PaddedSize(size + -size % step, np.int32(size))


def pad_count(count: int) -> PaddedSize:
    """Round `count` up to a power of two, for an axis whose padding no loop visits."""
    return PaddedSize(1 << max(count - 1, 3).bit_length(), np.int32(count))


def pad_array(array: Any, shape: Sequence[int], fill_value: Any = 0) -> Any:
    """Extend the leading axes of `array` to `shape`. Only a tracer is padded by JAX."""
    widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=False)]
    widths += [(0, 0)] * (array.ndim - len(widths))
    xp = get_array_module(array)
    return xp.pad(array, widths, constant_values=fill_value)


def mask_padding(array: Array, sizes: Sequence[int], fill_value: Any = 0) -> Array:
    """Return `array` with `fill_value` in the padding of its leading axes, which have `sizes`."""
    for axis, size in enumerate(sizes):
        if isinstance(size, PaddedSize):
            is_data = lax.broadcasted_iota(np.int32, array.shape, axis) < size.size
            array = jnp.where(is_data, array, fill_value)
    return array


def scan_unpadded(function: Callable[..., Any], carry: Any, inputs: Any, length: int) -> Any:
    """Return `lax.scan(function, carry, inputs)`, but skip the padding, whose outputs are 0."""
    if not isinstance(length, PaddedSize):
        return lax.scan(function, carry, inputs)

    def get_inputs(index: Any) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), inputs)

    def apply_step(index: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, row = step(loop[0], get_inputs(index))
        write = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return carry, jax.tree.map(write, loop[1], row)

    step = jax.jit(function)  # So that it is traced once.
    _, row_types = step.eval_shape(carry, get_inputs(0))
    outputs = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), row_types)
    return lax.fori_loop(np.int32(0), length.size, apply_step, (carry, outputs))
