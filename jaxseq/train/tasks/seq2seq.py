"""A sequence of labels for each sequence of tokens."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq import Ragged, beam_search, nn, sinusoidal_encoding
from jaxseq.train.encoders import Encoder, mode, transformer_options, with_positions
from jaxseq.train.errors import UserError
from jaxseq.train.readers import Example
from jaxseq.train.tasks.base import Answer, Task, as_printed, cross_entropy

EDGE = 0
"""The label that starts and ends every target."""


class Translator(nnx.Module):
    """The configured encoder, and a Transformer decoder."""

    def __init__(self, task: Task, rngs: nnx.Rngs) -> None:
        config, self.smoothing = task.config.model, task.config.train.label_smoothing
        self.beam_size, self.max_length = config.beam_size, config.max_output_length
        self.embedder = task.inputs.embedder(rngs)
        self.encoder = Encoder(config, self.embedder.out_features, config.num_layers, rngs)
        self.labels = nnx.Embed(
            len(task.labels),
            config.features,
            embedding_init=nnx.initializers.normal(1.0),
            rngs=rngs,
        )
        self.decoder = nn.TransformerDecoder(
            **transformer_options(config), num_layers=config.decoder_layers, rngs=rngs
        )
        self.head = nnx.Linear(config.features, len(task.labels), rngs=rngs)

    def encode(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        return self.encoder(self.embedder(inputs, rngs), rngs)

    def loss(self, data: dict[str, Ragged], mask: jax.Array, rngs: nnx.Rngs) -> Any:
        labels = data["labels"]
        # Each target ends with EDGE, so a shift by one row also starts the next with it.
        previous = labels.with_flat_values(jnp.roll(labels.values, 1))
        y = self.decoder(
            with_positions(previous.map(self.labels)), self.encode(data, rngs), **mode(rngs)
        )
        return cross_entropy(self.head(y.values), labels.values, labels.mask, self.smoothing)

    def predict(self, inputs: dict[str, Ragged]) -> tuple[Ragged, jax.Array]:
        cache = self.decoder.init_cache(self.encode(inputs, None), self.max_length)
        start = jnp.full(cache.lengths.shape, EDGE, jnp.int32)
        # A beam of one is greedy decoding, with a score.
        hypotheses, scores = beam_search(
            self._step,
            cache,
            start,
            beam_size=self.beam_size,
            max_length=self.max_length,
            eos_id=EDGE,
        )
        best = hypotheses.values.take(jnp.arange(start.shape[0]) * self.beam_size)
        return best, jnp.exp(scores[:, 0])

    def _step(self, cache: Any, labels: jax.Array) -> tuple[Any, jax.Array]:
        x = self.labels(labels)
        x += sinusoidal_encoding(cache.lengths, x.shape[1])
        cache, y = self.decoder.step(cache, x[:, None])
        return cache, self.head(y[:, 0])


class Seq2Seq(Task):
    reserved_label = "<edge of target>"
    higher_is_better = False

    def build(self, rngs: nnx.Rngs) -> Translator:
        return Translator(self, rngs)

    @property
    def main_metric(self) -> str:
        return "word_error_rate"

    def read(
        self, examples: Sequence[Example], ids: Any, probabilities: Any, top_k: int | None
    ) -> list[Answer]:
        return [
            {
                "prediction": self.labels.decode(row),
                "cut_short": len(row) == self.config.model.max_output_length,
                "probability": as_printed(probability),
            }
            for row, probability in zip(ids.to_list()[: len(examples)], probabilities, strict=False)
        ]

    def targets(self, example: Example) -> dict[str, Any]:
        if len(example.labels) >= (limit := self.config.model.max_output_length):
            raise UserError(
                f"{self.config.data.train}, line {example.line}: a target of {len(example.labels)} "
                f"tokens needs a `model.max_output_length` above {limit}."
            )
        return {"labels": np.append(self.labels.encode(example.labels), np.int32(EDGE))}

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        """Examples with the same text count once, against the closest of their targets."""
        answers = defaultdict(list)
        for example, labels in zip(examples, predictions, strict=True):
            edits = _edit_distance(labels, example.labels)
            answers[tuple(example.tokens)].append((edits, len(example.labels)))
        edits, lengths = zip(*map(min, answers.values()), strict=True)
        return {
            "word_error_rate": sum(map(bool, edits)) / len(edits),
            "token_error_rate": sum(edits) / max(sum(lengths), 1),
        }


def _edit_distance(first: Sequence[str], second: Sequence[str]) -> Any:
    if first == second:
        return 0
    costs = list(range(len(second) + 1))
    for done, ours in enumerate(first, 1):
        above, costs = costs, [done]
        for index, theirs in enumerate(second):
            costs.append(min(above[index] + (ours != theirs), above[index + 1] + 1, costs[-1] + 1))
    return costs[-1]
