"""Calls a function once, for real, and builds the graph of what it does.

Tracing it with `jax.make_jaxpr` would not do. An NNX module may not change its state inside a new
trace, Linen's `init` could not keep the weights it draws, and a second call would draw them again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Literal, Primitive, set_current_trace, take_current_trace

from jaxseq.ragged.tokenwise.graph import Graph, MixesRowsError, Node, Rows, constant

# This is part of jit's cache key. Without it, an eager call of a function that is already
# compiled would go straight to its executable, and the recorder would not see it.
_recording = jax.make_user_context(default_value=False)


def record(
    graph: Graph, fn: Callable[..., Any], rows: Sequence[jax.Array]
) -> tuple[Any, list[Node], list[Node]]:
    """Returns `fn(*rows)`, the nodes of `rows`, and the nodes of the result's leaves."""
    with take_current_trace() as parent:
        recorder = _Recorder(parent, graph)
    inputs = [recorder.nodes.setdefault(id(x), Node(jax.typeof(x), x, Rows())) for x in rows]
    with _recording(True), set_current_trace(recorder):
        results = fn(*rows)
    return results, inputs, [recorder.node(y) for y in jax.tree.leaves(results)]


class _Recorder(jax.core.Trace):
    """Hands every primitive on to the trace that was current before, and notes it."""

    def __init__(self, parent: Any, graph: Graph) -> None:
        super().__init__()
        self.parent, self.graph = parent, graph
        # Flax tells traces apart by this reference, so to Flax we are still the parent.
        self._weakref, self.requires_low = parent._weakref, parent.requires_low
        self.nodes: dict[int, Node] = {}
        self._alive: list[Any] = []  # An id is unique only while its object lives.

    def node(self, value: Any) -> Node:
        return self.nodes.get(id(value)) or constant(value)

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        with _recording(False), set_current_trace(self.parent):
            results = primitive.bind(*args, **params)
        self._note(primitive, params, args, results if primitive.multiple_results else [results])
        return results

    def process_custom_jvp_call(self, primitive: Any, *given: Any, **params: Any) -> Any:
        """JAX passes Python functions here, so they are also traced to a form that we can read."""
        *functions, args = given
        call = partial(primitive.bind, subfuns=tuple(functions), **params)
        with _recording(False), set_current_trace(self.parent):
            staged = jax.make_jaxpr(call)(*args)
            for store in filter(None, functions[0].stores):  # JAX expects each to run only once.
                store.reset()
            results = call(*args)
        (eqn,) = staged.jaxpr.eqns
        variables = [*staged.jaxpr.constvars, *staged.jaxpr.invars]
        values = dict(zip(variables, [*staged.consts, *args], strict=True))
        inputs = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        self._note(eqn.primitive, eqn.params, inputs, results)
        return results

    process_custom_vjp_call = process_custom_jvp_call

    def process_call(self, primitive: Any, fn: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return fn.call_wrapped(*args)

    def process_shard_map(self, primitive: Any, fn: Any, args: Any, **params: Any) -> Any:
        raise MixesRowsError("the function may not call `shard_map`. Call `map` inside it.")

    def stage_value(self, value: Any) -> Any:
        return value if id(value) in self.nodes else self.parent.stage_value(value)

    def _note(self, primitive: Primitive, params: Any, args: Any, values: Sequence[Any]) -> None:
        types = list(map(jax.typeof, values))
        nodes = self.graph.add(primitive, params, list(map(self.node, args)), types)
        for node, value in zip(nodes, values, strict=True):
            node.value = value if node.value is None else node.value
            self.nodes.setdefault(id(value), node)
        self._alive += values
