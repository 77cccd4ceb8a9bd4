"""The search with terms against a plain derivation, which takes one sentence and one candidate at a time."""

import numpy as np
import pytest

from fairseq_ext.decoding.search import SearchConfig
from fairseq_ext.decoding.search.constrained import Progress, search_with_terms
from fairseq_ext.utils.defaults import EOS, PAD

VOCABULARY = 12


def boundary(previous, token):
    """Every third token continues a word."""
    return previous == EOS or token == EOS or token % 3 > 0


class Tables:
    """A decoder whose log-probabilities [B, length, V, V] depend on the position and the last token."""

    def __init__(self, tables):
        self.tables = tables

    def step(self, rules):
        rows = np.arange(len(self.tables))[:, None]
        self.log_probs = self.tables[rows, rules.paths.shape[2] - 1, rules.paths[..., -1]]
        rules.apply(self.log_probs)

    def top(self, count):
        tokens = np.argsort(-self.log_probs)[..., :count]
        return self.at(tokens), tokens

    def at(self, tokens):
        return np.take_along_axis(self.log_probs, tokens, 2)

    def regroup(self, sentences, parents):
        self.tables = self.tables if sentences is None else self.tables[sentences]


def plain(table, terms, beam, nbest, limit):
    hypotheses, done = [(0, [EOS], Progress(tuple(terms)))], []
    for length in range(limit + 1):
        going = []
        for total, path, progress in hypotheses:
            log_probs = table[length, path[-1]]
            if not progress.unmet:
                done.append(((total + log_probs[EOS]) / (length + 1), [*path[1:], EOS]))
            best = [token for token in np.argsort(-log_probs).tolist() if token != PAD][: beam + 1]
            for token in {*best, *progress.wanted()} - {EOS}:
                if following := progress.after(path[-1], token, boundary):
                    going.append((total + log_probs[token], [*path, token], following))
        done, going = sorted(done, reverse=True)[:nbest], sorted(going, reverse=True)
        if len(done) == nbest and done[-1][0] >= going[0][0] / (length + 1):
            break
        banks = [progress.left() for _, _, progress in going]
        turns = sorted((banks[:place].count(bank), bank, place) for place, bank in enumerate(banks))
        hypotheses = [going[place] for _, _, place in turns[:beam]]
    return done


@pytest.mark.parametrize(("beam", "nbest"), [(3, 1), (10, 1), (10, 4), (20, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_the_search_equals_a_plain_one(beam, nbest, seed):
    terms = [[(4,)], [(5, 6), (7,)], [(8, 8, 9), (8, 4), (10, 11)], [(11, 5, 5)], [(4,)]]
    limits = [9, 6, 12, 3, 1]
    shape = len(terms), max(limits) + 1, VOCABULARY
    tables = np.log(np.random.default_rng(seed).dirichlet(np.ones(VOCABULARY), shape), dtype=np.float32)
    config = SearchConfig(beam, max(limits), limits=limits)
    found = search_with_terms(Tables(tables), terms, config, nbest, boundary)
    for ours, table, required, limit in zip(found, tables, terms, limits, strict=True):
        scores, paths = zip(*plain(table, required, beam, nbest, limit), strict=True)
        assert [each.tokens.tolist() for each in ours] == list(paths)
        assert [each.score for each in ours] == pytest.approx(scores)
