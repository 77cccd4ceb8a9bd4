"""The shortlist: how it is learned, and decoding with it."""

from collections import Counter, defaultdict

import numpy as np
import pytest

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.cli import main
from fairseq_ext.corpus import lexicon
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece


@pytest.fixture(scope="module")
def listed(toy_data, toy_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("shortlist") / "model.pt"
    assert main(f"shortlist {toy_model} --data {toy_data} --output {path} --best 3 --frequent 5".split()) == 0
    return path


def test_the_counts_are_those_of_ibm_model_1(toy_data):
    data, odds = DataFolder(toy_data), defaultdict(lambda: 1.0)
    for _ in range(lexicon.ROUNDS):
        counts, totals = Counter(), Counter()
        for source, target in zip(data.dataset("valid", "en"), data.dataset("valid", "de"), strict=True):
            for word in target:
                for origin in source:
                    share = odds[origin, word] / sum(odds[each, word] for each in source)
                    counts[origin, word] += share
                    totals[origin] += share
        odds = {pair: count / totals[pair[0]] for pair, count in counts.items()}
    assert dict(lexicon.expected_links(data, "valid").todok().items()) == pytest.approx(
        dict(counts), abs=1e-3
    )


def test_it_finds_translations_and_leaves_the_weights_alone(listed, toy_model):
    translator = fairseq_ext.load(listed)
    (word,), (translation,) = translator.source.encode(["because"])[0], translator.target.encode(["weil"])[0]
    assert {word, translation} <= set(translator.engine.shortlist.translations[word])
    assert store.load(listed).fingerprint() == store.load(toy_model).fingerprint()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_each_sentence_keeps_to_its_own_words_in_any_batch(listed, toy_data, precision):
    translator, options = fairseq_ext.load(listed, precision=precision), Options(shortlist=True)
    pieces = [Piece(tuple(ids[:-1])) for ids in DataFolder(toy_data).source_ids("test")[:12]]
    together, shortlist = translator.hypotheses(pieces, options), translator.engine.shortlist
    for piece in pieces:
        best, own = (
            together[piece][0],
            {*shortlist.translations[list(piece.ids)].flat, *shortlist.always.nonzero()[0]},
        )
        assert set(best.tokens) <= own
        alone = translator.hypotheses([piece], options)[piece][0]
        assert best.score == pytest.approx(alone.score, abs=1e-4 if precision == "float32" else 0.05)
        assert precision == "int8" or np.array_equal(best.tokens, alone.tokens)


def test_a_shortlist_of_every_word_changes_nothing(listed, toy_data):
    translator, lines = fairseq_ext.load(listed), (toy_data / "raw/test.en").read_text().splitlines()
    translator.engine.shortlist = translator.engine.shortlist._replace(
        always=~np.zeros_like(translator.engine.shortlist.always)
    )
    assert translator.translate(lines, shortlist=True) == translator.translate(lines)


def test_a_model_without_one_says_how_to_get_it(cli, toy_model):
    assert cli("translate", toy_model, "--shortlist").refused("fairseq-ext shortlist")
