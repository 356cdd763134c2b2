"""Tokens that are looked up in a vocabulary, and perhaps spelt out as well."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq import Ragged, nn
from jaxseq.train.config import Config, Model
from jaxseq.train.encoders import drop_tokens
from jaxseq.train.inputs.base import Inputs
from jaxseq.train.readers import Example
from jaxseq.train.vocabulary import UNKNOWN, Vocabulary

_NORMAL = nnx.initializers.normal
_CACHED_SPELLINGS = 2**15


class WordEmbedder(nnx.Module):
    """Embeds tokens, joined by the final states of a BiLSTM over their characters if configured."""

    def __init__(self, config: Model, num_tokens: int, num_characters: int, rngs: nnx.Rngs) -> None:
        self.token_dropout_rate, width = config.token_dropout_rate, config.character_features
        self.out_features = config.embedding_features + width
        self.tokens = nnx.Embed(
            num_tokens, config.embedding_features, embedding_init=_NORMAL(0.3), rngs=rngs
        )
        if width:
            self.characters = nnx.Embed(
                num_characters, width // 2, embedding_init=_NORMAL(1.0), rngs=rngs
            )
            self.speller = nn.LSTM(width // 2, width // 2, bidirectional=True, rngs=rngs)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        # A dropped token gets id 0, which teaches the model what to make of unknown ones.
        x = drop_tokens(inputs["tokens"], self.token_dropout_rate, rngs).map(self.tokens)
        if "characters" not in inputs:
            return x
        _, state = self.speller(inputs["characters"].map(self.characters))
        return x.with_flat_values(jnp.concatenate([x.flat_values, *state.h], axis=1))


class Words(Inputs):
    @classmethod
    def fit(cls, config: Config, levels: int, examples: Sequence[Example]) -> Self:
        tokens = [token for example in examples for token in example.tokens]
        words = map(str.lower, tokens) if config.data.lowercase else tokens
        vocabularies = {
            "tokens": Vocabulary.count(words, min_count=config.data.min_count, reserved=UNKNOWN),
            "characters": Vocabulary.count("".join(tokens), min_count=2, reserved=UNKNOWN),
        }
        return cls(config, levels, vocabularies)

    @property
    def depths(self) -> dict[str, int]:
        spelled = {"characters": self.levels + 1} if self.config.model.character_features else {}
        return {"tokens": self.levels} | spelled

    def encode(self, example: Example) -> dict[str, Any]:
        lower, encode = self.config.data.lowercase, self.vocabularies["tokens"].encode
        fields: dict[str, Any] = {
            "tokens": [encode(map(str.lower, x) if lower else x) for x in example.sentences]
        }
        if self.config.model.character_features:
            fields["characters"] = [list(map(self._spell, x)) for x in example.sentences]
        return fields if self.levels == 2 else {name: field for name, (field,) in fields.items()}

    def embedder(self, rngs: nnx.Rngs) -> WordEmbedder:
        tokens, characters = self.vocabularies["tokens"], self.vocabularies["characters"]
        return WordEmbedder(self.config.model, len(tokens), len(characters), rngs)

    @functools.cached_property
    def _spell(self) -> Callable[[str], np.ndarray]:
        return functools.lru_cache(_CACHED_SPELLINGS)(self.vocabularies["characters"].encode)
