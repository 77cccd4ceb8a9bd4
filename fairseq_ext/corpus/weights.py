"""Weighted training sets. A folder holds each pair once, and an epoch reads it as often as its weight says."""

from collections.abc import Sequence

import numpy as np


def repeated_rows(weights: Sequence[tuple[int, float]]) -> np.ndarray:
    """The rows of an epoch, from each set's number of pairs and its weight.

    The lightest set is read once. A weight 2.5 times as great reads every pair twice, and every other one thrice.
    """
    least = min(weight for pairs, weight in weights if pairs)
    counts = [np.diff(np.floor(np.arange(pairs + 1) * (weight / least) + 1e-6)) for pairs, weight in weights]
    return np.repeat(np.arange(sum(map(len, counts))), np.concatenate(counts).astype(np.int64))
