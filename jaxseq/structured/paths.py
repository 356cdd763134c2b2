"""The total probability of a lattice's paths, and the best of them."""

import dataclasses
import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.autodiff import floats
from jaxseq.core.backends import Kernel
from jaxseq.ragged.segments import arange, peek_rows, put_rows
from jaxseq.structured.lattice import (
    CHUNK,
    IMPOSSIBLE,
    Lattice,
    finite_log_probs,
    frame_rows,
    is_possible,
)


class _Probability(NamedTuple):
    """`mantissa * 2 ** exponent`, where the exponent is a whole number.

    A plain float would underflow, and a logarithm loses digits as it grows with the frames. This
    does neither, and its sums need no `exp` or `log`. A mantissa stays in range for one chunk.
    """

    mantissa: Float[Array, " states"]
    exponent: Float[Array, " states"]

    def normalised(self) -> "_Probability":
        info = jnp.finfo(self.mantissa.dtype)
        bits = lax.bitcast_convert_type(lax.stop_gradient(self.mantissa), f"int{info.bits}")
        shift = ((bits >> info.nmant) - (info.maxexp - 1)).astype(info.dtype)
        return _Probability(self.mantissa * _power_of_two(-shift), self.exponent + shift)


def _power_of_two(exponent: Array) -> Array:
    """Exact for whole numbers, and zero where it underflows."""
    info = jnp.finfo(exponent.dtype)
    # Adding 2 ** nmant leaves a whole number in the lowest bits, faster than a cast to integer.
    biased = jnp.maximum(exponent, 1 - info.maxexp) + float(2**info.nmant + info.maxexp - 1)
    bits = lax.bitcast_convert_type(biased, f"int{info.bits}")
    return lax.bitcast_convert_type(bits << info.nmant, info.dtype)


def _arrive(lattice: Lattice, state: _Probability) -> _Probability:
    """Sums the paths that may enter each state."""
    stay, move, skip = lattice.sources(state.exponent)
    skip = jnp.where(lattice.may_skip, skip, -jnp.inf)
    top = jnp.maximum(jnp.maximum(stay, move), skip)
    terms = zip(lattice.sources(state.mantissa), (stay, move, skip), strict=True)
    return _Probability(reduce(jnp.add, (m * _power_of_two(e - top) for m, e in terms)), top)


def _emit(state: _Probability, log_probs: Array) -> _Probability:
    bits = log_probs * math.log2(math.e)
    whole = jnp.round(lax.stop_gradient(bits))
    factor = jnp.exp((bits - whole) * math.log(2))
    return _Probability(state.mantissa * factor, state.exponent + whole)


def _sum_chunk(lattice: Lattice, state: _Probability, emissions: Array) -> _Probability:
    state, _ = lax.scan(lambda x, row: (_emit(_arrive(lattice, x), row), None), state, emissions)
    return state.normalised()


def _share_back(lattice: Lattice, occupancy: Array, before: _Probability) -> tuple[Array, Array]:
    """Divides each state's occupancy among the states that its paths were in a frame earlier."""
    arrived = _arrive(lattice, before)
    stay, move, skip = lattice.targets(occupancy / arrived.mantissa)
    skip = jnp.where(lattice.targets(lattice.may_skip)[2], skip, 0)
    terms = zip((stay, move, skip), lattice.targets(arrived.exponent), strict=True)
    shares = (x * _power_of_two(jnp.minimum(before.exponent - top, 0)) for x, top in terms)
    return before.mantissa * reduce(jnp.add, shares), occupancy[1::2]


@dataclasses.dataclass(frozen=True)
class SumOfPaths(Kernel[Lattice, Array]):
    """The log of each sequence's total probability `[batch]`, by the forward algorithm.

    The lattice's scores are logits. Their gradient is each class's occupancy, the share of the
    paths that emit it at a frame, less its probability. With many classes, that takes far fewer
    passes over memory than to differentiate the softmax on its own. An impossible sequence's
    gradient means nothing, so its cotangent must be zero.
    """

    blank_id: int

    def forward(self, lattice: Lattice, save: bool) -> tuple[Array, Any]:
        lattice = lattice._replace(scores=finite_log_probs(lattice.scores))
        exponent = _start(lattice)
        start = _Probability(jnp.ones_like(exponent), exponent)
        end, saved = lattice.walk(partial(_sum_chunk, lattice), start, save)
        mantissa, exponent = (peek_rows(part, lattice.final) for part in end)
        totals = jnp.log(mantissa) + exponent * math.log(2)
        return totals, (lattice.scores, saved) if save else None

    def backward(self, lattice: Lattice, totals: Array, saved: Any, cotangents: Array) -> Lattice:
        log_probs, checkpoints = saved
        dtype, lattice = lattice.scores.dtype, lattice._replace(scores=log_probs)

        def recompute(state: _Probability, row: Array) -> tuple[_Probability, _Probability]:
            return _emit(_arrive(lattice, state), row), state

        def visit(chunk: Array, state: _Probability, carry: Any) -> tuple[Array, Array]:
            occupancy, by_class = carry
            _, states = lax.scan(recompute, state, lattice.emissions(chunk))
            occupancy, of_labels = lax.scan(
                partial(_share_back, lattice), occupancy, states, reverse=True
            )
            # Each label adds a run of frames to its class. Past its sequence's end, it adds zeros.
            places = jnp.stack([lattice.classes, lattice.first_rows + chunk * CHUNK], axis=1)
            runs = lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
            by_class = lax.scatter_add(by_class, places[1::2], of_labels.T, runs, mode="drop")
            return occupancy, by_class

        possible = is_possible(totals).astype(totals.dtype)
        ends = put_rows(jnp.zeros(lattice.classes.shape, totals.dtype), lattice.final, possible)
        rows, classes = lattice.scores.shape
        carry = ends, jnp.zeros((classes, rows + CHUNK), totals.dtype)
        _, by_class = lattice.walk_back(partial(_sum_chunk, lattice), checkpoints, visit, carry)
        # Every path that emits no label emits the blank.
        is_blank = arange(classes)[:, None] == self.blank_id
        by_class = jnp.where(is_blank, 1 - by_class.sum(0, keepdims=True), by_class)
        weights = lattice.frames.spread(cotangents)
        d_logits = (by_class.T[:rows] - jnp.exp(log_probs)) * weights[:, None]
        return floats(lattice)._replace(scores=d_logits.astype(dtype))


def best_path(lattice: Lattice) -> tuple[Int[Array, " rows"], Bool[Array, " batch"]]:
    """Each frame's class on the best path, by Viterbi's algorithm, and whether there is one."""

    def step(scores: Array, emitted: Array) -> tuple[Array, Array]:
        stay, move, skip = lattice.sources(scores)
        skip = jnp.where(lattice.may_skip, skip, -jnp.inf)
        jump = jnp.where(skip > jnp.maximum(stay, move), 2, move > stay).astype(jnp.int32)
        return jnp.maximum(jnp.maximum(stay, move), skip) + emitted, jump

    def advance(scores: Array, emissions: Array) -> Array:
        return lax.scan(step, scores, emissions)[0]

    def trace_back(states: Array, jumps: Array) -> tuple[Array, Array]:
        return states - peek_rows(jumps, states), states

    def visit(chunk: Array, scores: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        _, jumps = lax.scan(step, scores, lattice.emissions(chunk))
        states, visited = lax.scan(trace_back, carry[0], jumps, reverse=True)
        rows = frame_rows(chunk, lattice.frames.starts, lattice.frames.lengths)
        return states, put_rows(carry[1], rows, peek_rows(lattice.classes, visited))

    end, saved = lattice.walk(advance, _start(lattice), save=True)
    assert saved is not None
    carry = lattice.final, jnp.zeros_like(lattice.frames.ids)
    _, classes = lattice.walk_back(advance, saved, visit, carry)
    return classes, is_possible(peek_rows(end, lattice.final))


def _start(lattice: Lattice) -> Float[Array, " states"]:
    return jnp.where(lattice.initial, 0, IMPOSSIBLE).astype(lattice.scores.dtype)
