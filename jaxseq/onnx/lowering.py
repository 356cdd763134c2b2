"""Walks a jaxpr: folds what is constant, and hands the rest to the table of rules."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxseq.onnx.graph import ExportError, Graph, Tensor, is_static

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By a primitive's name: `(graph, equation, *tensors, **params)` to tensors or ONNX values."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Enters a rule in the table. A name like `jit:f` is for calls of the jitted function `f`."""

    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def jax_rule(*names: str) -> Callable[[Rule], Rule]:
    """Enters a rule that is written in JAX, as `(*arrays, **params)` to arrays."""

    def register(fn: Rule) -> Rule:
        rule(*names)(
            lambda graph, _, *xs, **params: trace(graph, lambda *xs: fn(*xs, **params), xs)
        )
        return fn

    return register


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


def _lower_equation(graph: Graph, equation: Any, inputs: list[Tensor]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    avals = [var.aval for var in equation.outvars]
    if not all(isinstance(getattr(x, "dtype", None), np.dtype) for x in avals):
        raise ExportError("ONNX has no random keys; export a model in eval mode")
    lowering = RULES.get(f"{primitive}:{params.get('name')}") or RULES.get(primitive.name)
    if _folds(equation, inputs, has_rule=lowering is not None):
        arrays = (np.broadcast_to(x.source, x.shape) for x in inputs)
        results = primitive.bind(*arrays, **params)
        return list(map(_known, results if primitive.multiple_results else [results], avals))
    if lowering is None:
        raise ExportError("jaxseq has no ONNX rule for this primitive")
    results = lowering(graph, equation, *inputs, **params)
    return results if isinstance(results, list | tuple) else [results]


def _folds(equation: Any, inputs: list[Tensor], has_rule: bool) -> bool:
    """Whether to compute now what is known, which must not make the file much larger."""
    shapes = [var.aval.shape for var in equation.outvars]
    plain = not equation.effects and not any(True for _ in core.jaxprs_in_params(equation.params))
    if not (
        plain and inputs and all(x.known for x in inputs) and is_static((shapes, equation.params))
    ):
        return False
    if equation.primitive.name.startswith("onnx_"):
        return False
    return not has_rule or sum(map(math.prod, shapes)) <= sum(x.source.size for x in inputs) + 256


def _known(array: Any, aval: Any) -> Tensor:
    if not isinstance(aval.dtype, np.dtype):
        raise ExportError("ONNX has no random keys; export a model in eval mode")
    return Tensor.of(np.asarray(array, aval.dtype), aval)


@dataclasses.dataclass(frozen=True, eq=False)
class _Attributes:
    """Hashable, as a primitive's parameters must be."""

    values: dict[str, Any]


_node_p = core.Primitive("onnx_node")
_node_p.multiple_results = True
_node_p.def_abstract_eval(lambda *_, kind, avals, attributes: avals)


@rule("onnx_node")
def _(graph: Graph, _: Any, *inputs: Tensor, kind: str, avals: Any, attributes: _Attributes) -> Any:
    return list(graph.multi_op(kind, inputs, len(avals), **attributes.values))
