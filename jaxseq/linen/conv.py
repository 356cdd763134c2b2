"""A convolution along each sequence."""

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.convolution.conv import DEFAULT_KERNEL_INIT, ConvParams, apply_conv, conv_layout
from jaxseq.convolution.streaming import ConvCache, init_conv_cache, step_conv
from jaxseq.convolution.window import Padding, Size
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths
from jaxseq.core.options import options_for
from jaxseq.linen.base import weight, width
from jaxseq.ragged.forms import Sequences


class Conv(linen.Module):
    """Gives each sequence of tokens `[in_features]` what `linen.Conv` gives it alone.

    It has the same `kernel` and `bias`. See `init_conv` and `apply_conv` for the options.
    """

    features: int
    kernel_size: Size
    strides: Size = 1
    padding: Padding = "SAME"
    kernel_dilation: Size = 1
    feature_group_count: int = 1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = DEFAULT_KERNEL_INIT
    bias_init: Initializer = jax.nn.initializers.zeros
    batch_first: bool = True
    implementation: Implementation = "auto"

    def __call__[SameForm: Sequences](
        self, x: SameForm, lengths: Lengths | None = None
    ) -> SameForm:
        """Returns tokens `[features]` in the form of `x`."""
        return apply_conv(self._params(width(x)), x, lengths, **options_for(apply_conv, vars(self)))

    def init_cache(self, batch_size: int, in_features: int | None = None) -> ConvCache:
        """Returns the cache of `[batch_size]` sequences. `in_features` is needed only in `init`."""
        if in_features is None:
            if not self.has_variable("params", "kernel"):
                raise ValueError("Conv.init_cache: there is no kernel yet, so pass `in_features`.")
            kernel = linen.meta.unbox(self.get_variable("params", "kernel"))
            in_features = kernel.shape[1] * self.feature_group_count
        return init_conv_cache(self._params(in_features), batch_size)

    def step[SameForm: Sequences](
        self, cache: ConvCache, x: SameForm, lengths: Lengths | None = None
    ) -> tuple[ConvCache, SameForm]:
        """Continues a causal convolution with a chunk of tokens `[in_features]`."""
        options = options_for(step_conv, vars(self))
        return step_conv(self._params(width(x)), cache, x, lengths, **options)

    @linen.nowrap
    def _params(self, in_features: int) -> ConvParams:
        window = self.kernel_size, self.strides, self.padding, self.kernel_dilation
        sizes = in_features, self.features, *window, self.feature_group_count
        shape, options = conv_layout(type(self).__name__, *sizes)

        def draw(name: str, init: Initializer, shape: tuple[int, ...]) -> jax.Array:
            return weight(self, name, shape, lambda key: init(key, shape, self.param_dtype))

        kernel = draw("kernel", self.kernel_init, shape)
        bias = draw("bias", self.bias_init, shape[2:]) if self.use_bias else None
        return ConvParams(kernel, bias, *options)
