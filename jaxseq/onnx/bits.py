"""Rules for logic and for the bits of integers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq.onnx.arithmetic import converted, elementwise
from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Tensor
from jaxseq.onnx.lowering import Equation, jax_rule, node, rule


@rule("and", "or", "xor", "not")
def _(graph: Graph, equation: Equation, *inputs: Tensor) -> Lowered:
    prefix = "" if inputs[0].dtype == bool else "Bitwise"
    return elementwise(graph, equation, prefix + equation.primitive.name.title(), *inputs)


@rule("bitcast_convert_type")
def _(graph: Graph, _: Equation, x: Tensor, new_dtype: np.dtype) -> Lowered:
    integers = all(jnp.issubdtype(dtype, jnp.integer) for dtype in (x.dtype, new_dtype))
    if x.dtype != new_dtype and not (integers and x.dtype.itemsize == new_dtype.itemsize):
        raise ExportError(f"ONNX cannot read the bits of {x.dtype} as {new_dtype}")
    return converted(graph, x, new_dtype)


def _width(x: Array) -> int:
    return 8 * x.dtype.itemsize


def _shift(x: Array, count: Array, direction: str) -> Array:
    """ONNX shifts only unsigned integers, and only by less than their width."""
    bits, count = (y.astype(f"uint{_width(x)}") for y in jnp.broadcast_arrays(x, count))
    shifted = node("BitShift", [bits, count & (_width(x) - 1)], bits, direction=direction)
    return (shifted * (count < _width(x))).astype(x.dtype)


jax_rule("shift_left")(lambda x, count: _shift(x, count, "LEFT"))
jax_rule("shift_right_logical")(lambda x, count: _shift(x, count, "RIGHT"))


@jax_rule("shift_right_arithmetic")
def _(x: Array, count: Array) -> Array:
    signs = 0 - (x.astype(f"int{_width(x)}") < 0).astype(x.dtype)
    return _shift(x ^ signs, count, "RIGHT") ^ signs


@jax_rule("population_count")
def _(x: Array) -> Array:
    """Adds neighbouring fields of 1, 2, 4 and more bits, until one field holds the count."""
    bits = x.astype(f"uint{_width(x)}")
    for field in _powers_of_two(x):
        mask = np.array((2 ** _width(x) - 1) // (2**field + 1), bits.dtype)
        bits = (bits & mask) + ((bits >> field) & mask)
    return bits.astype(x.dtype)


@jax_rule("clz")
def _(x: Array) -> Array:
    for count in _powers_of_two(x):
        x |= lax.shift_right_logical(x, np.array(count, x.dtype))
    return lax.population_count(~x)


def _powers_of_two(x: Array) -> list[int]:
    """Those below the width of `x`."""
    return [2**n for n in range(_width(x).bit_length() - 1)]
