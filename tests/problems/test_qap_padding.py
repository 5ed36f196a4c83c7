import jax
import numpy as np
import pytest

import acojax
from tests.support.applications import generate_qap
from tests.support.padding import assert_padding_changes_nothing, get_program_type


def test_padding_changes_no_default_run():
    problem = acojax.qap(**generate_qap(0, 13, symmetric="d"))
    assert_padding_changes_nothing(problem.recommended(patience=2), problem)


@pytest.mark.slow
def test_padding_changes_no_descent_with_64_bits():
    flows, distances = generate_qap(0, 10).values()
    problem = acojax.qap(flows * 2**20 + 1, distances, warm_start=np.arange(10))
    assert problem.requires_x64
    assert_padding_changes_nothing(acojax.ant_colony_system(local_search="2opt"), problem)


@pytest.mark.slow
def test_padding_changes_no_run_with_missing_arcs():
    flows, distances = generate_qap(0, 33).values()
    problem = acojax.qap(np.maximum(flows - 30, 0), np.where(distances > -20, distances, np.inf))
    assert_padding_changes_nothing(acojax.hyper_cube(rho=0.5), problem)


def test_nearby_sizes_share_a_program():
    problems = [acojax.qap(**generate_qap(n, n), name=f"facilities{n}") for n in range(29, 33)]
    assert len({get_program_type(x.recommended(), x) for x in problems}) == 1


def test_traced_tables_are_padded_like_host_tables():
    flows, distances = generate_qap(0, 5).values()
    problem = acojax.qap(flows * 2**30 + 1, distances, warm_start=np.arange(5))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(type(problem).pad)(problem), problem.pad())
