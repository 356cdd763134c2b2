"""Norms whose statistics span tokens. A layer norm is token-wise, and goes through `map`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.linen.base import weight, width
from jaxseq.normalization.batch import BatchStats, apply_batch_norm
from jaxseq.normalization.group import apply_group_norm
from jaxseq.ragged.forms import Sequences


class _Norm(linen.Module, kw_only=True):
    use_scale: bool = True
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale_init: Initializer = jax.nn.initializers.ones
    bias_init: Initializer = jax.nn.initializers.zeros
    batch_first: bool = True

    @linen.nowrap
    def _weight(self, name: str, x: Sequences) -> jax.Array | None:
        if not getattr(self, f"use_{name}"):
            return None
        init, shape = getattr(self, f"{name}_init"), (width(x),)
        return weight(self, name, shape, lambda key: init(key, shape, self.param_dtype))


class BatchNorm(_Norm, kw_only=True):
    """Normalises tokens `[features]` by the statistics of the batch's real tokens.

    Like `linen.BatchNorm`, it keeps `mean` and `var` in the collection `batch_stats`, and takes
    `use_running_average` here or in each call. See `apply_batch_norm` for the options.
    """

    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Hashable | None = None

    @linen.compact
    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        use_running_average: bool | None = None,
    ) -> SameForm:
        """Returns tokens `[features]` in the form of `x`."""
        given = self.use_running_average, use_running_average
        running = linen.merge_param("use_running_average", *given)
        features, dtype = width(x), accumulation_dtype(self.param_dtype)
        mean = self.variable("batch_stats", "mean", jnp.zeros, features, dtype)
        var = self.variable("batch_stats", "var", jnp.ones, features, dtype)
        stats, y = apply_batch_norm(
            BatchStats(mean.value, var.value),
            x,
            lengths,
            use_running_average=running,
            scale=self._weight("scale", x),
            bias=self._weight("bias", x),
            momentum=self.momentum,
            epsilon=self.epsilon,
            axis_name=() if self.is_initializing() else self.axis_name,
            batch_first=self.batch_first,
            dtype=self.dtype,
        )
        if not (running or self.is_initializing()):
            mean.value, var.value = stats
        return y


class GroupNorm(_Norm):
    """Normalises tokens `[features]` by each sequence's own statistics.

    It has the `scale` and `bias` of `linen.GroupNorm`. See `apply_group_norm` for the options.
    """

    num_groups: int = 32
    epsilon: float = 1e-6

    def __call__[SameForm: Sequences](
        self, x: SameForm, lengths: Lengths | None = None
    ) -> SameForm:
        """Returns tokens `[features]` in the form of `x`."""
        return apply_group_norm(
            x,
            lengths,
            num_groups=self.num_groups,
            scale=self._weight("scale", x),
            bias=self._weight("bias", x),
            epsilon=self.epsilon,
            batch_first=self.batch_first,
            dtype=self.dtype,
        )
