"""What the fast back ends of a linear scan share: its gradient is a linear scan the other way."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.core.autodiff import floats
from jaxseq.core.backends import Kernel
from jaxseq.ragged.segments import Segments, peek_rows, select_rows
from jaxseq.recurrent.inputs import LinearResults, LinearScan


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """`h[row] = b[row] + a[row + shift] * h[the row before]`, within each sequence.

    At the row where the scan enters a sequence, that sequence's `start` replaces the product.
    """

    a: Array
    b: Array
    start: Array
    segments: Segments
    reverse: bool
    shift: int = 0

    @property
    def enters(self) -> Array:
        """Which rows are the first of their sequence that the scan reaches."""
        return (self.segments.remaining if self.reverse else self.segments.positions) == 0


class LinearKernel(Kernel[LinearScan, LinearResults]):
    """A back end that needs only `accumulate` for both of its passes."""

    @abc.abstractmethod
    def accumulate(self, job: Accumulation) -> Array:
        """Returns `h`, with zeros in the rows that hold no token."""

    def forward(self, inputs: LinearScan, save: bool) -> tuple[LinearResults, None]:
        a, segments, (first, last) = inputs.a, inputs.segments, _ends(inputs)
        start = peek_rows(a, first) * inputs.initial
        h = self.accumulate(Accumulation(a, inputs.b, start, segments, inputs.reverse))
        return (h, select_rows(segments.lengths > 0, peek_rows(h, last), inputs.initial)), None

    def backward(
        self, inputs: LinearScan, outputs: LinearResults, saved: Any, cotangents: LinearResults
    ) -> LinearScan:
        a, segments, (first, _) = inputs.a, inputs.segments, _ends(inputs)
        (h, _), (d_h, d_final) = outputs, cotangents
        onward = -1 if inputs.reverse else 1
        d_b = self.accumulate(Accumulation(a, d_h, d_final, segments, not inputs.reverse, onward))
        rows = jnp.arange(h.shape[0], dtype=jnp.int32)
        before = select_rows(
            rows == segments.spread(first),
            peek_rows(inputs.initial, segments.ids),
            peek_rows(h, rows - onward),
        )
        d_a = select_rows(segments.live, d_b * before)
        d_start = peek_rows(a, first) * peek_rows(d_b, first)
        return dataclasses.replace(
            floats(inputs),
            a=d_a if a.shape == d_a.shape else d_a.sum(0, keepdims=True),
            b=d_b,
            initial=select_rows(segments.lengths > 0, d_start, d_final),
        )


def _ends(inputs: LinearScan) -> tuple[Array, Array]:
    """The first and the last row that the scan reaches in each sequence."""
    starts, lengths = inputs.segments.starts, inputs.segments.lengths
    return (starts + lengths - 1, starts) if inputs.reverse else (starts, starts + lengths - 1)
