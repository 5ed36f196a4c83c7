"""Beam-ACO (Blum, 2005, section 6.1): each ant is a beam search that samples its extensions."""

import functools
import math
from dataclasses import fields, replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import gather, get_item, map_rows, materialise, set_item, update_if
from acojax.backend.reductions import count_true, find_first_maximum, select_minimum, tree_reduce
from acojax.colony.ant import compute_step_log_weights, finish_solution, normalise_weights
from acojax.colony.construction import Stepwise
from acojax.colony.interface import DEAD_END, ComponentProblem
from acojax.colony.state import ColonyState
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, derive_key, draw_uint32, to_uniform
from acojax.hybrids.base import Hybrid, check_protocol, check_result_shape, validate_colony
from acojax.limits import MAX_BEAM_EXTENSIONS, MAX_BEAM_WIDTH, MAX_COLONY_ELEMENTS, check_limit
from acojax.padding import get_size, mask_padding, pad_size
from acojax.pytrees import is_user_defined, pytree, static
from acojax.validation import validate_size

_TIE_BITS = np.uint32(63)  # Estimates that agree to 17 mantissa bits are tied.
_MAX_FLOAT32 = np.finfo(np.float32).max
_WIDTH_STEP = 4  # Of the buckets. Each step of an ant copies the padding too.
_MAX_PARTIAL_SIZE_PER_COMPONENT = 10  # A bound for the built-in problems.


class BeamProblem(Protocol):
    def estimate(self, partial: Any) -> Array:
        """Return a scalar that is lower for a better `partial`, such as a bound on its cost."""


class SupportsRivals(Protocol):
    def rivals(self, partial: Any, column: Array) -> Array:
        """Return the mask, [columns], of the choices that compete with `column`. Optional."""


def beam(colony: Any, width: int = 10, extensions: int = 2) -> Any:
    """Return a colony in which each ant is a probabilistic beam search (Blum, 2005).

    At each step, every member of the beam samples distinct extensions by the colony's rule. Those
    with the lowest `problem.estimate(partial)` form the next beam, and the ant returns the best
    member of the last one. With `problem.rivals(partial, column)`, further extensions must be
    rivals of the first, so that the beam does not fill with several orders of one solution.

    Args:
        colony: A colony with the `Stepwise` construction. Its default ant count becomes 1.
        width: The maximum number of partial solutions in the beam.
        extensions: The maximum number of extensions of each.
    """
    if isinstance(validate_colony(colony), Hybrid):
        return replace(colony, colony=beam(colony.colony, width, extensions))
    if type(colony.construction) is not Stepwise:
        raise ValueError("a beam needs a colony with ordinary ants, such as hyper_cube()")
    settings: Any = {x.name: getattr(colony.construction, x.name) for x in fields(Stepwise)}
    construction = Beam(
        **settings | {"candidates": None},
        width=validate_size("width", width, 1, MAX_BEAM_WIDTH),
        extensions=validate_size("extensions", extensions, 1, MAX_BEAM_EXTENSIONS),
    )
    return replace(colony, construction=construction, name=f"beam-{colony.name}", trails="all")


class _Members(NamedTuple):
    partials: Any
    is_active: Array  # [width]: whether an entry of the beam is in use.
    is_growing: Array  # Whether the last step extended any member.


@pytree
class Beam(Stepwise):
    """The construction of `beam`, which documents the fields."""

    width: int = static(default=1)
    extensions: int = static(default=1)

    def check(self, problem: ComponentProblem) -> None:
        check_protocol("a beam", problem, BeamProblem)
        check_result_shape(problem, "estimate", ())
        size = self.width * _MAX_PARTIAL_SIZE_PER_COMPONENT * math.prod(problem.shape)
        if is_user_defined(problem) or size > MAX_COLONY_ELEMENTS:  # Tracing delays the start.
            empty = jax.eval_shape(type(problem).begin, problem, np.float32(1))
            size = self.width * sum(x.size for x in jax.tree.leaves(empty))
        check_limit("width * the size of a partial solution", size, MAX_COLONY_ELEMENTS)
        super().check(problem)

    def pad(self) -> Self:
        return replace(super().pad(), width=pad_size(self.width, _WIDTH_STEP))

    def get_default_ant_count(self, problem: ComponentProblem) -> int:
        return 1

    def estimate_steps(self, problem: ComponentProblem) -> int:
        child_steps = Stepwise.estimate_steps(replace(self, local_search=None), problem)
        return super().estimate_steps(problem) + (self.width * self.extensions - 1) * child_steps

    def build_solution(
        self, problem: Any, state: ColonyState, weights: Array, ant: Array, sequential: bool
    ) -> Array:
        key = derive_key(state.key, state.t.add(ant), Stream.CANDIDATE)
        advance = functools.partial(self._advance, problem, state.trails.levels, key, sequential)
        random_bits = draw_uint32(key, WideCounter.zero(), Stream.CANDIDATE, 1)[0][0]
        root = problem.begin(to_uniform(random_bits))
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.width, *jnp.shape(x))), root)
        members = _Members(copies, lax.iota(np.int32, self.width) == 0, jnp.bool_(True))
        if sequential:
            _, members = lax.while_loop(
                lambda x: (x[0] < get_size(problem.steps)) & x[1].is_growing,
                lambda x: (x[0] + 1, advance(*x)),
                (jnp.int32(0), members),
            )
        else:
            members = lax.fori_loop(jnp.int32(0), jnp.int32(problem.steps), advance, members)

        def finish_member(partial: Any, is_active: Array) -> tuple[Array, Array]:
            solution = jnp.where(is_active, finish_solution(problem, partial, is_active), DEAD_END)
            # An infeasible solution beats a dead end, since local search may repair it.
            score = jnp.maximum(problem.score(solution), -_MAX_FLOAT32)
            return solution, jnp.where(problem.is_dead_end(solution), -jnp.inf, score)

        solutions, scores = map_rows(finish_member, members[:2], sequential, self.width)
        scores = mask_padding(scores, [self.width], -jnp.inf)
        return get_item(solutions, find_first_maximum(scores)[0])

    def _advance(
        self, problem: Any, tau: Array, key: Array, sequential: bool, step: Array, parents: _Members
    ) -> _Members:
        """Return the `width` children of `parents` with the lowest estimates."""
        size, t = self.width * self.extensions, WideCounter(jnp.int32(0), step + 1)
        uniforms, noise = materialise(draw_uint32(key, t, Stream.CANDIDATE, size))
        coins = noise if self.q0 is None else draw_uint32(key, t, Stream.SEARCH, size)[0]
        draws = (to_uniform(x).reshape(self.width, -1) for x in (coins, uniforms))
        sample_children = functools.partial(self._sample_children, problem, tau)
        inputs = parents.partials, *draws
        columns, estimates = map_rows(sample_children, inputs, sequential, self.width)
        estimates = jnp.where(parents.is_active[:, None], estimates, jnp.inf)
        estimates = mask_padding(estimates, [self.width], jnp.nan).ravel()  # NaN is ordered last.
        indices = find_smallest(estimates, noise, self.width, sequential)

        def build_child(index: Array, column: Array) -> Any:
            parent = jax.tree.map(lambda x: get_item(x, index // self.extensions), parents.partials)
            return _extend_member(problem, parent, column)

        is_active, columns = gather(estimates, indices) < jnp.inf, gather(columns.ravel(), indices)
        is_active = mask_padding(is_active, [self.width], False)
        is_growing = tree_reduce(lax.bitwise_or, is_active & (columns >= 0))
        children = map_rows(build_child, (indices, columns), sequential, self.width)
        return _Members(children, is_active, is_growing)

    def _sample_children(
        self, problem: Any, tau: Array, partial: Any, coins: Array, uniforms: Array
    ) -> tuple[Array, Array]:
        """Return columns sampled without replacement, and their estimates: infinite for no child.

        A complete solution has itself as a child, with the column -1.
        """
        estimator: BeamProblem = problem

        def sample_child(logs: Array, draws: tuple[Array, ...]) -> tuple[Array, Any]:
            index, coin, uniform = draws
            weights = materialise(normalise_weights(logs[None])[0])
            column = materialise(self.sample_index(weights, coin, uniform))
            has_child = column >= 0
            if (is_complete := problem.is_complete(partial)) is not None:
                has_child |= is_complete & (index == 0)
            estimate = jnp.float32(estimator.estimate(_extend_member(problem, partial, column)))
            estimate = jnp.where(has_child, select_minimum(estimate, _MAX_FLOAT32), jnp.inf)
            is_available = lax.iota(np.int32, len(logs)) != column
            if hasattr(problem, "rivals"):  # See `SupportsRivals`.
                is_rival = jnp.asarray(problem.rivals(partial, jnp.maximum(column, 0)), bool)
                is_available &= is_rival | (index > 0)
            return jnp.where(is_available, logs, -jnp.inf), (column, estimate)

        logs = compute_step_log_weights(problem, tau, partial, self.alpha, self.beta)
        draws = lax.iota(np.int32, self.extensions), coins, uniforms
        return lax.scan(sample_child, logs, draws)[1]


def _extend_member(problem: ComponentProblem, partial: Any, column: Array) -> Any:
    def extend(partial: Any) -> Any:
        return problem.extend(partial, jnp.maximum(column, 0))

    if problem.is_complete(partial) is None:  # Column -1 is then a dead end, which is discarded.
        return extend(partial)
    return update_if(column >= 0, extend, partial, sequential=False)


def find_smallest(values: Array, noise: Array, count: int, sequential: bool) -> Array:
    """Return the ascending indices of the `count` smallest float32. The uint32 `noise` breaks ties.

    A fused loop cannot sort, so the sequential form bisects for the largest selected key.
    """
    bits = lax.bitcast_convert_type(values, np.uint32)
    ordered = jnp.where(bits >> 31 == 1, ~bits, bits | np.uint32(2**31))
    keys = materialise(ordered & ~_TIE_BITS | noise & _TIE_BITS)
    if not sequential:
        return jnp.sort(jnp.argsort(keys)[:count]).astype(jnp.int32)

    size = get_size(count)

    def bisect(bit: Array, low: Array) -> Array:
        middle = low | np.uint32(2**31) >> bit
        return jnp.where(count_true(keys < middle) < size, middle, low)

    pivot = lax.fori_loop(np.uint32(0), np.uint32(32), bisect, np.uint32(0))

    def append_index(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        indices, length, ties_left = carry
        key = get_item(keys, index)
        is_selected = (key < pivot) | ((key == pivot) & (ties_left > 0))
        return set_item(indices, length, index), length + is_selected, ties_left - (key == pivot)

    initial = jnp.zeros(count + 1, jnp.int32), jnp.int32(0), size - count_true(keys < pivot)
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(keys)), append_index, initial)[0][:count]
