"""The base class of construction problems. `interface` declares the methods that ants call."""

import math
from functools import cached_property
from typing import Any

import jax
import numpy as np

from acojax.backend.compat import has_traced_leaves, suspend_tracing
from acojax.backend.precision import use_precision
from acojax.backend.programs import Program
from acojax.colony.ant import construct_greedy_solution
from acojax.colony.conformance import Precision, ProblemChecker, choose_precision, is_constructible
from acojax.colony.interface import ComponentProblem, lacks_towards
from acojax.colony.recipes import build_default_colony
from acojax.engine.interfaces import Algorithm
from acojax.pytrees import is_user_defined

_CHECKED_STEPS = 100  # Of one random ant, before `solve` starts.
_construct_greedy_solution = Program(construct_greedy_solution)


class ConstructionProblem(ComponentProblem):
    """A cost to minimise over solutions that ants construct (Blum, 2005, Algorithm 2).

    Components form a matrix. At each step an ant is in one row, such as its current city, and
    chooses a column, such as the next city. Its partial solution, `partial`, is any pytree of
    arrays with constant shapes and dtypes. A subclass is an `acojax.pytree` that implements:

        shape                    (rows, columns) of the component matrix, static
        begin(uniform)           the empty partial solution
        row(partial)             the current row, an integer scalar
        allowed(partial)         the mask of feasible columns, [columns]
        extend(partial, column)  the next partial solution
        cost(solution)           a scalar, where `solution` is the integer vector `finish(partial)`

    The other methods are optional. `acojax.check_problem` tests a subclass.

    Attributes:
        symmetric: Whether (row, column) and (column, row) are one component.
        has_candidates: Whether ants choose among the few columns with the largest `heuristic`, and
            among the others only if none of those is allowed.
    """

    @cached_property
    def custom_precision(self) -> Precision:
        return choose_precision(self) if self.has_custom_cost else Precision.NONE

    @property
    def requires_x64(self) -> bool:
        return super().requires_x64 or self.custom_precision is Precision.ALL

    def exact_cost(self, solution: np.ndarray) -> float:
        with jax.enable_x64(jax.enable_x64.value or self.custom_precision is not Precision.NONE):
            return math.inf if self.is_dead_end(solution) else super().exact_cost(solution)

    def user_form(self, solution: np.ndarray) -> Any:
        return None if self.is_dead_end(solution) else super().user_form(solution)

    def recommended(self, **settings: Any) -> Any:
        return build_default_colony(self, **settings)

    def build_initial_solution(self) -> np.ndarray:
        padded = self if is_user_defined(self) else self.pad()
        return self.trim_solution(np.asarray(_construct_greedy_solution(padded, np.float32(1))))

    def check_definition(self) -> None:
        if is_user_defined(self):
            ProblemChecker(self).run_random_ant(np.random.default_rng(0), _CHECKED_STEPS)

    def check(self, algorithm: Algorithm) -> None:
        if not algorithm.is_constructive:
            raise TypeError(
                f"{algorithm.name} does not construct solutions from components; {self.name} "
                "needs a colony, such as acojax.max_min_ant_system()"
            )
        self.check_warm_start()

    def check_warm_start(self) -> None:
        """Raise a `ValueError` if no ant could construct `warm_start`."""
        if self.warm_start is None or has_traced_leaves(self):
            return
        with use_precision(self), suspend_tracing():
            is_allowed = self.is_allowed(self.warm_start)
        if not is_allowed:
            raise ValueError(f"warm_start is not a solution of {self.name} that ants can build")

    def is_allowed(self, solution: np.ndarray) -> bool:
        """Return whether an ant could construct `solution`. Built-in factories check their own."""
        if not is_user_defined(self) or lacks_towards(self):
            return True
        solution = np.asarray(solution)
        expected = jax.eval_shape(lambda x: x.finish(x.begin(np.float32(1))), self)
        is_vector = solution.shape == expected.shape and bool((solution % 1 == 0).all())
        return is_vector and bool(is_constructible(self, solution.astype(np.int32)))
