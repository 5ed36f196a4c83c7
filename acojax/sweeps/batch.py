"""A batch of runs, which advances in chunks for a few seconds and is then finished or paused.

Pass 0 takes each run to its end, which gives T. For indicators, further passes replay the window
[T/4, 3T/4]: one to each random time at which an estimate is sampled, and one to the window's end.

Format 1 fixes the keys of a paused batch's arrays: "leg" is the pass, "events" the chunk size,
"owners" the `run_indices`, and "live" the mask `is_active`.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from acojax.engine.counter import WideCounter
from acojax.engine.metrics import get_window
from acojax.engine.random import threefry
from acojax.engine.sampler import Interval, raise_error_codes
from acojax.runtime.chunking import ChunkSizer, run_chunks
from acojax.runtime.run import check_kernel
from acojax.storage import Arrays, TreeSerialiser, restore_leaf
from acojax.sweeps.programs import (
    Bundle,
    ChunkOutcome,
    Group,
    RunState,
    estimate_indicators,
    take_runs,
)

STATE_SERIALISER = TreeSerialiser("leaf/")
_RESULT_PREFIX = "found/"  # This and the keys in `_Batch.get_slice` are those of format 1.
_ESTIMATE_COUNT, _ESTIMATE_SUFFIX = 32, "_estimate"  # The count is for each run's window.
_SLICE_SECONDS, _CHUNK_SECONDS = 2.0, 0.2
_PAUSED_BYTES_PER_SECOND = 2**24  # A larger batch has longer slices, since a pause copies it.
_STATE_ELEMENTS_PER_SECOND = 5e6  # A larger state has longer chunks, since each copies it.
_FIRST_CHUNK_STEPS = 1.34e6
_FIRST_SAVED_STATE_EVENTS = 2000
_MAX_BUDGET = 2**30
_MAX_KERNEL_EVENTS = 2**16  # Per run: a launch lasts as long as its slowest run, however few run.
_SHRINK_FACTOR = 4  # Each new batch size needs a compilation.
_MIN_CPU_BATCH_ELEMENTS, _MIN_BATCH_ELEMENTS = 2**14, 2**21  # A smaller batch is no faster.


class Slice(NamedTuple):
    """The result columns of a finished batch, or the state of a paused one. Both have `rows`."""

    arrays: Arrays
    is_finished: bool


def run_slice(
    bundle: Bundle, tasks: Sequence[Arrays | None], cancellation: threading.Event | None = None
) -> list[Slice | None]:
    """Advance one batch of each group of `bundle` for a time slice, or none if its task is None.

    A task that has only `rows` starts a batch. Any other is the state of a paused batch.
    """
    check_kernel(bundle.groups[0].sampler)
    with bundle.groups[0].use_settings():
        batches = list(map(_Batch, bundle.groups, tasks))

        def step() -> list[Any]:
            results = bundle.advance([batch.get_chunk() for batch in batches])
            jax.block_until_ready([outcome.is_halted for _, outcome in results])
            return results

        def record(results: list[Any]) -> None:
            for batch, result in zip(batches, results, strict=True):
                batch.is_finished = batch.is_finished or batch.apply_chunk(*result)

        byte_count = sum(x.nbytes for x in jax.tree.leaves([batch.runs for batch in batches]))
        pause_time = time.monotonic() + max(_SLICE_SECONDS, byte_count / _PAUSED_BYTES_PER_SECOND)
        run_chunks(
            [batch.sizer for batch in batches],
            lambda: not all(batch.is_finished for batch in batches),
            step,
            record,
            cancellation,
            pause_time,
        )
        return [x.get_slice() if task else None for task, x in zip(tasks, batches, strict=True)]


def extract_finished_columns(group: Group, arrays: Arrays) -> Arrays | None:
    """Return the result columns of the complete runs of a paused batch, or None if it has none."""
    is_finished = ~np.isin(np.arange(len(arrays["rows"])), arrays["owners"][arrays["live"]])
    if group.options.indicators or not is_finished.any():  # Indicators need the later passes.
        return None
    return _build_columns(group, arrays, is_finished)


class _Batch:
    """Runs that go through the passes together.

    Attributes:
        rows: The sweep's row of each run.
        runs: The state of each batch element. Padding follows the runs, and is never active.
        run_indices: The index in `rows` of each batch element.
        is_active: Whether each batch element has yet to complete the current pass.
        boundaries: [run, pass]: the t at which each pass stops. Column 0 is the start of pass 1.
        saved_states: Early states of pass 0, from which a replay is shorter.
    """

    def __init__(self, group: Group, arrays: Arrays | None) -> None:
        """Without `arrays` it is finished, and only pads its group's part of a shared launch."""
        self.is_finished, arrays = arrays is None, arrays or {"rows": group.rows[:1]}
        self.group, self.sampler = group, jax.tree.map(_put_array_on_device, group.sampler)
        self.rows, self.results = arrays["rows"], _copy_results(arrays)
        self.history = [arrays.get("history", np.zeros((0, 3)))]
        self.pass_index = int(arrays.get("leg", 0))
        self.saved_states: list[RunState] = []
        event_steps = self.sampler.event_steps + 1  # The fixed cost of an event is one step.
        event_count = float(arrays.get("events", _FIRST_CHUNK_STEPS / event_steps))
        if "leg" in arrays:
            self.runs = STATE_SERIALISER.deserialise(arrays, group.get_state_types(), restore_leaf)
            self.run_indices, self.is_active = arrays["owners"], arrays["live"]
            self.boundaries = self._compute_boundaries()
        else:
            self._reset_runs(group.start_runs(self.rows))
            if group.options.is_sequential and group.options.indicators:
                self.saved_states = [self.runs]
                event_count = min(event_count, _FIRST_SAVED_STATE_EVENTS * len(self.rows))
        seconds = max(_CHUNK_SECONDS, self.sampler.state_size / _STATE_ELEMENTS_PER_SECOND)
        self.sizer = ChunkSizer(event_count, seconds)

    def get_chunk(self) -> tuple[Any, ...]:
        """Return this group's arguments of `Bundle.advance` for the next chunk."""
        active_count = max(int(self.is_active.sum()), 1)
        max_run_events = _MAX_KERNEL_EVENTS if self.sampler.is_persistent else _MAX_BUDGET
        event_count = self.sizer.choose_size(min(max_run_events * active_count, _MAX_BUDGET))
        budget = np.int32(0 if self.is_finished else max(event_count // active_count, 1))
        columns = max(self.pass_index - 1, 0), self.pass_index
        ends = (WideCounter.from_integer(self.boundaries[self.run_indices, x]) for x in columns)
        return self.sampler, self.runs, Interval(*ends), self.is_active * budget

    def apply_chunk(self, state: tuple[Any, Any], outcome: ChunkOutcome) -> bool:
        """Record the result of a chunk, and return whether the batch is finished."""
        self.runs = self.runs._replace(progress=state[0], metrics=state[1])
        has_halted = self.is_active & np.asarray(outcome.is_halted)
        if self.saved_states and self.sizer.is_growing:
            self.saved_states.append(self.runs)
        if outcome.history and self.pass_index == 0:
            entries = outcome.history.to_rows(self.run_indices)
            self.history.append(entries[np.isin(entries[:, 0], self.run_indices[self.is_active])])
        if has_halted.any() and not self._is_estimate_pass:
            results = self._compute_means() if self.pass_index else self._get_results(outcome)
            for name, values in results.items():
                column = self.results.setdefault(name, np.zeros(len(self.rows), values.dtype))
                column[self.run_indices[has_halted]] = np.asarray(values)[has_halted]
        self.is_active = self.is_active & ~has_halted
        if self.is_active.any():
            self._shrink()
            return False
        return not self._start_next_pass()

    def get_slice(self) -> Slice:
        arrays: dict[str, Any] = {"rows": self.rows, "history": np.concatenate(self.history)}
        arrays |= {"leg": np.asarray(self.pass_index), "events": np.float64(self.sizer.size)}
        arrays |= {"owners": self.run_indices, "live": self.is_active}
        arrays |= {_RESULT_PREFIX + name: values for name, values in self.results.items()}
        if self.is_finished:
            return Slice(_build_columns(self.group, arrays, np.ones(len(self.rows), bool)), True)
        return Slice(arrays | STATE_SERIALISER.serialise(self.runs), False)

    @property
    def _is_estimate_pass(self) -> bool:
        """Whether the current pass ends at a time at which an estimate is sampled."""
        return 0 < self.pass_index < self.boundaries.shape[1] - 1

    def _has_estimates(self) -> bool:
        """Return whether a requested indicator is an estimate that the problem provides."""
        requested = self.group.options.indicators
        if not any(name.endswith(_ESTIMATE_SUFFIX) for name in requested):
            return False
        call = estimate_indicators.bind(self.sampler, np.int32(0), self.runs)
        call.load()  # Even if it is never called, so that a warm process does not trace it.
        return any(name + _ESTIMATE_SUFFIX in requested for name in call.get_output_types())

    def _reset_runs(self, runs: RunState) -> None:
        self.runs, self.run_indices = runs, np.arange(self.group.batch_size)
        self.is_active = self.run_indices < len(self.rows)
        self.boundaries = self._compute_boundaries()

    def _start_next_pass(self) -> bool:
        """Return False if the current pass is the last."""
        if self._is_estimate_pass:
            self._record_estimates()
        elif self.pass_index > 0 or not (self.runs.metrics or self._has_estimates()):
            return False
        self.pass_index += 1
        if self.pass_index == 1:
            first, _ = get_window(self.group.pad_to_batch_size(self.results["T"]))
            usable = [x for x in self.saved_states if all(_to_int64(x.progress.state.t) <= first)]
            self._reset_runs(usable[-1] if usable else self.group.start_runs(self.rows))
            self.saved_states = []
            self.sizer.size *= 2  # The window is half of a run.
        self.is_active = self.run_indices < len(self.rows)
        return True

    def _compute_boundaries(self) -> np.ndarray:
        group = self.group
        if self.pass_index == 0:
            return np.full((group.batch_size, 1), group.t_max + 1)
        first, stop = get_window(group.pad_to_batch_size(self.results["T"])[:, None])
        if not self._has_estimates():
            return np.hstack([first, stop])
        run_numbers = group.pad_to_batch_size(self.rows)[:, None] % group.run_count
        counters = np.broadcast_arrays(np.arange(1, _ESTIMATE_COUNT + 1), run_numbers)
        high, low = np.array(threefry(*group.key, *np.array(counters, np.uint32)), np.float64)
        offsets = np.sort((high + (low + 0.5) / 2**32) / 2**32) * (stop - first)
        return np.hstack([first, np.minimum(first + offsets.astype(int), stop), stop])

    def _record_estimates(self) -> None:
        run_count, has_window = len(self.rows), self.boundaries[:, -1] > self.boundaries[:, 0]
        estimates = estimate_indicators(self.sampler, np.int32(self.pass_index), self.runs)
        for name, values in estimates.items():
            zeros = np.zeros((run_count, _ESTIMATE_COUNT))
            table = self.results.setdefault(name + _ESTIMATE_SUFFIX, zeros)
            table[:, self.pass_index - 1] = np.where(has_window, values, np.nan)[:run_count]

    def _get_results(self, outcome: ChunkOutcome) -> dict[str, Any]:
        state, _, solved, error_codes = self.runs.progress
        raise_error_codes(np.asarray(error_codes)[self.is_active])
        T = np.where(solved, _to_int64(state.t) - 1, self.group.t_max)
        results = {"T": T, "solved": solved, "f_max": outcome.f_max}
        if self.sampler.problem.minimises:
            results["cost"] = -np.asarray(outcome.f_max)
        if state.accepted:  # As floats, so that another algorithm's rows can have NaN.
            results["accepted"] = _to_int64(state.accepted).astype(float)
        if metrics := self.runs.metrics:
            final_values = zip(metrics.names, np.asarray(metrics.latest).T, strict=True)
            results |= {f"{name}_final": values for name, values in final_values}
        return results

    def _compute_means(self) -> dict[str, Any]:
        if not (metrics := self.runs.metrics):
            return {}
        length = (self.boundaries[:, -1] - self.boundaries[:, 0])[self.run_indices]
        means = np.asarray(metrics.running.value).T / np.where(length, length, np.nan)
        return dict(zip(metrics.names, means.astype(np.float32), strict=True))

    def _shrink(self) -> None:
        """Drop halted elements from a `vmap`, which would otherwise keep computing them."""
        size = len(self.is_active) // _SHRINK_FACTOR
        minimum = _MIN_CPU_BATCH_ELEMENTS if jax.default_backend() == "cpu" else _MIN_BATCH_ELEMENTS
        is_faster = size * self.sampler.state_size >= minimum and self.is_active.sum() <= size
        is_vmap = not (self.group.options.is_sequential or self.sampler.is_persistent)
        if is_faster and is_vmap and not self._is_estimate_pass:
            indices = np.argsort(~self.is_active, kind="stable")[:size]
            self.runs = take_runs(self.runs, indices)
            self.run_indices, self.is_active = self.run_indices[indices], self.is_active[indices]


def _build_columns(group: Group, arrays: Arrays, is_selected: np.ndarray) -> Arrays:
    """Return the result columns of the selected runs of a serialised batch."""
    columns = {"rows": arrays["rows"][is_selected]}
    for name, values in _copy_results(arrays).items():
        if (values := values[is_selected]).ndim == 1:
            columns[name] = values
        else:  # Estimates at independent, uniform times give a mean and its standard error.
            standard_error = values.std(axis=1, ddof=1) / _ESTIMATE_COUNT**0.5
            columns[name] = values.mean(axis=1).astype(np.float32)
            columns[f"{name}_se"] = standard_error.astype(np.float32)
    if group.options.history_capacity:
        indices = arrays["history"][:, 0].astype(int)
        entries = np.column_stack([arrays["rows"][indices], arrays["history"][:, 1:]])
        columns["history"] = entries[is_selected[indices]]
    return columns


def _copy_results(arrays: Arrays) -> Arrays:
    keys = [key for key in arrays if key.startswith(_RESULT_PREFIX)]
    return {key.removeprefix(_RESULT_PREFIX): np.array(arrays[key]) for key in keys}


def _put_array_on_device(leaf: Any) -> Any:
    """Transfer an array once. A scalar costs less to send with each call."""
    return jax.device_put(leaf) if np.ndim(leaf) else leaf


def _to_int64(counter: WideCounter) -> np.ndarray:
    return WideCounter._make(map(np.asarray, counter)).count("int64")
