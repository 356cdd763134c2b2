"""Texts as the word pieces of a published encoder, which training then fine-tunes."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from tokenizers import Tokenizer

from jaxseq import Ragged, models, sequence_expand
from jaxseq.models.config import Config as ModelConfig
from jaxseq.train.config import Config
from jaxseq.train.encoders import mode
from jaxseq.train.errors import UserError
from jaxseq.train.inputs.base import Inputs
from jaxseq.train.readers import Example
from jaxseq.train.readers.lines import Malformed


class PieceEmbedder(nnx.Module):
    """Gives the encoder's state at each piece or, for a tagger, at the first one of each word."""

    def __init__(self, encoder: models.Bert) -> None:
        encoder.pooler = None  # It would get no gradient, and not every checkpoint has one.
        self.pretrained, self.out_features = encoder, encoder.embed.features

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        windows = inputs["tokens"]
        states = self.pretrained.encode(windows.innermost, **mode(rngs)).values
        if (starts := inputs.get("starts")) is None:
            return windows.with_flat_values(states)
        first_pieces = jnp.take(windows.innermost.offsets, windows.offsets[:-1], mode="clip")
        rows = starts + sequence_expand(first_pieces, starts)
        return rows.with_flat_values(jnp.take(states, rows.values, axis=0, mode="clip"))


class _Split(NamedTuple):
    """A text's pieces, and the special ones that go around it, such as `[CLS]` and `[SEP]`."""

    before: list[int]
    pieces: list[int]
    after: list[int]
    ends: list[int]  # Where each of `pieces` ends in the text.


class Pieces(Inputs):
    """An example is one window of pieces. Only a tagger's text that was cut has several."""

    asset_names = "pretrained", "tokenizer"
    pooling = "mean"

    @classmethod
    def fit(cls, config: Config, levels: int, examples: Sequence[Example]) -> Self:
        where = f"`model.pretrained`, {config.model.pretrained}"
        try:
            encoder = models.from_pretrained(config.model.pretrained or "", head="base")
            if not isinstance(encoder, models.Bert):
                raise ValueError(f"fine-tuning takes {', '.join(models.Bert.architectures)}.")
            tokenizer = json.loads(encoder.tokenizer.to_str())
        except Exception as error:  # The hub's client and the tokenizer raise many kinds.
            raise UserError(f"{where}: {' '.join(str(error).split())}") from None
        if encoder.tokenizer.get_vocab_size() > encoder.config["vocab_size"]:
            raise UserError(f"{where}: its tokenizer has more pieces than it has embeddings.")
        pretrained = {"config": dict(encoder.config), "max_length": encoder.max_length}
        inputs = cls(config, levels, assets={"pretrained": pretrained, "tokenizer": tokenizer})
        inputs.start = PieceEmbedder(encoder)
        return inputs

    @property
    def depths(self) -> dict[str, int]:
        return {"tokens": 2} | ({"starts": 1} if self.config.task == "tagging" else {})

    def check(self, example: Example) -> None:
        if self.config.model.truncate:
            return
        before, pieces, after, _ = self._split(example.tokens)
        if (length := len(before + pieces + after)) > self._max_length:
            raise Malformed(
                example.line,
                f"the text is too long: it has {length:,} pieces, and the model reads "
                f"{self._max_length:,}; to cut such texts, train with `model.truncate`",
            )

    def encode(self, example: Example) -> dict[str, Any]:
        before, pieces, after, ends = self._split(words := example.tokens)
        specials = len(before) + len(after)
        room = self._max_length - specials
        kept = len(pieces) if self.config.task == "tagging" else 1
        windows = [
            np.array(before + pieces[start : start + room] + after, np.int32)
            for start in range(0, max(kept, 1), room)
        ]
        if self.config.task != "tagging":
            return {"tokens": windows}
        # A word takes the first piece that ends past its start. One that the tokenizer drops,
        # such as a lone soft hyphen, thus gets a neighbour's, and the other tags stay aligned.
        gap = len(self.join(["", ""]))
        word_starts = np.cumsum([0, *(len(word) + gap for word in words)])[:-1]
        firsts = np.searchsorted(ends, word_starts, "right").clip(max=max(len(pieces) - 1, 0))
        starts = firsts + firsts // room * specials + len(before)
        return {"tokens": windows, "starts": starts.astype(np.int32)}

    def embedder(self, rngs: nnx.Rngs) -> PieceEmbedder:
        config = ModelConfig(self.assets["pretrained"]["config"])
        return PieceEmbedder(models.Bert(config, "base", jnp.float32, rngs))

    def _split(self, words: Sequence[str]) -> _Split:
        encoding = self._tokenizer.encode(self.join(words))
        ids, inside = encoding.ids, [i for i, x in enumerate(encoding.sequence_ids) if x == 0]
        start, stop = (inside[0], inside[-1] + 1) if inside else (0, 0)
        ends = [end for _, end in encoding.offsets[start:stop]]
        return _Split(ids[:start], ids[start:stop], ids[stop:], ends)

    @property
    def _max_length(self) -> int:
        return self.assets["pretrained"]["max_length"]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps(self.assets["tokenizer"]))
