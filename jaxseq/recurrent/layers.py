"""Stacked and bidirectional RNN, LSTM and GRU layers."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.dropout import Noise
from jaxseq.ragged.forms import Sequences, as_form
from jaxseq.recurrent.cells import Activation, CellParams, GRUParams, LSTMParams, RNNParams
from jaxseq.recurrent.inputs import State
from jaxseq.recurrent.stack import Layers, run_stack
from jaxseq.recurrent.weights import CellSpec, DrawOptions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentParams:
    """The cells of a stack, as `layers[layer][direction]`, forward before backward."""

    layers: tuple[tuple[CellParams, ...], ...]

    @property
    def num_directions(self) -> int:
        return len(self.layers[0])

    @property
    def out_features(self) -> int:
        return self.num_directions * self.layers[-1][0].out_features

    def zero_state(self, batch: int, dtype: DTypeLike | None = None) -> State:
        """Returns the default initial state, `[layers * directions, batch, hidden]`."""
        cells = len(self.layers) * self.num_directions
        return self.layers[0][0].zero_state(cells, batch, dtype=dtype)


def init_rnn(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    activation: Activation = "tanh",
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> RecurrentParams:
    """Draws a stack of Elman cells, from `[..., in_features]` to `[..., directions * hidden]`.

    Each cell takes the options of `init_rnn_cell`.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(RNNParams, in_features, hidden_features, options, activation=activation)
    return _draw_stack("init_rnn", spec, key, num_layers, bidirectional)


def init_lstm(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_features: int | None = None,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> RecurrentParams:
    """Draws a stack of LSTM cells, from `[..., in_features]` to `[..., directions * hidden]`.

    Each cell takes the options of `init_lstm_cell`.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(
        LSTMParams, in_features, hidden_features, options, projection_features=projection_features
    )
    return _draw_stack("init_lstm", spec, key, num_layers, bidirectional)


def init_gru(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer | None = None,
    recurrent_kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> RecurrentParams:
    """Draws a stack of GRU cells, from `[..., in_features]` to `[..., directions * hidden]`.

    Each cell takes the options of `init_gru_cell`.
    """
    options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
    spec = CellSpec(GRUParams, in_features, hidden_features, options)
    return _draw_stack("init_gru", spec, key, num_layers, bidirectional)


def apply_recurrent[SameForm: Sequences](
    params: RecurrentParams,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    initial_state: State | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[SameForm, State]:
    """Runs a stack from `init_rnn`, `init_lstm` or `init_gru`.

    Args:
        params: The weights.
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        lengths: For a padded `x`, `[batch]`. Without them every sequence is full.
        initial_state: `[layers * directions, batch, hidden]`, or an `LSTMState` of two such.
        batch_first: Whether a padded `x` has its batch axis before its time axis.
        dropout_rate: Applies to the outputs of every layer but the last.
        dropout_key: Needed if `dropout_rate` is not zero.
        dtype: The dtype of products and outputs. The state is never narrower than float32.
        implementation: How to run it; see `Implementation`.

    Returns:
        The last layer's outputs in the form of `x`, `directions * hidden` wide, and the final
        state, shaped like `initial_state`.

    Example:
        >>> params = jaxseq.init_gru(jax.random.key(0), 4, 6, num_layers=2, bidirectional=True)
        >>> y, state = jaxseq.apply_recurrent(params, jnp.ones((3, 5, 4)), [5, 0, 2])
        >>> y.shape, state.shape
        ((3, 5, 12), (4, 3, 6))
    """
    check_type("apply_recurrent", "params", params, RecurrentParams)
    cell = params.layers[0][0]
    axes = _check_cells(type(cell).__name__.removesuffix("Params"), params)
    form = as_form(axes, ("x", "lengths"), x, lengths, token="features", batch_first=batch_first)
    if initial_state is not None:
        axes.bind("layers*directions", len(params.layers) * params.num_directions, "params")
        leading = "layers*directions batch"
        initial_state = cell.as_state(axes, "initial_state", initial_state, leading)
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    return run_stack(axes.caller, params.layers, form, initial_state, noise, dtype, implementation)


def apply_cells[SameForm: Sequences](
    caller: str,
    layers: Layers,
    x: SameForm,
    lengths: Lengths | None,
    *,
    initial_state: State | None,
    batch_first: bool,
    dropout_rate: float,
    dropout_key: Array | None,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[SameForm, State]:
    """`apply_recurrent` for the modules, whose cells may be of any kinds and sizes."""
    cells = [cell for layer in layers for cell in layer]
    if not cells or any(len(layer) not in (1, 2) for layer in layers):
        sizes = list(map(len, layers))
        raise ValueError(
            f"{caller}: `layers` must hold one or two cells for each layer, got {sizes}."
        )
    kinds = {
        (type(cell), cell.hidden_features, cell.out_features)
        if isinstance(cell, CellParams)
        else None
        for cell in cells
    }
    if None not in kinds and len(kinds) == 1 and len(set(map(len, layers))) == 1:
        return apply_recurrent(
            RecurrentParams(layers),  # type: ignore[arg-type]
            x,
            lengths,
            initial_state=initial_state,
            batch_first=batch_first,
            dropout_rate=dropout_rate,
            dropout_key=dropout_key,
            dtype=dtype,
            implementation=implementation,
        )
    axes, names = Axes(caller), ("x", "lengths")
    form = as_form(axes, names, x, lengths, token="features", batch_first=batch_first)
    noise = Noise.of(caller, dropout_rate, dropout_key)
    return run_stack(caller, layers, form, initial_state, noise, dtype, implementation)


def _draw_stack[Params: CellParams](
    caller: str, spec: CellSpec[Params], key: Array, num_layers: int, bidirectional: bool
) -> RecurrentParams:
    check_sizes(caller, num_layers=num_layers)
    layers = []
    for keys in jax.random.split(key, (num_layers, 2 if bidirectional else 1)):
        cells = tuple(spec.draw(caller, key) for key in keys)
        layers.append(cells)
        spec = dataclasses.replace(spec, in_features=len(cells) * cells[0].out_features)
    return RecurrentParams(tuple(layers))


def _check_cells(caller: str, params: RecurrentParams) -> Axes:
    """Checks that the cells fit together, and returns the widths of the first."""
    first, axes = params.layers[0][0], Axes(caller)
    axes.bind("directions", params.num_directions, "params.layers[0]")
    for depth, cells in enumerate(params.layers):
        axes.bind("directions", len(cells), f"params.layers[{depth}]")
        for direction, cell in enumerate(cells):
            name = f"params.layers[{depth}][{direction}]"
            check_type(caller, name, cell, type(first))
            axes.bind("hidden", cell.hidden_features, name)
            axes.bind("output", cell.out_features, name)
    return first.axes(caller, "params")
