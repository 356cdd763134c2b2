"""A tag for each token."""

import functools
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq import CRFParams, Ragged, nn, scan_sequences
from jaxseq.train.encoders import Encoder
from jaxseq.train.entities import are_entity_tags, find_spans
from jaxseq.train.metrics import Tally
from jaxseq.train.readers import Example
from jaxseq.train.tasks.base import Answer, Task, as_printed, cross_entropy


class Tagger(nnx.Module):
    def __init__(self, task: Task, rngs: nnx.Rngs) -> None:
        config, self.smoothing = task.config.model, task.config.train.label_smoothing
        self.embedder = task.inputs.embedder(rngs)
        self.encoder = Encoder(config, self.embedder.out_features, config.num_layers, rngs)
        self.head = nnx.Linear(self.encoder.out_features, len(task.labels), rngs=rngs)
        self.crf = nnx.data(nn.CRF(len(task.labels)) if config.crf else None)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        return self.encoder(self.embedder(inputs, rngs), rngs).map(self.head)

    def loss(self, data: dict[str, Ragged], mask: jax.Array, rngs: nnx.Rngs) -> Any:
        logits, tags = self(data, rngs), data["labels"]
        if self.crf is not None:
            return -self.crf(logits, tags).sum(), tags.lengths.sum()
        return cross_entropy(logits.values, tags.values, tags.mask, self.smoothing)

    def predict(self, inputs: dict[str, Ragged]) -> tuple[Any, jax.Array]:
        logits = self(inputs, None)
        if self.crf is None:
            return logits.map(lambda x: x.argmax(1)), jax.nn.softmax(logits.values)
        return self.crf.decode(logits)[0], crf_marginals(self.crf.params, logits)


def crf_marginals(crf: CRFParams, emissions: Ragged) -> jax.Array:
    """The probability `[rows, tags]` of each tag at each token, summed over all paths."""

    def sum_paths(moves: jax.Array, arriving: jax.Array, emitted: jax.Array) -> Any:
        scores = jax.nn.log_softmax(arriving + emitted)  # This keeps long sequences precise.
        return jax.nn.logsumexp(scores[:, :, None] + moves[None], axis=1), arriving

    def sweep(moves: jax.Array, edge: jax.Array, reverse: bool) -> Any:
        first = jnp.tile(edge[None], (emissions.lengths.shape[0], 1))
        return scan_sequences(sum_paths, moves, emissions, first, reverse=reverse)[0].values

    before, after = (
        sweep(crf.transitions, crf.start, False),
        sweep(crf.transitions.T, crf.end, True),
    )
    return jax.nn.softmax(before + emissions.values + after)


class Tagging(Task):
    def build(self, rngs: nnx.Rngs) -> Tagger:
        return Tagger(self, rngs)

    @functools.cached_property
    def finds_entities(self) -> bool:
        return are_entity_tags(self.labels.tokens)

    @property
    def main_metric(self) -> str:
        return "span_f1" if self.finds_entities else "accuracy"

    def read(
        self, examples: Sequence[Example], ids: Any, probabilities: Any, top_k: int | None
    ) -> list[Answer]:
        chosen = ids.with_flat_values(probabilities[np.arange(ids.capacity), ids.values])
        answers: list[Answer] = []
        for example, row, scores in zip(examples, ids.to_list(), chosen.to_list(), strict=False):
            tags = self.labels.decode(row)
            answers.append({"prediction": tags, "probability": [*map(as_printed, scores.tolist())]})
            if self.finds_entities:
                tokens = example.tokens
                answers[-1]["spans"] = [
                    span._asdict() | {"text": self.inputs.join(tokens[span.start : span.end])}
                    for span in find_spans(tags)
                ]
        return answers

    def pairs(
        self, examples: Sequence[Example], predictions: Sequence[Any]
    ) -> list[tuple[str, str]]:
        sentences = zip(examples, predictions, strict=True)
        return [pair for x, tags in sentences for pair in zip(x.labels, tags, strict=True)]

    def tally(self, examples: Sequence[Example], predictions: Sequence[Any]) -> Tally:
        if not self.finds_entities:
            return super().tally(examples, predictions)
        true, found = (
            {(span.label, index, span) for index, tags in enumerate(x) for span in find_spans(tags)}
            for x in ([example.labels for example in examples], predictions)
        )
        return Tally.of_sets(true, found)

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        tokens, tally = super().tally(examples, predictions), self.tally(examples, predictions)
        metrics = {"accuracy": tokens.total().recall, "macro_f1": tally.macro_f1()}
        if not self.finds_entities:
            return metrics
        precision, recall, f1, _ = tally.total()
        return {"span_f1": f1, "span_precision": precision, "span_recall": recall} | metrics

    def show(self, example: Example, prediction: Any) -> str:
        runs = groupby(zip(example.tokens, prediction, strict=True), itemgetter(1))
        spans = [(self.inputs.join([token for token, _ in run]), tag) for tag, run in runs]
        return "  ".join(f"{text}/{tag}" for text, tag in spans[:40] if text.strip())
