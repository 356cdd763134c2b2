"""For GPUs and TPUs: few launches, each over the whole batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.checks import is_traced
from jaxseq.core.loops import count_blocks, known, power_of_two
from jaxseq.core.numerics import index_tree, stack_trees
from jaxseq.ragged.segments import peek_rows, select_rows
from jaxseq.recurrent.backends.linear import Accumulation, LinearKernel
from jaxseq.recurrent.backends.schedule import Plan, Schedule, Step
from jaxseq.recurrent.backends.sweep import Sweep, SweepKernel
from jaxseq.recurrent.inputs import LinearScan, Recurrence, Rows, State


class AcceleratorRecurrence(SweepKernel):
    """Takes whole steps over many lanes, and advances both directions in the same operations."""

    def run[T](self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        run = partial(sweep, *_plan(layer), layer.x)
        if len(layer.cells) == 1:
            return list(map(run, layer.directions, *extras, strict=True))
        results = jax.vmap(run)(*map(stack_trees, (layer.directions, *extras)))
        return [index_tree(results, direction) for direction in range(len(layer.cells))]


def _plan(layer: Recurrence) -> tuple[Plan, Schedule]:
    # Each trip of a loop with a traced count waits for the host. A bound on the lengths makes the
    # count static. Without one, each trip takes several steps.
    batch, rows, steps = layer.batch, layer.rows, layer.max_length
    schedule = Schedule.of(layer.segments, batch)
    if steps is None:
        mean_length = count_blocks(known(rows, 4096), known(batch, 64))
        return _AcceleratorPlan(batch, power_of_two(mean_length, 1, 16)), schedule
    if is_traced(batch, rows, steps) or batch * steps <= min(4 * rows, 2**15):
        return _AcceleratorPlan(batch, steps, chunks=1), schedule
    if batch * steps > 10 * rows:
        # With a lane each, the work would grow with the batch times the bound. Sharing lanes
        # keeps it linear in the tokens, for an eighth more steps.
        stride = count_blocks(steps, 8)
        schedule, steps = Schedule.in_order(layer.segments, stride), steps + stride - 1
    # Chunks no larger than the buffer keep the memory linear in the tokens.
    lanes = schedule.loads.shape[0]
    size = count_blocks(steps, count_blocks(lanes * steps, rows))
    return _AcceleratorPlan(lanes, size, count_blocks(steps, size)), schedule


class _AcceleratorPlan(Plan):
    def scan(
        self, step: Step, state: State, xs: Rows, busy_steps: Array, reverse: bool
    ) -> tuple[State, Rows]:
        # Idle steps run too, since a branch would wait for the host.
        return lax.scan(
            lambda s, x: step.run(s, step.fetch(x)), state, xs, reverse=reverse, unroll=8
        )


class AcceleratorLinearScan(LinearKernel):
    """A parallel scan over the whole buffer, whose depth is the logarithm of its rows."""

    def refusal(self, inputs: LinearScan) -> str | None:
        if jax.export.is_symbolic_dim(inputs.b.shape[0]):
            return "the number of rows is symbolic"
        return None

    def accumulate(self, job: Accumulation) -> Array:
        enters, segments = job.enters, job.segments
        a = jnp.broadcast_to(jnp.roll(job.a, -job.shift, 0), job.b.shape)
        b = job.b + select_rows(enters, peek_rows(job.start, segments.ids))
        _, _, h = lax.associative_scan(_compose, (enters, a, b), reverse=job.reverse)
        return select_rows(segments.live, h)


_Span = tuple[Array, Array, Array]
"""Whether a sequence starts within some rows, and the `a` and `b` of all their steps together."""


def _compose(earlier: _Span, later: _Span) -> _Span:
    (entered, a_earlier, b_earlier), (enters, a, b) = earlier, later
    # Many factors above one overflow. Kept finite, their product still leaves a state of zero at
    # zero, as single steps do.
    product = jnp.nan_to_num(a * a_earlier, nan=jnp.nan)
    # A factor of zero would not do to restart a sequence, since it lets NaN through.
    return entered | enters, product, select_rows(enters, b, a * b_earlier + b)
