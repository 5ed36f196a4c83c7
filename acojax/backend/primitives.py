"""Control flow and indexing that XLA:CPU compiles into one function and executes in place.

Most algorithms have two implementations around the same rules, selected by a flag `sequential`:
loops for one CPU core, which `compile_fused` compiles, and vectorised code for `vmap` and GPUs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from acojax.backend.compat import mark_call_as_fused
from acojax.padding import scan_unpadded
from acojax.pytrees import unwrap_key

FUSED_FUNCTION_NAME = "call_and_use_arguments"  # In a jaxpr.
_MIN_ISOLATED_SIZE = 2**15  # Elements.


def compile_fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` such that XLA:CPU compiles all of it, loops included, as one function.

    Otherwise XLA dispatches a large loop body operation by operation. It aborts the process on
    scatters, sorts and library calls in such a function, so check user-defined code with
    `is_fusible_jaxpr` first.
    """

    def call_and_use_arguments(*args: Any) -> tuple[Any, Any]:
        # XLA can abort the process if a fused function has an argument that it does not use.
        first_elements = [
            unwrap_key(x).ravel()[0].real.astype(jnp.float32) for x in jax.tree.leaves(args)
        ]
        return function(*args), sum(first_elements)

    def call(*args: Any) -> Any:
        # A constant would be folded into the function, and leave its argument unused.
        results = jax.jit(call_and_use_arguments)(*lax.optimization_barrier(args))
        results = mark_call_as_fused(results)
        return lax.optimization_barrier(results)[0]

    return call


def use_full_precision() -> AbstractContextManager[Any]:
    """Return a context that traces matrix products in float32 rather than a GPU's default TF32.

    A `jax_default_matmul_precision` that the user has set stays in force. A CPU is left alone:
    it has only float32, and asking for that makes its products several times slower.
    """
    if jax.default_backend() == "cpu":
        return nullcontext()
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def call_by_platform(
    sequential: Callable[..., Any], batched: Callable[..., Any], *args: Any
) -> Any:
    """Return `batched(*args)` or, on a CPU, the fused `sequential(*args)`, which `vmap` loops."""
    return lax.platform_dependent(
        *args, cpu=sequential_vmap(compile_fused(sequential)), default=batched
    )


def materialise[State](values: State) -> State:
    """Store `values` in memory, so that XLA does not recompute them for each use."""

    def pass_through_loop(values: State) -> State:
        # XLA may drop a plain barrier before it fuses for the CPU, but cannot fuse into a loop.
        double = partial(jax.tree.map, lambda x: x + x)
        return update_in_place_if(lax.optimization_barrier(False), double, values)

    return lax.platform_dependent(values, cpu=pass_through_loop, default=lax.optimization_barrier)


def update_in_place_if[State](
    condition: Array, update: Callable[[State], State], state: State
) -> State:
    """Return `update(state)` if `condition`, as a loop, since `lax.cond` would copy `state`."""

    def run_once(loop: Any) -> Any:
        # Without a literal False, XLA hoists invariant code out of `update` and always runs it.
        return False, update(loop[1])

    return lax.while_loop(lambda loop: loop[0], run_once, (condition, state))[1]


def update_if_by_platform[State](
    condition: Array, update: Callable[[State], State], state: State
) -> State:
    """Use `update_in_place_if` on a CPU, and select on a GPU, where a loop waits for the host."""

    def build_branch(sequential: bool) -> Callable[[Array, State], State]:
        return lambda condition, state: update_if(condition, update, state, sequential)

    return lax.platform_dependent(
        condition, state, cpu=build_branch(True), default=build_branch(False)
    )


def update_if[State](
    condition: Array, update: Callable[[State], State], state: State, sequential: bool
) -> State:
    """Return `update(state)` if `condition`: in place if `sequential`, and else by selection.

    `vmap` would turn a `lax.cond` into a selection too, but copy all that it reads for each batch
    element.
    """
    if sequential:
        return update_in_place_if(condition, update, state)
    return jax.tree.map(partial(jnp.where, condition), update(state), state)


def materialise_on_cpu[State](values: State) -> State:
    """Apply `materialise` on a CPU only, for values that a GPU recomputes faster than it loads."""
    return lax.platform_dependent(values, cpu=materialise, default=lambda values: values)


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return `flag` or, under `vmap`, whether it is true for any batch element.

    As a loop condition it keeps all elements iterating, which saves copying the finished ones'
    state.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_batch_flags(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False


def map_rows(
    function: Callable[..., Any], inputs: tuple[Any, ...], sequential: bool, row_count: int = 0
) -> Any:
    """Apply `function` to each row of `inputs`: in a loop if `sequential`, and else with `vmap`.

    If `row_count` is a `PaddedSize`, the loop skips the padding.
    """
    if sequential:
        return scan_unpadded(lambda _, row: (None, function(*row)), None, inputs, row_count)[1]
    return jax.vmap(function)(*inputs)


def depend_on(result: Array, condition: Array) -> Array:
    """Return `condition`, with a data dependency on `result`.

    Unless XLA can see that a write follows the reads of an array, it copies the array.
    """
    return condition | (result.ravel()[0].astype(jnp.float32) < -jnp.inf)


def get_item(array: Array, index: Any) -> Array:
    """Return `array[index]` for a non-negative scalar `index`, in a fusible operation."""
    return get_block(array, index, 1)[0]


def get_element(table: Array, row: Array, column: Any) -> Array:
    """Return `table[row, column]` without copying the row, or `table[row]` if `column` is None."""
    if column is None:
        return get_item(table, row)
    return lax.dynamic_slice(table, (row, column), (1, 1), allow_negative_indices=False)[0, 0]


def get_block(array: Array, block_index: Array, size: int) -> Array:
    """Return `array[block_index * size : (block_index + 1) * size]`."""
    read = partial(lax.dynamic_slice_in_dim, slice_size=size, allow_negative_indices=False)
    return isolate_read(lambda: read(array, block_index * size), array)


def gather(array: Array, indices: Array) -> Array:
    """Return `array[indices]`, with `indices` clamped to the valid range."""
    if not jnp.ndim(indices):
        return get_item(array, indices)
    return isolate_read(lambda: jnp.take(array, indices, axis=0, mode="clip"), array)


def set_item(array: Array, index: Any, value: Any) -> Array:
    """Return `array.at[index].set(value)` for a scalar `index` >= 0, in a fusible operation."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def isolate_read(read: Callable[[], Array], array: Array) -> Array:
    """Return `read()`, in a branch of its own if the `array` that it reads is large.

    On a client with several threads, XLA does not fuse a loop that may use two large arrays at
    once.
    """
    if array.size < _MIN_ISOLATED_SIZE:
        return read()

    def read_in_branch() -> Array:
        return lax.cond(lax.optimization_barrier(True), read, lambda: read() + read())

    return lax.platform_dependent(cpu=read_in_branch, default=read)
