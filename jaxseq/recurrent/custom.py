"""Any function as a cell that the engine can run."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxseq.core.checks import Axes, is_traced
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import index_tree
from jaxseq.recurrent.inputs import Rows, State, alike, describe, peek_trees

Cell: TypeAlias = Callable[[PyTree, State, Rows], tuple[State, Rows]]
"""`(params, state, x) -> (state, y)`, where all but `params` have a leading batch axis."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomCell:
    """A layer of a stack that is not a built-in cell, such as a Flax module made pure."""

    params: PyTree
    step: Cell = dataclasses.field(metadata={"static": True})
    start: Callable[[PyTree, tuple[int, ...]], State] = dataclasses.field(metadata={"static": True})
    """Returns the default initial state, given `params` and the shape `[batch, features]`."""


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
    ) -> "TracedCell":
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
