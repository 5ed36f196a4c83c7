"""The data of a vehicle routing problem: the host instance, and the tables of compiled code."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from acojax.limits import MAX_NODES
from acojax.problems.arithmetic import (
    decode_block,
    decode_items,
    decode_tables,
    find_index_violation,
    find_missing_arc,
    is_within_limit,
    sum_exactly,
)
from acojax.problems.arrays import (
    align_axis,
    check_length,
    get_node_labels,
    reject_entries,
    to_float_array,
    validate_magnitude,
    validate_shape,
    validate_square,
)
from acojax.problems.base import BuiltinProblem
from acojax.problems.tsp.instance import Instance as TSPInstance
from acojax.problems.tsp.instance import compute_layout, resolve_geometry, validate_tsp_instance
from acojax.pytrees import label, pytree, static
from acojax.validation import validate_size


@dataclass(frozen=True, eq=False)
class Instance:
    """The `HostInstance` for `cvrp`. A solution lists routes: lists of nodes without the depot."""

    matrix: np.ndarray  # [n, n]: the cost and the travel time from each row to each column, or inf.
    demands: np.ndarray  # [n], with 0 at the depot.
    capacity: float
    depot: int
    max_length: float | None  # The limit on one route's travel and service time.
    service_time: np.ndarray  # [n], with 0 at the depot.
    vehicles: int | None  # The limit on the number of non-empty routes.
    display: np.ndarray | None
    name: str
    names: list[str] | None = None

    plot_name: ClassVar[str] = "routes"

    @property
    def n(self) -> int:
        """The number of nodes, including the depot."""
        return len(self.matrix)

    def get_edge_lengths(self, route: Any) -> np.ndarray:
        """Return the length of each edge from the depot, along `route` and back."""
        stops = np.array([self.depot, *route, self.depot], int)
        return self.matrix[stops[:-1], stops[1:]]

    def violation(self, solution: Any) -> str | None:
        try:
            visits = [node for route in solution for node in route]
        except TypeError:
            return "expected a list of routes, each a list of nodes"
        if violation := find_index_violation(visits, self.n, "node", is_complete=False):
            return violation
        if self.depot in visits:
            return f"a route lists the depot, node {self.depot}"
        if violation := find_index_violation(
            [self.depot, *visits], self.n, "node", is_complete=True
        ):
            return violation
        for index, route in enumerate(solution):
            if violation := self._find_route_violation(np.asarray(route, int)):
                return f"route {index} {violation}"
        route_count = sum(len(route) > 0 for route in solution)
        if self.vehicles is not None and route_count > self.vehicles:
            return f"there are {route_count:,} routes, but vehicles is {self.vehicles:,}"
        return None

    def cost(self, solution: Any) -> float:
        if self.violation(solution):
            return math.inf
        return sum_exactly(np.concatenate([self.get_edge_lengths(route) for route in solution]))

    @cached_property
    def infeasibility_reason(self) -> str | None:
        """A simple proof that no solution exists. None does not imply that one exists."""
        demands, capacity, vehicles = self.demands, self.capacity, self.vehicles
        node = int(demands.argmax())
        if not is_within_limit(demand := sum_exactly(demands[[node]]), capacity):
            excess = f"{demand:.15g}, above the capacity of {capacity:.15g}"
            return f"node {node} (counting from 0) has a demand of {excess}"
        load = sum_exactly(demands)
        if vehicles is not None and not is_within_limit(load, vehicles * capacity):
            fleet_capacity = f"{vehicles:,} times {capacity:.15g}"
            return f"the demands add up to {load:.15g}, but the fleet carries {fleet_capacity}"
        return None if self.max_length is None else self._find_unreachable_node(self.max_length)

    def _find_unreachable_node(self, max_length: float) -> str | None:
        matrix, service, depot = self.matrix, self.service_time, self.depot
        round_trips = matrix[depot] + service + matrix[:, depot]
        if round_trips.max() > max_length:  # A detour may be faster than the direct edge.
            outbound, inbound = (compute_arrivals(x, service, depot) for x in (matrix, matrix.T))
            round_trips = outbound + service + inbound
        node = int(round_trips.argmax())
        if is_within_limit(length := sum_exactly(round_trips[[node]]), max_length):
            return None
        excess = f"{length:.15g}, above the max_length limit of {max_length:.15g}"
        return f"a route through node {node} (counting from 0) takes at least {excess}"

    def _find_route_violation(self, route: np.ndarray) -> str | None:
        if violation := find_missing_arc(self.matrix, np.r_[self.depot, route, self.depot], "node"):
            return f"is infeasible: {violation}"
        if not is_within_limit(load := sum_exactly(self.demands[route]), self.capacity):
            return f"carries {load:.15g}, above the capacity of {self.capacity:.15g}"
        length = sum_exactly(np.append(self.get_edge_lengths(route), self.service_time[route]))
        if self.max_length is not None and not is_within_limit(length, self.max_length):
            return f"takes {length:.15g}, above the max_length limit of {self.max_length:.15g}"
        return None


@pytree
class RoutingTables(BuiltinProblem):
    """The fields of `CVRP` and their accessors, which the ants and the local search share.

    The depot is node 0 here. Amounts that have a limit are integers of `Units`.
    """

    name: str = label()
    n: int = static()
    symmetric: bool = static()
    lengths: Any  # [n * n], by origin and then by target.
    transposed_lengths: Any
    length_unit: Any  # The cost of a length of 1.
    neighbour_distance: Any  # The median length from a node to its nearest neighbour.
    demands: Any
    capacity: Any
    service_times: Any
    max_length: Any  # Or None.
    return_times: Any  # With `max_length`, one or two blocks [n] of times reserved for the return.
    vehicles: Any  # Or None.
    penalty: Any  # For each route beyond `vehicles`. It exceeds the length of any solution.
    neighbours: Any  # [n, k]: customers by distance from each node. A customer lists itself first.
    insertion_ranks: Any  # [3, n]: by demand, and by distance from the depot up and down.
    missing_length: Any = None  # That of a missing arc, if any. With `max_length` a power of two.
    optimum: Any = None
    warm_start: Any = None

    def get_length(self, origins: Array, targets: Array) -> Array:
        return decode_items(self.lengths, origins * int(self.n) + targets)

    def get_lengths_from(self, node: Any) -> Array:
        return decode_block(self.lengths, node, int(self.n))

    def get_lengths_to(self, node: Any) -> Array:
        return decode_block(self.transposed_lengths, node, int(self.n))

    def compute_duration(self, lengths: Array) -> Array:
        """Return the time of an edge or a detour. Missing arcs take none: the cost rejects them."""
        if self.missing_length is None:
            return lengths
        half = decode_tables(self.missing_length) >> 1
        return ((lengths + half) & (2 * half - 1)) - half

    def compute_fleet_penalty(self, route_count: Array) -> Any:
        if self.vehicles is None:
            return np.float32(0)
        penalty = decode_tables(self.penalty)
        return penalty * jnp.maximum(route_count - self.vehicles, 0).astype(jnp.float32)


def validate_instance(
    coordinates: Any = None,
    *,
    matrix: Any = None,
    latlon: Any = None,
    metric: str = "euclidean",
    rounding: str = "none",
    demands: Any,
    capacity: Any,
    depot: Any = 0,
    max_length: Any = None,
    service_time: Any = 0,
    vehicles: Any = None,
    name: str = "cvrp",
    display: Any = None,
) -> Instance:
    """Return the instance for the arguments of `cvrp`, or raise a `ValueError`."""
    coordinates, matrix, metric = resolve_geometry(coordinates, matrix, latlon, metric)
    names = get_node_labels(matrix)
    if matrix is not None:  # Unlike the TSP, reject negative lengths.
        matrix = validate_square("matrix", matrix, "nodes", MAX_NODES)
        np.fill_diagonal(matrix, 0)
        validate_magnitude("matrix", matrix, has_arcs=True)
    geometry = TSPInstance(coordinates, matrix, metric, rounding, display=display)
    matrix, display = _tabulate_lengths(geometry, "coordinates" if latlon is None else "latlon")
    demands, service_time = (align_axis(x, names) for x in (demands, service_time))
    depot = validate_size("depot", depot, 0, len(matrix) - 1)
    is_depot = np.arange(len(matrix)) == depot
    service_time = to_float_array("service_time", 0 if service_time is None else service_time)
    if not service_time.ndim:
        service_time = np.where(is_depot, 0, _validate_amount("service_time", service_time))
    return Instance(
        matrix=matrix,
        demands=_validate_node_amounts("demands", demands, is_depot),
        capacity=_validate_amount("capacity", capacity),
        depot=depot,
        max_length=None if max_length is None else _validate_amount("max_length", max_length),
        service_time=_validate_node_amounts("service_time", service_time, is_depot),
        vehicles=None if vehicles is None else validate_size("vehicles", vehicles, 1, 10**9),
        display=display,
        name=str(name),
        names=names,
    )


def _tabulate_lengths(geometry: TSPInstance, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the matrix [n, n] and any display [n, 2]. Errors call the coordinates `name`."""
    geometry = validate_tsp_instance(geometry, None)
    check_length(geometry.coordinates, "nodes", 2, MAX_NODES, name)
    matrix, display = geometry.compute_matrix(), geometry.display
    np.fill_diagonal(matrix, 0)
    if geometry.matrix is None:
        validate_magnitude(name, geometry.coordinates, is_signed=True)
        validate_magnitude(f"the distance between {name}", matrix)
        display = compute_layout(geometry) if display is None else display
    return matrix, display


def _validate_amount(name: str, value: Any) -> float:
    return float(validate_magnitude(name, validate_shape(name, value, (), "one number")))


def _validate_node_amounts(name: str, values: Any, is_depot: np.ndarray) -> np.ndarray:
    expected = f"{len(is_depot):,} numbers, one for each node with 0 for the depot"
    values = validate_magnitude(name, validate_shape(name, values, is_depot.shape, expected))
    reject_entries(name, values, is_depot & (values != 0), "0 at the depot")
    return values


def compute_arrivals(matrix: np.ndarray, service_times: np.ndarray, source: int) -> np.ndarray:
    """Return the earliest arrival times by Dijkstra's algorithm, with service at every stop."""
    arrivals, is_pending = matrix[source].copy(), np.ones(len(matrix), bool)
    for _ in range(len(matrix)):
        node = np.where(is_pending, arrivals, np.inf).argmin()
        is_pending[node] = False
        np.minimum(arrivals, arrivals[node] + service_times[node] + matrix[node], out=arrivals)
    return arrivals


def build_fallback_routes(instance: Instance) -> list[list[int]]:
    """Return nearest-neighbour routes without compiling. A route's first customer need not fit."""
    matrix, depot = instance.matrix, instance.depot
    max_length = np.inf if instance.max_length is None else instance.max_length
    return_lengths = instance.service_time + matrix[:, depot]
    unserved = np.delete(np.arange(instance.n), depot)
    routes: list[list[int]] = []
    while len(unserved):
        route: list[int] = []
        node, load, length = depot, 0.0, 0.0
        while len(unserved):
            distances = matrix[node].take(unserved)
            can_fit = load + instance.demands[unserved] <= instance.capacity
            can_fit &= length + distances + return_lengths[unserved] <= max_length
            allowed_distances = np.where(can_fit, distances, np.inf)
            index = allowed_distances.argmin()
            if route and allowed_distances[index] == np.inf:
                break
            route.append(node := int(unserved[index]))
            load += instance.demands[node]
            length += distances[index] + instance.service_time[node]
            unserved = np.delete(unserved, index)
        routes.append(route)
    return routes
