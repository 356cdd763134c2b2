"""The maximum and the mean of a sliding window."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.convolution.window import Padding, Sliding, Window, form_for
from jaxseq.core.checks import Axes, Lengths
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import count_blocks, known, vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import TERMS, arange, select_rows, take_rows

_UNROLL = 4


def sequence_max_pool[SameForm: Sequences](
    x: SameForm,
    window: int,
    *,
    strides: int = 1,
    padding: Padding = "VALID",
    lengths: Lengths | None = None,
    batch_first: bool = True,
) -> SameForm:
    """Takes the maximum of each window of float tokens `[...]`, feature by feature.

    Padding counts as minus infinity. Among ties, the first gets the gradient.

    Args:
        x: A `Ragged`. If the lengths stay the same, also a `PackedSequence` or a padded array.
        window: The tokens in a window.
        strides: How far the window moves for each output.
        padding: As in `init_conv`.
        lengths: For a padded `x`, `[batch]`.
        batch_first: Whether a padded `x` has its batch axis before its time axis.

    Example:
        >>> x = jaxseq.Ragged.from_list([[1.0, 3.0, 2.0], [5.0]])
        >>> jaxseq.sequence_max_pool(x, 2, strides=2, padding="SAME")
        Ragged([[3.0, 2.0], [5.0]], dtype=float32, capacity=3)
    """
    axes = Axes("sequence_max_pool")
    sliding = Window.of(axes.caller, window, strides, padding)
    return _max_pool(form_for(axes, sliding, x, lengths, batch_first, "..."), sliding)


def sequence_avg_pool[SameForm: Sequences](
    x: SameForm,
    window: int,
    *,
    strides: int = 1,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    lengths: Lengths | None = None,
    batch_first: bool = True,
) -> SameForm:
    """Takes the mean of each window of float tokens `[...]`. See `sequence_max_pool`.

    As in Flax and PyTorch, the zeros of `padding` count, unless `count_include_pad` is false.

    Example:
        >>> x = jaxseq.Ragged.from_list([[1.0, 3.0, 2.0], [5.0]])
        >>> jaxseq.sequence_avg_pool(x, 2)
        Ragged([[2.0, 2.5], []], dtype=float32, capacity=4)
    """
    axes = Axes("sequence_avg_pool")
    sliding = Window.of(axes.caller, window, strides, padding)
    form = form_for(axes, sliding, x, lengths, batch_first, "...")
    return _avg_pool(form, sliding, count_include_pad)


def _inside(sliding: Sliding) -> tuple[Array, Array, int]:
    """Each window's first real row and its number of real rows, and a bound on that number."""
    inputs, outputs, window = sliding.inputs, sliding.outputs, sliding.window
    begin = outputs.spread(sliding.first) + outputs.positions * window.stride
    end = jnp.minimum(begin + window.size, outputs.spread(inputs.lengths))
    begin = jnp.maximum(begin, 0)
    most = min(window.size, known(inputs.ids.shape[0], window.size))
    return outputs.spread(inputs.starts) + begin, jnp.maximum(end - begin, 0), most


@compiled("window")
def _max_pool[SameForm: Sequences](form: Form[SameForm], window: Window) -> SameForm:
    x, segments = form.open()
    sliding = Sliding.of(window, segments)
    first, counts, most = _inside(sliding)
    shape, fixed = (first.shape[0], *x.shape[1:]), lax.stop_gradient(x)

    def per_feature(rows: Array) -> Array:
        return jnp.broadcast_to(jnp.expand_dims(rows, tuple(range(1, x.ndim))), shape)

    def compare(best: tuple[Array, Array], tap: Array) -> tuple[tuple[Array, Array], None]:
        value = take_rows(fixed, first + tap)
        wins = per_feature(tap < counts) & ((value > best[0]) | jnp.isnan(value))
        rival = value, per_feature(first + tap)
        return jax.tree.map(lambda new, old: jnp.where(wins, new, old), rival, best), None

    # The search has no gradient, so it keeps nothing of each tap. One gather then has it all.
    start = vary_like((take_rows(fixed, first), per_feature(first)), (x, first))
    (_, rows), _ = lax.scan(compare, start, arange(most), unroll=_UNROLL)
    if x.shape[0] == 0:
        return sliding.close(form, jnp.zeros(shape, x.dtype))
    y = jnp.take_along_axis(x.astype(accumulation_dtype(x.dtype)), rows, axis=0, mode="clip")
    y = select_rows(sliding.outputs.live, select_rows(counts > 0, y, -jnp.inf))
    return sliding.close(form, y.astype(x.dtype))


@compiled("window", "count_include_pad")
def _avg_pool[SameForm: Sequences](
    form: Form[SameForm], window: Window, count_include_pad: bool
) -> SameForm:
    x, segments = form.open()
    sliding = Sliding.of(window, segments)
    first, counts, most = _inside(sliding)
    wide = x.astype(accumulation_dtype(x.dtype))
    zeros = vary_like(jnp.zeros((first.shape[0], *x.shape[1:]), wide.dtype), (x, first))

    @jax.checkpoint  # Otherwise the gradient would keep the rows of every tap.
    def add(taps: Array) -> Array:
        """Sums a tap, a vector of taps, or a matrix of them row by row."""
        if taps.ndim == 0:
            return take_rows(wide, first + taps, taps < counts)
        unroll = _UNROLL if taps.ndim == 1 else 1
        return lax.scan(lambda total, tap: (total + add(tap), None), zeros, taps, unroll=unroll)[0]

    blocks = count_blocks(most, TERMS)
    total = add(arange(most) if blocks <= 1 else arange(blocks * TERMS).reshape(blocks, TERMS))
    divisors = jnp.full_like(counts, window.size) if count_include_pad else jnp.maximum(counts, 1)
    mean = total / jnp.expand_dims(divisors, tuple(range(1, x.ndim))).astype(total.dtype)
    return sliding.close(form, mean.astype(x.dtype))
