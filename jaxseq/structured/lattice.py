"""The states that CTC's paths go through, and walks over them in memory that follows the labels.

A sequence with `n` labels has `n + 1` pairs of states: a blank, and then a label. The last pair's
label is a barrier that no path enters. The pairs of all sequences lie end to end in one vector. At
each frame, a path stays, moves to the next state, or skips a blank between two different labels.

A walk keeps a fixed number of checkpoints, and the walk back recomputes what lies between them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.loops import (
    count_blocks,
    known,
    most_of_any_example,
    power_of_two,
    repeat,
    vary_like,
)
from jaxseq.ragged.segments import Segments, arange, merge_axes, peek_rows, put_rows, take_rows
from jaxseq.structured.softmax import IMPOSSIBLE, LogSoftmax

CHUNK = 16
"""How many frames a walk reads at once. Their states should fit in a CPU's cache."""

_COARSE, _FINE = 128, 32
"""How many checkpoints cover the whole walk, and how many the stretch between two of those."""


class Pairs[T](NamedTuple):
    """Something for each pair's blank, and for its label."""

    blank: T
    label: T


def frame_rows(chunk: Array, starts: Array, lengths: Array) -> Int[Array, "frames sequences"]:
    """The row of each of a chunk's frames in each of some sequences; -1 after its end."""
    times = chunk * CHUNK + arange(CHUNK)[:, None]
    return jnp.where(times < lengths[None, :], starts[None, :] + times, -1)


class Lattice(NamedTuple):
    """A batch's states.

    Pairs come in groups that belong to one sequence, so that what they share, such as the
    probability of a frame's blank, is looked up once for a group.
    """

    frames: Segments
    blank_id: Int[Array, ""]
    labels: Int[Array, "groups size"]
    """-1 for barriers, which also fill up each sequence's last group."""
    owners: Int[Array, " groups"]
    """Each group's sequence; `batch` for spare groups."""
    may_skip: Bool[Array, " pairs"]
    """Whether a path may come to the pair's label straight from the label before."""
    initial: Bool[Array, " pairs"]
    final: Int[Array, " batch"]
    """Each sequence's last pair, in whose blank all paths are one step after the last frame."""

    @classmethod
    def of(cls, frames: Segments, labels: Array, spans: Segments, blank_id: int) -> Lattice:
        """Joins the flat rows of frames and of labels."""
        capacity, batch = labels.shape[0], spans.lengths.shape[0]
        size = power_of_two(known(capacity, 64) / max(known(batch, 1), 1) / 4, 1, 16)
        groups = Segments.of(spans.lengths // size + 1, capacity // size + batch + 1)
        positions = groups.positions[:, None] * size + arange(size)[None, :]
        is_label = positions < groups.spread(spans.lengths)[:, None]
        rows = groups.spread(spans.starts)[:, None] + positions
        labels = jnp.where(is_label, take_rows(labels.astype(jnp.int32), rows), -1)
        flat = merge_axes(labels)
        initial = merge_axes(groups.live[:, None] & (positions == 0))
        final = groups.starts * size + spans.lengths
        may_skip = flat != jnp.roll(flat, 1)
        return cls(frames, jnp.int32(blank_id), labels, groups.ids, may_skip, initial, final)

    def rows(self, chunk: Array) -> Int[Array, "frames groups"]:
        spans = (take_rows(x, self.owners) for x in (self.frames.starts, self.frames.lengths))
        return frame_rows(chunk, *spans)

    def emissions(self, log_probs: LogSoftmax, chunk: Array) -> Pairs[Array]:
        """Log-probabilities `[frames, groups, 1 or size]`. After the end, a blank is certain."""
        rows, labels = self.rows(chunk)[:, :, None], self.labels[None]
        return Pairs(
            jnp.where(rows >= 0, log_probs.at(rows, self.blank_id), 0),
            jnp.where((rows >= 0) & (labels >= 0), log_probs.at(rows, labels), IMPOSSIBLE),
        )

    def each_pair(self, grouped: Float[Array, "groups _"]) -> Float[Array, " pairs"]:
        return merge_axes(jnp.broadcast_to(grouped, self.labels.shape))

    def arrive[T](
        self, merge: Callable[[T, T], tuple[T, Array]], states: Pairs[T]
    ) -> tuple[Pairs[T], Pairs[Array]]:
        """Gathers the paths that may enter each state, two kinds at a time.

        `merge(staying, entering)` returns the two together, and the share of `entering` in that.
        The paths that skip a blank are those that have just arrived in it.
        """
        # What wraps around comes from the last pair, which is a barrier.
        before = jax.tree.map(lambda x: jnp.roll(x, 1), states.label)
        blank, from_label = merge(states.blank, before)
        entering = jax.tree.map(lambda *x: jnp.where(self.may_skip, *x), blank, states.blank)
        label, from_blank = merge(states.label, entering)
        return Pairs(blank, label), Pairs(from_label, from_blank)

    def walk[State](
        self, advance: Callable[[Array, State], State], start: State, save: bool
    ) -> tuple[State, State | None]:
        """Calls `advance(chunk, state)` on each chunk. Returns the end and any checkpoints."""
        count, slots, stride = self._plan()
        saved = jax.tree.map(lambda x: jnp.empty((slots, *x.shape), x.dtype), start)
        carry = vary_like((start, saved if save else None), (self, start))
        return _advance(advance, jnp.int32(0), count, carry, lambda i: _slot(i, stride))

    def walk_back[State, Carry](
        self,
        advance: Callable[[Array, State], State],
        saved: State,
        visit: Callable[[Array, State, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Calls `visit(chunk, the state before it, carry)` on each chunk, from last to first."""
        count, slots, stride = self._plan()
        if slots < _COARSE:  # Every chunk is known to have a checkpoint of its own.
            return repeat(count, lambda i, x: visit(i, _load(saved, i), x), carry, reverse=True)
        step = count_blocks(stride, _FINE)

        def run(chunk: Array, both: tuple[Carry, State]) -> tuple[Carry, State]:
            carry, fine = both
            slot, offset = jnp.divmod(chunk, stride)
            # On entering a stretch, go through all of it once, and leave fine checkpoints.
            coarse = (offset == stride - 1) | (chunk == count - 1)
            missed = jnp.where(coarse, offset, offset % step)
            loaded = _load(saved, slot), _load(fine, offset // step)
            state = jax.tree.map(lambda *x: jnp.where(coarse, *x), *loaded)
            state, fine = _advance(
                advance, chunk - missed, missed, (state, fine), lambda i: _slot(i % stride, step)
            )
            return visit(chunk, state, carry), fine

        fine = jax.tree.map(lambda x: x[:_FINE], saved)
        return repeat(count, run, (carry, fine), reverse=True)[0]

    def _plan(self) -> tuple[Array, int, Array]:
        """The numbers of chunks, of checkpoints, and of chunks from one checkpoint to the next."""
        count = most_of_any_example(count_blocks(self.frames.lengths.max(initial=0) + 1, CHUNK))
        most = known(self.frames.ids.shape[0], CHUNK * _COARSE)
        slots = min(count_blocks(most + 1, CHUNK), _COARSE)
        return count, slots, count_blocks(count, slots)


def _slot(index: Array, stride: Array) -> Array:
    """The checkpoint for every `stride`-th index, and -1 for the others."""
    return jnp.where(index % stride == 0, index // stride, -1)


def _load[State](saved: State, slot: Array) -> State:
    return jax.tree.map(lambda buffer: peek_rows(buffer, slot), saved)


def _advance[State, T](
    advance: Callable[[Array, State], State],
    first: Array,
    count: Array,
    carry: tuple[State, T],
    slot_of: Callable[[Array], Array],
) -> tuple[State, T]:
    """Goes through `count` chunks. `carry` holds the state, and checkpoints or `None`."""

    def run(done: Array, carry: tuple[State, T]) -> tuple[State, T]:
        (state, saved), chunk = carry, first + done
        if saved is not None:
            saved = jax.tree.map(
                lambda buffer, x: put_rows(buffer, slot_of(chunk), x), saved, state
            )
        return advance(chunk, state), saved

    return repeat(count, run, carry)
