"""The ask/evaluate/tell loop for a host objective: a cost function that JAX cannot compile.

A call into JAX takes some microseconds for each array and each pytree node, and so does each
operation that is not fused. So one fused program does `tell` and the next `ask`. Its arguments are
flat lists, in which all small arrays share one float64 vector.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from acojax.backend.compat import allocate_shared_vector
from acojax.backend.primitives import compile_fused
from acojax.backend.programs import jit_loop
from acojax.engine.iterative import Ants, IterationSampler, apply_costs, ask_solutions
from acojax.pytrees import pytree, static

_MAX_PACKED_SIZE = 2**10  # Copying a larger array costs more than passing it separately.


class HostObjectiveLoop:
    """One run, in the caller's thread because the objective may not be thread-safe.

    It requires 64-bit mode, as does every problem with a host objective.
    """

    def __init__(self, sampler: IterationSampler, start: Partial, monitor: Partial) -> None:
        """Compute the initial state and the first solutions, and compile the iteration.

        Args:
            sampler: The algorithm and the problem, on the device that runs them.
            start: Traced. `start(sampler)` returns the initial state.
            monitor: Traced. `monitor(sampler, state)` is called between iterations, and returns
                whether to continue and a pytree for `get_report`.
        """
        constants, variables = _start_and_ask(sampler, start, monitor)
        self._shape, self._dtype = variables.leaf_types[1]  # Those of the solutions.
        constant_arrays, constant_structure = jax.tree.flatten(constants)
        self._arrays, self._structure = jax.tree.flatten(variables)
        self._costs, costs_argument = allocate_shared_vector(self._shape[0], self._arrays[0].device)
        static_arguments = sampler.is_fusible, constant_structure, self._structure
        call = jit_loop(_tell_and_ask, sampler.is_fusible, static_count=3).bind(
            *static_arguments, constant_arrays, costs_argument, self._arrays
        )
        self._step = partial(call.lower()(), constant_arrays, costs_argument)

    def run(self, evaluate: Callable[[np.ndarray], float], max_iterations: int = 2**31) -> None:
        """Iterate until `monitor` stops the run, or `max_iterations` times."""
        for _ in range(max_iterations):
            vector = np.asarray(self._arrays[0])  # It waits until `_step` has read `_costs`.
            if not vector.item(0):
                return
            solutions = np.ndarray(self._shape, float, vector, offset=vector.itemsize)
            solutions = solutions.astype(self._dtype, copy=False)
            for index in range(len(solutions)):  # It is faster than NumPy's iterator.
                self._costs[index] = evaluate(solutions[index])
            self._arrays = self._step(self._arrays)

    def get_report(self) -> Any:
        """Return the pytree that `monitor` gave after the last complete iteration."""
        vector, *separate_leaves = self._arrays
        leaves = [np.asarray(vector), *separate_leaves]
        return jax.tree.unflatten(self._structure, leaves).unpack()[-1]


@pytree
class _PackedTree:
    """A pytree whose small leaves are in `vector`. `separate_leaves` has None for each of those."""

    vector: Array
    separate_leaves: list[Array | None]
    structure: Any = static()
    leaf_types: tuple[tuple[tuple[int, ...], Any], ...] = static()

    @staticmethod
    def from_tree(tree: Any, required_count: int = 0) -> "_PackedTree":
        """Pack `tree`. Its first `required_count` leaves begin `vector`, whatever their size."""
        leaves, structure = jax.tree.flatten(tree)
        packed_leaves, separate_leaves = [], []
        for index, leaf in enumerate(leaves):
            is_exact = not leaf.weak_type and (leaf.dtype == np.float64 or leaf.dtype.itemsize <= 4)
            if is_packed := index < required_count or (is_exact and leaf.size <= _MAX_PACKED_SIZE):
                packed_leaves.append(leaf.ravel().astype(np.float64))
            separate_leaves.append(None if is_packed else leaf)
        leaf_types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        vector = jnp.concatenate(packed_leaves or [np.zeros(1)])  # Fused code has no empty array.
        return _PackedTree(vector, separate_leaves, structure, leaf_types)

    def unpack(self) -> Any:
        leaves, offset = [], 0
        for leaf, (shape, dtype) in zip(self.separate_leaves, self.leaf_types, strict=True):
            if leaf is None:
                leaf = self.vector[offset : offset + math.prod(shape)].reshape(shape).astype(dtype)
                offset += leaf.size
            leaves.append(leaf)
        return self.structure.unflatten(leaves)


@jax.jit
def _start_and_ask(
    sampler: IterationSampler, start: Partial, monitor: Partial
) -> tuple[_PackedTree, _PackedTree]:
    return _PackedTree.from_tree((sampler, monitor)), _ask(sampler, monitor, start(sampler))


def _tell_and_ask(is_fused: bool, constant_structure: Any, structure: Any, *args: Any) -> Any:
    def step(constant_arrays: list[Array], costs: Array, arrays: list[Array]) -> list[Array]:
        sampler, monitor = constant_structure.unflatten(constant_arrays).unpack()
        _, solutions, state, _ = structure.unflatten(arrays).unpack()
        ants = Ants(solutions, costs)
        state = apply_costs(sampler.algorithm, sampler.problem, state, ants, is_fused)
        return jax.tree.leaves(_ask(sampler, monitor, state))

    return (compile_fused(step) if is_fused else step)(*args)


def _ask(sampler: IterationSampler, monitor: Partial, state: Any) -> _PackedTree:
    """Return (should_continue, solutions, state, report). The host reads the first two."""
    should_continue, report = monitor(sampler, state)
    state, solutions = ask_solutions(sampler.algorithm, sampler.problem, state)
    variables = should_continue, solutions, state, report
    # Without weak types, the packing is the same in every iteration.
    variables = jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), variables)
    return _PackedTree.from_tree(variables, required_count=2)
