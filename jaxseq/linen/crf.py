"""A linear-chain conditional random field."""

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths
from jaxseq.linen.base import weight, width
from jaxseq.ragged.forms import Sequences
from jaxseq.structured import crf


class CRF(linen.Module):
    """A linear-chain CRF over emissions `[..., num_tags]`. Its weights start at zero."""

    batch_first: bool = True
    param_dtype: DTypeLike = jnp.float32

    def __call__(
        self, emissions: Sequences, tags: Sequences, lengths: Lengths | None = None
    ) -> jax.Array:
        """Returns the log-probability `[batch]` of `tags`. See `crf_log_likelihood`."""
        params = self._params(width(emissions))
        return crf.crf_log_likelihood(
            params, emissions, tags, lengths, batch_first=self.batch_first
        )

    def decode[SameForm: Sequences](
        self, emissions: SameForm, lengths: Lengths | None = None
    ) -> tuple[SameForm, jax.Array]:
        """Returns the best tags and their scores `[batch]`. See `crf_decode`."""
        params = self._params(width(emissions))
        return crf.crf_decode(params, emissions, lengths, batch_first=self.batch_first)

    @linen.nowrap
    def _params(self, num_tags: int) -> crf.CRFParams:
        def zeros(name: str, *shape: int) -> jax.Array:
            return weight(self, name, shape, lambda _: jnp.zeros(shape, self.param_dtype))

        transitions = zeros("transitions", num_tags, num_tags)
        return crf.CRFParams(transitions, zeros("start", num_tags), zeros("end", num_tags))
