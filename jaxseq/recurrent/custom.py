"""A user's own Flax cell in a stack, and what the engine asks of it."""

import dataclasses
from functools import partial
from typing import Protocol

import jax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from jaxseq.core.backends import Implementation
from jaxseq.core.loops import varying_axes
from jaxseq.recurrent.inputs import Recurrence, State
from jaxseq.recurrent.traced import TracedCell


class PureCell(Protocol):
    """A Flax cell as pure functions of its variables."""

    def step(self, variables: PyTree, state: State, x: Array) -> tuple[State, Array]:
        """A `Cell`."""

    def start(self, variables: PyTree, key: Array, input_shape: tuple[int, ...]) -> State:
        """Returns the default initial state for inputs `[batch, features]`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomCell:
    """A cell of a stack that is not a built-in one."""

    variables: PyTree
    pure: PureCell = dataclasses.field(metadata={"static": True})

    def initial_state(self, input_shape: tuple[int, ...]) -> tuple[State, bool]:
        """Returns the cell's own initial state, and whether it is random and so cannot be used.

        Flax's cells ask for a key even to make zeros, so the test is whether the state needs it.
        """
        key = jax.eval_shape(jax.random.key, 0)
        start = partial(self.pure.start, self.variables, input_shape=input_shape)
        traced, types = jax.make_jaxpr(start, return_shape=True)(key)
        jaxpr, (is_random,) = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
        if is_random:
            return types, True
        leaves = jax.core.eval_jaxpr(jaxpr, traced.consts)
        return jax.tree.unflatten(jax.tree.structure(types), leaves), False


def keeps_methods(cell: object, base: type) -> bool:
    """Whether a Flax cell takes its step and its initial state from `base`, unchanged."""
    names = "__call__", "initialize_carry"
    inherited = (getattr(type(cell), name, None) is getattr(base, name) for name in names)
    return all(inherited) and vars(cell).keys().isdisjoint(names)


def stateful_cell_error(caller: str, name: str, cell: object, cause: str) -> ValueError:
    """The refusal of a module that is not a pure function of its weights, state and input."""
    return ValueError(
        f"{caller}: `{name}`, a {type(cell).__name__}, {cause} during a step. A cell runs on many "
        "steps and sequences at once, so it cannot draw random numbers or update variables. Use "
        "`dropout_rate` for dropout between layers, or put the cell in deterministic mode."
    )


def safe_implementation(layer: Recurrence, wanted: Implementation) -> Implementation:
    """`wanted`, or the reference if a cell closes over tracers under `shard_map`.

    Their gradients are summed over devices at every step. In the fast back ends each device takes
    its own number of steps, so that sum would hang.
    """
    captures = any(isinstance(cell, TracedCell) and cell.captured for cell in layer.cells)
    return "reference" if captures and varying_axes(layer.x) else wanted
