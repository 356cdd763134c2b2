"""The states that CTC's paths go through, and walks over them in memory that follows the labels.

A sequence with `n` labels has the states blank, label, blank, ..., label, blank, and then a
barrier that no path enters. Those of all sequences lie end to end in one vector. At each frame, a
path stays, moves to the next state, or skips a blank between two different labels.

A walk keeps a fixed number of checkpoints, and the walk back recomputes what lies between them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.logits import log_probabilities
from jaxseq.core.loops import count_blocks, known, most_of_any_example, repeat, vary_like
from jaxseq.ragged.segments import Segments, arange, peek_rows, put_rows, take_rows

State = TypeVar("State")
Carry = TypeVar("Carry")

IMPOSSIBLE = -1e30
"""Stands in for a log-probability of minus infinity, whose differences would be NaN."""

CHUNK = 16
"""How many frames a walk reads at once. Their states should fit in a CPU's cache."""

_CHECKPOINTS = 128


def is_possible(score: Array) -> Array:
    """Whether a sum of log-probabilities has no term that is `IMPOSSIBLE`."""
    return score > IMPOSSIBLE / 10


def finite_log_probs(logits: Float[Array, "rows classes"]) -> Float[Array, "rows classes"]:
    """Log-probabilities in which minus infinity and NaN are `IMPOSSIBLE`."""
    log_probs = log_probabilities(logits)
    return jnp.where(log_probs > IMPOSSIBLE, log_probs, IMPOSSIBLE)


def frame_rows(chunk: Array, starts: Array, lengths: Array) -> Int[Array, "frames sequences"]:
    """The row of each of a chunk's frames in each of some sequences; -1 after its end."""
    times = chunk * CHUNK + arange(CHUNK)[:, None]
    return jnp.where(times < lengths[None, :], starts[None, :] + times, -1)


class Lattice(NamedTuple):
    """A batch's frames and states."""

    scores: Float[Array, "rows classes"]
    """A walk needs finite log-probabilities here: a NaN would cross the barriers."""
    frames: Segments
    classes: Int[Array, " states"]
    first_rows: Int[Array, " states"]
    lengths: Int[Array, " states"]
    """How many frames each state's sequence has; 0 for barriers and spare states."""
    may_skip: Bool[Array, " states"]
    """Whether a path may come from two states back."""
    initial: Bool[Array, " states"]
    final: Int[Array, " batch"]
    """Each sequence's last blank, where all of its paths are one step after its last frame."""

    @classmethod
    def of(
        cls, scores: Array, frames: Segments, labels: Array, spans: Segments, blank_id: int
    ) -> "Lattice":
        """Joins the flat rows of frames and of labels. There must be at least one sequence."""
        pairs = Segments.of(spans.lengths + 1, labels.shape[0] + spans.lengths.shape[0])
        is_label = pairs.remaining > 0
        rows = pairs.spread(spans.starts) + pairs.positions
        label = take_rows(labels.astype(jnp.int32), rows, is_label)
        first_rows, lengths = pairs.spread(frames.starts), pairs.spread(frames.lengths)
        never = jnp.zeros_like(is_label)

        def states(for_blank: Array, for_label: Array) -> Array:
            return jnp.stack([for_blank, for_label], axis=1).reshape(2 * label.shape[0])

        return cls(
            scores,
            frames,
            states(jnp.full_like(label, blank_id), label),
            states(first_rows, first_rows),
            states(lengths, jnp.where(is_label, lengths, 0)),
            states(never, is_label & (pairs.positions > 0) & (label != jnp.roll(label, 1))),
            states(pairs.live & (pairs.positions == 0), never),
            2 * (pairs.starts + spans.lengths),
        )

    def emissions(self, chunk: Array) -> Float[Array, "frames states"]:
        """Each state's log-probability. After a sequence's end, a blank is certain."""
        rows = frame_rows(chunk, self.first_rows, self.lengths)
        found = self.scores.at[rows, self.classes[None, :]].get(
            mode="clip", wrap_negative_indices=False
        )
        ended = jnp.where(arange(rows.shape[1])[None, :] % 2 == 0, 0, IMPOSSIBLE)
        return jnp.where(rows >= 0, found, ended.astype(found.dtype))

    def sources(self, values: Array) -> tuple[Array, Array, Array]:
        """For each state, the values of itself and of the two states before it."""
        padded = jnp.pad(values, (2, 0), constant_values=IMPOSSIBLE)
        return values, padded[1:-1], padded[:-2]

    def targets(self, values: Array) -> tuple[Array, Array, Array]:
        """For each state, the values of itself and of the two states after it, or zero."""
        padded = jnp.pad(values, (0, 2))
        return values, padded[1:-1], padded[2:]

    def walk(
        self, advance: Callable[[State, Array], State], start: State, save: bool
    ) -> tuple[State, State | None]:
        """Calls `advance(state, emissions)` on each chunk. Returns the end and any checkpoints."""
        count, slots, stride = self._plan()

        def run(chunk: Array, carry: tuple[State, State | None]) -> tuple[State, State | None]:
            state, saved = carry
            if save:
                slot = jnp.where(chunk % stride == 0, chunk // stride, -1)
                saved = jax.tree.map(lambda buffer, x: put_rows(buffer, slot, x), saved, state)
            return advance(state, self.emissions(chunk)), saved

        saved = jax.tree.map(lambda x: jnp.empty((slots, *x.shape), x.dtype), start)
        return repeat(count, run, vary_like((start, saved if save else None), self))

    def walk_back(
        self,
        advance: Callable[[State, Array], State],
        saved: State,
        visit: Callable[[Array, State, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Calls `visit(chunk, the state before it, carry)` on each chunk, from last to first."""
        count, slots, stride = self._plan()

        def run(chunk: Array, carry: Carry) -> Carry:
            slot, missed = jnp.divmod(chunk, stride)
            state = jax.tree.map(lambda buffer: peek_rows(buffer, slot), saved)
            if slots == _CHECKPOINTS:  # Otherwise every chunk is known to have its own.
                first = chunk - missed
                state = repeat(missed, lambda i, x: advance(x, self.emissions(first + i)), state)
            return visit(chunk, state, carry)

        return repeat(count, run, vary_like(carry, self), reverse=True)

    def _plan(self) -> tuple[Array, int, Array]:
        """The numbers of chunks, of checkpoints, and of chunks from one checkpoint to the next."""
        count = most_of_any_example(count_blocks(self.lengths.max() + 1, CHUNK))
        most = known(self.scores.shape[0], CHUNK * _CHECKPOINTS)
        slots = min(count_blocks(most + 1, CHUNK), _CHECKPOINTS)
        return count, slots, jnp.maximum(count_blocks(count, slots), 1)
