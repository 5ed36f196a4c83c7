"""ACO_R (Socha and Dorigo 2008; section 5 of Blum's survey), its state and its restarts.

A search lasts from one filling of the archive to the next, and a round is a cycle of searches.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import get_item, materialise, update_if
from acojax.backend.reductions import count_true
from acojax.continuous.archive import (
    Archive,
    RandomSamples,
    compute_axis_step,
    compute_rotated_step,
    sample_index,
)
from acojax.engine.counter import WideCounter
from acojax.engine.interfaces import Problem, labelled
from acojax.engine.iterative import Ants, Iterative
from acojax.engine.objective import FunctionProblem
from acojax.engine.sampler import ELEMENTS_PER_STEP
from acojax.limits import MAX_ARCHIVE_ELEMENTS, MAX_ARCHIVE_SIZE, check_limit
from acojax.pytrees import pytree, static
from acojax.validation import validate_choice, validate_number, validate_size

_DEFAULT_ARCHIVE_SIZE = 50  # Socha's.
_MAX_DEFAULT_ROTATED = 30  # Variables. With rotation, an ant's time grows with their cube.
_MEMBERS_PER_ROTATED = 5  # With fewer for each variable, the archive soon loses dimensions.
_DEFAULT_EVALUATIONS_PER_VARIABLE, _MAX_DEFAULT_STEPS = 30_000, 10**8
_INITIAL_STEP_FRACTION = 0.1  # Rprop's first step, relative to the ant's distance from its guide.
_ANTS_PER_INSERTION = 50  # A search with a lower insertion rate is idle,
_MAX_IDLE_ARCHIVES = 20  # and ends once its deficit of ants is this multiple of the archive size.
_MAX_COUNT = 2**30
_NOISE_ULPS = 4  # A difference of up to this many units in the last place is rounding noise.
_MIN_IMPROVEMENT = 1000  # In tolerances, for a round not to count as stagnant.
_BROAD_Q = 0.1
_LOCAL_RADIUS = 0.01  # Around the best point, as a fraction of the starting box.
_MIN_RELATIVE_SPREAD = 0.01  # Of an archive's costs, relative to its gap to the best cost.
_REVISIT_TOLERANCE = 1e-4  # A search that comes this near to the best point so far ends.
_MAX_AXIS_ANTS_PER_VARIABLE = 2000  # After that many, a search without rotation ends.


def aco_r(
    q: Any = 1e-4,
    xi: Any = 0.85,
    *,
    archive: int | None = None,
    ants: int = 2,
    rotation: bool | None = None,
    restarts: str = "same",
    tol: Any = 0.0,
) -> "AcoR":
    """Return ACO_R, ant colony optimisation for continuous domains.

    An archive holds the k best points x^1, ..., x^k in order of cost. Each ant selects the member
    of rank j as its guide with probability p_j, and samples each direction i from
    N(x_i^j, sigma_ij^2):

        p_j = w_j / sum_l w_l                             (Eq. 13 of Blum's survey)
        w_j = exp(-(j - 1)^2 / (2 q^2 k^2))               (Eq. 14)
        sigma_ij = xi * sum_l |x_i^l - x_i^j| / (k - 1)   (Eq. 15)

    Source: K. Socha and M. Dorigo, "Ant colony optimization for continuous domains", 2008.

    Args:
        q: A larger value spreads the ants over more guides. The default always selects the best.
        xi: A larger value takes longer steps, and converges more slowly.
        archive: k. By default the larger of 50 and n, or with rotation of 50 and 5 n.
        ants: The number of samples in each iteration.
        rotation: Whether the directions follow the archive rather than the axes. It needs k > n.
            By default it is on for 2 to 30 variables, unless k < 2 n.
        restarts: What follows when the archive has converged: the "same" search from new points,
            "varied" searches that suit functions with many minima, or "none".
        tol: The archive has converged when its best and worst members agree to this relative
            tolerance, in cost or in every variable. With 0 they must agree to within rounding.

    Returns:
        An algorithm for a `real_vector` problem, in `run`, `sweep`, `solve` or ask and tell.
    """
    if rotation is not None and not isinstance(rotation, bool | np.bool_):
        raise ValueError(f"rotation must be True, False or None, not {rotation!r}")
    return AcoR(
        q=validate_number("q", q, 1e-12, 1e12),
        xi=validate_number("xi", xi, 1e-6, 100),
        tol=validate_number("tol", tol, 0, 1),
        archive=None if archive is None else validate_size("archive", archive, 2, MAX_ARCHIVE_SIZE),
        ants=validate_size("ants", ants, 1, MAX_ARCHIVE_SIZE),
        rotation=None if rotation is None else bool(rotation),
        restarts=validate_choice("restarts", restarts, ("same", "varied", "none")),
    )


class Box(NamedTuple):
    """The finite lower and upper bounds of the variables, [n] each."""

    low: Any
    high: Any

    @property
    def width(self) -> Any:
        return self.high - self.low

    def interpolate(self, fractions: Any) -> Array:
        return self.clip(self.low + fractions * self.width)

    def clip(self, point: Array) -> Array:
        """Return the nearest point in the box. NaN becomes the lower bound."""
        return jnp.where(point > self.high, self.high, jnp.where(point > self.low, point, self.low))

    def reflect(self, point: Array) -> Array:
        """Mirror `point` at each bound that it exceeds, and clip the result.

        Clipping alone would collapse the archive onto a bound, from which no ant could then move.
        """
        mirrored = jnp.where(point > self.high, self.high - (point - self.high), point)
        return self.clip(jnp.where(point < self.low, self.low + (self.low - point), mirrored))


class BoxProblem(FunctionProblem):
    """What ACO_R requires of a problem: points of this `dtype`, `bounds`, and a starting box."""

    bounds: Box
    start: Box
    dtype: np.dtype

    @property
    @abstractmethod
    def evaluations_per_ant(self) -> int: ...

    @abstractmethod
    def refine(self, point: Array, step_sizes: Array) -> tuple[Array, Array]:
        """Return `point` after the local search, if there is one, and its cost."""


class AcoRState(NamedTuple):
    """The current search, and the best point of all searches.

    Attributes:
        score: The negated cost of `best`.
        age: The number of points that the current search has evaluated.
        idle: The number of recent ants that the archive rejected, less a credit for each insertion.
        search_count: The number of searches that have ended.
        previous_round_best: The best point and its cost at the end of the previous round.
        stagnant_round_count: The number of consecutive rounds without a significant improvement.
    """

    key: Array
    t: WideCounter
    iteration: Array
    archive: Archive
    best: Array
    score: Array
    age: Array
    idle: Array
    search_count: Array
    previous_round_best: Ants
    stagnant_round_count: Array
    accepted: None = None

    @property
    def is_filling(self) -> Array:
        """Whether ants are uniform: until the archive is full and some point was feasible."""
        return (self.age < len(self.archive.costs)) | (self.score == -jnp.inf)

    def record_ant(self, ant: Ants, credit: int, sequential: bool) -> "AcoRState":
        point, cost = ant.solutions, jnp.where(ant.costs > -jnp.inf, ant.costs, jnp.inf)

        def insert(fields: tuple[Archive, Array, Array]) -> tuple[Archive, Array, Array]:
            archive, best, score = fields
            is_best = -cost > score
            best, score = jnp.where(is_best, point, best), jnp.where(is_best, -cost, score)
            return archive.insert(point, cost, rank), best, score

        rank = materialise(self.archive.compute_rank(cost))
        is_inserted = rank < len(self.archive.costs)
        fields = self.archive, self.best, self.score
        archive, best, score = update_if(is_inserted, insert, fields, sequential)
        age = jnp.minimum(self.age + 1, _MAX_COUNT)
        idle = jnp.clip(self.idle + jnp.where(is_inserted, -credit, 1), 0, _MAX_COUNT)
        return self._replace(archive=archive, best=best, score=score, age=age, idle=idle)


@pytree
class AcoR(Iterative):
    """The result of `aco_r`, which describes its fields."""

    q: Any
    xi: Any
    tol: Any
    archive: Any = static()
    ants: int = static()
    rotation: Any = static()
    restarts: str = static()

    name = "aco_r"

    @property
    def population(self) -> int:  # type: ignore[override]
        return self.ants

    @property
    def is_fusible(self) -> bool:
        return True

    def resolve_defaults(self, problem: Problem) -> "AcoR":
        if not isinstance(problem, BoxProblem):
            raise TypeError(f"aco_r needs a problem from acojax.real_vector, not {problem.name}")
        n, archive, rotation = problem.n, self.archive, self.rotation
        if rotation is None:
            rotation = 1 < n <= _MAX_DEFAULT_ROTATED and (archive is None or archive >= 2 * n)
        if archive is None:
            archive = max(_DEFAULT_ARCHIVE_SIZE, n * (_MEMBERS_PER_ROTATED if rotation else 1))
        if rotation and archive <= n:
            raise ValueError(
                f"rotation needs an archive larger than the {n} variables, not of {archive}: "
                "raise archive, or set rotation=False"
            )
        check_limit("archive * ants * variables", archive * self.ants * n, MAX_ARCHIVE_ELEMENTS)
        return labelled(replace(self, archive=archive, rotation=rotation), **self.extra_labels)

    def estimate_state_size(self, problem: BoxProblem) -> int:
        return self.archive * problem.n * self.ants

    def estimate_steps(self, problem: BoxProblem) -> float:
        archive_steps = self.archive * (problem.n if self.rotation else 1) / ELEMENTS_PER_STEP
        return self.ants * problem.n * (archive_steps + problem.evaluations_per_ant)

    def get_default_evaluations(self, problem: BoxProblem) -> int:
        return _DEFAULT_EVALUATIONS_PER_VARIABLE * (problem.n + 3)

    def get_default_iterations(self, problem: BoxProblem) -> int:
        count = self.get_default_evaluations(problem) // (self.ants * problem.evaluations_per_ant)
        return max(min(count, int(_MAX_DEFAULT_STEPS / self.estimate_steps(problem))), self.archive)

    def start(self, problem: BoxProblem, key: Array) -> AcoRState:
        point = problem.warm_start
        if point is None:
            samples = RandomSamples.draw(key, WideCounter.zero(), 1, problem.n)
            point = problem.start.interpolate(samples.to_fractions(problem.dtype)[0])
        point = materialise(jnp.asarray(point))
        cost, zero = problem.cost(point), jnp.int32(0)
        return AcoRState(
            key=key,
            t=WideCounter.zero(),
            iteration=zero,
            archive=Archive.from_point(point, cost, self.archive),
            best=point,
            score=-cost,
            age=zero + 1,
            idle=zero,
            search_count=zero,
            previous_round_best=Ants(point, jnp.full_like(cost, jnp.inf)),
            stagnant_round_count=zero,
        )

    def build(self, problem: BoxProblem, state: AcoRState, sequential: bool) -> tuple[Any, Ants]:
        # Each ant has one sample for each variable, one for its guide, and one for each direction.
        count_per_ant = problem.n * (1 + self.rotation) + 1
        samples = RandomSamples.draw(state.key, state.t, self.ants, count_per_ant)
        search = self._get_search(problem, state)
        weights = materialise(state.archive.compute_guide_weights(search.get_q(self.q)))
        build_ant = partial(self._build_ant, search, weights)
        ants = lax.map(build_ant, samples) if sequential else jax.vmap(build_ant)(samples)
        return state._replace(t=state.t.add(self.ants)), ants

    def learn(self, problem: BoxProblem, state: AcoRState, ants: Ants, sequential: bool) -> Any:
        def restart(state: AcoRState) -> AcoRState:
            return self._get_search(problem, state).restart(self.tol)

        def record_ant(state: AcoRState, ant: Ants) -> tuple[AcoRState, None]:
            return state.record_ant(ant, max(_ANTS_PER_INSERTION, self.ants), sequential), None

        state, _ = lax.scan(record_ant, state._replace(iteration=state.iteration + 1), ants)
        if self.restarts == "none":
            return state
        max_idle = _MAX_IDLE_ARCHIVES * max(self.archive, self.ants, _ANTS_PER_INSERTION)
        has_ended = self._get_search(problem, state).has_ended(self.tol, self.rotation, max_idle)
        return update_if(has_ended, restart, state, sequential)

    def rescore(self, state: AcoRState, evaluate: Callable[[Any, Any], Any]) -> AcoRState:
        points, old_costs, old_ranks = state.archive
        costs = np.array([evaluate(*member) for member in zip(points, old_costs, strict=True)])
        ranks = np.argsort(np.lexsort((old_ranks, costs))).astype(old_ranks.dtype)
        state = super().rescore(state._replace(archive=Archive(points, costs, ranks)), evaluate)  # type: ignore[arg-type]
        return state._replace(score=-evaluate(state.best, -state.score))

    def _get_search(self, problem: BoxProblem, state: AcoRState) -> "_Search":
        return (_VariedSearch if self.restarts == "varied" else _Search)(problem, state)

    def _build_ant(self, search: "_Search", weights: Array, samples: RandomSamples) -> Ants:
        (problem, state), n = search, search.problem.n
        guide = materialise(get_item(state.archive.points, sample_index(weights, samples.bits[n])))
        normals = samples.normals[:n].astype(problem.dtype)

        def sample_uniformly() -> Array:
            return search.get_box().interpolate(samples.to_fractions(problem.dtype)[:n])

        def sample_along_axes() -> Array:
            return apply_step(compute_axis_step(state.archive.points - guide[None], normals))

        def sample_rotated() -> Array:
            # In fractions of the starting box, so that no variable's unit of measure matters.
            units = jnp.where(problem.start.width > 0, problem.start.width, 1)
            offsets = (state.archive.points - guide[None]) * (1 / units)[None]
            return apply_step(units * compute_rotated_step(offsets, normals, samples.bits[n + 1 :]))

        def apply_step(step: Array) -> Array:
            return problem.bounds.reflect(guide + self.xi.astype(step.dtype) * materialise(step))

        branches = [sample_uniformly, sample_along_axes, sample_rotated][: 2 + self.rotation]
        branch = jnp.where(state.is_filling, 0, 1 + jnp.int32(self.rotation & search.can_rotate()))
        point = materialise(lax.switch(branch, branches))
        return Ants(*problem.refine(point, _INITIAL_STEP_FRACTION * jnp.abs(point - guide)))


class _Search(NamedTuple):
    """The current search with `restarts="same"`, where each search is a round by itself."""

    problem: BoxProblem
    state: AcoRState

    def get_box(self) -> Box:
        """Return the box from which the archive is filled."""
        return self.problem.start

    def get_q(self, q: Array) -> Array:
        return q

    def can_rotate(self) -> Any:
        return True

    def is_local(self) -> Any:
        """Return whether its archive starts with the best point so far."""
        return False

    def is_round_start(self) -> Any:
        return True

    def should_abandon(self, best: Ants, worst: Ants, rotation: bool) -> Any:
        """Return whether it ends before converging, given the archive's extreme members."""
        return False

    def has_ended(self, tol: Array, rotation: bool, max_idle: int) -> Array:
        best, worst = self.state.archive.get_best_and_worst()
        has_ended = _is_close(best, worst, self.problem.start, tol) | (best.costs == jnp.inf)
        has_ended |= self.state.idle >= max_idle  # As when only noise distinguishes the points.
        return (has_ended | self.should_abandon(best, worst, rotation)) & ~self.state.is_filling

    def restart(self, tol: Array) -> AcoRState:
        state = self.state._replace(search_count=self.state.search_count + 1)
        next_search, best = self._replace(state=state), Ants(state.best, -state.score)
        is_local, is_new_round = next_search.is_local(), next_search.is_round_start()
        previous, count = state.previous_round_best, state.stagnant_round_count
        is_stagnant = _is_close(best, previous, self.problem.start, tol, _MIN_IMPROVEMENT)
        is_stagnant &= previous.costs < jnp.inf
        cost = jnp.where(is_local, best.costs, jnp.inf)
        return state._replace(
            archive=Archive.from_point(state.best, cost, len(state.archive.costs)),
            age=jnp.asarray(is_local, jnp.int32),
            idle=jnp.int32(0),
            previous_round_best=jax.tree.map(partial(jnp.where, is_new_round), best, previous),
            stagnant_round_count=jnp.where(
                is_new_round, jnp.where(is_stagnant, count + 1, 0), count
            ),
        )


class _VariedSearch(_Search):
    """Rounds of n + 2 searches, which together suit most types of function.

    The first covers the starting box, in alternate rounds with a broad q and no rotation. Then one
    search for each variable fixes the others at the best point. The last refines that point.
    """

    def get_box(self) -> Box:
        start, bounds, best = self.problem.start, self.problem.bounds, self.state.best
        radius = jnp.where(self.is_local(), _LOCAL_RADIUS * start.width, 0)
        is_free = self.is_round_start() | (lax.iota(jnp.int32, len(best)) == self._index - 1)
        local = bounds.clip(best - radius), bounds.clip(best + radius)
        return Box(*(jnp.where(is_free, *sides) for sides in zip(start, local, strict=True)))

    def get_q(self, q: Array) -> Array:
        return jnp.where(self._is_broad, jnp.maximum(q, _BROAD_Q), q)

    def can_rotate(self) -> Array:
        return (self.is_round_start() & ~self._is_broad) | self.is_local()

    def is_local(self) -> Array:
        return self._index == self.problem.n + 1

    def is_round_start(self) -> Array:
        return self._index == 0

    def should_abandon(self, best: Ants, worst: Ants, rotation: bool) -> Array:
        (problem, state), gap = self, best.costs + self.state.score
        max_age, tolerance = _MAX_AXIS_ANTS_PER_VARIABLE * problem.n, _REVISIT_TOLERANCE
        is_slow = (state.age > max_age) & ~(self.can_rotate() & rotation)
        is_revisit = _is_near(state.best, worst.solutions, problem.start, tolerance, tolerance)
        is_futile = is_slow | (is_revisit & (gap > 0))
        return is_futile | (worst.costs - best.costs < _MIN_RELATIVE_SPREAD * gap)

    @property
    def _index(self) -> Array:
        """The search's index in its round."""
        return lax.rem(self.state.search_count, jnp.int32(self.problem.n + 2))

    @property
    def _is_broad(self) -> Array:
        round_length = self.problem.n + 2
        return lax.rem(self.state.search_count, jnp.int32(2 * round_length)) == round_length


def _is_close(better: Ants, worse: Ants, start: Box, tol: Array, factor: int = 1) -> Array:
    """Return whether two ants agree to a relative `factor * tol`, in cost or in position."""

    def get_relative_tolerance(dtype: Any) -> Array:
        noise = _NOISE_ULPS * float(jnp.finfo(dtype).eps)
        return jnp.maximum(factor * tol.astype(dtype), factor * noise)

    relative = get_relative_tolerance(better.costs.dtype)
    has_close_cost = worse.costs - better.costs <= relative * jnp.abs(better.costs)
    dtype = better.solutions.dtype
    tolerances = get_relative_tolerance(dtype), factor * tol.astype(dtype)
    return has_close_cost | _is_near(better.solutions, worse.solutions, start, *tolerances)


def _is_near(point: Array, other: Array, start: Box, relative: Any, absolute: Any) -> Array:
    """Compare every variable. One that converges to 0 needs the `absolute` tolerance.

    That tolerance shrinks with a starting box narrower than 1, whose variable has a small scale.
    """
    tolerance = relative * jnp.abs(point) + absolute * jnp.minimum(start.width, 1)
    return count_true(jnp.abs(other - point) <= tolerance) == len(point)
