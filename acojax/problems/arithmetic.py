"""Exact arithmetic for the built-in problems.

- Sums and feasibility checks, with which a host instance evaluates a solution.
- `Units`: amounts as integers, which the search adds and compares with limits without rounding.
- `WideArray`: 64-bit tables in a pytree. The `decode_*` functions also accept ordinary arrays.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_block, get_item
from acojax.padding import pad_array
from acojax.pytrees import pytree, static

# Relative, so that 0.1 + 0.2 fits into 0.3. The absolute tolerance is below 1 up to 1e15.
LIMIT_TOLERANCE = 2.0**-50
MAX_INT32_UNITS = 735_134_400  # Below 2^30, so that two amounts add up without overflow.
_MAX_INT64_UNITS = 2**57
_SCALES = np.r_[10.0 ** np.arange(10), 60, 1440, 3600]  # Decimals, and times in hours or days.
_DECIMAL_ERROR = 3 * 2.0**-53  # Relative error of a scaled decimal fraction in float64.


def is_integral(values: np.ndarray) -> bool:
    return bool(((abs(values) < 2**53) & (values == np.floor(values))).all())


def sum_exactly(values: np.ndarray) -> float:
    """Return the sum of a vector: an int if its entries are integers, else correctly rounded."""
    if is_integral(values):
        return sum(values.astype(np.int64).tolist())
    return math.fsum(values.tolist())


def is_within_limit(amount: float, limit: float) -> bool:
    """Compare a result of `sum_exactly` with `limit`. Integers have no tolerance."""
    is_exact = isinstance(amount, int) and limit % 1 == 0
    return bool(amount <= (limit if is_exact else limit * (1 + LIMIT_TOLERANCE)))


def bound_sum_error(value: Any, term_count: int, xp: Any = np) -> Any:
    """Return a bound on the rounding error of a float64 sum `value`.

    While float64 represents every integer, the bound is below 1, so integers compare exactly.
    """
    tolerance = abs(value) * (LIMIT_TOLERANCE + term_count * 2.0**-53)
    return xp.where(abs(value) < 2.0**54, xp.minimum(tolerance, 0.5), tolerance)


def find_missing_arc(matrix: np.ndarray, path: np.ndarray, item_name: str) -> str | None:
    """Describe the first arc along `path` whose entry in `matrix` is infinite, if any."""
    if not (is_missing := np.isinf(matrix[path[:-1], path[1:]])).any():
        return None
    index = is_missing.argmax()
    return f"there is no arc from {item_name} {path[index]} to {item_name} {path[index + 1]}"


def to_host_array(values: Any) -> np.ndarray:
    """Return `np.asarray(values)`, or for a ragged list a 0-d object array that checks reject."""
    try:
        return np.asarray(values)
    except ValueError:
        return np.asarray(None)


def find_index_violation(values: Any, n: int, item_name: str, is_complete: bool) -> str | None:
    """Describe why `values` are not distinct indices below `n`, all of them if `is_complete`."""
    indices = to_host_array(values)
    if indices.ndim != 1 or indices.dtype.kind not in "iuf":
        return f"expected a list of {item_name} indices, from 0"
    if not (is_valid := np.isin(indices, np.arange(n))).all():
        return f"there is no {item_name} {indices[is_valid.argmin()]}: expected 0 to {n - 1}"
    counts = np.bincount(indices.astype(int), minlength=n)
    if counts.max() > 1:
        return f"{item_name} {counts.argmax()} appears more than once"
    if is_complete and not counts.all():
        return f"{item_name} {counts.argmin()} is missing"
    return None


class Units(NamedTuple):
    """A fixed-point format: an amount x is the integer `x * scale` of type `dtype`."""

    scale: float
    dtype: Any

    @staticmethod
    def from_amounts(
        amounts: np.ndarray, max_amount: float, max_int32_units: float = MAX_INT32_UNITS
    ) -> "Units":
        """Return int32 units if the amounts up to `max_amount` are exact in them, or else int64."""
        amounts, max_amount = amounts[amounts <= max_amount], float(max_amount)
        if scale := find_decimal_scale(amounts, max_int32_units / max_amount if max_amount else 1):
            return Units(scale, np.int32)
        exponent = math.floor(math.log2(_MAX_INT64_UNITS) - math.log2(max_amount))
        return Units(find_decimal_scale(amounts, 2**53 / max_amount) or 2.0**exponent, np.int64)

    def convert_amounts(self, amounts: Any) -> Any:
        """Round to the nearest unit, but not to 0. Cap huge amounts at a value above any limit."""
        cap = MAX_INT32_UNITS + 1 if self.dtype == np.int32 else 2 * _MAX_INT64_UNITS
        scaled = np.minimum(amounts * self.scale, cap)
        return np.maximum(np.rint(scaled), scaled > 0).astype(self.dtype)

    def convert_limit(self, limit: float) -> Any:
        """Round down after adding 3/4 of `LIMIT_TOLERANCE`. The rest covers rounded amounts."""
        fraction, integer = math.modf(limit * self.scale)
        tolerance = 0.75 * LIMIT_TOLERANCE * limit * self.scale
        return self.dtype(int(integer) + int(fraction + tolerance))


def find_decimal_scale(amounts: np.ndarray, max_scale: float) -> float | None:
    """Return the first decimal or sexagesimal scale up to `max_scale` with integer `amounts`."""
    for scale in _SCALES[max_scale >= _SCALES]:
        scaled = abs(amounts) * scale
        if (abs(scaled - np.rint(scaled)) <= scaled * _DECIMAL_ERROR).all():
            return scale
    return None


@pytree
class WideArray:
    """A float64 or int64 array, stored as uint32 and decoded only where it is read.

    With x64 off, JAX would truncate a 64-bit leaf in `jit`, `device_put` and unpickling.
    """

    words: Any  # [..., 2]: the low and the high 32 bits of each entry.
    dtype_name: str = static()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.dtype_name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]

    @property
    def size(self) -> int:
        return self.words.size // 2

    def __len__(self) -> int:
        return self.shape[0]

    def ravel(self) -> "WideArray":
        return WideArray(self.words.reshape(-1, 2), self.dtype_name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.ascontiguousarray(self.words, "<u4").view(self.dtype.newbyteorder("<"))
        return np.array(values[..., 0], dtype, copy=copy)


def is_wide(table: Any) -> bool:
    return isinstance(table, WideArray)


def encode_table(values: Any, dtype: Any = None) -> Any:
    """Return host `values` in `dtype` as a pytree field: a `WideArray` if that has 64 bits."""
    values = np.asarray(values, dtype, order="C")
    if values.itemsize < 8:
        return values[()]
    little_endian = values.astype(values.dtype.newbyteorder("<"), copy=False)
    return WideArray(little_endian[..., None].view("<u4"), values.dtype.name)


def encode_traced_table(values: Array) -> Any:
    """Return the equivalent of `encode_table` for a traced array."""
    if values.dtype.itemsize < 8:
        return values
    bits = lax.bitcast_convert_type(values, np.uint64)
    words = [word.astype(np.uint32) for word in (bits, bits >> 32)]
    return WideArray(jnp.stack(words, axis=-1), values.dtype.name)


def pad_table(table: Any, shape: tuple[int, ...], flat_shape: tuple[int, ...] = ()) -> Any:
    """Apply `pad_array` with zeros to an array or a `WideArray`, or return None for None.

    A `table` that is a flattened matrix stays flat, and `flat_shape` is that matrix's shape.
    """

    def pad_leaf(leaf: Any) -> Any:
        if not flat_shape:
            return pad_array(leaf, shape)
        matrix = leaf.reshape(*flat_shape, *leaf.shape[1:])
        return pad_array(matrix, shape).reshape(-1, *leaf.shape[1:])

    return jax.tree.map(pad_leaf, table)


def decode_tables(tree: Any) -> Any:
    """Return `tree` with a JAX array for each `WideArray`. It reads every entry."""

    def decode_table(table: Any) -> Any:
        if not is_wide(table):
            return table
        low, high = (jnp.asarray(table.words)[..., index].astype(np.uint64) for index in (0, 1))
        return lax.bitcast_convert_type(high << 32 | low, table.dtype)

    return jax.tree.map(decode_table, tree, is_leaf=is_wide)


def decode_item(table: Any, index: Any) -> Array:
    return decode_tables(jax.tree.map(lambda leaf: get_item(leaf, index), table))


def decode_items(table: Any, indices: Array) -> Array:
    return decode_tables(jax.tree.map(lambda leaf: gather(leaf, indices), table))


def decode_block(table: Any, block: Array, size: int) -> Array:
    return decode_tables(jax.tree.map(lambda leaf: get_block(leaf, block, size), table))
