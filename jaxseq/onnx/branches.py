"""Finds Python code that branches on a symbolic dimension.

JAX raises when it cannot decide `size > 1`. But `size == 1` is silently False and `bool(size - 1)`
is silently True, so the trace would follow one branch for every size. JAX has no hook for these,
so its class of dimensions is watched while a function is traced.
"""

import contextlib
import dis
import numbers
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

from jaxseq.onnx.errors import ExportError
from jaxseq.onnx.graph import Size

# These are written for symbolic dimensions, and compare them all the time.
_TRUSTED = frozenset({"flax", "jax", "jaxlib", "jaxseq", "jaxtyping", "numpy"})
_LOCK = threading.RLock()


@contextlib.contextmanager
def refusing_branches(scope: jax.export.SymbolicScope) -> Iterator[None]:
    """Raises `ExportError` at the end if the block tested a dimension of `scope` for equality."""
    errors: list[ExportError] = []  # Raised at once, they could be caught by the traced code.
    dimension: Any = type(jax.export.symbolic_shape("size")[0])

    def check(size: Size, other: Size, caller: FrameType) -> None:
        if size.scope is scope and _is_users(caller) and _may_equal(size, other):
            error = ExportError(
                f"Python code branches on the symbolic size `{size}`; "
                "give that axis a fixed size, or use `lax.cond`"
            )
            error.line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            errors.append(error)

    def equals(size: Size, other: Size, depth: int = 1) -> bool:
        equal = originals["__eq__"](size, other)
        if not equal:
            check(size, other, sys._getframe(depth))
        return equal

    def differs(size: Size, other: Size) -> bool:
        return not equals(size, other, depth=2)

    def is_true(size: Size) -> bool:
        check(size, 0, sys._getframe(1))
        return True

    def hashed(size: Size) -> int:
        caller = sys._getframe(1)
        # `size in {1, 2}` compares nothing, since the hashes differ.
        if _is_users(caller) and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "CONTAINS_OP":
            check(size, size, caller)
        return originals["__hash__"](size)

    watchers = {"__eq__": equals, "__ne__": differs, "__bool__": is_true, "__hash__": hashed}
    with _LOCK:
        originals = {name: vars(dimension)[name] for name in watchers if name in vars(dimension)}
        try:
            for name, watcher in watchers.items():
                setattr(dimension, name, watcher)
            yield
        finally:
            for name in watchers:
                if name in originals:
                    setattr(dimension, name, originals[name])
                else:
                    delattr(dimension, name)
    if errors:
        raise errors[0]


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _TRUSTED and package not in sys.stdlib_module_names


def _may_equal(size: Size, other: Size) -> bool:
    if not (jax.export.is_symbolic_dim(other) or isinstance(other, numbers.Integral)):
        return False
    try:
        return not (size > other or size < other)
    except jax.errors.InconclusiveDimensionOperation:
        return True
