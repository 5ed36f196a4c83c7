"""Compare `sweep` with C on short strings, on LeadingOnes, and for 1-Ant at a high rho.

Both use one core. Times are CPU nanoseconds per iteration without compilation, as medians of
alternating trials.
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import acojax
from benchmarks.baseline import compile_baseline, run_baseline
from experiments.single_ant import paper
from experiments.single_ant.layouts import format_table_lines

# (algorithm, function, n, rho, runs)
CASES = {
    "many": [
        ("mmas", "onemax", 12, 0.2, 200_000),
        ("mmas", "onemax", 28, 0.05, 40_000),
        ("mmas", "onemax", 90, 0.2, 4000),
        ("mmas", "linear", 28, 0.2, 40_000),
        ("mmas", "linear", 72, 0.2, 5000),
        ("mmas", "leadingones", 28, 0.2, 12_000),
        ("mmas", "leadingones", 90, 0.2, 600),
        ("1ant", "onemax", 28, 0.4, 25_000),
        ("1ant", "linear", 28, 0.4, 16_000),
        ("1ant", "leadingones", 28, 0.4, 8000),
    ],
    "long": [
        ("mmas", "leadingones", 180, 0.2, 40),
        ("mmas", "leadingones", 600, 0.2, 6),
        ("1ant", "linear", 320, 0.7, 400),
        ("1ant", "linear", 1200, 0.7, 60),
    ],
}
_FUNCTIONS = {
    "onemax": acojax.onemax,
    "linear": acojax.random_linear,
    "leadingones": acojax.leading_ones,
}
_TRIAL_COUNT = 3


def time_sweep(algorithm: str, function: str, n: int, rho: float, runs: int) -> tuple[float, str]:
    """Return the nanoseconds per iteration, and the engine."""
    start = time.process_time()
    rows = acojax.sweep(paper.ALGORITHMS[algorithm](rho), _FUNCTIONS[function](n), runs=runs)
    return 1e9 * (time.process_time() - start) / (rows["T"] + 1).sum(), rows["engine"][0]


def time_c(binary: Path, algorithm: str, function: str, n: int, rho: float, runs: int) -> float:
    """Return the nanoseconds of user time per iteration."""
    cell = {"algorithm": algorithm, "function": function, "n": str(n), "rho": str(rho)}
    start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    rows = run_baseline(binary, cell, runs // 2, seed=0, has_indicators=False)
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start
    return 1e9 * seconds / (rows["T"] + 1).sum()


def measure_case(binary: Path, case: tuple[str, str, int, float, int]) -> list[str]:
    _, engine = time_sweep(*case)  # Compile.
    trials = [(time_sweep(*case)[0], time_c(binary, *case)) for _ in range(_TRIAL_COUNT)]
    times = [f"{statistics.median(column):.0f}" for column in zip(*trials, strict=True)]
    speed_up = statistics.median(c_time / sweep_time for sweep_time, c_time in trials)
    return [*map(str, case), engine, *times, f"{speed_up:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="Run only these cases.")
    names = parser.parse_args().cases or CASES

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(acojax.placement())
    with tempfile.TemporaryDirectory() as directory:
        binary = compile_baseline(Path(directory))
        rows = [measure_case(binary, case) for name in names for case in CASES[name]]
    header = ["algorithm", "function", "n", "rho", "runs", "engine", "ns", "C ns", "speed-up"]
    print(*format_table_lines([header, *rows]), sep="\n")


if __name__ == "__main__":
    main()
