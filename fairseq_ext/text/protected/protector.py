"""The preparation of lines and of given pairs for a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import regex

from fairseq_ext.text import capitals
from fairseq_ext.text.glossary import Glossary
from fairseq_ext.text.languages import base_language
from fairseq_ext.text.protected import patterns, stand_ins
from fairseq_ext.text.protected.cells import Cells
from fairseq_ext.text.protected.figures import Figure, may_hold_figures, whole_figures_in, without_codes
from fairseq_ext.text.protected.job import Job
from fairseq_ext.text.protected.messages import Messages, find_messages
from fairseq_ext.text.protected.review import Model, Source
from fairseq_ext.text.protected.sentence import (
    Sentence,
    sentences_of,
    take_apart,
    without_half_pairs,
    without_list_marker,
)
from fairseq_ext.text.sentences import has_words, list_marker
from fairseq_ext.text.spans import SLOT, Span, blanked, spliced
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.unknown import respelt, unspellable
from fairseq_ext.utils.defaults import UNK


class Line(NamedTuple):
    """A line's translation is `prefix`, followed by the translations of its sentences."""

    prefix: str  # the indentation, or all of a line that is copied
    jobs: Sequence[Job] = ()


def describe(source: Codec, target: Codec) -> Model:
    """Return the facts about a model that follow from its vocabularies."""
    every = [*stand_ins.NAMES, *stand_ins.NUMBERS, *stand_ins.YEARS]
    spelt = zip(every, source.encode(every), target.encode(every), strict=True)
    usable = {each for each, source_ids, target_ids in spelt if UNK not in source_ids + target_ids}
    return Model(source.language, target.language, usable, target.lowercase)


def _protected(side: Sentence) -> tuple[list[str], list[str]]:
    """Return a sentence's spans and marks, whatever their order and spacing."""
    marks = "".join(mark.text for mark in side.marks)
    return sorted(span.text for span in side.spans), sorted(marks.replace(" ", ""))


@dataclass(frozen=True)
class Protector:
    """Prepares text for a model with these vocabularies."""

    source: Codec
    target: Codec
    model: Model
    protect: bool = True  # If not, lines are only split into sentences.
    split: bool = True
    patterns: Sequence[regex.Pattern[str]] = ()  # the user's, whose matches are spans
    glossary: Glossary | None = None

    def parts(self, line: str) -> Cells | Messages | None:
        """Return a line's cells, or else its ICU messages outside the user's patterns, if it has any."""
        if not (self.protect and ("{" in line or "|" in line or "\t" in line)):
            return None
        tags = self.source.leading_symbols(line)[0]
        if not tags and ("|" in line or "\t" in line):
            start = len(line) - len(line.lstrip())
            marker = start, start + len(list_marker(line[start:], self.source.language))
            spans = [(span.start, span.end) for span in self._find(line, self.source)]
            if (cells := Cells(line, blanked(line, [marker, *spans]))).texts:
                return cells
        kept = [span for span in self._users_spans(line) if "{" in span.text and "," in span.text]
        found = find_messages(blanked(line, ((span.start, span.end) for span in kept)))
        return Messages(line, found, tags) if found else None

    def terms_in(self, text: str) -> list[str]:
        """Return the target terms that a text calls for."""
        return [term.text for term in self.glossary.find(text)] if self.glossary else []

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that the model reads for these attempts or phrases."""
        return self.source.encode([respelt(text, self.source) for text in texts] if self.protect else texts)

    def line(self, line: str) -> Line:
        """Make a job of each sentence of a line."""
        tags, text = self.source.leading_symbols(line.strip())
        indentation, found = "", []
        if self.protect and text:
            indentation, found = line[: len(line) - len(line.lstrip())], self._find(text, self.source)
        whole = take_apart(text, found) if found else Sentence(text)
        if self.protect and not self._needs_model(whole.text) and (found or text.isprintable()):
            return Line(indentation + (line.strip() if tags else spliced(text, found)))
        sentences = sentences_of(whole, self.source.language, self.split)
        return Line(indentation, [self._job(each, tags, len(sentences) > 1) for each in sentences])

    def pair(self, source: str, target: str) -> tuple[str, str] | None:
        """Return a given pair as the model would meet it in translating, or None if the source would be copied.

        Sides that differ in their protected text stay as they are, so that the difference counts against them.
        """
        codecs = self.source, self.target
        sides = [
            without_list_marker(take_apart(text, self._find(text, codec)), codec.language)
            for text, codec in zip((source.strip(), target.strip()), codecs, strict=True)
        ]
        texts = [side.text for side in sides]
        if not self._needs_model(texts[0]):
            return None
        if _protected(sides[0]) != _protected(sides[1]):
            return source, target
        if self._in_capitals(texts[0]) and texts[1].replace("ß", "").isupper():
            sides = list(map(_in_ordinary_case, sides, codecs))
        free = stand_ins.unlike(texts[0], self.model.stand_ins)
        names = {span.text: name for span, name in stand_ins.choose(sides[0].spans, free).items()}
        source, target = (
            respelt(
                stand_ins.with_stand_ins(side.text, {span: names[span.text] for span in side.spans}), codec
            )
            for side, codec in zip(sides, codecs, strict=True)
        )
        return source, target

    def _find(self, text: str, codec: Codec) -> list[Span]:
        """Find the spans and marks of a line."""
        found = [
            each
            for each in patterns.built_in(text, base_language(codec.language))
            if each.text not in codec.whole
        ]
        unknown = unspellable(text, codec)
        terms = self._terms_with_spans(text, unknown) if found or unknown else ()
        found = patterns.merged(text, [*terms, *self._users_spans(text), *found])
        if unknown:  # A span or a mark keeps its own characters.
            rest = blanked(text, ((span.start, span.end) for span in found))
            found = patterns.merged(text, [*found, *unspellable(rest, codec)])
        return found

    def _users_spans(self, text: str) -> list[Span]:
        return [
            Span(match.start(), match.end(), match[0])
            for each in self.patterns
            for match in each.finditer(text)
            if match[0]
        ]

    def _terms_with_spans(self, text: str, unknown: Sequence[Span]) -> Iterator[Span]:
        """Yield the terms, such as Node.js and Acme®, that would not be found once the spans and marks are out."""
        for term in self.glossary.find(text, any_case=text.isupper()) if self.glossary else ():
            if any(patterns.built_in(part := text[term.start : term.end], "")) or (
                unknown and unspellable(part, self.source)
            ):
                yield term

    def _needs_model(self, text: str) -> bool:
        """Tell whether a text has words other than a list marker and codes."""
        return has_words(without_codes(text[len(list_marker(text, self.source.language)) :]))

    def _in_capitals(self, text: str) -> bool:
        return not self.source.lowercase and capitals.in_capitals(text)

    def _job(self, sentence: Sentence, tags: str, is_part: bool) -> Job:
        if self.protect:
            sentence = without_list_marker(sentence, self.source.language)
        if is_part:
            sentence = without_half_pairs(sentence)
        shouts = self._in_capitals(sentence.text)
        if self.protect and shouts:
            sentence = _in_ordinary_case(sentence, self.source)
        terms = tuple(self.glossary.find(sentence.text, any_case=shouts)) if self.glossary else ()
        figures: Sequence[Figure] = ()
        if self.protect and may_hold_figures(sentence.text):
            text = blanked(sentence.text, ((term.start, term.end) for term in terms))
            figures = whole_figures_in(text, self.model.numerals()[0])
        return Job(Source(sentence, self.model, tags, self.protect and shouts, terms, figures))


def _in_ordinary_case(sentence: Sentence, codec: Codec) -> Sentence:
    """Change the case of a sentence. Its length may change with it, so the spans are found again."""
    text = capitals.ordinary_case(sentence.text, codec)
    slots = (index for index, character in enumerate(text) if character == SLOT)
    spans = [
        replace(span, start=slot, end=slot + 1) for span, slot in zip(sentence.spans, slots, strict=True)
    ]
    return Sentence(text, spans, sentence.marks)
