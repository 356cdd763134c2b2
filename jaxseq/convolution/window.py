"""Where a sliding window lies in each sequence, and the lengths that follow from it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxseq.core.checks import Axes, Lengths, check_sizes, invalidate
from jaxseq.ragged import levels
from jaxseq.ragged.array import replace_innermost, unchecked
from jaxseq.ragged.forms import Form, RaggedForm, Sequences, as_form
from jaxseq.ragged.segments import Segments, poison

type Padding = Literal["SAME", "VALID", "CAUSAL"] | int | Sequence[int | Sequence[int]]
"""A rule, the zeros on both sides of a sequence, or a pair `(before, after)`."""

type Size = int | Sequence[int]
"""An integer or, as Flax also takes it, a tuple of one."""

FARTHEST = 2**29
"""A limit on sizes and padding, below which no row number overflows int32."""


@dataclasses.dataclass(frozen=True)
class Window:
    """A window of `size` taps, `dilation` apart, that moves by `stride`."""

    size: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None
    """`None` is `"SAME"` with a stride, where the padding depends on each length."""

    @staticmethod
    def of(caller: str, size: Size, strides: Size, padding: Padding, dilation: Size = 1) -> Window:
        """Checks the options as a user gives them."""
        size, strides, dilation = (_only(x) for x in (size, strides, dilation))
        check_sizes(caller, kernel_size=size, strides=strides, kernel_dilation=dilation)
        size, strides, dilation = int(size), int(strides), int(dilation)
        reach = (size - 1) * dilation
        pair = _as_pair(caller, padding, reach)
        if max(reach, strides, *map(abs, pair)) > FARTHEST:
            raise ValueError(f"{caller}: a window, stride or padding is beyond {FARTHEST} tokens.")
        varies = isinstance(padding, str) and padding == "SAME" and strides > 1
        return Window(size, strides, dilation if size > 1 else 1, None if varies else pair)

    @property
    def span(self) -> int:
        """The tokens from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self._gain == 0

    @property
    def _gain(self) -> int:
        """A sequence of `n` tokens has `(n + gain) // stride` windows."""
        padding = self.span - 1 if self.padding is None else sum(self.padding)
        return padding - self.span + self.stride

    def count(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The windows in each sequence. An empty one has none, so an unused slot stays unused."""
        return jnp.where(lengths > 0, jnp.maximum(lengths + self._gain, 0) // self.stride, 0)

    def first(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The position at which each sequence's first window starts."""
        if self.padding is not None:
            return jnp.full_like(lengths, -self.padding[0])
        missing = (self.count(lengths) - 1) * self.stride + self.span - lengths
        return -(jnp.maximum(missing, 0) // 2)

    def capacity(self, rows: int, batch: int) -> int:
        """The most windows that `batch` sequences in `rows` rows can have."""
        if self.keeps_lengths:
            return rows
        most = (rows + jax.core.min_dim(rows, batch) * max(self._gain, 0)) // self.stride
        return jax.core.max_dim(most, 1)  # An export needs symbolic sizes that cannot be zero.

    def bound(self, max_length: int | None) -> int | None:
        """The most windows that one sequence can have."""
        if max_length is None:
            return None
        return levels.as_bound(
            "jaxseq", jax.core.max_dim(max_length + self._gain, 0) // self.stride
        )


def _only(sizes: Size) -> int:
    return sizes[0] if isinstance(sizes, Sequence) and len(sizes) == 1 else sizes  # type: ignore[return-value]


def _as_pair(caller: str, padding: Padding, reach: int) -> tuple[int, int]:
    rules = {"SAME": (reach // 2, reach - reach // 2), "VALID": (0, 0), "CAUSAL": (reach, 0)}
    given = np.asarray(rules.get(padding, padding) if isinstance(padding, str) else padding)
    if given.dtype.kind not in "iu" or given.shape not in ((), (1,), (2,), (1, 2)):
        raise ValueError(
            f"{caller}: `padding` must be 'SAME', 'VALID', 'CAUSAL', an integer or a pair "
            f"(before, after), got {padding!r}."
        )
    return int(given.flat[0]), int(given.flat[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sliding:
    """A window on a batch. Each row of `outputs` is one of its places."""

    window: Window = dataclasses.field(metadata={"static": True})
    inputs: Segments
    outputs: Segments
    first: Int[Array, " batch"]
    """The position at which each sequence's first window starts."""

    @staticmethod
    def of(window: Window, inputs: Segments) -> Sliding:
        outputs = inputs
        if not window.keeps_lengths:
            capacity = window.capacity(inputs.ids.shape[0], inputs.lengths.shape[0])
            outputs = Segments.of(window.count(inputs.lengths), capacity)
        return Sliding(window, inputs, outputs, window.first(inputs.lengths))

    def sources(self, ids: Array, places: Array, offsets: Array | int) -> Array:
        """The input rows at `offsets` into the windows `places` of the sequences `ids`.

        The arguments broadcast. Where a window has left its sequence, the row is -1.
        """
        of_row = self.inputs._replace(ids=ids).spread
        positions = of_row(self.first) + places * self.window.stride + offsets
        inside = (positions >= 0) & (positions < of_row(self.inputs.lengths))
        return jnp.where(inside, of_row(self.inputs.starts) + positions, -1)

    def tap(self, index: Array) -> Int[Array, " rows"]:
        """The input row that each output row reads at this tap, or -1."""
        return self.sources(self.outputs.ids, self.outputs.positions, index * self.window.dilation)

    def close[SameForm: Sequences](self, form: Form[SameForm], values: Array) -> SameForm:
        """Returns `values`, with a row for each output, in the form that the input had."""
        if self.window.keeps_lengths:
            return form.close(values, self.outputs, self.inputs.valid)
        assert isinstance(form, RaggedForm)
        lengths = invalidate(self.outputs.lengths, self.inputs.valid)
        bound = self.window.bound(form.x.innermost.max_length)
        return replace_innermost(
            form.x, unchecked(poison(values, self.inputs.valid), lengths, bound)
        )


def form_for(
    axes: Axes,
    window: Window,
    x: Sequences,
    lengths: Lengths | None,
    batch_first: bool,
    token: str = "features",
    kind: type | None = jnp.floating,
) -> Form:
    """Checks a batch. Only a `Ragged` can tell the new lengths, if `window` changes them."""
    names = "x", "lengths"
    form = as_form(axes, names, x, lengths, token=token, batch_first=batch_first, kind=kind)
    if not (window.keeps_lengths or isinstance(form, RaggedForm)):
        raise TypeError(
            f"{axes.caller}: this stride and padding change the lengths, so `x` must be a Ragged. "
            "`Ragged.from_padded(x, lengths)` makes one."
        )
    return form
