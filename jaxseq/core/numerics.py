"""Arithmetic that layers share, and the precision it runs in."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.autodiff import with_backward
from jaxseq.core.loops import known, vary_like


def accumulation_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of sums, recurrent state and softmax: never narrower than float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def compute_dtype(dtype: DTypeLike | None, *trees: Any) -> jnp.dtype:
    """`dtype` if given, otherwise the common dtype of the inputs and weights, as in Flax."""
    if dtype is None:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*jax.tree.leaves(trees))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dtype` must be floating-point, got {jnp.dtype(dtype)}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Casts every leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def product(x: Float[Array, "rows inner"], kernel: Float[Array, "inner outer"]) -> Array:
    """`x @ kernel`, multiplied in the kernel's dtype and summed in at least float32."""
    operands = x.astype(kernel.dtype), kernel
    # Only JAX's own gradient can say where a sum over an Explicit mesh axis should go.
    explicit = any(jax.typeof(operand).sharding.mesh.explicit_axes for operand in operands)
    if kernel.dtype == jnp.bfloat16 and not explicit:
        return with_backward(_Bfloat16Product(), operands)
    return _product(*vary_like(operands, operands))


@jax.custom_jvp
def _product(x: Array, kernel: Array) -> Array:
    return jnp.dot(x, kernel, preferred_element_type=accumulation_dtype(kernel.dtype))


@partial(_product.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (x, kernel), (x_dot, kernel_dot) = primals, tangents
    y, terms = _product(x, kernel), []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(jnp.dot(x_dot, kernel, preferred_element_type=y.dtype))
    if not isinstance(kernel_dot, SymbolicZero):
        # The kernel's gradient is then a product of untransposed operands, which CPUs run faster.
        columns = lax.platform_dependent(x.T, cpu=lax.optimization_barrier, default=lambda x: x)
        terms.append(jnp.einsum("ir,io->ro", columns, kernel_dot, preferred_element_type=y.dtype))
    return y, reduce(jnp.add, terms)


class _Bfloat16Product:
    """Rounds the float32 cotangent too, or else the gradient's products would run in float32.

    Float16 is not treated so, because a cotangent could fall outside its range.
    """

    def forward(self, inputs: tuple[Array, Array], save: bool) -> tuple[Array, None]:
        return _row_major(_product(*inputs)), None

    def backward(
        self, inputs: tuple[Array, Array], outputs: Array, saved: None, cotangents: Array
    ) -> tuple[Array, Array]:
        (x, kernel), d_y = inputs, cotangents.astype(jnp.bfloat16)
        # For a few rows, as in a recurrent step, a copy of the kernel costs more than it gains.
        flipped = _row_major(kernel.T) if known(x.shape[0], 0) > 64 else kernel.T
        d_x, d_kernel = _product(d_y, flipped), _product(_row_major(x.T), d_y)
        return d_x.astype(x.dtype), d_kernel.astype(kernel.dtype)


def _row_major(x: Array) -> Array:
    """Keeps XLA:CPU from folding a transpose into a bfloat16 product.

    A transposed operand makes it multiply in float32, and a transposed result makes it fail.
    """

    def pin(x: Array) -> Array:
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    return lax.platform_dependent(x, cpu=pin, default=lambda x: x)


def add_bias(x: Array, bias: Array | None) -> Array:
    """Adds `bias`, if there is one, along the last axis."""
    return x if bias is None else x + jnp.broadcast_to(bias.astype(x.dtype), x.shape)


def sigmoid(x: Array) -> Array:
    """The logistic function through `tanh`, which XLA runs faster than `exp` and a quotient."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def symmetric_uniform(bound: float) -> Initializer:
    """An initializer that draws from `U(-bound, bound)`."""

    def init(key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init


def unbox(drawn: Any) -> Array:
    """The array that an initializer drew. A partitioned one returns it in a box with metadata."""
    # NNX's boxes hold it as `raw_value`, and Linen's are pytrees with a single leaf.
    (array,) = jax.tree.leaves(getattr(drawn, "raw_value", drawn))
    return array


def rebox(drawn: Any, array: Array) -> Any:
    """Puts `array` in the box of `drawn`, if that has one."""
    if hasattr(drawn, "raw_value"):
        return dataclasses.replace(drawn, raw_value=array)
    return jax.tree.map(lambda _: array, drawn)


def add_trees[T](first: T, second: T) -> T:
    """Adds leaf to leaf."""
    return jax.tree.map(jnp.add, first, second)


def stack_trees[T](trees: Sequence[T]) -> T:
    """Stacks matching leaves along a new first axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def index_tree[T](tree: T, index: Any) -> T:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def zeros_like[T](tree: T, dtype: Callable[[Any], Any] = lambda dtype: dtype) -> T:
    """Zeros with the shape of every leaf."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype(leaf.dtype)), tree)


def cast_like[T](tree: T, other: Any) -> T:
    """Casts every leaf to the dtype of its counterpart."""
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), tree, other)
