"""The operations that a function ran, and where the rows lie in each of its values."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from jaxseq.ragged.tokenwise.axes import Params, Shape, batch_axes, others


class Rows(NamedTuple):
    """The axis that runs over the rows. A reshape may merge others into it."""

    axis: int = 0
    stride: int = 1
    """How many consecutive entries of the axis belong to one row."""


@dataclasses.dataclass(eq=False)
class Node:
    """One array of a computation."""

    type: jax.core.ShapedArray
    value: Any = None
    """The array itself, unless it exists only inside a compiled function."""
    rows: Rows | None = None
    """`None` unless it depends on the tokens."""
    step: Step | None = None


@dataclasses.dataclass(eq=False)
class Step:
    """One call of a primitive."""

    primitive: Primitive
    params: Params
    inputs: Sequence[Node]
    outputs: Sequence[Node]


class Route(NamedTuple):
    """Where the rows lie in each input of a step, and in its outputs."""

    inputs: tuple[Rows | None, ...]
    output: Rows


class MixesRowsError(ValueError):
    """A function that must treat each row alone does not, or not provably."""


def constant(value: Any) -> Node:
    """A node for an array that does not depend on the tokens."""
    return Node(jax.typeof(value), value)


_CALLS = {"jit", "closed_call", "call", "eval_jaxpr", "remat2"}
_IDENTITIES = {"optimization_barrier", "device_put", "pvary"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}


@dataclasses.dataclass(frozen=True)
class Graph:
    """Builds the nodes of a computation on `rows` rows, and refuses a step that mixes them."""

    rows: int

    def add(
        self, primitive: Primitive, params: Params, inputs: Sequence[Node], types: Sequence[Any]
    ) -> Sequence[Node]:
        """Returns the outputs of one more step, which have these `types`."""
        name, on_tokens = primitive.name, any(x.rows for x in inputs)
        if name in _IDENTITIES:
            return inputs
        # Other calls, such as an initializer's, are large and hold nothing of interest.
        if name in _CALLS and (on_tokens or any(self.rows in t.shape for t in types)):
            return self.inline(params.get("jaxpr", params.get("call_jaxpr")), inputs)
        step = Step(primitive, params, inputs, [Node(type) for type in types])
        placed = self._follow(step) if on_tokens and types else [None] * len(types)
        for node, rows in zip(step.outputs, placed, strict=True):
            node.step, node.rows = step, rows
        return step.outputs

    def inline(self, jaxpr: Any, inputs: Sequence[Node]) -> list[Node]:
        """Adds all the steps of a jaxpr, closed or not, and returns its outputs."""
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        nodes = dict(zip(variables, [*map(constant, constants), *inputs], strict=True))

        def read(atom: Any) -> Node:
            return constant(atom.val) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            types = [variable.aval for variable in eqn.outvars]
            outputs = self.add(eqn.primitive, eqn.params, list(map(read, eqn.invars)), types)
            nodes.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def route_to(self, step: Step, output: Rows) -> Route | None:
        """How the rows reach this place in the outputs of `step`, if each does so alone."""
        if step.primitive.name == "reshape":
            rows = self._reshaped(step, output, step.outputs[0], step.inputs[0])
            return rows and Route((rows,), output)
        return next((r for r in _routes(step, output.stride) if r.output == output), None)

    def _follow(self, step: Step) -> Sequence[Rows | None]:
        name, inputs = step.primitive.name, step.inputs
        if name in _CUSTOM:
            return [y.rows for y in self.inline(step.params["call_jaxpr"], inputs)]
        if name == "cond":
            branches = [self.inline(branch, inputs[1:]) for branch in step.params["branches"]]
            return [_agreed(name, nodes) for nodes in zip(*branches, strict=True)]
        if name in ("while", "scan"):
            return self._follow_while(step) if name == "while" else self._follow_scan(step)
        given = [(i, x.rows) for i, x in enumerate(inputs) if x.rows]
        if name == "reshape":
            rows = self._reshaped(step, given[0][1], inputs[0], step.outputs[0])
            routes = [Route((given[0][1],), rows)] if rows else []
        else:
            routes = [*_routes(step, given[0][1].stride), *self._indexed_by_row(step)]
        for route in routes:
            if all(route.inputs[i] == rows for i, rows in given):
                for x, rows in zip(inputs, route.inputs, strict=True):
                    self.check_shared(x, rows)
                return [route.output] * len(step.outputs)
        raise _refusal(name, known=name == "reshape" or _batch_axes(step) is not None)

    def check_shared(self, node: Node, rows: Rows | None) -> None:
        """Refuses values that vary with a row's place in the buffer, which its neighbours set."""
        inexact = jnp.issubdtype(node.type.dtype, jnp.inexact)
        if rows and not node.rows and inexact and self._is_numbered(node, rows):
            raise _refusal("iota")

    def _is_numbered(self, node: Node, rows: Rows) -> bool:
        """Whether `node` differs from row to row, and only through an `arange`."""
        pending, found = [(node, rows)], set()
        seen: set[tuple[Node, Rows]] = set()
        while pending:
            node, rows = pending.pop()
            step = node.step
            route = None if step is None else self.route_to(step, rows)
            if step is None or route is None:
                found.add(step is not None and step.primitive.name == "iota")
                continue
            fresh = {(x, at) for x, at in zip(step.inputs, route.inputs, strict=True) if at}
            pending += fresh - seen
            seen |= fresh
        return found == {True}

    def _reshaped(self, step: Step, rows: Rows, before: Node, after: Node) -> Rows | None:
        if step.params["dimensions"] is not None:
            return None
        stride = rows.stride * math.prod(before.type.shape[rows.axis + 1 :])
        if stride == 0:  # Tokens that hold nothing cannot be mixed.
            return Rows()
        for axis, size in reversed(list(enumerate(after.type.shape))):
            if stride % size != 0:
                return Rows(axis, stride) if size % (stride * self.rows) == 0 else None
            stride //= size
        return None

    def _indexed_by_row(self, step: Step) -> Iterator[Route]:
        """Routes for `x[arange(rows), columns]` and its `.at`, where each row names itself."""
        name, dims = step.primitive.name, step.params.get("dimension_numbers")
        if dims is None or not name.startswith(("gather", "scatter")):
            return
        indices = step.inputs[1]
        joined = indices.step and indices.step.primitive.name == "concatenate"
        columns = indices.step.inputs if indices.step and joined else [indices]
        axes = dims.start_index_map if name == "gather" else dims.scatter_dims_to_operand_dims
        if len(columns) != len(axes):
            return
        for axis, column in zip(axes, columns, strict=True):
            if not self._counts_rows(column, Rows()):
                continue
            if name == "gather" and axis in dims.collapsed_slice_dims:
                place = others(step.outputs[0].type.ndim, dims.offset_dims)[0]
                yield Route((Rows(axis), Rows()), Rows(place))
            elif name != "gather" and axis in dims.inserted_window_dims:
                place = others(step.inputs[2].type.ndim, dims.update_window_dims)[0]
                yield Route((Rows(axis), Rows(), Rows(place)), Rows(axis))

    def _counts_rows(self, node: Node, rows: Rows) -> bool:
        """Whether `node` is `arange(rows)` along this axis, as indexing passes it on."""
        step = node.step
        if node.type.shape[rows.axis] != self.rows:
            return False
        if step is None:
            counting = np.arange(node.type.size)
            return _on_host(node.value) and np.array_equal(np.ravel(node.value), counting)
        name = step.primitive.name
        if name == "iota":
            return step.params["dimension"] == rows.axis
        if name == "select_n":  # Indexing adds the size to negative indices, and there are none.
            shifted = step.inputs[2].step
            if shifted is None or shifted.primitive.name != "add":
                return False
            size = shifted.inputs[1].value
            wraps = _on_host(size) and np.array_equal(size, self.rows)
            return wraps and all(
                self._counts_rows(x, rows) for x in (step.inputs[1], shifted.inputs[0])
            )
        route = self.route_to(step, rows)
        copies = name in ("broadcast_in_dim", "convert_element_type", "reshape", "stage")
        source = route.inputs[0] if copies and route else None
        return source is not None and self._counts_rows(step.inputs[0], source)

    def _follow_while(self, step: Step) -> Sequence[Rows | None]:
        params, inputs = step.params, step.inputs
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, _ = self._settle(
            "while", params["body_jaxpr"], inputs[first:second], inputs[second:]
        )
        self.inline(params["cond_jaxpr"], [*inputs[:first], *carry])
        return [x.rows for x in carry]

    def _follow_scan(self, step: Step) -> Sequence[Rows | None]:
        body = step.params["jaxpr"]
        whole = [
            x for x, t in zip(step.inputs, body.in_avals, strict=True) if x.type.ndim == t.ndim
        ]
        scanned = step.inputs[len(whole) :]
        carried = sum(
            y.type.ndim == t.ndim for y, t in zip(step.outputs, body.out_avals, strict=True)
        )
        if any(x.rows and x.rows.axis == 0 for x in scanned):
            # This is `lax.map` over the rows, if nothing passes from one to the next.
            if carried or _agreed("scan", step.inputs) != Rows() or any(x.rows for x in whole):
                raise _refusal("scan")
            return [Rows()] * len(step.outputs)
        types = body.in_avals[len(whole) :]
        slices = [Node(t, rows=_shift(x.rows, -1)) for x, t in zip(scanned, types, strict=True)]
        split = len(whole) - carried
        carry, ys = self._settle("scan", body, whole[:split], whole[split:], slices)
        return [x.rows for x in carry] + [_shift(y.rows, 1) for y in ys]

    def _settle(
        self,
        name: str,
        body: Any,
        constants: Sequence[Node],
        carry: Sequence[Node],
        slices: Sequence[Node] = (),
    ) -> tuple[Sequence[Node], Sequence[Node]]:
        """Follows a loop's body until the rows reach no more of its carry."""
        carry = [Node(x.type, rows=x.rows) for x in carry]
        outputs = self.inline(body, [*constants, *carry, *slices])
        grown = [
            Node(x.type, rows=_agreed(name, (x, y))) for x, y in zip(carry, outputs, strict=False)
        ]
        if [x.rows for x in grown] == [x.rows for x in carry]:
            return carry, outputs[len(carry) :]
        return self._settle(name, body, constants, grown, slices)


def _on_host(value: Any) -> bool:
    return value is not None and not isinstance(value, jax.Array)


def _batch_axes(step: Step) -> Any:
    shapes: list[Shape] = [x.type.shape for x in step.inputs]
    return batch_axes(step.primitive.name, step.params, shapes, step.outputs[0].type.shape)


def _routes(step: Step, stride: int) -> Iterator[Route]:
    for inputs, output in _batch_axes(step) or ():
        placed = (None if axis is None else Rows(axis, stride) for axis in inputs)
        yield Route(tuple(placed), Rows(output, stride))


def _agreed(name: str, nodes: Sequence[Node]) -> Rows | None:
    placed = {node.rows for node in nodes if node.rows}
    if len(placed) > 1:
        raise _refusal(name)
    return next(iter(placed), None)


def _shift(rows: Rows | None, by: int) -> Rows | None:
    return rows and Rows(rows.axis + by, rows.stride)


_INSTEAD = {
    ("conv", "reduce_window"): "`jaxseq.nn.Conv` or `sequence_conv`",
    ("reduce", "arg"): "`sequence_pool`, `sequence_softmax`, `x.sum()` or `jaxseq.nn.BatchNorm`",
    ("cum",): "`sequence_cumsum` or `linear_scan`",
    ("scan", "while"): "`scan_sequences`",
    ("rev",): "`sequence_reverse`",
    ("dot",): "`dot_product_attention` or `sequence_pool`",
    ("iota",): "`x.positions`, which restarts in each sequence,",
    ("reshape",): "`sequence_reshape`",
    ("",): "a sequence operation such as `sequence_slice`, `sequence_conv` or `sequence_pool`",
}


def _refusal(name: str, known: bool = True) -> MixesRowsError:
    if not known:
        return MixesRowsError(
            f"the function must treat each row alone, and nothing shows that `{name}` does. "
            "Write it with other operations, or run it on one token with `jax.lax.map`."
        )
    instead = next(advice for starts, advice in _INSTEAD.items() if name.startswith(starts))
    return MixesRowsError(
        f"the function must treat each row alone, but `{name}` mixes rows, so tokens would see "
        f"other sequences and spare rows. Use {instead} instead."
    )
