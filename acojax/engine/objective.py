"""A user-defined cost function: traced by JAX, called on the host, or left to `ask` and `tell`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from acojax.backend.compat import has_traced_leaves, is_traced
from acojax.backend.jaxpr_analysis import (
    count_element_operations,
    has_batch_dependent_rounding,
    uses_argument,
)
from acojax.backend.jaxpr_rewriting import call_batch_invariant
from acojax.backend.precision import match_score_dtype
from acojax.backend.snapshot import find_output_range, is_64_bit, snapshot_function
from acojax.backend.value_ranges import ValueRange, requires_64_bit_scores
from acojax.engine.cost_problem import CostProblem, compute_data_scale, compute_tolerance
from acojax.pytrees import HostData, host_only, pytree, static
from acojax.validation import get_first_line, warn_caller

_OPERATIONS_PER_STEP = 150
_SPREAD_TOLERANCE, _RELATIVE_TOLERANCE = 1e-4, 1e-6  # The second applies if all costs are equal.


class HostFunction(NamedTuple):
    """The function that gives reported costs, and why it cannot be compiled, if it cannot."""

    function: Callable[..., Any] | None
    reason: str


@pytree
class Objective:
    """The result of `build_objective`. Only `function` is part of the compiled program.

    Attributes:
        function: The snapshot of a JAX function, or None for a host objective.
        maximise: Whether the function returns a profit.
        sums_floats: Whether its rounding would depend on the batch, without `call_batch_invariant`.
        steps: Its estimated duration.
        rounding_scale: As in `compute_tolerance`, or None without a `function`.
        host_data: Holds the `HostFunction`.
    """

    function: Any
    maximise: bool = static()
    sums_floats: bool = static(default=False)

    steps: int = static(default=0)
    rounding_scale: Any = None

    host_data: HostData | None = host_only()

    def __call__(self, solution: Array) -> Array:
        """Return the cost or profit of `solution`, in traced code."""
        if self.sums_floats:
            return call_batch_invariant(call_cost_function, self.function, solution)
        return call_cost_function(self.function, solution)

    @cached_property
    def host_function(self) -> HostFunction:
        if self.host_data and self.host_data.matches_leaves(jax.tree.leaves(self.function)):
            return self.host_data.value
        return HostFunction(None, "there is no cost function")

    def evaluate_on_host(self, solution: np.ndarray) -> float:
        """Return the cost or profit of `solution`. The host function gets a copy to modify."""
        if (function := self.host_function.function) is None:
            raise TypeError("this problem has no cost function, so it works by ask and tell only")
        if not jax.enable_x64.value:  # A host objective may call jax.numpy too.
            with jax.enable_x64():
                return self.evaluate_on_host(solution)
        result = function(np.array(solution, int if solution.dtype.kind == "i" else float))
        if isinstance(result, float):  # The general conversion takes microseconds.
            return float(result)
        value = np.asarray(result).item() if np.size(result) == 1 else None
        if not isinstance(value, Real | Decimal):
            raise TypeError(f"the cost must be one real number, not {result!r}")
        return int(value) if isinstance(value, int) else float(value)

    def with_host_function(self, function: Callable[..., Any], reason: str = "") -> "Objective":
        host_data = HostData(HostFunction(function, reason), jax.tree.leaves(self.function))
        return replace(self, host_data=host_data)

    @property
    def has_host_function(self) -> bool:
        return self.host_function.function is not None

    @property
    def host_reason(self) -> str:
        return self.host_function.reason


class FunctionProblem(CostProblem):
    """A problem whose cost is that of its `objective`."""

    objective: Objective

    @property
    def minimises(self) -> bool:  # type: ignore[override]
        return not self.objective.maximise

    @property
    def has_host_cost(self) -> bool:  # type: ignore[override]
        return self.objective.function is None

    @property
    def cost_steps(self) -> int:  # type: ignore[override]
        return self.objective.steps

    @property
    def score_dtype(self) -> Any:
        is_wide = self.has_host_cost or any(map(is_64_bit, self.get_functions()))
        return np.float64 if is_wide else float

    def get_functions(self) -> list[Any]:
        """Return the snapshots of all the user's functions, with None for those not given."""
        return [self.objective.function]

    @match_score_dtype
    def cost(self, solution: Array) -> Array:
        if self.has_host_cost:
            return jnp.array(jnp.inf, float)  # A placeholder until the host has evaluated it.
        return self.sign * self.objective(solution)

    def get_tolerance(self, optimum: Any) -> Any:
        scale = self.objective.rounding_scale
        is_wide = self.has_host_cost or is_64_bit(self.objective.function)
        return compute_tolerance(optimum, 0 if scale is None else scale, is_wide)

    def exact_cost(self, solution: np.ndarray) -> float:
        if self.has_host_cost or self.objective.has_host_function:
            return self.sign * self.objective.evaluate_on_host(solution)
        return super().exact_cost(solution)

    def check_traceable(self) -> None:
        if self.has_host_cost:
            raise TypeError(
                f"run and sweep need a cost function in JAX, but {self.objective.host_reason}: "
                "use acojax.solve, or ask and tell"
            )


def call_cost_function(function: Partial, solution: Array) -> Array:
    value = jnp.asarray(function(solution))
    value = value.reshape(()) if value.size == 1 else value
    if value.dtype.kind not in "bu":
        return value
    return value.astype(jnp.int32 if value.dtype.itemsize < 4 else float)  # To be negated.


_call_compiled = jax.jit(call_cost_function)


def build_objective(
    cost: Any, samples: Any, solution_range: ValueRange | None, maximise: Any, jit: Any
) -> Objective:
    """Return the objective of `cost`, in 64 bits unless 32 are provably enough.

    It is compiled only if tracing does not change what it computes.

    Args:
        cost: A function of one solution, or None.
        samples: [count, n] solutions on which to compare JAX's results with NumPy's.
        solution_range: The range of a solution's entries, or None if it is unbounded.
        maximise: Whether `cost` returns a profit.
        jit: True for a JAX function, False for a host objective, or None to detect which.
    """
    if cost is None:
        return Objective(None, bool(maximise))
    if not callable(cost):
        raise TypeError(f"cost must be a function of one solution, not {cost!r}")
    use_host = partial(Objective(None, bool(maximise)).with_host_function, cost)
    if jit is not None and not jit:
        return use_host("jit is False")
    solution_type = jax.ShapeDtypeStruct(samples.shape[1:], samples.dtype)
    try:
        cost_range = find_output_range(cost, [solution_type], [solution_range])
        is_wide = requires_64_bit_scores(cost_range)
        function = snapshot_function(cost, solution_type, widen=is_wide)
        with jax.enable_x64(is_64_bit(function)):
            closed, value = jax.make_jaxpr(call_cost_function, return_shape=True)(
                function, solution_type
            )
    except Exception as error:  # Python code can fail on a tracer in any way.
        reason = f"JAX cannot trace it ({get_first_line(error)})"
        if jit:
            raise TypeError(f"cost must be a JAX function, but {reason}") from error
        return use_host(reason)
    if value.shape or value.dtype.kind == "c":
        raise ValueError(
            f"cost must return one real number, not {value.dtype} of shape {value.shape}"
        )
    steps = count_element_operations(closed.jaxpr) // _OPERATIONS_PER_STEP
    scale = get_rounding_scale(function, None if is_wide else cost_range, solution_type.size)
    compiled = Objective(
        function, bool(maximise), has_batch_dependent_rounding(closed), steps, scale
    )
    if not jit and not uses_argument(closed):  # It may pass the solution to a subprocess.
        return use_host("its traced result does not depend on the solution")
    if has_traced_leaves([function, samples]):
        return compiled
    if not jit and _runs_in_numpy(cost, samples):
        fallback = use_host("JAX gives other results for it than NumPy does")
        if _agrees_with_host(fallback, function, samples):
            return compiled.with_host_function(cost)
        warn_caller(
            f"cost is called from Python, with a slower and weaker search: {fallback.host_reason}. "
            "Pass jit=False to accept that, or jit=True to use JAX's results"
        )
        return fallback
    if is_wide or (cost_range and cost_range.is_integer):
        return compiled
    wide = snapshot_function(cost, solution_type, widen=True)
    return compiled.with_host_function(partial(_evaluate, wide, solution_type.dtype))


def get_rounding_scale(function: Partial, output_range: ValueRange | None, n: int) -> Any:
    """Return the `rounding_scale` of a snapshot, whose `output_range` is None for 64 bits."""
    if output_range is None:
        scale = compute_data_scale(function, n)
        return scale if is_traced(scale) else np.float32(scale)
    return np.float32(output_range.rounding_scale)


def trace_vector_function(
    signature: str,
    function: Any,
    argument_types: list[Any],
    length: int,
    ranges: Sequence[ValueRange | None] | None = None,
) -> Partial | None:
    """Return the snapshot of a JAX `function` that returns a vector of `length` elements.

    `signature` names it in errors. Given the `ranges` of its arguments, it has 64 bits unless 32
    are provably enough.
    """
    if function is None:
        return None
    if not callable(function):
        raise TypeError(f"{signature} must be a function, not {function!r}")
    try:
        is_wide = ranges is not None and find_output_range(function, argument_types, ranges) is None
        traced = snapshot_function(function, *argument_types, widen=is_wide)
    except Exception as error:  # Python code can fail on a tracer in any way.
        reason = get_first_line(error)
        raise TypeError(
            f"{signature} must be a JAX function, written with jax.numpy: {reason}"
        ) from error
    with jax.enable_x64(is_64_bit(traced)):
        shape = jax.eval_shape(lambda f, *x: f(*x), traced, *argument_types).shape
    if shape != (length,):
        raise ValueError(f"{signature} must give an array of shape [{length}], not {list(shape)}")
    return traced


def _runs_in_numpy(function: Callable[..., Any], samples: Any) -> bool:
    """Return whether `function` uses no JAX on `samples`, and so expects NumPy's 64 bits."""
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            return not any(isinstance(function(np.array(x)), jax.Array) for x in samples)
    except Exception:  # Such as for `x.at[i]`, which NumPy lacks.
        return False


def _agrees_with_host(host_objective: Objective, function: Partial, samples: np.ndarray) -> bool:
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        exact = np.array([host_objective.evaluate_on_host(x) for x in samples], float)
        traced = np.array([_evaluate(function, samples.dtype, x) for x in samples], float)
    finite = exact[np.isfinite(exact)]
    spread = np.ptp(finite) if len(finite) else 0
    return np.allclose(
        traced,
        exact,
        _RELATIVE_TOLERANCE * (spread == 0),
        _SPREAD_TOLERANCE * spread,
        equal_nan=True,
    )


def _evaluate(function: Partial, dtype: np.dtype, solution: np.ndarray) -> np.ndarray:
    with jax.enable_x64(is_64_bit(function)):
        return np.asarray(_call_compiled(function, solution.astype(dtype)))
