"""The arithmetic of a stack of cells, which the pure functions and the modules share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import cast, cast_like, compute_dtype, index_tree, stack_trees
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import arange, poison
from jaxseq.recurrent.cells import CellParams
from jaxseq.recurrent.custom import CustomCell, safe_implementation
from jaxseq.recurrent.engine import run_recurrence
from jaxseq.recurrent.inputs import Recurrence, StagedCell, State, alike, describe
from jaxseq.recurrent.traced import TracedCell

type Layers = Sequence[Sequence[CellParams | CustomCell]]
"""Cells as `layers[layer][direction]`, forward before backward."""


@compiled("caller", "dtype", "implementation")
def run_stack[SameForm: Sequences](
    caller: str,
    layers: Layers,
    form: Form[SameForm],
    state: State | None,
    noise: Noise,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[SameForm, State]:
    """Returns the last layer's outputs, and the final states of all cells.

    States that are alike are stacked along a first axis. Otherwise they make a list.
    """
    x, segments = form.open()
    built_in = [cell for cells in layers for cell in cells if isinstance(cell, CellParams)]
    dtype = compute_dtype(dtype, built_in, x)
    given = iter(_unstack(caller, state, sum(map(len, layers))))
    batch, finals = segments.lengths.shape[0], []
    for depth, cells in enumerate(layers):
        if depth:
            x = noise.at(depth).drop_rows(x, arange(x.shape[0]))
        names = [f"layers[{depth}][{direction}]" for direction in range(len(cells))]
        prepared = [
            _prepare(Axes(caller, batch=batch), name, cell, x, next(given), dtype)
            for name, cell in zip(names, cells, strict=True)
        ]
        staged, initial = zip(*prepared, strict=True)
        reverse = (False, True)[: len(cells)]
        layer = Recurrence(staged, initial, x, segments, reverse, form.even, form.max_length)
        results = run_recurrence(layer, safe_implementation(layer, implementation))
        for name, (y, _) in zip(names, results, strict=True):
            Axes(caller).check(f"the output of {name}", y, "tokens features")
        x = jnp.concatenate([y for y, _ in results], axis=1)
        finals += [final for _, final in results]
    final = stack_trees(finals) if alike(*finals) else finals
    return form.close(x, segments), poison(final, segments.valid)


def _unstack(caller: str, state: State | None, count: int) -> list[State | None]:
    """Returns each cell's part of a stack's state."""
    if state is None:
        return [None] * count
    axes = Axes(caller, cells=count)
    if isinstance(state, list):
        axes.bind("cells", len(state), "initial_state")
        return state
    for leaf in jax.tree.leaves(state):
        axes.check("initial_state", leaf, "cells ...", None)
    return [index_tree(state, index) for index in range(count)]


def _prepare(
    axes: Axes, name: str, cell: CellParams | CustomCell, x: Array, state: State, dtype: DTypeLike
) -> tuple[StagedCell, State]:
    """Checks a cell against its input and its initial state, and returns both for the engine."""
    caller, batch = axes.caller, axes["batch"]
    if isinstance(cell, CellParams):
        axes.bind("features", x.shape[1], f"the input of {name}")
        axes.bind("features", cell.axes(caller, name)["features"], name)
        default = cell.zero_state(batch, dtype=dtype)
    else:
        default, is_random = cell.initial_state((batch, x.shape[1]))
        if is_random and state is None:
            raise ValueError(
                f"{caller}: `{name}` starts from a random state; pass `initial_state`."
            )
    if state is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, default):
        raise ValueError(
            f"{caller}: the `initial_state` of `{name}` must be like {describe(default)}, "
            f"got {describe(state)}."
        )
    state = default if state is None else cast_like(state, default)
    if isinstance(cell, CellParams):
        return cast(cell, dtype), state
    params, state, x = vary_like((cell.variables, state, x), (cell.variables, state, x))
    return TracedCell.of(caller, name, cell.pure.step, params, state, x), state
