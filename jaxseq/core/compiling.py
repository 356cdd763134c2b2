"""`jax.jit` for the library's own functions, which must work under any of the user's settings."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec


def compiled[**P, T](*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Returns a decorator like `jax.jit`. `static` names the arguments that are not arrays."""
    return lambda fn: jax.jit(with_default_typing(fn), static_argnames=static)


def with_default_typing[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Runs `fn` with standard dtype promotion, and lets XLA choose how its values are sharded.

    Strict promotion and a mesh's Explicit axes ask for an annotation on every operation. They are
    checks of the user's code, so they apply to the arguments and results, and not in between.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        inputs = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in inputs)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        with jax.numpy_dtype_promotion("standard"):
            if not mesh.explicit_axes:
                return fn(*args, **kwargs)
            automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            args, kwargs = _reshard(automatic, (args, kwargs), lambda _: PartitionSpec())
            with jax.sharding.use_abstract_mesh(automatic):
                results = fn(*args, **kwargs)
            return _reshard(mesh, results, functools.partial(_spec_like, inputs))

    return run


def _reshard[T](mesh: AbstractMesh, tree: T, spec_of: Callable[[jax.Array], PartitionSpec]) -> T:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(
            lambda x: jax.reshard(x, spec_of(x)) if isinstance(x, jax.Array) else x, tree
        )


def _spec_like(inputs: Sequence[jax.Array], result: jax.Array) -> PartitionSpec:
    """Shards a result like the last input that differs from it only in its features, if any."""
    leading = max(result.ndim - 1, 1)
    for x in reversed(inputs):
        if x.ndim == result.ndim and x.shape[:leading] == result.shape[:leading]:
            return PartitionSpec(*jax.typeof(x).sharding.spec[:leading])
    return PartitionSpec()
