"""An ONNX graph under construction, and the tensors that flow through it."""

import ast
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jaxseq.onnx.errors import ExportError, TransformedError
from jaxseq.onnx.kernels import check_dtype, result_dtypes, working_dtype

OPSET = 21
DATA_SIZE = "jaxseq_size"
"""How the names of the dimensions that follow the data begin."""

type Size = Any
"""An integer or a symbolic dimension, for which JAX has no public type."""
type Shape = tuple[Size, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A JAX value: an ONNX value, or an array that is known already."""

    source: Any
    shape: Shape
    dtype: np.dtype
    held: Shape
    """The shape of `source`. It has 1 where a broadcast has been put off, perhaps for good."""
    as_gate: Tensor | None = None
    """A faster form that rounds tiny values to 0, which is good enough where it gates a tensor."""

    @classmethod
    def of(cls, source: Any, like: Any) -> Tensor:
        return cls(source, like.shape, np.dtype(like.dtype), like.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def floating(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def constant(self) -> bool:
        """Whether its entries are known, though perhaps not its shape."""
        return isinstance(self.source, np.ndarray)

    @property
    def known(self) -> bool:
        return self.constant and is_static(self.shape)


type Lowered = Tensor | ir.Value | np.ndarray | Sequence[Lowered]
"""What a rule returns for the result of its primitive, or for each of several."""


def is_static(sizes: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(sizes)))


def is_complex(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jnp.complexfloating)


def as_real(like: Any) -> Any:
    """The shape and dtype in which ONNX holds a value. A complex one gets a last axis of 2."""
    if not is_complex(like):
        return like
    return jax.ShapeDtypeStruct((*like.shape, 2), np.finfo(like.dtype).dtype)


def element_type(dtype: Any) -> ir.DataType:
    check_dtype(np.dtype(dtype))
    return ir.DataType.from_numpy(np.dtype(dtype))


class Graph:
    """Collects nodes, and adds no node or constant twice. A loop's body sees its parent's."""

    def __init__(self, parent: Graph | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self.inputs: list[ir.Value] = []
        self.dimensions: dict[str, ir.Value] = dict(parent.dimensions) if parent else {}
        self.constants: dict[Any, ir.Value] = parent.constants if parent else {}
        self._seen: ChainMap[Any, Any] = parent._seen.new_child() if parent else ChainMap()
        self._numbers: Any = parent._numbers if parent else itertools.count()

    def input(self, like: Any, name: str | None = None) -> Tensor:
        check_dtype(as_real(like).dtype)
        self.inputs.append(value := self._describe(ir.Value(name=self._name()), like, name))
        return Tensor.of(value, like)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds a node. An input is a value, a tensor, an array, `None`, or a list of sizes."""
        return self.multi_op(kind, inputs, 1, **attributes)[0]

    def multi_op(self, kind: str, inputs: Any, count: int, **attributes: Any) -> Sequence[ir.Value]:
        """Adds a node with `count` results, between casts if the runtime lacks its dtype."""
        values = [self.value(x) for x in inputs]
        first = int(kind in ("Where", "Loop"))  # The first input that holds data.
        dtype = values[first].meta["dtype"]
        dtypes = result_dtypes(kind, dtype, count, attributes)
        if (working := working_dtype(kind, dtype)) != dtype:
            values[first:] = [
                self.cast(x, working) if x is not None and x.meta["dtype"] == dtype else x
                for x in values[first:]
            ]
            results = self.multi_op(kind, values, count, **attributes)
            return list(map(self.cast, results, dtypes, strict=True))
        attributes = {
            k: x.item() if isinstance(x, np.generic) else x for k, x in attributes.items()
        }
        plain = [x if isinstance(x, ir.Graph) else repr(x) for x in attributes.values()]
        key = kind, count, *values, *attributes, *plain
        if key not in self._seen:
            outputs = [ir.Value(name=self._name()) for _ in range(count)]
            for output, result in zip(outputs, dtypes, strict=True):
                output.meta["dtype"] = result
            self.nodes.append(ir.node(kind, values, attributes, outputs=outputs, name=self._name()))
            self._seen[key] = outputs
        return self._seen[key]

    def cast(self, x: Any, dtype: Any) -> ir.Value:
        value = self.value(x)
        if value.meta["dtype"] == dtype:
            return value
        return self.op("Cast", value, to=int(element_type(dtype)))

    def reshape(self, x: Any, shape: Shape) -> ir.Value:
        return self.op("Reshape", x, list(shape), allowzero=1)

    def value(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            held = self.value(x.source)
            return held if x.held == x.shape else self.op("Expand", held, list(x.shape))
        if isinstance(x, list):
            if is_static(x):
                return self._constant(np.array(x, np.int64))
            sizes = [self._size(ast.parse(str(n).replace("^", "**"), mode="eval").body) for n in x]
            return self.op("Concat", *sizes, axis=0) if sizes[1:] else sizes[0]
        return self._constant(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x

    def finish(self, outputs: Sequence[Tensor], names: Sequence[str] = ()) -> ir.Graph:
        results = []
        for x, name in itertools.zip_longest(outputs, names):
            # An output must be a node's own, even if it is an input or is returned twice.
            results.append(self._describe(ir.Value(name=self._name()), x, name))
            self.nodes.append(
                ir.node("Identity", [self.value(x)], outputs=results[-1:], name=self._name())
            )
        return ir.Graph(
            self.inputs, results, nodes=self.nodes, name=self._name(), opset_imports={"": OPSET}
        )

    def _describe(self, value: ir.Value, like: Any, name: str | None) -> ir.Value:
        """Only the model's own inputs and outputs have names, and named dimensions."""
        if name and is_complex(like):
            raise ExportError(f"`{name}` is {like.dtype}; pass its real and imaginary parts apart")
        like = as_real(like)
        sizes = [n if is_static(n) else name and str(n) for n in like.shape]
        value.name, value.shape = name or value.name, ir.Shape(sizes)
        value.type = ir.TensorType(element_type(like.dtype))
        value.meta["dtype"] = np.dtype(like.dtype)
        return value

    def _name(self) -> str:
        return f"_{next(self._numbers)}"

    def _constant(self, array: np.ndarray) -> ir.Value:
        if is_complex(array):
            array = np.stack([array.real, array.imag], axis=-1)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            check_dtype(array.dtype)
            tensor = ir.tensor(np.array(array, order="C"), name=self._name())
            self.constants[key] = self._describe(
                ir.Value(name=tensor.name, const_value=tensor), array, None
            )
        return self.constants[key]

    def _size(self, term: ast.expr) -> ir.Value:
        """Computes a symbolic dimension, from the formula that JAX prints, as an int64 `[1]`."""
        match term:
            case ast.Constant(value=number):
                return self.value([number])
            case ast.Name(id=name) if name in self.dimensions:
                return self.dimensions[name]
            case ast.Name(id=name) if name.startswith(DATA_SIZE):
                raise TransformedError  # A gradient dropped its definition, as having no use.
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.op("Neg", self._size(operand))
            case ast.BinOp(left=left, op=operator, right=right):
                kinds = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
                return self.op(kinds[type(operator)], self._size(left), self._size(right))
            case ast.Call(func=ast.Name(id="floordiv" | "mod" as name), args=args):
                top, bottom = map(self._size, args)
                bottom = self.op("Max", bottom, [1])  # JAX assumes that no dimension is 0.
                rest = self.op("Mod", top, bottom)
                return rest if name == "mod" else self.op("Div", self.op("Sub", top, rest), bottom)
            case ast.Call(func=ast.Name(id="max" | "min" as name), args=args):
                return self.op(name.title(), *map(self._size, args))
        raise ExportError(f"the dimension `{ast.unparse(term)}` is not the size of an input's axis")
