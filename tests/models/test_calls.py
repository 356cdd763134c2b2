"""How models are called. The checkpoint is written by hand, so these run without PyTorch."""

import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from jaxseq import Ragged
from jaxseq.models import from_pretrained
from tests.helpers import as_lists, assert_close, normal

IDS = Ragged.from_list([[5, 3, 7, 1], [], [9]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    shapes = {"embed_tokens": (20, 8), "lm_head": (20, 8), "norm": (8,)}
    for layer in "layers.0", "layers.1":
        shapes |= {f"{layer}.{x}_layernorm": (8,) for x in ["input", "post_attention"]}
        shapes |= {f"{layer}.self_attn.{x}_proj": (8, 8) for x in "qkvo"}
        shapes |= {f"{layer}.mlp.{x}_proj": (8, 8) for x in ["gate", "up", "down"]}
    tensors = {f"{x}.weight": normal(seed, *shapes[x]) / 2 for seed, x in enumerate(shapes)}
    safetensors.numpy.save_file(tensors, path / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 20}
    config |= {"hidden_size": 8, "intermediate_size": 8, "attention_dropout": 0.5}
    config |= {"num_attention_heads": 2, "num_hidden_layers": 2}
    (path / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.quick
def test_generating_with_lora_takes_the_likeliest_tokens_of_a_whole_call(folder):
    model = from_pretrained(folder)
    attention = model.decoder.layers[1].attention
    options = {"b_initializer": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
    attention.value = nnx.LoRA(8, 2, 8, base_module=attention.value, **options)
    new = as_lists(model.generate(IDS, 3))
    whole = Ragged.from_list([x + y for x, y in zip(as_lists(IDS), new, strict=True)])
    assert [x[-4:-1].argmax(1).tolist() for x in model(whole).to_list()] == new
    assert [x[-4:-1].argmax(1).tolist() for x in from_pretrained(folder)(whole).to_list()] != new


@pytest.mark.quick
def test_a_training_step_lowers_the_loss(folder):
    model = from_pretrained(folder)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def loss(model):
        return model(IDS).map(lambda logits: -jax.nn.log_softmax(logits)[:, 4]).mean()

    before = loss(model)
    optimizer.update(model, nnx.grad(loss)(model))
    assert loss(model) < before


def test_dropout_takes_the_calls_rngs(folder):
    model = from_pretrained(folder)
    model.train()
    rngs = nnx.Rngs(3)
    first, second, again = (model(IDS, rngs=x).values for x in (rngs, rngs, nnx.Rngs(3)))
    assert_close(first, again, 0)
    assert not np.allclose(first, second)


def test_a_new_batch_of_a_similar_size_compiles_no_layer(folder, caplog):
    model = from_pretrained(folder)
    model(IDS)
    with jax.log_compiles():
        logits = model(Ragged.from_list([[1, 2], [3], [4, 5, 6], [7]]))
    assert logits.values.shape == (7, 20) and "jit(_call)" not in caplog.text


def test_nothing_in_gives_nothing_out(folder):
    model, nothing = from_pretrained(folder), Ragged.from_list([])
    assert model(nothing).values.shape == (0, 20)
    assert as_lists(model.generate(nothing, 0)) == []


def test_a_padded_array_is_refused_with_the_way_to_convert_it(folder):
    with pytest.raises(TypeError, match="from_attention_mask"):
        from_pretrained(folder)(np.ones((2, 3), int))
