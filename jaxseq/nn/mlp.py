"""The MLP of a Transformer layer."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.options import options_for
from jaxseq.nn.base import Dropping
from jaxseq.nn.parts import Call, Composite, make_linear
from jaxseq.ragged.array import Ragged
from jaxseq.transformer.mlp import Activation, MLPParams, apply_mlp, mlp_layout


class MLP(Composite[MLPParams], Dropping):
    """A token-wise MLP from `[in_features]` to that width. See `init_encoder_layer`.

    Attributes:
        up: An `nnx.Linear`, as are `down` and, if `gated_mlp`, `gate`. Any token-wise module of
            the same widths may take the place of each.
    """

    def __init__(
        self,
        in_features: int,
        *,
        mlp_features: int | None = None,
        activation: Activation = "relu",
        gated_mlp: bool = False,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        given = locals()
        layout = mlp_layout(type(self).__name__, in_features, **options_for(mlp_layout, given))

        def linear(shape: tuple[int, int]) -> nnx.Linear:
            return make_linear(shape, **options_for(make_linear, given))

        self.layout = nnx.static(layout)
        self.up, self.down = linear(layout.shape), linear(layout.shape[::-1])
        self.gate = nnx.data(linear(layout.shape) if gated_mlp else None)
        self.dtype, self.param_dtype = dtype, param_dtype
        self._set_dropout(dropout_rate, deterministic, rngs)

    def __call__[Tokens: (Array, Ragged)](
        self, x: Tokens, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Tokens:
        """Maps a `Ragged`, or an array `[..., in_features]`."""
        return apply_mlp(self._parts_for([x], deterministic, rngs), x, self.dtype)

    def _parts(self, call: Call) -> MLPParams:
        layout = self.layout._replace(gated=self.gate is not None)
        return layout.assemble(partial(call.token_wise, self), call.dropout(self))
