"""A convolution along each sequence."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.convolution.conv import DEFAULT_KERNEL_INIT, ConvParams, apply_conv, conv_layout
from jaxseq.convolution.streaming import ConvCache, init_conv_cache, step_conv
from jaxseq.convolution.window import Padding, Size
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths
from jaxseq.core.options import options_for
from jaxseq.nn.base import assign_weights, read_weights
from jaxseq.ragged.forms import Sequences


class Conv(nnx.Module):
    """Gives each sequence of tokens `[in_features]` what `nnx.Conv` gives it alone.

    It has the same `kernel` and `bias`. See `init_conv` and `apply_conv` for the options.

    Example:
        >>> conv = jaxseq.nn.Conv(4, 6, kernel_size=3, strides=2, rngs=nnx.Rngs(0))
        >>> conv(jaxseq.Ragged(jnp.ones((12, 4)), [7, 0, 5])).lengths.tolist()
        [4, 0, 3]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Size,
        *,
        strides: Size = 1,
        padding: Padding = "SAME",
        kernel_dilation: Size = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = jax.nn.initializers.zeros,
        batch_first: bool = True,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        sizes = in_features, out_features, kernel_size, strides, padding, kernel_dilation
        shape, options = conv_layout(type(self).__name__, *sizes, feature_group_count)
        self.strides, self.padding, self.kernel_dilation, self.feature_group_count = options
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.data(
            nnx.Param(bias_init(rngs.params(), shape[2:], param_dtype)) if use_bias else None
        )
        self.dtype, self.batch_first, self.implementation = dtype, batch_first, implementation

    @property
    def params(self) -> ConvParams:
        """The weights as plain arrays, for the pure functions."""
        return read_weights(self, ConvParams)

    def assign(self, params: ConvParams) -> None:
        """Overwrites the weights with plain arrays."""
        assign_weights(self, self.params, params)

    def __call__[SameForm: Sequences](
        self, x: SameForm, lengths: Lengths | None = None
    ) -> SameForm:
        """Returns tokens `[out_features]` in the form of `x`."""
        return apply_conv(self.params, x, lengths, **options_for(apply_conv, vars(self)))

    def init_cache(self, batch_size: int) -> ConvCache:
        """Returns the cache of `[batch_size]` sequences that have had no token yet."""
        return init_conv_cache(self.params, batch_size)

    def step[SameForm: Sequences](
        self, cache: ConvCache, x: SameForm, lengths: Lengths | None = None
    ) -> tuple[ConvCache, SameForm]:
        """Continues a causal convolution with a chunk of tokens `[in_features]`."""
        return step_conv(self.params, cache, x, lengths, **options_for(step_conv, vars(self)))
