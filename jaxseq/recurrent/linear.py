"""`linear_scan`: the recurrence of minGRU, LRU and Mamba-style layers."""

import typing

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxseq.core.backends import Implementation, Operation
from jaxseq.core.checks import Axes, Lengths
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype, cast
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.forms import PaddedForm, Sequences
from jaxseq.ragged.packed import PackedSequence
from jaxseq.ragged.segments import Segments, arange, merge_axes, poison
from jaxseq.recurrent.backends.accelerator import AcceleratorLinearScan
from jaxseq.recurrent.backends.cpu import CpuLinearScan
from jaxseq.recurrent.backends.reference import LinearScanAsRecurrence, ReferenceRecurrence
from jaxseq.recurrent.batches import Batches
from jaxseq.recurrent.inputs import LinearResults, LinearScan

LINEAR_SCAN: Operation[LinearScan, LinearResults] = Operation(
    "linear_scan",
    {
        "reference": LinearScanAsRecurrence(ReferenceRecurrence()),
        "narrow": CpuLinearScan(),
        "wide": AcceleratorLinearScan(),
    },
)


def linear_scan[SameForm: Sequences](
    a: Sequences | ArrayLike,
    b: SameForm,
    initial_state: Array | None = None,
    *,
    lengths: Lengths | None = None,
    reverse: bool = False,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> tuple[SameForm, Array]:
    """Computes `h[t] = a[t] * h[t - 1] + b[t]` along every sequence, element by element.

    Args:
        a: The factors: a batch like `b`, or a scalar or one token that serves every step.
        b: Real or complex tokens of any shape, as a `Ragged`, a `PackedSequence`, or a padded
            array `[batch, time, ...]`.
        initial_state: `[batch, ...]`, each sequence's `h` before its first token. Zero by default.
        lengths: For a padded `b`, `[batch]`.
        reverse: Whether to run each sequence from its own last token to its first.
        batch_first: Whether a padded `b` has its batch axis before its time axis.
        implementation: How to run it; see `Implementation`.

    Returns:
        `h` in the form of `b`, and each sequence's final state `[batch, ...]`. The state is never
        narrower than float32.

    Example:
        >>> b = jaxseq.Ragged.from_list([[1.0, 1.0, 1.0], [], [4.0]])
        >>> h, final = linear_scan(0.5, b)
        >>> h.values.tolist(), final.tolist()
        ([1.0, 1.5, 1.75, 4.0], [1.75, 0.0, 4.0])
    """
    axes = Axes("linear_scan")
    if isinstance(a, int | float | complex):
        a = jnp.asarray(a * 1.0)
    leading = 1 if isinstance(b, Ragged | PackedSequence) else 2
    # An array can be a batch only beside a padded `b`, and only if it has more axes than a token.
    varies = isinstance(a, Ragged | PackedSequence) or (
        leading == 2 and getattr(a, "ndim", 0) > getattr(b, "ndim", 2) - 2
    )
    named = {"b": b, "a": typing.cast(Sequences, a)} if varies else {"b": b}
    batches = Batches.of(axes, named, lengths, batch_first=batch_first)
    b_tokens, *a_tokens = (jax.tree.leaves(form)[0] for form in batches.forms)
    token = b_tokens.shape[leading:]
    _check_tokens("b", b_tokens, leading, token)
    constant = typing.cast(Array, a)
    if varies:
        _check_tokens("a", a_tokens[0], leading, token)
    else:
        axes.check("a", a, "...", None)
        _check_tokens("a", constant, 0, token if constant.ndim else ())
    if initial_state is not None:
        axes.check("initial_state", initial_state, "batch ...", None)
        _check_tokens("initial_state", initial_state, 1, token)
    return _linear_scan(
        batches, None if varies else constant, initial_state, reverse, implementation
    )


def _check_tokens(name: str, array: Array, leading: int, token: tuple[int, ...]) -> None:
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"linear_scan: `{name}` must be floating-point or complex, got {array.dtype}."
        )
    if array.shape[leading:] != token:
        raise ValueError(
            f"linear_scan: a token of `{name}` must be {token}, as those of `b` are, "
            f"got {array.shape[leading:]}."
        )


@compiled("reverse", "implementation")
def _linear_scan(
    batches: Batches,
    constant: Array | None,
    state: Array | None,
    reverse: bool,
    implementation: Implementation,
) -> tuple[PyTree, Array]:
    form = batches.forms[0]
    (b, *others), segments = _open_padded(batches) if type(form) is PaddedForm else batches.open()
    token = b.shape[1:]
    a = others[0] if constant is None else constant
    dtype = jnp.result_type(a, b)
    if state is None:
        state = jnp.zeros((segments.lengths.shape[0], *token), dtype)
    elif jnp.iscomplexobj(state):
        dtype = jnp.result_type(dtype, state)
    a, b, state = cast((a, b, state), accumulation_dtype(dtype))
    if constant is not None:
        a = jnp.broadcast_to(a, (1, *token))
    inputs = LinearScan(a, b, state, segments, reverse)
    if 0 in (b.shape[0], state.shape[0]):
        h, state = LINEAR_SCAN.backends["reference"](inputs)
    else:
        h, state = LINEAR_SCAN(inputs, implementation)
    h, state = h.astype(dtype), poison(state, segments.valid)
    if type(form) is not PaddedForm:
        return form.close(h, segments), state
    h = poison(h, segments.valid).reshape(state.shape[0], form.max_length, *token)
    return h if form.batch_first else h.swapaxes(0, 1), state


def _open_padded(batches: Batches) -> tuple[list[Array], Segments]:
    """Leaves the padding between the sequences: moving the tokens would cost more than the scan."""
    form = batches.forms[0]
    assert isinstance(form, PaddedForm)
    xs = [jax.tree.leaves(each)[0] for each in batches.forms]
    xs = [merge_axes(x if form.batch_first else x.swapaxes(0, 1)) for x in xs]
    batch, time = form.lengths.shape[0], form.max_length
    valid = jnp.all(form.lengths >= 0)
    lengths = jnp.where(valid, form.lengths, time)
    ids, positions = jnp.broadcast_arrays(arange(batch)[:, None], arange(time)[None, :])
    ids = jnp.where(positions < lengths[:, None], ids, batch)
    starts = arange(batch) * time
    return xs, Segments(valid, lengths, starts, merge_axes(ids), merge_axes(positions))
