"""Stacked and bidirectional RNN, LSTM and GRU layers."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import cast, compute_dtype, index_tree, stack_trees
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import arange, poison
from jaxseq.recurrent.cells import Activation, CellParams
from jaxseq.recurrent.engine import run_recurrence
from jaxseq.recurrent.init import CellOptions, init_gru_cell, init_lstm_cell, init_rnn_cell
from jaxseq.recurrent.inputs import Recurrence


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

    def zero_state(self, batch: int, dtype: DTypeLike | None = None) -> Any:
        """Returns the default initial state, `[layers * directions, batch, hidden]`."""
        cells = len(self.layers) * self.num_directions
        return self.layers[0][0].zero_state(cells, batch, dtype=dtype)


class StackOptions(CellOptions, total=False):
    """Options of every stack: `num_layers` (1), `bidirectional` (False) and `CellOptions`."""

    num_layers: int
    bidirectional: bool


def init_rnn(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    activation: Activation = "tanh",
    **options: Unpack[StackOptions],
) -> RecurrentParams:
    """Draws a stack of Elman cells, from `[..., in_features]` to `[..., directions * hidden]`."""
    init = partial(init_rnn_cell, activation=activation)
    return _init_stack(init, key, in_features, hidden_features, **options)


def init_lstm(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    projection_features: int | None = None,
    **options: Unpack[StackOptions],
) -> RecurrentParams:
    """Draws a stack of LSTM cells, from `[..., in_features]` to `[..., directions * hidden]`."""
    init = partial(init_lstm_cell, projection_features=projection_features)
    return _init_stack(init, key, in_features, hidden_features, **options)


def init_gru(
    key: Array, in_features: int, hidden_features: int, **options: Unpack[StackOptions]
) -> RecurrentParams:
    """Draws a stack of GRU cells, from `[..., in_features]` to `[..., directions * hidden]`."""
    return _init_stack(init_gru_cell, key, in_features, hidden_features, **options)


def apply_recurrent(
    params: RecurrentParams,
    x: Sequences,
    lengths: Lengths | None = None,
    *,
    initial_state: Any = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[Sequences, Any]:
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
    axes = cell.axes(type(cell).__name__.removesuffix("Params"), "params")
    form = as_form(axes, ("x", "lengths"), x, lengths, token="features", batch_first=batch_first)
    dtype = compute_dtype(dtype, params, form.dtype)
    if initial_state is not None:
        axes.bind("layers*directions", len(params.layers) * params.num_directions, "params")
        leading = "layers*directions batch"
        initial_state = cell.as_state(axes, "initial_state", initial_state, leading, dtype)
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    return _apply(params, form, initial_state, noise, dtype, implementation)


@compiled("dtype", "implementation")
def _apply(
    params: RecurrentParams,
    form: Form,
    state: Any,
    noise: Noise,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[Sequences, Any]:
    x, segments = form.open()
    params, directions = cast(params, dtype), params.num_directions
    state = params.zero_state(segments.lengths.shape[0]) if state is None else state
    reverse = (False, True)[:directions]
    finals = []
    for depth, cells in enumerate(params.layers):
        if depth:
            x = noise.at(depth).drop_rows(x, arange(x.shape[0]))
        _check_layer(params, depth, x)
        initial = tuple(index_tree(state, depth * directions + d) for d in range(directions))
        layer = Recurrence(cells, initial, x, segments, reverse, form.even, form.max_length)
        results = run_recurrence(layer, implementation)
        x = jnp.concatenate([y for y, _ in results], axis=1)
        finals += [final for _, final in results]
    return form.close(x, segments), poison(stack_trees(finals), segments.valid)


def _check_layer(params: RecurrentParams, depth: int, x: Array) -> None:
    first = params.layers[0][0]
    axes = Axes("apply_recurrent", features=x.shape[1], hidden=first.hidden_features)
    axes.bind("directions", params.num_directions, "params.layers[0]")
    axes.bind("directions", len(params.layers[depth]), f"params.layers[{depth}]")
    for direction, cell in enumerate(params.layers[depth]):
        name = f"params.layers[{depth}][{direction}]"
        check_type(axes.caller, name, cell, type(first))
        widths = cell.axes(axes.caller, name)
        for axis in ("features", "hidden"):
            axes.bind(axis, widths[axis], name)


def _init_stack(
    init_cell: Callable[..., CellParams],
    key: Array,
    in_features: int,
    hidden_features: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    **options: Any,
) -> RecurrentParams:
    check_sizes("a recurrent stack", num_layers=num_layers)
    layers = []
    for keys in jax.random.split(key, (num_layers, 2 if bidirectional else 1)):
        cells = tuple(init_cell(key, in_features, hidden_features, **options) for key in keys)
        layers.append(cells)
        in_features = len(cells) * cells[0].out_features
    return RecurrentParams(tuple(layers))
