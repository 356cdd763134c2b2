"""`scan_sequences`: any cell on the engine."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_type, is_traced
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import vary_like, varying_axes
from jaxseq.core.numerics import cast, compute_dtype, index_tree
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import poison
from jaxseq.recurrent.cells import BUILT_IN_CELLS
from jaxseq.recurrent.engine import Layer, Recurrence
from jaxseq.recurrent.sweep import peek_trees

Cell: TypeAlias = Callable[[Any, Any, Array], tuple[Any, Any]]
"""`(params, state, x) -> (state, y)`, where all but `params` have a leading batch axis."""


def scan_sequences(
    cell: Cell,
    params: Any,
    x: Sequences,
    initial_state: Any = None,
    *,
    lengths: Lengths | None = None,
    reverse: bool = False,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> tuple[Any, Any]:
    """Runs `cell` along every sequence of `x`, with work that follows the real tokens.

    Args:
        cell: A pure function `(params, state, x_t) -> (state, y_t)` that treats each row of its
            batch alone. It is called with batches of any size.
        params: A pytree of the arrays that `cell` reads.
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, ...]`.
        initial_state: A pytree of arrays `[batch, ...]`. Built-in cells default to zeros.
        lengths: For a padded `x`, `[batch]`.
        reverse: Whether to run each sequence from its own last token to its first.
        batch_first: Whether a padded `x` has its batch axis before its time axis.
        implementation: How to run it; see `Implementation`.

    Returns:
        The outputs in the form of `x`, and each sequence's final state `[batch, ...]`.

    Example:
        >>> def running_sum(scale, total, x):
        ...     return total + scale * x, total + scale * x
        >>> x = jaxseq.Ragged.from_list([[1.0, 2.0], [], [5.0]])
        >>> y, totals = jaxseq.scan_sequences(running_sum, 2.0, x, jnp.zeros(3))
        >>> y.values.tolist(), totals.tolist()
        ([2.0, 6.0, 10.0], [6.0, 0.0, 10.0])
    """
    names, built_in = ("x", "lengths"), cell in BUILT_IN_CELLS
    if built_in:
        check_type("scan_sequences", "params", params, BUILT_IN_CELLS[cell])
    axes = params.axes("scan_sequences", "params") if built_in else Axes("scan_sequences")
    token, kind = ("features", jnp.floating) if built_in else ("...", None)
    form = as_form(axes, names, x, lengths, token=token, batch_first=batch_first, kind=kind)
    if built_in:
        dtype = compute_dtype(None, params, form.dtype)
        if initial_state is not None:
            initial_state = params.as_state(axes, "initial_state", initial_state, "batch", dtype)
    elif initial_state is None:
        raise ValueError("scan_sequences: a cell of your own needs an `initial_state`.")
    for path, leaf in jax.tree.leaves_with_path(initial_state):
        axes.check(f"initial_state{jax.tree_util.keystr(path)}", leaf, "batch ...", None)
    return _scan(cell, params, form, initial_state, reverse, implementation)


@compiled("cell", "reverse", "implementation")
def _scan(
    cell: Cell, params: Any, form: Form, state: Any, reverse: bool, implementation: Implementation
) -> tuple[Any, Any]:
    x, segments = form.open()
    if cell in BUILT_IN_CELLS:
        staged = cast(params, compute_dtype(None, params, x))
        state = staged.zero_state(segments.lengths.shape[0]) if state is None else state
    else:
        params, state, x = vary_like((params, state, x), (params, state, form))
        staged = _CustomCell.of(cell, params, state, x)
        if staged.captured and varying_axes(x):  # Their sum over devices cannot be in our loops.
            implementation = "reference"
    layer = Layer((staged,), (state,), x, segments)
    ((ys, state),) = Recurrence((reverse,), form.even, form.max_length)(layer, implementation)
    return jax.tree.map(lambda y: form.close(y, segments), ys), poison(state, segments.valid)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _CustomCell:
    """A user's cell as a `StagedCell`, with the tracers that it closes over made arguments."""

    params: Any
    captured: dict[int, Array]
    step_one_row: Callable[..., Any] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, cell: Cell, params: Any, state: Any, x: Array) -> "_CustomCell":
        row = vary_like(peek_trees((state, x), jnp.zeros(1, jnp.int32)), x)
        traced, results = jax.make_jaxpr(cell, return_shape=True)(params, *row)
        _check_results(row[0], results)
        jaxpr, tree = traced.jaxpr, jax.tree.structure(results)
        captured = {i: const for i, const in enumerate(traced.consts) if is_traced(const)}
        fixed = [None if i in captured else const for i, const in enumerate(traced.consts)]

        def step_one_row(params: Any, captured: dict[int, Array], *inputs: Any) -> Any:
            consts = [captured.get(i, const) for i, const in enumerate(fixed)]
            leaves = jax.tree.leaves((params, index_tree(inputs, None)))
            return index_tree(
                jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, consts, *leaves)), 0
            )

        return cls(params, captured, step_one_row)

    def project(self, x: Array) -> Array:
        return x

    def mix(self, state: Any, projected: Array) -> Array:
        return projected

    def activate(self, state: Any, gates: Array) -> tuple[Any, Any]:
        step = partial(self.step_one_row, self.params, self.captured)
        return tuple(jax.vmap(step)(state, gates))


def _check_results(state: Any, results: Any) -> None:
    def describe(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)

    if not isinstance(results, tuple) or len(results) != 2:
        raise TypeError(f"scan_sequences: `cell` must return (state, y), got {describe(results)}.")
    if jax.tree.flatten(describe(results[0])) != jax.tree.flatten(describe(state)):
        raise ValueError(
            f"scan_sequences: `cell` must return a state like the one it got, {describe(state)} "
            f"for a batch of one, but returned {describe(results[0])}."
        )
    for y in jax.tree.leaves(results[1]):
        Axes("scan_sequences", batch=1).check("the cell's output", y, "batch ...", None)
