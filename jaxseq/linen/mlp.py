"""The MLP of a Transformer layer."""

from functools import partial

from flax import linen
from jaxtyping import Array

from jaxseq.core.options import options_for
from jaxseq.linen.parts import Call, Composite
from jaxseq.ragged.array import Ragged
from jaxseq.transformer.mlp import Activation, MLPParams, apply_mlp, mlp_layout


class MLP(Composite, kw_only=True):
    """A token-wise MLP from `[features]` to that width. See `init_encoder_layer` for the options.

    Attributes:
        up: A token-wise module to use in place of the `Dense` layer of that name. So are `gate`
            and `down`.
    """

    mlp_features: int | None = None
    activation: Activation = "relu"
    gated_mlp: bool = False
    up: linen.Module | None = None
    gate: linen.Module | None = None
    down: linen.Module | None = None

    def __call__[Tokens: (Array, Ragged)](
        self, x: Tokens, *, deterministic: bool | None = None
    ) -> Tokens:
        """Maps a `Ragged`, or an array `[..., features]`."""
        return apply_mlp(self._parts_for([x], deterministic), x, self.dtype)

    @linen.compact
    def _parts(self, call: Call) -> MLPParams:
        options = options_for(mlp_layout, vars(self))
        options["gated_mlp"] |= self.gate is not None
        layout = mlp_layout(type(self).__name__, call.features, **options)
        return layout.assemble(partial(self._projection, call), self._dropout(call))
