"""Edge lengths and neighbour lists for the search.

The lengths are shifted and scaled to be non-negative and of moderate magnitude. They are float32
unless that cannot rank the tours.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.padding import get_size
from acojax.problems.arithmetic import (
    decode_block,
    decode_items,
    decode_tables,
    encode_table,
    pad_table,
)
from acojax.problems.base import choose_cost_dtype
from acojax.problems.tsp.geometry import HOMOGENEOUS_METRICS, compute_distance, round_lengths
from acojax.problems.tsp.instance import Instance, compute_layout
from acojax.pytrees import pytree, static

MAX_TABULATED_CITIES = 1200  # Above this, lengths are computed from the coordinates on demand.
_UNSCALED_RANGE = 2.0**-20, 2.0**40
_MAX_COORDINATE_ERROR = 1e-4  # Relative to the radius of a city's list of nearest cities.
_MAX_OUTLIER_RATIO = 2.0**48  # Of a shift to the spread of the costs, which float64 must resolve.
_MAX_FLOAT32_LENGTH = 2.0**80  # In units. A huge placeholder cost must not overflow.
_NEAREST_COUNT = 24
_NEIGHBOUR_COUNT = 12  # With coordinates. With a matrix it is `_NEAREST_COUNT`.
_DELAUNAY_SLOTS = 7  # Entries of a neighbour list in which Delaunay edges take precedence.
_MAX_CITIES_WITHOUT_SCIPY = 200  # Up to here, brute force is faster than importing SciPy.
_CITIES_PER_BLOCK = 256  # Their edges are sorted within the CPU's cache.
_MINKOWSKI_ORDERS = {"manhattan": 1, "maximum": np.inf, "xray1": np.inf, "xray2": np.inf}


class CostScale(NamedTuple):
    """The cost of a tour is `unit` times its length in the search, plus `offset`."""

    unit: Any
    offset: Any
    penalty: Any  # The length of a missing edge, which exceeds that of any feasible tour.


@pytree
class TabulatedLengths:
    flat_matrix: Any
    size: int = static()

    @property
    def dtype(self) -> Any:
        return self.flat_matrix.dtype

    def get_edges(self, origins: Array, targets: Array) -> Array:
        return decode_items(self.flat_matrix, origins * self.size + targets.astype(origins.dtype))

    get_cost_terms = get_edges

    def get_row(self, origin: Array) -> Array:
        return decode_block(self.flat_matrix, origin, self.size)

    def get_edges_on_host(self, origins: np.ndarray, targets: np.ndarray) -> Any:
        return np.asarray(self.flat_matrix)[origins * self.size + targets]

    def pad(self, size: int) -> "TabulatedLengths":
        flat_matrix = pad_table(self.flat_matrix, (size, size), (self.size, self.size))
        return TabulatedLengths(flat_matrix, int(size))


@pytree
class ComputedLengths:
    """Lengths from coordinates, with the interface of `TabulatedLengths`."""

    axes: tuple[tuple[Any, ...], ...]  # Each is one vector, or two whose sum has more digits.
    metric: str = static()
    rounding: str = static()
    is_open: bool = static()
    size: int = static()
    precise: "ComputedLengths | None" = None  # Unscaled and in float64, if the cost needs that.

    dtype = np.float32

    def get_edges(self, origins: Array, targets: Array) -> Array:
        return self._compute_lengths(
            jnp, lambda x: decode_items(x, origins) - decode_items(x, targets), origins, targets
        )

    def get_cost_terms(self, origins: Array, targets: Array) -> Array:
        return (decode_tables(self.precise) or self).get_edges(origins, targets)

    def get_row(self, origin: Array) -> Array:
        cities = jnp.arange(int(self.size))
        return self._compute_lengths(jnp, lambda x: decode_items(x, origin) - x, origin, cities)

    def get_edges_on_host(self, origins: np.ndarray, targets: np.ndarray) -> Any:
        return self._compute_lengths(np, lambda x: x[origins] - x[targets], origins, targets)

    def pad(self, size: int) -> "ComputedLengths":
        precise = self.precise and self.precise.pad(size)
        return replace(self, axes=pad_table(self.axes, (size,)), size=size, precise=precise)

    def _compute_lengths(self, xp: Any, subtract: Callable, origins: Any, targets: Any) -> Any:
        differences = [reduce(xp.add, map(subtract, parts)) for parts in self.axes]
        lengths = round_lengths(xp, compute_distance(xp, differences, self.metric), self.rounding)
        if not self.is_open:
            return lengths
        dummy_city = get_size(self.size) - 1
        return xp.where((origins == dummy_city) | (targets == dummy_city), 0, lengths)


Lengths = TabulatedLengths | ComputedLengths


def build_distance_fields(instance: Instance) -> dict[str, Any]:
    """Return the fields of a `TourProblem` that depend on the distances."""
    nearest_cities, cities = find_nearest_cities(instance), np.arange(instance.tour_size)[:, None]
    is_tabulated = instance.matrix is not None or instance.n <= MAX_TABULATED_CITIES
    lengths, scale = (
        _tabulate_lengths(instance) if is_tabulated else _scale_points(instance, nearest_cities)
    )
    neighbours = _build_neighbour_lists(instance, nearest_cities)
    if instance.is_open:  # Any city may end the path, so the dummy city is first in every list.
        neighbours = np.column_stack([np.full(instance.n, instance.n), neighbours])
        dummy_row = np.linspace(0, instance.n - 1, neighbours.shape[1]).round().astype(int)
        neighbours = np.vstack([neighbours, dummy_row])
    neighbour_lengths, sentinel = lengths.get_edges_on_host(cities, neighbours), [(0, 0), (0, 1)]
    shortest = lengths.get_edges_on_host(cities[: instance.n], nearest_cities[:, :6])
    first = shortest.min(axis=1, where=shortest > 0, initial=np.inf)
    sixth = shortest.max(axis=1, where=shortest < scale.penalty, initial=0)
    return {
        "lengths": lengths,
        "scale": scale,
        "nearest_cities": nearest_cities[cities[:, 0] % instance.n].astype(np.int32),
        "neighbours": np.pad(neighbours, sentinel).astype(np.int32),
        "neighbour_lengths": encode_table(
            np.pad(neighbour_lengths, sentinel, constant_values=np.inf)
        ),
        "spacing": _compute_positive_median(first, scale.penalty),
        "length_spread": _compute_positive_median(sixth - shortest[:, 0], scale.penalty),
    }


def _compute_positive_median(lengths: np.ndarray, penalty: Any) -> Any:
    lengths = lengths[(lengths > 0) & (lengths < penalty)]
    return np.float32(np.median(lengths) if len(lengths) else 1)


def _scale_points(instance: Instance, nearest_cities: np.ndarray) -> tuple[Lengths, CostScale]:
    points = instance.points - np.median(instance.points, axis=0).round()
    unit = _choose_unit(abs(points).max()) if instance.metric in HOMOGENEOUS_METRICS else 1
    unit = unit if instance.rounding == "none" else max(unit, 1)
    radii = abs(points - points[nearest_cities[:, -1]]).max(axis=1) / unit
    padding = [(0, instance.is_open), (0, 0)]
    points = np.pad(points, padding) / unit
    parts = [points.astype(np.float32)]
    errors = points - parts[0]
    if np.mean(abs(errors[: instance.n]).max(axis=1) > _MAX_COORDINATE_ERROR * radii) > 0.1:
        parts.append(errors.astype(np.float32))
    axes = tuple(zip(*(part.T.copy() for part in parts), strict=True))
    rounding = instance.rounding if unit == 1 else "none"
    lengths = ComputedLengths(axes, instance.metric, rounding, instance.is_open, len(points))
    if instance.rounding != "none" or instance.optimum is not None or unit != 1:
        # float32 may round a length to the wrong integer, and cannot recognise the optimum.
        axes = tuple((encode_table(axis),) for axis in np.pad(instance.points, padding).T)
        lengths = replace(lengths, precise=replace(lengths, axes=axes, rounding=instance.rounding))
    return lengths, CostScale(np.float32(1), np.float32(0), np.float32(np.inf))


def _tabulate_lengths(instance: Instance) -> tuple[Lengths, CostScale]:
    matrix, n, size = instance.compute_matrix().copy(), instance.n, instance.tour_size
    np.fill_diagonal(matrix, np.inf)
    is_edge, shift = np.isfinite(matrix), _choose_shift(matrix)
    dtype = choose_cost_dtype([matrix], _bound_tour_length(matrix, is_edge), instance.optimum)
    matrix -= shift
    minima = matrix.min(axis=1, where=matrix > 0, initial=np.inf)
    unit = _choose_unit(np.median(minima[minima < np.inf])) if (minima < np.inf).any() else 1
    if dtype == np.float32:
        np.minimum(matrix, _MAX_FLOAT32_LENGTH * unit, out=matrix)
    penalty = 2 * n * (matrix.max(where=is_edge, initial=0) / unit or 1)
    lengths = np.zeros((size, size), dtype)
    lengths[:n, :n] = np.where(is_edge, matrix / unit, penalty)
    np.fill_diagonal(lengths, 0)
    offset = shift * (n - instance.is_open)
    scale = CostScale(*(encode_table(value, dtype) for value in (unit, offset, penalty)))
    return TabulatedLengths(encode_table(lengths.ravel()), size), scale


def _bound_tour_length(matrix: np.ndarray, is_edge: np.ndarray) -> float:
    """Bound the best tour's absolute length by the mean tour's or, with missing edges, by any."""
    n, negative_part = len(matrix), -len(matrix) * min(matrix.min(), 0)
    if np.count_nonzero(is_edge) == n * (n - 1):
        return matrix.sum(where=is_edge) / (n - 1) + 2 * negative_part
    return matrix.max(axis=1, where=is_edge, initial=0).sum() + negative_part


def _choose_shift(matrix: np.ndarray) -> float:
    """Return what to subtract from every edge. All tours have n edges, so their ranking stays."""
    if (minimum := matrix.min()) == np.inf:
        return 0
    if minimum >= 0:
        spread = matrix.max(where=matrix < np.inf, initial=0) - minimum
        return minimum if minimum > 1000 * spread > 0 else 0
    lower, upper = np.quantile(matrix[matrix < np.inf], [0.25, 0.75], method="nearest")
    if lower - minimum > _MAX_OUTLIER_RATIO * (upper - lower) > 0:
        row, column = np.unravel_index(matrix.argmin(), matrix.shape)
        raise ValueError(
            f"matrix[{row}, {column}] is {minimum:g}, so far below the other costs that rounding "
            "erases their differences: to force an edge, pass it in fixed_edges"
        )
    return minimum


def _choose_unit(length: float) -> float:
    """Return a power of two in units of which `length` is within `_UNSCALED_RANGE`."""
    low, high = _UNSCALED_RANGE
    return 1 if length == 0 or low < length < high else 2.0 ** np.round(np.log2(length) - 10)


def find_nearest_cities(instance: Instance) -> np.ndarray:
    """Return each city's nearest cities, [n, k], by increasing distance."""
    count, cities = min(_NEAREST_COUNT, instance.n - 1), np.arange(instance.n)
    if instance.matrix is not None:
        # Ties go to the next indices, cyclically, or all lists would hold the same few cities.
        rows = (np.roll(row, -city - 1)[:-1] for city, row in enumerate(instance.matrix))
        offsets = np.array([_find_smallest(row, count) for row in rows])
        return (cities[:, None] + 1 + offsets) % instance.n
    targets = np.sort(find_nearest_among(instance, cities, count))
    return _sort_rows(targets, instance.compute_lengths(cities[:, None], targets))


def find_nearest_among(instance: Instance, cities: np.ndarray, count: int) -> np.ndarray:
    """Return, for each of `cities`, the `count` nearest others among them, in any order."""
    if instance.matrix is not None:
        matrix = instance.matrix[np.ix_(cities, cities)]
        np.fill_diagonal(matrix, np.nan)
        return cities[np.argpartition(matrix, count - 1)[:, :count]]
    points = _jitter_points(instance.points[cities])
    order = _MINKOWSKI_ORDERS.get(instance.metric, 2)
    if len(cities) <= _MAX_CITIES_WITHOUT_SCIPY:
        distances = np.linalg.norm(points[:, None] - points, order, axis=2)
        np.fill_diagonal(distances, np.inf)
        return cities[np.argsort(distances)[:, :count]]
    from scipy.spatial import KDTree

    _, indices = KDTree(points).query(points, count + 1, p=order, workers=-1)
    return cities[_sort_rows(indices, indices == np.arange(len(cities))[:, None])[:, :count]]


def _build_neighbour_lists(instance: Instance, nearest_cities: np.ndarray) -> np.ndarray:
    """Return lists [n, k] by increasing length. Their Delaunay edges connect distant clusters."""
    if instance.n <= _NEAREST_COUNT + 1:
        return nearest_cities
    origins, targets = _find_delaunay_edges(instance)
    is_edge = np.isfinite(instance.compute_lengths(origins, targets))
    count = _NEIGHBOUR_COUNT if instance.matrix is None else _NEAREST_COUNT
    # Delaunay edges and the few nearest cities have rank 0. The next nearest fill the list.
    nearest_ranks = np.maximum(np.arange(count) - (count - _DELAUNAY_SLOTS - 1), 0)
    origins, targets, blocks = origins[is_edge], targets[is_edge], []
    for start in range(0, instance.n, _CITIES_PER_BLOCK):
        cities = np.arange(start, min(start + _CITIES_PER_BLOCK, instance.n))
        low, high = np.searchsorted(origins, [start, start + _CITIES_PER_BLOCK])
        tails = np.append(origins[low:high], np.repeat(cities, count))
        heads = np.append(targets[low:high], nearest_cities[cities, :count])
        ranks = np.append(np.zeros(high - low, int), np.tile(nearest_ranks, len(cities)))
        _, distinct = np.unique(tails * instance.n + heads, return_index=True)
        tails, heads, ranks = tails[distinct], heads[distinct], ranks[distinct]
        lengths = instance.compute_lengths(tails, heads)
        order = np.lexsort((lengths, tails * count + ranks))
        selected = order[np.searchsorted(tails, cities)[:, None] + np.arange(count)]
        blocks.append(_sort_rows(heads[selected], lengths[selected]))
    return np.vstack(blocks)


def _find_delaunay_edges(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    is_3d = instance.coordinates is not None and instance.coordinates.shape[1] == 3
    points = _jitter_points(instance.points if is_3d else compute_layout(instance))
    # Larger noise, because collinear or coplanar points have no triangulation.
    points += np.random.default_rng(1).random(points.shape) * 1e-7 * abs(points).max()
    if instance.n <= _MAX_CITIES_WITHOUT_SCIPY and not is_3d:
        origins, targets = np.nonzero([_find_delaunay_neighbours(points - x) for x in points])
        return origins, targets
    from scipy.spatial import Delaunay

    starts, targets = Delaunay(points, qhull_options="QJ Qbb").vertex_neighbor_vertices
    return np.repeat(np.arange(instance.n), np.diff(starts)), targets


def _find_delaunay_neighbours(offsets: np.ndarray) -> np.ndarray:
    """Return which `offsets`, [n, 2], lie with the origin on a circle that contains no other.

    The centres of the circles through the origin and point j form a line. Each point k on the left
    of j bounds the centre's coordinate along it from above, and each on the right from below.
    """
    x, y = offsets.T
    sides, squares = x[:, None] * y - y[:, None] * x, x * x + y * y
    bounds = (squares - offsets @ offsets.T) / np.where(sides, sides, 1)
    lower = bounds.max(axis=1, where=sides < 0, initial=-np.inf)
    return (lower <= bounds.min(axis=1, where=sides > 0, initial=np.inf)) & (squares > 0)


def _jitter_points(points: np.ndarray) -> np.ndarray:
    """Centre, scale and slightly perturb `points`, since a k-d tree is slow on duplicates."""
    points = points - np.median(points, axis=0)
    points /= np.median(abs(points[points != 0])) if points.any() else 1
    return points + np.random.default_rng(0).random(points.shape) * (1 + abs(points)) * 1e-13


def _find_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` indices of a stable argsort, without sorting all `values`."""
    indices = np.flatnonzero(values <= np.partition(values, count - 1)[count - 1])
    return indices[np.argsort(values[indices], kind="stable")[:count]]


def _sort_rows(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, np.argsort(keys, kind="stable"), 1)
