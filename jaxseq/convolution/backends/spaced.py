"""A batch as one long sequence, with enough zeros between its sequences to keep them apart."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxseq.convolution.backends.reference import Convolution
from jaxseq.convolution.window import Sliding, Window
from jaxseq.core.loops import count_blocks, known
from jaxseq.ragged.segments import Segments, arange, merge_axes, peek_rows, take_rows


class Spaced(NamedTuple):
    """The window moves along the long sequence in even strides, each of which is a place."""

    sliding: Sliding
    places: Segments
    """Each sequence's windows, and then those that straddle it and the next."""

    @staticmethod
    def of(sliding: Sliding, multiple: int = 1) -> Spaced:
        """The number of places is a multiple of `multiple`."""
        outputs, idle = sliding.outputs, idle_places(sliding.window)
        count = outputs.ids.shape[0] + outputs.lengths.shape[0] * idle
        lengths = jnp.where(outputs.lengths > 0, outputs.lengths + idle, 0)
        return Spaced(sliding, Segments.of(lengths, count_blocks(count, multiple) * multiple))

    @property
    def sources(self) -> Int[Array, " rows"]:
        """The input row at each position of the long sequence, or -1 for a zero."""
        window, places = self.sliding.window, self.places
        phases = arange(window.stride)[None, :]
        sources = self.sliding.sources(places.ids[:, None], places.positions[:, None], phases)
        return jnp.concatenate([merge_axes(sources), jnp.full(window.span, -1, jnp.int32)])

    @property
    def targets(self) -> Int[Array, " places"]:
        """The output row of each place, or -1."""
        outputs, places = self.sliding.outputs, self.places
        wanted = places.positions < places.spread(outputs.lengths)
        return jnp.where(wanted, places.spread(outputs.starts) + places.positions, -1)


def idle_places(window: Window) -> int:
    """How many places a sequence's last window still covers after its own."""
    return count_blocks(window.span, window.stride) - 1


def gaps_are_small(sliding: Sliding) -> bool:
    """Whether the zeros are at most a few times the buffer, as they are not for a huge window."""
    batch, rows = known(sliding.first.shape[0], 1), known(sliding.inputs.ids.shape[0], 2**31)
    return batch * (sliding.window.span + sliding.window.stride) <= 4 * rows


def convolve_spaced(inputs: Convolution) -> Array:
    """Runs the platform's own convolution on the long sequence."""
    spaced, window = Spaced.of(inputs.sliding), inputs.sliding.window
    (y,) = lax.conv_general_dilated(
        take_rows(inputs.x, spaced.sources)[None],
        inputs.kernel,
        (window.stride,),
        "VALID",
        rhs_dilation=(window.dilation,),
        dimension_numbers=("NHC", "HIO", "NHC"),
        feature_group_count=inputs.groups,
    )
    outputs = inputs.sliding.outputs
    rows = outputs.spread(spaced.places.starts) + outputs.positions
    return peek_rows(y, rows).astype(inputs.dtype)
