"""Plain attention, one sequence at a time, which JAX differentiates by itself."""

import jax
from jax import lax
from jaxtyping import Array

from jaxseq.attention.dense import dense_attention, with_wide_bias
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Backend
from jaxseq.ragged import layouts
from jaxseq.ragged.segments import arange


class ReferenceAttention(Backend[Heads, Array]):
    def __call__(self, heads: Heads) -> Array:
        # The loop sums a shared bias's gradient over the sequences, in the dtype that it has here.
        heads = with_wide_bias(heads)

        @jax.checkpoint
        def one_sequence(index: Array) -> Array:
            return dense_attention(heads, index[None], heads.sizes)[0]

        padded = lax.map(one_sequence, arange(heads.batch))
        return layouts.unpad(padded, heads.pattern.queries.lengths, heads.query.shape[0])
