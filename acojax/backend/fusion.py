"""Choosing the intermediate values of straight-line code that XLA:CPU must store.

XLA compiles one loop for each stored array, and repeats in it all the cheap operations that lead
to that array. So a value that several loops use is computed in each, and a value that is broadcast
is computed once for every element of the broadcast.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from acojax.backend.primitives import materialise
from acojax.backend.widening import interpret_jaxpr

_BARRIER = "optimization_barrier"
_REARRANGEMENTS = {"broadcast_in_dim", "pad", "reshape", "rev", "slice", "squeeze", "unstack"}
_MIN_OPERATIONS = 10  # For each element. Fewer are cheaper to repeat than to store.


def materialise_shared_values(function: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Return `function(*args)`, with `materialise` at its barriers and costly shared values."""
    closed_jaxpr = jax.make_jaxpr(function)(*args)
    shared, broadcast = _find_shared_variables(closed_jaxpr.jaxpr)
    unstored: dict[Any, set[Any]] = defaultdict(set)  # What a use of each variable would recompute.

    def evaluate_equation(equation: Any, operands: list[Any]) -> list[Any]:
        primitive, first = equation.primitive, equation.outvars[0]
        results = primitive.bind(*operands, **equation.params)
        results = results if primitive.multiple_results else [results]
        operations = set().union(*(unstored[x] for x in _select_variables(equation.invars)))
        operations |= set() if primitive.name in _REARRANGEMENTS else {first}
        cost = sum(x.aval.size for x in operations) / first.aval.size
        is_costly = cost >= _MIN_OPERATIONS or first in broadcast
        if primitive.name == _BARRIER or (first in shared and is_costly):
            results, operations = [*map(_materialise_words, results)], set()
        unstored.update(dict.fromkeys(equation.outvars, operations))
        return results

    return interpret_jaxpr(closed_jaxpr, args, evaluate_equation)


def _find_shared_variables(jaxpr: Any) -> tuple[set[Any], set[Any]]:
    """Return the computed variables that several loops would use, and those that are broadcast."""
    loops: dict[Any, set[Any]] = defaultdict(set)  # Each loop is named by the variable it stores.
    shared, broadcast = set(), set()
    for variable in _select_variables(jaxpr.outvars):
        loops[variable].add(variable)
    for equation in reversed(jaxpr.eqns):
        name, first = equation.primitive.name, equation.outvars[0]
        if not (users := set().union(*(loops[x] for x in equation.outvars))):
            continue
        # Storing a float product would round it, where other programs have a fused multiply-add.
        is_product = name in ("mul", "integer_pow", "neg") and first.aval.dtype.kind == "f"
        if name == _BARRIER or (len(users) > 1 and name not in _REARRANGEMENTS and not is_product):
            shared.add(first)
            users = {first}
        for operand in _select_variables(equation.invars):
            loops[operand] |= users
            if name == "broadcast_in_dim" and operand.aval.size < first.aval.size:
                loops[operand].add(operand)
                broadcast.add(operand)
    return shared, broadcast


def _select_variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _materialise_words(value: Array) -> Array:
    """Store a boolean as an int32, which becomes a vector mask in one instruction."""
    return materialise(value.astype(jnp.int32)) != 0 if value.dtype == bool else materialise(value)
