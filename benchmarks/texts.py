"""The checkpoints and texts of the suite `models`."""

import gzip
import os
from pathlib import Path

import numpy as np

from benchmarks.workloads import BATCHES, Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, LABELS, LEARNING_RATE = 32, 5, 2e-5


def sentences() -> list[str]:
    """Those of the test file that lies beside the treebank's training file."""
    training = Path(os.environ["JAXSEQ_TREEBANK"])
    path = training.with_name(training.name.replace("train", "test"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [x.removeprefix("# text = ").strip() for x in lines if x.startswith("# text = ")]


def random_batches(workload: Workload) -> list[tuple[list[str], np.ndarray]]:
    """Sentences in no order, each with a random label."""
    rng, texts = np.random.default_rng(0), sentences()
    chosen = rng.permutation(len(texts))[: BATCHES * workload.batch].reshape(
        BATCHES, workload.batch
    )
    return [([texts[n] for n in x], rng.integers(0, LABELS, len(x))) for x in chosen]


def prompts(workload: Workload) -> list[str]:
    return random_batches(workload)[0][0]
