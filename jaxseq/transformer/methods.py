"""The methods of the Transformer modules, written once for NNX and Linen."""

from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxseq.attention.masks import ScoreMod, Window
from jaxseq.attention.methods import Methods, RandomStreams
from jaxseq.core.checks import Lengths
from jaxseq.ragged.forms import Sequences
from jaxseq.transformer import stacks, stepping
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams
from jaxseq.transformer.stepping import TransformerCache


class _Stepping[Parts: LayerParams | StackParams | TransformerParams](Methods[Parts]):
    is_causal: bool | None

    def step[SameForm: Sequences](
        self,
        cache: TransformerCache,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        window: Window = None,
        score_mod: ScoreMod | None = None,
    ) -> tuple[TransformerCache, SameForm]:
        """Continues each sequence causally, without dropout. See `step_transformer`."""
        parts = self._parts_for([x])
        return self._run(stepping.step_transformer, locals(), parts, cache, x, lengths)

    def _causal(self, asked: bool | None, default: bool) -> bool:
        return next(x for x in (asked, self.is_causal, default) if x is not None)


class EncoderMethods(_Stepping[Any]):
    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        is_causal: bool | None = None,
        window: Window = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
        deterministic: bool | None = None,
        rngs: RandomStreams | None = None,
    ) -> SameForm:
        """Returns outputs in the form of `x`. See `apply_encoder`."""
        is_causal = self._causal(is_causal, False)
        parts = self._parts_for([x], deterministic, rngs, _seen(locals()))
        return self._run(stacks.apply_encoder, locals(), parts, x, lengths)

    def init_cache(self, batch: int, max_length: int) -> TransformerCache:
        """Returns room for `[batch, max_length]` tokens."""
        return stepping.init_encoder_cache(self._parts_for([]), batch, max_length, dtype=self.dtype)


class DecoderMethods(_Stepping[Any]):
    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        memory: Sequences,
        *,
        lengths: Lengths | None = None,
        memory_lengths: Lengths | None = None,
        is_causal: bool | None = None,
        window: Window = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
        memory_mask: jax.Array | None = None,
        memory_bias: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: RandomStreams | None = None,
    ) -> SameForm:
        """Returns outputs in the form of `x`, causally by default. See `apply_decoder`."""
        is_causal = self._causal(is_causal, True)
        parts = self._parts_for([x], deterministic, rngs, _seen(locals()))
        return self._run(stacks.apply_decoder, locals(), parts, x, memory)

    def init_cache(
        self, memory: Sequences, max_length: int, *, memory_lengths: Lengths | None = None
    ) -> TransformerCache:
        """Projects `memory`, and returns room for `[batch, max_length]` tokens."""
        parts = self._parts_for([memory])
        return self._run(stepping.init_decoder_cache, locals(), parts, memory, max_length)


class TransformerMethods(_Stepping[TransformerParams]):
    def __call__[SameForm: Sequences](
        self,
        src: Sequences,
        tgt: SameForm,
        *,
        src_lengths: Lengths | None = None,
        tgt_lengths: Lengths | None = None,
        is_causal: bool | None = None,
        src_mask: jax.Array | None = None,
        tgt_mask: jax.Array | None = None,
        memory_mask: jax.Array | None = None,
        src_score_mod: ScoreMod | None = None,
        tgt_score_mod: ScoreMod | None = None,
        deterministic: bool | None = None,
        rngs: RandomStreams | None = None,
    ) -> SameForm:
        """Returns outputs in the form of `tgt`, causally by default. See `apply_transformer`."""
        is_causal = self._causal(is_causal, True)
        encoding = {"mask": src_mask, "score_mod": src_score_mod}
        decoding = {"mask": tgt_mask, "score_mod": tgt_score_mod, "memory_mask": memory_mask}
        options = {"encoder": encoding, "decoder": decoding | {"is_causal": is_causal}}
        parts = self._parts_for([src], deterministic, rngs, options)
        return self._run(stacks.apply_transformer, locals(), parts, src, tgt)

    def init_cache(
        self,
        src: Sequences,
        max_length: int,
        *,
        src_lengths: Lengths | None = None,
        src_score_mod: ScoreMod | None = None,
    ) -> TransformerCache:
        """Encodes `src` without dropout, and returns room for `[batch, max_length]` tokens."""
        parts = self._parts_for([src], options={"encoder": {"score_mod": src_score_mod}})
        return self._run(stepping.init_transformer_cache, locals(), parts, src, max_length)


def _seen(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a call that say what each token sees."""
    names = "is_causal", "window", "score_mod", "mask", "bias", "memory_mask", "memory_bias"
    return {name: given[name] for name in names if name in given}


def options_of_swapped(
    name: Literal["layer", "attention", "cross_attention"], options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What a call passes to a user's own module in that place: only the options that it set."""
    options = options or {}
    if name == "cross_attention":
        options = {x: options.get(f"memory_{x}") for x in ("mask", "bias")}
    elif name == "attention":
        options = {x: value for x, value in options.items() if not x.startswith("memory_")}
    # A decoder layer is causal unless it is told otherwise.
    kept = "is_causal" if "memory_mask" in options else None
    return {x: v for x, v in options.items() if v is not None and (v is not False or x == kept)}
