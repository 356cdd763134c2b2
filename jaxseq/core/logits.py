"""Logits as probabilities, with one meaning for infinite ones throughout the library."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.core.numerics import accumulation_dtype


def below_peak(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Subtracts each row's largest logit, in at least float32.

    Classes of plus infinity become 0 and rule out the rest. Minus infinity stays what it is, even
    where it fills a row, and a NaN spreads over its row.
    """
    logits = logits.astype(accumulation_dtype(logits.dtype))
    least = jnp.finfo(logits.dtype).min
    peak = jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=least)
    return jnp.where((logits == jnp.inf) & (peak == jnp.inf), 0, logits - peak)


def log_probabilities(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """A `log_softmax` that treats infinite logits as `below_peak` does, and not as NaN."""
    shifted = below_peak(logits)
    total = jnp.exp(shifted).sum(-1, keepdims=True)
    return shifted - jnp.log(jnp.where(total == 0, 1, total))
