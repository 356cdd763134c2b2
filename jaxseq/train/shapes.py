"""Chooses the shapes of batches. Each new shape is compiled, and its program stays in memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MOST_SPARE = 4


class Shapes:
    """The shapes chosen so far. One that nearly suits new examples is chosen again.

    Args:
        least: The smallest capacity, which lets all small inputs share a shape.
    """

    def __init__(self, *, least: int) -> None:
        self._least = least
        self._chosen: list[np.ndarray] = []

    def choose(
        self, rows: Sequence[Mapping[str, Any]], depths: Mapping[str, int], batch_size: int
    ) -> tuple[int, dict[str, list[int]]]:
        """The slots and the capacities of a `Batcher`, for fields with these numbers of levels."""
        # A column for the slots, and then one for each level of each field.
        sizes = np.array(
            [[1, *(n for name, x in depths.items() for n in _sizes(row[name], x))] for row in rows]
        )
        largest = sizes.max(0)
        room = np.maximum(1.1 * batch_size * sizes.mean(0), np.maximum(largest, self._least))
        wanted = np.array([batch_size, *map(_round_up, room[1:])])
        smallest, most = np.maximum(largest, wanted / 2), _MOST_SPARE * wanted
        suitable = [x for x in self._chosen if (smallest <= x).all() and (x <= most).all()]
        if not suitable:
            self._chosen.append(wanted)
        numbers = iter(min(suitable, key=np.sum, default=wanted).tolist())
        slots = next(numbers)
        capacity = {name: [next(numbers) for _ in range(depth)] for name, depth in depths.items()}
        return slots, capacity


def _sizes(sequence: Any, depth: int) -> list[int]:
    """How many entries lie under each level."""
    sizes, entries = [], [sequence]
    for level in range(depth):
        entries = [child for entry in entries for child in entry] if level else entries
        sizes.append(sum(map(len, entries)))
    return sizes


def _round_up(size: float) -> int:
    """To four significant bits, so that similar files share a compiled program."""
    step = 2 ** max(int(size).bit_length() - 4, 0)
    return max(math.ceil(size / step), 1) * step
