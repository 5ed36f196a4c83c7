"""ACO with constraint propagation (Blum, 2005, section 6.2)."""

from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather
from acojax.backend.reductions import tree_reduce
from acojax.colony.interface import get_allowed_mask
from acojax.engine.iterative import Ants
from acojax.hybrids.base import Hybrid, ProblemView, check_result_shape, validate_colony
from acojax.pytrees import pytree, static

# The methods that receive the wrapped problem's partial solution.
_UNWRAPPED = {"row", "is_complete", "finish", "dynamic_heuristic", "trail", "estimate", "rivals"}


class PropagationProblem(Protocol):
    def domain(self, partial: Any, bound: Array) -> Array:
        """Return a mask, [columns], false only where no feasible completion costs <= `bound`."""


def propagation(colony: Any, *, posts_bound: bool = True, relaxes: bool = True) -> "Propagation":
    """Return a colony whose choices constraint propagation restricts (Meyer and Ernst, 2004).

    After every choice it calls `problem.domain(partial, bound)`; see `PropagationProblem`.

    Args:
        colony: Any colony that is not tempered, such as `ant_colony_system()`.
        posts_bound: Whether `bound` is the best cost so far, or infinity.
        relaxes: Whether an ant with an empty domain drops the bound, and if necessary takes any
            allowed column, so that local search and the update still get a solution. Otherwise it
            stops, as in the paper.
    """
    return Propagation(validate_colony(colony), bool(posts_bound), bool(relaxes))


@pytree
class Propagation(Hybrid):
    """The result of `propagation`, which documents the fields."""

    posts_bound: bool = static(default=True)
    relaxes: bool = static(default=True)

    protocol = PropagationProblem
    supports_padding = True

    def resolve_defaults(self, problem: Any) -> Self:
        resolved = super().resolve_defaults(problem)
        check_result_shape(problem, "domain", problem.shape[1:], np.float32(np.inf))
        return resolved

    def build(self, problem: PropagationProblem, state: Any, sequential: bool) -> tuple[Any, Ants]:
        bound = -state.score if self.posts_bound else jnp.full_like(state.score, jnp.inf)
        view = _PropagationView(problem, bound, self.relaxes, sequential)
        return self.colony.build(view, state, sequential)


class _Node(NamedTuple):
    """The partial solution of a `_PropagationView`."""

    partial: Any
    domain: Array
    bound: Array  # Infinite once the ant has dropped it.


class _PropagationView(ProblemView):
    def __init__(self, problem: Any, bound: Array, relaxes: bool, sequential: bool) -> None:
        super().__init__(problem)
        self._bound, self._relaxes, self._sequential = bound, relaxes, sequential

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.problem, name)
        if name in _UNWRAPPED:
            return lambda node, *arguments: attribute(node.partial, *arguments)
        return attribute

    def begin(self, uniform: Array) -> _Node:
        return self._propagate(self.problem.begin(uniform), self._bound)

    def extend(self, node: _Node, column: Array) -> _Node:
        return self._propagate(self.problem.extend(node.partial, column), node.bound)

    def allowed(self, node: _Node) -> Array:
        return node.domain

    def allowed_among(self, node: _Node, columns: Array) -> Array:
        return gather(node.domain, columns)

    def _propagate(self, partial: Any, bound: Array) -> _Node:
        allowed = get_allowed_mask(self.problem, partial)

        def compute_domain(bound: Array) -> Array:
            return allowed & jnp.asarray(self.problem.domain(partial, bound)).astype(bool)

        def try_bound(attempt: tuple[Any, Array, Array]) -> tuple[Array, Array, Array]:
            """Return whether to retry, the domain, and the bound for the next attempt."""
            domain = compute_domain(bound := attempt[2])
            is_empty = ~tree_reduce(jnp.logical_or, domain)
            should_retry = is_empty & (bound < jnp.inf)
            return should_retry, domain | (is_empty & allowed), jnp.where(is_empty, jnp.inf, bound)

        if not self._relaxes:
            return _Node(partial, compute_domain(bound), bound)
        initial: Any = True, allowed, bound
        if self._sequential:  # A loop, so that the program contains `domain` once.
            return _Node(partial, *lax.while_loop(lambda x: x[0], try_bound, initial)[1:])
        return _Node(partial, *try_bound(try_bound(initial))[1:])
