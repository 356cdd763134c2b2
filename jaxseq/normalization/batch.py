"""Batch normalisation, with the statistics of the real tokens."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.checks import Axes, Lengths, check_rate, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import varying_axes
from jaxseq.core.numerics import accumulation_dtype, cast, cast_like
from jaxseq.normalization.affine import Affine
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import poison, select_rows


class BatchStats(NamedTuple):
    """The running `mean` and `var` of a batch norm, each `[features]`. They start at 0 and 1."""

    mean: Float[Array, " features"]
    var: Float[Array, " features"]


def apply_batch_norm[SameForm: Sequences](
    stats: BatchStats,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    use_running_average: bool,
    scale: Array | None = None,
    bias: Array | None = None,
    momentum: float = 0.99,
    epsilon: float = 1e-5,
    axis_name: Hashable | None = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
) -> tuple[BatchStats, SameForm]:
    """Normalises each feature, as Flax's `BatchNorm` would on the real tokens `[features]` alone.

    Args:
        stats: The running statistics.
        x: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        lengths: For a padded `x`, `[batch]`.
        use_running_average: Whether to use `stats`, rather than this batch's mean and variance.
        scale: `[features]`.
        bias: `[features]`.
        momentum: The share of the running statistics that an update keeps.
        epsilon: Added to the variance.
        axis_name: The mapped axes that the batch is spread over. Every token has the same weight,
            whichever shard holds it. The default is the axes of `shard_map` that the lengths vary
            along, or without lengths the tokens. `()` keeps each shard's statistics to itself.
        batch_first: Whether a padded `x` has its batch axis before its time axis.
        dtype: The dtype of the result. Statistics are never narrower than float32.

    Returns:
        The updated statistics, and the result. A batch without tokens leaves them as they were.
    """
    axes = Axes("apply_batch_norm")
    check_type(axes.caller, "stats", stats, BatchStats)
    check_rate(axes.caller, "momentum", momentum)
    axes.check("stats.mean", stats.mean, "features")
    axes.check("stats.var", stats.var, "features")
    affine = Affine(scale, bias).check(axes)
    form = as_form(axes, ("x", "lengths"), x, lengths, token="features", batch_first=batch_first)
    if use_running_average:
        return stats, _with_running_average(form, affine, stats, epsilon, dtype)
    if axis_name is None:
        axis_name = tuple(sorted(varying_axes(form if form.even else form.lengths), key=str))
    return _with_batch_statistics(form, affine, stats, momentum, epsilon, axis_name, dtype)


@compiled("dtype")
def _with_running_average[SameForm: Sequences](
    form: Form[SameForm], affine: Affine, stats: BatchStats, epsilon: float, dtype: DTypeLike | None
) -> SameForm:
    x, segments = form.open()
    mean, var = cast(stats, accumulation_dtype(x.dtype))
    centred = select_rows(segments.live, x - mean[None, :])
    return affine.close(form, centred * lax.rsqrt(var + epsilon)[None, :], segments, dtype)


@compiled("axis_name", "dtype")
def _with_batch_statistics[SameForm: Sequences](
    form: Form[SameForm],
    affine: Affine,
    stats: BatchStats,
    momentum: float,
    epsilon: float,
    axis_name: Hashable,
    dtype: DTypeLike | None,
) -> tuple[BatchStats, SameForm]:
    x, segments = form.open()
    x = poison(x.astype(accumulation_dtype(x.dtype)), segments.valid)
    count = lax.psum(segments.total.astype(x.dtype), axis_name)

    def average(rows: Array) -> Array:
        return lax.psum(rows.sum(0), axis_name) / jnp.maximum(count, 1)

    mean = average(select_rows(segments.live, x))
    centred = select_rows(segments.live, x - mean[None, :])
    var = average(centred**2)

    def update(old: Array, new: Array) -> Array:
        return jnp.where(count > 0, momentum * old + (1 - momentum) * lax.stop_gradient(new), old)

    updated = cast_like(jax.tree.map(update, stats, BatchStats(mean, var)), stats)
    y = centred * lax.rsqrt(var + epsilon)[None, :]
    return updated, affine.close(form, y, segments, dtype)
