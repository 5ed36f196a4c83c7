"""The survey's cases, as command-line arguments. No default was tuned on their sizes or data."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    problem: str
    sizes: tuple[Any, Any]
    budgets: tuple[int, int]  # The run count on bit strings, and otherwise the iteration count.
    flags: str = ""


BITS = {
    "1ant": Case("onemax", (310, 3100), (200, 4), "--algorithm=1ant --rho=0.3"),
    "mmas": Case("leadingones", (43, 430), (1000, 10), "--algorithm=mmas --rho=0.07"),
    "ea": Case("linear", (710, 7100), (200, 20), "--algorithm=ea"),
    "cga": Case("onemax", (130, 1300), (1000, 10), "--algorithm=cga --K=n"),
    "umda": Case("onemax", (130, 1300), (1000, 10), "--algorithm=umda --lambda=70 --mu=30"),
}
COLONIES = {
    "tsp-mmas": Case("tsp", (170, 1700), (200, 3), "--algorithm=mmas --local_search=none"),
    "tsp-acs": Case("tsp", (170, 1700), (1000, 50), "--algorithm=acs --local_search=none"),
    "tsp": Case("tsp", (170, 1700), (300, 300)),
    "sop": Case("sop", (37, 370), (300, 100)),
    "cvrp": Case("cvrp", (47, 470), (100, 100)),
    "qap": Case("qap", (17, 170), (1000, 5)),
    "knapsack": Case("knapsack", (70, 700), (100, 30)),
    "openshop": Case("openshop", ("6x5", "20x15"), (300, 3)),
    "jobshop": Case("jobshop", ("6x5", "20x15"), (300, 3)),
    "singlemachine": Case("singlemachine", (13, 130), (100, 3)),
    "tsptw": Case("tsptw", (13, 130), (100, 3)),
    "partition": Case("partition", ("41x37", "130x117"), (30, 10), "--parts=8"),
    "kct": Case("kct", ("19x23", "61x71"), (1000, 1000), "--k=90"),
}
FUNCTIONS = {
    "permutation": Case("permutation", (13, 130), (1000, 100)),
    "real_vector": Case("real_vector", (7, 70), (50_000, 5000)),
}
"""Cases with a user-defined cost function, which the command line cannot express."""
CASES = BITS | COLONIES | FUNCTIONS


def build_case_arguments(name: str, is_large: bool, directory: Path) -> list[str]:
    """Return the arguments of `acojax`. Write instances that --random lacks to `directory`."""
    case = CASES[name]
    size, budget = case.sizes[is_large], case.budgets[is_large]
    if name in BITS:
        grid_flags = [f"--function={case.problem}", f"--n={size}", *case.flags.split()]
        return ["sweep", *grid_flags, f"--runs={budget}", "--t_max=10000000"]
    search_flags = [*case.flags.split(), f"--iterations={budget}"]
    return [*build_solve_arguments(case.problem, size, directory), *search_flags]


def build_solve_arguments(problem: str, size: Any, directory: Path) -> list[str]:
    """Return the arguments that select `acojax solve` and a generated instance."""
    source = f"--random={size}"
    if generate_lines := _GENERATORS.get(problem):
        source = str(directory / "instance.txt")
        lines = generate_lines(size, np.random.default_rng(size))
        Path(source).write_text("\n".join(" ".join(map(str, np.ravel(x))) for x in lines), "utf-8")
    return ["solve", source, f"--problem={problem}"]


def _generate_sop(n: int, rng: np.random.Generator) -> list[Any]:
    matrix = rng.integers(1, 1000, (n, n))
    matrix[np.tri(n, k=-1, dtype=bool) & (rng.random((n, n)) < 2 / n)] = -1
    matrix[:, 0] = matrix[-1] = -1
    np.fill_diagonal(matrix, 0)
    header = ["TYPE: SOP", f"DIMENSION: {n}", "EDGE_WEIGHT_TYPE: EXPLICIT"]
    return [*header, "EDGE_WEIGHT_FORMAT: FULL_MATRIX", "EDGE_WEIGHT_SECTION", n, *matrix]


def _generate_cvrp(n: int, rng: np.random.Generator) -> list[Any]:
    nodes = np.arange(1, n + 1)
    coordinates = np.column_stack([nodes, rng.integers(0, 1000, (n, 2))])
    demands = np.column_stack([nodes, rng.integers(1, 20, n) * (nodes > 1)])
    header = ["TYPE: CVRP", f"DIMENSION: {n}", "EDGE_WEIGHT_TYPE: EUC_2D", "CAPACITY: 100"]
    return [*header, "NODE_COORD_SECTION", *coordinates, "DEMAND_SECTION", *demands]


def _generate_qap(n: int, rng: np.random.Generator) -> list[Any]:
    return [n, *rng.integers(0, 100, (2 * n, n))]


def _generate_knapsack(n: int, rng: np.random.Generator) -> list[Any]:
    weights = rng.integers(1, 1000, (7, n))
    profits = weights.sum(0) // 7 + rng.integers(0, 500, n)
    return [(n, 7, 0), profits, *weights, weights.sum(1) // 4]


def _generate_tsptw(n: int, rng: np.random.Generator) -> list[Any]:
    coordinates = rng.integers(0, 50, (n, 2))
    travel = abs(coordinates[:, None] - coordinates[None]).sum(2)
    arrivals = np.append(0, np.diagonal(travel, 1).cumsum())
    windows = np.maximum(arrivals[:, None] + rng.integers(0, 200, (n, 2)) * [-1, 1], 0)
    return [n, *travel, (0, arrivals[-1] + 300), *windows[1:]]


_GENERATORS = {
    "sop": _generate_sop,
    "cvrp": _generate_cvrp,
    "qap": _generate_qap,
    "knapsack": _generate_knapsack,
    "tsptw": _generate_tsptw,
}
