"""A layer norm as one native node."""

from typing import Any

from jaxseq.onnx.graph import Graph, Tensor
from jaxseq.onnx.lowering import rule


@rule("jit:jaxseq_normalize")
def _(graph: Graph, _: Any, x: Tensor, scale: Tensor, epsilon: Tensor, **__: Any) -> Any:
    return graph.op("LayerNormalization", x, scale, epsilon=float(epsilon.source))
