"""Stacks of recurrent cells."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_sizes, check_type
from jaxseq.nn.base import Dropping, assign_weights
from jaxseq.nn.cells import BuiltInCell, GRUCell, LSTMCell, RNNCell
from jaxseq.ragged.forms import Sequences
from jaxseq.recurrent.cells import Activation, CellParams
from jaxseq.recurrent.custom import CustomCell, keeps_methods, stateful_cell_error
from jaxseq.recurrent.inputs import State
from jaxseq.recurrent.layers import RecurrentParams, apply_cells
from jaxseq.recurrent.weights import DrawOptions


class _Stack(Dropping):
    """Cells as `layers[layer][direction]`. Any `nnx.RNNCellBase` can take the place of one."""

    batch_first: bool
    dtype: DTypeLike | None
    implementation: Implementation

    def __init__(
        self,
        new_cell: Callable[[int], BuiltInCell[Any]],
        in_features: int,
        num_layers: int,
        bidirectional: bool,
    ) -> None:
        check_sizes(type(self).__name__, num_layers=num_layers)
        self.layers: nnx.List[nnx.List[nnx.RNNCellBase]] = nnx.List()
        for _ in range(num_layers):
            cells = [new_cell(in_features) for _ in range(2 if bidirectional else 1)]
            self.layers.append(nnx.List(cells))
            in_features = len(cells) * cells[0].params.out_features

    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        initial_state: State | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[SameForm, State]:
        """Returns the outputs in the form of `x`, and the final state. See `apply_recurrent`.

        `deterministic` overrides the module's mode, and `rngs` its stream of dropout keys.
        """
        layers = self._map_cells(partial(self._as_pure, deterministic=deterministic))
        drops = self._drops(deterministic)
        return apply_cells(
            type(self).__name__,
            layers,
            x,
            lengths,
            initial_state=initial_state,
            batch_first=self.batch_first,
            dropout_rate=self.dropout_rate if drops else 0.0,
            dropout_key=self._dropout_key(rngs) if drops else None,
            dtype=self.dtype,
            implementation=self.implementation,
        )

    @property
    def params(self) -> RecurrentParams:
        """The weights as plain arrays, for `apply_recurrent`. It needs built-in cells."""

        def read(name: str, cell: Any) -> CellParams:
            if not self._is_plain(cell):
                raise TypeError(
                    f"{type(self).__name__}: `{name}` is a {type(cell).__name__} with its own "
                    "step, initial state or dtype, which `RecurrentParams` cannot hold. "
                    "Use `nnx.state` and `nnx.update` for the weights."
                )
            return cell.params

        return RecurrentParams(self._map_cells(read))

    def assign(self, params: RecurrentParams) -> None:
        """Overwrites the weights with plain arrays in the tree of `params`."""
        assign_weights(self, self.params, params)

    def _map_cells[T](self, fn: Callable[[str, nnx.RNNCellBase], T]) -> tuple[tuple[T, ...], ...]:
        return tuple(
            tuple(fn(f"layers[{depth}][{way}]", cell) for way, cell in enumerate(cells))
            for depth, cells in enumerate(self.layers)
        )

    def _is_plain(self, cell: Any) -> bool:
        """Whether the weights of `cell` say all that it does. The engine runs those fastest."""
        return keeps_methods(cell, BuiltInCell) and (cell.dtype is None or cell.dtype == self.dtype)

    def _as_pure(self, name: str, cell: Any, deterministic: bool | None) -> CellParams | CustomCell:
        if self._is_plain(cell):
            return cell.params
        check_type(type(self).__name__, name, cell, nnx.RNNCellBase)
        graph, state = nnx.split(cell)
        pure = _PureCell(type(self).__name__, name, graph, deterministic)
        return CustomCell(state, pure)


@dataclasses.dataclass(frozen=True)
class _PureCell:
    """A cell as functions of its variables. Equal ones share a compiled program."""

    caller: str
    name: str
    graph: nnx.GraphDef[nnx.RNNCellBase]
    deterministic: bool | None

    def step(self, variables: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
        cell = self._merge(variables)
        before = jax.tree.leaves(nnx.state(cell))
        results = cell(state, x)
        if list(map(id, before)) != list(map(id, jax.tree.leaves(nnx.state(cell)))):
            raise stateful_cell_error(self.caller, self.name, cell, "changes its variables")
        return results

    def start(self, variables: Any, key: jax.Array, input_shape: tuple[int, ...]) -> State:
        return self._merge(variables).initialize_carry(input_shape, nnx.Rngs(key))

    def _merge(self, variables: Any) -> nnx.RNNCellBase:
        cell = nnx.merge(self.graph, variables, copy=True)
        if self.deterministic is not None:
            cell.set_attributes(deterministic=self.deterministic, raise_if_not_found=False)
        return cell


class RNN(_Stack):
    """Elman layers over tokens `[in_features]`. See `init_rnn` and `apply_recurrent`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        activation: Activation = "tanh",
        batch_first: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        implementation: Implementation = "auto",
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        new_cell = partial(
            RNNCell,
            hidden_features=hidden_features,
            activation=activation,
            rngs=rngs,
            **options._asdict(),
        )
        super().__init__(new_cell, in_features, num_layers, bidirectional)
        self._set_dropout(dropout_rate, deterministic, rngs)
        self.batch_first, self.dtype, self.implementation = batch_first, dtype, implementation


class LSTM(_Stack):
    """LSTM layers over tokens `[in_features]`. See `init_lstm` and `apply_recurrent`.

    Example:
        >>> lstm = jaxseq.nn.LSTM(4, 6, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> y, state = lstm(jaxseq.Ragged(jnp.ones((7, 4)), [5, 0, 2]))
        >>> y.values.shape, state.h.shape, lstm.layers[1][0].input_kernel.shape
        ((7, 12), (4, 3, 6), (12, 24))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        projection_features: int | None = None,
        batch_first: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        implementation: Implementation = "auto",
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        new_cell = partial(
            LSTMCell,
            hidden_features=hidden_features,
            projection_features=projection_features,
            rngs=rngs,
            **options._asdict(),
        )
        super().__init__(new_cell, in_features, num_layers, bidirectional)
        self._set_dropout(dropout_rate, deterministic, rngs)
        self.batch_first, self.dtype, self.implementation = batch_first, dtype, implementation


class GRU(_Stack):
    """GRU layers over tokens `[in_features]`. See `init_gru` and `apply_recurrent`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        batch_first: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        implementation: Implementation = "auto",
        dtype: DTypeLike | None = None,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = DrawOptions(use_bias, param_dtype, kernel_init, recurrent_kernel_init, bias_init)
        new_cell = partial(GRUCell, hidden_features=hidden_features, rngs=rngs, **options._asdict())
        super().__init__(new_cell, in_features, num_layers, bidirectional)
        self._set_dropout(dropout_rate, deterministic, rngs)
        self.batch_first, self.dtype, self.implementation = batch_first, dtype, implementation
