"""Models and batches that every contender gets alike."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BATCHES = 4

_PERCENTILES = [0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 99.9, 100]
# Words in EWT, frames in LibriSpeech, and residues in E. coli.
_QUANTILES = {
    "sentences": "1 2 2 5 8 10 13 16 19 24 31 38 48 54 82 159",
    "speech": "144 237 272 335 417 491 592 706 844 1016 1332 1641 2053 2376 3235 3264",
    "proteins": "13 69 92 138 185 231 274 318 374 444 552 714 888 1047 1508 2358",
}


class Runner(NamedTuple):
    """What a contender does in a row."""

    calls: list[Callable[[], Any]]
    """One for each batch. Each waits for its result."""
    digest: Callable[[Any], Any] | None = None
    """Turns the first call's result into an array that all contenders must agree on."""
    warm_up: slice = slice(None)


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str
    """rnn, lstm, gru, encoder or decoder."""
    corpus: str = "sentences"
    batch: int = 64
    width: int = 256
    layers: int = 2
    bidirectional: bool = True
    dropout: float = 0.0
    dtype: str = "float32"
    capacity_factor: int = 1
    heads: int = 4
    bounded: bool = False
    """Whether a `Ragged` is given a `max_length`."""

    @property
    def recurrent(self) -> bool:
        return self.kind in ("rnn", "lstm", "gru")

    @property
    def directions(self) -> int:
        return 1 + (self.recurrent and self.bidirectional)

    @property
    def lengths(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [_draw(self.corpus, self.batch, rng).astype(np.int32) for _ in range(BATCHES)]

    @property
    def capacity(self) -> int:
        return self.capacity_factor * max(int(lengths.sum()) for lengths in self.lengths)

    @property
    def max_length(self) -> int | None:
        return int(np.max(self.lengths)) if self.bounded else None

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each batch, padded with zeros to its longest sequence, and its lengths."""
        rng = np.random.default_rng(1)
        masks = map(mask_of, self.lengths)
        padded = (
            rng.standard_normal((*m.shape, self.width), np.float32) * m[..., None] for m in masks
        )
        return list(zip(padded, self.lengths, strict=True))

    @property
    def direction(self) -> np.ndarray:
        """The loss is the sum of the outputs' products with this."""
        return np.random.default_rng(2).standard_normal(self.width * self.directions, np.float32)

    def weight(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The weight with this name in PyTorch. Not every peer has a recurrent bias."""
        rng = np.random.default_rng(list(name.encode()))
        scale = 0 if "bias_hh" in name else self.width**-0.5
        return (rng.uniform(-scale, scale, shape) + ("norm" in name and "weight" in name)).astype(
            "f"
        )

    def vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings of 1,000 tokens, and the kernel that gives their logits."""
        return 30 * self.weight("table", (1000, self.width)), 9 * self.weight(
            "head", (self.width, 1000)
        )

    def token_lists(self) -> list[np.ndarray]:
        return [np.arange(length) for length in np.concatenate(self.lengths)]

    def gradient_size(self, gradients: list[Any]) -> np.ndarray:
        """The norm of the kernels' gradients, which does not depend on how they are laid out."""
        kernels = [
            np.asarray(x, np.float64) for x in gradients if np.prod(x.shape) >= self.width**2
        ]
        return np.sqrt(sum(np.square(x).sum() for x in kernels))

    def operations(self, train: bool) -> float:
        """The floating-point operations of the real tokens' matrix products, for a mean batch."""
        tokens = np.mean([n.sum() for n in self.lengths])
        width = self.width
        if self.recurrent:
            first = {"rnn": 1, "gru": 3, "lstm": 4}[self.kind] * self.directions * width**2 * tokens
            products = first * (2 + (self.layers - 1) * (1 + self.directions))
        else:
            pairs = np.mean([np.square(n, dtype=float).sum() for n in self.lengths])
            first = 3 * width**2 * tokens
            attentions = 1 + (self.kind == "decoder")
            products = self.layers * (
                (8 + 4 * attentions) * width**2 * tokens + 2 * attentions * width * pairs
            )
        return float(
            2 * (3 * products - first if train else products)
        )  # The input needs no gradient.


def mask_of(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.max())[None, :] < lengths[:, None]


def _draw(corpus: str, count: int, rng: np.random.Generator) -> np.ndarray:
    match corpus:
        case "full":
            return np.full(count, 32)
        case "uniform":
            return rng.integers(1, 129, count)
        case "bimodal":
            return np.where(
                rng.random(count) < 0.8, rng.integers(3, 12, count), rng.integers(80, 120, count)
            )
        case "outlier" | "giant":
            longest = 600 if corpus == "outlier" else 16_384
            return rng.permutation([longest, *_draw("sentences", count - 1, rng)])
    quantiles = np.array(_QUANTILES[corpus].split(), float)
    return np.interp(rng.uniform(0, 100, count), _PERCENTILES, quantiles).round()
