"""Rules for matrix products, convolutions and reductions over windows."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Shape, Size, Tensor, element_type, is_static
from jaxseq.onnx.lowering import Equation, jax_rule, node, result_type, rule, trace
from jaxseq.onnx.reductions import identity

_COMBINE = {"max": lax.max, "min": lax.min, "sum": lax.add}


def _accumulation_dtype(*dtypes: np.dtype) -> np.dtype:
    dtype = jnp.result_type(*dtypes)
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


@jax_rule("dot_general")
def _(x: Array, y: Array, dimension_numbers: Any, preferred_element_type: np.dtype | None) -> Array:
    (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
    x_free, y_free = (
        [axis for axis in range(z.ndim) if axis not in (*inner, *batch)]
        for z, inner, batch in ((x, x_inner, x_batch), (y, y_inner, y_batch))
    )
    result = preferred_element_type or jnp.result_type(x, y)
    dtype = _accumulation_dtype(x.dtype, y.dtype, result)
    batch = [x.shape[axis] for axis in x_batch]
    free = [x.shape[axis] for axis in x_free], [y.shape[axis] for axis in y_free]
    inner = math.prod(x.shape[axis] for axis in x_inner)
    rows, columns = map(math.prod, free)
    x = x.transpose((*x_batch, *x_free, *x_inner)).reshape(*batch, rows, inner)
    y = y.transpose((*y_batch, *y_inner, *y_free)).reshape(*batch, inner, columns)
    like = jax.ShapeDtypeStruct((*batch, rows, columns), dtype)
    product = node("MatMul", [_widen(x, dtype), _widen(y, dtype)], like)
    return product.reshape((*batch, *free[0], *free[1])).astype(result)


def _widen(x: Array, dtype: np.dtype) -> Array:
    """A `Cast` node is never folded, so weights stay as small in the file as they are in JAX."""
    like = jax.ShapeDtypeStruct(x.shape, dtype)
    return x if x.dtype == dtype else node("Cast", [x], like, to=int(element_type(dtype)))


class _Window(NamedTuple):
    """How a window slides along one axis."""

    axis: int
    size: int
    stride: int
    padding: tuple[Any, Any]
    input_dilation: int
    dilation: int
    count: Size
    """The number of places that it takes."""

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def pad(self, x: Array, fill: np.ndarray) -> Array:
        """Leaves room for at least one window, since ONNX Runtime fails on a shorter input."""
        if not is_static((self.size, self.stride, self.dilation)):
            raise ExportError("a window must have a fixed size and stride")
        if self.input_dilation > 1:
            gaps = [(0, 0, (self.input_dilation - 1) * (a == self.axis)) for a in range(x.ndim)]
            x = lax.pad(x, fill, gaps)

        def block(size: Size) -> Array:
            return jnp.full(_replace(x.shape, self.axis, size), fill)

        low, high = (jax.core.max_dim(size, 0) for size in self.padding)
        cut = low - self.padding[0]
        # `Pad` would be fused into a `Conv`, which then fails on an empty input.
        x = jnp.concatenate([block(low), x, block(high + cut + self.span)], self.axis)
        return _slice(x, self.axis, cut, x.shape[self.axis] - cut) if cut != 0 else x

    def tap(self, padded: Array, index: int) -> Array:
        """The entry `index` of every window."""
        return _slice(padded, self.axis, index * self.dilation, self.count, self.stride)


def _replace(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _slice(x: Array, axis: int, start: Size, count: Size, stride: int = 1) -> Array:
    """`lax.slice` would have to prove that symbolic bounds are in range."""
    bounds = (
        jnp.asarray(n, jnp.int32)[None] for n in (start, start + count * stride, axis, stride)
    )
    return node(
        "Slice", [x, *bounds], jax.ShapeDtypeStruct(_replace(x.shape, axis, count), x.dtype)
    )


@rule(*(f"reduce_window_{name}" for name in _COMBINE))
def _(
    graph: Graph,
    equation: Equation,
    x: Tensor,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Lowered:
    """Combines shifted slices, since ONNX Runtime's `MaxPool` loses NaN and minus infinity."""
    name, result = equation.primitive.name.removeprefix("reduce_window_"), result_type(equation)
    options = window_dimensions, window_strides, padding, base_dilation, window_dilation

    def slide(x: Array) -> Array:
        x = x.astype(_accumulation_dtype(x.dtype))
        for window in map(_Window, range(x.ndim), *options, result.shape, strict=True):
            steps = window.size, window.stride, window.input_dilation
            if steps != (1, 1, 1) or window.padding != (0, 0):
                padded = window.pad(x, identity(name, x.dtype))
                taps = (window.tap(padded, index) for index in range(window.size))
                x = functools.reduce(_COMBINE[name], taps)
        return x.astype(result.dtype)

    return trace(graph, slide, [x])


@rule("conv_general_dilated")
def _(
    graph: Graph,
    equation: Equation,
    *inputs: Tensor,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: np.dtype | None,
) -> Lowered:
    if batch_group_count != 1:
        raise ExportError("ONNX has no convolution with a `batch_group_count`")
    result, (x_axes, kernel_axes, result_axes) = result_type(equation), dimension_numbers
    shape = tuple(result.shape[axis] for axis in result_axes)
    dtype = _accumulation_dtype(*(x.dtype for x in inputs), preferred_element_type or result.dtype)

    def convolve(x: Array, kernel: Array) -> Array:
        x, kernel = _widen(x.transpose(x_axes), dtype), _widen(kernel.transpose(kernel_axes), dtype)
        options = kernel.shape[2:], window_strides, padding, lhs_dilation, rhs_dilation
        windows = list(map(_Window, range(2, x.ndim), *options, shape[2:], strict=True))
        for window in windows:
            x = window.pad(x, np.zeros((), dtype))
        run = _native if dtype == np.float32 and windows else _by_taps
        y = run(x, kernel, windows, feature_group_count)
        return y.transpose(np.argsort(result_axes)).astype(result.dtype)

    return trace(graph, convolve, inputs)


def _native(x: Array, kernel: Array, windows: Sequence[_Window], groups: int) -> Array:
    """Convolves padded `x` `[batch, features, *space]` with `kernel` `[out, in, *window]`."""
    places = [(x.shape[w.axis] - w.span) // w.stride + 1 for w in windows]
    like = jax.ShapeDtypeStruct((x.shape[0], kernel.shape[0], *places), x.dtype)
    strides, dilations = [int(w.stride) for w in windows], [int(w.dilation) for w in windows]
    y = node("Conv", [x, kernel], like, strides=strides, dilations=dilations, group=groups)
    for window in windows:
        y = _slice(y, window.axis, 0, window.count)
    return y


def _by_taps(x: Array, kernel: Array, windows: Sequence[_Window], groups: int) -> Array:
    """Like `_native`, in any dtype, as a product for each entry of the window."""
    features, counts = kernel.shape[0], [window.count for window in windows]
    kernel = kernel.reshape(groups, features // groups, *kernel.shape[1:])
    total = jnp.zeros((x.shape[0], *kernel.shape[:2], math.prod(counts)), x.dtype)
    for entry in itertools.product(*(range(window.size) for window in windows)):
        tap = x
        for window, index in zip(windows, entry, strict=True):
            tap = window.tap(tap, index)
        tap = tap.reshape(x.shape[0], groups, kernel.shape[2], math.prod(counts))
        product = lax.dot_general(kernel[(..., *entry)], tap, (([2], [2]), ([0], [1])))
        total += product.transpose(2, 0, 1, 3)
    return total.reshape(x.shape[0], features, *counts)
