"""A checkpoint's tokenizer, from whichever files it has."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, implementations, processors

from jaxseq import Ragged
from jaxseq.models.checkpoint import Companions


def load_tokenizer(companions: Companions, model_type: str) -> Tokenizer:
    """Returns a new tokenizer that neither pads nor truncates, whatever its file says."""
    if "tokenizer.json" in companions.files:
        tokenizer = Tokenizer.from_str(companions.text("tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    if "vocab.txt" in companions.files:
        tokenizer = _word_pieces(companions)
    elif {"vocab.json", "merges.txt"} <= companions.files.keys():
        tokenizer = _byte_pairs(companions, is_roberta=model_type == "roberta")
    else:
        raise FileNotFoundError(
            "The checkpoint has no tokenizer.json, vocab.txt, or vocab.json with merges.txt."
        )
    added = companions.config("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    return tokenizer


def tokenize(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    """Each text's ids, on the host."""
    if isinstance(texts, str):
        raise TypeError("tokenize: `texts` must be a list of strings, got one string.")
    encodings = tokenizer.encode_batch_fast(list(texts))
    ids = np.array([token for x in encodings for token in x.ids], np.int32)
    return Ragged(ids, [len(x) for x in encodings])


def _word_pieces(companions: Companions) -> Tokenizer:
    settings = companions.config("tokenizer_config.json")
    settings.require("tokenizer_class", *(f"{x}Tokenizer{y}" for x in _BERTS for y in ("", "Fast")))
    pieces = _lines(companions.text("vocab.txt"))
    specials: dict[str, Any] = {x: _content(settings[x]) for x in _SPECIALS if settings.get(x)}
    built = implementations.BertWordPieceTokenizer(
        {piece: number for number, piece in enumerate(pieces)},
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
        **specials,
    )
    return Tokenizer.from_str(built.to_str())


_BERTS = "Bert", "DistilBert"
_SPECIALS = "unk_token", "sep_token", "cls_token", "pad_token", "mask_token"


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _byte_pairs(companions: Companions, *, is_roberta: bool) -> Tokenizer:
    vocabulary = json.loads(companions.text("vocab.json"))
    lines = [x for x in _lines(companions.text("merges.txt")) if not x.startswith("#version")]
    merges = [(left, right) for left, right in (line.split(" ") for line in lines)]
    space = companions.config("tokenizer_config.json").get("add_prefix_space", False)
    built = implementations.ByteLevelBPETokenizer(vocabulary, merges, add_prefix_space=space)
    tokenizer = Tokenizer.from_str(built.to_str())
    if not is_roberta:
        tokenizer.add_special_tokens([x for x in ["<|endoftext|>"] if x in vocabulary])
        return tokenizer
    mask = AddedToken("<mask>", lstrip=True, special=True)
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", mask])
    tokenizer.post_processor = processors.RobertaProcessing(
        ("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"]), add_prefix_space=space
    )
    return tokenizer


def _lines(text: str) -> list[str]:
    """`splitlines` would also split at characters that some vocabularies have as tokens."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")
