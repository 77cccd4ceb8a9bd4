"""A line as sentences of plain text, with its spans and marks taken out."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from fairseq_ext.text.cleaning import UNSPACED
from fairseq_ext.text.sentences import has_words, list_marker, split_sentences
from fairseq_ext.text.spans import SLOT, Span

_UNSPACED = re.compile(f"[{UNSPACED}]")
_OPENING = re.compile(r"<(?!/|!|%|br\b)(?!.*</).*(?<!/)>|!?\[")  # a tag, or the bracket of a link
_EMPHASIS = ("*", "_", "~")
_PAIRED_TAG = re.compile(r"<(?!br\b|!|%)[^<>]*(?<!/)>")
_STOPS = (". ", "! ", "? ", "। ", "؟ ", "。", "！", "？", "。 ", "！ ", "？ ")
_ENCLOSING = ('"“”„', "«»", "()", "（）", "[]", "「」")
_LONGEST_PHRASE, _MOST_PHRASES = 100, 20  # characters, and phrases in a sentence, that are looked for


class Mark(NamedTuple):
    offset: int  # in the text without marks
    text: str  # with the spaces beside it
    opens: bool = False  # whether it belongs to the word after it


@dataclass
class Sentence:
    text: str
    spans: Sequence[Span] = ()  # one for each SLOT
    marks: Sequence[Mark] = ()

    def phrases(self) -> dict[int, str]:
        """Return the text inside each innermost pair of tags, by the opening tag's index."""
        return {
            index: phrase
            for index, (first, second) in enumerate(pairwise(self.marks[: 2 * _MOST_PHRASES]))
            if first.opens and second.text.lstrip().startswith(("</", "]", *_EMPHASIS))
            if (phrase := self.text[max(first.offset, 0) : max(second.offset, 0)].strip()) != self.text
            if has_words(phrase) and len(phrase) <= _LONGEST_PHRASE and SLOT not in phrase
        }

    def part(self, start: int, end: int, spans: Sequence[Span], marks: Sequence[Mark]) -> "Sentence":
        """Return a range of the text as a sentence, with these spans and marks moved to match."""
        return Sentence(
            self.text[start:end],
            [replace(span, start=span.start - start, end=span.end - start) for span in spans],
            [mark._replace(offset=mark.offset - start) for mark in marks],
        )


def _afterthoughts(line: str, found: Sequence[Span]) -> int:
    """Return where the spans begin that trail the last sentence, as in "Read this. URL #topic"."""
    start = len(line)
    for span in reversed(found):
        if line[span.end : start].strip():
            break
        start = span.start
    return start if line.endswith(_STOPS, 0, start) else len(line)


def take_apart(line: str, found: Sequence[Span]) -> Sentence:
    """Take these spans and marks out of a line. Adjacent marks become one, unless the second opens a phrase."""
    parts: list[str] = []
    spans: list[Span] = []
    runs: list[list[Mark]] = []
    size, end, trailing = 0, 0, _afterthoughts(line, found)

    def append(text: str) -> None:
        """Add text, with a space where marks alone kept two words apart."""
        nonlocal size
        if (
            size
            and text[:1] not in " .,;:!?)]…"
            and (here := [run for run in runs[-2:] if run[0].offset == size])
        ):
            glued = text[0].isalnum() and not _UNSPACED.match(text) and parts[-1][-1] not in "([\"'„“‘«"
            if text[0].islower() and parts[-1][-1].isalpha() and all(len(run) == 1 for run in here):
                glued &= not _PAIRED_TAG.fullmatch(
                    here[-1][-1].text
                )  # It is inside a word, as in <u>F</u>ile.
            text = " " * (glued or " " in (here[0][0].text[0], here[-1][-1].text[-1])) + text
        parts.extend([text] if text else [])
        size += len(text)

    for span in found:
        between, end = line[end : span.start], span.end
        if span.kind != "mark" and span.start < trailing:
            append(between + SLOT)
            spans.append(replace(span, start=size - 1, end=size))
            continue
        append(between.rstrip())
        before, after = (" " * side.isspace() for side in (between[-1:], line[end : end + 1]))
        if (
            span.kind != "mark" and span.start == trailing
        ):  # Japanese has no space here, but English needs one.
            before = " "
        starts_emphasis = span.text[0] in _EMPHASIS and not line[span.start - 1 : span.start].strip(" ([\"'")
        opens = span.kind == "mark" and (starts_emphasis or bool(_OPENING.fullmatch(span.text)))
        if not (runs and runs[-1][0].offset == size and (runs[-1][-1].opens or not opens)):
            runs.append([])
        runs[-1].append(Mark(size, before + span.text + after, opens))
    append(line[end:])
    marks = [
        last._replace(text="".join(mark.text.rstrip() for mark in others) + last.text)
        for *others, last in runs
    ]
    return Sentence("".join(parts), spans, marks)


def _with_edges_as_marks(sentence: Sentence, start: int, end: int) -> Sentence:
    """Turn the text before `start` and after `end` into marks, unless no words would be left."""
    text = sentence.text
    if end - start == len(text) or not (has_words(text[start:end]) or sentence.spans):
        return sentence
    before = text[:start]
    if any(0 < mark.offset < start for mark in sentence.marks):  # That mark brings the space along.
        before = before.rstrip()
    marks = [mark for mark in (*sentence.marks, Mark(0, before), Mark(end, text[end:])) if mark.text]
    return sentence.part(start, end, sentence.spans, sorted(marks, key=lambda mark: mark.offset))


def without_list_marker(sentence: Sentence, language: str) -> Sentence:
    return _with_edges_as_marks(sentence, len(list_marker(sentence.text, language)), len(sentence.text))


def without_half_pairs(sentence: Sentence) -> Sentence:
    """Turn an unpaired quote or bracket at a sentence's edge into a mark, as it would confuse the model."""
    text = sentence.text
    odd = "".join(kind for kind in _ENCLOSING if sum(map(text.count, kind)) % 2)
    start = text.find(inner := text.strip(odd).strip())
    return _with_edges_as_marks(sentence, start, start + len(inner))


def sentences_of(whole: Sentence, language: str, split: bool) -> list[Sentence]:
    """Split a line that was taken apart, and give each sentence its spans and marks."""
    texts = [text.strip() for text in (split_sentences(whole.text, language) if split else [whole.text])]
    if texts == [whole.text]:
        return [whole]
    found, end, spans, marks = [], 0, deque(whole.spans), deque(whole.marks)
    for number, text in enumerate(texts, 1):
        start = whole.text.index(text, end)
        end, its_spans, its_marks = start + len(text), [], []
        while spans and spans[0].start < end:
            its_spans.append(spans.popleft())
        while marks and (number == len(texts) or marks[0].offset + marks[0].opens <= end):
            its_marks.append(marks.popleft())
        found.append(whole.part(start, end, its_spans, its_marks))
    return found
