"""The door of every layer: each input form becomes flat rows, and is restored on the way out.

`as_form` runs on the host, where concrete lengths can still raise. A form is a pytree, so the
conversions run inside the layer's own `jit`.
"""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.checks import Axes, Lengths, as_lengths
from jaxseq.kernels import exporter
from jaxseq.ragged import layouts
from jaxseq.ragged.core import Ragged, segments_of
from jaxseq.ragged.packed import PackedSequence, check_packed, repack, unpack
from jaxseq.ragged.segments import Segments, merge_axes, poison

Sequences: TypeAlias = Any
"""A `Ragged`, a `PackedSequence`, or a padded array."""


class Form:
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
    def max_length(self) -> int | None:
        """A static bound on the lengths, where the form has one."""
        return None

    def open(self) -> tuple[Array, Segments]:
        """Returns the tokens `[rows, ...]` and where the sequences lie among them."""
        raise NotImplementedError

    def close(self, values: Array, segments: Segments) -> Sequences:
        """Returns `values`, whose spare rows are zero, in this form: NaN if lengths were bad."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedForm(Form):
    x: Ragged

    def open(self) -> tuple[Array, Segments]:
        return self.x.flat_values, segments_of(self.x.innermost)

    def close(self, values: Array, segments: Segments) -> Ragged:
        return self.x.with_flat_values(poison(values, segments.valid))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedForm(Form):
    x: PackedSequence

    @property
    def max_length(self) -> int:
        return self.x.batch_sizes.shape[0]

    def open(self) -> tuple[Array, Segments]:
        return RaggedForm(unpack(self.x)).open()

    def close(self, values: Array, segments: Segments) -> PackedSequence:
        return self.x._replace(data=poison(repack(self.x, segments, values), segments.valid))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedForm(Form):
    x: Array
    lengths: Array | None
    batch_first: bool = dataclasses.field(metadata={"static": True})

    @property
    def even(self) -> bool:
        return self.lengths is None

    @property
    def max_length(self) -> int:
        return self.x.shape[1 if self.batch_first else 0]

    def open(self) -> tuple[Array, Segments]:
        padded = self._swap(self.x)
        batch, time = padded.shape[:2]
        if self.lengths is None:
            return merge_axes(padded), Segments.of(jnp.full(batch, time, jnp.int32), batch * time)
        rows = batch * time
        if exporter.value is not None:
            rows = exporter.value.size(jnp.maximum(self.lengths, 0).sum() + 1)
        return layouts.unpad(padded, self.lengths, rows), Segments.of(self.lengths, rows)

    def close(self, values: Array, segments: Segments) -> Array:
        values = poison(values, segments.valid)
        if self.lengths is None:
            shape = (segments.lengths.shape[0], self.max_length, *values.shape[1:])
            return self._swap(values.reshape(shape))
        lengths = jnp.where(segments.valid, segments.lengths, -1)
        return self._swap(layouts.pad(values, lengths, self.max_length))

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
        return PaddedForm(x, lengths, batch_first)  # type: ignore[arg-type]
    if lengths is not None:
        raise ValueError(
            f"{axes.caller}: `{name}` is a {type(x).__name__}, which has its own lengths, "
            f"so `{lengths_name}` must be None."
        )
    rows = f"{name}_rows {token}".strip()
    if isinstance(x, Ragged):
        axes.check(name, x.flat_values, rows, kind)
        axes.check(f"{name}.lengths", x.innermost.lengths, "batch", jnp.integer)
        return RaggedForm(x)
    x = check_packed(axes, name, x)
    axes.check(name, x.data, rows, kind)
    axes.bind("batch", x.sorted_indices.shape[0], name)
    return PackedForm(x)
