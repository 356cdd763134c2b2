"""What `from_pretrained` reads and refuses, and what `save_pretrained` leaves behind."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxseq
from jaxseq.models import from_pretrained
from tests.helpers import assert_close
from tests.models.tiny import save_tiny, torch


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    return path, save_tiny("LlamaForCausalLM", path, num_hidden_layers=1)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def weights(folder, dtype=None):
    return jax.tree.leaves(nnx.state(from_pretrained(folder, dtype), nnx.Param))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral", "architectures": ["MistralModel"]}, "MistralModel"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"hidden_act": "relu2"}, '`hidden_act` to "relu2"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, '`rope_type` to "yarn"'),
        ({"rope_scaling": {"type": "dynamic"}}, '`rope_type` to "dynamic"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"attention_bias": True}, r"lacks the weights layers\.0\.self_attn\.k_proj\.bias"),
        ({"intermediate_size": 25}, r"down_proj\.weight is floats \[16, 25\], but .* \[16, 24\]"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(folder, changes, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_shards_in_bfloat16_load_as_float32(original, tmp_path):
    theirs = type(original[1]).from_pretrained(original[0], dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded = weights(tmp_path)
    assert {x.dtype for x in loaded} == {np.dtype("float32")}
    assert_close(loaded, weights(original[0], "bfloat16"), 0)


def test_bfloat16_is_saved_as_such(original, folder):
    from_pretrained(folder, "bfloat16").save_pretrained(folder)
    assert type(original[1]).from_pretrained(folder).dtype == torch.bfloat16
    assert_close(weights(folder), weights(original[0], "bfloat16"), 0)


def test_weights_that_are_damaged_or_pickled_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        from_pretrained(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="no folder"):
        from_pretrained(folder / "absent")


def test_a_failed_save_leaves_the_earlier_checkpoint(folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = {x.name: x.read_bytes() for x in folder.iterdir()}
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        from_pretrained(folder).save_pretrained(folder)
    assert {x.name: x.read_bytes() for x in folder.iterdir()} == before


def test_loading_needs_no_torch(original):
    script = (
        f"import sys, jaxseq; jaxseq.models.from_pretrained({str(original[0])!r}); "
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_models_import_only_public_names():
    sources = [x.read_text() for x in Path(jaxseq.models.__file__).parent.glob("*.py")]
    modules = {x for source in sources for x in re.findall(r"(?:from|import) (jaxseq\S*)", source)}
    assert {x for x in modules if not x.startswith("jaxseq.models.")} <= {"jaxseq", "jaxseq.nn"}
