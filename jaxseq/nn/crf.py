"""A linear-chain conditional random field."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths
from jaxseq.nn.base import assign_weights, read_weights
from jaxseq.ragged.forms import Sequences
from jaxseq.structured import crf


class CRF(nnx.Module):
    """A linear-chain CRF over emissions `[..., num_tags]`. Its weights start at zero."""

    def __init__(
        self, num_tags: int, *, batch_first: bool = True, param_dtype: DTypeLike = jnp.float32
    ) -> None:
        zeros = crf.init_crf(num_tags, param_dtype=param_dtype)
        self.transitions = nnx.Param(zeros.transitions)
        self.start, self.end = nnx.Param(zeros.start), nnx.Param(zeros.end)
        self.batch_first = batch_first

    @property
    def params(self) -> crf.CRFParams:
        """The weights as plain arrays, for the pure functions."""
        return read_weights(self, crf.CRFParams)

    def assign(self, params: crf.CRFParams) -> None:
        """Overwrites the weights with plain arrays."""
        assign_weights(self, self.params, params)

    def __call__(
        self, emissions: Sequences, tags: Sequences, lengths: Lengths | None = None
    ) -> jax.Array:
        """Returns the log-probability `[batch]` of `tags`. See `crf_log_likelihood`."""
        return crf.crf_log_likelihood(
            self.params, emissions, tags, lengths, batch_first=self.batch_first
        )

    def decode[SameForm: Sequences](
        self, emissions: SameForm, lengths: Lengths | None = None
    ) -> tuple[SameForm, jax.Array]:
        """Returns the best tags and their scores `[batch]`. See `crf_decode`."""
        return crf.crf_decode(self.params, emissions, lengths, batch_first=self.batch_first)
