"""Attention as `MatMul` and `Softmax`, padded to the longest sequence of each batch."""

from typing import Any

import jax
import numpy as np

from jaxseq.attention.dense import dense_attention
from jaxseq.attention.tiles import Heads
from jaxseq.onnx.graph import Graph, Tensor
from jaxseq.onnx.lowering import rule
from jaxseq.onnx.sizes import longest
from jaxseq.ragged.segments import Segments, arange, merge_axes, take_rows


def _attend(heads: Heads) -> jax.Array:
    queries, keys = heads.pattern.queries, heads.pattern.keys
    sizes = longest(queries.lengths), longest(keys.lengths)
    padded = dense_attention(*heads, arange(heads.batch), sizes)
    segments = Segments.of(queries.lengths, heads.query.shape[0])
    return take_rows(merge_axes(padded), segments.ids * sizes[0] + segments.positions)


@rule("jit:jaxseq_softmax")
def _(graph: Graph, _: Any, scores: Tensor, **__: Any) -> Any:
    blind = graph.op("Equal", graph.op("ReduceMax", scores, [-1]), np.array(-np.inf, scores.dtype))
    return graph.op(
        "Where", blind, np.zeros((), scores.dtype), graph.op("Softmax", scores, axis=-1)
    )
