"""What the norms share: a learnt scale and bias for each feature."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.checks import Axes
from jaxseq.core.numerics import add_bias, compute_dtype
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import Segments, select_rows


class Affine(NamedTuple):
    scale: Float[Array, " features"] | None
    bias: Float[Array, " features"] | None

    def check(self, axes: Axes) -> Affine:
        for name, weight in zip(self._fields, self, strict=True):
            if weight is not None:
                axes.check(name, weight, "features")
        return self

    def close[SameForm: Sequences](
        self, form: Form[SameForm], y: Array, segments: Segments, dtype: DTypeLike | None
    ) -> SameForm:
        """Scales and shifts normalised rows, and returns them in the form of the input."""
        if self.scale is not None:
            y = y * jnp.expand_dims(self.scale, 0).astype(y.dtype)
        y = select_rows(segments.live, add_bias(y, self.bias))
        return form.close(y.astype(compute_dtype(dtype, form.dtype, self)), segments)
