"""The best solution so far, and the result that `solve` builds from it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from acojax.engine.cost_problem import CostProblem
from acojax.table import Table


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`.

    Attributes:
        cost: The exact cost of `solution`, or its profit if the problem maximises. It is infinite
            if `feasible` is false.
        solution: In the problem's representation, such as a TSP's visiting order.
        feasible: If false, `solution` violates a constraint, or is None if no ant completed one.
        iterations: The total of all colonies, including those of a resumed checkpoint.
        seconds: The duration of this call.
        history: The `seconds`, `iterations` and `cost` of each recorded improvement.
        interrupted: Whether Ctrl-C ended the search.
        engine: The engine that ran: "walk", "step" or "kernel".
        resumed_iterations: The part of `iterations` that was in the checkpoint before this call.
    """

    cost: float
    solution: Any
    feasible: bool
    iterations: int
    seconds: float
    history: Table = field(repr=False)
    interrupted: bool = False
    engine: str = field(default="walk", repr=False)
    resumed_iterations: int = field(default=0, repr=False)


@dataclass
class Incumbent:
    """The best solution so far, and the progress of the search.

    Attributes:
        solution: In the ants' representation, or None.
        cost: Its exact cost. Lower is better, also for a problem that maximises.
        iterations: The number that each colony has completed.
        seconds: The duration of the search, including that of a resumed checkpoint.
        improvements: Rows of (seconds, iterations of all colonies, cost).
    """

    solution: Any = None
    cost: float = math.inf
    iterations: int = 0
    seconds: float = 0.0
    improvements: list[Any] = field(default_factory=list)

    def update(self, problem: CostProblem, solution: np.ndarray, colony_count: int) -> float:
        """Return the exact cost of `solution`, and keep it unless it is worse."""
        if self.solution is not None and _is_equal(solution, self.solution):
            return self.cost
        cost = problem.evaluate_on_host(solution)
        is_improvement = cost < self.cost
        if self.solution is None or (cost <= self.cost and problem.user_form(solution) is not None):
            self.solution, self.cost = solution, cost
        if is_improvement:
            self.improvements.append((self.seconds, self.iterations * colony_count, cost))
        return cost

    def build_history(self, sign: int) -> Table:
        seconds, iterations, cost = np.array(self.improvements, float).reshape(-1, 3).T
        return Table(seconds=seconds, iterations=iterations.astype(np.int64), cost=sign * cost)


def _is_equal(solution: Any, other: Any) -> bool:
    """Compare bytes if possible: `np.array_equal` adds microseconds to a host objective's call."""
    if type(solution) is type(other) is np.ndarray and solution.dtype == other.dtype:
        return solution.tobytes() == other.tobytes()
    return np.array_equal(solution, other)
