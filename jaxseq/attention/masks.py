"""Checks the inputs of an attention, and the options that say what each query sees."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.attention.score_mod import ScoreMod, TracedScoreMod
from jaxseq.attention.tiles import Pattern, Spans
from jaxseq.core.checks import Axes, Lengths, check_sizes
from jaxseq.core.dropout import Noise
from jaxseq.ragged.forms import Form, PaddedForm, Sequences, as_form, check_alike
from jaxseq.ragged.segments import Segments

type Window = int | tuple[int | None, int | None] | None
"""How many positions a query sees before and after its own: one number for both, or a pair."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masking:
    """The checked options of `as_masking`, and the static bounds on the query and key lengths."""

    mask: Array | None
    bias: Array | None
    window: tuple[int | None, int | None] = dataclasses.field(metadata={"static": True})
    bounds: tuple[int | None, int | None] = dataclasses.field(metadata={"static": True})
    fill: tuple[float, float] = dataclasses.field(metadata={"static": True})
    score_mod: TracedScoreMod | None = None

    def pattern(
        self, queries: Segments, keys: Segments | Spans, noise: Noise, offsets: Array | None = None
    ) -> Pattern:
        """Joins these options to the sequences. `offsets` counts the keys already in a cache."""
        return Pattern(
            Spans(queries.starts, queries.lengths),
            Spans(keys.starts, keys.lengths),
            offsets=offsets,
            mask=self.mask,
            bias=self.bias,
            noise=noise,
            window=self.window,
            bounds=self.bounds,
            fill=self.fill,
            score_mod=None if self.score_mod is None else self.score_mod.prepare(),
        )


def as_masking(
    axes: Axes,
    queries: Form,
    keys: Form | None,
    prefix: str = "",
    /,
    *,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
) -> Masking:
    """Checks the options that `dot_product_attention` describes, and traces `score_mod`.

    The caller knows them by names that start with `prefix`. `keys` is `None` for a cache.
    """
    if not isinstance(is_causal, bool):
        raise TypeError(f"{axes.caller}: `is_causal` must be True or False, got {is_causal!r}.")
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{axes.caller}: `window` must be a number or a pair, got {window}.")
    before, after = (_reach(axes.caller, side) for side in sides)
    bounds = queries.max_length, None if keys is None else keys.max_length
    for name, dense, kind in (("mask", mask, jnp.bool_), ("bias", bias, jnp.floating)):
        if dense is None:
            continue
        if not (isinstance(queries, PaddedForm) and isinstance(keys, PaddedForm)):
            raise ValueError(f"{axes.caller}: `{prefix}{name}` needs padded input.")
        full = {"batch": axes["batch"], "heads": axes["heads"], "queries": bounds[0]}
        _check_dense(axes.caller, prefix + name, dense, kind, full | {"keys": bounds[1]})
    fill = queries.fill, 0.5 if keys is None else keys.fill
    traced = None
    if score_mod is not None:
        dtype = max(queries.dtype, (keys or queries).dtype, key=lambda dtype: dtype.itemsize)
        traced = TracedScoreMod.of(axes.caller, score_mod, dtype, (queries, keys))
    return Masking(mask, bias, (before, 0 if is_causal else after), bounds, fill, traced)


def as_forms(
    axes: Axes,
    inputs: tuple[Sequences, Sequences | None, Sequences | None],
    lengths: Lengths | None,
    key_lengths: Lengths | None,
    tokens: tuple[str, str, str | None],
    batch_first: bool,
) -> tuple[Form, Form | None, Form | None]:
    """Checks a query, key and value. In the result, `None` means the same as the one before.

    `tokens` names the axes of a token of each, or is `None` for a value that goes unused.
    """
    query, key, value = inputs

    def check(
        names: tuple[str, str], x: Sequences, lengths: Lengths | None, token: str, time: str
    ) -> Form:
        return as_form(axes, names, x, lengths, token=token, batch_first=batch_first, time=time)

    queries = check(("query", "lengths"), query, lengths, tokens[0], "time")
    key = query if key is None else key
    shared = key is query and key_lengths is None
    key_lengths = lengths if shared else key_lengths
    keys = check(("key", "key_lengths"), key, key_lengths, tokens[1], "key_time")
    if lengths is not None and keys.even and keys.max_length == queries.max_length:
        raise ValueError(
            f"{axes.caller}: `key` is padded like `query`, so it is unclear whether `lengths` "
            "applies to it. Pass `key_lengths` too, or leave `key` out for self-attention."
        )
    value, values = key if value is None else value, None
    if tokens[2] is not None:
        values = check(("value", "key_lengths"), value, key_lengths, tokens[2], "key_time")
    if values is not None and value is not key:
        check_alike(axes, ("key", "value"), keys, values)
    return queries, None if shared else keys, None if value is key else values


def _reach(caller: str, side: int | None) -> int | None:
    """One side of a window. One that no sequence could fill is none, and so cannot overflow."""
    if side is None or bool(jax.export.is_symbolic_dim(side)):
        return side
    check_sizes(caller, minimum=0, window=side)
    return None if int(side) >= 2**30 else int(side)


def _check_dense(caller: str, name: str, dense: Array, kind: Any, full: dict[str, Any]) -> None:
    shape = getattr(dense, "shape", ())
    shared = {axis: 1 for axis, size in zip(full, shape, strict=False) if size == 1}
    sizes = full | shared if len(shape) == len(full) else full
    Axes(caller, **sizes).check(name, dense, " ".join(full), kind)
