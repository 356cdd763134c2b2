"""Rules for primitives that rearrange, slice or create arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseq.onnx.graph import ExportError, Graph, Tensor
from jaxseq.onnx.lowering import jax_rule, rule


@rule("copy", "copy_p", "device_put", "name", "optimization_barrier", "pvary")
@rule("reshard", "sharding_constraint", "stop_gradient")
def _(graph: Graph, equation: Any, *inputs: Tensor, **_: Any) -> Any:
    return inputs


@rule("reshape", "squeeze")
def _(graph: Graph, equation: Any, x: Tensor, dimensions: Any, **_: Any) -> Any:
    if equation.primitive.name == "reshape" and dimensions is not None:
        return graph.reshape(
            graph.op("Transpose", x, perm=list(dimensions)), equation.outvars[0].aval.shape
        )
    return graph.reshape(x, equation.outvars[0].aval.shape)


@rule("transpose")
def _(graph: Graph, _: Any, x: Tensor, permutation: Any) -> Any:
    return graph.op("Transpose", x, perm=[int(axis) for axis in permutation])


@rule("broadcast_in_dim")
def _(
    graph: Graph, equation: Any, x: Tensor, shape: Any, broadcast_dimensions: Any, **_: Any
) -> Any:
    return _spread(graph, x, shape, broadcast_dimensions)


def _spread(graph: Graph, x: Tensor, shape: Any, axes: Any) -> Tensor:
    held = dict(zip(axes, x.held, strict=True))
    added = [axis for axis in range(len(shape)) if axis not in held]
    if isinstance(x.source, np.ndarray):
        source: Any = np.expand_dims(x.source, added)
    else:
        source = graph.op("Unsqueeze", x.source, added) if added else x.source
    return Tensor(source, tuple(shape), x.dtype, tuple(held.get(a, 1) for a in range(len(shape))))


@rule("iota")
def _(graph: Graph, _: Any, dtype: Any, shape: Any, dimension: int, **__: Any) -> Any:
    size = (shape[dimension],)
    steps = graph.op("Range", np.int64(0), graph.reshape(list(size), ()), np.int64(1))
    return _spread(graph, Tensor(graph.cast(steps, dtype), size, dtype, size), shape, [dimension])


@rule("empty", "empty2")
def _(graph: Graph, equation: Any, **_: Any) -> Any:
    aval = equation.outvars[0].aval
    return _spread(graph, Tensor(np.zeros((), aval.dtype), (), aval.dtype, ()), aval.shape, [])


@rule("dim_as_value")
def _(graph: Graph, equation: Any, dim: Any) -> Any:
    return graph.cast(graph.reshape([dim], ()), equation.outvars[0].aval.dtype)


@rule("concatenate")
def _(graph: Graph, _: Any, *inputs: Tensor, dimension: int) -> Any:
    return graph.op("Concat", *inputs, axis=dimension)


@rule("split")
def _(graph: Graph, _: Any, x: Tensor, sizes: Any, axis: int) -> Any:
    return list(graph.multi_op("Split", [x, list(sizes)], len(sizes), axis=axis))


jax_rule("stack")(lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis))
jax_rule("unstack")(lambda x, axis: [y.squeeze(axis) for y in jnp.split(x, x.shape[axis], axis)])


@rule("tile")
def _(graph: Graph, _: Any, x: Tensor, reps: Any) -> Any:
    return graph.op("Tile", x, list(reps))


@rule("slice")
def _(graph: Graph, _: Any, x: Tensor, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    axes = list(range(x.ndim))
    steps = list(strides or [1] * x.ndim)
    return graph.op("Slice", x, list(start_indices), list(limit_indices), axes, steps)


@rule("rev")
def _(graph: Graph, _: Any, x: Tensor, dimensions: Any) -> Any:
    return flip(graph, x, list(dimensions)) if dimensions else x


def flip(graph: Graph, x: Any, axes: list[int]) -> Any:
    last = [-1] * len(axes)
    before_first = [np.iinfo(np.int64).min] * len(axes)
    return graph.op("Slice", x, last, before_first, axes, last)


@rule("pad")
def _(graph: Graph, _: Any, x: Tensor, fill: Tensor, padding_config: Any) -> Any:
    low, high, between = zip(*padding_config, strict=True)
    if any(n != 0 for n in between):
        raise ExportError("ONNX cannot pad between the entries of an axis")
    return graph.op("Pad", x, [*low, *high], fill)


@rule("dynamic_slice")
def _(graph: Graph, _: Any, x: Tensor, *starts: Tensor, slice_sizes: Any) -> Any:
    if x.ndim == 0:
        return x
    given = graph.op(
        "Concat", *(graph.reshape(graph.cast(i, np.int64), (1,)) for i in starts), axis=0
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
