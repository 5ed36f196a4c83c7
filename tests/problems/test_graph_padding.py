"""Padding of graph partitioning and the k-cardinality tree, and of their hybrids."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import acojax
from acojax.hybrids.auxiliary import auxiliary
from tests.support.padding import assert_padding_changes_nothing, get_program_type

slow = pytest.mark.slow
GRAPH = acojax.random_graph(50, 130)
EDGES, WEIGHTS = GRAPH[:, :2], GRAPH[:, 2]


@slow
@pytest.mark.parametrize("ants", [2, 5])
def test_padding_changes_no_multilevel_run(ants):
    problem = acojax.partition(EDGES, 3, edge_weights=WEIGHTS, vertex_weights=1 + np.arange(50) % 3)
    assert_padding_changes_nothing(problem.recommended(ants=ants), problem)


def test_padding_changes_no_64_bit_partition_with_a_warm_start():
    weights, warm_start = WEIGHTS * 2**30 + 1, np.arange(50) % 2
    problem = acojax.partition(EDGES, edge_weights=weights, warm_start=warm_start)
    assert_padding_changes_nothing(acojax.max_min_ant_system(ants=3, rho=0.5, patience=2), problem)


@slow
@pytest.mark.parametrize("size", [None, 13])
def test_padding_changes_no_auxiliary_run(size):
    small_component = [(100 + index, 101 + index, 15) for index in range(12)]
    problem = acojax.kct([*GRAPH, *small_component], 10)
    assert_padding_changes_nothing(auxiliary(problem.plain_colony(patience=2), size), problem)


@slow
def test_padding_changes_no_64_bit_tree_with_a_warm_start():
    edges = EDGES[:30]
    other = acojax.kct(edges, 4, WEIGHTS[30:60])
    warm_start = other.user_form(other.build_initial_solution())
    problem = acojax.kct(edges, 4, WEIGHTS[:30] * 2**30 + 1, warm_start=warm_start)
    assert_padding_changes_nothing(acojax.ant_colony_system(ants=3), problem)


@slow
def test_padded_search_resumes_from_its_checkpoint(tmp_path):
    problem, paths = acojax.kct(GRAPH, 20), [tmp_path / "resumed.npz", tmp_path / "complete.npz"]
    for path, iterations in (paths[0], 3), (paths[0], 8), (paths[1], 8):
        acojax.solve(problem, iterations=iterations, checkpoint=path)
    with np.load(paths[0]) as resumed, np.load(paths[1]) as complete:
        for name in set(complete) - {"seconds", "improvements"}:
            np.testing.assert_array_equal(resumed[name], complete[name], name)


@pytest.mark.parametrize(
    "problem",
    [acojax.partition(EDGES, edge_weights=WEIGHTS * 2**30 + 1), acojax.kct(GRAPH, 10)],
    ids=["partition", "kct"],
)
def test_pad_accepts_traced_leaves(problem):
    padded = jax.jit(type(problem).pad)(problem)
    jax.tree.map(np.testing.assert_array_equal, padded, replace(problem.pad(), name=padded.name))


def test_partitions_of_nearby_sizes_share_a_program():
    graphs = [acojax.random_graph(n, 3 * n, n) for n in range(113, 129)]
    problems = [acojax.partition(graph[:, :2], 4) for graph in graphs]
    assert len({get_program_type(x.recommended(), x) for x in problems}) == 1


def test_trees_of_nearby_sizes_share_a_program():
    problems = [acojax.kct(acojax.random_graph(4 * k + 10, 8 * k + 3, k), k) for k in range(16, 30)]
    assert len({get_program_type(x.recommended(), x) for x in problems}) == 1
