"""Pieces, the rows of ids that a model translates at once: cutting long sentences, batching, and searching."""

import functools
import logging
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.search import Engine, Hypothesis, SearchConfig, padded
from fairseq_ext.decoding.search.beam import search_batch
from fairseq_ext.decoding.search.constrained import LEAST_BEAM, Boundary, Term, search_with_terms
from fairseq_ext.decoding.search.sampling import sample
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import EOS, Decoding, length_limit
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.processes import in_threads

logger = logging.getLogger(__name__)
LONGEST_PIECE = 400  # At a length ratio of 2, this many tokens' translation fits the usual 1,024 positions.
# Each hypothesis attends to the keys of its whole beam: beam ** 2 * length scores, which here take about 5 GB.
_MOST_SCORES = 100_000_000
_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»«)\]]*$")
T = TypeVar("T")
U = TypeVar("U")


class Piece(NamedTuple):
    """One input of the model: a sentence, or a part of a long one. Equal pieces are translated once."""

    ids: tuple[int, ...]  # without the end symbol
    terms: tuple[Term, ...] = ()
    seed: tuple[int, ...] = ()  # when sampling


def cut(ids: list[int], codec: Codec, longest: int, number: int) -> list[tuple[int, ...]]:
    """Cut an over-long line at its sentences, else at words, else anywhere. A blank line has no pieces."""
    if len(ids) <= longest:
        return [tuple(ids)] if ids else []
    pieces, start, word = [], 0, 0
    for end in range(1, len(ids)):
        sentence_ends = bool(_SENTENCE_END.search(codec.decode(ids[max(start, end - 3) : end])))
        starts_word = codec.starts_word(ids[end - 1], ids[end])
        word = end if starts_word else word
        if sentence_ends and (starts_word or codec.decode(ids[end - 1 : end]) in ("。", "！", "？")):
            place = end
        elif end - start >= longest:
            place = word if word > start else end
        else:
            continue
        pieces.append(tuple(ids[start:place]))
        start = place
    pieces.append(tuple(ids[start:]))
    logger.warning(
        "warning: line %d has %d tokens, over the limit of %d; it is translated in %d pieces",
        *(number, len(ids), longest, len(pieces)),
    )
    return pieces


def batches(
    items: Sequence[T], length: Callable[[T], int], max_tokens: int, most: int = sys.maxsize
) -> Iterator[Sequence[T]]:
    """Yield batches of up to `most` items and `max_tokens`, padding included, with the longest items first."""
    ordered, start = sorted(items, key=length, reverse=True), 0
    while start < len(ordered):
        size = max(1, min(max_tokens // length(ordered[start]), most))
        yield ordered[start : start + size]
        start += size


def in_batches(
    engine: Engine,
    function: Callable[[Sequence[T]], Iterable[U]],
    lengths: Mapping[T, int],
    max_tokens: int,
    beam: int | None = None,
    one_thread: bool = False,
) -> Iterator[dict[T, U]]:
    """Yield the results of `function` for the items that have these `lengths`, a batch at a time.

    The batches have the size, and run in the threads, that suit the engine. A search gives its `beam`.
    """
    tokens = sum(lengths.values())
    pace = engine.expect(tokens if beam else 0)
    pace = pace._replace(threads=1) if one_thread else pace
    room, most = min(max_tokens, pace.room(tokens, beam or 1)), pace.rows // (beam or 1)
    work = list(batches(list(lengths), lengths.__getitem__, room, most))
    for batch, results in zip(work, in_threads(function, work, pace.threads), strict=True):
        yield dict(zip(batch, results, strict=True))


def length_ratio(sources: np.ndarray, targets: np.ndarray) -> float:
    """Choose the default of --max-len-a from the lengths of the training pairs, end symbols included.

    It lets 99.99% of them fit. It is at least 1.5 times their overall ratio, which longer sentences approach, and
    at most 3 times that, so that misaligned pairs cannot lift the limit altogether.
    """
    overall = targets.sum(dtype=float) / sources.sum(dtype=float)
    needed = np.quantile((targets - 1 - Decoding.max_len_b) / np.maximum(sources, 1), 0.9999, method="higher")
    return max(math.ceil(10 * np.clip(needed, 1.5 * overall, 3 * overall)) / 10, Decoding.max_len_a)


def longest_piece(engine: Engine) -> int:
    """Return the most source tokens that the model is given at once."""
    return min(int(LONGEST_PIECE * Decoding.max_len_a / engine.length_ratio), engine.max_positions[0] - 1)


def limit_of(piece: Piece, options: Options, engine: Engine) -> int:
    """Return the most tokens that the translation of a piece may have."""
    most, in_terms = engine.max_positions[1] - 1, sum(map(len, piece.terms))
    if max(options.min_len, in_terms) > most:
        raise UserError(f"the model writes at most {most} tokens; lower --min-len, or use fewer --terms")
    ratio = engine.length_ratio if options.max_len_a is None else options.max_len_a
    limit = max(length_limit(len(piece.ids) + 1, ratio, options.max_len_b), options.least_limit) + in_terms
    return min(max(limit, options.min_len), most)


def _search(
    engine: Engine, batch: Sequence[Piece], options: Options, width: int, boundary: Boundary
) -> list[list[Hypothesis]]:
    rows = [piece for piece in batch for _ in range(width)] if options.samples else batch
    limits = [limit_of(piece, options, engine) for piece in rows]
    source = padded([(*piece.ids, EOS) for piece in rows], left=True)
    allowed = engine.shortlist.allowed(source) if options.shortlist and not batch[0].terms else None
    config = SearchConfig(
        beam=1 if options.samples else width,
        max_length=max(limits),
        min_length=options.min_len,
        length_penalty=options.lenpen,
        limits=limits,
        temperature=options.temperature,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        allowed=allowed,
        on_step=options.on_step,
    )
    if not (options.samples or batch[0].terms):
        return search_batch(engine, source, config)
    decoder = engine.decoder(source, config)
    if options.samples:
        seeds = [(*piece.seed, index) for piece in batch for index in range(width)]
        drawn = sample(decoder, seeds, config, options.sampling_topk, options.sampling_topp)
        return [drawn[start : start + width] for start in range(0, len(drawn), width)]
    return search_with_terms(decoder, [piece.terms for piece in batch], config, options.nbest, boundary)


def search(
    engine: Engine, pieces: Sequence[Piece], options: Options, boundary: Boundary
) -> Iterator[dict[Piece, list[Hypothesis]]]:
    """Yield the hypotheses of the distinct pieces, a batch at a time."""
    if options.shortlist and engine.shortlist is None:
        raise UserError(
            "this model has no shortlist; add one with `fairseq-ext shortlist`, before any export"
        )
    kinds = defaultdict(list)
    for piece in sorted(set(pieces)):
        kinds[bool(piece.terms)].append(piece)
    for constrained, alike in kinds.items():
        width = max(options.width, LEAST_BEAM) if constrained else options.width
        longest = max(len(piece.ids) for piece in alike)
        if not options.samples and width > (widest := math.isqrt(_MOST_SCORES // longest)):
            raise UserError(
                f"a beam of {width} needs too much memory for a sentence of {longest} tokens; "
                f"lower --beam and --nbest to {widest}"
            )
        # A wide beam gets smaller batches, so that it takes no more memory.
        room = options.max_tokens * Decoding.beam // max(width, Decoding.beam)
        function = functools.partial(_search, engine, options=options, width=width, boundary=boundary)
        lengths = {piece: len(piece.ids) + 1 for piece in alike}
        yield from in_batches(engine, function, lengths, room, width, options.one_thread)
