"""Characters that an imported model's vocabulary lacks, on a search that returns what the model reads."""

from pathlib import Path

import pytest

import fairseq_ext
from fairseq_ext.corpus.folder import DataFolder

MODEL = Path(__file__).parents[1] / "formats/v4/marian.pt"  # It knows little more than ASCII.


@pytest.fixture(scope="module")
def translator():
    return fairseq_ext.load(MODEL)


@pytest.mark.parametrize(
    "line",
    [
        "Antonín Dvořák wrote nine symphonies.",
        "The words Привет мир mean hello, and 東京 is Tokyo.",
        "If x < 5 and y ≤ 3.5, it costs ¥500 or 300₹.",
        "Take 10² grams for each m² of it.",
        "See https://example.org/naïve?a=~b and {name} for more.",
        "Use a ^ here.",
        "你好世界",
    ],
)
def test_what_the_model_cannot_read_comes_back(translator, echo, line):
    assert translator.translate([line]) == [line]
    assert translator.translate([line], protect=False) != [line]


def test_ordinary_words_and_punctuation_are_respelt_for_the_model(translator, echo):
    line = "She said “don’t” — a naïve, nai\u0308ve cœur."
    assert translator.translate([line]) == ['She said "don\'t" - a naive, naive coeur.']
    assert translator.translate(["a naïve one"], protect=False) == ["a na⁇ve one"]


def test_a_term_may_have_such_characters(translator, echo):
    assert translator.translate(["We like Dvořák a lot."], terms={"Dvořák": "Dworschak"}) == [
        "We like Dworschak a lot."
    ]


def test_a_pair_is_scored_as_it_would_be_translated(translator):
    dirty, plain = translator.score_pairs(
        ["one Łódź “two”", 'one Tom "two"'], ["eins Łódź zwei", "eins Tom zwei"]
    )
    assert dirty == pytest.approx(plain)


def test_training_text_is_respelt_and_test_text_is_not(cli, tmp_path):
    for split, word in ("train", "one"), ("valid", "two"), ("test", "six"):
        (tmp_path / f"{split}.tsv").write_text(f"a naïve {word}\tÀ “{word}” 東\n", encoding="utf-8")
    sets = [f"--{split}={tmp_path / split}.tsv" for split in ("train", "valid", "test")]
    assert cli("prepare", "--like", MODEL, *sets, "--out", tmp_path / "data").status == 0
    data = DataFolder(tmp_path / "data")
    found = [data.target_codec.decode(*data.text_ids(split, "de")) for split in ("train", "valid", "test")]
    assert found == ['A "one" ⁇', 'A "two" ⁇', "⁇ ⁇six⁇ ⁇"]
    assert (data.sources("train"), data.references("valid")) == (["a naive one"], [["À “two” 東"]])
