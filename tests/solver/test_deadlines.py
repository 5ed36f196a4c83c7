"""The deadline holds while a slow step is blocked, and the solution is then valid."""

import threading
import time
from argparse import Namespace

import numpy as np
import pytest

import acojax
from acojax.cli import main, solve
from acojax.cli.registry import PROBLEM_TYPES
from acojax.problems.base import call_with_draft_subscriber
from acojax.problems.partition import problem as partition_factory
from acojax.problems.tsp import distances, initial_tour
from acojax.problems.tsp.problem import TSP
from acojax.runtime import chunking
from acojax.solver.colony_pool import ColonyPool
from acojax.solver.solve import solve_without_search
from acojax.storage import read_arrays
from tests.support import applications, tours

CITIES = np.arange(24).reshape(12, 2) ** 2 % 37


@pytest.fixture
def block_step(monkeypatch):
    """Make `owner.name` block until the test ends. The deadline passes when it is called."""
    release, is_blocked = threading.Event(), threading.Event()

    def wait_for_release(*_):
        is_blocked.set()
        assert release.wait(60)
        raise RuntimeError("The result of an abandoned step must be ignored.")

    def check_deadline(time_limit):
        if is_blocked.is_set() and time_limit < np.inf:
            raise chunking.DeadlineExceeded

    monkeypatch.setattr(chunking, "check_deadline", check_deadline)
    monkeypatch.setattr(initial_tour, "_MAX_FAST_COORDINATES", 10)
    yield lambda owner, name: monkeypatch.setattr(owner, name, wait_for_release)
    release.set()


def load_problem(*arguments):
    namespace = Namespace(start_time=time.monotonic())
    flags = main.build_parser().parse_args(["solve", "--seconds=999", *arguments], namespace)
    return solve.load_problem(flags, PROBLEM_TYPES[flags.problem or "tsp"], lambda _: 1e18)


def test_the_command_abandons_preprocessing(block_step):
    block_step(distances, "find_nearest_cities")
    draft, result = load_problem("--random=40", "--start=3", "--end=7")
    table = tours.compute_distances(draft.exact.coordinates)
    assert result.cost == pytest.approx(tours.compute_length(table, result.solution, True, 3, 7))


@pytest.mark.slow
def test_abandoned_preprocessing_returns_the_checkpoints_solution(block_step, tmp_path):
    problem, no_result = load_problem("--random=12")
    problem = acojax.tsp(problem.exact.coordinates)  # Its default name reuses compiled code.
    expected = acojax.solve(problem, iterations=2, checkpoint=(path := tmp_path / "c.npz"))
    stored_bytes = path.read_bytes()
    block_step(distances, "find_nearest_cities")
    _, result = load_problem("--random=12", f"--checkpoint={path}")
    assert (no_result, result.cost, path.read_bytes()) == (None, expected.cost, stored_bytes)


def test_solve_abandons_the_greedy_tour_and_does_not_store_the_fallback(block_step, tmp_path):
    block_step(TSP, "build_initial_solution")
    result = acojax.solve(acojax.tsp(CITIES), seconds=999, checkpoint=tmp_path / "c.npz")
    assert result.cost == pytest.approx(
        tours.compute_length(tours.compute_distances(CITIES), result.solution)
    )
    assert "best" not in read_arrays(tmp_path / "c.npz")


def test_solve_abandons_merging_and_keeps_the_colonies_best(block_step, monkeypatch):
    problem, iterate = acojax.tsp(CITIES), ColonyPool.iterate
    greedy_cost, colony_costs = problem.exact_cost(problem.build_initial_solution()), []

    def iterate_once(self, _, algorithm):
        if int(self.states[0].iteration):
            raise chunking.DeadlineExceeded
        iterate(self, 1, algorithm)
        colony_costs.append(
            problem.exact_cost(problem.trim_solution(np.asarray(self.states[0].best)))
        )
        block_step(TSP, "merge_solutions")

    monkeypatch.setattr(ColonyPool, "iterate", iterate_once)
    result = acojax.solve(problem, seconds=999, colonies=1)
    assert greedy_cost > result.cost == colony_costs[0]
    assert result.cost == pytest.approx(
        tours.compute_length(tours.compute_distances(CITIES), result.solution)
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_fallback_tour_keeps_fixed_edges_and_ends(seed):
    random = np.random.default_rng(seed)
    n, is_open, is_directed = int(random.integers(3, 9)), seed % 2 == 1, seed % 4 > 1
    points, order = tours.generate_points(n, seed), random.permutation(n)
    edges = np.column_stack([order, np.roll(order, -1)])[: n - is_open]
    rules = {"fixed_edges": edges[random.random(len(edges)) < seed / 35].tolist(), "open": is_open}
    if is_open and seed % 3:
        rules |= {"start": order[0], "end": order[-1]}
    geometry = {"coordinates": points} if seed % 5 else {"matrix": tours.compute_distances(points)}
    problem = acojax.tsp(**geometry, **rules, directed=is_directed)
    cost, solution = problem.reported(initial_tour.build_fallback_tour(problem.exact))
    successors = {*zip(solution, np.roll(solution, -1), strict=True)}
    assert cost == pytest.approx(
        tours.compute_length(tours.compute_distances(points), solution, is_open)
    )
    for a, b in rules["fixed_edges"]:
        assert (a, b) in successors or (not is_directed and (b, a) in successors)
    assert "start" not in rules or solution[[0, -1]].tolist() == order[[0, -1]].tolist()


def test_the_hilbert_order_of_a_grid_has_unit_steps():
    points = np.indices((16, 16)).reshape(2, -1).T
    order = initial_tour.build_fallback_tour(acojax.tsp(points).exact)
    assert abs(np.diff(points[order], axis=0)).sum(axis=1).tolist() == [1] * 255


@pytest.mark.parametrize("factory", [acojax.job_shop, acojax.open_shop])
@pytest.mark.parametrize("seed", range(5))
def test_a_shops_first_schedule_is_valid_without_compiling(factory, seed, compilations):
    random = np.random.default_rng(seed)
    durations, machines = random.integers(0, 5, (6, 4)), random.random((6, 4)).argsort(axis=1)
    problem = factory(durations, machines)
    cost, starts = problem.reported(problem.build_initial_solution())
    assert (cost, compilations) == ((starts + durations).max(), [])
    for uses in [*(machines == x for x in range(4)), *np.eye(6, dtype=bool)]:
        intervals = zip(starts[uses].ravel(), durations[uses].ravel(), strict=True)
        times = [start + offset for start, length in intervals for offset in range(length)]
        assert len(times) == len(set(times))


def solve_draft(factory_name, create_problem):
    drafts = []
    problem = call_with_draft_subscriber(create_problem, factory_name, drafts.append)
    [draft] = drafts
    assert (draft.compute_fingerprint(), draft.recommended().name) == (
        problem.compute_fingerprint(),
        problem.recommended().name,
    )
    return solve_without_search(draft, None)


@pytest.mark.parametrize("name", ["cvrp", "sop"])
@pytest.mark.parametrize("seed", range(4))
def test_a_draft_gives_a_valid_solution(name, seed, monkeypatch):
    module = {"cvrp": "cvrp.problem", "sop": "sop"}[name]
    monkeypatch.setattr(f"acojax.problems.{module}._MAX_SIZE_WITHOUT_DRAFT", 0)
    problem_type = applications.REFERENCES[name]
    data = problem_type.generate_instance(seed)
    result = solve_draft(name, lambda: problem_type.create_problem(**data))
    assert result.cost == pytest.approx(problem_type.evaluate(result.solution, **data))
    assert result.feasible


@pytest.mark.parametrize("weights", [[1] * 6, [3, 3, 1, 1, 1, 1]])
def test_a_partitions_draft_is_balanced(weights, monkeypatch):
    monkeypatch.setattr(partition_factory, "_MAX_SIZE_WITHOUT_DRAFT", 0)
    edges = np.column_stack([np.arange(5), np.arange(1, 6)])
    result = solve_draft("partition", lambda: acojax.partition(edges, vertex_weights=weights))
    assert np.bincount(result.solution, weights).tolist() == [sum(weights) / 2] * 2
    assert result.cost == np.count_nonzero(np.diff(result.solution))


def test_the_fallback_order_of_jobs_follows_their_deadlines():
    problem = acojax.single_machine([2, 2, 2], np.zeros((3, 3)), deadlines=[6, 2, 4])
    result = solve_without_search(problem, None)
    assert (result.cost, result.solution.tolist()) == (6, [1, 2, 0])


def test_the_fallback_of_each_encoding_is_one_of_its_solutions():
    problems = (
        acojax.permutation(np.sum, 4),
        acojax.subset(np.sum, 4, size=3),
        acojax.bit_string(np.sum, 4),
    )
    assert [x.fallback_builder().tolist() for x in problems] == [
        [0, 1, 2, 3],
        [1, 1, 1, 0],
        [0] * 4,
    ]
