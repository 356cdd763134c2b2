"""Recurrence as a native `RNN`, `LSTM` or `GRU` node, or else as a `Loop`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.backends import Backend
from jaxseq.core.numerics import index_tree, stack_trees
from jaxseq.onnx.lowering import node
from jaxseq.onnx.sizes import longest, resize, size_of
from jaxseq.ragged.segments import arange, merge_axes, take_rows
from jaxseq.recurrent.backends.reference import LinearScanAsRecurrence
from jaxseq.recurrent.cells import GRUParams, LSTMParams, RNNParams
from jaxseq.recurrent.engine import RECURRENCE
from jaxseq.recurrent.inputs import Recurrence, Results, advance, peek_trees, select_trees
from jaxseq.recurrent.linear import LINEAR_SCAN

_NATIVE = {
    RNNParams: ("RNN", [0]),
    LSTMParams: ("LSTM", [0, 3, 1, 2]),
    GRUParams: ("GRU", [1, 0, 2]),
}
"""Each cell's node, and our gates in ONNX's order."""


class OnnxRecurrence(Backend[Recurrence, Results]):
    """Pads the batch to its longest sequence, which the model finds when it runs."""

    def __call__(self, inputs: Recurrence) -> Results:
        segments, directions = inputs.segments, len(inputs.cells)
        # ONNX Runtime aborts on an empty batch, and mistreats a sequence of length 0.
        batch = size_of(jnp.maximum(segments.lengths.shape[0], 1))
        time = longest(segments.lengths)
        lengths = jnp.maximum(resize(segments.lengths, batch), 1)
        starts = resize(segments.starts, batch)
        x = peek_trees(inputs.x, starts[None, :] + arange(time)[:, None])
        initial = [
            jax.tree.map(lambda leaf: resize(leaf, batch), state) for state in inputs.initial
        ]
        run = _native if all(map(_is_native, inputs.cells)) else _stepwise
        ys, finals = run(inputs.cells, inputs.reverse, x, lengths, initial)
        results = []
        for direction in range(directions):
            rows = (segments.positions * directions + direction) * batch + segments.ids
            y = jax.tree.map(
                lambda y, rows=rows: take_rows(merge_axes(merge_axes(y)), rows, segments.live), ys
            )
            final = peek_trees(index_tree(finals, direction), arange(segments.lengths.shape[0]))
            results.append(
                (y, select_trees(segments.lengths > 0, final, inputs.initial[direction]))
            )
        return tuple(results)


RECURRENCE.backends["onnx"] = OnnxRecurrence()
LINEAR_SCAN.backends["onnx"] = LinearScanAsRecurrence(OnnxRecurrence())


def _is_native(cell: Any) -> bool:
    plain = type(cell) in _NATIVE and getattr(cell, "projection_kernel", None) is None
    return plain and cell.input_kernel.dtype == jnp.float32


def _native(cells: Any, reverse: Any, x: Array, lengths: Array, initial: Any) -> tuple[Any, Any]:
    """Returns outputs `[time, directions, batch, hidden]`, and final states without the time."""
    kind, order = _NATIVE[type(cells[0])]
    hidden = cells[0].hidden_features
    state = stack_trees(initial)

    def reorder(weight: Any) -> Any:
        gates = jnp.split(weight.T, len(order))
        return jnp.concatenate([gates[gate] for gate in order])

    def weights(cell: Any) -> Any:
        zeros = jnp.zeros(len(order) * hidden, jnp.float32)
        inner = getattr(cell, "candidate_bias", None)
        recurrent_bias = zeros if inner is None else jnp.concatenate([zeros[hidden:], inner])
        bias = jnp.concatenate([zeros if cell.bias is None else reorder(cell.bias), recurrent_bias])
        return reorder(cell.input_kernel), reorder(cell.recurrent_kernel), bias

    directions = {(False,): "forward", (True,): "reverse", (False, True): "bidirectional"}
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": directions[reverse]}
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if kind == "RNN":
        attributes["activations"] = [cell.activation.title() for cell in cells]
    inputs = (
        x.astype(jnp.float32),
        *stack_trees(list(map(weights, cells))),
        lengths,
        *jax.tree.leaves(state),
    )
    outputs = jax.ShapeDtypeStruct((x.shape[0], len(cells), x.shape[1], hidden), jnp.float32)
    return node(kind, inputs, (outputs, state), **attributes)


def _stepwise(cells: Any, reverse: Any, x: Array, lengths: Array, initial: Any) -> tuple[Any, Any]:
    """Like `_native`, for any cell, as a loop over time."""

    def step(cell: Any, state: Any, inputs: Any) -> tuple[Any, Any]:
        after, y, _ = advance(cell, state, cell.project(inputs[1]))
        return select_trees(inputs[0] < lengths, after, state), y

    times = arange(jax.tree.leaves(x)[0].shape[0])
    sweeps = zip(cells, initial, reverse, strict=True)
    results = [lax.scan(partial(step, c), s, (times, x), reverse=r) for c, s, r in sweeps]
    finals, ys = stack_trees(results)
    return jax.tree.map(lambda y: y.swapaxes(0, 1), ys), finals
