"""Weights to and from PyTorch. Other tests compare what `from_torch` computes."""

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


class Doubled(torch.nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (torch.nn.MultiheadAttention(4, 2, add_bias_kv=True), "add_bias_kv"),
        (torch.nn.MultiheadAttention(4, 2, add_zero_attn=True), "add_zero_attn"),
        (torch.nn.TransformerEncoderLayer(4, 2, 6, activation=torch.tanh), "activation"),
        (torch.nn.GRU(4, 3).double(), "float64"),
        (torch.nn.Linear(4, 3), "got Linear"),
        (Doubled(4, 3), "got Doubled"),
    ],
)
def test_what_cannot_be_represented_is_named(module, message):
    with pytest.raises((ValueError, TypeError), match=message):
        interop.from_torch(module)
