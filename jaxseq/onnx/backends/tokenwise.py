"""Token-wise work on the real tokens alone."""

from typing import Any

import jax

from jaxseq.onnx.graph import Graph, Tensor
from jaxseq.onnx.lowering import rule
from jaxseq.onnx.sizes import resize, size_of
from jaxseq.ragged.tokenwise import TokenMap, Tokens


def _map(kernel: TokenMap, tokens: Tokens) -> Any:
    count = size_of(tokens.total)
    xs = jax.tree.map(lambda x: resize(x, count), tokens.xs)
    return jax.tree.map(lambda y: resize(y, tokens.rows), kernel.apply(tokens.params, xs)[-1])


@rule("jit:jaxseq_normalize")
def _(graph: Graph, _: Any, x: Tensor, scale: Tensor, epsilon: Tensor, **__: Any) -> Any:
    return graph.op("LayerNormalization", x, scale, epsilon=float(epsilon.source))
