"""For CPUs: groups of tiles that fit in a core's cache, two at a time."""

import math

from jax import lax
from jaxtyping import Array

from jaxseq.attention.backends.flash import FlashAttention
from jaxseq.attention.backends.schedule import Plan, mean_lengths, most_strips, tile_size
from jaxseq.attention.tiles import Heads
from jaxseq.core.loops import after, known, power_of_two


class CpuAttention(FlashAttention):
    def plan(self, heads: Heads) -> Plan:
        shares_bins = _may_share_bins(heads)
        queries, keys = _sides(heads, shares_bins)
        tiles = max(1, 2**17 // tile_size(heads, queries, keys))
        needed = known(most_strips(heads, queries), 4096)
        # XLA runs each of these small operations on one core, so two groups can overlap.
        groups = 1 if needed <= tiles else 2
        return Plan(queries, keys, min(tiles, needed), groups, shares_bins=shares_bins)

    def transposed(self, operand: Array) -> Array:
        # XLA would fold the transpose into the product, which then runs at half the speed.
        return lax.optimization_barrier(operand)

    def postpone[T](self, earlier: Array, buffers: T) -> T:
        return after(earlier, buffers)


def _may_share_bins(heads: Heads) -> bool:
    """It does not pay for a few sequences, for single queries, or for lengths that are equal."""
    pattern, mean = heads.pattern, mean_lengths(heads)[0]
    if pattern.has_gaps or pattern.offsets is not None:
        return False
    return known(heads.batch, 0) >= 4 and mean >= 2 and mean != known(heads.sizes[0], 0)


def _sides(heads: Heads, shares_bins: bool) -> tuple[int, int]:
    """Half a tile is wasted at each sequence's end, and each tile has a fixed cost."""
    means = mean_lengths(heads)
    if shares_bins and max(means) < 28:  # A bin then holds several, and most fit in one.
        queries, keys = (32 if mean < 8 else 48 for mean in means)
        return min(queries, known(heads.query.shape[0], 64)), keys
    # Each tile reads its keys anew, so long sequences gain more from tall tiles than wide ones.
    scales = (6.6, 9) if means[0] < 200 else (9, 6.6)
    sides = (power_of_two(x * math.sqrt(n), 1, 128) for x, n in zip(scales, means, strict=True))
    queries, keys = map(_fit, sides, means, heads.sizes, strict=True)
    return queries, keys


def _fit(side: int, mean: float, most: int) -> int:
    """Stretches a side over a whole sequence, rather than leave a second tile nearly empty."""
    most = known(most, side)
    return most if most <= side or mean == most < 1.5 * side else side
