"""Ant colony optimisation in pure-functional JAX."""


class _LazyModules:
    def __contains__(self, module: str) -> bool:
        return module != "acojax.sources"  # It records the state of the files at this moment.


__lazy_modules__ = _LazyModules()  # each name loads its module, and JAX, when it is first used

from acojax import colony
from acojax.analysis.ioh import export_ioh
from acojax.analysis.report import format_summary
from acojax.analysis.statistics import RankTest, bootstrap, quantiles, rank_test, summarise
from acojax.backend.devices import one_core
from acojax.backend.file_cache import enable_compilation_cache
from acojax.bits.eda import cga, mmas_ib, pbil, umda
from acojax.bits.functions.custom import bit_function
from acojax.bits.functions.leading_ones import deceptive_leading_blocks, leading_ones
from acojax.bits.functions.linear import binary_value, linear, onemax, random_linear
from acojax.bits.functions.maxsat import maxsat
from acojax.bits.functions.noise import noisy
from acojax.bits.functions.unitation import cliff, jump, needle, plateau
from acojax.bits.indicators import (
    acceptance_probability,
    border_count,
    expected_fitness,
    fitness_variance,
    indicators,
    poisson_binomial,
)
from acojax.bits.mutation import ea, rls
from acojax.bits.pheromones import Pheromones
from acojax.bits.single_ant import mmas, one_ant
from acojax.bits.theory import ea_expected_evaluations
from acojax.colony.algorithm import Colony
from acojax.colony.conformance import check_problem
from acojax.colony.expectation import expected_update
from acojax.colony.model_based import cross_entropy, stochastic_gradient
from acojax.colony.problem import ConstructionProblem
from acojax.colony.recipes import (
    ant_colony_system,
    ant_system,
    elitist_ant_system,
    hyper_cube,
    max_min_ant_system,
    rank_based_ant_system,
)
from acojax.continuous.aco_r import aco_r
from acojax.continuous.minimize import MinimizeResult, minimize
from acojax.continuous.problem import real_vector
from acojax.engine.interfaces import Algorithm, Problem, beats, labelled
from acojax.engine.metrics import window_average
from acojax.engine.random import run_key
from acojax.formats.dimacs import Formula, read_cnf
from acojax.formats.graphs import read_parts, write_parts
from acojax.formats.proben1 import DataSet, Examples, read_proben1
from acojax.formats.qaplib import read_assignment, write_assignment
from acojax.formats.solution_files import read_routes, read_tour, write_routes, write_tour
from acojax.formats.time_windows import write_single_machine
from acojax.hybrids.auxiliary import auxiliary
from acojax.hybrids.beam import beam
from acojax.hybrids.multilevel import multilevel
from acojax.hybrids.propagation import propagation
from acojax.plotting.graphs import plot_partition, plot_tree
from acojax.plotting.scaling import plot_scaling
from acojax.plotting.solutions import (
    plot_gantt,
    plot_routes,
    plot_tour,
    plot_windows,
    save_solution_plot,
)
from acojax.plotting.sweep_plots import (
    plot_ecdf,
    plot_fixed_budget,
    plot_fixed_target,
    plot_trace,
    save_plots,
    thin,
)
from acojax.problems.black_box import assignment, bit_string, permutation, subset, wandering_colony
from acojax.problems.cvrp.problem import cvrp, read_cvrp, rebuilding_colony
from acojax.problems.kct.instance import grid_graph, random_graph
from acojax.problems.kct.problem import kct, read_kct
from acojax.problems.knapsack import knapsack, read_knapsack
from acojax.problems.partition.problem import partition, read_partition
from acojax.problems.qap import qap, read_qap
from acojax.problems.shop.instance import taillard, taillard_benchmark
from acojax.problems.shop.problem import job_shop, open_shop, read_job_shop, read_open_shop
from acojax.problems.sop import read_sop, sop
from acojax.problems.time_windows.instance import random_jobs
from acojax.problems.time_windows.problem import (
    read_single_machine,
    read_tsptw,
    single_machine,
    tsptw,
)
from acojax.problems.tsp.focused import focused_colony
from acojax.problems.tsp.problem import read_tsp, tsp
from acojax.pytrees import pytree, static
from acojax.runtime.run import RunResult, run
from acojax.solver.incumbent import Solution
from acojax.solver.solve import solve
from acojax.sources import get_source_digest as _  # noqa: F401
from acojax.sweeps.plan import placement
from acojax.sweeps.replay import replay
from acojax.sweeps.store import load
from acojax.sweeps.sweep import sweep
from acojax.table import Table
from acojax.version import VERSION as __version__  # noqa: F401

__all__ = [
    "Algorithm",
    "Colony",
    "ConstructionProblem",
    "DataSet",
    "Examples",
    "Formula",
    "MinimizeResult",
    "Pheromones",
    "Problem",
    "RankTest",
    "RunResult",
    "Solution",
    "Table",
    "acceptance_probability",
    "aco_r",
    "ant_colony_system",
    "ant_system",
    "assignment",
    "auxiliary",
    "beam",
    "beats",
    "binary_value",
    "bit_function",
    "bit_string",
    "bootstrap",
    "border_count",
    "cga",
    "check_problem",
    "cliff",
    "colony",
    "cross_entropy",
    "cvrp",
    "deceptive_leading_blocks",
    "ea",
    "ea_expected_evaluations",
    "elitist_ant_system",
    "enable_compilation_cache",
    "expected_fitness",
    "expected_update",
    "export_ioh",
    "fitness_variance",
    "focused_colony",
    "format_summary",
    "grid_graph",
    "hyper_cube",
    "indicators",
    "job_shop",
    "jump",
    "kct",
    "knapsack",
    "labelled",
    "leading_ones",
    "linear",
    "load",
    "max_min_ant_system",
    "maxsat",
    "minimize",
    "mmas",
    "mmas_ib",
    "multilevel",
    "needle",
    "noisy",
    "one_ant",
    "one_core",
    "onemax",
    "open_shop",
    "partition",
    "pbil",
    "permutation",
    "placement",
    "plateau",
    "plot_ecdf",
    "plot_fixed_budget",
    "plot_fixed_target",
    "plot_gantt",
    "plot_partition",
    "plot_routes",
    "plot_scaling",
    "plot_tour",
    "plot_trace",
    "plot_tree",
    "plot_windows",
    "poisson_binomial",
    "propagation",
    "pytree",
    "qap",
    "quantiles",
    "random_graph",
    "random_jobs",
    "random_linear",
    "rank_based_ant_system",
    "rank_test",
    "read_assignment",
    "read_cnf",
    "read_cvrp",
    "read_job_shop",
    "read_kct",
    "read_knapsack",
    "read_open_shop",
    "read_partition",
    "read_parts",
    "read_proben1",
    "read_qap",
    "read_routes",
    "read_single_machine",
    "read_sop",
    "read_tour",
    "read_tsp",
    "read_tsptw",
    "real_vector",
    "rebuilding_colony",
    "replay",
    "rls",
    "run",
    "run_key",
    "save_plots",
    "save_solution_plot",
    "single_machine",
    "solve",
    "sop",
    "static",
    "stochastic_gradient",
    "subset",
    "summarise",
    "sweep",
    "taillard",
    "taillard_benchmark",
    "thin",
    "tsp",
    "tsptw",
    "umda",
    "wandering_colony",
    "window_average",
    "write_assignment",
    "write_parts",
    "write_routes",
    "write_single_machine",
    "write_tour",
]
