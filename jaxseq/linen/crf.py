"""A linear-chain conditional random field."""

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths
from jaxseq.linen.base import Weights, width
from jaxseq.ragged.forms import Sequences
from jaxseq.structured import crf


def _init_crf(key: jax.Array, num_tags: int, param_dtype: DTypeLike) -> crf.CRFParams:
    return crf.init_crf(num_tags, param_dtype=param_dtype)


class CRF(Weights):
    """A linear-chain CRF over emissions `[..., num_tags]`. Its weights start at zero."""

    batch_first: bool = True
    param_dtype: DTypeLike = jnp.float32
    _init = _init_crf

    @linen.compact
    def __call__(
        self, emissions: Sequences, tags: Sequences, lengths: Lengths | None = None
    ) -> jax.Array:
        """Returns the log-probability `[batch]` of `tags`. See `crf_log_likelihood`."""
        params = self._params(num_tags=width(emissions))
        return crf.crf_log_likelihood(
            params, emissions, tags, lengths, batch_first=self.batch_first
        )

    def decode(
        self, emissions: Sequences, lengths: Lengths | None = None
    ) -> tuple[Sequences, jax.Array]:
        """Returns the best tags and their scores `[batch]`. See `crf_decode`."""
        params = self._params(num_tags=width(emissions))
        return crf.crf_decode(params, emissions, lengths, batch_first=self.batch_first)
