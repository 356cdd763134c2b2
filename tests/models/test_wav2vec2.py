"""wav2vec2 against Transformers."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseq
from jaxseq import Ragged
from jaxseq.models import from_pretrained
from jaxseq.models.weights import read_weights
from tests.helpers import as_lists, assert_close, ragged, score
from tests.models.tiny import (
    assert_round_trip,
    assert_same_outputs,
    both,
    save_tiny,
    torch,
    transformers,
)
from tests.test_onnx import check

WAVEFORMS = ragged(0, [150, 0, 61, 7], spare=9)  # The last is too short for a frame.
HAS_FRAMES = [True, False, True, False]
STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def each_alone(theirs):
    kept = (x for x, wanted in zip(WAVEFORMS.to_list(), HAS_FRAMES, strict=True) if wanted)
    return [theirs(torch.tensor(x[None]))[0][0] for x in kept]


def test_outputs_and_gradients_match_with_a_group_norm(tmp_path):
    ours, theirs = both("Wav2Vec2ForCTC", tmp_path / "theirs")
    assert_round_trip(ours, theirs, tmp_path / "ours")
    expected = each_alone(theirs)
    sum(y.sin().sum() for y in expected).backward()

    def loss(model, waveforms):
        return score(logits := model(waveforms)), logits

    gradients, logits = nnx.jit(nnx.grad(loss, has_aux=True))(ours, WAVEFORMS)
    assert_same_outputs(logits, expected, HAS_FRAMES)
    assert (logits.lengths > 0).tolist() == HAS_FRAMES
    nnx.update(ours, jax.device_get(gradients))
    named = ours._to_checkpoint(read_weights(ours, ours._names(), ours._outline))
    for name, weight in theirs.named_parameters():
        if weight.grad is not None:
            assert_close(named[name], weight.grad, 1e-4)


def test_outputs_match_with_layer_norms_and_export(tmp_path):
    ours, theirs = both("Wav2Vec2Model", tmp_path, num_conv_pos_embeddings=5, **STABLE)
    assert_same_outputs(ours(WAVEFORMS), each_alone(theirs), HAS_FRAMES)
    check(ours, [ragged(0, [40, 90, 50])], [WAVEFORMS], tolerance=1e-4)


def test_waveforms_and_texts_are_prepared_as_transformers_prepares_them(tmp_path):
    save_tiny("Wav2Vec2ForCTC", tmp_path, vocab_size=6)
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<unk>", "|", "A", "L", "'"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    ours = from_pretrained(tmp_path)
    theirs = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    texts = ["ALL LA'A", "", "A?"]
    assert as_lists(ours.tokenize(texts)) == theirs(texts)["input_ids"]
    assert ours.detokenize(ours.tokenize(texts)) == [*texts[:2], "A<unk>"]

    raw = 5 * WAVEFORMS[::2] + 3
    scaled = transformers.Wav2Vec2FeatureExtractor()(raw.to_list(), sampling_rate=16000)
    assert_close(ours.normalize(raw).to_list(), scaled["input_values"])
    best = ours(ours.normalize(raw)).map(lambda logits: logits.argmax(1))
    assert ours.transcribe(raw) == [theirs.decode(ids) for ids in as_lists(best)]
    assert jaxseq.ctc_loss(ours(raw), ours.tokenize(["AL", "A"])).min() > 0
    with pytest.raises(TypeError, match="must be float samples"):
        ours(Ragged(np.zeros(400, np.int16), [400]))
