"""For CPUs: groups of tiles that fit in a core's cache, two at a time."""

from jax import lax
from jaxtyping import Array

from jaxseq.attention.backends.flash import FlashAttention
from jaxseq.attention.backends.schedule import Plan
from jaxseq.attention.tiles import Heads


class CpuAttention(FlashAttention):
    def plan(self, heads: Heads) -> Plan:
        # XLA runs each of these small operations on one core, so two groups can overlap.
        return Plan.of(heads, group_size=2**17, groups=2)

    def transposed(self, operand: Array) -> Array:
        # XLA would fold the transpose into the product, which then runs at half the speed.
        return lax.optimization_barrier(operand)
