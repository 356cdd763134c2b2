"""What the fast back ends share: a cell's pass over a batch in chunks, and the pass back."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree import map as tree_map
from jaxtyping import Array

from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.backends import Kernel
from jaxseq.core.loops import after, known
from jaxseq.core.numerics import accumulation_dtype, add_trees, index_tree, zeros_like
from jaxseq.ragged.segments import merge_axes, peek_rows, put_rows, take_rows
from jaxseq.recurrent.backends.schedule import Chunk, Plan, Schedule, Step
from jaxseq.recurrent.inputs import (
    Direction,
    Recurrence,
    Results,
    Rows,
    StagedCell,
    State,
    advance,
    peek_trees,
    select_trees,
)

type Sweep[T] = Callable[..., T]
"""One direction's pass, forward or backward: `(plan, schedule, x, direction, *extras)`."""


class SweepKernel(Kernel[Recurrence, Results]):
    """A back end made of the two sweeps below. A subclass plans them."""

    @abc.abstractmethod
    def run[T](self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        """Calls `sweep` for each direction, with that direction's entry in each of `extras`."""

    def forward(self, inputs: Recurrence, save: bool) -> tuple[Results, Any]:
        outputs, saved = zip(*self.run(partial(sweep_forward, save=save), inputs), strict=True)
        return outputs, saved

    def backward(
        self, inputs: Recurrence, outputs: Results, saved: Any, cotangents: Results
    ) -> Recurrence:
        results = self.run(sweep_backward, inputs, saved, cotangents)
        d_cells, d_initial, d_x = zip(*results, strict=True)
        return dataclasses.replace(
            floats(inputs), cells=d_cells, initial=d_initial, x=reduce(add_trees, d_x)
        )


def sweep_forward(
    plan: Plan, schedule: Schedule, x: Rows, direction: Direction, save: bool
) -> tuple[tuple[Rows, State], Rows]:
    """Returns `(outputs, final states)` and, if `save`, each token's state and maybe gates."""
    cell, initial, route = direction

    def one_step() -> Any:
        return advance(cell, peek_trees(initial, route[:1]), cell.project(peek_trees(x, route[:1])))

    state, y, gates = jax.eval_shape(one_step)
    save_gates = save and _worth_saving(gates, cell, route.shape[0])
    stepping = _for_steps(plan, cell)

    def step(state: State, projected: Rows) -> tuple[State, Rows]:
        state, y, gates = advance(stepping, state, projected)
        return state, (y, state, gates if save_gates else None)

    def read(chunk: Chunk) -> Rows:
        return peek_trees(x, peek_rows(route, merge_axes(chunk.rows)))

    def run_chunk(index: Any, carry: Any) -> Any:
        state, outputs, final, saved, ahead = carry
        chunk = schedule.chunk(index, plan.steps)
        projected = _by_step(plan, ahead if plan.prefetch else cell.project(read(chunk)))
        state, (ys, states, gates) = _scan_steps(plan, chunk, step, state, projected, initial)
        if plan.prefetch:
            # XLA runs this product beside the steps only if they reuse none of its memory, which
            # `after` sees to. The last chunk projects idle rows that nothing reads.
            xs = read(schedule.chunk(index + 1, plan.steps))
            ahead = after((state, xs), cell.project(xs))
        outputs = _put(outputs, chunk.live, peek_rows(route, chunk.rows), ys)
        final = _put(final, chunk.last, chunk.ids, states)
        saved = _put(saved, chunk.live, chunk.rows, (states, gates)) if save else None
        return state, outputs, final, saved, ahead

    def buffers(fill: Callable[..., Array], rows: int, types: Any) -> Any:
        return tree_map(lambda leaf: fill((rows, *leaf.shape[1:]), leaf.dtype), types)

    kept = state, gates if save_gates else None
    saved = buffers(jnp.empty, route.shape[0], kept) if save else None
    outputs = plan.postpone(x, buffers(jnp.zeros, route.shape[0], y))
    ahead = cell.project(read(schedule.chunk(0, plan.steps))) if plan.prefetch else None
    carry = buffers(jnp.zeros, plan.lanes, state), outputs, initial, saved, ahead
    _, outputs, final, saved, _ = schedule.for_chunks(plan, run_chunk, carry)
    return (outputs, final), saved


def sweep_backward(
    plan: Plan,
    schedule: Schedule,
    x: Rows,
    direction: Direction,
    saved: Rows,
    cotangents: tuple[Rows, State],
) -> tuple[StagedCell, State, Rows]:
    """Returns the cotangents of the cell, the initial states and `x`."""
    cell, initial, route = direction
    (states, all_gates), (d_outputs, d_final) = saved, cotangents
    stepping = _for_steps(plan, cell)

    def step(projected: Rows, d_after: State, inputs: Rows) -> tuple[State, Rows]:
        state, gates, d_y = inputs
        d_direct, d_gates = pull_back(cell.activate, (state, gates), (d_after, d_y))
        d_mixed, _ = pull_back(stepping.mix, (state, projected), d_gates)
        d_state = add_trees(d_direct, d_mixed)
        return d_state, (d_gates, d_after, d_state)

    def run_chunk(index: Any, carry: Any) -> Any:
        d_state, d_cell, d_initial, d_x = carry
        chunk = schedule.chunk(index, plan.steps)
        routed = peek_rows(route, chunk.rows)
        xs = peek_trees(x, routed)
        before = select_trees(
            chunk.first, peek_trees(initial, chunk.ids), peek_trees(states, chunk.rows - 1)
        )
        if all_gates is None:
            flat_state, flat_x = tree_map(merge_axes, (before, xs))
            gates = _by_step(plan, cell.mix(flat_state, cell.project(flat_x)))
        else:
            gates = peek_trees(all_gates, chunk.rows)
        d_ys = tree_map(lambda d_y: take_rows(d_y, routed, chunk.live), d_outputs)
        # `mix` is affine, so any projected values will do, and they are never computed.
        back = partial(step, cell.project(index_tree(xs, 0)))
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


def _worth_saving(gates: Rows, cell: StagedCell, rows: int) -> bool:
    """Whether to save the `gates` of every row, or else compute them again a chunk at a time.

    A large buffer is slow to clear and to fill, even where it holds no token. That outweighs a
    product, unless each gate sums very many terms.
    """
    width, weights = (sum(known(x.size, 1) for x in jax.tree.leaves(y)) for y in (gates, cell))
    return known(rows, 0) * width <= 2**22 or weights > 1024 * width


def _pull_back_chunk(
    cell: StagedCell, x: Rows, state: State, gates: Rows, d_gates: Rows, d_results: Rows
) -> tuple[StagedCell, Rows]:
    """The cotangents of the weights and of `x`, from all of a chunk's rows at once."""
    d_cell, d_x = pull_back(lambda cell, x: cell.mix(state, cell.project(x)), (cell, x), d_gates)
    (d_activation,) = pull_back(lambda cell: cell.activate(state, gates), (cell,), d_results)
    return add_trees(d_cell, d_activation), d_x


def _scan_steps(
    plan: Plan,
    chunk: Chunk,
    step: Callable[[State, Rows], tuple[State, Rows]],
    state: State,
    xs: Rows,
    fresh: State,
    reverse: bool = False,
) -> tuple[State, Rows]:
    """Takes a chunk's steps. A lane that enters a sequence starts from its row of `fresh`."""

    # Inside a back end's branch, XLA would build a `fresh` of zeros anew at every step.
    def fetch(inputs: Rows) -> Rows:
        entered, x = inputs
        return entered >= 0, peek_trees(fresh, entered), x

    @partial(jax.jit, inline=True)  # Back ends may call it twice, and it is traced only once.
    def run(state: State, inputs: Rows) -> tuple[State, Rows]:
        enters, restart, x = inputs
        return step(select_trees(enters, restart, state), x)

    entered = jnp.where(chunk.last if reverse else chunk.first, chunk.ids, -1)
    return plan.scan(Step(fetch, run), state, (entered, xs), chunk.busy_steps, reverse)


def _for_steps(plan: Plan, cell: StagedCell) -> StagedCell:
    return cell.with_state_kernels(list(map(plan.for_steps, cell.state_kernels)))


def _by_step(plan: Plan, tree: Rows) -> Rows:
    return tree_map(lambda leaf: leaf.reshape(plan.steps, plan.lanes, *leaf.shape[1:]), tree)


def _put[T](buffers: T, keep: Array, rows: Array, values: T) -> T:
    rows = jnp.where(keep, rows, -1)
    return tree_map(lambda buffer, value: put_rows(buffer, rows, value), buffers, values)
