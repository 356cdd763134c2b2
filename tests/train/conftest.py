import contextlib
import json
import os
import random
import re
import resource
import shutil
from pathlib import Path

import jax
import pytest

from jaxseq.train.cli import main

WORDS = ["red", "blue", "two", "ten", "naïve", "猫"]
TINY = "model.features=16 model.embedding_features=8 model.num_heads=2 model.decoder_layers=1"


def rows(task, count=120):
    """A task that is easy to learn, with an empty text among its examples."""
    rng = random.Random(0)
    for _ in range(count):
        words = rng.choices(WORDS, k=rng.randrange(5))
        kinds = ["short" if len(word) < 4 else "long" for word in words]
        labels = {"tagging": kinds, "classification": "red" in words, "seq2seq": sorted(set(kinds))}
        yield {"text": " ".join(words), "label": labels[task]}


def prepare(folder, task, *settings):
    """Writes a config and its data, and returns the arguments that train it."""
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows(task))))
    (folder / "config.toml").write_text(
        f'task = "{task}"\n[train]\nlearning_rate = 0.02\nbatch_size = 16'
    )
    settings = f"data.train={folder / 'data.jsonl'}", *TINY.split(), *settings
    return ["train", str(folder / "config.toml"), "--out", str(folder / "run"), "--set", *settings]


@pytest.fixture(scope="package", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the command's compilation cache out of the user's home, and out of other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        patch.setenv("JAX_PLATFORMS", "cpu")
        yield
    jax.config.update("jax_compilation_cache_dir", None)


@pytest.fixture(scope="package")
def training(tmp_path_factory, _private_cache):
    """The arguments of a classifier's run, which has ended. Tests copy it before they change it."""
    folder = tmp_path_factory.mktemp("classifier")
    arguments = prepare(folder, "classification", "train.epochs=4", "train.evaluate_every=4")
    assert main(arguments) == 0
    return arguments


@pytest.fixture
def run(training, tmp_path):
    """A copy of that run's folder."""
    return shutil.copytree(training[3], tmp_path / "run")


@pytest.fixture(scope="package")
def documented():
    """The names of the program that the docs give for an exported model. It needs no jaxseq."""
    page = (Path(__file__).parents[2] / "docs" / "training-export.md").read_text()
    source = "".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    assert "jax" not in source
    exec(source, names := {})
    return names


def chosen(probabilities, labels, predictor):
    """Of an exported model's probabilities, those of the labels that it predicted."""
    task = predictor.task
    if task.config.task == "seq2seq":
        return list(probabilities)
    flat = labels if task.config.task == "classification" else [x for row in labels for x in row]
    return [row[index] for row, index in zip(probabilities, task.labels.encode(flat), strict=True)]


@contextlib.contextmanager
def full_disk(size):
    """No file can grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def jaxseq_command(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    return lambda *arguments: (main(list(map(os.fspath, arguments))), *capsys.readouterr())
