"""Files as people save them."""

import gzip
import unicodedata

import pytest

from jaxseq.train.config import load_config
from jaxseq.train.errors import UserError
from jaxseq.train.readers import read_examples

pytestmark = pytest.mark.quick


def conllu(*rows):
    return "".join(
        "\t".join([*row.split(), *"______"]) + "\n" if row[:1].isdigit() else row + "\n"
        for row in rows
    )


TREEBANK = conllu(
    "# newdoc id = email-1",
    "1-2 Don't _ _",
    "1 Do _ AUX",
    "2 n't _ PART",
    "2.1 x _ X",
    "",
    "1 # _ SYM",
    "",
    "# newdoc id = blog-2",
    "1 café _ NOUN",
)
TEXTS = [
    ([["a", ",", '"', "café", '"', "b"]], ["yes"]),
    ([["猫", "だ", "नमस्ते"]], ["no"]),
    ([[]], ["no"]),
]
FILES = {
    "a.csv": ("classify_csv", 'text,label\n"a, ""café""\nb",yes\n猫だ नमस्ते,no\n,no\n', TEXTS),
    "semicolons.csv": (
        "classify_csv",
        'sep=;\nid; Label ;TEXT;\n1;yes;"a, ""café""\nb";\n;;;\n2;no;猫だ नमस्ते;\n3; no ;\n',
        TEXTS,
    ),
    "title.CSV": (
        "classify_csv",
        'My text, labelled\n\ntext,label\n"a, ""café"" b",yes\n猫だ नमस्ते,no\n"",no',
        TEXTS,
    ),
    "a.tsv": ("classify_csv", 'text\tlabel\na, "café" b\tyes\n猫だ नमस्ते\tno\n\tno\n', TEXTS),
    "raw.tsv": ("classify_csv", 'text\tlabel\n"a" b\tyes\n', [([['"', "a", '"', "b"]], ["yes"])]),
    "a.jsonl": (
        "classify_csv",
        '{"Text": "a, \\"café\\"\\nb", "label": "yes"}\n'
        '{"text": ["猫", "だ", "नमस्ते"], "label": "no"}\n{"text": "", "label": "no"}',
        TEXTS,
    ),
    "tags.conllu": (
        "ewt_tagger",
        TREEBANK,
        [([["Do", "n't"]], ["AUX", "PART"]), ([["#"]], ["SYM"]), ([["café"]], ["NOUN"])],
    ),
    "genres.conllu": (
        "ewt_genre",
        TREEBANK,
        [([["Do", "n't"], ["#"]], ["email"]), ([["café"]], ["blog"])],
    ),
    "words.txt": (
        "cmudict_g2p",
        ";;; note\nAB  EY B\nC\tS IY\n",
        [([["A", "B"]], ["EY", "B"]), ([["C"]], ["S", "IY"])],
    ),
}
SAVINGS = {
    "as it is": str.encode,
    "with a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "with CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "with CR": lambda text: text.replace("\n", "\r").encode(),
    "with empty rows": lambda text: f"\n{text}\n \n".encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
}


def read(path, config, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [
        x[1:] for x in read_examples(str(path), load_config(config, ["data.train=x"]), **options)
    ]


@pytest.mark.parametrize("name", FILES)
def test_every_saving_reads_as_the_clean_file(name, tmp_path):
    config, text, expected = FILES[name]
    for saving, save in SAVINGS.items():
        assert read(tmp_path / name, config, save(text)) == expected, saving


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "tags.conllu"])
def test_a_file_with_no_suffix_is_known_by_its_start(name, tmp_path):
    config, text, expected = FILES[name]
    assert read(tmp_path / "piped", config, text, labelled=False) == [(x, []) for x, _ in expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,b\nc,d,e\n", "line 3: the row has 3 cells and the header 2"),
        ("a.csv", "text,label\n\na\n", "line 3: the row has 1 cells"),
        (
            "a.csv",
            'text,label\n"a\nb",c\n"d,e\nf,g\n',
            "line 4: a quote is misplaced or never closed",
        ),
        ("a.csv", "text,label\na, \n", "line 2: `label` is missing"),
        ("a.csv", "body,label\na,b\n", "line 1: no header names `text` and `label`"),
        ("a.csv", "text,Text,label\n", "line 1: the header has `text` more than once"),
        ("a.csv", "text,label\na,b\nText,Label\n", "line 3: the header is repeated"),
        (
            "a.csv",
            "text,label\na,Yes\nb,yes\n",
            "line 3: the labels 'Yes' and 'yes' differ only in case",
        ),
        ("a.csv", "text,label\n", "no examples"),
        ("a.csv", "text,label\né,b\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "text,label\n".encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.csv", "text,label\n" + "a " * 10_001 + ",b", "line 2: 10,001 tokens exceed"),
        ("a.csv", gzip.compress(b"a" * 2_000_000), "line 1: the line is longer than"),
        ("a.csv", gzip.compress(b"text,label\n")[:-9], "ended before"),
        ("a.tsv", 'text\tlabel\n"a\tb\nc"\td\n', "line 2: a quote here swallows"),
        ("a.jsonl", '\n{"text": "a"}', "line 2: expected `label` once"),
        (
            "a.jsonl",
            '{"text": null, "label": 1}',
            "line 1: `text` must hold text or numbers, got null",
        ),
        ("a.jsonl", '{"text": [[["a"]]], "label": 1}', "nested too deeply"),
        ("a.jsonl", "[" * 500_000, "line 1: the JSON is nested too deeply"),
        ("a.jsonl", '{"text": "a",', "line 1: not valid JSON"),
        ("a.conllu", "1 a _ X", "line 1: a word needs 10 columns"),
        ("a.conllu", conllu("1 a _ X", "3 b _ X"), "line 2: expected word 2"),
        ("a.conllu", conllu("1 a _ _"), "line 1: word 1 of this sentence has no `upos`"),
        ("a.dat", "just words", "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_is_named_with_its_file_and_line(name, content, message, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name, "ewt_tagger" if name == "a.conllu" else "classify_csv", content)
