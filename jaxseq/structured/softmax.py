"""CTC's log-probabilities, which are worked out only for the classes that are read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import arange, peek_rows

IMPOSSIBLE = -1e30
"""Stands in for a log-probability of minus infinity, whose differences would be NaN."""


def is_possible(score: Array) -> Array:
    """Whether a sum of log-probabilities has no term that is `IMPOSSIBLE`."""
    return score > IMPOSSIBLE / 10


def has_nan(logits: Float[Array, "rows classes"]) -> Bool[Array, " rows"]:
    """A sum keeps NaN, which a CPU's vectorised maximum may drop, and needs no mask in memory."""
    return jnp.isnan(jnp.abs(lax.stop_gradient(logits)).sum(1))


class LogSoftmax(NamedTuple):
    """Logits and each row's normaliser. With many classes, a full copy would cost the most.

    Classes of plus infinity share all of their row's probability. Minus infinity reads as
    `IMPOSSIBLE`. A row that holds NaN reads as finite numbers that mean nothing.
    """

    logits: Float[Array, "rows classes"]
    peaks: Float[Array, " rows"]
    log_totals: Float[Array, " rows"]
    """Kept apart from the peaks, which would swallow their digits."""

    @classmethod
    def of(cls, logits: Float[Array, "rows classes"]) -> LogSoftmax:
        limits = jnp.finfo(accumulation_dtype(logits.dtype))
        peaks = lax.stop_gradient(logits).max(1).astype(limits.dtype)
        peaks = jnp.clip(peaks, limits.min, limits.max)
        totals = jnp.exp(jnp.minimum(logits.astype(limits.dtype), limits.max) - peaks[:, None]).sum(
            1
        )
        return cls(logits, peaks, jnp.log(jnp.where(totals == 0, 1, totals)))

    def at(
        self, rows: Int[Array, "*#picks"], classes: Int[Array, "*#picks"]
    ) -> Float[Array, "*picks"]:
        """The indices broadcast. What one out of range gives means nothing."""
        if self.logits.shape[0] == 0:
            return jnp.zeros(jnp.broadcast_shapes(rows.shape, classes.shape), self.peaks.dtype)
        found = self.logits.at[rows, classes].get(mode="clip", wrap_negative_indices=False)
        return self._normalise(found, rows)

    def whole(self) -> Float[Array, "rows classes"]:
        return self._normalise(self.logits, arange(self.logits.shape[0])[:, None])

    def _normalise(self, logits: Array, rows: Array) -> Array:
        below = logits - peek_rows(self.peaks, rows)
        log_probs = jnp.where(below > 0, 0, below) - peek_rows(self.log_totals, rows)
        return jnp.where(log_probs > IMPOSSIBLE, log_probs, IMPOSSIBLE)
