"""Rules for the special functions that ONNX lacks, or that ONNX Runtime only approximates."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq.onnx.arithmetic import elementwise
from jaxseq.onnx.graph import Graph, Lowered, Tensor
from jaxseq.onnx.lowering import Equation, jax_rule, node, rule, trace

type Formula = Callable[[Array], Array]
_ERFC_UNDERFLOW = 26.5


def _apply(graph: Graph, formula: Formula, x: Tensor) -> Tensor:
    """Rounds half precision once, and not after each step of the formula."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return trace(graph, lambda x: formula(x.astype(wide)).astype(x.dtype), [x])[0]


def _log1p(x: Array) -> Array:
    """The quotient cancels the rounding of `1 + x`, so that small values keep their digits."""
    u = 1 + x
    return jnp.where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


_FORMULAS: dict[str, Formula] = {
    "cbrt": lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "exp2": lambda x: lax.pow(np.array(2, x.dtype), x),
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "log1p": _log1p,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
}


@rule(*_FORMULAS)
def _(graph: Graph, equation: Equation, x: Tensor) -> Lowered:
    return _apply(graph, _FORMULAS[equation.primitive.name], x)


@jax_rule("atan2")
def _(y: Array, x: Array) -> Array:
    def is_negative(z: Array) -> Array:
        return (z < 0) | (1 / z < 0)  # Minus zero counts.

    # The quotient of two zeros, or of two infinities, would be NaN.
    ratio = jnp.where(jnp.abs(x) == jnp.abs(y), x != 0, jnp.abs(y / x))
    angle = jnp.where(is_negative(x), math.pi - jnp.arctan(ratio), jnp.arctan(ratio))
    return jnp.where(is_negative(y), -angle, angle)


@rule("log2")
def _(graph: Graph, _: Equation, x: Tensor) -> Lowered:
    """A power of two must give a whole number, since the result is often rounded down."""

    def log2(x: Array) -> Array:
        estimate = jnp.log(x) / math.log(2)
        return jnp.where(jnp.exp2(jnp.round(estimate)) == x, jnp.round(estimate), estimate)

    return _apply(graph, log2, x)


@rule("logistic")
def _(graph: Graph, equation: Equation, x: Tensor) -> Lowered:
    """ONNX Runtime's `Sigmoid` is fast, but 0 below -18, where a logarithm would be infinite."""
    exact = _apply(graph, lambda x: node("Reciprocal", [1 + jnp.exp(-x)], x), x)
    return dataclasses.replace(exact, as_gate=elementwise(graph, equation, "Sigmoid", x))


@rule("erf")
def _(graph: Graph, equation: Equation, x: Tensor) -> Lowered:
    def in_float64(x: Array) -> Array:
        series = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
        small = x * (2 / math.sqrt(math.pi)) * _polynomial(series, x * x)
        return jnp.where(jnp.abs(x) < 0.5, small, 1 - _erfc(x))

    if x.dtype == np.float64:
        return _apply(graph, in_float64, x)
    return elementwise(graph, equation, "Erf", x)


@rule("erfc")
def _(graph: Graph, _: Equation, x: Tensor) -> Lowered:
    exact = _apply(graph, _erfc, x)
    if x.dtype == np.float64:
        return exact
    return dataclasses.replace(exact, as_gate=_apply(graph, lambda x: 1 - lax.erf(x), x))


def _erfc(x: Array) -> Array:
    """`erfc(z) * exp(z**2) / t` is smooth in `t = 2 / (2 + z)`, so a polynomial fits it."""
    t = 2 / (2 + jnp.abs(x))
    coefficients = _erfc_coefficients(24 if x.dtype == np.float64 else 11)
    tail = t * jnp.exp(-x * x) * _polynomial(coefficients, 2 * t - 1)
    return jnp.where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    def smooth(u: float) -> float:
        t = (u + 1) / 2
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z) / t

    domain = 4 / (2 + _ERFC_UNDERFLOW) - 1, 1
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), degree, domain)
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """The coefficients start with the constant's."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
