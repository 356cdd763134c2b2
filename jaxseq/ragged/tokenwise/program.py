"""Rewrites a graph as a program that runs on any number of rows.

Programs are compared by structure and hold no arrays, so equal layers share one trace.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxseq.core.loops import vary_like, varying_axes
from jaxseq.core.numerics import product
from jaxseq.ragged.tokenwise.graph import Graph, Node, Route, Rows, Step

type Arrays = Sequence[jax.Array]
type Use = tuple[Node, Rows | None]
"""A node, and the axis along which a chunk needs only its own rows of it, if any."""

_SAVED_PRODUCT_DEPTH = 512
"""A product that sums this many terms costs more to repeat than to store for the gradient."""


class FixedSizeError(Exception):
    """The graph has a step that cannot be rewritten for another number of rows."""


@dataclasses.dataclass(frozen=True)
class _Scalar:
    """A constant, compared by its type and bits."""

    value: Any = dataclasses.field(compare=False)
    key: tuple[Any, bytes]


class _Instruction(NamedTuple):
    operation: Primitive | _CustomDerivative
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[int | _Scalar, ...]
    """Indices into the program's arguments and the results of earlier instructions."""
    resized: tuple[str, int] | None
    """The parameter that is a shape, and the entry of it that grows with the rows."""
    saved: bool = False


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Program:
    """A token-wise function of some arrays, as it ran on `rows` rows."""

    rows: int
    instructions: tuple[_Instruction, ...]
    outputs: tuple[int | _Scalar, ...]

    def __call__(
        self, size: int, arguments: Arrays, saved: Arrays | None = None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Runs on `size` rows. Returns the outputs, and the products that are worth saving.

        Given those of an earlier run as `saved`, it only differentiates them.
        """
        values, earlier = list(arguments), iter(saved or ())
        products: list[jax.Array] = []
        sharded = varying_axes(arguments)

        def read(index: int | _Scalar) -> jax.Array:
            return index.value if isinstance(index, _Scalar) else values[index]

        for instruction in self.instructions:
            inputs = list(map(read, instruction.inputs))
            results = self._run(instruction, size, vary_like(inputs, inputs) if sharded else inputs)
            if instruction.saved:
                results = [_recall(*results, next(earlier))] if saved else results
                products += results
            values += results
        return list(map(read, self.outputs)), products

    def _run(self, instruction: _Instruction, size: int, inputs: Arrays) -> Arrays:
        operation, params = instruction.operation, dict(instruction.params)
        if isinstance(operation, _CustomDerivative):
            return operation(size, inputs)
        if instruction.resized:
            name, axis = instruction.resized
            shape = params[name]
            params[name] = (*shape[:axis], shape[axis] // self.rows * size, *shape[axis + 1 :])
        if operation is jax.lax.dot_general_p and _is_plain_product(params, inputs):
            return [product(*inputs).astype(params["preferred_element_type"] or inputs[0].dtype)]
        results = operation.bind(*inputs, **operation.get_bind_params(params))
        return results if operation.multiple_results else [results]


def compile_graph(
    graph: Graph, outputs: Sequence[Node], sources: Sequence[Node]
) -> tuple[Program, list[jax.Array], list[jax.Array]]:
    """Returns a program for `outputs`, and its arguments: whole arrays, and then rows.

    The rows are those of `sources`, and of any other array with an entry for each row, such as a
    dropout mask. That is drawn once, and each chunk reads its own part.
    """
    wanted: list[Use] = [(node, Rows()) for node in outputs]

    def is_on_hand(node: Node, rows: Rows | None) -> bool:
        return node.value is not None and rows in (None, Rows())

    @functools.cache
    def can_be_rebuilt(node: Node, rows: Rows | None) -> bool:
        route = graph.route_to(node.step, rows) if node.step and rows else None
        if node.step is None or (rows and not route):
            return False
        return all(is_on_hand(*use) or can_be_rebuilt(*use) for use in _uses(node.step, route))

    def is_argument(node: Node, rows: Rows | None) -> bool:
        if node.rows:
            # If each chunk read all the tokens, the gradient would take quadratic time.
            return node in sources and rows == node.rows
        # A chunk rebuilds what it can, such as a broadcast bias, rather than read it from memory.
        return is_on_hand(node, rows) and not (rows and can_be_rebuilt(node, rows))

    arguments, steps = _schedule(graph, wanted, is_argument)
    whole = [node for node, rows in arguments if rows is None]
    split = [node for node, rows in arguments if rows]
    if not split or any(node.type.shape[0] != graph.rows for node in split):
        raise FixedSizeError
    program = _assemble(graph, sorted(arguments, key=lambda use: bool(use[1])), steps, wanted)
    return program, [node.value for node in whole], [node.value for node in split]


def _schedule(
    graph: Graph, wanted: Sequence[Use], is_argument: Callable[[Node, Rows | None], bool]
) -> tuple[list[Use], dict[tuple[Step, Rows | None], Route | None]]:
    """The arguments that `wanted` depends on, and the steps in between in an order that runs."""
    arguments: list[Use] = []
    steps: dict[tuple[Step, Rows | None], Route | None] = {}
    seen: set[Use] = set()
    pending: list[tuple[Iterator[Use], Any, Route | None]] = [(iter(wanted), None, None)]
    while pending:  # Depth first, without recursion, since a graph may be very deep.
        use = next(pending[-1][0], None)
        if use is None:
            _, key, route = pending.pop()
            steps |= {key: route} if key else {}
        elif use not in seen and not _is_scalar(use[0]):
            seen.add(use)
            if is_argument(*use):
                arguments.append(use)
                continue
            step, route = _producer(graph, *use)
            pending.append((iter(_uses(step, route)), (step, _key(step, use[1])), route))
    return arguments, steps


def _producer(graph: Graph, node: Node, rows: Rows | None) -> tuple[Step, Route | None]:
    step = node.step
    if step is None or (node.rows and node.rows != rows):
        raise FixedSizeError
    if _has_custom_derivative(step):
        if rows != node.rows:
            raise FixedSizeError
        return step, Route(tuple(x.rows for x in step.inputs), Rows())
    route = rows and graph.route_to(step, rows)
    if rows and not route:
        raise FixedSizeError
    return step, route


def _has_custom_derivative(step: Step) -> bool:
    return step.primitive.name == "custom_jvp_call" and any(x.rows for x in step.inputs)


def _key(step: Step, rows: Rows | None) -> Rows | None:
    """A custom function runs once, wherever the rows lie in each of its outputs."""
    return None if _has_custom_derivative(step) else rows


def _uses(step: Step, route: Route | None) -> list[Use]:
    places = route.inputs if route else [None] * len(step.inputs)
    return list(zip(step.inputs, places, strict=True))


def _assemble(
    graph: Graph,
    arguments: Sequence[Use],
    steps: dict[tuple[Step, Rows | None], Route | None],
    wanted: Sequence[Use],
    nested: bool = False,
) -> Program:
    slots = {use: index for index, use in enumerate(arguments)}
    count, instructions = len(arguments), []
    needed = _needed_by_gradient([step for step, _ in steps])

    def find(use: Use) -> int | _Scalar:
        node = use[0]
        if _is_scalar(node):
            return _Scalar(node.value, (node.type, np.asarray(node.value).tobytes()))
        return slots[use]

    for (step, rows), route in steps.items():
        inputs = tuple(map(find, _uses(step, route)))
        if custom := _has_custom_derivative(step):
            derivative = _CustomDerivative.of(graph, step, nested)
            instructions.append(_Instruction(derivative, (), inputs, None))
        else:
            saved = step.outputs[0] in needed and _is_deep_product(step)
            params, resized = tuple(step.params.items()), route and _resized(step, route)
            instructions.append(_Instruction(step.primitive, params, inputs, resized, saved))
        for index, node in enumerate(step.outputs, count):
            slots.setdefault((node, node.rows if custom else rows), index)
        count += len(step.outputs)
    return Program(graph.rows, tuple(instructions), tuple(map(find, wanted)))


def _is_scalar(node: Node) -> bool:
    return (
        node.type.shape == () and node.value is not None and not isinstance(node.value, jax.Array)
    )


def _resized(step: Step, route: Route) -> tuple[str, int] | None:
    name = step.primitive.name
    if name == "gather":
        rows = route.inputs[0]
        sliced = rows and step.params["slice_sizes"][rows.axis] > 1
        return ("slice_sizes", rows.axis) if rows and sliced else None
    shapes = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}
    shapes |= {"slice": "limit_indices", "dynamic_slice": "slice_sizes"}
    return (shapes[name], route.output.axis) if name in shapes else None


def _needed_by_gradient(steps: Sequence[Step]) -> set[Node]:
    """The nodes that a backward pass must know: all but those that are only added to outputs."""
    needed: set[Node] = set()
    for step in reversed(steps):
        scaled = step.primitive.name in ("mul", "div") and _is_scalar(step.inputs[1])
        linear = scaled or step.primitive.name in ("add", "convert_element_type", "select_n")
        if not (linear or step.primitive.name in _MOVES) or needed.intersection(step.outputs):
            needed.update(step.inputs)
    return needed


_MOVES = {"reshape", "transpose", "slice", "split", "concatenate"}


def _is_deep_product(step: Step) -> bool:
    if step.primitive is not jax.lax.dot_general_p or step.outputs[0].rows != Rows():
        return False
    (summed, _), _ = step.params["dimension_numbers"]
    return np.prod([step.inputs[0].type.shape[axis] for axis in summed]) >= _SAVED_PRODUCT_DEPTH


def _is_plain_product(params: dict[str, Any], inputs: Arrays) -> bool:
    x, kernel = map(jax.typeof, inputs)
    matrices = (x.ndim, kernel.ndim) == (2, 2) and params["dimension_numbers"][0] == ((1,), (0,))
    floats = x.dtype == kernel.dtype and jnp.issubdtype(x.dtype, jnp.floating)
    return matrices and floats and not (params["dimension_numbers"][1][0] or params["precision"])


@jax.custom_jvp
def _recall(computed: jax.Array, saved: jax.Array) -> jax.Array:
    """`saved`, with the derivative of `computed`, which the compiler then need not compute."""
    return saved


_recall.defjvps(lambda tangent, *_: tangent, None)


@dataclasses.dataclass(frozen=True)
class _CustomDerivative:
    """A `jax.custom_jvp` function, such as `relu`, whose rule must be resized along with it."""

    function: Program
    rule: Callable[[], Program] = dataclasses.field(compare=False)
    key: Program | None
    """The rule. It calls the function again, so rules within rules are made only on demand."""

    @classmethod
    def of(cls, graph: Graph, step: Step, nested: bool) -> _CustomDerivative:
        primitive, params = step.primitive, step.params
        inputs = [Node(x.type, rows=x.rows) for x in step.inputs]
        outputs = [Node(y.type, rows=y.rows) for y in step.outputs]

        def tangents_of(primals: Arrays, tangents: Arrays) -> Arrays:
            def call(*floats: jax.Array) -> Arrays:
                moving = iter(floats)
                args = [next(moving) if _is_float(x) else x for x in primals]
                results = primitive.bind(*args, **primitive.get_bind_params(params))
                return list(filter(_is_float, results))

            return jax.jvp(call, list(filter(_is_float, primals)), tangents)[1]

        @functools.cache
        def rule() -> Program:
            moving = [Node(x.type, rows=x.rows) for x in inputs if _is_float(x.type)]
            jaxpr = jax.make_jaxpr(tangents_of)([x.type for x in inputs], [x.type for x in moving])
            floats = [y for y in outputs if _is_float(y.type)]
            return _from_jaxpr(graph, jaxpr, [*inputs, *moving], floats)

        if params["num_consts"]:  # JAX cannot differentiate the values that it closes over.
            raise FixedSizeError
        function = _from_jaxpr(graph, params["call_jaxpr"], inputs, outputs)
        return cls(function, rule, None if nested else rule())

    def __call__(self, size: int, inputs: Arrays) -> Arrays:
        run: jax.custom_jvp[Arrays] = jax.custom_jvp(lambda *xs: self.function(size, xs)[0])

        @run.defjvp
        def _(primals: Arrays, tangents: Arrays) -> tuple[Arrays, list[Any]]:
            moving = compress(tangents, map(_is_float, primals))
            outputs, pushed = run(*primals), iter(self.rule()(size, [*primals, *moving])[0])
            return outputs, [
                next(pushed) if _is_float(y) else np.zeros(y.shape, jax.dtypes.float0)
                for y in outputs
            ]

        return run(*inputs)


def _from_jaxpr(graph: Graph, jaxpr: Any, inputs: list[Node], like: Sequence[Node]) -> Program:
    """The program of a jaxpr, whose outputs hold the rows where those of `like` do."""
    arguments: list[Use] = [(x, x.rows) for x in inputs]
    wanted: list[Use] = list(zip(graph.inline(jaxpr, inputs), (y.rows for y in like), strict=True))
    _, steps = _schedule(graph, wanted, lambda *use: use in arguments)
    return _assemble(graph, arguments, steps, wanted, nested=True)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)
