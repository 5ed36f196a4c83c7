"""The compiled programs that start and advance a batch of runs, and the cells that share them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from acojax.backend.devices import use_one_core_if
from acojax.backend.primitives import compile_fused
from acojax.backend.programs import START_OPTIONS, Call, Program, jit_loop
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Algorithm, Problem
from acojax.engine.lane_loop import run_lane_loop
from acojax.engine.loops import Carry, run_batched_loop, run_sequential_loop
from acojax.engine.metrics import History, MetricAccumulator, MetricValues
from acojax.engine.persistent import Capacity, Chunk, Records, advance_runs, read_records
from acojax.engine.random import Stream, derive_key, run_key
from acojax.engine.sampler import KERNEL, Interval, Progress, Sampler, make_reproducible, start_run
from acojax.kernels.threads import get_block_size
from acojax.runtime.workers import compile_programs

_TILE_COUNT = 8  # Evaluating a record takes several times its own memory.
_MAX_BUNDLED_BATCH_SIZE = 2048  # A batch with more runs fills a GPU alone.
_MAX_GROUP_COUNT = 8  # Each adds about 50 pointers to the kernel's 4 KB of parameters.


class ProgramOptions(NamedTuple):
    """The static arguments of a program, besides its sampler."""

    is_sequential: bool
    """Whether the runs take turns in a fused loop, rather than being vectorised with `vmap`."""
    indicators: tuple[str, ...]
    history_capacity: int
    record_capacity: int
    """The number of states that a run of the persistent kernel can record in one launch."""
    uses_lanes: bool = False
    """Whether the fused loop advances several runs at once, as its SIMD lanes."""


class RunState(NamedTuple):
    """One run, or a batch of them. A batch shares the rest of its sampler, above all its data."""

    algorithm: Algorithm
    instance: Problem | None
    """The run's problem, if each run draws one."""
    progress: Progress
    metrics: MetricAccumulator | None

    def build_sampler(self, shared: Sampler) -> Sampler:
        return replace(shared, algorithm=self.algorithm, problem=self.instance or shared.problem)


class ChunkOutcome(NamedTuple):
    """The values that the host reads after a chunk."""

    is_halted: Any
    f_max: Any
    history: History | None


@dataclass(frozen=True, eq=False)
class Group:
    """The cells that share their programs: one algorithm structure on one problem.

    Attributes:
        sampler: That of the first cell.
        cells: The indices of the cells. Row `cell * run_count + run` of the sweep is one run.
        algorithms: Those of the cells, stacked.
        batch_size: The length of the programs' batch axis.
        is_padded: Whether `sampler` and `algorithms` are results of `Sampler.pad`.
    """

    sampler: Sampler
    cells: np.ndarray
    algorithms: Algorithm
    run_count: int
    key: np.ndarray
    t_max: int
    options: ProgramOptions
    batch_size: int
    is_x64: bool
    is_padded: bool

    @property
    def rows(self) -> np.ndarray:
        return (self.cells[:, None] * self.run_count + np.arange(self.run_count)).ravel()

    @contextmanager
    def use_settings(self) -> Iterator[None]:
        """Set the precision and the device with which any process runs the group's programs."""
        is_reference = self.sampler.name == KERNEL and jax.default_backend() == "cpu"
        uses_one_core = self.options.is_sequential or is_reference
        with jax.enable_x64(self.is_x64), use_one_core_if(uses_one_core):
            yield

    def compute_code_digest(self) -> str:
        with jax.enable_x64(self.is_x64):
            return self.sampler.compute_code_digest()

    def has_callback(self) -> bool:
        with jax.enable_x64(self.is_x64):
            return self.sampler.has_callback()

    def pad_to_batch_size(self, values: np.ndarray) -> np.ndarray:
        """Pad `values` to length `self.batch_size` by repeating its last element."""
        return values[np.minimum(np.arange(self.batch_size), len(values) - 1)]

    def start_runs(self, rows: np.ndarray) -> RunState:
        return _start_runs(*self._get_start_arguments(rows))

    def get_state_types(self) -> RunState:
        return self.bind_start().get_output_types()

    def get_chunk_types(self) -> tuple[Any, ...]:
        """Return arguments of the types of `get_chunk_program(self.options)`."""
        zeros = np.zeros(self.batch_size, np.int32)
        interval = Interval(WideCounter.from_integer(zeros), WideCounter.from_integer(zeros))
        return self.sampler, self.get_state_types(), interval, zeros

    def bind_start(self) -> Call:
        return _start_runs.bind(*self._get_start_arguments(self.cells[:1] * self.run_count))

    def bind_chunk(self) -> Call:
        return get_chunk_program(self.options).bind(*self.get_chunk_types())

    def _get_start_arguments(self, rows: np.ndarray) -> list[Any]:
        cells, run_indices = np.divmod(self.pad_to_batch_size(rows), self.run_count)
        indices = np.searchsorted(self.cells, cells)
        algorithms = jax.tree.map(lambda x: x[indices], self.algorithms)
        return [self.options, self.sampler, self.key, algorithms, run_indices.astype(np.int32)]


@dataclass(frozen=True, eq=False)
class Bundle:
    """The groups that advance together: several in one kernel launch, or otherwise just one."""

    groups: tuple[Group, ...]

    def advance(self, chunks: list[tuple[Any, ...]]) -> list[Any]:
        """Return the results of `_advance_batch` for each group, given its arguments."""
        options = tuple(group.options for group in self.groups)
        if self.groups[0].sampler.is_persistent:
            return advance_chunks(options, chunks)
        return [get_chunk_program(*options)(*chunks[0])]

    def compile(self) -> None:
        functions: list[Callable[[], Call]] = [self.groups[0].bind_chunk]
        if self.groups[0].sampler.is_persistent:
            indices = [i for i, group in enumerate(self.groups) if group.options.indicators]
            functions = [self.bind_launch, *(partial(self._bind_reader, i) for i in indices)]
        with self.groups[0].use_settings():
            compile_programs(functions + [group.bind_start for group in self.groups])

    def bind_launch(self) -> Call:
        options = tuple(group.options for group in self.groups)
        return _get_launcher().bind(options, [group.get_chunk_types() for group in self.groups])

    def _bind_reader(self, index: int) -> Call:
        group, (_, _, records) = self.groups[index], self.bind_launch().get_output_types()[index]
        return get_reader(group.options).bind(group.sampler, group.get_state_types(), records)


def bundle_groups(groups: list[Group]) -> list[Bundle]:
    """Bundle the persistent groups that have small batches and the same block size."""
    compatible: dict[Any, list[Any]] = defaultdict(list)
    for group in groups:
        sampler: Any = group.sampler
        can_share = sampler.is_persistent and group.batch_size <= _MAX_BUNDLED_BATCH_SIZE
        compatible[get_block_size(sampler.thread_count) if can_share else group].append(group)
    return [
        Bundle(x) for members in compatible.values() for x in batched(members, _MAX_GROUP_COUNT)
    ]


@partial(Program, static_count=1, options=START_OPTIONS)
@make_reproducible
def _start_runs(options: ProgramOptions, shared: Sampler, key: Array, *batch: Any) -> RunState:
    """Return the initial states, given each batch element's algorithm and run index."""

    def start(algorithm: Algorithm, run_index: Array) -> RunState:
        sampler, progress = start_run(replace(shared, algorithm=algorithm), run_key(key, run_index))
        names = options.indicators
        metrics = MetricAccumulator.create(sampler, progress, names) if names else None
        instance = None if sampler.problem is shared.problem else sampler.problem
        return RunState(algorithm, instance, progress, metrics)

    return jax.vmap(start)(*batch)


@cache
def get_chunk_program(options: ProgramOptions) -> Any:
    return jit_loop(partial(_advance_batch, options), options.is_sequential)


@make_reproducible
def _advance_batch(options: ProgramOptions, shared: Sampler, *batch: Any) -> Any:
    """Return ((progress, metrics), `ChunkOutcome`), given each run's state, interval and budget.

    A budget counts events. The batched loop rounds it up to complete blocks, and 0 halts the run.
    """

    def advance(shared: Sampler, run: RunState, interval: Interval, budget: Array) -> Any:
        sampler, history = run.build_sampler(shared), None
        if options.history_capacity:
            fitness = jax.eval_shape(sampler.problem.value, run.progress.state.score)
            history = History.create(options.history_capacity, fitness.dtype == "float64")
        carry = Carry(run.progress, run.metrics, budget == 0, history)
        run_loop = run_sequential_loop if options.is_sequential else run_batched_loop
        carry = run_loop(sampler, carry, interval, budget)
        f_max = sampler.problem.value(carry.progress.state.score)
        return (carry.progress, carry.metrics), ChunkOutcome(carry.halted, f_max, carry.history)

    def advance_sequentially(shared: Sampler, batch: tuple[Any, ...]) -> Any:
        return lax.map(lambda element: advance(shared, *element), batch)

    if options.uses_lanes:
        return _advance_in_lanes(shared, *batch)
    if options.is_sequential:
        return compile_fused(advance_sequentially)(shared, batch)
    return jax.vmap(partial(advance, shared))(*batch)


def _advance_in_lanes(shared: Sampler, runs: RunState, interval: Interval, budget: Array) -> Any:
    """`_advance_batch` for `ProgramOptions.uses_lanes`."""
    samplers = jax.vmap(lambda run: run.build_sampler(shared))(runs)
    carry = run_lane_loop(samplers, Carry(runs.progress, None, budget == 0), interval, budget)
    f_max = jax.vmap(lambda x, score: x.problem.value(score))(samplers, carry.progress.state.score)
    return (carry.progress, None), ChunkOutcome(carry.halted, f_max, None)


@Program
@make_reproducible
def estimate_indicators(shared: Sampler, sample_index: Array, runs: RunState) -> MetricValues:
    """Return each run's random estimates, which are independent for each `sample_index`."""

    def estimate(run: RunState) -> MetricValues:
        sampler, (state, sampler_state, *_) = run.build_sampler(shared), run.progress
        if (model := sampler.get_model(state, sampler_state)) is None:
            return {}
        key = derive_key(state.key, WideCounter.zero(), Stream.ESTIMATE, sample_index)
        return sampler.problem.estimate_indicators(model, state.score, key)

    return jax.vmap(estimate)(runs)


@jax.jit
def take_runs(runs: RunState, indices: Array) -> RunState:
    return jax.tree.map(lambda x: x[indices], runs)


def advance_chunks(options: tuple[ProgramOptions, ...], chunks: list[Any]) -> list[Any]:
    """Return the results of `_advance_batch` for several groups from one kernel launch."""
    results = []
    for group_options, (shared, runs, *_), ((progress, metrics), outcome, records) in zip(
        options, chunks, _get_launcher()(options, chunks), strict=True
    ):
        if records and np.asarray(records.count).any():
            metrics = get_reader(group_options)(shared, runs._replace(metrics=metrics), records)
        results.append(((progress, metrics), outcome))
    return results


def launch_chunks(options: tuple[ProgramOptions, ...], chunks: list[Any]) -> list[Any]:
    """Return each group's (progress, metrics), its `ChunkOutcome` and its `Records`."""

    def build_chunk(shared: Sampler, run: RunState, interval: Interval, budget: Array) -> Chunk:
        carry = Carry(run.progress, run.metrics, budget == 0)
        return Chunk(run.build_sampler(shared), carry, interval, budget)

    def compute_fitness(sampler: Sampler, score: Array) -> Array:
        return sampler.problem.value(score)

    batches = [jax.vmap(partial(build_chunk, shared))(*batch) for shared, *batch in chunks]
    capacities = [Capacity(x.record_capacity, x.history_capacity) for x in options]
    results = []
    for batch, (carry, records) in zip(batches, advance_runs(batches, capacities), strict=True):
        f_max = jax.vmap(compute_fitness)(batch.sampler, carry.progress.state.score)
        outcome = ChunkOutcome(carry.halted, f_max, carry.history)
        results.append(((carry.progress, carry.metrics), outcome, records))
    return results


def _get_launcher() -> Any:
    return jit_loop(launch_chunks, jax.default_backend() == "cpu", 1)


def get_reader(options: ProgramOptions) -> Any:
    """Return the program that adds a batch's `Records` to its metrics."""
    is_cpu = jax.default_backend() == "cpu"
    return build_reader(None if is_cpu else max(options.record_capacity // _TILE_COUNT, 1))


@cache
def build_reader(tile_size: int | None) -> Any:
    def read_run(shared: Sampler, run: RunState, records: Records) -> MetricAccumulator | None:
        sampler, metrics = run.build_sampler(shared), run.metrics
        return metrics and read_records(sampler, run.progress, metrics, records, tile_size)

    def read_sequentially(shared: Sampler, runs: RunState, records: Records) -> Any:
        return lax.map(lambda arguments: read_run(shared, *arguments), (runs, records))

    if tile_size is None:
        return jit_loop(compile_fused(read_sequentially), True)
    return Program(jax.vmap(read_run, (None, 0, 0)))
