"""Which keys each query sees, spelled out for one tile of the score matrix at a time.

A tile never spans sequences. Slots past a sequence's end repeat its last row, so that nothing
from padding or from a neighbour ever enters a product.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxseq.attention.score_mod import TracedScoreMod
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import arange, peek_rows, take_rows


class Spans(NamedTuple):
    """The rows `start : start + length` of each sequence."""

    starts: Int[Array, " batch"]
    lengths: Int[Array, " batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """The structure of an attention, apart from its queries, keys and values."""

    queries: Spans
    keys: Spans
    offsets: Int[Array, " batch"] | None = None
    """The position among the keys of each sequence's first query. `None` means 0."""
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None
    noise: Noise = dataclasses.field(default_factory=Noise)
    window: tuple[int | None, int | None] = dataclasses.field(
        default=(None, None), metadata={"static": True}
    )
    """How far before and after its own position a query sees. `None` means all the way."""
    bounds: tuple[Any, Any] = dataclasses.field(default=(None, None), metadata={"static": True})
    """Static bounds on the query and key lengths, where they are known."""
    fill: tuple[float, float] = dataclasses.field(default=(1, 1), metadata={"static": True})
    """A guess at the share of the query and key rows that hold a token, for tuning."""
    score_mod: TracedScoreMod | None = None


class Heads(NamedTuple):
    """The kernel's inputs, all of one dtype. The queries lie end to end and are already scaled."""

    query: Float[Array, "rows heads dim"]
    key: Float[Array, "key_rows key_heads dim"]
    value: Float[Array, "key_rows key_heads value_dim"]
    pattern: Pattern

    @property
    def batch(self) -> int:
        return self.pattern.queries.lengths.shape[0]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:2], self.value.shape[2])

    @property
    def sizes(self) -> tuple[Any, Any]:
        """Bounds on the query and key lengths, if only the sizes of their buffers."""
        queries, keys = self.pattern.bounds
        return (
            self.query.shape[0] if queries is None else queries,
            self.key.shape[0] if keys is None else keys,
        )


class Strip(NamedTuple):
    """Consecutive tokens of one sequence, for each tile of a group."""

    positions: Int[Array, "tiles size"]
    live: Bool[Array, "tiles size"]
    rows: Int[Array, "tiles size"]

    @classmethod
    def of(cls, spans: Spans, ids: Array, first: Array, size: int) -> "Strip":
        """`size` tokens from position `first` of the sequences `ids`, which may be out of range."""
        starts, lengths = (take_rows(array, ids)[:, None] for array in spans)
        positions = first[:, None] + arange(size)[None, :]
        return cls(positions, positions < lengths, starts + jnp.minimum(positions, lengths - 1))

    @property
    def targets(self) -> Int[Array, "tiles size"]:
        """The rows to write to: out of range for slots past the end."""
        return jnp.where(self.live, self.rows, -1)

    def read(
        self, values: Float[Array, "rows heads *dim"]
    ) -> Float[Array, "tiles heads size *dim"]:
        return peek_rows(values, self.rows).swapaxes(1, 2)


class Tile(NamedTuple):
    """A group of tiles, each a strip of queries against a strip of keys."""

    pattern: Pattern
    ids: Int[Array, " tiles"]
    queries: Strip
    keys: Strip
    heads: int

    def logits(self, scores: Array, seen: Array | None = None) -> Array:
        """Applies `score_mod`, the bias and the masks. A hidden key gets minus infinity.

        To differentiate this in reverse, pass the result of `seen`.
        """
        live, visible = self.queries.live[:, None, :, None], self.visible()
        if self.pattern.score_mod is not None:
            finite = jnp.isfinite(scores)
            modified = self.modify(self.pattern.score_mod, jnp.where(finite, scores, 0), seen)
            visible &= modified != -jnp.inf if seen is None else seen
            scores = jnp.where(live, jnp.where(finite, modified, jnp.nan), 0)
        if self.pattern.bias is not None:
            bias = self._pick(self.pattern.bias).astype(scores.dtype)
            scores += jnp.where(live, bias, 0)
            visible &= bias != -jnp.inf
        return jnp.where(visible, scores, -jnp.inf)

    def seen(self, logits: Array) -> Bool[Array, "tiles heads queries keys"]:
        """Where a real query sees a key."""
        return self.queries.live[:, None, :, None] & (logits != -jnp.inf)

    def modify(self, score_mod: TracedScoreMod, scores: Array, seen: Array | None) -> Array:
        _, _, at, to = self._coordinates()
        first = at[:, 0, 0, 0]
        if self.pattern.offsets is not None:
            first += take_rows(self.pattern.offsets, self.ids)
        return score_mod(scores, first, to[:, 0, 0, 0], seen)

    def visible(self) -> Bool[Array, "#tiles #heads #queries keys"]:
        """Slots past the last query see keys too: masking them stops `exp` from vectorising."""
        _, _, at, to = self._coordinates()
        visible = self.keys.live[:, None, None, :]
        if self.pattern.offsets is not None:
            at += take_rows(self.pattern.offsets, self.ids)[:, None, None, None]
        before, after = self.pattern.window
        if before is not None:
            visible &= to >= at - before
        if after is not None:
            visible &= to <= at + after
        return visible if self.pattern.mask is None else visible & self._pick(self.pattern.mask)

    def drop(self, weights: Array) -> Array:
        """Applies this tile's share of attention dropout."""
        return self.pattern.noise.at(*self._coordinates()).drop(weights)

    def locate(self, dense: Array) -> tuple[Array, ...]:
        """Where this tile lies in a mask or bias, whose axes of size 1 are shared."""
        pairs = zip(self._coordinates(), dense.shape, strict=True)
        return tuple(jnp.zeros((1,) * 4, jnp.int32) if size == 1 else at for at, size in pairs)

    def _pick(self, dense: Array) -> Array:
        if 0 in dense.shape:
            return jnp.zeros((1,) * 4, dense.dtype)
        return dense.at[self.locate(dense)].get(mode="clip", wrap_negative_indices=False)

    def _coordinates(self) -> tuple[Array, Array, Array, Array]:
        return (
            self.ids[:, None, None, None],
            arange(self.heads)[None, :, None, None],
            self.queries.positions[:, None, :, None],
            self.keys.positions[:, None, None, :],
        )


def against_keys(per_query: Array, per_key: Array) -> Array:
    """`[tiles, heads, queries, dim]` by `[tiles, key heads, keys, dim]`, summed over `dim`."""
    return _per_head("thqd,thkd->thqk", per_query, per_key)


def over_keys(weights: Array, per_key: Array) -> Array:
    """`[tiles, heads, queries, keys]` by `[tiles, key heads, keys, dim]`, summed over keys."""
    return _per_head("thqk,thkd->thqd", weights, per_key)


def by_column(per_query: Array, key_heads: int) -> Array:
    """`[tiles, heads, queries, dim]` as `[tiles, key heads, dim, queries of those heads]`."""
    return _regroup(per_query, key_heads).swapaxes(2, 3)


def over_queries(columns: Array, weights: Array) -> Float[Array, "tiles keys key_heads dim"]:
    """The result of `by_column` by `[tiles, heads, queries, keys]`, summed over queries."""
    weights = _regroup(weights, columns.shape[1]).astype(columns.dtype)
    return _product("thdq,thqk->thdk", columns, weights).transpose(0, 3, 1, 2)


def _per_head(formula: str, left: Array, right: Array) -> Array:
    result = _product(formula, _regroup(left, right.shape[1]), right)
    return result.reshape(*left.shape[:3], result.shape[3])


def _regroup(x: Array, key_heads: int) -> Array:
    """Lines up the queries of all the heads that share a key head."""
    tiles, heads, queries, width = x.shape
    return x.reshape(tiles, key_heads, heads // key_heads * queries, width)


def _product(formula: str, left: Array, right: Array) -> Array:
    wide = accumulation_dtype(right.dtype)
    return jnp.einsum(formula, left.astype(right.dtype), right, preferred_element_type=wide)
