"""ACO on an auxiliary search space (Blum, 2005, section 6.4)."""

from dataclasses import replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from acojax.colony.interface import ComponentProblem
from acojax.hybrids.base import Hybrid, ProblemView, validate_colony
from acojax.pytrees import is_user_defined, pytree, static
from acojax.validation import validate_size

_SPACE_ATTRIBUTES = {
    *("n", "steps", "begin", "row", "allowed", "allowed_among", "extend", "is_complete"),
    *("dynamic_heuristic", "has_trail_method", "trail", "cost_steps"),
}


class AuxiliaryProblem(Protocol):
    def auxiliary_space(self, size: int | None) -> ComponentProblem:
        """Return the problem in which ants construct objects of `size`, with the same `shape`."""

    def extract(self, built: Array) -> Array:
        """Return the best solution that `built`, a solution of that problem, represents."""


def auxiliary(colony: Any, size: int | None = None) -> "Auxiliary":
    """Return a colony that constructs objects in another space, and extracts solutions from them.

    The problem needs `auxiliary_space(size)` and `extract(built)`; see `AuxiliaryProblem`. It keeps
    its local search, static heuristic and pheromones, so the extracted solutions deposit.

    Args:
        colony: Any colony that is not tempered, such as `hyper_cube()`.
        size: The size of the objects, such as a tree's edge count. None is the problem's default.
    """
    size = size if size is None else validate_size("size", size, 1, 2**31 - 1)
    return Auxiliary(validate_colony(colony), size)


class _AuxiliaryView(ProblemView):
    def __init__(self, problem: AuxiliaryProblem, size: int | None) -> None:
        super().__init__(problem)
        self.space = problem.auxiliary_space(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.space if name in _SPACE_ATTRIBUTES else self.problem, name)

    def finish(self, partial: Any) -> Array:
        return self.problem.extract(jnp.asarray(self.space.finish(partial)))


@pytree
class Auxiliary(Hybrid):
    """The result of `auxiliary`, which documents the fields."""

    size: int | None = static(default=None)

    protocol = AuxiliaryProblem
    supports_padding = True

    def get_view(self, problem: AuxiliaryProblem) -> _AuxiliaryView:
        return _AuxiliaryView(problem, self.size)

    def pad(self, problem: Any) -> tuple[Self, Any]:
        """A problem that implements `pad` also needs `pad_auxiliary_size(size)`."""
        hybrid, padded = super().pad(problem)
        size = self.size if padded is problem else problem.pad_auxiliary_size(self.size)
        return replace(hybrid, size=size), padded

    def resolve_defaults(self, problem: Any) -> Self:
        def finish_both(problem: Any) -> list[Array]:
            spaces = problem, self.get_view(problem)
            return [jnp.asarray(x.finish(x.begin(jnp.float32(1)))) for x in spaces]

        resolved, space = super().resolve_defaults(problem), self.get_view(problem).space
        if not isinstance(space, ComponentProblem) or space.shape != problem.shape:
            raise ValueError(
                f"the auxiliary_space of {problem.name} must be a ConstructionProblem of the same "
                f"shape, {problem.shape}, since both use one pheromone matrix"
            )
        if is_user_defined(problem):
            expected, actual = (x.shape for x in jax.eval_shape(finish_both, problem))
            if actual != expected:
                raise ValueError(
                    f"{problem.name}.extract must return the shape {expected}, not {actual}"
                )
        return resolved
