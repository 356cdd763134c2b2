"""The inputs of attention, and what each query sees in one tile of the score matrix.

Slots past a sequence's end repeat its last row, so that nothing from padding or from a neighbour
enters a product. Only the tiles of `backends/bins.py` span sequences.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxseq.attention.score_mod import TracedScoreMod
from jaxseq.core.checks import is_traced
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import arange, peek_rows, take_rows


class Spans(NamedTuple):
    """The rows `start : start + length` of each sequence."""

    starts: Int[Array, " batch"]
    lengths: Int[Array, " batch"]

    @property
    def ends(self) -> Int[Array, " batch"]:
        return self.starts + self.lengths

    def take(self, ids: Array) -> Spans:
        """The spans of the sequences `ids`. One that is out of range is empty."""
        return Spans(take_rows(self.starts, ids), take_rows(self.lengths, ids))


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
    bounds: tuple[int | None, int | None] = dataclasses.field(
        default=(None, None), metadata={"static": True}
    )
    """Static bounds on the query and key lengths, where they are known."""
    fill: tuple[float, float] = dataclasses.field(default=(1, 1), metadata={"static": True})
    """A guess at the share of the query and key rows that hold a token, for tuning."""
    score_mod: TracedScoreMod | None = None

    @property
    def hides_keys(self) -> bool:
        """Whether a query may not see some key of its own sequence."""
        return self.has_gaps or self.window != (None, None)

    @property
    def has_gaps(self) -> bool:
        """Whether the keys that a query sees may not be consecutive."""
        return not (self.mask is None and self.bias is None and self.score_mod is None)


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
    def sizes(self) -> tuple[int, int]:
        """Bounds on the query and key lengths: the pattern's, or else the sizes of the buffers."""

        def size(bound: int | None, rows: int) -> int:
            return rows if bound is None else bound if is_traced(bound, rows) else min(bound, rows)

        queries, keys = self.pattern.bounds
        return size(queries, self.query.shape[0]), size(keys, self.key.shape[0])


class Strip(NamedTuple):
    """Consecutive tokens of one sequence, for each tile of a group."""

    positions: Int[Array, "tiles size"]
    live: Bool[Array, "tiles size"]
    rows: Int[Array, "tiles size"]

    @classmethod
    def of(cls, spans: Spans, first: Array, size: int) -> Strip:
        """`size` tokens from position `first` of each span."""
        starts, lengths = spans.starts[:, None], spans.lengths[:, None]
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


@dataclasses.dataclass(frozen=True)
class Tile:
    """A group of tiles, each a strip of queries against a strip of keys."""

    pattern: Pattern
    ids: Int[Array, " tiles"]
    queries: Strip
    keys: Strip
    heads: int

    @property
    def hides_keys(self) -> bool:
        """Whether a query may not see some key of its tile, which starts and ends by the window."""
        alone = self.queries.rows.shape[1] == 1
        return self.pattern.has_gaps if alone else self.pattern.hides_keys

    def logits(self, scores: Array, seen: Array | None = None) -> Array:
        """Applies `score_mod`, the bias and the masks. A hidden key gets minus infinity.

        To differentiate a `score_mod` in reverse, pass the result of `seen`. Slots past the last
        query keep finite logits, since hiding their keys too would stop `exp` from vectorising.
        """
        live, visible = self.queries.live[:, None, :, None], self._unmasked()
        if self.pattern.score_mod is not None:
            # Adding minus infinity must hide a NaN score too, so it is given a stand-in.
            modified = self.modify(self.pattern.score_mod, finite_part(scores), seen)
            visible &= modified != -jnp.inf if seen is None else seen
            scores = jnp.where(live, jnp.where(jnp.isfinite(scores), modified, jnp.nan), 0)
        if (bias := self.pattern.bias) is not None:
            bias = self._pick(bias, scores.dtype)
            scores += jnp.where(live, bias, 0)
            visible &= bias != -jnp.inf
        return jnp.where(visible, scores, -jnp.inf)

    def seen(self, logits: Array) -> Bool[Array, "tiles heads queries keys"]:
        """Where a real query sees a key."""
        return self.queries.live[:, None, :, None] & (logits != -jnp.inf)

    def modify(self, score_mod: TracedScoreMod, scores: Array, seen: Array | None) -> Array:
        """Applies `score_mod` alone. Only the scores that are `seen` get gradients."""
        return score_mod(scores, self._query_positions()[:, 0], self.keys.positions[:, 0], seen)

    def drop(self, weights: Array) -> Array:
        """Applies this tile's share of attention dropout."""
        return self.pattern.noise.at(*self.coordinates()).drop(weights)

    def add_to(self, dense: Array, values: Float[Array, "tiles heads queries keys"]) -> Array:
        """Adds to this tile's part of an array that is shaped like a bias."""
        shared = [axis for axis in (1, 2, 3) if dense.shape[axis] == 1]
        values = values.sum(shared, keepdims=True)
        index = tuple(jnp.broadcast_to(at, values.shape) for at in self._locate(dense))
        return dense.at[index].add(values, mode="drop", wrap_negative_indices=False)

    def own_keys(self) -> Bool[Array, "tiles 1 #queries keys"]:
        """Which slots hold a key of the query's sequence."""
        return self.keys.live[:, None, None, :]

    def coordinates(self) -> tuple[Array, Array, Array, Array]:
        """Each score's sequence, head, query position and key position, which broadcast."""
        return (
            self.ids[:, None, None, None],
            arange(self.heads)[None, :, None, None],
            self._query_positions()[:, None, :, None],
            self.keys.positions[:, None, None, :],
        )

    def _unmasked(self) -> Bool[Array, "#tiles #heads #queries keys"]:
        visible, (_, _, query, key) = self.own_keys(), self.coordinates()
        before, after = self.pattern.window
        if before is not None:
            visible &= key >= query - before
        if after is not None:
            visible &= key <= query + after
        mask = self.pattern.mask
        return visible if mask is None else visible & self._pick(mask, mask.dtype)

    def _query_positions(self) -> Int[Array, "tiles queries"]:
        """They count the keys that were cached before the first query."""
        offsets, positions = self.pattern.offsets, self.queries.positions
        return positions if offsets is None else positions + take_rows(offsets, self.ids)[:, None]

    def _locate(self, dense: Array) -> tuple[Array, ...]:
        """Where this tile lies in a mask or bias, whose axes of size 1 are shared."""
        pairs = zip(self.coordinates(), dense.shape, strict=True)
        return tuple(jnp.zeros((1,) * 4, jnp.int32) if size == 1 else at for at, size in pairs)

    def _pick(self, dense: Array, dtype: jnp.dtype) -> Array:
        if 0 in dense.shape:
            return jnp.zeros((1,) * 4, dtype)
        picked = dense.at[self._locate(dense)].get(mode="clip", wrap_negative_indices=False)
        return picked.astype(dtype)


def finite_part(x: Array) -> Array:
    """`x` with zero in place of NaN and infinity."""
    return jnp.where(jnp.isfinite(x), x, 0)


def nan_unless_finite(key: Array, value: Array) -> Array:
    """`key` with NaN in each head in which it or `value` has a NaN or an infinity."""
    good = jnp.isfinite(value)
    if key.shape != value.shape:  # Otherwise one NaN in the same place is cheaper, and as good.
        good = good.all(3, keepdims=True)
    return jnp.where(good & jnp.isfinite(key), key, jnp.nan)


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
