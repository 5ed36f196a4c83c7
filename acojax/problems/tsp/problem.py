"""The TSP as a construction problem, and its factories."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from acojax.backend.primitives import gather, get_item, materialise, set_item
from acojax.backend.reductions import sum_compensated
from acojax.colony.ant import choose_uniformly
from acojax.colony.interface import Search
from acojax.colony.recipes import max_min_ant_system
from acojax.formats.city_table import read_cities
from acojax.formats.tsplib import Cities
from acojax.limits import MAX_MATRIX_CITIES
from acojax.padding import PaddedSize, add_to_size, get_size, mask_padding, pad_array, pad_size
from acojax.problems.arithmetic import decode_tables, pad_table
from acojax.problems.base import create_draft, publish_draft
from acojax.problems.tsp.crossover import merge_tours
from acojax.problems.tsp.distances import TabulatedLengths, build_distance_fields
from acojax.problems.tsp.focused import focused_colony
from acojax.problems.tsp.initial_tour import (
    MAX_PATCHED_CITIES,
    PathSet,
    build_greedy_tour,
    build_patched_tour,
    get_fallback_builder,
)
from acojax.problems.tsp.instance import (
    Instance,
    compute_layout,
    resolve_geometry,
    validate_tsp_instance,
)
from acojax.problems.tsp.local_search import (
    TourProblem,
    descend_first_improvement,
    descend_steepest,
)
from acojax.pytrees import pytree, static
from acojax.storage import compute_digest
from acojax.validation import forward_options, validate_size


class PartialTour(NamedTuple):
    tour: Array
    length: Array
    city: Array
    previous: Array
    enterable: Array  # 1 for each unvisited city, unless only a fixed edge may enter it.


@pytree
class TSP(TourProblem):
    """The problem that `tsp` returns. A component is an edge, and a solution a cycle of cities."""

    start_cities: Any
    start_count: int = static()
    optimum: Any = None
    warm_start: Any = None

    has_candidates = has_distinct_rows = supports_deferred_scan = supports_tour_kernel = True

    @property
    def local_searches(self) -> tuple[str, ...]:
        return ("oropt", "3opt") if self.directed else ("2opt", "oropt", "3opt")

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.size, self.size

    @property
    def steps(self) -> int:
        return add_to_size(self.size, -1)

    @property
    def max_candidates(self) -> int:
        return self.n - 1

    @property
    def forced_city_finder(self) -> Partial | None:
        """`_find_forced_city` as a function of `city` and `previous`; None without fixed edges."""
        if self.fixed_adjacency is None:
            return None
        return Partial(partial(_find_forced_city, self.symmetric), self.fixed_adjacency)

    def get_enterable_mask(self) -> Array:
        """Return 1.0 for each city, or 0.0 if only a fixed edge may enter it."""
        ones = mask_padding(jnp.ones(self.size, jnp.float32), [self.size])
        if (adjacency := self.fixed_adjacency) is None:
            return ones
        is_forced = adjacency[:, 1] >= 0
        return ~(is_forced if self.directed else is_forced & (adjacency[:, 0] >= 0)) * ones

    def begin(self, uniform: Array) -> PartialTour:
        city = get_item(self.start_cities, choose_uniformly(get_size(self.start_count), uniform))
        enterable, tour = self.get_enterable_mask(), jnp.zeros(self.size, jnp.int32)
        return self.extend(PartialTour(tour, jnp.int32(0), jnp.int32(-1), city, enterable), city)

    def row(self, partial: PartialTour) -> Array:
        return partial.city

    def allowed(self, partial: PartialTour) -> Array:
        return self._apply_fixed_edges(partial, jnp.arange(int(self.size)), partial.enterable)

    def allowed_among(self, partial: PartialTour, columns: Array) -> Array:
        return self._apply_fixed_edges(partial, columns, gather(partial.enterable, columns))

    def extend(self, partial: PartialTour, column: Array) -> PartialTour:
        tour, length, city, _, enterable = partial
        tour, length = set_item(tour, length, column), length + 1
        enterable = set_item(enterable, column, jnp.zeros((), enterable.dtype))
        return PartialTour(tour, length, column, city, enterable)

    def begin_deferred(self, uniform: Array) -> PartialTour:
        """Use a uint8 mask, which fits a GPU's cache. A CPU multiplies faster by a float one."""
        partial = self.begin(uniform)
        return partial._replace(enterable=partial.enterable.astype(jnp.uint8))

    def extend_or_skip(self, partial: PartialTour, column: Array) -> PartialTour:
        """Repeat the last step if `column` is -1, which needs no copy of the arrays."""
        is_waiting, (_, length, city, previous, _) = column < 0, partial
        length, origin = length - is_waiting, jnp.where(is_waiting, previous, city)
        partial = partial._replace(length=length, city=origin)
        return self.extend(partial, jnp.where(is_waiting, city, column))

    def is_complete(self, partial: PartialTour) -> bool:
        return True

    def finish(self, partial: PartialTour) -> Array:
        return partial.tour

    def components(self, solution: Array) -> tuple[Array, Array]:
        successors = set_item(jnp.roll(solution, -1), get_size(self.steps), solution[0])
        return solution, mask_padding(successors, [self.size], -1)

    def cost(self, solution: Array) -> Array:
        terms = self.lengths.get_cost_terms(*self.components(solution))
        return sum_compensated(materialise(mask_padding(terms, [self.size])))

    def value(self, score: Array) -> Array:
        unit, offset, penalty = decode_tables(self.scale)
        return jnp.where(-score < penalty, score * unit - offset, -jnp.inf)

    def heuristic(self, row: Array) -> Array:
        return self._invert_lengths(row, jnp.arange(int(self.size)), self.lengths.get_row(row))

    def get_candidate_heuristic(self, columns: Array) -> Array:
        rows = lax.broadcasted_iota(np.int32, columns.shape, 0)
        return self._invert_lengths(rows, columns, self.get_length(rows, columns))

    def candidates(self, count: int) -> Array:
        if count <= self.nearest_cities.shape[1]:
            return jnp.asarray(self.nearest_cities[:, :count])
        return super().candidates(count)

    def improve(self, solution: Array, search: Search) -> Array:
        descend = descend_first_improvement if search.sequential else descend_steepest
        return descend(self, solution, search.method)

    def pad(self) -> Self:
        size = add_to_size(n := pad_size(self.n, is_fine=True), self.size - self.n)
        tables = (
            "nearest_cities",
            "neighbours",
            "neighbour_lengths",
            "fixed_adjacency",
            "start_cities",
        )
        return self.with_padded_fields(
            n=n,
            lengths=self.lengths.pad(size),
            start_count=PaddedSize(size, np.int32(self.start_count)),
            **{name: pad_table(getattr(self, name), (size,)) for name in tables},
        )

    def pad_solution(self, solution: Any) -> Any:
        return pad_array(solution, [pad_size(self.n, is_fine=True) + self.size - self.n])

    def trim_solution(self, solution: Any) -> Any:
        return solution[: self.size]

    def recommended(self, **settings: Any) -> Any:
        if settings.get("local_search", "3opt") is None:
            return max_min_ant_system(**settings)
        return focused_colony(**settings)

    @property
    def fallback_builder(self) -> Callable[[], np.ndarray] | None:
        return get_fallback_builder(self.exact)

    def build_initial_solution(self) -> np.ndarray:
        tour, lengths = build_greedy_tour(self.exact), self.lengths
        if self.directed and isinstance(lengths, TabulatedLengths) and self.n <= MAX_PATCHED_CITIES:
            patched_tour = build_patched_tour(self.exact, lengths, self.scale.penalty)
            return self.merge_solutions(tour, patched_tour)
        return tour

    def user_form(self, solution: np.ndarray) -> np.ndarray:
        return self.exact.to_order(solution)

    def to_search_form(self, solution: Any) -> np.ndarray:
        return self.exact.to_tour(solution)

    def merge_solutions(self, solution: np.ndarray, other: np.ndarray) -> np.ndarray:
        return merge_tours(self.lengths, self.directed, solution, other)

    def get_display_coordinates(self) -> np.ndarray:
        """Return the cities' coordinates in plots, [n, 2]."""
        return compute_layout(self.exact) if self.exact.display is None else self.exact.display

    def compute_fingerprint(self) -> str:
        instance = self.exact
        options = f"{instance.metric} {instance.rounding} {instance.directed} {instance.is_open}"
        arrays = [instance.coordinates, instance.matrix, instance.required_edges.astype(np.int64)]
        return f"{options} {compute_digest(arrays)}"

    def _apply_fixed_edges(self, partial: PartialTour, columns: Array, enterable: Array) -> Array:
        """Return `enterable`, or only the forced city if the ant has reached a fixed edge."""
        if (adjacency := self.fixed_adjacency) is None:
            return enterable
        forced = _find_forced_city(self.symmetric, adjacency, partial.city, partial.previous)
        return jnp.where(forced >= 0, columns.astype(jnp.int32) == forced, enterable)

    def _invert_lengths(self, row: Array, columns: Array, lengths: Array) -> Array:
        """Return a finite 1 / `lengths`, with 0 for missing edges, the dummy city and padding."""
        is_last_resort = (lengths >= decode_tables(self.scale.penalty)) | (columns == row)
        is_last_resort |= columns >= get_size(self.n)
        inverses = 1 / (lengths + self.spacing * np.float32(0.01))
        return jnp.where(is_last_resort, 0, inverses).astype(jnp.float32)


def _find_forced_city(is_symmetric: bool, adjacency: Array, city: Array, previous: Array) -> Array:
    """Return where a fixed edge leads an ant that has come from `previous` to `city`, or -1."""
    forced, other = get_item(adjacency, city)
    if not is_symmetric:
        return forced
    forced = jnp.where((forced < 0) | (forced == previous), other, forced)
    return jnp.where(forced == previous, -1, forced)


def tsp(
    coordinates: Any = None,
    *,
    matrix: Any = None,
    latlon: Any = None,
    metric: str = "euclidean",
    rounding: str = "none",
    open: bool = False,
    start: int | None = None,
    end: int | None = None,
    fixed_edges: Any = None,
    missing_edges: Any = None,
    directed: bool = False,
    warm_start: Any = None,
    optimum: float | None = None,
    name: str = "tsp",
    names: Any = None,
    display: Any = None,
) -> TSP:
    """Create a travelling salesman problem from one of `coordinates`, `matrix` and `latlon`.

    Args:
        coordinates: [n, 2] or [n, 3].
        matrix: [n, n], the cost from each row to each column. It may be asymmetric or negative.
            `inf` is a missing edge, and the diagonal is ignored. It may be a SciPy sparse array or
            a NetworkX graph, also as the first argument. Absent edges are then missing edges.
        latlon: [n, 2], latitudes and longitudes in degrees. Costs are great-circle kilometres.
        metric: For `coordinates`: "euclidean", "manhattan", "maximum", or TSPLIB's "att", "geo",
            "xray1" or "xray2".
        rounding: For each distance: "none", "nearest", "up" or "down_plus_one".
        open: Whether to find a path, which does not return to its start.
        start: The index of the first city.
        end: The index of the last city. It implies `open`.
        fixed_edges: Pairs of cities that must be adjacent.
        missing_edges: Pairs of cities that must not be adjacent.
        directed: Whether those pairs are one-way, as they always are if `matrix` is asymmetric.
        warm_start: [n], an initial visiting order.
        optimum: A target cost. A run that reaches it ends as solved.
        name: The problem's label in results.
        names: A name for each city; by default the labels of a graph or a pandas `matrix`.
        display: [n, 2], the cities' coordinates in plots.

    Returns:
        The problem of finding the visiting order, [n], with the least sum of edge costs.
    """
    instance = Instance(
        *resolve_geometry(coordinates, matrix, latlon, metric),
        rounding=rounding,
        directed=directed,
        is_open=open,
        start=start,
        end=end,
        fixed_edges=fixed_edges,
        names=names,
        display=display,
        optimum=optimum,
    )
    instance, adjacency = validate_tsp_instance(instance, missing_edges), None
    if len(instance.required_edges):
        adjacency = np.array(PathSet(instance).adjacency, np.int32)
    fields: dict[str, Any] = {"n": instance.n, "name": str(name), "directed": instance.directed}
    if get_fallback_builder(instance):
        draft = create_draft(TSP, **fields)
        publish_draft("tsp", lambda: draft.with_options(instance, optimum, warm_start))
    fields |= build_distance_fields(instance)
    start_cities = _find_start_cities(instance, adjacency)
    fields |= {"start_cities": start_cities, "start_count": len(start_cities)}
    problem = TSP(**fields, fixed_adjacency=adjacency)
    return problem.with_options(instance, optimum, warm_start)


def _find_start_cities(instance: Instance, adjacency: np.ndarray | None) -> np.ndarray:
    """Return the cities that no fixed edge must enter, or all cities if the tour is fixed."""
    cities = np.arange(instance.tour_size, dtype=np.int32)
    if adjacency is None:
        return cities[: instance.n]
    starts = cities[adjacency[:, 1] < 0 if instance.directed else adjacency.min(axis=1) < 0]
    if adjacency[instance.n :].max(initial=-1) < 0:
        starts = starts[starts < instance.n]
    return starts if len(starts) else cities


@forward_options
def read_tsp(path: str | PathLike[str], table: str | None = None, **options: Any) -> TSP:
    """Read a travelling salesman problem.

    Args:
        path: A TSPLIB file or a delimited table.
        table: The table's contents, if they are ambiguous: "coordinates", "matrix" or "latlon".
        **options: Those of `tsp`. They override the file, except that `fixed_edges` and
            `missing_edges` are added to the file's.
    """
    return build_tsp_from_cities(read_cities(path, table), **options)


def build_tsp_from_cities(cities: Cities, **options: Any) -> TSP:
    """Create the problem from the result of `read_cities`, with the `options` of `read_tsp`."""
    arguments = cities._asdict()
    if (edges := arguments.pop("edges")) is not None:
        n = len(arguments["coordinates"] if arguments["matrix"] is None else arguments["matrix"])
        validate_size("with a list of edges, the number of cities", n, 2, MAX_MATRIX_CITIES)
        is_missing = ~np.eye(n, dtype=bool)
        is_missing[tuple(edges.T)] = False
        is_missing = is_missing if cities.directed else is_missing & is_missing.T
        arguments["missing_edges"] = np.argwhere(is_missing)
    for name in ("fixed_edges", "missing_edges"):
        if arguments.get(name) is not None and options.get(name) is not None:
            options[name] = [*arguments[name], *options[name]]
    return tsp(**arguments | {name: value for name, value in options.items() if value is not None})
