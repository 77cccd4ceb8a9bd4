"""What a translation has made of a sentence's protected text, and its repair."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from fairseq_ext.text.capitals import to_capitals
from fairseq_ext.text.protected.comparison import MOST_EXAMINED, Comparison, compare, is_miscopy
from fairseq_ext.text.protected.figures import Figure, may_hold_figures
from fairseq_ext.text.protected.numerals import Numerals, numerals_of
from fairseq_ext.text.protected.patterns import set_apart
from fairseq_ext.text.protected.placing import Attention, Placer
from fairseq_ext.text.protected.sentence import Sentence
from fairseq_ext.text.protected.stand_ins import NUMBERS, copies_of, is_respelt, range_shown, with_stand_ins
from fairseq_ext.text.spans import Range, Span, blanked, spliced


class Model(NamedTuple):
    """What the protection of text must know of a model."""

    source_language: str
    target_language: str
    stand_ins: Collection[str]  # those that both vocabularies can spell
    lowercase: bool  # whether it writes no capitals

    def numerals(self) -> tuple[Numerals, Numerals]:
        return numerals_of(self.source_language), numerals_of(self.target_language)

    def cased(self, word: str) -> str:
        return word.lower() if self.lowercase else word


@dataclass
class Source:
    """A sentence, with all that its translation must hold."""

    sentence: Sentence
    model: Model
    tags: str = ""  # the model's symbols that lead the line, which each of its sentences gets
    in_capitals: bool = False  # whether the sentence was, before it was put in ordinary case
    terms: Sequence[Span] = ()  # of a glossary, with their target terms
    figures: Sequence[Figure] = ()

    def shown(self, stand_ins: Mapping[Span, str]) -> str:
        """Return the text for the model."""
        return self.tags + with_stand_ins(self.sentence.text, stand_ins)

    def cased(self, text: str) -> str:
        return to_capitals(text, self.model.target_language) if self.in_capitals else text


class Review:
    """One translation of a source, which the model was shown with these stand-ins."""

    def __init__(self, source: Source, stand_ins: Mapping[Span, str], translation: str) -> None:
        self.source, self.stand_ins, self.translation = source, stand_ins, translation
        cased = source.model.cased
        self.copies = {
            span: self._copies_of(each) for span, each in stand_ins.items() if span.kind != "symbol"
        }
        self.copies |= self._conjunctions()
        terms = [term for term in source.terms if term not in stand_ins]
        places = {text: copies_of(cased(text), translation) for text in {term.text for term in terms}}
        self.missing_terms = [term for term in terms if not places[term.text]]
        self._rest = blanked(translation, chain(*self.copies.values(), *places.values()))

        self._figures = [each for each in source.figures if not self.copies.get(each)]
        self._numbers = {span: stand_in for span, stand_in in stand_ins.items() if stand_in.isdigit()}
        self.comparison = Comparison()
        if source.figures or self._numbers:
            self.comparison = compare(
                self._figures, source.sentence.text, self._rest, source.model.numerals()
            )
        self._respelt = [
            span for span, each in stand_ins.items() if is_respelt(each, source.sentence.text, self._rest)
        ]
        self.failed = sorted(set(self._failed()), key=lambda span: span.start)

    def faults(self) -> tuple[int, int, int]:
        """Return counts by which translations can be ranked, the gravest first."""
        return len(self.failed), sum(map(len, self.comparison)) + len(self._respelt), len(self.missing_terms)

    def only_omits_numbers(self) -> bool:
        """Tell whether plain numbers are all that failed, and no others stand in their place, in digits or words."""
        if (
            self.stand_ins
            or self.comparison.invented
            or any(span.kind not in ("number", "year") for span in self.failed)
        ):
            return False
        source, target = self.source.model.numerals()
        known = {
            1,
            *source.words_in(self.source.sentence.text),
            *(part.amount for each in self.source.figures for part in each.parts or [each]),
        }
        return target.words_in(self.translation) <= known

    @property
    def has_gaps(self) -> bool:
        """Whether the repair may have to find a place for something."""
        return bool(self.missing_terms or self.comparison.lost or not all(self.copies.values()))

    def restored(self, phrases: Mapping[int, str], attention: Attention | None = None) -> str:
        """Return the translation with all spans, marks, figures and terms. `phrases` are those of the sentence.

        Only stand-ins, miscopied figures and the model's words for a glossary's terms are replaced.
        """
        source = self.source
        placer = Placer(source.sentence.text, self.translation, attention)
        edits = placer.marks(source.sentence.marks, phrases)
        miscopies, lost, slots = (
            self.comparison.miscopies(),
            set(self.comparison.lost),
            set(source.sentence.spans),
        )
        gaps = []
        for span in sorted({*self.copies, *lost}, key=lambda span: span.start):
            text = self._written(span) if isinstance(span, Figure) else span.text
            text = text if span in slots else source.cased(text)
            if found := self.copies.get(span):
                start, end = found[0]
                edits.append(Span(start, end, set_apart(text, self._rest[:start], self._rest[end:])))
                edits += [
                    Span(start - (self.translation[start - 1] == " "), end, "") for start, end in found[1:]
                ]
            elif isinstance(span, Figure) and (wrong := miscopies.get(span)):
                edits.append(replace(wrong, text=source.cased(self._written(span, wrong))))
            elif span in lost or not isinstance(span, Figure):
                gaps.append((span, text))
        edits += self._term_edits(placer)
        edits += [
            placer.insertion(span, text, self._range(span, index)) for index, (span, text) in enumerate(gaps)
        ]
        return spliced(self.translation, edits, source.cased).strip()

    def own_words(self, attention: Attention | None) -> list[str]:
        """Return what the model wrote for the missing terms, as far as the attention shows it."""
        edits = self._term_edits(Placer(self.source.sentence.text, self.translation, attention))
        return [self.translation[edit.start : edit.end] for edit in edits if edit.start < edit.end]

    def _written(self, figure: Figure, miscopy: Figure | None = None) -> str:
        """Return a figure for the translation, without its currency if that stands beside the miscopy."""
        has_currency = miscopy and not miscopy.sign and self._names_currency(figure)
        return figure.written(self.source.model.numerals()[1], with_currency=not has_currency)

    def _names_currency(self, figure: Figure) -> bool:
        return self.source.model.numerals()[1].names_currency(self.translation, figure.sign)

    def _range(self, span: Span, index: int) -> Range | None:
        """Return where the model saw a span. Only the first few of a sentence are worth the time."""
        if index >= MOST_EXAMINED or self.stand_ins.get(span) == "":
            return None
        start, end = range_shown(span, self.source.sentence.text, self.stand_ins)
        return start + len(self.source.tags), end + len(self.source.tags)

    def _term_edits(self, placer: Placer) -> Iterator[Span]:
        """Put each missing term in place of the words that the model wrote for it, or else insert it."""
        rest, placed = self._rest, set()
        for index, term in enumerate(self.missing_terms):
            text, shown = self.source.cased(term.text), self._range(term, index)
            if shown and (words := placer.words_for(shown, rest)):
                rest = blanked(rest, [words])
                yield Span(*words, text)
            elif text not in placed:
                yield placer.insertion(term, text, shown)
            placed.add(text)

    def _copies_of(self, stand_in: str) -> list[Range]:
        """Find a stand-in in the translation, where a number may be spelt out."""
        found = copies_of(self.source.model.cased(stand_in), self.translation, genitive=True)
        if stand_in in NUMBERS:
            found += self.source.model.numerals()[1].find_spelt(self.translation, int(stand_in))
        return sorted(found)

    def _conjunctions(self) -> dict[Span, list[Range]]:
        """Find the "and" that stands for each symbol, if the translation has as many as the model was shown."""
        symbols = [span for span, stand_in in self.stand_ins.items() if span.kind == "symbol" and stand_in]
        if not symbols:
            return {}
        source, target = (numerals.conjunction for numerals in self.source.model.numerals())
        real = (start for start, _ in copies_of(source, self.source.sentence.text))
        starts, found = (
            sorted([*real, *(symbol.start for symbol in symbols)]),
            copies_of(target, self.translation),
        )
        places = dict(zip(starts, found, strict=True)) if len(found) == len(starts) else {}
        return {symbol: [places[symbol.start]] for symbol in symbols if places}

    def _failed(self) -> Iterator[Span]:
        """Yield the spans and figures that call for another attempt."""
        for span, found in self.copies.items():
            if len(found) > 1 or not (found or isinstance(span, Figure)):  # The comparison judges a figure.
                yield span
        yield from self._respelt
        # A search that required such a term would leave the model's miscopy of its figure beside it.
        yield from (term for term in self.missing_terms if may_hold_figures(term.text))
        lost, invented = self.comparison
        sure = sum(
            is_miscopy(figure.text, wrong.text) and self._names_currency(figure)
            for figure, wrong in self.comparison.miscopies().items()
        )
        if len(lost) == len(invented) == sure:
            return
        wholes = {part: each for each in self._figures for part in each.parts}
        yield from (wholes.get(each, each) for each in lost)
        # A number that was copied may have been miscopied as well.
        read: dict[Span, str] = {each: each.text for each in self._figures[:MOST_EXAMINED]}
        for span, text in (read | self._numbers).items():
            if any(is_miscopy(text, each.text) for each in invented[:MOST_EXAMINED]):
                yield span
