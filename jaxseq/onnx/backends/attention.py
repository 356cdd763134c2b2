"""Attention as `MatMul` and `Softmax`, padded to the longest sequence of each batch."""

import jax
import numpy as np

from jaxseq.attention.dense import dense_attention, jaxseq_softmax
from jaxseq.attention.kernel import ATTENTION
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Backend
from jaxseq.onnx.graph import Graph, Lowered, Tensor
from jaxseq.onnx.lowering import Equation, call_rule
from jaxseq.onnx.sizes import longest
from jaxseq.ragged.segments import Segments, arange, merge_axes, take_rows


class OnnxAttention(Backend[Heads, jax.Array]):
    def __call__(self, heads: Heads) -> jax.Array:
        queries, keys = heads.pattern.queries, heads.pattern.keys
        sizes = longest(queries.lengths), longest(keys.lengths)
        padded = dense_attention(heads, arange(heads.batch), sizes)
        segments = Segments.of(queries.lengths, heads.query.shape[0])
        return take_rows(merge_axes(padded), segments.ids * sizes[0] + segments.positions)


ATTENTION.backends["onnx"] = OnnxAttention()


@call_rule(jaxseq_softmax)
def _(graph: Graph, _: Equation, logits: Tensor, **__: object) -> Lowered:
    """`Softmax` alone would give NaN for a query that sees no key."""
    hidden = graph.op("Equal", logits, np.array(-np.inf, logits.dtype))
    weights = graph.op("Softmax", logits, axis=-1)
    return graph.op("Where", hidden, np.zeros((), logits.dtype), weights)
