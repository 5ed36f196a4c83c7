"""`solve`, its budget, and the coordinator that adapts, merges and stores between chunks."""

import math
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial, reduce
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from acojax.backend.devices import count_cpu_cores
from acojax.backend.precision import use_precision
from acojax.engine.cost_problem import CostProblem
from acojax.engine.interfaces import Algorithm, check_pair
from acojax.engine.iterative import CoolingState, IterationSampler, Iterative
from acojax.engine.random import seed_to_key
from acojax.engine.sampler import KERNEL
from acojax.limits import MAX_COLONIES, validate_iterations, validate_seconds
from acojax.runtime.chunking import (
    ChunkSizer,
    DeadlineExceeded,
    add_note,
    call_with_deadline,
    call_with_partial_result,
    run_chunks,
)
from acojax.runtime.run import KernelPolicy, select_sampler
from acojax.runtime.workers import ProgressBar
from acojax.solver.checkpoint import Checkpoint, compute_settings_digest
from acojax.solver.colony_pool import BatchedColonyPool, ColonyPool, HostColonyPool
from acojax.solver.incumbent import Incumbent, Solution
from acojax.storage import acquire_lock
from acojax.validation import validate_size

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
_MIN_KERNEL_SECONDS = 5  # The self-test takes seconds, and the deadline cannot interrupt it.
_HOST_EVALUATIONS_PER_VARIABLE = 300  # The default budget of a host objective.
_SYNC_COUNT, _MAX_SYNC_INTERVAL = 200, 16
_CHUNK_SECONDS, _MAX_CHUNK_GROWTH = 0.04, 16
_STATE_ELEMENTS_PER_SECOND = 6e6  # A larger state has longer chunks, since each copies it.
_WRITE_INTERVAL_SECONDS = 5
_WRITE_BYTES_PER_SECOND = 2e8  # The estimate until a checkpoint write has been timed.
_FINAL_SECONDS_PER_VARIABLE = 5e-7  # For the exact cost and the `user_form` of the last solution.


def solve(
    problem: CostProblem,
    algorithm: Iterative | None = None,
    *,
    seconds: float | None = None,
    iterations: int | None = None,
    seed: Any = 0,
    colonies: int | None = None,
    engine: str = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = False,
) -> Solution:
    """Search for the solution of lowest cost. Ctrl-C ends the search and returns the best so far.

    Unless `seconds` is given, the result depends on the seed and not on timing. An exception
    from the cost function or from a checkpoint write propagates with the attribute
    `partial_result`: the best `Solution` so far, or None if there is none.

    Args:
        problem: Such as `tsp(coordinates)` or `permutation(cost, n)`.
        algorithm: A colony, such as `max_min_ant_system(local_search="3opt")`, a hybrid or
            `aco_r()`. By default `problem.recommended()`.
        seconds: The maximum duration of the call, including compilation.
        iterations: Instead of `seconds`, the iteration count of each colony. With neither, the
            budget grows with the problem's size, up to about a minute.
        seed: An integer or a JAX key.
        colonies: The number of concurrent colonies. By default one for each core with `seconds`
            (two in the tour kernel), one with `iterations`, and two with neither.
        engine: "walk" for fused loops on CPU cores, "kernel" for the GPU's tour kernel, or "step"
            for XLA's batched program. "auto" selects the kernel on a GPU if it covers the colony,
            there is no local search and `seconds` is at least 5; else "walk" where it compiles.
        checkpoint: A file that stores the search every few seconds, and from which the same call
            resumes. A file that another process is using is rejected.
        progress: Whether to show a progress bar with the best cost on stderr.

    Returns:
        A `Solution`.
    """
    start_time = time.monotonic()
    if not isinstance(problem, CostProblem):
        raise TypeError(f"problem must be one such as acojax.tsp(coordinates), not {problem!r}")
    problem.check_definition()
    if problem.is_fusible and not problem.has_host_cost:  # Its host methods compute with NumPy.
        problem = jax.tree.map(_fetch_leaf, problem)
    algorithm = problem.recommended() if algorithm is None else algorithm
    _check_algorithm(algorithm, problem)
    if seconds is not None and iterations is not None:
        raise ValueError("give seconds or iterations, not both")
    seconds = math.inf if seconds is None else validate_seconds(seconds)
    # On a GPU, each pass of a local search would wait for the host.
    suits_kernel = seconds >= _MIN_KERNEL_SECONDS and not algorithm.settings.get("local_search")
    key, path = np.asarray(seed_to_key(seed)), None if checkpoint is None else Path(checkpoint)

    with acquire_lock(path, is_directory=False) if path else nullcontext():
        coordinator = _Coordinator(problem, start_time, start_time + seconds, path)
        with use_precision(problem):
            check_pair(algorithm, problem)
            policy = KernelPolicy(None if suits_kernel else False)
            sampler: Any = select_sampler(algorithm, problem, engine, False, policy)
            budget = _resolve_budget(sampler, start_time + seconds, iterations, colonies)
            search = partial(coordinator.run_search, sampler, budget, key, progress)
            return call_with_partial_result(
                search, coordinator.build_result, coordinator.handle_interrupt
            )


def solve_without_search(problem: CostProblem, checkpoint: Path | None) -> Solution:
    """Return the stored solution, the warm start or the fallback. `problem` may be a draft."""
    coordinator = _Coordinator(problem, time.monotonic(), 0, checkpoint)
    coordinator.load_initial_solution()
    coordinator.record_warm_start()
    result = coordinator.build_result()
    assert result is not None
    return result


class _Budget(NamedTuple):
    colony_count: int
    deadline: float
    """A value of `time.monotonic`, or infinity."""
    iterations: int | None
    """The iteration count of each colony, or None if there is a deadline."""
    is_explicit: bool = False
    """Whether the user gave `iterations`."""

    @property
    def sync_interval(self) -> int:
        """The host adapts and merges only at multiples of this, so timing changes no result."""
        return min(-(-(self.iterations or 1) // _SYNC_COUNT), _MAX_SYNC_INTERVAL)

    def get_spent_fraction(self, iteration: int, start_time: float) -> float:
        if self.iterations is None:
            return (time.monotonic() - start_time) / max(self.deadline - start_time, 1e-9)
        return iteration / self.iterations


class _Coordinator:
    """The host's side of a `solve`.

    A problem whose `build_initial_solution` may be slow has a `fallback_builder`, which is fast.
    Only then is `build_initial_solution` abandoned at the deadline.
    """

    def __init__(
        self, problem: CostProblem, start_time: float, deadline: float, path: Path | None
    ) -> None:
        self._problem, self._checkpoint = problem, Checkpoint(path, problem) if path else None
        self._start_time, self._deadline, self._last_write_time = start_time, deadline, start_time
        self._build_fallback = problem.fallback_builder
        # The fallback is separate, so that it does not become the start of a resumed search.
        self._incumbent, self._fallback = Incumbent(), Incumbent()
        self._cooling, self._budget = CoolingState(), _Budget(1, deadline, None)
        self._pool: ColonyPool | None = None
        self._collected_states: list[Any] = []
        self._resumed_iterations = 0
        self._engine, self._can_save, self._is_interrupted = "walk", False, False

    def run_search(
        self, sampler: IterationSampler, budget: _Budget, key: np.ndarray, shows_progress: bool
    ) -> Any:
        """Spend `budget` and return the `Solution`. Write the checkpoint however that ends."""
        bar = ProgressBar(total=1, bar_format=_BAR_FORMAT, disable=not shows_progress, leave=False)
        try:
            with bar, suppress(DeadlineExceeded):
                self.load_initial_solution()
                self._can_save = not self._problem.obstacle
                self._run_colonies(sampler, budget, key, bar)
            self._finish()
        except KeyboardInterrupt:
            self._is_interrupted = True
            self._finish()
            raise
        except BaseException as error:
            try:
                self._save()
            except OSError as write_error:
                add_note(error, f"acojax: the checkpoint was not written: {write_error}")
            raise
        self._ensure_solution()
        return self.build_result()

    def handle_interrupt(self) -> None:
        self._is_interrupted = True
        if not self._problem.has_host_cost:  # Ctrl-C must not cause another call of the objective.
            self._ensure_solution()

    def load_initial_solution(self) -> None:
        """Load the checkpoint's solution, or else build the fallback while there is time."""
        if self._checkpoint:
            self._incumbent = self._checkpoint.load_incumbent()
        if self._build_fallback and self._deadline < math.inf and self._problem.warm_start is None:
            self._ensure_solution()

    def record_warm_start(self) -> None:
        if self._problem.warm_start is not None:
            self._update_incumbent(self._problem.warm_start)

    def build_result(self) -> Solution | None:
        """Return the best solution so far, or None if there is none."""
        problem, best = self._problem, self._incumbent
        if best.solution is None or self._fallback.cost < best.cost:
            best = self._fallback
        if best.solution is None:
            return None
        return Solution(
            cost=problem.apply_sign(best.cost),
            solution=problem.user_form(best.solution),
            feasible=best.cost < math.inf,
            iterations=self._incumbent.iterations * self._budget.colony_count,
            seconds=time.monotonic() - self._start_time,
            history=best.build_history(problem.sign),
            interrupted=self._is_interrupted,
            engine=self._engine,
            resumed_iterations=self._resumed_iterations * self._budget.colony_count,
        )

    def _run_colonies(
        self, sampler: IterationSampler, budget: _Budget, key: np.ndarray, bar: ProgressBar
    ) -> None:
        problem, incumbent, checkpoint = self._problem, self._incumbent, self._checkpoint
        self._budget, self._algorithm, self._engine = budget, sampler.algorithm, sampler.name
        if checkpoint:
            checkpoint.settings = compute_settings_digest(sampler, key, budget.colony_count)
            incumbent.iterations, self._cooling = checkpoint.load_progress()
            self._resumed_iterations = incumbent.iterations
        self.record_warm_start()
        if incumbent.solution is None and self._algorithm.is_adaptive:
            deadline = self._deadline if self._build_fallback else math.inf
            self._update_incumbent(call_with_deadline(problem.build_initial_solution, deadline))
        if problem.obstacle:
            return
        self._save()  # An unwritable file is an error now, not after the search.
        if incumbent.solution is not None and "warm_start" in vars(problem):
            warm_problem = replace(sampler.problem, warm_start=incumbent.solution)
            sampler = replace(sampler, problem=warm_problem)
        sampler = sampler.pad()
        self._algorithm = sampler.algorithm
        chunk_seconds = max(_CHUNK_SECONDS, sampler.state_size / _STATE_ELEMENTS_PER_SECOND)
        if problem.has_host_cost:
            self._pool = HostColonyPool(sampler, budget.deadline, self._evaluate_on_host)
        elif sampler.name == KERNEL:  # Its chunks copy the state only within the GPU's memory.
            self._pool, chunk_seconds = BatchedColonyPool(sampler, budget.deadline), _CHUNK_SECONDS
        else:
            self._pool = ColonyPool(sampler, budget.deadline)
        state_bytes = np.dtype(np.float32).itemsize * sampler.state_size * budget.colony_count
        self._reserve_final_time(state_bytes / _WRITE_BYTES_PER_SECOND if checkpoint else 0)
        try:
            self._pool.start(key, budget.colony_count, checkpoint, incumbent.solution is not None)
            self._run_chunks(self._pool, ChunkSizer(1, chunk_seconds, _MAX_CHUNK_GROWTH), bar)
        finally:
            self._pool.close()

    def _run_chunks(self, pool: ColonyPool, sizer: ChunkSizer, bar: ProgressBar) -> None:
        incumbent, self._last_write_time = self._incumbent, time.monotonic()
        # Both clocks include the duration of a resumed search. Cooling excludes compilation.
        history_origin = self._start_time - incumbent.seconds
        cooling_origin = self._last_write_time - incumbent.seconds

        def step() -> int:
            count = sizer.choose_size(self._get_max_chunk_size(sizer))
            pool.iterate(count, self._adapt_algorithm(cooling_origin))
            return count

        def record(count: int) -> None:
            incumbent.iterations += count
            incumbent.seconds = time.monotonic() - history_origin
            self._collect_solutions(pool.states)
            spent_fraction = self._budget.get_spent_fraction(incumbent.iterations, self._start_time)
            bar.set_postfix_str(f"best {self._problem.sign * incumbent.cost:,.10g}", refresh=False)
            bar.update(min(spent_fraction, 1) - bar.n)
            self._save_if_due()

        self._collect_solutions(pool.states)
        run_chunks([sizer], self._should_continue, step, record)

    def _should_continue(self) -> bool:
        problem, budget, incumbent = self._problem, self._budget, self._incumbent
        is_optimal = incumbent.cost <= problem.cost_lower_bound and not budget.is_explicit
        if is_optimal or problem.reaches_target(problem.sign * incumbent.cost):
            return False
        if budget.iterations is None:
            return time.monotonic() < budget.deadline
        return incumbent.iterations < budget.iterations

    def _get_max_chunk_size(self, sizer: ChunkSizer) -> float:
        budget, iteration = self._budget, self._incumbent.iterations
        if budget.iterations is None:  # With a margin, since a late chunk is discarded.
            return max(1, 0.8 * sizer.estimate_size(budget.deadline - time.monotonic()))
        until_sync = budget.sync_interval - iteration % budget.sync_interval
        remaining = budget.iterations - iteration
        return min(remaining, until_sync) if self._algorithm.is_adaptive else remaining

    def _adapt_algorithm(self, cooling_origin: float) -> Iterative:
        if not self._algorithm.is_adaptive:
            return self._algorithm
        iteration = self._incumbent.iterations
        iteration -= iteration % self._budget.sync_interval
        spent_fraction = self._budget.get_spent_fraction(iteration, cooling_origin)
        algorithm, self._cooling = self._algorithm.adapt(
            self._problem, self._cooling, iteration, spent_fraction
        )
        return algorithm

    def _update_incumbent(self, solution: np.ndarray) -> float:
        return self._incumbent.update(self._problem, solution, self._budget.colony_count)

    def _evaluate_on_host(self, solution: np.ndarray) -> float:
        """Call the host objective. One iteration of such calls can outlast a write interval."""
        cost = self._update_incumbent(solution)
        self._save_if_due()
        return cost

    def _collect_solutions(self, states: list[Any]) -> None:
        """Update the incumbent from `states`. A host objective has updated it at each call."""
        if states and not self._problem.has_host_cost:
            iteration, budget = self._incumbent.iterations, self._budget
            if not self._algorithm.is_adaptive:
                self._update_incumbent(self._get_best_solution(states))
            elif iteration % budget.sync_interval == 0 or iteration == budget.iterations:
                self._update_incumbent(self._merge_solutions(states))
        self._collected_states = states

    def _merge_solutions(self, states: list[Any]) -> np.ndarray:
        """Merge the colonies' solutions into the best. After the deadline, select one of them."""
        problem = self._problem
        parents = [
            problem.trim_solution(np.asarray(x)) for x in self._algorithm.get_parents(states)
        ]
        merge = partial(reduce, problem.merge_solutions, parents, self._incumbent.solution)
        try:
            return call_with_deadline(merge, self._budget.deadline)
        except DeadlineExceeded:
            return self._get_best_solution(states)

    def _get_best_solution(self, states: list[Any]) -> np.ndarray:
        candidates = jax.device_get([(state.score, state.best) for state in states])
        return self._problem.trim_solution(max(candidates, key=lambda candidate: candidate[0])[1])

    def _ensure_solution(self) -> None:
        """Compute a solution without the colonies if there is none."""
        if self._incumbent.solution is None and self._fallback.solution is None:
            if (solution := self._problem.warm_start) is None:
                solution = (self._build_fallback or self._problem.build_initial_solution)()
            self._fallback.update(self._problem, solution, 1)

    def _finish(self) -> None:
        """Collect the colonies' last solutions, and write the checkpoint."""
        try:
            if self._pool and (states := self._pool.states) is not self._collected_states:
                self._update_iteration_count()
                self._collect_solutions(states)
        finally:
            self._save()

    def _update_iteration_count(self) -> None:
        """Read the count from a state, since an exception may precede `record`."""
        if self._pool and (states := self._pool.states):
            self._incumbent.iterations = int(states[0].iteration)

    def _reserve_final_time(self, write_seconds: float) -> None:
        """Bring the colonies' deadline forward by the duration of the steps that follow it."""
        deadline = self._deadline - write_seconds - _FINAL_SECONDS_PER_VARIABLE * self._problem.n
        self._budget = self._budget._replace(deadline=deadline)
        if self._pool:
            self._pool.deadline = deadline

    def _save_if_due(self) -> None:
        now, due_time = time.monotonic(), self._last_write_time + _WRITE_INTERVAL_SECONDS
        if self._checkpoint and due_time < now < self._budget.deadline:
            self._write_checkpoint()
            if self._pool and self._pool.states:
                self._reserve_final_time(self._last_write_time - now)

    def _save(self) -> None:
        self._update_iteration_count()
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        if self._checkpoint and self._can_save:
            states = self._pool.states if self._pool else []
            states = [
                self._algorithm.get_checkpoint_state(self._problem, state) for state in states
            ]
            self._checkpoint.write(self._incumbent, self._cooling, states)
        self._last_write_time = time.monotonic()


def _check_algorithm(algorithm: Any, problem: CostProblem) -> None:
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"algorithm must be a colony, such as acojax.ant_system(), not {algorithm!r}"
        )
    if not isinstance(algorithm, Iterative):
        check_pair(algorithm, problem)
        raise TypeError(
            f"solve: algorithm must be a colony or acojax.aco_r(), not {algorithm.name}; run a "
            "custom Algorithm with acojax.run(algorithm, problem, t_max=...) or with ask and tell"
        )


def _resolve_budget(
    sampler: IterationSampler, deadline: float, iterations: Any, colonies: Any
) -> _Budget:
    algorithm, problem, is_explicit = sampler.algorithm, sampler.problem, iterations is not None
    if problem.has_host_cost and colonies not in (None, 1):
        raise ValueError(f"with a Python cost function, colonies must be 1, not {colonies!r}")
    if problem.has_host_cost:
        colonies = 1
    elif colonies is None and deadline < math.inf and sampler.name != KERNEL:
        colonies = min(count_cpu_cores(), MAX_COLONIES)
    elif colonies is None:
        colonies = 1 if is_explicit else 2
    colonies = validate_size("colonies", colonies, 1, MAX_COLONIES)
    if deadline < math.inf:
        return _Budget(colonies, deadline, None)
    if iterations is None and problem.has_host_cost:
        evaluation_count = _HOST_EVALUATIONS_PER_VARIABLE * max(problem.n, 10)
        iterations = -(-evaluation_count // algorithm.population)
    elif iterations is None:
        iterations = algorithm.get_default_iterations(problem)
    return _Budget(colonies, math.inf, validate_iterations(iterations), is_explicit)


def _fetch_leaf(leaf: Any) -> Any:
    return np.asarray(leaf)[()] if isinstance(leaf, jax.Array) else leaf
