"""A translator whose model follows a script."""

import numpy as np
import pytest

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.search import Hypothesis
from fairseq_ext.decoding.translation import Alignment
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.learning import count_words, learn_sentencepiece
from fairseq_ext.utils.defaults import EOS, SPECIALS
from fairseq_ext.utils.errors import UserError


class Scripted(LineTranslator):
    """`script` maps what the model reads to its beam, or is a function that does. Other texts are copied.

    `links` maps a word that the model writes to the word that it attends to. Without it there is no attention.
    """

    def __init__(self, source, target, script, links):
        self.source, self.target, self.script, self.links = source, target, script, links
        self.splits_sentences, self.longest, self.seen = bool(source.subwords), 400, []
        self.generation = {}

    def hypotheses(self, wanted, options, progress=False):
        return {piece: self._beam(piece) for piece in wanted}

    def _beam(self, piece):
        self.seen.append(text := self.source.decode(piece.ids))
        beam = self.script(text) if callable(self.script) else self.script.get(text, text)
        rows = self.target.encode([beam] if isinstance(beam, str) else beam)
        # A required term trails the sentence, at a high cost.
        rows = [np.array([*row, *(id_ for term in piece.terms for id_ in term), EOS]) for row in rows]
        costs = [
            np.full(len(row), -(rank + 1 + 20 * len(piece.terms)) / len(row)) for rank, row in enumerate(rows)
        ]
        return [Hypothesis(cost.mean(), row, cost.cumsum()) for row, cost in zip(rows, costs, strict=True)]

    def align(self, id_pairs, max_tokens=0):
        if id_pairs and self.links is None:
            raise UserError("no attention")
        return {pair: self._alignment(*pair) for pair in id_pairs}

    def _alignment(self, *sides):
        tokens = [[(*SPECIALS, *self.source.symbols)[id_] for id_ in ids] for ids in sides]
        words = []
        for side, ids in zip(tokens, sides, strict=True):
            split = self.source.decode(ids).split()
            words.append(
                [split[index - 1].strip(".") for index in np.cumsum([each[0] == "▁" for each in side])]
            )
        weights = np.array([[self.links.get(ours) == theirs for theirs in words[0]] for ours in words[1]])
        weights[:, [token == "." for token in tokens[0]]] = False
        return Alignment(*map(tuple, tokens), weights / np.maximum(weights.sum(1, keepdims=True), 1))


@pytest.fixture(scope="session")
def scripted():
    """Makes a `Scripted` whose vocabulary spells anything."""
    symbols, model = learn_sentencepiece(
        count_words([["I think that Tom is in the house with my dog."] * 9]), 1000
    )

    def make(script=None, languages="en de", links=None):
        codecs = (Codec(language, symbols, "sentencepiece", model) for language in languages.split())
        return Scripted(*codecs, script or {}, links)

    return make
