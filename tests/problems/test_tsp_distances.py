"""Edge lengths and neighbour lists of dense, widely spread, clustered and sparse instances."""

import math

import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph

import acojax
from acojax.problems.tsp.distances import MAX_TABULATED_CITIES
from tests.support import tours

POINTS = np.random.default_rng(0).random((MAX_TABULATED_CITIES + 100, 2))


@pytest.mark.parametrize("degrees", [0, 1e-5, 1e-3])
def test_the_greedy_tour_is_short_for_nearly_equal_latlon(degrees):
    problem = acojax.tsp(latlon=POINTS * degrees + np.array([[48, 11]]))
    cost, _ = problem.reported(problem.build_initial_solution())
    assert cost <= 36 * 111 * degrees  # A good tour of the unit square is about 26 long.


def test_distant_clusters_keep_the_precision_of_short_edges():
    cities = POINTS + 1e7 * (np.arange(len(POINTS)) % 2)[:, None]
    problem, origins = acojax.tsp(cities), np.arange(len(cities) - 2)
    expected = np.linalg.norm(cities[origins] - cities[origins + 2], axis=1)
    np.testing.assert_allclose(problem.get_length(origins, origins + 2), expected, atol=1e-6)


@pytest.mark.slow
def test_an_outlier_does_not_change_the_nearest_cities():
    cities = np.vstack([POINTS, [1e12, 1e12]])
    matrix = tours.compute_distances(POINTS) + np.diag(np.full(len(POINTS), np.inf))
    assert np.array_equal(acojax.tsp(cities).nearest_cities[:-1, 0], matrix.argmin(axis=1))


@pytest.mark.parametrize("input_type", ["coordinates", "matrix", "missing"])
def test_neighbour_lists_connect_clusters(input_type):
    cities = np.repeat(1000 * POINTS[:6], 40, axis=0) + POINTS[:240]
    arguments = (
        {"matrix": tours.compute_distances(cities)}
        if input_type == "matrix"
        else {"coordinates": cities}
    )
    problem = acojax.tsp(**arguments, missing_edges=[(0, 239)] * (input_type == "missing"))
    neighbours = problem.neighbours[:, :-1]
    edges = np.repeat(np.arange(240), neighbours.shape[1]), neighbours.ravel()
    assert csgraph.connected_components(coo_array((np.ones(neighbours.size), edges)))[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_tour_is_found_in_a_sparse_directed_graph(seed):
    rng, matrix = np.random.default_rng(seed), np.full((100, 100), math.inf)
    planted = rng.permutation(100)
    matrix[planted, np.roll(planted, -1)] = rng.integers(1, 100, 100)
    matrix[tuple(rng.integers(100, size=(2, 200)))] = rng.integers(1, 100, 200)
    result = acojax.solve(acojax.tsp(matrix=matrix), iterations=100)
    assert result.cost == tours.compute_length(matrix, result.solution) < math.inf


@pytest.mark.slow
def test_a_huge_placeholder_cost_does_not_affect_the_optimum():
    matrix = tours.generate_costs(7)
    matrix[0, 1] = matrix[1, 0] = 1e140
    assert acojax.solve(acojax.tsp(matrix=matrix), iterations=5).cost == tours.find_shortest_length(
        matrix
    )


def test_scales_that_lose_the_lengths_to_rounding_are_rejected():
    matrix = tours.generate_costs(30)
    matrix[0, 1] = -1e30
    with pytest.raises(ValueError, match=r"matrix\[0, 1\].*fixed_edges"):
        acojax.tsp(matrix=matrix)
    with pytest.raises(ValueError, match="scale them up"):
        acojax.tsp(POINTS * 1e-200)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "maximum"])
@pytest.mark.parametrize("layout", ["random", "grid", "line"])
def test_brute_force_lists_equal_those_from_scipy(monkeypatch, metric, layout):
    points = {
        "random": np.random.default_rng(0).random((70, 2)),
        # On an exact grid, Qhull's joggle selects another of the valid triangulations.
        "grid": np.argwhere(np.ones((7, 8))) + np.random.default_rng(0).random((56, 2)) * 1e-4,
        "line": np.column_stack([np.arange(40), np.zeros(40)]),
    }[layout]
    actual = acojax.tsp(points, metric=metric)
    monkeypatch.setattr("acojax.problems.tsp.distances._MAX_CITIES_WITHOUT_SCIPY", 0)
    expected = acojax.tsp(points, metric=metric)
    np.testing.assert_array_equal(actual.nearest_cities, expected.nearest_cities)
    np.testing.assert_array_equal(actual.neighbours, expected.neighbours)
