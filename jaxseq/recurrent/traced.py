"""Cuts any cell function into the stages of a `StagedCell`, at its products with weights.

Those that need no state are then done for many steps at once, as a built-in cell's are. Nor
does the backward pass repeat those of the state itself at each step. Other products stay in
`activate`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jaxtyping import Array, PyTree

from jaxseq.core.checks import Axes, is_traced
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import index_tree
from jaxseq.recurrent.inputs import Rows, State, alike, describe, multiply, peek_trees

type Cell = Callable[[PyTree, State, Rows], tuple[State, Rows]]
"""`(params, state, x) -> (state, y)`, where all but `params` have a leading batch axis."""

_LINEAR = {"concatenate", "convert_element_type", "reshape", "slice", "split"}
"""What may lie between the state and a product of `mix`, which must be affine."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Stages:
    """Parts of a cell's trace for one row. Each takes the weights first."""

    project: Jaxpr
    """From the input to its products, and to whatever else later stages read of it."""
    operands: Jaxpr
    """From the state and those values, to the left operands of `products` and what passes by."""
    products: list[JaxprEqn]
    activate: Jaxpr
    """From the state, those products and what passed by, to the leaves of `results`."""
    results: jax.tree_util.PyTreeDef
    constants: list[Any]
    """A concrete value for each weight that the cell closes over, and `None` for the others."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedCell:
    """A `Cell` as a `StagedCell`. It is traced for one row, so it cannot mix sequences."""

    params: list[Array]
    captured: list[Array]
    """The tracers that the cell closes over, which get gradients as `params` do."""
    state_kernels: list[Array]
    """Any work on them, such as a cast or a weight norm, is done once and not at each step."""
    stages: _Stages = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, caller: str, name: str, cell: Cell, params: PyTree, state: State, x: Rows
    ) -> TracedCell:
        row = vary_like(peek_trees((state, x), jnp.zeros(1, jnp.int32)), x)
        traced, results = jax.make_jaxpr(cell, return_shape=True)(params, *row)
        _check_results(caller, name, row[0], results)
        leaves = jax.tree.leaves(params)
        trace = _Trace.of(traced.jaxpr, len(leaves), len(jax.tree.leaves(state)))
        constants = [None if is_traced(const) else const for const in traced.consts]
        stages = trace.cut(jax.tree.structure(results), constants)
        prepare = trace.between([], [product.invars[1] for product in stages.products])
        kernels = jax.core.eval_jaxpr(prepare, (), *traced.consts, *leaves)
        return cls(leaves, list(filter(is_traced, traced.consts)), kernels, stages)

    def project(self, x: Rows) -> Rows:
        return self._run(self.stages.project, x)

    def mix(self, state: State, projected: Rows) -> Rows:
        values, kernels = self._run(self.stages.operands, state, projected), self.state_kernels
        operands, passing = values[: len(kernels)], values[len(kernels) :]
        return [*map(_multiply, self.stages.products, operands, kernels, strict=True), *passing]

    def activate(self, state: State, gates: Rows) -> tuple[State, Rows]:
        leaves = self._run(self.stages.activate, state, gates)
        return jax.tree.unflatten(self.stages.results, leaves)

    def with_state_kernels(self, kernels: list[Any]) -> TracedCell:
        return dataclasses.replace(self, state_kernels=kernels)

    def _run(self, stage: Jaxpr, *rows: Rows) -> list[Array]:
        captured = iter(self.captured)
        closed = [next(captured) if const is None else const for const in self.stages.constants]

        def run_row(row: list[Array]) -> list[Array]:
            arguments = *closed, *self.params, *index_tree(row, None)
            return index_tree(jax.core.eval_jaxpr(stage, (), *arguments), 0)

        return jax.vmap(run_row)(jax.tree.leaves(rows))


def _multiply(product: JaxprEqn, operand: Array, kernel: Array) -> Array:
    dot = partial(lax.dot_general_p.bind, **product.params)
    return multiply(dot, operand, kernel, _shape(product.outvars[0])[1])


class _Trace(NamedTuple):
    """A cell's jaxpr, and which of its inputs are which."""

    jaxpr: Jaxpr
    weights: list[Var]
    state: list[Var]
    x: list[Var]

    @classmethod
    def of(cls, jaxpr: Jaxpr, params: int, states: int) -> _Trace:
        inputs, end = jaxpr.invars, params + states
        return cls(jaxpr, [*jaxpr.constvars, *inputs[:params]], inputs[params:end], inputs[end:])

    def cut(self, results: jax.tree_util.PyTreeDef, constants: list[Any]) -> _Stages:
        early, mixed = self._find_products()
        known = [*self.x, *early, *(product.outvars[0] for product in mixed)]
        read = _reads(self.between(known, self.jaxpr.outvars, with_effects=True))
        products = [product for product in mixed if product.outvars[0] in read]
        # The stages count the rows by their arguments, so something must pass even if none is read.
        passing = [x for x in (*self.x, *early) if x in read] or ([] if products else self.x)
        handed = [*(product.invars[0] for product in products), *passing]
        read = _reads(self.between(known, handed))
        projected = [x for x in (*self.x, *early) if x in read]
        gates = [*(product.outvars[0] for product in products), *passing]
        return _Stages(
            self.between(self.x, projected),
            self.between([*self.state, *projected], handed),
            products,
            self.between([*self.state, *gates], self.jaxpr.outvars, with_effects=True),
            results,
            constants,
        )

    def _find_products(self) -> tuple[list[Var], list[JaxprEqn]]:
        """The products with weights that need no state, and those that are affine in the state."""
        moving, stateful = {*self.state, *self.x}, set(self.state)
        affine, early, mixed = set(moving), [], []
        for eqn in self.jaxpr.eqns:
            inputs = _variables(eqn.invars)
            varying = [x for x in inputs if x in moving]
            needs_state = bool(eqn.effects) or not stateful.isdisjoint(inputs)
            if eqn.primitive is lax.dot_general_p and len(varying) == 1:
                if not needs_state and _shape(eqn.outvars[0])[:1] == (1,):
                    early += eqn.outvars
                    affine.update(eqn.outvars)
                elif eqn.invars[0] is varying[0] and varying[0] in affine and _is_plain(eqn):
                    mixed.append(eqn)
            elif eqn.primitive.name in _LINEAR and varying and affine.issuperset(varying):
                affine.update(eqn.outvars)
            moving.update(eqn.outvars if varying or needs_state else ())
            stateful.update(eqn.outvars if needs_state else ())
        return early, mixed

    def between(self, given: list[Var], wanted: Sequence[Any], with_effects: bool = False) -> Jaxpr:
        """The part that computes `wanted` from the weights and `given`."""
        missing, eqns = set(_variables(wanted)).difference(given), []
        for eqn in reversed(self.jaxpr.eqns):
            if (with_effects and eqn.effects) or not missing.isdisjoint(eqn.outvars):
                eqns.append(eqn)
                missing |= set(_variables(eqn.invars)).difference(given)
        names = self.jaxpr.debug_info.with_unknown_names()
        return Jaxpr([], [*self.weights, *given], wanted, eqns[::-1], debug_info=names)


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _reads(jaxpr: Jaxpr) -> set[Var]:
    return set(_variables([*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]))


def _is_plain(product: JaxprEqn) -> bool:
    """Whether it multiplies the one traced row by a matrix."""
    row, kernel = map(_shape, product.invars)
    matrices = row[:-1] == (1,) and len(kernel) == 2
    return matrices and product.params["dimension_numbers"] == (((1,), (0,)), ((), ()))


def _check_results(caller: str, name: str, state: State, results: PyTree) -> None:
    if not isinstance(results, tuple) or len(results) != 2:
        raise TypeError(f"{caller}: `{name}` must return (state, y), got {describe(results)}.")
    if not alike(results[0], state):
        raise ValueError(
            f"{caller}: `{name}` must return a state like the one it got, {describe(state)} "
            f"for a batch of one, but returned {describe(results[0])}."
        )
    for y in jax.tree.leaves(results[1]):
        Axes(caller, batch=1).check("the cell's output", y, "batch ...", None)
