"""The attention operation, which every layer calls, and its back ends."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.attention.backends.accelerator import AcceleratorAttention
from jaxseq.attention.backends.cpu import CpuAttention
from jaxseq.attention.backends.cudnn import CudnnAttention
from jaxseq.attention.backends.reference import ReferenceAttention
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Implementation, Operation

ATTENTION: Operation[Heads, Array] = Operation(
    "attention",
    {
        "reference": ReferenceAttention(),
        "narrow": CpuAttention(),
        "wide": AcceleratorAttention(),
        "cudnn": CudnnAttention(),
    },
)


def attend(heads: Heads, implementation: Implementation) -> Float[Array, "rows heads value_dim"]:
    """Returns each query's weighted mean of the values it sees, or zero if it sees none."""
    if 0 in (heads.batch, *heads.sizes, heads.query.shape[0], heads.key.shape[0]):
        return jnp.zeros(heads.output_shape, heads.value.dtype)
    return ATTENTION(heads, implementation)
