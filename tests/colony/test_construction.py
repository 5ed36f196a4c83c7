"""Ants sample by the weights tau^alpha eta^beta, in sequential and in batched code."""

from collections import Counter
from dataclasses import replace
from itertools import permutations

import jax
import numpy as np
import pytest
from scipy import stats

import acojax
from acojax.colony.ant import (
    choose_greedily,
    choose_largest,
    proportional,
    pseudo_random_proportional,
)
from tests.support import tours

ALPHA, BETA = 1.7, 0.6
EXTREME_UNIFORMS = np.float32([2**-33, 2**-24, 0.25, 0.5, 1 - 2**-24, 1])
sequential_and_batched = pytest.mark.parametrize("sequential", [True, False], ids=["walk", "step"])


def _build(colony, problem, state, sequential):
    return colony.construction.build(problem, state, np.float32(0.01), sequential)


START = jax.jit(acojax.Colony.start, compiler_options=tours.FAST_COMPILATION)
BUILD = {
    sequential: tours.compile_implementation(_build, sequential) for sequential in (True, False)
}


def build_tours(distances, pheromones, sequential, /, **options):
    """Return one iteration's tours, the weight of each edge, and the candidate lists."""
    problem = acojax.tsp(matrix=distances, warm_start=np.arange(len(distances)))
    colony = acojax.ant_system(alpha=ALPHA, beta=BETA, **options).resolve_defaults(problem)
    state = START(colony, problem, np.uint32([0, 1]))
    candidate_lists = tours.find_neighbours(distances, colony.construction.candidates)
    stored = (
        pheromones if colony.trails == "all" else np.take_along_axis(pheromones, candidate_lists, 1)
    )
    state = state._replace(trails=replace(state.trails, flat=np.float32(np.append(stored, 1))))
    _, ants = BUILD[sequential](colony, problem, state)
    heuristic = 1 / (distances + 0.01 * float(problem.spacing))
    return np.asarray(ants.solutions), pheromones**ALPHA * heuristic**BETA, candidate_lists


def draw_pheromones(n):
    return np.random.default_rng(1).uniform(0.3, 2, (n, n))


def compute_tour_probability(tour, weights, fallback, candidate_lists, q0):
    probability = 1 / len(tour)
    for step in range(1, len(tour)):
        city, next_city, unvisited = tour[step - 1], tour[step], tour[step:]
        allowed = [x for x in candidate_lists[city] if x in unvisited]
        if not allowed:
            probability *= next_city == max(unvisited, key=lambda x: fallback[city, x])
            continue
        fraction = (next_city in allowed) * weights[city, next_city] / weights[city, allowed].sum()
        probability *= (1 - q0) * fraction + q0 * (
            next_city == allowed[weights[city, allowed].argmax()]
        )
    return probability


@pytest.mark.slow
@sequential_and_batched
@pytest.mark.parametrize(
    "options",
    [
        {"candidates": None},
        {"candidates": 2},
        {"candidates": 2, "trails": "candidates"},
        {"candidates": 3, "q0": 0.4},
    ],
    ids=str,
)
def test_tour_frequencies_match_the_enumerated_probabilities(options, sequential):
    distances, ants, orders = (
        tours.generate_costs(6, directed=True),
        60_000,
        list(permutations(range(6))),
    )
    solutions, weights, candidate_lists = build_tours(
        distances, draw_pheromones(6), sequential, ants=ants, **options
    )
    fallback = -distances if "trails" in options else weights
    probabilities = np.array(
        [
            compute_tour_probability(x, weights, fallback, candidate_lists, options.get("q0", 0))
            for x in orders
        ]
    )
    frequencies = Counter(map(tuple, solutions.tolist()))
    counts = np.array([frequencies[order] for order in orders])
    assert probabilities.sum() == pytest.approx(1)
    assert counts[probabilities > 0].sum() == ants

    is_common = probabilities * ants >= 5
    rarest = np.flatnonzero(is_common)[probabilities[is_common].argmin()]
    bins = np.where(is_common, np.arange(len(orders)), rarest)
    observed, expected = (
        np.bincount(bins, x, len(bins))[is_common] for x in (counts, probabilities)
    )
    assert stats.chisquare(observed, expected * ants).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("candidates", "sequential"), [(35, True), (None, True), (35, False)])
def test_every_step_of_a_long_tour_samples_in_proportion_to_the_weights(candidates, sequential):
    distances = tours.compute_distances(tours.generate_points(50))
    solutions, weights, candidate_lists = build_tours(
        distances, draw_pheromones(50), sequential, ants=2000, candidates=candidates
    )
    is_candidate, unvisited = np.zeros((50, 50), bool), np.ones(solutions.shape, bool)
    np.put_along_axis(is_candidate, candidate_lists, True, 1)
    random, ants, quantiles = np.random.default_rng(2), np.arange(len(solutions)), []
    for city, next_city in zip(solutions.T[:-1], solutions.T[1:], strict=True):
        unvisited[ants, city] = False
        allowed = weights[city] * unvisited
        masked = allowed * is_candidate[city]
        total, chosen_weight = masked.sum(axis=1), masked[ants, next_city]
        has_candidate = total > 0
        assert (chosen_weight[has_candidate] > 0).all()
        assert (allowed[ants, next_city] > 0.999 * allowed.max(axis=1))[~has_candidate].all()
        # The probability of all lower weights, plus a random fraction of the chosen, is uniform.
        lower_sum = (masked * (masked < chosen_weight[:, None])).sum(axis=1)
        quantiles += list(
            (lower_sum + chosen_weight * random.random(len(ants)))[has_candidate]
            / total[has_candidate]
        )
    assert stats.chisquare(np.histogram(quantiles, 20, (0, 1))[0]).pvalue > 1e-3


@sequential_and_batched
def test_acs_ant_sees_the_local_updates_of_earlier_ants(sequential):
    distances, pheromones = tours.generate_costs(6, directed=True), draw_pheromones(6)
    solutions, weights, _ = build_tours(distances, pheromones, sequential, ants=12, q0=1, xi=0.7)
    heuristic, initial_weights = weights / pheromones**ALPHA, weights

    def build_greedy_tour(city, weights):
        tour = [city]
        while unvisited := [x for x in range(6) if x not in tour]:
            tour.append(max(unvisited, key=lambda x: weights[tour[-1], x]))
        return tour

    for tour in solutions.tolist():
        assert tour == build_greedy_tour(tour[0], pheromones**ALPHA * heuristic)
        for edge in tours.list_edges(tour):
            pheromones[edge] = 0.3 * pheromones[edge] + 0.7 * 0.01
    assert any(tour != build_greedy_tour(tour[0], initial_weights) for tour in solutions.tolist())


@jax.jit
def sample_indices(rows, uniforms):
    return jax.vmap(jax.vmap(proportional, (None, 0)), (0, None))(rows, uniforms)


@pytest.mark.parametrize("size", [1, 5, 32, 33, 100])
def test_zero_weight_is_never_sampled(size):
    random, shape = np.random.default_rng(size), (400, size)
    logs = random.uniform(-37, 32, (400, 1)) - random.uniform(0, 9, shape) * (size > 1)
    rows = np.float32(
        10 ** np.maximum(logs, -37) * (random.random(shape) < random.random((400, 1)))
    )
    rows[0] = 0
    indices, has_weight = np.asarray(sample_indices(rows, EXTREME_UNIFORMS)), rows.any(axis=1)
    assert (indices[~has_weight] == -1).all()
    assert (indices[has_weight] >= 0).all()
    assert (np.take_along_axis(rows, indices, 1)[has_weight] > 0).all()


@pytest.mark.parametrize("size", [5, 100])
def test_each_index_covers_its_fraction_of_the_unit_interval(size):
    weights = np.random.default_rng(size).integers(0, 5, size)
    uniforms = (np.arange(weights.sum()) + 0.5) / weights.sum()
    [indices] = sample_indices(np.float32([weights]), np.float32(uniforms))
    np.testing.assert_array_equal(np.bincount(indices, minlength=size), weights)


@pytest.mark.parametrize("count", [3, 7, 20])
def test_greedy_choice_with_bounds_is_the_first_allowed_maximum(count):
    random = np.random.default_rng(count)
    bounds = np.float32(random.integers(0, 6, (500, count)) * (random.random((500, count)) < 0.4))
    weights = bounds * (random.random(bounds.shape) < 0.6)

    def choose(weights, bounds):
        return choose_greedily(lambda: list(weights), lambda index: bounds[index])

    expected = np.where(weights.any(axis=1), weights.argmax(axis=1), -1)
    np.testing.assert_array_equal(jax.jit(jax.vmap(choose))(weights, bounds), expected)


def test_coin_selects_the_greedy_or_the_proportional_rule():
    rule = jax.jit(pseudo_random_proportional)
    weights, zeros = np.float32([1, 0, 3, 3]), np.zeros(4, np.float32)
    assert [rule(weights, 0.5, 0.4, uniform) for uniform in (0.1, 0.9)] == [2, 2]
    assert [rule(weights, 0.5, 0.6, uniform) for uniform in (0.1, 0.9)] == [0, 3]
    assert [rule(zeros, 0.5, coin, 0.5) for coin in (0.4, 0.6)] == [-1, -1]


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [([1, 1, 1, 1], 2), ([1, 1, 0, 1], 3), ([1, 1, 0, 0], 0), ([0, 1, 0, 0], 1), ([0] * 4, -1)],
)
def test_fallback_is_the_largest_allowed_column_and_zero_weights_come_last(allowed, expected):
    logs, has_weight = np.float32([0, 9, 5, 4]), np.array([True, False, True, True])
    assert jax.jit(choose_largest)(np.bool_(allowed), logs, has_weight) == expected
