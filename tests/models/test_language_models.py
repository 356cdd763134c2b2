"""GPT-2, Llama and T5 against Transformers: logits, gradients, saving and generating."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxseq import LengthError
from jaxseq.models import from_pretrained
from jaxseq.models.t5 import distance_buckets
from tests.helpers import as_lists
from tests.models.tiny import (
    assert_round_trip,
    assert_same_gradients,
    assert_same_outputs,
    batch,
    both,
    one_by_one,
    torch,
    transformers,
)

IDS = batch([5, 3, 7, 1, 9, 30, 12], [], [3], [39, 4, 4])
TARGET = batch([0, 8, 9], [], [0, 5, 6, 7, 8, 9], [0], capacity=12)
GPT2, LLAMA, T5 = "GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
NEAR = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 5}


def inputs(architecture):
    return {"input_ids": IDS} | ({"decoder_input_ids": TARGET} if architecture == T5 else {})


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (GPT2, {"n_layer": 1}),
        (
            LLAMA,
            {
                "num_hidden_layers": 1,
                "head_dim": 8,
                "max_position_embeddings": 64,
                "rope_parameters": LLAMA_3,
            },
        ),
        (T5, NEAR | {"num_layers": 1}),
    ],
)
def test_logits_gradients_and_saving_match(architecture, options, tmp_path):
    ours, theirs = both(architecture, tmp_path / "theirs", **options)
    assert_same_gradients(ours, theirs, **inputs(architecture))
    assert_round_trip(ours, theirs, tmp_path / "ours")


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("GPT2Model", {"scale_attn_weights": False, "n_inner": 20}),
        (LLAMA, {"tie_word_embeddings": True, "mlp_bias": True}),
        ("LlamaModel", {"num_hidden_layers": 1, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        (
            T5,
            {
                "num_decoder_layers": 3,
                "feed_forward_proj": "gated-gelu",
                "tie_word_embeddings": False,
            },
        ),
        ("T5EncoderModel", {"num_layers": 1}),
    ],
)
def test_variants_match(architecture, options, tmp_path):
    ours, theirs = both(architecture, tmp_path / "theirs", **options)
    given = inputs(architecture)
    assert_same_outputs(ours(*given.values()), one_by_one(theirs, **given), IDS.lengths)
    assert_round_trip(ours, theirs, tmp_path / "ours")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (64, 256), (32, 64), (128, 1024)])
def test_t5_buckets_distances_as_transformers_does(count, reach, causal):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket(torch.arange(-reach, reach + 1), not causal, count, reach)
    assert distance_buckets(count, reach, causal=causal).tolist() == expected.tolist()


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    options = {
        GPT2: {"n_layer": 1, "eos_token_id": [34, 36]},
        LLAMA: {"num_hidden_layers": 1},
        T5: {"num_layers": 1, "decoder_start_token_id": 0, "eos_token_id": 7},
    }
    return {x: both(x, tmp_path_factory.mktemp(x), **options[x]) for x in options}


def generated_alone(theirs, **options):
    ends, results = np.ravel(theirs.config.eos_token_id), []
    for prompt in as_lists(IDS):
        new = []
        if prompt:
            ids = torch.tensor([prompt])
            whole = theirs.generate(ids, attention_mask=ids >= 0, max_new_tokens=8, **options)
            new = whole[0, 1 if theirs.config.is_encoder_decoder else len(prompt) :].tolist()
        results.append([token for token in new if token not in ends])
    return results


@pytest.mark.parametrize("architecture", [GPT2, LLAMA, T5])
def test_greedy_text_is_that_of_transformers(pairs, architecture):
    ours, theirs = pairs[architecture]
    assert as_lists(ours.generate(IDS, 8)) == generated_alone(theirs)


def test_beam_search_under_jit_finds_the_text_of_transformers(pairs):
    ours, theirs = pairs[GPT2]
    found = nnx.jit(lambda model, ids: model.generate(ids, 8, beam_size=3))(ours, IDS)
    assert as_lists(found) == generated_alone(theirs, num_beams=3, early_stopping="never")


def test_sampling_follows_its_key_and_temperature(pairs):
    ours, theirs = pairs[GPT2]

    def draw(seed, temperature):
        key = jax.random.key(seed)
        return as_lists(ours.generate(IDS, 8, key=key, temperature=temperature, eos_id=()))

    assert draw(0, 2.0) == draw(0, 2.0) != draw(1, 2.0)
    greedy = generated_alone(theirs)
    assert [len(x) for x in greedy] != [len(x) for x in draw(0, 1e-6)] == [8, 0, 8, 8]
    assert [x[: len(y)] for x, y in zip(draw(0, 1e-6), greedy, strict=True)] == greedy


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": 19}, LengthError, "need 25 positions, but the model has 24"),
        ({"max_new_tokens": -1}, ValueError, "negative"),
        ({"top_k": 3}, ValueError, "needs a `key`"),
        ({"key": 0, "top_p": 1.5}, ValueError, "`top_p` is out of range"),
        ({"key": 0, "beam_size": 2}, ValueError, "not both"),
    ],
)
def test_generate_refuses_what_it_cannot_do(pairs, options, error, message):
    with pytest.raises(error, match=message):
        pairs[GPT2][0].generate(IDS, **{"max_new_tokens": 4} | options)


def test_a_model_without_its_head_does_not_generate(pairs, tmp_path):
    pairs[LLAMA][0].save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="without its language-model head"):
        from_pretrained(tmp_path, head="base").generate(IDS, 4)
