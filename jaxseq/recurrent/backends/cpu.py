"""For CPUs: cells on a few busy lanes, in chunks that fit the cache, and linear scans in order."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import eval_shape, lax
from jaxtyping import Array

from jaxseq.core.loops import after, count_blocks, known, most_of_any_example, repeat, vary_like
from jaxseq.core.numerics import index_tree, zeros_like
from jaxseq.ragged.segments import Segments, arange, peek_rows
from jaxseq.recurrent.backends.linear import Accumulation, LinearKernel
from jaxseq.recurrent.backends.schedule import Plan, Schedule, Step
from jaxseq.recurrent.backends.sweep import Sweep, SweepKernel, sweep_backward
from jaxseq.recurrent.cells import CellParams
from jaxseq.recurrent.inputs import Recurrence, Rows, StagedCell, State


class CpuRecurrence(SweepKernel):
    def run[T](self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        def follow(plan: Plan) -> list[T]:
            run = partial(sweep, plan, Schedule.of(layer.segments, plan.lanes), layer.x)
            return list(map(run, layer.directions, *extras, strict=True))

        # For a single lane, the backward pass would transpose the kernel again at every step.
        least_lanes = 2 if sweep is sweep_backward else 1
        plan = _plan(layer, layer.equal_lengths, least_lanes)
        if known(layer.batch, 0) < 32 or plan.lanes >= layer.batch:
            return follow(plan)
        # A lane for each sequence multiplies much faster, if the lanes stay busy. They do when the
        # longest sequence is at most a third longer than the mean, as in a bucketed batch.
        excess = 3 * layer.segments.lengths.max() - 4 * (layer.segments.total // layer.batch)
        lane_each = _plan(layer, True, least_lanes)
        return lax.cond(
            most_of_any_example(excess) > 0, lambda: follow(plan), lambda: follow(lane_each)
        )


def _plan(layer: Recurrence, lane_each: bool, least_lanes: int) -> Plan:
    batch, rows = known(layer.batch, 64), known(layer.rows, 4096)
    if lane_each or batch <= 4:
        lanes = batch
    else:
        # No lane can be shorter than the longest sequence, which is typically a few times the
        # mean, so more lanes would stand idle. Matrix kernels work on six rows at a time.
        lanes = 4 if batch < 16 else min((batch + 18) // 30 * 6, 96)
    # Half of the last chunk is idle on average, so a small buffer gets small chunks.
    size = min(max(256, rows // 32), 768, rows)
    steps = count_blocks(size, lanes)
    return _CpuPlan(
        max(lanes, least_lanes),
        steps,
        chunks=1 if steps >= rows else None,
        prefetch=rows >= 4 * size,
    )


class _CpuPlan(Plan):
    def scan(
        self, step: Step, state: State, xs: Rows, busy_steps: Array, reverse: bool
    ) -> tuple[State, Rows]:
        def first_step() -> Rows:
            return step.run(state, step.fetch(index_tree(xs, 0)))[1]

        types = eval_shape(first_step)

        def skip(state: State, x: Rows) -> tuple[State, Rows]:
            return state, vary_like(zeros_like(types), x)

        def visit(state: State, inputs: Rows) -> tuple[State, Rows]:
            busy, x = inputs
            # Besides skipping idle steps, the branch keeps XLA from fusing the scan's slices into
            # the gate arithmetic, which would then not vectorise.
            return lax.cond(busy, step.run, skip, state, step.fetch(x))

        busy = arange(self.steps) < most_of_any_example(busy_steps)
        return lax.scan(visit, state, (busy, xs), reverse=reverse)

    def for_steps(self, cell: StagedCell) -> StagedCell:
        # A product of a few rows reads down the kernel's columns where they lie. If its rows are a
        # multiple of 2 kB apart, they evict one another from the cache. A copy with 64 spare bytes
        # in each row avoids that, and pays off over enough steps.
        if not isinstance(cell, CellParams) or not 1 < self.lanes < 24 or self.steps < 10:
            return cell
        kernel = cell.recurrent_kernel
        if known(kernel.shape[1], 1) * kernel.dtype.itemsize % 2048:
            return cell
        padded = jnp.pad(kernel, [(0, 0), (0, 64 // kernel.dtype.itemsize)])
        return dataclasses.replace(cell, recurrent_kernel=padded)

    def lay_out[T](self, weights: T) -> T:
        # Products of a few rows are several times slower against a transposed kernel. The barrier
        # makes XLA transpose it in memory once.
        return lax.optimization_barrier(weights)

    def postpone[T](self, earlier: Rows, buffers: T) -> T:
        return after(earlier, buffers)


class CpuLinearScan(LinearKernel):
    """Visits the tokens in the order of their memory, and reads and writes each once."""

    def accumulate(self, job: Accumulation) -> Array:
        segments, total = job.segments, job.segments.total
        tokens = Segments.of(segments.lengths, job.b.shape[0])
        # Under `vmap`, an example with fewer tokens goes on to write zeros to a spare row.
        spare = jnp.argmin(segments.live).astype(jnp.int32)
        rows = jnp.where(tokens.live, tokens.spread(segments.starts) + tokens.positions, spare)
        entered = jnp.where(peek_rows(job.enters, rows), tokens.ids, -1)
        # An index out of range is clamped, which also reads a constant `a` from its only row.
        read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

        def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            h, out = carry
            row, sequence = read(rows, index), read(entered, index)
            carried = read(job.a, row + job.shift) * h
            h = read(job.b, row) + jnp.where(sequence >= 0, read(job.start, sequence), carried)
            kept = jnp.where(index < total, h, 0)
            return h, lax.dynamic_update_index_in_dim(
                out, kept, row, 0, allow_negative_indices=False
            )

        return repeat(total, step, zeros_like((job.start[0], job.b)), job.reverse)[1]
