"""Padding of the shops and the problems with time windows, and of their hybrids."""

import jax
import numpy as np
import pytest

import acojax
from acojax.problems.shop.instance import taillard
from acojax.problems.time_windows.instance import random_jobs
from tests.support.padding import assert_padding_changes_nothing, build_sampler, get_program_type

slow = pytest.mark.slow


def make_job_shop(job_count, machine_count):
    return acojax.job_shop(*taillard(job_count, machine_count, 11, 13))


def make_open_shop(job_count, machine_count):
    return acojax.open_shop(*taillard(job_count, machine_count, 11, 13))


def make_irregular_shop(factory):
    """Return a shop with 64-bit times, operations of duration 0 and a warm start."""
    durations, machines = taillard(7, 5, 11, 13)
    durations = np.where(durations < 15, 0, durations * 2**30 + 1)
    starts = (np.cumsum(durations) - durations.ravel()).reshape(durations.shape)
    return factory(durations, machines, warm_start=starts)


def make_tsptw(n, scale=1, **options):
    """Return an instance in which the order 0, 1, ..., n - 1 is feasible."""
    rng = np.random.default_rng(n)
    travel = rng.integers(1, 50, (n, n))
    arrivals = np.r_[0, np.cumsum(np.diag(travel, 1))]
    windows = np.maximum(arrivals[:, None] + rng.integers(0, 200, (n, 2)) * [-1, 1], 0)
    windows[0, 1] = arrivals[-1] + 500
    return acojax.tsptw(travel * scale, windows * scale, **options)


def make_single_machine(n):
    return acojax.single_machine(**random_jobs(n, 0.3))


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(make_single_machine(20), id="single machine"),
        pytest.param(make_tsptw(35), id="tsptw", marks=slow),
        pytest.param(make_job_shop(7, 5), id="job shop", marks=slow),
        pytest.param(make_open_shop(5, 5), id="open shop", marks=slow),
    ],
)
def test_padding_changes_no_default_run(problem):
    assert_padding_changes_nothing(problem.recommended(), problem, 5)


@slow
@pytest.mark.parametrize(
    ("colony", "problem"),
    [
        (acojax.ant_colony_system(ants=3, q0=0.5), make_irregular_shop(acojax.job_shop)),
        (acojax.beam(acojax.hyper_cube(), 3), make_irregular_shop(acojax.open_shop)),
        (
            acojax.max_min_ant_system(ants=3, patience=2, local_search="ruin"),
            make_tsptw(13, np.pi, warm_start=np.arange(13)),
        ),
        (acojax.beam(acojax.propagation(acojax.ant_system()), 5), make_single_machine(12)),
    ],
    ids=["64-bit job shop", "64-bit open shop", "64-bit tsptw", "beam with propagation"],
)
def test_padding_changes_no_variant(colony, problem):
    assert_padding_changes_nothing(colony, problem, 10)


@pytest.mark.parametrize(
    "problems",
    [
        [make_job_shop(10, 7), make_job_shop(11, 7)],
        [make_open_shop(9, 6), make_open_shop(11, 5)],
        [make_tsptw(41), make_tsptw(44)],
        [make_single_machine(40), make_single_machine(43)],
    ],
)
def test_nearby_sizes_share_a_program(problems):
    assert len({get_program_type(problem.recommended(), problem) for problem in problems}) == 1


def test_nearby_beam_widths_share_a_program():
    problem = make_open_shop(5, 5)
    assert len({get_program_type(problem.recommended(x), problem) for x in (46, 47)}) == 1


@pytest.mark.parametrize("problem", [make_irregular_shop(acojax.open_shop), make_tsptw(13, np.pi)])
def test_pad_accepts_traced_leaves(problem):
    expected, actual = problem.pad(), jax.jit(type(problem).pad)(problem)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("problem", [make_job_shop(4, 3), make_single_machine(5)])
def test_preparing_the_default_algorithm_traces_nothing(problem, monkeypatch):
    monkeypatch.setattr(type(problem), "begin", None)
    assert build_sampler(problem.recommended(), problem).pad().problem.n > problem.n


@slow
def test_resumed_job_shop_equals_an_uninterrupted_run(tmp_path):
    problem, path = make_job_shop(7, 5), tmp_path / "checkpoint"
    colony = problem.recommended(local_search=None)
    expected = acojax.solve(problem, colony, iterations=40)
    acojax.solve(problem, colony, iterations=2, checkpoint=path)
    actual = acojax.solve(problem, colony, iterations=40, checkpoint=path)
    np.testing.assert_array_equal(actual.solution, expected.solution)
