"""Time whole commands on small instances: from an empty cache, and warm on a new instance."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import acojax
from benchmarks.processes import measure_process
from benchmarks.survey.cases import build_solve_arguments

# Each problem's flags, the size of the first instance, and the sizes of the later ones.
_CASES: dict[str, tuple[str, int | str, list[int | str]]] = {
    "tsp": ("", 83, [87, 91, 94]),
    "sop": ("", 37, [35, 39, 40]),
    "cvrp": ("", 44, [42, 45, 47]),
    "qap": ("", 22, [21, 23, 24]),
    "knapsack": ("", 70, [67, 69, 72]),
    "jobshop": ("", "11x7", ["10x8", "12x6", "11x6"]),
    "openshop": ("", "9x8", ["8x9", "10x7", "7x10"]),
    "singlemachine": ("", 27, [26, 29, 30]),
    "tsptw": ("", 27, [26, 29, 30]),
    "partition": ("--parts=4", "19x23", ["20x22", "21x21", "18x24"]),
    "kct": ("--k=30", "19x23", ["20x22", "21x21", "18x24"]),
}


def measure_command(name: str, size: int | str, directory: Path) -> tuple[float, int]:
    """Return the seconds of one iteration, and the number of programs that it had to compile."""
    arguments = [*build_solve_arguments(name, size, directory), *_CASES[name][0].split()]
    entry_count = len([*directory.rglob("*.acojax")])
    usage = measure_process(["-m", "acojax", *arguments, "--iterations=1"], directory, check=False)
    if not usage.output:
        raise RuntimeError(f"acojax {' '.join(arguments)} failed")
    return usage.seconds, len([*directory.rglob("*.acojax")]) - entry_count


def measure_import(directory: Path) -> float:
    return measure_process(["-c", "import jax, os; os._exit(0)"], directory).seconds


def count_sweep_programs() -> tuple[int, float]:
    """Return the compilations of a loop and the seconds of one sweep over 20 named instances."""
    names, rng = [], np.random.default_rng(0)

    def record_compilation(event: str, duration_secs: float, **metadata: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(str(metadata["fun_name"]))

    sizes = rng.integers(90, 111, 20)
    problems = [acojax.tsp(rng.random((n, 2)), name=f"cities{i}") for i, n in enumerate(sizes)]
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    start_time = time.perf_counter()
    acojax.sweep(acojax.max_min_ant_system(), problems, runs=2, t_max=1000)
    return sum("_start_runs" not in name for name in names), time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = "Select the problems."
    parser.add_argument("--names", nargs="+", choices=_CASES, default=[*_CASES], help=text)
    print("problem, empty cache, warm on a new instance, JAX's import, difference, recompilations")
    for name in parser.parse_args().names:
        _, first_size, later_sizes = _CASES[name]
        with tempfile.TemporaryDirectory() as root:
            cold, _ = measure_command(name, first_size, directory := Path(root))
            trials = [
                (*measure_command(name, x, directory), measure_import(directory))
                for x in later_sizes
            ]
        warm, miss_counts, imports = zip(*trials, strict=True)
        warm_seconds, import_seconds = statistics.median(warm), statistics.median(imports)
        times = f"{cold:.1f} s, {warm_seconds:.2f} s, {import_seconds:.2f} s"
        misses = f"{np.count_nonzero(miss_counts)} of {len(trials)}"
        print(f"{name}, {times}, {warm_seconds - import_seconds:.2f} s, {misses}", flush=True)
    print("20 instances in one sweep: {} compilations, {:.1f} s".format(*count_sweep_programs()))


if __name__ == "__main__":
    main()
