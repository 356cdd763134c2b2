"""A user's function as a flat list of steps that compares by structure.

As a static argument of `jax.jit`, a function is compared by identity: a fresh lambda recompiles,
and an old one keeps the weights that it closed over when it was first traced. Its `Program` is
equal whenever it computes the same thing, and takes those weights as inputs.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxseq.core.loops import vary_like, varying_axes


class Type(NamedTuple):
    """The shape and dtype of a variable."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Literal:
    """A number in a program. It is held as bytes, so that NaN equals NaN and 0 is not -0."""

    data: bytes
    type: Type

    @classmethod
    def of(cls, value: jax.typing.ArrayLike, dtype: np.dtype | None = None) -> Literal:
        array = np.asarray(value, dtype)
        return cls(array.tobytes(), Type(array.shape, array.dtype))

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)


type Operand = int | Literal
"""The number of a variable, or a literal."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of a JAX primitive."""

    primitive: core.Primitive
    inputs: tuple[Operand, ...]
    outputs: tuple[int, ...]
    structure: Hashable
    """Stands for `params` in comparisons."""
    params: Mapping[str, Any] = dataclasses.field(compare=False)

    def __call__(self, *inputs: jax.Array) -> Sequence[jax.Array]:
        params = self.primitive.get_bind_params(dict(self.params))
        results = self.primitive.bind(*vary_like(inputs, inputs), **params)
        return results if self.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class Program:
    """Steps on numbered variables: first the arguments, then the closed-over arrays."""

    types: tuple[Type, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]

    def type_of(self, operand: Operand) -> Type:
        return operand.type if isinstance(operand, Literal) else self.types[operand]


def trace(fn: Callable[..., Any], *args: jax.Array) -> tuple[Program, dict[int, jax.Array]]:
    """Returns the program of `fn`, and the arrays that it closes over by variable number."""
    # With jit disabled, nested calls are inlined, and their closed-over arrays come to the top.
    with jax.disable_jit(), jax.numpy_dtype_promotion("standard"):
        with jax.debug_nans(False), jax.debug_infs(False):
            fn(*args)  # A Linen module makes its weights in its first call, which must be real.
        # The lambda hides `fn` from JAX's cache of traces, which would hold stale weights.
        with _without_explicit_mesh():
            types = [x if varying_axes(x) else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
            traced = jax.make_jaxpr(lambda *xs: fn(*xs))(*types)
            program = _program(traced.jaxpr, with_rules=True)
    return program, dict(enumerate(traced.consts, len(args)))


def read(values: Mapping[int, jax.Array], operand: Operand) -> jax.Array:
    """The value of `operand`, given those of the variables."""
    return jnp.asarray(operand.value) if isinstance(operand, Literal) else values[operand]


def _without_explicit_mesh() -> AbstractContextManager[None]:
    """Nested jaxprs keep the mesh of their trace, and the library runs with Auto axes."""
    mesh = jax.sharding.get_abstract_mesh()
    hidden = mesh.explicit_axes and not mesh.manual_axes
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()) if hidden else mesh)


def _program(jaxpr: core.Jaxpr, with_rules: bool) -> Program:
    types: list[Type] = []
    operands: dict[core.Var, Operand] = {}

    def define(variables: Sequence[core.Var]) -> tuple[int, ...]:
        first = len(types)
        for variable in variables:
            operands[variable] = len(types)
            types.append(_type_of(variable))
        return tuple(range(first, len(types)))

    def use(atom: core.Var | core.Literal) -> Operand:
        if isinstance(atom, core.Literal):
            return Literal.of(atom.val, _type_of(atom).dtype)
        return operands[atom]

    define([*jaxpr.invars, *jaxpr.constvars])
    steps = []
    for equation in jaxpr.eqns:
        inputs = tuple(map(use, equation.invars))
        if equation.primitive.name == "pvary":  # A step casts its inputs for `shard_map` itself.
            operands.update(zip(equation.outvars, inputs, strict=True))
            continue
        # XLA chooses the shardings, whatever those of the closed-over arrays were.
        params = {
            name: None if name in ("sharding", "out_sharding") and _is_abstract(value) else value
            for name, value in equation.params.items()
        }
        step = Step(equation.primitive, inputs, define(equation.outvars), None, params)
        avals = tuple(x.aval for x in equation.invars)  # They say how `shard_map` types the inputs.
        structure: Hashable = avals, _structure(params, with_rules)
        if with_rules and equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            structure = structure, _gradient_rule(step, avals)
        steps.append(dataclasses.replace(step, structure=structure))
    outputs = tuple(map(use, jaxpr.outvars))
    return Program(tuple(types), tuple(steps), outputs)


def _is_abstract(sharding: object) -> bool:
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _type_of(atom: core.Var | core.Literal) -> Type:
    array = cast(jax.core.ShapedArray, atom.aval)
    return Type(array.shape, array.dtype)


def _structure(value: Any, with_rules: bool) -> Hashable:
    """A primitive's parameter, with each nested jaxpr replaced by its program."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        constants = _structure(getattr(value, "consts", ()), with_rules)
        jaxpr = cast(core.Jaxpr, getattr(value, "jaxpr", value))
        return _program(jaxpr, with_rules), constants
    if isinstance(value, dict):
        # A custom derivative is a fresh function at every trace. `_gradient_rule` stands for it.
        kept = sorted(value.keys() - {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
        return tuple((name, _structure(value[name], with_rules)) for name in kept)
    if isinstance(value, tuple | list):
        return tuple(_structure(x, with_rules) for x in value)
    if isinstance(value, jax.core.Tracer):
        return object()  # It belongs to one trace, so this program equals no other.
    if isinstance(value, float | np.generic | np.ndarray | jax.Array):
        return Literal.of(cast(jax.Array, value))
    return value


def _gradient_rule(step: Step, types: Sequence[Any]) -> Hashable:
    """The structure of the gradient of a step that brings its own derivative."""
    floats = [i for i, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.inexact)]
    floats = [i for i in floats if i >= step.params["num_consts"]]

    def gradient(*inputs: jax.Array) -> Any:
        def on_floats(moving: dict[int, jax.Array]) -> list[jax.Array]:
            results = step(*(moving.get(i, x) for i, x in enumerate(inputs)))
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        results, pull = jax.vjp(on_floats, {i: inputs[i] for i in floats})
        return pull(results)

    return _structure(jax.make_jaxpr(gradient)(*types), with_rules=False)
