"""MaxSAT: the number of satisfied clauses of a formula in conjunctive normal form."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import materialise
from acojax.backend.reductions import sum_fixed_order, tree_reduce
from acojax.bits.functions.base import BitProblem
from acojax.engine.interfaces import jit_if_eager
from acojax.limits import validate_bit_count
from acojax.pytrees import label, pytree, static
from acojax.validation import validate_size

_MAX_GROUP_SIZE = 32  # Candidates that share an int32.
_MAX_UNPADDED_LENGTH = 4  # Longer clauses are padded to a power of two, to limit the array shapes.
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@pytree
class MaxSat(BitProblem):
    n: int = static()
    clauses: list[Array]
    """For each length, [length, clause]: twice the literal's bit index, plus 1 if it is negated."""
    optimum: Array
    name: str = label()

    is_fusible = True

    def score(self, candidate: Array) -> Array:
        return self.scores(self.validate_bits(candidate)[None])[0]

    @jit_if_eager
    def scores(self, candidates: Array) -> Array:
        """Pack one bit of several candidates into each int32, since gathers are the slow part."""
        group_count = -(-len(candidates) // _MAX_GROUP_SIZE)
        group_size = -(-len(candidates) // group_count)
        shifts = np.arange(group_size, dtype=np.int32)[:, None]

        def score_group(bits: Array) -> Array:
            packed = materialise(sum_fixed_order(bits << shifts))

            def count_satisfied(literals: Array) -> Array:
                values = packed.at[literals >> 1].get(**_IN_BOUNDS) ^ -(literals & 1)
                is_satisfied = materialise(tree_reduce(lax.bitwise_or, values))
                return jax.vmap(sum_fixed_order)(is_satisfied[None] >> shifts & 1)

            return sum(map(count_satisfied, self.clauses), jnp.zeros(group_size, jnp.int32))

        padding = [(0, group_count * group_size - len(candidates)), (0, 0)]
        groups = jnp.pad(candidates.astype(jnp.int32), padding).reshape(-1, group_size, self.n)
        return lax.map(score_group, groups).ravel()[: len(candidates)]

    def is_optimal(self, score: Array) -> Array:
        return score >= self.optimum


def maxsat(
    variables: int, clauses: Sequence[Sequence[int]], *, optimum: Any = None, name: str = "maxsat"
) -> MaxSat:
    """Return MaxSAT: f(x) is the number of clauses that have a true literal.

    Args:
        variables: The number of bits. For a DIMACS file, call `maxsat(*read_cnf(path))`.
        clauses: Lists of literals: v is the bit at index v - 1, and -v is its negation.
        optimum: A run is solved once it satisfies this number of clauses. The default is all.
        name: The label in a sweep's `function` column.
    """
    n = validate_bit_count(variables)
    lengths = np.array([len(clause) for clause in clauses], int)
    literals = np.array(list(itertools.chain.from_iterable(clauses)))
    if not len(literals):
        raise ValueError("clauses must hold at least one literal")
    if literals.dtype.kind != "i" or not ((literals != 0) & (abs(literals) <= n)).all():
        raise ValueError(f"clauses must hold literals: integers from -{n} to {n}, other than 0")
    codes = (2 * (abs(literals) - 1) + (literals < 0)).astype(np.int32)

    starts = np.cumsum(lengths) - lengths
    padded = np.where(lengths <= _MAX_UNPADDED_LENGTH, lengths, 1 << np.frexp(lengths - 1)[1])
    arrays: list[Any] = []
    for length in np.unique(padded[padded > 0]):
        mask = padded == length  # Padding repeats a clause's last literal.
        arrays.append(codes[starts[mask] + np.minimum(np.c_[:length], lengths[mask] - 1)])
    optimum = len(clauses) if optimum is None else optimum
    optimum = validate_size("optimum", optimum, 0, len(clauses))
    return MaxSat(n, arrays, jnp.int32(optimum), str(name))
