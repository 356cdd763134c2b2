"""`from_pretrained`: from a checkpoint's files to a model of the right family."""

import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxseq.models.base import Head, PretrainedModel
from jaxseq.models.bert import Bert
from jaxseq.models.checkpoint import Checkpoint
from jaxseq.models.config import Config
from jaxseq.models.gpt2 import GPT2
from jaxseq.models.llama import Llama
from jaxseq.models.t5 import T5
from jaxseq.models.wav2vec2 import Wav2Vec2
from jaxseq.models.weights import Outline, load_weights

_FAMILIES: list[type[PretrainedModel]] = [Bert, GPT2, Llama, T5, Wav2Vec2]


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    *,
    head: Head | None = None,
    labels: int | Sequence[str] | None = None,
    rngs: nnx.Rngs | None = None,
) -> Any:
    """Loads a Transformers checkpoint as an NNX module in eval mode, for a `Ragged` of ids `[]`.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub. Only safetensors are read.
        dtype: The dtype of the weights. It defaults to float32, whatever the checkpoint's is.
        revision: On the Hub, a branch, tag or commit.
        head: In place of the checkpoint's own: `"base"` for none, or such as `"masked_lm"`.
        labels: The names or the number of the classes of a new, untrained classification `head`.
        rngs: For a new head's `params` and for `dropout`. It defaults to `nnx.Rngs(0)`.

    Raises:
        ValueError: The architecture or an option is not implemented, or a weight does not fit.
    """
    dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise ValueError(f"from_pretrained: `dtype` must be a float of 16 bits or more: {dtype}.")
    checkpoint = Checkpoint(name_or_folder, revision)
    config = checkpoint.config()
    family, head = _choose(config, head)
    config = config.replace({"architectures": [family.architectures[config["model_type"]][head]]})
    if labels is not None:
        config = _with_labels(config, head, labels)
    rngs = nnx.Rngs(0) if rngs is None else rngs

    model = nnx.eval_shape(lambda: family(config, head, dtype, nnx.Rngs(dropout=0, params=0)))
    tensors = model._from_checkpoint(
        {name.removeprefix(model._prefix): x for name, x in checkpoint.tensors().items()}
    )
    drawn = () if labels is None else model._new_head(tensors, rngs)
    load_weights(model, model._names(), tensors, drawn)
    if dtype != model.activation_dtype:
        _narrow_products(model)
    nnx.reseed(model, dropout=rngs.dropout())
    model._companions, model._outline = checkpoint.companions(), Outline.of(model)
    model.eval()
    return model


def _narrow_products(model: PretrainedModel) -> None:
    """Half precision pays only in products. Elsewhere it loses digits, and on a CPU time too."""
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.Linear):
            module.dtype, module.preferred_element_type = model.dtype, model.activation_dtype


def _choose(config: Config, head: Head | None) -> tuple[type[PretrainedModel], Head]:
    families = {kind: family for family in _FAMILIES for kind in family.architectures}
    kind, named = config.get("model_type"), (config.get("architectures") or [None])[0]
    if kind not in families:
        raise ValueError(
            f"jaxseq does not implement {named or 'this model'}, whose `model_type` is {kind!r}. "
            f"It has {', '.join(families)}."
        )
    config.require("quantization_config", None)
    config.require("pruned_heads", {})
    if any(name.startswith("AutoModel") for name in config.get("auto_map", {})):
        raise ValueError("config.json has an `auto_map`, but jaxseq runs no checkpoint's code.")
    heads = families[kind].architectures[kind]
    if head is None:
        head = next((x for x in heads if heads[x] == named), None) if named else "base"
        if head is None:
            raise ValueError(
                f"jaxseq does not implement {named}. It has {', '.join(heads.values())}. "
                'To load the model without its head, pass `head="base"`.'
            )
    elif head not in heads:
        raise ValueError(f"`head` of {kind} must be one of {', '.join(heads)}, got {head!r}.")
    return families[kind], head


def _with_labels(config: Config, head: Head, labels: Any) -> Config:
    if not head.endswith("_classification"):
        raise ValueError(f"from_pretrained: `labels` needs a classification `head`, got {head!r}.")
    is_count = isinstance(labels, int | np.integer)
    names = [f"LABEL_{n}" for n in range(labels)] if is_count else list(map(str, labels))
    if isinstance(labels, str) or not names or len(set(names)) < len(names):
        raise ValueError(f"from_pretrained: `labels` must be distinct names or a count: {labels}.")
    stale = "num_labels", "_num_labels", "problem_type"
    return Config({name: x for name, x in config.items() if name not in stale}).replace(
        {
            "id2label": {str(number): name for number, name in enumerate(names)},
            "label2id": {name: number for number, name in enumerate(names)},
        }
    )
