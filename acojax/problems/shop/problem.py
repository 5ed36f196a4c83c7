"""The open shop and the job shop as construction problems, after Blum's Beam-ACO (2005).

An ant lists the n operations, and each starts as early as the list allows. A resource is a machine
or a job. Two operations are rivals if they share a machine or, in an open shop, a job. Pheromones
have the shape [rows, n], and component (r, i) states that operation i precedes its r-th rival.
"""

import heapq
import math
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, materialise, set_item
from acojax.backend.reductions import select_maximum, select_minimum, sum_fixed_order, tree_reduce
from acojax.colony.interface import Search
from acojax.colony.recipes import hyper_cube
from acojax.formats import shops
from acojax.hybrids.beam import beam
from acojax.padding import PaddedSize, get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import (
    LIMIT_TOLERANCE,
    Units,
    decode_item,
    decode_tables,
    encode_table,
    is_integral,
    pad_table,
)
from acojax.problems.base import BuiltinProblem, choose_cost_dtype
from acojax.problems.shop.instance import Instance, validate_instance
from acojax.problems.shop.local_search import (
    ShopData,
    count_tabu_steps,
    invert_order,
    run_tabu_search,
)
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options

_WORD_BITS = 32
_NO_RIVAL_PHEROMONE = np.float32(1e30)
_DELAY_OFFSET = 0.03  # Added to each delay in the heuristic, as a fraction of `max_load`.
_REMAINING_LOAD_WEIGHT = 0.2  # In `estimate`.
_SCAN_UNROLL = 10
_JOB_SHOP_WIDTH, _OPEN_SHOP_WIDTH = 4, 50  # In a job shop, time is better spent on tabu search.
_MAX_BEAM_READS = 3 * 10**8  # Bounds width * steps * components for the default width.
_PADDING_STEP = 4  # Of the buckets, since a beam's time is spent in vector passes.
_JOB_SHOP_PADDING_STEP = 16  # For the operations, since tabu search skips the padding.
_MAX_INT32_TOTAL_DURATION = 2**29  # In units. No makespan exceeds the total duration.


class Schedule(NamedTuple):
    """A partial solution."""

    order: Any  # [n]: the first `length` entries are the scheduled operations.
    length: Any
    starts: Any  # [n]: the earliest start times, or `_get_infinity` once scheduled.
    unscheduled_rivals: Any  # [ceil(rows / 32), n] uint32: bit r is set for an unscheduled rival r.
    makespan: Any
    delay_fraction: Any  # From 0, for non-delay schedules, to 1, for any active schedule.


@pytree
class Shop(BuiltinProblem):
    """The problem that `open_shop` and `job_shop` return. Times are int32 or int64 units."""

    name: str = label()
    is_job_shop: bool = static()
    n: int = static()
    steps: int = static()
    row_count: int = static()
    resource_count: int = static()
    durations: Any  # [n + 1]: the last, of the sentinel operation, is 0.
    machines: Any  # [n]: resource indices.
    jobs: Any  # [n]: resource indices, which follow those of the machines.
    resource_operations: Any  # [rank, resource]: by decreasing duration, padded with the first.
    resource_durations: Any  # [rank, resource]: their durations, padded with 0.
    rival_table: Any  # [rows, n]: each operation's rivals, padded with the operation itself.
    rival_rows: Any  # [2, n], flattened: its row among its machine's and its job's operations.
    initial_schedule: Schedule  # In an open shop, it includes the operations of duration 0.
    max_load: Any  # The largest total duration of a resource, a lower bound on the makespan.
    unit: Any
    optimum: Any = None
    warm_start: Any = None

    local_searches = ("tabu",)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.row_count, self.n

    @property
    def cost_steps(self) -> int:  # type: ignore[override]
        """Includes the construction, in which each step reads all pheromones."""
        return self.n * math.prod(self.shape) // 200

    @property
    def cost_lower_bound(self) -> float:  # type: ignore[override]
        durations, machines = self.exact.durations, self.exact.machines
        machine_loads = np.bincount(machines.ravel(), durations.ravel())
        max_load = max(machine_loads.max(), durations.sum(axis=1).max())
        return max_load if is_integral(durations) else max_load * (1 + LIMIT_TOLERANCE)

    def begin(self, uniform: Array) -> Schedule:
        """Draw the `delay_fraction`: 0 with probability 0.2, and 1 with probability 0.3."""
        schedule = decode_tables(self.initial_schedule)
        starts = mask_padding(schedule.starts, [self.n], _get_infinity(schedule.starts))
        return schedule._replace(starts=starts, delay_fraction=jnp.clip(2 * uniform - 0.4, 0, 1))

    def allowed(self, partial: Schedule) -> Array:
        starts = self._compute_ready_times(partial)
        start = _find_earliest(starts)
        end = _find_earliest(starts + jnp.maximum(decode_tables(self.durations)[:-1], 1))
        delay = (partial.delay_fraction * (end - start - 1).astype(np.float32)).astype(starts.dtype)
        return (starts <= start + delay) & (starts < _get_infinity(starts))

    def trail(self, partial: Schedule, levels: Array) -> Array:
        """Return each operation's minimum pheromone value over its unscheduled rivals."""
        is_unscheduled = _unpack_bits(partial.unscheduled_rivals, len(levels))
        values = jnp.where(is_unscheduled, levels, _NO_RIVAL_PHEROMONE)
        return tree_reduce(select_minimum, values, neutral=float(_NO_RIVAL_PHEROMONE))

    def towards(self, partial: Schedule, solution: Array) -> Array:
        is_unscheduled = _unpack_bits(partial.unscheduled_rivals, self.shape[0])
        is_blocked = tree_reduce(jnp.logical_or, is_unscheduled & ~self._compare_rivals(solution))
        return jnp.where(is_blocked, -1, lax.iota(np.int32, self.n))

    def dynamic_heuristic(self, partial: Schedule) -> Array:
        """Favour early and, in an open shop, long operations: short ones can fill gaps later."""
        starts = self._compute_ready_times(partial)
        tables = decode_tables((self.max_load, self.durations))
        max_load, durations = (table.astype(np.float32) for table in tables)
        delay = (starts - _find_earliest(starts)).astype(jnp.float32) + _DELAY_OFFSET * max_load + 1
        return (1 if self.is_job_shop else durations[:-1]) / delay

    def extend(self, partial: Schedule, column: Array) -> Schedule:
        machine, job = get_item(self.machines, column), get_item(self.jobs, column)
        duration = decode_item(self.durations, column)
        end = get_item(partial.starts, column) + duration
        masks = self.machines == machine, self.jobs == job
        starts = jnp.maximum(partial.starts, jnp.where(masks[0] | masks[1], end, 0))
        bits = partial.unscheduled_rivals
        for arc_type, is_rival in enumerate(masks[:1] if self.is_job_shop else masks):
            row = get_item(self.rival_rows, arc_type * self.n + column).astype(jnp.uint32)
            has_row = lax.iota(np.uint32, len(bits)) == row // _WORD_BITS
            bit = np.uint32(1) << row % _WORD_BITS
            bits = jnp.where(has_row[:, None] & is_rival[None], bits & ~bit, bits)
        return partial._replace(
            order=set_item(partial.order, partial.length, column),
            length=partial.length + 1,
            starts=jnp.where(lax.iota(np.int32, self.n) == column, _get_infinity(starts), starts),
            unscheduled_rivals=bits,
            makespan=jnp.maximum(partial.makespan, end),
        )

    def estimate(self, partial: Schedule) -> Array:
        """Add mean terms to the lower bound, which alone favours postponing long operations."""
        bounds, loads = (x.astype(jnp.float32) for x in self.compute_resource_bounds(partial))
        max_bound = tree_reduce(select_maximum, bounds)
        total = sum_fixed_order(bounds + _REMAINING_LOAD_WEIGHT * loads)
        return max_bound + total / jnp.float32(get_size(self.resource_count))

    def compute_resource_bounds(self, partial: Schedule) -> tuple[Array, Array]:
        """Return each resource's lower bound on the makespan, and its remaining load.

        For any k, its k longest remaining operations all run after the earliest of their starts.
        """

        def add_operation(carry: tuple[Array, ...], operation: tuple[Array, Array]) -> Any:
            (earliest, load, bound), (start, duration) = carry, operation
            earliest = jnp.minimum(earliest, start)
            load += jnp.where(start < infinity, duration, 0)
            bound = jnp.maximum(bound, jnp.where(earliest < infinity, earliest + load, 0))
            return (earliest, load, bound), None

        starts = materialise(partial.starts)
        starts = materialise(gather(starts, self.resource_operations.astype(jnp.uint32)))
        zeros, infinity = jnp.zeros(self.resource_count, starts.dtype), _get_infinity(starts)
        carry = zeros + infinity, zeros, zeros + partial.makespan
        operations = starts, decode_tables(self.resource_durations)
        (_, loads, bounds), _ = lax.scan(add_operation, carry, operations, unroll=_SCAN_UNROLL)
        return materialise((mask_padding(bounds, [self.resource_count]), loads))

    def rivals(self, partial: Schedule, column: Array) -> Array:
        has_same_machine = self.machines == get_item(self.machines, column)
        return has_same_machine | (self.jobs == get_item(self.jobs, column))

    def finish(self, partial: Schedule) -> Array:
        return partial.order

    def components(self, solution: Array) -> tuple[Array, Array]:
        rows, columns = (lax.broadcasted_iota(np.int32, self.shape, axis) for axis in (0, 1))
        return rows.ravel(), jnp.where(self._compare_rivals(solution), columns, -1).ravel()

    def cost(self, solution: Array) -> Array:
        def schedule_operation(index: Array, resource_ends: Array) -> Array:
            operation = get_item(solution, index)
            machine, job = get_item(self.machines, operation), get_item(self.jobs, operation)
            start = jnp.maximum(get_item(resource_ends, machine), get_item(resource_ends, job))
            end = materialise(start + decode_item(self.durations, operation))
            return set_item(set_item(resource_ends, machine, end), job, end)

        ends = jnp.zeros(self.resource_count, self.durations.dtype)
        ends = lax.fori_loop(jnp.int32(0), jnp.int32(get_size(self.n)), schedule_operation, ends)
        makespan = tree_reduce(lax.max, ends)
        return makespan.astype(self.score_dtype) * decode_tables(self.unit)

    def improve(self, solution: Array, search: Search) -> Array:
        shop = decode_tables(self)
        data = ShopData(*(getattr(shop, name) for name in ShopData._fields))
        return run_tabu_search(data, solution, search.key)

    def search_work(self, method: str) -> int:
        return count_tabu_steps(self.n, self.is_job_shop) * (20 + self.n // 5)

    def pad(self) -> Self:
        n, rank_count = self._pad_operation_count(), len(self.resource_operations)
        rows, ranks, resources = (
            pad_size(x, _PADDING_STEP) for x in (self.row_count, rank_count, self.resource_count)
        )
        schedule, word_count = self.initial_schedule, -(-rows // _WORD_BITS)
        # A further rank repeats an operation with duration 0, which changes no bound.
        operations = self.resource_operations[np.arange(ranks) % rank_count]
        return self.with_padded_fields(
            n=n,
            steps=PaddedSize(n, np.int32(self.steps)),
            row_count=rows,
            resource_count=resources,
            durations=pad_table(self.durations, (n + 1,)),
            machines=pad_array(self.machines, [n]),
            jobs=pad_array(self.jobs, [n]),
            resource_operations=pad_array(operations, (ranks, resources)),
            resource_durations=pad_table(self.resource_durations, (ranks, resources)),
            rival_table=pad_array(self.rival_table, (rows, n)),
            rival_rows=pad_table(self.rival_rows, (2, n), (2, self.n)),
            initial_schedule=schedule._replace(
                order=self.pad_solution(schedule.order),
                starts=pad_table(schedule.starts, (n,)),
                unscheduled_rivals=pad_array(schedule.unscheduled_rivals, (word_count, n)),
            ),
        )

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [self._pad_operation_count()])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.n]

    def plain_colony(self, **settings: Any) -> Any:
        defaults: Any = {"ants": 1, "alpha": 4 if self.is_job_shop else 2, "beta": 1, "rho": 0.2}
        return hyper_cube(**defaults | {"local_search": "tabu"} | settings)

    def recommended(self, width: int | None = None, **settings: Any) -> Any:
        if width is None:
            width = _JOB_SHOP_WIDTH if self.is_job_shop else _OPEN_SHOP_WIDTH
            width = max(1, min(width, _MAX_BEAM_READS // (self.n * math.prod(self.shape))))
        return beam(self.plain_colony(**settings), width)

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray]:
        return self.build_initial_solution

    def build_initial_solution(self) -> np.ndarray:
        """Dispatch the job that is ready first: in an open shop, to its earliest free machine."""
        durations, machines = self.exact.durations, self.exact.machines
        starts, machine_ends = np.zeros(durations.shape), np.zeros(machines.max() + 1)
        pending = np.indices(durations.shape)[1]  # Each job's columns; the first `count` are done.
        queue = [(0.0, job, 0) for job in range(len(durations))]
        while queue:
            ready_time, job, count = heapq.heappop(queue)
            columns = pending[job, count:]
            index = 0 if self.is_job_shop else machine_ends[machines[job, columns]].argmin()
            column, columns[index] = columns[index], columns[0]
            machine, duration = machines[job, column], durations.item(job, column)
            starts[job, column] = ready_time
            if duration:
                starts[job, column] = start = max(ready_time, machine_ends.item(machine))
                machine_ends[machine] = ready_time = start + duration
            if len(columns) > 1:
                heapq.heappush(queue, (ready_time, job, count + 1))
        return self.to_search_form(starts).astype(np.int32)

    def user_form(self, solution: np.ndarray) -> Any:
        """Return the start times, shaped like the durations."""
        durations = self.exact.durations
        resource_ends, starts = [0.0] * self.resource_count, np.empty(self.n)
        columns = (x[solution].tolist() for x in (self.machines, self.jobs, durations.ravel()))
        for operation, machine, job, duration in zip(solution.tolist(), *columns, strict=True):
            starts[operation] = start = max(resource_ends[machine], resource_ends[job])
            resource_ends[machine] = resource_ends[job] = start + duration
        return starts.astype(np.int64 if is_integral(starts) else float).reshape(durations.shape)

    def to_search_form(self, solution: Any) -> np.ndarray:
        starts = np.asarray(solution, float)
        if self.is_job_shop:
            return np.argsort(np.maximum.accumulate(starts, axis=1), axis=None, kind="stable")
        return np.argsort(np.where(self.exact.durations > 0, starts, -1), axis=None)

    def _pad_operation_count(self) -> PaddedSize:
        return pad_size(self.n, _JOB_SHOP_PADDING_STEP if self.is_job_shop else _PADDING_STEP)

    def _compare_rivals(self, solution: Array) -> Array:
        """Return [rows, n]: whether each operation precedes each of its rivals in `solution`."""
        indices = invert_order(solution, self.n)[:-1]
        return mask_padding(indices[None] < gather(indices, self.rival_table), self.shape, False)

    def _compute_ready_times(self, partial: Schedule) -> Array:
        """Return `partial.starts`, with infinity where the job's predecessor is unscheduled."""
        if not self.is_job_shop:
            return partial.starts
        infinity = _get_infinity(partial.starts)
        is_first = (self.jobs != jnp.roll(self.jobs, 1)) | (lax.iota(np.int32, self.n) == 0)
        is_ready = is_first | (jnp.roll(partial.starts, 1) == infinity)
        return materialise(jnp.where(is_ready, partial.starts, infinity))


def open_shop(
    durations: Any,
    machines: Any = None,
    *,
    name: str = "openshop",
    optimum: Any = None,
    warm_start: Any = None,
) -> Shop:
    """Create an open shop, in which each job visits every machine once, in any order.

    The cost is the makespan, max(start + duration). A job or machine runs one operation at a time.

    Args:
        durations: [job, machine], non-negative.
        machines: [job, machine]: the machine index of each duration. By default, its column.
        name: The problem's label in results.
        optimum: A target makespan. A run that reaches it ends as solved.
        warm_start: A feasible initial solution.

    Returns:
        A problem whose solutions are start times, shaped like `durations`.
    """
    return _create_shop(validate_instance(durations, machines, False, name), optimum, warm_start)


def job_shop(
    durations: Any,
    machines: Any,
    *,
    name: str = "jobshop",
    optimum: Any = None,
    warm_start: Any = None,
) -> Shop:
    """Create a job shop, in which each job's operations run from left to right.

    The cost is the makespan, max(start + duration). A machine runs one operation at a time.

    Args:
        durations: [job, operation], non-negative. Pad short jobs with 0.
        machines: [job, operation]: machine indices. A job may revisit a machine.
        name: The problem's label in results.
        optimum: A target makespan. A run that reaches it ends as solved.
        warm_start: A feasible initial solution.

    Returns:
        A problem whose solutions are start times, shaped like `durations`.
    """
    return _create_shop(validate_instance(durations, machines, True, name), optimum, warm_start)


@forward_options
def read_open_shop(path: str | PathLike[str], **options: Any) -> Shop:
    """Read a file and return its `open_shop` problem.

    Args:
        path: A matrix of durations, or a file in Taillard's format.
        **options: Further arguments of `open_shop`.
    """
    return open_shop(**shops.read_open_shop_instance(path) | options)


@forward_options
def read_job_shop(path: str | PathLike[str], **options: Any) -> Shop:
    """Read a file and return its `job_shop` problem.

    Args:
        path: A file in the OR-Library's or Taillard's format.
        **options: Further arguments of `job_shop`.
    """
    return job_shop(**shops.read_job_shop_instance(path) | options)


def _create_shop(instance: Instance, optimum: Any, warm_start: Any) -> Shop:
    n, job_length, is_job_shop = instance.n, instance.durations.shape[1], instance.is_job_shop
    operations, total_duration = np.arange(n), instance.durations.sum()
    units = Units.from_amounts(instance.durations, total_duration, _MAX_INT32_TOTAL_DURATION)
    durations = units.convert_amounts(instance.durations.ravel())
    cost_dtype = choose_cost_dtype([instance.durations.ravel()], total_duration, optimum)
    machines, jobs = instance.machines.ravel(), operations // job_length
    # An operation of duration 0 must not wait for its machine. In an open shop it is scheduled
    # before all others, and in a job shop it runs on a dummy machine that only its job uses.
    is_scheduled = (durations == 0) & (not is_job_shop)
    machines = np.where((durations == 0) & is_job_shop, machines.max() + 1 + jobs, machines)
    _, resources = np.unique(np.r_[machines, machines.max() + 1 + jobs], return_inverse=True)
    machines, jobs = resources.reshape(2, n)

    order, ranks = np.lexsort((-np.tile(durations, 2), resources)), np.empty_like(resources)
    ranks[order] = np.arange(2 * n) - np.searchsorted(resources[order], resources[order])
    table = np.full((ranks.max() + 1, resources.max() + 1), -1, np.int32)
    table[ranks, resources] = np.tile(operations, 2)
    resource_durations = np.where(table < 0, 0, durations[table])
    machine_row_count, job_row_count = ranks[:n].max() + 1, 0 if is_job_shop else job_length
    rivals = np.vstack([table[:machine_row_count, machines], table[:job_row_count, jobs]])
    is_unscheduled_rival = (rivals >= 0) & (rivals != operations) & ~is_scheduled[rivals]
    schedule = Schedule(
        order=np.argsort(~is_scheduled, kind="stable").astype(np.int32),
        length=is_scheduled.sum(dtype=np.int32),
        starts=encode_table(_get_infinity(durations) * is_scheduled, units.dtype),
        unscheduled_rivals=_pack_bits(is_unscheduled_rival),
        makespan=encode_table(0, units.dtype),
        delay_fraction=np.float32(0),
    )
    return Shop(  # type: ignore[abstract]  # It overrides `trail`, so it needs no `row`.
        name=instance.name,
        is_job_shop=is_job_shop,
        n=n,
        steps=n - int(schedule.length),
        row_count=len(rivals),
        resource_count=table.shape[1],
        durations=encode_table(np.pad(durations, (0, 1))),
        machines=machines.astype(np.int32),
        jobs=jobs.astype(np.int32),
        resource_operations=np.where(table < 0, table[0], table),
        resource_durations=encode_table(resource_durations, units.dtype),
        rival_table=np.where(rivals < 0, operations, rivals).astype(np.int32),
        rival_rows=(ranks + np.repeat([0, machine_row_count], n)).astype(np.int32),
        initial_schedule=schedule,
        max_load=encode_table(resource_durations.sum(axis=0).max(), units.dtype),
        unit=encode_table(1 / units.scale, cost_dtype if units.dtype == np.int32 else np.float64),
    ).with_options(instance, optimum, warm_start)


def _get_infinity(times: Any) -> Any:
    """Return the start time of an operation that cannot start, in the dtype of `times`."""
    return times.dtype.type(2 ** (8 * times.dtype.itemsize - 2))


def _find_earliest(times: Array) -> Array:
    return tree_reduce(lax.min, times, neutral=int(_get_infinity(times)))


def _pack_bits(bits: np.ndarray) -> np.ndarray:
    """Pack each 32 rows of a boolean matrix into one row of uint32."""
    padded = np.pad(bits, [(0, -len(bits) % _WORD_BITS), (0, 0)])
    octets = np.packbits(padded.T, axis=1, bitorder="little")
    return np.ascontiguousarray(octets).view("<u4").T.copy()


def _unpack_bits(packed: Array, row_count: int) -> Array:
    bits = np.uint32(1) << np.arange(row_count, dtype=np.uint32) % _WORD_BITS
    return jnp.repeat(packed, _WORD_BITS, axis=0)[:row_count] & bits[:, None] != 0
