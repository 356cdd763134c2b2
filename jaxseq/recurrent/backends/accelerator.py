"""For GPUs and TPUs: few launches, each over the whole batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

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

T = TypeVar("T")


class AcceleratorRecurrence(SweepKernel):
    """Gives each sequence a lane, and advances both directions in the same operations."""

    def run(self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        plan = _plan(layer)
        run = partial(sweep, plan, Schedule.of(layer.segments, plan.lanes), layer.x)
        if len(layer.cells) == 1:
            return list(map(run, layer.directions, *extras))
        results = jax.vmap(run)(*map(stack_trees, (layer.directions, *extras)))
        return [index_tree(results, direction) for direction in range(len(layer.cells))]


def _plan(layer: Recurrence) -> Plan:
    # Each trip of a loop with a traced count waits for the host. A bound on the lengths makes the
    # count static. Without one, each trip takes several steps.
    batch, rows, bound = layer.batch, layer.rows, layer.max_length
    if bound is None:
        mean_length = count_blocks(known(rows, 4096), known(batch, 64))
        return _AcceleratorPlan(batch, power_of_two(mean_length, 1, 16))
    if is_traced((batch, rows, bound)) or batch * bound <= 4 * rows:
        return _AcceleratorPlan(batch, bound, chunks=1)
    # Padded, this batch would be mostly idle. Packing takes a step for each sequence, so it pays
    # only if they are few and long. A lane that gets a second sequence ends within
    # `2 * tokens / (lanes + 1)` steps, so `bound` steps are still enough.
    bound = min(bound, rows)
    lanes = count_blocks(2 * rows, bound) - 1 if 4 * batch <= bound else batch
    # Chunks no larger than the buffer keep the memory linear in the tokens.
    chunks = count_blocks(lanes * bound, rows)
    return _AcceleratorPlan(lanes, count_blocks(bound, chunks), chunks)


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
