"""Export to ONNX, with real loops. It needs the `onnx` extra."""

from jaxseq.onnx import (  # noqa: F401  (They enter their rules.)
    arithmetic,
    backends,
    bits,
    complex_numbers,
    control,
    indexing,
    products,
    reductions,
    shapes,
    special,
)
from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.exporting import export

__all__ = ["ExportError", "export"]
