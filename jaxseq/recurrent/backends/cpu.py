"""For CPUs: cells on a few busy lanes, in chunks that fit the cache, and linear scans in order."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import eval_shape, lax
from jaxtyping import Array

from jaxseq.core.loops import after, count_blocks, known, most_of_any_example, repeat, vary_like
from jaxseq.core.numerics import index_tree, zeros_like
from jaxseq.ragged.segments import Segments, arange, peek_rows, select_rows
from jaxseq.recurrent.backends.linear import Accumulation, LinearKernel
from jaxseq.recurrent.backends.schedule import Plan, Schedule, Step
from jaxseq.recurrent.backends.sweep import Sweep, SweepKernel, sweep_backward
from jaxseq.recurrent.inputs import Recurrence, Rows, State, StepKernel

_HAS_AVX512 = "X86_V4" in np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())
"""With it, XLA multiplies five rows at a time, and a kernel is fastest as it lies."""


class CpuRecurrence(SweepKernel):
    def run[T](self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        def follow(plan: Plan) -> list[T]:
            run = partial(sweep, plan, Schedule.of(layer.segments, plan.lanes), layer.x)
            return list(map(run, layer.directions, *extras, strict=True))

        forward = sweep is not sweep_backward
        plan = _plan(layer, layer.equal_lengths, forward)
        if known(layer.batch, 0) < 32 or plan.lanes >= layer.batch:
            return follow(plan)
        # A lane for each sequence multiplies much faster, if the lanes stay busy. They do when the
        # longest sequence is at most a third longer than the mean, as in a bucketed batch.
        excess = 3 * layer.segments.lengths.max() - 4 * (layer.segments.total // layer.batch)
        lane_each = _plan(layer, True, forward)
        return lax.cond(
            most_of_any_example(excess) > 0, lambda: follow(plan), lambda: follow(lane_each)
        )


def _plan(layer: Recurrence, lane_each: bool, forward: bool) -> Plan:
    batch, rows = known(layer.batch, 64), known(layer.rows, 4096)
    kernels = layer.cells[0].state_kernels
    wide = any(map(_is_wide, kernels))
    lanes = batch if lane_each else _count_lanes(batch, wide)
    # Half of the last chunk is idle on average, so a small buffer gets small chunks. Those of the
    # backward pass are larger, since each adds to the gradients of all the weights.
    prefetch, least = rows >= 1024, 256
    if lanes in (4, 5) and wide and all(known(kernel.size, 0) <= 2**20 for kernel in kernels):
        least = 96  # As fast as larger chunks, and `vmap` multiplies their idle rows.
    elif forward and prefetch and lanes < 24:
        least = 144  # One more chunk is projected in vain.
    elif forward and lanes == 1 and rows <= 256:
        least = 32  # The steps are so slow that a small product costs little more.
    steps = count_blocks(min(max(least, rows // 32), 768, rows), lanes)
    chunks = 1 if steps >= rows else None
    return _CpuPlan(lanes, steps, chunks, prefetch, forward=forward, rows=rows)


def _count_lanes(batch: int, wide: bool) -> int:
    """About a quarter of the batch, in the multiples that XLA's matrix kernels work in.

    No lane can be shorter than the longest sequence, which is typically a few times the mean, so
    more lanes would stand idle.
    """
    if _HAS_AVX512:
        return min(batch, 4) if batch < 13 else min((batch + 12) // 25 * 5, 95)
    if batch < (24 if wide else 16):
        return min(batch, 4)
    return min((batch + 16) // 32 * 8 if wide else (batch + 18) // 30 * 6, 96)


def _is_wide(kernel: Array) -> bool:
    """Whether it fills a core's cache, so that a step's time goes into reading it."""
    return kernel.dtype == jnp.float32 and known(kernel.size, 0) >= 2**17


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CpuPlan(Plan):
    forward: bool
    rows: int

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

    def for_steps(self, kernel: Array) -> StepKernel:
        if self.lanes == 1:  # XLA multiplies a vector by either side of a matrix where it lies.
            return StepKernel(kernel)
        return self._for_forward(kernel) if self.forward else self._for_backward(kernel)

    def _for_forward(self, kernel: Array) -> StepKernel:
        if _HAS_AVX512:
            return StepKernel(kernel)
        # The barrier makes XLA transpose the kernel in memory, which pays off over enough tokens.
        if self._faster_on_left(kernel) and self.rows >= max(256, kernel.shape[0]):
            return StepKernel(lax.optimization_barrier(kernel.T), transposed=True, on_left=True)
        # A product of a few rows reads down the kernel's columns where they lie. If its rows are a
        # multiple of 2 kB apart, they evict one another from the cache. A copy with 64 spare bytes
        # in each row avoids that, and pays off over ten steps.
        evicts = known(kernel.shape[1], 1) * kernel.dtype.itemsize % 2048 == 0
        if evicts and self.lanes < 24 and self.rows > 9 * self.lanes:
            kernel = jnp.pad(kernel, [(0, 0), (0, 64 // kernel.dtype.itemsize)])
        return StepKernel(kernel)

    def _for_backward(self, kernel: Array) -> StepKernel:
        # This pass multiplies by the transpose. On the left, that reads the kernel as it lies. On
        # the right it needs a transposed copy, or else it is several times slower.
        if self._faster_on_left(kernel) and self.lanes <= 32:
            return StepKernel(kernel, on_left=True)
        return StepKernel(lax.optimization_barrier(kernel.T), transposed=True)

    def _faster_on_left(self, kernel: Array) -> bool:
        """It is then read row by row, and the lanes must fill a vector register evenly."""
        return not _HAS_AVX512 and _is_wide(kernel) and (self.lanes == 2 or self.lanes % 4 == 0)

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
            h = read(out, row) + jnp.where(sequence >= 0, read(job.start, sequence), carried)
            kept = jnp.where(index < total, h, 0)
            return h, lax.dynamic_update_index_in_dim(
                out, kept, row, 0, allow_negative_indices=False
            )

        # The results overwrite `b`, so that XLA need not clear another buffer for them.
        carry = zeros_like(job.start[0]), select_rows(segments.live, job.b)
        return repeat(total, step, carry, job.reverse)[1]
