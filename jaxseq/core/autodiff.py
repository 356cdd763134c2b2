"""Hand-written gradients that leave forward mode and higher derivatives working.

JAX cannot reverse a loop whose trip count is data, so the fast paths bring their own backward
pass. `jax.custom_vjp` would forbid `jax.jvp` and reverse-over-reverse. Here the tangent map is a
primitive instead. Evaluating it differentiates the fast forward pass, transposing it runs the fast
backward pass. Second derivatives are symmetric, so the derivatives of either pass, in either mode,
need only forward mode through those same loops. Their cost therefore follows the tokens too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq.core.loops import vary_like

type Arrays = Sequence[jax.Array]
type LinearMap = Callable[[Arrays, Arrays], Arrays]
"""`(constants, operands) -> results`, linear in the operands."""


def floats[T](tree: T) -> T:
    """Replaces the leaves that have no gradient with `None`."""
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, tree)


def pull_back(fn: Callable[..., Any], args: tuple[Any, ...], cotangents: Any) -> tuple[Any, ...]:
    """Maps the cotangents of `floats(fn(*args))` to those of `floats(args)`."""
    return jax.vjp(partial(_on_floats, fn, args), floats(args))[1](cotangents)[0]


def gradient_only_if[T](flag: jax.Array, tree: T) -> T:
    """Returns `tree`, whose gradient is exactly zero unless `flag`, even if it would be NaN."""

    def guard(leaf: Any) -> Any:
        return jnp.where(flag, leaf, jax.lax.stop_gradient(leaf)) if _is_float(leaf) else leaf

    return jax.tree.map(guard, tree)


def differentiated_as[T](plain: Callable[[Any], T], fast: Callable[[Any], T], inputs: Any) -> T:
    """Returns `fast(inputs)`. Wherever JAX differentiates it, it runs the equal `plain` instead."""

    def differentiate(primals: Any, tangents: Any) -> tuple[T, T]:
        # A tangent of zeros for an input that does not move could meet an infinite slope.
        moving = partial(jax.tree.map, lambda dot, x: None if isinstance(dot, SymbolicZero) else x)
        point, direction = moving(tangents, primals), moving(tangents, tangents)
        with jax.numpy_dtype_promotion("standard"):
            return jax.jvp(lambda moved: plain(*_overlay(moved, primals)), (point,), (direction,))

    run = jax.custom_jvp(lambda inputs: fast(inputs))
    run.defjvp(differentiate, symbolic_zeros=True)
    return run(vary_like(inputs, inputs))


class Passes(Protocol):
    """A function of a pytree, and its gradient. See `jaxseq.core.backends.Kernel`."""

    def forward(self, inputs: Any, save: bool) -> tuple[Any, Any]: ...

    def backward(self, inputs: Any, outputs: Any, saved: Any, cotangents: Any) -> Any: ...


def with_backward(passes: Passes, inputs: Any) -> Any:
    """Returns the outputs of the forward pass, which JAX can then differentiate to any order."""

    def differentiate(primals: Any, tangents: Any) -> tuple[Any, Any]:
        outputs, saved = run_saving(*primals)
        pushed = _push_forward(passes, primals[0], outputs, saved, tangents[0])
        # Higher derivatives run the forward pass again, so what was saved needs no tangent.
        return (outputs, saved), (pushed, jax.tree.map(_no_tangent, saved))

    run = jax.custom_jvp(lambda inputs: _forward(passes, inputs, False)[0])
    run_saving = jax.custom_jvp(lambda inputs: _forward(passes, inputs, True))
    run_saving.defjvp(differentiate, symbolic_zeros=True)
    run.defjvp(lambda *both: tuple(pair[0] for pair in differentiate(*both)), symbolic_zeros=True)
    # Gradients of replicated inputs must be summed across devices out here: inside, each device
    # makes its own number of trips, and a collective would hang.
    return run(vary_like(inputs, inputs))


def _forward(passes: Passes, inputs: Any, save: bool) -> tuple[Any, Any]:
    # JAX traces derivative rules late, when the caller's promotion setting is back in force.
    with jax.numpy_dtype_promotion("standard"):
        return passes.forward(inputs, save)


def _backward(passes: Passes, inputs: Any, outputs: Any, saved: Any, cotangents: Arrays) -> Arrays:
    """The backward pass, from and to lists with an entry for each float leaf."""
    tree = jax.tree.structure(floats(outputs))
    with jax.numpy_dtype_promotion("standard"):
        pulled = passes.backward(inputs, outputs, saved, jax.tree.unflatten(tree, cotangents))
    return vary_like(jax.tree.leaves(pulled), inputs)


def _vjp(passes: Passes, inputs: Any, cotangents: Arrays) -> Arrays:
    return _backward(passes, inputs, *_forward(passes, inputs, True), cotangents)


def _slope(fn: Callable[[Any], Any], inputs: Any, tangents: Sequence[jax.Array | None]) -> Arrays:
    """Forward mode, with an entry in `tangents` for each float leaf. `None` holds one still."""
    leaves, tree = jax.tree.flatten(floats(inputs))
    moving = [None if dot is None else x for x, dot in zip(leaves, tangents, strict=True)]
    point, direction = (jax.tree.unflatten(tree, x) for x in (moving, tangents))
    return jax.tree.leaves(
        jax.jvp(partial(_on_floats, fn, (inputs,)), ((point,),), ((direction,),))[1]
    )


def _jvp(passes: Passes, inputs: Any, tangents: Sequence[jax.Array | None]) -> Arrays:
    return _slope(lambda x: _forward(passes, x, False)[0], inputs, tangents)


def _hessian_product(passes: Passes, inputs: Any, cotangents: Arrays, tangents: Any) -> Arrays:
    return _slope(lambda x: _vjp(passes, x, cotangents), inputs, tangents)


class _Jvp(NamedTuple):
    """The passes of `(inputs, tangents) -> the tangents of the outputs`."""

    of: Passes

    def forward(self, inputs: Any, save: bool) -> tuple[Any, Any]:
        return _jvp(self.of, *inputs), None

    def backward(self, inputs: Any, outputs: Any, saved: Any, cotangents: Any) -> Any:
        point, tangents = inputs
        d_tangents = compress(_vjp(self.of, point, cotangents), (x is not None for x in tangents))
        return _hessian_product(self.of, point, cotangents, tangents), list(d_tangents)


class _Vjp(NamedTuple):
    """The passes of `(inputs, cotangents) -> the cotangents of the inputs`."""

    of: Passes

    def forward(self, inputs: Any, save: bool) -> tuple[Any, Any]:
        return _vjp(self.of, *inputs), None

    def backward(self, inputs: Any, outputs: Any, saved: Any, cotangents: Any) -> Any:
        point, pulled = inputs
        return _hessian_product(self.of, point, pulled, cotangents), _jvp(
            self.of, point, cotangents
        )


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _no_tangent(leaf: jax.Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(leaf).to_tangent_aval())


def _on_floats(fn: Callable[..., Any], args: tuple[Any, ...], replaced: tuple[Any, ...]) -> Any:
    return floats(fn(*_overlay(replaced, args)))


def _overlay[T](replaced: T, tree: T) -> T:
    """`tree`, with the leaves of `replaced` wherever those are not `None`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, replaced, tree, is_leaf=lambda x: x is None
    )


def _push_forward(passes: Passes, inputs: Any, outputs: Any, saved: Any, tangents: Any) -> Any:
    """Binds the tangent map at `inputs`."""
    tangents = jax.tree.leaves(tangents)
    moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    moving_floats = list(compress(moving, map(_is_float, jax.tree.leaves(inputs))))
    # The float outputs go first, where the primitive finds the types of its results.
    results = jax.tree.leaves(floats(outputs))
    constants, constant_tree = jax.tree.flatten((results, inputs, outputs, saved))

    def known(constants: Arrays) -> tuple[Any, Any, Any]:
        return jax.tree.unflatten(constant_tree, constants)[1:]

    def for_every_float(tangents: Arrays) -> list[jax.Array | None]:
        remaining = iter(tangents)
        return [next(remaining) if moves else None for moves in moving_floats]

    def push(constants: Arrays, tangents: Arrays) -> Arrays:
        return with_backward(_Jvp(passes), (known(constants)[0], for_every_float(tangents)))

    def pull_differentiably(constants: Arrays, cotangents: Arrays) -> Arrays:
        pulled = with_backward(_Vjp(passes), (known(constants)[0], list(cotangents)))
        return list(compress(pulled, moving_floats))

    @jax.custom_jvp
    def pull(constants: Arrays, cotangents: Arrays) -> Arrays:
        return list(compress(_backward(passes, *known(constants), cotangents), moving_floats))

    pull.defjvp(partial(jax.jvp, pull_differentiably))

    operands = compress(tangents, moving)
    sizes = (len(results), len(constants))
    pushed = iter(_linear_p.bind(*constants, *operands, push=push, pull=pull, sizes=sizes))
    return jax.tree.map(lambda y: next(pushed) if _is_float(y) else _no_tangent(y), outputs)


def _evaluate(*args: jax.Array, push: LinearMap, pull: LinearMap, sizes: tuple[int, int]) -> Arrays:
    return push(args[: sizes[1]], args[sizes[1] :])


def _differentiate(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    filled = [
        ad.instantiate_zeros(tangent) if _is_float(x) else np.zeros(x.shape, jax.dtypes.float0)
        for x, tangent in zip(primals, tangents, strict=True)
    ]
    return jax.jvp(partial(_evaluate, **params), list(primals), filled)


def _transpose(
    cotangents: Arrays, *args: Any, push: LinearMap, pull: LinearMap, sizes: tuple[int, int]
) -> list[jax.Array | None]:
    constants, operands = args[: sizes[1]], args[sizes[1] :]
    pulled = pull(constants, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    wanted = [
        g if ad.is_undefined_primal(x) else None for x, g in zip(operands, pulled, strict=True)
    ]
    return [*[None] * len(constants), *wanted]


def _batch(
    args: Arrays, axes: Sequence[Any], push: LinearMap, pull: LinearMap, sizes: tuple[int, int]
) -> tuple[Arrays, list[int]]:
    results, constants = sizes
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    in_axes = [None if axis is None and i >= results else 0 for i, axis in enumerate(axes)]
    args = [
        x if to is None else batching.bdim_at_front(x, axis, size)
        for x, axis, to in zip(args, axes, in_axes, strict=True)
    ]
    constant_axes, operand_axes = in_axes[:constants], in_axes[constants:]

    def push_each(constants: Arrays, operands: Arrays) -> Arrays:
        return jax.vmap(push, (constant_axes, operand_axes))(list(constants), list(operands))

    def pull_each(constants: Arrays, cotangents: Arrays) -> Arrays:
        pulled = jax.vmap(pull, (constant_axes, 0))(list(constants), cotangents)
        return [g.sum(0) if a is None else g for g, a in zip(pulled, operand_axes, strict=True)]

    return _linear_p.bind(*args, push=push_each, pull=pull_each, sizes=sizes), [0] * results


_linear_p = Primitive("jaxseq_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *types, push, pull, sizes: types[: sizes[0]])
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
