"""A depthwise convolution for CPUs, as sums of shifted slices on chunks of the spaced batch.

Each sum is written out term by term. XLA then makes one vectorised loop of it, which is many times
faster than its convolution or its reductions.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.convolution.backends.reference import Convolution
from jaxseq.convolution.backends.spaced import Spaced, gaps_are_small
from jaxseq.convolution.window import Window
from jaxseq.core.loops import count_blocks, known, power_of_two, repeat, vary_like
from jaxseq.ragged.segments import add_rows, arange, peek_rows, put_rows, take_rows

_BLOCK = 16
"""The rows whose terms of the kernel's gradient are added in one expression."""


def suits(inputs: Convolution) -> bool:
    """Whether the taps are few enough to write out, and close enough to read as one span."""
    window = inputs.sliding.window
    return window.size <= 128 and window.span <= 512 and gaps_are_small(inputs.sliding)


class _Chunks(NamedTuple):
    inputs: Convolution
    size: int
    trips: Array
    sources: Array
    targets: Array

    @staticmethod
    def of(inputs: Convolution) -> _Chunks:
        rows = known(inputs.sliding.outputs.ids.shape[0], 4096)
        size = power_of_two(min(rows // 4, 2**17 // inputs.kernel.shape[2]), _BLOCK, 1024)
        spaced = Spaced.of(inputs.sliding, size)
        count = count_blocks(spaced.places.total, size)
        return _Chunks(inputs, size, count, spaced.sources, spaced.targets)

    def locate(self, index: Array) -> tuple[Array, Array]:
        """The input rows and the output rows of a chunk."""
        window = self.inputs.sliding.window
        reach = (self.size - 1) * window.stride + window.span
        sources = take_rows(self.sources + 1, index * self.size * window.stride + arange(reach))
        return sources - 1, take_rows(self.targets + 1, index * self.size + arange(self.size)) - 1

    def read(self, sources: Array) -> Array:
        """These input rows, with each feature once for every output that it has."""
        x, multiplier = self.inputs.x, self.inputs.kernel.shape[2] // self.inputs.groups
        rows = jnp.repeat(take_rows(x, sources).astype(self.inputs.dtype), multiplier, axis=1)
        return lax.optimization_barrier(rows)


def _weighted_sum(x: Array, weights: list[Array], count: int, step: int, stride: int) -> Array:
    """`sum(weights[j] * x[j * step + t * stride])` for each `t` below `count`, along axis -2."""
    last = (count - 1) * stride + 1
    shifted = (
        lax.slice_in_dim(x, j * step, j * step + last, stride, x.ndim - 2)
        for j in range(len(weights))
    )
    return reduce(jnp.add, map(jnp.multiply, shifted, weights, strict=True))


def forward(inputs: Convolution) -> Array:
    """Returns a row for each output."""
    chunks, window = _Chunks.of(inputs), inputs.sliding.window
    kernel = inputs.kernel.astype(inputs.dtype)

    def run(index: Array, y: Array) -> Array:
        sources, targets = chunks.locate(index)
        x = chunks.read(sources)
        rows = _weighted_sum(x, list(kernel), chunks.size, window.dilation, window.stride)
        return put_rows(y, targets, lax.optimization_barrier(rows))

    return repeat(chunks.trips, run, inputs.zeros())


def backward(inputs: Convolution, d_y: Array) -> tuple[Array, Array]:
    """Returns the gradients of the input and of the kernel."""
    chunks, window = _Chunks.of(inputs), inputs.sliding.window
    kernel, (taps, _, features) = inputs.kernel.astype(inputs.dtype), inputs.kernel.shape

    def run(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        sources, targets = chunks.locate(index)
        d_rows = lax.optimization_barrier(take_rows(d_y, targets))
        # The input's gradient is the flipped kernel's convolution, with the stride's gaps put back.
        edge, zero = window.span - 1, jnp.zeros((), d_rows.dtype)
        wider = lax.pad(d_rows, zero, [(edge, edge, window.stride - 1), (0, 0, 0)])
        wider = lax.optimization_barrier(wider)
        d_x = _weighted_sum(wider, list(kernel)[::-1], len(sources), window.dilation, 1)
        d_x = d_x.reshape(len(sources), inputs.groups, features // inputs.groups).sum(2)
        d_x = add_rows(sums[0], sources, lax.optimization_barrier(d_x))
        return d_x, sums[1] + _kernel_terms(window, chunks.read(sources), d_rows)

    shapes = inputs.x.shape, (chunks.size // _BLOCK, taps, features)
    zeros = tuple(jnp.zeros(shape, inputs.dtype) for shape in shapes)
    d_x, terms = repeat(chunks.trips, run, vary_like(zeros, inputs))
    return d_x, terms.sum(0)[:, None, :]


def _kernel_terms(window: Window, x: Array, d_y: Array) -> Array:
    """The kernel's gradient `[blocks, taps, features]` from each block of rows.

    It is a convolution too: `d_y` is its kernel, and the stride and the dilation change roles.
    """
    blocks, reach = len(d_y) // _BLOCK, (_BLOCK - 1) * window.stride + window.span
    rows = arange(blocks)[:, None] * _BLOCK * window.stride + arange(reach)[None, :]
    x, d_y = lax.optimization_barrier(peek_rows(x, rows)), d_y.reshape(blocks, _BLOCK, d_y.shape[1])
    weights = [d_y[:, t : t + 1] for t in range(_BLOCK)]
    return _weighted_sum(x, weights, window.size, window.stride, window.dilation)
