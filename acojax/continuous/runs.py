"""Executing the runs of `minimize`: traced, on CPU cores, on a GPU, or with a host objective.

Each host driver stores the latest outcomes of consecutive runs in `parts`, under the index of the
first. So they are also available after an exception.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, default_backend, lax
from jax.tree_util import Partial

from acojax.backend.devices import (
    count_cpu_cores,
    get_single_thread_device,
    use_one_core_if,
)
from acojax.backend.primitives import call_by_platform, compile_fused, update_if
from acojax.backend.programs import START_OPTIONS, Call, Program, jit_loop
from acojax.continuous.aco_r import AcoR, AcoRState
from acojax.engine.iterative import IterationSampler, SequentialIterationSampler
from acojax.engine.sampler import make_reproducible
from acojax.runtime.chunking import ChunkSizer, call_with_partial_result, run_chunks
from acojax.runtime.host_objective import HostObjectiveLoop
from acojax.runtime.workers import WorkerPool, compile_programs
from acojax.validation import is_invalid

_BLOCK_ITERATIONS = 16  # Between a GPU's checks of the stopping rule.
_FIRST_CHUNK_STEPS, _CHUNK_SECONDS = 2.7e6, 0.2
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 16, 2**17  # In one call on a CPU core.
_BATCHES_PER_CORE = 4  # Runs differ in length, and small batches balance the load.


class StoppingRule(NamedTuple):
    max_iterations: Any
    max_stagnant_rounds: Any

    def has_converged(self, state: AcoRState) -> Array:
        return (state.search_count > 0) & (state.stagnant_round_count >= self.max_stagnant_rounds)

    def should_continue(self, sampler: IterationSampler, state: AcoRState) -> Array:
        has_ended = self.has_converged(state) | sampler.problem.is_optimal(state.score)
        is_running = ~has_ended & (state.iteration < self.max_iterations)
        return is_running & ~jnp.array([*map(is_invalid, jax.tree.leaves(sampler.algorithm))]).any()


class Runs(NamedTuple):
    """A batch of runs. Every field but `sampler` has a row for each run."""

    sampler: IterationSampler
    algorithms: AcoR
    keys: Any
    rules: StoppingRule

    def build_sampler(self, algorithm: AcoR) -> IterationSampler:
        return replace(self.sampler, algorithm=algorithm)

    def take(self, indices: Any) -> "Runs":
        return Runs(self.sampler, *jax.tree.map(lambda x: x[indices], self[1:]))

    def take_padded(self, first: int, count: int, batch_size: int) -> "Runs":
        """Return `count` runs from `first` on, followed by padding that does no iterations."""
        batch = self.take(np.minimum(first + np.arange(batch_size), len(self.keys) - 1))
        return batch.limit_iterations(np.where(np.arange(batch_size) < count, 2**31 - 1, 0))

    def limit_iterations(self, limit: Any) -> "Runs":
        max_iterations = np.minimum(self.rules.max_iterations, limit).astype(np.int32)
        return self._replace(rules=self.rules._replace(max_iterations=max_iterations))


class Outcomes(NamedTuple):
    """Each field has a row for each run. The first four are those of `MinimizeResult`."""

    x: Any
    fun: Any
    nfev: Any
    nit: Any
    has_converged: Any

    @staticmethod
    def from_states(runs: Runs, states: AcoRState) -> "Outcomes":
        evaluations_per_iteration = runs.algorithms.ants * runs.sampler.problem.evaluations_per_ant
        nfev = states.iteration * evaluations_per_iteration + 1  # With the point of t = 0.
        has_converged = runs.rules.has_converged(states)
        return Outcomes(states.best, 0 - states.score, nfev, states.iteration, has_converged)

    @staticmethod
    def from_parts(runs: Runs, parts: "dict[int, Outcomes]") -> "Outcomes":
        """Concatenate `parts`. A run that they lack has evaluated no point."""
        count, problem = len(runs.keys), runs.sampler.problem
        outcomes = Outcomes(
            x=np.full((count, problem.n), np.nan, problem.dtype),
            fun=np.full(count, np.inf, problem.dtype),
            nfev=np.zeros(count, np.int32),
            nit=np.zeros(count, np.int32),
            has_converged=np.zeros(count, bool),
        )
        for first, part in parts.copy().items():  # Another thread may still add to `parts`.
            for column, values in zip(outcomes, part, strict=True):
                column[first : first + len(values)] = values
        return outcomes


def run_traced(runs: Runs) -> Outcomes:
    return Outcomes.from_states(runs, _advance_batch(runs, _init_batch(runs)))


def run_eagerly(runs: Runs, build_result: Callable[[Outcomes], Any]) -> Any:
    """Return the result of all runs, or after Ctrl-C the best so far."""
    parts: dict[int, Outcomes] = {}
    problem = runs.sampler.problem

    def build_current_result() -> Any:
        return build_result(Outcomes.from_parts(runs, parts)) if parts else None

    def complete_runs() -> Any:
        if problem.has_host_cost:
            for index in range(len(runs.keys)):
                _run_on_host(runs.take(index), problem.exact_cost, partial(setitem, parts, index))
        elif default_backend() == "cpu":
            _run_on_cores(runs, parts)
        else:
            _run_in_chunks(_advance_batch, runs, _init_batch(runs), partial(setitem, parts, 0))
        return build_current_result()

    return call_with_partial_result(complete_runs, build_current_result, on_interrupt=lambda: None)


def _run_on_cores(runs: Runs, parts: dict[int, Outcomes]) -> None:
    """Every call has the same batch size, so that one program serves any number of runs."""
    run_count, is_fused = len(runs.keys), runs.sampler.is_fusible
    batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // runs.sampler.state_size))
    runs_per_batch = min(batch_size, -(-run_count // (count_cpu_cores() * _BATCHES_PER_CORE)))
    program = jit_loop(_advance_sequentially, is_fused, 1)
    padding = runs.take_padded(0, 0, batch_size)

    def bind_chunk() -> Call:
        return program.bind(is_fused, padding, _init_cpu_batch.bind(padding).get_output_types())

    def run_batch(first: int) -> None:
        count = min(runs_per_batch, run_count - first)
        batch = runs.take_padded(first, count, batch_size)

        def publish(outcomes: Outcomes) -> None:
            parts[first] = jax.tree.map(lambda x: x[:count], outcomes)

        states = _init_cpu_batch(batch)
        _run_in_chunks(partial(program, is_fused), batch, states, publish, pool.cancellation)

    with use_one_core_if(is_fused):
        compile_programs([bind_chunk, partial(_init_cpu_batch.bind, padding)])
        pool = WorkerPool(count_cpu_cores())
        try:
            for future in [pool.submit(run_batch, x) for x in range(0, run_count, runs_per_batch)]:
                future.result()
        finally:
            pool.close()


def _run_on_host(run: Runs, objective: Any, publish: Callable[[Outcomes], None]) -> None:
    """Publish the run's outcome, also if an exception ends it after the first evaluation."""
    device = get_single_thread_device() if run.sampler.is_fusible else jax.devices("cpu")[0]
    sampler, key, rule = jax.device_put((run.build_sampler(run.algorithms), *run[2:]), device)
    start, monitor = Partial(_init_run, key), Partial(_monitor_run, rule)
    loop = HostObjectiveLoop(sampler, start, monitor)
    best, best_cost, evaluation_count, has_converged = None, math.inf, 0, False

    def evaluate(point: np.ndarray) -> float:
        nonlocal best, best_cost, evaluation_count
        if (cost := objective(point)) < best_cost or best is None:
            best, best_cost = point, cost
        evaluation_count += 1
        return cost

    try:
        loop.run(evaluate)
        has_converged = loop.get_report()
    finally:
        if evaluation_count:
            iterations = evaluation_count // sampler.algorithm.ants
            fields = best, best_cost, evaluation_count, iterations, has_converged
            publish(Outcomes(*(np.array([x]) for x in fields)))


def _run_in_chunks(
    advance: Callable[[Runs, AcoRState], AcoRState],
    runs: Runs,
    states: AcoRState,
    publish: Callable[[Outcomes], None],
    cancellation: threading.Event | None = None,
) -> None:
    """Call `publish` after each chunk of iterations, until all runs have ended."""
    iteration, last_iteration = 0, int(runs.rules.max_iterations.max())
    first_size = _FIRST_CHUNK_STEPS / (runs.sampler.event_steps * len(runs.keys))
    sizer = ChunkSizer(first_size, _CHUNK_SECONDS)

    def step() -> AcoRState:
        nonlocal iteration, states
        iteration += sizer.choose_size(last_iteration - iteration)
        states = advance(runs.limit_iterations(iteration), states)
        return jax.tree.map(np.asarray, states._replace(archive=None))  # type: ignore[arg-type]

    def record(host_states: AcoRState) -> None:
        nonlocal last_iteration
        publish(Outcomes.from_states(runs, host_states))
        if host_states.iteration.max() < iteration:
            last_iteration = iteration

    run_chunks([sizer], lambda: iteration < last_iteration, step, record, cancellation)


def _init_run(key: Array, sampler: IterationSampler) -> AcoRState:
    return sampler.algorithm.init_state(sampler.problem, key)


def _monitor_run(rule: StoppingRule, sampler: IterationSampler, state: AcoRState) -> Any:
    return rule.should_continue(sampler, state), rule.has_converged(state)


def _advance_run(
    sequential: bool, sampler: IterationSampler, state: AcoRState, rule: StoppingRule
) -> AcoRState:
    """Return the state at which `rule` stops the run."""
    sampler_type = SequentialIterationSampler if sequential else IterationSampler
    iterate = sampler_type(sampler.algorithm, sampler.problem).iterate
    should_continue = partial(rule.should_continue, sampler)

    def iterate_if_running(_: Array, state: AcoRState) -> AcoRState:
        return update_if(should_continue(state), iterate, state, False)

    run_block = partial(lax.fori_loop, 0, _BLOCK_ITERATIONS, iterate_if_running)
    return lax.while_loop(should_continue, iterate if sequential else run_block, state)


@jax.jit
@make_reproducible
def _init_batch(runs: Runs) -> AcoRState:
    def init(algorithm: AcoR, key: Array) -> AcoRState:
        return _init_run(key, runs.build_sampler(algorithm))

    return jax.vmap(init)(runs.algorithms, runs.keys)


_init_cpu_batch = Program(_init_batch, options=START_OPTIONS)


def _advance_sequentially(is_fused: bool, runs: Runs, states: AcoRState) -> AcoRState:
    def advance_all(runs: Runs, states: AcoRState) -> AcoRState:
        def advance(element: tuple[Any, ...]) -> AcoRState:
            algorithm, state, rule = element
            return _advance_run(True, runs.build_sampler(algorithm), state, rule)

        return lax.map(advance, (runs.algorithms, states, runs.rules))

    return (compile_fused(advance_all) if is_fused else advance_all)(runs, states)


@jax.jit
@make_reproducible
def _advance_batch(runs: Runs, states: AcoRState) -> AcoRState:
    run_loop = partial(_advance_run, False)
    if runs.sampler.is_fusible:
        run_loop = partial(call_by_platform, partial(_advance_run, True), run_loop)

    def advance(algorithm: AcoR, state: AcoRState, rule: StoppingRule) -> AcoRState:
        return run_loop(runs.build_sampler(algorithm), state, rule)

    return jax.vmap(advance)(runs.algorithms, states, runs.rules)
