"""Convolutions along each sequence."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.convolution.backends.accelerator import AcceleratorConvolution
from jaxseq.convolution.backends.cpu import CpuConvolution
from jaxseq.convolution.backends.reference import Convolution, ReferenceConvolution
from jaxseq.convolution.window import FARTHEST, Padding, Size, Sliding, Window, form_for
from jaxseq.core.backends import Implementation, Operation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import add_bias, cast, compute_dtype, unbox
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import select_rows

CONVOLUTION: Operation[Convolution, Array] = Operation(
    "apply_conv",
    {
        "reference": ReferenceConvolution(),
        "narrow": CpuConvolution(),
        "wide": AcceleratorConvolution(),
    },
)

DEFAULT_KERNEL_INIT = jax.nn.initializers.lecun_normal()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConvParams:
    """A convolution's weights, laid out as Flax's are, and its static options. See `init_conv`.

    Attributes:
        kernel: `[kernel_size, in_features // feature_group_count, out_features]`.
        bias: `[out_features]`, or `None`.
    """

    kernel: Float[Array, "size group_features out_features"]
    bias: Float[Array, " out_features"] | None = None
    strides: int = dataclasses.field(default=1, metadata={"static": True})
    padding: Padding = dataclasses.field(default="SAME", metadata={"static": True})
    kernel_dilation: int = dataclasses.field(default=1, metadata={"static": True})
    feature_group_count: int = dataclasses.field(default=1, metadata={"static": True})


def init_conv(
    key: Array,
    in_features: int,
    out_features: int,
    kernel_size: Size,
    *,
    strides: Size = 1,
    padding: Padding = "SAME",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    use_bias: bool = True,
    param_dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer = DEFAULT_KERNEL_INIT,
    bias_init: Initializer = jax.nn.initializers.zeros,
) -> ConvParams:
    """Draws the weights of a convolution from tokens `[in_features]` to `[out_features]`.

    Args:
        key: A random key.
        in_features: The width of an input token.
        out_features: The width of an output token.
        kernel_size: The number of taps.
        strides: How far the window moves for each output.
        padding: The zeros around each sequence. `"SAME"` and `"CAUSAL"` give
            `ceil(length / strides)` outputs, and `"CAUSAL"` puts all its zeros first. `"VALID"`
            adds none. An integer adds that many on both sides, and a pair is `(before, after)`.
        kernel_dilation: The distance between taps.
        feature_group_count: Splits the features into groups that do not mix. With `in_features`
            groups, the convolution is depthwise.
        use_bias: Whether to add a bias.
        param_dtype: The dtype of the weights.
        kernel_init: Draws the kernel.
        bias_init: Draws the bias.
    """
    sizes = in_features, out_features, kernel_size, strides, padding, kernel_dilation
    shape, options = conv_layout("init_conv", *sizes, feature_group_count)
    kernel_key, bias_key = jax.random.split(key)
    bias = unbox(bias_init(bias_key, shape[2:], param_dtype)) if use_bias else None
    return ConvParams(unbox(kernel_init(kernel_key, shape, param_dtype)), bias, *options)


def conv_layout(
    caller: str,
    in_features: int,
    out_features: int,
    kernel_size: Size,
    strides: Size,
    padding: Padding,
    kernel_dilation: Size,
    groups: int,
) -> tuple[tuple[int, int, int], tuple[int, Padding, int, int]]:
    """Checks the options. Returns the kernel's shape, and the static fields of `ConvParams`."""
    check_sizes(caller, in_features=in_features, out_features=out_features)
    window = Window.of(caller, kernel_size, strides, padding, kernel_dilation)
    _check_groups(caller, groups, in_features=in_features, out_features=out_features)
    padding = padding if isinstance(padding, str) or window.padding is None else window.padding
    shape = window.size, in_features // groups, out_features
    return shape, (window.stride, padding, window.dilation, groups)


def _check_groups(caller: str, groups: int, **widths: int) -> None:
    check_sizes(caller, feature_group_count=groups)
    for name, width in widths.items():
        if width % groups:
            raise ValueError(f"{caller}: {groups} groups do not divide {name}={width}.")


def apply_conv[SameForm: Sequences](
    params: ConvParams,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Convolves each sequence of tokens `[in_features]`, as Flax's `Conv` would on it alone.

    Args:
        params: From `init_conv`.
        x: A `Ragged`. If the convolution keeps the lengths, also a `PackedSequence` or a padded
            array `[batch, time, in_features]`.
        lengths: For a padded `x`, `[batch]`.
        batch_first: Whether a padded `x` has its batch axis before its time axis.
        dtype: The dtype of the products and the result. By default, that of `x` and `params`.
        implementation: How to run it; see `Implementation`.

    Returns:
        Tokens `[out_features]` in the form of `x`. An empty sequence stays empty, and one that is
        shorter than the window may become so. The capacity and the bound shrink with the stride.

    Example:
        >>> params = jaxseq.init_conv(jax.random.key(0), 4, 6, kernel_size=3, strides=2)
        >>> y = jaxseq.apply_conv(params, jaxseq.Ragged(jnp.ones((12, 4)), [7, 0, 5]))
        >>> y.lengths.tolist(), y.values.shape
        ([4, 0, 3], (7, 6))
    """
    axes = Axes("apply_conv")
    window = check_params(axes, params)
    form = form_for(axes, window, x, lengths, batch_first)
    return _apply(form, params.kernel, params.bias, window, dtype, implementation)


def sequence_conv(
    x: Ragged, kernel: Array, bias: Array | None = None, *, padding_start: int | None = None
) -> Ragged:
    """Convolves each sequence of tokens `[features]`, with zeros beyond its ends.

    Args:
        x: The sequences.
        kernel: `[window, features, out_features]`.
        bias: `[out_features]`.
        padding_start: Where a token's window starts, relative to it. It defaults to
            `-(window // 2)`, and `1 - window` makes the convolution causal.

    Returns:
        Sequences of the same lengths, with tokens `[out_features]`.
    """
    axes = Axes("sequence_conv")
    check_type(axes.caller, "x", x, Ragged)
    size = check_params(axes, ConvParams(kernel, bias)).size
    start = -(size // 2) if padding_start is None else padding_start
    check_sizes(axes.caller, minimum=start, padding_start=start)
    before = max(-FARTHEST, min(-int(start), FARTHEST))  # Any farther, it sees only zeros too.
    window = Window(size, 1, 1, (before, size - 1 - before))
    return _apply(form_for(axes, window, x, None, True), kernel, bias, window, None, "auto")


def check_params(axes: Axes, params: ConvParams) -> Window:
    """Checks the weights, binds `features`, and returns the window."""
    check_type(axes.caller, "params", params, ConvParams)
    axes.check("kernel", params.kernel, "window group_features out_features")
    if params.bias is not None:
        axes.check("bias", params.bias, "out_features")
    _check_groups(axes.caller, params.feature_group_count, out_features=axes["out_features"])
    axes.bind("features", axes["group_features"] * params.feature_group_count, "kernel")
    options = params.strides, params.padding, params.kernel_dilation
    return Window.of(axes.caller, axes["window"], *options)


@compiled("window", "dtype", "implementation")
def _apply[SameForm: Sequences](
    form: Form[SameForm],
    kernel: Array,
    bias: Array | None,
    window: Window,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> SameForm:
    x, segments = form.open()
    sliding = Sliding.of(window, segments)
    return sliding.close(form, convolve(x, kernel, bias, sliding, dtype, implementation))


def convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    sliding: Sliding,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> Array:
    """Returns a row for each of `sliding.outputs`, with zeros in the spare ones."""
    dtype = compute_dtype(dtype, x, kernel, bias)
    x, kernel = cast((x, kernel), dtype)
    inputs = Convolution(x, kernel, sliding)
    if 0 in (*x.shape, *kernel.shape, *sliding.outputs.ids.shape, *sliding.first.shape):
        y = inputs.zeros()
    else:
        y = CONVOLUTION(inputs, implementation)
    return select_rows(sliding.outputs.live, add_bias(y, bias)).astype(dtype)
