"""Transformer layers, stacks, and the two together."""

from typing import Any

from flax import linen

from jaxseq.core.checks import Lengths
from jaxseq.linen.attention import Headed
from jaxseq.linen.base import width
from jaxseq.ragged.forms import Sequences
from jaxseq.transformer import params, stacks, stepping
from jaxseq.transformer.stepping import TransformerCache


class _Stack(Headed):
    mlp_features: int | None = None
    activation: params.Activation = "relu"
    norm_first: bool = False
    epsilon: float = 1e-5

    def step(
        self, cache: TransformerCache, x: Sequences, lengths: Lengths | None = None, **options: Any
    ) -> tuple[TransformerCache, Sequences]:
        """Continues each sequence causally, without dropout. See `step_transformer`."""
        weights = self._params(in_features=width(x))
        return stepping.step_transformer(weights, cache, x, lengths, **self._settings(), **options)


class _Encoder(_Stack):
    @linen.compact
    def __call__(self, x: Sequences, lengths: Lengths | None = None, **options: Any) -> Sequences:
        """Returns outputs in the form of `x`. See `apply_encoder`."""
        weights = self._params(in_features=width(x))
        return stacks.apply_encoder(weights, x, lengths, **self._mode(**options))

    def init_cache(self, batch: int, max_length: int) -> TransformerCache:
        """Returns room for `[batch, max_length]` tokens."""
        return stepping.init_encoder_cache(self._stored(), batch, max_length, dtype=self.dtype)


class _Decoder(_Stack):
    @linen.compact
    def __call__(self, x: Sequences, memory: Sequences, **options: Any) -> Sequences:
        """Returns outputs in the form of `x`, causally by default. See `apply_decoder`."""
        weights = self._params(in_features=width(x))
        return stacks.apply_decoder(weights, x, memory, **self._mode(**options))

    def init_cache(self, memory: Sequences, max_length: int, **lengths: Any) -> TransformerCache:
        """Projects `memory`, which may have `memory_lengths`, and makes room for decoding."""
        weights = self._params(in_features=width(memory))
        return stepping.init_decoder_cache(
            weights, memory, max_length, **lengths, **self._settings()
        )


class TransformerEncoderLayer(_Encoder):
    """Self-attention and an MLP over tokens `[features]`."""

    _init = params.init_encoder_layer


class TransformerEncoder(_Encoder):
    """Encoder layers over tokens `[features]`."""

    num_layers: int = 1
    final_norm: bool = False
    _init = params.init_encoder


class TransformerDecoderLayer(_Decoder):
    """Self-attention, cross-attention and an MLP over tokens `[features]`."""

    _init = params.init_decoder_layer


class TransformerDecoder(_Decoder):
    """Decoder layers over tokens `[features]`."""

    num_layers: int = 1
    final_norm: bool = False
    _init = params.init_decoder


class Transformer(_Stack):
    """An encoder and a decoder over tokens `[features]`."""

    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    final_norm: bool = True
    _init = params.init_transformer

    @linen.compact
    def __call__(self, src: Sequences, tgt: Sequences, **options: Any) -> Sequences:
        """Returns outputs in the form of `tgt`. See `apply_transformer`."""
        weights = self._params(in_features=width(src))
        return stacks.apply_transformer(weights, src, tgt, **self._mode(**options))

    def init_cache(self, src: Sequences, max_length: int, **lengths: Any) -> TransformerCache:
        """Encodes `src`, which may have `src_lengths`, and makes room for decoding."""
        weights = self._params(in_features=width(src))
        return stepping.init_transformer_cache(
            weights, src, max_length, **lengths, **self._settings()
        )
