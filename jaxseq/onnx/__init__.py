"""Export to ONNX, with real loops. It needs the `onnx` extra."""

from jaxseq.onnx import arithmetic, backends, control, indexing, shapes  # noqa: F401
from jaxseq.onnx.exporting import export
from jaxseq.onnx.graph import ExportError

__all__ = ["ExportError", "export"]
