"""A user-defined fitness function of a bit string."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from acojax.backend.compat import is_traced, suspend_tracing
from acojax.backend.jaxpr_analysis import has_batch_dependent_rounding
from acojax.backend.jaxpr_rewriting import call_batch_invariant
from acojax.backend.precision import call_in_x64, split_into_digits
from acojax.backend.snapshot import find_output_range, is_64_bit, snapshot_function
from acojax.backend.value_ranges import get_index_range
from acojax.bits.functions.base import BitProblem
from acojax.engine.cost_problem import compute_tolerance
from acojax.engine.interfaces import beats, round_fitness
from acojax.engine.objective import get_rounding_scale
from acojax.limits import validate_bit_count
from acojax.pytrees import label, pytree, static
from acojax.validation import get_first_line


@pytree
class BitFunction(BitProblem):
    n: int = static()
    function: Partial
    optimum: Array | None
    name: str = label()
    is_batch_dependent: bool = static()
    """Whether it sums floats, so that under `vmap` its rounding would depend on the batch."""
    has_digits: bool = static()
    """Whether scores are the float32 digits of a 64-bit fitness, which keeps runs in 32 bits."""
    rounding_scale: Array | None = None
    """As in `compute_tolerance`, or None if the fitness is an integer."""

    @property
    def has_scalar_fallback(self) -> bool:  # type: ignore[override]
        return self.has_digits

    @property
    def requires_x64(self) -> bool:
        return is_64_bit(self.function) and not self.has_digits

    def score(self, candidate: Array) -> Array:
        evaluate: Callable[..., Array] = _evaluate
        if self.is_batch_dependent:
            evaluate = partial(call_batch_invariant, _evaluate)
        arguments = self.function, self.validate_bits(candidate)
        if self.has_digits:
            return call_in_x64(lambda *x: split_into_digits(evaluate(*x)), *arguments)
        return evaluate(*arguments)

    def add_noise(self, score: Array, noise: Array) -> Array:
        if not self.has_digits:
            return super().add_noise(score, noise)

        def add_in_float64(score: Array, noise: Array) -> Array:
            return split_into_digits(sum(jnp.unstack(score.astype(float)), noise.astype(float)))

        return call_in_x64(add_in_float64, score, noise)

    def value(self, score: Array) -> Array:
        rounded = super().value(score[0] if self.has_digits else score)
        if self.optimum is None:
            return rounded
        optimum = jnp.asarray(self.optimum).astype(jnp.float32)
        return round_fitness(rounded, optimum, self.is_optimal(score))

    def is_optimal(self, score: Array) -> Array:
        if self.optimum is None:
            return jnp.bool_(False)
        compare = partial(call_in_x64, _reaches_optimum) if self.has_digits else _reaches_optimum
        return compare(score, self.optimum, self.rounding_scale)


def bit_function(
    fitness: Callable[[Array], Any], n: int, *, optimum: Any = None, name: str = "custom"
) -> BitFunction:
    """Return the problem of maximising a JAX function of a bit string.

    Args:
        fitness: Maps an int32 vector [n] of zeros and ones to a real scalar. Arguments bound with
            `jax.tree_util.Partial` are traced, so new data needs no recompilation. Bind sizes with
            `functools.partial`.
        n: The number of bits.
        optimum: A run is solved once its fitness reaches this. By default runs end at `t_max`.
        name: The label in a sweep's `function` column.
    """
    n = validate_bit_count(n)
    if not callable(fitness):
        raise TypeError(f"fitness must be a function of a bit string, not {fitness!r}")
    input_type = jax.ShapeDtypeStruct((n,), jnp.int32)
    try:
        output_range = find_output_range(fitness, [input_type], [get_index_range(2)])
        function = snapshot_function(fitness, input_type, widen=output_range is None)
        with jax.enable_x64(is_64_bit(function)):
            jaxpr, output = jax.make_jaxpr(_evaluate, return_shape=True)(function, input_type)
    except (IndexError, TypeError, ValueError) as error:
        raise TypeError(
            f"fitness must be a JAX function from {n} bits to a number: {get_first_line(error)}"
        ) from error
    if output.shape or output.dtype.kind == "c":
        raise ValueError(
            f"fitness must return one real number, not {output.dtype} of shape {output.shape}"
        )
    has_digits = output_range is None and not jax.enable_x64.value
    scale = None if output.dtype.kind in "iu" else get_rounding_scale(function, output_range, n)
    with jax.enable_x64(is_64_bit(function)):
        optimum = None if optimum is None else _convert_optimum(optimum, output.dtype)
    is_batch_dependent = has_batch_dependent_rounding(jaxpr)
    return BitFunction(n, function, optimum, str(name), is_batch_dependent, has_digits, scale)


def _reaches_optimum(score: Array, optimum: Any, rounding_scale: Any) -> Array:
    threshold = optimum = jnp.asarray(optimum)
    if rounding_scale is not None:
        threshold -= compute_tolerance(optimum, rounding_scale, optimum.dtype == np.float64)
    threshold = split_into_digits(threshold) if score.ndim else threshold
    return beats(score, threshold, strict=False)


def _evaluate(function: Callable[..., Any], bits: Array) -> Array:
    value = jnp.asarray(function(bits))
    if value.dtype == np.uint64:
        return value.astype(np.int64)
    return value.astype(jnp.int32 if value.dtype == bool else value.dtype)


def _convert_optimum(optimum: Any, dtype: np.dtype) -> Array:
    """Convert `optimum` to the fitness's `dtype`, so that large integers compare exactly."""
    is_integer = dtype.kind in "iu"
    if is_traced(optimum) and not optimum.shape:
        return (jnp.ceil(optimum) if is_integer else optimum).astype(dtype)
    limits = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
    number = None if np.ndim(optimum) else np.asarray(optimum).item()
    if not (isinstance(number, int | float) and float(limits.min) <= number <= float(limits.max)):
        raise ValueError(f"optimum must be one finite number that fits {dtype}, not {optimum!r}")
    with suspend_tracing():
        return jnp.asarray(np.array(math.ceil(number) if is_integer else number, dtype))
