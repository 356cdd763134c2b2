"""CTC against PyTorch, and against the enumeration of all paths."""

import collections
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import Ragged, ctc_align, ctc_beam_search
from tests.helpers import as_lists, assert_close, normal, ragged
from tests.oracle import tensor, torch


@pytest.mark.parametrize("scale", [1.0, 1e5])
def test_loss_and_gradient_match_pytorch(scale):
    logits, lengths = scale * normal(0, 7, 9, 4), [9, 3, 2, 4, 0, 0, 1]
    labels = Ragged.from_list([[1, 3, 3, 0], [1, 1], [1, 1], [], [], [3], [0, 1]])
    theirs = tensor(logits.astype(float))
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


def test_thousands_of_frames_keep_their_precision_with_narrow_labels():
    logits = ragged(0, [4500, 700], 300)
    labels = Ragged(np.random.default_rng(0).integers(1, 256, 150, np.uint8), [100, 50])
    theirs = tensor(np.asarray(logits.to_padded(4500), float))
    args = theirs.log_softmax(2).transpose(0, 1), torch.tensor(labels.values.astype(int))
    expected = torch.nn.functional.ctc_loss(*args, [4500, 700], [100, 50], reduction="sum")
    expected.backward()
    run = jax.value_and_grad(lambda x: jaxseq.ctc_loss(logits.with_flat_values(x), labels).sum())
    loss, gradient = jax.jit(run)(logits.values)
    assert_close(loss, expected.detach(), 1e-6)
    assert_close(gradient, np.concatenate([theirs.grad[0], theirs.grad[1, :700]]), 3e-5)


def test_memory_follows_the_tokens_without_bounds():
    x, y = Ragged(np.ones((64_000, 8), "f"), [200] * 320), Ragged(np.ones(9600, int), [30] * 320)
    gradient = jax.grad(lambda v, x, y: jaxseq.ctc_loss(x.with_flat_values(v), y).sum())
    used = jax.jit(gradient).lower(x.values, x, y).compile().memory_analysis().temp_size_in_bytes
    assert used < 50e6  # A float for each frame and label of the batch would take 2.5 GB.


def collapse(path, blank):
    return tuple(k for k, _ in itertools.groupby(path) if k != blank)


def all_paths(logits, blank):
    """For each label sequence, the log-probability of every path that gives it."""
    log_probs, found = tensor(logits).log_softmax(1).detach().numpy(), collections.defaultdict(list)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        found[collapse(path, blank)].append((log_probs[range(len(path)), path].sum(), list(path)))
    return found


def in_form(form, x):
    """Returns the batch, and its lengths if it does not hold them."""
    padded = x.to_padded(5)
    packed = jaxseq.pack_padded_sequence(padded, x.lengths, batch_first=True)
    return {"ragged": (x, None), "packed": (packed, None)}.get(
        form, (padded.swapaxes(0, 1), x.lengths)
    )


FORMS = pytest.mark.parametrize("form", ["ragged", "packed", "time_major"])
LOGITS = ragged(3, [5, 0, 2, 4, 0], 3, spare=2)


@FORMS
def test_alignments_are_the_best_paths(form):
    labels = Ragged.from_list([[2, 2, 0], [], [0, 0], [0, 2], [2]])
    (x, lengths), (y, label_lengths) = in_form(form, LOGITS), in_form(form, labels)
    options = {"lengths": lengths, "label_lengths": label_lengths, "batch_first": False}
    found, scores = ctc_align(x, y, blank_id=1, **options)
    if form == "packed":
        found, lengths = jaxseq.pad_packed_sequence(found, batch_first=False)
    found = found if form == "ragged" else Ragged.from_padded(found.T, lengths)
    best = [
        max(all_paths(x, 1)[tuple(y)], default=(-np.inf, [-1] * len(x)))
        for x, y in zip(LOGITS, as_lists(labels), strict=True)
    ]
    assert as_lists(found) == [path for _, path in best]
    assert_close(scores, np.array([score for score, _ in best]))


def test_a_long_alignment_finds_a_planted_path():
    rng = np.random.default_rng(0)
    path = np.repeat(rng.integers(0, 4, 350), 200)  # So long that both kinds of checkpoint skip.
    logits = 2 * np.eye(4, dtype="f")[path] + rng.uniform(size=(len(path), 4)).astype("f")
    found, _ = ctc_align(logits[None], np.array([collapse(path, 0)]))
    assert found[0].tolist() == path.tolist()


@FORMS
def test_a_wide_beam_is_exhaustive(form):
    x, lengths = in_form(form, LOGITS)
    found, scores = ctc_beam_search(x, lengths, beam_size=27, blank_id=1, batch_first=False)
    for logits, ours, our_scores in zip(LOGITS, as_lists(found), scores, strict=True):
        totals = [
            (np.logaddexp.reduce([score for score, _ in paths]), list(labels))
            for labels, paths in all_paths(logits, 1).items()
        ]
        totals = sorted(totals, reverse=True) + [(-np.inf, [])] * (27 - len(totals))
        assert ours == [labels for _, labels in totals]
        assert_close(our_scores, np.array([score for score, _ in totals]))


def prefix_search(logits, beam_size):
    """Keeps a probability for each prefix and last class, and knows no shortcut."""
    beam = {((), 0): 1.0}
    for probabilities in tensor(logits).softmax(1).tolist():
        grown, totals = collections.Counter(), collections.Counter()
        for ((prefix, last), before), k in itertools.product(beam.items(), range(logits.shape[1])):
            longer = prefix if k in (0, last) else (*prefix, k)
            grown[longer, k] += before * probabilities[k]
            totals[longer] += before * probabilities[k]
        best = dict(totals.most_common(beam_size))
        beam = {key: p for key, p in grown.items() if key[0] in best}
    return list(map(list, best)), np.log(list(best.values()))


@pytest.mark.parametrize("classes", [3, 9])
def test_a_narrow_beam_matches_a_plain_prefix_search(classes):
    logits = ragged(0, range(10, 70, 2), classes)
    found, scores = ctc_beam_search(logits, beam_size=4)
    expected, expected_scores = zip(*(prefix_search(x, 4) for x in logits), strict=True)
    assert as_lists(found) == list(expected)
    assert_close(scores, np.array(expected_scores))


def test_logits_that_are_not_finite():
    logits, labels = np.zeros((4, 2, 3), "f"), np.full((4, 1), 2)
    logits[0, :, 2], logits[1, 0], logits[2, 1, 1], logits[3, :, 0] = (
        np.inf,
        -np.inf,
        np.nan,
        -np.inf,
    )
    expected = [0, -np.inf, np.nan, np.log(0.25)]
    loss, pull = jax.vjp(partial(jaxseq.ctc_loss, labels=labels), logits)
    np.testing.assert_allclose(-loss, expected, atol=1e-6)
    assert np.isnan(pull(jnp.ones(4))[0]).any((1, 2)).tolist() == [False, False, True, False]
    alignment, scores = ctc_align(logits, labels)
    assert alignment.tolist() == [[2, 2], [-1, -1], [-1, -1], [2, 2]]
    np.testing.assert_allclose(scores, expected, atol=1e-6)

    search = partial(ctc_beam_search, beam_size=1)
    found, scores = jax.jit(search)(logits)
    unknown = [-(2**31)] * 2
    assert as_lists(found.values)[:3] == [[2], [], unknown]
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-6)
    assert as_lists(jax.jit(jaxseq.ctc_greedy_decode)(logits)) == [[2], unknown, unknown, [1]]
    for decode in (search, jaxseq.ctc_greedy_decode):
        with pytest.raises(ValueError, match="NaN"):
            decode(logits)


def test_one_nan_among_many_logits_is_found():
    """At this size XLA hands reductions to a library whose minimum and maximum drop NaN."""
    logits, labels = normal(0, 2, 1000, 64), np.ones((2, 3), int)
    logits[0, 500, 7] = np.nan
    assert np.isnan(jaxseq.ctc_loss(logits, labels)).tolist() == [True, False]
    with pytest.raises(ValueError, match="NaN"):
        jaxseq.ctc_greedy_decode(logits)
