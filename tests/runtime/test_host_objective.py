"""Host objectives, which JAX cannot trace, through `solve` and through `ask` and `tell`."""

import math
import threading
import time
from fractions import Fraction
from itertools import permutations

import jax.numpy as jnp
import numpy as np
import pytest

import acojax
from tests.support import tours

N, ANTS = 5, 10
TABLE = tours.generate_costs(N, directed=True).tolist()


def compute_cost(order):
    return sum(TABLE[index][item] for index, item in enumerate(order))


OPTIMUM = min(map(compute_cost, permutations(range(N))))


class RecordingCost:
    """A cost that records its calls, and raises `error` instead of call number `error_index`."""

    def __init__(self, cost=compute_cost, error=None, error_index=None):
        self.cost, self.error, self.error_index, self.calls = cost, error, error_index, []

    def __call__(self, order):
        if len(self.calls) == self.error_index:
            raise self.error
        self.calls.append(order.tolist())
        return self.cost(order)


def solve(cost, options=(), **budget):
    return acojax.solve(acojax.permutation(cost, N, jit=False, **dict(options)), **budget)


def test_the_optimum_is_found_in_at_most_one_call_for_each_ant():
    result = solve(cost := RecordingCost(), iterations=60)
    assert result.cost == compute_cost(result.solution) == OPTIMUM
    assert (result.iterations, result.history["cost"][-1]) == (60, OPTIMUM)
    assert ANTS < len(cost.calls) <= 60 * ANTS
    assert all(sorted(x) == list(range(N)) for x in cost.calls)


def test_without_a_budget_there_are_up_to_3000_calls():
    assert solve(cost := RecordingCost()).iterations * ANTS == 3000 >= len(cost.calls)


def test_the_objective_gets_a_numpy_copy_in_the_callers_thread():
    def compute_cost_and_overwrite(order):
        assert (type(order), order.dtype) == (np.ndarray, np.dtype(int))
        assert threading.current_thread() is threading.main_thread()
        cost, order[:] = compute_cost(order), 0
        return cost

    result = solve(compute_cost_and_overwrite, iterations=60)
    assert result.cost == compute_cost(result.solution) == OPTIMUM


def test_maximising_the_negative_makes_the_same_calls():
    cost, profit = RecordingCost(), RecordingCost(lambda x: -compute_cost(x))
    minimised, maximised = (
        solve(cost, iterations=9),
        solve(profit, {"maximise": True}, iterations=9),
    )
    assert (cost.calls, minimised.cost) == (profit.calls, -maximised.cost)
    solve(other := RecordingCost(), iterations=9, seed=1)
    assert other.calls != cost.calls


def test_seconds_are_checked_before_each_call():
    def compute_cost_slowly(order):
        time.sleep(0.2)
        return compute_cost(order)

    solve(compute_cost, iterations=1)
    result = solve(cost := RecordingCost(compute_cost_slowly), seconds=0.7)
    assert 1 <= len(cost.calls) <= 4
    assert result.cost == min(map(compute_cost, cost.calls))


@pytest.mark.parametrize("calls", [1, 7, 23])
def test_ctrl_c_keeps_the_best_of_all_calls(calls):
    result = solve(cost := RecordingCost(error=KeyboardInterrupt, error_index=calls), iterations=60)
    assert result.interrupted
    assert result.cost == compute_cost(result.solution) == min(map(compute_cost, cost.calls))


@pytest.mark.parametrize("error", [ZeroDivisionError, TimeoutError])
def test_an_exception_from_the_objective_reaches_the_caller(error):
    with pytest.raises(error, match="user-defined"):
        solve(RecordingCost(error=error("user-defined"), error_index=13), iterations=60)


@pytest.mark.parametrize("value", [None, "3", [1, 2], 1j], ids=repr)
def test_a_result_that_is_no_real_number_is_rejected(value):
    with pytest.raises(TypeError, match="one real number"):
        solve(lambda _: value, iterations=1)


@pytest.mark.parametrize("invalid_cost", [math.nan, math.inf])
def test_nan_and_inf_are_not_feasible(invalid_cost):
    result = solve(lambda x: compute_cost(x) if x[0] == 3 else invalid_cost, iterations=60)
    assert result.cost == min(compute_cost(x) for x in permutations(range(N)) if x[0] == 3)
    result = solve(lambda _: invalid_cost, iterations=2)
    assert (result.feasible, result.cost) == (False, math.inf)


def test_a_penalty_beyond_float32_is_a_finite_cost():
    result = solve(lambda x: compute_cost(x) if x[0] == 3 else 1e99, iterations=60)
    assert result.cost == min(compute_cost(x) for x in permutations(range(N)) if x[0] == 3)


@pytest.mark.parametrize("offset", [10**20, Fraction(1, 3)], ids=str)
def test_the_reported_cost_is_the_objectives_exact_value(offset):
    result = solve(lambda x: offset + int(compute_cost(x)), iterations=3)
    assert result.cost - offset == pytest.approx(compute_cost(result.solution))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_checkpoint_resumes_to_the_uninterrupted_result(error, tmp_path):
    complete, interrupted, remaining = (
        RecordingCost(),
        RecordingCost(error=error, error_index=25),
        RecordingCost(),
    )
    expected = solve(complete, iterations=12)
    try:
        solve(interrupted, iterations=12, checkpoint=tmp_path / "search")
    except OSError:
        assert error is OSError
    resumed = solve(remaining, iterations=12, checkpoint=tmp_path / "search")
    assert (resumed.cost, resumed.iterations) == (expected.cost, 12)
    assert remaining.calls[ANTS:] == complete.calls[-len(remaining.calls) + ANTS :]
    assert len(interrupted.calls + remaining.calls) < len(complete.calls) + ANTS


def test_a_warm_start_is_evaluated_first_and_an_optimum_ends_the_search():
    start = list(min(permutations(range(N)), key=compute_cost))
    result = solve(cost := RecordingCost(), {"warm_start": start}, iterations=1)
    assert (cost.calls[0], result.solution.tolist(), result.cost) == (start, start, OPTIMUM)
    assert len(cost.calls) <= ANTS
    result = solve(compute_cost, {"optimum": OPTIMUM}, iterations=10**5)
    assert (result.cost, result.iterations < 200) == (OPTIMUM, True)


def allow_even_last(partial, i):
    return (i < N - 1) | (jnp.arange(N) % 2 == 0)


@pytest.mark.slow
def test_the_objective_is_never_called_on_a_dead_end():
    result = solve(
        cost := RecordingCost(lambda x: int(x[0])), {"allowed": allow_even_last}, iterations=5
    )
    assert all(sorted(x) == list(range(N)) and x[-1] % 2 == 0 for x in cost.calls)
    assert result.cost == 0


def test_with_only_dead_ends_the_function_is_never_called():
    options = {"allowed": lambda partial, i: jnp.full(N, i < 2)}
    result = solve(cost := RecordingCost(lambda _: 0), options, iterations=2)
    assert (result.feasible, result.cost, result.solution) == (False, math.inf, None)
    assert not cost.calls


COSTS_BY_TEXT = {str(np.array(x)): compute_cost(x) for x in permutations(range(N))}


@pytest.mark.parametrize(
    "cost",
    [
        compute_cost,
        lambda x: np.array(TABLE)[np.arange(N), x].sum(),
        lambda x: COSTS_BY_TEXT.get(str(x), 0),  # It accepts a tracer without an error.
    ],
    ids=["lists", "numpy", "text"],
)
def test_a_host_objective_is_detected(cost):
    problem = acojax.permutation(cost, N)
    assert acojax.solve(problem, iterations=60).cost == OPTIMUM
    for call in (acojax.run, acojax.sweep):
        with pytest.raises(TypeError, match=r"acojax\.solve, or ask and tell"):
            call(acojax.ant_system(), problem)


def test_options_that_need_jax_are_rejected():
    with pytest.raises(TypeError, match="must be a JAX function"):
        acojax.permutation(compute_cost, N, jit=True)
    with pytest.raises(ValueError, match="colonies must be 1"):
        solve(compute_cost, colonies=2)
    with pytest.raises(ValueError, match="local_search"):
        solve(compute_cost, algorithm=acojax.ant_system(local_search="climb"))
    with pytest.raises(TypeError, match="ask and tell"):
        acojax.solve(acojax.permutation(None, N), iterations=1)


def run_ask_tell(problem, score, iterations):
    colony, solutions = problem.recommended(), []
    state = colony.init(problem, acojax.run_key(0, 0))
    for _ in range(iterations):
        solutions += (orders := np.asarray(colony.ask(state)).tolist())
        state = colony.tell(state, orders, [score(x) for x in orders])
    return state.colony, solutions


def test_ask_returns_the_solutions_that_solve_evaluates():
    state, solutions = run_ask_tell(acojax.permutation(None, N), lambda x: -compute_cost(x), 20)
    result = solve(cost := RecordingCost(), iterations=20)
    assert set(map(tuple, solutions)) == set(map(tuple, cost.calls))
    assert -state.score == compute_cost(state.best.tolist()) == result.cost


@pytest.mark.slow
def test_the_fused_and_the_batched_program_make_the_same_calls():
    solve(fused := RecordingCost(), iterations=20, engine="walk")
    solve(batched := RecordingCost(), iterations=20, engine="step")
    assert fused.calls == batched.calls


def test_a_new_parameter_value_is_used_without_compiling(compilations):
    solve(cost := RecordingCost(), iterations=9)
    compilations.clear()
    colony = acojax.permutation(None, N).recommended(rho=0.9)
    solve(other := RecordingCost(), algorithm=colony, iterations=9)
    assert not compilations
    assert cost.calls != other.calls


def test_a_score_that_is_told_for_a_dead_end_is_ignored():
    problem = acojax.permutation(None, N, allowed=allow_even_last)
    state, solutions = run_ask_tell(
        problem, lambda x: 1e9 if problem.is_dead_end(np.array(x)) else -x[0], 3
    )
    assert 0 < problem.is_dead_end(np.array(solutions)).mean() < 1
    assert (state.score, state.best[0], state.best[-1] % 2) == (0, 0, 0)
