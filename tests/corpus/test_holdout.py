"""A lone file gives validation and test sets, by document where it names documents."""

import json

import pytest

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.formats import document_of
from fairseq_ext.corpus.formats.sets import open_set
from fairseq_ext.corpus.preparation import holdout
from tests.corpus.helpers import pairs, rows_of, write, write_set

ROWS = [(f"report {number // 4}", *pair) for number, pair in enumerate(pairs(120))]
VARIANTS = '<tuv xml:lang="en"><seg>{1}</seg></tuv><tuv xml:lang="de"><seg>{2}</seg></tuv>'
FORMATS = {  # the start, each row, and the end
    "ids.tmx": ("<tmx><body>", f'<tu tuid="{{0}}:7">{VARIANTS}</tu>', "</body></tmx>"),
    "props.tmx": ("<tmx><body>", f'<tu><prop type="x-document">{{0}}</prop>{VARIANTS}</tu>', "</body></tmx>"),
    "a.xlf": (
        "<xliff>",
        '<file original="{0}"><trans-unit><source>{1}</source><target>{2}</target></trans-unit></file>',
        "</xliff>",
    ),
    "a.tsv": ("doc_id\ten\tde\n", "{0}\t{1}\t{2}\n", ""),
    "a.csv": ("en,de,Document\n", "{1},{2},{0}\n", ""),
    "a.jsonl": ("", '{{"doc": "{0}", "translation": {{"en": "{1}", "de": "{2}"}}}}\n', ""),
}


def saved(folder, name, rows=ROWS):
    start, each, end = FORMATS[name]
    return write(folder / name, start + "".join(each.format(*row) for row in rows) + end)


@pytest.fixture
def prepare(cli, tmp_path):
    return lambda *flags: cli("prepare", "-s=en", "-t=de", "--workers=1", "--out", tmp_path / "data", *flags)


def sources(folder):
    data = DataFolder(folder / "data")
    return {split: data.sources(split) for split in ("train", "valid", *data.test_splits)}


@pytest.mark.parametrize("name", FORMATS)
def test_rows_know_their_document(tmp_path, name):
    assert [(document_of(row), *row) for row in rows_of(saved(tmp_path, name))] == ROWS


def test_a_lone_file_is_split_by_document(prepare, tmp_path):
    assert prepare("--train", saved(tmp_path, "ids.tmx")).status == 0
    found, documents = sources(tmp_path), {source: name for name, source, _ in ROWS}
    assert {split: len(lines) for split, lines in found.items()} == {"train": 96, "valid": 12, "test": 12}
    assert sum(len({documents[line] for line in lines}) for lines in found.values()) == 30


@pytest.mark.parametrize("documents", [1, 3])
def test_large_documents_are_split_by_sentence(prepare, tmp_path, documents):
    rows = [(f"d{number % documents}", *row[1:]) for number, row in enumerate(ROWS)]
    assert prepare("--train", saved(tmp_path, "a.tsv", rows * 2), "--hold-out=20").status == 0
    found = sources(tmp_path)
    assert [len(lines) for lines in found.values()] == [100, 10, 10]  # A repeated pair counts once.
    assert len({line for lines in found.values() for line in lines}) == 120


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (["--valid-every=9"], {"train": 96, "valid": 12, "test": 12}),
        (["--valid-every=10", "--test=news"], {"train": 108, "valid": 12, "test": 5}),
        (["--test=news"], {"train": 96, "valid": 12, "test": 5, "test1": 12}),
    ],
)
def test_what_is_missing_is_held_out(prepare, tmp_path, monkeypatch, flags, sizes):
    monkeypatch.chdir(tmp_path)
    write_set("news", pairs(5, seed=9))
    assert prepare("--train", write_set("all", pairs(120)), *flags).status == 0
    report = json.loads((tmp_path / "data/report.json").read_text())
    assert {split: entry["kept"] for split, entry in report.items() if split != "vocabulary"} == sizes


def test_the_choice_depends_on_neither_order_nor_memory(tmp_path, monkeypatch):
    def held(rows):
        sets = [(open_set(write_set(tmp_path / "all", rows), ("en", "de")), "")]
        return {
            split: set(found) for split, found in holdout.hold_out(sets, ["test", "valid"], 5).rows.items()
        }

    expected = held(pairs(120))
    monkeypatch.setattr(holdout, "_CANDIDATES", 2)
    assert held(pairs(120)[::-1]) == expected


def test_mistakes_are_refused(prepare, tmp_path):
    everything, few = write_set(tmp_path / "all", pairs(120)), write_set(tmp_path / "few", pairs(3))
    assert prepare("--train", few).refused("too few")
    assert prepare("--train", everything, "--hold-out=31").refused("over half")
    assert prepare("--train", everything, "--hold-out=0").refused("--test")
    assert prepare("--train", everything, "--valid", few, "--test", few, "--hold-out=5").refused("drop it")
