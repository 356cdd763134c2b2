"""A tag for each token."""

from collections.abc import Sequence
from itertools import groupby
from operator import eq, itemgetter
from typing import Any

import jax
from flax import nnx

from jaxseq import nn
from jaxseq.ragged.array import Ragged
from jaxseq.train.encoders import Encoder
from jaxseq.train.readers import Example
from jaxseq.train.tasks.base import Task, cross_entropy


class Tagger(nnx.Module):
    def __init__(self, task: Task, rngs: nnx.Rngs) -> None:
        config, self.smoothing = task.config.model, task.config.train.label_smoothing
        self.embedder = task.embedder(rngs)
        self.encoder = Encoder(config, self.embedder.out_features, config.num_layers, rngs)
        self.head = nnx.Linear(config.features, len(task.labels), rngs=rngs)
        self.crf = nnx.data(nn.CRF(len(task.labels)) if config.crf else None)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        return self.encoder(self.embedder(inputs, rngs), rngs).map(self.head)

    def loss(self, data: dict[str, Ragged], mask: jax.Array, rngs: nnx.Rngs) -> Any:
        logits, tags = self(data, rngs), data["labels"]
        if self.crf is not None:
            return -self.crf(logits, tags).sum(), tags.lengths.sum()
        return cross_entropy(logits.values, tags.values, tags.mask, self.smoothing)

    def predict(self, inputs: dict[str, Ragged]) -> Ragged:
        logits = self(inputs, None)
        return logits.map(lambda x: x.argmax(1)) if self.crf is None else self.crf.decode(logits)[0]


class Tagging(Task):
    def build(self, rngs: nnx.Rngs) -> Tagger:
        return Tagger(self, rngs)

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        pairs = zip(examples, predictions, strict=True)
        right = sum(sum(map(eq, example.labels, tags)) for example, tags in pairs)
        return {"accuracy": right / max(sum(map(len, predictions)), 1)}

    def show(self, example: Example, prediction: Any) -> str:
        runs = groupby(zip(example.tokens, prediction, strict=True), itemgetter(1))
        spans = [(self.join([token for token, _ in run]), tag) for tag, run in runs]
        return "  ".join(f"{text}/{tag}" for text, tag in spans[:40] if text.strip())
