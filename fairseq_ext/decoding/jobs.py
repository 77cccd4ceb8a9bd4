"""Translating sentences, again where the model has lost protected text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from fairseq_ext.decoding import pieces
from fairseq_ext.decoding.drafts import Draft, combined
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece
from fairseq_ext.decoding.search import Hypothesis
from fairseq_ext.decoding.search.constrained import Term
from fairseq_ext.decoding.translation import Alignment, IdPair
from fairseq_ext.text.protected.job import Job
from fairseq_ext.text.protected.placing import Attention, token_ranges
from fairseq_ext.text.protected.protector import Protector
from fairseq_ext.text.protected.stand_ins import copies_of
from fairseq_ext.text.sentences import missing_stop
from fairseq_ext.utils.defaults import UNK
from fairseq_ext.utils.errors import UserError

MOST_COST = 3.0  # in nats; a translation that a term makes this much less likely has been garbled by it
_WORD = re.compile(r"\w+")
Place = tuple[int, int]  # the number of a line, and of a sentence in it


class _Request(NamedTuple):
    """A text for the model: an attempt at a sentence, or a phrase of it."""

    text: str
    place: Place
    terms: Sequence[str] = ()  # that its translation must hold
    whole_beam: bool = False  # whether more drafts than `nbest` are of use


@dataclass
class _Task:
    """A job with its drafts."""

    place: Place
    job: Job
    drafts: list[Draft] = field(default_factory=list)  # of its best attempt

    def offer(self, drafts: list[Draft], samples: bool = False) -> None:
        """Keep the drafts of the latest attempt from its most faithful one on, if that is the best so far."""
        first = self.job.accept([draft.text for draft in drafts[: 1 if samples else None]])
        if first is not None:
            self.drafts = drafts[first:]


@dataclass(frozen=True)
class JobRunner:
    """Runs the jobs of one call, with a translator's `hypotheses` and `align`."""

    protector: Protector
    search: Callable[[Sequence[Piece], Options, bool], dict[Piece, list[Hypothesis]]]
    align: Callable[[Sequence[IdPair]], dict[IdPair, Alignment]]
    longest: int  # tokens in a piece

    def run(self, jobs: Sequence[tuple[Place, Job]], options: Options, progress: bool) -> list[list[Draft]]:
        """Return the n-best list of each job."""
        if not jobs:  # The search refuses options that do not suit the model, even without text.
            self.search([], options, False)
        tasks = [_Task(*each) for each in jobs]
        self._attempt(tasks, options, progress)
        if self.protector.glossary:
            self._add_terms(tasks, options)
        for task in tasks if options.nbest == 1 else ():
            del task.drafts[1:]
        drafts = ((task, draft) for task in tasks if task.job.best for draft in task.drafts)
        attention = self._attention(
            [(task, each) for task, each in drafts if task.job.review(each.text).has_gaps]
        )
        phrases = self._phrases(tasks, options)
        return [_restored(*each, attention, options) for each in zip(tasks, phrases, strict=True)]

    def _attempt(self, tasks: Sequence[_Task], options: Options, progress: bool = False) -> None:
        """Translate each sentence until nothing is lost, or its attempts run out."""
        while tasks := [task for task in tasks if not task.job.done]:
            requests = [
                _Request(task.job.next_attempt(), task.place, (), task.job.is_checked) for task in tasks
            ]
            for task, drafts in zip(tasks, self._drafts(requests, options, progress), strict=True):
                task.offer(drafts, options.samples)
            progress = False

    def _add_terms(self, tasks: Sequence[_Task], options: Options) -> None:
        """Search again for translations that lack a glossary's term, with the terms required.

        That lets the grammar fit the term, but may garble the sentence, or only add the term. Such a
        term later replaces the model's own word, which the attention shows. Without attention it gets a stand-in.
        """
        tasks = [task for task in tasks if task.job.best and task.job.best.missing_terms]
        requests = [
            _Request(task.job.repeat_best(), task.place, [term.text for term in task.job.source.terms])
            for task in tasks
        ]
        fitting = []
        for task, drafts in zip(tasks, self._drafts(requests, options), strict=True):
            # Terms that are already in subwords can be joined by the search alone.
            if not self.protector.source.subwords:
                task.job, task.drafts = Job(replace(task.job.source, terms=())), drafts
            elif _fits(drafts[0], task.drafts[0]):
                fitting.append((task, drafts))
        attention = self._attention([(task, task.drafts[0]) for task, _ in fitting])
        for task, drafts in fitting:
            own = task.job.review(task.drafts[0].text).own_words(attention.get(task.drafts[0].pieces))
            if not any(copies_of(words, drafts[0].text) for words in own):
                task.offer(drafts)
        tasks = [task for task in tasks if task.job.best and task.job.best.missing_terms]
        attention = self._attention([(task, task.drafts[0]) for task in tasks])
        tasks = [task for task in tasks if task.drafts[0].pieces not in attention]
        for task in tasks:
            task.job.hide_missing_terms()
        self._attempt(tasks, options)

    def _attention(self, wanted: Sequence[tuple[_Task, Draft]]) -> dict[tuple[IdPair, ...], Attention]:
        """Return the attention behind these drafts, by their pieces, where the model can give it."""
        wanted = [(task, draft) for task, draft in wanted if len(draft.pieces) == 1]
        try:
            aligned = self.align([draft.pieces[0] for _, draft in wanted])
        except UserError:  # Older ONNX folders, and decoders without cross-attention, have none.
            return {}
        found = {}
        for task, draft in wanted:
            alignment = aligned[draft.pieces[0]]
            source = token_ranges(alignment.source, task.job.repeat_best())
            found[draft.pieces] = Attention(
                source, token_ranges(alignment.target, draft.text), alignment.weights
            )
        return found

    def _phrases(self, tasks: Sequence[_Task], options: Options) -> list[dict[int, str]]:
        """Translate the text inside each sentence's tags on its own, which helps to place the tags."""
        sources = [task.job.source for task in tasks]
        phrases = [source.sentence.phrases() if source.sentence.marks else {} for source in sources]
        requests = [
            _Request(source.tags + text + missing_stop(text), task.place, self.protector.terms_in(text))
            for task, source, texts in zip(tasks, sources, phrases, strict=True)
            for text in texts.values()
        ]
        found = self._drafts(requests, Options(on_step=options.on_step))
        return [{index: next(found)[0].text for index in texts} for texts in phrases]

    def _drafts(
        self, requests: Sequence[_Request], options: Options, progress: bool = False
    ) -> Iterator[list[Draft]]:
        """Yield the drafts of each request, best first."""
        target = self.protector.target
        rows = self.protector.encode([request.text for request in requests])
        by_request = [self._pieces(*each, options) for each in zip(requests, rows, strict=True)]
        found = self.search(list(chain.from_iterable(by_request)), options, progress)
        for request, its_pieces in zip(requests, by_request, strict=True):
            count = options.width if request.whole_beam or options.nbest > 1 else 1
            parts = [[Draft.of(piece, each) for each in found[piece][:count]] for piece in its_pieces]
            yield [
                draft._replace(text=target.decode([id_ for _, ids in draft.pieces for id_ in ids]))
                for draft in combined(parts, "".join, options, count)
            ]

    def _pieces(self, request: _Request, ids: list[int], options: Options) -> list[Piece]:
        """Cut a request into pieces, each with the terms that it calls for and its seed."""
        source, terms, found = self.protector.source, self._spelt(request.terms), []
        rows = pieces.cut(ids, source, self.longest, request.place[0])
        for index, row in enumerate(rows):
            here = self.protector.terms_in(source.decode(row)) if terms and len(rows) > 1 else terms
            wanted = {terms[term] for term in here if term in terms}
            # The search meets a term that begins another along with that one.
            longest = (a for a in wanted if not any(a != b and b[: len(a)] == a for b in wanted))
            seed = (options.seed, *request.place, index) if options.samples else ()
            found.append(Piece(row, tuple(sorted(longest)), seed))
        return found

    def _spelt(self, terms: Sequence[str]) -> dict[str, Term]:
        """Return the ids of target terms."""
        rows = self.protector.target.encode(terms) if terms else []
        spelt = dict(zip(terms, map(tuple, rows), strict=True))
        for term, ids in spelt.items():
            if UNK in ids or not ids:
                raise UserError(
                    f"the model's vocabulary cannot spell the term {term}; remove it from the glossary"
                )
        return spelt


def _fits(required: Draft, free: Draft) -> bool:
    """Tell whether a required term took the place of the model's own word, without garbling the sentence."""
    only_added = {*_WORD.findall(free.text.casefold())} <= {*_WORD.findall(required.text.casefold())}
    return not only_added and required.log_probability > free.log_probability - MOST_COST


def _restored(
    task: _Task, phrases: dict[int, str], attention: dict[tuple[IdPair, ...], Attention], options: Options
) -> list[Draft]:
    """Restore the protected text in a task's drafts, until there are `nbest` that differ."""
    job, found = task.job, dict[object, Draft]()
    for index, draft in enumerate(task.drafts):
        if job.best or job.source.sentence.marks:
            text = job.review(draft.text).restored(phrases, attention.get(draft.pieces))
        else:
            text = job.source.cased(draft.text)
        found.setdefault(index if options.samples else text, draft._replace(text=text))
        if len(found) == options.nbest:
            break
    return list(found.values())
