"""The loop for many short runs on a CPU core: each SIMD lane holds one run, and then the next.

It applies the same events as the loops in `acojax.engine.loops`, so a run is the same in all three.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from acojax.backend.lanes import map_lanes
from acojax.backend.primitives import (
    compile_fused,
    get_item,
    materialise,
    set_item,
    update_if,
    update_in_place_if,
)
from acojax.backend.reductions import MIN_VECTOR_LENGTH, count_true
from acojax.engine.loops import Carry
from acojax.engine.sampler import (
    Interval,
    Sampler,
    advance_counters,
    apply_event,
    compute_next_event,
)

_LANE_COUNT = MIN_VECTOR_LENGTH
_BLOCK_LENGTH = 4  # The events between two searches for lanes whose run has halted.


class LaneSampler(Sampler):
    """Has the events of another sampler, on a form of its state that suits `map_lanes`."""

    @abstractmethod
    def pack_state(self, state: Any) -> Any:
        """Convert the other sampler's `state` to this one's."""

    @abstractmethod
    def unpack_state(self, state: Any) -> Any:
        """Invert `pack_state`."""


class _Task(NamedTuple):
    """One run, or a batch of them."""

    sampler: LaneSampler
    carry: Carry
    interval: Interval
    budget: Array


class _Schedule(NamedTuple):
    """The `lanes`, which are a `_Task` with the lane as its last axis, and the runs they hold."""

    lanes: _Task
    queue_indices: Array
    """[lane]: the index of each lane's run in the queue. Beyond its end, the lane is unused."""
    next_index: Array
    results: Carry


def run_lane_loop(sampler: Sampler, carry: Carry, interval: Interval, budget: Array) -> Carry:
    """Advance each run until it halts or has used its `budget`, rounded up to complete blocks.

    Every array of the arguments has the batch as its first axis. `carry` has neither metrics nor a
    history, and its runs that are `halted` are left unchanged.
    """

    def convert_state(convert: Callable[[Any], Any], carry: Carry) -> Carry:
        progress = carry.progress._replace(state=jax.vmap(convert)(carry.progress.state))
        return carry._replace(progress=progress)

    lane_sampler = sampler.algorithm.find_lane_sampler(sampler)
    tasks = _Task(lane_sampler, convert_state(lane_sampler.pack_state, carry), interval, budget)
    queue = jnp.flatnonzero(~carry.halted, size=max(len(budget), _LANE_COUNT)).astype(jnp.int32)
    results = compile_fused(_process_queue)(tasks, queue, (~carry.halted).sum(dtype=jnp.int32))
    return convert_state(lane_sampler.unpack_state, results)


def _process_queue(tasks: _Task, queue: Array, queue_length: Array) -> Carry:
    """Return `tasks.carry` after advancing the runs whose indices are `queue[:queue_length]`."""

    def advance_lanes(_: Array, lanes: _Task) -> _Task:
        return lanes._replace(carry=map_lanes(_apply_next_event, lanes))

    def replace_run(lane: Array, schedule: _Schedule) -> _Schedule:
        """Store the run of `lane` in the results, and load the next run of the queue."""
        lanes, queue_indices, next_index, results = schedule
        old_index = get_item(queue, get_item(queue_indices, lane))
        carry = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, lane, -1, False), lanes.carry)
        # Materialised together, so that the reads precede the writes and XLA copies no array.
        carry, old_index, lane = materialise((carry, old_index, lane))
        results = jax.tree.map(lambda x, value: set_item(x, old_index, value), results, carry)
        task = jax.tree.map(partial(get_item, index=get_item(queue, next_index)), tasks)
        lanes = jax.tree.map(
            lambda x, value: lax.dynamic_update_index_in_dim(x, value, lane, -1), lanes, task
        )
        return _Schedule(lanes, set_item(queue_indices, lane, next_index), next_index + 1, results)

    def advance_block(schedule: _Schedule) -> _Schedule:
        lanes = lax.fori_loop(0, _BLOCK_LENGTH, advance_lanes, schedule.lanes)
        lanes = lanes._replace(budget=lanes.budget - _BLOCK_LENGTH)
        is_done = lanes.carry.halted | (lanes.budget <= 0)
        is_done &= schedule.queue_indices < queue_length

        def replace_if_done(lane: Array, schedule: _Schedule) -> _Schedule:
            return update_in_place_if(get_item(is_done, lane), partial(replace_run, lane), schedule)

        return lax.fori_loop(0, _LANE_COUNT, replace_if_done, schedule._replace(lanes=lanes))

    def should_continue(schedule: _Schedule) -> Array:
        return count_true(schedule.queue_indices < queue_length) > 0

    lanes = jax.tree.map(lambda x: jnp.moveaxis(x[queue[:_LANE_COUNT]], 0, -1), tasks)
    indices = jnp.arange(_LANE_COUNT, dtype=jnp.int32)
    initial = _Schedule(lanes, indices, jnp.int32(_LANE_COUNT), tasks.carry)
    return lax.while_loop(should_continue, advance_block, initial).results


def _apply_next_event(task: _Task) -> Carry:
    sampler, carry, interval, _ = task
    event = compute_next_event(sampler, carry.progress, interval)
    progress = carry.progress.with_counters(advance_counters(sampler, carry.progress, event))
    apply = partial(apply_event, sampler, event.proposal)
    progress = update_if(event.changes_state, apply, progress, sequential=False)
    return Carry(progress, None, event.stops | progress.has_ended)
