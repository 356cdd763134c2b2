"""Files as people save them."""

import csv
import gzip
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
ENTITIES = [([["#", "café"]], ["O", "B-ORG"]), ([["#1", "."]], ["O", "O"])]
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
    "news.conll": (
        "ner_conll",
        "-DOCSTART- -X- O\n\n# NN O\ncafé  NNP B-ORG \n\n\n-DOCSTART- -X- O\n#1 CD O\n. . O",
        ENTITIES,
    ),
    "tabs.bio": ("ner_conll", "# id = 1\n#\tO\ncafé\tB-ORG\t\n\t\n#1\tO\n.\tO\n", ENTITIES),
    "phrases.iob": ("ner_conll", "Hà Nội\tB-LOC\n", [([["Hà Nội"]], ["B-LOC"])]),
    "treebank.conll": ("ewt_tagger", conllu("# text = a", "1 a _ X"), [([["a"]], ["X"])]),
    "series.jsonl": (
        "classify_series",
        '{"text": [[1, 2.5], [-3e2, 0]], "label": 1}\n{"text": [4, 5], "label": 2}',
        [([[[1, 2.5], [-300, 0]]], ["1"]), ([[[4], [5]]], ["2"])],
    ),
    "cmu.dict": (
        "cmudict_g2p",
        "# note\nab(2) EY B # short\n#C  S IY\na b\tEY B\n",
        [([["a", "b"]], ["EY", "B"]), ([["#", "C"]], ["S", "IY"]), ([list("a b")], ["EY", "B"])],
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


def read(path, config, content, *settings, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    config = load_config(config, ["data.train=x", *settings])
    return [x[1:] for x in read_examples(str(path), config, **options)]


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
        ("a.conllu", conllu("1 a _ _"), "line 1: `upos` has '_', which marks a missing value"),
        ("a.conllu", conllu(*(f"{n + 1} a _ X" for n in range(10_001)), "x"), "10,001 tokens"),
        ("a.csv", "text,label,\nfine,yes\nso, so,no\n", "line 3: the row has 3 cells"),
        ("a.csv", "text,label,note\na,b,\nc, d,e,\n", "line 3: the row has 4 cells"),
        ("a.csv", "a,yes\ntext,label\nb,yes\n", "line 1: this looks like a row"),
        ("a.csv", "text,label\na,b\n\ufefftext,label\n", "line 3: the header is repeated"),
        ("a.csv", "\n" * 50 + "text,label\na,b\n", "in the first 50 lines"),
        ("a.csv", "text,label\na,2\nb,2.0\n", "line 3: .* only in how the number is written"),
        ("a.csv", "text,label\na,so so\nb,so  so.\n", "line 3: .* only in case, spacing"),
        ("a.csv", "text,label\n,-\na,0\nb,1\n", "line 2: only the label '-' is no number"),
        ("a.csv", "text,label\na,1\nb,1\nTotal,2\n", "line 4: this looks like a row of totals"),
        ("a.csv", "text,label\na,nan\n", "line 2: `label` has 'nan'"),
        ("a.csv", "text,label\na,#N/A\n", "line 2: `label` has '#N/A'"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1: `label` is nan"),
        ("a.jsonl", '{"text": 1e999, "label": 1}', "line 1: `text` is inf"),
        ("a.jsonl", '{"text": [[1, 0.5]], "label": 1}', "line 1: .* floating-point numbers"),
        ("a.json", '[{"text": "a", "label": 1}]', "line 1: each line must be one JSON object"),
        ("tags.csv", "text,label\na b,X Y\nc,x\n", "line 3: .* differ only in case"),
        ("tags.csv", "text,label\na b,\"['X', 'Y']\"\n", "line 2: .* a list printed as text"),
        ("a.dict", "hot dog  HH AA T\n", "line 1: it is unclear where the word ends"),
        ("a.dict", "hot\t0.98\tHH AA T\n", "line 1: a number follows the word"),
        ("a.dict", "hot # no phones\n", "line 1: `label` is missing"),
        ("a.bio", "a O\nb\n", "line 2: expected a token and its tag"),
        ("a.bio", "a DT O\n\nb NN\n", "line 3: there are 2 columns, but line 1 has 3"),
        ("a.bio", "a\tO\n\tO\n", "line 2: there is no token"),
        ("a.bio", "1 a O\n2 b B-X\n", "line 1: the first column numbers the tokens"),
        ("a.bio", "word tag\na B-X\n", "line 1: the tag 'tag' is not `O`"),
        ("a.bio", "a B-X\n\nb b-x\n", "line 3: .* differ only in case"),
        ("s.jsonl", '{"text": [1, NaN], "label": 1}', "line 1: `text`, at index 1, has NaN"),
        ("s.jsonl", '{"text": [[1e39]], "label": 1}', "line 1: .* infinite or too large"),
        ("s.jsonl", '{"text": [[1, 2], [3]], "label": 1}', "line 1: .* width 1, but it starts"),
        ("s.jsonl", '{"text": [[1, null]], "label": 1}', "line 1: .* null, which is not a number"),
        ("s.jsonl", '{"text": [1, "2"], "label": 1}', "line 1: .* '2', which is not a number"),
        ("s.jsonl", '{"text": [true], "label": 1}', "line 1: .* not a number"),
        ("s.jsonl", '{"text": [[]], "label": 1}', "line 1: .* width 0"),
        ("s.jsonl", '{"text": "1 2", "label": 1}', "line 1: `text` must be a list of numbers"),
        ("a.csv", "text,label\n,a\n ,b\n", "`text` is empty in every example"),
        ("a.dat", "just words", "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_is_named_with_its_file_and_line(name, content, message, tmp_path):
    configs = {"a.conllu": "ewt_tagger", "a.dict": "cmudict_g2p", "tags.csv": "quickstart"}
    configs |= {"a.bio": "ner_conll", "s.jsonl": "classify_series"}
    settings = ["data.text_tokens=spaces"] if name == "tags.csv" else []
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name, configs.get(name, "classify_csv"), content, *settings)


def texts(path, content, **options):
    """What `predict` would read, with every character kept."""
    examples = read(path, "quickstart", content, labelled=False, **options)
    return ["".join(sentences[0]) for sentences, _ in examples]


@given(st.lists(st.text(' ab,;"\n\t|', max_size=6), min_size=1, max_size=4), st.booleans())
def test_what_the_csv_module_writes_is_read_exactly(tmp_path_factory, cells, quote_all):
    writer = csv.writer(table := io.StringIO(), quoting=int(quote_all))
    writer.writerows([["row\nnumber", "text"], *enumerate(cells)])
    assert texts(tmp_path_factory.getbasetemp() / "written.csv", table.getvalue()) == cells


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("notes", "so, so\n\nthe text, the label\n", ["so, so", "", "the text, the label"]),
        ("a.csv", 'text\na\n""\n\n"b\nc"\n', ["a", "", "b\nc"]),
        ("a.csv", 'Reviews\nid, text\n1, "a, b"\n', ["a, b"]),
        ("a.tsv", 'id\ttext\n1\t"a"\n2\t"b" c\n', ['"a"', '"b" c']),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"c\nd"\n', ['a "b"', "c\nd"]),
    ],
)
def test_predict_loses_no_text(name, content, expected, tmp_path):
    assert texts(tmp_path / name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes", "Text; or ring\nme\n", "line 1: .* --format csv or --format text"),
        ("notes", "Label, text\nand so on\n", "line 1: .* --format csv or --format text"),
        ("notes", "Reviews\ntext,label\na,b\n", "line 2: .* --format csv or --format text"),
        ("notes", '{"body": "a"}\n', "line 1: .* --format jsonl or --format text"),
        ("a.csv", "hello\ntext\nbye\n", "line 1: this looks like a row"),
        ("a.csv", "Text, by year\n\nlabel,text\n", "line 3: the header is repeated"),
        ("a.tsv", 'text\n"so\nfar\n7"\n', "line 2: a quote here swallows"),
        ("a.dict", "hot HH\nhot dog\n", "line 2: it is unclear where the word ends"),
    ],
)
def test_predict_refuses_what_has_two_readings(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        texts(tmp_path / name, content, trained={"HH"})
    assert texts(tmp_path / name, content, file_format="text") == content.splitlines()


def test_an_entity_tagger_does_not_take_tagged_lines_for_sentences(tmp_path):
    with pytest.raises(UserError, match=r"line 1: .* --format conll or --format text"):
        read(tmp_path / "test.txt", "ner_conll", "Paris B-LOC\n", labelled=False)
    assert read(tmp_path / "a.bio", "ner_conll", "a\nb\n", labelled=False) == [([["a", "b"]], [])]


@pytest.mark.parametrize(
    ("config", "trained", "written", "expected"),
    [
        ("classify_csv", ["Yes", "1"], ["YES", "1.0", "new"], ["Yes", "1", "new"]),
        ("classify_csv", ["NA", "a", "A"], ["NA", "A", "a"], ["NA", "A", "a"]),
        ("quickstart", ["NOUN"], ["noun"], ["NOUN"]),
        ("cmudict_g2p", ["AH", "B"], ["ah", "null"], ["AH", "null"]),
        ("cmudict_g2p", ["Bill", "pays"], ["bill"], ["bill"]),
    ],
)
def test_labels_take_the_spelling_of_training(config, trained, written, expected, tmp_path):
    content = "text,label\n" + "".join(f"x,{label}\n" for label in written)
    examples = read(tmp_path / "a.csv", config, content, trained=trained)
    assert [label for _, (label,) in examples] == expected


def test_labels_may_be_taken_as_written(tmp_path):
    content = "text,label\na,NA\nb,1.1\nc,1.10\n"
    examples = read(tmp_path / "a.csv", "classify_csv", content, "data.exact_labels=true")
    assert [label for _, (label,) in examples] == ["NA", "1.1", "1.10"]
    words = read(tmp_path / "a.conllu", "ewt_tagger", conllu("1 a _ X"), "data.label=feats")
    assert words == [([["a"]], ["_"])]
