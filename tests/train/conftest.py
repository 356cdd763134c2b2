import json
import os
import random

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


@pytest.fixture
def jaxseq_command(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    return lambda *arguments: (main(list(map(os.fspath, arguments))), *capsys.readouterr())
