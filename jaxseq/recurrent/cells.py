"""Elman, LSTM and GRU cells, with PyTorch's mathematics and gate order."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.checks import Axes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import (
    accumulation_dtype,
    add_bias,
    cast,
    compute_dtype,
    product,
    sigmoid,
)
from jaxseq.recurrent.inputs import Rows, State, multiply

type Activation = Literal["tanh", "relu"]
_ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}


class LSTMState(NamedTuple):
    """The output `h` and the memory `c` of an LSTM, each `[..., batch, width]`."""

    h: Array
    c: Array


@dataclasses.dataclass(frozen=True)
class CellParams:
    """What the built-in cells share. Each is a `StagedCell`, which the engine runs fastest."""

    input_kernel: Float[Array, "features gates"]
    recurrent_kernel: Float[Array, "output gates"]
    bias: Float[Array, " gates"] | None

    num_gates: ClassVar[int]

    @property
    def in_features(self) -> int:
        return self.input_kernel.shape[0]

    @property
    def hidden_features(self) -> int:
        return self.input_kernel.shape[1] // self.num_gates

    @property
    def out_features(self) -> int:
        return self.recurrent_kernel.shape[0]

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> State:
        """Returns the state at the start of a sequence, with the leading axes `batch`."""
        dtype = accumulation_dtype(self.input_kernel.dtype if dtype is None else dtype)
        return jnp.zeros((*batch, self.hidden_features), dtype)

    def axes(self, caller: str, name: str) -> Axes:
        """Checks that the weights agree with one another, and returns the widths they fix."""
        axes = Axes(caller)
        axes.check(f"{name}.input_kernel", self.input_kernel, "features gates")
        axes.bind("gates", self.num_gates * self.hidden_features, f"{name}.input_kernel")
        axes.bind("hidden", self.hidden_features, f"{name}.input_kernel")
        for field, shape in self._shapes().items():
            if (weight := getattr(self, field)) is not None:
                axes.check(f"{name}.{field}", weight, shape)
        return Axes(
            caller, features=self.in_features, hidden=self.hidden_features, output=self.out_features
        )

    def _shapes(self) -> dict[str, str]:
        return {"recurrent_kernel": "hidden gates", "bias": "gates"}

    def as_state(self, axes: Axes, name: str, state: State, batch: str) -> State:
        """Checks `state`, whose leading axes are named by `batch`."""
        axes.check(name, state, f"{batch} hidden")
        return state

    def project(self, x: Array) -> Array:
        return add_bias(product(x, self.input_kernel), self.bias)

    def mix(self, state: State, projected: Array) -> Rows:
        return projected + self._recur(state)

    def _recur(self, h: Array) -> Array:
        return multiply(product, h, self.recurrent_kernel, self.input_kernel.shape[1])

    def activate(self, state: State, gates: Rows) -> tuple[State, Array]:
        raise NotImplementedError

    @property
    def state_kernels(self) -> list[Array]:
        return [self.recurrent_kernel]

    def with_state_kernels(self, kernels: list[Any]) -> Self:
        return dataclasses.replace(self, recurrent_kernel=kernels[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RNNParams(CellParams):
    """Weights of an Elman cell: kernels `[features, hidden]`, `[hidden, hidden]` and a bias."""

    activation: Activation = dataclasses.field(default="tanh", metadata={"static": True})

    num_gates = 1

    def activate(self, state: Array, gates: Array) -> tuple[Array, Array]:
        h = _ACTIVATIONS[self.activation](gates)
        return h, h.astype(self.input_kernel.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LSTMParams(CellParams):
    """Weights of an LSTM cell. Its `[4 * hidden]` gates are input, forget, candidate and output."""

    projection_kernel: Float[Array, "hidden output"] | None = None

    num_gates = 4

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> LSTMState:
        c = super().zero_state(*batch, dtype=dtype)
        return LSTMState(jnp.zeros((*batch, self.out_features), c.dtype), c)

    def _shapes(self) -> dict[str, str]:
        if self.projection_kernel is None:
            return super()._shapes()
        projected = {"recurrent_kernel": "output gates", "projection_kernel": "hidden output"}
        return super()._shapes() | projected

    def as_state(self, axes: Axes, name: str, state: State, batch: str) -> LSTMState:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(
                f"{axes.caller}: `{name}` must be an LSTMState(h, c), got {type(state).__name__}."
            )
        width = "hidden" if self.projection_kernel is None else "output"
        axes.check(f"{name}.h", state[0], f"{batch} {width}")
        axes.check(f"{name}.c", state[1], f"{batch} hidden")
        return LSTMState(*state)

    def mix(self, state: LSTMState, projected: Array) -> Array:
        return super().mix(state.h, projected)

    def activate(self, state: LSTMState, gates: Array) -> tuple[LSTMState, Array]:
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
        c = sigmoid(forget_gate) * state.c + sigmoid(input_gate) * jnp.tanh(candidate)
        h = sigmoid(output_gate) * jnp.tanh(c)
        if self.projection_kernel is not None:
            h = product(h, self.projection_kernel)
        return LSTMState(h, c), h.astype(self.input_kernel.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GRUParams(CellParams):
    """Weights of a GRU cell. Its `[3 * hidden]` gates are reset, update and candidate.

    `candidate_bias` is PyTorch's `b_hn`, which the reset gate scales with the recurrent product.
    """

    candidate_bias: Float[Array, " hidden"] | None = None

    num_gates = 3

    def _shapes(self) -> dict[str, str]:
        return super()._shapes() | {"candidate_bias": "hidden"}

    def mix(self, state: Array, projected: Array) -> tuple[Array, Array, Array]:
        at = 2 * self.hidden_features
        from_state = self._recur(state)
        return (
            projected[:, :at] + from_state[:, :at],
            projected[:, at:],
            add_bias(from_state[:, at:], self.candidate_bias),
        )

    def activate(self, state: Array, gates: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reset_and_update, from_input, from_state = gates
        reset, update = jnp.split(reset_and_update, 2, axis=-1)
        candidate = jnp.tanh(from_input + sigmoid(reset) * from_state)
        h = candidate + sigmoid(update) * (state - candidate)
        return h, h.astype(self.input_kernel.dtype)


def rnn_cell(
    params: RNNParams, state: Float[Array, "batch hidden"], x: Float[Array, "batch features"]
) -> tuple[Float[Array, "batch hidden"], Float[Array, "batch hidden"]]:
    """Advances an Elman cell by `x` `[batch, features]` and returns `(state, output)`."""
    check_type("rnn_cell", "params", params, RNNParams)
    return step_cell(params, state, x)


def lstm_cell(
    params: LSTMParams, state: LSTMState, x: Float[Array, "batch features"]
) -> tuple[LSTMState, Float[Array, "batch output"]]:
    """Advances an LSTM cell by `x` `[batch, features]` and returns `(state, output)`.

    Example:
        >>> params = jaxseq.init_lstm_cell(jax.random.key(0), 5, 7)
        >>> state, y = jaxseq.lstm_cell(params, params.zero_state(3), jnp.ones((3, 5)))
        >>> state.c.shape, y.shape
        ((3, 7), (3, 7))
    """
    check_type("lstm_cell", "params", params, LSTMParams)
    return step_cell(params, state, x)


def gru_cell(
    params: GRUParams, state: Float[Array, "batch hidden"], x: Float[Array, "batch features"]
) -> tuple[Float[Array, "batch hidden"], Float[Array, "batch hidden"]]:
    """Advances a GRU cell by `x` `[batch, features]` and returns `(state, output)`."""
    check_type("gru_cell", "params", params, GRUParams)
    return step_cell(params, state, x)


BUILT_IN_CELLS = {rnn_cell: RNNParams, lstm_cell: LSTMParams, gru_cell: GRUParams}


@compiled("dtype")
def step_cell(
    params: CellParams, state: State, x: Array, dtype: DTypeLike | None = None
) -> tuple[State, Array]:
    """Advances whichever built-in cell `params` are for."""
    axes = params.axes(f"{type(params).__name__.removesuffix('Params').lower()}_cell", "params")
    axes.check("x", x, "batch features")
    dtype = compute_dtype(dtype, params, x)
    state = cast(params.as_state(axes, "state", state, "batch"), accumulation_dtype(dtype))
    params = cast(params, dtype)
    return params.activate(state, params.mix(state, params.project(x)))
