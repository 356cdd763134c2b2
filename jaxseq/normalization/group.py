"""Group normalisation, with the statistics of each sequence."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.checks import Axes, Lengths, check_sizes
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.normalization.affine import Affine
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import select_rows


def apply_group_norm[SameForm: Sequences](
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    num_groups: int,
    scale: Array | None = None,
    bias: Array | None = None,
    epsilon: float = 1e-6,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
) -> SameForm:
    """Normalises each group of features over all the tokens `[features]` of each sequence.

    Args:
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        lengths: For a padded `x`, `[batch]`.
        num_groups: How many groups of adjacent features. `features` gives an instance norm.
        scale: `[features]`.
        bias: `[features]`.
        epsilon: Added to the variance.
        batch_first: Whether a padded `x` has its batch axis before its time axis.
        dtype: The dtype of the result. Statistics are never narrower than float32.

    Example:
        >>> x = jaxseq.Ragged(jnp.array([[1.0], [3.0], [7.0]]), [2, 1])
        >>> jaxseq.apply_group_norm(x, num_groups=1).values.round(3).tolist()
        [[-1.0], [1.0], [0.0]]
    """
    axes = Axes("apply_group_norm")
    affine = Affine(scale, bias).check(axes)
    form = as_form(axes, ("x", "lengths"), x, lengths, token="features", batch_first=batch_first)
    check_groups(axes.caller, axes["features"], num_groups)
    return _group_norm(form, affine, epsilon, num_groups, dtype)


def check_groups(caller: str, features: int, num_groups: int) -> None:
    """Raises unless the features split evenly."""
    check_sizes(caller, num_features=features, num_groups=num_groups)
    if features % num_groups:
        raise ValueError(f"{caller}: {num_groups} groups do not divide {features} features.")


@compiled("groups", "dtype")
def _group_norm[SameForm: Sequences](
    form: Form[SameForm], affine: Affine, epsilon: float, groups: int, dtype: DTypeLike | None
) -> SameForm:
    x, segments = form.open()
    x = x.astype(accumulation_dtype(x.dtype))
    counts, size = jnp.maximum(segments.lengths, 1).astype(x.dtype), x.shape[1] // groups

    def mean(rows: Array) -> Array:
        """Each group's mean, once for each of its features: `[batch, features]`."""
        sums = segments.sum(rows).reshape(counts.shape[0], groups, size)
        return jnp.repeat(sums.mean(2) / counts[:, None], size, axis=1)

    centred = select_rows(segments.live, x - segments.spread(mean(x)))
    y = centred * segments.spread(lax.rsqrt(mean(centred**2) + epsilon))
    return affine.close(form, y, segments, dtype)
