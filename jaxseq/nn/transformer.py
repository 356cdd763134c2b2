"""Transformer layers, stacks, and the two together."""

from typing import Any

from flax import nnx

from jaxseq.core.checks import Lengths
from jaxseq.nn.base import Layer
from jaxseq.ragged.forms import Sequences
from jaxseq.transformer import params, stacks, stepping
from jaxseq.transformer.stepping import TransformerCache


class _Stack(Layer):
    def __init__(self, in_features: int, num_heads: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, num_heads, rngs=rngs, **options)

    def step(
        self, cache: TransformerCache, x: Sequences, lengths: Lengths | None = None, **options: Any
    ) -> tuple[TransformerCache, Sequences]:
        """Continues each sequence causally, without dropout. See `step_transformer`."""
        return stepping.step_transformer(
            self.params, cache, x, lengths, **self._settings, **options
        )


class _Encoder(_Stack):
    def __call__(self, x: Sequences, lengths: Lengths | None = None, **options: Any) -> Sequences:
        """Returns outputs in the form of `x`. See `apply_encoder`."""
        return self._run(stacks.apply_encoder, x, lengths, **options)

    def init_cache(self, batch: int, max_length: int) -> TransformerCache:
        """Returns room for `[batch, max_length]` tokens."""
        return stepping.init_encoder_cache(self.params, batch, max_length, dtype=self.dtype)


class _Decoder(_Stack):
    def __call__(self, x: Sequences, memory: Sequences, **options: Any) -> Sequences:
        """Returns outputs in the form of `x`, causally by default. See `apply_decoder`."""
        return self._run(stacks.apply_decoder, x, memory, **options)

    def init_cache(
        self, memory: Sequences, max_length: int, *, memory_lengths: Lengths | None = None
    ) -> TransformerCache:
        """Projects `memory`, and returns room for `[batch, max_length]` tokens."""
        return stepping.init_decoder_cache(
            self.params, memory, max_length, memory_lengths=memory_lengths, **self._settings
        )


class TransformerEncoderLayer(_Encoder):
    """Self-attention and an MLP over tokens `[in_features]`. It takes `LayerOptions`."""

    _init = params.init_encoder_layer


class TransformerEncoder(_Encoder):
    """Encoder layers over tokens `[in_features]`. It takes `init_encoder`'s options.

    Example:
        >>> encoder = jaxseq.nn.TransformerEncoder(8, 2, num_layers=2, rngs=nnx.Rngs(0))
        >>> encoder(jnp.ones((3, 5, 8)), [5, 0, 2]).shape
        (3, 5, 8)
    """

    _init = params.init_encoder


class TransformerDecoderLayer(_Decoder):
    """Self-attention, cross-attention and an MLP over `[in_features]`. It takes `LayerOptions`."""

    _init = params.init_decoder_layer


class TransformerDecoder(_Decoder):
    """Decoder layers over tokens `[in_features]`. It takes `init_decoder`'s options."""

    _init = params.init_decoder


class Transformer(_Stack):
    """An encoder and a decoder over tokens `[in_features]`, with `init_transformer`'s options."""

    _init = params.init_transformer

    def __call__(self, src: Sequences, tgt: Sequences, **options: Any) -> Sequences:
        """Returns outputs in the form of `tgt`. See `apply_transformer`."""
        return self._run(stacks.apply_transformer, src, tgt, **options)

    def init_cache(
        self, src: Sequences, max_length: int, *, src_lengths: Lengths | None = None
    ) -> TransformerCache:
        """Encodes `src` without dropout, and returns room for `[batch, max_length]` tokens."""
        return stepping.init_transformer_cache(
            self.params, src, max_length, src_lengths=src_lengths, **self._settings
        )
