"""The weights of multi-head attention, and its token-wise steps."""

import dataclasses
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer, xavier_uniform, zeros
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.attention.dot_product import check_heads
from jaxseq.attention.positions import rotary_encoding
from jaxseq.core.checks import Axes, check_sizes
from jaxseq.core.numerics import add_bias, product


class LinearOptions(TypedDict, total=False):
    """Options of every projection: `use_bias` (True), Xavier-uniform kernels and zero biases."""

    use_bias: bool
    param_dtype: DTypeLike
    kernel_init: Initializer | None
    bias_init: Initializer | None


class HeadOptions(LinearOptions, total=False):
    """Options of every attention, besides `LinearOptions`.

    Attributes:
        num_key_heads: Fewer than `num_heads` gives grouped-query attention.
        head_features: The width of a head. It defaults to `features / num_heads`.
        rotary_base: If set, usually to 10,000, self-attention gets rotary positions.
    """

    num_key_heads: int | None
    head_features: int | None
    rotary_base: float | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """A kernel `[in, out]` and perhaps a bias `[out]`."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    @classmethod
    def draw(
        cls,
        key: Array,
        shape: tuple[int, int],
        *,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> "Linear":
        kernel_key, bias_key = jax.random.split(key)
        kernel = (kernel_init or xavier_uniform())(kernel_key, shape, param_dtype)
        bias = (bias_init or zeros)(bias_key, shape[1:], param_dtype) if use_bias else None
        return cls(kernel, bias)

    def apply(self, x: Array) -> Array:
        """The result is at least float32."""
        axes = Axes("a projection")
        axes.check("kernel", self.kernel, "inputs outputs")
        axes.check("x", x, "rows inputs")
        if self.bias is not None:
            axes.check("bias", self.bias, "outputs")
        return add_bias(product(x, self.kernel), self.bias)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionParams:
    """The four projections of multi-head attention. Each kernel is `[in, out]`, heads in order."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: int = dataclasses.field(metadata={"static": True})
    rotary_base: float | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def head_features(self) -> int:
        return self.query.kernel.shape[1] // self.num_heads

    @property
    def num_key_heads(self) -> int:
        return self.key.kernel.shape[1] // self.head_features

    def axes(self, caller: str) -> Axes:
        """The sizes that these weights fix."""
        return Axes(
            caller,
            features=self.query.kernel.shape[0],
            key_features=self.key.kernel.shape[0],
            value_features=self.value.kernel.shape[0],
            heads=self.num_heads,
            key_heads=self.num_key_heads,
            dim=self.head_features,
        )

    def queries(self, x: Array, positions: Int[Array, " rows"]) -> Float[Array, "rows heads dim"]:
        """Projects and scales queries."""
        return self._split(self.query.apply(x) * self.head_features**-0.5, positions)

    def keys(self, x: Array, positions: Array) -> Float[Array, "rows key_heads dim"]:
        return self._split(self.key.apply(x), positions)

    def values(self, x: Array) -> Float[Array, "rows key_heads dim"]:
        return self._split(self.value.apply(x))

    def merge(self, attended: Float[Array, "rows heads dim"]) -> Float[Array, "rows features"]:
        """Joins the heads and projects them. The result is at least float32."""
        rows, heads, dim = attended.shape
        return self.output.apply(attended.reshape(rows, heads * dim))

    def _split(self, x: Array, positions: Array | None = None) -> Array:
        x = x.reshape(x.shape[0], x.shape[1] // self.head_features, self.head_features)
        if self.rotary_base is not None and positions is not None:
            x = rotary_encoding(x, positions, base=self.rotary_base)
        return x.astype(self.query.kernel.dtype)


def init_attention(
    key: Array,
    in_features: int,
    num_heads: int,
    *,
    key_features: int | None = None,
    value_features: int | None = None,
    num_key_heads: int | None = None,
    head_features: int | None = None,
    rotary_base: float | None = None,
    **options: Unpack[LinearOptions],
) -> AttentionParams:
    """Draws multi-head attention from queries `[..., in_features]` to outputs of that width.

    Keys are `key_features` wide, which defaults to `in_features`, and values are `value_features`
    wide, which defaults to `key_features`. For the other options see `HeadOptions`.
    """
    caller = "init_attention"
    key_heads = num_heads if num_key_heads is None else num_key_heads
    check_heads(caller, num_heads, key_heads)
    key_features = in_features if key_features is None else key_features
    value_features = key_features if value_features is None else value_features
    check_sizes(
        caller, in_features=in_features, key_features=key_features, value_features=value_features
    )
    if head_features is None and in_features % num_heads:
        raise ValueError(f"{caller}: {in_features} features do not split into {num_heads} heads.")
    dim = in_features // num_heads if head_features is None else head_features
    check_sizes(caller, head_features=dim)
    shapes = (
        (in_features, num_heads * dim),
        (key_features, key_heads * dim),
        (value_features, key_heads * dim),
        (num_heads * dim, in_features),
    )
    keys = jax.random.split(key, 4)
    q, k, v, out = (Linear.draw(*pair, **options) for pair in zip(keys, shapes, strict=True))
    return AttentionParams(q, k, v, out, num_heads, rotary_base)
