"""Precision, recall and F1: by label, and over all of them."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import Any, NamedTuple, Self


class Scores(NamedTuple):
    """A ratio with nothing to count is 0. `support` is the number of true items."""

    precision: float
    recall: float
    f1: float
    support: int


class Tally(NamedTuple):
    """For each label, how many items truly have it, were given it, and both."""

    true: Counter[str]
    predicted: Counter[str]
    right: Counter[str]

    @classmethod
    def of_pairs(cls, pairs: Sequence[tuple[str, str]]) -> Self:
        """Counts items that each have a true label and a predicted one."""
        right = Counter(true for true, predicted in pairs if true == predicted)
        return cls(Counter(x for x, _ in pairs), Counter(x for _, x in pairs), right)

    @classmethod
    def of_sets(cls, true: Set[tuple[Any, ...]], predicted: Set[tuple[Any, ...]]) -> Self:
        """Counts things that were to be found, each of which starts with its label."""
        return cls(*(Counter(x[0] for x in items) for items in (true, predicted, true & predicted)))

    def total(self) -> Scores:
        return _scores(*(counts.total() for counts in self))

    def by_label(self) -> dict[str, Scores]:
        """Every label that is true or predicted anywhere, commonest first."""
        labels = sorted(self.true | self.predicted, key=lambda label: (-self.true[label], label))
        return {label: _scores(*(counts[label] for counts in self)) for label in labels}

    def macro_f1(self) -> float:
        scores = self.by_label().values()
        return sum(x.f1 for x in scores) / max(len(scores), 1)


def _scores(true: int, predicted: int, right: int) -> Scores:
    f1 = 2 * right / max(true + predicted, 1)
    return Scores(right / max(predicted, 1), right / max(true, 1), f1, true)
