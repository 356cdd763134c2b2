"""Each input form becomes flat rows on its way into a layer, and is restored on the way out.

`as_form` runs on the host, where concrete lengths can still raise. A form is a pytree, so the
conversions run inside the layer's own `jit`.
"""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxseq.core.backends import exporter
from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    Lengths,
    as_indices,
    as_lengths,
    is_traced,
    numpy_for,
    require,
)
from jaxseq.core.compiling import compiled
from jaxseq.ragged import layouts, levels
from jaxseq.ragged.array import Ragged, innermost_of, replace_innermost, segments_of
from jaxseq.ragged.packed import PackedSequence, check_packed, packed_lengths, repack, unpack
from jaxseq.ragged.segments import Segments, merge_axes, peek_rows, poison

type Sequences = Ragged | PackedSequence | Array | np.ndarray
"""A batch in any form. An array is padded. In signatures, `SameForm` is one such form."""


class Form[SameForm: Sequences](abc.ABC):
    """A batch as the caller gave it."""

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the tokens, which are every form's first leaf."""
        return jax.tree.leaves(self)[0].dtype

    @property
    def even(self) -> bool:
        """Whether all sequences are known to have the same length."""
        return False

    @property
    def fill(self) -> float:
        """A guess at the share of rows that hold a token, for tuning."""
        return 1

    @property
    def max_length(self) -> int | None:
        """A static bound on the lengths, where the form has one."""
        return None

    @property
    @abc.abstractmethod
    def lengths(self) -> HostOrDevice:
        """The length of each sequence, on the host if that is where the caller had them."""

    @property
    def live(self) -> HostOrDevice:
        """Which entries of the first leaf, as the caller laid it out, are tokens."""
        rows = jax.tree.leaves(self)[0].shape[0]
        lengths = self.lengths
        return numpy_for(lengths, rows).arange(rows) < lengths.sum()

    @abc.abstractmethod
    def open(self) -> tuple[Array, Segments]:
        """Returns the tokens `[rows, ...]` and where they lie. Spare rows may hold anything."""

    def close(self, values: Array, segments: Segments, valid: Any = True) -> SameForm:
        """Returns `values`, whose spare rows are zero, in this form.

        The result is NaN if the lengths were bad, or if anything else was not `valid`.
        """
        return self._restore(values, segments, segments.valid & valid)

    @abc.abstractmethod
    def _restore(self, values: Array, segments: Segments, valid: Array) -> SameForm: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedForm(Form[Ragged]):
    x: Ragged

    @property
    def max_length(self) -> int | None:
        bound, rows = self.x.innermost.max_length, self.x.innermost.capacity
        # Layers size buffers by the bound, and no sequence is longer than the capacity.
        return bound if bound is None or is_traced(bound, rows) else min(bound, rows)

    @property
    def lengths(self) -> HostOrDevice:
        return self.x.innermost.lengths

    def open(self) -> tuple[Array, Segments]:
        return self.x.flat_values, segments_of(self.x.innermost)

    def _restore(self, values: Array, segments: Segments, valid: Array) -> Ragged:
        return self.x.with_flat_values(poison(values, valid))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedForm(Form[PackedSequence]):
    x: PackedSequence

    @property
    def max_length(self) -> int:
        return self.x.batch_sizes.shape[0]

    @property
    def lengths(self) -> HostOrDevice:
        return packed_lengths(self.x)

    def open(self) -> tuple[Array, Segments]:
        return RaggedForm(unpack(self.x)).open()

    def _restore(self, values: Array, segments: Segments, valid: Array) -> PackedSequence:
        return self.x._replace(data=poison(repack(self.x, segments, values), valid))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedForm(Form[Array]):
    x: HostOrDevice
    given_lengths: HostOrDevice | None
    batch_first: bool = dataclasses.field(metadata={"static": True})

    @property
    def even(self) -> bool:
        return self.given_lengths is None

    @property
    def fill(self) -> float:
        return 1 if self.even else 1 / 3

    @property
    def max_length(self) -> int:
        return self.x.shape[1 if self.batch_first else 0]

    @property
    def lengths(self) -> HostOrDevice:
        if self.given_lengths is not None:
            return self.given_lengths
        batch = self.x.shape[0 if self.batch_first else 1]
        return numpy_for(batch, self.max_length).full(batch, self.max_length, jnp.int32)

    @property
    def live(self) -> HostOrDevice:
        steps = numpy_for(self.lengths, self.max_length).arange(self.max_length)
        return self._swap(steps[None, :] < self.lengths[:, None])

    def open(self) -> tuple[Array, Segments]:
        padded, lengths = self._swap(self.x), self.lengths
        rows = padded.shape[0] * padded.shape[1]
        if self.even:
            return merge_axes(padded), Segments.of(lengths, rows)
        if exporter.value is not None:
            rows = exporter.value.size(jnp.maximum(lengths, 0).sum() + 1)
        segments = Segments.of(lengths, rows)
        sources = segments.ids * self.max_length + segments.positions
        return peek_rows(merge_axes(padded), sources), segments

    def _restore(self, values: Array, segments: Segments, valid: Array) -> Array:
        if not self.even:
            lengths = jnp.where(valid, segments.lengths, -1)
            return self._swap(layouts.pad(values, lengths, self.max_length))
        shape = (segments.lengths.shape[0], self.max_length, *values.shape[1:])
        return self._swap(poison(values, valid).reshape(shape))

    def _swap(self, array: Array) -> Array:
        return array if self.batch_first else array.swapaxes(0, 1)


def as_form(
    axes: Axes,
    names: tuple[str, str],
    x: Sequences,
    lengths: Lengths | None,
    *,
    token: str,
    batch_first: bool = True,
    time: str = "time",
    kind: Any = jnp.floating,
) -> Form:
    """Checks a batch and its lengths, which the caller's arguments `names` hold.

    `token` names the axes of one token. This binds those, `batch` and, if padded, `time`.
    """
    name, lengths_name = names
    if not isinstance(x, Ragged | PackedSequence):
        leading = f"batch {time}" if batch_first else f"{time} batch"
        axes.check(name, x, f"{leading} {token}".strip(), kind)
        if lengths is not None:
            lengths = as_lengths(axes, lengths_name, lengths, at_most=axes[time])
        return PaddedForm(x, lengths, batch_first)
    if lengths is not None:
        raise ValueError(
            f"{axes.caller}: `{name}` is a {type(x).__name__}, which has its own lengths, "
            f"so `{lengths_name}` must be None."
        )
    if isinstance(x, Ragged):
        return RaggedForm(replace_innermost(x, innermost_of(axes, name, x, token, kind)))
    x = check_packed(axes, name, x)
    axes.check(name, x.data, f"{name}_rows {token}".strip(), kind)
    axes.bind("batch", x.sorted_indices.shape[0], name)
    return PackedForm(x)


def check_alike(axes: Axes, names: tuple[str, str], first: Form, second: Form) -> Any:
    """Requires that two batches have the same form and lengths. Their capacities may differ."""
    both = f"{axes.caller}: `{names[0]}` and `{names[1]}`"
    if type(first) is not type(second):
        raise TypeError(f"{both} must be given in the same form.")
    if isinstance(first, PaddedForm):  # They were checked against the same lengths.
        return True
    return levels.check_same(both, [first.lengths], [second.lengths])


def check_tokens(axes: Axes, name: str, form: Form, limit: int, but: int | None = None) -> Any:
    """Requires that integer tokens lie from 0 to `limit - 1`, and are not `but`."""
    tokens = jax.tree.leaves(form)[0]
    if is_traced(tokens, form.lengths):
        wrong = _count_wrong_tokens(form, limit, but)
    else:
        wrong = _outside(jax.device_get(tokens), jax.device_get(form.live), limit, but)
    allowed = f"lie from 0 to {limit - 1}" + ("" if but is None else f" and differ from {but}")
    return require(
        wrong == 0, f"{axes.caller}: `{name}` must {allowed}, but {{n}} do not.", n=wrong
    )


def _outside(tokens: HostOrDevice, live: HostOrDevice, limit: int, but: int | None) -> HostOrDevice:
    tokens = as_indices(tokens)
    wrong = (tokens < 0) | (tokens >= limit) | (tokens == (-1 if but is None else but))
    return (live & wrong).sum()


@compiled("limit", "but")
def _count_wrong_tokens(form: Form, limit: int, but: int | None) -> Array:
    return _outside(jax.tree.leaves(form)[0], form.live, limit, but)
