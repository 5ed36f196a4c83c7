"""The k-cardinality tree problem, compared with enumeration and reference implementations."""

from functools import partial
from itertools import combinations

import jax
import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import chisquare

import acojax
from acojax.hybrids.auxiliary import auxiliary
from acojax.problems.kct.instance import grid_graph, random_graph
from acojax.problems.kct.local_search import swap_leaves
from acojax.problems.kct.problem import kct
from acojax.problems.kct.subtree import find_lightest_subtree

extract_subtree = jax.jit(find_lightest_subtree, static_argnums=2)


def create_random_tree(size, rng):
    """Return the edges and weights of a path-like, binary or star-like tree, parents first."""
    children, max_distance = np.arange(1, size + 1), rng.choice([1, 2, 4, size])
    parents = [
        children - 1 - rng.integers(0, np.minimum(children, max_distance)),
        (children - 1) // 2,
    ]
    pairs = np.column_stack([parents[int(rng.random() < 0.2)], children])
    return rng.permuted(pairs, axis=1), rng.integers(-20, 100, size)


def solve_by_enumeration(pairs, weights, k):
    def is_tree(edges):
        vertices = set(pairs[edges[0]])
        for _ in edges:
            vertices = vertices.union(*(pairs[x] for x in edges if vertices & {*pairs[x]}))
        return len(vertices) == k + 1

    pairs = np.asarray(pairs).tolist()
    subsets = sorted(combinations(range(len(pairs)), k), key=lambda x: sum(weights[i] for i in x))
    return sum(weights[i] for i in next(filter(is_tree, subsets)))


def solve_by_merging(pairs, weights, k):
    """Run Blum and Blesa's dynamic program, which merges the tables of a vertex's children."""
    tables = np.full((len(pairs) + 1, k + 1), np.inf)
    tables[:, 0] = 0
    for (parent, child), weight in zip(np.sort(pairs)[::-1], weights[::-1], strict=True):
        old_table = tables[parent].copy()
        for i in np.flatnonzero(np.isfinite(tables[child, :k])):
            merged_weights = old_table[: k - i] + weight + tables[child, i]
            tables[parent, i + 1 :] = np.minimum(tables[parent, i + 1 :], merged_weights)
    return tables[:, k].min()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "k", "solve_reference"),
    [
        (11, 1, solve_by_enumeration),
        (11, 4, solve_by_enumeration),
        (11, 10, solve_by_enumeration),
        (100, 15, solve_by_merging),
        (100, 85, solve_by_merging),
    ],
)
def test_dynamic_program_finds_the_lightest_subtree(size, k, solve_reference):
    rng = np.random.default_rng(k)
    for trial in range(45):
        pairs, weights = create_random_tree(size, rng)
        problem = kct(pairs, k, weights)
        edge_count = size if trial % 3 else rng.integers(k, size)  # The rest is padding.
        tree = np.where(np.arange(size) < edge_count, np.argsort(problem.original_edges), -1)
        solution = extract_subtree(problem.graph, tree.astype(np.int32), k)
        expected = solve_reference(pairs[:edge_count], weights[:edge_count], k)
        assert problem.exact_cost(np.asarray(solution)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 25])
def test_leaf_swaps_end_in_a_local_optimum_no_heavier_than_the_spanning_tree(k):
    rng, search = np.random.default_rng(k), jax.jit(partial(swap_leaves, k=k))
    for seed in range(15):
        pairs, weights = random_graph(100, 250, seed)[:, :2], 1 + rng.permutation(250)
        problem, other = kct(pairs, k, weights), kct(pairs, k, rng.random(250))
        start = other.user_form(other.build_initial_solution())
        solution = search(problem.graph, problem.to_search_form(start).astype(np.int32))
        tree = problem.user_form(np.asarray(solution))
        is_induced = np.isin(pairs, pairs[start]).all(axis=1)
        induced = coo_array((weights[is_induced], tuple(pairs[is_induced].T)), (100, 100))
        assert problem.exact.cost(tree) <= minimum_spanning_tree(induced).sum()
        is_leaf = np.bincount(pairs[tree].ravel()) == 1
        leaf_edge = max((x for x in tree if is_leaf[pairs[x]].any()), key=weights.__getitem__)
        is_frontier = np.isin(pairs, pairs[tree[tree != leaf_edge]]).sum(axis=1) == 1
        assert k == 1 or weights[leaf_edge] == weights[is_frontier].min()


def test_prim_ants_select_edges_in_proportion_to_their_choice_weights():
    problem = kct([(0, 1, 1), (0, 2, 2), (0, 3, 4), (0, 4, 9)], 1)
    colony = problem.plain_colony(ants=20_000, beta=1, local_search=None)
    edges = np.asarray(colony.ask(colony.init(problem, 0)))[:, 0]
    # An ant starts at either end of a proportionally drawn edge, and at vertex 0 it draws again.
    heuristic_values = problem.heuristic_values.astype(float)
    probabilities = heuristic_values / heuristic_values.sum()
    assert chisquare(np.bincount(edges), 20_000 * probabilities).pvalue > 1e-3


def create_irregular_graph(seed):
    """Return a graph with a loop, a parallel edge, and extra components of 1 and 4 edges."""
    rng = np.random.default_rng(seed)
    grid = grid_graph(3, 3)[:, :2]
    pairs = np.array([*grid, (4, 4), grid[3, ::-1], (20, 21), *[(30, 31 + x) for x in range(4)]])
    weights = rng.integers(-8, 40, len(pairs)) / 4
    weights[[12, 14]] = -50
    return pairs, weights


@pytest.mark.slow
@pytest.mark.parametrize("is_x64", [False, True])
def test_solve_finds_the_optimum_of_irregular_graphs(is_x64):
    for seed in range(12):
        pairs, weights = create_irregular_graph(seed)
        problem = kct(pairs, 4, weights)
        with jax.enable_x64(is_x64):
            result = acojax.solve(problem, iterations=30, seed=seed)
        assert result.cost == problem.exact.cost(result.solution)
        assert result.cost == solve_by_enumeration(pairs, weights, 4)
        assert (np.diff(result.solution) > 0).all()


def test_warm_start_may_use_the_heavier_of_parallel_edges():
    problem = kct([(0, 1, 5), (1, 0, 2), (1, 2, 1)], 2, warm_start=[0, 2])
    assert problem.user_form(problem.warm_start).tolist() == [1, 2]


def test_solve_returns_immediately_if_all_components_are_too_small():
    problem = kct([(0, 1, 5), (1, 2, 2), (3, 4, 1)], 3)
    result = acojax.solve(problem)
    assert "largest connected component of the graph has 3" in problem.obstacle
    assert (result.feasible, result.solution, result.iterations) == (False, None, 0)


@pytest.mark.slow
def test_auxiliary_beats_the_plain_colony_and_matches_it_if_size_is_k():
    problem = kct(grid_graph(20, 20), 80)
    colony, solve = problem.plain_colony(), partial(acojax.solve, problem, iterations=15)
    baseline, size_k, hybrid = solve(colony), solve(auxiliary(colony, 80)), solve()
    assert (baseline.solution == size_k.solution).all()
    assert hybrid.cost < baseline.cost < problem.exact_cost(problem.build_initial_solution())


@pytest.mark.slow
def test_sequential_and_vectorised_construction_give_the_same_solutions():
    problem = kct(grid_graph(4, 4), 6)
    hybrid = problem.recommended().resolve_defaults(problem)
    state = hybrid.init(problem, 0)
    build = jax.jit(hybrid.build, static_argnums=2)
    ants = build(problem, state.colony._replace(t=state.colony.t.add(-5)), False)[1]
    assert (ants.solutions == hybrid.ask(state)).all()


def test_generic_colony_builds_feasible_trees_in_small_components():
    pairs, weights = create_irregular_graph(0)
    problem, hybrid = kct(pairs, 4, weights), auxiliary(acojax.ant_colony_system(ants=100, q0=0))
    trees = [problem.user_form(x) for x in np.asarray(hybrid.ask(hybrid.init(problem, 0)))]
    assert not any(map(problem.exact.violation, trees))
    assert {x[0] == 15 for x in trees} == {True, False}  # Both components with k edges are used.


def test_invalid_auxiliary_sizes_are_rejected():
    problem = kct(grid_graph(4, 4), 6)
    with pytest.raises(ValueError, match=r"size, the edges in an ant's tree, must be .* from 6"):
        acojax.solve(problem, auxiliary(problem.plain_colony(), 5))
    path = np.arange(100_000)
    with pytest.raises(ValueError, match="size=100,000 is too far from k=50,000"):
        kct(np.column_stack([path, path + 1, path]), 50_000).auxiliary_space(100_000)


@pytest.mark.slow
def test_large_weight_offset_does_not_change_the_best_tree():
    graph = acojax.grid_graph(12, 12)
    problem, shifted = (acojax.kct(graph[:, :2], 20, graph[:, 2] + x) for x in (0, 10**9))
    cost = acojax.solve(problem, iterations=300).cost
    assert acojax.solve(shifted, iterations=300).cost == cost + 20 * 10**9
    table = acojax.sweep(shifted.recommended(), shifted, runs=1, t_max=5)
    assert table["cost"] == pytest.approx(2e10)
