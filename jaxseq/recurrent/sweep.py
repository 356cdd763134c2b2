"""One cell's pass over a batch, chunk by chunk, and the pass back for its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import map as tree_map
from jaxtyping import Array, Int

from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.loops import after, most_of_any_example, vary_like
from jaxseq.core.numerics import accumulation_dtype, add_trees, index_tree, zeros_like
from jaxseq.ragged.segments import arange, merge_axes, peek_rows, put_rows, select_rows, take_rows
from jaxseq.recurrent.schedule import Chunk, Plan, Schedule


class StagedCell(Protocol):
    """A pytree of weights whose step is `activate(state, mix(state, project(x)))`, row by row."""

    def project(self, x: Array) -> Any:
        """The work that needs no state, which is done for a whole chunk at once."""

    def mix(self, state: Any, projected: Any) -> Any:
        """Returns the gates, which are saved for the backward pass. Affine in both arguments."""

    def activate(self, state: Any, gates: Any) -> tuple[Any, Any]:
        """Returns `(state, output)`. The backward pass runs this again."""


class Sweep(NamedTuple):
    """One direction of a layer."""

    cell: StagedCell
    initial: Any
    route: Int[Array, " rows"]
    """The row of the input and output to use for each row visited: itself, or its mirror image."""


def advance(cell: StagedCell, state: Any, projected: Any) -> tuple[Any, Any, Any]:
    """Returns the next state, the output and the gates."""
    gates = cell.mix(state, projected)
    return *cell.activate(state, gates), gates


def sweep_forward(
    plan: Plan, schedule: Schedule, x: Array, sweep: Sweep, save: bool
) -> tuple[tuple[Any, Any], Any]:
    """Returns `(outputs, final states)` and, if `save`, every token's state and gates."""
    cell, initial, route = sweep

    def step(state: Any, projected: Any) -> tuple[Any, Any]:
        state, y, gates = advance(cell, state, projected)
        return state, (y, state, gates if save else None)

    def read(chunk: Chunk) -> Array:
        return peek_rows(x, peek_rows(route, merge_axes(chunk.rows)))

    def run_chunk(index: Any, carry: Any) -> Any:
        state, outputs, final, saved, ahead = carry
        chunk = schedule.chunk(index, plan.steps)
        projected = _by_step(plan, ahead if plan.ahead else cell.project(read(chunk)))
        state, (ys, states, gates) = _scan_steps(plan, chunk, step, state, projected, initial)
        if plan.ahead:
            # XLA runs the product beside the steps only if they reuse none of its memory.
            xs = read(schedule.chunk(index + 1, plan.steps))
            ahead = after((state, xs), cell.project(xs))
        outputs = _put(outputs, chunk.live, peek_rows(route, chunk.rows), ys)
        final = _put(final, chunk.last, chunk.ids, states)
        saved = _put(saved, chunk.live, chunk.rows, (states, gates)) if save else None
        return state, outputs, final, saved, ahead

    def one_step() -> Any:
        return advance(cell, peek_trees(initial, route[:1]), cell.project(x[:1]))

    def buffers(fill: Callable[..., Array], rows: int, types: Any) -> Any:
        return tree_map(lambda leaf: fill((rows, *leaf.shape[1:]), leaf.dtype), types)

    state, y, gates = jax.eval_shape(one_step)
    saved = buffers(jnp.empty, x.shape[0], (state, gates)) if save else None
    outputs = after(x, buffers(jnp.zeros, x.shape[0], y))
    ahead = cell.project(read(schedule.chunk(0, plan.steps))) if plan.ahead else None
    carry = buffers(jnp.zeros, plan.lanes, state), outputs, initial, saved, ahead
    _, outputs, final, saved, _ = schedule.for_chunks(plan, run_chunk, carry)
    return (outputs, final), saved


def sweep_backward(
    plan: Plan, schedule: Schedule, x: Array, sweep: Sweep, saved: Any, cotangents: Any
) -> tuple[Any, Any, Any]:
    """Returns the cotangents of the cell, the initial states and `x`."""
    cell, initial, route = sweep
    (states, all_gates), (d_outputs, d_final) = saved, cotangents
    # Narrow products are several times slower against a transposed kernel, so transpose it once.
    flipped = _transpose(cell) if plan.wide else lax.optimization_barrier(_transpose(cell))

    def step(projected: Any, d_after: Any, inputs: Any) -> tuple[Any, Any]:
        state, gates, d_y = inputs
        d_direct, d_gates = pull_back(cell.activate, (state, gates), (d_after, d_y))
        d_mixed, _ = pull_back(_transpose(flipped).mix, (state, projected), d_gates)
        d_state = add_trees(d_direct, d_mixed)
        return d_state, (d_gates, d_after, d_state)

    def run_chunk(index: Any, carry: Any) -> Any:
        d_state, d_cell, d_initial, d_x = carry
        chunk = schedule.chunk(index, plan.steps)
        routed = peek_rows(route, chunk.rows)
        xs = peek_rows(x, routed)
        gates = peek_trees(all_gates, chunk.rows)
        before = select_trees(
            chunk.first, peek_trees(initial, chunk.ids), peek_trees(states, chunk.rows - 1)
        )
        d_ys = tree_map(lambda d_y: take_rows(d_y, routed, chunk.live), d_outputs)
        # `mix` is affine, so any projected values will do, and they are never computed.
        back = partial(step, cell.project(xs[0]))
        d_state, (d_gates, d_after, d_before) = _scan_steps(
            plan, chunk, back, d_state, (before, gates, d_ys), d_final, reverse=True
        )
        rows = tree_map(merge_axes, (xs, before, gates, d_gates, (d_after, d_ys)))
        d_weights, d_xs = _pull_back_chunk(cell, *rows)
        d_initial = _put(d_initial, chunk.live & chunk.first, chunk.ids, d_before)
        d_x = _put(d_x, chunk.live, routed, _by_step(plan, d_xs))
        return d_state, add_trees(d_cell, d_weights), d_initial, d_x

    d_state = zeros_like(peek_trees(d_final, schedule.loads))
    carry = d_state, zeros_like(floats(cell), accumulation_dtype), d_final, zeros_like(floats(x))
    _, d_cell, d_initial, d_x = schedule.for_chunks(plan, run_chunk, carry, True)
    # A batch with no tokens may still make idle steps, over a row 0 that was never written.
    busy = schedule.segments.total > 0
    d_cell = tree_map(lambda d, w: jnp.where(busy, d, 0).astype(w.dtype), d_cell, floats(cell))
    return d_cell, d_initial, d_x


def peek_trees(tree: Any, rows: Array) -> Any:
    """`peek_rows` on every leaf."""
    return tree_map(lambda leaf: peek_rows(leaf, rows), tree)


def select_trees(keep: Array, chosen: Any, otherwise: Any) -> Any:
    """`select_rows` on every pair of leaves."""
    return tree_map(partial(select_rows, keep), chosen, otherwise)


def _pull_back_chunk(
    cell: StagedCell, x: Array, state: Any, gates: Any, d_gates: Any, d_results: Any
) -> tuple[Any, Any]:
    """The cotangents of the weights and of `x`, from all of a chunk's rows at once."""
    d_cell, d_x = pull_back(lambda cell, x: cell.mix(state, cell.project(x)), (cell, x), d_gates)
    (d_activation,) = pull_back(lambda cell: cell.activate(state, gates), (cell,), d_results)
    return add_trees(d_cell, d_activation), d_x


def _scan_steps(
    plan: Plan,
    chunk: Chunk,
    step: Callable[..., Any],
    carry: Any,
    xs: Any,
    fresh: Any,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` over a chunk's steps. It may skip idle ones, whose outputs are then zero.

    A lane that enters a sequence takes that sequence's row of `fresh` as its carry.
    """
    step = jax.jit(step, inline=True)
    types = jax.eval_shape(step, carry, index_tree(xs, 0))[1]

    def work(carry: Any, enters: Array, restart: Any, x: Any) -> Any:
        return step(select_trees(enters, restart, carry), x)

    def skip(carry: Any, enters: Array, restart: Any, x: Any) -> Any:
        return carry, vary_like(zeros_like(types), x)

    def visit(carry: Any, inputs: Any) -> Any:
        busy, entered, x = inputs
        # Read out here: XLA would build a `fresh` of zeros anew for the branch at every step.
        operands = carry, entered >= 0, peek_trees(fresh, entered), x
        # The branch also keeps the scan's slices out of the gate arithmetic, which they would stop
        # from vectorising.
        return work(*operands) if plan.wide else lax.cond(busy, work, skip, *operands)

    busy = arange(plan.steps) < most_of_any_example(chunk.busy_steps)
    entered = jnp.where(chunk.last if reverse else chunk.first, chunk.ids, -1)
    unroll = 8 if plan.wide else 1
    return lax.scan(visit, carry, (busy, entered, xs), reverse=reverse, unroll=unroll)


def _by_step(plan: Plan, tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.reshape(plan.steps, plan.lanes, *leaf.shape[1:]), tree)


def _put(buffers: Any, keep: Array, rows: Array, values: Any) -> Any:
    rows = jnp.where(keep, rows, -1)
    return tree_map(lambda buffer, value: put_rows(buffer, rows, value), buffers, values)


def _transpose(cell: StagedCell) -> StagedCell:
    return tree_map(jnp.transpose, cell)
