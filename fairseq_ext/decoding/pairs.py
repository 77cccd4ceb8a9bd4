"""A model's scores of given pairs."""

import math
from collections.abc import Sequence

import numpy as np

from fairseq_ext.decoding.pieces import in_batches
from fairseq_ext.decoding.search import Engine, length_factor, padded
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import EOS, PAD

Pair = tuple[str, str]


def scores(
    engine: Engine, codecs: Sequence[Codec], pairs: Sequence[Pair], lenpen: float, max_tokens: int
) -> list[float]:
    """Return base-2 log-probabilities over length ** lenpen, and -inf for a pair beyond the model's positions."""
    rows = [
        [(*ids, EOS) for ids in codec.encode([pair[side] for pair in pairs])]
        for side, codec in enumerate(codecs)
    ]
    lengths = np.array([list(map(len, side)) for side in rows]).T  # [pairs, 2]
    fitting = np.flatnonzero((lengths <= engine.max_positions).all(1)).tolist()

    def score(batch: Sequence[int]) -> np.ndarray:
        source, target = (padded([side[row] for row in batch], left=side is rows[0]) for side in rows)
        totals = np.where(target == PAD, 0, engine.score(source, target)).sum(1)
        return totals / [length_factor(each, lenpen) for each in lengths[batch, 1].tolist()] / math.log(2)

    found = np.full(len(pairs), -math.inf)
    for scored in in_batches(
        engine, score, dict(zip(fitting, lengths[fitting].max(1).tolist(), strict=True)), max_tokens
    ):
        found[list(scored)] = list(scored.values())
    return found.tolist()
