"""A user-defined problem with every colony, in batches, and with extreme costs."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from acojax.cli.registry import COLONIES
from acojax.colony import (
    AllAnts,
    Alternating,
    BestSoFar,
    ByConvergence,
    Elite,
    IterationBest,
    Ranked,
    Update,
    stepwise,
)
from acojax.sweeps import plan
from tests.support import bit_oracles, tours
from tests.support.custom_problems import (
    ORDERS,
    N,
    Seating,
    compute_seating_cost,
    create_seating,
    find_minimum_cost,
)

ANTS, T_MAX = 8, 40
CLASSIC = [name for name in COLONIES if name not in ("focused", "rebuilding")]
PRICES = create_seating().prices
NON_FINITE_PRICES = np.where(np.eye(N), np.nan, np.where(np.eye(N, k=1), np.inf, PRICES))
OPTIMUM = find_minimum_cost(create_seating())
COSTS = {
    "positive": PRICES,
    "down to zero": PRICES - OPTIMUM * (np.arange(N) == 0)[:, None],
    "all zero": 0 * PRICES,
    "negative": PRICES - 1000,
    "of both signs": PRICES - OPTIMUM // N - 5,
    "tiny": PRICES * 2.0**-100,
    "huge": PRICES * 2.0**100,
    "with NaN and inf": NON_FINITE_PRICES,
}
START = jax.jit(acojax.Colony.start, compiler_options=tours.FAST_COMPILATION)
BLOCKED = create_seating(suits=np.tile(np.arange(N) > 0, (N, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIC)
def test_every_recipe_finds_the_optimum_for_any_sign_and_scale(name):
    colony = COLONIES[name](ants=ANTS, alpha=0.3, beta=0, **{"q0": 0.2} if "acs" in name else {})
    for label, prices in COSTS.items():
        problem = create_seating(
            prices=prices, optimum=(best := find_minimum_cost(create_seating(prices=prices)))
        )
        result = acojax.run(colony, problem, t_max=50_000)
        assert result.solved, label
        assert result.cost == compute_seating_cost(problem, result.best.tolist()) == best, label
    result = acojax.run(colony, BLOCKED, t_max=T_MAX)
    assert (result.cost, result.solved, result.T) == (math.inf, False, T_MAX)


@pytest.mark.slow
@pytest.mark.parametrize("label", COSTS)
def test_solve_finds_the_optimum_for_any_sign_and_scale(label):
    result = acojax.solve(problem := create_seating(prices=COSTS[label]), iterations=200)
    assert result.feasible
    assert (
        result.cost == compute_seating_cost(problem, result.solution) == find_minimum_cost(problem)
    )


@pytest.mark.parametrize("iterations", [0, 20])
def test_solve_has_no_solution_if_all_ants_reach_dead_ends(iterations):
    result = acojax.solve(BLOCKED, iterations=iterations)
    assert (result.feasible, result.cost, result.solution) == (False, math.inf, None)


@pytest.mark.parametrize("name", ["focused", "rebuilding"])
def test_problem_specific_colony_rejects_other_problems(name):
    with pytest.raises(ValueError, match="not on Seating"):
        acojax.solve(create_seating(), COLONIES[name]())


def run_colony(problem, seed=0, rho=0.3, **options):
    return acojax.run(acojax.ant_system(rho, ants=ANTS), problem, seed, t_max=T_MAX, **options)


@pytest.mark.slow
def test_run_works_under_vmap_over_instances_and_seeds():
    problems, seeds = [create_seating(seed) for seed in range(4)], np.arange(4)
    batch = jax.vmap(run_colony)(jax.tree.map(lambda *x: np.stack(x), *problems), seeds).check()
    np.testing.assert_array_equal(batch.best, [x.best for x in map(run_colony, problems, seeds)])
    assert batch.cost.tolist() == list(map(compute_seating_cost, problems, batch.best.tolist()))


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["auto", "vmap"])
def test_sweep_row_equals_a_run(mapping):
    colonies = [acojax.ant_system(rho, ants=ANTS) for rho in (0.3, 0.8)]
    rows = acojax.sweep(colonies, create_seating(), runs=5, t_max=T_MAX, mapping=mapping)
    runs = [
        run_colony(create_seating(), acojax.run_key(0, x), rho)
        for rho in (0.3, 0.8)
        for x in range(5)
    ]
    assert rows["f_max"].tolist() == [x.f_max for x in runs]
    assert len(set(rows["f_max"])) > 1


def test_64_bit_mode_does_not_change_a_run():
    with jax.enable_x64():
        run_result, solve_result = (
            run_colony(create_seating()),
            acojax.solve(create_seating(), iterations=200),
        )
    np.testing.assert_array_equal(run_result.best, run_colony(create_seating()).best, strict=True)
    assert solve_result.cost == OPTIMUM


def test_new_data_does_not_recompile(compilations):
    run_colony(create_seating())
    acojax.solve(create_seating(), iterations=1)
    compilations.clear()
    run_colony(create_seating(1, optimum=3), 5, 0.9)
    acojax.solve(create_seating(2, optimum=3), iterations=3, seed=1)
    assert not compilations


@pytest.mark.parametrize(
    "problem",
    [create_seating(), acojax.subset(lambda x: jnp.sin(x @ jnp.arange(6.0)), 6, size=3)],
    ids=["user-defined", "subset"],
)
def test_batched_program_lowers_for_cuda(problem):
    cells = plan.build_cells(problem.recommended(), problem, "auto", is_batched=True)
    [group] = plan.build_plan(cells, 8, 0, 10, False, True).build_groups(acojax.placement("vmap"))
    text = group.bind_chunk().trace().lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu" not in text
    assert "custom_call" not in text


def test_run_can_be_exported_for_cuda():
    program = jax.jit(jax.vmap(lambda seed: run_colony(create_seating(), seed, engine="step").cost))
    exported = jax.export.export(program, platforms=["cuda"])(np.arange(4))
    assert "xla_cpu" not in exported.mlir_module()


@acojax.pytree
class ScatterCost(Seating):
    def cost(self, solution):
        guests = jnp.zeros(N, int).at[solution].set(jnp.arange(N))
        return self.prices[guests, jnp.arange(N)].sum()


def test_scalar_write_is_fusible_and_scatter_falls_back():
    fusible, scattering = create_seating(), create_seating(problem_class=ScatterCost)
    assert [x.recommended().get_samplers(x)[0].is_fusible for x in (fusible, scattering)] == [
        True,
        False,
    ]
    np.testing.assert_array_equal(run_colony(scattering).best, run_colony(fusible).best)


@acojax.pytree
class Maximising(Seating):
    """Its cost is a negated profit."""

    minimises = False


def test_maximisation_problem_reports_profits():
    problem = create_seating(problem_class=Maximising, prices=-PRICES, optimum=1e30)
    result = acojax.solve(problem, iterations=200)
    assert result.cost == result.history["cost"][-1] == -find_minimum_cost(problem) > 0
    stopped = acojax.solve(replace(problem, optimum=np.float32(result.cost)), iterations=10**6)
    assert (stopped.cost, stopped.iterations < 10**6) == (result.cost, True)


TRANSITION_HEURISTIC = np.float32(np.random.default_rng(5).uniform(0.2, 3, (N, N)))


@acojax.pytree
class DynamicHeuristic(Seating):
    """The heuristic also depends on the previous guest's seat."""

    def dynamic_heuristic(self, partial):
        return jnp.asarray(TRANSITION_HEURISTIC)[jnp.maximum(partial[self.row(partial) - 1], 0)]


@acojax.pytree
class CandidateLists(DynamicHeuristic):
    has_candidates = True


def compute_probability(problem, order, pheromones, alpha, beta, candidates):
    probability = 1
    for guest, seat in enumerate(order):
        weights = pheromones[guest] ** alpha * problem.appeal[guest] ** beta
        if isinstance(problem, DynamicHeuristic):
            weights = weights * TRANSITION_HEURISTIC[order[guest - 1] if guest else 0] ** beta
        allowed = [x for x in order[guest:] if problem.suits[guest, x]]
        allowed_candidates = [
            x for x in allowed if x in np.argsort(-problem.appeal[guest])[:candidates]
        ]
        if allowed_candidates:
            probability *= (
                (seat in allowed_candidates) * weights[seat] / weights[allowed_candidates].sum()
            )
        else:
            probability *= seat == max(allowed, key=lambda x: weights[x], default=None)
    return probability


@pytest.mark.slow
@pytest.mark.parametrize("sequential", [True, False], ids=["walk", "step"])
@pytest.mark.parametrize(
    ("problem_class", "candidates"), [(Seating, N), (DynamicHeuristic, N), (CandidateLists, 2)]
)
def test_solution_and_dead_end_frequencies_match_their_probabilities(
    problem_class, candidates, sequential
):
    def build(colony, problem, state, sequential):
        return colony.build(problem, state, sequential)[1].solutions

    problem, pheromones = (
        create_seating(problem_class=problem_class),
        np.random.default_rng(1).uniform(0.3, 2, (N, N)),
    )
    colony = acojax.ant_system(ants=30_000, alpha=1.7, beta=0.6, candidates=candidates)
    state = START(colony := colony.resolve_defaults(problem), problem, np.uint32([0, 1]))
    state = state._replace(trails=replace(state.trails, flat=np.float32(np.append(pheromones, 1))))
    solutions = tours.compile_implementation(build, sequential)(colony, problem, state).tolist()
    indices = {order: index for index, order in enumerate(ORDERS)}
    probabilities = [
        compute_probability(problem, x, pheromones, 1.7, 0.6, candidates) for x in ORDERS
    ]
    assert 0.05 < sum(probabilities) < 0.95
    outcomes = [indices.get(tuple(x), len(ORDERS)) for x in solutions]
    bit_oracles.assert_frequencies(outcomes, np.array([*probabilities, 1 - sum(probabilities)]))


SELECTIONS = (
    *(AllAnts(), IterationBest(), BestSoFar(), Elite(None)),
    *(Ranked(6), Alternating(((0, 2),)), ByConvergence(0.001, 0.999)),
)


@pytest.mark.slow
@pytest.mark.parametrize("normalised", [False, True])
def test_dead_ends_and_infeasible_ants_never_deposit(normalised):
    update = Update(0.5, SELECTIONS, normalised=normalised)
    colony, feasible = stepwise("all", update, ants=4), [2, 3, 4, 0, 1]
    state = colony.init(BLOCKED, 0)
    [dead_end, *_] = np.asarray(colony.ask(state))
    assert BLOCKED.is_dead_end(dead_end)
    ants, scores = [dead_end, ORDERS[0], ORDERS[1], dead_end], [5, np.nan, -np.inf, np.inf]
    for iteration in (1, 2):
        state = colony.tell(state, ants, scores)
        np.testing.assert_array_equal(state.colony.trails.levels, np.full((N, N), 0.5**iteration))
        assert state.colony.score == -np.inf
    for iteration in (3, 4):
        state = colony.tell(state, [*ants[:3], feasible], [*scores[:3], -7])
        pheromones, is_component = (
            np.asarray(state.colony.trails.levels),
            np.eye(N, dtype=bool)[feasible],
        )
        assert (pheromones[~is_component] == 0.5**iteration).all()
        assert (pheromones[is_component] > 0.5).all()
        assert (state.colony.score, state.colony.best.tolist()) == (-7, feasible)


def test_only_complete_solutions_get_the_acs_local_update():
    colony = acojax.ant_colony_system(ants=12, q0=0, xi=0.25).resolve_defaults(
        problem := create_seating()
    )

    @jax.jit
    def build(problem):
        state = colony.start(problem, jnp.uint32([0, 1]))
        state, ants = colony.build(
            problem, state._replace(trails=state.trails.map(jnp.ones_like)), False
        )
        return state.trails.levels, ants

    pheromones, ants = build(problem)
    assert ants.costs.tolist() == [
        compute_seating_cost(problem, x) for x in ants.solutions.tolist()
    ]
    complete = np.asarray(ants.solutions)[np.isfinite(ants.costs)]
    assert 0 < len(complete) < 12
    usage_counts = np.eye(N)[complete].sum(axis=0)
    np.testing.assert_allclose(pheromones, 1 / N + (1 - 1 / N) * 0.75**usage_counts, rtol=1e-5)


@pytest.mark.parametrize("costs", [[3, 9], [0, 9], [-9, -3], [-3, 0], [-3, 9], [-1, 1]], ids=str)
@pytest.mark.parametrize("initial_costs", ["positive", "all zero", "negative"])
def test_better_ant_deposits_at_least_as_much_for_any_signs(initial_costs, costs):
    colony = acojax.ant_system(0.5, ants=2)
    state = colony.init(create_seating(prices=COSTS[initial_costs], suits=np.ones((N, N), bool)), 0)
    ants = np.array([np.arange(N), np.roll(range(N), 1)])
    pheromones = colony.tell(state, ants, -np.array(costs)).colony.trails.levels
    better, worse = np.asarray(pheromones)[0, ants[:, 0]]
    assert math.inf > better >= worse >= 0.5


@acojax.pytree
class ConstantLocalSearch(Seating):
    def improve(self, solution, search):
        return jnp.array([4, 3, 2, 1, 0])


def test_dead_end_gets_no_local_search():
    blocked = create_seating(problem_class=ConstantLocalSearch, suits=BLOCKED.suits)
    colony = acojax.ant_system(ants=ANTS, local_search="own")
    assert acojax.run(colony, blocked, t_max=T_MAX).cost == math.inf
