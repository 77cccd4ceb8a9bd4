"""The first pass over training text: cleaning, filtering and tokenising it, a batch at a time."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice

from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.preparation.filters import Batch, Dropped, SeenLines
from fairseq_ext.corpus.preparation.options import PrepareOptions, Processing
from fairseq_ext.text.cleaning import clean
from fairseq_ext.text.languages import is_major_language, same_language
from fairseq_ext.text.tokenizers import tokenize
from fairseq_ext.utils.text import one_line

BATCH_CHARACTERS = 500_000
# A sentence of 1,023 tokens has far fewer. Longer lines are dropped before tokenising, which is slow on them.
MAX_CHARACTERS = 20_000
MAX_NAME = 20  # In characters. Names, numbers and labels are often the same in two languages.


def batches_of(pairs: Iterable[Row]) -> Iterator[Batch]:
    """Yield the sources and targets, in batches of bounded size."""
    sources, targets, characters = [], [], 0
    for source, target in pairs:
        sources.append(source)
        targets.append(target)
        characters += len(source) + len(target) + 2
        if characters >= BATCH_CHARACTERS:
            yield sources, targets
            sources, targets, characters = [], [], 0
    if sources:
        yield sources, targets


def training_text(
    pairs: Iterable[Row],
    held_out: Sequence[set[str]],
    seen: SeenLines,
    dropped: Dropped,
    options: PrepareOptions,
) -> Iterator[Batch]:
    """Yield the pairs that pass the filters, cleaned and tokenised for the subword model.

    `held_out` has each side's validation and test sentences in lower case, and `seen` the pairs of earlier sets.
    """
    # Within one language, as in correcting grammar, a sentence may rightly stay as it is.
    translates = all(map(is_major_language, options.languages)) and not same_language(*options.languages)

    def screened(raw: Batch) -> Batch:
        batch: Batch = [list(map(clean, side)) for side in raw]
        dropped.note(batch)
        if (
            options.like and options.like[0].imported
        ):  # It reads the text as it was, so that is carried along.
            batch = [*batch, *(list(map(one_line, side)) for side in raw)]
        batch = dropped.remove(batch, "empty", [not (a and b) for a, b in zip(*batch[:2], strict=True)])
        if dropped.identical and translates and not options.keep_copies:
            copies = [a == b and len(a) > MAX_NAME for a, b in zip(*batch[:2], strict=True)]
            batch = dropped.remove(batch, "copy", copies)
        if not options.keep_overlap:
            leaks = [
                a.lower() in held_out[0] or b.lower() in held_out[1] for a, b in zip(*batch[:2], strict=True)
            ]
            batch = dropped.remove(batch, "overlap", leaks)
        if not options.keep_duplicates:
            batch = dropped.remove(batch, "duplicate", seen.add(map("\n".join, zip(*batch[:2], strict=True))))
        huge = [len(a) > MAX_CHARACTERS or len(b) > MAX_CHARACTERS for a, b in zip(*batch[:2], strict=True)]
        return dropped.remove(batch, "too_long", huge)[-2:]

    for batch in _tokenized(map(screened, batches_of(pairs)), options):
        if options.length_unit == "words":
            words = [list(map(str.split, side)) for side in batch]
            batch = dropped.by_length(batch, words, options.max_length, options.max_ratio)
        yield batch


def _tokenize(batch: Batch, processing: Sequence[Processing]) -> Batch:
    return [tokenize(side, *arguments) for side, arguments in zip(batch, processing, strict=True)]


def _tokenized(batches: Iterator[Batch], options: PrepareOptions) -> Iterator[Batch]:
    """Tokenise the batches in order. Moses and jieba are slow, so processes share a large corpus."""
    head = list(islice(batches, 4))
    processing = options.text_processing
    if all(side[0] == "none" for side in processing) or options.workers == 1 or len(head) < 4:
        yield from (_tokenize(batch, processing) for batch in chain(head, batches))
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        options.workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        waiting: deque[Future[Batch]] = deque()
        for batch in chain(head, batches):
            waiting.append(pool.submit(_tokenize, batch, processing))
            if len(waiting) > 2 * options.workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
