"""The lane loop gives the runs of the sequential loop, and the exact distributions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acojax
from acojax.backend.lanes import map_lanes
from acojax.backend.primitives import materialise
from acojax.engine.random import pack_bits, unpack_bits
from acojax.sweeps import batch, plan, programs
from tests.support import bit_oracles
from tests.support.devices import needs_cpu
from tests.support.paused_sweeps import pause_and_continue
from tests.support.tables import assert_same_rows

pytestmark = needs_cpu

RHOS = 0.003, 0.1, 0.7, 1
SIGNED_LINEAR = acojax.linear(np.random.default_rng(0).normal(size=45))
SMALL_SWEEP = [acojax.mmas(0.1), acojax.mmas(0.001)], acojax.onemax(21)


@pytest.fixture
def run_sweep(monkeypatch):
    """Return `acojax.sweep` with a further argument that selects the loop."""

    def run_in_loop(*arguments, uses_lanes, **options):
        def check_loop(program_options):
            assert program_options.uses_lanes == uses_lanes
            return get_chunk_program(program_options)

        get_chunk_program = programs.get_chunk_program
        with monkeypatch.context() as patch:
            patch.setattr(plan, "_MIN_LANE_RUNS", 0 if uses_lanes else 10**9)
            patch.setattr(programs, "get_chunk_program", check_loop)
            return acojax.sweep(*arguments, **options)

    return run_in_loop


def test_map_lanes_equals_vmap():
    def compute(vector, scale):
        rows = materialise(jnp.pad(vector * scale, (0, 2))).reshape(2, 4) - np.arange(4)[None]
        selected = lax.cond(scale > 0, lambda: rows[0], lambda: jnp.ones(4, rows.dtype))
        total = lax.while_loop(lambda x: x < 5, lambda x: x + 2, scale)
        return jnp.concatenate([selected, rows.T[1]]), jnp.stack([total, 1]), rows.sum(axis=1), 7

    rng = np.random.default_rng(0)
    arguments = rng.integers(-9, 9, (6, 5), np.int32), np.arange(-2, 3, dtype=np.int32)
    actual = jax.jit(lambda *x: map_lanes(compute, *x))(*arguments)
    jax.tree.map(np.testing.assert_array_equal, actual, jax.vmap(compute, -1, -1)(*arguments))


@pytest.mark.parametrize("n", [2, 8, 21, 128])
def test_bit_i_is_packed_into_word_i_modulo_eight(n):
    bits = np.random.default_rng(n).integers(0, 2, n, np.int32)
    expected = [bits[word::8] @ 2 ** np.arange(len(bits[word::8])) for word in range(8)]
    words = jax.jit(pack_bits)(bits)
    assert words.tolist() == expected
    np.testing.assert_array_equal(jax.jit(unpack_bits, static_argnums=1)(words, n), bits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithms", "problem", "t_max"),
    [
        ([acojax.mmas(rho) for rho in RHOS], acojax.onemax(100), 3000),
        ([acojax.mmas(rho) for rho in RHOS], acojax.random_linear(70), 3000),
        ([acojax.mmas(rho, strict=True, schedule="log") for rho in RHOS], SIGNED_LINEAR, 1000),
        ([acojax.mmas(rho, border=0.05) for rho in RHOS], acojax.leading_ones(33), 3000),
        ([acojax.one_ant(rho) for rho in RHOS], acojax.onemax(60), 10**10),
        ([acojax.one_ant(rho) for rho in RHOS], acojax.random_linear(60), 10**10),
        ([acojax.one_ant(rho) for rho in RHOS], acojax.leading_ones(40), 10**10),
        ([acojax.one_ant(rho) for rho in RHOS], acojax.cliff(12, 3), 1000),
        ([acojax.ea(rate) for rate in (0.05, 0.3)], acojax.jump(2, 1), 0),
    ],
)
def test_lanes_give_the_runs_of_the_sequential_loop(run_sweep, algorithms, problem, t_max):
    options = {"runs": 150, "t_max": t_max}
    expected = run_sweep(algorithms, problem, uses_lanes=False, **options)
    assert_same_rows(expected, run_sweep(algorithms, problem, uses_lanes=True, **options))


@pytest.mark.parametrize("x64", [False, True])
def test_neither_run_counts_nor_pauses_change_a_run(run_sweep, monkeypatch, x64):
    expected = run_sweep(*SMALL_SWEEP, uses_lanes=False, runs=100, t_max=400)
    assert 0 < expected["solved"].sum() < 200
    monkeypatch.setattr(batch, "_FIRST_CHUNK_STEPS", 50)
    monkeypatch.setattr(batch, "_SLICE_SECONDS", 0)  # Pause after each chunk.
    monkeypatch.setattr(batch, "_PAUSED_BYTES_PER_SECOND", 1e18)
    for run_count in (1, 17, 100):
        with jax.enable_x64(x64):
            actual = run_sweep(*SMALL_SWEEP, uses_lanes=True, runs=run_count, t_max=400)
        assert_same_rows(expected.take(expected["run"] < run_count), actual)


def test_lanes_continue_the_paused_batches_of_the_sequential_loop(run_sweep, monkeypatch, tmp_path):
    run_in_loop = partial(run_sweep, *SMALL_SWEEP, runs=100, t_max=400)
    sequential, in_lanes = (partial(run_in_loop, uses_lanes=x) for x in (False, True))
    assert_same_rows(sequential(), pause_and_continue(monkeypatch, tmp_path, sequential, in_lanes))


def test_the_mean_time_on_leading_ones_is_exact(run_sweep):
    """Each of the n levels is visited with probability 1/2, and left with (1 - 1/n)^level / n."""
    n = 12
    runs = run_sweep(acojax.mmas(1), acojax.leading_ones(n), uses_lanes=True, runs=50_000)
    bit_oracles.assert_mean(runs["T"], sum(n / 2 / (1 - 1 / n) ** level for level in range(n)))
