"""Encoders and decoders a few tokens at a time, with a cache."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxseq.attention.cache import MemoryCache, check_cache, check_room, init_attention_cache
from jaxseq.attention.masks import Masking, ScoreMod, Window, as_masking
from jaxseq.attention.projections import AttentionParams
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_type
from jaxseq.core.dropout import Noise
from jaxseq.core.options import options_for
from jaxseq.core.parts import Swapped, compiled_unless_swapped, parts_dtype, prepare
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.transformer.layers import Context, LayerCache, project_memory, run_stack
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams
from jaxseq.transformer.stacks import apply_encoder, as_stack, as_tokens


class TransformerCache(NamedTuple):
    """Every layer's keys and values, `[batch, max_length, key_heads, dim]`, and its memory."""

    layers: tuple[LayerCache, ...]

    @property
    def lengths(self) -> Int[Array, " batch"]:
        """How many tokens each sequence has had, which is the position of its next one."""
        return self.layers[0].own.lengths


def init_encoder_cache(
    params: StackParams | LayerParams,
    batch: int,
    max_length: int,
    *,
    dtype: DTypeLike | None = None,
) -> TransformerCache:
    """Returns room for `[batch, max_length]` tokens of a causal encoder, as in a language model."""
    stack, axes = as_stack("init_encoder_cache", params, decodes=False)
    own = _attentions(axes.caller, stack, "attention")
    return _empty_cache(own, batch, max_length, dtype, [None] * len(own))


def init_decoder_cache(
    params: StackParams | LayerParams,
    memory: Sequences,
    max_length: int,
    *,
    memory_lengths: Lengths | None = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> TransformerCache:
    """Projects `memory` once, and makes room for `[batch, max_length]` tokens of a decoder."""
    stack, axes = as_stack("init_decoder_cache", params, decodes=True)
    form = as_tokens(axes, ("memory", "memory_lengths"), memory, memory_lengths, batch_first)
    own, cross = (_attentions(axes.caller, stack, x) for x in ("attention", "cross_attention"))
    dtype = parts_dtype(dtype, params, form.dtype)
    memories = _project_memories(cross, form, as_masking(axes, form, form), dtype, implementation)
    return _empty_cache(own, axes["batch"], max_length, dtype, memories)


def init_transformer_cache(
    params: TransformerParams,
    src: Sequences,
    max_length: int,
    *,
    src_lengths: Lengths | None = None,
    src_score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> TransformerCache:
    """Encodes `src`, and makes room for `[batch, max_length]` tokens of the decoder."""
    check_type("init_transformer_cache", "params", params, TransformerParams)
    options = options_for(init_decoder_cache, locals())
    memory = apply_encoder(params.encoder, src, src_lengths, score_mod=src_score_mod, **options)
    return init_decoder_cache(
        params.decoder, memory, max_length, memory_lengths=src_lengths, **options
    )


def step_transformer[SameForm: Sequences](
    params: TransformerParams | StackParams | LayerParams,
    cache: TransformerCache,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    window: Window = None,
    score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[TransformerCache, SameForm]:
    """Continues a decoder or a causal encoder by any number of tokens of each sequence.

    `x` is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps `lengths`.
    Returns the extended cache and outputs in the form of `x`. The positions that `score_mod` is
    given count the tokens in the cache.

    Example:
        >>> params = jaxseq.init_encoder(jax.random.key(0), 8, 2)
        >>> cache = jaxseq.init_encoder_cache(params, batch=2, max_length=16)
        >>> cache, y = jaxseq.step_transformer(params, cache, jnp.ones((2, 5, 8)), [5, 2])
        >>> cache, y = jaxseq.step_transformer(params, cache, jnp.ones((2, 1, 8)))
        >>> cache.lengths.tolist()
        [6, 3]
    """
    caller = "step_transformer"
    check_type(caller, "cache", cache, TransformerCache)
    params = params.decoder if isinstance(params, TransformerParams) else params
    decodes = cache.layers[0].memory is not None
    stack, axes = as_stack(caller, params, decodes=decodes)
    form = as_tokens(axes, ("x", "lengths"), x, lengths, batch_first)
    axes.bind("layers", len(_attentions(caller, stack, "attention")), "params")
    axes.bind("layers", len(cache.layers), "cache")
    if decodes:
        _attentions(caller, stack, "cross_attention")
    check_cache(axes, "cache", cache.layers[0].own)
    check_room(caller, cache.layers[0].own, form.lengths)
    masking = as_masking(axes, form, None, is_causal=True, window=window, score_mod=score_mod)
    return _step(stack, cache, form, masking, as_masking(axes, form, None), dtype, implementation)


def _attentions(caller: str, stack: StackParams, name: str) -> list[AttentionParams]:
    """That attention of every layer. A cache can hold the keys only of the built-in kind."""
    found = [x if isinstance(x, Swapped) else getattr(x, name) for x in stack.layers]
    for part in found:
        if isinstance(part, Swapped):
            raise TypeError(
                f"{caller}: `{part.name}` has been replaced by a module that has no place in the "
                "cache. Replace its projections, norms or MLP instead."
            )
    return cast(list[AttentionParams], found)


def _empty_cache(
    attentions: Sequence[AttentionParams],
    batch: int,
    max_length: int,
    dtype: DTypeLike | None,
    memories: Sequence[MemoryCache | None],
) -> TransformerCache:
    own = [init_attention_cache(x, batch, max_length, dtype=dtype) for x in attentions]
    return TransformerCache(tuple(map(LayerCache, own, memories, strict=True)))


@compiled_unless_swapped("dtype", "implementation")
def _project_memories(
    attentions: list[AttentionParams],
    form: Form,
    masking: Masking,
    dtype: jnp.dtype,
    implementation: Implementation,
) -> list[MemoryCache]:
    memory = form.open()
    context = Context(
        "init_decoder_cache", memory[1], dtype, implementation, masking, masking, memory
    )
    return [project_memory(x, context) for x in prepare(attentions, dtype, Noise())]


@compiled_unless_swapped("dtype", "implementation")
def _step[SameForm: Sequences](
    stack: StackParams,
    cache: TransformerCache,
    form: Form[SameForm],
    masking: Masking,
    memory_masking: Masking,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[TransformerCache, SameForm]:
    x, segments = form.open()
    dtype = parts_dtype(dtype, stack, x.dtype)
    context = Context(
        "step_transformer", segments, dtype, implementation, masking, memory_masking, full=form.even
    )
    layers, y = run_stack(prepare(stack, dtype, Noise()), x, context, cache.layers)
    own, memory = layers[0]
    valid = own.valid & (memory is None or memory.valid)
    return TransformerCache(layers), form.close(y, segments, valid)
