"""Checks of shapes, dtypes and lengths, with errors that name the cause.

Shapes are known at trace time, so a wrong one always raises. Lengths are data: wrong ones raise
when they are concrete, and when they are traced they turn results to NaN, unless `checked` asks
for an error.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.typing import DTypeLike

type Lengths = Sequence[int] | np.ndarray | jax.Array
"""What callers may pass as lengths."""

type HostOrDevice = Any
"""A NumPy or JAX array. Host data stays in NumPy, where it is still concrete under jit."""


# Part of jit's cache key, so a function traced without checks is traced again with them.
_raising = jax.make_user_context(default_value=False)

_KIND_NAMES = {jnp.floating: "floating-point", jnp.integer: "integer", jnp.bool_: "boolean"}


class LengthError(ValueError):
    """Lengths do not describe the values they came with."""


class Axes:
    """Checks arrays against named axes. The first array to use a name fixes its size."""

    def __init__(self, caller: str, **sizes: int) -> None:
        self.caller = caller
        self._sizes = sizes
        self._sources: dict[str, str] = {}

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def bind(self, axis: str, size: int, source: str) -> None:
        """Fixes the size of `axis`, which the argument `source` has and must agree on."""
        if axis not in self._sizes:
            self._sizes[axis], self._sources[axis] = size, source
        elif self._sizes[axis] != size:
            raise ValueError(
                f"{self.caller}: `{source}` must have {axis}={self._sizes[axis]}, got {size}"
                f"{self._origin([axis])}."
            )

    def check(self, name: str, array: Any, axes: str, kind: Any = jnp.floating) -> None:
        """Raises unless `array` has exactly these axes (a final `...` allows more) and kind."""
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise TypeError(
                f"{self.caller}: `{name}` must be an array [{', '.join(axes.split())}], "
                f"got {type(array).__name__}."
            )
        names = axes.removesuffix("...").split()
        shape = array.shape[: len(names)] if axes.endswith("...") else array.shape
        sizes = list(zip(names, shape, strict=False))
        wrong = [axis for axis, size in sizes if self._sizes.get(axis, size) != size]
        if wrong or len(shape) != len(names):
            expected = (f"{a}={self._sizes[a]}" if a in self._sizes else a for a in axes.split())
            raise ValueError(
                f"{self.caller}: `{name}` must be [{', '.join(expected)}], got {array.shape}"
                f"{self._origin(wrong)}."
            )
        if kind is not None and not jnp.issubdtype(array.dtype, kind):
            raise TypeError(
                f"{self.caller}: `{name}` must be {_KIND_NAMES[kind]}, got {array.dtype}."
            )
        for axis, size in sizes:
            self.bind(axis, size, name)

    def _origin(self, axes: list[str]) -> str:
        return "".join(f"; {a} comes from `{self._sources[a]}`" for a in axes if a in self._sources)


def check_choice(caller: str, name: str, value: object, choices: Collection[object]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{caller}: `{name}` must be one of {listed}, got {value!r}.")


def check_type(caller: str, name: str, value: object, kind: type) -> None:
    """Raises unless `value` is an instance of `kind`."""
    if not isinstance(value, kind):
        raise TypeError(
            f"{caller}: `{name}` must be of type {kind.__name__}, got {type(value).__name__}."
        )


def check_sizes(caller: str, minimum: int = 1, **sizes: Any) -> None:
    """Raises unless each size is a static integer of at least `minimum`."""
    for name, size in sizes.items():
        if jax.export.is_symbolic_dim(size):
            continue
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise TypeError(f"{caller}: `{name}` must be a static integer, got {size!r}.")
        if size < minimum:
            raise ValueError(f"{caller}: `{name}` must be at least {minimum}, got {size}.")


def check_rate(caller: str, name: str, rate: float) -> None:
    """Raises unless `rate` is a probability."""
    if not 0 <= rate <= 1:
        raise ValueError(f"{caller}: `{name}` must be between 0 and 1, got {rate}.")


def is_traced(*trees: object) -> bool:
    """Whether any value in `trees` is unknown until the program runs."""
    return any(
        isinstance(leaf, jax.core.Tracer) or jax.export.is_symbolic_dim(leaf)
        for leaf in jax.tree.leaves(trees)
    )


def numpy_for(*trees: object) -> Any:
    """NumPy if all of `trees` is on the host, where it needs no compiling; else `jax.numpy`."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))
    return jnp if on_device or is_traced(trees) else np


def as_array(values: Any, caller: str = "jaxseq", name: str = "values") -> HostOrDevice:
    """Returns an array, leaving host data on the host and device data on the device."""
    if isinstance(values, jax.Array):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    check_integer_range(caller, name, array := on_host(caller, name, values))
    return array


def on_host(caller: str, name: str, values: Any) -> np.ndarray:
    """`np.asarray`, which however makes floats or objects of integers that no dtype holds."""
    array = np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind in "fO" and array.size:
        first = np.asarray(values[:1], object).flat[0]  # Spares a list of floats the full search.
        if type(first) is int and all(type(x) is int for x in np.asarray(values, object).flat):
            if np.min(values) < 0 or np.max(array) >= 2**64:
                raise ValueError(f"{caller}: `{name}` holds integers that do not fit in 64 bits.")
            return np.asarray(values, np.uint64)
    return array


def check_integer_range(caller: str, name: str, array: object) -> None:
    """Raises for 64-bit integers on the host that JAX would silently wrap to 32 bits."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "iu":
        return
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and not (held := representable(array, dtype)).all():
        raise ValueError(
            f"{caller}: `{name}` holds {np.asarray(array)[~held][0]}, which does not fit in JAX's "
            f"{dtype}. Turn on `jax_enable_x64` to keep 64-bit integers."
        )


def representable(integers: HostOrDevice, dtype: DTypeLike) -> HostOrDevice:
    """Which of `integers` lie in the range where `dtype` has every integer."""
    if jnp.issubdtype(dtype, jnp.inexact):
        high = 2 ** (jnp.finfo(dtype).nmant + 1)
        low = -high
    else:
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    own, same = jnp.iinfo(integers.dtype), integers.dtype.type
    return (integers >= same(max(low, own.min))) & (integers <= same(min(high, own.max)))


def as_scalar(caller: str, name: str, value: Any, dtype: DTypeLike) -> HostOrDevice:
    """Casts `value` to `dtype`, which must hold it. Floats may round, but not overflow."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if is_traced(value):
        if not (jnp.issubdtype(dtype, jnp.inexact) or np.can_cast(jnp.result_type(value), dtype)):
            raise TypeError(
                f"{caller}: `{name}` is a traced {jnp.result_type(value)}, which may not fit in "
                f"the tokens' {dtype}. Cast it to that."
            )
        return jnp.asarray(value).astype(dtype)
    given = np.asarray(value)
    given = given.astype(float) if given.dtype == object else given  # Beyond even 64 bits.
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    rounds = jnp.issubdtype(dtype, jnp.inexact)
    if not (np.isfinite(cast) == np.isfinite(given) if rounds else cast == given).all():
        raise ValueError(f"{caller}: `{name}` is {value}, which {dtype} cannot hold.")
    return cast


def require(
    holds: HostOrDevice, message: str, *, error: type[Exception] = LengthError, **found: Any
) -> HostOrDevice:
    """Raises `error` if `holds` is known to be false; otherwise returns it.

    `message` is formatted with `found`. The caller must act on a traced result.
    """
    if not is_traced(holds):
        if not holds:
            raise error(message.format(**found))
    elif _raising.value:
        arrays: dict[str, Any] = {key: jnp.asarray(n) for key, n in found.items()}
        checkify.check(holds, message, **arrays)
    return holds


def invalidate(lengths: HostOrDevice, valid: HostOrDevice) -> HostOrDevice:
    """Marks lengths that failed a traced `require` with -1, which every operation notices."""
    return jnp.where(valid, lengths, -1) if is_traced(valid) else lengths


def as_indices(integers: HostOrDevice) -> HostOrDevice:
    """Widens integers to a signed dtype, in which comparing them with a size cannot wrap.

    An unsigned value that is too large for it becomes its largest, and so stays out of range.
    """
    dtype = np.int64 if numpy_for(integers) is np or integers.itemsize == 8 else np.int32
    if np.iinfo(integers.dtype).max > np.iinfo(dtype).max:
        integers = integers.clip(max=integers.dtype.type(np.iinfo(dtype).max))
    return integers.astype(dtype)


def as_integers(axes: Axes, name: str, integers: Lengths, shape: str) -> HostOrDevice:
    """Returns `integers` as an array of the given axes, in NumPy unless they are traced.

    The result is signed and has at least 32 bits.
    """
    array = _replicated(jnp.asarray(integers)) if is_traced(integers) else np.asarray(integers)
    if array.size == 0 and not is_traced(array.shape):  # An empty list has no dtype of its own.
        array = np.zeros(array.shape, np.int32)
    axes.check(name, array, shape, jnp.integer)
    return array if array.dtype == np.int32 else as_indices(array)


def _replicated(array: jax.Array) -> jax.Array:
    """Explicit mesh axes forbid the slices and running sums that index arithmetic is made of."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def as_lengths(
    axes: Axes, name: str, lengths: Lengths, *, at_most: int | None = None, shape: str = "batch"
) -> HostOrDevice:
    """Returns `lengths` as int32, after checking their count and range."""
    given = as_integers(axes, name, lengths, shape)
    where = f"{axes.caller}: `{name}`"
    shortest, longest = given.min(initial=0), given.max(initial=0)
    valid = require(shortest >= 0, where + " must not be negative, got {n}.", n=shortest)
    limit: Any = np.iinfo(np.int32).max if at_most is None else at_most
    if is_traced(limit):
        limit = jnp.asarray(limit)
    if is_traced(limit) or limit < np.iinfo(given.dtype).max:
        message = where + " must be at most {limit}, got {n}."
        valid &= require(longest <= limit, message, limit=limit, n=longest)
    return invalidate(given.astype(np.int32), valid)


def checked[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Makes `fn` raise `LengthError` on bad traced lengths, where it would return NaN.

    Apply it outside `jax.jit`: the error is raised on the host once `fn` has run.

    Example:
        >>> pad = jax.jit(lambda n: jaxseq.Ragged(jnp.ones(3), n).to_padded(3))
        >>> jaxseq.checked(pad)(jnp.array([2, 2]))
        Traceback (most recent call last):
        jaxseq.core.checks.LengthError: Ragged: `lengths` sum to 4, but there are 3 rows...
    """
    reporting = checkify.checkify(fn)

    @functools.wraps(fn)
    def raising(*args: P.args, **kwargs: P.kwargs) -> T:
        with _raising(True):
            error, result = reporting(*args, **kwargs)
        if message := error.get():
            raise LengthError(message.removesuffix(" (`check` failed)"))
        return result

    return raising
