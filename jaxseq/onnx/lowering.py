"""Walks a jaxpr: folds what is constant, and hands the rest to the table of rules."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching

from jaxseq.onnx.errors import ExportError, TransformedError
from jaxseq.onnx.graph import Graph, Lowered, Tensor, is_complex, is_static
from jaxseq.onnx.kernels import check_dtype

type Equation = core.JaxprEqn

RULES: dict[str, Callable[..., Any]] = {}
"""By a primitive's name: `(graph, equation, *tensors, **params)` to tensors or ONNX values."""

COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
"""Likewise, for where an operand or a result is complex."""

_CALLS: dict[str, tuple[Any, Callable[..., Any]]] = {}

_HINTS = frozenset(
    {
        *("accuracy", "precision", "weak_type"),
        *("out_sharding", "sharding"),
        *("indices_are_sorted", "is_stable", "unique_indices"),
        *("_split_transpose", "linear", "unroll"),
    }
)
"""Parameters that tell XLA how to work, and leave the function as it is."""


def rule[Rule: Callable[..., Any]](
    *names: str, complex_too: bool = False
) -> Callable[[Rule], Rule]:
    """Enters a rule in the table. One that only passes values on can take complex ones too."""

    def register(fn: Rule) -> Rule:
        for table in (RULES, COMPLEX_RULES) if complex_too else (RULES,):
            table.update(dict.fromkeys(names, fn))
        return fn

    return register


def call_rule[Rule: Callable[..., Any]](jitted: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Enters a rule for calls of a jitted function, to take the place of its body."""

    def register(fn: Rule) -> Rule:
        _CALLS[jitted.__name__] = jitted, fn
        return fn

    return register


def jax_rule[Rule: Callable[..., Any]](
    *names: str, complex_too: bool = False
) -> Callable[[Rule], Rule]:
    """Enters a rule that is written in JAX, as `(*arrays, **params)` to arrays."""

    def register(fn: Rule) -> Rule:
        @functools.wraps(fn)  # Its signature tells which parameters it knows.
        def traced(graph: Graph, _: Equation, *inputs: Tensor, **params: Any) -> list[Tensor]:
            return trace(graph, functools.partial(fn, **params), inputs)

        rule(*names, complex_too=complex_too)(traced)
        return fn

    return register


def result_type(equation: Equation) -> jax.core.ShapedArray:
    """The shape and dtype of an equation's one result, which is known by now to be an array."""
    (var,) = equation.outvars
    return cast(jax.core.ShapedArray, var.aval)


def node(kind: str, inputs: Sequence[Any], like: Any, **attributes: Any) -> Any:
    """Stands for one ONNX node in JAX code. `like` has the shapes and dtypes of its outputs."""
    types, tree = jax.tree.flatten(like)
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in types)
    wrapped = _Attributes(attributes)
    return jax.tree.unflatten(
        tree, _node_p.bind(*inputs, kind=kind, avals=avals, attributes=wrapped)
    )


def trace(graph: Graph, fn: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds the nodes of a JAX function."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    with jax.numpy_dtype_promotion("standard"):
        return lower(graph, jax.make_jaxpr(fn)(*types), inputs)


def lower(graph: Graph, closed: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds the nodes of a jaxpr, and returns its outputs."""
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {var: _known(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}

    def read(atom: Any) -> Tensor:
        return _known(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        try:
            results = _lower_equation(graph, equation, list(map(read, equation.invars)))
        except ExportError as error:
            error.primitive = error.primitive or equation.primitive.name
            # Inside JAX's own functions there is no line of the user's, but there is further out.
            error.line = error.line or source_info_util.summarize(equation.source_info)
            raise
        for var, x in zip(equation.outvars, results, strict=True):
            values[var] = x if isinstance(x, Tensor) else Tensor.of(x, var.aval)
    return list(map(read, jaxpr.outvars))


def _lower_equation(graph: Graph, equation: Equation, inputs: list[Tensor]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    avals = [var.aval for var in equation.outvars]
    for aval in avals:
        _check_is_array(aval)
    lowering, cause = _rule_for_call(equation) or RULES.get(primitive.name), ""
    if any(map(is_complex, (*inputs, *avals))):
        lowering = COMPLEX_RULES.get(primitive.name)
        cause = " on complex numbers"
    if _folds(equation, inputs, has_rule=lowering is not None):
        arrays = (np.broadcast_to(x.source, x.shape) for x in inputs)
        results = primitive.bind(*arrays, **params)
        return list(
            map(_known, results if primitive.multiple_results else [results], avals, strict=True)
        )
    if lowering is None:
        raise ExportError(f"jaxseq has no ONNX rule for this primitive{cause}")
    results = lowering(graph, equation, *inputs, **_known_params(lowering, params))
    return results if isinstance(results, list | tuple) else [results]


def _rule_for_call(equation: Equation) -> Callable[..., Any] | None:
    """`vmap` and `grad` keep a call's name while they change its body, so the body must match."""
    if equation.primitive.name != "jit" or equation.params["name"] not in _CALLS:
        return None
    (jitted, lowering), body = _CALLS[equation.params["name"]], equation.params["jaxpr"]
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            plain = jitted.trace(*body.in_avals).jaxpr
    except TypeError, ValueError, IndexError:  # It takes no such arguments.
        return None
    return lowering if str(plain) == str(body) else None


def _known_params(lowering: Callable[..., Any], params: dict[str, Any]) -> dict[str, Any]:
    """Refuses a parameter that is set and that the rule does not know, as a newer JAX may have."""
    known = inspect.signature(lowering).parameters
    if any(x.kind == x.VAR_KEYWORD for x in known.values()):
        return params
    for name in params.keys() - known.keys() - _HINTS:
        if params[name] is not None and params[name] is not False and params[name] != ():
            raise ExportError(f"jaxseq has no ONNX rule for its `{name}={params[name]}`")
    return {name: value for name, value in params.items() if name in known}


def _check_is_array(aval: Any) -> None:
    """Any dtype of NumPy's can still be folded away, whether or not ONNX has it."""
    if not isinstance(aval, jax.core.ShapedArray):
        raise ExportError(f"ONNX has no counterpart of `{aval}`")
    if not isinstance(aval.dtype, np.dtype):
        check_dtype(aval.dtype)


def _folds(equation: Equation, inputs: list[Tensor], has_rule: bool) -> bool:
    """Whether to compute now what is known, which must not make the file much larger."""
    shapes = [cast(jax.core.ShapedArray, var.aval).shape for var in equation.outvars]
    plain = not equation.effects and not any(True for _ in core.jaxprs_in_params(equation.params))
    if not (
        plain and inputs and all(x.known for x in inputs) and is_static((shapes, equation.params))
    ):
        return False
    if equation.primitive.name.startswith("onnx_"):
        return False
    return not has_rule or sum(map(math.prod, shapes)) <= sum(x.source.size for x in inputs) + 256


def _known(array: Any, aval: Any) -> Tensor:
    _check_is_array(aval)
    return Tensor.of(np.asarray(array, aval.dtype), aval)


@dataclasses.dataclass(frozen=True, eq=False)
class _Attributes:
    """Hashable, as a primitive's parameters must be."""

    values: dict[str, Any]


def stand_in(name: str) -> core.Primitive:
    """A primitive that means something to an export alone."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TransformedError(name)

    primitive = core.Primitive(name)
    ad.primitive_jvps[primitive] = batching.primitive_batchers[primitive] = refuse
    return primitive


_node_p = stand_in("onnx_node")
_node_p.multiple_results = True
_node_p.def_abstract_eval(lambda *_, kind, avals, attributes: avals)


@rule("onnx_node")
def _(
    graph: Graph, _: Equation, *inputs: Tensor, kind: str, avals: Any, attributes: _Attributes
) -> Lowered:
    return list(graph.multi_op(kind, inputs, len(avals), **attributes.values))
