"""For GPUs and TPUs: a few large groups of tiles, since each trip of a loop waits for the host."""

from jaxseq.attention.backends.flash import FlashAttention
from jaxseq.attention.backends.schedule import Plan
from jaxseq.attention.tiles import Heads


class AcceleratorAttention(FlashAttention):
    def plan(self, heads: Heads) -> Plan:
        return Plan.of(heads, group_size=2**26, groups=1)
