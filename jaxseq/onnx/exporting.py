"""`export`: from a function and its arguments to a model."""

import contextlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import jax
import onnx_ir as ir
from onnx_ir.passes import common

from jaxseq.core.backends import exporter
from jaxseq.onnx.branches import refusing_branches
from jaxseq.onnx.errors import ExportError, TransformedError
from jaxseq.onnx.graph import Graph, is_static
from jaxseq.onnx.lowering import lower
from jaxseq.onnx.sizes import OnnxExporter

_IR_VERSION = 10
_MOST_AXES_TO_TELL_APART = 6


def export(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn` as an ONNX `ModelProto`. The weights that it closes over become constants.

    Args:
        fn: A function or a module in eval mode.
        *args: Pytrees, such as a `Ragged`, of arrays or `jax.ShapeDtypeStruct`s. The model has an
            input for each leaf, in order, and an output for each leaf of the result. A struct's
            shape is kept as it is, symbolic dimensions included. The first two axes of an array,
            such as `[batch, time]`, become symbolic wherever `fn` allows.

    Raises:
        ExportError: ONNX Runtime could not load the model, or would compute another function.

    Example:
        >>> lstm = jaxseq.nn.LSTM(4, 6, rngs=nnx.Rngs(0))
        >>> proto = jaxseq.onnx.export(lstm, jnp.ones((3, 5, 4)), jnp.array([5, 0, 2]))
        >>> [x.name for x in proto.graph.input], "LSTM" in [x.op_type for x in proto.graph.node]
        (['x', 'lengths'], True)
    """
    with contextlib.suppress(TransformedError):
        return _export(fn, args, native=True)
    return _export(fn, args, native=False)


def _export(fn: Callable[..., Any], args: Sequence[Any], native: bool) -> Any:
    """Unless `native`, layers become the loops that XLA runs on a CPU, which are slower in ONNX."""
    leaves, tree = jax.tree.flatten(args)
    given = [x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves]
    symbolic = (size for x in given for size in x.shape if not is_static(size))
    scope = next((size.scope for size in symbolic), jax.export.SymbolicScope())

    def trace(shapes: Sequence[Any]) -> Any:
        types = (
            jax.ShapeDtypeStruct(shape, x.dtype, weak_type=x.weak_type)
            for shape, x in zip(shapes, given, strict=True)
        )
        return _trace(fn, jax.tree.unflatten(tree, types), scope, native)

    jaxpr, results = _trace_loosely(trace, leaves, [x.shape for x in given], scope)
    graph = Graph()
    names = _names(args, _argument_names(fn, len(args)))
    inputs = list(map(graph.input, jaxpr.in_avals, names, strict=True))
    for x in reversed(inputs):
        for axis, size in enumerate(x.shape):
            if not is_static(size) and str(size).isidentifier():
                graph.dimensions[str(size)] = graph.op("Shape", x, start=axis, end=axis + 1)
    stem = "output" if not any(name.startswith("output") for name in names) else "_output"
    finished = graph.finish(lower(graph, jaxpr, inputs), _names([results], [stem]))
    for constant in graph.constants.values():
        finished.register_initializer(constant)
    model = ir.Model(finished, ir_version=_IR_VERSION, producer_name="jaxseq")
    return ir.to_proto(common.RemoveUnusedNodesPass()(model).model)


def _trace(
    fn: Callable[..., Any], args: Sequence[Any], scope: jax.export.SymbolicScope, native: bool
) -> Any:
    """Returns the jaxpr, and the shapes of the results in their pytree."""
    try:
        with exporter(OnnxExporter(scope) if native else None), refusing_branches(scope):
            # The lambda hides `fn` from JAX's cache of traces.
            return jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    except flax.errors.TraceContextError as error:
        refusal = ExportError(
            "a module changes its state, as dropout and batch norm do in train mode; "
            "call its `.eval()` first"
        )
        for note in getattr(error, "__notes__", ()):  # They name the part of a layer that raised.
            refusal.add_note(note)
        raise refusal from error
    except jax.errors.InconclusiveDimensionOperation as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ExportError(f"it needs a fixed size for a symbolic axis. {cause}") from error


def _trace_loosely(trace: Callable[..., Any], leaves: Any, shapes: list[Any], scope: Any) -> Any:
    """Frees the leading axes of example arrays, in the smallest groups that `trace` accepts."""
    traced = trace(shapes)
    by_size = defaultdict(list)
    numbers = itertools.count()
    for index, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        for axis, size in enumerate(() if isinstance(leaf, jax.ShapeDtypeStruct) else shape[:2]):
            if size:  # JAX takes a symbolic size for at least 1, so `fn` might branch another way.
                by_size[size].append((index, axis))
    for axes in by_size.values():
        counts = range(1, len(axes) + 1) if len(axes) <= _MOST_AXES_TO_TELL_APART else [len(axes)]
        for group in (x for count in counts for x in itertools.combinations(axes, count)):
            if not is_static([shapes[index][axis] for index, axis in group]):
                continue
            (size,) = jax.export.symbolic_shape(f"size{next(numbers)}", scope=scope)
            freed = [
                tuple(size if (i, a) in group else n for a, n in enumerate(s))
                for i, s in enumerate(shapes)
            ]
            with contextlib.suppress(Exception):  # Whatever the error, `fn` needs more than this.
                traced, shapes = trace(freed), freed
    return traced


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"input{index}" for index in range(count)]


def _names(trees: Sequence[Any], stems: Sequence[str]) -> list[str]:
    """A name like `x.lengths` for each leaf."""
    return [
        f"{stem}.{jax.tree_util.keystr(path, simple=True, separator='.')}".removesuffix(".")
        for tree, stem in zip(trees, stems, strict=True)
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
