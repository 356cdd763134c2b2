"""The one engine: it runs any cell over flat rows, in one direction or two."""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.autodiff import floats, gradient_only_if
from jaxseq.core.backends import Implementation, run_kernel
from jaxseq.core.loops import most_of_any_example, vary_like
from jaxseq.core.numerics import add_trees, index_tree, stack_trees
from jaxseq.ragged.segments import Segments, arange, select_rows, take_rows
from jaxseq.recurrent.schedule import Plan, Schedule, make_plan
from jaxseq.recurrent.sweep import (
    StagedCell,
    Sweep,
    advance,
    peek_trees,
    select_trees,
    sweep_backward,
    sweep_forward,
)


class Layer(NamedTuple):
    """The engine's inputs, with a cell and its initial states for each direction."""

    cells: tuple[StagedCell, ...]
    initial: tuple[Any, ...]
    x: Array
    segments: Segments


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A kernel from a `Layer` to `(outputs, final states)` for each direction."""

    reverse: tuple[bool, ...]
    even: bool = False
    """Whether all sequences are known to have the same length."""
    max_length: int | None = None

    def __call__(self, layer: Layer, implementation: Implementation) -> tuple[Any, ...]:
        if 0 in (layer.x.shape[0], layer.segments.lengths.shape[0], self.max_length):
            return self.reference(layer)
        return run_kernel(self, layer, implementation)

    def reference(self, layer: Layer) -> tuple[Any, ...]:
        return tuple(_token_by_token(layer.segments, layer.x, s) for s in self._sweeps(layer))

    def forward(self, layer: Layer, *, save: bool, wide: bool) -> tuple[Any, Any]:
        results = self._run(partial(sweep_forward, save=save), layer, wide, False)
        outputs, saved = zip(*results, strict=True)
        return outputs, saved

    def backward(
        self, layer: Layer, outputs: Any, saved: Any, cotangents: Any, *, wide: bool
    ) -> Layer:
        results = self._run(sweep_backward, layer, wide, True, saved, cotangents)
        d_cells, d_initial, d_x = zip(*results, strict=True)
        return Layer(d_cells, d_initial, reduce(add_trees, d_x), floats(layer.segments))

    def _sweeps(self, layer: Layer) -> list[Sweep]:
        segments = layer.segments
        routes = [segments.mirrored if r else arange(layer.x.shape[0]) for r in self.reverse]
        return list(map(Sweep, layer.cells, layer.initial, vary_like(routes, segments)))

    def _run(
        self, sweep: Callable[..., Any], layer: Layer, wide: bool, backward: bool, *extra: Any
    ) -> list[Any]:
        """Calls `sweep` for each direction, with that direction's part of each `extra`."""
        segments, batch = layer.segments, layer.segments.lengths.shape[0]
        sizes = batch, layer.x.shape[0], self.max_length
        plan_for = partial(make_plan, *sizes, wide=wide, backward=backward)
        plan = plan_for(even=self.even)

        def follow(plan: Plan) -> list[Any]:
            run = partial(sweep, plan, Schedule.of(segments, plan.lanes), layer.x)
            return _each_direction(run, wide, self._sweeps(layer), *extra)

        if not plan.is_thin_for(batch):
            return follow(plan)
        # Lengths that turn out to be nearly equal, as in a bucketed batch, fill a lane each.
        spread = 3 * segments.lengths.max() - 4 * (segments.total // batch)
        broad = plan_for(even=True)
        return lax.cond(
            most_of_any_example(spread) > 0, lambda: follow(plan), lambda: follow(broad)
        )


def _each_direction(run: Callable[..., Any], together: bool, *args: Any) -> list[Any]:
    """Maps `run` over directions. An accelerator has room to run them in the same operations."""
    count = len(args[0])
    if count == 1 or not together:
        return list(map(run, *args))
    results = jax.vmap(run)(*map(stack_trees, args))
    return [index_tree(results, direction) for direction in range(count)]


def _token_by_token(segments: Segments, x: Array, sweep: Sweep) -> tuple[Any, Any]:
    """Scans the rows in order, starting afresh at each sequence. Spare rows repeat row 0."""
    cell, initial, route = sweep
    cell, x, safe_initial = gradient_only_if(segments.total > 0, (cell, x, initial))
    rows = jnp.where(segments.live, arange(x.shape[0]), 0)

    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        token, first, fresh = jax.tree.map(lambda leaf: leaf[None], inputs)
        state, y, _ = advance(cell, select_trees(first, fresh, state), cell.project(token))
        return state, index_tree((y, state), 0)

    fresh = peek_trees(safe_initial, segments.ids[rows])
    inputs = take_rows(x, route[rows]), segments.positions[rows] == 0, fresh
    start = peek_trees(safe_initial, jnp.zeros(1, jnp.int32))
    _, (ys, states) = lax.scan(step, vary_like(start, (cell, inputs)), inputs)
    ended = peek_trees(states, segments.starts + segments.lengths - 1)
    outputs = jax.tree.map(partial(select_rows, segments.live), peek_trees(ys, route))
    return outputs, select_trees(segments.lengths > 0, ended, initial)
