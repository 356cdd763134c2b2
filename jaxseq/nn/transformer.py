"""Transformer layers, stacks, and the two together."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.attention.projections import AttentionParams
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import check_sizes
from jaxseq.core.options import options_for
from jaxseq.core.parts import NormKind, Swapped, behaves_as
from jaxseq.nn.attention import MultiHeadAttention
from jaxseq.nn.base import Dropping
from jaxseq.nn.mlp import MLP
from jaxseq.nn.parts import Call, Composite, make_norm
from jaxseq.transformer.methods import (
    DecoderMethods,
    EncoderMethods,
    TransformerMethods,
    options_of_swapped,
)
from jaxseq.transformer.mlp import Activation
from jaxseq.transformer.params import (
    LayerParams,
    StackParams,
    TransformerParams,
    without_rotary,
)


def _keep_settings(module: Composite[Any], given: Mapping[str, Any]) -> None:
    for name in [
        "in_features",
        "is_causal",
        "batch_first",
        "dtype",
        "param_dtype",
        "implementation",
    ]:
        setattr(module, name, given[name])


class _Layer(Composite[LayerParams], Dropping):
    _decodes: ClassVar[bool]
    in_features: int
    is_causal: bool | None

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        mlp_features: int | None = None,
        activation: Activation = "relu",
        gated_mlp: bool = False,
        norm: NormKind = "layer",
        norm_first: bool = False,
        epsilon: float = 1e-5,
        num_key_heads: int | None = None,
        head_features: int | None = None,
        rotary_base: float | None = None,
        rotary_frequencies: Sequence[float] | None = None,
        attention_scale: float | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        is_causal: bool | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        batch_first: bool = True,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        given = locals()
        attention = partial(MultiHeadAttention, in_features, num_heads)
        heads = options_for(MultiHeadAttention.__init__, given)
        new_norm = partial(make_norm, in_features, **options_for(make_norm, given))
        self.attention: Any = attention(**heads)
        self.attention_norm: Any = new_norm()
        self.cross_attention: Any = nnx.data(
            attention(**without_rotary(heads)) if self._decodes else None
        )
        self.cross_attention_norm: Any = nnx.data(new_norm() if self._decodes else None)
        self.mlp: Any = MLP(in_features, **options_for(MLP.__init__, given))
        self.mlp_norm: Any = new_norm()
        self.norm_first = norm_first
        _keep_settings(self, given)
        self._set_dropout(dropout_rate, deterministic, rngs)

    def _parts(self, call: Call) -> LayerParams:
        shape = self.in_features, self.in_features
        token_wise = partial(call.token_wise, self, shape=shape)

        def attention(name: Any) -> AttentionParams | Swapped:
            module, inner = getattr(self, name), call.into(name)
            if behaves_as(module, MultiHeadAttention):
                return module._parts(inner)
            return inner.swapped(module, shape, **options_of_swapped(name, call.options))

        crosses = self.cross_attention is not None
        return LayerParams(
            attention=attention("attention"),
            attention_norm=token_wise("attention_norm"),
            cross_attention=attention("cross_attention") if crosses else None,
            cross_attention_norm=token_wise("cross_attention_norm") if crosses else None,
            mlp=self.mlp._parts(call.into("mlp"))
            if behaves_as(self.mlp, MLP)
            else token_wise("mlp"),
            mlp_norm=token_wise("mlp_norm"),
            norm_first=self.norm_first,
            dropout=call.dropout(self),
        )


class TransformerEncoderLayer(_Layer, EncoderMethods):
    """Self-attention and an MLP over tokens `[in_features]`. See `init_encoder_layer`.

    Attributes:
        attention: A `MultiHeadAttention`, or any module from a `Ragged` to a `Ragged`.
        attention_norm: An `nnx.LayerNorm` or `nnx.RMSNorm`, or any token-wise module.
        mlp: An `MLP`, or any token-wise module.
        mlp_norm: Like `attention_norm`.
    """

    _decodes = False


class TransformerDecoderLayer(_Layer, DecoderMethods):
    """A `TransformerEncoderLayer` with `cross_attention` and `cross_attention_norm` as well."""

    _decodes = True


class _Stack(Composite[StackParams]):
    _layer: ClassVar[type[_Layer]]
    in_features: int
    is_causal: bool | None

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        num_layers: int = 1,
        final_norm: bool = False,
        mlp_features: int | None = None,
        activation: Activation = "relu",
        gated_mlp: bool = False,
        norm: NormKind = "layer",
        norm_first: bool = False,
        epsilon: float = 1e-5,
        num_key_heads: int | None = None,
        head_features: int | None = None,
        rotary_base: float | None = None,
        rotary_frequencies: Sequence[float] | None = None,
        attention_scale: float | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        is_causal: bool | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        batch_first: bool = True,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        given = locals()
        check_sizes(type(self).__name__, num_layers=num_layers)
        options = options_for(_Layer.__init__, given)
        self.layers: nnx.List[Any] = nnx.List(
            self._layer(in_features, num_heads, **options) for _ in range(num_layers)
        )
        self.norm: Any = nnx.data(
            make_norm(in_features, **options_for(make_norm, given)) if final_norm else None
        )
        _keep_settings(self, given)

    def _parts(self, call: Call) -> StackParams:
        shape = self.in_features, self.in_features

        def layer(index: int, module: Any) -> LayerParams | Swapped:
            inner = call.into(f"layers.{index}")
            if behaves_as(module, self._layer) and module.is_causal in (None, self.is_causal):
                return module._parts(inner)
            return inner.swapped(module, shape, **options_of_swapped("layer", call.options))

        norm = None if self.norm is None else call.token_wise(self, "norm", shape)
        return StackParams(tuple(layer(*numbered) for numbered in enumerate(self.layers)), norm)


class TransformerEncoder(_Stack, EncoderMethods):
    """Encoder layers over tokens `[in_features]`. See `init_encoder` for the options.

    Attributes:
        layers: Each is a `TransformerEncoderLayer`, or any module from a `Ragged` to a `Ragged`.
        norm: The final norm, or `None`.

    Example:
        >>> encoder = jaxseq.nn.TransformerEncoder(8, 2, num_layers=2, rngs=nnx.Rngs(0))
        >>> encoder(jnp.ones((3, 5, 8)), [5, 0, 2]).shape
        (3, 5, 8)
    """

    _layer = TransformerEncoderLayer


class TransformerDecoder(_Stack, DecoderMethods):
    """Like `TransformerEncoder`, of `TransformerDecoderLayer`s."""

    _layer = TransformerDecoderLayer


class Transformer(Composite[TransformerParams], TransformerMethods):
    """An `encoder` and a `decoder` over tokens `[in_features]`. See `init_transformer`."""

    in_features: int

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        final_norm: bool = True,
        mlp_features: int | None = None,
        activation: Activation = "relu",
        gated_mlp: bool = False,
        norm: NormKind = "layer",
        norm_first: bool = False,
        epsilon: float = 1e-5,
        num_key_heads: int | None = None,
        head_features: int | None = None,
        rotary_base: float | None = None,
        rotary_frequencies: Sequence[float] | None = None,
        attention_scale: float | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        is_causal: bool | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        batch_first: bool = True,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        given = locals()
        sizes, options = (in_features, num_heads), options_for(_Stack.__init__, given)
        encoding: dict[str, Any] = options | {"is_causal": None}
        self.encoder = TransformerEncoder(*sizes, num_layers=num_encoder_layers, **encoding)
        self.decoder = TransformerDecoder(*sizes, num_layers=num_decoder_layers, **options)
        _keep_settings(self, given)

    def _parts(self, call: Call) -> TransformerParams:
        def stack(name: str, kind: type[_Stack]) -> StackParams:
            module = getattr(self, name)
            inner = call.into(name, options=(call.options or {}).get(name))
            if behaves_as(module, kind):
                return module._parts(inner)
            options = options_of_swapped("layer", inner.options)
            return StackParams((inner.swapped(module, (self.in_features,) * 2, **options),))

        return TransformerParams(
            stack("encoder", TransformerEncoder), stack("decoder", TransformerDecoder)
        )
