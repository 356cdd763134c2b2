"""Rules for elementwise primitives, reductions and products."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseq.onnx.graph import ExportError, Graph, Tensor
from jaxseq.onnx.lowering import jax_rule, node, rule, trace

_SAME_NAME = (
    "abs add ceil cos cosh erf exp floor log max min mul neg pow sign sin sinh sqrt sub tan tanh"
)
_ELEMENTWISE = {name: name.title() for name in _SAME_NAME.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "le_to": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "lt_to": "Less",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def elementwise(
    graph: Graph, equation: Any, kind: str, *inputs: Tensor, **attributes: Any
) -> Tensor:
    """Leaves broadcasting to ONNX, so that a bias or a mask is never expanded."""
    (aval,) = (var.aval for var in equation.outvars)
    shapes = [x.held for x in inputs if x.ndim]
    held = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
    values = [x.source for x in inputs]
    # ONNX Runtime neither orders nor selects booleans.
    widen = inputs[-1].dtype == bool and kind not in ("And", "Or", "Xor", "Not", "Equal", "Cast")
    if widen:
        first = int(kind == "Where")
        values[first:] = [graph.cast(x, np.int32) for x in values[first:]]
    result = graph.op(kind, *values, **attributes)
    result = graph.cast(result, bool) if widen and kind in ("Where", "Max", "Min") else result
    return Tensor(result, aval.shape, aval.dtype, held)


@rule(*_ELEMENTWISE)
def _(graph: Graph, equation: Any, *inputs: Tensor, **_: Any) -> Any:
    kind, (x, *_others) = _ELEMENTWISE[equation.primitive.name], inputs
    if kind == "Max" and x.dtype == np.float32 and _is_zero(inputs[1]):
        return elementwise(graph, equation, "Relu", x)
    return elementwise(graph, equation, kind, *inputs)


def _is_zero(x: Tensor) -> bool:
    return x.known and x.ndim == 0 and x.source == 0


@rule("and", "or", "xor", "not")
def _(graph: Graph, equation: Any, *inputs: Tensor) -> Any:
    prefix = "" if inputs[0].dtype == bool else "Bitwise"
    return elementwise(graph, equation, prefix + equation.primitive.name.title(), *inputs)


@rule("div", "rem")
def _(graph: Graph, equation: Any, x: Tensor, y: Tensor) -> Any:
    divides = equation.primitive.name == "div"
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    if divides and (floating or (y.known and y.source.all())):
        return elementwise(graph, equation, "Div", x, y)
    if floating:
        return elementwise(graph, equation, "Mod", x, y, fmod=1)

    def by_xla_rules(x: Any, y: Any) -> Any:
        """An integer division by zero would kill ONNX Runtime."""
        x, y = jnp.broadcast_arrays(x, y)
        quotient = node("Div", [x, jnp.where(y == 0, 1, y)], x)
        return jnp.where(y == 0, ~jnp.zeros_like(x), quotient) if divides else x - quotient * y

    return trace(graph, by_xla_rules, [x, y])


@rule("round")
def _(graph: Graph, equation: Any, x: Tensor, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return elementwise(graph, equation, "Round", x)
    return trace(graph, lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), [x])


@rule("convert_element_type")
def _(graph: Graph, equation: Any, x: Tensor, new_dtype: Any, **_: Any) -> Any:
    source = x.source if x.dtype == new_dtype else graph.cast(x.source, new_dtype)
    return Tensor(source, x.shape, np.dtype(new_dtype), x.held)


@rule("select_n")
def _(graph: Graph, equation: Any, which: Tensor, *cases: Tensor) -> Any:
    if which.dtype == bool:
        return elementwise(graph, equation, "Where", which, cases[-1], cases[0])
    return trace(
        graph, lambda i, *xs: jnp.select([i == n for n in range(len(xs))], xs), [which, *cases]
    )


@jax_rule("integer_pow")
def _(x: Any, y: int) -> Any:
    power = math.prod([x] * abs(y), start=jnp.ones_like(x))
    return power if y >= 0 else 1 / power


@jax_rule("log1p")
def _(x: Any, **_: Any) -> Any:
    """The quotient cancels the rounding of `1 + x`, so that small values keep their digits."""
    u = 1 + x
    return jnp.where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


jax_rule("clamp")(lambda low, x, high: lax.min(lax.max(x, low), high))
jax_rule("erfc")(lambda x, **_: 1 - lax.erf(x))
jax_rule("exp2")(lambda x, **_: jnp.exp(x * math.log(2)))
jax_rule("expm1")(lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1))
jax_rule("is_finite")(lambda x: jnp.abs(x) < jnp.inf)
jax_rule("ne")(lambda x, y: ~lax.eq(x, y))
jax_rule("rsqrt")(lambda x, **_: 1 / jnp.sqrt(x))
jax_rule("square")(lambda x, **_: x * x)


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _(graph: Graph, equation: Any, x: Tensor, axes: Any, **_: Any) -> Any:
    name = equation.primitive.name.removeprefix("reduce_")
    if name in ("and", "or") and x.dtype != bool:
        raise ExportError("only booleans can be reduced by `and` and `or`")
    value = graph.cast(x, np.int32) if x.dtype == bool else x
    result = graph.op(
        f"Reduce{_REDUCTIONS[name]}", value, list(axes), keepdims=0, noop_with_empty_axes=1
    )
    return graph.op("Greater", result, np.int32(0)) if x.dtype == bool else result


@rule("argmax", "argmin")
def _(graph: Graph, equation: Any, x: Tensor, axes: Any, index_dtype: Any) -> Any:
    kind = "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    value = graph.cast(x, np.int32) if x.dtype == bool else x
    found = graph.cast(graph.op(kind, value, axis=axes[0], keepdims=0), index_dtype)
    return graph.reshape(found, equation.outvars[0].aval.shape)  # An empty input keeps its axis.


@rule("cumsum")
def _(graph: Graph, _: Any, x: Tensor, axis: int, reverse: bool) -> Any:
    return graph.op("CumSum", x, np.int64(axis), reverse=int(reverse))


@jax_rule("dot_general")
def _(x: Any, y: Any, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Any:
    (x_inner, y_inner), (x_batch, y_batch) = dimension_numbers
    x_free, y_free = (
        [axis for axis in range(z.ndim) if axis not in (*inner, *batch)]
        for z, inner, batch in ((x, x_inner, x_batch), (y, y_inner, y_batch))
    )
    dtype = preferred_element_type or x.dtype
    batch = [x.shape[axis] for axis in x_batch]
    free = [x.shape[axis] for axis in x_free], [y.shape[axis] for axis in y_free]
    inner = math.prod(x.shape[axis] for axis in x_inner)
    rows, columns = map(math.prod, free)
    x = x.transpose(*x_batch, *x_free, *x_inner).reshape(*batch, rows, inner).astype(dtype)
    y = y.transpose(*y_batch, *y_inner, *y_free).reshape(*batch, inner, columns).astype(dtype)
    product = node("MatMul", [x, y], jax.ShapeDtypeStruct((*batch, rows, columns), dtype))
    return product.reshape((*batch, *free[0], *free[1]))
