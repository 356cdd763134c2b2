"""A label for each document, which is sentences of tokens."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq.ragged.array import Ragged
from jaxseq.ragged.reductions import sequence_pool
from jaxseq.train.encoders import Encoder
from jaxseq.train.readers import Example
from jaxseq.train.tasks.base import Task, cross_entropy


class Classifier(nnx.Module):
    """Encodes and pools each sentence's words, then each document's sentences."""

    def __init__(self, task: Task, rngs: nnx.Rngs) -> None:
        config, self.smoothing = task.config.model, task.config.train.label_smoothing
        self.embedder = task.embedder(rngs)
        depth = config.document_layers
        self.words = Encoder(config, self.embedder.out_features, config.num_layers, rngs)
        self.sentences = nnx.data(Encoder(config, config.features, depth, rngs) if depth else None)
        self.head = nnx.Linear(config.features, len(task.labels), rngs=rngs)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> jax.Array:
        sentences = sequence_pool(self.words(self.embedder(inputs, rngs), rngs), "max")
        if self.sentences is not None:
            sentences = self.sentences(sentences, rngs)
        return self.head(sequence_pool(sentences, "mean"))

    def loss(self, data: dict[str, Any], mask: jax.Array, rngs: nnx.Rngs) -> Any:
        return cross_entropy(self(data, rngs), data["label"], mask, self.smoothing)

    def predict(self, inputs: dict[str, Ragged]) -> jax.Array:
        return jnp.argmax(self(inputs, None), axis=1)


class Classification(Task):
    levels = 2

    def build(self, rngs: nnx.Rngs) -> Classifier:
        return Classifier(self, rngs)

    def targets(self, example: Example) -> dict[str, Any]:
        return {"label": self.labels.encode(example.labels)[0]}

    def read(self, outputs: Any) -> list[str]:
        return self.labels.decode(np.asarray(outputs))

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        truths = np.array([example.labels[0] for example in examples], object)
        return {
            "accuracy": float(np.mean(truths == np.array(predictions, object))),
            "majority_baseline": float(np.unique_counts(truths).counts.max() / len(truths)),
        }
