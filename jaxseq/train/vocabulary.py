"""Tokens to ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

UNKNOWN = "<unknown token>"


class Vocabulary:
    """Numbers tokens by their place in a list. Id 0 is for every token that is not listed."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def count(
        cls, tokens: Iterable[str], *, min_count: int = 1, reserved: str | None = None
    ) -> Vocabulary:
        """Lists the commonest first, after a `reserved` entry that no token maps to."""
        common = [token for token, count in Counter(tokens).most_common() if count >= min_count]
        return cls(common if reserved is None else [reserved, *common])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> np.ndarray:
        return np.array([self._ids.get(token, 0) for token in tokens], np.int32)

    def decode(self, ids: np.ndarray) -> list[str]:
        return [self.tokens[index] for index in ids.tolist()]
