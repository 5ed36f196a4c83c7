"""The connected components of a graph, without SciPy, which is slow to import."""

import numpy as np


def label_components(edges: np.ndarray, n: int) -> np.ndarray:
    """Return [n]: the lowest vertex in each vertex's component."""
    roots, (first, second) = np.arange(n), edges.T
    while (is_between_trees := first != second).any():
        first, second = first[is_between_trees], second[is_between_trees]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while (roots != (ancestors := roots[roots])).any():
            roots = ancestors
        first, second = roots[first], roots[second]
    return roots
