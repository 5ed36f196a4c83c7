"""The local searches of the QAP, SOP, CVRP and knapsack, and the fixed-point `Units`."""

import math
from fractions import Fraction
from functools import cache
from itertools import combinations, permutations, product

import jax
import numpy as np
import pytest
from jax import lax

import acojax
from acojax.colony import Search
from acojax.problems.arithmetic import Units
from acojax.problems.qap import SwapTables
from acojax.problems.sop import compute_closure
from acojax.problems.tsp.local_search import Move, TourView
from tests.support import applications, tours
from tests.support.applications import REFERENCES

N, STARTS = 13, 6
KEYS = np.arange(2 * STARTS, dtype=np.uint32).reshape(-1, 2)
for_both_implementations = pytest.mark.parametrize(
    "sequential", [True, False], ids=["sequential", "vmap"]
)


@cache
def compile_local_search(method, sequential):
    def improve(problem, starts, sequential):
        def improve_start(start):
            return problem.improve(start[0], Search(method, start[1], sequential))

        inputs = starts, KEYS
        return lax.map(improve_start, inputs) if sequential else jax.vmap(improve_start)(inputs)

    return tours.compile_implementation(improve, sequential)


def draw_solution(name, data, random):
    """Return a random feasible solution in the user's representation."""
    value, order = REFERENCES[name].evaluate, random.permutation(N).tolist()
    if name == "qap":
        return order
    if name == "knapsack":
        return max((order[:k] for k in range(5)), key=lambda x: value(x, **data))
    while name == "sop":
        if value(order := [0, *(1 + random.permutation(N - 2)), N - 1], **data) < math.inf:
            return order
    routes, constraints = [[]], {key: x for key, x in data.items() if key != "vehicles"}
    for node in (x for x in order if x != data["depot"]):
        if applications.compute_route_cost([*routes[-1], node], **constraints) == math.inf:
            routes.append([])
        routes[-1].append(node)
    return routes


def improve_random_solutions(name, method, sequential, seed):
    """Return an instance, and pairs of a random solution and its improved version."""
    data, random = REFERENCES[name].generate_instance(seed, N), np.random.default_rng(seed)
    starts = [draw_solution(name, data, random) for _ in range(STARTS)]
    if name == "limited":
        data["vehicles"] = max(map(len, starts))
    problem = REFERENCES[name].create_problem(**data)
    search_starts = np.int32(
        [REFERENCES[name].create_problem(**data, warm_start=x).warm_start for x in starts]
    )
    results = np.asarray(compile_local_search(method, sequential)(problem, search_starts))
    return data, zip(starts, map(problem.user_form, results), strict=True)


@pytest.mark.slow
@for_both_implementations
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("qap", "2opt"),
        ("qap", "tabu"),
        ("sop", "3opt"),
        ("limited", "ruin"),
        ("knapsack", "repack"),
    ],
)
def test_local_search_keeps_feasibility_and_never_increases_the_cost(name, method, sequential):
    reference, gains = REFERENCES[name], []
    for seed in range(10):
        data, pairs = improve_random_solutions(name, method, sequential, seed)
        for pair in pairs:
            before, after = (reference.evaluate(solution, **data) for solution in pair)
            gains.append(reference.sign * (before - after))
    assert min(gains) >= -1e-9
    assert np.mean(np.array(gains) > 0) > 0.8


def swap_locations(locations, first, second):
    locations = list(locations)
    locations[first], locations[second] = locations[second], locations[first]
    return locations


@for_both_implementations
def test_the_qap_descent_ends_in_a_local_optimum(sequential):
    for seed in range(3):
        data, pairs = improve_random_solutions("qap", "2opt", sequential, seed)
        for _, result in pairs:
            others = (swap_locations(result, *pair) for pair in combinations(range(N), 2))
            min_cost = min(applications.compute_qap_cost(x, **data) for x in others)
            assert applications.compute_qap_cost(result, **data) <= min_cost


@pytest.mark.parametrize("symmetric", ["", "f", "d", "fd"])
def test_incremental_swap_gains_equal_recomputed_ones(symmetric):
    data, random = applications.generate_qap(0, 7, symmetric), np.random.default_rng(0)
    problem, locations = acojax.qap(**data), random.permutation(7)
    create_tables, apply_swap = (
        jax.jit(x, compiler_options=tours.FAST_COMPILATION)
        for x in (SwapTables.from_locations, SwapTables.apply_swap)
    )
    tables = create_tables(problem, np.int32(locations))
    for _ in range(15):
        gains, cost = np.asarray(tables.gains), applications.compute_qap_cost(locations, **data)
        assert tables.locations.tolist() == list(locations)
        for pair in permutations(range(7), 2):
            swapped_cost = applications.compute_qap_cost(swap_locations(locations, *pair), **data)
            assert gains[pair] == cost - swapped_cost
        pair = np.int32(random.permutation(7)[:2])
        tables, locations = apply_swap(tables, problem, *pair), swap_locations(locations, *pair)


def test_sop_permits_exactly_the_feasible_segment_swaps():
    @jax.jit
    def check_moves(problem, tour, indices, cases):
        def check_move(case):
            origin, heading, *cuts = case
            return problem.is_move_feasible(
                TourView(tour, indices, len(tour), origin, heading), Move(1, *cuts, 1, 1), True
            )

        return lax.map(check_move, cases)

    random = np.random.default_rng(0)
    cases = [(*x, *y) for x in product(range(N), (1, -1)) for y in permutations(range(1, N), 2)]
    for seed in range(3):
        data = applications.generate_sop(seed, N)
        tour = np.roll(np.int32(draw_solution("sop", data, random)), 4 * seed)
        indices = np.int32(np.argsort(tour))
        decisions = check_moves(acojax.sop(**data), tour, indices, np.int32(cases)).tolist()
        assert 0 < np.mean(decisions) < 1
        for (origin, heading, *cuts), is_permitted in zip(cases, decisions, strict=True):
            view, (low, high) = tour[(origin + heading * np.arange(N)) % N].tolist(), sorted(cuts)
            cycle = (view[low:high] + view[:low] + view[high:])[::heading]
            path = cycle[cycle.index(0) :] + cycle[: cycle.index(0)]
            is_feasible = applications.compute_sop_cost(path, **data) < math.inf
            # The edge from the last node to the first is fixed, so no move cuts it.
            if all({view[cut - 1], view[cut]} != {0, N - 1} for cut in (0, low, high)):
                assert is_permitted == is_feasible, (tour, origin, heading, cuts)


def test_the_closure_equals_reachability():
    random = np.random.default_rng(0)
    for n in (1, 7, 8, 9, 70):
        order = random.permutation(n)
        is_reachable = np.triu(random.random((n, n)) < 3 / n, 1)[np.ix_(order, order)]
        closure = compute_closure(is_reachable)
        for middle in range(n):
            is_reachable = is_reachable | np.outer(is_reachable[:, middle], is_reachable[middle])
        np.testing.assert_array_equal(closure, is_reachable)


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1, 1e7, 1e12])
def test_units_agree_with_exact_limit_checks_up_to_rounding(scale):
    random = np.random.default_rng(0)
    for digits, slack in product((0, 2, 15), (-1e-4, -1e-7, -1e-10, 0, 1e-7, 1e-4)):
        amounts = np.round(random.uniform(1, 100, 8), digits) * scale
        limit = amounts[:5].sum() * (1 + slack)
        units = Units.from_amounts(amounts, limit)
        amount_units = units.convert_amounts(amounts).tolist()
        limit_units = units.convert_limit(limit)
        for chosen in combinations(range(8), 5):
            load_fraction = sum(Fraction(amounts[x]) for x in chosen) / Fraction(limit)
            is_within_limit = sum(amount_units[x] for x in chosen) <= limit_units
            assert load_fraction <= 1 + 1e-15 if is_within_limit else load_fraction > 1


@pytest.mark.parametrize(
    ("amounts", "limit"), [([0.1, 0.2], 0.3), ([1 / 3] * 3, 1), ([0.07] * 100, 7), ([0, 0], 0)]
)
def test_units_accept_an_exact_fit_and_reject_an_excess(amounts, limit):
    units = Units.from_amounts(np.array(amounts), limit)
    assert units.convert_amounts(np.array(amounts)).sum() <= units.convert_limit(limit)
    assert (units.convert_amounts(np.array([limit + 1, 1e15])) > units.convert_limit(limit)).all()
