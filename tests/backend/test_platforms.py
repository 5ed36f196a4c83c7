"""The CPU and the GPU implementations of one operation agree."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import acojax
from acojax.backend import devices, reductions
from acojax.backend.primitives import any_in_batch


@pytest.mark.parametrize(
    "implementation",
    [reductions._find_maximum_in_two_passes, reductions._find_maximum_in_one_reduction],
)
@pytest.mark.parametrize(("dtype", "lowest"), [(np.int32, -(2**31)), (np.float32, -np.inf)])
@pytest.mark.parametrize("length", [77, 2100])
def test_both_implementations_find_the_first_maximum(implementation, dtype, lowest, length):
    rows = np.random.default_rng(0).integers(-length // 2, -5, (20, length)).astype(dtype)
    rows[0] = lowest
    indices, maxima = jax.jit(jax.vmap(implementation))(rows)
    assert np.array_equal(indices, rows.argmax(axis=1))
    assert np.array_equal(maxima, rows.max(axis=1))


def test_a_loop_continues_while_any_batch_element_needs_it():
    def count_iterations(needed):
        return lax.while_loop(lambda done: any_in_batch(done < needed), lambda x: x + 1, 0)

    assert count_iterations(3) == 3
    assert (jax.vmap(jax.vmap(count_iterations))(jnp.array([[1, 5], [0, 2]])) == 5).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"q0": 0.5}, {"trails": "candidates"}])
def test_deferred_scans_build_the_same_tours(options):
    problem = acojax.tsp(np.random.default_rng(0).random((40, 2)), fixed_edges=[(3, 17), (17, 5)])
    colony = acojax.ant_system(ants=30, candidates=3, **options).resolve_defaults(problem)
    state = jax.jit(type(colony).start)(colony, problem, acojax.run_key(0, 0))
    build = jax.jit(type(colony).build, static_argnums=3)
    sequential_tours, batched_tours = (
        build(colony, problem, state, x)[1].solutions for x in (True, False)
    )
    assert np.array_equal(sequential_tours, batched_tours)


def test_the_single_thread_client_changes_no_device_or_environment_variable():
    before = dict(os.environ)
    result = acojax.run(acojax.mmas(jnp.float32(0.1)), acojax.onemax(20), seed=jax.random.key(1))
    assert result.best.devices() == jnp.zeros(1).devices() != {devices.get_single_thread_device()}
    assert os.environ == before


@pytest.mark.slow
@pytest.mark.parametrize("sequential", [True, False])
@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize(("count", "everywhere"), [(4, True), (4, False), (12, True)])
def test_a_table_updated_along_a_tour_equals_the_recomputed_table(
    count, everywhere, directed, sequential
):
    random = np.random.default_rng(0)
    matrix = random.random((12, 12))
    problem = acojax.tsp(matrix=matrix if directed else matrix + matrix.T)
    tour = jnp.asarray(random.permutation(12), jnp.int32)

    def compute_entry(row, level, log_heuristic):
        return row + level * log_heuristic

    def compute_table(trails):
        return compute_entry(
            jnp.arange(12)[:, None], trails.candidate_pheromones, trails.log_heuristic
        )

    @jax.jit
    def compute_tables(problem):
        before = acojax.colony.Trails.create_uniform(problem, count, everywhere, 1.0)
        after = before.along(problem, tour, lambda x: 2 * x, sequential)
        table = jnp.pad(compute_table(before), ((0, 1), (0, 0)))
        arguments = problem, tour, lambda x: 2 * x, table, compute_entry, sequential
        trails, table = before.update_with_table(*arguments)
        return compute_table(before), compute_table(after), compute_table(trails), table[:-1]

    old, new, recomputed, updated = compute_tables(problem)
    assert np.array_equal(recomputed, new)
    assert np.array_equal(updated, new)
    assert not np.array_equal(old, new)
