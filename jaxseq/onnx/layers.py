"""jaxseq's kernels as ONNX would have them: native nodes, and sizes that follow the data."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxseq.attention.dense import dense_attention
from jaxseq.attention.kernel import Attention
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Kernel
from jaxseq.core.numerics import index_tree, stack_trees
from jaxseq.onnx.graph import Graph, Tensor
from jaxseq.onnx.lowering import node, rule
from jaxseq.ragged.segments import Segments, arange, merge_axes, peek_rows, take_rows
from jaxseq.ragged.tokenwise import TokenMap, Tokens
from jaxseq.recurrent.cells import GRUParams, LSTMParams, RNNParams
from jaxseq.recurrent.engine import Layer, Recurrence
from jaxseq.recurrent.sweep import advance, peek_trees, select_trees

_NATIVE = {
    RNNParams: ("RNN", [0]),
    LSTMParams: ("LSTM", [0, 3, 1, 2]),
    GRUParams: ("GRU", [1, 0, 2]),
}
"""Each cell's node, and our gates in ONNX's order."""


class OnnxExporter:
    """An `Exporter`. It serves one export, whose symbolic dimensions live in `scope`."""

    def __init__(self, scope: jax.export.SymbolicScope) -> None:
        self._scope, self._numbers = scope, itertools.count()

    def size(self, value: jax.Array) -> Any:
        name = f"jaxseq_size{next(self._numbers)}"
        _size_p.bind(value, variable=name)
        return jax.export.symbolic_shape(name, scope=self._scope)[0]

    def run(self, kernel: Kernel, inputs: Any) -> Any:
        if isinstance(kernel, Recurrence):
            return self._recur(kernel, inputs)
        if isinstance(kernel, Attention):
            return self._attend(inputs)
        return (
            self._map(kernel, inputs) if isinstance(kernel, TokenMap) else kernel.reference(inputs)
        )

    def _longest(self, lengths: jax.Array) -> Any:
        return self.size(lengths.max(initial=1))

    def _map(self, kernel: TokenMap, tokens: Tokens) -> Any:
        count = self.size(tokens.total)
        xs = jax.tree.map(lambda x: _resize(x, count), tokens.xs)
        return jax.tree.map(lambda y: _resize(y, tokens.rows), kernel.apply(tokens.params, xs)[-1])

    def _attend(self, heads: Heads) -> jax.Array:
        queries, keys = heads.pattern.queries, heads.pattern.keys
        sizes = self._longest(queries.lengths), self._longest(keys.lengths)
        padded = dense_attention(*heads, arange(heads.batch), sizes)
        segments = Segments.of(queries.lengths, heads.query.shape[0])
        return take_rows(merge_axes(padded), segments.ids * sizes[0] + segments.positions)

    def _recur(self, kernel: Recurrence, layer: Layer) -> Any:
        segments, directions = layer.segments, len(layer.cells)
        # ONNX Runtime aborts on an empty batch, and mistreats a sequence of length 0.
        batch = self.size(jnp.maximum(segments.lengths.shape[0], 1))
        time = self._longest(segments.lengths)
        lengths = jnp.maximum(_resize(segments.lengths, batch), 1)
        starts = _resize(segments.starts, batch)
        x = peek_rows(layer.x, starts[None, :] + arange(time)[:, None])
        initial = [
            jax.tree.map(lambda leaf: _resize(leaf, batch), state) for state in layer.initial
        ]
        run = _native if all(map(_is_native, layer.cells)) else _stepwise
        ys, finals = run(layer.cells, kernel.reverse, x, lengths, initial)
        results = []
        for direction in range(directions):
            rows = (segments.positions * directions + direction) * batch + segments.ids
            y = jax.tree.map(
                lambda y, rows=rows: take_rows(merge_axes(merge_axes(y)), rows, segments.live), ys
            )
            final = peek_trees(index_tree(finals, direction), arange(segments.lengths.shape[0]))
            results.append((y, select_trees(segments.lengths > 0, final, layer.initial[direction])))
        return tuple(results)


def _is_native(cell: Any) -> bool:
    plain = type(cell) in _NATIVE and getattr(cell, "projection_kernel", None) is None
    return plain and cell.input_kernel.dtype == jnp.float32


def _native(cells: Any, reverse: Any, x: Any, lengths: Any, initial: Any) -> tuple[Any, Any]:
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


def _stepwise(cells: Any, reverse: Any, x: Any, lengths: Any, initial: Any) -> tuple[Any, Any]:
    """Like `_native`, for any cell, as a loop over time."""

    def step(cell: Any, state: Any, inputs: Any) -> tuple[Any, Any]:
        after, y, _ = advance(cell, state, cell.project(inputs[1]))
        return select_trees(inputs[0] < lengths, after, state), y

    sweeps = zip(cells, initial, reverse, strict=True)
    results = [
        lax.scan(partial(step, c), s, (arange(x.shape[0]), x), reverse=r) for c, s, r in sweeps
    ]
    finals, ys = stack_trees(results)
    return jax.tree.map(lambda y: y.swapaxes(0, 1), ys), finals


def _resize(x: jax.Array, rows: Any) -> jax.Array:
    """Cuts rows off the end, or adds rows of zeros."""
    return _resize_p.bind(x, rows=rows)


_resize_p = core.Primitive("onnx_resize")
_resize_p.def_abstract_eval(lambda x, rows: jax.core.ShapedArray((rows, *x.shape[1:]), x.dtype))
_size_p = core.Primitive("onnx_size")
_size_p.def_abstract_eval(lambda value, variable: value)


@rule("onnx_resize")
def _(graph: Graph, _: Any, x: Tensor, rows: Any) -> Any:
    missing = graph.op("Max", [rows - x.shape[0]], [0])
    return graph.op(
        "Pad",
        graph.op("Slice", x, [0], [rows]),
        graph.op("Concat", [0], missing, axis=0),
        None,
        [0],
    )


@rule("onnx_size")
def _(graph: Graph, _: Any, value: Tensor, variable: str) -> Any:
    graph.dimensions[variable] = graph.reshape(graph.cast(value, np.int64), (1,))
    return value


@rule("jit:jaxseq_normalize")
def _(graph: Graph, _: Any, x: Tensor, scale: Tensor, epsilon: Tensor, **__: Any) -> Any:
    return graph.op("LayerNormalization", x, scale, epsilon=float(epsilon.source))


@rule("jit:jaxseq_softmax")
def _(graph: Graph, _: Any, scores: Tensor, **__: Any) -> Any:
    blind = graph.op("Equal", graph.op("ReduceMax", scores, [-1]), np.array(-np.inf, scores.dtype))
    return graph.op(
        "Where", blind, np.zeros((), scores.dtype), graph.op("Softmax", scores, axis=-1)
    )
