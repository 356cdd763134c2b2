"""The BERT family against Transformers."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseq
from jaxseq.models import from_pretrained
from tests.helpers import assert_close, run_onnx
from tests.models.tiny import (
    VOCABULARY,
    assert_round_trip,
    assert_same_gradients,
    assert_same_outputs,
    batch,
    both,
    one_by_one,
    save_tiny,
    transformers,
)

IDS = batch([5, 0, 7, 1, 9], [], [3], [39, 4, 4])  # 0 and 1 are the families' padding tokens.
TYPES = batch([0, 0, 1, 1, 1], [], [0], [0, 1, 1], capacity=12)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("BertModel", {}),
        ("BertForTokenClassification", {}),
        ("DistilBertForMaskedLM", {}),
        ("DistilBertForSequenceClassification", {}),
        ("RobertaForSequenceClassification", {}),
        ("XLMRobertaForMaskedLM", {"hidden_act": "gelu_new", "tie_word_embeddings": False}),
        ("BertForMaskedLM", {"hidden_act": "relu", "tie_word_embeddings": False}),
    ],
)
def test_heads_match_and_save(architecture, options, tmp_path):
    ours, theirs = both(architecture, tmp_path / "theirs", **options)
    assert_same_outputs(ours(IDS), one_by_one(theirs, input_ids=IDS), IDS.lengths)
    assert_round_trip(ours, theirs, tmp_path / "ours")


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "RobertaForMaskedLM"])
def test_gradients_match_on_pairs(architecture, tmp_path):
    ours, theirs = both(architecture, tmp_path / "theirs", num_hidden_layers=1)
    assert_same_gradients(ours, theirs, input_ids=IDS, token_type_ids=TYPES)
    assert_round_trip(ours, theirs, tmp_path / "ours")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny("BertForMaskedLM", path := tmp_path_factory.mktemp("bert"), num_hidden_layers=1)
    return path


def test_a_new_head_goes_on_the_checkpoints_body(folder, tmp_path):
    ours = from_pretrained(folder, head="sequence_classification", labels=["no", "maybe", "yes"])
    assert_close(ours.encode(IDS).values, from_pretrained(folder, head="base")(IDS).values)
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert list(theirs.config.id2label.values()) == from_pretrained(tmp_path).labels == ours.labels
    assert_same_outputs(ours(IDS), one_by_one(theirs, input_ids=IDS), IDS.lengths)
    with pytest.raises(ValueError, match=r"lacks the weights classifier\.bias"):
        from_pretrained(folder, head="token_classification")


def test_dropout_follows_the_mode(folder):
    model = from_pretrained(folder, head="base")
    plain = model(IDS).values
    model.train()
    first, second = model(IDS).values, model(IDS).values
    assert not np.allclose(first, second) and not np.allclose(first, plain)
    assert_close(model(IDS, deterministic=True).values, plain)


@pytest.mark.parametrize(
    ("sequence", "message"),
    [([3, VOCABULARY], "holds 40"), ([-1, 3], "holds -1"), ([3] * 15, "positions for 14")],
)
def test_bad_ids_raise_or_give_nan(folder, sequence, message):
    model, ids = from_pretrained(folder, head="base"), batch(sequence, [4])
    with pytest.raises(ValueError, match=message):
        model(ids)
    bad, good = _jitted(model, ids).to_list()
    assert np.isnan(bad).all() and np.isfinite(good).all()


_jitted = jax.jit(lambda model, ids: model(ids))


def test_an_encoder_exports_to_onnx(tmp_path):
    ours, theirs = both("RobertaForSequenceClassification", tmp_path, num_hidden_layers=1)
    run = run_onnx(jaxseq.onnx.export(ours, IDS))
    other = batch([8, 9, 10, 1, 12, 13, 14], [6, 5], capacity=9)
    expected = [x.detach().numpy() for x in one_by_one(theirs, input_ids=other)]
    assert_close(run(other)[0], np.vstack(expected), 1e-4)


def test_lora_is_merged_on_saving_and_other_parts_are_refused(folder, tmp_path):
    model, rngs = from_pretrained(folder, head="base"), nnx.Rngs(1)
    plain, layer = model(IDS).values, model.encoder.layers[0]
    layer.attention.value = nnx.LoRA(
        16, 2, 16, base_module=layer.attention.value, b_initializer=nnx.initializers.ones, rngs=rngs
    )
    model.save_pretrained(tmp_path)
    adapted = model(IDS).values
    assert not np.allclose(adapted, plain, atol=1e-2)
    assert_close(from_pretrained(tmp_path)(IDS).values, adapted)
    layer.mlp = nnx.Linear(16, 16, rngs=rngs)
    with pytest.raises(TypeError, match=r"`encoder\.layers\.0\.mlp` is not what"):
        model.save_pretrained(tmp_path)
