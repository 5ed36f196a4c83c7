"""Compare CPU time with ACOTSP: ACS's tours per second, and MMAS's time to equal quality.

With local search, ACOTSP's mean cost after 100 iterations is the target for acojax's mean cost.
Compilation and ACOTSP's start-up are excluded, but acojax's start-up is not.
"""

import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import acojax
from benchmarks.acotsp import Instance, create_parser, find_instance, run_trials
from experiments.single_ant.layouts import format_table_lines

NAMES = ["lin318", "rat783"]
_PEER_LOCAL_SEARCHES = {"2opt": 1, "3opt": 3}
_SEEDS = (1, 2, 3)
_ACS_ANTS, _ACS_STEPS = 10, 4 * 10**6
_MMAS_ANTS, _MMAS_TOURS = 25, 2500


def time_peer(binary: Path, instance: Instance, variant: str, **flags: Any) -> tuple[float, int]:
    """Return the user seconds of a trial beyond those of its first iteration, and its cost."""

    def run_trial(**overrides: Any) -> tuple[float, int]:
        start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        [cost] = run_trials(binary, instance, variant, **flags | overrides).costs
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start, cost

    seconds, cost = run_trial(tours=flags["tours"] + flags["ants"])
    return seconds - run_trial(tours=flags["ants"])[0], cost


def time_run(colony: Any, problem: Any, seed: int, tours: int) -> float:
    acojax.run(colony, problem, seed, t_max=0)  # Compile before timing.
    start = time.process_time()
    acojax.run(colony, problem, seed, t_max=tours)
    return time.process_time() - start


def measure_acs(binary: Path, instance: Instance) -> list[str]:
    problem, colony = acojax.read_tsp(instance.path), acojax.ant_colony_system(ants=_ACS_ANTS)
    tours = _ACS_STEPS // (_ACS_ANTS * problem.n) * _ACS_ANTS
    run_peer = partial(time_peer, binary, instance, "acs", tours=tours, ants=_ACS_ANTS, q0=0.9)
    seconds = [(run_peer(seed=x)[0], time_run(colony, problem, x, tours)) for x in _SEEDS]
    peer_rate, rate = tours / np.median(seconds, axis=0)
    return [problem.name, f"{peer_rate:,.0f}", f"{rate:,.0f}", f"{rate / peer_rate:.2f}x"]


def measure_local_search(binary: Path, instance: Instance, method: str) -> list[str]:
    problem = acojax.read_tsp(instance.path)
    colony = acojax.max_min_ant_system(ants=_MMAS_ANTS, local_search=method)
    flags = {"tours": _MMAS_TOURS, "ants": _MMAS_ANTS, "localsearch": _PEER_LOCAL_SEARCHES[method]}
    peer_trials = [time_peer(binary, instance, "mmas", seed=x, **flags) for x in _SEEDS]
    peer_seconds, target = np.mean(peer_trials, axis=0)
    cells = [problem.name, method, f"{instance.compute_gap(target):.2f}", f"{peer_seconds:.2f}"]
    run_traced = partial(
        acojax.run, colony, problem, t_max=2 * _MMAS_TOURS, trace_stride=_MMAS_ANTS
    )
    traces: list[Any] = [run_traced(seed).trace for seed in _SEEDS]
    # A trace is NaN once its run is optimal.
    costs = np.mean([np.fmin.accumulate(-np.asarray(x["f_max"])) for x in traces], axis=0)
    if not (costs <= target).any():
        return [*cells, "not reached", "", ""]
    tours = int(traces[0]["t"][np.argmax(costs <= target)])
    seconds = np.mean([time_run(colony, problem, seed, tours) for seed in _SEEDS])
    return [*cells, f"{seconds:.2f}", f"{tours:,}", f"{peer_seconds / seconds:.2f}x"]


if __name__ == "__main__":
    flags = create_parser(__doc__, NAMES).parse_args()
    instances = [find_instance(flags.instances, name) for name in flags.names]
    header = ["instance", "ACOTSP's ACS tours/s", "acojax's", "speed-up"]
    rows = [measure_acs(flags.acotsp, x) for x in instances]
    print(*format_table_lines([header, *rows]), sep="\n", end="\n\n", flush=True)
    header = ["instance", "method", "target %", "ACOTSP s", "acojax s", "its tours", "speed-up"]
    rows = [
        measure_local_search(flags.acotsp, x, y) for x in instances for y in _PEER_LOCAL_SEARCHES
    ]
    print(*format_table_lines([header, *rows]), sep="\n")
