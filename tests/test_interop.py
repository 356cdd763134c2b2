"""Modules and weights to and from PyTorch: the same function, or a refusal that says why."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxseq
from jaxseq import interop
from tests.helpers import assert_close, normal
from tests.oracle import randomise, torch

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:LSTM with projections"
)

MODULES = {
    "gru": lambda: torch.nn.GRU(4, 3, 2, bidirectional=True),
    "lstm": lambda: torch.nn.LSTM(4, 3, proj_size=2),
    "transformer": lambda: torch.nn.Transformer(4, 2, 1, 1, 6, 0.0),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_weights_go_to_a_file_and_back_into_pytorch(name, suffix, tmp_path):
    original = randomise(MODULES[name]())
    blank = MODULES[name]()
    path = tmp_path / f"weights{suffix}"
    interop.save_state_dict(interop.from_torch(original), path)
    state = interop.state_dict(interop.load_state_dict(interop.from_torch(blank).params, path))
    blank.load_state_dict({key: torch.tensor(x) for key, x in state.items()})
    inputs = [torch.tensor(normal(0, 5, 2, 4))] * (1 + (name == "transformer"))
    assert_close(blank(*inputs)[0].detach(), original(*inputs)[0].detach())


def test_loading_needs_no_torch(tmp_path):
    model = torch.nn.ModuleDict(
        {"rnn": randomise(torch.nn.GRU(4, 3)), "head": torch.nn.Linear(3, 1)}
    )
    state = {key: x.numpy() for key, x in model.state_dict().items()}
    safetensors.numpy.save_file(state, path := tmp_path / "model.safetensors")
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import jaxseq, flax.nnx\n"
        "gru = jaxseq.nn.GRU(4, 3, rngs=flax.nnx.Rngs(0))\n"
        "jaxseq.interop.load_state_dict(gru, sys.argv[1], prefix='rnn.')\n"
        "print(float(gru.params.layers[0][0].candidate_bias[0]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, path], stdout=subprocess.PIPE, check=True
    )
    assert float(result.stdout) == model["rnn"].bias_hh_l0[6].item()


def test_mode_layout_and_dtype_are_kept():
    module = torch.nn.GRU(4, 3, 2, dropout=0.3, dtype=torch.bfloat16)
    training, evaluating = interop.from_torch(module), interop.from_torch(module.eval())
    assert (training.deterministic, evaluating.deterministic) == (False, True)
    assert (training.dropout_rate, training.batch_first) == (0.3, False)
    assert training.params.layers[0][0].input_kernel.dtype == "bfloat16"


def test_wrong_keys_are_named_and_nothing_changes():
    gru = jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0))
    before = interop.state_dict(gru)
    state = {key: x + 1 for key, x in before.items() if key != "bias_hh_l0"}
    state |= {"extra": np.ones(1), "weight_ih_l0": np.ones((4, 9))}
    message = r"`bias_hh_l0` is missing; `extra` is unexpected; `weight_ih_l0` must be \(9, 4\)"
    with pytest.raises(ValueError, match=message):
        interop.load_state_dict(gru, state)
    assert_close(interop.state_dict(gru), before, 0)


def test_nothing_is_unpickled(tmp_path):
    gru = jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0))
    np.savez(tmp_path / "objects.npz", weight=np.array([{}]))
    for name in ("objects.npz", "model.pt"):
        with pytest.raises(ValueError, match="pickle"):
            interop.load_state_dict(gru, tmp_path / name)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (path := tmp_path / "gru.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="space"):
        interop.save_state_dict(jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0)), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("value", "message"), [(np.int8(3), "must hold floats"), (1e6, "not fit")])
def test_weights_that_would_change_their_value_are_refused(value, message):
    gru = jaxseq.nn.GRU(4, 3, param_dtype="float16", rngs=nnx.Rngs(0))
    state = interop.state_dict(gru) | {"bias_ih_l0": np.full(9, value)}
    with pytest.raises(ValueError, match=message):
        interop.load_state_dict(gru, state)


def with_lora(layer):
    base = layer.attention.query
    layer.attention.query = nnx.LoRA(4, 1, 4, base_module=base, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"norm": "rms", "use_bias": False}, id, "norm='rms'"),
        ({"gated_mlp": True}, id, "gated_mlp"),
        ({"attention_scale": 1.0}, id, "attention_scale"),
        ({"rotary_base": 100.0}, id, "rotary_base"),
        ({"rotary_frequencies": [0.5]}, id, "rotary_frequencies"),
        ({"num_key_heads": 1}, id, "num_key_heads"),
        ({}, with_lora, "attention.query"),
        ({}, lambda layer: setattr(layer, "mlp", layer.attention.key), "Linear as the MLP"),
        ({}, lambda layer: setattr(layer, "mlp_norm", layer.attention.key), "Linear as `norm2`"),
        ({}, lambda layer: setattr(layer.attention.key, "bias", None), "biases on only some"),
    ],
)
def test_pytorchs_names_are_refused_for_what_its_layers_cannot_hold(options, change, message):
    layer = jaxseq.nn.TransformerEncoderLayer(4, 2, mlp_features=4, **options, rngs=nnx.Rngs(0))
    change(layer)
    for convert in (interop.state_dict, lambda layer: interop.load_state_dict(layer, {})):
        with pytest.raises((ValueError, TypeError), match=message):
            convert(layer)


def test_pytorchs_names_are_refused_for_a_stack_of_differing_cells():
    rnn = jaxseq.nn.RNN(3, 3, num_layers=2, rngs=nnx.Rngs(0))
    rnn.layers[1][0] = jaxseq.nn.RNNCell(3, 3, activation="relu", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="cells that differ"):
        interop.state_dict(rnn)


def encoder_layer(**options):
    return torch.nn.TransformerEncoderLayer(4, 2, 6, **{"dropout": 0.0} | options)


def in_float64(module, *inputs, **options):
    outputs = copy.deepcopy(module).double()(*(torch.tensor(x).double() for x in inputs), **options)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).detach()


def test_each_part_keeps_its_own_options_and_mode():
    class Configured(torch.nn.TransformerEncoderLayer):
        note: str

        def __init__(self):
            super().__init__(4, 1, 3, 0.9, torch.nn.GELU("tanh"), 0.5, norm_first=True, bias=False)
            self.note = "An attribute that no call reads."

    encoder = torch.nn.TransformerEncoder(encoder_layer(), 3, torch.nn.LayerNorm(4, eps=0.1))
    encoder.layers[1] = Configured().eval()
    encoder.layers[2] = encoder_layer(activation=torch.nn.functional.silu)
    encoder.layers[2].dropout = torch.nn.Dropout(0.5).eval()
    encoder.layers[2].dropout1 = torch.nn.Identity()
    x, ours = normal(0, 3, 2, 4), interop.from_torch(randomise(encoder))
    assert_close(ours(x), in_float64(encoder, x))
    assert np.abs(ours(x, deterministic=False) - ours(x)).max() > 1e-2


def test_an_rnn_has_the_activation_that_pytorch_runs():
    rnn, x = torch.nn.RNN(4, 3), normal(0, 3, 2, 4)
    rnn.nonlinearity = "relu"
    assert_close(interop.from_torch(rnn)(x)[0], in_float64(rnn, x))


@pytest.mark.parametrize("name", ["Transformer", "TransformerDecoderLayer"])
def test_a_decoder_is_causal_only_when_asked(name):
    sizes = (1, 1, 6, 0.0) if name == "Transformer" else (6, 0.0)
    module, x, y = randomise(getattr(torch.nn, name)(4, 2, *sizes)), *normal(0, 2, 3, 2, 4)
    ours, future = interop.from_torch(module), torch.tensor(~np.tri(3, dtype=bool))
    assert_close(ours(x, y), in_float64(module, x, y))
    assert_close(ours(x, y, is_causal=True), in_float64(module, x, y, tgt_mask=future))


def subclass(module, **members):
    module.__class__ = type("Mine", (type(module),), members)


def parametrize(module):
    torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Tanh())


CHANGES = {
    "its own `_ff_block`": lambda x: subclass(x, _ff_block=lambda self, y: y),
    "its own `__call__`": lambda x: subclass(x.norm2, __call__=lambda self, y: y),
    "its own `eps`": lambda x: subclass(x.norm1, eps=property(lambda self: 1.0)),
    "linear2`: this Linear has its own `forward`": lambda x: setattr(x.linear2, "forward", abs),
    "forward pre hooks": lambda x: x.self_attn.register_forward_pre_hook(print),
    "dropout2`: it has forward hooks": lambda x: x.dropout2.register_forward_hook(print),
    "backward hooks": lambda x: x.linear1.register_full_backward_hook(print),
    "parametrized": lambda x: parametrize(x.self_attn.out_proj),
    "not a plain `Parameter`": lambda x: vars(x.linear1).update(bias=torch.ones(6)),
    "got RMSNorm": lambda x: setattr(x, "norm1", torch.nn.RMSNorm(4)),
    "got AlphaDropout": lambda x: setattr(x, "dropout", torch.nn.AlphaDropout()),
    "the last axis alone": lambda x: setattr(x, "norm1", torch.nn.LayerNorm([2, 4])),
    "differing dropouts": lambda x: setattr(x.dropout1, "p", 0.5),
    "differing dtypes": lambda x: x.norm1.half(),
    "would still run relu": lambda x: setattr(x, "activation", torch.nn.functional.silu),
    "not ReLU, GELU or SiLU": lambda x: setattr(x, "activation", torch.tanh),
    "add_zero_attn": lambda x: setattr(x.self_attn, "add_zero_attn", True),
    "float64": lambda x: x.double(),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_part_that_computes_something_else_is_refused_by_name(message):
    CHANGES[message](layer := encoder_layer())
    with pytest.raises((ValueError, TypeError), match=message):
        interop.from_torch(layer)


def test_a_hook_on_every_module_is_refused():
    with (
        torch.nn.modules.module.register_module_forward_hook(print),
        pytest.raises(ValueError, match="forward hooks"),
    ):
        interop.from_torch(torch.nn.GRU(4, 3))


def test_other_classes_are_refused():
    with pytest.raises(TypeError, match="got Linear"):
        interop.from_torch(torch.nn.Linear(4, 3))
