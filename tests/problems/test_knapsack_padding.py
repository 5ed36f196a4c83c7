import numpy as np
import pytest

import acojax
from tests.support.padding import assert_padding_changes_nothing, get_program_type


def make_knapsack(n, scale=1, **options):
    random = np.random.default_rng(n)
    weights = random.integers(1, 1000 * scale, (3, n))
    profits = weights.sum(axis=0) // 3 + random.integers(1, 500 * scale, n)
    return acojax.knapsack(profits, weights, weights.sum(axis=1) // 4, **options)


@pytest.mark.slow
def test_padding_changes_no_default_run_on_a_core_with_64_bits():
    problem = make_knapsack(200, scale=2**30, warm_start=[3, 199])
    assert problem.requires_x64
    assert_padding_changes_nothing(problem.recommended(patience=2), problem)


@pytest.mark.slow
def test_padding_changes_no_run_without_local_search():
    assert_padding_changes_nothing(acojax.elitist_ant_system(), make_knapsack(21))


@pytest.mark.parametrize("sizes", [(97, 100, 112), (200, 500)], ids=["small", "core"])
def test_nearby_sizes_share_a_program(sizes):
    problems = [make_knapsack(n, name=f"items{n}") for n in sizes]
    assert len({get_program_type(x.recommended(), x) for x in problems}) == 1
