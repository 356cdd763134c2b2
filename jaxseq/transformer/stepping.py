"""Encoders and decoders a few tokens at a time, with a cache."""

from typing import Any, NamedTuple

from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxseq.attention.cache import check_cache, check_room, init_attention_cache
from jaxseq.attention.masks import Masking, Window, as_masking
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import cast, compute_dtype
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.transformer.layers import Context, LayerCache, remember, step_stack
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams
from jaxseq.transformer.stacks import Door, apply_encoder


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
    stack = Door.of("init_encoder_cache", params, decodes=False).stack
    return _empty_cache(stack, batch, max_length, dtype, [None] * len(stack.layers))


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
    door = Door.of("init_decoder_cache", params, decodes=True, batch_first=batch_first)
    form = door.form(("memory", "memory_lengths"), memory, memory_lengths)
    dtype = compute_dtype(dtype, params, form.dtype)
    memories = _remember_all(door.stack, form, dtype, implementation)
    return _empty_cache(door.stack, door.axes["batch"], max_length, dtype, memories)


def init_transformer_cache(
    params: TransformerParams,
    src: Sequences,
    max_length: int,
    *,
    src_lengths: Lengths | None = None,
    **options: Any,
) -> TransformerCache:
    """Encodes `src`, and makes room for `[batch, max_length]` tokens of the decoder.

    It takes the options of `init_decoder_cache`.
    """
    check_type("init_transformer_cache", "params", params, TransformerParams)
    memory = apply_encoder(params.encoder, src, src_lengths, **options)
    return init_decoder_cache(
        params.decoder, memory, max_length, memory_lengths=src_lengths, **options
    )


def step_transformer(
    params: TransformerParams | StackParams | LayerParams,
    cache: TransformerCache,
    x: Sequences,
    lengths: Lengths | None = None,
    *,
    window: Window = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[TransformerCache, Sequences]:
    """Continues a decoder or a causal encoder by any number of tokens of each sequence.

    `x` is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps `lengths`.
    Returns the extended cache and outputs in the form of `x`.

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
    door = Door.of(caller, params, decodes=decodes, batch_first=batch_first)
    form = door.form(("x", "lengths"), x, lengths)
    axes = door.axes
    axes.bind("layers", len(door.stack.layers), "params")
    axes.bind("layers", len(cache.layers), "cache")
    check_cache(axes, "cache", cache.layers[0].own)
    check_room(caller, cache.layers[0].own, form.lengths)
    maskings = (
        as_masking(axes, form, None, is_causal=True, window=window),
        as_masking(axes, form, None),
    )
    return _step(door.stack, cache, form, maskings, dtype, implementation)


def _empty_cache(
    stack: StackParams, batch: int, max_length: int, dtype: Any, memories: list[Any]
) -> TransformerCache:
    owns = [init_attention_cache(x.attention, batch, max_length, dtype=dtype) for x in stack.layers]
    return TransformerCache(tuple(map(LayerCache, owns, memories)))


@compiled("dtype", "implementation")
def _remember_all(stack: StackParams, form: Form, dtype: Any, implementation: Any) -> list[Any]:
    memory = form.open()
    return [remember(layer, *memory, implementation) for layer in cast(stack.layers, dtype)]


@compiled("dtype", "implementation")
def _step(
    stack: StackParams,
    cache: TransformerCache,
    form: Form,
    maskings: tuple[Masking, Masking],
    dtype: Any,
    implementation: Implementation,
) -> tuple[TransformerCache, Sequences]:
    x, segments = form.open()
    stack = cast(stack, compute_dtype(dtype, stack, x))
    layers, y = step_stack(stack, cache.layers, x, Context(segments, *maskings, implementation))
    own, memory = layers[0]
    valid = own.valid & (memory is None or memory.valid)
    return TransformerCache(layers), form.close(y, segments, valid)
