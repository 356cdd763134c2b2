"""Small pieces that several families share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxseq import nn
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    # JAX's own goes through `erfc`, which takes twice as long on a CPU.
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}


class Table(nnx.Embed):
    """An embedding that gives NaN for an index out of range, and at least float32.

    As in PyTorch, the row `padding` gets no gradient from a lookup.
    """

    def __init__(
        self, rows: int, features: int, dtype: DTypeLike, rngs: nnx.Rngs, padding: int | None = None
    ) -> None:
        super().__init__(rows, features, param_dtype=dtype, rngs=rngs)
        self.padding = padding

    def __call__(self, inputs: jax.Array, out_sharding: None = None) -> jax.Array:
        known = (inputs >= 0) & (inputs < self.num_embeddings)
        rows = self.embedding[...].at[inputs].get(mode="clip", wrap_negative_indices=False)
        rows = widen(rows)
        if self.padding is not None:
            rows = jnp.where((inputs == self.padding)[..., None], jax.lax.stop_gradient(rows), rows)
        return jnp.where(known[..., None], rows, jnp.nan)

    def attend(self, query: jax.Array, out_sharding: None = None) -> jax.Array:
        table = self.embedding[...]
        wide = jnp.promote_types(table.dtype, jnp.float32)
        query = query.astype(table.dtype)
        return jnp.einsum("...f,vf->...v", query, table, preferred_element_type=wide)


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def layer_norm(features: int, epsilon: float, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Flax's fast variance would lose precision on features with a large mean."""
    return nnx.LayerNorm(
        features, epsilon=epsilon, use_fast_variance=False, param_dtype=dtype, rngs=rngs
    )


def dropout(rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
    """At a rate of zero it holds no random state."""
    return nnx.Dropout(rate, rngs=rngs if rate else None)


def set_dropout(
    stack: nn.TransformerEncoder, *, attention: float, residual: float, hidden: float = 0.0
) -> None:
    """Gives each site its own rate. The stack must have been built with the highest of them."""
    for layer in stack.layers:
        rates = (layer.attention, attention), (layer, residual), (layer.mlp, hidden)
        for module, rate in rates:
            module.dropout_rate = rate
            if not rate:
                module.rngs = None


def has_own_output(
    tensors: Tensors, output: str, embedding: str, config: Config, *, tied: bool = True
) -> bool:
    """Whether the logits have a table of their own, rather than that of the embedding.

    As in Transformers, tables that differ in the checkpoint stay apart whatever the config says.
    """
    tied = config.get("tie_word_embeddings", tied)
    if output in tensors and tied:
        tied = np.array_equal(tensors[output], tensors.setdefault(embedding, tensors[output]))
    return not tied
