"""Random numbers as a function of (seed, run, iteration, stream) and nothing else.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, SC 2011), bit for bit
JAX's own, but unrolled so that it fuses with the code that uses it.
"""

import math
from enum import IntEnum
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.compat import is_traced
from acojax.backend.primitives import materialise, materialise_on_cpu
from acojax.backend.reductions import MIN_VECTOR_LENGTH
from acojax.engine.counter import WideCounter
from acojax.limits import MAX_SEED
from acojax.pytrees import is_key
from acojax.validation import validate_integer

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_INDEX_BITS = 28
_MAX_BITS_PER_DRAW = 8
_SIMD_WIDTH = 8  # The lanes of an AVX2 register.


class Stream(IntEnum):
    """Independent uses of one run's key."""

    CANDIDATE = 0
    WAIT = 1
    INSTANCE = 2
    GAP = 3
    NOISE = 4
    ESTIMATE = 5
    SEARCH = 6


def seed_to_key(seed: Any) -> Any:
    """Return the uint32 [2] key of an integer seed or a JAX key. `jax.random.key(7)` is seed 7."""
    if is_key(seed):
        seed = jax.random.key_data(seed)
        if seed.shape != (2,):
            raise ValueError("seed must be a single Threefry key; use jax.vmap for several")
    if np.shape(seed) == (2,) and getattr(seed, "dtype", None) == np.uint32:
        return seed
    seed = validate_integer("seed", seed, 0, MAX_SEED)
    if isinstance(seed, int):
        return np.array([0, seed], np.uint32)
    return jnp.stack([(seed >> 16) >> 16, seed]).astype(jnp.uint32)


def key_to_integer(key: Any) -> np.int64:
    """Return `key` as one int64, which for the key of an integer seed is that seed."""
    return np.array(key, ">u4").view(">i8")[0]


def integer_to_key(number: int) -> np.ndarray:
    """Invert `key_to_integer`."""
    return np.array([number], ">i8").view(">u4").astype(np.uint32)


def run_key(seed: Any, run: Any) -> Array:
    """Return the key of run number `run` of a sweep, which `acojax.run` takes as its seed.

    Args:
        seed: The sweep's seed: an integer or a JAX key.
        run: An integer scalar, which may be traced.

    Returns:
        The uint32 [2] data of `jax.random.fold_in(jax.random.key(seed), run)`.
    """
    key = seed_to_key(seed)
    counter = jnp.asarray(validate_integer("run", run, 0, 2**31 - 1)).astype(jnp.uint32)
    return jnp.stack(threefry(key[0], key[1], np.uint32(0), counter))


@jax.jit
def threefry(
    key0: Array, key1: Array, x0: Array, x1: Array, parity: Any = _KEY_PARITY
) -> tuple[Array, Array]:
    """Encrypt the counter `(x0, x1)`. All are uint32. The default `parity` gives JAX's cipher."""
    keys = (key0, key1, key0 ^ key1 ^ parity)
    x0, x1 = lax.add(x0, key0), lax.add(x1, key1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = lax.add(x0, x1)
            left = lax.shift_left(x1, np.uint32(bits))
            right = lax.shift_right_logical(x1, np.uint32(32 - bits))
            x1 = lax.bitwise_xor(lax.bitwise_or(left, right), x0)
        x0 = lax.add(x0, keys[group % 3])
        x1 = lax.add(x1, lax.add(keys[(group + 1) % 3], np.uint32(group)))
    return x0, x1


def draw_uint32_at(key: Array, t: WideCounter, stream: Stream, index: Array) -> tuple[Array, Array]:
    """Return two uniform uint32 for each `index`, which is below 2^28.

    The counter has no bits left for `t.high`, and adding it to `key` would give another seed's key.
    So it alters the key schedule's third word, which 16 of the 20 rounds follow.
    """
    counter = index.astype(jnp.uint32) + np.uint32(stream << _INDEX_BITS)
    parity = t.high.astype(jnp.uint32) ^ _KEY_PARITY
    return threefry(key[0], key[1], counter, t.low.astype(jnp.uint32), parity)


def draw_uint32(key: Array, t: WideCounter, stream: Stream, count: int) -> tuple[Array, Array]:
    """Return two uniform uint32 vectors of length `count`."""
    return draw_uint32_at(key, t, stream, lax.iota(np.uint32, count))


def derive_key(key: Array, t: WideCounter, stream: Stream, index: Any = 0) -> Array:
    """Return a key whose streams are independent of those of `key`."""
    return jnp.stack(draw_uint32_at(key, t, stream, jnp.asarray(index)))


def to_index(random_bits: Array, more_bits: Array, n: Any) -> Array:
    """Return an int32 that is uniform in [0, n) to within n / 2^44, for n up to 2^20."""
    size = n.astype(np.uint32) if is_traced(n) else np.uint32(n)
    return (((random_bits % size) << 12 | more_bits >> 20) % size).astype(jnp.int32)


def expand_noise(random_bits: Array, n: int) -> Array:
    """Return n uint32 from one by MurmurHash3's finaliser: cheap noise, for local search only."""
    x = random_bits + lax.iota(np.uint32, n) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def to_uniform(random_bits: Array) -> Array:
    """Return a float32 in (0, 1] that keeps all 32 bits near 0, for small probabilities."""
    return (random_bits.astype(jnp.float32) + 0.5) * 2.0**-32


def to_exponential(random_bits: Array) -> Array:
    """Return an Exp(1) variate that is finite, positive, and as precise in its tail as near 0."""
    return -jnp.where(
        random_bits < np.uint32(2**31),
        jnp.log1p(-to_uniform(random_bits)),
        jnp.log(to_uniform(~random_bits)),
    )


@jax.jit
def draw_bernoulli(key: Array, t: WideCounter, probability: Array) -> Array:
    """Return iteration t's independent int32 bits, each 1 with its `probability` [..., n].

    The generator is most of an iteration's cost, so one uint32 decides up to eight bits, by
    inverting their joint distribution. With k bits, rounding changes a bit's probability by at most
    2^(k - 33): below the spacing of float32 at 1/2, and below 0.025% of 1/n.
    """
    # Packed, because an XLA loop has a single output and would run the generator once for each.
    packed = materialise(draw_packed_bernoulli(key, t, probability))
    return unpack_bits(packed, probability.size).reshape(probability.shape)


def draw_packed_bernoulli(key: Array, t: WideCounter, probability: Array) -> Array:
    """Return the bits of `draw_bernoulli`, packed as by `pack_bits`."""
    word_count = _count_words(probability.shape)
    probability = probability if probability.ndim == 1 else materialise_on_cpu(probability.ravel())
    random_pair = draw_uint32(key, t, Stream.CANDIDATE, word_count)
    return to_packed_bernoulli(random_pair, _split_into_rows(probability, word_count))


def pack_bits(bits: Array) -> Array:
    """Return w int32 words, of which word `i % w` has `bits[i]` in its bit `i // w`."""
    rows = _split_into_rows(bits, _count_words(bits.shape))
    return reduce(lax.bitwise_or, [row << shift for shift, row in enumerate(rows)])


def unpack_bits(words: Array, n: int) -> Array:
    """Invert `pack_bits` for `n` bits."""
    shifts = np.arange(-(-n // len(words)), dtype=np.int32)[:, None]
    bits = materialise_on_cpu((words[None] >> shifts) & 1)
    return materialise_on_cpu(bits.ravel())[:n]


def _count_words(shape: tuple[int, ...]) -> int:
    """Return the number of generator calls, and of packed words, for bits of this `shape`."""
    n = math.prod(shape)
    alignment = MIN_VECTOR_LENGTH if n > 4 * MIN_VECTOR_LENGTH else _SIMD_WIDTH
    return -(-n // (2 * alignment * count_bits_per_draw(shape[-1]))) * alignment


def _split_into_rows(values: Array, row_length: int) -> list[Array]:
    rows = [values[first : first + row_length] for first in range(0, len(values), row_length)]
    return [*rows[:-1], jnp.pad(rows[-1], (0, -len(values) % row_length))]


def count_bits_per_draw(n: int) -> int:
    """Return how many bits of a string of length n one random uint32 may decide."""
    return max(1, min(_MAX_BITS_PER_DRAW, 21 - n.bit_length()))


def to_packed_bernoulli(
    random_pair: tuple[Array, Array], probabilities: list[Array], stride: int = 1
) -> Array:
    """Return int32s whose bit `k * stride` is 1 with `probabilities[k]`, half from each array."""
    half = -(-len(probabilities) // 2)
    front, back = (
        _invert_joint_distribution(random_pair[0], probabilities[:half], stride),
        _invert_joint_distribution(random_pair[1], probabilities[half:], stride),
    )
    return front | back << half * stride


def _invert_joint_distribution(
    random_bits: Array, probabilities: list[Array], stride: int = 1
) -> Array:
    """Return packed bits, each of which splits the interval that holds the variate."""
    point = (random_bits >> 1).astype(jnp.int32)
    width, packed = jnp.full_like(point, 2**31 - 1), jnp.zeros_like(point)
    for position, probability in enumerate(probabilities):
        threshold = jnp.round(width.astype(jnp.float32) * probability).astype(jnp.int32)
        is_one = point < threshold
        point, width = (
            jnp.where(is_one, point, point - threshold),
            jnp.where(is_one, threshold, width - threshold),
        )
        packed |= is_one.astype(jnp.int32) << position * stride
    return packed
