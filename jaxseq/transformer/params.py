"""The weights of Transformer layers and stacks, and how they are drawn."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.attention.projections import (
    AttentionParams,
    HeadOptions,
    Linear,
    LinearOptions,
    init_attention,
)
from jaxseq.core.checks import Axes, check_choice, check_sizes
from jaxseq.core.numerics import accumulation_dtype, add_bias

Activation: TypeAlias = Literal["relu", "gelu"] | Callable[[Array], Array]
_ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


class LayerOptions(HeadOptions, total=False):
    """Options of every Transformer layer, besides `HeadOptions`.

    Attributes:
        mlp_features: The width inside the MLP. It defaults to four times the layer's.
        activation: `"relu"` (the default), `"gelu"` (exact, as in PyTorch) or a function.
        norm_first: Whether to normalise before each block, not after it. The default is False.
        epsilon: Of the layer norms. The default is 1e-5.
    """

    mlp_features: int | None
    activation: Activation
    norm_first: bool
    epsilon: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """A layer norm's scale and perhaps bias, each `[features]`."""

    scale: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    epsilon: float = dataclasses.field(metadata={"static": True})

    def apply(self, x: Array) -> Array:
        """The result is at least float32."""
        axes = Axes("a layer norm", features=x.shape[1])
        for name, weight in (("scale", self.scale), ("bias", self.bias)):
            if weight is not None:
                axes.check(name, weight, "features")
        x = x.astype(accumulation_dtype(x.dtype))
        return add_bias(jaxseq_normalize(x, self.scale.astype(x.dtype), self.epsilon), self.bias)


@jax.jit
def jaxseq_normalize(x: Float[Array, "rows features"], scale: Array, epsilon: float) -> Array:
    """Gives each row a mean of 0 and a variance of 1, then scales it.

    The ONNX export knows it by its name.
    """
    centred = x - x.mean(1, keepdims=True)
    variance = jnp.square(centred).mean(1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + epsilon) * scale[None, :]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerParams:
    """One Transformer layer of `[..., features]`. Only a decoder's has cross-attention."""

    attention: AttentionParams
    attention_norm: Norm
    cross_attention: AttentionParams | None
    cross_attention_norm: Norm | None
    expand: Linear
    contract: Linear
    mlp_norm: Norm
    activation: Activation = dataclasses.field(metadata={"static": True})
    norm_first: bool = dataclasses.field(metadata={"static": True})

    def activate(self, x: Array) -> Array:
        return (self.activation if callable(self.activation) else _ACTIVATIONS[self.activation])(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackParams:
    """Transformer layers of `[..., features]`, and perhaps a final norm."""

    layers: tuple[LayerParams, ...]
    norm: Norm | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformerParams:
    """An encoder and a decoder, both of `[..., features]`."""

    encoder: StackParams
    decoder: StackParams


def init_encoder_layer(
    key: Array, in_features: int, num_heads: int, **options: Unpack[LayerOptions]
) -> LayerParams:
    """Draws one layer for `apply_encoder`, from `[..., in_features]` to the same width."""
    return _init_layer(key, in_features, num_heads, False, **options)


def init_decoder_layer(
    key: Array, in_features: int, num_heads: int, **options: Unpack[LayerOptions]
) -> LayerParams:
    """Draws one layer for `apply_decoder`, from `[..., in_features]` to the same width."""
    return _init_layer(key, in_features, num_heads, True, **options)


def init_encoder(
    key: Array,
    in_features: int,
    num_heads: int,
    *,
    num_layers: int = 1,
    final_norm: bool = False,
    **options: Unpack[LayerOptions],
) -> StackParams:
    """Draws an encoder from `[..., in_features]` to the same width. Each layer is drawn apart."""
    draw = partial(init_encoder_layer, in_features=in_features, num_heads=num_heads, **options)
    return _init_stack(draw, key, num_layers, final_norm)


def init_decoder(
    key: Array,
    in_features: int,
    num_heads: int,
    *,
    num_layers: int = 1,
    final_norm: bool = False,
    **options: Unpack[LayerOptions],
) -> StackParams:
    """Draws a decoder whose target, memory and output are all `[..., in_features]`."""
    draw = partial(init_decoder_layer, in_features=in_features, num_heads=num_heads, **options)
    return _init_stack(draw, key, num_layers, final_norm)


def init_transformer(
    key: Array,
    in_features: int,
    num_heads: int,
    *,
    num_encoder_layers: int = 6,
    num_decoder_layers: int = 6,
    final_norm: bool = True,
    **options: Unpack[LayerOptions],
) -> TransformerParams:
    """Draws an encoder and a decoder of `[..., in_features]`, with final norms as in PyTorch."""
    first, second = jax.random.split(key)
    sizes = (in_features, num_heads)
    return TransformerParams(
        init_encoder(
            first, *sizes, num_layers=num_encoder_layers, final_norm=final_norm, **options
        ),
        init_decoder(
            second, *sizes, num_layers=num_decoder_layers, final_norm=final_norm, **options
        ),
    )


def _init_stack(
    draw: Callable[[Array], LayerParams], key: Array, num_layers: int, final_norm: bool
) -> StackParams:
    check_sizes("a Transformer stack", num_layers=num_layers)
    layers = tuple(map(draw, jax.random.split(key, num_layers)))
    return StackParams(layers, jax.tree.map(jnp.copy, layers[0].mlp_norm) if final_norm else None)


def _init_layer(
    key: Array,
    features: int,
    num_heads: int,
    cross: bool,
    *,
    mlp_features: int | None = None,
    activation: Activation = "relu",
    norm_first: bool = False,
    epsilon: float = 1e-5,
    num_key_heads: int | None = None,
    head_features: int | None = None,
    rotary_base: float | None = None,
    **options: Unpack[LinearOptions],
) -> LayerParams:
    caller = "a Transformer layer"
    inner = 4 * features if mlp_features is None else mlp_features
    check_sizes(caller, in_features=features, mlp_features=inner)
    if not callable(activation):
        check_choice(caller, "activation", activation, _ACTIVATIONS)
    if not epsilon > 0:
        raise ValueError(f"{caller}: `epsilon` must be positive, got {epsilon}.")
    keys = jax.random.split(key, 4)
    heads: Any = {"num_key_heads": num_key_heads, "head_features": head_features, **options}
    expand = Linear.draw(keys[0], (features, inner), **options)

    def norm() -> Norm:
        scale = jnp.ones(features, expand.kernel.dtype)
        return Norm(scale, None if expand.bias is None else jnp.zeros_like(scale), epsilon)

    return LayerParams(
        attention=init_attention(keys[1], features, num_heads, rotary_base=rotary_base, **heads),
        attention_norm=norm(),
        cross_attention=init_attention(keys[2], features, num_heads, **heads) if cross else None,
        cross_attention_norm=norm() if cross else None,
        expand=expand,
        contract=Linear.draw(keys[3], (inner, features), **options),
        mlp_norm=norm(),
        activation=activation,
        norm_first=norm_first,
    )
