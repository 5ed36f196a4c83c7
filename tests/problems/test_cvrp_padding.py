import shutil

import numpy as np
import pytest

import acojax
from acojax.problems.cvrp.problem import Rebuilding
from tests.support.applications import generate_cvrp
from tests.support.padding import assert_padding_changes_nothing, get_program_type


def make_cvrp(n, **options):
    random = np.random.default_rng(n)
    points, demands = random.integers(0, 1000, (n, 2)), np.r_[0, random.integers(1, 20, n - 1)]
    return acojax.cvrp(points, rounding="nearest", demands=demands, capacity=60, **options)


def make_warm_cvrp(n):
    return make_cvrp(n, warm_start=[[node] for node in range(1, n)])


@pytest.mark.slow
def test_padding_changes_no_default_run():
    problem = make_warm_cvrp(37)
    assert_padding_changes_nothing(problem.recommended(), problem)


@pytest.mark.slow
def test_a_padded_search_resumes_an_unpadded_checkpoint(monkeypatch, tmp_path):
    """The resumed iterations include a second cooling cycle, which starts from the pheromones."""
    problem, paths = make_warm_cvrp(37), [tmp_path / "unpadded.npz", tmp_path / "padded.npz"]
    with monkeypatch.context() as patch:
        patch.setattr(Rebuilding, "supports_padding", False)
        acojax.solve(problem, iterations=20, checkpoint=paths[0])
        shutil.copy(*paths)
        acojax.solve(problem, iterations=250, checkpoint=paths[0])
    acojax.solve(problem, iterations=250, checkpoint=paths[1])
    with np.load(paths[0]) as expected, np.load(paths[1]) as actual:
        names = [name for name in expected if name.endswith("solutions")]
        assert names
        for name in [*names, "best", "iterations"]:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


@pytest.mark.slow
def test_padding_changes_no_local_search_with_limits():
    data = generate_cvrp(0, 13, has_limits=True)
    data["matrix"][5, 0] = data["max_length"]  # The return from node 5 needs a detour.
    problem = acojax.cvrp(**data)
    assert len(problem.return_times) == 2 * problem.n
    assert_padding_changes_nothing(acojax.max_min_ant_system(ants=3, local_search="ruin"), problem)


@pytest.mark.slow
def test_padding_changes_no_run_with_missing_arcs():
    data = generate_cvrp(1, 21)
    problem = acojax.cvrp(**data | {"matrix": data["matrix"] + np.diag([np.inf] * 18, 3)})
    assert problem.requires_x64
    assert_padding_changes_nothing(acojax.ant_colony_system(), problem)


def test_nearby_sizes_share_a_program():
    problems = [make_cvrp(n, name=f"nodes{n}") for n in (97, 100, 101, 102, 112)]
    assert len({get_program_type(x.recommended(), x) for x in problems}) == 1
