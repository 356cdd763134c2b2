"""Dimensions that follow the data, which ONNX allows and XLA does not."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxseq.core.backends import exporter
from jaxseq.onnx.graph import DATA_SIZE, Graph, Lowered, Size, Tensor
from jaxseq.onnx.lowering import Equation, rule, stand_in


class OnnxExporter:
    """An `Exporter`. It serves one export, whose symbolic dimensions live in `scope`."""

    backend = "onnx"

    def __init__(self, scope: jax.export.SymbolicScope) -> None:
        self._scope, self._numbers = scope, itertools.count()

    def size(self, value: jax.Array) -> Any:
        name = f"{DATA_SIZE}{next(self._numbers)}"
        _size_p.bind(value, variable=name)
        return jax.export.symbolic_shape(name, scope=self._scope)[0]


def size_of(value: jax.Array) -> Any:
    """A symbolic dimension that equals the scalar `value`, in the export that is in progress."""
    return exporter.value.size(value)


def longest(lengths: jax.Array) -> Any:
    """A symbolic dimension for the longest of `lengths`, which is at least 1."""
    return size_of(lengths.max(initial=1))


def resize(x: jax.Array, rows: Size) -> jax.Array:
    """Cuts rows off the end, or adds rows of zeros."""
    return _resize_p.bind(x, rows=rows)


_resize_p = stand_in("onnx_resize")
_resize_p.def_abstract_eval(lambda x, rows: jax.core.ShapedArray((rows, *x.shape[1:]), x.dtype))
_size_p = stand_in("onnx_size")
_size_p.def_abstract_eval(lambda value, variable: value)


@rule("onnx_resize")
def _(graph: Graph, _: Equation, x: Tensor, rows: Size) -> Lowered:
    missing = graph.op("Max", [rows - x.shape[0]], [0])
    return graph.op(
        "Pad",
        graph.op("Slice", x, [0], [rows]),
        graph.op("Concat", [0], missing, axis=0),
        None,
        [0],
    )


@rule("onnx_size")
def _(graph: Graph, _: Equation, value: Tensor, variable: str) -> Lowered:
    graph.dimensions[variable] = graph.reshape(graph.cast(value, np.int64), (1,))
    return value
