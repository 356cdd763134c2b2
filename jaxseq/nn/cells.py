"""Recurrent cells."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.nn.base import assign_weights, read_weights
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


class BuiltInCell[Params: CellParams](nnx.RNNCellBase):
    """A cell with an `nnx.Param` for each weight of its pure function, under the same name."""

    input_kernel: nnx.Param[jax.Array]
    recurrent_kernel: nnx.Param[jax.Array]
    bias: nnx.Param[jax.Array] | None

    def __init__(self, spec: CellSpec[Params], dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        drawn = spec.draw_weights(type(self).__name__, rngs.params())
        weights = spec.build({name: nnx.Param(weight) for name, weight in drawn.items()})
        for name, value in vars(weights).items():
            # As data, a missing weight can be given later.
            setattr(self, name, nnx.data(None) if value is None else value)
        self._kind, self.dtype = spec.kind, dtype

    @property
    def params(self) -> Params:
        """The weights as plain arrays, for the pure functions."""
        return read_weights(self, self._kind)

    def assign(self, params: Params) -> None:
        """Overwrites the weights with plain arrays in the tree of `params`."""
        assign_weights(self, self.params, params)

    def __call__(self, state: State, x: jax.Array) -> tuple[State, jax.Array]:
        """Advances by `x` `[batch, in_features]`, and returns `(state, output)`."""
        return step_cell(self.params, state, x, self.dtype)

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        carry_init: Initializer | None = None,
    ) -> State:
        """Returns the zero state for inputs `[batch, in_features]`. It draws no key."""
        if carry_init is not None:
            raise ValueError(f"{type(self).__name__}: pass a state of your own, not `carry_init`.")
        return self.params.zero_state(*input_shape[:-1], dtype=self.dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1


class RNNCell(BuiltInCell[RNNParams]):
    """An Elman cell with a state `[batch, hidden_features]`. Its options are `init_rnn_cell`'s."""

    activation: Activation

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        activation: Activation = "tanh",
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        spec = CellSpec(RNNParams, in_features, hidden_features, options, activation=activation)
        super().__init__(spec, dtype, rngs)


class LSTMCell(BuiltInCell[LSTMParams]):
    """An LSTM cell with an `LSTMState` `[batch, ...]`. Its options are `init_lstm_cell`'s."""

    projection_kernel: nnx.Param[jax.Array] | None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        projection_features: int | None = None,
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        spec = CellSpec(
            LSTMParams,
            in_features,
            hidden_features,
            options,
            projection_features=projection_features,
        )
        super().__init__(spec, dtype, rngs)


class GRUCell(BuiltInCell[GRUParams]):
    """A GRU cell with a state `[batch, hidden_features]`. Its options are `init_gru_cell`'s."""

    candidate_bias: nnx.Param[jax.Array] | None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        spec = CellSpec(GRUParams, in_features, hidden_features, options)
        super().__init__(spec, dtype, rngs)
