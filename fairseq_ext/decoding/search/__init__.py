"""The interface between the searches and the engines. The searches use numpy alone, and no torch."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fairseq_ext.utils.defaults import EOS, PAD, UNK
from fairseq_ext.utils.errors import UserError

_LEAST_SHARE = 64  # source tokens; fewer are not worth a thread


class Allowed(NamedTuple):
    """The shortlist of a batch. An engine computes a column of logits for each of `tokens` only."""

    tokens: np.ndarray  # [K], ascending; a special symbol's column is its id
    mask: np.ndarray  # [B, 1, K], added to the logits


@dataclass(frozen=True)
class SearchConfig:
    beam: int
    max_length: int  # not counting the final eos
    min_length: int = 0
    length_penalty: float = 1.0  # a finished score is divided by length ** length_penalty
    unknown_penalty: float = 0.0
    eos: int = EOS
    limits: Sequence[int] | None = None  # each sentence's limit, where that is below max_length
    temperature: float = 1.0
    no_repeat_ngram_size: int = 0
    allowed: Allowed | None = None
    on_step: Callable[[], None] | None = None

    def limits_of(self, batch: int) -> np.ndarray:
        return np.minimum(self.limits or [self.max_length] * batch, self.max_length)


class Hypothesis(NamedTuple):
    score: np.float32
    tokens: np.ndarray  # [length], ending in eos
    sums: np.ndarray  # [length], the running log-probability
    cut: bool = False  # The length limit forced the eos.

    @property
    def token_scores(self) -> np.ndarray:
        scores = self.sums.copy()
        scores[1:] -= self.sums[:-1]
        return scores


class Pace(NamedTuple):
    """How an engine gets through many sentences fastest."""

    threads: int = 1  # that each search a batch
    size: int = sys.maxsize  # the most that a batch's source tokens times its beam should be
    rows: int = sys.maxsize  # the most hypotheses in a batch

    def room(self, tokens: int, beam: int) -> int:
        """Return the most source tokens for a batch, when there are `tokens` to search."""
        share = max(tokens // self.threads, _LEAST_SHARE) if self.threads > 1 else sys.maxsize
        return min(self.size // beam, share)


class Rules(NamedTuple):
    """The constraints on the next token: length limits, banned symbols and repeated n-grams."""

    config: SearchConfig
    paths: np.ndarray  # [B, W, length + 1], starting with eos
    limits: np.ndarray  # [B]

    @property
    def ending(self) -> list[int]:
        """The rows that have reached their length limit."""
        return (self.paths.shape[2] > self.limits).nonzero()[0].tolist()

    @property
    def may_end(self) -> bool:
        return self.paths.shape[2] > self.config.min_length

    def repeats(self) -> tuple[np.ndarray, ...]:
        """Return the row, hypothesis and column of each continuation that would repeat an n-gram."""
        size = self.config.no_repeat_ngram_size
        if not 0 < size <= self.paths.shape[2]:
            return ()
        grams = sliding_window_view(self.paths, size, axis=2)  # [B, W, grams, size]
        rows, beams, starts = (grams[..., :-1] == self.paths[:, :, None, 1 - size :]).all(3).nonzero()
        tokens, allowed = grams[rows, beams, starts, -1], self.config.allowed
        return rows, beams, tokens if allowed is None else np.searchsorted(allowed.tokens, tokens)

    def apply(self, log_probs: Any) -> None:
        """Mask the banned tokens in an array or a tensor [B, W, V], in place."""
        eos = self.config.eos
        log_probs[..., PAD] = -math.inf
        if self.config.unknown_penalty:
            log_probs[..., UNK] -= self.config.unknown_penalty
        if ending := self.ending:
            log_probs[ending, :, :eos] = log_probs[ending, :, eos + 1 :] = -math.inf
        if not self.may_end:
            log_probs[..., eos] = -math.inf
        if repeats := self.repeats():
            log_probs[repeats] = -math.inf


class Decoder(Protocol):
    """One batch being decoded. A step's log-probabilities [B, W, V] stay on the device, where it queries them.

    Under a shortlist, the queries name a token by its column.
    """

    def step(self, rules: Rules) -> None:
        """Feed the last token of each of `rules.paths`, and apply the rules to the result."""

    def best(self, sums: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the totals, parents and tokens [B, count] of the best continuations of paths with `sums` [B, W]."""

    def top(self, count: int, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the top log-probabilities and tokens in `rows` [B] (None: all), best first: twice [B, W, count].

        There are fewer if the vocabulary is smaller.
        """

    def at(self, tokens: np.ndarray) -> np.ndarray:
        """Return the log-probabilities of `tokens` [B, W, count]."""

    def draw(self, uniform: np.ndarray) -> np.ndarray:
        """Return the tokens [B, W, 1] at which the cumulative probability passes `uniform` [B, W, 1]."""

    def regroup(self, sentences: np.ndarray | None, parents: np.ndarray) -> None:
        """Keep `sentences` [B'] (None: all). In each, hypothesis w continues parents[b, w]."""


class Engine(Protocol):
    """One model or an ensemble, ready to run. Sources [B, S] are padded on the left, and targets on the right."""

    max_positions: tuple[int, int]  # of a source and of a target, with the end symbol
    length_ratio: float  # the default of --max-len-a
    shortlist: Any  # the model's `Shortlist`, if it has one

    def expect(self, tokens: int) -> Pace:
        """Get ready to search for the translations of this many source tokens."""

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Decoder: ...

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        """Return the results of `search_beams`, if the engine has a faster way to them."""

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the log-probability of each token of `target` [B, T]."""

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the last cross-attention's weights [B, T, S] as each token of `target` is predicted."""


@functools.cache
def group_size(vocabulary: int, count: int) -> int:
    """Choose a large divisor of the vocabulary as the size of the groups in a two-stage top-k.

    A multiple of 32 groups is preferred, as torch vectorises those without a remainder.
    """
    sizes = [size for size in range(1, 65) if vocabulary % size == 0 and vocabulary // size >= count]
    return max(sizes, key=lambda size: (size >= 8 and vocabulary // size % 32 == 0, size))


def padded(rows: Sequence[Sequence[int]], left: bool) -> np.ndarray:
    batch = np.full((len(rows), max(map(len, rows))), PAD)
    for line, row in zip(batch, rows, strict=True):
        start = len(line) - len(row) if left else 0
        line[start : start + len(row)] = row
    return batch


def length_factor(length: int, penalty: float) -> float:
    """Return length ** penalty, which divides a log-probability. The quotient must stay within float32."""
    if abs(penalty) * math.log10(length) > 34:
        raise UserError(f"--lenpen {penalty:g} is too large for a score of {length} tokens; use one near 1")
    return float(length**penalty)
