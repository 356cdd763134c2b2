"""Runs a token-wise function on the rows that hold a token, and refuses any other function."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxseq.core.backends import Implementation, exporter
from jaxseq.core.checks import is_traced
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import known
from jaxseq.ragged.segments import arange, poison
from jaxseq.ragged.tokenwise import chunks
from jaxseq.ragged.tokenwise.graph import Graph, MixesRowsError, Rows
from jaxseq.ragged.tokenwise.program import FixedSizeError, compile_graph
from jaxseq.ragged.tokenwise.recording import record

_FEW_ROWS = 12
"""A product of up to this many rows takes little more time than reading its weights."""


def map_rows[T](
    fn: Callable[..., T],
    rows: Sequence[Array],
    total: Int[Array, ""] | int,
    valid: Bool[Array, ""] | None = None,
    *,
    caller: str = "Ragged.map",
    implementation: Implementation = "auto",
) -> T:
    """Returns the pytree `fn(*rows)`, with zeros in all but the first `total` rows.

    If `valid` is given and false, the results are NaN.
    """
    capacity = rows[0].shape[0]
    staged = is_traced(jax.lax.neg(0))  # Under jit even this is not computed yet.
    try:
        if not (staged or is_traced(total)) and (size := _snug_size(fn, int(total), capacity)):
            # An error may come from a closure over an array with an entry for each row.
            with contextlib.suppress(TypeError, ValueError):
                results, _ = _call(caller, fn, _fill(rows, total, size))
                return _clear(results, total, valid, capacity)
        results, traced = _call(caller, fn, _fill(rows, total, capacity))
    except MixesRowsError as error:
        error.args = (f"{caller}: {error}",)
        raise
    if staged and _may_chunk(rows, total):
        # The compiler drops the call on the whole buffer, whose results then go unused.
        with contextlib.suppress(FixedSizeError):
            program, weights, xs = compile_graph(*traced)
            originals = {id(node.value): x for node, x in zip(traced[2], rows, strict=True)}
            xs = [originals.get(id(x), x) for x in xs]
            tokens = chunks.Tokens(program, weights, xs, jnp.asarray(total), valid)
            if capacity > chunks.SMALL_CHUNK or tokens.heavy:
                leaves = _in_chunks(tokens, implementation)
                return jax.tree.unflatten(jax.tree.structure(results), leaves)
    return _clear(results, total, valid, capacity)


def _call[T](caller: str, fn: Callable[..., T], rows: Sequence[Array]) -> tuple[T, Any]:
    """Returns `fn(*rows)`, and the arguments of `compile_graph`."""
    graph = Graph(rows[0].shape[0])
    # With one row or none there is nothing to mix, and its axis cannot be told from others.
    followed = known(graph.rows, 2) > 1
    results, inputs, outputs = record(graph, fn, rows) if followed else (fn(*rows), [], [])
    for y in jax.tree.leaves(results):
        if jnp.shape(y)[:1] != (graph.rows,):
            raise ValueError(
                f"{caller}: each result must be [rows={graph.rows}, ...], got {jnp.shape(y)}."
            )
    for node in outputs:
        if node.rows not in (None, Rows()):
            raise MixesRowsError("the function must keep the rows on the first axis.")
        graph.check_shared(node, Rows())
    if not is_traced(rows, results) and any(
        node.rows is None and node.step is None for node in outputs
    ):
        _check_by_trial(fn, rows, results)
    return results, (graph, outputs, inputs)


def _check_by_trial(fn: Callable[..., Any], rows: Sequence[Array], results: Any) -> None:
    """NumPy code leaves no graph, so it must give every other row the same result again."""
    try:
        again = fn(*(x[1::2] for x in rows))
    except TypeError, ValueError, IndexError:  # It closes over an array with an entry per row.
        return
    for y, part in zip(*map(jax.tree.leaves, (results, again)), strict=True):
        expected = np.asarray(y[1::2], np.complex128)
        if part.shape == expected.shape and not np.allclose(part, expected, 1e-2, 1e-4, True):
            raise MixesRowsError(
                "the function must treat each row alone, but its result for a row changes with "
                "the other rows. Use a sequence operation such as `sequence_pool` instead."
            )


def _may_chunk(rows: Sequence[Array], total: Array | int) -> bool:
    """An export sizes its buffers to the data, and Explicit mesh axes forbid slicing rows."""
    explicit = any(jax.typeof(x).sharding.mesh.explicit_axes for x in rows)
    # A small buffer gains only by skipping spare rows, and one with a static total is likely full.
    large = known(rows[0].shape[0], 0) > (_FEW_ROWS if is_traced(total) else chunks.SMALL_CHUNK)
    return large and not explicit and exporter.value is None


def _snug_size(fn: Callable[..., Any], total: int, capacity: int) -> int | None:
    """A much smaller buffer for an eager call, if one will do. There are two sizes an octave."""
    step = 1 << max(total, chunks.SMALL_CHUNK).bit_length() - 2
    size = max(-(-total // step) * step, chunks.SMALL_CHUNK)
    return size if 3 * size <= 2 * capacity and _may_try_fewer_rows(fn, capacity) else None


def _may_try_fewer_rows(fn: Callable[..., Any], capacity: int) -> bool:
    # Inside a Linen method, a failed try would use up the name of any module that it creates.
    linen = sys.modules.get("flax.linen.module")
    if linen is not None and linen._context.module_stack[-1] is not None:
        return False
    if not inspect.isfunction(fn):
        return True
    with contextlib.suppress(ValueError):  # A variable that is not yet set.
        found = inspect.getclosurevars(fn)
        leaves = jax.tree.leaves([*found.nonlocals.values(), *found.globals.values()])
        return not any(
            isinstance(x, jax.Array | np.ndarray) and x.shape[:1] == (capacity,) for x in leaves
        )
    return False


@compiled("size")
def _fill(rows: Sequence[Array], total: Array | int, size: int) -> list[Array]:
    return chunks.fill_spare_rows(arange(size) < total, [x[:size] for x in rows])


@compiled("size")
def _clear[T](results: T, total: Array | int, valid: Array | None, size: int) -> T:
    def extend(y: Array) -> Array:
        y = chunks.clear_spare_rows(arange(y.shape[0]) < total, y)
        missing = size - y.shape[0]
        return y if missing == 0 else jnp.pad(y, [(0, missing)] + [(0, 0)] * (y.ndim - 1))

    results = jax.tree.map(extend, results)
    return results if valid is None else poison(results, valid)


@compiled("implementation")
def _in_chunks(tokens: chunks.Tokens, implementation: Implementation) -> list[Array]:
    return chunks.run_tokens(tokens, implementation)
