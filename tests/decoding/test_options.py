"""Ensembles, n-best lists, sampling, blocking, glossaries and scores, against fairseq-generate where it can."""

import json
import math
import re

import numpy as np
import pytest

import fairseq_ext
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece
from fairseq_ext.text.glossary import Glossary
from fairseq_ext.utils.errors import UserError
from tests.helpers import fairseq, train

LINES = ["The man sees the dog.", "We sleep.", "Today my friend has bought the big book."]


@pytest.fixture(scope="module")
def stock(toy_data, tmp_path_factory):
    flags = "--arch transformer --task deep_translation --encoder-layers 1 --decoder-layers 1 --max-update 20"
    return train(toy_data, tmp_path_factory.mktemp("stock"), flags)


@pytest.fixture(scope="module")
def translator(toy_model):
    return fairseq_ext.load(toy_model)


def generated(toy_data, models, flags):
    """For each test line, the texts and scores of fairseq's own search."""
    codec, found = DataFolder(toy_data).target_codec, {}
    ids = {symbol: id_ for id_, symbol in enumerate(["<s>", "<pad>", "</s>", "<unk>", *codec.symbols])}
    output = fairseq(
        "generate", toy_data, "--path", ":".join(map(str, models)), "--num-workers", 0, *flags.split()
    )
    for index, score, pieces in re.findall(r"^H-(\d+)\t(\S+)\t(.*)$", output, re.M):
        found.setdefault(int(index), []).append(
            (codec.decode([ids[each] for each in pieces.split()]), float(score))
        )
    return [found[index] for index in sorted(found)]


@pytest.mark.parametrize(
    ("ensemble", "flags"),
    [
        (False, "--beam 3 --nbest 3 --lenpen 0.5 --no-repeat-ngram-size 2 --min-len 12 --temperature 0.8"),
        (False, "--beam 1 --nbest 1 --sampling --sampling-topk 1"),
        (True, "--beam 2 --nbest 2"),
    ],
)
def test_it_agrees_with_fairseq_generate(cli, toy_data, toy_model, stock, ensemble, flags):
    models, flags = [toy_model, *[stock] * ensemble], f"{flags} --max-len-a 0 --max-len-b 16"
    outcome = cli("translate", *models, "--input", toy_data / "raw/test.en", "--json", *flags.split())
    ours = list(map(json.loads, outcome.out.splitlines()))
    for line, theirs in zip(ours, generated(toy_data, models, flags), strict=True):
        assert [each["text"] for each in line["nbest"]] == [text for text, _ in theirs]
        assert [each["score"] for each in line["nbest"]] == pytest.approx(
            [score for _, score in theirs], abs=1e-4
        )
        assert line == line["nbest"][0] | {"nbest": line["nbest"]}


@pytest.mark.parametrize("ensemble", [False, True])
def test_pairs_score_as_in_fairseq_generate(cli, toy_data, toy_model, stock, ensemble):
    models, raw = [toy_model, *[stock] * ensemble], toy_data / "raw"
    outcome = cli("score-pairs", *models, "--source", raw / "test.en", "--target", raw / "test.de")
    theirs = [score for ((_, score),) in generated(toy_data, models, "--score-reference")]
    assert list(map(float, outcome.out.split())) == pytest.approx(theirs, abs=1e-4)


def test_a_stock_model_gives_alignments(toy_model, stock):
    for models in [stock], [toy_model, stock]:
        ((best,),) = fairseq_ext.load(models).search(LINES[:1], max_len_a=0, max_len_b=5, alignments=True)
        (alignment,) = best.alignments
        assert alignment.weights.shape == (len(alignment.target), len(alignment.source))
        assert ((alignment.weights.sum(1) > 0) & (alignment.weights.sum(1) < 1)).all()


def test_pairs_that_cannot_be_scored(cli, toy_data, toy_model, translator, warned):
    files = "--source", toy_data / "raw/test.en", "--target", toy_data.parent / "text/train.de"
    assert cli("score-pairs", toy_model, *files).refused("number of lines")
    for protect in True, False:
        scores = translator.score_pairs(["", "dog " * 2000, " "], ["", "Hund", "Hund"], protect=protect)
        assert scores == [-math.inf] * 3 and warned("too long", "line 2")
    assert translator.score_pairs([], []) == []


def test_a_keyword_is_any_name_of_a_search_flag(translator):
    assert translator.options(top_k=3, top_p=0.5) == translator.options(sampling_topk=3, sampling_topp=0.5)
    with pytest.raises(UserError, match="int8= is no option"):
        translator.translate(LINES, int8=True)


def test_every_line_has_as_many_translations(cli, toy_model, translator, tmp_path):
    lines = [" ".join(LINES[:2]), "", "42"]
    (tmp_path / "in").write_text("\n".join(lines))
    assert cli("translate", toy_model, "--input", tmp_path / "in", "--nbest", 6).out.count("\n") == 18
    both = translator.search(lines, nbest=6)[0]
    assert len({each.text for each in both}) == 6 and both == sorted(both, key=lambda each: -each.score)
    assert [[each.text for each in nbest] for nbest in translator.search(lines[1:], nbest=6)] == [
        [""],
        ["42"],
    ]


def test_samples_follow_the_seed_and_the_line_alone(translator):
    lines = LINES * 3
    drawn = translator.translate(lines, sampling=True, seed=5)
    assert len(set(drawn)) > 6
    assert drawn == translator.translate(lines, sampling=True, seed=5, max_tokens=1)
    assert drawn[4:] == translator.translate(lines[4:], sampling=True, seed=5, first_number=5)
    assert drawn != translator.translate(lines, sampling=True, seed=6)


@pytest.mark.parametrize("cut", [{"sampling": True}, {"sampling_topk": 3}, {"sampling_topp": 0.5}], ids=str)
def test_first_tokens_are_drawn_as_often_as_the_model_says(translator, cut):
    (ids,), size = translator.source.encode(LINES[:1]), 4 + len(translator.target.symbols)
    expected = np.exp(translator.engine.score(np.array([[*ids, 2]] * size), np.arange(size)[:, None])[:, 0])
    expected[[1, 2]] = 0
    order = np.argsort(-expected)
    kept = (
        cut.get("sampling_topk") or np.searchsorted(expected[order].cumsum(), cut.get("sampling_topp", 2)) + 1
    )
    expected[order[kept:]] = 0
    options = Options(nbest=1000, max_len_a=0, max_len_b=1, **cut)
    (drawn,) = translator.hypotheses([Piece(tuple(ids), seed=(1,))], options).values()
    counts = np.bincount([each.tokens[0] for each in drawn], minlength=size)
    assert not counts[expected == 0].any()
    assert np.abs(counts / 1000 - expected / expected.sum()).max() < 0.05


@pytest.mark.parametrize(
    "options",
    [{}, {"beam": 1, "max_len_a": 0, "max_len_b": 1}, {"nbest": 3, "no_repeat_ngram_size": 2}],
    ids=str,
)
def test_terms_appear_as_whole_words(translator, options):
    terms = {
        "dog": "Katze",
        "the man": "kleine Lehrerin",
        "man": "Vogel",
        "book": "Hund Hund Hund",
        "Today": "Hund",
    }
    wanted = [["Katze", "kleine Lehrerin"], [], ["Hund Hund Hund"]]
    found = translator.search(LINES, terms=terms, **options)
    for own, needed in zip(found, wanted, strict=True):
        assert all(re.search(rf"\b{term}\b", each.text) for each in own for term in needed), own
    assert [each.text for each in found[1]] == [
        each.text for each in translator.search(LINES[1:2], **options)[0]
    ]


def test_a_term_that_the_model_writes_anyway_costs_nothing(translator):
    ((free,),) = translator.search(LINES[:1])
    ((bound,),) = translator.search(LINES[:1], terms={"dog": free.text.split()[1]})
    assert bound.score >= free.score - 1e-4


def test_a_glossary_as_spreadsheets_save_it(tmp_path):
    (tmp_path / "g").write_bytes('\ufeffUS\tUSA\t\r\n\r\n"a, b"\t"x ""y"""\r\n电脑 \tRechner'.encode())
    glossary = Glossary.read(tmp_path / "g")
    assert [term.text for term in glossary.find("Tell us of A, B in the US.")] == ['x "y"', "USA"]
    assert [term.text for term in glossary.find("bus, USB, 我的电脑")] == ["Rechner"]
    for text, named in ("dog,Hund", "line 1.*tab"), ("dog\tHund\ndog\tKöter", "line 2.*already"):
        (tmp_path / "g").write_text(text)
        with pytest.raises(UserError, match=named):
            Glossary.read(tmp_path / "g")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--beam 2 --nbest 5", "--nbest"),
        ("--sampling --beam 3", "--beam"),
        ("--top-p 1.5", "--sampling-topp"),
        ("--seed 3", "--sampling"),
        ("--no-repeat-ngram-size 1", "--no-repeat-ngram-size"),
        ("--min-len 5000", "--min-len"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, toy_data, toy_model, flags, named):
    assert cli("translate", toy_model, "--input", toy_data / "raw/test.en", *flags.split()).refused(named)


@pytest.mark.parametrize("lenpen", [1000, -1000, 60])
def test_a_length_penalty_that_overflows_is_refused(translator, lenpen):
    for options in {}, {"sampling": True}, {"terms": {"dog": "Katze"}}:
        with pytest.raises(UserError, match="--lenpen"):
            translator.translate(LINES, lenpen=lenpen, **options)
    with pytest.raises(UserError, match="--lenpen"):
        translator.score_pairs(LINES, LINES, lenpen=lenpen)
