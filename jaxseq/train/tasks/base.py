"""What a task provides, and the parts that all of them share."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxseq.data.batcher import Batcher
from jaxseq.train.config import Config
from jaxseq.train.encoders import Embedder
from jaxseq.train.readers import Example
from jaxseq.train.shapes import Shapes
from jaxseq.train.vocabulary import Vocabulary

UNKNOWN = "<unknown token>"
_CACHED_SPELLINGS = 2**15


class Task(abc.ABC):
    """Turns examples into arrays, builds a model for them, and reads and scores its outputs.

    The model has `loss(data, mask, rngs) -> (total, count)` and `predict(inputs)`.
    """

    reserved_label: ClassVar[str | None] = None
    higher_is_better: ClassVar[bool] = True
    """Of the first metric, which picks the best weights."""
    levels: ClassVar[int] = 1
    """Of the field `tokens`."""

    def __init__(self, config: Config, vocabularies: dict[str, Vocabulary]) -> None:
        self.config, self.vocabularies = config, vocabularies
        self.labels = vocabularies["labels"]
        self._spell = functools.lru_cache(_CACHED_SPELLINGS)(vocabularies["characters"].encode)

    @classmethod
    def fit(cls, config: Config, examples: Sequence[Example]) -> Self:
        """Counts the vocabularies of the training examples."""
        tokens = [token for example in examples for token in example.tokens]
        words = map(str.lower, tokens) if config.data.lowercase else tokens
        labels = (label for example in examples for label in example.labels)
        vocabularies = {
            "tokens": Vocabulary.count(words, min_count=config.data.min_count, reserved=UNKNOWN),
            "characters": Vocabulary.count("".join(tokens), min_count=2, reserved=UNKNOWN),
            "labels": Vocabulary.count(labels, reserved=cls.reserved_label),
        }
        return cls(config, vocabularies)

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> Any:
        """Returns a new model."""

    @abc.abstractmethod
    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        """Returns the metrics, as fractions."""

    def targets(self, example: Example) -> dict[str, Any]:
        """The fields that only the loss reads."""
        return {"labels": self.labels.encode(example.labels)}

    def read(self, outputs: Any) -> list[Any]:
        """Turns the result of the model's `predict` into a prediction for each slot."""
        return [self.labels.decode(ids) for ids in outputs.to_list()]

    def show(self, example: Example, prediction: Any) -> str:
        """One prediction, for people."""
        labels = prediction if isinstance(prediction, str) else " ".join(prediction)
        return f"{self.join(example.tokens)[:70]}  ->  {labels}"

    def join(self, tokens: Sequence[str]) -> str:
        return ("" if self.config.data.text_tokens == "characters" else " ").join(tokens)

    @property
    def trained_labels(self) -> set[str]:
        """The labels that the training examples had."""
        return {label for label in self.labels.tokens if label != self.reserved_label}

    @property
    def input_levels(self) -> dict[str, int]:
        """The depth of each `Ragged` that `predict` reads."""
        spelled = {"characters": self.levels + 1} if self.config.model.character_features else {}
        return {"tokens": self.levels} | spelled

    def inputs(self, example: Example) -> dict[str, Any]:
        """Token ids and, if the model reads them, each token's character ids."""
        lower, encode = self.config.data.lowercase, self.vocabularies["tokens"].encode
        fields: dict[str, Any] = {
            "tokens": [encode(map(str.lower, x) if lower else x) for x in example.sentences]
        }
        if "characters" in self.input_levels:
            fields["characters"] = [list(map(self._spell, x)) for x in example.sentences]
        return fields if self.levels == 2 else {name: field for name, (field,) in fields.items()}

    def batcher(
        self,
        examples: Sequence[Example],
        batch_size: int,
        *,
        training: bool,
        seed: int | None = 0,
        num_shards: int | None = None,
        shapes: Shapes | None = None,
    ) -> Batcher:
        """Batches with a little more room than `batch_size` average examples take.

        With `shapes`, they may take a shape that is close to that and is compiled already.
        """
        rows = [self.inputs(x) | (self.targets(x) if training else {}) for x in examples]
        depths = self.input_levels | {
            name: 1 for name, x in rows[0].items() if name not in self.input_levels and np.ndim(x)
        }
        batch_size, capacity = (shapes or Shapes(least=1)).choose(rows, depths, batch_size)
        return Batcher(
            rows, capacity=capacity, batch_size=batch_size, seed=seed, num_shards=num_shards
        )

    def embedder(self, rngs: nnx.Rngs) -> Embedder:
        tokens, characters = self.vocabularies["tokens"], self.vocabularies["characters"]
        return Embedder(self.config.model, len(tokens), len(characters), rngs)


def cross_entropy(logits: jax.Array, labels: jax.Array, keep: Any, smoothing: float) -> Any:
    """The summed loss of the rows to `keep`, and their number."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), smoothing)
    return jnp.where(keep, optax.softmax_cross_entropy(logits, targets), 0).sum(), keep.sum()
