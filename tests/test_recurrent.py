"""Cells and stacks against PyTorch."""

import itertools

import numpy as np
import pytest

from tests.helpers import fill_padding, normal
from tests.oracle import assert_matches, randomise, torch

LENGTHS = [7, 5, 5, 2, 1, 1]
KINDS = {
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 2}),
    "gru": ("GRU", {}),
}

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def random_state(kind, *leading):
    h = normal(1, *leading, 2 if kind == "projected" else 4)
    return (h, normal(2, *leading, 4)) if KINDS[kind][0] == "LSTM" else h


def compare(kind, lengths, given, *, layers=1, **options):
    name, extra = KINDS[kind]
    module = randomise(getattr(torch.nn, name)(3, 4, layers, **extra, **options))
    batch_first, rnn = module.batch_first, torch.nn.utils.rnn
    x = fill_padding(normal(0, len(lengths), max(lengths), 3), lengths)

    def theirs(x, state):
        y, state = module(rnn.pack_padded_sequence(x, lengths, batch_first, False), state)
        return rnn.pad_packed_sequence(y, batch_first)[0], state

    def ours(layer, x, state):
        return layer(x, given, initial_state=state)

    state = random_state(kind, layers * (1 + module.bidirectional), len(lengths))
    # Called eagerly, all lengths of one shape share a compiled program.
    inputs = x if batch_first else x.swapaxes(0, 1), state
    assert_matches(module, theirs, ours, *inputs, jit=lambda fn: fn)


@pytest.mark.parametrize(
    ("kind", "bias", "bidirectional", "batch_first"),
    [
        pytest.param(kind, *flags, marks=[pytest.mark.exhaustive] * (len(set(flags)) > 1))
        for kind, *flags in itertools.product(KINDS, *[[True, False]] * 3)
    ],
)
def test_stacks_match_pytorch(kind, bias, bidirectional, batch_first):
    options = {"bias": bias, "bidirectional": bidirectional, "batch_first": batch_first}
    for lengths, form in itertools.product([LENGTHS, [7] * 6], [list, np.array]):
        compare(kind, lengths, form(lengths), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_deep_stacks_with_unsorted_lengths_and_with_none(kind):
    compare(kind, [2, 7, 1, 5, 1, 5], (2, 7, 1, 5, 1, 5), layers=2, bidirectional=True)
    compare(kind, [3, 3], None, batch_first=True)


@pytest.mark.parametrize("kind", ["tanh", "relu", "lstm", "gru"])
@pytest.mark.parametrize("bias", [True, False])
def test_cells_match_pytorch(kind, bias):
    name, extra = KINDS[kind]
    cell = randomise(getattr(torch.nn, name + "Cell")(3, 4, bias, **extra))
    assert_matches(
        cell, cell, lambda ours, x, state: ours(state, x)[0], normal(0, 5, 3), random_state(kind, 5)
    )
