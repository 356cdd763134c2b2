"""The library's operations in ONNX: native nodes, and sizes that follow the data."""

from jaxseq.onnx.backends import (  # noqa: F401  (They register.)
    attention,
    convolution,
    ctc,
    norms,
    recurrence,
)
