"""Norms whose statistics span tokens. A layer norm is token-wise, and goes through `map`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.checks import Lengths, check_rate, check_sizes
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.normalization.batch import BatchStats, apply_batch_norm
from jaxseq.normalization.group import apply_group_norm, check_groups
from jaxseq.ragged.forms import Sequences


class BatchNorm(nnx.Module):
    """Normalises tokens `[num_features]` by the statistics of the batch's real tokens.

    It has the `scale`, `bias`, `mean` and `var` of `nnx.BatchNorm`, and `eval()` switches it to
    the running statistics. See `apply_batch_norm` for the options.
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Hashable | None = None,
        use_scale: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = jax.nn.initializers.ones,
        bias_init: Initializer = jax.nn.initializers.zeros,
        batch_first: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(type(self).__name__, num_features=num_features)
        check_rate(type(self).__name__, "momentum", momentum)
        self.scale = nnx.data(_weight(use_scale, scale_init, num_features, param_dtype, rngs))
        self.bias = nnx.data(_weight(use_bias, bias_init, num_features, param_dtype, rngs))
        self.mean = nnx.BatchStat(jnp.zeros(num_features, accumulation_dtype(param_dtype)))
        self.var = nnx.BatchStat(jnp.ones(num_features, accumulation_dtype(param_dtype)))
        self.use_running_average, self.momentum = use_running_average, momentum
        self.epsilon, self.axis_name = epsilon, axis_name
        self.dtype, self.batch_first = dtype, batch_first

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` switch the statistics."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__[SameForm: Sequences](
        self,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        use_running_average: bool | None = None,
    ) -> SameForm:
        """Returns tokens `[num_features]` in the form of `x`."""
        running = self.use_running_average if use_running_average is None else use_running_average
        stats, y = apply_batch_norm(
            BatchStats(self.mean[...], self.var[...]),
            x,
            lengths,
            use_running_average=running,
            scale=_value(self.scale),
            bias=_value(self.bias),
            momentum=self.momentum,
            epsilon=self.epsilon,
            axis_name=self.axis_name,
            batch_first=self.batch_first,
            dtype=self.dtype,
        )
        if not running:
            self.mean.set_value(stats.mean)
            self.var.set_value(stats.var)
        return y


class GroupNorm(nnx.Module):
    """Normalises tokens `[num_features]` by each sequence's own statistics.

    It has the `scale` and `bias` of `nnx.GroupNorm`. See `apply_group_norm` for the options.
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int = 32,
        *,
        epsilon: float = 1e-6,
        use_scale: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer = jax.nn.initializers.ones,
        bias_init: Initializer = jax.nn.initializers.zeros,
        batch_first: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_groups(type(self).__name__, num_features, num_groups)
        self.scale = nnx.data(_weight(use_scale, scale_init, num_features, param_dtype, rngs))
        self.bias = nnx.data(_weight(use_bias, bias_init, num_features, param_dtype, rngs))
        self.num_groups, self.epsilon = num_groups, epsilon
        self.dtype, self.batch_first = dtype, batch_first

    def __call__[SameForm: Sequences](
        self, x: SameForm, lengths: Lengths | None = None
    ) -> SameForm:
        """Returns tokens `[num_features]` in the form of `x`."""
        return apply_group_norm(
            x,
            lengths,
            num_groups=self.num_groups,
            scale=_value(self.scale),
            bias=_value(self.bias),
            epsilon=self.epsilon,
            batch_first=self.batch_first,
            dtype=self.dtype,
        )


def _weight(
    wanted: bool, init: Initializer, features: int, dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Param[jax.Array] | None:
    return nnx.Param(init(rngs.params(), (features,), dtype)) if wanted else None


def _value(weight: nnx.Param[jax.Array] | None) -> jax.Array | None:
    return None if weight is None else weight.get_value()
