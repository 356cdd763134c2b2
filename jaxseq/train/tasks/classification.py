"""A label for each document, which is sentences of tokens."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq import Ragged, sequence_pool
from jaxseq.train.encoders import Encoder
from jaxseq.train.readers import Example
from jaxseq.train.tasks.base import Answer, Task, as_printed, cross_entropy


class Classifier(nnx.Module):
    """Encodes and pools each sentence's words, then each document's sentences."""

    def __init__(self, task: Task, rngs: nnx.Rngs) -> None:
        config, self.smoothing = task.config.model, task.config.train.label_smoothing
        self.embedder, self.pooling = task.inputs.embedder(rngs), task.inputs.pooling
        self.words = Encoder(config, self.embedder.out_features, config.num_layers, rngs)
        width, depth = self.words.out_features, config.document_layers
        self.sentences = nnx.data(Encoder(config, width, depth, rngs) if depth else None)
        self.head = nnx.Linear(width, len(task.labels), rngs=rngs)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> jax.Array:
        sentences = sequence_pool(self.words(self.embedder(inputs, rngs), rngs), self.pooling)
        if self.sentences is not None:
            sentences = self.sentences(sentences, rngs)
        return self.head(sequence_pool(sentences, "mean"))

    def loss(self, data: dict[str, Any], mask: jax.Array, rngs: nnx.Rngs) -> Any:
        return cross_entropy(self(data, rngs), data["label"], mask, self.smoothing)

    def predict(self, inputs: dict[str, Ragged]) -> tuple[jax.Array, jax.Array]:
        logits = self(inputs, None)
        return jnp.argmax(logits, axis=1), jax.nn.softmax(logits)


class Classification(Task):
    levels = 2

    def build(self, rngs: nnx.Rngs) -> Classifier:
        return Classifier(self, rngs)

    def targets(self, example: Example) -> dict[str, Any]:
        return {"label": self.labels.encode(example.labels)[0]}

    def read(
        self, examples: Sequence[Example], ids: Any, probabilities: Any, top_k: int | None
    ) -> list[Answer]:
        answers, names = [], self.labels.tokens
        for best, row in zip(ids[: len(examples)], probabilities, strict=False):
            answers.append({"prediction": names[best], "probability": as_printed(row[best])})
            if top_k:
                # Two logits may round to one probability, and the prediction must still lead.
                order = np.lexsort((np.arange(len(row)) != best, -row))[:top_k]
                top = [{"label": names[x], "probability": as_printed(row[x])} for x in order]
                answers[-1]["top"] = top
        return answers

    def pairs(
        self, examples: Sequence[Example], predictions: Sequence[Any]
    ) -> list[tuple[str, str]]:
        return [(x.labels[0], label) for x, label in zip(examples, predictions, strict=True)]

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        tally = self.tally(examples, predictions)
        return {
            "accuracy": tally.total().recall,
            "majority_baseline": max(tally.true.values()) / len(examples),
            "macro_f1": tally.macro_f1(),
        }
