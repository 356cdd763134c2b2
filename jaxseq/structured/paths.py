"""The total probability of a lattice's paths, and the best of them."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.autodiff import floats
from jaxseq.core.backends import Kernel
from jaxseq.core.loops import vary_like
from jaxseq.ragged.segments import merge_axes, peek_rows, put_rows, select_rows, take_rows
from jaxseq.structured.lattice import CHUNK, Lattice, Pairs, frame_rows
from jaxseq.structured.softmax import IMPOSSIBLE, LogSoftmax, is_possible


class _Probability(NamedTuple):
    """`mantissa * 2 ** exponent`, where the exponent is a whole number.

    A plain float would underflow, and a logarithm loses digits as it grows with the frames. This
    does neither, and its sums need no `exp` or `log`. A mantissa stays in range for one chunk.
    """

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, log_probs: Array) -> _Probability:
        exponent = jnp.round(lax.stop_gradient(log_probs) * math.log2(math.e))
        # The clip only matters for numbers so large that rounding leaves more than a fraction.
        return cls(jnp.exp(jnp.clip(log_probs - exponent * math.log(2), -1, 1)), exponent)

    def normalised(self) -> _Probability:
        shift = jnp.round(jnp.log2(lax.stop_gradient(self.mantissa)))
        return _Probability(self.mantissa * jaxseq_power_of_two(-shift), self.exponent + shift)


@jax.jit
def jaxseq_power_of_two(exponent: Array) -> Array:
    """Exact for whole numbers, and zero where it underflows. The ONNX export knows its name."""
    info = jnp.finfo(exponent.dtype)
    # Adding 2 ** nmant leaves a whole number in the lowest bits, faster than a cast to integer.
    biased = jnp.maximum(exponent, 1 - info.maxexp) + float(2**info.nmant + info.maxexp - 1)
    bits = lax.bitcast_convert_type(biased, f"int{info.bits}")
    return lax.bitcast_convert_type(bits << info.nmant, info.dtype)


def _add(staying: _Probability, entering: _Probability) -> tuple[_Probability, Array]:
    top = jnp.maximum(staying.exponent, entering.exponent)
    old, new = (x.mantissa * jaxseq_power_of_two(x.exponent - top) for x in (staying, entering))
    return _Probability(old + new, top), new / (old + new)


type _States = Pairs[_Probability]


def _sum_chunk(
    lattice: Lattice, log_probs: LogSoftmax, chunk: Array, states: _States
) -> tuple[_States, Pairs[Array]]:
    """Also returns, for each frame and state, the share of its paths that have just entered it."""

    def emit(arrived: _Probability, emitted: Array) -> _Probability:
        mantissa, exponent = map(lattice.each_pair, _Probability.of(emitted))
        return _Probability(arrived.mantissa * mantissa, arrived.exponent + exponent)

    def step(states: _States, emitted: Pairs[Array]) -> tuple[_States, Pairs[Array]]:
        arrived, shares = lattice.arrive(_add, states)
        return Pairs(*map(emit, arrived, emitted, strict=True)), shares

    states, shares = lax.scan(step, states, lattice.emissions(log_probs, chunk))
    return Pairs(*(x.normalised() for x in states)), shares


def _step_back(
    lattice: Lattice, occupancy: Pairs[Array], shares: Pairs[Array]
) -> tuple[Pairs[Array], Pairs[Array]]:
    """Divides each state's occupancy among the states that its paths were in a frame earlier."""
    into_label = occupancy.label * shares.label
    into_blank = (occupancy.blank + jnp.where(lattice.may_skip, into_label, 0)) * shares.blank
    blank = occupancy.blank + into_label - into_blank
    label = occupancy.label - into_label + jnp.pad(into_blank, (0, 1))[1:]
    return Pairs(blank, label), occupancy


type _Inputs = tuple[Float[Array, "rows classes"], Lattice]
type _Saved = tuple[Array, Array, _States]


class SumOfPaths(Kernel[_Inputs, Array]):
    """The log of each sequence's total probability `[batch]`, by the forward algorithm.

    The gradient of a logit is its class's occupancy, the share of the paths that emit it at that
    frame, less its probability. That takes one pass over the logits, far fewer than to
    differentiate the softmax on its own. An impossible sequence's cotangent must be zero.
    """

    def forward(self, inputs: _Inputs, save: bool) -> tuple[Array, _Saved | None]:
        logits, lattice = inputs
        log_probs = LogSoftmax.of(logits)
        start = Pairs(*(_Probability(jnp.ones_like(x), x) for x in _start(lattice, log_probs)))
        end, saved = lattice.walk(lambda *x: _sum_chunk(lattice, log_probs, *x)[0], start, save)
        mantissa, exponent = (peek_rows(part, lattice.final) for part in end.blank)
        totals = jnp.log(mantissa) + exponent * math.log(2)
        return totals, saved and (log_probs.peaks, log_probs.log_totals, saved)

    def backward(self, inputs: _Inputs, totals: Array, saved: _Saved, cotangents: Array) -> _Inputs:
        (logits, lattice), (*normalisers, checkpoints) = inputs, saved
        log_probs, frames = LogSoftmax(logits, *normalisers), lattice.frames
        run = partial(_sum_chunk, lattice, log_probs)
        weights = take_rows(cotangents, lattice.owners)[None, :, None]

        def visit(
            chunk: Array, states: _States, carry: tuple[Pairs[Array], Array]
        ) -> tuple[Pairs[Array], Array]:
            occupancy, gradient = carry
            _, shares = run(chunk, states)
            occupancy, each = lax.scan(
                partial(_step_back, lattice), occupancy, shares, reverse=True
            )
            blank, label = (x.reshape(CHUNK, *lattice.labels.shape) for x in each)
            rows = lattice.rows(chunk)[:, :, None]
            for classes, found in (
                (lattice.blank_id, blank.sum(2, keepdims=True)),
                (lattice.labels[None], label),
            ):
                gradient = gradient.at[rows, classes].add(
                    found * weights, mode="drop", wrap_negative_indices=False
                )
            return occupancy, gradient

        gradient = -jnp.exp(log_probs.whole()) * frames.spread(cotangents)[:, None]
        if logits.shape[0] != 0:
            zeros = jnp.zeros(lattice.initial.shape, gradient.dtype)
            ends = put_rows(zeros, lattice.final, is_possible(totals).astype(zeros.dtype))
            carry = vary_like((Pairs(ends, zeros), gradient), inputs)
            _, gradient = lattice.walk_back(lambda *x: run(*x)[0], checkpoints, visit, carry)
        return gradient.astype(logits.dtype), floats(lattice)


type _Place = tuple[Int[Array, " batch"], Bool[Array, " batch"]]
"""Each sequence's pair, and whether its path is in that pair's label."""


def best_path(
    lattice: Lattice, log_probs: LogSoftmax
) -> tuple[Int[Array, " rows"], Bool[Array, " batch"]]:
    """Each frame's class on the best path, by Viterbi's algorithm, and whether there is one."""
    # Scores that count only the loss against each frame's best class stay small, and so precise.
    losses = lax.stop_gradient(log_probs._replace(log_totals=0 * log_probs.log_totals))

    def step(scores: Pairs[Array], emitted: Pairs[Array]) -> tuple[Pairs[Array], Pairs[Array]]:
        arrived, entered = lattice.arrive(lambda x, y: (jnp.maximum(x, y), y > x), scores)
        return jax.tree.map(lambda x, y: x + lattice.each_pair(y), arrived, emitted), entered

    def run(chunk: Array, scores: Pairs[Array]) -> tuple[Pairs[Array], Pairs[Array]]:
        return lax.scan(step, scores, lattice.emissions(losses, chunk))

    def trace_back(place: _Place, entered: Pairs[Array]) -> tuple[_Place, Array]:
        pair, in_label = place
        moved = jax.tree.map(lambda x: peek_rows(x, pair), entered)
        left_label = in_label & moved.label
        left_pair = moved.blank & (~in_label | (left_label & peek_rows(lattice.may_skip, pair)))
        label = peek_rows(merge_axes(lattice.labels), pair)
        before = pair - left_pair, left_pair | (in_label & ~left_label)
        return before, jnp.where(in_label, label, lattice.blank_id)

    def visit(
        chunk: Array, scores: Pairs[Array], carry: tuple[_Place, Array]
    ) -> tuple[_Place, Array]:
        place, emitted = lax.scan(trace_back, carry[0], run(chunk, scores)[1], reverse=True)
        rows = frame_rows(chunk, lattice.frames.starts, lattice.frames.lengths)
        return place, put_rows(carry[1], rows, emitted)

    end, saved = lattice.walk(lambda *x: run(*x)[0], _start(lattice, losses), save=True)
    assert saved is not None
    carry = (lattice.final, jnp.zeros(lattice.final.shape, bool)), 0 * lattice.frames.ids
    _, classes = lattice.walk_back(lambda *x: run(*x)[0], saved, visit, vary_like(carry, saved))
    return select_rows(lattice.frames.live, classes), is_possible(
        peek_rows(end.blank, lattice.final)
    )


def _start(lattice: Lattice, log_probs: LogSoftmax) -> Pairs[Array]:
    """The logarithms of the probabilities before the first frame, in any base."""
    never = jnp.full(lattice.initial.shape, IMPOSSIBLE, log_probs.peaks.dtype)
    return vary_like(Pairs(jnp.where(lattice.initial, 0, never), never), log_probs)
