"""Tiny random models from Transformers, which is the oracle. Importing this needs it installed."""

import os

import jax
import numpy as np
import pytest
from flax import nnx

from jaxseq import Ragged
from jaxseq.models import from_pretrained
from jaxseq.models.weights import read_weights
from tests.helpers import assert_close, score
from tests.oracle import torch

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

VOCABULARY = 40
_BERT = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 14,
}
_SIZES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": {"dim": 16, "n_heads": 2, "n_layers": 2, "hidden_dim": 24},
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 24, "bos_token_id": 1},
    "llama": _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "wav2vec2": {
        **_BERT,
        "num_hidden_layers": 1,
        "conv_dim": [6, 8],
        "conv_kernel": [10, 3],
        "conv_stride": [5, 2],
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3},
}


def save_tiny(architecture, folder, **options):
    """Saves a model with every weight random, and returns it."""
    kind = getattr(transformers, architecture)
    sizes = _SIZES[kind.config_class.model_type] | {"vocab_size": VOCABULARY, "eos_token_id": 2}
    model = kind(kind.config_class(**sizes | options)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator) + is_scale
        if weight.shape == (VOCABULARY,):  # An untied head has an unused copy of its bias.
            weight.data = torch.linspace(-1, 1, VOCABULARY)
    model.save_pretrained(folder)
    return model


def both(architecture, folder, **options):
    theirs = save_tiny(architecture, folder, **options)
    return from_pretrained(folder), theirs


def batch(*sequences, capacity=16):
    """Spare rows hold an id that no vocabulary has."""
    values = np.full(capacity, 10_000, np.int32)
    tokens = [token for sequence in sequences for token in sequence]
    values[: len(tokens)] = tokens
    return Ragged(values, [len(x) for x in sequences], capacity=capacity)


def one_by_one(theirs, **batches):
    """The first output of `theirs` for each sequence that is not empty."""
    rows = zip(*(x.to_list() for x in batches.values()), strict=True)
    tensors = ([torch.tensor(x[None].astype(np.int64)) for x in row] for row in rows if len(row[0]))
    return [theirs(**dict(zip(batches, row, strict=True)))[0][0] for row in tensors]


def assert_same_outputs(actual, expected, lengths):
    rows = actual.to_list() if isinstance(actual, Ragged) else list(actual)
    kept = [row for row, length in zip(rows, lengths, strict=True) if length]
    assert_close(kept, [x.detach() for x in expected], 1e-4)


def assert_same_gradients(ours, theirs, **batches):
    """Compares outputs, and the gradient of every weight under its name in Transformers."""
    expected = one_by_one(theirs, **batches)
    sum(y.sin().sum() for y in expected).backward()

    def loss(model, inputs):
        return score(outputs := model(*inputs)), outputs

    inputs = list(batches.values())
    gradients, outputs = nnx.jit(nnx.grad(loss, has_aux=True))(ours, inputs)
    assert_same_outputs(outputs, expected, inputs[0].lengths)
    holder = nnx.clone(ours)
    nnx.update(holder, jax.device_get(gradients))
    named = holder._to_checkpoint(read_weights(holder, holder._names(), holder._outline))
    for name, weight in theirs.named_parameters():
        if weight.grad is not None:
            assert_close(named[name], weight.grad, 1e-4)


def assert_round_trip(ours, theirs, folder):
    """What we save, Transformers loads with no weight missing, left over or changed."""
    ours.save_pretrained(folder)
    loaded, report = type(theirs).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)
