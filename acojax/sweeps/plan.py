"""The plan of a sweep: its cells and groups, and the devices, threads and batch sizes for them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from acojax.backend.devices import count_cpu_cores
from acojax.backend.precision import use_precision
from acojax.engine.ask_tell import ENGINES
from acojax.engine.interfaces import Algorithm, Problem, check_pair
from acojax.engine.random import seed_to_key
from acojax.engine.sampler import KERNEL, Sampler
from acojax.kernels.launch import supports_kernels
from acojax.limits import MAX_SWEEP_CELLS, validate_run_count, validate_sweep_t_max
from acojax.runtime.run import KernelPolicy, select_sampler
from acojax.storage import compute_digest
from acojax.sweeps.programs import Group, ProgramOptions
from acojax.validation import validate_choice, validate_size

Algorithms = Algorithm | Callable[[int], Any] | Iterable[Algorithm | Callable[[int], Any]]

MAPPINGS = ("auto", "vmap", KERNEL)
INDICATORS = ("mm", "P", "nu", "P_estimate")
_RESERVED_COLUMNS = {"cell", "algorithm", "function", "n", "engine", "run", "T", "solved", "f_max"}
_RESERVED_COLUMNS |= {"accepted", "cost", "history", "runs", "seed", *INDICATORS}

_SEQUENTIAL_BITS = 2**14  # In one sequential batch: enough short runs to outweigh the call.
_LANE_BITS = 2**18  # In one batch for the lane loop, whose runs are faster.
_MIN_LANE_RUNS = (
    256  # For each thread. Fewer leave lanes idle, and do not amortise the compilation.
)
_POPULATION_BITS = 2**17  # In all its candidates, which every call copies.
_BATCHES_PER_THREAD = 8  # Run times vary widely, and small batches balance the load.
_THREADS_PER_DEVICE = 4  # Some compile while another runs.
_CLUSTER_THREADS = 32  # An executor does not report its worker count, so assume many.
_CPU_CACHE_BITS = 2**16  # The maximum for a `vmap` on a CPU.
_HOST_MEMORY_BYTES = 2**30  # Assumed for a CPU, which reports no limit.
_BYTES_PER_BIT = 64  # Of a candidate or a recorded state, with their temporary arrays.
_MAX_RECORDED_BITS, _MAX_CPU_RECORDED_BITS = 2**28, 2**22  # For one batch in one launch.
_MAX_CLUSTER_RECORDED_BITS = 2**25  # The workers' memory is unknown.
_BYTES_PER_RECORDED_BIT = 32  # 4 for each of the groups that share a launch.
_MIN_RECORD_CAPACITY, _MAX_RECORD_CAPACITY = 128, 4096
_KERNEL_STATE_RECORDS = 4  # The memory of a run's state, as a number of records.
_MAX_HISTORY_CAPACITY = 4096


class Placement(NamedTuple):
    """The back end of a sweep. `str` describes it."""

    devices: list[Any]
    threads: int
    is_batched: bool
    mapping: str = "auto"
    is_cluster: bool = False

    def __str__(self) -> str:
        if not self.is_batched:
            return f"cpu, compiled loops on {self.threads} core(s) (JAX {jax.__version__})"
        programs = "batched vmap programs"
        if self.mapping != "vmap" and supports_kernels(self.devices[0]):
            programs = f"kernels, or else {programs}"
        elif self.mapping == KERNEL:
            programs = f"the kernels' reference implementation, or else {programs}"
        devices = f"{len(self.devices)} x {self.devices[0].device_kind}"
        return f"{devices}, {programs} (JAX {jax.__version__})"

    def to_cluster(self) -> "Placement":
        return self._replace(threads=max(self.threads, _CLUSTER_THREADS), is_cluster=True)

    def get_kernel_policy(self, engine: str, t_max: int, had_kernels: bool | None) -> KernelPolicy:
        """Validate `engine`. `had_kernels` describes the sweep to resume, or is None."""
        validate_choice("engine", engine, ENGINES)
        if self.mapping == KERNEL:  # A kernel draws every candidate, as "step" does.
            validate_choice('engine with mapping="kernel"', engine, ["auto", "step", KERNEL])
        if self.mapping == "vmap" and engine == KERNEL:
            raise ValueError('engine="kernel" needs mapping="auto" or "kernel", not "vmap"')
        if self.mapping == engine == "auto":
            return KernelPolicy(had_kernels, t_max, self.is_cluster)
        return KernelPolicy(self.mapping == KERNEL, is_remote=self.is_cluster)

    def is_sequential(self, sampler: Sampler) -> bool:
        return sampler.is_fusible and not self.is_batched and not sampler.is_persistent

    def choose_batch_size(self, sampler: Sampler, run_count: int, has_indicators: bool) -> int:
        """Return the length of the batch axis in the programs for `run_count` runs."""
        n, state_size = sampler.problem.n, sampler.state_size
        if self.is_sequential(sampler):  # A different `run_count` must not recompile.
            return max(1, min(_SEQUENTIAL_BITS // max(n, 32), _POPULATION_BITS // state_size))
        is_cpu = self.devices[0].platform == "cpu"
        threads_per_batch = _THREADS_PER_DEVICE if self.is_batched else 1
        min_batch_count = max(len(self.devices), self.threads // threads_per_batch)
        if sampler.is_persistent:
            record_count = _MIN_RECORD_CAPACITY if has_indicators else _KERNEL_STATE_RECORDS
            max_size = self._get_max_recorded_bits() // (record_count * max(n, 32))
            if is_cpu and not self.is_cluster:  # The reference implementation is sequential.
                min_batch_count = max(min_batch_count, self.threads * _BATCHES_PER_THREAD)
        else:
            bit_count = state_size + n * sampler.block_length * has_indicators
            max_size = self._get_batch_bytes() // (bit_count * _BYTES_PER_BIT)
            max_size = min(max_size, _CPU_CACHE_BITS // state_size) if is_cpu else max_size
        batch_count = max(min_batch_count, -(-run_count // max(max_size, 1)))
        return -(-run_count // batch_count)

    def count_runs_per_batch(self, group: Group) -> int:
        """Return how many batch elements hold runs. In a sequential batch, padding is free."""
        if not group.options.is_sequential:
            return group.batch_size
        batch_count = self.threads * (1 if group.options.uses_lanes else _BATCHES_PER_THREAD)
        return min(group.batch_size, -(-len(group.rows) // batch_count))

    def get_record_capacity(self, sampler: Sampler, batch_size: int) -> int:
        """Return the number of states that each run may record in one launch: a power of two."""
        if not sampler.is_persistent:
            return 0
        capacity = self._get_max_recorded_bits() // (batch_size * max(sampler.problem.n, 32))
        return min(1 << max(capacity.bit_length() - 1, 0), _MAX_RECORD_CAPACITY)

    def _get_batch_bytes(self) -> int:
        """Return the memory that one thread's batch may use."""
        device_bytes = (self.devices[0].memory_stats() or {}).get("bytes_limit", _HOST_MEMORY_BYTES)
        return device_bytes // 2 * len(self.devices) // self.threads

    def _get_max_recorded_bits(self) -> int:
        if self.is_cluster:
            return _MAX_CLUSTER_RECORDED_BITS
        if self.devices[0].platform == "cpu":
            return _MAX_CPU_RECORDED_BITS
        return min(self._get_batch_bytes() // _BYTES_PER_RECORDED_BIT, _MAX_RECORDED_BITS)


def placement(mapping: str = "auto") -> Placement:
    """Return the back end that `sweep` uses: all of JAX's GPUs, or else all available CPU cores.

    Args:
        mapping: "auto"; or, on any device, "vmap" for the GPU's XLA programs and "kernel" for its
            kernels.

    Returns:
        An object with the `devices` and the number of `threads`. Printing it describes it.
    """
    devices = jax.local_devices()
    is_batched = validate_choice("mapping", mapping, MAPPINGS) != "auto"
    if devices[0].platform != "cpu":
        return Placement(devices, _THREADS_PER_DEVICE * len(devices), True, mapping)
    return Placement(devices if is_batched else devices[:1], count_cpu_cores(), is_batched, mapping)


class Plan(NamedTuple):
    """The validated arguments of a sweep. A cell is one algorithm on one problem."""

    cells: list[Sampler]
    run_count: int
    key: np.ndarray
    t_max: int
    indicators: tuple[str, ...]
    has_history: bool

    def build_groups(self, placement: Placement, is_padded: bool = True) -> list[Group]:
        members = defaultdict(list)
        for index, cell in enumerate(self.cells):
            leaves, structure = jax.tree.flatten(cell.algorithm)
            members[id(cell.problem), structure, *map(np.shape, leaves)].append(index)
        return [self._build_group(placement, x, is_padded) for x in members.values()]

    def build_configuration(self) -> dict[str, Any]:
        """Return everything but the code that determines the results, for `sweep.json`."""
        problems = {id(cell.problem): cell.problem for cell in self.cells}
        digests = {identity: compute_digest(problem) for identity, problem in problems.items()}
        cells = [
            {"labels": get_labels(x), "data": compute_digest([x.algorithm, digests[id(x.problem)]])}
            for x in self.cells
        ]
        options = {"runs": self.run_count, "seed": self.key.tolist(), "t_max": self.t_max}
        options |= {"indicators": [*self.indicators], "history": self.has_history}
        return options | {"cells": cells}

    def _build_group(self, placement: Placement, indices: list[int], is_padded: bool) -> Group:
        cells = [self.cells[index].pad() if is_padded else self.cells[index] for index in indices]
        sampler, algorithms = cells[0], [cell.algorithm for cell in cells]
        run_count = len(indices) * self.run_count
        with use_precision(sampler.problem):
            is_x64, is_sequential = jax.enable_x64.value, placement.is_sequential(sampler)
            batch_size = placement.choose_batch_size(sampler, run_count, bool(self.indicators))
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *algorithms)
        supports_lanes = is_sequential and not (self.indicators or self.has_history)
        supports_lanes &= sampler.algorithm.find_lane_sampler(sampler) is not None
        if (
            supports_lanes and run_count >= _MIN_LANE_RUNS
        ):  # Any thread count can resume its batches.
            batch_size = _LANE_BITS // max(sampler.problem.n, 32)
        history_capacity = sampler.block_length + 2 * sampler.problem.n * is_sequential
        options = ProgramOptions(
            is_sequential,
            self.indicators,
            min(history_capacity, _MAX_HISTORY_CAPACITY) if self.has_history else 0,
            placement.get_record_capacity(sampler, batch_size) if self.indicators else 0,
            uses_lanes=supports_lanes and run_count >= _MIN_LANE_RUNS * placement.threads,
        )
        settings = self.run_count, self.key, self.t_max, options, batch_size, is_x64, is_padded
        return Group(sampler, np.array(indices), stacked, *settings)


def build_cells(
    algorithms: Algorithms,
    problems: Problem | Iterable[Problem],
    engine: str,
    is_batched: bool,
    policy: KernelPolicy | None = None,
) -> list[Sampler]:
    """Return a sampler for each algorithm on each problem. An algorithm may be a function of n."""
    entries, problems = _to_list("algorithms", algorithms), _to_list("problems", problems)
    cells, policy = [], policy or KernelPolicy()
    validate_size("the number of cells", len(entries) * len(problems), 1, MAX_SWEEP_CELLS)
    for problem in problems:
        for entry in entries:
            is_factory = callable(entry) and isinstance(problem, Problem)
            for algorithm in _to_list("algorithms", entry(problem.n) if is_factory else entry):
                check_pair(algorithm, problem)
                problem.check_traceable()
                with use_precision(problem):
                    cells.append(select_sampler(algorithm, problem, engine, is_batched, policy))
        validate_size("the number of cells", len(cells), 1, MAX_SWEEP_CELLS)
    return cells


def restore_engine(cell: Sampler, stored_engine: str) -> Sampler:
    """Keep a stored sweep's engine: the lengths at which "auto" selects "active" have changed."""
    if "active" not in (cell.name, stored_engine):
        return cell
    samplers = cell.algorithm.get_samplers(cell.problem)
    return next((x for x in samplers if x.name == stored_engine), cell)


def build_plan(
    cells: list[Sampler], runs: int, seed: Any, t_max: int, indicators: Any, history: bool
) -> Plan:
    if not isinstance(indicators, Iterable):
        indicators = INDICATORS if indicators else ()
    names = [indicators] if isinstance(indicators, str) else list(indicators)
    requested = {validate_choice("indicators", name, INDICATORS) for name in names}
    return Plan(
        cells,
        run_count=validate_run_count(runs, len(cells)),
        key=np.asarray(seed_to_key(seed)),
        t_max=validate_sweep_t_max(t_max),
        indicators=tuple(name for name in INDICATORS if name in requested),
        has_history=bool(history),
    )


def get_labels(cell: Sampler) -> dict[str, Any]:
    """Return the columns that distinguish `cell`, as Python values."""
    labels = {"algorithm": cell.algorithm.name, "function": cell.problem.name, "n": cell.problem.n}
    for part in cell.algorithm, cell.problem:
        for name, value in {**part.settings, **part.extra_labels}.items():
            if name in labels or name in _RESERVED_COLUMNS:
                raise ValueError(
                    f"{name} is already a column, so a parameter cannot have that name"
                )
            if value is not None:
                labels[name] = _to_label(value)
    return labels | {"engine": cell.name}


def _to_label(value: Any) -> Any:
    if callable(value):
        return getattr(value, "__name__", "custom")
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return float(str(array[()]))  # Through its shortest text, float32's 0.1 becomes 0.1 again.
    return array.item() if array.dtype.kind in "biu" else str(value)


def _to_list(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise ValueError(f"{name} must not be empty")
    return values
