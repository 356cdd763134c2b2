"""For each JAX primitive, the axes along which it works on every entry separately."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

type Shape = tuple[int, ...]
type Params = Mapping[str, Any]


class BatchAxis(NamedTuple):
    """An axis on which entry `i` of the outputs depends only on entry `i` of the inputs."""

    inputs: tuple[int | None, ...]
    """Its place in each input. `None` for an input that all entries share."""
    output: int


def batch_axes(
    name: str, params: Params, inputs: Sequence[Shape], output: Shape
) -> list[BatchAxis] | None:
    """All the batch axes of one operation, or `None` if its primitive is unknown."""
    name = "scatter" if name.startswith("scatter") else name
    if name in _MOVING:
        return [BatchAxis(*axis) for axis in _MOVING[name](params, inputs, output)]
    if name not in _MIXED_AXES:
        return None
    mixed = set(_MIXED_AXES[name](params, inputs, output))

    def place(shape: Shape, axis: int) -> int | None:
        return axis if axis < len(shape) and shape[axis] == output[axis] else None

    kept = (axis for axis in range(len(output)) if axis not in mixed)
    return [BatchAxis(tuple(place(shape, axis) for shape in inputs), axis) for axis in kept]


def others(rank: int, *taken: Iterable[int]) -> list[int]:
    """The axes of an array that are in none of `taken`, in order."""
    return sorted(set(range(rank)).difference(*taken))


def _resized(params: Params, inputs: Sequence[Shape], output: Shape) -> list[int]:
    return [axis for axis, size in enumerate(output) if inputs[0][axis] != size]


def _updated_in_part(params: Params, inputs: Sequence[Shape], output: Shape) -> list[int]:
    return _resized(params, inputs[1:], output)


def _padded(params: Params, inputs: Sequence[Shape], output: Shape) -> list[int]:
    return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]


def _windowed(params: Params, inputs: Sequence[Shape], output: Shape) -> list[int]:
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    windows = zip(*(params[name] for name in names), strict=True)
    return [axis for axis, window in enumerate(windows) if window != (1, 1, 1, (0, 0))]


def _last(count: int) -> Callable[[Params, Sequence[Shape], Shape], Iterable[int]]:
    return lambda params, inputs, output: range(len(inputs[0]) - count, len(output))


_ELEMENT_WISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to
    lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow random_clone
    random_fold_in random_gamma random_seed random_wrap real
    reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
"""
_ADDING_AXES = "bitcast_convert_type random_bits random_split random_unwrap"
_ON_MATRICES = "cholesky eig eigh hessenberg householder_product lu qr schur svd triangular_solve"

_MIXED_AXES: dict[str, Callable[[Params, Sequence[Shape], Shape], Iterable[int]]] = {
    **dict.fromkeys(_ELEMENT_WISE.split(), lambda *_: ()),
    **dict.fromkeys(_ON_MATRICES.split(), _last(2)),
    **dict.fromkeys(_ADDING_AXES.split(), _last(0)),
    **dict.fromkeys(["slice", "dynamic_slice", "tile"], _resized),
    **dict.fromkeys(
        ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"],
        lambda params, *_: [params["axis"]],
    ),
    **dict.fromkeys(["concatenate", "sort"], lambda params, *_: [params["dimension"]]),
    **{f"reduce_window{kind}": _windowed for kind in ("", "_max", "_min", "_sum")},
    "approx_top_k": lambda params, inputs, _: [params["reduction_dimension"] % len(inputs[0])],
    "dynamic_update_slice": _updated_in_part,
    "fft": lambda params, *shapes: _last(len(params["fft_lengths"]))(params, *shapes),
    "pad": _padded,
    "rev": lambda params, *_: params["dimensions"],
}
"""Primitives that leave their axes in place, and the axes along which each mixes entries."""

type Axes = Iterable[tuple[tuple[int | None, ...], int]]


def _removing(removed: Iterable[int], inputs: Sequence[Shape]) -> Axes:
    for place, axis in enumerate(others(len(inputs[0]), removed)):
        yield tuple(axis if shape else None for shape in inputs), place


def _broadcast(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    sources = {to: axis for axis, to in enumerate(params["broadcast_dimensions"])}
    for axis, size in enumerate(output):
        copied = axis in sources and inputs[0][sources[axis]] == size
        yield (sources[axis] if copied else None,), axis


def _stack(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    for axis, place in enumerate(others(len(output), [params["axis"]])):
        yield (axis,) * len(inputs), place


def _dot(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    summed, batched = params["dimension_numbers"]
    left, right = (others(len(inputs[i]), summed[i], batched[i]) for i in range(2))
    axes = [*zip(*batched, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return ((pair, place) for place, pair in enumerate(axes))


def _convolution(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    image, _, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield (image[0], None), result[0]
    spatial = zip(image[2:], result[2:], params["dimension_numbers"][1][2:], strict=True)
    for i, (axis, place, width) in enumerate(spatial):
        steps = params["window_strides"][i], params["lhs_dilation"][i], inputs[1][width]
        if steps == (1, 1, 1) and not any(params["padding"][i]):
            yield (axis, None), place


def _gather(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    dims = params["dimension_numbers"]
    paired = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for axis, place in enumerate(others(len(output), dims.offset_dims)):
        yield (paired.get(axis), axis), place
    sliced = others(len(inputs[0]), dims.collapsed_slice_dims, dims.operand_batching_dims)
    for axis, place in zip(sliced, dims.offset_dims, strict=True):
        if output[place] == inputs[0][axis]:
            yield (axis, None), place


def _scatter(params: Params, inputs: Sequence[Shape], output: Shape) -> Axes:
    dims = params["dimension_numbers"]
    scattered = others(len(inputs[2]), dims.update_window_dims)
    paired = zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    for axis, index_axis in paired:
        yield (axis, index_axis, scattered[index_axis]), axis
    windows = others(len(output), dims.inserted_window_dims, dims.operand_batching_dims)
    for axis, update_axis in zip(windows, dims.update_window_dims, strict=True):
        if inputs[2][update_axis] == output[axis]:
            yield (axis, None, update_axis), axis


_REDUCTIONS = [f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or", "xor")]

_MOVING: dict[str, Callable[[Params, Sequence[Shape], Shape], Axes]] = {
    **dict.fromkeys(
        [*_REDUCTIONS, "argmax", "argmin"], lambda p, inputs, _: _removing(p["axes"], inputs)
    ),
    **dict.fromkeys(["reduce", "squeeze"], lambda p, inputs, _: _removing(p["dimensions"], inputs)),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "gather": _gather,
    "iota": lambda p, _, output: (((), a) for a in others(len(output), [p["dimension"]])),
    "scatter": _scatter,
    "stack": _stack,
    "transpose": lambda p, *_: (((axis,), place) for place, axis in enumerate(p["permutation"])),
    "unstack": lambda p, inputs, _: _removing([p["axis"]], inputs),
}
"""Primitives that add, remove or move axes, and their batch axes."""
