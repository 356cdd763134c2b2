"""One token after another, in plain code that JAX differentiates by itself."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.autodiff import gradient_only_if
from jaxseq.core.backends import Backend
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype, cast_like, index_tree
from jaxseq.ragged.segments import arange, select_rows
from jaxseq.recurrent.inputs import (
    Direction,
    LinearResults,
    LinearScan,
    Recurrence,
    Results,
    Rows,
    State,
    advance,
    peek_trees,
    select_trees,
)


class ReferenceRecurrence(Backend[Recurrence, Results]):
    def __call__(self, inputs: Recurrence) -> Results:
        return tuple(_token_by_token(inputs, direction) for direction in inputs.directions)


@dataclasses.dataclass(frozen=True)
class LinearScanAsRecurrence(Backend[LinearScan, LinearResults]):
    """Runs a linear scan as one more cell on a back end of recurrence."""

    backend: Backend[Recurrence, Results]

    def __call__(self, inputs: LinearScan) -> LinearResults:
        segments, a = inputs.segments, jnp.broadcast_to(inputs.a, inputs.b.shape)
        x = jax.tree.map(partial(select_rows, segments.live), (a, inputs.b))
        layer = Recurrence((_LinearCell(),), (inputs.initial,), x, segments, (inputs.reverse,))
        return self.backend(layer)[0]


class _LinearCell(NamedTuple):
    def project(self, x: Rows) -> Rows:
        return x

    def mix(self, state: State, projected: Rows) -> Rows:
        return projected

    def activate(self, state: State, gates: Rows) -> tuple[State, Rows]:
        a, b = gates
        h = a * state + b
        return h, h

    @property
    def state_kernels(self) -> list[Array]:
        return []

    def with_state_kernels(self, kernels: list[Any]) -> _LinearCell:
        return self


def _token_by_token(layer: Recurrence, direction: Direction) -> tuple[Rows, State]:
    """Scans the rows in order, starting afresh at each sequence. Spare rows repeat row 0."""
    segments, (cell, initial, route) = layer.segments, direction
    # Without tokens, row 0 is a spare row too, and may hold NaN.
    cell, x, safe_initial = gradient_only_if(segments.total > 0, (cell, layer.x, initial))
    rows = jnp.where(segments.live, arange(layer.rows), 0)
    # A scan sums its steps' gradients in the dtype of the weights that it closes over.
    widened = jax.tree.map(_widen, cell)

    def step(state: State, inputs: Rows) -> tuple[State, Rows]:
        token, first, fresh = index_tree(inputs, None)
        weights = cast_like(widened, cell)
        state, y, _ = advance(weights, select_trees(first, fresh, state), weights.project(token))
        return state, index_tree((y, state), 0)

    fresh = peek_trees(safe_initial, segments.ids[rows])
    inputs = peek_trees(x, route[rows]), segments.positions[rows] == 0, fresh
    start = peek_trees(safe_initial, jnp.zeros(1, jnp.int32))
    _, (ys, states) = lax.scan(step, vary_like(start, (cell, inputs)), inputs)
    ended = peek_trees(states, segments.starts + segments.lengths - 1)
    outputs = jax.tree.map(partial(select_rows, segments.live), peek_trees(ys, route))
    return outputs, select_trees(segments.lengths > 0, ended, initial)


def _widen(leaf: Array) -> Array:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return leaf.astype(accumulation_dtype(leaf.dtype)) if is_float else leaf
