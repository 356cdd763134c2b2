"""CTC's powers of two, without the bits of floats, which ONNX cannot read."""

from typing import Any

import jax.numpy as jnp

from jaxseq.onnx.graph import Graph, Tensor
from jaxseq.onnx.lowering import rule, trace


@rule("jit:jaxseq_power_of_two")
def _(graph: Graph, _: Any, exponent: Tensor, **__: Any) -> Any:
    return trace(graph, jnp.exp2, [exponent])
