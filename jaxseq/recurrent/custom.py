"""Any function as a cell that the engine can run."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, is_traced
from jaxseq.core.loops import vary_like, varying_axes
from jaxseq.core.numerics import index_tree
from jaxseq.recurrent.inputs import Recurrence, Rows, State, alike, describe, peek_trees

type Cell = Callable[[PyTree, State, Rows], tuple[State, Rows]]
"""`(params, state, x) -> (state, y)`, where all but `params` have a leading batch axis."""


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedCell:
    """A `Cell` as a `StagedCell`. It is traced for one row, so it cannot mix sequences."""

    params: PyTree
    captured: dict[int, Array]
    """The tracers that the cell closes over, which get gradients as `params` do."""
    step_one_row: Callable[..., tuple[State, Rows]] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, caller: str, name: str, cell: Cell, params: PyTree, state: State, x: Rows
    ) -> TracedCell:
        row = vary_like(peek_trees((state, x), jnp.zeros(1, jnp.int32)), x)
        traced, results = jax.make_jaxpr(cell, return_shape=True)(params, *row)
        _check_results(caller, name, row[0], results)
        jaxpr, tree = traced.jaxpr, jax.tree.structure(results)
        captured = {i: const for i, const in enumerate(traced.consts) if is_traced(const)}
        fixed = [None if i in captured else const for i, const in enumerate(traced.consts)]

        def step_one_row(params: PyTree, captured: dict[int, Array], *inputs: Rows) -> Any:
            consts = [captured.get(i, const) for i, const in enumerate(fixed)]
            leaves = jax.tree.leaves((params, index_tree(inputs, None)))
            return index_tree(
                jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, consts, *leaves)), 0
            )

        return cls(params, captured, step_one_row)

    def project(self, x: Rows) -> Rows:
        return x

    def mix(self, state: State, projected: Rows) -> Rows:
        return projected

    def activate(self, state: State, gates: Rows) -> tuple[State, Rows]:
        return jax.vmap(partial(self.step_one_row, self.params, self.captured))(state, gates)


def safe_implementation(layer: Recurrence, wanted: Implementation) -> Implementation:
    """`wanted`, or the reference if a cell closes over tracers under `shard_map`.

    Their gradients are summed over devices at every step. In the fast back ends each device takes
    its own number of steps, so that sum would hang.
    """
    captures = any(isinstance(cell, TracedCell) and cell.captured for cell in layer.cells)
    return "reference" if captures and varying_axes(layer.x) else wanted


def _check_results(caller: str, name: str, state: State, results: PyTree) -> None:
    if not isinstance(results, tuple) or len(results) != 2:
        raise TypeError(f"{caller}: `{name}` must return (state, y), got {describe(results)}.")
    if not alike(results[0], state):
        raise ValueError(
            f"{caller}: `{name}` must return a state like the one it got, {describe(state)} "
            f"for a batch of one, but returned {describe(results[0])}."
        )
    for y in jax.tree.leaves(results[1]):
        Axes(caller, batch=1).check("the cell's output", y, "batch ...", None)
