"""Checks of `Sampler.pad`. The unpadded program is the reference."""

import jax
import numpy as np

from acojax.backend.precision import use_precision
from acojax.runtime.run import KernelPolicy, select_sampler
from acojax.solver.colony_pool import ColonyPool


def build_sampler(algorithm, problem):
    with use_precision(problem):
        return select_sampler(algorithm, problem, "walk", False, KernelPolicy())


def get_program_type(algorithm, problem):
    """Return a value that is equal for the pairs that share their compiled programs."""
    leaves, structure = jax.tree.flatten(build_sampler(algorithm, problem).pad())
    return structure, *map(jax.typeof, leaves)


def compute_stored_state(sampler, problem, iteration_count):
    pool = ColonyPool(sampler, np.inf)
    try:
        pool.start(np.array([0, 7], np.uint32), 1, None, False)
        pool.iterate(iteration_count, sampler.algorithm)
        return sampler.algorithm.get_checkpoint_state(problem, pool.states[0])
    finally:
        pool.close()


def assert_padding_changes_nothing(algorithm, problem, iteration_count=30):
    """Compare solutions, costs, counters and pheromones after `iteration_count` iterations."""
    sampler = build_sampler(algorithm, problem)
    assert sampler.pad().problem.n > problem.n
    with use_precision(problem):
        expected = compute_stored_state(sampler, problem, iteration_count)
        actual = compute_stored_state(sampler.pad(), problem, iteration_count)
    # The last entry of the flat pheromones is a sink for unused writes.
    expected, actual = (jax.tree.leaves_with_path(x) for x in (expected, actual))
    for (path, x), (_, y) in zip(expected, actual, strict=True):
        name = jax.tree_util.keystr(path)
        x, y = (x[:-1], y[:-1]) if name.endswith("trails") else (x, y)
        tolerance = 1e-5 if x.dtype.kind == "f" else 0
        np.testing.assert_allclose(np.array(y, float), np.array(x, float), tolerance, err_msg=name)
