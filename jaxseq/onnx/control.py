"""Rules for calls, branches and loops."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Graph, Lowered, Size, Tensor, as_real
from jaxseq.onnx.lowering import Equation, lower, result_type, rule, trace
from jaxseq.onnx.shapes import flip
from jaxseq.ragged.segments import select_rows

_TRIP = jax.core.ShapedArray((), np.int64)
_CONDITION = jax.core.ShapedArray((), np.bool_)
_CALLS = (
    "checkpoint closed_call composite core_call custom_jvp_call custom_vjp_call custom_vmap_call "
    "eval_jaxpr jit remat remat2"
)


@rule(*_CALLS.split(), complex_too=True)
def _(graph: Graph, equation: Equation, *inputs: Tensor, **params: Any) -> Lowered:
    return lower(
        graph, next(params[x] for x in ("jaxpr", "call_jaxpr", "call") if x in params), inputs
    )


@rule("call_hi_primitive", complex_too=True)
def _(graph: Graph, _: Equation, *inputs: Tensor, _prim: Any) -> Lowered:
    """Newer versions of JAX keep some functions whole, with their definition in `expand`."""
    return trace(graph, lambda *xs: _prim.expand(*jax.tree.unflatten(_prim.in_tree, xs)), inputs)


@rule("jaxseq_tangent", complex_too=True)
def _(graph: Graph, equation: Equation, *inputs: Tensor, **params: Any) -> Lowered:
    """Forward mode through one of the library's kernels."""
    return trace(graph, functools.partial(equation.primitive.impl, **params), inputs)


@rule("platform_index")
def _(graph: Graph, equation: Equation, platforms: Any) -> Lowered:
    """Takes the CPU's branch, or else the default."""
    on_cpu = [index for index, names in enumerate(platforms) if names and "cpu" in names]
    if not on_cpu and None not in platforms:
        raise ExportError("`platform_dependent` has no branch for the CPU, and no default")
    index = on_cpu[0] if on_cpu else platforms.index(None)
    return Tensor.of(np.array(index, np.int32), result_type(equation))


@rule("cond", complex_too=True)
def _(
    graph: Graph,
    equation: Equation,
    index: Tensor,
    *operands: Tensor,
    branches: Any,
    branches_platforms: Any = None,
) -> Lowered:
    if index.known:
        return lower(graph, branches[int(index.source)], operands)

    def choose(graph: Graph, first: int) -> list[Tensor]:
        """Runs the branch `first` or a later one."""
        if first == len(branches) - 1:
            return lower(graph, branches[first], operands)
        taken = graph.op("Equal", index, np.int32(first))
        chosen = Graph(graph)
        other = Graph(graph)
        then = chosen.finish(lower(chosen, branches[first], operands))
        otherwise = other.finish(choose(other, first + 1))
        results = graph.multi_op(
            "If", [taken], len(equation.outvars), then_branch=then, else_branch=otherwise
        )
        return [Tensor.of(x, var.aval) for x, var in zip(results, equation.outvars, strict=True)]

    return choose(graph, 0) if equation.outvars else []


@rule("while", complex_too=True)
def _(
    graph: Graph,
    _: Equation,
    *inputs: Tensor,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> Lowered:
    for_cond, for_body, start = _split(inputs, cond_nconsts, body_nconsts)
    if not start:
        return []

    def wanted(graph: Graph, carry: Sequence[Tensor]) -> Tensor:
        return lower(graph, cond_jaxpr, [*for_cond, *carry])[0]

    def going_on(graph: Graph, carry: Sequence[Tensor]) -> Tensor:
        return trace(graph, lambda each: each.any(), [wanted(graph, carry)])[0]

    body = Graph(graph)
    _trip, _go, *carry = map(body.input, [_TRIP, _CONDITION, *start])
    after = lower(body, body_jaxpr, [*for_body, *carry])
    if cond_jaxpr.out_avals[0].ndim:  # Under `vmap`, examples that have finished stand still.
        moving = wanted(body, carry)
        after = [
            trace(body, select_rows, [moving, *pair])[0] for pair in zip(after, carry, strict=True)
        ]
    loop = body.finish([going_on(body, after), *after])
    return list(
        graph.multi_op("Loop", [None, going_on(graph, start), *start], len(start), body=loop)
    )


@rule("scan", complex_too=True)
def _(
    graph: Graph,
    equation: Equation,
    *inputs: Tensor,
    jaxpr: Any,
    length: Size,
    reverse: bool,
    **_: object,
) -> Lowered:
    results = [var.aval for var in equation.outvars]
    if not results:
        return []
    carried = _count_unstacked(results, jaxpr.out_avals)
    scanned = len(inputs) - _count_unstacked(inputs, jaxpr.in_avals)
    fixed, start, xs = _split(inputs, len(inputs) - scanned - carried, carried)
    count = graph.reshape([length], ())
    stacks = [graph.value(x) for x in xs]
    body = Graph(graph)
    trip, go, *carry = map(body.input, [_TRIP, _CONDITION, *start])
    index = body.op("Sub", np.int64(-1), trip) if reverse else trip
    picked = [body.op("Gather", stack, index, axis=0) for stack in stacks]
    slices = list(map(Tensor.of, picked, jaxpr.in_avals[len(inputs) - scanned :], strict=True))
    loop = body.finish([go, *lower(body, jaxpr, [*fixed, *carry, *slices])])
    outputs = graph.multi_op("Loop", [count, np.bool_(True), *start], len(results), body=loop)
    # With no trips, ONNX Runtime cannot know the shape of what would have been stacked.
    ys = [
        graph.reshape(y, as_real(like).shape)
        for y, like in zip(outputs[carried:], results[carried:], strict=True)
    ]
    return [*outputs[:carried], *(flip(graph, y, [0]) if reverse else y for y in ys)]


def _count_unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    """How many of a scan's inputs or outputs have the same rank as they have in its body."""
    return sum(x.ndim == y.ndim for x, y in zip(outside, inside, strict=True))


def _split(inputs: Sequence[Tensor], first: int, second: int) -> tuple[Sequence[Tensor], ...]:
    return inputs[:first], inputs[first : first + second], inputs[first + second :]
