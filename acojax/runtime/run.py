"""`run`, one complete run as a pure function, and every entry point's choice of sampler."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.backend.compat import has_traced_leaves, is_traced, is_tracing
from acojax.backend.devices import has_cpu_threads, use_one_core_if
from acojax.backend.jaxpr_analysis import may_lose_fusion
from acojax.backend.precision import call_with_precision, export_values
from acojax.backend.programs import Call, Program
from acojax.engine.ask_tell import choose_sampler, needs_leap
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Algorithm, Problem, check_pair
from acojax.engine.loops import Carry
from acojax.engine.metrics import MetricAccumulator, MetricValues, get_window
from acojax.engine.random import seed_to_key
from acojax.engine.sampler import (
    KERNEL,
    ErrorCode,
    Interval,
    Sampler,
    make_reproducible,
    raise_error_codes,
    start_run,
)
from acojax.engine.simulation import Simulation, mask_initial_f_max, mask_values, simulate
from acojax.kernels.self_test import require_correct_kernels, should_use_kernels
from acojax.limits import MAX_RUN_T, MAX_TRACE_ROWS, check_limit
from acojax.validation import validate_integer, validate_size, warn_caller


class RunResult(NamedTuple):
    """The result of `run`. Under `vmap` every array has leading batch axes.

    Attributes:
        T: The first iteration whose candidate is optimal, or `t_max`. Evaluations are T + 1.
        solved: Whether the optimum was found.
        f_max: The best fitness found.
        best: The best candidate, [n].
        accepted: The number of accepted candidates, including the first, or None if the algorithm
            has no acceptance rule.
        averages: With `indicators`, each indicator's mean over [T/4, 3T/4].
        final: With `indicators`, each indicator after the last iteration.
        trace: With `trace_stride`, `t` and each indicator at t = 0, stride, ...; NaN after T.
        fault: The code of an error that compiled code cannot raise, or 0. See `check`.
    """

    T: Array
    solved: Array
    f_max: Array
    best: Array
    accepted: Array | None
    averages: MetricValues | None
    final: MetricValues | None
    trace: MetricValues | None
    fault: Array

    @property
    def cost(self) -> Array:
        """The lowest cost found, `-f_max`, for a problem that minimises."""
        return -self.f_max

    def check(self) -> "RunResult":
        """Return the result, or raise a `ValueError` for a NaN fitness or a bad traced argument.

        `run` calls this itself, except inside `jit` or `vmap`. There a failed run has T = -1 and a
        NaN `f_max`, and you can call this outside the transformation.
        """
        raise_error_codes(np.asarray(self.fault))
        return self


class KernelPolicy(NamedTuple):
    """When to use a GPU kernel that covers the algorithm and problem, if `engine` is not "kernel".

    Attributes:
        is_preferred: True or False, or None to prefer it with `engine="auto"` on suitable GPUs.
        t_max: The last iteration. A long run keeps the "leap" engine, which skips rejected ants.
        is_remote: Whether other processes run the kernel, and so must do its self-test.
    """

    is_preferred: bool | None = False
    t_max: Any = 0
    is_remote: bool = False


class _RunOptions(NamedTuple):
    has_indicators: bool
    trace_stride: int
    trace_row_count: int


def run(
    algorithm: Algorithm,
    problem: Problem,
    seed: Any = 0,
    *,
    t_max: Any = 1_000_000,
    indicators: bool = False,
    trace_stride: int | None = None,
    engine: str = "auto",
) -> RunResult:
    """Run an algorithm until it finds the optimum or has completed iteration `t_max`.

    It works under `jit` and `vmap`. New values of the parameters, `seed` and (without a trace)
    `t_max` reuse the compiled program.

    Args:
        algorithm: Such as `mmas(0.1)`.
        problem: Such as `onemax(1000)`.
        seed: An integer or a JAX key.
        t_max: The last iteration; the first is 0. For a colony it counts solutions.
        indicators: Whether to compute `averages` and `final`. This replays the run.
        trace_stride: Record the indicators every `trace_stride` iterations. By default, never.
        engine: "auto" for the fastest exact sampler, "step" to call `ask` and `tell` directly, or
            "kernel" for a GPU kernel. All have the same distribution, but not the same samples.

    Returns:
        A `RunResult`.
    """
    check_pair(algorithm, problem)
    problem.check_traceable()
    t_max = validate_integer("t_max", t_max, 0, MAX_RUN_T)
    row_count = 0
    if trace_stride is not None:
        trace_stride = validate_size("trace_stride", trace_stride, 1, MAX_RUN_T)
        t_max = validate_size("t_max", t_max, 0, MAX_RUN_T)
        row_count = count_trace_rows("trace_stride", t_max, trace_stride)
    options = _RunOptions(bool(indicators), trace_stride or 0, row_count)
    if is_traced(t_max):
        t_max = jnp.where(t_max <= MAX_RUN_T, t_max.astype(jnp.int32), -1)
    else:
        t_max = np.int32(t_max)
    arguments = algorithm, problem, seed_to_key(seed), t_max
    result = call_with_precision(problem, partial(_dispatch_run, options, engine), *arguments)
    result = jax.tree.map(export_values, result)
    return result if is_traced(result.fault) else result.check()


def select_sampler(
    algorithm: Algorithm, problem: Problem, engine: str, is_batched: bool, policy: KernelPolicy
) -> Sampler:
    """Return the sampler for `engine`. Raise a `ValueError` if its kernel fails the self-test."""

    def prefers_kernel(can_leap: bool) -> bool:
        if needs_leap(can_leap, policy.t_max):
            return False
        if policy.is_preferred is None:
            return engine == "auto" and should_use_kernels()
        return policy.is_preferred

    sampler = choose_sampler(algorithm, problem, engine, is_batched, prefers_kernel)
    if not policy.is_remote:
        check_kernel(sampler)
    return sampler


def check_kernel(sampler: Sampler) -> None:
    if sampler.name == KERNEL:
        require_correct_kernels()


def count_trace_rows(name: str, t_max: int, stride: int) -> int:
    """Return the validated length of a trace. `name` is the parameter that gives `stride`."""
    row_count = t_max // stride + 1
    check_limit(f"{name} {stride} is too small: the trace's row count", row_count, MAX_TRACE_ROWS)
    return row_count


def _dispatch_run(
    options: _RunOptions, engine: str, algorithm: Algorithm, problem: Problem, key: Any, t_max: Any
) -> RunResult:
    is_cpu = jax.default_backend() == "cpu"
    sampler = select_sampler(algorithm, problem, engine, not is_cpu, KernelPolicy(None, t_max))
    arguments = sampler.pad(), key, t_max
    is_concrete = is_cpu and not has_traced_leaves(arguments)
    uses_one_core = is_concrete and (sampler.is_fusible or sampler.name == KERNEL)
    if is_tracing() and has_cpu_threads():
        _warn_if_unfused(_run.bind(options, *arguments))
    with use_one_core_if(uses_one_core):
        result = _run(options, *arguments)
    if uses_one_core and not is_traced(result.fault):  # Move it to the caller's client.
        result = jax.device_get(result)
        return jax.device_put(result._replace(best=problem.trim_solution(result.best)))
    return result._replace(best=problem.trim_solution(result.best))


def _warn_if_unfused(call: Call) -> None:
    """A nested `jit` can set neither the client nor XLA's options, so only the caller can help."""
    if may_lose_fusion(call.trace().jaxpr.jaxpr):
        warn_caller(
            "acojax.run may be many times slower inside this jax.jit or jax.vmap, because XLA "
            "does not fuse a loop over arrays this large on a CPU with several threads: make the "
            "outermost call inside `with acojax.one_core():`, or use acojax.sweep"
        )


@partial(Program, static_count=1)
@make_reproducible
def _run(options: _RunOptions, sampler: Sampler, key: Array, t_max: Array) -> RunResult:
    sampler, progress = start_run(sampler, key)
    error_code = jnp.where(t_max < 0, int(ErrorCode.T_MAX), progress.error_code)
    progress = progress._replace(error_code=error_code)
    has_metrics = options.has_indicators or options.trace_row_count
    metrics = MetricAccumulator.create(sampler, progress, None) if has_metrics else None
    initial = Carry(progress, metrics, jnp.bool_(False))
    end, T, sums, trace = simulate(partial(_run_passes, options), sampler, initial, t_max)

    state, sampler_state, solved, error_code = end.progress
    has_error = error_code != int(ErrorCode.NONE)
    averages = final = None
    if options.has_indicators:
        first, stop = get_window(T)
        averages = {name: x / (stop - first).astype(jnp.float32) for name, x in sums.items()}
        averages = mask_initial_f_max(mask_values(averages, has_error), T == 0)
        final = {name: x for name, x in end.metrics.latest_values.items() if name != "f"}
        final = mask_values(final, has_error)
    f_max = jnp.where(has_error, jnp.nan, sampler.problem.value(state.score))
    best = sampler.get_best(state, sampler_state)
    accepted = state.accepted and state.accepted.count()
    return RunResult(T, solved, f_max, best, accepted, averages, final, trace, error_code)


def _run_passes(options: _RunOptions, simulation: Simulation, initial: Carry, t_max: Array) -> Any:
    """Run to the end, which gives T. For the indicators, run again through [T/4, 3T/4]."""
    trace = sums = None
    to_counter = WideCounter.from_integer
    if options.trace_row_count:
        t = jnp.arange(options.trace_row_count, dtype=jnp.int32) * options.trace_stride
        times = to_counter(jnp.append(t, t_max + 1))
        end, trace = simulation.trace(initial, times, options.trace_stride)
        trace = {"t": t} | {name: column[:-1] for name, column in trace.items()}
    else:
        interval = Interval(to_counter(t_max + 1), to_counter(t_max + 1))
        end = simulation.advance(initial, interval, False)

    state, _, solved, error_code = end.progress
    has_error = error_code != int(ErrorCode.NONE)
    T = jnp.where(has_error, -1, jnp.where(solved, state.t.count() - 1, t_max))
    if options.has_indicators:
        replayed = simulation.advance(initial, Interval(*map(to_counter, get_window(T))), True)
        assert replayed.metrics is not None
        sums = replayed.metrics.sums
    return end, T, sums, trace
