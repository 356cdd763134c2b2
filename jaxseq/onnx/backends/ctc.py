"""CTC's powers of two, without the bits of floats, which ONNX cannot read."""

import jax.numpy as jnp

from jaxseq.onnx.graph import Graph, Lowered, Tensor
from jaxseq.onnx.lowering import Equation, call_rule, trace
from jaxseq.structured.paths import jaxseq_power_of_two


@call_rule(jaxseq_power_of_two)
def _(graph: Graph, _: Equation, exponent: Tensor, **__: object) -> Lowered:
    return trace(graph, jnp.exp2, [exponent])
