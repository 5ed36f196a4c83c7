"""The methods that ants call on a problem.

`problem.ConstructionProblem` extends `ComponentProblem` with the defaults that need a colony.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.precision import match_score_dtype
from acojax.backend.primitives import gather
from acojax.engine.cost_problem import CostProblem
from acojax.engine.interfaces import jit_if_eager

DEAD_END = np.int32(-(2**31))  # Fills the solution of an ant that could not complete one.
_DEFAULT_SEARCH_WORK = 19  # The run time of local search, relative to one construction.


class Search(NamedTuple):
    """The second argument of `ConstructionProblem.improve`."""

    method: str  # One of the problem's `local_searches`.
    key: Array  # A key for `jax.random`, different for each ant.
    sequential: bool  # True in a single-core loop, false under `vmap`.


class ComponentProblem(CostProblem):
    """A problem whose solutions consist of components. See `ConstructionProblem`."""

    shape: tuple[int, int]
    symmetric: bool = False
    has_candidates: bool = False
    has_distinct_rows: bool = False  # Whether a solution has at most one component in each row.
    supports_deferred_scan: bool = False  # Whether it implements `ant.DeferredScanProblem`.
    supports_tour_kernel: bool = False  # Whether it implements `tour_kernel.TourProblem`.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.trail is not ComponentProblem.trail and cls.row is ComponentProblem.row:
            cls.row = lambda self, partial: jnp.int32(0)  # type: ignore[method-assign]

    # A subclass's field can override a cached property, but not a plain one.

    @cached_property
    def n(self) -> int:  # type: ignore[override]
        return self.shape[0]

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return type(self).__name__

    @cached_property
    def steps(self) -> int:
        """The maximum number of choices. An ant stops earlier if no column is allowed."""
        return self.n

    @cached_property
    def max_candidates(self) -> int:
        """The maximum length of a candidate list."""
        return self.shape[1]

    @property
    def has_trail_method(self) -> bool:
        """Whether the class overrides `trail`."""
        return type(self).trail is not ComponentProblem.trail

    @cached_property
    def local_searches(self) -> tuple[str, ...]:
        """The names of the methods that `improve` implements. The last is the default."""
        return () if type(self).improve is ComponentProblem.improve else ("own",)

    @abstractmethod
    def begin(self, uniform: Array) -> Any:
        """Return the empty partial solution. `uniform`, in (0, 1], may select a random start."""

    @abstractmethod
    def row(self, partial: Any) -> Array:
        """Return the ant's current row. It is optional in a class that overrides `trail`."""

    @abstractmethod
    def allowed(self, partial: Any) -> Array:
        """Return the feasibility mask N(s), [columns]: true or 1 where the ant may choose."""

    @abstractmethod
    def extend(self, partial: Any, column: Array) -> Any:
        """Return the partial solution after choosing `column`, with the same shapes and dtypes."""

    def is_complete(self, partial: Any) -> Any:
        """Return whether a stopped ant has a solution. None means after `steps` choices only."""
        return None

    def finish(self, partial: Any) -> Array:
        """Return the solution as an integer vector."""
        return partial

    def components(self, solution: Array) -> tuple[Array, Array]:
        """Return the rows and the columns of the components of `solution`. Column -1 is padding."""
        return lax.iota(np.int32, len(solution)), solution

    def heuristic(self, row: Array) -> Array:
        """Return the heuristic values eta of `row`, [columns]. A column with 0 is chosen last."""
        return jnp.ones(self.shape[1], jnp.float32)

    def dynamic_heuristic(self, partial: Any) -> Array | None:
        """Return a factor of eta that depends on `partial`, [columns], or None."""
        return None

    def trail(self, partial: Any, levels: Array) -> Array | None:
        """Return tau for each entry of `allowed`, from the pheromone matrix `levels`.

        None stands for `levels[row]`. With an override, eta is `dynamic_heuristic` alone.
        """
        return None

    def towards(self, partial: Any, solution: Array) -> Array:
        """Return the columns that lead from `partial` to `solution`, padded with -1.

        Model-based updates call it. To use them, a class that overrides `trail` must override it.
        """
        rows, columns = get_components(self, solution)
        row = self.row(partial)
        forward = jnp.where(rows == row, columns, -1)
        if not self.symmetric:
            return forward
        return jnp.append(forward, jnp.where(columns == row, rows, -1))

    def improve(self, solution: Array, search: Search) -> Array:
        """Apply local search, and return a feasible solution that is no worse than `solution`."""
        raise NotImplementedError

    def search_work(self, method: str) -> int:
        """Estimate the run time of `improve` in construction steps, for budgets and batch sizes."""
        return _DEFAULT_SEARCH_WORK * self.n

    def allowed_among(self, partial: Any, columns: Array) -> Array:
        """Return `allowed(partial)[columns]`. A problem with candidates may compute it faster."""
        return gather(jnp.asarray(self.allowed(partial)), columns)

    def get_candidate_heuristic(self, columns: Array) -> Array:
        """Return the `heuristic` values at `columns`, which is [rows, k]."""
        rows = lax.iota(np.int32, self.shape[0])
        return lax.map(lambda x: gather(jnp.asarray(self.heuristic(x[0])), x[1]), (rows, columns))

    def candidates(self, count: int) -> Array:
        """Return each row's `count` columns with the largest `heuristic`, [rows, count]."""
        rows = lax.iota(np.int32, self.shape[0])
        return lax.map(lambda row: lax.top_k(self.heuristic(row), count)[1], rows)

    def pad(self) -> Self:
        """Return the problem with its sizes rounded up to buckets, or itself. Leaves may be traced.

        With the same random numbers, an ant must construct the same solution followed by padding.
        The component matrix gains last rows and columns, which no solution contains. `n`, `steps`
        and the entries of `shape` are `PaddedSize`s. The result needs no host methods.
        """
        return self

    def pad_solution(self, solution: Any) -> Any:
        """Return `solution` as the result of `pad` represents it. `trim_solution` inverts this."""
        return solution

    def is_dead_end(self, solution: Any) -> Any:
        return solution[..., 0] == DEAD_END

    @match_score_dtype
    @jit_if_eager
    def score(self, candidate: Array) -> Array:
        is_dead_end = self.is_dead_end(candidate)
        in_range = jnp.where(is_dead_end, 0, candidate)  # `cost` may use the entries as indices.
        return jnp.where(is_dead_end, -jnp.inf, super().score(in_range))


def get_components(problem: ComponentProblem, solution: Array) -> list[Array]:
    """Return the rows and the columns of `problem.components(solution)` as int32."""
    return [jnp.asarray(x).astype(jnp.int32) for x in problem.components(solution)]


def get_row(problem: ComponentProblem, partial: Any) -> Array:
    return jnp.asarray(problem.row(partial)).astype(jnp.int32)


def get_allowed_mask(problem: ComponentProblem, partial: Any) -> Array:
    return jnp.asarray(problem.allowed(partial)).astype(bool)


def lacks_towards(problem: ComponentProblem) -> bool:
    """Return whether the class overrides `trail`, so that the default `towards` is invalid."""
    return problem.has_trail_method and type(problem).towards is ComponentProblem.towards
