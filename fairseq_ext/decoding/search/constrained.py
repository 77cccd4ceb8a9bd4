"""Beam search for translations that hold given terms, by dynamic beam allocation (Post and Vilar 2018).

The beam is shared among banks of hypotheses that have matched equally many tokens of the terms. The fullest bank
is served first, so some hypothesis holds all terms by the time that their tokens could have been written.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fairseq_ext.decoding.search import Decoder, Hypothesis, SearchConfig, length_factor
from fairseq_ext.decoding.search.hypotheses import Beams, ranked, survivors
from fairseq_ext.utils.defaults import UNK

Term = tuple[int, ...]
Boundary = Callable[[int, int], bool]  # whether a word ends between two tokens
LEAST_BEAM = 10  # The banks need room.
_LAST_RESORT = -1e4  # the log-probability of a term's token that a rule has banned
_REFUSED = -1  # the state after a token that would lengthen a term's last word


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


class _Automaton:
    """Numbers each `Progress` as a state, so that a step works on arrays and no transition is worked out twice."""

    def __init__(self, boundary: Boundary, most_terms: int, eos: int) -> None:
        self.boundary, self.padding = boundary, [eos] * (most_terms + 1)
        self.progress: list[Progress] = []
        self.facts: list[list[int]] = []  # of each state: tokens left, whether in a term, and wanted tokens
        self.state, self.after = functools.cache(self._state), functools.cache(self._after)

    def _state(self, progress: Progress) -> int:
        wanted = sorted(progress.wanted())
        in_term = bool(progress.begun or progress.just_met)
        self.progress.append(progress)
        self.facts.append([progress.left(), in_term, *wanted, *self.padding[len(wanted) :]])
        return len(self.progress) - 1

    def _after(self, state: int, previous: int, token: int) -> int:
        progress = self.progress[state].after(previous, token, self.boundary)
        return self.state(progress) if progress else _REFUSED

    def describe(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tokens left to match [...], who is in a term [...], and the wanted tokens, then eos [..., n]."""
        distinct, places = np.unique(states, return_inverse=True)
        facts = np.array([self.facts[state] for state in distinct.tolist()])[places.reshape(states.shape)]
        return facts[..., 0], facts[..., 1] > 0, facts[..., 2:]

    def follow(
        self, states: np.ndarray, last: np.ndarray, tokens: np.ndarray, moves: np.ndarray
    ) -> np.ndarray:
        """Return the states after `tokens` [B, W, count], of which only those marked in `moves` can change one."""
        following, (rows, parents, _) = states[..., None].repeat(tokens.shape[2], 2), moves.nonzero()
        steps = states[rows, parents].tolist(), last[rows, parents].tolist(), tokens[moves].tolist()
        following[moves] = list(map(self.after, *steps))
        return following


def _allocate(totals: np.ndarray, banks: np.ndarray, beam: int) -> np.ndarray:
    """Return the places [B, beam] of the best of each bank in turn, among candidates [B, N].

    The last candidate must be unused, as it fills a beam that is wider than N.
    """
    order, places = np.lexsort((-totals, banks)), np.arange(totals.shape[1])
    opens = np.diff(np.take_along_axis(banks, order, 1), prepend=-1) > 0
    turns = places - np.maximum.accumulate(places * opens, 1)
    turns[np.isinf(np.take_along_axis(totals, order, 1))] = len(places)
    chosen = np.full((len(totals), beam), places[-1])
    chosen[:, : len(places)] = np.take_along_axis(order, turns.argsort(kind="stable")[:, :beam], 1)
    return chosen


def search_with_terms(
    decoder: Decoder, terms: Sequence[Sequence[Term]], config: SearchConfig, nbest: int, boundary: Boundary
) -> list[list[Hypothesis]]:
    """Search for translations that hold each sentence's `terms`.

    No term may be a prefix of another, and the length limits must leave room for them.
    """
    beams, eos = Beams(decoder, len(terms), config), config.eos
    automaton = _Automaton(boundary, max(map(len, terms)), eos)
    states = np.array([[automaton.state(Progress(tuple(required)))] for required in terms])  # [B, W]
    to_beat = np.full(len(terms), -np.inf)  # by sentence: the score of its nbest-th finished hypothesis
    for length in beams.steps():
        left, in_term, wanted = automaton.describe(states)
        forced, (values, best) = decoder.at(wanted), decoder.top(config.beam + 1)
        ended = np.where(left == 0, beams.sums[..., -1] + forced[..., -1], -np.inf)
        factor = length_factor(length + 1, config.length_penalty)
        for row, parent in np.argwhere(ended / factor > to_beat[beams.sentences, None]).tolist():
            beams.finish(row, parent, ended[row, parent])
            done = beams.finished_in(row)
            done[:] = sorted(done, key=lambda hypothesis: -hypothesis.score)[:nbest]
            to_beat[beams.sentences[row]] = done[-1].score if len(done) == nbest else -np.inf

        # The candidates [B, W, count] are the best tokens that are not wanted, and then the wanted ones.
        values = np.where((best[..., None] == wanted[:, :, None]).any(3), -np.inf, values)
        forced = np.where(wanted == eos, -np.inf, np.maximum(forced, _LAST_RESORT))
        totals = beams.sums[..., -1:] + np.concatenate([values, forced], 2)
        tokens = np.concatenate([best, wanted], 2)
        count, going = tokens.shape[2], np.isfinite(totals) & (length < beams.limits[:, None, None])
        moves = going & (in_term[..., None] | (np.arange(count) >= best.shape[2]))
        following = automaton.follow(states, beams.paths[..., -1], tokens, moves)
        going &= following != _REFUSED
        totals, tokens, following = (  # each [B, W * count]
            np.where(going, each, unused).reshape(len(states), -1)
            for each, unused in ((totals, -np.inf), (tokens, UNK), (following, 0))
        )

        chosen = _allocate(totals, automaton.describe(following)[0], config.beam)
        alive = totals.max(1) / factor > to_beat[beams.sentences]
        states = following[beams.rows, chosen][survivors(alive)]
        beams.extend(totals[beams.rows, chosen], chosen // count, tokens[beams.rows, chosen], alive)
    return ranked(beams.finished)
