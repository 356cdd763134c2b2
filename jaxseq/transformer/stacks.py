"""Encoders, decoders and whole Transformers on whole sequences."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from jaxseq.attention.masks import Masking, ScoreMod, Window, as_masking
from jaxseq.attention.projections import AttentionParams
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.dropout import Noise
from jaxseq.core.options import options_for
from jaxseq.core.parts import Swapped, compiled_unless_swapped, parts_dtype, prepare
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import Segments
from jaxseq.transformer.layers import Context, run_stack
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams


def apply_encoder[SameForm: Sequences](
    params: StackParams | LayerParams,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Runs weights from `init_encoder` or `init_encoder_layer`.

    Args:
        params: The weights.
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        lengths: For a padded `x`, `[batch]`.
        is_causal: Whether the token at position `i` sees only those up to position `i`.
        window: How many positions it sees before and after its own: a number for both, or a pair.
        mask: For padded input, boolean `[batch, heads, queries, keys]`, True to keep.
        bias: For padded input, floats to add to the scores, shaped like a mask.
        score_mod: `(score, head, query_position, key_position) -> score`, element-wise.
        batch_first: Whether padded arrays have their batch axis before their time axis.
        dropout_rate: Applies where PyTorch's does: to attention weights, inside the MLP, and to
            what attention and the MLP add to their input.
        dropout_key: Needed if `dropout_rate` is not zero.
        dtype: The dtype of products and outputs. Norms and softmax are never below float32.
        implementation: How to run it; see `Implementation`.

    Returns:
        Tokens `[features]` in the form of `x`.

    Example:
        >>> params = jaxseq.init_encoder(jax.random.key(0), 8, 2, num_layers=2)
        >>> jaxseq.apply_encoder(params, jaxseq.Ragged(jnp.ones((7, 8)), [5, 0, 2])).values.shape
        (7, 8)
    """
    stack, axes = as_stack("TransformerEncoder", params, decodes=False)
    form = as_tokens(axes, ("x", "lengths"), x, lengths, batch_first)
    masking = as_masking(axes, form, form, **options_for(as_masking, locals()))
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    return _run(axes.caller, _Side(stack, form, masking), None, noise, dtype, implementation)


def apply_decoder[SameForm: Sequences](
    params: StackParams | LayerParams,
    x: SameForm,
    memory: Sequences,
    *,
    lengths: Lengths | None = None,
    memory_lengths: Lengths | None = None,
    is_causal: bool = True,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    memory_mask: Array | None = None,
    memory_bias: Array | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Runs weights from `init_decoder` or `init_decoder_layer`. It is causal by default.

    `x` and `memory` are each a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with
    perhaps lengths `[batch]`. The result has the form of `x`. `memory_mask` and `memory_bias`,
    `[batch, heads, time, memory_time]`, are for cross-attention. The other options are those of
    `apply_encoder`, and what they say of attention holds for self-attention only.
    """
    stack, axes = as_stack("TransformerDecoder", params, decodes=True)
    form = as_tokens(axes, ("x", "lengths"), x, lengths, batch_first)
    source = as_tokens(axes, ("memory", "memory_lengths"), memory, memory_lengths, batch_first)
    masking = as_masking(axes, form, form, **options_for(as_masking, locals()))
    across = as_masking(axes, form, source, "memory_", mask=memory_mask, bias=memory_bias)
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    sides = _Side(stack, form, masking, across), _Side(None, source, across)
    return _run(axes.caller, *sides, noise, dtype, implementation)


def apply_transformer[SameForm: Sequences](
    params: TransformerParams,
    src: Sequences,
    tgt: SameForm,
    *,
    src_lengths: Lengths | None = None,
    tgt_lengths: Lengths | None = None,
    is_causal: bool = True,
    src_mask: Array | None = None,
    tgt_mask: Array | None = None,
    memory_mask: Array | None = None,
    src_score_mod: ScoreMod | None = None,
    tgt_score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Encodes `src` and decodes `tgt` against it, causally by default.

    Each is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps lengths
    `[batch]`. The result has the form of `tgt`. Masks are `[batch, heads, queries, keys]`. For
    the other options see `apply_encoder`.
    """
    check_type("Transformer", "params", params, TransformerParams)
    decoder, axes = as_stack("Transformer", params.decoder, decodes=True)
    source = as_tokens(axes, ("src", "src_lengths"), src, src_lengths, batch_first)
    target = as_tokens(axes, ("tgt", "tgt_lengths"), tgt, tgt_lengths, batch_first)
    encoding = as_masking(axes, source, source, "src_", mask=src_mask, score_mod=src_score_mod)
    decoding = as_masking(
        axes, target, target, "tgt_", mask=tgt_mask, is_causal=is_causal, score_mod=tgt_score_mod
    )
    across = as_masking(axes, target, source, "memory_", mask=memory_mask)
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    sides = _Side(decoder, target, decoding, across), _Side(params.encoder, source, encoding)
    return _run(axes.caller, *sides, noise, dtype, implementation)


def as_stack(
    caller: str, params: StackParams | LayerParams, *, decodes: bool
) -> tuple[StackParams, Axes]:
    """Checks an encoder or a decoder, and returns it as a stack, with the sizes that it fixes."""
    stack = StackParams((params,)) if isinstance(params, LayerParams) else params
    check_type(caller, "params", stack, StackParams)
    check_sizes(caller, num_layers=len(stack.layers))
    layers = [layer for layer in stack.layers if not isinstance(layer, Swapped)]
    if any((layer.cross_attention is not None) != decodes for layer in layers):
        wanted, got = ("a decoder", "an encoder") if decodes else ("an encoder", "a decoder")
        raise TypeError(f"{caller}: `params` must be those of {wanted}, got those of {got}.")
    attentions = [x if isinstance(x, Swapped) else x.attention for x in stack.layers]
    first = next((x for x in attentions if isinstance(x, AttentionParams)), attentions[0])
    if isinstance(first, Swapped):
        return stack, Axes(caller, features=first.shape[0], heads=1)
    return stack, first.axes(caller)


def as_tokens(
    axes: Axes, names: tuple[str, str], x: Sequences, lengths: Lengths | None, batch_first: bool
) -> Form:
    """Checks one of a Transformer's inputs."""
    time = f"{names[0]}_time".removeprefix("x_")
    return as_form(axes, names, x, lengths, token="features", batch_first=batch_first, time=time)


class _Side(NamedTuple):
    """A batch, the stack that it goes through if any, and what its tokens see."""

    stack: StackParams | None
    form: Form
    masking: Masking
    memory_masking: Masking | None = None


@compiled_unless_swapped("caller", "dtype", "implementation")
def _run(
    caller: str,
    target: _Side,
    source: _Side | None,
    noise: Noise,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> PyTree:
    sides = [side for side in (target, source) if side]
    common: jnp.dtype = parts_dtype(dtype, [x.stack for x in sides], *(x.form.dtype for x in sides))

    def run(side: _Side, memory: tuple[Array, Segments] | None) -> tuple[Array, Segments]:
        x, segments = side.form.open()
        if side.stack is None:
            return x, segments
        maskings = side.masking, side.memory_masking
        context = Context(
            caller, segments, common, implementation, *maskings, memory, side.form.even
        )
        return run_stack(prepare(side.stack, common, noise), x, context)[1], segments

    memory = None if source is None else run(source, None)
    return target.form.close(*run(target, memory), memory is None or memory[1].valid)
