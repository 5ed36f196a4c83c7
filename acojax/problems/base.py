"""The base class of the built-in problems, the choice of their precision, and their drafts.

A new problem is one module, and needs no edit to the rest of this package. Copy `knapsack.py`:

1. The host instance is a frozen dataclass with the user's data in float64, which implements
   `HostInstance`. A function validates the arguments with `acojax.problems.arrays` and returns it.
2. The problem is a `@pytree` subclass of `BuiltinProblem`, which compiled code receives. Its fields
   are a static `name`, the search's arrays, and `optimum` and `warm_start`, which default to None.
   It implements `shape`, `begin`, `row`, `allowed`, `extend` and `cost` of `ConstructionProblem`.
3. The factory computes those arrays from the instance, and returns
   `problem.with_options(instance, optimum, warm_start)`. For costs that float32 may not resolve,
   store each table with `encode_table(values, choose_cost_dtype(...))` and read it with
   `decode_tables` or `decode_item`. `Units` converts amounts that have a limit to exact integers.
   To share programs between nearby sizes, also implement `pad`; this is optional.
4. The reader parses a file, with the helpers in `acojax.formats`, and calls the factory.

To publish it, export the factory and the reader in `acojax/__init__.py`, and add the problem to
`acojax/cli/registry.py`. Test it with `acojax.check_problem`.
"""

import dataclasses
import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.backend.compat import is_traced
from acojax.backend.precision import call_with_precision, match_score_dtype
from acojax.backend.value_ranges import MAX_EXACT_FLOAT32
from acojax.colony.problem import ConstructionProblem
from acojax.engine.cost_problem import FLOAT32_ROUNDING, is_rounded_to_float32, validate_optimum
from acojax.padding import get_size
from acojax.problems.arithmetic import bound_sum_error, is_integral, is_wide
from acojax.pytrees import HostData, host_only
from acojax.storage import compute_digest

_LABEL_FIELDS = ("name", "display", "names")  # No part of an instance's fingerprint.
_COST_METHODS = {"cost", "value", "estimate"}
_CONSTRUCTION_METHODS = {
    *("begin", "allowed", "extend", "components", "towards", "domain", "improve"),
    *("heuristic", "get_candidate_heuristic", "dynamic_heuristic", "contract", "extract"),
}

_MIN_FLOAT32_COST, _MAX_FLOAT32_COST = 1e-30, 1e30
_SAMPLE_COUNT, _MAX_SAMPLED_ROWS = 4096, 256
_FINE_DIFFERENCE = 2.0**-14  # Relative to the mean term.
_FLOAT64_NOISE = 2.0**-46  # Relative to the operands of a difference.
_MAX_FINE_FRACTION = 0.01  # Of the sampled differences.

_DRAFT_SUBSCRIBERS: ContextVar[dict[str, Callable[[Any], None]]] = ContextVar("draft_subscribers")


class HostInstance(Protocol):
    """A dataclass with the user's data at full precision. It computes every reported cost.

    Its methods take the user's representation of a solution. A checkpoint identifies the instance
    by a digest of its fields, in order, except for these optional attributes:

    Attributes:
        name: The problem's label in results.
        names: A label for each node, which the command line prints, or None.
        display: [n, 2] coordinates for plots, or None.
        plot_name: A `ClassVar` that selects the solution's plot in `acojax.plotting.solutions`.
    """

    @property
    def n(self) -> int:
        """The size that the command line reports, such as the number of nodes."""

    def violation(self, solution: Any) -> str | None:
        """Describe the first violated constraint or malformed entry, or return None."""

    def cost(self, solution: Any) -> float:
        """Return the cost (inf if infeasible), or when maximising the profit (-inf likewise)."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BuiltinProblem(ConstructionProblem):
    """A construction problem with a `HostInstance`, which is available as `exact`.

    Scores are float64 if a field holds a `WideArray`, and otherwise float32. If the user's and the
    search's solutions differ in representation, override `user_form` and `to_search_form`.

    The methods are compiled by `compile_fused` without a check, and a scatter, a sort or a library
    call there silently disables fusion or aborts the process. So index with `get_item`, `gather`
    and `set_item` of `acojax.backend.primitives`, or set `is_fusible = False` to have them checked.
    """

    host_data: HostData | None = host_only()  # noqa: RUF009

    def __init_subclass__(cls, **options: Any) -> None:
        """Wrap the methods that read 64-bit tables, so that they also work with x64 off."""
        super().__init_subclass__(**options)
        for name, method in list(vars(cls).items()):
            if name in _COST_METHODS:
                setattr(cls, name, match_score_dtype(method))
            elif name in _CONSTRUCTION_METHODS:
                setattr(cls, name, _wrap_with_precision(method))

    @cached_property
    def exact(self) -> Any:
        """The `HostInstance`, which is not available in compiled code."""
        if self.host_data is None:
            raise TypeError(
                f"problem {self.name} has no host data inside jax.jit or jax.vmap, nor as their "
                "result: pass the problem that its factory returned"
            )
        if not self.host_data.matches_leaves(self.get_data_leaves()):
            raise TypeError(
                f"the arrays of problem {self.name} are not those that its factory computed: "
                "call the factory with the new data"
            )
        return self.host_data.value

    @property
    def is_fusible(self) -> bool:
        return True

    @property
    def score_dtype(self) -> Any:
        tables = jax.tree.leaves(list(vars(self).values()), is_wide)
        return np.float64 if any(map(is_wide, tables)) else np.float32

    def with_instance(self, instance: Any) -> Self:
        """Return a copy whose `exact` is `instance`."""
        return dataclasses.replace(self, host_data=HostData(instance, self.get_data_leaves()))

    def with_options(self, instance: HostInstance, optimum: Any, warm_start: Any) -> Self:
        """Return a copy with `instance`, and the user's `optimum` and `warm_start` validated."""
        if warm_start is not None:
            if violation := instance.violation(warm_start):
                raise ValueError(f"warm_start is not feasible: {violation}")
            warm_start = self.with_instance(instance).to_search_form(warm_start).astype(np.int32)
        options: dict[str, Any] = {"optimum": validate_optimum(optimum), "warm_start": warm_start}
        return dataclasses.replace(self, **options).with_instance(instance)

    def with_padded_fields(self, **fields: Any) -> Self:
        """Return the result of `pad`: a copy with `fields`, a padded warm start and no instance."""
        warm_start = None if self.warm_start is None else self.pad_solution(self.warm_start)
        return dataclasses.replace(self, **fields | {"warm_start": warm_start, "host_data": None})

    def to_search_form(self, solution: Any) -> np.ndarray:
        """Convert a user's `solution` to the search's vector: the inverse of `user_form`."""
        return np.asarray(solution)

    def exact_cost(self, solution: np.ndarray) -> float:
        user_solution = self.user_form(solution)
        return np.inf if user_solution is None else self.sign * self.exact.cost(user_solution)

    def compute_fingerprint(self) -> str:
        names = [x.name for x in dataclasses.fields(self.exact) if x.name not in _LABEL_FIELDS]
        return compute_digest([getattr(self.exact, name) for name in names])

    @match_score_dtype
    def is_optimal(self, score: Array) -> Array:
        """Unlike the base class, allow for the rounding of an offset that `value` adds."""
        if self.optimum is None or self.score_dtype == np.float32:
            return super().is_optimal(score)
        optimum = jnp.asarray(self.optimum, np.float64)
        magnitude = abs(optimum) + abs(self.value(jnp.zeros_like(score)))
        tolerance = self._compute_tolerance(optimum, magnitude, jnp)
        return -self.value(score) - self.sign * optimum <= tolerance

    def reaches_target(self, reported: float) -> bool:
        """Unlike the base class, compare in float64 or exact integers whatever `score_dtype` is."""
        if self.optimum is None or not math.isfinite(reported):
            return False
        optimum = np.float64(np.asarray(self.optimum))
        excess = self.sign * (reported - (int(optimum) if optimum % 1 == 0 else optimum))
        return bool(excess <= self._compute_tolerance(optimum, abs(optimum), np))

    def _compute_tolerance(self, optimum: Any, magnitude: Any, xp: Any) -> Any:
        tolerance = bound_sum_error(magnitude, get_size(self.n), xp)
        return xp.where(is_rounded_to_float32(optimum), abs(optimum) * FLOAT32_ROUNDING, tolerance)


def _wrap_with_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda self, *args: call_with_precision(self, method, self, *args))


def choose_cost_dtype(tables: list[np.ndarray], cost_bound: float, optimum: Any) -> Any:
    """Return float32 if that ranks solutions and recognises `optimum`, or else float64.

    Args:
        tables: The terms or factors of a cost, as vectors or square matrices. inf is ignored.
        cost_bound: A bound on the absolute cost of a good solution.
        optimum: As passed to the factory.
    """
    optimum = validate_optimum(optimum)
    if all(map(_has_only_integers, tables)):
        is_fractional = optimum is not None and not is_traced(optimum) and optimum % 1
        return np.float64 if cost_bound >= MAX_EXACT_FLOAT32 or is_fractional else np.float32
    is_resolved = (
        optimum is None
        and _MIN_FLOAT32_COST < cost_bound < _MAX_FLOAT32_COST
        and all(table.min() >= 0 for table in tables)  # Terms of both signs cancel.
        and not any(map(_has_fine_differences, tables))
    )
    return np.float32 if is_resolved else np.float64


def _has_only_integers(table: np.ndarray) -> bool:
    blocks = np.array_split(table, 1 + table.size // 2**16)
    return all(is_integral(block[block < np.inf]) for block in blocks)


def _has_fine_differences(table: np.ndarray) -> bool:
    """Return whether many differences within `table` are tiny relative to its mean entry.

    In a matrix it also samples 2-by-2 exchanges, in which offsets of rows and columns cancel.
    """
    rows = table[:: 1 + len(table) // _MAX_SAMPLED_ROWS] if table.ndim == 2 else table
    terms = rows[np.isfinite(rows) & (rows != 0)]
    if not len(terms):
        return False
    random, threshold = np.random.default_rng(0), _FINE_DIFFERENCE * abs(terms).mean()
    samples = [random.choice(terms, (2, _SAMPLE_COUNT))]
    if table.ndim == 2:
        a, b, c, d = random.integers(len(table), size=(4, _SAMPLE_COUNT))
        is_off_diagonal = (a != c) & (a != d) & (b != c) & (b != d)
        samples.append(table[[a, a, b, b], [c, d, d, c]][:, is_off_diagonal])
    for sample in samples:
        operands = sample[:, np.isfinite(sample).all(axis=0)]
        differences = abs((operands[::2] - operands[1::2]).sum(axis=0))
        differences = differences[differences > _FLOAT64_NOISE * abs(operands).max(axis=0)]
        if (differences < threshold).sum() > _MAX_FINE_FRACTION * len(differences):
            return True
    return bool(0 < np.ptp(terms) < threshold)


def create_draft(problem_class: Any, **fields: Any) -> Any:
    """Return a draft: a `problem_class` with `fields`, and None in all other fields.

    A factory with a slow preparation publishes one right after validation. It has no search arrays,
    but can build, evaluate and print a solution for a caller whose deadline comes first.
    """
    names = [field.name for field in dataclasses.fields(problem_class)]
    return problem_class(**dict.fromkeys(names) | fields)


def publish_draft(factory_name: str, build_draft: Callable[[], Any]) -> None:
    """Pass `build_draft()` to the subscriber of `factory_name`, if there is one."""
    if subscriber := _DRAFT_SUBSCRIBERS.get({}).get(factory_name):
        subscriber(build_draft())


def call_with_draft_subscriber[Result](
    function: Callable[[], Result], factory_name: str, subscriber: Callable[[Any], None]
) -> Result:
    """Return `function()`, during which `subscriber` receives the drafts of `factory_name`."""
    token = _DRAFT_SUBSCRIBERS.set({factory_name: subscriber})
    try:
        return function()
    finally:
        _DRAFT_SUBSCRIBERS.reset(token)
