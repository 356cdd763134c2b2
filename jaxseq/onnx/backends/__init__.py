"""The library's operations in ONNX: native nodes, and sizes that follow the data."""

from jaxseq.onnx.backends import attention, convolution, norms, recurrence  # noqa: F401  (They register.)
