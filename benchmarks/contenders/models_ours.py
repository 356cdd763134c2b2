"""jaxseq on published models, as docs/models.md uses them."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxseq
from benchmarks import texts
from benchmarks.workloads import Runner, Workload


def embed(workload: Workload, train: bool) -> Runner:
    embedder = jaxseq.models.Embedder(texts.ENCODER, workload.dtype)
    return Runner([partial(embedder.encode, texts.sentences())], np.asarray)


def fine_tune(workload: Workload, train: bool) -> Runner:
    model = jaxseq.models.from_pretrained(
        texts.ENCODER, head="sequence_classification", labels=texts.LABELS
    )
    model.train()
    optimizer = nnx.Optimizer(model, optax.adamw(texts.LEARNING_RATE), wrt=nnx.Param)
    batches = texts.random_batches(workload)
    capacity = max(model.tokenize(sentences).capacity for sentences, _ in batches)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: Any, ids: jaxseq.Ragged, labels: jax.Array) -> jax.Array:
        def loss(model: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(ids), labels).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    def run(sentences: list[str], labels: np.ndarray) -> float:
        ids = model.tokenize(sentences).with_capacity(capacity)
        return float(step(model, optimizer, ids, labels))

    return Runner([partial(run, *batch) for batch in batches])


def generate(workload: Workload, train: bool) -> Runner:
    model, prompts = jaxseq.models.from_pretrained(texts.GENERATOR), texts.prompts(workload)

    def run() -> list[np.ndarray]:
        return model.generate(model.tokenize(prompts), texts.NEW_TOKENS, eos_id=()).to_list()

    return Runner([run], np.stack)
