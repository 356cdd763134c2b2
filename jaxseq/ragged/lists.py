"""Nested Python lists to flat values plus lengths, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxseq.core.checks import HostOrDevice, as_array, is_traced, numpy_for, on_host

MAX_DEPTH = 32


def list_depth(sequences: Sequence[Any]) -> int:
    """Counts ragged levels. Every list is one, and an array is an innermost sequence."""
    entries: list[Any] = list(sequences)
    for depth in range(1, MAX_DEPTH + 1):
        if any(np.ndim(entry) for entry in entries if not isinstance(entry, list | tuple)):
            return depth
        entries = [
            child
            for entry in entries
            if isinstance(entry, list | tuple) and entry and _is_sequence(entry[0])
            for child in entry
        ]
        if not entries:
            return depth
    raise ValueError(f"Sequences may nest at most {MAX_DEPTH} levels deep.")


def flatten_lists(
    caller: str, sequences: Sequence[Any], depth: int, dtype: Any = None
) -> tuple[HostOrDevice, list[np.ndarray]]:
    """Returns all the tokens in one array, and the lengths at each of `depth` levels."""
    entries, nested_lengths = list(sequences), []
    for level in range(depth):
        if level:
            entries = [child for entry in entries for child in entry]
        for index, entry in enumerate(entries):
            if not _is_sequence(entry):
                raise TypeError(
                    f"{caller}: entry {index} of level {level} must be a list or an array, "
                    f"got {entry!r}."
                )
        nested_lengths.append(np.array([len(entry) for entry in entries], np.int32))
    return _concatenate(caller, entries, dtype), nested_lengths


def split_rows(entries: Any, lengths: np.ndarray) -> list[Any]:
    """Cuts a list or an array into consecutive pieces of these lengths."""
    return [entries[start:end] for start, end in pairwise([0, *np.cumsum(lengths).tolist()])]


def _is_sequence(entry: Any) -> bool:
    return isinstance(entry, list | tuple | range) or getattr(entry, "ndim", 0) > 0


def _concatenate(caller: str, sequences: list[Any], dtype: Any) -> HostOrDevice:
    traced = any(map(is_traced, sequences))
    # An empty list says nothing of the tokens' shape or dtype. An empty array does, if alone.
    chosen = {i: s for i, s in enumerate(sequences) if len(s)}
    chosen = chosen or {i: s for i, s in enumerate(sequences) if hasattr(s, "dtype")}
    arrays = {
        i: as_array(tokens, caller, "sequences") if traced else on_host(caller, "sequences", tokens)
        for i, tokens in chosen.items()
    }
    if not arrays:
        return np.zeros(0, dtype or np.float32)
    first = min(arrays)
    for index, array in arrays.items():
        if array.shape[1:] != arrays[first].shape[1:]:
            raise ValueError(
                f"{caller}: the tokens of sequence {index} have shape {array.shape[1:]}, "
                f"but those of sequence {first} have shape {arrays[first].shape[1:]}."
            )
    parts, dtypes = list(arrays.values()), {array.dtype for array in arrays.values()}
    if dtype is None and np.dtype(np.uint64) in dtypes and all(x.kind in "iu" for x in dtypes):
        dtype = np.uint64  # With signed integers beside them, NumPy would make floats.
    if dtype is not None:
        parts = [_cast(caller, part, dtype) for part in parts]
    return numpy_for(parts).concatenate(parts)


def _cast(caller: str, tokens: HostOrDevice, dtype: DTypeLike) -> HostOrDevice:
    """Casts tokens. Floats may round, but an integer dtype must hold each one as it is."""
    if is_traced(tokens):
        return tokens.astype(dtype)
    with np.errstate(invalid="ignore"):
        cast = tokens.astype(dtype)
    if cast.dtype.kind in "iu" and (changed := cast != tokens).any():
        raise ValueError(
            f"{caller}: a token is {tokens[changed][0]}, which {cast.dtype} cannot hold."
        )
    return cast
