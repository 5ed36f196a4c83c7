from functools import partial

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import acojax
from acojax.backend.primitives import update_in_place_if
from acojax.bits.sparse import Gaps
from acojax.engine.ask_tell import choose_sampler
from acojax.engine.counter import WideCounter
from acojax.engine.sampler import (
    Interval,
    advance_counters,
    apply_event,
    compute_next_event,
    start_run,
)
from tests.support import bit_oracles
from tests.support.devices import needs_cpu
from tests.support.tables import assert_same_rows

N = 70  # Two full blocks of 32 slots and a partial one.
SIGNED_LINEAR = acojax.linear(np.random.default_rng(0).integers(-3, 6, N))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithms", "problem"),
    [
        ([acojax.mmas(rho) for rho in (0.02, 0.3, 1)], acojax.onemax(N)),
        ([acojax.mmas(0.9, strict=True, border=0.04, schedule="sqrt")], SIGNED_LINEAR),
        ([acojax.one_ant(rho) for rho in (0.05, 0.3, 1)], acojax.onemax(N)),
        ([acojax.ea(rate) for rate in (0.005, 0.08)], SIGNED_LINEAR),
        ([acojax.rls()], acojax.plateau(N, 2)),
    ],
)
def test_active_engine_has_the_distribution_of_the_step_engine(algorithms, problem):
    options = {"runs": 1500, "t_max": 700, "indicators": ["mm", "P", "nu"]}
    active = acojax.sweep(algorithms, problem, seed=1, engine="active", **options)
    step = acojax.sweep(algorithms, problem, seed=2, engine="step", **options)
    bit_oracles.assert_same_distribution(active, step)


@jax.jit
def record_models(sampler):
    """Return per event the sparse and dense indicators, the dense model, `active_count` and t."""
    problem, horizon = sampler.problem, WideCounter.from_integer(np.array(10**6))

    def record_event(progress, _):
        event = compute_next_event(sampler, progress, Interval(horizon, horizon))
        counted = progress.with_counters(advance_counters(sampler, progress, event))
        next_progress = update_in_place_if(
            event.changes_state, partial(apply_event, sampler, event.proposal), counted
        )
        state, slots = next_progress.state, next_progress.sampler_state
        model, f_max = sampler.get_model(state, slots), problem.value(state.score)
        indicator_pair = [problem.indicators(view, f_max) for view in (model, model.to_dense())]
        record = indicator_pair, model.to_dense(), slots.active_count, state.t.count()
        return next_progress, record

    return jax.lax.scan(record_event, start_run(sampler, acojax.run_key(0, 0))[1], length=1500)[1]


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.02, 0.4])
def test_dense_model_follows_the_update_rule_and_has_the_same_indicators(rho):
    sampler = choose_sampler(acojax.mmas(rho), acojax.onemax(N), "active", batched=False)
    indicators, dense, active_counts, t = jax.device_get(record_models(sampler))
    p = np.full(N, 0.5)
    for best, q in zip(dense.best[: t[-1]], dense.q, strict=False):
        p = bit_oracles.update_pheromones(p, best, rho)
        np.testing.assert_allclose(np.abs(best - q), p, atol=2e-6)
    chex.assert_trees_all_close(*indicators, rtol=1e-4)
    assert t[-1] > 200
    assert active_counts.min() < N / 2


@pytest.mark.parametrize("probability", [0.3, 1e-3, 1e-6])
def test_gaps_are_geometric_at_single_position_resolution(probability):
    """23-bit uniforms would give single positions a 39% error at probability 1e-6."""
    gaps = Gaps.create(acojax.run_key(0, 0), np.float32(probability))
    draw_buffers = jax.vmap(lambda t: gaps.refill_buffer(WideCounter.from_integer(t)).buffer)
    samples = np.ravel(jax.jit(draw_buffers)(256 * np.arange(4000, dtype=np.int32))) - 1
    pmf = stats.geom.pmf(np.arange(samples.max() + 1) + 1, probability)
    width = max(1, int(0.02 / probability))
    bit_oracles.assert_frequencies(samples // width, np.bincount(np.arange(len(pmf)) // width, pmf))
    prefix_length = min(len(pmf), 2**18)
    counts = np.bincount(samples[samples < prefix_length], minlength=prefix_length)
    dispersion = ((counts - pmf[:prefix_length] * len(samples)) ** 2).sum() / counts.sum()
    assert probability > 1e-6 or dispersion == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [acojax.ea(), acojax.mmas(1)])
def test_fitness_grows_at_the_exact_rate_on_a_million_bits(algorithm):
    n, t_max = 10**6, 10**6
    runs = acojax.sweep(algorithm, acojax.onemax(n), runs=4, t_max=t_max)
    ones, flips = n / 2, np.arange(15)
    for _ in range(200):  # The expected gain is nearly constant over 5,000 iterations.
        up, down = (stats.poisson.pmf(flips, count / n) for count in (n - ones, ones))
        ones += t_max / 200 * up @ np.maximum(flips[:, None] - flips, 0) @ down
    assert runs["f_max"].mean() == pytest.approx(ones, abs=1200)


@pytest.mark.slow
def test_pheromones_reach_the_border_at_the_exact_iteration_for_small_rho():
    """While the best string is constant, q halves every ln 2 / rho iterations."""
    needle, n = acojax.needle(64), 64
    algorithm = acojax.mmas(1e-6, strict=True)
    arrival_time = int(np.ceil(np.log(2 / n) / np.log1p(-1e-6)))
    for t_max, expected_count in [(arrival_time - 20, 0), (arrival_time + 20, n)]:
        [row] = acojax.sweep(
            algorithm, needle, runs=1, t_max=t_max, indicators="mm", engine="active"
        ).rows()
        assert (row["engine"], row["mm_final"]) == ("active", expected_count)


@pytest.mark.slow
@needs_cpu
def test_stagnating_run_on_a_long_string_reaches_a_t_max_of_a_trillion():
    """At rho = 0 the best fitness is the maximum of 10^12 binomials."""
    n, t_max = 2000, 10**12
    runs = acojax.sweep(acojax.one_ant(0), acojax.onemax(n), runs=300, t_max=t_max)
    assert set(runs["engine"]) == {"active"}
    assert set(runs["T"]) == {t_max}
    cdf = np.exp(-(t_max + 1) * stats.binom.sf(np.arange(n + 1), n, 0.5))
    bit_oracles.assert_frequencies(runs["f_max"].astype(int), np.diff(cdf, prepend=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithms", [[acojax.mmas(rho) for rho in (0.02, 0.3, 1)], [acojax.ea()], [acojax.rls()]]
)
def test_active_engine_has_the_distribution_of_the_step_engine_on_leading_ones(algorithms):
    options = {"runs": 1000, "t_max": 1200, "indicators": ["mm", "P", "nu"]}
    active = acojax.sweep(algorithms, acojax.leading_ones(37), seed=1, engine="active", **options)
    step = acojax.sweep(algorithms, acojax.leading_ones(37), seed=2, engine="step", **options)
    bit_oracles.assert_same_distribution(active, step)


def test_active_engine_has_the_exact_mean_time_on_leading_ones():
    """Each of the n levels is visited with probability 1/2, and left with (1 - 1/n)^level / n."""
    n = 34
    runs = acojax.sweep(acojax.mmas(1), acojax.leading_ones(n), runs=4000, engine="active")
    bit_oracles.assert_mean(runs["T"], sum(n / 2 / (1 - 1 / n) ** level for level in range(n)))


@needs_cpu
def test_best_string_has_the_reported_leading_ones():
    for t_max in (0, 50, 5000):
        result = acojax.run(acojax.mmas(0.05), acojax.leading_ones(300), t_max=t_max)
        assert bit_oracles.count_leading_ones(np.asarray(result.best)) == result.f_max


@needs_cpu
@pytest.mark.parametrize(("n", "stored_engine"), [(60, "active"), (120, "step")])
def test_a_stored_sweep_keeps_an_engine_that_is_not_the_default(
    n, stored_engine, tmp_path, monkeypatch
):
    monkeypatch.setattr("acojax.sweeps.sweep.save_plots", lambda *_: None)
    arguments, options = (acojax.mmas(0.5), acojax.onemax(n)), {"runs": 2, "out": tmp_path}
    assert choose_sampler(*arguments, "auto", batched=False).name != stored_engine
    expected = acojax.sweep(*arguments, engine=stored_engine, **options)
    for part in tmp_path.glob("parts/*.npz"):
        part.unlink()
    assert_same_rows(expected, acojax.sweep(*arguments, **options))
