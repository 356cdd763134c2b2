"""The order in which the engine visits tokens, and the sizes that it works in.

Sequences are packed end to end into a few *lanes* of nearly equal load. One step advances every
lane by a token, so its width never changes and few of its slots are idle. Steps are grouped in
*chunks*, whose input and weight products are done in one piece while they are in cache.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxseq.core.loops import count_blocks, repeat, vary_like
from jaxseq.ragged.segments import Segments, arange, offsets_of, peek_rows, put_rows
from jaxseq.recurrent.inputs import Rows, State, StepKernel


class Step(NamedTuple):
    """One step of every lane, `run(state, fetch(x)) -> (state, y)`.

    The reads are apart from the arithmetic, so that a back end can put a branch between them.
    """

    fetch: Callable[[Rows], Rows]
    run: Callable[[State, Rows], tuple[State, Rows]]


@dataclasses.dataclass(frozen=True)
class Plan(abc.ABC):
    """A back end's choices: the static sizes of a chunk, and how to take its steps."""

    lanes: int
    steps: int
    chunks: int | None = None
    """How many chunks are sure to hold every token. Without it, the lengths decide."""
    prefetch: bool = False
    """Whether other cores project the next chunk's inputs during this chunk's steps."""

    @abc.abstractmethod
    def scan(
        self, step: Step, state: State, xs: Rows, busy_steps: Array, reverse: bool
    ) -> tuple[State, Rows]:
        """`lax.scan` over a chunk. It may skip the steps from `busy_steps` on, and give zeros."""

    def for_steps(self, kernel: Array) -> StepKernel:
        """Prepares a kernel that every step reads."""
        return StepKernel(kernel)

    def postpone[T](self, earlier: Rows, buffers: T) -> T:
        """May keep XLA from making `buffers` before `earlier` exists, to save memory."""
        return buffers


class Chunk(NamedTuple):
    """What each lane does at each step. Idle slots repeat row 0, whose values are safe to use."""

    rows: Int[Array, "steps lanes"]
    ids: Int[Array, "steps lanes"]
    live: Bool[Array, "steps lanes"]
    first: Bool[Array, "steps lanes"]
    last: Bool[Array, "steps lanes"]
    busy_steps: Int[Array, ""]


class Schedule(NamedTuple):
    """A batch's tokens, lane after lane."""

    segments: Segments
    loads: Int[Array, " lanes"]
    starts: Int[Array, " lanes"]
    rows: Int[Array, " rows"]

    @classmethod
    def of(cls, segments: Segments, lanes: int) -> Schedule:
        """Gives each sequence, longest first, to the lane with the least load so far."""
        lengths = segments.lengths
        rows = arange(segments.ids.shape[0])
        if lanes == lengths.shape[0]:
            return cls(segments, lengths, segments.starts, rows)

        def place(loads: Array, length: Array) -> tuple[Array, Any]:
            lane = jnp.argmin(loads)
            return jnp.where(arange(lanes) == lane, loads + length, loads), (lane, loads.min())

        order = jnp.argsort(-lengths)
        empty = vary_like(jnp.zeros(lanes, jnp.int32), lengths)
        loads, (lane, step) = lax.scan(place, empty, lengths[order])
        starts = offsets_of(loads)[:-1]
        places = segments.spread(put_rows(lengths, order, starts[lane] + step)) + segments.positions
        return cls(
            segments, loads, starts, put_rows(rows, jnp.where(segments.live, places, -1), rows)
        )

    @classmethod
    def in_order(cls, segments: Segments, stride: int) -> Schedule:
        """Gives a lane the sequences that start within the same `stride` rows. It takes no loop."""
        rows = arange(segments.ids.shape[0])
        next_start = jnp.where(segments.positions == 0, rows, rows + segments.remaining + 1)
        starts = jnp.where(segments.live, next_start, segments.total)[::stride]
        return cls(segments, jnp.diff(starts, append=segments.total), starts, rows)

    def for_chunks[T](
        self, plan: Plan, body: Callable[[Any, T], T], carry: T, reverse: bool = False
    ) -> T:
        """Calls `body(index, carry)` for each chunk that may hold a token."""
        if plan.chunks is None:
            return repeat(count_blocks(self.loads.max(), plan.steps), body, carry, reverse)
        carry = vary_like(carry, self)
        if plan.chunks == 1:
            return body(0, carry)
        indices = arange(plan.chunks)
        return lax.scan(lambda carry, i: (body(i, carry), None), carry, indices, reverse=reverse)[0]

    def chunk(self, index: Array | int, steps: int) -> Chunk:
        """The chunk with this index. Those past the last are idle."""
        times = index * steps + arange(steps)[:, None]
        live = times < self.loads[None, :]
        rows = jnp.where(live, peek_rows(self.rows, self.starts[None, :] + times), 0)
        ids, positions = (peek_rows(a, rows) for a in (self.segments.ids, self.segments.positions))
        last = live & (positions == peek_rows(self.segments.lengths, ids) - 1)
        busy_steps = jnp.clip(self.loads.max() - index * steps, 0, steps)
        return Chunk(rows, ids, live, positions == 0, last, busy_steps)
