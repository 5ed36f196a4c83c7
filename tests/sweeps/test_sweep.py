import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from acojax.sweeps import batch
from acojax.sweeps.plan import build_cells, build_plan, placement
from tests.support import bit_oracles
from tests.support.devices import IS_CPU
from tests.support.tables import assert_same_rows

N = 40
ALGORITHMS = [acojax.one_ant(rho) for rho in (0.01, 0.15, 1)]
PROBLEMS = [acojax.onemax(N), acojax.random_linear(N)]
OPTIONS = {"seed": 4, "t_max": 5000, "indicators": ["mm", "P", "nu"]}
EXACT_COLUMNS = ["T", "solved", "accepted", "f_max"]


@pytest.fixture(scope="module")
def runs():
    return acojax.sweep(ALGORITHMS, PROBLEMS, runs=8, **OPTIONS)


@pytest.mark.slow
def test_rows_are_labelled_and_ordered(runs):
    labels = [(row["function"], row["rho"], row["run"]) for row in runs.rows()]
    functions, rhos = ["onemax", "linear"], [0.01, 0.15, 1]
    assert labels == [(f, rho, run) for f in functions for rho in rhos for run in range(8)]
    assert 0 < runs["solved"].sum() < 48
    assert np.array_equal(runs["solved"], runs["T"] < 5000)
    assert np.isnan(runs.where(function="linear")["P"]).all()
    assert len(set(runs.where(function="linear", rho=1)["nu"])) == 8  # Each run draws its weights.
    assert runs.to_pandas().shape == (48, len(runs))


@pytest.mark.slow
def test_run_replays_any_row(runs):
    for row in runs.where(function="onemax").rows():
        key = acojax.run_key(4, row["run"])
        algorithm = acojax.one_ant(row["rho"])
        single = acojax.run(algorithm, PROBLEMS[0], key, t_max=5000, indicators=True, engine="auto")
        assert [getattr(single, name) for name in EXACT_COLUMNS] == [
            row[name] for name in EXACT_COLUMNS
        ]
        # P is the exponential of a float32 near -10, whose last bit is a relative 1e-6.
        for name, tolerance in {"mm": 1e-6, "nu": 1e-6, "P": 1e-5}.items():
            assert single.averages[name] == pytest.approx(row[name], rel=tolerance)
            assert single.final[name] == pytest.approx(row[f"{name}_final"], rel=tolerance)


def test_more_runs_and_larger_batches_change_no_run(runs):
    many = acojax.sweep(ALGORITHMS, PROBLEMS, runs=200, **OPTIONS)
    assert_same_rows(runs, many.take(many["run"] < 8))


def test_chunks_and_pauses_change_no_run(runs, monkeypatch):
    monkeypatch.setattr(batch, "_FIRST_CHUNK_STEPS", 50)
    monkeypatch.setattr(batch, "_SLICE_SECONDS", 0)  # Pause after each chunk.
    monkeypatch.setattr(batch, "_PAUSED_BYTES_PER_SECOND", 1e18)
    assert_same_rows(runs, acojax.sweep(ALGORITHMS, PROBLEMS, runs=8, **OPTIONS))


@pytest.mark.slow
def test_the_batched_program_gives_the_same_runs_as_it_drops_finished_ones(monkeypatch):
    monkeypatch.setattr(batch, "_MIN_CPU_BATCH_ELEMENTS", 3 * N)
    expected = acojax.sweep(ALGORITHMS, PROBLEMS[0], runs=8, engine="leap", **OPTIONS)
    batched = acojax.sweep(ALGORITHMS, PROBLEMS[0], runs=8, mapping="vmap", **OPTIONS)
    assert_same_rows(expected, batched, rtol=1e-5)


@pytest.mark.slow
def test_neither_indicators_nor_x64_change_a_run(runs):
    with jax.enable_x64():
        without_indicators = acojax.sweep(ALGORITHMS, PROBLEMS, runs=8, seed=4, t_max=5000)
    chex.assert_trees_all_equal(
        *([table[name] for name in EXACT_COLUMNS] for table in (runs, without_indicators))
    )


@pytest.mark.slow
def test_every_program_rounds_long_waits_alike():
    """A wait of 10^7 depends on the bound's last bit, and changes all later samples."""
    algorithm, problem, options = acojax.one_ant(0.01), acojax.random_linear(200), {"t_max": 10**9}
    sequential = acojax.sweep(algorithm, problem, runs=6, **options)
    assert_same_rows(
        sequential, acojax.sweep(algorithm, problem, runs=6, mapping="vmap", **options)
    )
    assert len(set(sequential["f_max"])) == 6


def test_new_values_do_not_recompile(runs, compilations):
    other = acojax.sweep(
        acojax.one_ant(0.7), PROBLEMS, runs=3, seed=5, t_max=90, indicators=["nu", "P", "mm"]
    )
    assert not (compilations and IS_CPU)  # A GPU compiles for each batch size.
    assert other["T"].max() == 90


def test_mmas_at_rho_one_has_the_runs_and_the_exact_mean_of_the_ea():
    both = acojax.sweep([acojax.ea(), acojax.mmas(1)], acojax.onemax(10), runs=20_000)
    ea, mmas = both.where(algorithm="ea"), both.where(algorithm="mmas")
    chex.assert_trees_all_equal(*([table[name] for name in EXACT_COLUMNS] for table in (ea, mmas)))
    bit_oracles.assert_mean(ea["T"], bit_oracles.compute_ea_onemax_time(10))


def test_bound_data_is_shared_by_the_batch_and_keeps_its_dtypes():
    def fitness(factor, key, bits):
        return (bits == jax.random.bernoulli(key, shape=bits.shape)).sum().astype(
            jnp.uint8
        ) * factor

    bound = jax.tree_util.Partial(fitness, 20, jax.random.key(0))
    problem = acojax.bit_function(bound, 17, name="wraps")
    runs = acojax.sweep(acojax.ea(), problem, runs=4, t_max=300)
    assert {(row["function"], row["f_max"]) for row in runs.rows()} == {("wraps", 240)}


def test_a_float64_function_keeps_its_precision_in_the_workers():
    with jax.enable_x64():
        float64_problem = acojax.bit_function(
            lambda bits: 1 + 1e-12 * bits.sum(), 30, optimum=1 + 29.5e-12
        )
        runs = acojax.sweep(acojax.ea(), float64_problem, runs=6)
    expected = acojax.sweep(acojax.ea(), acojax.bit_function(jnp.sum, 30, optimum=30), runs=6)
    np.testing.assert_array_equal(runs["T"], expected["T"])


@pytest.mark.slow
def test_histories_are_the_improvements_in_the_replayed_trace(runs):
    with_history = acojax.sweep(ALGORITHMS, PROBLEMS[1], runs=3, seed=4, t_max=5000, history=True)
    expected = runs.where(function="linear")
    np.testing.assert_array_equal(with_history["T"], expected["T"][expected["run"] < 3])
    for row in with_history.rows():
        trace = acojax.replay(ALGORITHMS[row["cell"]], PROBLEMS[1], row)
        assert trace["t"].tolist() == list(range(row["T"] + 1))
        best = np.array([*trace["f_max"][1:], row["f_max"]])
        t = np.flatnonzero(np.diff(best, prepend=-1))
        np.testing.assert_allclose(row["history"], np.column_stack([t, best[t]]), rtol=1e-6)
    with pytest.raises(ValueError, match="does not end as the row did"):
        acojax.replay(ALGORITHMS[-1], PROBLEMS[1], row | {"seed": 5})


@pytest.mark.slow
def test_a_row_of_any_key_replays_but_not_under_another_seed():
    arguments, key = (acojax.mmas(0.5), acojax.needle(30)), np.array([2**32 - 1, 7], np.uint32)
    [row] = acojax.sweep(*arguments, runs=1, t_max=50, seed=key).rows()
    assert len(acojax.replay(*arguments, row)["t"]) == 51
    arguments = acojax.mmas(0.5), acojax.jump(30, 9)
    [row] = acojax.sweep(*arguments, runs=1, t_max=5000, seed=key).rows()
    with pytest.raises(ValueError, match="does not end as the row did"):
        acojax.replay(*arguments, row | {"seed": 7})


def test_a_function_of_n_gives_the_algorithms_for_each_size():
    runs = acojax.sweep(lambda n: [acojax.one_ant(k / n) for k in (10, 20)], PROBLEMS, **OPTIONS)
    assert acojax.summarise(runs)["rho"].tolist() == [0.25, 0.5] * 2


@pytest.mark.slow
def test_the_estimate_of_P_is_unbiased_and_has_the_right_error():
    """With equal weights a run is that of OneMax, whose P is exact."""
    problems = [PROBLEMS[0], acojax.linear([1] * N)]
    both = acojax.sweep(
        [ALGORITHMS[0], ALGORITHMS[1]], problems, runs=300, t_max=5000, indicators=True
    )
    for rho in (0.01, 0.15):
        exact, estimated = (both.where(function=x, rho=rho) for x in ("onemax", "linear"))
        np.testing.assert_array_equal(exact["T"], estimated["T"])
        errors = (estimated["P_estimate"] - exact["P"]) / exact["P"]
        bit_oracles.assert_mean(errors, 0)
        reported_error = np.mean((estimated["P_estimate_se"] / exact["P"]) ** 2) ** 0.5
        assert errors.std() == pytest.approx(reported_error, rel=0.25)
        assert reported_error < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "problem"),
    [
        (acojax.one_ant(0.1), acojax.random_linear(2000)),
        (acojax.one_ant(0.1), acojax.leading_ones(N)),
        (acojax.mmas(0.1), acojax.onemax(100)),
        (acojax.rls(), acojax.binary_value(500)),
        (acojax.cga(10), acojax.noisy(acojax.jump(N, 2), prior=0.1, bitwise=0.1, posterior=1)),
        (acojax.umda(2, 300), acojax.maxsat(3, [[1, -2], [3]])),
        (acojax.ea(), acojax.bit_function(lambda bits: bits.mean(), N)),
    ],
)
def test_the_batched_program_lowers_for_cuda(algorithm, problem):
    cells = build_cells(algorithm, problem, "auto", is_batched=True)
    [group] = build_plan(cells, 8, 0, 10, True, True).build_groups(placement("vmap"))
    for program in (group.bind_start().trace(), group.bind_chunk().trace()):
        text = program.lower(lowering_platforms=("cuda",)).as_text()
        assert "xla_cpu" not in text
        assert "custom_call" not in text
