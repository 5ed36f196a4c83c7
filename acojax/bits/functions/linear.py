"""Linear functions: OneMax, given or random weights, and BinVal.

Sums are exact: a score is a vector of int32 digits, the most significant first. A float sum depends
on which bits it adds, and so breaks ties. With all weights 0.1 instead of 1, that would slow the
(1+1) EA down by several per cent.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import is_traced
from acojax.backend.primitives import materialise
from acojax.backend.reductions import count_true, sum_fixed_order
from acojax.bits.functions.base import AdditiveProblem, BitProblem, Envelope, LeapableProblem
from acojax.bits.indicators import Tilt, compute_upper_tail
from acojax.bits.pheromones import BitSubset, Pheromones, add_trees
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import beats, get_lowest_score, jit_if_eager, round_fitness
from acojax.engine.random import Stream, draw_bernoulli, draw_uint32, seed_to_key
from acojax.limits import MAX_BITS, validate_bit_count
from acojax.pytrees import pytree, static

_MAX_WEIGHT = 1e32  # The sum of `MAX_BITS` weights fits float32.
_MAX_WEIGHT_BITS = 200  # Each digit adds code to compile.
_RANDOM_WEIGHT_BITS = 24
_MAX_THETA = 16.0  # Four factors of e^theta must fit float32.
_MIN_LOG_BOUND_DECREASE = 0.1  # A smaller one is not worth a new envelope.
_NEWTON_STEP_COUNT = 8
_ESTIMATE_SAMPLE_COUNT = 8
_DIGIT_UNROLL = 8
_MAX_SCALED_NOISE = 2.0**120
_BINVAL_DIGIT_WIDTH = 30
_BINVAL_REPORTED_BITS = 100  # Float32 overflows at 2^128.


class WeightedSum(AdditiveProblem, LeapableProblem):
    """The moments and the envelope of f(x) = sum_i w_i x_i."""

    weights: Any
    """[n] or, if all are equal, a scalar."""
    scaled_weights: Any
    """`weights` divided by the largest magnitude, so that the limits on theta suit any scale."""
    power_sums: tuple[Any, Any]
    """The sums of the weights and of their squares."""

    def compute_moments(self, pheromones: Pheromones) -> tuple[Array, Array]:
        """Assume `inactive_q` for every bit, and add a correction for each active bit."""
        base_q = np.float32(0) if pheromones.inactive_q is None else pheromones.inactive_q

        def compute_corrections(bits: BitSubset) -> tuple[Array, Array]:
            weights = bits.select(self.weights) if np.ndim(self.weights) else self.weights
            shift = weights * (bits.q - base_q)
            return jnp.where(bits.best == 1, -shift, shift), shift * weights * (1 - bits.q - base_q)

        mean, variance = pheromones.reduce(add_trees, compute_corrections)
        fitness = pheromones.get_best_fitness(self)
        if pheromones.inactive_q is not None:
            mean += base_q * (self.power_sums[0] - 2 * fitness)
            variance += base_q * (1 - base_q) * self.power_sums[1]
        return fitness + mean, variance

    def compute_envelope(self, pheromones: Pheromones, theta: Array, min_gain: Any = 0) -> Envelope:
        """Use Chernoff's bound B = E e^(theta (D - min_gain)), and one Newton step on theta."""
        best, q, _ = pheromones
        gains = jnp.where(best == 1, -self.scaled_weights, self.scaled_weights)
        tilt = Tilt.create(q, jnp.expm1(theta * jnp.abs(self.scaled_weights)), gains > 0)
        tilted_q, log_bound = tilt.tilted_q, tilt.log_normaliser - theta * min_gain

        slope = sum_fixed_order(tilted_q * gains) - min_gain
        curvature = sum_fixed_order(tilted_q * (1 - tilted_q) * gains**2) + 1e-30
        next_theta = jnp.clip(theta - jnp.clip(slope / curvature, -1, 1), 0, _MAX_THETA)
        is_loose = slope * (theta - next_theta) > 2 * _MIN_LOG_BOUND_DECREASE
        is_valid = log_bound < 0
        q, log_bound = jnp.where(is_valid, tilted_q, q), jnp.where(is_valid, log_bound, 0)
        return Envelope(q, log_bound, jnp.where(is_valid, theta, 0), next_theta, is_loose)


@pytree
class OneMax(WeightedSum):
    n: int = static()

    name = "onemax"
    weights = scaled_weights = np.float32(1)

    @property
    def power_sums(self) -> tuple[Any, Any]:  # type: ignore[override]
        return self.n, self.n

    def score_sums(self, sums: Sequence[Array]) -> Array:
        return sums[0]

    def is_optimal(self, score: Array) -> Array:
        return score == self.n

    def compute_gain(self, score: Array, baseline: Array) -> Array:
        return self.value(score) - self.value(baseline)

    def compute_acceptance(self, pheromones: Pheromones, f_max: Array) -> Array:
        best_ones = pheromones.get_best_fitness(self).astype(jnp.int32)
        return compute_upper_tail(pheromones, best_ones, f_max)


@pytree
class Linear(WeightedSum):
    n: int = static()
    weights: Array
    scaled_weights: Array
    power_sums: tuple[Array, Array]
    weight_digits: list[Array]
    """The digits of integers proportional to the weights. Only these decide comparisons."""
    units: Array
    """The fitness that 1 in each digit represents."""
    scaled_units: Array
    optimal_score: Array
    optimum: Array

    name = "linear"

    @property
    def terms(self) -> Sequence[Any]:
        return self.weight_digits

    def score_sums(self, sums: Sequence[Array]) -> Array:
        return jnp.stack(_propagate_carries(sums, self.n))

    @jit_if_eager
    def scores(self, candidates: Array) -> Array:
        bits = materialise(candidates.astype(jnp.int32))  # Integer products are exact in any order.
        return jax.vmap(self.score_sums)([materialise(bits @ term) for term in self.terms])

    def value(self, score: Array) -> Array:
        rounded = jnp.minimum(_convert_to_float(score, self.units, self.n), self.optimum)
        return round_fitness(rounded, self.optimum, self.is_optimal(score))

    def add_noise(self, score: Array, noise: Array) -> Array:
        return _add_to_digits(score, _get_digit_width(self.n), noise / self.units[0], exponent=0)

    def is_optimal(self, score: Array) -> Array:
        return (score == self.optimal_score).all()

    def compute_gain(self, score: Array, baseline: Array) -> Array:
        return _convert_to_float(score - baseline, self.scaled_units, self.n)

    def estimate_indicators(self, model: Any, best_score: Array, key: Array) -> dict[str, Array]:
        """Estimate P without bias, by importance sampling from an envelope."""
        model = model.to_dense()
        is_first_ant = (best_score == get_lowest_score(best_score)).all()
        min_gain = jnp.where(is_first_ant, 0, self.compute_gain(best_score, self.score(model.best)))

        def tighten_envelope(_: Array, envelope: Envelope) -> Envelope:
            return self.compute_envelope(model, envelope.next_theta, min_gain)

        untilted = Envelope.create_untilted(model.q, jnp.float32(0))
        envelope = lax.fori_loop(0, _NEWTON_STEP_COUNT, tighten_envelope, untilted)

        def draw_weight(index: Array) -> Array:
            flips = draw_bernoulli(key, WideCounter.from_integer(index), envelope.q)
            score = self.score(model.best ^ flips)
            log_weight = envelope.log_bound - envelope.theta * self.compute_gain(score, best_score)
            return jnp.where(beats(score, best_score, strict=False), jnp.exp(log_weight), 0)

        weights = lax.map(draw_weight, jnp.arange(_ESTIMATE_SAMPLE_COUNT, dtype=jnp.int32))
        return {"P": sum_fixed_order(jnp.where(is_first_ant, 1, weights)) / _ESTIMATE_SAMPLE_COUNT}


@pytree
class RandomLinear(WeightedSum):
    """A family of problems. It selects samplers as its members do, but only `instance` works."""

    n: int = static()

    name = "linear"

    def instance(self, seed: Any) -> Linear:
        key = jnp.asarray(seed_to_key(seed))
        random_bits, _ = draw_uint32(key, WideCounter.zero(), Stream.INSTANCE, self.n)
        integers = materialise((random_bits >> (32 - _RANDOM_WEIGHT_BITS)).astype(jnp.int32) + 1)
        digits = _split_integers(integers, _RANDOM_WEIGHT_BITS + 1)
        scaled = integers.astype(jnp.float32) * 2.0**-_RANDOM_WEIGHT_BITS
        units = (_get_digit_units(digits) * 2.0**-_RANDOM_WEIGHT_BITS).astype(np.float32)
        return _build_linear(scaled, self.n / sum_fixed_order(scaled), digits, units, self.n)

    def _reject_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("problem has random weights, drawn per run: use problem.instance(seed)")

    score_sums = is_optimal = compute_moments = compute_envelope = _reject_call


@pytree
class BinaryValue(BitProblem):
    n: int = static()

    name = "binval"
    is_fusible = True

    @property
    def terms(self) -> list[np.ndarray]:
        """As in `AdditiveProblem`, with one sum for each digit of the score."""
        digit_indices, offsets = np.divmod(np.arange(self.n, dtype=np.int32), _BINVAL_DIGIT_WIDTH)
        values = 1 << (_BINVAL_DIGIT_WIDTH - 1 - offsets)
        return [np.where(digit_indices == index, values, 0) for index in np.unique(digit_indices)]

    def score_sums(self, sums: list[Array]) -> Array:
        return jnp.stack(sums)

    def score(self, candidate: Array) -> Array:
        return _pack_bits(self.validate_bits(candidate))

    def value(self, score: Array) -> Array:
        bit_count = min(self.n, _BINVAL_REPORTED_BITS)
        units = np.exp2(bit_count - _BINVAL_DIGIT_WIDTH * np.arange(1, len(score) + 1))
        rounded = sum_fixed_order(score.astype(jnp.float32) * units.astype(np.float32))
        optimum = jnp.float32(2.0**bit_count - 1)
        return round_fitness(jnp.minimum(rounded, optimum), optimum, self.is_optimal(score))

    def add_noise(self, score: Array, noise: Array) -> Array:
        return _add_to_digits(score, _BINVAL_DIGIT_WIDTH, noise, self.n - _BINVAL_DIGIT_WIDTH)

    def is_optimal(self, score: Array) -> Array:
        return count_true(score != _pack_bits(jnp.ones(self.n, jnp.int32))) == 0


def onemax(n: int) -> OneMax:
    """Return OneMax on `n` bits: f(x) = sum_i x_i, the number of ones."""
    return OneMax(validate_bit_count(n))


def random_linear(n: int) -> RandomLinear:
    """Return random linear functions on `n` bits (Doerr, Johannsen and Tang, 2008).

    f(x) = n sum_i u_i x_i / sum_i u_i, where each run draws its own u_i uniformly from (0, 1].
    `.instance(seed)` returns that run's `linear` problem.
    """
    return RandomLinear(validate_bit_count(n))


def linear(weights: Any) -> Linear:
    """Return the linear function f(x) = sum_i weights[i] x_i, whose sums are compared exactly.

    Args:
        weights: Concrete numbers [n] within ±10^32, which together span at most 200 binary digits.
    """
    if is_traced(weights):
        raise ValueError("weights cannot be traced: call linear outside jit and pass its result in")
    values = _convert_to_numbers(weights)
    if not values or not all(isinstance(value, int | float) for value in values):
        raise ValueError(f"weights must be a vector of 2 to {MAX_BITS:,} real numbers")
    if invalid := [value for value in values if not abs(value) <= _MAX_WEIGHT]:
        raise ValueError(f"weights must be finite and within ±{_MAX_WEIGHT:g}, not {invalid[0]}")
    floats = np.array(values, float)
    scale, (digits, unit) = np.abs(floats).max() or 1, _split_weights(values)
    scaled, units = (np.float32(x / scale) for x in (floats, _get_digit_units(digits) * unit))
    return _build_linear(scaled, np.float32(scale), digits, units, floats[floats > 0].sum())


def binary_value(n: int) -> BinaryValue:
    """Return BinVal on `n` bits: f(x) = sum_i 2^(n - i) x_i, so the first bit weighs the most.

    Strings are compared exactly. Above 100 bits, the reported fitness is divided by 2^(n - 100).
    """
    return BinaryValue(validate_bit_count(n))


@jax.jit
def _build_linear(scaled: Array, scale: Array, digits: Any, units: Array, optimum: Array) -> Linear:
    is_positive = digits[0] >= 0  # Including the zero weights changes no sum.
    optimal_sums = [sum_fixed_order(jnp.where(is_positive, digit, 0)) for digit in digits]
    weights = scaled * scale
    return Linear(
        n=len(weights),
        weights=weights,
        scaled_weights=scaled,
        power_sums=(sum_fixed_order(weights), sum_fixed_order(weights**2)),
        weight_digits=digits,
        units=units * scale,
        scaled_units=units,
        optimal_score=jnp.stack(_propagate_carries(optimal_sums, len(weights))),
        optimum=optimum.astype(jnp.float32),
    )


def _convert_to_numbers(weights: Any) -> list[Any]:
    """Return Python numbers, which may exceed any NumPy dtype, or [] if the shape is invalid."""
    if np.ndim(weights) != 1 or not 2 <= len(weights) <= MAX_BITS:
        return []
    if hasattr(weights, "tolist"):
        return weights.tolist()
    return [np.asarray(weight).item() for weight in weights]


def _split_weights(weights: list[float]) -> tuple[list[np.ndarray], float]:
    """Return the digits of the smallest integers proportional to `weights`, and the factor."""
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # All are powers of two.
    integers = np.array([numerator * (scale // power) for numerator, power in ratios], object)
    divisor = np.gcd.reduce(integers) or 1
    integers //= divisor
    bit_count = int(np.abs(integers).max()).bit_length()
    if bit_count > _MAX_WEIGHT_BITS:
        raise ValueError(
            f"weights span {bit_count} binary digits; the maximum for exact sums is "
            f"{_MAX_WEIGHT_BITS}: round the smallest weights"
        )
    return _split_integers(integers, bit_count), divisor / scale


def _split_integers(integers: Any, bit_count: int) -> list[Any]:
    """Return the digits of `integers` [n] of up to `bit_count` bits. Only the first is signed."""
    width = _get_digit_width(len(integers))
    first, *rest = [integers >> shift for shift in reversed(range(0, max(bit_count, 1), width))]
    return [digit.astype("int32") for digit in [first, *(x & (2**width - 1) for x in rest)]]


def _get_digit_width(n: int) -> int:
    """Return the bits per digit at which the sum of n digits and a carry fits int32."""
    return 30 - (n - 1).bit_length()


def _get_digit_units(digits: Sequence[Any]) -> np.ndarray:
    """Return the integer that 1 in each digit represents."""
    return 2.0 ** (_get_digit_width(len(digits[0])) * np.arange(len(digits))[::-1])


def _propagate_carries(sums: Sequence[Array], n: int) -> list[Array]:
    """Convert sums of up to n digits to digits, whose lexicographic order is numerical order."""
    digits, width = list(sums), _get_digit_width(n)
    for index in range(len(digits) - 1, 0, -1):
        digits[index - 1] += digits[index] >> width
        digits[index] &= 2**width - 1
    return digits


def _convert_to_float(sums: Array, units: Array, n: int) -> Array:
    """Return the dot product of `sums` and `units` as a float32."""
    # A negative number's digits have both signs and would cancel, so convert its magnitude.
    sign = jnp.where(_propagate_carries(list(sums), n)[0] < 0, -1, 1)
    digits = _propagate_carries(list(sign * sums), n)
    terms = [digit.astype(jnp.float32) * unit for digit, unit in zip(digits, units, strict=True)]
    return sign.astype(jnp.float32) * sum(terms[::-1])


def _add_to_digits(digits: Array, width: int, noise: Array, exponent: int) -> Array:
    """Return digits that compare as the exact sum of `digits` and the float32 `noise` does.

    Each digit has `width` bits, and 1 in the first represents 2^`exponent`. The result has an extra
    digit at each end, for the parts of `noise` that are too large or too small for the others.
    """
    radix, shifts = 2.0**width, np.arange(-1, len(digits)) * width - exponent
    scaled = noise  # In each digit's unit, scaled in two steps because 2^shift may overflow.
    for half in (shifts // 2, shifts - shifts // 2):
        scaled = scaled * np.exp2(half.clip(-126, 126), dtype=np.float32)
        scaled = jnp.clip(scaled, -_MAX_SCALED_NOISE, _MAX_SCALED_NOISE)
    rounded = jnp.round(scaled)
    noise_digits = (rounded - radix * jnp.round(scaled / radix))[1:].astype(jnp.int32)

    def add_carry(carry: Array, digit: Array) -> tuple[Array, Array]:
        return (digit + carry) >> width, (digit + carry) & (2**width - 1)

    sums = materialise(digits + noise_digits)
    carry, sums = lax.scan(add_carry, jnp.int32(0), sums, reverse=True, unroll=_DIGIT_UNROLL)
    overflow, remainder = rounded[:1] + carry.astype(jnp.float32), (scaled - rounded)[-1:]
    return jnp.concatenate([_to_sort_key(overflow), sums, _to_sort_key(remainder)])


def _to_sort_key(x: Array) -> Array:
    """Return an int32 that compares as the float32 `x` does."""
    magnitude = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    return jnp.where(x < 0, -magnitude, magnitude)


def _pack_bits(bits: Array) -> Array:
    """Return `bits` as the digits of BinVal's score."""
    width = _BINVAL_DIGIT_WIDTH
    shifts = np.resize(np.arange(width, dtype=np.int32)[::-1], len(bits))
    head, tail = jnp.split(materialise(bits << shifts), [len(bits) - len(bits) % width])
    groups = [head.reshape(-1, width), tail[None]]  # Padding the last digit would be slower.
    digits = [materialise(x.sum(axis=1, dtype=jnp.int32)) for x in groups if x.size]
    return materialise(jnp.concatenate(digits))
