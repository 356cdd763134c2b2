"""Rules for gathers and scatters.

JAX clamps, fills or drops an index that is out of range, where ONNX fails. So the operand becomes
rows with one spare row after them, and every index becomes the number of a row.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Shape, Size, Tensor, element_type, is_static
from jaxseq.onnx.lowering import Equation, jax_rule, node, rule, trace

_SCATTERS = {"scatter": None, "add": "add", "sub": "add", "mul": "mul", "min": "min", "max": "max"}


class _Rows(NamedTuple):
    """A gather or scatter as one on the first axis."""

    numbers: Any
    """The row of each slice, `[*batch, *window]`."""
    indexed: list[int]
    """The operand's axes that make up its rows."""
    whole: list[int]
    """Its other axes, which every slice takes in full."""
    order: list[int]
    """The axis of the gather's result, or of the updates, for each of `[*numbers, *whole]`."""

    @classmethod
    def of(cls, shape: Shape, indices: Array, sizes: Shape, numbers: Any, clamp: bool) -> _Rows:
        """`numbers` are the dimension numbers of a gather, or of a scatter in the same order."""
        window_axes, collapsed, mapped, batching, index_batching = numbers
        kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batching)]
        whole = [axis for axis in kept if axis not in mapped and sizes[axis] == shape[axis]]
        indexed = [axis for axis in range(len(shape)) if axis not in whole]
        windows = [axis for axis in kept if axis in indexed]
        batch = indices.shape[:-1]
        grid = (*batch, *(sizes[axis] for axis in windows))
        rows = jnp.zeros(grid, jnp.int32)
        inside = jnp.ones(grid, bool)
        for axis in indexed:
            rows = rows * shape[axis]
            if axis in mapped:
                start = _as_int32(indices[..., mapped.index(axis)])
                start = start.reshape((*batch, *[1] * len(windows)))
                clamped = jnp.maximum(jnp.minimum(start, shape[axis] - sizes[axis]), 0)
                rows, inside = rows + clamped, inside & (clamped == start)
                inside &= jnp.asarray(shape[axis]) > 0
            if axis in batching:
                rows += lax.broadcasted_iota(jnp.int32, grid, index_batching[batching.index(axis)])
            if axis in windows:
                rows += lax.broadcasted_iota(jnp.int32, grid, len(batch) + windows.index(axis))
        spare = math.prod(shape[axis] for axis in indexed)
        rows = jnp.minimum(rows, spare) if clamp else jnp.where(inside, rows, spare)
        order = [axis for axis in range(len(batch) + len(kept)) if axis not in window_axes]
        order += [window_axes[kept.index(axis)] for axis in (*windows, *whole)]
        return cls(rows, indexed, whole, order)

    def flatten(self, x: Array, spare: Size) -> Array:
        """`x` as rows, with a last one of `spare` unless that is `None`."""
        token = [x.shape[axis] for axis in self.whole]
        count = math.prod(x.shape[axis] for axis in self.indexed)
        x = x.transpose((*self.indexed, *self.whole)).reshape(count, *token)
        return x if spare is None else jnp.concatenate([x, jnp.full((1, *token), spare, x.dtype)])


def _as_int32(indices: Array) -> Array:
    """An index that int32 cannot hold stays out of range, and does not wrap around."""
    if not np.can_cast(indices.dtype, np.int32):
        low = max(jnp.iinfo(indices.dtype).min, -1)
        indices = jnp.clip(indices, low, np.iinfo(np.int32).max)
    return indices.astype(jnp.int32)


@jax_rule("gather")
def _(
    x: Array,
    indices: Array,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> Array:
    if mode == lax.GatherScatterMode.ONE_HOT:
        raise ExportError("jaxseq has no ONNX rule for the mode `one_hot`")
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    rows = _Rows.of(x.shape, indices, slice_sizes, dimension_numbers, clamp=not fills)
    may_be_empty = not is_static([x.shape[axis] for axis in rows.indexed])
    flat = rows.flatten(x, fill_value if fills else 0 if may_be_empty else None)
    like = jax.ShapeDtypeStruct((*rows.numbers.shape, *flat.shape[1:]), x.dtype)
    return node("Gather", [flat, rows.numbers], like, axis=0).transpose(np.argsort(rows.order))


@rule("scatter", *(f"scatter{dash}{name}" for name in _SCATTERS for dash in "-_"))
def _(
    graph: Graph,
    equation: Equation,
    *inputs: Tensor,
    dimension_numbers: Any,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    update_consts: Any,
) -> Lowered:
    name = equation.primitive.name.removeprefix("scatter")[1:] or "scatter"
    if name == "scatter" and update_jaxpr is not None:
        raise ExportError("ONNX cannot scatter with a function of your own")
    scatter = partial(
        _scatter, dimension_numbers, mode == lax.GatherScatterMode.CLIP, _SCATTERS[name]
    )
    return trace(graph, lambda x, i, y: scatter(x, i, -y if name == "sub" else y), inputs)


def _scatter(
    numbers: Any, clamp: bool, reduction: Any, x: Array, indices: Array, updates: Array
) -> Array:
    window_axes, inserted, _, batching, _ = numbers
    window = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted, *batching) else next(window) for axis in range(x.ndim)]
    rows = _Rows.of(x.shape, indices, tuple(sizes), numbers, clamp)
    flat = rows.flatten(x, 0)
    updates = updates.transpose(rows.order).reshape(rows.numbers.size, *flat.shape[1:])
    targets = rows.numbers.reshape(rows.numbers.size, *[1] * len(rows.whole))
    if reduction is None:
        flat = node("ScatterND", [flat, _int64(targets.reshape(targets.size, 1)), updates], flat)
    else:  # ScatterND would race where two updates go to the same row.
        flat = _combine(flat, jnp.broadcast_to(targets, updates.shape), updates, reduction)
    axes = [*rows.indexed, *rows.whole]
    return flat[:-1].reshape([x.shape[axis] for axis in axes]).transpose(np.argsort(axes))


def _combine(x: Array, targets: Array, updates: Array, reduction: str) -> Array:
    def scatter(x: Array, updates: Array, reduction: str) -> Array:
        return node("ScatterElements", (x, targets, updates), x, axis=0, reduction=reduction)

    result = scatter(x, updates, reduction)
    if reduction not in ("max", "min") or not jnp.issubdtype(x.dtype, jnp.floating):
        return result

    def restore_nans() -> Array:
        """ONNX Runtime lets a later update overwrite NaN."""
        nans = scatter(jnp.isnan(x).astype(jnp.int32), jnp.isnan(updates).astype(jnp.int32), "max")
        return jnp.where(nans > 0, jnp.nan, result)

    # A sum is NaN if any entry is, and far cheaper than a second scatter.
    total = jax.ShapeDtypeStruct((), x.dtype)
    suspect = jnp.isnan(sum(node("ReduceSum", [y], total, keepdims=0) for y in (x, updates)))
    return lax.cond(suspect, restore_nans, lambda: result)


def _int64(x: Array) -> Array:
    """JAX goes on thinking of it as int32."""
    return node("Cast", [x], x, to=int(element_type(np.int64)))
