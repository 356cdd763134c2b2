"""For CPUs: matrix products on chunks of windows, for as many chunks as hold a token.

XLA's own convolution is no faster going forward, and far slower for the kernel's gradient.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.convolution.backends import depthwise
from jaxseq.convolution.backends.reference import Convolution, ReferenceConvolution
from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.backends import Kernel
from jaxseq.core.loops import after, count_blocks, known, power_of_two, repeat, vary_like
from jaxseq.core.numerics import product
from jaxseq.ragged.segments import add_rows, arange, put_rows, take_rows

_CHUNK_NUMBERS = 2**19
"""How many numbers of unfolded windows stay in cache."""


class CpuConvolution(Kernel[Convolution, Array]):
    def forward(self, inputs: Convolution, save: bool) -> tuple[Array, None]:
        if not _is_depthwise(inputs):
            return _forward(inputs), None
        run = depthwise.forward if depthwise.suits(inputs) else ReferenceConvolution()
        return run(inputs), None

    def backward(
        self, inputs: Convolution, outputs: Array, saved: None, cotangents: Array
    ) -> Convolution:
        if _is_depthwise(inputs) and not depthwise.suits(inputs):
            return pull_back(ReferenceConvolution(), (inputs,), cotangents)[0]
        run = depthwise.backward if _is_depthwise(inputs) else _backward
        d_x, d_kernel = (d.astype(inputs.x.dtype) for d in run(inputs, cotangents))
        return dataclasses.replace(floats(inputs), x=d_x, kernel=d_kernel)


def _is_depthwise(inputs: Convolution) -> bool:
    return inputs.kernel.shape[1] == 1 and inputs.groups > 1


class _Chunks(NamedTuple):
    """The work as products. Each is for `size` output rows and one group of features."""

    inputs: Convolution
    size: int

    @staticmethod
    def of(inputs: Convolution) -> _Chunks:
        taps, width, _ = inputs.kernel.shape
        rows = known(inputs.sliding.outputs.ids.shape[0], 4096)
        # Half of the last chunk is idle on average, so a small buffer gets small chunks.
        size = power_of_two(min(_CHUNK_NUMBERS // (taps * width), max(rows // 8, 128)), 32, 1024)
        return _Chunks(inputs, min(size, rows))

    @property
    def trips(self) -> Array:
        return count_blocks(self.inputs.sliding.outputs.total, self.size) * self.inputs.groups

    def locate(self, index: Array) -> tuple[Array, Array, Array]:
        """A chunk's group, and its rows in the output and the input once those are `split`."""
        sliding, groups = self.inputs.sliding, self.inputs.groups
        window, outputs = sliding.window, sliding.outputs
        rows, group = index // groups * self.size + arange(self.size), index % groups
        live = rows < outputs.total
        ids = jnp.where(live, take_rows(outputs.ids, rows), -1)[:, None]
        places = take_rows(outputs.positions, rows)[:, None]
        sources = sliding.sources(ids, places, arange(window.size)[None, :] * window.dilation)
        return group, jnp.where(live, rows * groups + group, -1), sources * groups + group

    def split(self, rows: Array) -> Array:
        """Gives each group of each row a row of its own."""
        groups = self.inputs.groups
        return rows.reshape(rows.shape[0] * groups, rows.shape[1] // groups)

    def matrices(self) -> Array:
        """The kernel as `[groups, taps * group features, group outputs]`."""
        (taps, width, features), groups = self.inputs.kernel.shape, self.inputs.groups
        return self.inputs.kernel.reshape(taps * width, groups, features // groups).swapaxes(0, 1)


def _forward(inputs: Convolution) -> Array:
    chunks, zeros = _Chunks.of(inputs), after(inputs.x, inputs.zeros())
    x, matrices = chunks.split(inputs.x), chunks.matrices()

    def run(index: Array, y: Array) -> Array:
        group, targets, sources = chunks.locate(index)
        windows = take_rows(x, sources).reshape(chunks.size, matrices.shape[1])
        return put_rows(y, targets, product(windows, _pick(matrices, group)))

    return repeat(chunks.trips, run, chunks.split(zeros)).reshape(zeros.shape)


def _backward(inputs: Convolution, d_y: Array) -> tuple[Array, Array]:
    chunks = _Chunks.of(inputs)
    x, d_y, matrices = chunks.split(inputs.x), chunks.split(d_y), chunks.matrices()
    transposed = lax.optimization_barrier(matrices.swapaxes(1, 2))

    def run(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        group, targets, sources = chunks.locate(index)
        windows = take_rows(x, sources).reshape(chunks.size, matrices.shape[1])
        d_rows = take_rows(d_y, targets)
        d_windows = product(d_rows, _pick(transposed, group)).reshape(*sources.shape, x.shape[1])
        # Products run faster once their operands are transposed in memory.
        d_matrix = product(lax.optimization_barrier(d_rows.T), windows)
        d_matrix = lax.dynamic_update_index_in_dim(
            sums[1], _pick(sums[1], group) + d_matrix, group, 0
        )
        return add_rows(sums[0], sources, d_windows), d_matrix

    zeros = jnp.zeros(x.shape, inputs.dtype), jnp.zeros(transposed.shape, inputs.dtype)
    d_x, d_matrices = repeat(chunks.trips, run, vary_like(after(d_y, zeros), inputs))
    return d_x.reshape(inputs.x.shape), d_matrices.transpose(2, 0, 1).reshape(inputs.kernel.shape)


def _pick(matrices: Array, group: Array) -> Array:
    if matrices.shape[0] == 1:
        return matrices[0]
    return lax.dynamic_index_in_dim(matrices, group, keepdims=False, allow_negative_indices=False)
