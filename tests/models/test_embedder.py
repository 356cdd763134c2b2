"""`Embedder`, and tokenizers, against Transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from jaxseq.models import Embedder, from_pretrained
from tests.helpers import as_lists, assert_close
from tests.models.tiny import save_tiny, torch, transformers

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdeAB.", "##a", "##b"]
TEXTS = ["a b", "", "Ab ba. é z [MASK]", "c d e " * 9, "B"]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def describe(folder, *modules, **pooling):
    """Adds the files that sentence-transformers would have saved."""
    paths = ["", *(f"{n}_{x}" for n, x in enumerate(modules, 1))]
    kinds = [f"sentence_transformers.models.{x}" for x in ["Transformer", *modules]]
    write(
        folder / "modules.json", [{"path": x, "type": y} for x, y in zip(paths, kinds, strict=True)]
    )
    write(folder / "1_Pooling" / "config.json", pooling)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 9})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder")
    theirs = save_tiny("BertModel", path, num_hidden_layers=1)
    (path / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    return path, theirs


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def hidden_states(original, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original[0])
    ids = tokenizer(TEXTS, truncation=True, max_length=max_length)["input_ids"]
    return [original[1](torch.tensor([x]))[0][0].detach().numpy() for x in ids]


def test_it_follows_the_checkpoints_pooling_normalising_and_length(original, folder, tmp_path):
    flags = ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    describe(folder, "Pooling", "Normalize", **{f"pooling_mode_{x}": True for x in flags})
    from_pretrained(folder).save_pretrained(tmp_path / "saved")
    expected = []
    for x in hidden_states(original, 9):
        weighted = np.average(x, 0, np.arange(len(x)) + 1)
        vector = np.concatenate([x[0], x.max(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]])
        expected.append(vector / np.linalg.norm(vector))
    assert_close(Embedder(tmp_path / "saved").encode(TEXTS), np.stack(expected))


def test_a_stream_keeps_its_order_and_compiles_once(original, caplog):
    embedder = Embedder(original[0])
    means = np.stack([x.mean(0) for x in hidden_states(original, 14)])
    order = np.random.default_rng(0).integers(0, len(TEXTS), 2050)
    embedder.encode(TEXTS * 10)
    with jax.log_compiles():
        vectors = embedder.encode(TEXTS[n] for n in order)
    assert_close(vectors, means[order])
    assert "Compiling" not in caplog.text
    assert vectors.dtype == np.float32 and vectors.flags.writeable
    assert embedder.encode([]).shape == (0, 16)
    with pytest.raises(TypeError, match="must be a string, got None"):
        embedder.encode(["a", None])


def test_bfloat16_is_near_float32(original):
    expected = hidden_states(original, 14)[2].mean(0)
    assert_close(Embedder(original[0], "bfloat16").encode(TEXTS[2]), expected, 0.03)


def test_a_module_that_is_not_implemented_is_refused(folder):
    describe(folder, "Pooling", "Dense")
    with pytest.raises(ValueError, match=r"models\.Dense"):
        Embedder(folder)


def assert_same_tokens(folder):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    assert as_lists(from_pretrained(folder).tokenize(TEXTS)) == expected


def test_word_pieces_keep_case_if_the_checkpoint_does(folder):
    write(folder / "tokenizer_config.json", {"do_lower_case": False})
    assert_same_tokens(folder)


def test_saving_replaces_the_tokenizer_of_another_model(folder, tmp_path):
    ByteLevelBPETokenizer().save(str(tmp_path / "tokenizer.json"))
    (model := from_pretrained(folder)).save_pretrained(tmp_path)
    assert as_lists(from_pretrained(tmp_path).tokenize(TEXTS)) == as_lists(model.tokenize(TEXTS))
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("architecture", ["RobertaModel", "GPT2Model"])
def test_byte_pairs_load_without_a_tokenizer_json(architecture, tmp_path):
    save_tiny(architecture, tmp_path, num_hidden_layers=1)
    trained = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    trained.train_from_iterator(TEXTS, 280, 1, show_progress=False, special_tokens=specials)
    trained.save_model(str(tmp_path))
    assert_same_tokens(tmp_path)
