"""Sampling. Each row has its own random numbers, so its result does not depend on the rest of its batch."""

from collections.abc import Sequence

import numpy as np

from fairseq_ext.decoding.search import Decoder, Hypothesis, SearchConfig
from fairseq_ext.decoding.search.hypotheses import NOT_FINITE, Beams
from fairseq_ext.utils.errors import UserError

_FIRST_LOOK, _GROWTH = 64, 16  # tokens; a larger nucleus reaches into the flat tail, and is far larger


def _among(values: np.ndarray, tokens: np.ndarray, uniform: np.ndarray, top_p: float | None) -> np.ndarray:
    """Draw from `tokens` [B, 1, K], whose log-probabilities are the falling `values`."""
    mass = np.exp(values - values[..., :1]).cumsum(2)
    total = mass[..., -1:]
    if top_p is not None:
        last = (mass[..., :-1] * np.exp(values[..., :1]) < top_p).sum(2, keepdims=True)
        total = np.take_along_axis(mass, last, 2)
    return np.take_along_axis(tokens, (mass < uniform * total).sum(2, keepdims=True), 2)


def _draw(decoder: Decoder, uniform: np.ndarray, top_k: int | None, top_p: float | None) -> np.ndarray:
    """Draw tokens [B, 1, 1] by `uniform` [B, 1, 1]. The nucleus is the smallest set that reaches `top_p`."""
    if top_k is None and top_p in (None, 1):
        return decoder.draw(uniform)
    values, tokens = decoder.top(count := top_k or _FIRST_LOOK)
    drawn, rows = _among(values, tokens, uniform, top_p), np.arange(len(uniform))
    while top_k is None and values.shape[2] == count:
        if not len(rows := rows[np.exp(values).sum((1, 2)) < top_p]):  # These have a larger nucleus.
            break
        values, tokens = decoder.top(count := _GROWTH * count, rows)
        drawn[rows] = _among(values, tokens, uniform[rows], top_p)
    return drawn


def sample(
    decoder: Decoder,
    seeds: Sequence[Sequence[int]],
    config: SearchConfig,
    top_k: int | None,
    top_p: float | None,
) -> list[Hypothesis]:
    """Draw one hypothesis for each row. As in fairseq, its score is from before the top-k or top-p cut."""
    draws = (np.random.default_rng(seed).random(config.max_length + 1, np.float32) for seed in seeds)
    uniform = 1 - np.stack(list(draws))  # These are above 0, so that no token of probability 0 is drawn.
    beams = Beams(decoder, len(seeds), config)
    for length in beams.steps():
        drawn = _draw(decoder, uniform[beams.sentences, length, None, None], top_k, top_p)
        tokens, totals = drawn[..., 0], beams.sums[..., -1] + decoder.at(drawn)[..., 0]  # [B, 1]
        if not np.isfinite(totals).all():
            raise UserError(NOT_FINITE)
        alive = tokens[:, 0] != config.eos
        for row in np.flatnonzero(~alive).tolist():
            beams.finish(row, 0, totals[row, 0])
        beams.extend(totals, np.zeros_like(tokens), tokens, alive)
    return [hypothesis for (hypothesis,) in beams.finished]
