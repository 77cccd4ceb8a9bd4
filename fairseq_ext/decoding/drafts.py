"""Translations of the parts of a line, and their combination into an n-best list."""

import heapq
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece
from fairseq_ext.decoding.search import Hypothesis, length_factor
from fairseq_ext.decoding.translation import IdPair


class Draft(NamedTuple):
    """One translation of a piece, a sentence or a line."""

    text: str
    log_probability: float = 0.0
    length: int = 0
    cut: bool = False
    pieces: tuple[IdPair, ...] = ()  # what the model read and wrote

    @classmethod
    def of(cls, piece: Piece, hypothesis: Hypothesis) -> "Draft":
        """Make a draft that has ids but no text yet."""
        tokens, total = tuple(hypothesis.tokens.tolist()), float(hypothesis.sums[-1])
        return cls("", total, len(tokens), hypothesis.cut, ((piece.ids, tokens[:-1]),))

    def score(self, lenpen: float) -> float:
        return self.log_probability / length_factor(max(self.length, 1), lenpen) / math.log(2)


def joined(drafts: Sequence[Draft], join: Callable[[list[str]], str]) -> Draft:
    """Make one draft of the drafts of consecutive parts."""
    return Draft(
        join([draft.text for draft in drafts]),
        sum(draft.log_probability for draft in drafts),
        sum(draft.length for draft in drafts),
        any(draft.cut for draft in drafts),
        tuple(pair for draft in drafts for pair in draft.pieces),
    )


def combined(
    parts: Sequence[list[Draft]], join: Callable[[list[str]], str], options: Options, count: int
) -> list[Draft]:
    """Return up to `count` of the best ways to take one draft of each part. Samples are paired off in order."""
    if len(parts) == 1:
        return parts[0]
    if options.samples or count == 1:
        width = max(map(len, parts), default=1) if options.samples else 1
        return [joined([part[index % len(part)] for part in parts], join) for index in range(width)]
    totals, steps = [Draft("")], []
    for part in parts:
        sums = (
            (
                Draft("", total.log_probability + draft.log_probability, total.length + draft.length),
                index,
                choice,
            )
            for (index, total), (choice, draft) in product(enumerate(totals), enumerate(part))
        )
        steps.append(heapq.nlargest(count, sums, key=lambda each: each[0].score(options.lenpen)))
        totals = [total for total, _, _ in steps[-1]]

    def traced_back(index: int) -> Draft:
        chosen = []
        for step, part in zip(reversed(steps), reversed(parts), strict=True):
            _, index, choice = step[index]
            chosen.append(part[choice])
        return joined(chosen[::-1], join)

    return list(map(traced_back, range(len(totals))))
