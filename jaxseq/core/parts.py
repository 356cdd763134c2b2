"""The parts that layers are made of: projections, norms, and modules that a user put in."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeGuard

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer, xavier_uniform, zeros
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.checks import Axes
from jaxseq.core.compiling import compiled, with_default_typing
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import accumulation_dtype, add_bias, compute_dtype, rebox, unbox

type NormKind = Literal["layer", "rms"]


class TokenWise(Protocol):
    """A function of rows `[rows, inputs] -> [rows, outputs]` that treats each alone."""

    @property
    def shape(self) -> tuple[int, ...]:
        """`(inputs, outputs)`."""

    def __call__(self, x: Array, /) -> Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """A kernel `[in, out]` and perhaps a bias `[out]`."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    @classmethod
    def draw(
        cls,
        key: Array,
        shape: tuple[int, int],
        *,
        use_bias: bool,
        param_dtype: DTypeLike,
        kernel_init: Initializer | None,
        bias_init: Initializer | None,
    ) -> Linear:
        kernel_key, bias_key = jax.random.split(key)
        kernel_init, bias_init = initializers(kernel_init, bias_init)
        bias = bias_init(bias_key, shape[1:], param_dtype) if use_bias else None
        return cls(kernel_init(kernel_key, shape, param_dtype), bias)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kernel.shape

    def __call__(self, x: Array, /) -> Array:
        """Multiplies in the kernel's dtype. The sums, and so the result, are at least float32."""
        axes = Axes("a projection")
        axes.check("kernel", self.kernel, "inputs outputs")
        axes.check("x", x, "rows inputs")
        if self.bias is not None:
            axes.check("bias", self.bias, "outputs")
        dtype = self.kernel.dtype
        y = jnp.dot(x.astype(dtype), self.kernel, preferred_element_type=accumulation_dtype(dtype))
        return add_bias(y, self.bias)


def initializers(
    kernel_init: Initializer | None, bias_init: Initializer | None
) -> tuple[Initializer, Initializer]:
    """Fills in a projection's defaults: Xavier-uniform kernels and zero biases."""
    return _rounded(kernel_init or xavier_uniform()), _rounded(bias_init or zeros)


def _rounded(init: Initializer) -> Initializer:
    """Draws in at least float32, since some initializers, like the orthogonal one, need that."""

    def draw(key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Any:
        drawn = init(key, shape, accumulation_dtype(dtype))
        return rebox(drawn, unbox(drawn).astype(dtype))

    return draw


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, with a scale and perhaps a bias, each `[features]`."""

    scale: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    epsilon: float = dataclasses.field(metadata={"static": True})
    kind: NormKind = dataclasses.field(default="layer", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape * 2

    def __call__(self, x: Array, /) -> Array:
        """The result is at least float32."""
        axes = Axes("a norm", features=x.shape[1])
        for name, weight in (("scale", self.scale), ("bias", self.bias)):
            if weight is not None:
                axes.check(name, weight, "features")
        x = x.astype(accumulation_dtype(x.dtype))
        normalize = _rms_normalize if self.kind == "rms" else jaxseq_normalize
        return add_bias(normalize(x, self.scale.astype(x.dtype), self.epsilon), self.bias)


def _rms_normalize(x: Array, scale: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + epsilon) * scale[None, :]


@jax.jit
def jaxseq_normalize(x: Float[Array, "rows features"], scale: Array, epsilon: float) -> Array:
    """Gives each row a mean of 0 and a variance of 1, then scales it.

    The ONNX export knows it by its name.
    """
    return _rms_normalize(x - x.mean(1, keepdims=True), scale, epsilon)


@dataclasses.dataclass(frozen=True, eq=False)
class Swapped:
    """A module that stands where a built-in part would, and is run by calling it.

    To JAX it is a leaf that is not an array, so a tree of parts that has one cannot be jitted.
    """

    name: str
    """Its path in the model, for messages."""
    call: Callable[..., Any]
    shape: tuple[int, ...]
    """The widths of its input and output."""
    dtype: DTypeLike
    """The dtype that the model's weights were drawn in."""

    def __call__(self, x: Array, /) -> Array:
        y = self.run(x)
        self.check_result(y, x.shape[0])
        return y

    def run(self, *inputs: Any) -> Any:
        """Calls the module. An error from inside it says which part that was."""
        try:
            return self.call(*inputs)
        except Exception as error:
            error.add_note(f"This came from the part `{self.name}`.")
            raise

    def check_result(self, y: Array, rows: int) -> None:
        Axes(f"the part `{self.name}`", rows=rows, features=self.shape[1]).check(
            "its result", y, "rows features"
        )


def swapped_in(parts: object) -> list[Swapped]:
    """The modules in a tree of parts."""
    return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, Swapped)]


def compiled_unless_swapped[**P, T](*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `compiled`, but it runs as plain Python when an argument holds a module.

    The module may then change its state, as it could if the user had called it.
    """

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        jitted, plain = compiled(*static)(fn), with_default_typing(fn)

        @functools.wraps(fn)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            return (plain if swapped_in(args) else jitted)(*args, **kwargs)

        return run

    return decorate


def prepare[T](parts: T, dtype: DTypeLike, noise: Noise) -> T:
    """Casts the weights for a call. If `noise` drops anything, every part drops at its rate."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Noise):
            return leaf if noise.seed is None else noise
        return leaf if isinstance(leaf, Swapped) else jnp.asarray(leaf, dtype)

    return jax.tree.map(convert, parts, is_leaf=lambda leaf: isinstance(leaf, Noise))


def parts_dtype(dtype: DTypeLike | None, parts: object, *inputs: DTypeLike) -> jnp.dtype:
    """`dtype` if given, otherwise the common dtype of the weights and `inputs`, as in Flax."""
    leaves = jax.tree.leaves(parts, is_leaf=lambda leaf: isinstance(leaf, Noise))
    weights = {jnp.dtype(leaf.dtype) for leaf in leaves if not isinstance(leaf, Noise)}
    return compute_dtype(dtype, [*weights, *inputs])


def behaves_as[T](module: object, kind: type[T]) -> TypeGuard[T]:
    """Whether `module` is a `kind`, or of a subclass that leaves the call alone."""
    return isinstance(module, kind) and type(module).__call__ is kind.__call__
