"""Analysis of the jaxprs of user-defined code: whether it can be fused, and how much work it is."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from acojax.backend.compat import is_traced
from acojax.backend.primitives import FUSED_FUNCTION_NAME

_MIN_LIBRARY_CALL_SIZE = 4096  # From this many elements, XLA calls a library to sum or multiply.
_ASSUMED_LOOP_LENGTH = 20
_MIN_SPLIT_BYTES = 2**18  # With an operand of this size, XLA's cost model has work for two threads.

ELEMENTWISE = {
    *("abs", "add", "add_any", "div", "max", "min", "mul", "neg", "rem", "sign", "square", "sub"),
    *("ceil", "clamp", "floor", "round", "integer_pow", "pow", "rsqrt", "sqrt"),
    *("cos", "exp", "exp2", "expm1", "log", "log1p", "logistic", "sin", "tanh", "erf", "erf_inv"),
    *("eq", "ge", "gt", "le", "lt", "ne", "is_finite", "select_n", "and", "not", "or", "xor"),
    *("clz", "population_count", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("bitcast_convert_type", "convert_element_type", "copy", "stop_gradient"),
}
DATA_MOVEMENT = {
    *("broadcast_in_dim", "concatenate", "iota", "pad", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "tile", "transpose", "unstack"),
    *("dynamic_slice", "dynamic_update_slice", "gather"),
}
_CONTROL = {"cond", "custom_jvp_call", "jit", "optimization_barrier", "platform_index"}
_CONTROL |= {"custom_vmap_call", "scan", "while", "x64_call"}
_RANDOM = {f"random_{x}" for x in ("bits", "fold_in", "seed", "split", "unwrap", "wrap")}
REDUCTIONS = {
    *("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"),
    *("argmax", "argmin", "cummax", "cummin", "cumprod", "cumsum", "dot_general", "reduce_xor"),
}
_FUSIBLE = ELEMENTWISE | DATA_MOVEMENT | _CONTROL | _RANDOM | REDUCTIONS


def is_fusible_jaxpr(closed: ClosedJaxpr) -> bool:
    """Return whether `compile_fused` can compile `closed`. If it cannot, XLA aborts the process."""
    boundary_avals: list[Any] = [*closed.in_avals, *closed.out_avals]
    if not all(x.size for x in boundary_avals):  # An empty array would be an unused argument.
        return False
    return _has_no_traced_constants(closed) and all(
        map(_is_fusible_equation, iterate_equations(closed.jaxpr))
    )


def may_lose_fusion(jaxpr: Jaxpr) -> bool:
    """Return whether a fused function has an operation that XLA would split among CPU threads.

    XLA then runs that function operation by operation. It applies its threshold after merging
    operations, so this is an estimate.
    """
    calls = [x for x in iterate_equations(jaxpr) if x.params.get("name") == FUSED_FUNCTION_NAME]
    return any(
        equation.primitive.name in ELEMENTWISE and _count_result_bytes(equation) >= _MIN_SPLIT_BYTES
        for call in calls
        for equation in iterate_equations(call.params["jaxpr"].jaxpr)
    )


def has_batch_dependent_rounding(closed: ClosedJaxpr) -> bool:
    """Return whether `vmap` changes its order of float operations, and a rewrite can prevent it."""
    return _has_no_traced_constants(closed) and any(
        map(_get_reduced_floats, iterate_equations(closed.jaxpr))
    )


def count_element_operations(jaxpr: Jaxpr) -> int:
    """Estimate the number of scalar operations in `jaxpr`."""

    def count_equation(equation: JaxprEqn) -> int:
        name, inner = equation.primitive.name, _get_inner_jaxprs(equation)
        if inner:
            repetitions = equation.params.get(
                "length", _ASSUMED_LOOP_LENGTH if name == "while" else 1
            )
            return repetitions * sum(map(count_element_operations, inner))
        arrays: list[Any] = [*equation.outvars, *(equation.invars if name in REDUCTIONS else [])]
        return max((x.aval.size for x in arrays), default=0)

    return sum(map(count_equation, jaxpr.eqns))


def uses_argument(closed: ClosedJaxpr) -> bool:
    """Return whether the result of `closed` may depend on its last argument."""
    dependent_ids = {id(closed.jaxpr.invars[-1])}
    for equation in closed.jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
    return not dependent_ids.isdisjoint(map(id, closed.jaxpr.outvars))


def _count_result_bytes(equation: JaxprEqn) -> int:
    result: Any = equation.outvars[0].aval
    return result.size * result.dtype.itemsize


def _has_no_traced_constants(closed: ClosedJaxpr) -> bool:
    """A custom `vmap` rule cannot batch a tracer that a function closes over."""
    return not any(map(is_traced, closed.consts))


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr`, including nested ones."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _get_inner_jaxprs(equation):
            yield from iterate_equations(inner)


def _get_inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """Return the jaxprs inside `equation` that a CPU may execute."""
    inner = list(jaxprs_in_params(equation.params))
    platforms = equation.params.get("branches_platforms") or ()
    return [inner[index] for index, names in enumerate(platforms) if names == ("cpu",)] or inner


def _is_fusible_equation(equation: JaxprEqn) -> bool:
    if equation.primitive.name.startswith("scatter"):
        index: Any = equation.invars[1].aval
        return index.ndim == 1  # XLA turns a scatter to a single index into a store.
    floats = _get_reduced_floats(equation)
    multiplies_matrices = sum(x.ndim > 1 for x in floats) > 1
    needs_library = multiplies_matrices or any(x.size >= _MIN_LIBRARY_CALL_SIZE for x in floats)
    return equation.primitive.name in _FUSIBLE and not needs_library


def _get_reduced_floats(equation: JaxprEqn) -> list[Any]:
    if equation.primitive.name not in REDUCTIONS:
        return []
    operands: list[Any] = [x.aval for x in equation.invars]
    return operands if any(jnp.issubdtype(x.dtype, jnp.inexact) for x in operands) else []
