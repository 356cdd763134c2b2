"""What a task provides, and the parts that all of them share."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.inputs import Inputs, inputs_for
from jaxseq.train.metrics import Tally
from jaxseq.train.readers import Example
from jaxseq.train.vocabulary import Vocabulary

type Answer = dict[str, Any]
"""What `jaxseq predict` prints of an example: `prediction`, `probability`, and perhaps more."""


class Task(abc.ABC):
    """Turns labels into arrays, builds a model, and reads and scores its outputs.

    The model has `loss(data, mask, rngs) -> (total, count)`, and
    `predict(inputs) -> (label ids, probabilities)`.
    """

    reserved_label: ClassVar[str | None] = None
    higher_is_better: ClassVar[bool] = True
    levels: ClassVar[int] = 1
    """2 if the model keeps an example's sentences apart."""

    def __init__(self, inputs: Inputs, labels: Vocabulary) -> None:
        self.config, self.inputs, self.labels = inputs.config, inputs, labels
        self.vocabularies = inputs.vocabularies | {"labels": labels}

    @classmethod
    def fit(cls, config: Config, examples: Sequence[Example]) -> Self:
        """Learns the labels, and how to encode tokens, from the training examples."""
        labels = (label for example in examples for label in example.labels)
        inputs = inputs_for(config).fit(config, cls.levels, examples)
        return cls(inputs, Vocabulary.count(labels, reserved=cls.reserved_label))

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> Any:
        """Returns a new model."""

    @abc.abstractmethod
    def read(
        self, examples: Sequence[Example], ids: Any, probabilities: Any, top_k: int | None
    ) -> list[Answer]:
        """Turns the result of the model's `predict` into an answer for each example of a batch."""

    @abc.abstractmethod
    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        """Returns the metrics, as fractions."""

    @property
    def main_metric(self) -> str:
        """The one that picks the best weights."""
        return "accuracy"

    def pairs(
        self, examples: Sequence[Example], predictions: Sequence[Any]
    ) -> list[tuple[str, str]]:
        """Each true label with the one that was predicted in its place."""
        raise UserError("scores by label are for classification and tagging.")

    def tally(self, examples: Sequence[Example], predictions: Sequence[Any]) -> Tally:
        """The counts behind the scores by label."""
        return Tally.of_pairs(self.pairs(examples, predictions))

    def targets(self, example: Example) -> dict[str, Any]:
        """The fields that only the loss reads."""
        return {"labels": self.labels.encode(example.labels)}

    def show(self, example: Example, prediction: Any) -> str:
        """One prediction, for people."""
        labels = prediction if isinstance(prediction, str) else " ".join(prediction)
        return f"{self.inputs.join(example.tokens)[:70]}  ->  {labels}"

    @property
    def trained_labels(self) -> set[str]:
        """The labels that the training examples had."""
        return {label for label in self.labels.tokens if label != self.reserved_label}


def cross_entropy(logits: jax.Array, labels: jax.Array, keep: Any, smoothing: float) -> Any:
    """The summed loss of the rows to `keep`, and their number."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), smoothing)
    return jnp.where(keep, optax.softmax_cross_entropy(logits, targets), 0).sum(), keep.sum()


def as_printed(probability: float) -> float:
    """With the digits that float32 holds, and no more."""
    return float(f"{probability:.7g}")
