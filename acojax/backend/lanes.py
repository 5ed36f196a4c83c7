"""`map_lanes`: a `vmap` that keeps the batch as the last axis of every intermediate array.

`jax.vmap` moves the batch to the front, so XLA:CPU vectorises along each element's own last axis,
which may be short or absent. With the batch last, every loop runs over full SIMD registers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from acojax.backend.fusion import materialise_shared_values
from acojax.backend.widening import interpret_jaxpr

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}
# `jax.vmap` moves the batch of these to the front if their operands differ in shape.
_ELEMENTWISE = {"add", "sub", "mul", "div", "rem", "max", "min", "and", "or", "xor", "select_n"}
_ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge"}
_ELEMENTWISE |= {"shift_left", "shift_right_logical", "shift_right_arithmetic"}


def map_lanes[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Return `jax.vmap(function, in_axes=-1, out_axes=-1)(*args)`, for a fused CPU loop."""
    leaves = jax.tree.leaves(args)
    lane_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), args)
    jaxpr, result_types = jax.make_jaxpr(function, return_shape=True)(*lane_types)

    def evaluate(*leaves: Array) -> list[Array]:
        results = zip(_evaluate_jaxpr(jaxpr, leaves), jaxpr.out_avals, strict=True)
        return [_broadcast(x, aval, (*aval.shape, leaves[0].shape[-1])) for x, aval in results]

    results = materialise_shared_values(evaluate, *leaves)
    return jax.tree.unflatten(jax.tree.structure(result_types), results)


def _evaluate_jaxpr(closed_jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """A value has lanes if it has one more axis than its variable. Otherwise all lanes share it."""

    def compute_results(equation: Any, operands: list[Any]) -> list[Any]:
        results = _evaluate_equation(equation, operands)
        return results if equation.primitive.multiple_results else [results]

    return interpret_jaxpr(closed_jaxpr, arguments, compute_results)


def _evaluate_equation(equation: Any, operands: list[Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    bind, avals = partial(equation.primitive.bind, **params), [x.aval for x in equation.invars]
    axes = [
        -1 if jnp.ndim(x) > aval.ndim else None for x, aval in zip(operands, avals, strict=True)
    ]
    if name in _CALLS:
        return _evaluate_jaxpr(params[_CALLS[name]], operands)
    if not any(axes):
        return bind(*operands)
    lane_count = operands[axes.index(-1)].shape[-1]
    shape = *equation.outvars[0].aval.shape, lane_count
    match name:
        case "cond" if params.get("branches_platforms"):
            return _evaluate_cpu_branch(operands[1:], **params)
        case "cond":
            return _select_branch(equation, operands, lane_count)
        case "broadcast_in_dim":
            dimensions = *params["broadcast_dimensions"], len(shape) - 1
            return lax.broadcast_in_dim(operands[0], shape, dimensions)
        case "reshape" if params["dimensions"] is None:
            return operands[0].reshape(shape)
        case "concatenate" | "squeeze" | "stack":
            pairs = zip(operands, avals, strict=True)
            return bind(*(_broadcast(x, aval, (*aval.shape, lane_count)) for x, aval in pairs))
        case _ if name in _ELEMENTWISE:
            return bind(*map(partial(_broadcast, shape=shape), operands, avals))
    return jax.vmap(bind, axes, -1)(*operands)


def _evaluate_cpu_branch(operands: list[Any], branches: Any, branches_platforms: Any) -> list[Any]:
    """Evaluate a `lax.platform_dependent`. A `materialise` becomes a barrier."""
    default = branches[branches_platforms.index(None)]
    if [equation.primitive.name for equation in default.eqns] == ["optimization_barrier"]:
        # It may decide whether a product is rounded, so it is kept for floats.
        return [lax.optimization_barrier(x) if x.dtype.kind == "f" else x for x in operands]
    return _evaluate_jaxpr(branches[branches_platforms.index(("cpu",))], operands)


def _select_branch(equation: Any, operands: list[Any], lane_count: int) -> list[Array]:
    """Evaluate every branch of a `lax.cond`, and select each lane's results."""
    branches = [_evaluate_jaxpr(branch, operands[1:]) for branch in equation.params["branches"]]
    results = []
    for variable, *cases in zip(equation.outvars, *branches, strict=True):
        shape = *variable.aval.shape, lane_count
        index = jnp.broadcast_to(operands[0], shape)
        results.append(lax.select_n(index, *(_broadcast(x, variable.aval, shape) for x in cases)))
    return results


def _broadcast(value: Any, aval: Any, shape: tuple[int, ...]) -> Array:
    """Broadcast the `value` of a variable of type `aval` to `shape`, which ends in the lanes."""
    value = jnp.asarray(value, aval.dtype)
    if value.ndim > aval.ndim:
        return jnp.broadcast_to(value, shape)
    return lax.broadcast_in_dim(value, shape, range(value.ndim))
