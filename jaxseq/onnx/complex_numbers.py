"""Rules for complex numbers, with which ONNX Runtime cannot compute.

A complex tensor is held as a real one with a last axis of 2: the real and the imaginary part.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Tensor, as_real, is_complex
from jaxseq.onnx.lowering import COMPLEX_RULES, Equation, result_type, trace

_PART_BY_PART = (
    "add add_any sub neg cumsum reduce_sum select_n "
    "broadcast_in_dim concatenate pad reshape rev split squeeze stack tile transpose unstack "
    "dynamic_slice dynamic_update_slice gather scatter scatter-add scatter_add slice onnx_resize"
)


class _Complex(NamedTuple):
    real: Array
    imag: Array


def _formula(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enters a rule in JAX, as `(equation, *operands)`, whose complex values are `_Complex`."""

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX_RULES.update(dict.fromkeys(names, functools.partial(_apply, fn)))
        return fn

    return register


def _apply(
    fn: Callable[..., Any], graph: Graph, equation: Equation, *inputs: Tensor, **_: Any
) -> list[Any]:
    def run(*arrays: Array) -> list[Array]:
        pairs = zip(inputs, arrays, strict=True)
        results = fn(equation, *(_unstack(y) if is_complex(x) else y for x, y in pairs))
        results = results if isinstance(results, list) else [results]
        return [jnp.stack(y, axis=-1) if isinstance(y, _Complex) else y for y in results]

    views = [Tensor.of(graph.value(x), as_real(x)) if is_complex(x) else x for x in inputs]
    return [graph.value(y) for y in trace(graph, run, views)]


def _unstack(x: Array) -> _Complex:
    return _Complex(*(lax.index_in_dim(x, part, x.ndim - 1, keepdims=False) for part in range(2)))


def _lift(x: _Complex | Array) -> _Complex:
    return x if isinstance(x, _Complex) else _Complex(x, jnp.zeros_like(x))


@_formula(*_PART_BY_PART.split())
def _(equation: Equation, *operands: Any) -> list[_Complex]:
    def part(name: str) -> list[Array]:
        params = dict(equation.params)
        if params.get("fill_value") is not None:
            params["fill_value"] = getattr(params["fill_value"], name)
        chosen = (getattr(x, name) if isinstance(x, _Complex) else x for x in operands)
        return jax.tree.leaves(equation.primitive.bind(*chosen, **params))

    return list(map(_Complex, part("real"), part("imag"), strict=True))


def _product(times: Callable[[Array, Array], Array], x: _Complex, y: _Complex) -> _Complex:
    real = times(x.real, y.real) - times(x.imag, y.imag)
    return _Complex(real, times(x.real, y.imag) + times(x.imag, y.real))


@_formula("dot_general")
def _(equation: Equation, *operands: Any) -> _Complex:
    numbers, dtype = equation.params["dimension_numbers"], as_real(result_type(equation)).dtype
    dot = functools.partial(
        lax.dot_general, dimension_numbers=numbers, preferred_element_type=dtype
    )
    return _product(dot, *map(_lift, operands))


@_formula("div")
def _(_: Equation, x: _Complex, y: _Complex) -> _Complex:
    size = jnp.hypot(*y)  # Its square could overflow.
    real, imag = _product(jnp.multiply, x, _Complex(y.real / size, -y.imag / size))
    return _Complex(real / size, imag / size)


@_formula("convert_element_type")
def _(equation: Equation, x: Any) -> Any:
    (real, imag), result = _lift(x), result_type(equation)
    if is_complex(result):
        return _Complex(*(part.astype(as_real(result).dtype) for part in (real, imag)))
    return (real != 0) | (imag != 0) if result.dtype == bool else real.astype(result.dtype)


@_formula("exp")
def _(_: Equation, x: _Complex) -> _Complex:
    return _Complex(jnp.exp(x.real) * jnp.cos(x.imag), jnp.exp(x.real) * jnp.sin(x.imag))


_formula("abs")(lambda _, x: jnp.hypot(*x))
_formula("complex")(lambda _, real, imag: _Complex(*jnp.broadcast_arrays(real, imag)))
_formula("conj")(lambda _, x: _Complex(_lift(x).real, -_lift(x).imag))
_formula("eq")(lambda _, x, y: (x.real == y.real) & (x.imag == y.imag))
_formula("imag")(lambda _, x: x.imag)
_formula("mul")(lambda _, x, y: _product(jnp.multiply, _lift(x), _lift(y)))
_formula("real")(lambda _, x: x.real)


def _fft(graph: Graph, _: Equation, x: Tensor, fft_type: lax.FftType, fft_lengths: Any) -> Any:
    if len(fft_lengths) != 1:
        raise ExportError("ONNX transforms one axis at a time")
    (size,) = fft_lengths

    def from_half(half: Array) -> Array:
        mirrored = half[..., 1 : (size + 1) // 2][..., ::-1].conj()
        return jnp.fft.ifft(jnp.concatenate([half, mirrored], axis=-1)).real

    if fft_type == lax.FftType.IRFFT:
        return trace(graph, from_half, [x])
    if fft_type == lax.FftType.RFFT:
        return trace(graph, lambda x: jnp.fft.fft(x)[..., : size // 2 + 1], [x])
    # In float32, ONNX Runtime loses several digits unless the size is a power of two.
    wide, inverse = graph.cast(x, np.float64), int(fft_type == lax.FftType.IFFT)
    return graph.cast(graph.op("DFT", wide, inverse=inverse), as_real(x).dtype)


COMPLEX_RULES["fft"] = _fft
