"""Encoders, decoders and whole Transformers on whole sequences."""

from typing import Any, NamedTuple, TypedDict, Unpack

from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.attention.masks import Masking, Window, as_masking
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import cast, compute_dtype
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.transformer.layers import Context, run_stack
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams


class RunOptions(TypedDict, total=False):
    """How a Transformer runs.

    Attributes:
        batch_first: Whether padded arrays have their batch axis first. The default is True.
        dropout_rate: Applies where PyTorch's does: to attention weights, inside the MLP, and to
            each block's output. The default is 0.
        dropout_key: Needed if `dropout_rate` is not zero.
        dtype: The dtype of products and outputs. Norms and softmax are never below float32.
        implementation: See `Implementation`.
    """

    batch_first: bool
    dropout_rate: float
    dropout_key: Array | None
    dtype: DTypeLike | None
    implementation: Implementation


def apply_encoder(
    params: StackParams | LayerParams,
    x: Sequences,
    lengths: Lengths | None = None,
    *,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    **options: Unpack[RunOptions],
) -> Sequences:
    """Runs weights from `init_encoder` or `init_encoder_layer`.

    `x` is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps `lengths`
    `[batch]`, and the result has the same form. See `MaskOptions` and `RunOptions` for the rest.

    Example:
        >>> params = jaxseq.init_encoder(jax.random.key(0), 8, 2, num_layers=2)
        >>> jaxseq.apply_encoder(params, jaxseq.Ragged(jnp.ones((7, 8)), [5, 0, 2])).values.shape
        (7, 8)
    """
    door = Door.of("TransformerEncoder", params, decodes=False, **options)
    form = door.form(("x", "lengths"), x, lengths)
    masking = as_masking(
        door.axes, form, form, is_causal=is_causal, window=window, mask=mask, bias=bias
    )
    return door.run(_Side(door.stack, form, masking))


def apply_decoder(
    params: StackParams | LayerParams,
    x: Sequences,
    memory: Sequences,
    *,
    lengths: Lengths | None = None,
    memory_lengths: Lengths | None = None,
    is_causal: bool = True,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    memory_mask: Array | None = None,
    memory_bias: Array | None = None,
    **options: Unpack[RunOptions],
) -> Sequences:
    """Runs weights from `init_decoder` or `init_decoder_layer`. It is causal by default.

    `x` and `memory` are each a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with
    perhaps lengths `[batch]`. The result has the form of `x`. `memory_mask` and `memory_bias`,
    `[batch, heads, time, memory_time]`, are for cross-attention, and the other `MaskOptions` for
    self-attention.
    """
    door = Door.of("TransformerDecoder", params, decodes=True, **options)
    form = door.form(("x", "lengths"), x, lengths)
    source = door.form(("memory", "memory_lengths"), memory, memory_lengths)
    masking = as_masking(
        door.axes, form, form, is_causal=is_causal, window=window, mask=mask, bias=bias
    )
    across = as_masking(door.axes, form, source, "memory_", mask=memory_mask, bias=memory_bias)
    return door.run(_Side(door.stack, form, masking), _Side(None, source, None), across)


def apply_transformer(
    params: TransformerParams,
    src: Sequences,
    tgt: Sequences,
    *,
    src_lengths: Lengths | None = None,
    tgt_lengths: Lengths | None = None,
    is_causal: bool = True,
    src_mask: Array | None = None,
    tgt_mask: Array | None = None,
    memory_mask: Array | None = None,
    **options: Unpack[RunOptions],
) -> Sequences:
    """Encodes `src` and decodes `tgt` against it, causally by default.

    Each is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps lengths
    `[batch]`. The result has the form of `tgt`. Masks are `[batch, heads, queries, keys]`.
    """
    check_type("Transformer", "params", params, TransformerParams)
    door = Door.of("Transformer", params.decoder, decodes=True, **options)
    source = door.form(("src", "src_lengths"), src, src_lengths)
    target = door.form(("tgt", "tgt_lengths"), tgt, tgt_lengths)
    encoding = as_masking(door.axes, source, source, "src_", mask=src_mask)
    decoding = as_masking(door.axes, target, target, "tgt_", mask=tgt_mask, is_causal=is_causal)
    across = as_masking(door.axes, target, source, "memory_", mask=memory_mask)
    return door.run(
        _Side(door.stack, target, decoding), _Side(params.encoder, source, encoding), across
    )


class _Side(NamedTuple):
    """A batch, and the stack that it goes through, if any."""

    stack: StackParams | None
    form: Form
    masking: Masking | None


class Door(NamedTuple):
    """A call's checked weights and `RunOptions`."""

    axes: Axes
    stack: StackParams
    batch_first: bool
    noise: Noise
    dtype: DTypeLike | None
    implementation: Implementation

    @classmethod
    def of(
        cls,
        caller: str,
        params: StackParams | LayerParams,
        *,
        decodes: bool,
        batch_first: bool = True,
        dropout_rate: float = 0.0,
        dropout_key: Array | None = None,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
    ) -> "Door":
        stack = StackParams((params,)) if isinstance(params, LayerParams) else params
        check_type(caller, "params", stack, StackParams)
        if any((layer.cross_attention is not None) != decodes for layer in stack.layers):
            wanted, got = ("a decoder", "an encoder") if decodes else ("an encoder", "a decoder")
            raise TypeError(f"{caller}: `params` must be those of {wanted}, got those of {got}.")
        axes = stack.layers[0].attention.axes(caller)
        noise = Noise.of(caller, dropout_rate, dropout_key)
        return cls(axes, stack, batch_first, noise, dtype, implementation)

    def form(self, names: tuple[str, str], x: Sequences, lengths: Lengths | None) -> Form:
        time = f"{names[0]}_time".removeprefix("x_")
        return as_form(
            self.axes, names, x, lengths, token="features", batch_first=self.batch_first, time=time
        )

    def run(self, target: _Side, source: _Side | None = None, across: Masking | None = None) -> Any:
        return _run(target, source, across, self.noise, self.dtype, self.implementation)


@compiled("dtype", "implementation")
def _run(
    target: Any, source: Any, across: Masking | None, noise: Noise, dtype: Any, implementation: Any
) -> Sequences:
    dtype = compute_dtype(
        dtype, [(side.stack, side.form.dtype) for side in (target, source) if side]
    )

    def run(side: Any, memory: Any, across: Masking | None, noise: Noise) -> tuple[Array, Any]:
        x, segments = side.form.open()
        if side.stack is None:
            return x, segments
        context = Context(segments, side.masking, across, implementation)
        return run_stack(cast(side.stack, dtype), x, memory, context, noise), segments

    memory = None if source is None else run(source, None, None, noise.at(0))
    y, segments = run(target, memory, across, noise.at(1))
    return target.form.close(y, segments, memory is None or memory[1].valid)
