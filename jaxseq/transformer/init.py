"""Draws the weights of Transformer layers and stacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.attention.projections import init_attention
from jaxseq.core.checks import check_sizes
from jaxseq.core.dropout import Noise
from jaxseq.core.options import options_for
from jaxseq.core.parts import Linear, Norm, NormKind
from jaxseq.transformer.mlp import Activation, mlp_layout
from jaxseq.transformer.params import (
    LayerParams,
    StackParams,
    TransformerParams,
    check_norm,
    without_rotary,
)


def init_encoder_layer(
    key: Array,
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
) -> LayerParams:
    """Draws one layer for `apply_encoder`, from `[..., in_features]` to the same width.

    Args:
        key: The source of the weights.
        in_features: The width of a token.
        num_heads: The number of query heads.
        mlp_features: The width inside the MLP. It defaults to four times `in_features`.
        activation: `"relu"`, `"gelu"` (exact, as in PyTorch), `"gelu_tanh"`, `"silu"`, or an
            element-wise function.
        gated_mlp: Whether the MLP is `down(activation(gate(x)) * up(x))`, as in Llama.
        norm: `"layer"`, or `"rms"` for a norm that neither centres nor has a bias.
        norm_first: Whether to normalise before attention and the MLP, not after them.
        epsilon: Of the norms.
        num_key_heads: Fewer than `num_heads` gives grouped-query attention.
        head_features: The width of a head. It defaults to `in_features / num_heads`.
        rotary_base: If set, usually to 10,000, self-attention gets rotary positions.
        rotary_frequencies: Or the angle for each position, for each of `head_features / 2` pairs.
        attention_scale: Multiplies the scores. It defaults to `1 / sqrt(head_features)`.
        use_bias: Whether projections and layer norms have biases.
        param_dtype: The dtype of the weights.
        kernel_init: It defaults to Xavier-uniform.
        bias_init: It defaults to zeros.
    """
    return _layer(key, locals(), decodes=False)


def init_decoder_layer(
    key: Array,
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
) -> LayerParams:
    """Draws one layer for `apply_decoder`. The options are those of `init_encoder_layer`."""
    return _layer(key, locals(), decodes=True)


def init_encoder(
    key: Array,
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
) -> StackParams:
    """Draws `num_layers` layers, each apart, and a norm after them if `final_norm`.

    The other options are those of `init_encoder_layer`.
    """
    return _stack(key, num_layers, locals(), decodes=False)


def init_decoder(
    key: Array,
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
) -> StackParams:
    """Like `init_encoder`, for a decoder whose memory is also `[..., in_features]`."""
    return _stack(key, num_layers, locals(), decodes=True)


def init_transformer(
    key: Array,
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
) -> TransformerParams:
    """Draws an encoder and a decoder, with final norms as in PyTorch. See `init_encoder_layer`."""
    given = locals()
    first, second = jax.random.split(key)
    return TransformerParams(
        _stack(first, num_encoder_layers, given, decodes=False),
        _stack(second, num_decoder_layers, given, decodes=True),
    )


def _stack(key: Array, num_layers: int, given: Mapping[str, Any], decodes: bool) -> StackParams:
    check_sizes("a Transformer stack", num_layers=num_layers)
    layers = tuple(_layer(key, given, decodes) for key in jax.random.split(key, num_layers))
    return StackParams(layers, _norm(given) if given["final_norm"] else None)


def _layer(key: Array, given: Mapping[str, Any], decodes: bool) -> LayerParams:
    sizes = given["in_features"], given["num_heads"]
    layout = mlp_layout("a Transformer layer", sizes[0], **options_for(mlp_layout, given))
    keys = jax.random.split(key, 4)
    mlp_keys = {"up": keys[0], "down": keys[3], "gate": jax.random.fold_in(keys[0], 2)}
    linear, heads = options_for(Linear.draw, given), options_for(init_attention, given)
    mlp = layout.assemble(lambda name, shape: Linear.draw(mlp_keys[name], shape, **linear), Noise())
    cross_attention = init_attention(keys[2], *sizes, **without_rotary(heads)) if decodes else None
    return LayerParams(
        attention=init_attention(keys[1], *sizes, **heads),
        attention_norm=_norm(given),
        cross_attention=cross_attention,
        cross_attention_norm=_norm(given) if decodes else None,
        mlp=mlp,
        mlp_norm=_norm(given),
        norm_first=given["norm_first"],
    )


def _norm(given: Mapping[str, Any]) -> Norm:
    kind, epsilon = given["norm"], given["epsilon"]
    check_norm("a Transformer layer", kind, epsilon)
    scale = jnp.ones(given["in_features"], given["param_dtype"])
    biased = given["use_bias"] and kind == "layer"
    return Norm(scale, jnp.zeros_like(scale) if biased else None, epsilon, kind)
