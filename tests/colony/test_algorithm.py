"""Colonies through `run`, `sweep`, `ask` and `tell`, and on a problem that is not the TSP."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from acojax.cli.registry import COLONIES
from acojax.sweeps import plan
from tests.support import tours
from tests.support.tables import assert_same_rows

DISTANCES = tours.generate_costs(7, seed=4)
SMALL_TSP = acojax.tsp(
    matrix=DISTANCES, optimum=tours.find_shortest_length(DISTANCES), warm_start=np.arange(7)
)
ANTS, ITERATIONS = 5, 12
T_MAX = ANTS * ITERATIONS


@cache
def get_tsp(seed=0):
    return acojax.tsp(matrix=tours.generate_costs(30, seed=seed))


def create_colony(rho=0.3, **options):
    return acojax.ant_system(rho, ants=ANTS, candidates=8, **options)


def run_colony(seed=0, rho=0.3, **options):
    return acojax.run(create_colony(rho), get_tsp(), seed, t_max=T_MAX, **options)


def sweep_colonies(**options):
    return acojax.sweep(
        [create_colony(0.3), create_colony(0.8)], get_tsp(), runs=3, t_max=T_MAX, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COLONIES if name != "rebuilding"])
def test_every_recipe_finds_the_optimum_and_stops(name):
    result = acojax.run(COLONIES[name](), SMALL_TSP, t_max=100_000)
    assert result.solved
    assert 0 < result.T < 100_000
    assert (
        result.cost
        == tours.compute_length(DISTANCES, result.best)
        == tours.find_shortest_length(DISTANCES)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "mapping"), [("auto", "auto"), ("step", "vmap")])
def test_sweep_row_equals_a_run(engine, mapping):
    rows = sweep_colonies(engine=engine, mapping=mapping)
    runs = [
        run_colony(acojax.run_key(0, x), rho, engine=engine) for rho in (0.3, 0.8) for x in range(3)
    ]
    assert rows["f_max"].tolist() == [x.f_max for x in runs]
    assert rows["T"].tolist() == [x.T for x in runs] == [T_MAX] * 6
    assert len(set(rows["f_max"])) > 2
    assert all(
        x.cost == tours.compute_length(tours.generate_costs(30), np.asarray(x.best)) for x in runs
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_ask_tell_and_solve_reproduce_a_run(seed):
    key, distances = acojax.run_key(seed, 0), tours.generate_costs(30)
    state = create_colony().init(get_tsp(), key)
    for _ in range(ITERATIONS):
        solutions = np.asarray(create_colony().ask(state))
        state = create_colony().tell(
            state, solutions, [-tours.compute_length(distances, x) for x in solutions]
        )
    solve_result, run_result = (
        acojax.solve(get_tsp(), create_colony(), iterations=ITERATIONS, seed=seed),
        run_colony(key),
    )
    np.testing.assert_array_equal(state.colony.best, run_result.best)
    np.testing.assert_array_equal(solve_result.solution, get_tsp().exact.to_order(run_result.best))


def test_iteration_that_would_exceed_t_max_does_not_run():
    for iterations in range(1, ITERATIONS):
        exact, longer = (
            acojax.run(create_colony(), get_tsp(), t_max=iterations * ANTS + x) for x in (0, 4)
        )
        assert (exact.cost, exact.T + 4) == (longer.cost, longer.T)


@pytest.mark.slow
def test_run_works_under_jit_and_vmap():
    seeds, rhos = np.arange(3), np.float32([0.1, 0.9])
    batch = jax.jit(jax.vmap(jax.vmap(run_colony, (0, None)), (None, 0)))(seeds, rhos).check()
    np.testing.assert_array_equal(
        batch.best, [[run_colony(x, rho).best for x in seeds] for rho in rhos]
    )


def test_new_values_and_a_new_instance_do_not_recompile(compilations):
    run_colony()
    acojax.solve(get_tsp(), create_colony(), iterations=1, engine="walk")
    compilations.clear()
    acojax.run(create_colony(0.7, alpha=2, beta=0.5), get_tsp(1), 9, t_max=17)
    acojax.solve(
        get_tsp(1),
        create_colony(0.7, alpha=2, beta=0.5),
        iterations=3,
        seed=9,
        colonies=2,
        engine="walk",
    )
    assert not compilations


@pytest.mark.slow
def test_sweep_resumes_from_its_directory_and_rejects_another_instance(tmp_path, monkeypatch):
    monkeypatch.setattr("acojax.sweeps.sweep.save_plots", lambda *_: None)
    rows = sweep_colonies(out=tmp_path, history=True)
    assert_same_rows(acojax.load(tmp_path), rows)
    with ThreadPoolExecutor(1) as closed_executor:
        pass
    assert_same_rows(sweep_colonies(out=tmp_path, history=True, executor=closed_executor), rows)
    with pytest.raises(ValueError, match=tmp_path.name):
        acojax.sweep(
            [create_colony(0.3), create_colony(0.8)],
            get_tsp(1),
            runs=3,
            t_max=T_MAX,
            history=True,
            out=tmp_path,
        )


def test_sweep_on_an_executor_gives_the_same_rows():
    with ThreadPoolExecutor(2) as pool:
        assert_same_rows(sweep_colonies(executor=pool), sweep_colonies())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "engine"),
    [(acojax.focused_colony(), "auto"), (acojax.max_min_ant_system(local_search="oropt"), "step")],
    ids=["focused", "mmas"],
)
def test_optimum_is_found_in_64_bit_mode(algorithm, engine):
    with jax.enable_x64():
        result = acojax.run(algorithm, SMALL_TSP, t_max=10_000, engine=engine)
    assert (result.cost, result.f_max.dtype) == (tours.find_shortest_length(DISTANCES), np.float32)


@pytest.mark.slow
def test_64_bit_mode_does_not_change_a_run():
    with jax.enable_x64():
        best_in_x64 = run_colony().best
    np.testing.assert_array_equal(best_in_x64, run_colony().best, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [acojax.max_min_ant_system(local_search="3opt"), acojax.hyper_cube(around="acs")],
    ids=lambda x: x.name,
)
def test_batched_program_lowers_for_cuda(algorithm):
    cells = plan.build_cells(algorithm, get_tsp(), "auto", is_batched=True)
    [group] = plan.build_plan(cells, 8, 0, 10, False, True).build_groups(acojax.placement("vmap"))
    for program in (group.bind_start().trace(), group.bind_chunk().trace()):
        text = program.lower(lowering_platforms=("cuda",)).as_text()
        assert "xla_cpu" not in text
        assert "custom_call" not in text


@pytest.mark.parametrize("call", [acojax.run, acojax.sweep, lambda a, p: acojax.solve(p, a)])
def test_mismatched_algorithm_and_problem_types_are_rejected(call):
    with pytest.raises(TypeError, match=r"acojax\.tsp"):
        call(create_colony(), acojax.onemax(10))
    with pytest.raises(TypeError, match="needs a colony"):
        call(acojax.mmas(0.1), get_tsp())


@acojax.pytree
class Knapsack(acojax.ConstructionProblem):
    """One row of components. An ant adds items until none fits; the cost is the profit lost."""

    profits: jax.Array
    sizes: jax.Array
    capacity: float
    n: int = acojax.static()

    name = "knapsack"

    @property
    def shape(self):
        return 1, self.n

    def begin(self, uniform):
        return jnp.zeros(self.n, jnp.int32)

    def row(self, partial):
        return jnp.int32(0)

    def allowed(self, partial):
        return (partial == 0) & (self.sizes <= self.capacity - (partial * self.sizes).sum())

    def is_complete(self, partial):
        return True

    def extend(self, partial, column):
        return partial.at[column].set(1)

    def finish(self, partial):
        return partial

    def components(self, solution):
        return jnp.zeros_like(solution), jnp.where(solution, jnp.arange(self.n), -1)

    def cost(self, solution):
        return ((1 - solution) * self.profits).sum()


PROFITS, SIZES = np.float32(np.random.default_rng(0).integers(1, 50, (2, 10)))
KNAPSACK = Knapsack(PROFITS, SIZES, 100.0, 10)


@pytest.mark.slow
def test_user_defined_problem_is_solved():
    packings = np.array(list(product((0, 1), repeat=10)))
    optimum = ((1 - packings) @ PROFITS)[packings @ SIZES <= 100].min()
    solve_result = acojax.solve(KNAPSACK, iterations=200)
    run_result = acojax.run(acojax.ant_colony_system(q0=0.3), KNAPSACK, t_max=3000)
    assert solve_result.cost == run_result.cost == (1 - solve_result.solution) @ PROFITS == optimum
    assert solve_result.solution @ SIZES <= 100


def test_ants_stop_at_capacity_and_padding_gets_no_deposit():
    algorithm = acojax.ant_system(0.25, ants=8, candidates=None)
    state = algorithm.init(KNAPSACK, 0)
    packings, initial_cost = np.asarray(algorithm.ask(state)), float(state.colony.best_so_far.costs)
    remaining_capacity, costs = 100 - packings @ SIZES, (1 - packings) @ PROFITS
    assert (remaining_capacity >= 0).all()
    assert (remaining_capacity < np.where(packings, np.inf, SIZES).min(axis=1)).all()
    [pheromones] = algorithm.tell(state, packings, -costs).colony.trails.levels
    np.testing.assert_allclose(
        pheromones, 0.75 + 0.25 * (initial_cost / costs) @ packings, rtol=1e-5
    )
