"""Repeating the rows of a sweep: `replay` for a trace, and `verify_rows` before resuming."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.backend.precision import use_precision
from acojax.backend.programs import Program
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Algorithm, Problem, check_pair
from acojax.engine.loops import Carry
from acojax.engine.metrics import MetricAccumulator
from acojax.engine.random import integer_to_key, run_key
from acojax.engine.sampler import Sampler, make_reproducible, start_run
from acojax.engine.simulation import simulate
from acojax.limits import MAX_SWEEP_T
from acojax.padding import get_size
from acojax.runtime.run import KernelPolicy, count_trace_rows, select_sampler
from acojax.storage import Arrays
from acojax.sweeps.plan import get_labels
from acojax.sweeps.programs import Group
from acojax.sweeps.store import DigestChanges, DirectoryStore, ResultStore, build_mismatch_error
from acojax.table import Table
from acojax.validation import validate_size

_TRACE_CHUNK_ROWS = 2**12  # Fixed, so that traces of any length share a program.
_MAX_SAMPLE_STEPS = 10**7  # For each group: a few seconds.
_MAX_CALLBACK_SAMPLE_STEPS = 1300  # About 1,000 calls at most.
_FITNESS_TOLERANCE = 1e-5  # Relative: a float32 sum's rounding, which a 64-bit rerun lacks.


def replay(
    algorithm: Algorithm, problem: Problem, row: Mapping[str, Any], *, stride: int = 1
) -> Table:
    """Repeat one run of a sweep, and return its trace.

    Args:
        algorithm: The row's algorithm.
        problem: The row's problem.
        row: One of `runs.rows()`. If the replay ends differently, a `ValueError` is raised.
        stride: Record every `stride` iterations.

    Returns:
        A `Table` with `t` = 0, stride, ... up to T, and each indicator at those times. For a
        problem that minimises it has the best `cost` before solution t, and the result last.
    """
    check_pair(algorithm, problem)
    T = validate_size("T", row["T"], 0, MAX_SWEEP_T)
    stride = validate_size("stride", stride, 1, MAX_SWEEP_T)
    t = np.arange(count_trace_rows("stride", T, stride)) * stride
    with use_precision(problem):
        sampler = select_sampler(algorithm, problem, row["engine"], False, KernelPolicy())
        for name, value in get_labels(sampler).items():
            if row.get(name, value) != value:
                raise ValueError(f"the row has {name} = {row[name]!r}, not {value!r}")
        key = run_key(integer_to_key(row["seed"]), row["run"])
        sampler, carry = _start_trace(sampler.pad(), key)
        parts, block_stride = [], min(stride, sampler.block_length)
        for first in range(0, len(t) + 1, _TRACE_CHUNK_ROWS):
            times = np.full(_TRACE_CHUNK_ROWS, T + 1)
            times[: len(t) - first] = t[first : first + _TRACE_CHUNK_ROWS]
            carry, part = _trace(block_stride, sampler, carry, WideCounter.from_integer(times))
            parts.append(jax.device_get(part))
        state, _, solved, _ = jax.device_get(carry.progress)
        f_max = np.asarray(sampler.problem.value(state.score))

    if not (
        solved == row["solved"]
        and np.isclose(f_max, row["f_max"], 1e-6, 0)
        and (not solved or state.t.count("int64") == T + 1)
        and (not state.accepted or state.accepted.count("int64") == row["accepted"])
    ):
        raise ValueError(
            "the replay does not end as the row did: give the row's algorithm and problem, on the "
            "same type of device and version of JAX"
        )
    trace = Table.concatenate(parts).take(slice(len(t)))
    if problem.minimises:  # A row's value precedes solution t, so the result needs another row.
        return Table(t=np.append(t, T + 1), cost=-np.append(trace["f_max"], f_max))
    return Table({"t": t} | trace)


def verify_rows(
    groups: list[Group],
    complete_store: Callable[[ResultStore], None],
    stored: DirectoryStore,
    changes: DigestChanges,
) -> list[Group]:
    """Rerun a sample of the finished rows of each group whose code or data may differ.

    Digests also change with the versions of acojax and JAX, and do not cover the body of a
    callback. So a stored row counts as valid if the current code and data reproduce it.

    Args:
        groups: Those of the current sweep.
        complete_store: Computes the unfinished rows of its argument.
        stored: The finished rows of the stored sweep.
        changes: The digests that differ.

    Returns:
        The affected groups without a finished row, which cannot be verified.

    Raises:
        ValueError: If stored results belong to other code or data.
    """
    custom = [group for group in groups if not group.sampler.is_builtin]
    affected = [custom[index] for index in changes.code]
    affected += [group for group in groups if np.isin(group.cells, changes.cells).any()]
    finished = [group for group in groups if stored.is_finished[group.rows].any()]
    # An edit to a group with nothing stored, such as one that raised an error, affects no result.
    has_results = any(group in finished or stored.list_paused_files(group) for group in affected)
    if changes.is_same_version and has_results:
        reason = "data of algorithms or functions" if changes.cells else "code"
        raise build_mismatch_error(stored.path, reason)
    with_callback = [group for group in custom if group in finished and group.has_callback()]
    compiled = [group for group in finished if group in affected and group not in with_callback]

    def rerun_rows(rows: np.ndarray) -> Arrays:
        store = ResultStore(len(stored.is_finished))
        store.is_finished = ~np.isin(np.arange(len(stored.is_finished)), rows)
        complete_store(store)
        return store.get_columns()

    expected = stored.get_columns() if with_callback or compiled else {}
    if compiled:
        rows = np.concatenate([_sample_rows(x, expected, _MAX_SAMPLE_STEPS) for x in compiled])
        if mismatch := _find_mismatch(expected, rerun_rows(rows)):
            raise build_mismatch_error(stored.path, f"code or data: {mismatch}")
    for group in with_callback:  # A callback may be slow, so take few rows, and may be stochastic.
        rows = _sample_rows(group, expected, _MAX_CALLBACK_SAMPLE_STEPS)
        mismatch = _find_mismatch(expected, actual := rerun_rows(rows))
        if mismatch and not _find_mismatch(actual, rerun_rows(rows)):
            raise build_mismatch_error(stored.path, f"code or data: {mismatch}")
    return [group for group in affected if group not in finished]


@Program
@make_reproducible
def _start_trace(sampler: Sampler, key: Array) -> tuple[Sampler, Carry]:
    sampler, progress = start_run(sampler, key)
    metrics = MetricAccumulator.create(sampler, progress, None)
    return sampler, Carry(progress, metrics, jnp.bool_(False))


@partial(Program, static_count=1)
@make_reproducible
def _trace(stride: int, sampler: Sampler, carry: Carry, times: WideCounter) -> tuple[Carry, Any]:
    return simulate(lambda simulation, *x: simulation.trace(*x, stride), sampler, carry, times)


def _sample_rows(group: Group, columns: Arrays, max_steps: int) -> np.ndarray:
    """Return the group's first runs of all cells within `max_steps`, or else its shortest."""
    is_member = np.isin(columns["rows"], group.rows)
    rows, T = columns["rows"][is_member], columns["T"][is_member]
    event_counts = T / get_size(group.sampler.algorithm.population or 1) + 1
    step_counts = event_counts * max(group.sampler.event_steps, 1)
    order = np.argsort(rows % group.run_count, kind="stable")
    sample = rows[order][np.cumsum(step_counts[order]) <= max_steps]
    return sample if len(sample) else rows[[np.argmin(T)]]


def _find_mismatch(expected: Arrays, actual: Arrays) -> str | None:
    """Describe the first row of `actual` that differs from the same row of `expected`."""
    indices = np.searchsorted(expected["rows"], actual["rows"])
    for name in ("T", "solved", "f_max", "accepted"):
        if name not in expected or name not in actual:
            continue
        old, new = expected[name][indices], actual[name]
        tolerance = _FITNESS_TOLERANCE if name == "f_max" else 0
        if len(mismatches := np.flatnonzero(~np.isclose(new, old, tolerance, 0, equal_nan=True))):
            index = mismatches[0]
            row = actual["rows"][index]
            return f"row {row} has {name} = {old[index]}, but a rerun gives {new[index]}"
    return None
