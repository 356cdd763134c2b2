"""`scan_sequences`: any cell on the engine."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import cast, cast_like, compute_dtype
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.packed import PackedSequence
from jaxseq.ragged.segments import poison
from jaxseq.recurrent.batches import Batches
from jaxseq.recurrent.cells import BUILT_IN_CELLS
from jaxseq.recurrent.custom import safe_implementation
from jaxseq.recurrent.engine import run_recurrence
from jaxseq.recurrent.inputs import Recurrence, State
from jaxseq.recurrent.traced import Cell, TracedCell


def scan_sequences(
    cell: Cell,
    params: PyTree,
    x: PyTree,
    initial_state: State | None = None,
    *,
    lengths: Lengths | None = None,
    reverse: bool = False,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> tuple[PyTree, State]:
    """Runs `cell` along every sequence of `x`, with work that follows the real tokens.

    Args:
        cell: A pure function `(params, state, x_t) -> (state, y_t)` that treats each row of its
            batch alone. It is called with batches of any size.
        params: A pytree of the arrays that `cell` reads.
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, ...]`. Or a pytree
            of batches in one form, with the same lengths: `x_t` is then a pytree like it.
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
    built_in, axes = cell in BUILT_IN_CELLS, Axes("scan_sequences")
    if built_in:
        check_type("scan_sequences", "params", params, BUILT_IN_CELLS[cell])
        axes, tree = params.axes("scan_sequences", "params"), jax.tree.structure(0)
        batches = Batches.of(
            axes, {"x": x}, lengths, batch_first=batch_first, token="features", kind=jnp.floating
        )
        if initial_state is not None:
            initial_state = params.as_state(axes, "initial_state", initial_state, "batch")
    else:
        leaves, tree = jax.tree.flatten_with_path(x, _is_batch)
        if not leaves:
            raise ValueError(f"scan_sequences: `x` must hold at least one batch, got {x!r}.")
        named = {f"x{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
        batches = Batches.of(axes, named, lengths, batch_first=batch_first)
        if initial_state is None:
            raise ValueError("scan_sequences: a cell of your own needs an `initial_state`.")
    for path, leaf in jax.tree.leaves_with_path(initial_state):
        axes.check(f"initial_state{jax.tree_util.keystr(path)}", leaf, "batch ...", None)
    return _scan(cell, params, batches, tree, initial_state, reverse, implementation)


def _is_batch(node: object) -> bool:
    return isinstance(node, Ragged | PackedSequence)


@compiled("cell", "tree", "reverse", "implementation")
def _scan(
    cell: Cell,
    params: PyTree,
    batches: Batches,
    tree: jax.tree_util.PyTreeDef,
    state: State,
    reverse: bool,
    implementation: Implementation,
) -> tuple[PyTree, State]:
    (leaves, segments), form = batches.open(), batches.forms[0]
    x = jax.tree.unflatten(tree, leaves)
    if cell in BUILT_IN_CELLS:
        staged = cast(params, compute_dtype(None, params, x))
        zeros = staged.zero_state(segments.lengths.shape[0])
        state = zeros if state is None else cast_like(state, zeros)
    else:
        params, state, x = vary_like((params, state, x), (params, state, batches))
        staged = TracedCell.of("scan_sequences", "cell", cell, params, state, x)
    layer = Recurrence((staged,), (state,), x, segments, (reverse,), form.even, form.max_length)
    ((ys, state),) = run_recurrence(layer, safe_implementation(layer, implementation))
    return jax.tree.map(lambda y: form.close(y, segments), ys), poison(state, segments.valid)
