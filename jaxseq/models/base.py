"""What every family of published models has: its config, its tokenizer, loading and saving."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from jaxseq import Ragged
from jaxseq.models.checkpoint import Companions, Tensors, write_checkpoint
from jaxseq.models.config import Config
from jaxseq.models.tokenizer import load_tokenizer, tokenize
from jaxseq.models.weights import Outline, read_weights

type Head = Literal[
    "base",
    "masked_lm",
    "causal_lm",
    "seq2seq_lm",
    "sequence_classification",
    "token_classification",
    "ctc",
]

_shared_tokenizer = functools.lru_cache(maxsize=8)(load_tokenizer)


class PretrainedModel(nnx.Module):
    """A model from `from_pretrained`. Its calls take a `Ragged`, such as of token ids `[]`.

    Attributes:
        config: The settings in `config.json`, as a mapping.
        head: What a call gives: `"base"` for hidden states, or such as `"masked_lm"`.
        dtype: The dtype of the weights, and of what goes into a product with them.
        activation_dtype: The dtype of everything else, which is at least float32.
        max_length: The most tokens that a sequence may have, or `None` if there is no limit.
    """

    # A family is a subclass that builds its sub-modules from `config`, sets `architectures`,
    # defines `_names`, and is listed in `loading.py`.
    architectures: ClassVar[Mapping[str, Mapping[Head, str]]]
    """For each `model_type`, the name in Transformers of the model with each head."""

    max_length: int | None = None
    _companions: Companions
    _outline: Outline

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config, self.head, self.dtype = config, head, jnp.dtype(dtype)
        self.activation_dtype = jnp.promote_types(dtype, jnp.float32)

    @property
    def labels(self) -> list[str]:
        """The name of each class of a classification head."""
        names = self.config.get("id2label")
        if names is None:
            return [f"LABEL_{number}" for number in range(self.config.get("num_labels", 2))]
        return [names[number] for number in sorted(names, key=int)]

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's `tokenizers.Tokenizer`, which neither pads nor truncates.

        Models from the same files share it, so change the settings only of a copy.
        """
        return _shared_tokenizer(self._companions, self.config["model_type"])

    def tokenize(self, texts: Sequence[str]) -> Ragged:
        """Returns each text's ids `[]`, with the special tokens that the model expects."""
        return tokenize(self.tokenizer, texts)

    def detokenize(self, ids: Ragged) -> list[str]:
        """Returns the text of each sequence of ids `[]`, without special tokens."""
        return self.tokenizer.decode_batch([x.tolist() for x in ids.to_list()])

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `from_pretrained` and Transformers load, tokenizer included.

        An `nnx.LoRA` around a projection is merged into it. Any other swapped part is refused.
        """
        tensors = self._to_checkpoint(read_weights(self, self._names(), self._outline))
        config = Config({name: x for name, x in self.config.items() if name != "torch_dtype"})
        config = config.replace({"dtype": self.dtype.name})
        files = dict(self._companions.files)
        if files.keys() & {"vocab.txt", "merges.txt"} and "tokenizer.json" not in files:
            # Loaders prefer this file, so one left by another model must not stay in the folder.
            files["tokenizer.json"] = self.tokenizer.to_str().encode()
        write_checkpoint(Path(folder), config, Companions(files), tensors)

    @property
    def _prefix(self) -> str:
        """What Transformers puts before the names of the weights below a head, such as `bert.`."""
        return ""

    def _names(self) -> Mapping[str, str]:
        """The checkpoint's name, without `_prefix`, for each sub-module. See `weights.py`."""
        raise NotImplementedError

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        """Renames or splits tensors to fit `_names`, and drops needless sub-modules."""
        return tensors

    def _to_checkpoint(self, tensors: Tensors) -> Tensors:
        """Undoes `_from_checkpoint`, and puts `_prefix` where it belongs."""
        return tensors

    def _new_head(self, tensors: Tensors, rngs: nnx.Rngs) -> Sequence[str]:
        """Draws the weights of a head for new labels, and returns the sub-modules that it drew."""
        raise NotImplementedError

    def _prefixed(self, tensors: Tensors, *heads: str) -> Tensors:
        """Adds `_prefix` to all names but those that start with one of `heads`."""
        prefix = "" if self.head == "base" else self._prefix
        return {name if name.startswith(heads) else prefix + name: x for name, x in tensors.items()}
