"""Runs any case, in any form, as a function of padded arrays."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq
from jaxseq import PackedSequence, Ragged
from tests.contract.cases import WIDTH, Given
from tests.helpers import fill_padding, normal, score

TIME, OUTPUT_TIME = 7, 24


class Inputs(NamedTuple):
    """Two padded batches `[batch, time, WIDTH]`, and their lengths."""

    xs: Any
    lengths: Any


def inputs(first=(7, 0, 3, 1, 5), second=(2, 4, 0, 7, 3), time=TIME, seed=0, fill=np.nan):
    lengths = tuple(np.array(n, np.int32) for n in (first, second))
    xs = (
        fill_padding(normal(seed + i, len(n), time, WIDTH), n, fill) for i, n in enumerate(lengths)
    )
    return Inputs(tuple(xs), lengths)


def to_form(form, x, lengths):
    """Spare rows get NaN."""
    if form in ("padded", "time_major"):
        return Given(x if form == "padded" else x.swapaxes(0, 1), lengths)
    if form == "packed":
        given = Given(jaxseq.pack_padded_sequence(x, jnp.asarray(lengths), batch_first=True))
    else:
        given = Given(Ragged.from_padded(x, lengths, capacity=x.shape[0] * x.shape[1] + 2))

    def spoil(rows):
        spare = (jnp.arange(rows.shape[0]) >= lengths.sum()) & jnp.all(
            (lengths >= 0) & (lengths <= x.shape[1])
        )
        return jnp.where(spare[:, None], jnp.nan, rows)

    return Given(given.map(spoil))


def from_form(form, y):
    """Returns `[batch, OUTPUT_TIME, ...]`, and the size of whatever lay in spare rows."""
    if not isinstance(y, Ragged | PackedSequence):
        y = y if form == "padded" else y.swapaxes(0, 1)
        return jnp.pad(y, [(0, 0), (0, OUTPUT_TIME - y.shape[1])] + [(0, 0)] * (y.ndim - 2)), 0.0
    if isinstance(y, Ragged):
        rows, padded, total = y.values, y.to_padded(OUTPUT_TIME), y.lengths.sum()
    else:
        rows, total = y.data, y.batch_sizes.sum()
        padded, _ = jaxseq.pad_packed_sequence(y, batch_first=True, total_length=OUTPUT_TIME)
    sizes = jnp.abs(rows).sum(tuple(range(1, rows.ndim)))
    return padded, jnp.where(jnp.arange(rows.shape[0]) >= total, sizes, 0).sum()


def loss_function(case, form="ragged", implementation="auto"):
    """`(params, xs, lengths) -> (loss, (per-token results, per-sequence results, spare rows))`."""
    options = {"implementation": implementation} if case.has_backends else {}
    options |= {"batch_first": False} if form == "time_major" else {}

    def loss(params, xs, lengths):
        givens = (to_form(form, x, n) for x, n in zip(xs, lengths, strict=True))
        y, per_sequence = case.apply(params, *givens, **options)
        per_token, spare = ((), 0.0) if type(y) is tuple else from_form(form, y)
        return score((per_token, per_sequence)), (per_token, per_sequence, spare)

    return loss


class Result(NamedTuple):
    per_token: Any
    per_sequence: Any
    spare: Any
    d_params: Any
    d_xs: Any

    def of_sequences(self, chosen, time=TIME):
        """The outputs and input gradients of some sequences."""
        d_xs = [d_x[:, :time] for d_x in self.d_xs]
        return jax.tree.map(
            lambda x: np.asarray(x)[chosen], (self.per_token, self.per_sequence, d_xs)
        )


def differentiated(loss):
    def run(params, given):
        gradients, results = jax.grad(loss, argnums=(0, 1), has_aux=True)(params, *given)
        return Result(*results, *gradients)

    return run


@functools.cache
def compiled(case, form="ragged", implementation="auto"):
    return jax.jit(differentiated(loss_function(case, form, implementation)))
