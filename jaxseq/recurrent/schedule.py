"""The order in which the engine visits tokens, and the sizes it works in.

Sequences are packed end to end into a few *lanes* of nearly equal load. One step advances every
lane by a token, so its width never changes and few of its slots are idle. Steps are grouped in
*chunks*, whose input and weight products are done in one piece while they are in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxseq.core.loops import count_blocks, known, power_of_two, repeat, vary_like
from jaxseq.ragged.segments import Segments, arange, offsets_of, peek_rows, put_rows

T = TypeVar("T")


class Plan(NamedTuple):
    """The static sizes of a chunk, and how chunks follow one another."""

    lanes: int
    steps: int
    wide: bool = False
    whole: bool = False
    """Whether one chunk is known to hold every token."""
    ahead: bool = False
    """Whether other cores project the next chunk during this one's steps. The last is in vain."""

    def is_thin_for(self, batch: int) -> bool:
        """Whether a lane for each sequence would multiply much faster, if it were kept busy."""
        return not self.wide and known(batch, 0) >= 32 and self.lanes < batch


def make_plan(
    batch: int, rows: int, bound: int | None, *, even: bool, wide: bool, backward: bool
) -> Plan:
    """Sizes the chunks. No length exceeds `bound`, and `even` says that all are equal."""
    # On an accelerator, each trip of a loop with a traced count waits for the host.
    if wide and bound is not None:
        return Plan(batch, bound, wide=True, whole=True)
    if wide:
        mean_length = count_blocks(known(rows, 4096), known(batch, 64))
        return Plan(batch, power_of_two(mean_length, 1, 16), wide=True)
    batch, rows = known(batch, 64), known(rows, 4096)
    # The longest sequence bounds the number of steps, and is typically a few times the mean.
    # Matrix kernels work on six rows at a time.
    lanes = batch if even or batch <= 4 else 4 if batch < 16 else min((batch + 18) // 30 * 6, 96)
    size = min(max(256, rows // 32), 768, rows)  # The last chunk is half idle, on average.
    steps = count_blocks(size, lanes)
    if backward:  # For a single lane, XLA would transpose the kernel again at every step.
        lanes = max(lanes, 2)
    return Plan(lanes, steps, whole=steps >= rows, ahead=rows >= 4 * size)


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
    def of(cls, segments: Segments, lanes: int) -> "Schedule":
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

    def for_chunks(
        self, plan: Plan, body: Callable[[Any, T], T], carry: T, reverse: bool = False
    ) -> T:
        """Calls `body(index, carry)` for each chunk that holds a token."""
        if plan.whole:
            return body(0, vary_like(carry, self))
        return repeat(count_blocks(self.loads.max(), plan.steps), body, carry, reverse)

    def chunk(self, index: Array | int, steps: int) -> Chunk:
        """The chunk with this index. Those past the last are idle."""
        times = index * steps + arange(steps)[:, None]
        live = times < self.loads[None, :]
        rows = jnp.where(live, peek_rows(self.rows, self.starts[None, :] + times), 0)
        ids, positions = (peek_rows(a, rows) for a in (self.segments.ids, self.segments.positions))
        last = live & (positions == peek_rows(self.segments.lengths, ids) - 1)
        busy_steps = jnp.clip(self.loads.max() - index * steps, 0, steps)
        return Chunk(rows, ids, live, positions == 0, last, busy_steps)
