"""A convolution as a sum over its taps, and what every back end is given."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.convolution.window import Sliding
from jaxseq.core.backends import Backend
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import arange, take_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Convolution:
    """The inputs, in one dtype. The result is in at least float32, with anything in spare rows."""

    x: Float[Array, "rows features"]
    kernel: Float[Array, "size group_features out_features"]
    sliding: Sliding

    @property
    def groups(self) -> int:
        return self.x.shape[1] // self.kernel.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of sums."""
        return accumulation_dtype(self.x.dtype)

    def zeros(self) -> Array:
        """A buffer for the result."""
        shape = self.sliding.outputs.ids.shape[0], self.kernel.shape[2]
        return vary_like(jnp.zeros(shape, self.dtype), self)


class ReferenceConvolution(Backend[Convolution, Array]):
    """One pass over the buffer for each tap. Its memory does not depend on the window."""

    def __call__(self, inputs: Convolution) -> Array:
        x, kernel = (y.astype(inputs.dtype) for y in (inputs.x, inputs.kernel))
        groups, (size, width, features) = inputs.groups, kernel.shape

        @jax.checkpoint  # Otherwise the gradient would keep every tap's rows.
        def term(tap: Array, weights: Array) -> Array:
            rows = take_rows(x, inputs.sliding.tap(tap))
            if width == 1:
                return jnp.repeat(rows, features // groups, axis=1) * weights
            rows = rows.reshape(rows.shape[0], groups, width)
            y = jnp.einsum("rgi,igo->rgo", rows, weights.reshape(width, groups, features // groups))
            return y.reshape(rows.shape[0], features)

        def add(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
            return total + term(*tap), None

        return jax.lax.scan(add, inputs.zeros(), (arange(size), kernel))[0]
