"""Real checkpoints against Transformers. It downloads 4 GB, so pytest runs it only by name."""

import re
from pathlib import Path

import numpy as np
import pytest

from jaxseq.models import Embedder, from_pretrained
from tests.helpers import as_lists, ragged
from tests.models.tiny import one_by_one, torch, transformers

TEXTS = [
    "Angela Merkel met engineers from Siemens in São Paulo, and they talked for hours.",
    "Why?",
    "translate English to German: The old bridge over the river was closed for repairs last "
    "winter, so everyone in the village had to take the ferry.",
    "def fibonacci(n):\n    # 斐波那契<pad> [MASK]",
]
GENERATORS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]


@pytest.mark.parametrize("name", ENCODERS + GENERATORS)
@torch.no_grad()
def test_a_ragged_batch_matches_each_text_alone(name):
    ours = from_pretrained(name)
    kind = getattr(transformers, ours.config["architectures"][0])
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    ids = ours.tokenize(TEXTS)
    assert as_lists(ids) == transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    given = {"input_ids": ids}
    if theirs.config.is_encoder_decoder:
        given["decoder_input_ids"] = ours.tokenize([f"<pad>{x}" for x in reversed(TEXTS)])
    pairs = zip(ours(*given.values()), one_by_one(theirs, **given), strict=True)
    error = max(np.abs(x - y.numpy()).max() / y.abs().max().item() for x, y in pairs)
    print(f"{name}: {error:.1e}")
    assert error < 1e-4
    if name in GENERATORS:
        for prompt, new in zip(ids, as_lists(ours.generate(ids, 32, eos_id=())), strict=True):
            prompt = torch.tensor(prompt[None].astype(np.int64))
            whole = theirs.generate(
                prompt, attention_mask=prompt >= 0, max_new_tokens=32, eos_token_id=None
            )
            assert new == whole[0, -32:].tolist()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embeddings_match_sentence_transformers(name):
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(name)
    texts = [*TEXTS, "", "  spaces around  ", " ".join(TEXTS * 20)]
    expected = theirs.encode(texts)
    error = np.abs(Embedder(name).encode(texts) - expected).max() / np.abs(expected).max()
    print(f"{name}: {error:.1e}")
    assert error < 1e-4


@torch.no_grad()
def test_a_batch_of_waveforms_matches_each_alone():
    name = "facebook/wav2vec2-base-960h"
    ours, theirs = from_pretrained(name), transformers.Wav2Vec2ForCTC.from_pretrained(name)
    waveforms = ours.normalize(ragged(0, [31_000, 9_000, 400, 16_001]))
    expected = (theirs(torch.tensor(x[None])).logits[0] for x in waveforms.to_list())
    pairs = zip(ours(waveforms), expected, strict=True)
    error = max(np.abs(x - y.numpy()).max() / y.abs().max().item() for x, y in pairs)
    print(f"{name}: {error:.1e}")
    assert error < 1e-3
    texts = ["IT'S ALL WELL", ""]
    labels = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert as_lists(ours.tokenize(texts)) == labels
    assert ours.detokenize(ours.tokenize(texts)) == texts


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    """Their fences say `py`, since those that say `python` must run without a download."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), {})
    assert from_pretrained("reviews").labels == ["bad", "good"]
