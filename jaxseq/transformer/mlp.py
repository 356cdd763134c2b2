"""The MLP of a Transformer layer: its parts and its arithmetic."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.checks import check_choice, check_sizes
from jaxseq.core.dropout import Noise
from jaxseq.core.parts import TokenWise, compiled_unless_swapped, parts_dtype, prepare
from jaxseq.ragged.array import Ragged

type Activation = Literal["relu", "gelu", "gelu_tanh", "silu"] | Callable[[Array], Array]


def _gelu(x: Array) -> Array:
    """As PyTorch computes it. JAX's own goes through `erfc`, which takes twice as long on a CPU."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MLPParams:
    """`down(activation(up(x)))` or, with a gate, `down(activation(gate(x)) * up(x))`."""

    up: TokenWise
    gate: TokenWise | None
    down: TokenWise
    activation: Activation = dataclasses.field(metadata={"static": True})
    dropout: Noise = dataclasses.field(default_factory=Noise, repr=False)
    """Of the hidden layer. It is empty, except during a call."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.up.shape[0], self.down.shape[1]

    def __call__(self, x: Array, /) -> Array:
        activate = self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(self.dropout.drop_rows(hidden).astype(x.dtype))


class Layout(NamedTuple):
    """The checked options of one MLP."""

    shape: tuple[int, int]
    """The kernel of `up`."""
    activation: Activation
    gated: bool

    def assemble(
        self, projection: Callable[[str, tuple[int, int]], TokenWise], dropout: Noise
    ) -> MLPParams:
        """Gets each part from `projection(name, shape)`."""
        up, down = projection("up", self.shape), projection("down", self.shape[::-1])
        gate = projection("gate", self.shape) if self.gated else None
        return MLPParams(up, gate, down, self.activation, dropout)


def mlp_layout(
    caller: str,
    in_features: int,
    *,
    mlp_features: int | None = None,
    activation: Activation = "relu",
    gated_mlp: bool = False,
) -> Layout:
    """Checks the options of an MLP, and fills in their defaults."""
    check_sizes(caller, in_features=in_features)
    hidden = 4 * in_features if mlp_features is None else mlp_features
    check_sizes(caller, mlp_features=hidden)
    if not callable(activation):
        check_choice(caller, "activation", activation, _ACTIVATIONS)
    return Layout((in_features, hidden), activation, gated_mlp)


@compiled_unless_swapped("dtype")
def apply_mlp[Tokens: (Array, Ragged)](
    parts: MLPParams, x: Tokens, dtype: DTypeLike | None
) -> Tokens:
    """Runs an MLP by itself, on a `Ragged` or an array `[..., features]`."""
    dtype = parts_dtype(dtype, parts, x.dtype)
    mlp = prepare(parts, dtype, Noise())

    def run(x: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return mlp(rows.astype(dtype)).astype(dtype).reshape(x.shape)

    return x.map(run) if isinstance(x, Ragged) else run(x)
