"""CTC against PyTorch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import Ragged
from tests.helpers import as_lists, assert_close, normal, ragged
from tests.oracle import tensor, torch


@pytest.mark.parametrize("scale", [1.0, 1e5])
def test_loss_and_gradient_match_pytorch(scale):
    logits, lengths = scale * normal(0, 7, 9, 4), [9, 3, 2, 4, 0, 0, 1]
    labels = Ragged.from_list([[1, 3, 3, 0], [1, 1], [1, 1], [], [], [3], [0, 1]])
    theirs = tensor(logits)
    args = (
        theirs.log_softmax(2).transpose(0, 1),
        tensor(labels.values),
        lengths,
        labels.lengths.tolist(),
    )
    expected = torch.nn.functional.ctc_loss(*args, blank=2, reduction="none")
    torch.nn.functional.ctc_loss(*args, blank=2, reduction="sum", zero_infinity=True).backward()
    loss, pull = jax.vjp(lambda x: jaxseq.ctc_loss(x, labels, lengths=lengths, blank_id=2), logits)
    assert np.isinf(loss).tolist() == [False, False, True, False, False, True, True]
    assert_close(loss, expected.detach())
    if scale == 1:
        assert_close(pull(jnp.ones(7)), theirs.grad)


def test_greedy_decoding_merges_repeats_and_drops_blanks():
    logits = ragged(0, [9, 0, 1, 12], 3, spare=2)
    expected = [[k for k, _ in itertools.groupby(x.argmax(1).tolist()) if k != 1] for x in logits]
    assert as_lists(jaxseq.ctc_greedy_decode(logits, blank_id=1)) == expected


def test_bad_labels_and_bounds_raise():
    logits = ragged(0, [3], 3)
    with pytest.raises(ValueError, match="differ from 0"):
        jaxseq.ctc_loss(logits, Ragged.from_list([[1, 0]]))
    with pytest.raises(ValueError, match="at most 2, got 3"):
        jaxseq.ctc_loss(logits, Ragged.from_list([[1]]), max_length=2)
