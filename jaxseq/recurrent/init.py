"""Initial weights of the built-in cells."""

import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.recurrent.cells import Activation, GRUParams, LSTMParams, RNNParams
from jaxseq.recurrent.weights import CellSpec, DrawOptions


def init_rnn_cell(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    activation: Activation = "tanh",
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> RNNParams:
    """Draws an Elman cell that maps `[batch, in_features]` to `[batch, hidden_features]`.

    The options are those of `init_lstm_cell`, and `activation` is `"tanh"` or `"relu"`.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(RNNParams, in_features, hidden_features, options, activation=activation)
    return spec.draw("init_rnn_cell", key)


def init_lstm_cell(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    projection_features: int | None = None,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> LSTMParams:
    """Draws an LSTM cell that maps `[batch, in_features]` to `[batch, hidden_features]`.

    Initializers default to PyTorch's `U(±1 / sqrt(hidden_features))`. Each is called once for each
    gate, with that gate's shape.

    Args:
        key: A random key.
        in_features: The width of a token.
        hidden_features: The width of the memory, and of the output unless that is projected.
        projection_features: The width to project `h` and the output to.
        use_bias: Whether the gates have a bias.
        param_dtype: The dtype of the weights.
        kernel_init: Draws the kernel of the input.
        recurrent_kernel_init: Draws the kernels of the state and of the projection.
        bias_init: Draws the biases.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(
        LSTMParams, in_features, hidden_features, options, projection_features=projection_features
    )
    return spec.draw("init_lstm_cell", key)


def init_gru_cell(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> GRUParams:
    """Draws a GRU cell that maps `[batch, in_features]` to `[batch, hidden_features]`.

    The options are those of `init_lstm_cell`.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(GRUParams, in_features, hidden_features, options)
    return spec.draw("init_gru_cell", key)
