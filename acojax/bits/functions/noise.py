"""Noisy evaluations of any problem on bit strings."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from acojax.backend.primitives import materialise
from acojax.bits.functions.base import BitProblem
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import labelled
from acojax.engine.random import (
    Stream,
    derive_key,
    draw_bernoulli,
    draw_uint32_at,
    to_index,
    to_uniform,
)
from acojax.pytrees import label, pytree, static
from acojax.validation import validate_optional

_MAX_DEVIATION = 1e30


@pytree
class Noisy(BitProblem):
    """The algorithm receives the noisy `observe`. Results and indicators use the true fitness."""

    n: int = static()
    name: str = label()
    problem: BitProblem
    prior: Array | None
    bitwise: Array | None
    posterior: Array | None
    reevaluate: bool = static()

    @property
    def is_fusible(self) -> bool:
        return self.problem.is_fusible

    @property
    def requires_x64(self) -> bool:
        return self.problem.requires_x64

    @property
    def has_scalar_fallback(self) -> bool:  # type: ignore[override]
        return self.problem.has_scalar_fallback and self.posterior is None

    @property
    def settings(self) -> dict[str, Any]:
        noise = {f"{x}_noise": getattr(self, x) for x in ("prior", "bitwise", "posterior")}
        return self.problem.settings | noise | {"reevaluate": self.reevaluate}

    def instance(self, seed: Any) -> "Noisy":
        instance: Any = self.problem.instance(seed)
        return self if instance is self.problem else replace(self, problem=instance)

    def score(self, candidate: Array) -> Array:
        return self.problem.score(candidate)

    def scores(self, candidates: Array) -> Array:
        return self.problem.scores(candidates)

    def value(self, score: Array) -> Array:
        return self.problem.value(score)

    def is_optimal(self, score: Array) -> Array:
        return self.problem.is_optimal(score)

    def indicators(self, model: Any, f_max: Array) -> dict[str, Array]:
        return self.problem.indicators(model, f_max)

    def estimate_indicators(self, model: Any, best_score: Array, key: Array) -> dict[str, Array]:
        return self.problem.estimate_indicators(model, best_score, key)

    def observe(
        self, candidate: Array, score: Array, key: Array, t: WideCounter, exact: bool = True
    ) -> Array:
        return self._perturb_score(candidate, score, key, t, exact, substream=0)

    def reobserve(
        self, best: Array, stored_score: Array, key: Array, t: WideCounter, exact: bool = True
    ) -> Array:
        if not self.reevaluate:
            return stored_score
        return self._perturb_score(best, self.score(best), key, t, exact, substream=1)

    def _perturb_score(
        self, bits: Array, score: Array, key: Array, t: WideCounter, exact: bool, substream: int
    ) -> Array:
        def get_counter(draw_index: int) -> Array:
            return jnp.int32(2 * draw_index + substream)

        def draw_pair(draw_index: int) -> tuple[Array, Array]:
            return draw_uint32_at(key, t, Stream.NOISE, get_counter(draw_index))

        if self.prior is not None:
            has_flip = to_uniform(draw_pair(0)[0]) <= self.prior
            flip_index = materialise(jnp.where(has_flip, to_index(*draw_pair(1), self.n), -1))
            bits ^= jnp.arange(self.n, dtype=jnp.int32) == flip_index
        if self.bitwise is not None:
            bitwise_key = materialise(derive_key(key, t, Stream.NOISE, get_counter(3)))
            bits ^= draw_bernoulli(bitwise_key, t, jnp.full(self.n, self.bitwise))
        if self.prior is not None or self.bitwise is not None:
            score = self.score(bits)
        if self.posterior is None:
            return score if exact else self.value(score)
        random_bits = materialise(draw_pair(2)[0])
        normal = jnp.where(random_bits & 1, 1, -1) * ndtri(to_uniform(random_bits) / 2)
        noise = self.posterior * materialise(normal)
        return self.problem.add_noise(score, noise) if exact else self.value(score) + noise


def noisy(
    problem: BitProblem,
    *,
    prior: Any = None,
    bitwise: Any = None,
    posterior: Any = None,
    reevaluate: bool = True,
) -> Noisy:
    """Return `problem` with noisy evaluations: f(x') + N(0, posterior^2), with x' a perturbed x.

    A run ends when it samples a true optimum. At least one type of noise is required.

    Args:
        problem: A problem without noise, such as `onemax(100)`.
        prior: The probability that x' has one uniformly chosen bit flipped.
        bitwise: The probability that x' has a bit flipped, independently for each bit.
        posterior: The standard deviation of the Gaussian noise.
        reevaluate: Whether an algorithm's best string is evaluated again for each comparison, as
            it is by default. T does not count those evaluations.
    """
    if not isinstance(problem, BitProblem) or isinstance(problem, Noisy):
        raise TypeError(
            "problem must be a function of bits without noise, such as acojax.onemax(100), "
            f"not an instance of {type(problem).__name__}"
        )
    if prior is None and bitwise is None and posterior is None:
        raise ValueError("noisy needs at least one of prior, bitwise and posterior")
    prior = validate_optional("prior noise", prior, 0, 1)
    bitwise = validate_optional("bitwise noise", bitwise, 0, 1)
    posterior = validate_optional("posterior noise", posterior, 0, _MAX_DEVIATION)
    result = Noisy(problem.n, problem.name, problem, prior, bitwise, posterior, bool(reevaluate))
    return labelled(result, **problem.extra_labels)
