"""Stacks of recurrent cells."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen
from jax.nn.initializers import Initializer

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_sizes, check_type
from jaxseq.linen.base import width
from jaxseq.linen.cells import BuiltInCell, GRUCell, LSTMCell, RNNCell, WithCellOptions
from jaxseq.ragged.forms import Sequences
from jaxseq.recurrent.cells import Activation, CellParams
from jaxseq.recurrent.custom import CustomCell, keeps_methods, stateful_cell_error
from jaxseq.recurrent.inputs import State
from jaxseq.recurrent.layers import apply_cells


class _WithStackOptions(WithCellOptions, kw_only=True):
    batch_first: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    implementation: Implementation = "auto"
    make_cell: Callable[[int, int], linen.RNNCellBase | None] | None = None
    """Given a layer and a direction, returns a cell to use there, or `None` for the built-in."""


class _Stack(_WithStackOptions):
    """Cells as `layers[layer][direction]`, whose variables have names like `layers_0_1`."""

    hidden_features: int
    num_layers: int = 1
    bidirectional: bool = False
    recurrent_kernel_init: Initializer | None = None

    def setup(self) -> None:
        check_sizes(type(self).__name__, num_layers=self.num_layers)
        make_cell = self.make_cell or (lambda depth, way: None)
        ways = range(2 if self.bidirectional else 1)
        self.layers = [
            [make_cell(depth, way) or self._built_in_cell() for way in ways]
            for depth in range(self.num_layers)
        ]

    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        initial_state: State | None = None,
        deterministic: bool | None = None,
    ) -> tuple[SameForm, State]:
        """Returns the outputs in the form of `x`, and the final state. See `apply_recurrent`.

        With dropout, give `deterministic` here or to the module.
        """
        mode = self.deterministic if deterministic is None else deterministic
        layers, features = [], width(x)
        for depth, cells in enumerate(self.layers):
            named = ((f"layers[{depth}][{way}]", cell) for way, cell in enumerate(cells))
            pure, widths = zip(*(self._as_pure(*x, features, mode) for x in named), strict=True)
            layers.append(pure)
            features = sum(widths)
        drops = self.dropout_rate and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        return apply_cells(
            type(self).__name__,
            tuple(layers),
            x,
            lengths,
            initial_state=initial_state,
            batch_first=self.batch_first,
            dropout_rate=self.dropout_rate if drops else 0.0,
            dropout_key=self.make_rng("dropout") if drops else None,
            dtype=self.dtype,
            implementation=self.implementation,
        )

    @linen.nowrap
    def _built_in_cell(self) -> BuiltInCell:
        raise NotImplementedError

    @linen.nowrap
    def _cell_options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, **self._draw_options()._asdict()}

    @linen.nowrap
    def _as_pure(
        self, name: str, cell: Any, features: int, deterministic: bool | None
    ) -> tuple[CellParams | CustomCell, int]:
        """Returns `cell` as the engine takes it, and the width of its output."""
        if keeps_methods(cell, BuiltInCell) and (cell.dtype is None or cell.dtype == self.dtype):
            params = cell.params_for(features)
            return params, params.out_features
        check_type(type(self).__name__, name, cell, linen.RNNCellBase)
        module = cell.clone(parent=None, name=None, _deep_clone=True, _reset_names=True)
        if deterministic is not None and hasattr(module, "deterministic"):
            module = module.clone(deterministic=deterministic)
        pure = _PureCell(type(self).__name__, name, module)
        if self.is_initializing() and not cell.variables.get("params"):
            for collection, variables in pure.init(cell.make_rng("params"), features).items():
                for key, value in variables.items():
                    cell.put_variable(collection, key, value)

        def first_output(variables: Any) -> jax.Array:
            state = pure.start(variables, jax.random.key(0), (1, features))
            return pure.step(variables, state, jnp.zeros((1, features)))[1]

        return CustomCell(cell.variables, pure), width(jax.eval_shape(first_output, cell.variables))


@dataclasses.dataclass(frozen=True)
class _PureCell:
    """A cell as functions of its variables. Equal ones share a compiled program."""

    caller: str
    name: str
    module: linen.RNNCellBase

    def init(self, key: jax.Array, features: int) -> Any:
        """Draws the variables, by taking one step."""

        def first_step(cell: linen.RNNCellBase) -> None:
            cell(cell.initialize_carry(key, (1, features)), jnp.zeros((1, features)))

        return self.module.init(key, method=first_step)

    def step(self, variables: Any, state: State, x: jax.Array) -> Any:
        try:
            return self.module.apply(variables, state, x)
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            cause = "asks for a random key or changes its variables"
            raise stateful_cell_error(self.caller, self.name, self.module, cause) from error

    def start(self, variables: Any, key: jax.Array, input_shape: tuple[int, ...]) -> State:
        return self.module.apply(variables, key, input_shape, method="initialize_carry")


class RNN(_Stack):
    """Elman layers, from tokens `[features]` to `[directions * hidden_features]`."""

    activation: Activation = "tanh"

    @linen.nowrap
    def _built_in_cell(self) -> RNNCell:
        return RNNCell(self.hidden_features, activation=self.activation, **self._cell_options())


class LSTM(_Stack):
    """LSTM layers, from tokens `[features]` to `[directions * hidden_features]`.

    Example:
        >>> lstm, x = jaxseq.linen.LSTM(6, num_layers=2), jnp.ones((3, 5, 4))
        >>> y, state = lstm.apply(lstm.init(jax.random.key(0), x), x, [5, 0, 2])
        >>> y.shape, state.h.shape
        ((3, 5, 6), (2, 3, 6))
    """

    projection_features: int | None = None

    @linen.nowrap
    def _built_in_cell(self) -> LSTMCell:
        return LSTMCell(
            self.hidden_features,
            projection_features=self.projection_features,
            **self._cell_options(),
        )


class GRU(_Stack):
    """GRU layers, from tokens `[features]` to `[directions * hidden_features]`."""

    @linen.nowrap
    def _built_in_cell(self) -> GRUCell:
        return GRUCell(self.hidden_features, **self._cell_options())
