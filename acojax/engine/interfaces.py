"""The interfaces `Problem` and `Algorithm`, and the comparison of scores.

Both are `pytree`s, written for one run; drivers batch them. A score is a number, or a vector of
digits with the most significant first, where float32 cannot hold a fitness exactly.
"""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import wraps
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import is_tracing
from acojax.backend.precision import has_pinned_leaves, pin_64_bit_leaves, unpin_64_bit_leaves
from acojax.backend.reductions import count_true, tree_reduce
from acojax.engine.counter import WideCounter
from acojax.pytrees import is_pytree

MAX_RANKED_BY_PAIRS = 256  # More scores are sorted, which `compile_fused` cannot compile.
_MAX_UNROLLED_DIGITS = 12  # More digits are compared as a vector.


class Labelled:
    extra_labels: Mapping[str, Any] = MappingProxyType({})
    """Additional columns of a sweep. They are not part of the pytree."""


def labelled[Subject: Labelled](node: Subject, /, **labels: Any) -> Subject:
    """Return a copy of an algorithm or a problem whose rows in a sweep have additional columns.

    Args:
        node: An `Algorithm` or a `Problem`.
        **labels: The name and the value of each column. They do not affect the run or recompile.
    """
    if not isinstance(node, Labelled):
        raise TypeError(f"expected an algorithm or a problem, not {node!r}")
    node = copy.copy(node)
    object.__setattr__(node, "extra_labels", {**node.extra_labels, **labels})
    return node


def jit_if_eager[Method: Callable[..., Array]](method: Method) -> Method:
    """Decorate a built-in problem's method, whose loops each eager call would compile again."""
    jitted = jax.jit(method)

    @wraps(method)
    def call(problem: "Problem", candidates: Any) -> Array:
        is_eager = problem.is_fusible and not is_tracing() and hasattr(candidates, "shape")
        return (jitted if is_eager else method)(problem, candidates)

    return call  # type: ignore[return-value]


class Problem(Labelled, ABC):
    """A function to maximise over candidates of length `n`.

    A subclass is a `pytree` that sets `n` and `name`, and implements `score` and `is_optimal`.

    Attributes:
        n: The length of a candidate.
        name: Its label in results.
    """

    n: int
    name: str
    minimises: bool = False
    """Whether the fitness is a negated cost. Results then have that cost too."""
    has_scalar_fallback: bool = False
    """Whether an algorithm that does not set `exact_scores` gets the float32 `value` of digits."""

    @property
    def is_fusible(self) -> bool:
        """Whether its methods are known to suit `compile_fused`. Otherwise their jaxpr decides."""
        return False

    @property
    def requires_x64(self) -> bool:
        """Whether drivers must run it in 64-bit mode, through `precision.use_precision`."""
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """Its parameters, as columns of a sweep."""
        return {}

    def __getstate__(self) -> tuple[dict[str, Any], list[str]]:
        """Return the attributes, and the names of those whose arrays `pickle` would truncate."""
        attributes = vars(self)
        pinned = [name for name, value in attributes.items() if has_pinned_leaves(value)]
        return attributes | {x: unpin_64_bit_leaves(attributes[x]) for x in pinned}, pinned

    def __setstate__(self, state: tuple[dict[str, Any], list[str]]) -> None:
        attributes, pinned = state
        vars(self).update(attributes | {x: pin_64_bit_leaves(attributes[x]) for x in pinned})

    def check(self, algorithm: "Algorithm") -> None:
        """Raise a `TypeError` if `algorithm` cannot solve this type of problem."""

    def trim_solution(self, solution: Any) -> Any:
        """Return the `solution` of a padded sampler without its padding."""
        return solution

    def check_traceable(self) -> None:
        """Raise a `TypeError` if compiled code cannot compute the score."""

    def instance(self, seed: Any) -> "Problem":
        """Return the problem that the run with `seed` solves. A random family samples it here."""
        return self

    @abstractmethod
    def score(self, candidate: Array) -> Array:
        """Return the exact, comparable quality of `candidate` [n]: a scalar, or digits."""

    @jit_if_eager
    def scores(self, candidates: Array) -> Array:
        """Return the `score` of each row of `candidates` [count, n]."""
        return jax.vmap(self.score)(candidates)

    def value(self, score: Array) -> Array:
        """Return `score` as the float32 fitness that results report, which may be rounded."""
        return score.astype(jnp.float32)

    def fitness(self, candidate: Array) -> Array:
        """Return the fitness of `candidate` [n]."""
        return self.value(self.score(candidate))

    @abstractmethod
    def is_optimal(self, score: Array) -> Array:
        """Return whether a run ends at `score`."""

    def observe(
        self, candidate: Array, score: Array, key: Array, t: WideCounter, exact: bool = True
    ) -> Array:
        """Return what the algorithm is told in evaluation t, given the true `score`."""
        return score if exact else self.value(score)

    def reobserve(
        self, best: Array, stored_score: Array, key: Array, t: WideCounter, exact: bool = True
    ) -> Array:
        """Return the score with which the stored candidate `best` competes in evaluation t."""
        return stored_score

    def indicators(self, model: Any, f_max: Array) -> dict[str, Array]:
        """Return named float32 measures of an algorithm's `model` and the best fitness so far."""
        return {}

    def estimate_indicators(self, model: Any, best_score: Array, key: Array) -> dict[str, Array]:
        """Return unbiased random estimates of the indicators that cannot be computed exactly."""
        return {}


class Algorithm(Labelled, ABC):
    """A search heuristic, as three pure functions over a state that is any pytree of arrays.

    A subclass is a `pytree` that implements `init`, `ask` and `tell` for one run. Its fields become
    columns of a sweep. The engine counts iterations, detects the optimum and records the best
    candidate.

    Attributes:
        name: Its label in results; by default the name of the class.
        population: None if `ask` returns one candidate. Otherwise it returns this many as rows, and
            `tell` gets all of them with their scores.
        exact_scores: True if `tell` takes scores that are vectors of digits, and False if it takes
            a float32 fitness. None rejects the problems for which that makes a difference.
        is_constructive: Whether it builds solutions from components, as a colony does.
    """

    name: str
    population: int | None = None
    exact_scores: bool | None = None
    is_constructive: bool = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @property
    def is_fusible(self) -> bool:
        """Whether its methods are known to suit `compile_fused`. Otherwise their jaxpr decides."""
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """Its parameters, as columns of a sweep: the fields that its `repr` shows."""
        names = [field.name for field in dataclasses.fields(self) if field.repr]  # type: ignore[arg-type]
        return {name.rstrip("_"): getattr(self, name) for name in names}

    def check(self, n: int) -> None:
        """Raise a `ValueError` if it does not support candidates of length `n`."""

    @abstractmethod
    def init(self, problem: Any, seed: Any) -> Any:
        """Return the initial state. In a run, `seed` is a key for `jax.random`."""

    @abstractmethod
    def ask(self, state: Any) -> Array:
        """Return the next candidate, [n] or [population, n], as a pure function of `state`."""

    @abstractmethod
    def tell(self, state: Any, candidate: Array, score: Any) -> Any:
        """Return the state after `candidate` got `score`, with the same shapes and dtypes."""

    def model(self, state: Any) -> Any:
        """Return the pytree that the indicators depend on, or None if there are no indicators."""
        return None

    def reassess(self, state: Any, observe: Callable[[Array, Array], Array]) -> Any:
        """Return `state` with `observe(candidate, score)` as each stored candidate's score."""
        return state

    def is_valid(self, state: Any) -> Any:
        """Return False once a parameter that is computed during the run has left its range."""
        return True

    def get_samplers(self, problem: Problem) -> list[Any]:
        """Return `Sampler`s with the distribution of `ask` and `tell`, the fastest first."""
        return []

    def find_kernel(self, problem: Problem) -> Any:
        """Return the `Sampler` that uses a GPU kernel, or None if no kernel covers `problem`."""
        return None

    def find_lane_sampler(self, sampler: Any) -> Any:
        """Return the `LaneSampler` that has the same runs as `sampler`, or None if it has none."""
        return None


def check_pair(algorithm: Any, problem: Any) -> None:
    """Raise an error unless `algorithm` and `problem` match, and have scalar settings."""
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"algorithm must be an Algorithm, such as acojax.mmas(0.1), not {algorithm!r}"
        )
    if not isinstance(problem, Problem):
        raise TypeError(
            "problem must be a Problem, such as acojax.onemax(100) or "
            f"acojax.bit_function(fitness, 100), not {problem!r}"
        )
    for role, node in [("algorithm", algorithm), ("problem", problem)]:
        if not is_pytree(node):
            raise TypeError(f"{role} {type(node).__name__} needs the decorator @acojax.pytree")
    problem.check(algorithm)
    algorithm.check(problem.n)
    for name, value in (algorithm.settings | problem.settings).items():
        if np.ndim(value):
            raise ValueError(
                f"{name} must be one number, not an array of shape {np.shape(value)}: "
                "use jax.vmap, or give acojax.sweep a list of algorithms"
            )


def get_lowest_score(like: Array) -> Array:
    """Return a score with the shape and dtype of `like` that beats no other."""
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.full(like.shape, -jnp.inf if is_float else jnp.iinfo(like.dtype).min, like.dtype)


def beats(score: Array, other: Array, *, strict: Any = True) -> Array:
    """Return `score > other` if `strict`, and else `score >= other`.

    Args:
        score: A scalar, or digits [k], which are compared lexicographically.
        other: A score of the same problem.
        strict: A boolean, which may be traced.
    """
    if score.size > _MAX_UNROLLED_DIGITS:
        tie = 2 * len(score)
        outcomes = 2 * np.arange(len(score), dtype=np.int32) + (score < other)
        first = tree_reduce(lax.min, jnp.where(score == other, tie, outcomes), neutral=tie)
        return jnp.where(first == tie, jnp.logical_not(strict), first & 1 == 0)
    is_better = jnp.logical_not(strict)
    for digit, other_digit in zip(jnp.ravel(score)[::-1], jnp.ravel(other)[::-1], strict=True):
        is_better = (digit > other_digit) | ((digit == other_digit) & is_better)
    return is_better


def round_fitness(rounded: Array, optimum: Array, is_optimal: Array) -> Array:
    """Adjust the `rounded` fitness to reach `optimum` exactly if `is_optimal`. NaN is kept."""
    just_below = jnp.minimum(optimum - jnp.abs(optimum) * 2.0**-23, optimum - 2.0**-126)
    return jnp.where(
        is_optimal,
        jnp.maximum(rounded, optimum),
        jnp.where(rounded >= optimum, just_below, rounded),
    )


def rank_scores(scores: Array) -> Array:
    """Return the rank of each row of `scores`, with 0 for the best and ties in index order."""
    indices = jnp.arange(len(scores), dtype=jnp.int32)
    if len(scores) > MAX_RANKED_BY_PAIRS:

        def sort_by_digit(order: Array, digit: Array) -> tuple[Array, None]:
            return order[jnp.argsort(digit[order], descending=True, stable=True)], None

        order, _ = lax.scan(sort_by_digit, indices, scores.reshape(len(scores), -1).T, reverse=True)
        return indices.at[order].set(indices)

    def precedes(score: Array, index: Array, other: Array, other_index: Array) -> Array:
        return beats(score, other, strict=index >= other_index)

    compare_with_all = jax.vmap(precedes, (None, None, 0, 0))
    return count_true(
        jax.vmap(compare_with_all, (0, 0, None, None))(scores, indices, scores, indices)
    )
