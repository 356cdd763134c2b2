"""Writes `saved.zip`: states and run folders from version 0.1.0, and the outputs that it gave.

Run it as a file, with a checkout of that version as `PYTHONPATH`.
"""

import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

from jaxseq.train import load_run
from jaxseq.train.cli import main

SETTINGS = {
    "tagging": 'encoder = "lstm"\ncharacter_features = 2\ncrf = true',
    "classification": 'encoder = "transformer"\ndocument_layers = 1',
    "seq2seq": 'encoder = "gru"\nmax_output_length = 4',
}
CONFIG = """task = "{}"
data = {{train = "data.jsonl"}}
train = {{epochs = 4, evaluate_every = 4, batch_size = 8, learning_rate = 0.05}}
[model]
features = 8
embedding_features = 4
num_heads = 2
mlp_features = 4
decoder_layers = 1
{}
"""


def write_modules():
    import models

    rng = np.random.default_rng(0)

    def randomise(tree):
        return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), tree)

    def as_moments(params):
        """Adam's state after one step in which each gradient is the weight itself."""
        return jax.jit(lambda x: optax.adam(1).update(x, optax.adam(1).init(x))[1])(params)

    model = models.NNXModel(nnx.Rngs(0))
    nnx.update(model, randomise(nnx.state(model, nnx.Param)))
    variables = randomise(jax.eval_shape(models.LinenModel().init, jax.random.key(0)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("orbax").resolve(), nnx.state(model))
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    optimizer.update(nnx.clone(model), nnx.state(model, nnx.Param))
    pure = jax.tree.leaves_with_path(models.pure_weights())
    saved = {
        "nnx": nnx.to_pure_dict(nnx.state(model, nnx.Param)),
        "nnx_optimizer": nnx.to_pure_dict(nnx.state(optimizer)),
        "nnx_outputs": nnx.jit(models.NNXModel.__call__)(model),
        "linen": variables,
        "linen_optimizer": as_moments(variables),
        "linen_outputs": jax.jit(models.LinenModel().apply)(variables),
        "pure": {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pure},
    }
    Path("modules.msgpack").write_bytes(serialization.to_bytes(saved))


def write_run(task):
    rng, rows = random.Random(0), []
    for _ in range(60):
        words = rng.choices(["red", "blue", "two", "naïve", "猫"], k=rng.randrange(5))
        kinds = ["short" if len(word) < 4 else "long" for word in words]
        labels = {"tagging": kinds, "classification": "red" in words, "seq2seq": sorted(set(kinds))}
        rows.append({"text": " ".join(words), "label": labels[task]})
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("config.toml").write_text(CONFIG.format(task, SETTINGS[task]))
    assert main(["train", "config.toml", "--out", "run"]) == 0
    predictor, texts = load_run("run"), [row["text"] for row in rows] + ["never seen"]
    gave = {
        "predictions": dict(zip(texts, predictor.predict(texts), strict=True)),
        "metrics": predictor.evaluate("data.jsonl"),
    }
    Path("gave.json").write_text(json.dumps(gave))
    # Without its last checkpoint, the run has one epoch to go.
    shutil.rmtree(max(Path("run/checkpoints").iterdir(), key=lambda x: int(x.name)))
    Path("run/curves.png").unlink()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # As in the tests: a run keeps its devices.
    archive = Path(__file__).resolve().with_name("saved")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_modules()
        for task in SETTINGS:
            Path(task).mkdir()
            with contextlib.chdir(task):
                write_run(task)
        shutil.make_archive(str(archive), "zip")
