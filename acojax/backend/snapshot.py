"""Snapshots of user-defined functions: their traced code and the data that they read now.

JAX caches programs by a function's identity. But a function may read a global that has since
changed, which would give stale results, or be a new lambda each time, which would recompile.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal
from jax.tree_util import Partial

from acojax.backend.jaxpr_analysis import iterate_equations
from acojax.backend.precision import pin_64_bit_leaves
from acojax.backend.primitives import use_full_precision
from acojax.backend.value_ranges import MAX_EXACT_FLOAT32, ValueRange, find_32_bit_range
from acojax.backend.widening import evaluate_widened, trace_without_truncation
from acojax.pytrees import is_key, unwrap_key
from acojax.validation import get_first_line, warn_caller


@dataclass(frozen=True)
class TracedCode:
    """The static part of a snapshot. Two are equal if their code is."""

    digest: str
    is_64_bit: bool = field(repr=False)
    derivative_digest: str = field(repr=False)
    """Covers the rules of `jax.custom_jvp` and `jax.custom_vjp`, which `digest` omits."""
    trace: Callable[[], ClosedJaxpr] = field(compare=False, repr=False)
    """Traces the source again, for a copy from `pickle`, which cannot hold a jaxpr."""
    jaxpr: Any = field(compare=False, repr=False)

    def __call__(self, bound: list[Any], captured: list[Any], *args: Array) -> Array:
        if self.jaxpr is not None:
            return _evaluate_jaxpr(self.jaxpr, captured, *bound, *args)
        closed = self.trace()
        return _evaluate_jaxpr(closed.jaxpr, closed.consts, *bound, *args)

    @property
    def is_self_contained(self) -> bool:
        """Whether the digests cover all of its code: no callback, batching rule or new trace."""
        return self.jaxpr is not None and not any(
            "callback" in x.primitive.name or x.primitive.name == "custom_vmap_call"
            for x in iterate_equations(self.jaxpr)
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, jaxpr=None))


def snapshot_function(
    function: Callable[..., Any], *argument_types: jax.ShapeDtypeStruct, widen: bool = False
) -> Partial:
    """Return a snapshot of `function` that equals, as a pytree, any other with the same code.

    Its leaves are the data that is bound with `Partial`, and copies of the arrays that it reads.
    With `widen` it computes in 64 bits, and may be called in 64-bit mode only.
    """
    call, bound = _unbind_data(function)
    is_x64 = jax.enable_x64.value
    with jax.enable_x64(is_x64 or widen):
        types = jax.eval_shape(lambda *x: x, bound, *argument_types)
        trace = partial(_trace, call, types, is_x64, widen)
        closed = trace()
        jaxpr = closed.jaxpr
        captured = [x if isinstance(x, Array) else np.array(x) for x in closed.consts]
        types = jax.eval_shape(lambda *x: x, captured, *bound, *argument_types)
        text = jax.jit(lambda *x: _evaluate_jaxpr(jaxpr, *x)).lower(*types).as_text() + str(jaxpr)
        derivative_digest = _compute_derivative_digest(jaxpr, types)
    digest = hashlib.sha256(b"".join([text.encode(), *_iterate_constants(jaxpr)])).hexdigest()
    code = TracedCode(digest, is_x64 or widen, derivative_digest, trace, jaxpr)
    result = Partial(code, bound, captured)
    return pin_64_bit_leaves(result) if widen else result


def find_output_range(
    function: Callable[..., Any], argument_types: Sequence[Any], ranges: Sequence[ValueRange | None]
) -> ValueRange | None:
    """Return the range of its result for arguments within `ranges`, or None if it needs 64 bits."""
    call, bound = _unbind_data(function)
    errors: list[Exception] = []
    jaxpr = trace_without_truncation(call, bound, *argument_types, on_error=errors.append)
    output_range = find_32_bit_range(jaxpr, [*bound, *ranges])
    if errors and (output_range is None or output_range.magnitude > MAX_EXACT_FLOAT32):
        warn_caller(
            "the NumPy arrays that this function reads are truncated to 32 bits, because it fails "
            "within jax.enable_x64(); start a loop's carry from a Python number, such as 0 or 0.0: "
            + get_first_line(errors[0])
        )
    return output_range


def is_64_bit(function: Any) -> bool:
    """Return whether the snapshot `function` must be called in 64-bit mode."""
    return function is not None and function.func.is_64_bit


def _unbind_data(function: Callable[..., Any]) -> tuple[Callable[..., Array], list[Any]]:
    """Return `function` with a list of its `Partial` data as first argument, and that list."""
    source: Any
    bound, source = jax.tree.flatten(
        function if isinstance(function, Partial) else Partial(function)
    )
    return partial(_call_with_data, source), bound


def _call_with_data(source: Any, data: list[Any], *args: Any) -> Array:
    return jnp.asarray(source.unflatten(data)(*args))


def _trace(call: Callable[..., Array], types: Any, is_x64: bool, widen: bool) -> ClosedJaxpr:
    with jax.enable_x64(is_x64), use_full_precision():
        if not widen:
            return jax.make_jaxpr(lambda *x: call(*x))(*types)
        jaxpr = trace_without_truncation(call, *types)
    with jax.enable_x64():
        return jax.make_jaxpr(lambda data, *x: evaluate_widened(jaxpr, *data, *x)[0])(*types)


def _compute_derivative_digest(jaxpr: Any, types: Sequence[Any]) -> str:
    """Hash the gradient for the last argument, if it exists and `jaxpr` has a custom rule."""
    names = {equation.primitive.name for equation in iterate_equations(jaxpr)}
    if names & {"custom_jvp_call", "custom_vjp_call"}:
        gradient = jax.grad(lambda *x: _evaluate_jaxpr(jaxpr, *x).sum(), len(types) - 1)
        with suppress(Exception):  # A program that needs the gradient reports the error.
            return hashlib.sha256(jax.jit(gradient).lower(*types).as_text().encode()).hexdigest()
    return ""


def _iterate_constants(jaxpr: Any) -> Iterator[bytes]:
    """Yield the arrays that JAX embeds in `jaxpr`. Its text omits the large ones."""
    for equation in iterate_equations(jaxpr):
        values = [x.val for x in equation.invars if isinstance(x, Literal)]
        values += [x for inner in equation.params.values() for x in getattr(inner, "consts", ())]
        yield from (np.asarray(unwrap_key(x)).tobytes() for x in values)


def _evaluate_jaxpr(jaxpr: Any, captured: list[Any], *args: Any) -> Array:
    def convert_argument(x: Any, variable: Any) -> Any:
        return x if is_key(x) else lax.convert_element_type(x, variable.aval.dtype)

    return jax.core.eval_jaxpr(jaxpr, captured, *map(convert_argument, args, jaxpr.invars))[0]
