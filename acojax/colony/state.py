"""The state of a colony between iterations, and its pheromones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.precision import export_values
from acojax.backend.primitives import gather, get_item, materialise, set_item
from acojax.backend.reductions import tree_reduce
from acojax.colony.ant import approximate_log2, sanitise_heuristic
from acojax.colony.interface import ComponentProblem, get_components
from acojax.engine.counter import WideCounter
from acojax.engine.iterative import Ants
from acojax.padding import mask_padding
from acojax.pytrees import pytree, static

MIN_PHEROMONE = np.float32(1e-30)  # A pheromone of 0 would cancel the heuristic.
_DEPOSIT_BITS = 28  # The resolution of concurrent deposits, relative to the largest.

Transform = Callable[[Array], Array]


@pytree
class Trails:
    """Pheromones, stored for all components (dense) or for each row's k candidates only.

    They are relative to the quality of an early solution, so they suit any scale of costs. An
    update rule reads `levels`, and writes with `map` and `along`.
    """

    flat: Array  # Row by row. A last entry absorbs the writes to components that are not stored.
    candidates: Array  # [rows, k]: the candidate lists.
    log_heuristic: Array  # [rows, k]: ln eta of the candidates.
    log2_heuristic: Array | None  # [rows, columns]: `approximate_log2` of eta, if dense.
    row_count: int = static()
    candidate_count: int = static()  # k. It and `row_count` may be `PaddedSize`s.

    @staticmethod
    def create_uniform(
        problem: ComponentProblem, count: int, is_dense: bool, value: Array
    ) -> "Trails":
        """Create pheromones that all equal `value`, with `count` candidates in each row."""
        rows, columns = problem.shape
        if count == columns:
            count, is_dense = columns, True  # `columns` also has the true size.
            candidates = lax.broadcasted_iota(np.int32, (rows, count), 1)
        else:
            candidates = problem.candidates(count).astype(jnp.int32)
        flat = jnp.full(rows * (columns if is_dense else count) + 1, value, jnp.float32)
        log2_heuristic = None
        if is_dense:
            log2_heuristic = approximate_log2(jax.vmap(problem.heuristic)(lax.iota(np.int32, rows)))
        log_heuristic = jnp.log(sanitise_heuristic(problem.get_candidate_heuristic(candidates)))
        return Trails(flat, candidates, log_heuristic, log2_heuristic, rows, count)

    @property
    def is_dense(self) -> bool:
        return self.log2_heuristic is not None

    @property
    def has_full_lists(self) -> bool:
        """Whether each candidate list consists of all columns, in order."""
        return self.is_dense and self.candidates.shape[1] == self.width

    @property
    def width(self) -> int:
        return (len(self.flat) - 1) // len(self.candidates)

    @property
    def levels(self) -> Array:
        """The pheromone matrix: [rows, columns] if dense, and otherwise [rows, k]."""
        return self.flat[:-1].reshape(-1, self.width)

    @property
    def candidate_pheromones(self) -> Array:
        """The pheromones of the candidates, [rows, k]."""
        if self.has_full_lists or not self.is_dense:
            return self.levels
        rows = lax.broadcasted_iota(np.int32, self.candidates.shape, 0)
        return gather(self.flat, rows * self.width + self.candidates)

    def mask_padding(self, values: Array, fill_value: Any) -> Array:
        """Return `values`, [rows, k], with `fill_value` where the problem has padding."""
        return mask_padding(values, [self.row_count, self.candidate_count], fill_value)

    def trim_flat(self, shape: tuple[int, int]) -> np.ndarray:
        """Return `flat` on the host, as the unpadded problem with `shape` would have it."""
        flat = np.asarray(self.flat)
        return np.append(flat[:-1].reshape(-1, self.width)[: shape[0], : shape[1]], flat[-1])

    def restore_flat(self, shape: tuple[int, int], trimmed: np.ndarray) -> "Trails":
        """Return a copy with the pheromones `trimmed`, a result of `trim_flat`."""
        flat, matrix = np.array(self.flat), trimmed[:-1].reshape(shape[0], -1)
        flat[:-1].reshape(-1, self.width)[: shape[0], : shape[1]], flat[-1] = matrix, trimmed[-1]
        return replace(self, flat=flat)  # type: ignore[arg-type]

    def map(self, function: Transform) -> "Trails":
        """Apply the elementwise `function` to all pheromones."""
        return replace(self, flat=function(self.flat))

    def along(
        self, problem: ComponentProblem, solution: Array, function: Transform, sequential: bool
    ) -> "Trails":
        """Apply `function` to the pheromones of the components of `solution`, unless a dead end."""
        indices = self._get_component_indices(problem, solution)
        values = function(gather(self.flat, indices))
        return replace(self, flat=_scatter(self.flat, indices, values, sequential))

    def add_along_all(
        self, problem: ComponentProblem, solutions: Array, amounts: Array
    ) -> "Trails":
        """Add each of `amounts` to the components of its row of `solutions`.

        A GPU's atomic additions have no fixed order, so the sums are exact, in int32 digits.
        """
        indices = jax.vmap(partial(self._get_component_indices, problem))(solutions)
        amounts = jnp.where(jnp.isnan(amounts), 0, amounts)
        digit_bits = 30 - len(amounts).bit_length()
        _, exponent = jnp.frexp(abs(amounts).max())
        remainder, sums = jnp.ldexp(amounts, -exponent), jnp.zeros_like(self.flat)
        for shift in range(digit_bits, _DEPOSIT_BITS + digit_bits, digit_bits):
            remainder, digits = jnp.modf(remainder * 2.0**digit_bits)
            digit_sums = jnp.zeros(len(self.flat), jnp.int32)
            digit_sums = digit_sums.at[indices].add(digits.astype(jnp.int32)[:, None])
            sums += digit_sums.astype(jnp.float32) * 2.0**-shift
        return replace(self, flat=self.flat + sums * jnp.ldexp(jnp.float32(1), exponent))

    def approximate_log_weights(
        self, alpha: Array, beta: Array, row: Array | None = None
    ) -> tuple[Array, Array]:
        """Return non-negative log weights and the mask eta > 0, for one dense `row` or for all."""
        assert self.log2_heuristic is not None
        if row is None:
            tau, log2_eta = self.levels, self.log2_heuristic
        else:  # Not `get_item`, which would first copy the rows.
            tau = lax.dynamic_slice_in_dim(self.flat, row * self.width, self.width)
            log2_eta = lax.dynamic_index_in_dim(self.log2_heuristic, row, keepdims=False)
        return alpha * approximate_log2(tau) + beta * log2_eta, log2_eta > 0

    def update_with_table(
        self,
        problem: ComponentProblem,
        solution: Array,
        function: Transform,
        table: Array,
        compute_entry: Callable[[Array, Array, Array], Array],
        sequential: bool,
    ) -> tuple["Trails", Array]:
        """Apply `along`, and write `compute_entry(row, new tau, log_heuristic)` to `table`.

        `table` is [rows + 1, k]. Its last row absorbs the writes for non-candidates.
        """
        arcs = _get_arcs(problem, solution)
        flat_indices = self._get_component_indices(problem, solution)
        tau = materialise(function(gather(self.flat, flat_indices)))
        by_row = sequential and problem.has_distinct_rows
        find_slots = self._find_slots_by_row if by_row else self._find_slots
        rows = jnp.concatenate([rows for rows, _ in arcs])
        slots = jnp.concatenate([x[1] if self.has_full_lists else find_slots(*x) for x in arcs])
        is_candidate = (slots >= 0) & (flat_indices < len(self.flat) - 1)
        indices = materialise(
            jnp.where(is_candidate, rows * table.shape[1] + slots, table.size - 1)
        )
        entries = compute_entry(rows, tau, materialise(gather(self.log_heuristic.ravel(), indices)))
        trails = replace(self, flat=_scatter(self.flat, flat_indices, tau, sequential))
        return trails, _scatter(table.ravel(), indices, entries, sequential).reshape(table.shape)

    def scatter_candidates(self, values: Array, symmetric: bool, sequential: bool) -> Array:
        """Lay out `values`, [rows, k], like `flat`. If `symmetric`, add each edge's directions."""
        if self.has_full_lists and not symmetric:
            return jnp.pad(values.ravel(), (0, 1))
        rows = lax.broadcasted_iota(np.int32, values.shape, 0).ravel()
        columns, zeros = self.candidates.ravel(), jnp.zeros_like(self.flat)
        arcs = [(rows, columns), (jnp.where(rows == columns, -1, columns), rows)][: 1 + symmetric]
        flat = sum(_scatter(zeros, self._get_indices(*x), values.ravel(), sequential) for x in arcs)
        return set_item(jnp.asarray(flat), len(zeros) - 1, np.float32(0))

    def _get_component_indices(self, problem: ComponentProblem, solution: Array) -> Array:
        return jnp.concatenate([self._get_indices(*arc) for arc in _get_arcs(problem, solution)])

    def _get_indices(self, rows: Array, columns: Array) -> Array:
        slots = columns if self.is_dense else self._find_slots(rows, columns)
        is_stored = (rows >= 0) & (slots >= 0)
        return jnp.where(is_stored, rows * self.width + slots, len(self.flat) - 1)

    def _find_slots(self, rows: Array, columns: Array) -> Array:
        """Return the index of each column in its row's candidate list, or -1."""
        return _search_lists(gather(self.candidates, rows).T, columns)

    def _find_slots_by_row(self, rows: Array, columns: Array) -> Array:
        """Return `_find_slots` for distinct `rows`. It gathers no list, so a CPU vectorises it."""
        sink = len(self.candidates)
        indices = jnp.where((rows >= 0) & (columns >= 0), rows, sink)
        row_columns = _scatter(jnp.full(sink + 1, -1, jnp.int32), indices, columns, True)
        slots = _search_lists(materialise(self.candidates.T), row_columns[:-1])
        return gather(materialise(slots), rows)


class ColonyState(NamedTuple):
    """The state of a `Colony`. Each `Ants` field holds one solution, [n], and its cost."""

    key: Array
    t: WideCounter  # The number of evaluations, including that of the initial solution.
    iteration: Array
    trails: Trails
    unit: Array  # The cost with quality 1: the first best-so-far cost that had the current sign.
    iteration_best: Ants
    restart_best: Ants
    best_so_far: Ants
    age: Array  # Iterations since the last restart.
    idle: Array  # Iterations since `restart_best` improved.
    converged: Array  # Whether the pheromones have converged since the last restart.

    def map_solutions(self, function: Callable[[Any], Any]) -> "ColonyState":
        """Apply `function` to the solution in each `Ants` field."""
        fields: list[Any] = [
            x._replace(solutions=function(x.solutions)) if isinstance(x, Ants) else x for x in self
        ]
        return ColonyState(*fields)

    # The engine reads a run through these properties.

    @property
    def best(self) -> Array:
        return self.best_so_far.solutions

    @property
    def score(self) -> Array:
        return -export_values(self.best_so_far.costs)

    @property
    def accepted(self) -> None:
        return None


def _get_arcs(problem: ComponentProblem, solution: Array) -> list[tuple[Array, Array]]:
    """Return the (rows, columns) of the components, and if symmetric also their reverses."""
    rows, columns = get_components(problem, solution)
    columns = jnp.where(problem.is_dead_end(solution), -1, columns)
    return [(rows, columns), (columns, rows)][: 1 + problem.symmetric]


def _search_lists(lists: Array, columns: Array) -> Array:
    """Return the index of each of `columns` in its list, a column of `lists`, or -1."""
    slots = lax.broadcasted_iota(np.int32, lists.shape, 0)
    return tree_reduce(lax.max, jnp.where(lists == columns[None], slots, -1), neutral=-1)


def _scatter(flat: Array, indices: Array, values: Array, sequential: bool) -> Array:
    if not sequential:
        return flat.at[indices].set(values)

    def write_value(index: Array, flat: Array) -> Array:
        return set_item(flat, get_item(indices, index), get_item(values, index))

    return lax.fori_loop(0, len(indices), write_value, flat)
