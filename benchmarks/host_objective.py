"""Measure the overhead for each call of a Python objective, beside SciPy's.

The overhead is the CPU time outside the objective, divided by the number of calls. A first call
compiles, and is not timed.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

import acojax
from experiments.single_ant.layouts import format_table_lines

BOUNDS = (-3, 7)
ENCODINGS: dict[str, Callable[..., Any]] = {
    "real_vector": lambda cost, n: acojax.real_vector(cost, [BOUNDS] * n, jit=False),
    "permutation": partial(acojax.permutation, jit=False),
    "subset": partial(acojax.subset, jit=False),
    "assignment": partial(acojax.assignment, values=5, jit=False),
}


class TimedObjective:
    """A least-squares cost of any vector of length `n`, which counts and times its calls."""

    def __init__(self, n: int) -> None:
        rng = np.random.default_rng(0)
        self.matrix, self.target = rng.normal(size=(n, n)), rng.normal(size=n) * np.sqrt(n)
        self.call_count, self.seconds = 0, 0.0

    def __call__(self, x: np.ndarray) -> float:
        start = time.thread_time()
        residuals = self.matrix @ x - self.target
        cost = residuals @ residuals
        self.call_count += 1
        self.seconds += time.thread_time() - start
        return cost


Optimiser = Callable[[TimedObjective, int, int], Any]
"""A function of the objective, the number of variables and the number of evaluations."""


def run_scipy(objective: TimedObjective, n: int, evaluations: int) -> None:
    options = {"maxiter": max(evaluations // (15 * n) - 1, 1), "tol": 0, "polish": False}
    optimize.differential_evolution(objective, [BOUNDS] * n, rng=0, **options)


def run_minimize(objective: TimedObjective, n: int, evaluations: int) -> None:
    acojax.minimize(objective, [BOUNDS] * n, maxfev=evaluations, jit=False)


def run_solve(encoding: str, objective: TimedObjective, n: int, evaluations: int) -> None:
    problem = ENCODINGS[encoding](objective, n)
    ant_count = problem.recommended().resolve_defaults(problem).population
    acojax.solve(problem, iterations=max(evaluations // ant_count, 2))


def list_optimisers() -> Iterator[tuple[str, Optimiser]]:
    yield "SciPy's differential evolution", run_scipy
    yield "minimize", run_minimize
    for encoding in ENCODINGS:
        yield f"solve, {encoding}", partial(run_solve, encoding)


def measure_overhead(optimiser: Optimiser, n: int, evaluations: int) -> float:
    """Return the microseconds for each call of the objective."""
    objective, start = TimedObjective(n), time.process_time()
    optimiser(objective, n, evaluations)
    return 1e6 * (time.process_time() - start - objective.seconds) / objective.call_count


def measure_median(optimiser: Optimiser, n: int, evaluations: int, repeats: int) -> float:
    optimiser(TimedObjective(n), n, 20)
    return float(np.median([measure_overhead(optimiser, n, evaluations) for _ in range(repeats)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[7, 43], help="Set each n.")
    parser.add_argument("--evaluations", type=int, default=6000, help="Set each run's budget.")
    parser.add_argument("--repeats", type=int, default=3, help="Take the median of this many runs.")
    flags = parser.parse_args()
    rows = [["microseconds for each call", *(f"n = {n}" for n in flags.sizes)]]
    for name, optimiser in list_optimisers():
        medians = [
            measure_median(optimiser, n, flags.evaluations, flags.repeats) for n in flags.sizes
        ]
        rows.append([name, *(f"{x:.1f}" for x in medians)])
    print(*format_table_lines(rows), sep="\n")
