"""The dtypes in which ONNX Runtime can run each kind of node.

The ONNX standard allows many more, but a model that uses them does not load.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.typing import DTypeLike

from jaxseq.onnx.errors import ExportError

_FLOATS = "float32 float64"
_SIGNED = f"{_FLOATS} int32 int64"
_WIDE = f"{_SIGNED} uint32 uint64"
_UNSIGNED = "uint8 uint16 uint32 uint64"
_INTEGERS = f"int8 int16 int32 int64 {_UNSIGNED}"
_NUMBERS = f"{_FLOATS} {_INTEGERS}"
_ALL = f"bool float16 bfloat16 {_NUMBERS}"

_KINDS = {
    _ALL: "Cast Compress Concat Flatten Gather GatherElements GatherND Identity If Loop Reshape "
    "ScatterND Shape Slice Split Squeeze Transpose Unsqueeze",
    f"bool {_NUMBERS}": "Equal Expand Tile",
    _NUMBERS: "Abs Add Div Greater GreaterOrEqual Less LessOrEqual Mod Mul Sign Sub",
    _WIDE: "Max Min ScatterElements",
    f"bool {_WIDE}": "Pad",
    _SIGNED: "ArgMax ArgMin Clip CumSum Einsum MatMul Neg Pow Range ReduceMax ReduceMin "
    "ReduceSum TopK Trilu Where",
    _FLOATS: "Ceil Cos DFT Exp Floor Gemm IsInf IsNaN LayerNormalization Log LogSoftmax Reciprocal "
    "ReduceL1 ReduceLogSumExp ReduceMean ReduceProd Relu Round Sigmoid Sin Softmax Sqrt Tanh",
    _INTEGERS: "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor",
    "uint8 uint32 uint64": "BitShift",
    "bool": "And Not Or Xor",
}
_DTYPES = {kind: dtypes.split() for dtypes, kinds in _KINDS.items() for kind in kinds.split()}
"""A kind that is not listed runs in float32."""

_PREDICATES = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
# These give the same bits whether or not they read the top bit as a sign.
_SIGN_BLIND = ("CumSum", "MatMul", "Neg", "Where")


def check_dtype(dtype: DTypeLike) -> None:
    if not isinstance(dtype, np.dtype):
        raise ExportError("ONNX has no random keys; export a model in eval mode")
    if dtype.name not in _ALL.split():
        raise ExportError(f"ONNX Runtime cannot compute with {dtype}")


def working_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    """The dtype in which a node does the work of `dtype`: itself, or one that holds its values."""
    if jnp.issubdtype(dtype, jnp.floating):
        wider = ["float32"] if dtype.itemsize < 4 else []
    else:
        wider = [name for name in ("int32", "uint32", "int64") if np.can_cast(dtype, name)]
        wider += ["int64"] if kind in _SIGN_BLIND else []
    for name in (dtype.name, *wider):
        if name in _DTYPES.get(kind, ["float32"]):
            return jnp.dtype(name)
    raise ExportError(f"ONNX Runtime has no `{kind}` for {dtype}")


def result_dtypes(kind: str, dtype: np.dtype, count: int, attributes: Any) -> list[np.dtype]:
    """The dtypes of the `count` results of a node whose data has `dtype`."""
    match kind:
        case "If":
            return [x.dtype.numpy() for x in attributes["then_branch"].outputs]
        case "Loop":
            return [x.dtype.numpy() for x in attributes["body"].outputs[1:]]
        case "Cast":
            return [ir.DataType(attributes["to"]).numpy()]
        case "ArgMax" | "ArgMin" | "Shape":
            return [np.dtype(np.int64)]
        case "TopK":
            return [dtype, np.dtype(np.int64)]
    return [np.dtype(bool) if kind in _PREDICATES else dtype] * count
