"""What each kind of input provides."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
from flax import nnx

from jaxseq import Ragged
from jaxseq.train.config import Config
from jaxseq.train.readers import Example
from jaxseq.train.vocabulary import UNKNOWN, Vocabulary


class Embedder(Protocol):
    """A model's first module, which gives a vector for each token. `rngs` means training."""

    out_features: int

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged: ...


class Inputs(abc.ABC):
    """Turns an example's tokens into arrays, and builds the module that reads those.

    Args:
        config: The run's settings.
        levels: 2 if the task keeps an example's sentences apart, and otherwise 1.
        vocabularies: Those of `tokens` and of `characters`.
        assets: Whatever else `fit` learnt, as a JSON value for each of `asset_names`. The run's
            folder and the exported model both keep them.
    """

    asset_names: ClassVar[tuple[str, ...]] = ()
    pooling: ClassVar[Literal["max", "mean"]] = "max"
    """How a classifier sums up a sentence."""

    def __init__(
        self,
        config: Config,
        levels: int,
        vocabularies: Mapping[str, Vocabulary] | None = None,
        assets: Mapping[str, Any] | None = None,
    ) -> None:
        self.config, self.levels, self.assets = config, levels, dict(assets or {})
        self.vocabularies = {
            name: vocabularies[name] if vocabularies else Vocabulary([UNKNOWN])
            for name in ("tokens", "characters")
        }
        self.start: nnx.Module | None = None
        """An embedder whose weights training starts from. Only `fit` sets it."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, config: Config, levels: int, examples: Sequence[Example]) -> Self:
        """Learns what it needs from the training examples."""

    @abc.abstractmethod
    def encode(self, example: Example) -> dict[str, Any]:
        """The fields that the embedder reads."""

    @abc.abstractmethod
    def embedder(self, rngs: nnx.Rngs) -> Embedder:
        """Returns a new module."""

    @property
    def depths(self) -> dict[str, int]:
        """The number of levels of each field."""
        return {"tokens": self.levels}

    @property
    def token_type(self) -> tuple[tuple[int, ...], type[np.generic]]:
        """The shape and the dtype of one entry of each field."""
        return (), np.int32

    def check(self, example: Example) -> None:  # noqa: B027
        """Raises `Malformed` if the model cannot read an example."""

    def from_exported(self, inputs: dict[str, Ragged]) -> dict[str, Ragged]:
        """The part of `encode` that an exported model does for its user."""
        return inputs

    def join(self, tokens: Sequence[Any]) -> str:
        """Some tokens as one text."""
        return ("" if self.config.data.text_tokens == "characters" else " ").join(tokens)
