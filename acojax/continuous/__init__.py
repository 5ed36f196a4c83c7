"""Continuous optimisation: ACO_R, its problems, and `minimize`."""
