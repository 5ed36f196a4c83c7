"""`CostProblem`, and the tolerance within which a cost reaches the optimum despite rounding."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.backend.compat import get_array_module, is_traced
from acojax.backend.precision import match_score_dtype, pin_64_bit_leaves, use_precision
from acojax.backend.programs import Program
from acojax.backend.widening import evaluate_widened, trace_without_truncation
from acojax.engine.interfaces import Problem
from acojax.engine.sampler import make_reproducible
from acojax.storage import compute_digest
from acojax.validation import validate_optional

FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 2.0**-22, 2.0**-46  # Relative, for a complete computation.
_TERM_ROUNDING = 2.0**-23  # Relative to a `rounding_scale`.
_MAX_INTEGER_TOLERANCE, _MAX_CANCELLATION, _SHORT_FRACTION = 0.25, 8, 2.0**-8
_OPTIONS = ("optimum", "warm_start")  # Fields that are not part of the instance.
_pin_optimum = lru_cache(maxsize=256)(pin_64_bit_leaves)


class CostProblem(Problem):
    """A problem with a cost to minimise. A solution with an infinite or NaN cost is infeasible.

    It has two cost functions: `cost` is traced and guides the search, and `exact_cost` runs on the
    host and gives every reported cost. Both are minimised; `apply_sign` converts them to what the
    user sees.

    Attributes:
        minimises: If false, `cost` is a negated profit. Results and `optimum` are then profits.
        optimum: The value at which a run ends, or None.
        warm_start: The initial solution, or None.
        cost_lower_bound: `solve` stops at this cost, unless it is given `iterations`.
        obstacle: The reason why no solution is feasible, if one is known.
        has_host_cost: Whether compiled code cannot compute the cost, so that only `exact_cost`
            does.
        cost_steps: The estimated duration of `cost` in steps, if it is significant.
    """

    minimises = True
    optimum: Any = None
    warm_start: Any = None
    cost_lower_bound: float = -math.inf
    obstacle: str | None = None
    has_host_cost: bool = False
    cost_steps: int = 0

    @property
    def sign(self) -> int:
        """The factor that converts a cost to the user's value, and back."""
        return 1 if self.minimises else -1

    @property
    def settings(self) -> dict[str, Any]:
        return {"optimum": self.optimum}

    @property
    def score_dtype(self) -> Any:
        """The dtype of costs in a run. `float` follows JAX's mode; `np.float64` requires x64."""
        return float if self.has_custom_cost else jnp.float32

    @property
    def requires_x64(self) -> bool:
        return self.score_dtype == np.float64

    @property
    def has_custom_cost(self) -> bool:
        """Whether `cost` is user-defined."""
        return not type(self).cost.__module__.startswith("acojax.")

    @abstractmethod
    def cost(self, solution: Array) -> Array:
        """Return the scalar to minimise for `solution` [n], in traced code."""

    def compute_cost(self, solution: Array) -> Array:
        """Return `cost`. In 64-bit mode a custom one has 64 bits, whatever its arrays' dtypes."""
        if not (self.has_custom_cost and jax.enable_x64.value):
            return jnp.asarray(self.cost(solution))
        return evaluate_widened(trace_without_truncation(self.cost, solution), solution)[0]

    @match_score_dtype
    def score(self, candidate: Array) -> Array:
        cost = self.compute_cost(candidate).astype(self.score_dtype)
        return -jnp.where(jnp.isnan(cost), jnp.inf, cost)

    scores = match_score_dtype(Problem.scores)
    fitness = match_score_dtype(Problem.fitness)

    def value(self, score: Array) -> Array:
        return score if score.dtype == np.float64 else super().value(score)

    def is_optimal(self, score: Array) -> Array:
        if self.optimum is None:
            return jnp.bool_(False)
        value = self.value(score)
        optimum = jnp.asarray(self.optimum).astype(value.dtype)
        return -value - self.sign * optimum <= self.get_tolerance(optimum)

    def get_tolerance(self, optimum: Any) -> Any:
        """Return by how much a cost may miss `optimum`, which has the dtype of the comparison."""
        is_64_bit = optimum.dtype == np.float64
        scale = compute_data_scale(self.get_data_leaves(), self.n) if self.has_custom_cost else 0
        return compute_tolerance(optimum, limit_data_scale(scale, optimum), is_64_bit)

    @abstractmethod
    def recommended(self, **settings: Any) -> Any:
        """Return the default algorithm of `solve`, with `settings` overriding its parameters."""

    @abstractmethod
    def build_initial_solution(self) -> np.ndarray:
        """Return a heuristic solution that needs no search."""

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray] | None:
        """A fast host function to use if `build_initial_solution` could miss a deadline."""
        return None

    def reported(self, solution: np.ndarray) -> tuple[float, Any]:
        """Return the exact cost or profit of `solution`, and its `user_form`."""
        return self.apply_sign(self.evaluate_on_host(solution)), self.user_form(solution)

    def exact_cost(self, solution: np.ndarray) -> float:
        """Return the cost of `solution` on the host, as exactly as the problem can compute it."""
        with use_precision(self):
            return _compute_cost(self, solution).item()

    def evaluate_on_host(self, solution: np.ndarray) -> float:
        """Return `exact_cost`, with infinity for NaN and 0.0 for -0.0."""
        return math.inf if math.isnan(cost := self.exact_cost(solution)) else cost + 0

    def user_form(self, solution: np.ndarray) -> Any:
        """Convert `solution` from the search's representation to the one that `solve` returns."""
        return np.array(solution)

    def apply_sign(self, cost: float) -> float:
        """Return `cost` as the user's cost or profit, with 0.0 for -0.0."""
        return self.sign * cost + 0

    def reaches_target(self, reported: float) -> bool:
        """Return whether the exact cost or profit `reported` reaches `optimum`."""
        if self.optimum is None:
            return False
        optimum = np.float64(np.asarray(self.optimum))
        with use_precision(self):
            dtype = jax.dtypes.canonicalize_dtype(self.score_dtype)
        return bool(self.sign * (reported - optimum) <= self.get_tolerance(optimum.astype(dtype)))

    def merge_solutions(self, solution: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return a solution that is no worse than either argument."""
        if np.array_equal(solution, other):
            return solution
        return min(solution, other, key=self.evaluate_on_host)

    def check_definition(self) -> None:
        """Raise a `ValueError` if a short trial shows an error in a user-defined class."""

    def get_child(self, name: str) -> Any:
        """Return a field as a pytree child. JAX would truncate a NumPy `optimum` to 32 bits."""
        value = getattr(self, name)
        if name == "optimum" and isinstance(value, np.float64) and self.score_dtype == np.float64:
            return _pin_optimum(value)
        return value

    def get_data_leaves(self, is_leaf: Any = None) -> list[Any]:
        """Return the leaves that define the instance: all but `optimum` and `warm_start`."""
        fields = [
            field.name
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if not (field.metadata.get("static") or field.metadata.get("host_only"))
        ]
        return jax.tree.leaves([getattr(self, x) for x in fields if x not in _OPTIONS], is_leaf)

    def compute_fingerprint(self) -> str:
        """Return the string that identifies this instance in a checkpoint."""
        return self._compute_fingerprint(excluded=())

    def get_fingerprint_of_version_0_1(self) -> str:
        """Version 0.1 left out any field that was the same Python object as an option."""
        return self._compute_fingerprint(excluded=(id(self.optimum), id(self.warm_start)))

    def _compute_fingerprint(self, excluded: tuple[int, ...]) -> str:
        # A function's leaves vary with JAX's version, so the stored cost identifies it instead.
        leaves = self.get_data_leaves(callable)
        data = [leaf for leaf in leaves if not callable(leaf) and id(leaf) not in excluded]
        return f"{self.name} {self.n} {self.sign} {compute_digest(data)}"


def validate_optimum(optimum: Any) -> Any:
    """Return `optimum` as a float64 for the host. Compiled code rounds it as it rounds a cost."""
    maximum = float(np.finfo(np.float32).max)
    value = validate_optional("optimum", optimum, -maximum, maximum)
    return value if optimum is None or is_traced(optimum) else np.float64(optimum)


def compute_tolerance(optimum: Any, rounding_scale: Any, is_64_bit: bool) -> Any:
    """Return the absolute tolerance.

    Args:
        optimum: A float on the host, or a traced value.
        rounding_scale: The magnitude of the values that were rounded to float32, or 0. It can
            exceed that of `optimum`, where terms cancel.
        is_64_bit: Whether the cost is computed and compared in 64 bits.
    """
    xp = get_array_module(optimum, rounding_scale)
    is_float32 = is_rounded_to_float32(optimum) if is_64_bit else True
    tolerance = abs(optimum) * xp.where(is_float32, FLOAT32_ROUNDING, _FLOAT64_ROUNDING)
    is_exact = (optimum % 1 == 0) & (abs(optimum) < 2.0 ** (53 if is_64_bit else 24))
    tolerance = xp.where(is_exact, xp.minimum(tolerance, _MAX_INTEGER_TOLERANCE), tolerance)
    if is_64_bit:  # Fractions reach 0 only by cancelling.
        limited_scale = limit_data_scale(rounding_scale, optimum)
        rounding_scale = xp.where(optimum == 0, rounding_scale, limited_scale)
    return tolerance + rounding_scale * _TERM_ROUNDING


def is_rounded_to_float32(optimum: Any) -> Any:
    """Return whether it has a long fraction that float32 holds exactly, which is no coincidence."""
    return (optimum.astype(np.float32) == optimum) & (optimum % _SHORT_FRACTION != 0)


def limit_data_scale(scale: Any, optimum: Any) -> Any:
    """Cap a `compute_data_scale`, since the cost may scale its data down or not read it at all."""
    xp = get_array_module(optimum, scale)
    return xp.minimum(scale, _MAX_CANCELLATION * abs(optimum))


def compute_data_scale(data: Any, term_count: int) -> Any:
    """Return the `rounding_scale` of a sum of `term_count` entries of the arrays in `data`.

    Integers are exact, and a float64 fraction counts in proportion to its rounding.
    """
    scale: Any = 0.0
    for array in jax.tree.leaves(data):
        if np.ndim(array) and jnp.issubdtype(array.dtype, jnp.floating):
            xp = get_array_module(array, scale)
            magnitudes = xp.nan_to_num(abs(xp.asarray(array)), posinf=0)
            weight = 1 if array.dtype.itemsize <= 4 else 2.0**-29
            maximum = xp.where(magnitudes % 1, magnitudes, 0).max(initial=0)
            scale = xp.maximum(scale, weight * maximum)
    return scale * term_count


@Program
@make_reproducible
def _compute_cost(problem: CostProblem, solution: Array) -> Array:
    return problem.compute_cost(solution)
