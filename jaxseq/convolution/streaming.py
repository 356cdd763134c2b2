"""A causal convolution on a stream that arrives in chunks."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.convolution.conv import ConvParams, check_params, convolve
from jaxseq.convolution.window import Sliding, Window, form_for
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype, compute_dtype
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import Segments, arange, merge_axes, poison, take_rows


class ConvCache(NamedTuple):
    """What a causal convolution keeps of each sequence between chunks.

    Attributes:
        history: The latest tokens, `[batch, (kernel_size - 1) * kernel_dilation, in_features]`.
        skip: How many tokens must pass before the next output, `[batch]`. Below the stride.
    """

    history: Float[Array, "batch history features"]
    skip: Int[Array, " batch"]


def init_conv_cache(params: ConvParams, batch_size: int) -> ConvCache:
    """Returns the cache of `[batch_size]` sequences that have had no token yet."""
    axes = Axes("init_conv_cache")
    check_sizes(axes.caller, minimum=0, batch_size=batch_size)
    shape = batch_size, _causal_window(axes, params).span - 1, axes["features"]
    history = jnp.zeros(shape, accumulation_dtype(params.kernel.dtype))
    return ConvCache(history, jnp.zeros(batch_size, jnp.int32))


def step_conv[SameForm: Sequences](
    params: ConvParams,
    cache: ConvCache,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[ConvCache, SameForm]:
    """Continues each sequence with a chunk of tokens `[in_features]`, which may be empty.

    The outputs of all the chunks together are those of `apply_conv`, whose arguments this takes.
    The padding must be `"CAUSAL"`.

    Returns:
        The cache for the next chunk, and this chunk's outputs.
    """
    axes = Axes("step_conv")
    window = _causal_window(axes, params)
    form = form_for(axes, window, x, lengths, batch_first)
    check_type(axes.caller, "cache", cache, ConvCache)
    axes.bind("history", window.span - 1, "kernel")
    axes.check("cache.history", cache.history, "batch history features")
    axes.check("cache.skip", cache.skip, "batch", jnp.integer)
    return _step(form, params.kernel, params.bias, cache, window, dtype, implementation)


def _causal_window(axes: Axes, params: ConvParams) -> Window:
    window = check_params(axes, params)
    if window.padding != (window.span - 1, 0):
        raise ValueError(
            f"{axes.caller}: only a convolution with padding='CAUSAL' streams, "
            f"got {params.padding!r}."
        )
    return window


@compiled("window", "dtype", "implementation")
def _step[SameForm: Sequences](
    form: Form[SameForm],
    kernel: Array,
    bias: Array | None,
    cache: ConvCache,
    window: Window,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[ConvCache, SameForm]:
    x, chunk = form.open()
    batch, kept, _ = cache.history.shape
    # Each sequence's history goes before its chunk, where it takes the place of the padding.
    joined = Segments.of(chunk.lengths + kept, x.shape[0] + batch * kept)
    old = joined.ids * kept + joined.positions
    new = batch * kept + joined.spread(chunk.starts) + joined.positions - kept
    tokens = jnp.concatenate([merge_axes(cache.history), x])
    tokens = take_rows(tokens, jnp.where(joined.positions < kept, old, new), joined.live)

    skip = cache.skip.astype(jnp.int32)
    counts = window.count(chunk.lengths - skip)
    outputs = Segments.of(counts, window.capacity(x.shape[0], batch))
    sliding = Sliding(window, joined, outputs, skip)
    dtype = compute_dtype(dtype, x, kernel, bias)
    y = convolve(tokens, kernel, bias, sliding, dtype, implementation)

    history = take_rows(tokens, (joined.starts + chunk.lengths)[:, None] + arange(kept)[None, :])
    history = poison(history.astype(cache.history.dtype), chunk.valid)
    cache = ConvCache(history, skip + counts * window.stride - chunk.lengths)
    return cache, dataclasses.replace(sliding, inputs=chunk).close(form, y)
