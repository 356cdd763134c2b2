"""Transformer layers, stacks, and the two together."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from flax import linen

from jaxseq.core.checks import check_sizes
from jaxseq.core.parts import NormKind, TokenWise, behaves_as
from jaxseq.linen.attention import Attending, MultiHeadAttention
from jaxseq.linen.mlp import MLP
from jaxseq.linen.parts import Call, is_watched
from jaxseq.transformer.methods import (
    DecoderMethods,
    EncoderMethods,
    TransformerMethods,
    options_of_swapped,
)
from jaxseq.transformer.mlp import Activation
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams


class _Blocks(Attending):
    """A module of Transformer layers. See `init_encoder_layer` for the options."""

    mlp_features: int | None = None
    activation: Activation = "relu"
    norm_first: bool = False
    epsilon: float = 1e-5
    gated_mlp: bool = dataclasses.field(default=False, kw_only=True)
    norm: NormKind = dataclasses.field(default="layer", kw_only=True)
    is_causal: bool | None = dataclasses.field(default=None, kw_only=True)

    @linen.nowrap
    def _opened(self, call: Call, module: Any, kind: Any, place: Any) -> Any:
        """The parts of a sub-module over sequences, or else the module, to be called whole."""
        options = options_of_swapped(place, call.options)
        # A `Ragged` is all that such a call gets, and that takes no mask and no cache.
        dense = any(name.endswith(("mask", "bias")) for name in options)
        watched = is_watched() and call.options is not None and not dense
        as_told = getattr(module, "is_causal", None) in (None, self.is_causal)
        if behaves_as(module, kind) and as_told and not watched:
            return module._parts(call)
        return self._swapped(call, module, (call.features,) * 2, **options)


class _Layer(_Blocks, kw_only=True):
    attention: linen.Module | None = None
    attention_norm: linen.Module | None = None
    mlp: linen.Module | None = None
    mlp_norm: linen.Module | None = None

    @linen.compact
    def _parts(self, call: Call) -> LayerParams:
        shape, crosses = (call.features,) * 2, isinstance(self, DecoderMethods)

        def attention(name: str, **changes: Any) -> Any:
            module = getattr(self, name) or self._child(MultiHeadAttention, name, **changes)
            return self._opened(call, module, MultiHeadAttention, name)

        def norm(name: str) -> TokenWise:
            if module := getattr(self, name):
                return self._swapped(call, module, shape)
            return self._norm(call, name, self.norm, self.epsilon)

        mlp = self.mlp or self._child(MLP, "mlp")
        plain = behaves_as(mlp, MLP) and not is_watched()
        unrotated = {"rotary_base": None, "rotary_frequencies": None}
        return LayerParams(
            attention=attention("attention"),
            attention_norm=norm("attention_norm"),
            cross_attention=attention("cross_attention", **unrotated) if crosses else None,
            cross_attention_norm=norm("cross_attention_norm") if crosses else None,
            mlp=mlp._parts(call) if plain else self._swapped(call, mlp, shape),
            mlp_norm=norm("mlp_norm"),
            norm_first=self.norm_first,
            dropout=self._dropout(call),
        )


class TransformerEncoderLayer(_Layer, EncoderMethods):
    """Self-attention and an MLP over tokens `[features]`.

    Attributes:
        attention: A module from a `Ragged` to a `Ragged`, to use in place of the built-in one.
        mlp: A token-wise module to use in place of the built-in one. So are `attention_norm` and
            `mlp_norm`.
    """

    # Linen sees only the methods that a module itself defines.
    __call__ = EncoderMethods.__call__


class TransformerDecoderLayer(_Layer, DecoderMethods, kw_only=True):
    """A `TransformerEncoderLayer` with `cross_attention` and `cross_attention_norm` as well."""

    cross_attention: linen.Module | None = None
    cross_attention_norm: linen.Module | None = None
    __call__ = DecoderMethods.__call__


class _Stack(_Blocks):
    _layer: ClassVar[type[_Layer]]
    num_layers: int = 1
    final_norm: bool = False
    layers: Sequence[linen.Module] | None = dataclasses.field(default=None, kw_only=True)

    @linen.compact
    def _parts(self, call: Call) -> StackParams:
        check_sizes(type(self).__name__, num_layers=self.num_layers)
        layers = self.layers
        if layers is None:
            layers = [self._child(self._layer, f"layers_{i}") for i in range(self.num_layers)]
        elif self.num_layers not in (1, len(layers)):
            raise ValueError(f"{type(self).__name__}: give `layers` or `num_layers`, not both.")
        return StackParams(
            tuple(self._opened(call, layer, self._layer, "layer") for layer in layers),
            self._norm(call, "norm", self.norm, self.epsilon) if self.final_norm else None,
        )


class TransformerEncoder(_Stack, EncoderMethods):
    """Encoder layers over tokens `[features]`.

    Attributes:
        layers: Modules from a `Ragged` to a `Ragged`, to use in place of the built-in ones.
    """

    _layer = TransformerEncoderLayer
    __call__ = EncoderMethods.__call__


class TransformerDecoder(_Stack, DecoderMethods):
    """Like `TransformerEncoder`, of `TransformerDecoderLayer`s."""

    _layer = TransformerDecoderLayer
    __call__ = DecoderMethods.__call__


class Transformer(_Blocks, TransformerMethods):
    """An encoder and a decoder over tokens `[features]`.

    Attributes:
        encoder: A module to use in place of the built-in one, as is `decoder`.
    """

    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    final_norm: bool = True
    encoder: linen.Module | None = dataclasses.field(default=None, kw_only=True)
    decoder: linen.Module | None = dataclasses.field(default=None, kw_only=True)
    __call__ = TransformerMethods.__call__

    @linen.compact
    def _parts(self, call: Call) -> TransformerParams:
        def stack(name: str, kind: type[_Stack], num_layers: int) -> StackParams:
            module = getattr(self, name) or self._child(
                kind, name, num_layers=num_layers, is_causal=None
            )
            inner = dataclasses.replace(call, options=(call.options or {}).get(name))
            parts = self._opened(inner, module, kind, "layer")
            return parts if isinstance(parts, StackParams) else StackParams((parts,))

        return TransformerParams(
            stack("encoder", TransformerEncoder, self.num_encoder_layers),
            stack("decoder", TransformerDecoder, self.num_decoder_layers),
        )
