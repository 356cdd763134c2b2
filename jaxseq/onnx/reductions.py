"""Rules for reductions, running totals and sorts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array, lax

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Size, Tensor, is_static
from jaxseq.onnx.kernels import working_dtype
from jaxseq.onnx.lowering import Equation, result_type, rule, trace

_LONGEST_FLOAT32_SUM = 8192
_RUNNING: dict[str, Callable[[Array, Array], Array]] = {
    "cumlogsumexp": jnp.logaddexp,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumprod": lax.mul,
}


def identity(name: str, dtype: np.dtype) -> np.ndarray:
    """What the reduction `name`, such as `"max"`, gives for no entries."""
    if name in ("sum", "prod"):
        return np.array(name == "prod", dtype)
    if dtype.kind == "b" or jnp.issubdtype(dtype, jnp.floating):
        low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    else:
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return np.array(high if name == "min" else low, dtype)


def _reduce(graph: Graph, kind: str, x: Any, axes: Sequence[int]) -> ir.Value:
    return graph.op(kind, x, list(axes), keepdims=0) if axes else graph.value(x)


def _summands(graph: Graph, x: Tensor, axes: Sequence[int]) -> ir.Value:
    """ONNX Runtime adds one entry after another, so a long float32 sum would drift."""
    count = math.prod(x.shape[axis] for axis in axes)
    long = not is_static(count) or count > _LONGEST_FLOAT32_SUM
    return graph.cast(x, np.float64 if x.floating and long else x.dtype)


@rule("reduce_sum")
def _(graph: Graph, _: Equation, x: Tensor, axes: Sequence[int]) -> Lowered:
    if x.floating:
        return graph.cast(_reduce(graph, "ReduceSum", _summands(graph, x, axes), axes), x.dtype)
    # ONNX Runtime's `ReduceSum` rounds large integers, and saturates where XLA wraps around.
    total = graph.value(x)
    for axis in sorted(axes, reverse=True):
        never_empty = graph.op("Pad", total, [0, 1], None, [axis])
        running = graph.op("CumSum", never_empty, np.int64(axis))
        total = graph.op("Gather", running, np.int64(-1), axis=axis)
    return total


@rule("reduce_prod")
def _(graph: Graph, _: Equation, x: Tensor, axes: Sequence[int]) -> Lowered:
    def wrapping(x: Array) -> Array:
        for axis in sorted(axes, reverse=True):
            x, _ = _accumulate(lax.mul, identity("prod", x.dtype), x, axis)
        return x

    return _reduce(graph, "ReduceProd", x, axes) if x.floating else trace(graph, wrapping, [x])


@rule("reduce_max", "reduce_min", "reduce_or", "reduce_and")
def _(graph: Graph, equation: Equation, x: Tensor, axes: Sequence[int]) -> Lowered:
    name = equation.primitive.name.removeprefix("reduce_")
    if name in ("and", "or") and x.dtype != bool:
        raise ExportError("only booleans can be reduced by `and` and `or`")
    if not axes:
        return x
    name = {"or": "max", "and": "min"}.get(name, name)
    kind = f"Reduce{name.title()}"
    dtype = working_dtype(kind, x.dtype)
    values = graph.cast(x, dtype)
    result = _reduce(graph, kind, values, axes)
    if x.dtype == bool:
        return graph.op("Greater", result, np.zeros((), dtype))
    if x.floating:
        # The runtime skips NaN. The sum of magnitudes bounds the result, and is NaN if any is.
        bound = _reduce(graph, "ReduceL1", values, axes)
        bound = bound if name == "max" else graph.op("Neg", bound)
        result = graph.op("Min" if name == "max" else "Max", result, bound)
    elif dtype != x.dtype:  # An empty axis gave the end of the wider dtype's range.
        result = graph.op(name.title(), result, identity(name, x.dtype).astype(dtype))
    return graph.cast(result, x.dtype)


@rule("argmax", "argmin")
def _(
    graph: Graph, equation: Equation, x: Tensor, axes: Sequence[int], index_dtype: np.dtype
) -> Lowered:
    kind = "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    found = graph.op(kind, x, axis=axes[0], keepdims=0)
    shape = result_type(equation).shape
    found = graph.reshape(found, shape)  # An empty input keeps its axis.
    if x.floating:  # The first NaN wins.
        nans = graph.op("IsNaN", x)
        first = graph.reshape(graph.op("ArgMax", nans, axis=axes[0], keepdims=0), shape)
        found = graph.op("Where", _reduce(graph, "ReduceMax", nans, axes), first, found)
    return graph.cast(found, index_dtype)


@rule("cumsum")
def _(graph: Graph, _: Equation, x: Tensor, axis: int, reverse: bool) -> Lowered:
    totals = graph.op("CumSum", _summands(graph, x, [axis]), np.int64(axis), reverse=int(reverse))
    return graph.cast(totals, x.dtype)


@rule(*_RUNNING)
def _(graph: Graph, equation: Equation, x: Tensor, axis: int, reverse: bool) -> Lowered:
    name, floating = equation.primitive.name, x.floating
    start = identity("max" if name == "cumlogsumexp" else name.removeprefix("cum"), x.dtype)

    def run(x: Array) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32) if floating else x.dtype)
        return _accumulate(_RUNNING[name], start, wide, axis, reverse)[1].astype(x.dtype)

    return trace(graph, run, [x])


def _accumulate(
    combine: Callable[[Array, Array], Array],
    start: np.ndarray,
    x: Array,
    axis: int,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Returns the total along `axis`, and the running totals."""
    x = jnp.moveaxis(x, axis, 0)
    first = jnp.full(x.shape[1:], start, x.dtype)
    total, running = lax.scan(lambda a, b: (combine(a, b),) * 2, first, x, reverse=reverse)
    return total, jnp.moveaxis(running, 0, axis)


@rule("top_k")
def _(graph: Graph, _: Equation, x: Tensor, k: Any, axis: int) -> Lowered:
    key = graph.cast(x, working_dtype("TopK", x.dtype))
    if x.floating:  # Here, unlike in a sort, -0 is less than 0. It becomes the next float down.
        limits = np.finfo(working_dtype("TopK", x.dtype))
        nudge = graph.op(
            "Clip", graph.op("Reciprocal", key), -limits.smallest_subnormal, limits.dtype.type(0)
        )
        key = graph.op("Add", key, nudge)
    order = _order(graph, key, k, axis, largest=True)
    return graph.op("GatherElements", x, order, axis=axis), graph.cast(order, np.int32)


@rule("sort")
def _(graph: Graph, _: Equation, *inputs: Tensor, dimension: int, num_keys: int) -> Lowered:
    for key in reversed(range(num_keys)):
        order = _order(graph, inputs[key], inputs[0].shape[dimension], dimension, largest=False)
        inputs = tuple(
            Tensor.of(graph.op("GatherElements", x, order, axis=dimension), x) for x in inputs
        )
    return inputs


def _order(graph: Graph, key: Any, count: Size, axis: int, largest: bool) -> ir.Value:
    """Among equals, both JAX and ONNX put the earlier first."""
    return graph.multi_op("TopK", [key, [count]], 2, axis=axis, largest=int(largest))[1]
