import warnings
from functools import partial

import jax
import numpy as np
import pytest

import acojax
from acojax.backend import devices
from acojax.problems.tsp import distances
from tests.support.padding import assert_padding_changes_nothing, get_program_type
from tests.support.paused_sweeps import pause_and_continue
from tests.support.tables import assert_same_rows

slow = pytest.mark.slow


def make_points(n):
    return np.random.default_rng(n).integers(0, 1000, (n, 2))


def make_matrix(n):
    return np.random.default_rng(n).integers(1, 1000, (n, n))


@pytest.mark.parametrize(
    "colony",
    [
        acojax.max_min_ant_system(rho=0.5, patience=2),
        pytest.param(acojax.focused_colony(renews=True), marks=slow),
        pytest.param(acojax.elitist_ant_system(ants=5, trails="candidates"), marks=slow),
        pytest.param(acojax.rank_based_ant_system(ants=3, local_search="2opt"), marks=slow),
        pytest.param(acojax.ant_colony_system(local_search="oropt"), marks=slow),
        pytest.param(acojax.hyper_cube(rho=0.5, candidates=None), marks=slow),
    ],
    ids=lambda colony: colony.name,
)
def test_padding_changes_no_colony(colony):
    assert_padding_changes_nothing(colony, acojax.tsp(make_points(37), rounding="nearest"))


@slow
@pytest.mark.parametrize(
    "problem",
    [
        acojax.tsp(make_points(37), rounding="nearest", start=3, end=9, fixed_edges=[(0, 1)]),
        acojax.tsp(matrix=make_matrix(29) * 2**30, warm_start=np.arange(29)),
        acojax.sop(make_matrix(21), [(3, 7), (7, 2), (11, 5)]),
    ],
    ids=["path", "64-bit", "sop"],
)
def test_padding_changes_no_variant(problem):
    assert_padding_changes_nothing(acojax.max_min_ant_system(ants=3, local_search="3opt"), problem)


@slow
def test_padding_changes_no_computed_length(monkeypatch):
    monkeypatch.setattr(distances, "MAX_TABULATED_CITIES", 10)
    problem = acojax.tsp(make_points(37), rounding="nearest", open=True)
    assert_padding_changes_nothing(acojax.max_min_ant_system(ants=3, local_search="2opt"), problem)


@pytest.mark.parametrize("colony", [acojax.max_min_ant_system(), acojax.focused_colony()])
def test_named_instances_of_90_to_110_cities_share_two_programs(colony):
    problems = [acojax.tsp(make_points(n), name=f"cities{n}") for n in range(90, 111)]
    assert len({get_program_type(colony, problem) for problem in problems}) == 2


def test_nearby_ant_counts_share_a_program():
    problem = acojax.tsp(make_points(30))
    colonies = [acojax.elitist_ant_system(ants=count) for count in (17, 25, 32)]
    assert len({get_program_type(colony, problem) for colony in colonies}) == 1


def test_names_and_eager_scores_compile_nothing_again(compilations):
    points, tours = make_points(12), np.array([np.arange(12), np.arange(12)[::-1]], np.int32)
    expected = acojax.tsp(points, name="first").scores(tours)
    compilations.clear()
    np.testing.assert_array_equal(acojax.tsp(points, name="second").scores(tours), expected)
    assert not compilations


@slow
def test_run_returns_no_padding_under_vmap_over_problems():
    problems = [acojax.tsp(make_points(n)[:21], rounding="nearest") for n in (21, 22)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    colony = acojax.ant_system(ants=3)
    results = jax.vmap(lambda problem: acojax.run(colony, problem, t_max=30))(stacked)
    costs = [problem.exact.cost(x) for problem, x in zip(problems, results.best, strict=True)]
    assert results.cost.tolist() == costs


@slow
def test_a_users_jit_of_a_large_problem_warns_outside_one_core(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the warning concerns a CPU")
    monkeypatch.setattr(devices, "count_cpu_cores", lambda: 2)

    def trace_run(n):
        problem = acojax.tsp(make_points(n))
        jax.jit(lambda seed: acojax.run(acojax.ant_system(ants=2), problem, seed)).trace(0)

    with pytest.warns(UserWarning, match="one_core"):
        trace_run(400)
    with warnings.catch_warnings(action="error"):
        trace_run(200)
        with acojax.one_core():
            trace_run(400)


@pytest.mark.slow
def test_a_sweep_continues_paused_batches_that_were_stored_unpadded(tmp_path, monkeypatch):
    arguments = acojax.ant_system(ants=3), acojax.tsp(np.random.default_rng(0).random((9, 2)))
    run_sweep = partial(acojax.sweep, *arguments, runs=1, t_max=3000, engine="walk")

    def run_unpadded(out):
        with monkeypatch.context() as patch:
            patch.setattr("acojax.sweeps.sweep.has_unpadded_batches", lambda _: True)
            return run_sweep(out=out)

    actual = pause_and_continue(monkeypatch, tmp_path / "paused", run_unpadded, run_sweep)
    assert_same_rows(run_unpadded(tmp_path / "complete"), actual)
