"""Partition crossover of two tours, on the host (Whitley, Hains and Howe, 2009).

It does without SciPy's graph routines, whose import takes longer than a small search.
"""

import numpy as np

from acojax.problems.components import label_components
from acojax.problems.tsp.distances import Lengths


def merge_tours(
    lengths: Lengths, is_directed: bool, tour: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """Return a tour that is no longer than `tour` or `other`.

    The edges in which they differ form connected components. If both tours pair the same entries
    and exits of a component, it can be taken from either, independently of the rest. All other
    components are taken from one tour together.
    """
    size, cities = len(tour), np.arange(len(tour))
    adjacency = np.empty((2, 2, size), int)  # [tour, successor or predecessor, city]
    for rows, parent in zip(adjacency, (tour, other), strict=True):
        rows[:, parent] = np.roll(parent, -1), np.roll(parent, 1)
    successors, other_predecessors = adjacency[:, 0], adjacency[::-1, 1]
    is_exclusive = (successors != successors[::-1]) & (
        (successors != other_predecessors) | is_directed
    )
    if not is_exclusive.any():
        return tour
    (parents, origins), targets = np.nonzero(is_exclusive), successors[is_exclusive]
    components = label_components(np.column_stack([origins, targets]), size)

    is_incident = np.isin(cities, np.append(origins, targets))
    exits = [_pair_entries(x[is_incident[x]], components, is_directed) for x in (tour, other)]
    components[np.isin(components, components[(exits[0] != exits[1]).any(axis=0)])] = size
    signed_lengths = (1.0 - 2 * parents) * lengths.get_edges_on_host(origins, targets)
    is_from_other = np.bincount(components[origins], signed_lengths, size + 1)[components] > 0
    if not is_from_other.any():
        return tour
    return _traverse_cycle(np.where(is_from_other, adjacency[1], adjacency[0]))


def _traverse_cycle(adjacency: np.ndarray) -> np.ndarray:
    """Return the cities from city 0 on, given the two neighbours of each, [2, city]."""
    successors, predecessors, tour = adjacency[0].data, adjacency[1].data, [0]
    previous, city = 0, successors[0]
    while city:
        tour.append(city)
        successor = successors[city]
        previous, city = city, predecessors[city] if successor == previous else successor
    return np.array(tour, np.int32)


def _pair_entries(visits: np.ndarray, components: np.ndarray, is_directed: bool) -> np.ndarray:
    """Map each city at which `visits` enters or leaves a component to that visit's other end."""
    is_exit = components[visits] != np.roll(components[visits], -1)
    exits, entries = visits[is_exit], np.roll(np.roll(visits, -1)[is_exit], 1)
    partners = np.full((2, len(components)), -1)
    partners[0, entries], partners[int(is_directed), exits] = exits, entries
    return partners
