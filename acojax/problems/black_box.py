"""Problems defined by a cost function of a permutation, an assignment, a subset or a bit string.

Each solution encoding defines a random move, which hill climbing and simulated annealing use.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from acojax.backend.compat import is_traced
from acojax.backend.precision import use_precision
from acojax.backend.primitives import gather, get_item, materialise, set_item, update_if
from acojax.backend.reductions import count_true, find_first_maximum, sum_fixed_order, tree_reduce
from acojax.backend.value_ranges import get_index_range
from acojax.colony.algorithm import Colony
from acojax.colony.annealing import ScoredSolution, Tempered, annealed, build_tempered_colony
from acojax.colony.ant import choose_uniformly, sanitise_heuristic
from acojax.colony.interface import DEAD_END, Search
from acojax.colony.problem import ConstructionProblem
from acojax.colony.state import ColonyState, Trails
from acojax.engine.cost_problem import validate_optimum
from acojax.engine.iterative import Ants
from acojax.engine.objective import (
    FunctionProblem,
    Objective,
    build_objective,
    trace_vector_function,
)
from acojax.engine.random import Stream, derive_key, draw_uint32, expand_noise
from acojax.limits import MAX_BLACK_BOX_COMPONENTS, MAX_BLACK_BOX_VARIABLES, check_limit
from acojax.problems.arrays import reject_entries, validate_shape
from acojax.pytrees import label, pytree, static
from acojax.validation import forward_options, validate_choice, validate_size

_UNSET = -1
_MIN_MEAN_HEURISTIC = np.float32(1e-30)
_DRAWS_PER_MOVE = 3
_MIN_CLIMBING_MOVES, _MAX_CLIMBING_MOVES = 50, 3000
_CYCLE_ANTS_PER_NEIGHBOUR = 100
_DEFAULT_CYCLE_COUNT, _MAX_DEFAULT_STEPS = 20, 2 * 10**8  # Without a budget; in construction steps.
_PROBE_SHAPE = 16, 4  # [move, group] of the trial moves that calibrate the temperature.

CostFunction = Callable[[Any], Any] | None


class PartialVector(NamedTuple):
    values: Array
    position: Array  # The index of the entry that is set next.
    remaining: Any = None  # A permutation's mask of unused items; a subset's undecided item count.


@pytree
class BlackBoxProblem(ConstructionProblem, FunctionProblem):
    """A vector whose entries an ant sets one at a time. `assignment` documents the fields."""

    shape: tuple[int, int] = static()
    name: str = label()
    objective: Objective
    heuristic_array: Any
    heuristic_function: Partial | None
    constraint: Partial | None  # The option `allowed`.
    local_search: Partial | None
    optimum: Any = None
    warm_start: Any = None

    @property
    def local_searches(self) -> tuple[str, ...]:
        return ("climb",) * (not self.has_host_cost) + ("own",) * (self.local_search is not None)

    @abstractmethod
    def count_neighbours(self) -> int:
        """Return the approximate size of a solution's neighbourhood."""

    @abstractmethod
    def apply_move(self, solution: Array, bits: Array, first: Array, second: Array) -> Array:
        """Return the neighbour that a random uint32, `bits`, and two random indices select."""

    def begin(self, uniform: Array) -> PartialVector:
        """Start at a random entry, unless a user-defined function relies on the entries' order."""
        is_ordered = self.constraint is not None or self.heuristic_function is not None
        position = jnp.int32(0) if is_ordered else choose_uniformly(self.n, uniform)
        return PartialVector(jnp.full(self.n, _UNSET, jnp.int32), position)

    def row(self, partial: PartialVector) -> Array:
        return partial.position

    def allowed(self, partial: PartialVector) -> Array:
        if self.constraint is None:
            return jnp.ones(self.shape[1], bool)
        return jnp.asarray(self.constraint(partial.values, partial.position)).astype(bool)

    def extend(self, partial: PartialVector, column: Array) -> PartialVector:
        values, position, remaining = partial
        next_position = jnp.where(position == self.n - 1, 0, position + 1)
        return PartialVector(set_item(values, position, column), next_position, remaining)

    def finish(self, partial: PartialVector) -> Array:
        return partial.values

    def heuristic(self, row: Array) -> Array:
        array = self.heuristic_array
        return super().heuristic(row) if array is None else get_item(array, row)

    def dynamic_heuristic(self, partial: PartialVector) -> Array | None:
        function = self.heuristic_function
        return None if function is None else jnp.asarray(function(partial.values, partial.position))

    def can_construct(self, solution: Array) -> Array:
        """Return whether `allowed` admits every choice that leads to `solution`."""

        def replay_step(carry: tuple[PartialVector, Array, Array]) -> Any:
            prefix, step, _ = carry
            value = get_item(solution, prefix.position)
            is_valid = (value >= 0) & (value < self.shape[1])
            is_valid &= get_item(self.allowed(prefix), value)
            return self.extend(prefix, value), step + 1, is_valid

        start = self.begin(jnp.float32(2**-32)), jnp.int32(0), jnp.bool_(True)
        return lax.while_loop(lambda carry: carry[2] & (carry[1] < self.n), replay_step, start)[2]

    def is_move_allowed(self, solution: Array, neighbour: Array) -> Array:
        """Return whether `neighbour` satisfies the constraint, given that `solution` does."""
        return self.can_construct(neighbour)

    def is_allowed(self, solution: np.ndarray) -> bool:
        if np.shape(solution) != (self.n,):
            return False
        with use_precision(self):
            return bool(_can_construct(self, np.asarray(solution, np.int32)))

    def exact_cost(self, solution: np.ndarray) -> float:
        """Bypass `ConstructionProblem`'s method, which would double a host objective's overhead."""
        if solution[0] == DEAD_END or not (self.constraint is None or self.is_allowed(solution)):
            return math.inf
        return FunctionProblem.exact_cost(self, solution)

    def get_functions(self) -> list[Any]:
        options = self.heuristic_function, self.constraint, self.local_search
        return [self.objective.function, *options]

    def propose_move(self, sequential: bool, state: ScoredSolution, bits: Array) -> ScoredSolution:
        """Return a random neighbour. An infeasible one costs NaN, which is never accepted."""
        first, second = ((x % np.uint32(self.n)).astype(jnp.int32) for x in bits[1:])
        neighbour = materialise(self.apply_move(state.solution, bits[0], first, second))
        cost = -self.score(neighbour)

        def apply_constraint(cost: Array) -> Array:
            return jnp.where(self.is_move_allowed(state.solution, neighbour), cost, jnp.nan)

        if self.constraint is not None:  # The temperature is then 0, so worse moves need no check.
            cost = update_if(cost <= state.cost, apply_constraint, cost, sequential)
        return ScoredSolution(neighbour, cost)

    def improve(self, solution: Array, search: Search) -> Array:
        if search.method == "climb":
            return self._run_hill_climbing(solution, search)
        assert self.local_search is not None
        improved = jnp.asarray(self.local_search(solution)).astype(jnp.int32)
        return jnp.where(self.can_construct(improved), improved, DEAD_END)

    def search_work(self, method: str) -> int:
        if method == "climb":
            return self._count_climbing_moves() * self.estimate_move_steps()
        return super().search_work(method)

    def estimate_move_steps(self) -> int:
        """Return the run time of one move, in construction steps."""
        return 3 + self.cost_steps + self.n // 10 + self.n * (self.constraint is not None) // 2

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray] | None:
        """Without a constraint or a heuristic, a greedy ant is no better than a fixed solution."""
        options = self.constraint, self.heuristic_function, self.heuristic_array
        if self.has_host_cost or any(option is not None for option in options):
            return None
        return lambda: self.build_trivial_solution().astype(np.int32)

    def build_trivial_solution(self) -> np.ndarray:
        return np.zeros(self.n)

    def recommended(self, **settings: Any) -> Any:
        method = settings.get("local_search", [None, *self.local_searches][-1])
        if method == "climb" and self.constraint is None:
            return wandering_colony(**settings)
        return super().recommended(**settings)

    def _count_climbing_moves(self) -> int:
        return min(max(_MIN_CLIMBING_MOVES, 2 * self.count_neighbours()), _MAX_CLIMBING_MOVES)

    def _run_hill_climbing(self, solution: Array, search: Search) -> Array:
        start, steps = ScoredSolution(solution, -self.score(solution)), self._count_climbing_moves()
        propose = partial(self.propose_move, search.sequential)
        best, _ = annealed(propose, start, search.key, steps=steps, draws=_DRAWS_PER_MOVE).best
        # `Subset.is_move_allowed` assumes that every subset of an allowed set is allowed.
        has_constraint = self.constraint is not None
        return jnp.where(self.can_construct(best), best, solution) if has_constraint else best


_can_construct = jax.jit(BlackBoxProblem.can_construct)


@pytree
class Assignment(BlackBoxProblem):
    """A move changes the value of one entry, or swaps the values of two."""

    def count_neighbours(self) -> int:
        return 2 * self.n * self.shape[1]

    def apply_move(self, solution: Array, bits: Array, first: Array, second: Array) -> Array:
        shift = 1 + ((bits >> 2) % np.uint32(max(self.shape[1] - 1, 1))).astype(jnp.int32)
        changed = set_item(solution, first, (get_item(solution, first) + shift) % self.shape[1])
        is_swap = (bits & 1 == 0) & (get_item(solution, first) != get_item(solution, second))
        return jnp.where(is_swap, _swap_entries(solution, first, second), changed)


@pytree
class Permutation(BlackBoxProblem):
    """A move swaps two entries, reinserts one elsewhere, or reverses a segment."""

    def build_trivial_solution(self) -> np.ndarray:
        return np.arange(self.n)

    def count_neighbours(self) -> int:
        return self.n**2

    def begin(self, uniform: Array) -> PartialVector:
        return super().begin(uniform)._replace(remaining=jnp.ones(self.n, bool))

    def allowed(self, partial: PartialVector) -> Array:
        return partial.remaining & super().allowed(partial)

    def extend(self, partial: PartialVector, column: Array) -> PartialVector:
        partial = super().extend(partial, column)
        return partial._replace(remaining=set_item(partial.remaining, column, False))

    def apply_move(self, solution: Array, bits: Array, first: Array, second: Array) -> Array:
        indices, move_type = lax.iota(np.int32, self.n), bits % 3
        is_inside = indices >= jnp.minimum(first, second)
        is_inside &= indices <= jnp.maximum(first, second)
        reversal = first + second - indices
        swap = jnp.where((indices == first) | (indices == second), reversal, indices)
        insertion = jnp.where(indices == second, first, indices + jnp.sign(second - first))
        sources = jnp.where(move_type == 0, swap, jnp.where(move_type == 1, insertion, reversal))
        return gather(solution, jnp.where(is_inside, sources, indices))


@pytree
class SuccessorPermutation(Permutation):
    """A component is an item and its successor. The extra last row selects the first item."""

    @property
    def n(self) -> int:  # type: ignore[override]
        return self.shape[1]

    def begin(self, uniform: Array) -> PartialVector:
        return super().begin(uniform)._replace(position=jnp.int32(0))

    def row(self, partial: PartialVector) -> Array:
        values, position, _ = partial
        return jnp.where(position == 0, self.n, get_item(values, position - 1))

    def heuristic(self, row: Array) -> Array:
        return jnp.where(row == self.n, 1, super().heuristic(row))

    def components(self, solution: Array) -> tuple[Array, Array]:
        return set_item(jnp.roll(solution, 1), 0, np.int32(self.n)), solution


@pytree
class Subset(Assignment):
    """An ant visits the items cyclically, and excludes (column 0) or includes (column 1) each.

    Unlike an ant that adds items until none is allowed, it can construct every subset.
    """

    size: int | None = static(default=None)

    def build_trivial_solution(self) -> np.ndarray:
        return np.arange(self.n) < (self.size or 0)

    def begin(self, uniform: Array) -> PartialVector:
        position = choose_uniformly(self.n, uniform)
        return PartialVector(jnp.zeros(self.n, jnp.int32), position, jnp.int32(self.n))

    def allowed(self, partial: PartialVector) -> Array:
        chosen, item, undecided_count = partial
        can_exclude, can_include = jnp.bool_(True), jnp.bool_(True)
        if self.size is not None:
            missing_count = self.size - count_true(chosen)
            can_exclude, can_include = undecided_count > missing_count, missing_count > 0
        if self.constraint is not None:
            can_include &= get_item(jnp.asarray(self.constraint(chosen)).astype(bool), item)
        return jnp.stack([can_exclude, can_include])

    def extend(self, partial: PartialVector, column: Array) -> PartialVector:
        return super().extend(partial, column)._replace(remaining=partial.remaining - 1)

    def heuristic(self, row: Array) -> Array:
        return self._compute_odds(self.heuristic_array, row)

    def dynamic_heuristic(self, partial: PartialVector) -> Array | None:
        function, (chosen, item, _) = self.heuristic_function, partial
        return None if function is None else self._compute_odds(function(chosen), item)

    def apply_move(self, solution: Array, bits: Array, first: Array, second: Array) -> Array:
        """Exchange an included and an excluded item or, without a fixed `size`, flip one."""
        value = get_item(solution, first)
        noise = (expand_noise(bits, self.n) >> 1).astype(jnp.int32)
        other, _ = find_first_maximum(materialise(jnp.where(solution != value, noise, _UNSET)))
        exchanged = _swap_entries(solution, first, other)
        if self.size is not None:
            return exchanged
        return jnp.where(bits & 1 == 0, exchanged, set_item(solution, first, 1 - value))

    def is_move_allowed(self, solution: Array, neighbour: Array) -> Array:
        assert self.constraint is not None
        can_add = jnp.asarray(self.constraint(solution & neighbour)).astype(bool)
        return count_true((neighbour > solution) & ~can_add) == 0

    def _compute_odds(self, values: Any, item: Array) -> Array:
        """Return the heuristic of excluding and including `item`: the mean, and its own value."""
        if values is None:
            return jnp.ones(2, jnp.float32)
        values = sanitise_heuristic(values)
        mean = jnp.maximum(sum_fixed_order(values) / self.n, _MIN_MEAN_HEURISTIC)
        return jnp.stack([mean, get_item(values, item)])


def _swap_entries(solution: Array, first: Array, second: Array) -> Array:
    changed = set_item(solution, first, get_item(solution, second))
    return set_item(changed, second, get_item(solution, first))


@forward_options
def wandering_colony(
    *, local_search: str = "climb", temperature: Any = 0.3, **options: Any
) -> Colony:
    """Create simulated annealing for `permutation`, `assignment`, `subset` and `bit_string`.

    Each ant is one random move, accepted with probability min(1, exp(-cost increase / T)). The
    pheromones construct the first solution of each cooling cycle. `allowed` is not supported.

    Args:
        local_search: "climb", the method whose moves the ants make.
        temperature: T, in units of the smallest nonzero cost change among 16 random moves.
        **options: `rho` (0.02), `ants` (1,000), `alpha` (1), `beta` (2) and `candidates`.
    """
    return build_tempered_colony(
        Wandering, local_search=local_search, temperature=temperature, **options
    )


@pytree
class Wandering(Tempered):
    """The construction rule of `wandering_colony`."""

    def get_problem_class(self) -> tuple[type, str]:
        return BlackBoxProblem, "permutations, assignments and subsets"

    def check(self, problem: Any) -> None:
        super().check(problem)
        if problem.constraint is not None:
            raise ValueError("wandering_colony does not support `allowed`: use another colony")

    def get_cycle_length(self, problem: Any) -> float:
        ant_count = _CYCLE_ANTS_PER_NEIGHBOUR * problem.count_neighbours()
        return max(ant_count / self.ants, _PROBE_SHAPE[0])

    def estimate_steps(self, problem: Any) -> int:
        return problem.estimate_move_steps()

    def get_default_iterations(self, problem: Any) -> int:
        maximum = _MAX_DEFAULT_STEPS // (self.estimate_steps(problem) * self.ants)
        return max(1, min(int(_DEFAULT_CYCLE_COUNT * self.get_cycle_length(problem)), maximum))

    def build(
        self, problem: BlackBoxProblem, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        propose, draws = partial(problem.propose_move, sequential), _DRAWS_PER_MOVE
        solution, _ = self.get_current_solution(problem, state, sequential)
        start = ScoredSolution(solution, -problem.score(solution))
        key = derive_key(state.key, state.t, Stream.SEARCH)
        probes, _ = draw_uint32(key, state.t, Stream.ESTIMATE, math.prod(_PROBE_SHAPE) * draws)
        probes = probes.reshape(-1, draws)
        changes = lax.map(lambda bits: abs(propose(start, bits).cost - start.cost), probes)
        temperature = self.temperature * _average_positive_minima(changes.reshape(_PROBE_SHAPE))
        last, best = annealed(
            propose, start, key, steps=self.ants, draws=draws, heat=temperature, cools=False
        )
        solution = jnp.where(best.cost < state.best_so_far.costs, best.solution, last.solution)
        return state.trails, Ants(solution[None], -problem.score(solution)[None])


def _average_positive_minima(values: Array) -> Array:
    """Return the mean of the columns' smallest positive entries, over the columns that have one."""
    minima = tree_reduce(lax.min, jnp.where(values > 0, values, jnp.inf), neutral=np.inf)
    total = sum_fixed_order(jnp.where(minima < jnp.inf, minima, 0))
    return total / jnp.maximum(count_true(minima < jnp.inf), 1)


@forward_options
def assignment(cost: CostFunction, n: int, values: int, **options: Any) -> BlackBoxProblem:
    """Create the problem of minimising `cost` over vectors of `n` integers below `values`.

    Args:
        cost: Maps an int32 vector [n] to a scalar, which is `inf` or NaN if it is infeasible. It
            is a JAX function, a host (Python) function, or None for use with `ask` and `tell`.
        n: The number of variables.
        values: The number of values, so that each entry is from 0 to `values` - 1.
        **options: `permutation`, `subset` and `bit_string` take these too.

            * maximise: Whether `cost` is a profit; by default False.
            * heuristic: [n, values], non-negative and larger for better choices; or a JAX
              function with the arguments of `allowed` that returns [values].
            * allowed: A JAX function `allowed(partial, i)` that returns the mask [values] for
              entry i. In `partial`, the entries before i are set and the others are -1.
            * local_search: A JAX function that maps a solution to one that is no worse.
            * optimum: A target cost. A run that reaches it ends as solved.
            * warm_start: [n], an initial solution.
            * jit: Whether to trace `cost`; by default, whenever JAX can.
            * name: The problem's label in results.
    """
    shape = _validate_length(n), validate_size("values", values, 1, MAX_BLACK_BOX_VARIABLES)
    return _build_problem(Assignment, cost, shape, **options)


@forward_options
def permutation(
    cost: CostFunction, n: int, *, learn: str = "positions", **options: Any
) -> BlackBoxProblem:
    """Create the problem of minimising `cost` over the orders of the items 0 to `n` - 1.

    Args:
        cost: Maps the items in order, [n], to a scalar, as in `assignment`.
        n: The number of items.
        learn: The index of the pheromones and of a `heuristic` array [n, n]: [position, item] for
            "positions", or [item, next item] for "successors".
        **options: Those of `assignment`.
    """
    n, options = _validate_length(n), {"name": "permutation"} | options
    if validate_choice("learn", learn, ("positions", "successors")) == "positions":
        return _build_problem(Permutation, cost, (n, n), **options)
    return _build_problem(SuccessorPermutation, cost, (n + 1, n), **options)


@forward_options
def subset(
    cost: CostFunction, n: int, *, size: int | None = None, **options: Any
) -> BlackBoxProblem:
    """Create the problem of minimising `cost` over the subsets of `n` items.

    Args:
        cost: Maps a vector [n], with 1 for each chosen item and else 0, to a scalar.
        n: The number of items.
        size: The number of items to choose, or None for any number.
        **options: Those of `assignment`, except that `allowed(chosen)` returns the mask [n] of the
            items that may be added, and `heuristic` is [n] or a function of `chosen` too.
    """
    n = _validate_length(n)
    size = None if size is None else validate_size("size", size, 0, n)
    return _build_problem(Subset, cost, (n, 2), size, **options)


@forward_options
def bit_string(cost: CostFunction, n: int, **options: Any) -> BlackBoxProblem:
    """Create the problem of minimising `cost` over `n` bits: `assignment` with `values=2`."""
    return assignment(cost, n, 2, **{"name": "bit_string"} | options)


def _validate_length(n: Any) -> int:
    return validate_size("n", n, 1, MAX_BLACK_BOX_VARIABLES)


def _build_problem(
    encoding: type[BlackBoxProblem],
    cost: CostFunction,
    shape: tuple[int, int],
    subset_size: int | None = None,
    /,
    *,
    name: str | None = None,
    maximise: bool = False,
    heuristic: Any = None,
    allowed: Any = None,
    local_search: Any = None,
    optimum: Any = None,
    warm_start: Any = None,
    jit: bool | None = None,
) -> BlackBoxProblem:
    check_limit("the number of components", math.prod(shape), MAX_BLACK_BOX_COMPONENTS)
    has_successors, is_subset = encoding is SuccessorPermutation, encoding is Subset
    n, value_count = shape[has_successors], shape[1]
    solution, index = jax.ShapeDtypeStruct((n,), jnp.int32), jax.ShapeDtypeStruct((), jnp.int32)
    inputs, width = ([solution], n) if is_subset else ([solution, index], value_count)
    signature = "(chosen)" if is_subset else "(partial, i)"
    ranges = [get_index_range(value_count), get_index_range(n)][: len(inputs)]
    function, array = (heuristic, None) if callable(heuristic) else (None, heuristic)
    samples = _sample_solutions(encoding, n, value_count, subset_size)
    subset_fields: dict[str, Any] = {"size": subset_size} if is_subset else {}
    problem = encoding(
        shape=shape,
        name=encoding.__name__.lower() if name is None else str(name),
        objective=build_objective(cost, samples, ranges[0], maximise, jit),
        heuristic_array=_scale_heuristic(array, (n,) if is_subset else (n, width), has_successors),
        heuristic_function=trace_vector_function(f"heuristic{signature}", function, inputs, width),
        constraint=trace_vector_function(f"allowed{signature}", allowed, inputs, width, ranges),
        local_search=trace_vector_function(
            "local_search(solution)", local_search, [solution], n, ranges[:1]
        ),
        optimum=validate_optimum(optimum),
        **subset_fields,
    )
    if warm_start is not None:
        start = validate_shape("warm_start", warm_start, (n,), f"a solution of {n:,} integers")
        expected = f"an integer from 0 to {value_count - 1:,}"
        reject_entries("warm_start", start, ~np.isin(start, np.arange(value_count)), expected)
        problem = replace(problem, warm_start=start.astype(np.int32))
        problem.check_warm_start()
    return problem


def _sample_solutions(encoding: type, n: int, values: int, subset_size: int | None) -> np.ndarray:
    """Return four solutions to test the cost on. The largest entries are likeliest to overflow."""
    rng = np.random.default_rng(0)
    if subset_size is None and not issubclass(encoding, Permutation):
        return np.array([*rng.integers(0, values, (3, n)), np.full(n, values - 1)], np.int32)
    first = np.arange(n) if subset_size is None else np.arange(n) < subset_size
    return np.array([first, *(rng.permutation(first) for _ in range(3))], np.int32)


def _scale_heuristic(values: Any, shape: tuple[int, ...], has_unused_diagonal: bool) -> Any:
    """Validate `values`, and divide each row by its maximum: only ratios within a row matter."""
    if values is None or is_traced(values):
        return values
    values = validate_shape("heuristic", values, shape, f"of shape {list(shape)}")
    if has_unused_diagonal:
        np.fill_diagonal(values, 0)  # 1 / distance is infinite there.
    expected = "a finite non-negative number, which is larger for a better choice"
    reject_entries("heuristic", values, ~((values >= 0) & (values < np.inf)), expected)
    maxima = values.max(axis=-1, keepdims=True)
    return np.float32(values / np.where(maxima > 0, maxima, 1))
