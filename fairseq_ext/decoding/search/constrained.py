"""Beam search for translations that hold given terms, by dynamic beam allocation (Post and Vilar 2018).

The beam is shared among banks of hypotheses that have matched equally many tokens of the terms. The fullest bank
is served first, so some hypothesis holds all terms by the time that their tokens could have been written.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from fairseq_ext.decoding.search import Decoder, Hypothesis, SearchConfig, length_factor
from fairseq_ext.decoding.search.hypotheses import Beams, ranked
from fairseq_ext.utils.defaults import UNK

Term = tuple[int, ...]
Boundary = Callable[[int, int], bool]  # whether a word ends between two tokens
LEAST_BEAM = 10  # The banks need room.
_LAST_RESORT = -1e4  # the log-probability of a term's token that a rule has banned


class Progress(NamedTuple):
    """How far one hypothesis has got with its terms."""

    unmet: tuple[Term, ...]
    begun: Term = ()  # the last tokens, if they begin an unmet term
    just_met: bool = False

    def wanted(self) -> set[int]:
        size = len(self.begun)
        return {term[size] for term in self.unmet if term[:size] == self.begun}

    def after(self, previous: int, token: int, boundary: Boundary) -> "Progress | None":
        """Return the progress after `token`, or None if it would lengthen the last word of a term."""
        if self.just_met and not boundary(previous, token):
            return None
        continued, new = (
            (*self.begun, token) if self.begun else (),
            (token,) if boundary(previous, token) else (),
        )
        for begun in filter(None, (continued, new)):
            if begun in self.unmet:
                return Progress(tuple(term for term in self.unmet if term != begun), (), True)
            if any(term[: len(begun)] == begun for term in self.unmet):
                return Progress(self.unmet, begun)
        return Progress(self.unmet)

    def left(self) -> int:
        return sum(map(len, self.unmet)) - len(self.begun)


class Candidate(NamedTuple):
    total: float
    parent: int
    token: int
    progress: Progress
    bank: int  # the tokens that are left to match


def _continuations(
    states: Sequence[Progress], last: np.ndarray, totals: np.ndarray, tokens: np.ndarray, boundary: Boundary
) -> Iterator[Candidate]:
    """Yield the allowed continuations of one sentence's W hypotheses by `tokens` [W, count]."""
    for parent, state in enumerate(states):
        wanted, left, in_term = state.wanted(), state.left(), state.begun or state.just_met
        for token, total in dict(zip(tokens[parent].tolist(), totals[parent].tolist(), strict=True)).items():
            if not math.isfinite(total):
                continue
            if not (in_term or token in wanted):  # Most tokens have nothing to do with a term.
                yield Candidate(total, parent, token, state, left)
            elif progress := state.after(int(last[parent]), token, boundary):
                yield Candidate(total, parent, token, progress, progress.left())


def _allocate(candidates: Sequence[Candidate], beam: int) -> list[Candidate]:
    """Fill the beam with the best of each bank in turn. The candidates are sorted, best first."""
    banks = defaultdict(list)
    for candidate in candidates:
        banks[candidate.bank].append(candidate)
    turns = chain.from_iterable(zip_longest(*(banks[left] for left in sorted(banks))))
    return list(islice(filter(None, turns), beam))


def search_with_terms(
    decoder: Decoder, terms: Sequence[Sequence[Term]], config: SearchConfig, nbest: int, boundary: Boundary
) -> list[list[Hypothesis]]:
    """Search for translations that hold each sentence's `terms`.

    No term may be a prefix of another, and the length limits must leave room for them.
    """
    beams, eos, unused = (
        Beams(decoder, len(terms), config),
        config.eos,
        Candidate(-math.inf, 0, UNK, Progress(()), 0),
    )
    states = [[Progress(tuple(required))] for required in terms]  # by sentence and hypothesis
    for length in beams.steps():
        wanted = np.full((*beams.paths.shape[:2], max(map(len, terms)) + 1), eos)
        for row, sentence in enumerate(beams.sentences):
            for parent, state in enumerate(states[sentence]):
                wanted[row, parent, : len(state.wanted())] = sorted(state.wanted())
        forced = decoder.at(wanted)
        forced = np.where(wanted == eos, forced, np.maximum(forced, _LAST_RESORT))
        values, tokens = decoder.top(config.beam + 1)
        totals = beams.sums[..., -1:] + np.concatenate([values, forced], 2)
        tokens = np.concatenate([tokens, wanted], 2)

        table = []  # [B, W, 3]: the total, parent and token of each candidate that goes on
        for row, sentence in enumerate(beams.sentences):
            last = beams.paths[row, :, -1]
            found = sorted(
                _continuations(states[sentence], last, totals[row], tokens[row], boundary), reverse=True
            )
            for each in found:
                if each.token == eos and not each.progress.unmet:
                    beams.finish(row, each.parent, each.total)
            done = beams.finished_in(row)
            done[:] = sorted(done, key=lambda hypothesis: -hypothesis.score)[:nbest]
            going = [each for each in found if each.token != eos and length < beams.limits[row]]
            hope = going[0].total / length_factor(length + 1, config.length_penalty) if going else -math.inf
            chosen = [] if len(done) == nbest and done[-1].score >= hope else _allocate(going, config.beam)
            states[sentence] = [each.progress for each in chosen]
            table.append([each[:3] for each in chosen + [unused] * (config.beam - len(chosen))])
        totals, parents, tokens = np.array(table).transpose(2, 0, 1)
        alive = np.isfinite(totals[:, 0])
        beams.extend(totals.astype(np.float32), parents.astype(np.int64), tokens.astype(np.int64), alive)
    return ranked(beams.finished)
