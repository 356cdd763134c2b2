"""Multi-head attention."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.attention.methods import AttentionMethods
from jaxseq.attention.projections import AttentionParams, attention_layout
from jaxseq.core.backends import Implementation
from jaxseq.core.options import options_for
from jaxseq.nn.base import Dropping
from jaxseq.nn.parts import Call, Composite, make_linear


class MultiHeadAttention(Composite[AttentionParams], Dropping, AttentionMethods):
    """Self- or cross-attention over tokens `[in_features]`. See `init_attention` for the options.

    Attributes:
        query: An `nnx.Linear`, as are `key`, `value` and `output`. Any token-wise module of the
            same widths may take the place of each.
    """

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        key_features: int | None = None,
        value_features: int | None = None,
        num_key_heads: int | None = None,
        head_features: int | None = None,
        rotary_base: float | None = None,
        rotary_frequencies: Sequence[float] | None = None,
        attention_scale: float | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        batch_first: bool = True,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        given = locals()
        self.layout = nnx.static(
            attention_layout(
                type(self).__name__, in_features, num_heads, **options_for(attention_layout, given)
            )
        )
        self.query, self.key, self.value, self.output = (
            make_linear(shape, **options_for(make_linear, given)) for shape in self.layout.shapes
        )
        self.batch_first, self.implementation = batch_first, implementation
        self.dtype, self.param_dtype = dtype, param_dtype
        self._set_dropout(dropout_rate, deterministic, rngs)

    def _parts(self, call: Call) -> AttentionParams:
        return self.layout.assemble(partial(call.token_wise, self), call.dropout(self))
