"""Batches, and their shapes. Each new shape is compiled, and its program stays in memory.

A shape is a vector: the number of slots, and then the capacity of each level of each field.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxseq.data import Batch, Batcher

_MOST_SPARE = 4
_MOST_SMALLER_SHAPES = 3
_EPOCHS_TO_INSPECT = 8
# A further shape must save about as much time as it takes to compile, and a fair share of the rest.
_LEAST_ROWS_SAVED, _LEAST_SHARE_SAVED = 20_000, 0.2


class Shapes:
    """The shapes chosen so far. One that nearly suits new examples is chosen again.

    Args:
        least: The smallest capacity, which lets all small inputs share a shape.
    """

    def __init__(self, *, least: int) -> None:
        self._least = least
        self._chosen: list[np.ndarray] = []

    def choose(self, sizes: np.ndarray, batch_size: int) -> np.ndarray:
        """Room for any one example, and a little more than `batch_size` average ones take."""
        largest = sizes.max(0)
        room = np.maximum(1.1 * batch_size * sizes.mean(0), np.maximum(largest, self._least))
        wanted = np.array([batch_size, *(_round_up(size, 4) for size in room[1:])])
        smallest, most = np.maximum(largest, wanted / 2), _MOST_SPARE * wanted
        suitable = [x for x in self._chosen if (smallest <= x).all() and (x <= most).all()]
        if not suitable:
            self._chosen.append(wanted)
        return min(suitable, key=np.sum, default=wanted)


class Batches:
    """A `Batcher` whose batches shrink to a few smaller shapes, where that saves work.

    The longest example decides the capacity. If it is far longer than the others, every batch
    would otherwise pay for it.

    Args:
        rows: The fields of each example.
        depths: The number of levels of each ragged field.
        batch_size: The most examples in a batch.
        epochs: How many will be run.
        seed: For the `Batcher`, as is `num_shards`.
        shapes: Those compiled for earlier examples, which these reuse where they can.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        depths: Mapping[str, int],
        batch_size: int,
        *,
        epochs: int = 1,
        seed: int | None = None,
        num_shards: int | None = None,
        shapes: Shapes | None = None,
    ) -> None:
        self._depths = depths
        self._sizes = np.array(
            [[1, *(n for name, x in depths.items() for n in _sizes(row[name], x))] for row in rows]
        )
        full = (shapes or Shapes(least=1)).choose(self._sizes, batch_size)
        self._batcher = Batcher(
            rows,
            capacity=self._by_field(full),
            batch_size=int(full[0]),
            seed=seed,
            num_shards=num_shards,
        )
        self.plan = self._batcher.plan
        inspected = min(epochs, _EPOCHS_TO_INSPECT)
        needs = np.array([self._need(x) for epoch in range(inspected) for x in self.plan(epoch)])
        # Coarse sizes let the chunks of a stream share their smaller shapes too.
        self._shapes = _ladder(needs, full, epochs / inspected, bits=1 if shapes else 4)

    def gather(self, indices: np.ndarray) -> Batch:
        """Builds the batch for one entry of `plan`, in the smallest shape that holds it."""
        batch, need = self._batcher.gather(indices), self._need(indices)
        shape = next(shape for shape in self._shapes if (need <= shape).all())
        shards = (slice(None),) * (indices.ndim - 1)
        for name, capacities in self._by_field(shape).items():
            leaves, tree = jax.tree.flatten(batch.data[name])  # Values, then lengths inside out.
            sizes = [*reversed(capacities), shape[0]]
            cut = (leaf[(*shards, slice(size))] for leaf, size in zip(leaves, sizes, strict=True))
            batch.data[name] = jax.tree.unflatten(tree, cut)
        return batch

    def _need(self, indices: np.ndarray) -> np.ndarray:
        shards = np.atleast_2d(indices)
        return (self._sizes[shards] * (shards >= 0)[:, :, None]).sum(1).max(0)

    def _by_field(self, shape: np.ndarray) -> dict[str, list[int]]:
        numbers = iter(shape[1:].tolist())
        return {name: [next(numbers) for _ in range(x)] for name, x in self._depths.items()}


def _ladder(needs: np.ndarray, full: np.ndarray, repeats: float, bits: int) -> list[np.ndarray]:
    """Shapes, smallest first. Each in turn is the one that saves the most rows over `needs`."""
    needs = needs[np.argsort(needs.sum(1))]
    sizes, places = np.unique(np.maximum.accumulate(needs), return_inverse=True)
    rounded = np.array([_round_up(size, bits) for size in sizes])[places.reshape(needs.shape)]
    candidates = np.unique(np.minimum(rounded, full), axis=0)
    candidates[:, 0] = full[0]
    shapes, costs = [full], np.full(len(needs), full.sum())
    for _ in range(_MOST_SMALLER_SHAPES):
        options = [
            np.where((needs <= x).all(1), costs.clip(max=x.sum()), costs) for x in candidates
        ]
        best = int(np.argmin([x.sum() for x in options]))
        saved = costs.sum() - options[best].sum()
        if saved * repeats < _LEAST_ROWS_SAVED or saved < _LEAST_SHARE_SAVED * costs.sum():
            break
        shapes, costs = [*shapes, candidates[best]], options[best]
    return sorted(shapes, key=np.sum)


def _sizes(sequence: Any, depth: int) -> list[int]:
    """How many entries lie under each level."""
    sizes, entries = [], [sequence]
    for level in range(depth):
        entries = [child for entry in entries for child in entry] if level else entries
        sizes.append(sum(map(len, entries)))
    return sizes


def _round_up(size: float, bits: int) -> int:
    """To so many significant bits, so that similar files share a compiled program."""
    step = 2 ** max(int(size).bit_length() - bits, 0)
    return max(math.ceil(size / step), 1) * step
