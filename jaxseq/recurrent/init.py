"""Initial weights of the built-in cells."""

import dataclasses
from typing import TypedDict, Unpack, get_args

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.checks import check_choice, check_sizes
from jaxseq.core.numerics import symmetric_uniform
from jaxseq.recurrent.cells import Activation, GRUParams, LSTMParams, RNNParams


class CellOptions(TypedDict, total=False):
    """Options of every built-in cell. Initializers default to PyTorch's `U(±1 / sqrt(hidden))`.

    An initializer is called once for each gate, with that gate's shape.
    """

    use_bias: bool
    param_dtype: DTypeLike
    kernel_init: Initializer | None
    recurrent_kernel_init: Initializer | None
    bias_init: Initializer | None


def init_rnn_cell(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    activation: Activation = "tanh",
    **options: Unpack[CellOptions],
) -> RNNParams:
    """Draws an Elman cell that maps `[batch, in_features]` to `[batch, hidden_features]`."""
    check_choice("init_rnn_cell", "activation", activation, get_args(Activation))
    draw = _Draw("init_rnn_cell", key, in_features, hidden_features, **options)
    return RNNParams(*draw.gates(1, hidden_features), activation)


def init_lstm_cell(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    projection_features: int | None = None,
    **options: Unpack[CellOptions],
) -> LSTMParams:
    """Draws an LSTM cell that maps `[batch, in_features]` to `[batch, hidden_features]`.

    With `projection_features`, `h` and the output are projected to that width.
    """
    draw = _Draw("init_lstm_cell", key, in_features, hidden_features, **options)
    if projection_features is None:
        return LSTMParams(*draw.gates(4, hidden_features))
    check_sizes("init_lstm_cell", projection_features=projection_features)
    projection = draw.weight(draw.recurrent_kernel_init, (hidden_features, projection_features))
    return LSTMParams(*draw.gates(4, projection_features), projection)


def init_gru_cell(
    key: Array, in_features: int, hidden_features: int, **options: Unpack[CellOptions]
) -> GRUParams:
    """Draws a GRU cell that maps `[batch, in_features]` to `[batch, hidden_features]`."""
    draw = _Draw("init_gru_cell", key, in_features, hidden_features, **options)
    return GRUParams(*draw.gates(3, hidden_features), draw.bias(1))


@dataclasses.dataclass
class _Draw:
    """Draws one cell's weights."""

    caller: str
    key: Array
    in_features: int
    hidden_features: int
    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    def __post_init__(self) -> None:
        check_sizes(self.caller, in_features=self.in_features, hidden_features=self.hidden_features)

    def gates(self, count: int, out_features: int) -> tuple[Array, Array, Array | None]:
        return (
            self.weight(self.kernel_init, (self.in_features, self.hidden_features), count),
            self.weight(self.recurrent_kernel_init, (out_features, self.hidden_features), count),
            self.bias(count),
        )

    def bias(self, gates: int) -> Array | None:
        shape = (self.hidden_features,)
        return self.weight(self.bias_init, shape, gates) if self.use_bias else None

    def weight(self, init: Initializer | None, shape: tuple[int, ...], gates: int = 1) -> Array:
        self.key, *keys = jax.random.split(self.key, gates + 1)
        init = init or symmetric_uniform(self.hidden_features**-0.5)
        return jnp.concatenate([init(key, shape, self.param_dtype) for key in keys], axis=-1)
