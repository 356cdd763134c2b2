"""Recurrent cells and stacks."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths
from jaxseq.nn.base import Layer, Weights
from jaxseq.ragged.forms import Sequences
from jaxseq.recurrent import cells, init, layers


class _Cell(Weights, nnx.RNNCellBase):
    _init: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(type(self)._init(rngs.params(), in_features, hidden_features, **options))
        self.dtype = dtype

    def __call__(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        """Advances by `x` `[batch, in_features]`, and returns `(state, output)`."""
        return cells.step_cell(self.params, state, x, self.dtype)

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None, *_: Any) -> Any:
        """Returns the zero state for inputs `[batch, in_features]`. It draws no key."""
        return self.params.zero_state(*input_shape[:-1], dtype=self.dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1


class RNNCell(_Cell):
    """An Elman cell with a state `[batch, hidden_features]`. It takes `init_rnn_cell`'s options."""

    _init = init.init_rnn_cell


class LSTMCell(_Cell):
    """An LSTM cell with an `LSTMState` `[batch, ...]`. It takes `init_lstm_cell`'s options."""

    _init = init.init_lstm_cell


class GRUCell(_Cell):
    """A GRU cell with a state `[batch, hidden_features]`. It takes `init_gru_cell`'s options."""

    _init = init.init_gru_cell


class _Stack(Layer):
    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        super().__init__(in_features, hidden_features, rngs=rngs, **options)

    def __call__(
        self,
        x: Sequences,
        lengths: Lengths | None = None,
        *,
        initial_state: Any = None,
        **mode: Any,
    ) -> tuple[Sequences, Any]:
        """Returns the outputs in the form of `x`, and the final state. See `apply_recurrent`."""
        return self._run(layers.apply_recurrent, x, lengths, initial_state=initial_state, **mode)


class RNN(_Stack):
    """Elman layers over tokens `[in_features]`. It takes `init_rnn`'s options."""

    _init = layers.init_rnn


class LSTM(_Stack):
    """LSTM layers over tokens `[in_features]`. It takes `init_lstm`'s options.

    Example:
        >>> lstm = jaxseq.nn.LSTM(4, 6, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> y, state = lstm(jaxseq.Ragged(jnp.ones((7, 4)), [5, 0, 2]))
        >>> y.values.shape, state.h.shape
        ((7, 12), (4, 3, 6))
    """

    _init = layers.init_lstm


class GRU(_Stack):
    """GRU layers over tokens `[in_features]`. It takes `init_gru`'s options."""

    _init = layers.init_gru
