"""The colonies of a `solve`, and the compiled programs that start and advance them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from acojax.backend.devices import get_single_thread_device
from acojax.backend.primitives import compile_fused
from acojax.backend.programs import START_OPTIONS, TRACING_LOCK, Call, Program, jit_loop
from acojax.engine.iterative import IterationSampler
from acojax.engine.random import run_key
from acojax.engine.sampler import make_reproducible
from acojax.runtime.chunking import check_deadline, wait_for_results
from acojax.runtime.host_objective import HostObjectiveLoop
from acojax.runtime.workers import WorkerPool, compile_programs
from acojax.solver.checkpoint import Checkpoint


class ColonyPool:
    """Colonies that advance concurrently, each in a worker thread.

    The caller's thread only waits. So at `deadline` it can raise `DeadlineExceeded`, and on Ctrl-C
    `KeyboardInterrupt`, while `states` still holds the result of the last complete chunk.
    """

    def __init__(self, sampler: IterationSampler, deadline: float) -> None:
        self._device = get_single_thread_device() if sampler.is_fusible else None
        self._program = jit_loop(_iterate, sampler.is_fusible)
        self._sampler, self.deadline = jax.device_put(sampler, self._device), deadline
        self._workers = WorkerPool()
        self.states: list[Any] = []

    def start(
        self, key: np.ndarray, colony_count: int, checkpoint: Checkpoint | None, has_solution: bool
    ) -> None:
        """Initialise or restore `states`, and compile. Colony c has the key of a sweep's run c."""
        sampler = self._sampler

        def init_states() -> list[Any]:
            # If there is a solution to fall back on, compiling the chunks is more urgent.
            with TRACING_LOCK if has_solution else nullcontext():
                compile_start = _init_state.bind(sampler, key, np.uint32(0)).lower()
            compile_start()
            return [_init_state(sampler, key, np.uint32(index)) for index in range(colony_count)]

        compilation = self._workers.submit(self._compile, key, colony_count)
        [states] = self._run_tasks(init_states)
        if checkpoint:
            states = checkpoint.load_states(sampler.algorithm, states, self._evaluate)
        self.states = jax.device_put(states, self._device)
        # Last, so that there are initial solutions if the deadline passes.
        wait_for_results([compilation], self.deadline)

    def iterate(self, count: int, algorithm: Any) -> None:
        """Advance every colony by `count` iterations, with the parameters of `algorithm`."""
        sampler = replace(self._sampler, algorithm=jax.device_put(algorithm, self._device))
        self.states = self._advance_states(sampler, np.int32(count))

    def close(self) -> None:
        self._workers.close(wait=False)

    def _evaluate(self, solution: np.ndarray) -> Any:
        """Return the cost of `solution` as a colony stores it."""
        return self._run_tasks(partial(_compute_cost, self._sampler.problem, solution))[0]

    def _advance_states(self, sampler: IterationSampler, count: np.int32) -> list[Any]:
        return self._run_tasks(*(partial(self._program, sampler, x, count) for x in self.states))

    def _bind_chunk(self, states: list[Any]) -> Call:
        return self._program.bind(self._sampler, states[0], np.int32(0))

    def _compile(self, key: np.ndarray, colony_count: int) -> None:
        sharding = self._device and jax.device_put(0, self._device).sharding

        def bind_chunk() -> Call:
            state = _init_state.bind(self._sampler, key, np.uint32(0)).get_output_types(sharding)
            return self._bind_chunk([state] * colony_count)

        compile_programs([bind_chunk])

    def _run_tasks(self, *tasks: Callable[[], Any]) -> list[Any]:
        futures = [self._workers.submit(lambda f: jax.block_until_ready(f()), x) for x in tasks]
        return wait_for_results(futures, self.deadline)


class BatchedColonyPool(ColonyPool):
    """All colonies in one program, so that their ants share each launch of the tour kernel."""

    def _advance_states(self, sampler: IterationSampler, count: np.int32) -> list[Any]:
        return self._run_tasks(partial(_iterate_batch, sampler, self.states, count))[0]

    def _bind_chunk(self, states: list[Any]) -> Call:
        return _iterate_batch.bind(self._sampler, states, np.int32(0))


class HostColonyPool(ColonyPool):
    """One colony with the host objective `evaluate`. The deadline is checked before each call."""

    def __init__(
        self, sampler: IterationSampler, deadline: float, evaluate: Callable[[np.ndarray], float]
    ) -> None:
        super().__init__(sampler, deadline)
        self._objective = evaluate

    @property
    def states(self) -> list[Any]:
        return [self._loop.get_report()] if self._loop else self._initial_states

    @states.setter
    def states(self, states: list[Any]) -> None:
        self._initial_states = states
        self._loop: HostObjectiveLoop | None = None

    def iterate(self, count: int, algorithm: Any) -> None:
        if self._loop is None:
            start = Partial(_get_state, self._initial_states[0])
            self._loop = HostObjectiveLoop(self._sampler, start, Partial(_report_state))
        self._loop.run(self._evaluate, count)

    def _evaluate(self, solution: np.ndarray) -> float:
        check_deadline(self.deadline)
        return self._objective(solution)

    def _compile(self, key: np.ndarray, colony_count: int) -> None:
        """Do nothing: the loop compiles its programs when it first calls them."""


def _get_state(state: Any, sampler: IterationSampler) -> Any:
    return state


def _report_state(sampler: IterationSampler, state: Any) -> tuple[bool, Any]:
    return True, state


@partial(Program, options=START_OPTIONS)
@make_reproducible
def _init_state(sampler: IterationSampler, key: Array, colony_index: Array) -> Any:
    return sampler.algorithm.init_state(sampler.problem, run_key(key, colony_index))


@make_reproducible
def _iterate(sampler: IterationSampler, state: Any, count: Array) -> Any:
    def run_loop(sampler: IterationSampler, state: Any, count: Array) -> Any:
        return lax.fori_loop(0, count, lambda _, state: sampler.iterate(state), state)

    return (compile_fused(run_loop) if sampler.is_fusible else run_loop)(sampler, state, count)


@Program
def _iterate_batch(sampler: IterationSampler, states: list[Any], count: Array) -> list[Any]:
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    batch = jax.vmap(_iterate, (None, 0, None))(sampler, batch, count)
    return [jax.tree.map(itemgetter(index), batch) for index in range(len(states))]


@Program
@make_reproducible
def _compute_cost(problem: Any, solution: Array) -> Array:
    return -problem.score(solution)
