"""Where in a translation to put what the model has not written: marks, and spans that it has lost."""

import bisect
import difflib
import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fairseq_ext.text.cleaning import UNSPACED
from fairseq_ext.text.protected.sentence import Mark
from fairseq_ext.text.spans import SLOT, Range, Span

_WORD = re.compile(
    rf"[{UNSPACED}{SLOT}]|(?<!\S)[&<>=|+]+(?!\S)|[^\W{UNSPACED}]+(?:(?:['’-]|(?<=\d)[.,:](?=\d))[^\W{UNSPACED}]+)*"
)
_PUNCTUATION = re.compile(r"[^\w ]{0,20}")
_LIKE_ENOUGH = 0.6  # of a phrase and its place in the translation, by difflib's ratio
_SURE = 0.4  # of a word's attention, from which it counts as the translation of what it attends to
_NEARLY = 0.8  # of the best word's attention, from which a neighbour belongs to it
_UNRELATED = 0.2  # of a token's attention, below which it translates something else
_LEAST_ON_WORDS = 0.25  # of a token's attention; less than this is too faint to scale up further
_ENDING = 2  # letters of a word that may be unrelated, as an inflection is
_SUBWORD_MARK = re.compile("^▁|@@$")


class Attention(NamedTuple):
    """The model's cross-attention, with each token's range in the text that it read or wrote."""

    source: Sequence[Range]
    target: Sequence[Range]
    weights: np.ndarray  # [T, S]

    def on(self, start: int, end: int) -> np.ndarray:
        """Return each target token's attention on a range of the source, [T]."""
        return self.weights[:, [first < end and start < last for first, last in self.source]].sum(1)


def token_ranges(tokens: Sequence[str], text: str) -> list[Range]:
    """Find subwords in their text. One that does not show there, such as a byte, gets the gap that is left."""
    found: list[Range | None] = []
    text, end = text.replace("İ", "I").lower(), 0
    for token in tokens:
        piece = _SUBWORD_MARK.sub("", token).lower()
        start = text.find(piece, end, end + len(piece) + len(tokens)) if piece else -1
        found.append((start, end := start + len(piece)) if start >= 0 else None)
    starts = accumulate((each[0] if each else len(text) for each in reversed(found)), min)
    ends = accumulate((each[1] if each else 0 for each in found), max)
    return [each or gap for each, gap in zip(found, zip(ends, list(starts)[::-1], strict=True), strict=True)]


class Placer:
    """Maps places in a sentence to places in its translation."""

    def __init__(self, source: str, translation: str, attention: Attention | None = None) -> None:
        self.source, self.translation, self.attention = source, translation, attention
        self.starts = [match.start() for match in _WORD.finditer(source)]
        self.words = [match.span() for match in _WORD.finditer(translation)]

    def place(self, offset: int, opens: bool) -> int:
        """Go as far through the translation's words as `offset` is through the source's.

        The place is the start of a word if `opens`, and else the end of one.
        """
        source, translation, words = self.source, self.translation, self.words
        if offset <= 0 or offset >= len(source) or not (words and self.starts):
            return 0 if offset <= 0 else len(translation)
        share = bisect.bisect_left(self.starts, offset) * len(words) / len(self.starts)
        if opens:
            return words[int(share)][0] if share < len(words) else len(translation)
        place = words[math.ceil(share) - 1][1] if share else 0
        punctuation = None if _WORD.match(source[offset - 1]) else _PUNCTUATION.match(translation, place)
        return punctuation.end() if punctuation else place

    def find(self, phrase: str) -> Range | None:
        """Find the run of the translation's words that is most like `phrase`."""
        wanted = _WORD.findall(phrase.lower())
        matcher = difflib.SequenceMatcher(None, b=" ".join(wanted), autojunk=False)
        best, found = _LIKE_ENOUGH, None
        for size in range(max(len(wanted) - 1, 1), len(wanted) + 2):
            for (start, _), (_, end) in zip(self.words, self.words[size - 1 :], strict=False):
                matcher.set_seq1(" ".join(_WORD.findall(self.translation[start:end].lower())))
                if matcher.quick_ratio() > best and (ratio := matcher.ratio()) > best:
                    best, found = ratio, (start, end)
        return found

    def marks(self, marks: Sequence[Mark], phrases: Mapping[int, str]) -> list[Span]:
        """Return the insertions of marks, in their order. `phrases` translate the text in pairs of tags."""
        places = [self.place(mark.offset, mark.opens) for mark in marks]
        for index, phrase in phrases.items():
            if found := self.find(phrase):
                moved = [*places[:index], *found, *places[index + 2 :]]
                places = moved if moved == sorted(moved) else places
        edits: list[Span] = []
        for mark, place in zip(marks, accumulate(places, max), strict=True):
            leads = mark.offset <= 0 or (mark.opens and place < len(self.translation))
            text = (
                mark.text
                if mark.offset <= 0 and edits
                else mark.text.lstrip()
                if leads
                else mark.text.rstrip()
            )
            edits.append(Span(place, place, text))
        return edits

    def words_for(self, shown: Range, free: str) -> Range | None:
        """Return the run of words that surely translates a range of what the model read.

        `free` is the translation, with slots where nothing may be replaced. A compound that also translates
        other words, as Autounfall does for "car", is not returned.
        """
        if not (self.attention and self.words):
            return None
        weights = self.attention.on(*shown)
        # Some models rest most of their attention on the end symbol or a prompt. A share leaves that out.
        shares = weights / self.attention.weights.sum(1).clip(_LEAST_ON_WORDS)
        tokens = list(zip(weights, shares, self.attention.target, strict=True))

        def parts(start: int, end: int) -> list[tuple[float, float, int]]:
            """Return the attention, its share and the letters of each token of a word."""
            return [(weight, share, b - a) for weight, share, (a, b) in tokens if a < end and start < b]

        def strength(start: int, end: int) -> float:
            """Return the attention of a word that may be replaced, and else 0."""
            weight, share, _ = max(parts(start, end), default=(0, 0, 0))
            return weight * (share > _SURE and SLOT not in free[start:end] and not free[start].isdigit())

        by_word = [strength(*word) for word in self.words]
        first = last = int(np.argmax(by_word))
        nearly = _NEARLY * by_word[first]
        while first and by_word[first - 1] > nearly:
            first -= 1
        while last + 1 < len(by_word) and by_word[last + 1] > nearly:
            last += 1
        found = self.words[first][0], self.words[last][1]
        is_compound = sum(letters for _, share, letters in parts(*found) if share < _UNRELATED) > _ENDING
        return found if max(by_word) and not is_compound else None

    def insertion(self, span: Span, text: str, shown: Range | None) -> Span:
        """Return the insertion of a lost span's text, before the word that attends most to where it was `shown`.

        Without attention, the share of the words decides. A symbol keeps to a word that it touched.
        """
        before, after = self.source[span.start - 1 : span.start], self.source[span.end : span.end + 1]
        if span.kind == "symbol" and (before + after).strip():
            place = self.place(span.end if span.start else 0, opens=not before.strip())
            return Span(place, place, text)
        if self.attention and self.words and shown:
            token_end = self.attention.target[int(self.attention.on(*shown).argmax())][1]
            place = max((end for _, end in self.words if end < token_end), default=0)
        else:
            place = self.place(span.end, opens=False) if span.start else 0
        return Span(place, place, f" {text}" if place else f"{text} ")
