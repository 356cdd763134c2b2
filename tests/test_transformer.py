"""Attention and Transformer modules against PyTorch."""

import numpy as np
import pytest

from tests.helpers import live_mask, normal
from tests.oracle import assert_matches, randomise, torch

TARGET, SOURCE = np.array([5, 1, 3]), np.array([2, 7, 4])
X, MEMORY = normal(0, 3, 5, 8), normal(1, 3, 7, 8)
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)

OPTIONS = [
    {"batch_first": True},
    {"batch_first": False, "norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    {"batch_first": True, "bias": False, "activation": torch.nn.GELU("tanh")},
]

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def padding(lengths):
    return torch.tensor(~live_mask(lengths, max(lengths)))


def laid_out(x, options):
    return x if options["batch_first"] else x.swapaxes(0, 1)


def cleared(y, options):
    return y * laid_out(~padding(TARGET)[..., None], options)


@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"batch_first": False, "kdim": 3, "vdim": 6, "bias": False}]
)
def test_attention_and_its_weights(options):
    module = randomise(torch.nn.MultiheadAttention(8, 2, **options))
    inputs = X, MEMORY[..., : module.kdim], -MEMORY[..., : module.vdim]

    def theirs(*inputs):
        y, weights = module(*inputs, padding(SOURCE), average_attn_weights=False)
        return cleared(y, options), weights * ~padding(TARGET)[:, None, :, None]

    def ours(layer, query, key, value):
        lengths = {"lengths": TARGET, "key_lengths": SOURCE}
        return layer(query, key, value, **lengths), layer.attention_weights(query, key, **lengths)

    assert_matches(module, theirs, ours, *(laid_out(x, options) for x in inputs))


def test_key_lengths_work_alone_with_a_mask_and_a_bias():
    module = randomise(torch.nn.MultiheadAttention(8, 2, batch_first=True))
    mask = (normal(2, 3, 1, 5, 7) > 0) | (np.arange(7) == 0)

    def theirs(x, memory, bias):
        seen = torch.tensor(mask) & ~padding(SOURCE)[:, None, None]
        return module(
            x, memory, memory, attn_mask=torch.where(seen, bias, -torch.inf).flatten(0, 1)
        )[0]

    def ours(layer, x, memory, bias):
        return layer(x, memory, key_lengths=SOURCE, mask=mask, bias=bias)

    assert_matches(module, theirs, ours, X, MEMORY, normal(3, 1, 2, 5, 7))


@pytest.mark.parametrize(("options", "depth"), list(zip(OPTIONS, [0, 3, 2], strict=True)))
def test_encoders(options, depth):
    module = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, **options)
    norm = torch.nn.LayerNorm(8, 0.1) if depth == 3 else None
    module = randomise(torch.nn.TransformerEncoder(module, depth, norm) if depth else module)
    assert_matches(
        module,
        lambda x: cleared(module(x, src_key_padding_mask=padding(TARGET)), options),
        lambda layer, x: layer(x, TARGET),
        laid_out(X, options),
    )


@pytest.mark.parametrize(("options", "depth"), list(zip(OPTIONS, [3, 0, 1], strict=True)))
def test_decoders(options, depth):
    module = torch.nn.TransformerDecoderLayer(8, 2, 12, 0.0, **options)
    module = randomise(torch.nn.TransformerDecoder(module, depth) if depth else module)
    assert_matches(
        module,
        lambda x, memory: cleared(
            module(x, memory, FUTURE, memory_key_padding_mask=padding(SOURCE)), options
        ),
        lambda layer, x, memory: layer(
            x, memory, lengths=TARGET, memory_lengths=SOURCE, is_causal=True
        ),
        laid_out(X, options),
        laid_out(MEMORY, options),
    )


@pytest.mark.parametrize("options", OPTIONS[:2])
def test_transformer(options):
    module = randomise(torch.nn.Transformer(8, 2, 2, 1, 12, 0.0, **options))
    masks = {"src_key_padding_mask": padding(SOURCE), "memory_key_padding_mask": padding(SOURCE)}
    assert_matches(
        module,
        lambda src, tgt: cleared(module(src, tgt, tgt_mask=FUTURE, **masks), options),
        lambda model, src, tgt: model(
            src, tgt, src_lengths=SOURCE, tgt_lengths=TARGET, is_causal=True
        ),
        laid_out(MEMORY, options),
        laid_out(X, options),
    )
