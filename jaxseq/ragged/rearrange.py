"""Operations that move, copy or remove the tokens of each innermost sequence."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    Lengths,
    as_array,
    as_integers,
    as_lengths,
    check_sizes,
    check_type,
    invalidate,
    is_traced,
    numpy_for,
    representable,
    require,
)
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import compute_dtype
from jaxseq.ragged import layouts, levels
from jaxseq.ragged.array import (
    Ragged,
    innermost_of,
    replace_innermost,
    segments_of,
    unchecked,
)
from jaxseq.ragged.operators import same_lengths
from jaxseq.ragged.segments import (
    arange,
    fits,
    offsets_of,
    peek_rows,
    poison,
    select_rows,
    take_rows,
)
from jaxseq.ragged.structure import (
    is_untyped,
    known_lengths,
    take_sequences,
    with_level,
    with_zeros,
)


def sequence_reverse(x: Ragged) -> Ragged:
    """Reverses the tokens `[...]` of each sequence.

    Example:
        >>> jaxseq.sequence_reverse(jaxseq.Ragged.from_list([[1, 2, 3], [], [4, 5]]))
        Ragged([[3, 2, 1], [], [5, 4]], dtype=int32, capacity=5)
    """
    return x.with_flat_values(_reverse(innermost_of(Axes("sequence_reverse"), "x", x)))


def sequence_concat(batches: Sequence[Ragged]) -> Ragged:
    """Joins the i-th sequences of batches of tokens `[...]`. The capacities add up.

    Example:
        >>> x = jaxseq.Ragged.from_list([[1, 2], []])
        >>> jaxseq.sequence_concat([x, jaxseq.Ragged.from_list([[3], [4]])])
        Ragged([[1, 2, 3], [4]], dtype=int32, capacity=4)
    """
    if isinstance(batches, Ragged) or not batches:
        raise ValueError("sequence_concat: `batches` must be a list of at least one Ragged.")
    axes, first, valid = Axes("sequence_concat"), batches[0], True
    inner = [innermost_of(axes, f"batches[{i}]", x) for i, x in enumerate(batches)]
    like = next((x for x in inner if not is_untyped(x)), inner[0]).values
    inner = [with_zeros(x, like.shape[1:], like.dtype) if is_untyped(x) else x for x in inner]
    token = " ".join(f"axis{axis}" for axis in range(1, like.ndim))
    inner = [innermost_of(axes, f"batches[{i}]", x, token) for i, x in enumerate(inner)]
    for index, x in enumerate(batches):
        axes.bind("depth", x.depth, f"batches[{index}]")
        if x.depth > 1:
            both = f"sequence_concat: the outer levels of `batches[0]` and `batches[{index}]`"
            valid &= levels.check_same(both, first.nested_lengths[:-1], x.nested_lengths[:-1])
    inner, exact = _in_one_dtype(inner)
    joined = _concat(inner, valid & exact)
    concrete = not is_traced([x.lengths for x in inner], valid, exact)
    lengths = _sum_lengths(inner, np) if concrete else joined.lengths
    bounds = [x.max_length for x in inner if x.max_length is not None]
    bound = levels.as_bound(axes.caller, sum(bounds)) if len(bounds) == len(inner) else None
    return replace_innermost(first, unchecked(joined.values, lengths, bound))


def sequence_slice(x: Ragged, offsets: Lengths | int, lengths: Lengths | int) -> Ragged:
    """Keeps `lengths[i]` tokens `[...]` of sequence i, from its position `offsets[i]`.

    Each is `[batch]`, or one integer for all. The capacity stays the same.
    """
    axes = Axes("sequence_slice")
    inner = innermost_of(axes, "x", x)
    bounds = [inner.max_length, lengths if isinstance(lengths, int | np.integer) else None]
    offsets, lengths = (
        as_lengths(axes, name, _for_each(given, axes["batch"]))
        for name, given in (("offsets", offsets), ("lengths", lengths))
    )
    whole = known_lengths(axes.caller, inner)
    beyond = ((offsets < 0) | (lengths > whole - offsets) | (whole < 0)).sum()
    message = "sequence_slice: {n} slices reach beyond the end of their sequence."
    lengths = invalidate(lengths, require(beyond == 0, message, n=beyond))
    values = layouts.gather_spans(
        inner.values, inner.offsets[:-1] + offsets, lengths, inner.capacity
    )
    return replace_innermost(x, unchecked(values, lengths, levels.tightest(bounds)))


def sequence_truncate(x: Ragged, max_length: int) -> Ragged:
    """Keeps the first `max_length` tokens `[...]` of each sequence, and makes that its bound.

    The capacity shrinks if it is more than the sequences can now fill.

    Example:
        >>> jaxseq.sequence_truncate(jaxseq.Ragged.from_list([[1, 2, 3, 4], [5]]), 2)
        Ragged([[1, 2], [5]], dtype=int32, capacity=4)
    """
    axes = Axes("sequence_truncate")
    inner = innermost_of(axes, "x", x)
    check_sizes(axes.caller, minimum=0, max_length=max_length)
    limit = levels.as_bound(axes.caller, max_length)
    lengths = known_lengths(axes.caller, inner)
    lengths = numpy_for(lengths, limit).minimum(lengths, limit)
    capacity = jax.core.min_dim(inner.capacity, axes["batch"] * limit)
    values = layouts.gather_spans(inner.values, inner.offsets[:-1], lengths, capacity)
    bound = levels.tightest([inner.max_length, limit])
    return replace_innermost(x, unchecked(values, lengths, bound))


def sequence_filter(x: Ragged, keep: Ragged) -> Ragged:
    """Keeps the tokens `[...]` for which `keep`, a `Ragged` of booleans, is true.

    `keep` has the lengths of `x`, and any capacity. The result has the capacity of `x`.

    Example:
        >>> x = jaxseq.Ragged.from_list([[1, 5, 2], [7]])
        >>> jaxseq.sequence_filter(x, x < 3)
        Ragged([[1, 2], []], dtype=int32, capacity=4)
    """
    axes = Axes("sequence_filter")
    inner = innermost_of(axes, "x", x)
    check_type(axes.caller, "keep", keep, Ragged)
    axes.check("keep", keep.flat_values, "keep_rows", jnp.bool_)
    same = same_lengths("sequence_filter: `x` and `keep`", x, keep)
    inner = with_level(inner, inner.values, invalidate(inner.lengths, same))
    return replace_innermost(x, keep_tokens(inner, levels.resize(keep.flat_values, inner.capacity)))


def sequence_expand(
    x: Any, y: Ragged, *, ref_level: int = -1, capacity: int | None = None
) -> Ragged:
    """Repeats the i-th entry of `x` as often as the i-th length of level `ref_level` of `y`.

    If `x` is an array `[batch, ...]`, the result has the structure of `y` down to that level, which
    undoes a pool. If `x` is a `Ragged`, its innermost sequences are repeated, in one flat batch of
    `capacity` rows. That defaults to what they need, so traced lengths require it.

    Example:
        >>> y = jaxseq.Ragged(jnp.zeros(3), [2, 0, 1])
        >>> jaxseq.sequence_expand(jnp.array([7, 8, 9]), y)
        Ragged([[7, 7], [], [9]], dtype=int32, capacity=3)
        >>> jaxseq.sequence_expand(jaxseq.Ragged.from_list([[1, 2], [3], [4]]), y)
        Ragged([[1, 2], [1, 2], [4]], dtype=int32, capacity=5)
    """
    axes = Axes("sequence_expand")
    check_type(axes.caller, "y", y, Ragged)
    if not -y.depth <= ref_level < y.depth:
        raise ValueError(f"sequence_expand: `y` has {y.depth} levels, so no level {ref_level}.")
    y = _down_to(y, ref_level % y.depth)
    counts = innermost_of(axes, "y", y)
    if not isinstance(x, Ragged):
        axes.check("x", x := as_array(x, axes.caller, "x"), "batch ...", None)
        return y.with_flat_values(_spread(x, counts))
    x, room = innermost_of(axes, "x", x), [capacity]
    rows: Any
    valid: Any
    if not is_traced(counts.lengths):
        rows = np.repeat(np.arange(len(x)), counts.lengths)
        rows = np.pad(rows, (0, counts.capacity - len(rows)), constant_values=-1)
        valid = True
    else:
        segments = segments_of(counts)
        rows, valid = segments.ids, segments.valid
    if capacity is None and is_traced(x.lengths, rows):
        raise ValueError("sequence_expand: repeating sequences by traced lengths needs `capacity`.")
    return take_sequences(x, rows, valid & (x.lengths >= 0).all(), room)


def sequence_erase(x: Ragged, tokens: Any) -> Ragged:
    """Removes the listed `tokens` `[count]` from sequences of integers. The capacity stays.

    Example:
        >>> jaxseq.sequence_erase(jaxseq.Ragged.from_list([[1, 0, 2], [0]]), [0])
        Ragged([[1, 2], []], dtype=int32, capacity=4)
    """
    axes = Axes("sequence_erase")
    inner = innermost_of(axes, "x", x, "", jnp.integer)
    as_integers(axes, "tokens", tokens, "count")
    xp, dtype = jnp if is_traced(tokens) else np, jax.dtypes.canonicalize_dtype(inner.dtype)
    tokens = xp.asarray(tokens)
    if tokens.shape[0] == 0:
        return replace_innermost(x, keep_tokens(inner, jnp.ones(inner.capacity, bool)))
    # Tokens that `dtype` cannot hold would wrap, so one that it can hold stands in for them.
    possible = representable(tokens, dtype)
    tokens = xp.sort(xp.where(possible, tokens, tokens[possible.argmax()]).astype(dtype))
    return replace_innermost(x, _erase(inner, tokens, possible.any()))


def sequence_reshape(x: Ragged, features: int) -> Ragged:
    """Cuts each sequence's numbers, from tokens `[width]`, into tokens `[features]`.

    Each sequence's `length * width` must be a multiple of `features`.
    """
    axes = Axes("sequence_reshape")
    check_sizes(axes.caller, features=features)
    inner = innermost_of(axes, "x", x, "width")
    sizes = known_lengths(axes.caller, inner) * axes["width"]
    uneven = (sizes % features != 0).sum()
    message = "sequence_reshape: {n} sequences do not divide into tokens of {features} features."
    valid = require(uneven == 0, message, n=uneven, features=features)
    lengths = invalidate(sizes // features, valid)
    bound = None if inner.max_length is None else inner.max_length * axes["width"] // features
    values = _reshape(inner.values, lengths, features)
    return replace_innermost(x, unchecked(values, lengths, levels.as_bound(axes.caller, bound)))


def _for_each(given: Lengths | int, batch: int) -> HostOrDevice:
    one = isinstance(given, int) or getattr(given, "ndim", None) == 0
    return numpy_for(given, batch).broadcast_to(given, (batch,)) if one else given


def _in_one_dtype(batches: list[Ragged]) -> tuple[list[Ragged], HostOrDevice]:
    """Casts the batches to their common dtype, and requires that it holds their integers."""
    if len({x.dtype for x in batches}) == 1:
        return batches, True
    dtype, valid = compute_dtype(None, [x.values for x in batches]), True
    for x in batches:
        if jnp.issubdtype(x.dtype, jnp.integer):
            exact = select_rows(x.mask, representable(x.values, dtype), True).all()
            message = f"sequence_concat: {dtype} cannot hold the {x.dtype} tokens. Cast them first."
            valid &= require(exact, message, error=ValueError)
    return [x.astype(dtype) for x in batches], valid


def _down_to(y: Ragged, level: int) -> Ragged:
    """The levels of `y` down to `level`, over placeholder tokens."""
    values = _down_to(y.values, level - 1) if level else jnp.zeros((y.capacity, 0))
    return with_level(y, values, y.lengths)


@compiled()
def _reverse(x: Ragged) -> Array:
    segments = segments_of(x)
    return poison(take_rows(x.values, segments.mirrored, segments.live), segments.valid)


@compiled()
def _spread(x: Array, counts: Ragged) -> Array:
    segments = segments_of(counts)
    return poison(segments.spread(x), segments.valid)


def _sum_lengths(batches: list[Ragged], xp: Any) -> Any:
    lengths = xp.stack([x.lengths for x in batches])
    return xp.where((lengths < 0).any(), -1, lengths.sum(0)).astype(np.int32)


@compiled()
def _concat(batches: list[Ragged], valid: Array) -> Ragged:
    parts = [segments_of(x) for x in batches]
    count = len(batches) * batches[0].lengths.shape[0]
    valid &= jnp.stack([part.valid for part in parts]).all()
    bases = list(accumulate((x.capacity for x in batches), initial=0))
    starts = jnp.stack([part.starts + bases[i] for i, part in enumerate(parts)], axis=1)
    lengths = invalidate(jnp.stack([x.lengths for x in batches], axis=1), valid)
    values = jnp.concatenate([x.values for x in batches])
    joined = layouts.gather_spans(
        values, starts.reshape(count), lengths.reshape(count), values.shape[0]
    )
    return unchecked(joined, invalidate(_sum_lengths(batches, jnp), valid))


@compiled()
def _erase(x: Ragged, tokens: Array, any_possible: Array) -> Ragged:
    nearest = peek_rows(tokens, jnp.searchsorted(tokens, x.values, method="scan_unrolled"))
    return keep_tokens(x, (nearest != x.values) | ~any_possible)


@compiled()
def keep_tokens(x: Ragged, keep: Array) -> Ragged:
    """Removes from a batch of depth 1 the rows where `keep` is false."""
    segments = segments_of(x)
    keep &= segments.live
    kept = offsets_of(keep)
    lengths = kept[segments.starts + segments.lengths] - kept[segments.starts]
    values = poison(layouts.compact(x.values, keep, x.capacity), segments.valid)
    return with_level(x, values, invalidate(lengths, segments.valid))


@compiled("features")
def _reshape(values: Array, lengths: Array, features: int) -> Array:
    rows = (values.size + features - 1) // features
    values = levels.extend(values.reshape(values.size), rows * features).reshape(rows, features)
    return poison(select_rows(arange(rows) < jnp.abs(lengths).sum(), values), fits(lengths, rows))
