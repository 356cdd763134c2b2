"""Recurrent cells and stacks."""

from typing import Any

import jax
from flax import linen
from jax.nn.initializers import Initializer

from jaxseq.core.checks import Lengths
from jaxseq.linen.base import Drawn, Layer, width
from jaxseq.ragged.forms import Sequences
from jaxseq.recurrent import cells, init, layers


class _Cell(Drawn, linen.RNNCellBase):
    hidden_features: int
    recurrent_kernel_init: Initializer | None = None

    @linen.compact
    def __call__(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        """Advances by `x` `[batch, features]`, and returns `(state, output)`."""
        return cells.step_cell(self._params(in_features=width(x)), state, x, self.dtype)

    @linen.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> Any:
        """Returns the zero state for inputs `[batch, features]`. It does not use `rng`."""
        shapes = self._shapes(in_features=input_shape[-1])
        return shapes.zero_state(*input_shape[:-1], dtype=self.dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1


class RNNCell(_Cell):
    """An Elman cell with a state `[batch, hidden_features]`."""

    activation: cells.Activation = "tanh"
    _init = init.init_rnn_cell


class LSTMCell(_Cell):
    """An LSTM cell with an `LSTMState` `[batch, ...]`."""

    projection_features: int | None = None
    _init = init.init_lstm_cell


class GRUCell(_Cell):
    """A GRU cell with a state `[batch, hidden_features]`."""

    _init = init.init_gru_cell


class _Stack(Layer):
    hidden_features: int
    num_layers: int = 1
    bidirectional: bool = False
    recurrent_kernel_init: Initializer | None = None

    @linen.compact
    def __call__(
        self, x: Sequences, lengths: Lengths | None = None, **options: Any
    ) -> tuple[Sequences, Any]:
        """Returns the outputs in the form of `x`, and the final state. See `apply_recurrent`."""
        params = self._params(in_features=width(x))
        return layers.apply_recurrent(params, x, lengths, **self._mode(**options))


class RNN(_Stack):
    """Elman layers, from tokens `[features]` to `[directions * hidden_features]`."""

    activation: cells.Activation = "tanh"
    _init = layers.init_rnn


class LSTM(_Stack):
    """LSTM layers, from tokens `[features]` to `[directions * hidden_features]`.

    Example:
        >>> lstm, x = jaxseq.linen.LSTM(6, num_layers=2), jnp.ones((3, 5, 4))
        >>> y, state = lstm.apply(lstm.init(jax.random.key(0), x), x, [5, 0, 2])
        >>> y.shape, state.h.shape
        ((3, 5, 6), (2, 3, 6))
    """

    projection_features: int | None = None
    _init = layers.init_lstm


class GRU(_Stack):
    """GRU layers, from tokens `[features]` to `[directions * hidden_features]`."""

    _init = layers.init_gru
