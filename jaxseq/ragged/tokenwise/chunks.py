"""Runs a token-wise program on chunks of rows, for as many chunks as hold a token."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxseq.core.autodiff import differentiated_as, floats, pull_back
from jaxseq.core.backends import Backend, Implementation, Kernel, Operation
from jaxseq.core.loops import after, count_blocks, known, most_of_any_example, repeat
from jaxseq.core.numerics import accumulation_dtype, add_trees, cast_like, zeros_like
from jaxseq.ragged.segments import arange, peek_rows, poison, select_rows
from jaxseq.ragged.tokenwise.program import Program

SMALL_CHUNK, _LARGE_CHUNK = 128, 512


class Tokens(NamedTuple):
    """A program, its weights, its arrays `[rows, ...]`, and how many of those rows hold a token."""

    program: Program
    weights: list[Array]
    xs: list[Array]
    total: Int[Array, ""]
    valid: Bool[Array, ""] | None
    """If false, the results are NaN. In a chunk that costs nothing, unlike a pass of its own."""

    @property
    def heavy(self) -> bool:
        """Whether a row costs so much that skipping a few repays the compiling of another loop."""
        return sum(known(weight.size, 0) for weight in self.weights) >= 2**17


def fill_spare_rows(live: Array, xs: Sequence[Array]) -> list[Array]:
    """Stands a real token in for spare rows, since zeros could make a gradient NaN, as in `log`."""
    return [select_rows(live, x, lax.stop_gradient(select_rows(live[:1], x[:1], 1))) for x in xs]


def clear_spare_rows[T](live: Array, tree: T) -> T:
    """Zeroes the rows of every leaf that are not `live`."""
    return jax.tree.map(partial(select_rows, live), tree)


def _run(
    tokens: Tokens, live: Array, saved: list[Array] | None = None
) -> tuple[list[Array], list[Array]]:
    arguments = [*tokens.weights, *fill_spare_rows(live, tokens.xs)]
    outputs, products = tokens.program(live.shape[0], arguments, saved)
    outputs = clear_spare_rows(live, outputs)
    return outputs if tokens.valid is None else poison(outputs, tokens.valid), products


def _pull(tokens: Tokens, live: Array, saved: list[Array], cotangents: list[Array]) -> Tokens:
    """The cotangents of the weights and rows."""
    return pull_back(lambda tokens: _run(tokens, live, saved)[0], (tokens,), cotangents)[0]


def _live(tokens: Tokens) -> Array:
    return arange(tokens.program.rows) < tokens.total


class Reference(Backend[Tokens, list[Array]]):
    """The whole buffer at once, differentiated by JAX."""

    def __call__(self, inputs: Tokens) -> list[Array]:
        return _run(inputs, _live(inputs))[0]


class Accelerator(Kernel[Tokens, list[Array]]):
    """The whole buffer at once, since each trip of a loop would wait for the host."""

    def forward(self, inputs: Tokens, save: bool) -> tuple[list[Array], Any]:
        outputs, products = _run(inputs, _live(inputs))
        return outputs, products if save else []

    def backward(self, inputs: Tokens, outputs: Any, saved: Any, cotangents: Any) -> Any:
        return _pull(inputs, _live(inputs), saved, cotangents)


class Cpu(Kernel[Tokens, list[Array]]):
    """A chunk goes through the whole program while it is in cache, and again for its gradient."""

    def forward(self, inputs: Tokens, save: bool) -> tuple[list[Array], Any]:
        program, _, xs, total, _ = inputs

        def run_rows(rows: Array, xs: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs, products = _run(inputs._replace(xs=xs), rows < total)
            return outputs, products if save else []

        def run_chunk(chunks: _Chunks, index: Array, results: Any) -> Any:
            start, rows = chunks.locate(index, program.rows)
            return _write(results, start, run_rows(rows, _read(xs, start, chunks.size)))

        results = after(xs, zeros_like(jax.eval_shape(run_rows, arange(program.rows), xs)))
        for chunks in _forward_chunks(program.rows, most_of_any_example(total), inputs.heavy):
            results = repeat(chunks.count, partial(run_chunk, chunks), results)
        return results

    def backward(self, inputs: Tokens, outputs: Any, saved: Any, cotangents: Any) -> Any:
        program, weights, xs, total, _ = inputs
        # This pass holds more of each row, so only middling chunks stay in cache.
        chunks = _even_chunks(program.rows, most_of_any_example(total))

        def run_chunk(index: Array, carry: Any) -> Any:
            start, rows = chunks.locate(index, program.rows)
            # Rows that two chunks share count for the earlier one.
            own = (index * chunks.size <= rows) & (rows < total)
            x, kept, d_y = _read((xs, saved, cotangents), start, chunks.size)
            d = _pull(inputs._replace(xs=x), rows < total, kept, clear_spare_rows(own, d_y))
            return add_trees(carry[0], d.weights), _write(carry[1], start, d.xs)

        sums = zeros_like(floats(weights), accumulation_dtype)
        carry = sums, after(cotangents, zeros_like(floats(xs)))
        sums, d_xs = repeat(chunks.count, run_chunk, carry, reverse=True)
        return floats(inputs)._replace(weights=cast_like(sums, floats(weights)), xs=d_xs)


TOKEN_WISE = Operation("map", {"reference": Reference(), "narrow": Cpu(), "wide": Accelerator()})
TOKEN_WISE.backends["cudnn"] = Accelerator()  # For the work around cuDNN's attention.


def run_tokens(tokens: Tokens, implementation: Implementation) -> list[Array]:
    """The program's results. JAX differentiates a buffer of one small chunk faster by itself."""
    run = partial(TOKEN_WISE, implementation=implementation)
    small = tokens.program.rows <= SMALL_CHUNK
    return differentiated_as(Reference(), run, tokens) if small else run(tokens)


@dataclasses.dataclass(frozen=True)
class _Chunks:
    """`count` chunks of `size` rows, from row `first`."""

    first: Array | int
    count: Array
    size: int

    def locate(self, index: Array, rows: int) -> tuple[Array, Array]:
        """A chunk's first row and all its rows. The last chunk may overlap the one before it."""
        start = jnp.minimum(self.first + index * self.size, rows - self.size)
        return start, start + arange(self.size)


def _even_chunks(rows: int, total: Array) -> _Chunks:
    size = count_blocks(rows, count_blocks(rows, 2 * SMALL_CHUNK))
    return _Chunks(0, count_blocks(total, size), size)


def _forward_chunks(rows: int, total: Array, heavy: bool) -> list[_Chunks]:
    """Large chunks, which multiply fastest, and then a few small ones for the rest."""
    if rows >= 2 * _LARGE_CHUNK:
        large = _LARGE_CHUNK
    elif heavy:
        large = count_blocks(rows, count_blocks(rows, _LARGE_CHUNK))
    else:
        return [_even_chunks(rows, total)]
    small = count_blocks(large, 4)
    # Each chunk reads all the weights, so three very small ones take longer than a large one.
    rest = small * (3 if small >= 96 else 2)
    count = jnp.maximum(count_blocks(total - rest, large), 0)
    done = count * large
    return [_Chunks(0, count, large), _Chunks(done, count_blocks(total - done, small), small)]


def _read[T](tree: T, start: Array, size: int) -> T:
    # XLA would fuse a dynamic slice into the arithmetic after it, which would then not vectorise.
    return jax.tree.map(lambda leaf: peek_rows(leaf, start + arange(size)), tree)


def _write[T](buffers: T, start: Array, values: T) -> T:
    write = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda buffer, value: write(buffer, value, start, 0), buffers, values)
