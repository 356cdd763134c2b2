"""The parts of multi-head attention, and its token-wise steps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.attention.dot_product import check_heads
from jaxseq.attention.positions import rotary_encoding
from jaxseq.core.checks import Axes, check_sizes
from jaxseq.core.dropout import Noise
from jaxseq.core.options import options_for
from jaxseq.core.parts import Linear, TokenWise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionParams:
    """The four projections of multi-head attention. Each kernel is `[in, out]`, heads in order."""

    query: TokenWise
    key: TokenWise
    value: TokenWise
    output: TokenWise
    num_heads: int = dataclasses.field(metadata={"static": True})
    rotary_base: float | None = dataclasses.field(default=None, metadata={"static": True})
    rotary_frequencies: tuple[float, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    attention_scale: float | None = dataclasses.field(default=None, metadata={"static": True})
    dropout: Noise = dataclasses.field(default_factory=Noise, repr=False)
    """Of the attention weights. It is empty, except during a call."""

    @property
    def head_features(self) -> int:
        return self.query.shape[1] // self.num_heads

    @property
    def num_key_heads(self) -> int:
        return self.key.shape[1] // self.head_features

    def axes(self, caller: str) -> Axes:
        """The sizes that these weights fix."""
        return Axes(
            caller,
            features=self.query.shape[0],
            key_features=self.key.shape[0],
            value_features=self.value.shape[0],
            heads=self.num_heads,
            key_heads=self.num_key_heads,
            dim=self.head_features,
        )

    def queries(
        self, x: Array, positions: Int[Array, " rows"], dtype: DTypeLike
    ) -> Float[Array, "rows heads dim"]:
        """Projects and scales queries."""
        scale = self.head_features**-0.5 if self.attention_scale is None else self.attention_scale
        query = self._split(self.query(x.astype(dtype)) * scale)
        return self._rotate(query, positions).astype(dtype)

    def keys_and_values(
        self, key: Array, value: Array, positions: Int[Array, " rows"], dtype: DTypeLike
    ) -> tuple[Float[Array, "rows key_heads dim"], Float[Array, "rows key_heads dim"]]:
        """Projects keys and values."""
        key, value = self.key(key.astype(dtype)), self.value(value.astype(dtype))
        key = self._rotate(self._split(key), positions)
        return key.astype(dtype), self._split(value).astype(dtype)

    def merge(self, attended: Float[Array, "rows heads dim"]) -> Float[Array, "rows features"]:
        """Joins the heads and projects them."""
        rows, heads, dim = attended.shape
        return self.output(attended.reshape(rows, heads * dim))

    def _split(self, x: Array) -> Array:
        return x.reshape(x.shape[0], x.shape[1] // self.head_features, self.head_features)

    def _rotate(self, x: Array, positions: Array) -> Array:
        if self.rotary_frequencies is not None:
            return rotary_encoding(x, positions, frequencies=self.rotary_frequencies)
        if self.rotary_base is not None:
            return rotary_encoding(x, positions, base=self.rotary_base)
        return x


PROJECTIONS = "query", "key", "value", "output"


class Layout(NamedTuple):
    """The checked options of one attention."""

    shapes: tuple[tuple[int, int], ...]
    """The kernel of each of `PROJECTIONS`."""
    settings: tuple[int, float | None, tuple[float, ...] | None, float | None]
    """The static fields of `AttentionParams`."""

    def assemble(
        self, projection: Callable[[str, tuple[int, int]], TokenWise], dropout: Noise
    ) -> AttentionParams:
        """Gets each part from `projection(name, shape)`."""
        query, key, value, output = map(projection, PROJECTIONS, self.shapes, strict=True)
        return AttentionParams(query, key, value, output, *self.settings, dropout)


def attention_layout(
    caller: str,
    in_features: int,
    num_heads: int,
    *,
    key_features: int | None = None,
    value_features: int | None = None,
    num_key_heads: int | None = None,
    head_features: int | None = None,
    rotary_base: float | None = None,
    rotary_frequencies: Sequence[float] | None = None,
    attention_scale: float | None = None,
) -> Layout:
    """Checks the options of `init_attention`, and fills in their defaults."""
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
    if rotary_base is not None and rotary_frequencies is not None:
        raise ValueError(f"{caller}: give `rotary_base` or `rotary_frequencies`, not both.")
    frequencies = None if rotary_frequencies is None else tuple(map(float, rotary_frequencies))
    shapes = (
        (in_features, num_heads * dim),
        (key_features, key_heads * dim),
        (value_features, key_heads * dim),
        (num_heads * dim, in_features),
    )
    return Layout(shapes, (num_heads, rotary_base, frequencies, attention_scale))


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
    rotary_frequencies: Sequence[float] | None = None,
    attention_scale: float | None = None,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> AttentionParams:
    """Draws multi-head attention from queries `[..., in_features]` to outputs of that width.

    Args:
        key: The source of the weights.
        in_features: The width of a query and of an output.
        num_heads: The number of query heads.
        key_features: The width of a key. It defaults to `in_features`.
        value_features: The width of a value. It defaults to `key_features`.
        num_key_heads: Fewer than `num_heads` gives grouped-query attention.
        head_features: The width of a head. It defaults to `in_features / num_heads`.
        rotary_base: If set, usually to 10,000, queries and keys get rotary positions.
        rotary_frequencies: Or the angle for each position, for each of `head_features / 2` pairs.
        attention_scale: Multiplies the scores. It defaults to `1 / sqrt(head_features)`.
        use_bias: Whether the projections have biases.
        param_dtype: The dtype of the weights.
        kernel_init: It defaults to Xavier-uniform.
        bias_init: It defaults to zeros.
    """
    given = locals()
    options = options_for(attention_layout, given)
    layout = attention_layout("init_attention", in_features, num_heads, **options)
    keys = dict(zip(PROJECTIONS, jax.random.split(key, 4), strict=True))
    drawing = options_for(Linear.draw, given)
    return layout.assemble(lambda name, shape: Linear.draw(keys[name], shape, **drawing), Noise())
