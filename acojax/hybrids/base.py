"""The base class of the hybrids, and the checks of the methods that they require of a problem."""

from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from acojax.colony.algorithm import Colony
from acojax.engine.interfaces import Problem, labelled
from acojax.engine.iterative import Ants, Iterative
from acojax.pytrees import is_user_defined, pytree


@pytree
class Hybrid(Iterative):
    """A wrapper that delegates to `colony`, except where a subclass overrides a method."""

    colony: Any

    is_constructive = True
    protocol: ClassVar[type]  # Declares the methods that a problem must have.
    supports_padding: ClassVar[bool] = False  # Whether the problem and the ants may be padded.

    def __init_subclass__(cls) -> None:
        """Keep the `name` property, which `Algorithm` would replace by the class name."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__.lower()}-{self.colony.name}"

    @property
    def population(self) -> int | None:  # type: ignore[override]
        return self.colony.population

    @property
    def construction(self) -> Any:
        return self.colony.construction

    @property
    def is_fusible(self) -> bool:
        return self.colony.is_fusible

    @property
    def settings(self) -> dict[str, Any]:
        names = [x.name for x in fields(self) if x.repr and x.name != "colony"]
        return self.colony.settings | {name: getattr(self, name) for name in names}

    def get_view(self, problem: Any) -> Any:
        """Return the problem in which the ants construct."""
        return problem

    def resolve_defaults(self, problem: Problem) -> Self:
        colony = self.colony.resolve_defaults(problem)
        check_protocol(self.name, problem, self.protocol)
        return labelled(replace(self, colony=colony), **self.extra_labels)

    def pad(self, problem: Any) -> tuple[Self, Any]:
        if not self.supports_padding:
            return self, problem
        colony, padded = self.colony.pad(problem)
        return replace(self, colony=colony), padded

    def start(self, problem: Any, key: Array) -> Any:
        return self.colony.start(problem, key)

    def build(self, problem: Any, state: Any, sequential: bool) -> tuple[Any, Ants]:
        return self.colony.build(self.get_view(problem), state, sequential)

    def learn(self, problem: Any, state: Any, ants: Ants, sequential: bool) -> Any:
        return self.colony.learn(problem, state, ants, sequential)

    def estimate_state_size(self, problem: Any) -> int:
        return self.colony.estimate_state_size(self.get_view(problem))

    def estimate_steps(self, problem: Any) -> float:
        return self.colony.estimate_steps(self.get_view(problem))

    def get_default_iterations(self, problem: Any) -> int:
        return self.colony.get_default_iterations(self.get_view(problem))

    def get_checkpoint_state(self, problem: Any, state: Any) -> Any:
        return self.colony.get_checkpoint_state(problem, state)

    def restore_state(self, problem: Any, stored: Any, initial: Any) -> Any:
        return self.colony.restore_state(problem, stored, initial)


class ProblemView:
    """A proxy for `problem`, of which a subclass overrides some methods for the ants."""

    def __init__(self, problem: Any) -> None:
        self.problem = problem

    def __getattr__(self, name: str) -> Any:
        return getattr(self.problem, name)


def validate_colony(colony: Any) -> Any:
    if not isinstance(colony, Colony | Hybrid):
        raise TypeError(f"colony must be one such as acojax.hyper_cube(), not {colony!r}")
    if colony.is_adaptive:
        raise ValueError(f"colony must construct complete solutions, but {colony.name} is tempered")
    return colony


def check_protocol(hybrid_name: str, problem: Problem, protocol: type) -> None:
    if missing := [x for x in vars(protocol) if x[0] != "_" and not hasattr(problem, x)]:
        raise ValueError(
            f"{hybrid_name} does not apply to {problem.name}: it needs a problem with "
            + " and ".join(f"the method {name}" for name in missing)
        )


def check_result_shape(problem: Any, method: str, shape: tuple[int, ...], *arguments: Any) -> None:
    """Check that a user-defined `problem.<method>(partial, *arguments)` returns `shape`."""

    def call_method(problem: Any) -> Array:
        return jnp.asarray(getattr(problem, method)(problem.begin(jnp.float32(1)), *arguments))

    if is_user_defined(problem) and (actual := jax.eval_shape(call_method, problem).shape) != shape:
        raise ValueError(f"{problem.name}.{method} must return the shape {shape}, not {actual}")
