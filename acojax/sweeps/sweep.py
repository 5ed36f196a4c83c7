"""`sweep`, and the scheduler that submits batches until every row is finished."""

import queue
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from acojax.analysis.statistics import summarise
from acojax.backend.programs import TRACING_LOCK
from acojax.engine.interfaces import Problem
from acojax.engine.sampler import KERNEL
from acojax.limits import validate_sweep_t_max
from acojax.plotting.sweep_plots import save_plots
from acojax.runtime.chunking import call_with_partial_result
from acojax.runtime.workers import ProgressBar
from acojax.storage import Arrays
from acojax.sweeps.batch import Slice
from acojax.sweeps.executors import CacheMiss, ExternalExecutor, LocalExecutor, Tasks
from acojax.sweeps.plan import (
    Algorithms,
    Placement,
    build_cells,
    build_plan,
    get_labels,
    placement,
    restore_engine,
)
from acojax.sweeps.programs import Bundle, Group, bundle_groups
from acojax.sweeps.replay import verify_rows
from acojax.sweeps.store import (
    ResultStore,
    has_unpadded_batches,
    open_directory,
    read_stored_engines,
)
from acojax.table import Table

_POLL_TIMEOUT_SECONDS = 0.1  # Maximum wait for a future before pending results are flushed.


def sweep(
    algorithms: Algorithms,
    problems: Problem | Iterable[Problem],
    *,
    runs: int = 20,
    seed: Any = 0,
    t_max: int = 1_000_000,
    indicators: bool | Iterable[str] = False,
    history: bool = False,
    engine: str = "auto",
    mapping: str = "auto",
    out: str | PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Table:
    """Run every algorithm on every problem `runs` times, on all GPUs or CPU cores, or a cluster.

    A run depends only on its settings, the seed, its index and the engine. `replay` gives the
    trace of any row. An exception that ends the runs or the writing of `out`, including Ctrl-C,
    has the finished rows as `partial_result`, or None if there are none.

    Args:
        algorithms: One or several, such as `[mmas(rho) for rho in (0.1, 0.01)]`. Each may be a
            function of n that returns one or several, such as `lambda n: mmas(1 / n)`.
        problems: One or several.
        runs: The number of independent runs of each pair.
        seed: An integer or a JAX key.
        t_max: The last iteration of each run. For a colony it counts solutions.
        indicators: True, or some of "mm", "P", "nu" and "P_estimate". Each adds its mean over
            [T/4, 3T/4] and, if it is exact, its value after the last iteration, as in `P_final`.
        history: Whether to add a column with each run's improvements, as rows of t and fitness.
        engine: "auto" for the fastest exact sampler, "step" to call `ask` and `tell` directly, or
            "kernel" for a GPU kernel.
        mapping: "auto"; "vmap" for the GPU's batched XLA program; or "kernel" for the GPU kernels
            where they apply. Both also run on a CPU, slowly.
        out: A directory that stores the results as they finish, and finally `runs.csv`,
            `summary.csv` and plots. The same call resumes from it.
        executor: Any `concurrent.futures` executor, to run the batches instead of this process.
            Its workers must not have been forked after JAX started.
        progress: Whether to show a progress bar on stderr.

    Returns:
        One row per run, ordered by problem, then algorithm, then run. The columns are `cell` (the
        pair's index), `algorithm`, `function`, `n`, the parameters, `engine`, `run`, `T`,
        `solved`, `f_max`, `accepted` for algorithms that accept or reject, and `seed`.
    """
    backend = placement(mapping) if executor is None else placement(mapping).to_cluster()
    directory = None if out is None else Path(out)
    stored_engines = read_stored_engines(directory) if directory else []
    had_kernels = KERNEL in stored_engines if stored_engines else None
    policy = backend.get_kernel_policy(engine, validate_sweep_t_max(t_max), had_kernels)
    cells = build_cells(algorithms, problems, engine, backend.is_batched, policy)
    if engine == "auto" and not backend.is_batched and len(stored_engines) == len(cells):
        cells = list(map(restore_engine, cells, stored_engines))
    plan = build_plan(cells, runs, seed, t_max, indicators, history)
    is_padded = not (directory and has_unpadded_batches(directory))
    labels, groups = [*map(get_labels, cells)], plan.build_groups(backend, is_padded)
    if not isinstance(executor, Executor | None):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), not {executor!r}"
        )
    complete_store = partial(_complete_store, groups, backend, executor)
    store = ResultStore(len(cells) * plan.run_count)

    def run_sweep() -> Table:
        counts = {"total": len(store.is_finished), "initial": int(store.is_finished.sum())}
        with ProgressBar(**counts, unit="run", disable=not progress, leave=False) as bar:
            on_idle = partial(import_module, "matplotlib.figure") if directory else None
            complete_store(store, bar.update, on_idle)
        table = store.build_table(labels, plan.run_count, plan.key)
        if directory:
            _write_reports(table, directory, bool(plan.indicators))
        return table

    def build_partial_result() -> Table | None:
        table = store.build_table(labels, plan.run_count, plan.key)
        return table if len(table["run"]) else None

    with ExitStack() as stack:
        if directory:
            code_digests = [x.compute_code_digest() for x in groups if not x.sampler.is_builtin]
            verify = partial(verify_rows, groups, complete_store)
            context = open_directory(directory, plan.build_configuration(), code_digests, verify)
            store = stack.enter_context(context)
        return call_with_partial_result(run_sweep, build_partial_result)


def _complete_store(
    groups: list[Group],
    placement: Placement,
    executor: Executor | None,
    store: ResultStore,
    on_progress: Callable[[int], Any] = lambda row_count: None,
    on_idle: Callable[[], Any] | None = None,
) -> None:
    """Compute the rows that `store` lacks. `on_idle` is called once, while XLA compiles."""
    workers = LocalExecutor(placement) if executor is None else ExternalExecutor(executor)
    unprepared = deque(bundle_groups([x for x in groups if not store.is_finished[x.rows].all()]))
    ready: deque[tuple[Bundle, Iterator[Tasks]]] = deque()
    running: dict[Future[Any], tuple[Bundle, Tasks]] = {}
    completed: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    preparing_count = 0

    def track_future(future: Future[Any], bundle: Bundle, tasks: Tasks = ()) -> None:
        running[future] = bundle, tasks
        future.add_done_callback(completed.put)

    def submit_tasks(bundle: Bundle, tasks: Tasks, miss: CacheMiss | None = None) -> None:
        track_future(workers.submit(bundle, tasks, miss), bundle, tasks)

    try:
        while unprepared or ready or running:
            while unprepared and preparing_count + len(ready) < 2 * placement.threads:
                track_future(workers.prepare(unprepared[0]), unprepared.popleft())
                preparing_count += 1
            while ready and len(running) < workers.get_capacity(ready[0][0]):
                bundle, batches = ready[0]
                if (tasks := next(batches, None)) is None:
                    ready.popleft()
                else:
                    submit_tasks(bundle, tasks)
            store.write_finished(only_if_due=True)
            try:
                future = completed.get(timeout=_POLL_TIMEOUT_SECONDS if running else 0)
            except queue.Empty:
                if on_idle and not TRACING_LOCK.locked():
                    on_idle()
                    on_idle = None
                continue
            (bundle, tasks), result = running[future], workers.get_result(future)
            if result is None:  # The bundle is prepared.
                queues = [_generate_tasks(group, placement, store) for group in bundle.groups]
                ready.append((bundle, zip_longest(*queues)))
                preparing_count -= 1
            elif isinstance(result, CacheMiss):
                submit_tasks(bundle, tasks, result)
            else:
                on_progress(_record_slices(store, bundle, result))
                if any(paused := [x.arrays if x and not x.is_finished else None for x in result]):
                    submit_tasks(bundle, paused)
                store.write_paused()
            del running[future]
    finally:
        _stop_workers(workers.close, running, store)


def _stop_workers(
    close: Callable[[], None], running: dict[Future[Any], tuple[Bundle, Tasks]], store: ResultStore
) -> None:
    """Stop, and store every result that has arrived or that local threads return as they stop."""

    def record_results() -> None:
        for future in [x for x in running if x.done()]:
            bundle, _ = running.pop(future)
            if not (future.cancelled() or future.exception()) and isinstance(future.result(), list):
                _record_slices(store, bundle, future.result())

    for future in running:
        future.cancel()
    try:
        record_results()
        store.write_finished()  # Before `close`, which awaits a compilation and may be interrupted.
    finally:
        try:
            close()
        finally:
            record_results()
    store.write_finished()
    store.write_paused()


def _record_slices(store: ResultStore, bundle: Bundle, slices: list[Slice | None]) -> int:
    """Add `slices` to the store's memory, and return the number of newly finished rows."""
    row_count = 0
    for group, result in zip(bundle.groups, slices, strict=True):
        if result is None or store.is_finished[result.arrays["rows"]].any():
            continue  # It is padding, or was recorded before an error.
        if result.is_finished:
            store.add_finished(result.arrays)
            row_count += len(result.arrays["rows"])
        else:
            store.add_paused(group, result.arrays)
    return row_count


def _generate_tasks(group: Group, placement: Placement, store: ResultStore) -> Iterator[Arrays]:
    """Yield the paused batches of `group`, and then new batches of its remaining rows."""
    rows = group.rows[~store.is_finished[group.rows]]
    for arrays in store.read_paused(group):
        rows = np.setdiff1d(rows, arrays["rows"], assume_unique=True)
        yield arrays
    run_count = placement.count_runs_per_batch(group)
    for first in range(0, len(rows), run_count):
        yield {"rows": rows[first : first + run_count]}


def _write_reports(table: Table, directory: Path, has_indicators: bool) -> None:
    """Attempt every file, and then raise the first `OSError`. Any other failure is a warning."""
    writers: dict[str, Callable[[], Any]] = {
        "runs.csv": lambda: _order_columns(table, has_indicators).to_csv(directory / "runs.csv"),
        "summary.csv": lambda: summarise(table).to_csv(directory / "summary.csv"),
        "the plots": lambda: save_plots(table, directory),
    }
    write_errors = []
    for name, write in writers.items():
        try:
            write()
        except OSError as error:
            write_errors.append(error)
        except Exception as error:
            message = f"cannot write {name} to {directory}: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)  # The caller of `sweep`.
    if write_errors:
        raise write_errors[0]


def _order_columns(table: Table, has_indicators: bool) -> Table:
    """Return the columns with which every `runs.csv` begins, followed by the others."""
    names = ["algorithm", "function", "n", "rho", "run", "T", "solved", "f_max"]
    names += ["mm", "P", "nu"] if has_indicators else []
    missing = np.full(len(table["run"]), np.nan)
    return Table({name: table.get(name, missing) for name in [*names, *table] if name != "history"})
