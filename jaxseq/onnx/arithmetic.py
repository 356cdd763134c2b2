"""Rules for elementwise arithmetic, comparisons, selection and casts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Tensor, element_type
from jaxseq.onnx.lowering import Equation, jax_rule, node, result_type, rule, trace

_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh exp floor log min neg sin sinh sqrt "
    "sub tan tanh"
)
_ELEMENTWISE = {name: name.title() for name in _SAME_NAME.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}


def elementwise(
    graph: Graph, equation: Equation, kind: str, *inputs: Tensor, **attributes: Any
) -> Tensor:
    """Leaves broadcasting to ONNX, so that a bias or a mask is never expanded."""
    aval = result_type(equation)
    shapes = [x.held for x in inputs if x.ndim]
    held = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
    result = graph.op(kind, *(x.source for x in inputs), **attributes)
    return Tensor(result, aval.shape, aval.dtype, held)


def converted(graph: Graph, x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` in another dtype, with its broadcast still put off."""
    if x.dtype == dtype:
        return x
    return Tensor(graph.cast(x.source, dtype), x.shape, np.dtype(dtype), x.held)


@rule(*_ELEMENTWISE)
def _(graph: Graph, equation: Equation, *inputs: Tensor) -> Lowered:
    return elementwise(graph, equation, _ELEMENTWISE[equation.primitive.name], *inputs)


@rule("mul")
def _(graph: Graph, equation: Equation, *inputs: Tensor, out_dtype: Any = None) -> Lowered:
    factors = [converted(graph, x, out_dtype or x.dtype) for x in inputs]
    if not any(x.constant for x in factors):
        factors = [x.as_gate or x for x in factors]
    return elementwise(graph, equation, "Mul", *factors)


@rule("max")
def _(graph: Graph, equation: Equation, x: Tensor, y: Tensor) -> Lowered:
    if x.dtype == np.float32 and y.known and y.ndim == 0 and y.source == 0:
        return elementwise(graph, equation, "Relu", x)
    return elementwise(graph, equation, "Max", x, y)


@rule("pow")
def _(graph: Graph, equation: Equation, x: Tensor, y: Tensor) -> Lowered:
    if y.dtype == np.uint64:
        raise ExportError("ONNX Runtime takes no exponent of uint64")
    return elementwise(
        graph, equation, "Pow", x, converted(graph, y, x.dtype if y.floating else np.int64)
    )


@rule("div", "rem")
def _(graph: Graph, equation: Equation, x: Tensor, y: Tensor) -> Lowered:
    divides = equation.primitive.name == "div"
    if x.floating and not divides:
        return elementwise(graph, equation, "Mod", x, y, fmod=1)
    if divides and (x.floating or (y.constant and (y.source > 0).all())):
        return elementwise(graph, equation, "Div", x, y)
    if y.constant and (y.source > 0).all():
        return trace(graph, lambda x, y: x - lax.div(x, y) * y, [x, y])

    def by_xla_rules(x: Array, y: Array) -> Array:
        """Dividing by 0, or the least integer by -1, would kill ONNX Runtime's process."""
        x, y = jnp.broadcast_arrays(x, y)
        negates = y == -1 if jnp.issubdtype(x.dtype, jnp.signedinteger) else False
        quotient = node("Div", [x, jnp.where((y == 0) | negates, 1, y)], x)
        quotient = jnp.where(negates, 0 - x, quotient)
        return jnp.where(y == 0, ~jnp.zeros_like(x), quotient) if divides else x - quotient * y

    return trace(graph, by_xla_rules, [x, y])


@rule("round")
def _(graph: Graph, equation: Equation, x: Tensor, rounding_method: lax.RoundingMethod) -> Lowered:
    def away_from_zero(x: Array) -> Array:
        whole = jnp.floor(jnp.abs(x))  # Adding a half first would itself round.
        return jnp.sign(x) * (whole + (jnp.abs(x) - whole >= 0.5))

    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return elementwise(graph, equation, "Round", x)
    return trace(graph, away_from_zero, [x])


@rule("sign")
def _(graph: Graph, equation: Equation, x: Tensor) -> Lowered:
    if x.floating:  # A zero keeps its sign.
        return trace(graph, lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)), [x])
    return elementwise(graph, equation, "Sign", x)


@rule("convert_element_type")
def _(graph: Graph, _: Equation, x: Tensor, new_dtype: np.dtype) -> Lowered:
    def saturate(x: Array) -> Array:
        """XLA turns NaN into 0 and stops at the ends of the range. ONNX leaves both undefined."""
        x, bounds = x.astype(jnp.promote_types(x.dtype, jnp.float32)), jnp.iinfo(new_dtype)
        above = x >= float(bounds.max + 1)
        inside = jnp.where(above | (x != x), 0, jnp.maximum(x, float(bounds.min)))
        whole = node(
            "Cast", [inside], jnp.zeros(x.shape, new_dtype), to=int(element_type(new_dtype))
        )
        return jnp.where(above, np.array(bounds.max, new_dtype), whole)

    if x.floating and jnp.issubdtype(new_dtype, jnp.integer):
        return trace(graph, saturate, [x])
    return converted(graph, x, new_dtype)


@rule("select_n")
def _(graph: Graph, equation: Equation, which: Tensor, *cases: Tensor) -> Lowered:
    def by_number(which: Array, chosen: Array, *others: Array) -> Array:
        for number, other in enumerate(others, 1):
            chosen = jnp.where(which >= number, other, chosen)
        return chosen

    if which.dtype != bool:
        return trace(graph, by_number, [which, *cases])
    no, yes = cases[0], cases[-1]
    # ONNX Runtime's `Where` turns -0 into 0 in its first branch, so only constants go there.
    if not _may_hold_negative_zero(yes):
        return elementwise(graph, equation, "Where", which, yes, no)
    # The runtime would undo a `Not` by swapping the branches back.
    opposite = dataclasses.replace(which, source=graph.op("Xor", which.source, np.True_))
    if not _may_hold_negative_zero(no):
        return elementwise(graph, equation, "Where", opposite, no, yes)
    one = Tensor(np.ones((), yes.dtype), (), yes.dtype, ())
    factors = (
        elementwise(graph, equation, "Where", c, one, x) for c, x in ((which, no), (opposite, yes))
    )
    return elementwise(graph, equation, "Mul", *factors)


def _may_hold_negative_zero(x: Tensor) -> bool:
    return x.floating and (not x.constant or bool(np.signbit(x.source[x.source == 0]).any()))


@jax_rule("integer_pow", complex_too=True)
def _(x: Array, y: int) -> Array:
    power = x if y else jnp.ones_like(x)
    for bit in f"{abs(y):b}"[1:]:
        power = power * power * x if bit == "1" else power * power
    return power if y >= 0 else 1 / power


@jax_rule("lt_to")
def _precedes(x: Array, y: Array) -> Array:
    """The total order that searches use, in which -0 comes before 0 and NaN comes last."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x < y
    return (x < y) | ((x == x) & (y != y)) | ((x == y) & (1 / x < 1 / y))


jax_rule("le_to")(lambda x, y: ~_precedes(y, x))
jax_rule("eq_to")(lambda x, y: ~(_precedes(x, y) | _precedes(y, x)))
jax_rule("clamp")(lambda low, x, high: lax.min(lax.max(x, low), high))
jax_rule("is_finite")(lambda x: jnp.abs(x) < jnp.inf)
jax_rule("ne", complex_too=True)(lambda x, y: ~lax.eq(x, y))
jax_rule("square", complex_too=True)(lambda x: x * x)
