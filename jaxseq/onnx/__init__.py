"""Export to ONNX, with real loops. It needs the `onnx` extra."""

from jaxseq.onnx import arithmetic, control, indexing, shapes  # noqa: F401  (They enter rules.)
from jaxseq.onnx.exporting import export
from jaxseq.onnx.graph import ExportError

__all__ = ["ExportError", "export"]
