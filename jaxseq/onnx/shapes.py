"""Rules for primitives that rearrange, slice or create arrays."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim
from jax.typing import DTypeLike

from jaxseq.onnx.graph import Graph, Lowered, Shape, Size, Tensor, is_static
from jaxseq.onnx.lowering import Equation, jax_rule, result_type, rule

_IDENTITIES = (
    "copy copy_p device_put layout_constraint name optimization_barrier pvary reshard "
    "sharding_constraint stage stop_gradient"
)


@rule(*_IDENTITIES.split(), complex_too=True)
def _(graph: Graph, equation: Equation, *inputs: Tensor, **_: object) -> Lowered:
    return inputs


@rule("reshape")
def _(graph: Graph, _: Equation, x: Tensor, new_sizes: Shape, dimensions: Any) -> Lowered:
    return graph.reshape(_transpose(graph, x, dimensions), new_sizes)


@rule("squeeze")
def _(graph: Graph, equation: Equation, x: Tensor, dimensions: Any) -> Lowered:
    return graph.reshape(x, result_type(equation).shape)


@rule("transpose")
def _(graph: Graph, _: Equation, x: Tensor, permutation: Sequence[int]) -> Lowered:
    return _transpose(graph, x, permutation)


def _transpose(graph: Graph, x: Tensor, axes: Sequence[int]) -> Any:
    return graph.op("Transpose", x, perm=[int(axis) for axis in axes]) if axes else x


@rule("broadcast_in_dim")
def _(
    graph: Graph, equation: Equation, x: Tensor, shape: Shape, broadcast_dimensions: Sequence[int]
) -> Lowered:
    return _spread(graph, x, shape, broadcast_dimensions)


def _spread(graph: Graph, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    held = dict(zip(axes, x.held, strict=True))
    added = [axis for axis in range(len(shape)) if axis not in held]
    if x.constant:
        source: Any = np.expand_dims(x.source, added)
    else:
        source = graph.op("Unsqueeze", x.source, added) if added else x.source
    return Tensor(source, tuple(shape), x.dtype, tuple(held.get(a, 1) for a in range(len(shape))))


@rule("iota")
def _(graph: Graph, _: Equation, dtype: DTypeLike, shape: Shape, dimension: int) -> Lowered:
    size = (shape[dimension],)
    steps = graph.op("Range", np.int64(0), graph.reshape(list(size), ()), np.int64(1))
    return _spread(
        graph, Tensor(graph.cast(steps, dtype), size, np.dtype(dtype), size), shape, [dimension]
    )


@rule("empty", "empty2")
def _(graph: Graph, equation: Equation, **_: object) -> Lowered:
    aval = result_type(equation)
    return _spread(graph, Tensor(np.zeros((), aval.dtype), (), aval.dtype, ()), aval.shape, [])


@rule("dim_as_value")
def _(graph: Graph, equation: Equation, dim: Size) -> Lowered:
    return graph.cast(graph.reshape([dim], ()), result_type(equation).dtype)


@rule("concatenate")
def _(graph: Graph, _: Equation, *inputs: Tensor, dimension: int) -> Lowered:
    return graph.op("Concat", *inputs, axis=dimension)


@rule("split")
def _(graph: Graph, _: Equation, x: Tensor, sizes: Shape, axis: int) -> Lowered:
    return list(graph.multi_op("Split", [x, list(sizes)], len(sizes), axis=axis))


jax_rule("stack")(lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis))
jax_rule("unstack")(lambda x, axis: [y.squeeze(axis) for y in jnp.split(x, x.shape[axis], axis)])


@rule("tile")
def _(graph: Graph, _: Equation, x: Tensor, reps: Sequence[int]) -> Lowered:
    return graph.op("Tile", x, list(reps)) if x.ndim else x


@rule("slice")
def _(
    graph: Graph, _: Equation, x: Tensor, start_indices: Shape, limit_indices: Shape, strides: Any
) -> Lowered:
    axes = list(range(x.ndim))
    steps = list(strides or [1] * x.ndim)
    return (
        graph.op("Slice", x, list(start_indices), list(limit_indices), axes, steps) if axes else x
    )


@rule("rev")
def _(graph: Graph, _: Equation, x: Tensor, dimensions: Any) -> Lowered:
    return flip(graph, x, list(dimensions)) if dimensions else x


def flip(graph: Graph, x: Any, axes: list[int]) -> Any:
    last = [-1] * len(axes)
    before_first = [np.iinfo(np.int64).min] * len(axes)
    return graph.op("Slice", x, last, before_first, axes, last)


@rule("pad")
def _(graph: Graph, equation: Equation, x: Tensor, fill: Tensor, padding_config: Any) -> Lowered:
    if x.ndim == 0:
        return x
    low, high, between = zip(*padding_config, strict=True)
    padded, shape = graph.value(x), list(x.shape)
    for axis, gap in enumerate(between):
        if gap != 0:  # Each entry becomes a row, which is padded, and the rows are joined.
            rows = graph.op("Unsqueeze", padded, [axis + 1])
            shape[axis] *= 1 + gap
            padded = graph.reshape(graph.op("Pad", rows, [0, gap], fill, [axis + 1]), tuple(shape))
    padded = graph.op("Pad", padded, [max_dim(n, 0) for n in (*low, *high)], fill)
    if all(n == 0 for n in between) and all(is_static(n) and n >= 0 for n in (*low, *high)):
        return padded
    starts = [max_dim(-n, 0) for n in low]
    return graph.op(
        "Slice", padded, starts, graph.op("Add", starts, list(result_type(equation).shape))
    )


@rule("dynamic_slice")
def _(graph: Graph, _: Equation, x: Tensor, *starts: Tensor, slice_sizes: Shape) -> Lowered:
    if x.ndim == 0:
        return x
    signed = (
        graph.op("Min", i, np.uint64(2**63 - 1)) if i.dtype == np.uint64 else i for i in starts
    )
    given = graph.op(
        "Concat", *(graph.reshape(graph.cast(i, np.int64), (1,)) for i in signed), axis=0
    )
    room = [size - taken for size, taken in zip(x.shape, slice_sizes, strict=True)]
    clamped = graph.op("Max", graph.op("Min", given, room), [0])
    return graph.op("Slice", x, clamped, graph.op("Add", clamped, list(slice_sizes)))


@jax_rule("dynamic_update_slice")
def _(x: Any, update: Any, *starts: Any) -> Any:
    moved = tuple(axis for axis in range(x.ndim) if x.shape[axis] != update.shape[axis])
    if not moved:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), moved)
    return lax.scatter(x, jnp.stack([starts[axis] for axis in moved]), update, numbers, mode="clip")
