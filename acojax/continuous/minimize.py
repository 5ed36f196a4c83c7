"""`minimize`: ACO_R behind the interface of SciPy's global optimisers."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from acojax.backend.compat import get_array_module, has_traced_leaves, is_traced, is_tracing
from acojax.backend.precision import call_with_precision, export_values
from acojax.continuous.aco_r import AcoR, aco_r
from acojax.continuous.problem import RealVector, get_max_bound, real_vector
from acojax.continuous.runs import Outcomes, Runs, StoppingRule, run_eagerly, run_traced
from acojax.engine.iterative import SequentialIterationSampler
from acojax.engine.random import seed_to_key
from acojax.limits import MAX_EVALUATIONS, MAX_MINIMIZE_RUNS
from acojax.pytrees import unwrap_key
from acojax.validation import validate_size


class Status(IntEnum):
    CONVERGED = 0
    TARGET = 1
    BUDGET = 2
    INFEASIBLE = 3
    DIVERGED = 4
    PARAMETER = 5
    INTERRUPTED = 6


_DIVERGENCE_FACTOR = 1e30  # Relative to the magnitude of the starting box.
_MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.TARGET: "Reached the target.",
    Status.BUDGET: "Reached maxfev or maxiter while still searching.",
    Status.INFEASIBLE: "The function was NaN or infinite at every point.",
    Status.DIVERGED: "A variable grew without limit; the function may have no minimum.",
    Status.PARAMETER: "A traced q, xi or tol is out of range.",
    Status.INTERRUPTED: "Interrupted by Ctrl-C or an exception.",
}


class MinimizeResult(NamedTuple):
    """The result of `minimize`. In a batch, every field has leading batch axes.

    Attributes:
        x: The best point, [n].
        fun: Its value.
        nfev: The number of evaluations. A value with its gradient counts as one.
        nit: The number of iterations.
        success: Whether the run converged or reached its target.
        status: 0 converged, 1 reached the target, 2 spent the budget, 3 found no feasible point,
            4 diverged, 5 had a traced parameter out of range, or 6 was interrupted.
    """

    x: Any
    fun: Any
    nfev: Any
    nit: Any
    success: Any
    status: Any

    @property
    def message(self) -> Any:
        """The reason why the run stopped. Compiled code has only `status`."""
        messages = np.array([_MESSAGES[status] for status in Status])[np.asarray(self.status)]
        return messages if messages.ndim else str(messages)

    def __getitem__(self, name: Any) -> Any:
        """Return a field by its name, as in SciPy, or by its index."""
        return getattr(self, name) if isinstance(name, str) else tuple.__getitem__(self, name)

    def __repr__(self) -> str:
        fields = {} if is_traced(self.status) else {"message": self.message}
        return "\n".join(f"{name:>8}: {x}" for name, x in (fields | self._asdict()).items())


def minimize(
    func: Callable[..., Any],
    bounds: Any = None,
    args: Any = (),
    *,
    x0: Any = None,
    start: Any = None,
    seed: Any = 0,
    maxfev: int | None = None,
    maxiter: int | None = None,
    tol: Any = 1e-14,
    patience: int = 3,
    target: Any = None,
    q: Any = 1e-4,
    xi: Any = 0.85,
    archive: int | None = None,
    ants: int = 2,
    rotation: bool | None = None,
    local_search: Callable[..., Any] | str | None = None,
    gradient_steps: int = 10,
    jit: bool | None = None,
) -> MinimizeResult:
    """Search for the global minimum of a function of real numbers, by `aco_r` with varied restarts.

    It computes in float64, except under `jax.jit` or `jax.vmap`, where it keeps the caller's
    precision. Arrays for `seed`, `q`, `xi` and `tol` broadcast together into a batch of runs.

    Ctrl-C returns the best so far, with the status 6. An exception from `func` propagates with the
    attribute `partial_result`: that same result, or None before the first evaluation.

    Args:
        func: `func(x, *args)` returns one number for `x` of shape [n], in JAX or in plain Python.
            NaN marks a point as infeasible.
        bounds: A (low, high) pair for each variable, or a `scipy.optimize.Bounds`.
        args: Further arguments of `func`. New floats and arrays do not recompile.
        x0: The first point, [n].
        start: The box from which the first points are drawn. By default `bounds`.
        seed: An integer, a JAX key, or None for a random seed.
        maxfev: The maximum number of evaluations in each run. Without `maxiter`, by default
            30,000 (n + 3).
        maxiter: The maximum number of iterations in each run.
        tol: The relative tolerance at which a search has converged.
        patience: Stop after this many consecutive rounds of restarts without an improvement. With
            0 there is one search, which is ACO_R as published.
        target: Stop as soon as the value is this low.
        q, xi, archive, ants, rotation: As in `aco_r`.
        local_search, gradient_steps, jit: As in `real_vector`.

    Returns:
        A `MinimizeResult`.
    """
    if not callable(func):
        raise TypeError(f"func must be a function of one vector, not {func!r}")
    is_in_trace = is_tracing()
    with nullcontext() if is_in_trace else jax.enable_x64(True):
        problem = real_vector(
            _bind_arguments(func, args if isinstance(args, tuple) else (args,)),
            bounds,
            start=start,
            x0=x0,
            optimum=target,
            jit=jit,
            local_search=local_search,
            gradient_steps=gradient_steps,
            name="func",
        )
        restarts = "varied" if np.any(patience) else "same"
        algorithm = aco_r(
            q, xi, archive=archive, ants=ants, rotation=rotation, restarts=restarts, tol=tol
        ).resolve_defaults(problem)
        rule = _build_stopping_rule(algorithm, problem, maxfev, maxiter, patience)
        runs, shape = _broadcast_runs(algorithm, problem, _parse_seeds(seed), rule)
        build_result = partial(_build_result, shape)
        if not is_in_trace:
            return run_eagerly(runs, partial(build_result, runs))
        if problem.has_host_cost:
            reason = problem.objective.host_reason
            raise TypeError(f"under jax.jit or jax.vmap, func must be in JAX, but {reason}")
        result = call_with_precision(problem, lambda x: build_result(x, run_traced(x)), runs)
        return MinimizeResult(*map(export_values, result))


def _build_result(shape: tuple[int, ...], runs: Runs, outcomes: Outcomes) -> MinimizeResult:
    """Add each run's status to `outcomes`, whose arrays are NumPy's unless they are traced."""
    xp: Any = np if isinstance(outcomes.x, np.ndarray) else jnp
    problem, algorithms = runs.sampler.problem, runs.algorithms
    magnitude = 1 + abs(problem.start.low) + abs(problem.start.high)
    max_magnitude = get_max_bound(problem.dtype) / 4 / _DIVERGENCE_FACTOR
    divergence_bound = xp.minimum(magnitude, max_magnitude) * _DIVERGENCE_FACTOR
    has_target = xp.broadcast_to(problem.reaches_target(outcomes.fun), outcomes.fun.shape)
    has_ended = has_target | outcomes.has_converged | (outcomes.nit >= runs.rules.max_iterations)
    conditions = {
        Status.PARAMETER: xp.isnan(algorithms.q + algorithms.xi + algorithms.tol),
        Status.INTERRUPTED: ~has_ended & (xp is np),  # Nothing interrupts a traced run.
        Status.INFEASIBLE: outcomes.fun == np.inf,
        Status.TARGET: has_target,
        Status.DIVERGED: (abs(outcomes.x) > divergence_bound[None]).any(axis=1),
        Status.CONVERGED: outcomes.has_converged,
    }
    status = xp.select(list(conditions.values()), list(map(int, conditions)), int(Status.BUDGET))
    fields = *outcomes[:4], status <= Status.TARGET, status
    arrays = [x.reshape(shape + x.shape[1:]) for x in fields]
    return MinimizeResult(*(x.item() if xp is np and not x.ndim else x for x in arrays))


def _bind_arguments(func: Callable[..., Any], args: tuple[Any, ...]) -> Partial:
    """Bind floats and arrays as leaves, so that new values do not recompile. The rest is static."""

    def is_leaf(x: Any) -> bool:
        is_array = isinstance(x, np.ndarray | jax.Array) and jnp.issubdtype(x.dtype, jnp.number)
        return is_array or isinstance(x, float)

    def call(leaves: dict[int, Any], x: Any) -> Any:
        return func(x, *[leaves.get(index, argument) for index, argument in enumerate(args)])

    return Partial(call, {index: x for index, x in enumerate(args) if is_leaf(x)})


def _build_stopping_rule(
    algorithm: AcoR, problem: RealVector, maxfev: Any, maxiter: Any, patience: Any
) -> StoppingRule:
    per_iteration = algorithm.ants * problem.evaluations_per_ant
    initial = int(not problem.has_host_cost)  # Only compiled code evaluates the point of t = 0.
    if maxfev is None:
        default = max(algorithm.get_default_evaluations(problem), initial + per_iteration)
        maxfev = min(default, MAX_EVALUATIONS) if maxiter is None else MAX_EVALUATIONS
    maxfev = validate_size("maxfev", maxfev, initial + per_iteration, MAX_EVALUATIONS)
    iterations = (maxfev - initial) // per_iteration
    if maxiter is not None:
        iterations = min(iterations, validate_size("maxiter", maxiter, 1, 2**31 - 1))
    patience = validate_size("patience", patience, 0, 10**9)
    return StoppingRule(np.int32(iterations), np.int32(patience))


def _parse_seeds(seed: Any) -> Any:
    """Return keys of shape [..., 2]. As elsewhere, a last axis of two uint32 is one key."""
    seed = unwrap_key(seed)
    if getattr(seed, "dtype", None) == np.uint32 and np.shape(seed)[-1:] == (2,):
        return seed
    if has_traced_leaves(seed):
        seed = jnp.asarray(seed)
        return jax.vmap(seed_to_key)(seed.ravel()).reshape(*seed.shape, 2)
    seed = np.asarray(np.random.default_rng().integers(2**32) if seed is None else seed)
    return np.array([seed_to_key(x) for x in seed.ravel().tolist()]).reshape(*seed.shape, 2)


def _broadcast_runs(
    algorithm: AcoR, problem: RealVector, keys: Any, rule: StoppingRule
) -> tuple[Runs, tuple[int, ...]]:
    """Return the flattened batch of runs, and its original shape."""
    shapes = {name: np.shape(getattr(algorithm, name)) for name in ("q", "xi", "tol")}
    shapes["seed"] = keys.shape[:-1]
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"the shapes of a batch must broadcast together, not {shapes}") from None
    run_count = validate_size("the number of runs", math.prod(shape), 1, MAX_MINIMIZE_RUNS)

    def flatten(values: Any, *item_shape: int) -> Any:
        xp = get_array_module(values)
        return xp.broadcast_to(values, (*shape, *item_shape)).reshape(run_count, *item_shape)

    algorithms = jax.tree.map(flatten, algorithm)
    sampler = SequentialIterationSampler(jax.tree.map(lambda x: x[0], algorithms), problem)
    return Runs(sampler, algorithms, flatten(keys, 2), jax.tree.map(flatten, rule)), shape
