"""The pheromones of a bit string: their dense and sparse representations, and evaporation.

Both store q, each bit's probability to differ from the best string, instead of its probability p
to be one. Float32 cannot resolve p = 1 - 1/n, or a small step towards it, but in terms of q both
borders are 1/n.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from acojax.backend.primitives import gather, get_block, get_item, materialise, set_item
from acojax.backend.reductions import (
    MIN_VECTOR_LENGTH,
    combine_pairwise,
    count_true,
    split_rows,
    sum_fixed_order,
    tree_reduce,
    tree_reduce_in_stages,
)
from acojax.engine.interfaces import Problem
from acojax.engine.metrics import RunningSum
from acojax.pytrees import pytree, static
from acojax.validation import validate_choice, validate_optional, validate_probability

Combine = Callable[[Any, Any], Any]
Schedule = str | Callable[[Array, Array], Any] | None
"""A key of `_SCHEDULES`, a JAX function of rho and the float32 t, or None for a constant rho."""

_SCHEDULES: dict[str, Callable[[Array, Array], Array]] = {
    "log": lambda rho, t: rho / jnp.log(jnp.e + t),
    "sqrt": lambda rho, t: rho / jnp.sqrt(1 + t),
    "harmonic": lambda rho, t: rho / (1 + t),
}
_BORDER_TOLERANCE = 1 + 2.0**-20  # Half of 1/2 must reach the border 1/4 despite rounding.
_PADDING_MULTIPLE = 64  # Padding to this multiple leaves no vector register partly filled.
_BLOCK_SIZE = MIN_VECTOR_LENGTH  # Slots per step of a sparse reduction.
_GROUP_SIZE = 4  # Slots per inner step of `SparsePheromones.reduce_at_points`.


class BitSubset(NamedTuple):
    """Some bits of a model. `select` gathers their entries from an array [n]."""

    best: Array
    q: Array
    select: Callable[[Array], Array]


class Pheromones(NamedTuple):
    """Independent bits, as `algorithm.model(state)` returns them.

    Attributes:
        best: The reference string [n]: the best so far or, in an EDA, the most probable.
        q: Each bit's probability to differ from `best` [n].
        border: The minimum of `q`, or None for 1/n.
    """

    best: Array
    q: Array
    border: Any = None

    @staticmethod
    def from_probabilities(p: "ArrayLike | Pheromones") -> "Pheromones":
        """Convert each bit's probability `p` [n] to be one. Values outside [0, 1] become NaN."""
        if isinstance(p, Pheromones):
            return p
        p = jnp.asarray(p)
        if p.ndim != 1 or len(p) < 2:
            raise ValueError(f"p must be a vector of 2 or more probabilities, not shape {p.shape}")
        border = resolve_border(None, len(p))
        q = jnp.minimum(p, 1 - p).astype(jnp.float32)
        # p = 1 - 1/n arrives rounded to the float32 spacing below 1, so snap it to the border.
        q = jnp.where(jnp.abs(q - border) <= jnp.where(p > 0.5, 2.0**-24, 0), border, q)
        return Pheromones((p > 0.5).astype(jnp.int32), jnp.where(q < 0, jnp.nan, q))

    @property
    def n(self) -> int:
        return self.q.shape[-1]

    @property
    def p(self) -> Array:
        """Each bit's probability to be one [n]."""
        return jnp.where(self.best == 1, 1 - self.q, self.q)

    @property
    def p_minus_one(self) -> Array:
        """p - 1, without cancellation."""
        return jnp.where(self.best == 1, -self.q, self.q - 1)

    @property
    def lower_border(self) -> Any:
        return resolve_border(self.border, self.n)

    @property
    def is_on_border(self) -> Array:
        return self.q <= self.lower_border

    # `SparsePheromones` has the members below too, so indicators that use them work on both.

    @property
    def inactive_q(self) -> Array | None:
        """The q of the bits that the reductions omit, or None if they omit none."""
        return None

    def reduce(self, combine: Combine, term_fn: Callable[[BitSubset], Any]) -> Any:
        """Reduce `term_fn` of all bits with `combine`, for which zeros must be neutral."""
        return tree_reduce_in_stages(combine, term_fn(self._all_bits))

    def reduce_at_points(self, points: Any, combine: Combine, term_fn: Any, factor_fn: Any) -> Any:
        """For each point, reduce `factor_fn(term, point)` over the bits. Term 0 must give zeros."""
        padding = 0, -len(self.q) % _PADDING_MULTIPLE
        terms = materialise(jnp.pad(term_fn(self._all_bits), padding))
        # The points are the vector axis. A separate reduction for each would not vectorise.
        factors = factor_fn(terms[:, None], jax.tree.map(lambda x: x[None], points))
        return tree_reduce_in_stages(combine, factors)

    def count_on_border(self) -> Array:
        return count_true(self.is_on_border)

    def get_best_fitness(self, problem: Problem) -> Array:
        return problem.fitness(self.best)

    def to_dense(self, sequential: bool = False) -> "Pheromones":
        return self

    @property
    def _all_bits(self) -> BitSubset:
        return BitSubset(self.best, self.q, lambda values: values)


@pytree
class SparsePheromones:
    """A view of `sparse.Slots` whose reductions take time proportional to the active bits.

    q is `unscaled_q * decay_factor` in the first `active_count` slots and `inactive_q` in all
    others. If `active_count` is None, no bit is active and slot i holds bit i.
    """

    n: int = static()
    codes: Array
    best_fitness: Array
    lower_border: Array
    inactive_q: Array
    active_count: Any = None
    unscaled_q: Any = None
    decay_factor: Any = None

    def reduce(self, combine: Combine, term_fn: Callable[[BitSubset], Any]) -> Any:
        """As `Pheromones.reduce`, over the active bits only."""

        def add_block(block: Array, result: Any) -> Any:
            return combine(result, self._compute_terms(term_fn, block))

        def trace_terms() -> Any:
            zeros = jnp.zeros(_BLOCK_SIZE, jnp.int32)
            return term_fn(BitSubset(zeros, zeros.astype(jnp.float32), lambda x: x[0]))

        return tree_reduce(combine, self._fold_blocks(add_block, _create_zeros(trace_terms)))

    def reduce_at_points(self, points: Any, combine: Combine, term_fn: Any, factor_fn: Any) -> Any:
        """As `Pheromones.reduce_at_points`, over the active bits only."""

        def add_block(block: Array, result: Any) -> Any:
            terms = materialise(self._compute_terms(term_fn, block))

            def add_group(group: Array, result: Any) -> Any:
                factors = [factor_fn(x, points) for x in get_block(terms, group, _GROUP_SIZE)]
                return combine(result, combine_pairwise(combine, factors))

            term_count = jnp.minimum(self.active_count - block * _BLOCK_SIZE, _BLOCK_SIZE)
            return lax.fori_loop(0, count_blocks(term_count, _GROUP_SIZE), add_group, result)

        neutral = _create_zeros(lambda: factor_fn(jnp.float32(0), points))
        return self._fold_blocks(add_block, neutral)

    def count_on_border(self) -> Array:
        off_count = self.reduce(add_trees, lambda x: (x.q > self.lower_border).astype(jnp.int32))
        return jnp.where(self.inactive_q > self.lower_border, 0, self.n - off_count)

    def get_best_fitness(self, problem: Problem) -> Array:
        return self.best_fitness

    def to_dense(self, sequential: bool = False) -> Pheromones:
        """With `sequential` it uses a loop, which `compile_fused` can compile, not a scatter."""
        codes, q = self.codes[: self.n], jnp.full(self.n, self.inactive_q)
        if self.active_count is None:
            return Pheromones(codes & 1, q, self.lower_border)
        slot_q = clamp_to_border(self.unscaled_q[: self.n] * self.decay_factor, self.lower_border)

        def scatter(target: Array, values: Array, slot_count: Any) -> Array:
            def copy_slot(slot: Array, target: Array) -> Array:
                return set_item(target, get_item(codes, slot) >> 1, get_item(values, slot))

            if sequential:
                return lax.fori_loop(0, slot_count, copy_slot, target)
            return target.at[codes >> 1].set(values)

        best, q = scatter(codes, codes, self.n) & 1, scatter(q, slot_q, self.active_count)
        return Pheromones(best, q, self.lower_border)

    def _fold_blocks(self, add_block: Callable[[Array, Any], Any], neutral: Any) -> Any:
        if self.active_count is None:
            return neutral
        return lax.fori_loop(0, count_blocks(self.active_count, _BLOCK_SIZE), add_block, neutral)

    def _compute_terms(self, term_fn: Callable[[BitSubset], Any], block: Array) -> Any:
        """Return `term_fn` of the slots in `block`, with zeros for the inactive ones."""
        codes, unscaled = (get_block(x, block, _BLOCK_SIZE) for x in (self.codes, self.unscaled_q))
        select, best = partial(gather, indices=codes >> 1), codes & 1
        q = clamp_to_border(unscaled * self.decay_factor, self.lower_border)
        terms = term_fn(BitSubset(best, q, select))
        is_active = block * _BLOCK_SIZE + np.arange(_BLOCK_SIZE, dtype=np.int32) < self.active_count
        return jax.tree.map(lambda x: jnp.where(is_active, x, 0), terms)


class Decay(NamedTuple):
    """Lazy evaporation: q = max(`unscaled_q` * `factor`, border), so most updates write no array.

    `factor` is the product of 1 - rho over the updates since `unscaled_q` was last rescaled. It is
    a compensated sum of its decrements, because 1 - rho would round a small rho away.
    """

    product: RunningSum

    @staticmethod
    def create() -> "Decay":
        return Decay(RunningSum(jnp.float32(1), jnp.float32(0)))

    @property
    def factor(self) -> Array:
        return self.product.value

    @property
    def is_rescaling_due(self) -> Array:
        """Whether to multiply `factor` into `unscaled_q`. Once per halving keeps that in range."""
        return self.factor < 0.5

    @property
    def is_valid(self) -> Array:
        return ~jnp.isnan(self.factor)

    def evaporate(self, rho: Array) -> "Decay":
        return Decay(self.product.add(-rho * self.factor)).replace_if(rho == 0, self)

    def compute_q(self, unscaled_q: Array, border: Any) -> Array:
        return clamp_to_border(unscaled_q * self.factor, border)

    def complement(self, unscaled_q: Array, border: Any) -> Array:
        """Return the unscaled 1 - q, which is the same pheromone after its bit of `best` flips."""
        return (1 - self.compute_q(unscaled_q, border)) * (1 / self.factor)

    def reset_if_due(self) -> "Decay":
        return self.replace_if(self.is_rescaling_due, Decay.create())

    def replace_if(self, condition: Array, other: "Decay") -> "Decay":
        return jax.tree.map(partial(jnp.where, condition), other, self)


def validate_schedule(schedule: Schedule) -> Schedule:
    if schedule is None or callable(schedule):
        return schedule
    return validate_choice("schedule", schedule, list(_SCHEDULES))


def apply_schedule(rho: Array, schedule: Schedule, t: Array) -> Array:
    """Return the evaporation rate at `t`, or NaN if a user-defined `schedule` leaves [0, 1]."""
    if schedule is None:
        return rho
    if isinstance(schedule, str):
        return jnp.minimum(_SCHEDULES[schedule](rho, t), rho)
    return validate_probability("schedule", schedule(rho, t))


def validate_border(border: Any) -> Any:
    return validate_optional("border", border, 0, 0.5)


def resolve_border(border: Any, n: int) -> Any:
    return np.float32(1 / n) if border is None else border


def clamp_to_border(q: Array, border: Any) -> Array:
    return jnp.where(q <= border * _BORDER_TOLERANCE, border, q)


def compute_log(x: Array, x_minus_one: Array) -> Array:
    """Return log(x), with the precision near 1 that `x_minus_one` has and a sum of n terms needs.

    One logarithm and a first-order correction cost less than computing both `log` and `log1p`.
    """
    error = jnp.clip(x_minus_one - (x - 1), -1e-6, 1e-6)
    return jnp.log(x) + jnp.where(jnp.abs(x - 1) < 0.5, error * (2 - x), 0)  # 2 - x is about 1/x.


def compute_log_product(x: Array, x_minus_one: Array, group_size: int) -> Array:
    """Return log(prod x), with one logarithm per `group_size` factors, whose product must fit."""
    excess = combine_pairwise(lambda a, b: a + b + a * b, split_rows(x_minus_one, 0, group_size))
    products = combine_pairwise(lax.mul, split_rows(x, 1, group_size))
    return sum_fixed_order(compute_log(products, excess))


def add_trees(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def count_blocks(element_count: Array, block_size: int) -> Array:
    return lax.div(element_count + block_size - 1, np.int32(block_size))


def _create_zeros(function: Callable[[], Any]) -> Any:
    """Return zeros with the shapes and dtypes of `function()`, without computing it."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function))
