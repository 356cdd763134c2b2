"""The public names, what importing costs, and the examples in the docs."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxseq
from jaxseq.train.cli import main
from jaxseq.train.config import load_config
from tests.contract.cases import CASES, INTEGER_CASES

ROOT = Path(__file__).parent.parent
PACKAGES = ["data", "interop", "linen", "lod", "models", "nn", "onnx", "parallel", "train"]
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in [jaxseq, *(getattr(jaxseq, name) for name in PACKAGES)]
    for name in package.__all__
    if name not in PACKAGES
}


def test_the_public_names_are_those_of_the_reference():
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def test_every_layer_and_operation_is_under_the_contract():
    pattern = re.compile(
        r"(apply|step|scan|sequence|crf|ctc)_\w+|dot_product_attention|linear_scan"
    )
    covered = {name for case in CASES + INTEGER_CASES for name in case.covers.split()}
    # A mask takes no tokens, so the contract has nothing to say of it.
    assert set(filter(pattern.fullmatch, jaxseq.__all__)) == covered | {"sequence_mask"}


@pytest.mark.quick
def test_importing_loads_no_other_framework():
    script = (
        "import sys, jaxseq; print(sorted({'flax', 'torch', 'onnx', 'optax'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_docs_list_every_setting():
    page = (ROOT / "docs" / "training.md").read_text()
    assert [key for key, _ in load_config("quickstart").settings() if f"`{key}`" not in page] == []


def examples(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize(
    "page",
    [x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(x)],
    ids=lambda x: x.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    source = examples(page)
    assert "assert " in source
    monkeypatch.chdir(tmp_path)
    if "import torch" in source:
        pytest.importorskip("torch")
    if "runs/quickstart" in source:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert main(["train", "quickstart", "--set", "train.epochs=1", "model.features=32"]) == 0
        jax.config.update("jax_compilation_cache_dir", None)
    exec(compile(source, str(page), "exec"), {"__name__": "__main__"})
