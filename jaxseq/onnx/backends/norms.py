"""A layer norm as one native node."""

from jaxseq.core.parts import jaxseq_normalize
from jaxseq.onnx.graph import Graph, Lowered, Tensor
from jaxseq.onnx.lowering import Equation, call_rule


@call_rule(jaxseq_normalize)
def _(
    graph: Graph, _: Equation, x: Tensor, scale: Tensor, epsilon: Tensor, **__: object
) -> Lowered:
    return graph.op("LayerNormalization", x, scale, epsilon=float(epsilon.source))
