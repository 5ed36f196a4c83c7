"""Focused ACO, the default for the TSP: an ant chooses a few edges and copies the rest."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_block, get_item, update_in_place_if
from acojax.colony.algorithm import Colony
from acojax.colony.annealing import Tempered
from acojax.colony.ant import proportional
from acojax.colony.recipes import validate_construction_settings
from acojax.colony.stagnation import Between
from acojax.colony.state import ColonyState, Trails
from acojax.colony.update import IterationBest, Update
from acojax.engine.iterative import Ants
from acojax.engine.random import Stream, draw_uint32, to_exponential, to_uniform
from acojax.padding import get_size
from acojax.problems.arithmetic import decode_tables
from acojax.problems.tsp.local_search import (
    DescentState,
    Move,
    TourProblem,
    process_queue,
    wrap_index,
)
from acojax.pytrees import pytree, static
from acojax.validation import validate_number, validate_probability, validate_size


def focused_colony(
    rho: Any = 0.1,
    *,
    ants: int | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    candidates: int = 10,
    local_search: str = "3opt",
    jumps: int = 6,
    stretch: Any = 200,
    temperature: Any = 1.5,
    cooling: int = 500,
    renews: bool = False,
) -> Colony:
    """Create Focused ACO (Skinderowicz, 2022) with simulated annealing, for `tsp` and `sop`.

    An ant modifies the current tour. From city i it chooses a new successor j with probability
    proportional to tau_ij^alpha * eta_ij^beta, moves a segment that begins at j behind i, and
    continues from the segment's end. Local search then runs around the changed edges. A tour that
    is longer by d is accepted with probability exp(-d / T). Pheromones are in [0.1, 1].

    Args:
        rho: The evaporation rate.
        ants: The ants per iteration; by default n / 4, clipped to [100, 5000].
        alpha: The exponent of the pheromone tau.
        beta: The exponent of eta = 1 / length.
        candidates: The length of a city's candidate list. Only these edges have pheromones.
        local_search: "2opt", "oropt" or "3opt".
        jumps: The number of edges that an ant chooses.
        stretch: The maximum number of cities in a moved segment.
        temperature: T, in units of the median difference between a city's sixth and first
            shortest edges.
        cooling: The number of ants per city in one cooling cycle of `solve`.
        renews: Whether each cycle starts from a tour that is constructed from the pheromones.
    """
    if local_search is None:
        raise ValueError("local_search of focused_colony must be a method such as '3opt', not None")
    construction = Focused(
        **validate_construction_settings(ants, alpha, beta, candidates, local_search),
        jumps=validate_size("jumps", jumps, 1, 1000),
        stretch=validate_number("stretch", stretch, 1, 1e6),
        temperature=validate_number("temperature", temperature, 0, 1e6),
        cooling=validate_size("cooling", cooling, 1, 10**6),
        restart_iteration=np.int32(0) if renews else None,
    )
    low, high = (validate_probability("limit", x) for x in (0.1, 1))
    rho = validate_probability("rho", rho)
    update = Update(rho, (IterationBest(),), low, Between(low, high), normalised=True)
    return Colony(construction, update, "focused", trails="candidates")


@pytree
class Focused(Tempered):
    """The construction rule of `focused_colony`, which documents the fields."""

    jumps: int = static()
    stretch: Array
    cooling: int = static()

    supports_padding = True

    def get_problem_class(self) -> tuple[type, str]:
        return TourProblem, "tsp and sop"

    def get_default_ant_count(self, problem: Any) -> int:
        return min(max(100, problem.n // 4), 5000)

    def get_cycle_length(self, problem: Any) -> float:
        return self.cooling * problem.n / get_size(self.ants)

    def get_default_iterations(self, problem: Any) -> int:
        ant_count = min(problem.n**2 * 10, problem.n * 500, max(10**6, problem.n * 30))
        return -(-ant_count // self.ants)

    def build(
        self, problem: TourProblem, state: ColonyState, initial: Array, sequential: bool
    ) -> tuple[Trails, Ants]:
        weights, candidates = (
            self.compute_candidate_weights(state.trails).ravel(),
            state.trails.candidates.ravel(),
        )
        # Until a tour avoids all missing edges, the temperature is far above the edge lengths.
        penalty = decode_tables(problem.scale.penalty)
        is_feasible = state.best_so_far.costs < penalty
        temperature = jnp.where(is_feasible, self.temperature * problem.length_spread, penalty / 8)

        def run_ant(ant: Array, carry: tuple[DescentState, Any]) -> tuple[DescentState, Any]:
            descent, current = carry
            bits = draw_uint32(state.key, state.t.add(ant), Stream.CANDIDATE, self.jumps + 1)
            uniforms = to_uniform(bits[0]), to_uniform(bits[1])

            def add_edge(step: Array, carry: tuple[DescentState, Array]) -> Any:
                draws = (get_item(x, step) for x in uniforms)
                return self._move_segment(problem, weights, candidates, *carry, *draws)

            city = (bits[0][-1] % jnp.uint32(get_size(problem.size))).astype(jnp.int32)
            descent, _ = lax.fori_loop(0, self.jumps, add_edge, (descent, city))
            descent = process_queue(problem, descent, self.local_search or "3opt")
            is_accepted = descent.gain + temperature * to_exponential(bits[1][-1]) >= 0
            proposal = descent.tour, descent.indices
            current = update_in_place_if(is_accepted, lambda _: proposal, current)
            tour, indices = update_in_place_if(~is_accepted, lambda _: current, proposal)
            gain = jnp.zeros_like(descent.gain)
            return descent._replace(tour=tour, indices=indices, gain=gain), current

        tour, is_new = self.get_current_solution(problem, state, sequential)
        descent = DescentState.from_tour(problem, tour, is_new)
        descent, _ = lax.fori_loop(0, get_size(self.ants), run_ant, (descent, descent[:2]))
        return state.trails, Ants(descent.tour[None], problem.cost(descent.tour)[None])

    def _move_segment(
        self,
        tsp: TourProblem,
        weights: Array,
        candidates: Array,
        descent: DescentState,
        city: Array,
        *uniforms: Array,
    ) -> tuple[DescentState, Array]:
        """Move a segment that begins at a sampled candidate behind `city`. Also return its end."""
        size, count = get_size(tsp.size), self.candidates
        view = descent.get_view(wrap_index(get_item(descent.indices, city) + 1, size), 1)
        choices, successor = get_block(candidates, city, count), view.get_city(0)
        rank = proportional(get_block(weights, city, count) * (choices != successor), uniforms[0])
        first = get_item(choices, rank)
        start = view.get_offset(first)
        length = jnp.ceil(uniforms[1] * jnp.minimum(self.stretch, size / 2)).astype(jnp.int32)
        stop = jnp.minimum(start + length, size - 1)
        before, last, after = view.get_city(start - 1), view.get_city(stop - 1), view.get_city(stop)
        get_gain, get_length = tsp.get_removal_gain, tsp.get_length
        removed = get_gain(city, successor) + get_gain(before, first) + get_gain(last, after)
        added = get_length(city, first) + get_length(last, successor) + get_length(before, after)
        move = Move(removed - added, stop, start, jnp.bool_(True), jnp.bool_(True))
        is_valid = (rank >= 0) & (start > 0) & (start < stop) & (removed > -jnp.inf)
        is_valid = tsp.is_move_feasible(view, move, is_valid)
        return update_in_place_if(
            is_valid, lambda x: (x[0].apply_move(view.origin, 1, move), last), (descent, first)
        )
