"""Transformers, sentence-transformers and ONNX Runtime on published models."""

from functools import partial
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers
import torch
import transformers

from benchmarks import texts
from benchmarks.workloads import Runner, Workload

_SORTED_BATCH = 32


def embed(workload: Workload, train: bool) -> Runner:
    """sentence-transformers sorts the texts by length itself."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(texts.ENCODER, model_kwargs={"dtype": workload.dtype})
    return Runner([partial(model.encode, texts.sentences(), batch_size=_SORTED_BATCH)], np.asarray)


def embed_in_onnx(workload: Workload, train: bool) -> Runner | None:
    """On batches that are sorted by their number of tokens, which leaves almost no padding."""
    if workload.dtype != "float32":
        return None
    path = huggingface_hub.hf_hub_download(texts.ENCODER_IN_ONNX, "onnx/model.onnx")
    session, sentences = onnxruntime.InferenceSession(path), texts.sentences()
    tokenizer = tokenizers.Tokenizer.from_pretrained(texts.ENCODER)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def pool(sequences: list[list[int]]) -> np.ndarray:
        ids = np.array([x + [0] * (len(sequences[-1]) - len(x)) for x in sequences])
        feed = {"input_ids": ids, "attention_mask": ids.clip(0, 1), "token_type_ids": 0 * ids}
        sums = (session.run(None, feed)[0] * (ids > 0)[..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def run() -> np.ndarray:
        ids = [x.ids for x in tokenizer.encode_batch_fast(sentences)]
        order = np.argsort(list(map(len, ids)))
        batches = np.split(order, range(_SORTED_BATCH, len(order), _SORTED_BATCH))
        return np.concatenate([pool([ids[n] for n in x]) for x in batches])[np.argsort(order)]

    return Runner([run], np.asarray)


def fine_tune(workload: Workload, train: bool) -> Runner:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(texts.ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        texts.ENCODER, num_labels=texts.LABELS
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), texts.LEARNING_RATE, fused=True)

    def run(sentences: list[str], labels: np.ndarray) -> float:
        inputs = tokenizer(sentences, padding=True, return_tensors="pt")
        loss = model(**inputs, labels=torch.tensor(labels)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Runner([partial(run, *batch) for batch in texts.random_batches(workload)])


def generate(workload: Workload, train: bool) -> Runner:
    tokenizer = transformers.AutoTokenizer.from_pretrained(texts.GENERATOR, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(texts.GENERATOR, dtype="float32")
    prompts = texts.prompts(workload)

    def run() -> torch.Tensor:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        whole = model.generate(**inputs, max_new_tokens=texts.NEW_TOKENS, eos_token_id=None)
        return whole[:, -texts.NEW_TOKENS :]

    return Runner([run], torch.Tensor.numpy)
