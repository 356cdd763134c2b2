"""Recurrent cells."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.linen.base import weight, width
from jaxseq.recurrent.cells import (
    Activation,
    CellParams,
    GRUParams,
    LSTMParams,
    RNNParams,
    step_cell,
)
from jaxseq.recurrent.inputs import State
from jaxseq.recurrent.weights import CellSpec, DrawOptions


class WithCellOptions(linen.Module, kw_only=True):
    """The options of every built-in cell and stack. See `init_lstm_cell`."""

    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    @linen.nowrap
    def _draw_options(self) -> DrawOptions:
        return DrawOptions(*(getattr(self, name) for name in DrawOptions._fields))


class BuiltInCell(WithCellOptions, linen.RNNCellBase):
    """A cell with a parameter for each weight of its pure function, under the same name."""

    hidden_features: int
    recurrent_kernel_init: Initializer | None = None

    def __call__(self, state: State, x: jax.Array) -> tuple[State, jax.Array]:
        """Advances by `x` `[batch, features]`, and returns `(state, output)`."""
        return step_cell(self.params_for(width(x)), state, x, self.dtype)

    def params_for(self, in_features: int) -> CellParams:
        """The weights for tokens `[in_features]` as plain arrays, for the pure functions."""
        cell = self._spec(in_features)
        specs = cell.weights(type(self).__name__).items()
        return cell.build({name: weight(self, name, spec.shape, spec.draw) for name, spec in specs})

    @linen.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> State:
        """Returns the zero state for inputs `[batch, features]`. It does not use `rng`."""
        cell = self._spec(input_shape[-1])
        specs = cell.weights(type(self).__name__).items()
        shapes = cell.build({name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in specs})
        return shapes.zero_state(*input_shape[:-1], dtype=self.dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1

    @linen.nowrap
    def _spec(self, in_features: int) -> CellSpec[Any]:
        raise NotImplementedError


class RNNCell(BuiltInCell):
    """An Elman cell with a state `[batch, hidden_features]`."""

    activation: Activation = "tanh"

    @linen.nowrap
    def _spec(self, in_features: int) -> CellSpec[RNNParams]:
        sizes = in_features, self.hidden_features
        return CellSpec(RNNParams, *sizes, self._draw_options(), activation=self.activation)


class LSTMCell(BuiltInCell):
    """An LSTM cell with an `LSTMState` `[batch, ...]`."""

    projection_features: int | None = None

    @linen.nowrap
    def _spec(self, in_features: int) -> CellSpec[LSTMParams]:
        sizes = in_features, self.hidden_features
        return CellSpec(LSTMParams, *sizes, self._draw_options(), self.projection_features)


class GRUCell(BuiltInCell):
    """A GRU cell with a state `[batch, hidden_features]`."""

    @linen.nowrap
    def _spec(self, in_features: int) -> CellSpec[GRUParams]:
        return CellSpec(GRUParams, in_features, self.hidden_features, self._draw_options())
