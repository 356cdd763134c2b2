"""Hand-written gradients that leave forward mode and higher derivatives working.

JAX cannot reverse a loop whose trip count is data, so the fast paths bring their own backward
pass. `jax.custom_vjp` would forbid `jax.jvp` and reverse-over-reverse. Here the tangent map is a
primitive instead. Evaluating it differentiates the fast forward pass, transposing it runs the fast
backward pass, and derivatives of either come from a plain reference implementation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq.core.loops import vary_like

T = TypeVar("T")
Arrays = Sequence[jax.Array]
LinearMap = Callable[[Arrays, Arrays], Arrays]
"""`(constants, operands) -> results`, linear in the operands."""


def floats(tree: T) -> T:
    """Replaces the leaves that have no gradient with `None`."""
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, tree)


def pull_back(fn: Callable[..., Any], args: tuple[Any, ...], cotangents: Any) -> tuple[Any, ...]:
    """Maps the cotangents of `floats(fn(*args))` to those of `floats(args)`."""
    return jax.vjp(partial(_on_floats, fn, args), floats(args))[1](cotangents)[0]


def gradient_only_if(flag: jax.Array, tree: T) -> T:
    """Returns `tree`, whose gradient is exactly zero unless `flag`, even if it would be NaN."""

    def guard(leaf: Any) -> Any:
        return jnp.where(flag, leaf, jax.lax.stop_gradient(leaf)) if _is_float(leaf) else leaf

    return jax.tree.map(guard, tree)


def with_backward(
    forward: Callable[..., Any], backward: Callable[..., Any], reference: Callable[..., Any], x: Any
) -> Any:
    """Returns `forward`'s outputs at `x`. The three functions are those of a `Kernel`."""
    passes = _Passes(lambda x: forward(x, save=False)[0], backward, reference)

    def differentiate(primals: Any, tangents: Any) -> tuple[Any, Any]:
        outputs, saved = run_saving(*primals)
        pushed = _push_forward(passes, primals[0], outputs, saved, tangents[0])
        # Higher derivatives come from the reference, which does not read what was saved.
        return (outputs, saved), (pushed, jax.tree.map(_no_tangent, saved))

    run = jax.custom_jvp(passes.forward)
    run_saving = jax.custom_jvp(lambda x: forward(x, save=True))
    run_saving.defjvp(differentiate, symbolic_zeros=True)
    run.defjvp(lambda *both: tuple(pair[0] for pair in differentiate(*both)), symbolic_zeros=True)
    # Gradients of replicated inputs must be summed across devices out here: inside, each device
    # makes its own number of trips, and a collective would hang.
    return run(vary_like(x, x))


class _Passes(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    reference: Callable[..., Any]


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _no_tangent(leaf: jax.Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(leaf).to_tangent_aval())


def _on_floats(fn: Callable[..., Any], args: tuple[Any, ...], replaced: tuple[Any, ...]) -> Any:
    merged = jax.tree.map(
        lambda new, old: old if new is None else new, replaced, args, is_leaf=lambda x: x is None
    )
    return floats(fn(*merged))


def _push_forward(passes: _Passes, inputs: Any, outputs: Any, saved: Any, tangents: Any) -> Any:
    """Binds the tangent map at `inputs`."""
    tangents = jax.tree.leaves(tangents)
    moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    moving_floats = list(compress(moving, map(_is_float, jax.tree.leaves(inputs))))
    # The float outputs go first, where the primitive finds the types of its results.
    results, result_tree = jax.tree.flatten(floats(outputs))
    constants, constant_tree = jax.tree.flatten((results, inputs, outputs, saved))

    def restrict(fn: Callable[..., Any], constants: Arrays) -> tuple[Callable[..., Any], Arrays]:
        """Returns `fn` as a function of the moving inputs alone, and those inputs."""
        leaves, tree = jax.tree.flatten(jax.tree.unflatten(constant_tree, constants)[1])

        def of_moving(moved: Arrays) -> Arrays:
            new = iter(moved)
            merged = [next(new) if m else leaf for m, leaf in zip(moving, leaves, strict=True)]
            return jax.tree.leaves(floats(fn(jax.tree.unflatten(tree, merged))))

        return of_moving, list(compress(leaves, moving))

    def push_through(fn: Callable[..., Any], constants: Arrays, tangents: Arrays) -> Arrays:
        of_moving, point = restrict(fn, constants)
        return jax.jvp(of_moving, (point,), (list(tangents),))[1]

    def pull_by_reference(constants: Arrays, cotangents: Arrays) -> Arrays:
        return jax.vjp(*restrict(passes.reference, constants))[1](list(cotangents))[0]

    @jax.custom_jvp
    def push(constants: Arrays, tangents: Arrays) -> Arrays:
        return push_through(passes.forward, constants, tangents)

    @jax.custom_jvp
    def pull(constants: Arrays, cotangents: Arrays) -> Arrays:
        _, *known = jax.tree.unflatten(constant_tree, constants)
        pulled = passes.backward(*known, jax.tree.unflatten(result_tree, cotangents))
        return list(compress(jax.tree.leaves(pulled), moving_floats))

    push.defjvp(partial(jax.jvp, partial(push_through, passes.reference)))
    pull.defjvp(partial(jax.jvp, pull_by_reference))

    operands = compress(tangents, moving)
    sizes = (len(results), len(constants))
    pushed = iter(_linear_p.bind(*constants, *operands, push=push, pull=pull, sizes=sizes))
    return jax.tree.map(lambda y: next(pushed) if _is_float(y) else _no_tangent(y), outputs)


def _evaluate(*args: jax.Array, push: LinearMap, pull: LinearMap, sizes: tuple[int, int]) -> Arrays:
    return push(args[: sizes[1]], args[sizes[1] :])


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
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
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
