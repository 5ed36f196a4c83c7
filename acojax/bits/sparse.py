"""The "active" sampler of the (1+1) EA and RLS, and the base that `active_set` shares.

These samplers draw the geometric gaps between flips instead of every bit, and update the score from
the flipped bits alone, so the time per iteration does not grow with n.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from acojax.backend.primitives import depend_on, get_item, materialise, set_item, update_in_place_if
from acojax.backend.reductions import tree_reduce
from acojax.bits.base import skip_to_candidate
from acojax.bits.functions.base import AdditiveProblem
from acojax.bits.functions.leading_ones import LeadingOnes
from acojax.bits.pheromones import SparsePheromones, compute_log
from acojax.engine.counter import WideCounter
from acojax.engine.random import Stream, draw_uint32_at, to_uniform
from acojax.engine.sampler import Proposal, Sampler
from acojax.pytrees import pytree

_BUFFER_ITERATIONS, _GAPS_PER_ITERATION = 256, 4
_MAX_CELL_PROBABILITY, _MAX_CELL_WIDTH = 2.0**-12, 2**10
_MAX_CELL_INDEX = 2**20  # Beyond the end of any string, and the gap still fits int32.

Visitor = Callable[[Any, Array], Any]
"""Maps a carry and the index of a flipped slot to the next carry."""


class Gaps(NamedTuple):
    """Geometric gaps between flips, for `rate` = -log(1 - flip probability).

    `buffer` holds the first gaps of the iterations from `first_t` on: drawing in bulk vectorises.
    """

    key: Array
    rate: Array
    first_t: WideCounter
    buffer: Array

    @staticmethod
    def create(key: Array, flip_probability: Any) -> "Gaps":
        """Return gaps whose buffer holds no iteration yet."""
        first_t = WideCounter(jnp.int32(-1), jnp.int32(0))
        buffer = jnp.zeros(_BUFFER_ITERATIONS * _GAPS_PER_ITERATION, jnp.int32)
        # Materialised, because XLA's constant folding may round the logarithm differently.
        rate = jnp.abs(jnp.log1p(-materialise(jnp.asarray(flip_probability))))
        return Gaps(key, rate, first_t, buffer)

    def is_buffered(self, t: WideCounter) -> Array:
        return (t.high == self.first_t.high) & (t.low & -_BUFFER_ITERATIONS == self.first_t.low)

    def refill_buffer(self, t: WideCounter) -> "Gaps":
        first_t = WideCounter(t.high, t.low & -_BUFFER_ITERATIONS)
        offsets, flips = np.divmod(np.arange(len(self.buffer), dtype=np.int32), _GAPS_PER_ITERATION)
        buffer = self._generate(WideCounter(t.high, first_t.low + offsets), jnp.asarray(flips))
        return self._replace(first_t=first_t, buffer=buffer)

    def draw(self, t: WideCounter, flip_index: Array) -> Array:
        """Return the distance from the previous flip of iteration `t` to flip `flip_index`."""
        index = (t.low & (_BUFFER_ITERATIONS - 1)) * _GAPS_PER_ITERATION + flip_index
        is_buffered = self.is_buffered(t) & (flip_index < _GAPS_PER_ITERATION)
        return update_in_place_if(
            ~is_buffered, lambda _: self._generate(t, flip_index), get_item(self.buffer, index)
        )

    def _generate(self, t: WideCounter, flip_index: Array) -> Array:
        # A float32 logarithm cannot resolve 10^6 positions. So it selects a cell, across which the
        # probability varies by under 0.025%, and a second random integer the offset in the cell.
        cell_bits, offset_bits = draw_uint32_at(self.key, t, Stream.GAP, flip_index)
        limit = jnp.clip(_MAX_CELL_PROBABILITY / self.rate, 1, _MAX_CELL_WIDTH).astype(jnp.int32)
        width = 1 << (31 - lax.clz(limit))
        uniform = jnp.minimum(to_uniform(cell_bits), 1 - 2.0**-24)
        cell = -compute_log(1 - uniform, -uniform) / (self.rate * width.astype(jnp.float32))
        offset = offset_bits.astype(jnp.int32) & (width - 1)
        return 1 + jnp.minimum(cell, _MAX_CELL_INDEX).astype(jnp.int32) * width + offset


class SparseCandidate(NamedTuple):
    """A candidate's `Slots.sums`, and whether it differs from the best string."""

    sums: list[Array]
    has_flips: Array


class Slots(NamedTuple):
    """The best string, with one bit per slot. Only `active_set` uses the last three fields."""

    codes: Array
    """For each slot, twice the index of its bit plus the bit's value."""
    sums: list[Array]
    """Those of an `AdditiveProblem`, or the number of leading ones."""
    gaps: Gaps
    unscaled_q: Any = None
    active_count: Any = None
    leap: Any = None


@pytree
class SparseSampler(Sampler):
    """Its state is the algorithm's without the arrays, and its `sampler_state` is `Slots`.

    Flips depend only on the state, so they are drawn once to score them and again to apply them.
    """

    algorithm: Any
    problem: AdditiveProblem | LeadingOnes

    name: ClassVar[str] = "active"
    is_batchable: ClassVar[bool] = False

    @abstractmethod
    def fold_flips(self, state: Any, slots: Any, visit: Visitor, carry: Any) -> Any:
        """Fold `visit` over the slots that flip in this iteration, in ascending order."""

    @abstractmethod
    def get_inactive_q(self, t: WideCounter) -> Array:
        """Return the flip probability of the bits that are sampled by gaps."""

    def create_slots(self, key: Array, padding: int = 0) -> Slots:
        """Return the slots of the string of zeros."""
        codes = 2 * jnp.arange(self.problem.n + padding, dtype=jnp.int32)
        sum_count = 1 if isinstance(self.problem, LeadingOnes) else len(self.problem.terms)
        sums = [jnp.int32(0)] * sum_count
        return Slots(codes, sums, Gaps.create(key, self.get_inactive_q(WideCounter.zero())))

    def draw_candidate(self, state: Any, slots: Any) -> SparseCandidate:
        if isinstance(problem := self.problem, LeadingOnes):
            return self._draw_leading_ones(state, slots)

        def add_flip(candidate: SparseCandidate, slot: Array) -> SparseCandidate:
            code = get_item(slots.codes, slot)
            terms = [get_item(x, code >> 1) if jnp.ndim(x) else x for x in problem.terms]
            gains = [jnp.where(code & 1, -term, term) for term in terms]
            return SparseCandidate(list(map(jnp.add, candidate.sums, gains)), jnp.bool_(True))

        unchanged = SparseCandidate(slots.sums, jnp.bool_(False))
        return self.fold_flips(state, slots, add_flip, unchanged)

    def propose(self, state: Any, sampler_state: Any) -> Proposal:
        candidate = self.draw_candidate(state, sampler_state)
        score = self.problem.score_sums(candidate.sums)
        return self.build_proposal(state, sampler_state, candidate, score)

    def build_proposal(self, state: Any, slots: Slots, candidate: Any, score: Array) -> Proposal:
        changes_state, changes_model = self.algorithm.predict_changes(state, score)
        is_new_best = self.algorithm.is_accepted(state, score) & candidate.has_flips
        is_refill_due = ~slots.gaps.is_buffered(state.t.add(1))
        changes_state = changes_state | is_new_best | is_refill_due
        return Proposal(jnp.int32(0), candidate, score, changes_state, changes_model)

    def apply_flips(
        self, state: Any, slots: Slots, proposal: Proposal, flip: Visitor
    ) -> tuple[Any, Slots]:
        """Implement `apply_proposal`. `flip` updates one flipped slot of an accepted candidate."""

        def replace_best(slots: Slots) -> Slots:
            return self.fold_flips(state, slots, flip, slots)._replace(sums=proposal.candidate.sums)

        is_accepted = self.algorithm.is_accepted(state, proposal.score)
        score = jnp.where(is_accepted, proposal.score, state.score)
        slots = update_in_place_if(is_accepted & proposal.candidate.has_flips, replace_best, slots)
        state = state._replace(**self.update_counters(state, proposal), score=score)

        def refill(gaps: Gaps) -> Gaps:
            return Gaps.create(gaps.key, self.get_inactive_q(state.t)).refill_buffer(state.t)

        is_refill_due = depend_on(slots.sums[0], ~slots.gaps.is_buffered(state.t))
        return state, slots._replace(gaps=update_in_place_if(is_refill_due, refill, slots.gaps))

    def update_counters(self, state: Any, proposal: Proposal) -> dict[str, Any]:
        return self.algorithm.update_counters(skip_to_candidate(state, proposal), proposal.score)

    def build_model(self, slots: Slots, *fields: Any) -> SparsePheromones:
        """Return the view of `slots`, given its `fields` from `lower_border` on."""
        best_fitness = self.problem.value(self.problem.score_sums(slots.sums))
        return SparsePheromones(self.problem.n, slots.codes, best_fitness, *fields)

    def _draw_leading_ones(self, state: Any, slots: Slots) -> SparseCandidate:
        """The first flip decides the score, except in the at most n improvements of a run."""
        n, [best_count] = self.problem.n, slots.sums

        def find_first_flip(first_index: Array, slot: Array) -> Array:
            return jnp.minimum(first_index, get_item(slots.codes, slot) >> 1)

        def count_leading_ones(_: Array) -> Array:
            codes = self.fold_flips(state, slots, flip_code, slots.codes)
            return tree_reduce(lax.min, jnp.where(codes & 1, n, codes >> 1), neutral=n)

        first_flip = self.fold_flips(state, slots, find_first_flip, jnp.int32(n))
        count = jnp.minimum(first_flip, best_count)
        count = update_in_place_if(first_flip == best_count, count_leading_ones, count)
        return SparseCandidate([count], first_flip < n)


@pytree
class SparseMutationSampler(SparseSampler):
    """Samples a `BitFlipMutation`. Slot i always holds bit i."""

    def start(self, key: Array) -> tuple[Any, Slots]:
        return self.algorithm.init(self.problem, key)._replace(best=None), self.create_slots(key)

    def get_inactive_q(self, t: WideCounter) -> Array:
        return self.algorithm.get_flip_probability(t, self.problem.n)

    def fold_flips(self, state: Any, slots: Slots, visit: Visitor, carry: Any) -> Any:
        draw_gap = partial(self.algorithm.draw_gap, state, slots.gaps, self.problem.n)
        return fold_gaps(draw_gap, jnp.int32(-1), self.problem.n, visit, carry)

    def apply_proposal(self, state: Any, sampler_state: Any, proposal: Proposal) -> tuple[Any, Any]:
        def flip(slots: Slots, slot: Array) -> Slots:
            return slots._replace(codes=flip_code(slots.codes, slot))

        return self.apply_flips(state, sampler_state, proposal, flip)

    def get_model(self, state: Any, sampler_state: Slots) -> SparsePheromones | None:
        border_and_q = self.algorithm.get_border_and_q(state.t, self.problem.n)
        return border_and_q and self.build_model(sampler_state, *border_and_q)

    def get_best(self, state: Any, sampler_state: Slots) -> Array:
        return sampler_state.codes & 1


def add_sparse_sampler(
    dense: Sampler, sparse_type: type[SparseSampler], min_bits: int
) -> list[Sampler]:
    """Return `dense` and, if it covers the problem, a `sparse_type`: first if n >= `min_bits`."""
    if not isinstance(dense.problem, AdditiveProblem | LeadingOnes):
        return [dense]
    sparse = sparse_type(dense.algorithm, dense.problem)
    return [sparse, dense] if dense.problem.n >= min_bits else [dense, sparse]


def flip_code(codes: Array, slot: Array) -> Array:
    return set_item(codes, slot, get_item(codes, slot) ^ 1)


def fold_gaps(
    draw_gap: Callable[..., Any], start: Array, n: int, visit: Visitor, carry: Any
) -> Any:
    """Fold `visit` over the slots below `n` at `start + draw_gap(0) + ... + draw_gap(k)`."""

    def visit_next(loop: Any) -> Any:
        slot, flip_index, carry = loop
        slot += draw_gap(flip_index)
        return slot, flip_index + 1, update_in_place_if(slot < n, lambda x: visit(x, slot), carry)

    return lax.while_loop(lambda loop: loop[0] < n, visit_next, (start, jnp.int32(0), carry))[2]
