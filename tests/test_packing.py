"""`PackedSequence` against PyTorch's."""

import jax
import numpy as np
import pytest

import jaxseq
from tests.helpers import assert_close, fill_padding, normal
from tests.oracle import torch

rnn = torch.nn.utils.rnn


@pytest.mark.parametrize("lengths", [[7, 5, 5, 2, 1, 1], [2, 7, 1, 5, 1, 5], [3]])
@pytest.mark.parametrize("batch_first", [True, False])
def test_packing_equals_pytorch(lengths, batch_first):
    x = normal(0, len(lengths), 8, 2)
    sequences = [row[:n] for row, n in zip(x, lengths, strict=True)]
    x = x if batch_first else x.swapaxes(0, 1)
    theirs = rnn.pack_padded_sequence(torch.tensor(x), lengths, batch_first, enforce_sorted=False)
    padded = rnn.pad_packed_sequence(theirs, batch_first, padding_value=9)
    for ours in (
        jaxseq.pack_padded_sequence(x, lengths, batch_first=batch_first),
        jaxseq.pack_sequence(sequences),
    ):
        assert_close(ours, tuple(theirs), 0)
        assert_close(
            jaxseq.pad_packed_sequence(ours, batch_first=batch_first, padding_value=9), padded, 0
        )
        assert_close(jaxseq.unpack_sequence(ours), sequences, 0)
    assert_close(
        jaxseq.pad_sequence(sequences, batch_first=batch_first, padding_value=9), padded[0], 0
    )


@pytest.mark.parametrize("lengths", [[0, 3, 1], [0, 0, 0]])
def test_traced_and_empty_lengths_round_trip(lengths):
    x = normal(0, 3, 4, 2)

    def pack(lengths):
        return jaxseq.pack_padded_sequence(fill_padding(x, given), lengths, batch_first=True)

    given = np.array(lengths)
    traced, concrete = jax.jit(pack)(given), pack(given)
    assert (traced.data.shape, traced.batch_sizes.shape) == ((12, 2), (4,))
    assert_close(traced.data[: sum(lengths)], concrete.data, 0)
    for packed in (traced, concrete):
        restored = jaxseq.pad_packed_sequence(packed, batch_first=True, total_length=4)
        assert_close(restored, (fill_padding(x, lengths, 0), given), 0)
        assert jaxseq.pad_packed_sequence(packed, batch_first=True)[0].shape[1] == max(lengths)


def test_sorted_sequences_need_no_indices_and_padding_may_be_on_the_left():
    sequences = [normal(0, 3, 2), normal(1, 1, 2)]
    tensors = list(map(torch.tensor, sequences))
    theirs = rnn.pack_sequence(tensors)
    ours = jaxseq.PackedSequence(theirs.data.numpy(), theirs.batch_sizes.numpy())
    pad = jax.jit(lambda packed: jaxseq.pad_packed_sequence(packed, batch_first=False))
    assert_close(pad(ours), rnn.pad_packed_sequence(theirs), 0)
    options = {"batch_first": False, "padding_value": 9, "padding_side": "left"}
    assert_close(jaxseq.pad_sequence(sequences, **options), rnn.pad_sequence(tensors, **options), 0)


def test_what_does_not_fit_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 4, got 5"):
        jaxseq.pack_padded_sequence(normal(0, 2, 4), [5, 1], batch_first=True)
    packed = jaxseq.pack_padded_sequence(normal(0, 2, 4), [3, 1], batch_first=True)
    with pytest.raises(ValueError, match="must fall"):
        jaxseq.pad_packed_sequence(
            packed._replace(batch_sizes=np.array([1, 2, 1])), batch_first=True
        )
    with pytest.raises(TypeError, match="batch_first"):
        jaxseq.pad_packed_sequence(packed)
