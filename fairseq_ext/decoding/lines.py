"""The translator of raw lines, on any engine. Each line gets an answer, in the same order."""

import functools
import logging
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from fairseq_ext.decoding import pairs, pieces
from fairseq_ext.decoding.drafts import Draft, combined, joined
from fairseq_ext.decoding.jobs import JobRunner
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece
from fairseq_ext.decoding.prefixes import in_direction
from fairseq_ext.decoding.search import Engine, Hypothesis
from fairseq_ext.decoding.translation import Alignment, IdPair, Translation, align
from fairseq_ext.text.presplit import SplitText
from fairseq_ext.text.protected.protector import Line, Protector, describe
from fairseq_ext.text.protected.review import Model
from fairseq_ext.text.sentences import join_sentences
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError, shortened
from fairseq_ext.utils.text import one_line

logger = logging.getLogger(__name__)


def numbered(numbers: Sequence[int]) -> str:
    return f"{'lines' if numbers[1:] else 'line'} {shortened(numbers, 20)}"


def warn_of_capped(numbers: Sequence[int], text: str = "") -> None:
    if numbers:
        message = "warning: the length limit cut the translation of %s%s; see --max-len-a and --max-len-b"
        logger.warning(message, text and f"{text} ", numbered(numbers))


def _lines_of(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str):
        raise TypeError("give a list of lines, not one string")
    return list(map(one_line, lines))


class LineTranslator:
    def __init__(
        self,
        source: Codec,
        target: Codec,
        engine: Engine,
        splits_sentences: bool,
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        self.source, self.target, self.engine = source, target, in_direction(engine, source, target)
        self.splits_sentences = splits_sentences
        self.generation = generation or {}  # an imported model's own defaults for the options
        self.longest = pieces.longest_piece(self.engine)

    def options(self, **keywords: Any) -> Options:
        """Return the options that a search with these keywords has."""
        return Options.over(self.generation, keywords)

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """Return one translation for each line. The keywords are those of `search`."""
        if options.get("nbest", 1) != 1:
            raise UserError("translate gives one translation a line; call search for an n-best list")
        return [best.text for best, *_ in self.search(lines, **options)]

    def search(
        self,
        lines: Iterable[str],
        *,
        progress: bool = False,
        first_number: int = 1,
        alignments: bool = False,
        warn: bool = True,
        **keywords: Any,
    ) -> list[list[Translation]]:
        """Return up to `nbest` different translations of each line, best first. Samples come as they were drawn.

        `keywords` are the fields of `Options`. Messages and random numbers count the lines from `first_number`.
        With `alignments`, each translation carries the model's cross-attention. With `warn`, cut lines are logged.
        """
        options, lines = self.options(**keywords), _lines_of(lines)
        if not self.source.subwords:
            if options.split or options.protect_pattern:
                flag = "--split" if options.split else "--protect-pattern"
                raise UserError(f"this model reads text that is already in subwords; drop {flag}")
            self._split_text[0].refuse_raw(lines, first_number)
        runner = JobRunner(self._protector(options), self.hypotheses, self.align, self.longest)
        drafts = self._drafts(list(enumerate(lines, first_number)), runner, options, progress)
        if warn:
            warn_of_capped([number for number, (best, *_) in enumerate(drafts, first_number) if best.cut])
        wanted = [pair for nbest in drafts for each in nbest for pair in each.pieces] if alignments else []
        aligned = self.align(wanted, options.max_tokens)

        def translation(draft: Draft) -> Translation:
            found = tuple(aligned[pair] for pair in draft.pieces) if alignments else ()
            return Translation(draft.text, draft.score(options.lenpen), draft.cut, found)

        return [list(map(translation, nbest)) for nbest in drafts]

    def align(
        self, id_pairs: Sequence[IdPair], max_tokens: int = Decoding.max_tokens
    ) -> dict[IdPair, Alignment]:
        """Return the alignment of each source with its translation."""
        if not id_pairs:
            return {}
        function = functools.partial(align, self.engine, (self.source, self.target))
        lengths = {pair: max(map(len, pair)) + 1 for pair in sorted(set(id_pairs))}
        return dict(ChainMap(*pieces.in_batches(self.engine, function, lengths, max_tokens)))

    def score_pairs(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        lenpen: float = Decoding.lenpen,
        max_tokens: int = Decoding.max_tokens,
        protect: bool = True,
        protect_pattern: str | Sequence[str] = (),
        first_number: int = 1,
    ) -> list[float]:
        """Score each target as a translation of its source.

        A pair gets -inf if it is too long for the model, or if its source has no words and so needs no translation.
        """
        options = Options(
            lenpen=lenpen, max_tokens=max_tokens, protect=protect, protect_pattern=protect_pattern
        )
        sides = _lines_of(sources), _lines_of(targets)
        if len(sides[0]) != len(sides[1]):
            raise UserError(
                f"there are {len(sides[0]):,} sources and {len(sides[1]):,} targets; give as many of each"
            )
        shown = [pair if pair[0].strip() else None for pair in zip(*sides, strict=True)]
        if not self.source.subwords:
            for split_text, side in zip(self._split_text, sides, strict=True):
                split_text.refuse_raw(side, first_number)
        elif protect:
            shown = list(map(self._protector(options).pair, *sides))
        codecs = self.source, self.target
        found = iter(pairs.scores(self.engine, codecs, list(filter(None, shown)), lenpen, max_tokens))
        scores = [next(found) if pair else -math.inf for pair in shown]
        numbers = [index for index, pair in enumerate(shown) if pair and scores[index] == -math.inf]
        if too_long := [first_number + index for index in numbers]:
            logger.warning("warning: too long for the model, and so scored -inf: %s", numbered(too_long))
        return scores

    def hypotheses(
        self, wanted: Sequence[Piece], options: Options, progress: bool = False
    ) -> dict[Piece, list[Hypothesis]]:
        """Search on ids, without any processing of text."""
        found: dict[Piece, list[Hypothesis]] = {}
        batches = pieces.search(self.engine, wanted, options, functools.cache(self.target.ends_word))
        if not progress:  # even a hidden bar takes 3% of one sentence's time
            return {piece: nbest for batch in batches for piece, nbest in batch.items()}
        with tqdm(total=len(set(wanted)), unit="sentence", disable=None, leave=False) as bar:
            for batch in batches:
                found |= batch
                bar.update(len(batch))
        return found

    @functools.cached_property
    def _model(self) -> Model:
        return describe(self.source, self.target)

    @functools.cached_property
    def _split_text(self) -> list[SplitText]:
        return [SplitText(codec.symbols) for codec in (self.source, self.target)]

    def _protector(self, options: Options) -> Protector:
        if glossary := options.glossary():
            glossary.require_direction(self.source.language, self.target.language)
        return Protector(
            self.source,
            self.target,
            self._model,
            protect=options.protect and bool(self.source.subwords),
            split=self.splits_sentences if options.split is None else options.split,
            patterns=options.patterns(),
            glossary=glossary,
        )

    def _drafts(
        self, lines: Sequence[tuple[int, str]], runner: JobRunner, options: Options, progress: bool
    ) -> list[list[Draft]]:
        """Return the n-best list of each numbered line."""
        prepared = self._prepared(lines, runner, options)
        jobs = [
            ((number, index), job)
            for (number, _), (line, _) in zip(lines, prepared, strict=True)
            for index, job in enumerate(line.jobs)
        ]
        found = iter(runner.run(jobs, options, progress))
        join = functools.partial(join_sentences, language=self.target.language)
        nbests = []
        for line, branches in prepared:
            drafts = combined([*branches, *(next(found) for _ in line.jobs)], join, options, options.nbest)
            nbests.append(
                [each._replace(text=line.prefix + each.text) for each in drafts] if line.prefix else drafts
            )
        return nbests

    def _prepared(
        self, lines: Sequence[tuple[int, str]], runner: JobRunner, options: Options
    ) -> list[tuple[Line, Sequence[list[Draft]]]]:
        """Take each line apart, after translating its cells or the branches of its ICU messages.

        The branches also come as drafts without text, so that they count in the line's score.
        """
        protector = runner.protector
        messages = [protector.parts(text) for _, text in lines]
        branches = [
            (number, text)
            for (number, _), each in zip(lines, messages, strict=True)
            if each
            for text in each.texts
        ]
        found = iter(self._drafts(branches, runner, options, progress=False) if branches else ())
        prepared: list[tuple[Line, Sequence[list[Draft]]]] = []
        for (_, text), each in zip(lines, messages, strict=True):
            if each is None:
                prepared.append((protector.line(text), ()))
                continue
            draft = joined([next(found)[0] for _ in each.texts], each.assembled)
            line = Line(draft.text) if each.whole else protector.line(draft.text)
            prepared.append((line, [[draft._replace(text="")]]))
        return prepared
