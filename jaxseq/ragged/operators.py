"""A `Ragged` as an array of tokens: operators, sums and `map`, none of which sees a spare row."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxseq.core import checks
from jaxseq.core.checks import Axes, HostOrDevice, invalidate, is_traced
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged import levels, sums
from jaxseq.ragged.mapping import map_rows
from jaxseq.ragged.segments import arange, poison, select_rows
from jaxseq.ragged.structure import Structure, bounded_lengths, segments_of, with_level, with_tokens

type Operand = ArrayLike | Structure
"""A scalar, an array that broadcasts to one token's shape, or a `Ragged` of the same lengths."""


_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def _binary[R: Structure](
    op: Callable[[Any, Any], Any], reflected: bool = False
) -> Callable[[R, Operand], R]:
    def method(self: R, other: Operand) -> R:
        return _apply_binary(op, self, other, reflected)

    return method


def _both_ways[R: Structure](
    op: Callable[[Any, Any], Any],
) -> tuple[Callable[[R, Operand], R], ...]:
    return _binary(op), _binary(op, reflected=True)


def _unary[R: Structure](op: Callable[[Any], Any]) -> Callable[[R], R]:
    return lambda self: with_tokens(self, _unary_rows(self.innermost, op))


class TokenArray(Structure):
    """The part of `Ragged` that computes with tokens."""

    __slots__ = ()
    __array_ufunc__ = None  # A NumPy array on the left then defers to the reflected operator.
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_binary, _COMPARISONS)  # type: ignore[assignment]
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)

    def __bool__(self) -> bool:
        raise TypeError(
            "The truth of a Ragged is ambiguous. Use `x.sum() > 0` to ask whether any token is "
            "true, or `len(x) > 0` to ask whether there is a sequence."
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the tokens `[...]`."""
        return self.flat_values.dtype

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts the tokens `[...]`."""
        return with_tokens(self, _cast(self.innermost, jax.dtypes.canonicalize_dtype(dtype)))

    def sum(self) -> Array:
        """The scalar sum of every number in the real tokens `[...]`."""
        total, fitting = _sum(self.innermost)
        sums.check_overflow("Ragged.sum", total, fitting)
        return total

    def mean(self) -> Array:
        """The scalar mean of every number in the real tokens `[...]`. Without any, it is zero."""
        return _mean(self.innermost)

    def map(self, fn: Callable[..., Any], *others: ArrayLike | Structure) -> Any:
        """Applies a token-wise function. It must treat each row on its own.

        Args:
            fn: Takes the rows `[rows, ...]` of this batch and of each of `others`, and returns an
                array `[rows, ...]` or a pytree of them.
            *others: Each is a `Ragged` of the same lengths and any capacity, or an array with a row
                for each row of `flat_values`, such as `positions`.

        Returns:
            A `Ragged` like this one for each array that `fn` returns, with zeros in spare rows.

        Example:
            >>> x = jaxseq.Ragged.from_list([[10, 20], [30]])
            >>> x.map(jnp.add, x.positions)
            Ragged([[10, 21], [30]], dtype=int32, capacity=3)
        """
        inner = self.innermost
        axes = Axes("Ragged.map", rows=inner.capacity)
        rows, lengths = [inner.values], inner.lengths
        for index, other in enumerate(others):
            name = f"others[{index}]"
            if isinstance(other, Structure):
                same = same_lengths(f"{axes.caller}: the batch and `{name}`", self, other)
                lengths = invalidate(lengths, same)
                rows.append(levels.resize(other.flat_values, inner.capacity))
            else:
                axes.check(name, other, "rows ...", None)
                checks.check_integer_range(axes.caller, name, other)
                rows.append(other)
        total, valid = _count_tokens(with_level(inner, inner.values, lengths))

        def wrap(result: Array) -> TokenArray:
            axes.check("fn(...)", result, "rows ...", None)
            return with_tokens(self, result, lengths)

        return jax.tree.map(wrap, map_rows(fn, rows, total, None if valid is True else valid))


def same_lengths(both: str, first: Structure, second: Structure) -> HostOrDevice:
    """Requires that two batches, which `both` names, have the same lengths at every level."""
    if first.depth != second.depth:
        raise ValueError(f"{both} must have the same depth, got {first.depth} and {second.depth}.")
    return levels.check_same(both, first.nested_lengths, second.nested_lengths)


def _count_tokens(x: Structure) -> tuple[Any, Any]:
    """How many rows hold a token, and whether the lengths are good. With bad ones, all rows do."""
    if is_traced(x.lengths, x.capacity, x.max_length):
        return _count_traced(with_level(x, jnp.zeros((x.capacity, 0)), x.lengths))
    Axes("Ragged").check("lengths", x.lengths, "batch", jnp.integer)
    lengths = bounded_lengths(with_level(x, x.values, np.asarray(x.lengths)))
    total = int(lengths.sum())
    valid = bool(total <= x.capacity and (lengths >= 0).all())
    return total if valid else x.capacity, valid


@compiled()
def _count_traced(x: Structure) -> tuple[Array, Array]:
    segments = segments_of(x)
    return segments.total, segments.valid


def _apply_binary[R: Structure](
    op: Callable[[Any, Any], Any], x: R, other: Any, reflected: bool
) -> R:
    caller, inner = f"Ragged.__{op.__name__.rstrip('_')}__", x.innermost
    lengths = inner.lengths
    if isinstance(other, Structure):
        lengths = invalidate(lengths, same_lengths(f"{caller}: the operands", x, other))
        operand = other.flat_values
        shape = operand.shape[1:]
    elif (operand := _as_operand(caller, other)) is None:
        return NotImplemented
    else:
        shape = np.shape(operand)
    _check_token_shapes(caller, op, inner.values.shape[1:], shape, isinstance(other, Structure))
    if type(operand) is int and op is operator.pow and not reflected:
        return with_tokens(x, _integer_power(inner, operand))
    if type(operand) is int and jnp.issubdtype(inner.values.dtype, jnp.inexact):
        operand = float(operand)  # As an integer, it would have to fit in int32.
    elif type(operand) is int:
        widened = op in _COMPARISONS or op is operator.truediv or inner.values.dtype == bool
        dtype = sums.sum_dtype(inner.values.dtype) if widened else inner.values.dtype
        operand = checks.as_scalar(caller, "operand", operand, dtype)
    inner = with_level(inner, inner.values, lengths)
    rows = _binary_rows(inner, operand, op, reflected, isinstance(other, Structure))
    return with_tokens(x, rows, lengths)


def _as_operand(caller: str, other: Any) -> Any:
    """A scalar or an array, or `None` for a type that may have an operator of its own."""
    if isinstance(other, list | tuple):
        raise TypeError(f"{caller}: make the {type(other).__name__} an array or a Ragged first.")
    if isinstance(other, jax.Array | np.ndarray | np.generic | int | float | complex):
        checks.check_integer_range(caller, "operand", other)
        return other
    if hasattr(other, "__jax_array__"):  # Such as an `nnx.Param`.
        return other.__jax_array__()
    return jnp.asarray(other) if hasattr(other, "dtype") or is_traced(other) else None


def _check_token_shapes(
    caller: str, op: Any, token: tuple[int, ...], other: tuple[int, ...], per_row: bool
) -> None:
    if op is operator.matmul:
        if not (token and other):
            raise ValueError(f"{caller}: `@` needs tokens with features, got {token} and {other}.")
        return
    pairs = list(zip(token[::-1], other[::-1], strict=False))
    if per_row and not all(ours == theirs or 1 in (ours, theirs) for ours, theirs in pairs):
        raise ValueError(f"{caller}: tokens of shapes {token} and {other} do not broadcast.")
    if not per_row and (len(other) > len(token) or any(b not in (1, a) for a, b in pairs)):
        raise ValueError(
            f"{caller}: an array of shape {other} does not broadcast to one token's shape, "
            f"{token}. Pass an array with a row for each token to `map`."
        )


def _on_tokens(fn: Callable[..., Array], x: Structure, *others: Array) -> Array:
    """Applies `fn` to whole buffers, and clears the spare rows of its result.

    Spare rows go in as ones, where every operator has a finite derivative. A zero cotangent times
    an infinite derivative would put NaN in the gradient of a shared operand.
    """
    segments = segments_of(x)
    live = arange(x.capacity) < segments.total
    result = fn(*(select_rows(live, rows, 1) for rows in (x.values, *others)))
    return poison(select_rows(live, result), segments.valid)


@compiled("op")
def _unary_rows(x: Structure, op: Callable[[Array], Array]) -> Array:
    return _on_tokens(op, x)


@compiled("dtype")
def _cast(x: Structure, dtype: DTypeLike) -> Array:
    return _on_tokens(lambda rows: rows.astype(dtype), x)


@compiled("exponent")
def _integer_power(x: Structure, exponent: int) -> Array:
    return _on_tokens(lambda rows: rows**exponent, x)


@compiled("op", "reflected", "per_row")
def _binary_rows(
    x: Structure, other: Array, op: Callable[[Any, Any], Any], reflected: bool, per_row: bool
) -> Array:
    fn = (lambda ours, theirs: op(theirs, ours)) if reflected else op
    other = levels.resize(other, x.capacity) if per_row else other
    if op is operator.matmul:
        if per_row:
            return _on_tokens(jax.vmap(fn), x, other)
        return _on_tokens(jax.vmap(lambda token: fn(token, other)), x)
    dtype = jnp.result_type(x.values, other)
    if jnp.issubdtype(dtype, jnp.integer) and op in (*_COMPARISONS, operator.truediv):
        dtype = sums.sum_dtype(dtype)  # A traced Python integer may not fit in narrow tokens.
    # The gradient of a broadcast is a sum, which half precision cannot hold.
    rounds = jnp.issubdtype(dtype, jnp.floating) and op not in _COMPARISONS
    working = accumulation_dtype(dtype) if rounds else dtype
    ours, theirs = (jnp.asarray(y).astype(dtype).astype(working) for y in (x.values, other))
    if not per_row:
        theirs = jnp.broadcast_to(theirs, (x.capacity, *theirs.shape))
    ours, theirs = map(partial(_with_rank, max(ours.ndim, theirs.ndim)), (ours, theirs))
    result = _on_tokens(fn, with_level(x, ours, x.lengths), theirs)
    return result.astype(dtype) if rounds else result


def _with_rank(rank: int, rows: Array) -> Array:
    """Adds axes after the first, so that tokens broadcast against tokens."""
    return jnp.expand_dims(rows, tuple(range(1, 1 + rank - rows.ndim)))


def _sum_all(values: Array) -> Array:
    return values.sum(dtype=values.dtype)


@compiled()
def _sum(x: Structure) -> tuple[Array, Array | None]:
    segments = segments_of(x)
    tokens = select_rows(arange(x.capacity) < segments.total, x.values)
    total, fitting = sums.add_up(_sum_all, tokens)
    return poison(total, segments.valid), fitting


@compiled()
def _mean(x: Structure) -> Array:
    segments, dtype = segments_of(x), accumulation_dtype(x.values.dtype)
    tokens = select_rows(arange(x.capacity) < segments.total, x.values)
    count = segments.total.astype(jnp.finfo(dtype).dtype) * math.prod(tokens.shape[1:])
    total = sums.add_as_floats(_sum_all, tokens)
    mean = sums.round_like(total / jnp.maximum(count, 1), x.values)
    return poison(mean, segments.valid)
