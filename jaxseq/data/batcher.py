"""Fills batches to a fixed budget of tokens and sequences, so that an epoch compiles once."""

from collections.abc import Iterator, Mapping, Sequence
from operator import le, sub
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxseq.core.checks import LengthError, as_array, check_sizes
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.levels import MaxLength, as_bound, extend, per_level
from jaxseq.ragged.lists import list_depth

type Budget = int | Sequence[int]


class Batch(NamedTuple):
    """Examples in `batch_size` slots. With shards, every array has one more leading axis.

    Attributes:
        data: A `Ragged`, or a dict like an example with a `Ragged` or an array for each field.
        mask: Which slots hold an example, `[batch_size]`. The others are empty, or zero.
        indices: Each slot's place among the examples, `[batch_size]`; -1 if it is unused.
    """

    data: Any
    mask: np.ndarray
    indices: np.ndarray


class Batcher:
    """Deals every example exactly once per epoch, into batches that all have the same shapes.

    Args:
        examples: Each is a sequence (an array `[length, ...]` or nested lists) or a dict of fields.
        capacity: The tokens in a batch. For nested sequences, a tuple with the room under each
            level, ending with tokens. For dicts, a dict with the capacity of each ragged field;
            the other fields are stacked as they are.
        batch_size: The most examples in a batch.
        max_length: A static bound on the lengths, given like `capacity`, which each `Ragged` then
            carries. A longer example is an error.
        seed: Shuffles each epoch, reproducibly. `None` keeps the examples in order.
        num_shards: If given, a batch has this many shards, each with the whole budget, and they
            are balanced by tokens.

    Example:
        >>> examples = [{"ids": [4, 5, 6], "label": 1}, {"ids": [7], "label": 0}]
        >>> batcher = jaxseq.data.Batcher(examples, capacity={"ids": 8}, batch_size=3, seed=None)
        >>> (batch,) = batcher.epoch(0)
        >>> batch.data["ids"], batch.mask.tolist()
        (Ragged([[4, 5, 6], [7], []], dtype=int64, capacity=8), [True, True, False])
    """

    def __init__(
        self,
        examples: Sequence[Any],
        *,
        capacity: Budget | Mapping[str, Budget],
        batch_size: int,
        max_length: MaxLength | Mapping[str, MaxLength] = None,
        seed: int | None = 0,
        num_shards: int | None = None,
    ) -> None:
        check_sizes(
            "Batcher", batch_size=batch_size, num_shards=1 if num_shards is None else num_shards
        )
        self.batch_size, self.seed, self.num_shards = batch_size, seed, num_shards
        self._named = isinstance(capacity, Mapping)
        budgets = capacity if isinstance(capacity, Mapping) else {"": capacity}
        columns = _columns(examples, budgets) if self._named else {"": examples}
        bounds = (
            max_length if isinstance(max_length, Mapping) else dict.fromkeys(budgets, max_length)
        )
        if unknown := sorted(bounds.keys() - budgets.keys()):
            raise ValueError(f"Batcher: `max_length` names {unknown}, which have no `capacity`.")
        self._ragged = {
            name: _Field(name, columns[name], room, bounds.get(name))
            for name, room in budgets.items()
        }
        self._dense = {name: _stack(name, x) for name, x in columns.items() if name not in budgets}
        self._room = (batch_size, *(room for field in self._ragged.values() for room in field.room))
        sizes = [size for field in self._ragged.values() for size in field.sizes]
        self._sizes = np.stack([np.ones(len(examples), np.int64), *sizes], axis=1)

    def plan(self, epoch: int) -> list[np.ndarray]:
        """The `indices` of each batch of an epoch, `[batch_size]` or `[shards, batch_size]`."""
        order = np.arange(len(self._sizes))
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        if (self.num_shards or 1) == 1:
            dealt = _cut(order, self._sizes[order], self._room)
        else:
            dealt = _deal(order, self._sizes[order], self._room, self.num_shards)
        plans = [[extend(np.array(x, np.int32) + 1, self.batch_size) - 1 for x in b] for b in dealt]
        return [np.stack(shards) if self.num_shards else shards[0] for shards in plans]

    def num_batches(self, epochs: int = 1) -> int:
        """How many batches `[batch_size]` the first `epochs` epochs have: a schedule's steps.

        Each epoch is counted, since the order of the examples decides how many batches they fill.
        """
        check_sizes("Batcher.num_batches", minimum=0, epochs=epochs)
        return sum(len(self.plan(epoch)) for epoch in range(epochs))

    def gather(self, indices: np.ndarray) -> Batch:
        """Builds the batch for one entry of `plan`."""
        if indices.ndim == 2:
            return jax.tree.map(lambda *shards: np.stack(shards), *map(self.gather, indices))
        used = indices[indices >= 0]
        data: dict[str, Any] = {n: extend(x[used], self.batch_size) for n, x in self._dense.items()}
        data |= {name: field.gather(used, self.batch_size) for name, field in self._ragged.items()}
        return Batch(data if self._named else data[""], indices >= 0, indices)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """Yields the batches of an epoch, `[batch_size]` slots each. Epochs count from 0."""
        return map(self.gather, self.plan(epoch))


class _Field:
    """One ragged field of every example, flattened once."""

    def __init__(
        self, name: str, sequences: Sequence[Any], budget: Budget, max_length: MaxLength
    ) -> None:
        self.room = list(budget) if isinstance(budget, Sequence) else [budget]
        where = f" of `{name}`" if name else ""
        for room in self.room:
            check_sizes("Batcher", minimum=0, capacity=room)
        if (depth := list_depth(sequences)) > len(self.room):
            raise ValueError(
                f"Batcher: the sequences{where} have {depth} levels, so `capacity` needs {depth} "
                f"numbers, got {budget}. Give tokens with features as arrays."
            )
        bounds = per_level("Batcher", "max_length", max_length, len(self.room))
        self.max_lengths = [as_bound("Batcher", bound) for bound in bounds]
        whole = Ragged.from_list(sequences, depth=len(self.room))
        self.values = np.asarray(whole.flat_values)
        self.lengths = whole.nested_lengths
        self.offsets = [np.concatenate([[0], np.cumsum(n, dtype=np.int64)]) for n in self.lengths]
        self.sizes, edges = [], np.arange(len(whole) + 1)
        for level, (offsets, room) in enumerate(zip(self.offsets, self.room, strict=True)):
            bound, lengths = self.max_lengths[level], self.lengths[level]
            if bound is not None and (lengths > bound).any():
                entry = np.argmax(lengths > bound)
                raise LengthError(
                    f"Batcher: example {np.searchsorted(edges, entry, 'right') - 1} has a sequence"
                    f"{where} of length {lengths[entry]}, beyond the `max_length` of {bound}."
                )
            edges = offsets[edges]
            self.sizes.append(sizes := np.diff(edges))
            if (sizes > room).any():
                index = int(np.argmax(sizes > room))
                unit = "tokens" if level == len(self.room) - 1 else f"entries under level {level}"
                raise ValueError(
                    f"Batcher: example {index} has {sizes[index]} {unit}{where}, "
                    f"beyond the capacity of {room}."
                )

    def gather(self, entries: np.ndarray, slots: int, level: int = 0) -> Any:
        if level == len(self.room):
            return extend(self.values[entries], slots)
        lengths = self.lengths[level][entries]
        shifts = self.offsets[level][entries] - (np.cumsum(lengths) - lengths)
        children = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        values = self.gather(children, self.room[level], level + 1)
        return unchecked(values, extend(lengths, slots), self.max_lengths[level])


def _cut(order: np.ndarray, sizes: np.ndarray, room: tuple[int, ...]) -> Iterator[list[Any]]:
    """What `_deal` gives for one shard, without a step for each example."""
    ends, start = np.cumsum(sizes, axis=0), 0
    while start < len(order):
        used = ends[start : start + room[0]] - (ends[start] - sizes[start])
        count = int((used <= np.array([room])).all(1).sum())
        yield [order[start : start + count]]
        start += count


def _deal(
    order: np.ndarray, sizes: np.ndarray, room: tuple[int, ...], num_shards: Any
) -> Iterator[list[Any]]:
    """Gives each example to the shard with the fewest tokens that has room, while one has."""
    shards: list[list[int]] = [[] for _ in range(num_shards)]
    left, loads = [room] * num_shards, [0] * num_shards
    for index, size in zip(order.tolist(), sizes.tolist(), strict=True):
        roomy = [
            shard for shard in range(num_shards) if all(map(le, size, left[shard], strict=True))
        ]
        if not roomy:
            yield shards
            shards = [[] for _ in shards]
            left = [room] * num_shards
            loads = [0] * num_shards
        shard = min(roomy, key=loads.__getitem__, default=0)
        shards[shard].append(index)
        left[shard] = tuple(map(sub, left[shard], size, strict=True))
        loads[shard] += sum(size)
    if len(order):
        yield shards


def _columns(examples: Sequence[Any], ragged: Mapping[str, Budget]) -> dict[str, list[Any]]:
    names = {*ragged, *(examples[0] if len(examples) and isinstance(examples[0], Mapping) else ())}
    for index, example in enumerate(examples):
        if not isinstance(example, Mapping) or example.keys() != names:
            found = sorted(example) if isinstance(example, Mapping) else type(example).__name__
            raise ValueError(f"Batcher: example {index} must have {sorted(names)}, got {found}.")
    return {name: [example[name] for example in examples] for name in sorted(names)}


def _stack(name: str, column: Sequence[Any]) -> np.ndarray:
    try:
        np.shape(column)
    except ValueError:
        raise ValueError(f"Batcher: `{name}` varies in shape, so it needs a `capacity`.") from None
    return as_array(column, "Batcher", name)
