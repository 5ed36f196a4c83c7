"""`real_vector`: the problem, its Rprop local search, and the validation of its bounds."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from acojax.backend.compat import has_traced_leaves, is_traced
from acojax.backend.jaxpr_rewriting import call_batch_invariant
from acojax.backend.precision import match_score_dtype, pin_64_bit_leaves
from acojax.backend.value_ranges import ValueRange
from acojax.continuous.aco_r import Box, BoxProblem, aco_r
from acojax.engine.cost_problem import validate_optimum
from acojax.engine.interfaces import Algorithm
from acojax.engine.objective import Objective, build_objective, trace_vector_function
from acojax.limits import MAX_REAL_VARIABLES
from acojax.pytrees import is_user_defined, label, pytree, static
from acojax.validation import validate_choice, validate_size

_MAX_BOUND_FRACTION = 2.0**-24  # Of the largest float, so that sums of distances stay finite.
_MIN_FLOAT32_WIDTH = 2.0**-12  # Of the starting box, relative to its distance from 0.
_SAMPLE_COUNT = 3  # The points at which `build_objective` compares NumPy with JAX.
_MAX_GRADIENT_STEPS = 10**5
_STEP_GROWTH, _STEP_DECAY = 1.2, 0.5  # Riedmiller and Braun's.


def real_vector(
    cost: Callable[..., Any] | None,
    bounds: Any = None,
    *,
    start: Any = None,
    x0: Any = None,
    maximise: bool = False,
    optimum: Any = None,
    jit: bool | None = None,
    local_search: Callable[..., Any] | str | None = None,
    gradient_steps: int = 10,
    name: str = "real_vector",
) -> "RealVector":
    """Return the problem of minimising a function of n real numbers.

    Points are float64 if JAX's 64-bit mode is on now, or if float32 is too coarse for the starting
    box, and otherwise float32. Costs have 64 bits unless 32 are enough.

    Args:
        cost: A function of one vector [n], in JAX or in plain Python; None for ask and tell. NaN or
            an infinity marks a point as infeasible.
        bounds: A (low, high) pair for each variable, or a `scipy.optimize.Bounds`. None or an
            infinity leaves a side open. No point outside is ever evaluated.
        start: The box from which the first points are drawn, in the same format. By default
            `bounds`, with an open side ending max(1, |c|) from c: `x0`, or the point nearest to 0.
        x0: The first point, [n]. At least one of `bounds`, `start` and `x0` is required.
        maximise: Whether the function is a profit.
        optimum: A run ends when it reaches this value.
        jit: True for a JAX function, False for plain Python, or None to detect which.
        local_search: Applied to every ant: "gradient" for Rprop, or a JAX function from a point to
            a better one, whose result is clipped to the bounds.
        gradient_steps: The number of Rprop steps for each ant.
        name: Its label in results.

    Returns:
        A problem for `aco_r`, in `run`, `sweep`, `solve` or ask and tell.
    """
    dtype = _choose_dtype(bounds, start, x0)
    bounds, start, x0 = _parse_region(bounds, start, x0, dtype)
    point_type, n = jax.ShapeDtypeStruct(bounds.low.shape, dtype), len(bounds.low)
    fractions = np.random.default_rng(0).random((_SAMPLE_COUNT, n)).astype(dtype)
    samples = start.low[None] + fractions * start.width[None]
    step_count, search = 0, None
    with jax.enable_x64(dtype == np.float64):
        objective = build_objective(cost, samples, _find_range(start), maximise, jit)
        if callable(local_search):
            search = trace_vector_function("local_search(point)", local_search, [point_type], n)
    if local_search is not None and not callable(local_search):
        validate_choice("local_search, unless it is a function,", local_search, ["gradient"])
        step_count = validate_size("gradient_steps", gradient_steps, 1, _MAX_GRADIENT_STEPS)
        if objective.function is None:
            raise TypeError(f"a gradient needs a cost function in JAX, but {objective.host_reason}")
    optimum = validate_optimum(optimum)
    bounds, start, x0 = pin_64_bit_leaves((bounds, start, x0))
    return RealVector(objective, bounds, start, search, step_count, n, dtype, name, x0, optimum)


@pytree
class RealVector(BoxProblem):
    """The result of `real_vector`. Points have its `dtype`, and costs its `score_dtype`."""

    objective: Objective
    bounds: Box
    start: Box
    local_search: Partial | None
    gradient_steps: int = static()
    n: int = static()
    dtype: np.dtype = static()
    name: str = label()
    warm_start: Any = None
    optimum: Any = None

    @property
    def is_fusible(self) -> bool:
        """True only if its compiled code includes no user-defined function."""
        return self.has_host_cost and self.local_search is None

    @property
    def evaluations_per_ant(self) -> int:
        return 1 + self.gradient_steps

    @property
    def score_dtype(self) -> Any:
        return np.float64 if super().score_dtype == np.float64 else self.dtype

    def check(self, algorithm: Algorithm) -> None:
        if not is_user_defined(algorithm) and algorithm.name != "aco_r":
            raise TypeError(f"a real vector needs acojax.aco_r(), not {algorithm.name}")

    @match_score_dtype
    def cost(self, solution: Array) -> Array:
        cost = super().cost(solution).astype(self.score_dtype)
        return jnp.where(jnp.isfinite(cost), cost, jnp.inf)

    def exact_cost(self, solution: np.ndarray) -> float:
        cost = super().exact_cost(solution)
        return cost if math.isfinite(cost) else math.inf

    def score(self, candidate: Array) -> Array:
        return -self.cost(candidate)

    def is_optimal(self, score: Array) -> Array:
        return jnp.asarray(self.reaches_target(-self.sign * score))

    def reaches_target(self, reported: Any) -> Any:
        if self.optimum is None:
            return False
        optimum = self.optimum if is_traced(self.optimum) else np.asarray(self.optimum)
        rounding = float(np.finfo(self.score_dtype).eps) * abs(optimum)
        return self.sign * (reported - optimum) <= rounding

    def get_functions(self) -> list[Any]:
        return [self.objective.function, self.local_search]

    def get_fingerprint_of_version_0_1(self) -> str:
        """Version 0.1 had float32 points even in a box that is too narrow for them."""
        pairs = [np.transpose(jax.device_get(box)) for box in (self.bounds, self.start)]
        try:
            bounds, start, _ = _parse_region(pairs[0], pairs[1], None, np.float32)
        except ValueError:  # It is beyond float32's range.
            return self.compute_fingerprint()
        return replace(self, bounds=bounds, start=start).compute_fingerprint()

    def recommended(self, **settings: Any) -> Any:
        return partial(aco_r, restarts="varied")(**settings)

    def build_initial_solution(self) -> np.ndarray:
        low, high = map(np.asarray, self.start)
        return np.asarray(low + (high - low) / 2 if self.warm_start is None else self.warm_start)

    def refine(self, point: Array, step_sizes: Array) -> tuple[Array, Array]:
        if self.gradient_steps:
            return _run_rprop(self, point, step_sizes)
        if self.local_search is not None:
            improved = jnp.asarray(self.local_search(point), self.dtype)
            point = jnp.where(jnp.isnan(improved), point, self.bounds.clip(improved))
        return point, self.cost(point)


class _RpropState(NamedTuple):
    point: Array
    step_sizes: Array
    signs: Array
    """The signs of the last gradient, or 0 where they had just changed."""
    best: Array
    best_cost: Array


def _run_rprop(problem: RealVector, point: Array, step_sizes: Array) -> tuple[Array, Array]:
    """Return the best of `point` and `problem.gradient_steps` Rprop steps, and its cost.

    Rprop uses only the gradient's signs, so it needs no learning rate and suits any scale. Each
    variable's step size grows while its sign stays the same, and shrinks when that changes.
    """
    evaluate: Callable[[Array], Any] = partial(_compute_cost_and_gradient, problem)
    if problem.objective.sums_floats:
        evaluate = partial(call_batch_invariant, _compute_cost_and_gradient, problem)

    def step(_: Array, state: _RpropState) -> _RpropState:
        cost, gradient = evaluate(state.point)
        is_better, is_feasible = cost < state.best_cost, cost < jnp.inf
        best = jnp.where(is_better, state.point, state.best)
        signs = (gradient > 0).astype(point.dtype) - (gradient < 0).astype(point.dtype)
        agreement = jnp.where(is_feasible, signs * state.signs, -1)
        sizes = jnp.where(agreement > 0, state.step_sizes * _STEP_GROWTH, state.step_sizes)
        sizes = jnp.where(agreement < 0, sizes * _STEP_DECAY, sizes)
        signs = jnp.where(agreement < 0, 0, signs)
        next_point = jnp.where(is_feasible, problem.bounds.clip(state.point - signs * sizes), best)
        best_cost = jnp.where(is_better, cost, state.best_cost)
        return _RpropState(next_point, sizes, signs, best, best_cost)

    signs, cost = jnp.zeros_like(point), jnp.array(jnp.inf, problem.score_dtype)
    initial = _RpropState(point, step_sizes, signs, point, cost)
    final = lax.fori_loop(0, problem.gradient_steps + 1, step, initial)
    return final.best, final.best_cost


def _compute_cost_and_gradient(problem: RealVector, point: Array) -> tuple[Array, Array]:
    objective = replace(problem.objective, sums_floats=False)  # Batch invariance has no derivative.
    return jax.value_and_grad(replace(problem, objective=objective).cost)(point)


def get_max_bound(dtype: Any) -> float:
    """Return the finite number that replaces an infinite bound."""
    return float(np.finfo(dtype).max) * _MAX_BOUND_FRACTION


def _choose_dtype(bounds: Any, start: Any, x0: Any) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if _is_region_traced(bounds, start, x0):
        return dtype
    _, box, _ = _parse_region(bounds, start, x0, np.float64)
    is_too_coarse = (box.width > 0) & (box.width < _MIN_FLOAT32_WIDTH * abs(box.low))
    return np.dtype(np.float64) if is_too_coarse.any() else dtype


def _find_range(box: Box) -> ValueRange | None:
    """Return the range of the entries of a point in `box`, or None if that is traced."""
    if has_traced_leaves(box):
        return None
    low, high = np.float64(box.low), np.float64(box.high)
    width = float((high - low).min(where=high > low, initial=np.inf))
    return ValueRange(float(np.maximum(-low, high).max()), width / 2, 1, False)


def _parse_region(bounds: Any, start: Any, x0: Any, dtype: Any) -> tuple[Box, Box, Any]:
    """Return the validated bounds, starting box and `x0` in `dtype`. Any of them may be traced."""
    xp: Any = jnp if _is_region_traced(bounds, start, x0) else np
    try:
        x0 = None if x0 is None else xp.atleast_1d(xp.asarray(x0, float))
    except (TypeError, ValueError):
        raise ValueError(f"x0 must hold real numbers, not {x0!r}") from None
    box, start = _parse_box("bounds", bounds, xp), _parse_box("start", start, xp)
    vectors = {"bounds": box and box.low, "start": start and start.low, "x0": x0}
    n, max_bound = _count_variables(vectors, hasattr(bounds, "lb")), get_max_bound(dtype)
    box = Box(*(xp.broadcast_to(side, n) for side in box or (-np.inf, np.inf)))
    if xp is np:
        _check_region(box, start, x0, max_bound)
    start = start or _get_default_start(box, x0, max_bound, xp)
    box = _round_inwards(Box(*(xp.clip(side, -max_bound, max_bound) for side in box)), dtype, xp)

    def clip(values: Any) -> Any:
        return xp.clip(values, box.low, box.high).astype(dtype)

    return box, Box(*map(clip, start)), None if x0 is None else clip(x0)


def _is_region_traced(bounds: Any, start: Any, x0: Any) -> bool:
    return has_traced_leaves([(x.lb, x.ub) if hasattr(x, "lb") else x for x in (bounds, start, x0)])


def _parse_box(name: str, bounds: Any, xp: Any) -> Box | None:
    if bounds is None:
        return None
    try:
        if hasattr(bounds, "lb"):  # `scipy.optimize.Bounds`
            pairs = xp.stack(xp.broadcast_arrays(*xp.atleast_1d(bounds.lb, bounds.ub)), axis=1)
        elif is_traced(bounds):
            pairs = bounds
        else:
            pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
        return Box(*xp.asarray(pairs, float).reshape(len(pairs), 2).T)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must have a (low, high) pair of numbers for each variable, such as "
            f"[(-5, 5)] * 3, not {bounds!r}; give a first point as x0=..."
        ) from None


def _count_variables(vectors: dict[str, Any], has_scipy_bounds: bool) -> int:
    shapes = {name: x.shape for name, x in vectors.items() if x is not None}
    if has_scipy_bounds and len(shapes) > 1 and shapes["bounds"] == (1,):
        del shapes["bounds"]  # SciPy's Bounds(0, 1) holds for every variable.
    if not shapes:
        raise ValueError("give bounds, start or x0, to determine the number of variables")
    if len(shapes.get("x0", ())) > 1:
        raise ValueError(f"x0 must be one vector, not an array of shape {shapes['x0']}")
    if len(set(shapes.values())) > 1:
        counts = ", ".join(f"{name} has {shape[0]}" for name, shape in shapes.items())
        raise ValueError(f"the numbers of variables differ: {counts}")
    return validate_size("the number of variables", min(shapes.values())[0], 1, MAX_REAL_VARIABLES)


def _check_region(bounds: Box, start: Box | None, x0: Any, max_bound: float) -> None:
    def format_entry(values: Any, i: int) -> str:
        is_box = isinstance(values, Box)
        return repr((float(values.low[i]), float(values.high[i])) if is_box else float(values[i]))

    def require(is_valid: Any, name: str, values: Any, requirement: str) -> None:
        if not is_valid.all():
            i = int(np.argmin(is_valid))
            requirement = requirement.format(format_entry(bounds, i))
            raise ValueError(f"{name}[{i}] is {format_entry(values, i)}, but {requirement}")

    low, high = bounds
    finite, within = f"must be finite and within ±{max_bound:.0e}", "must lie within its bounds {}"
    require(low <= high, "bounds", bounds, "must have low <= high")
    require((low < max_bound) & (high > -max_bound), "bounds", bounds, f"a variable {finite}")
    if start is not None:
        require(start.low <= start.high, "start", start, "must have low <= high")
        require((start.low >= -max_bound) & (start.high <= max_bound), "start", start, finite)
        require((start.low >= low) & (start.high <= high), "start", start, within)
        has_width = (start.low < start.high) | (low == high)
        require(has_width, "start", start, "needs some width; to fix a variable, use its bounds")
    if x0 is not None:
        require(abs(x0) <= max_bound, "x0", x0, finite)
        require((x0 >= low) & (x0 <= high), "x0", x0, within)


def _get_default_start(bounds: Box, x0: Any, max_bound: float, xp: Any) -> Box:
    """Return `bounds`, with an open side max(1, |c|) from c: `x0` or the point nearest to 0."""
    centre = xp.clip(0.0, bounds.low, bounds.high) if x0 is None else x0
    radius = xp.maximum(1, abs(centre))
    low = xp.where(bounds.low > -max_bound, bounds.low, centre - radius)
    return Box(low, xp.where(bounds.high < max_bound, bounds.high, centre + radius))


def _round_inwards(exact: Box, dtype: Any, xp: Any) -> Box:
    """Round so that float32 points obey float64 bounds, wherever a float32 lies between them."""
    low, high = (side.astype(dtype) for side in exact)
    if xp is jnp:
        return Box(low, high)
    inner_low = np.where(low < exact.low, np.nextafter(low, np.inf), low)
    inner_high = np.where(high > exact.high, np.nextafter(high, -np.inf), high)
    is_ordered = inner_low <= inner_high
    return Box(np.where(is_ordered, inner_low, low), np.where(is_ordered, inner_high, low))
