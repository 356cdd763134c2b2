"""For GPUs and TPUs: a few large groups of tiles, in loops whose trip counts are static.

Each trip of a loop with a traced count waits for the host. So this back end works through the most
tiles that the shapes allow. Only without a bound on the lengths do they decide how many keys to
visit, and then in large steps.
"""

import dataclasses

from jaxseq.attention.backends.flash import FlashAttention
from jaxseq.attention.backends.schedule import Plan, mean_lengths, most_strips, tile_size
from jaxseq.attention.tiles import Heads
from jaxseq.core.checks import is_traced
from jaxseq.core.loops import count_blocks, power_of_two


@dataclasses.dataclass(frozen=True)
class AcceleratorAttention(FlashAttention):
    group_size: int = 2**26
    """The most numbers in a group, which bounds the scratch memory."""
    longest_step: int = 2048
    """The most keys in a tile."""

    def plan(self, heads: Heads) -> Plan:
        if is_traced(heads.query.shape, heads.key.shape, heads.batch, heads.sizes):
            return Plan(64, 256, max(1, self.group_size // tile_size(heads, 64, 256)))
        # Long strips waste more at each sequence's end, and short ones read the keys more often.
        queries = min(
            (min(size, heads.sizes[0]) for size in (16, 32, 64, 128, 256, 512)),
            key=lambda size: most_strips(heads, size) * (size + heads.query.shape[2]),
        )
        keys, steps = self._walk(heads, queries)
        strips = most_strips(heads, queries)
        rounds = count_blocks(strips, max(1, self.group_size // tile_size(heads, queries, keys)))
        return Plan(queries, keys, count_blocks(strips, rounds), rounds=rounds, steps=steps)

    def _walk(self, heads: Heads, queries: int) -> tuple[int, int | None]:
        """The keys in a tile, and the tiles that a strip needs at most, if that is known."""
        (before, after), reach = heads.pattern.window, heads.sizes[1]
        bounded = heads.pattern.bounds[1] is not None
        if before is not None and after is not None and not is_traced(before, after):
            reach, bounded = min(reach, before + queries + after), True
        if not bounded:
            usual = power_of_two(3 * mean_lengths(heads)[1], 128, 1024)
            if reach > (keys := min(usual, self.longest_step)):
                return keys, None
        steps = count_blocks(reach, self.longest_step)
        return 8 * count_blocks(reach, 8 * steps), steps  # Matrix units work in eights.
