"""Beam search with the results of fairseq's.

The device finds each sentence's best candidates. The bookkeeping is on a few small numpy arrays, where an
operation costs a tenth of what it does in torch, and needs one transfer a step.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.decoding.steps import Steps
from fairseq_ext.utils.defaults import PAD, UNK
from fairseq_ext.utils.errors import UserError

UNKNOWN = UNK


@dataclass(frozen=True)
class SearchConfig:
    beam: int
    max_length: int  # not counting the final eos
    min_length: int
    length_penalty: float  # a finished score is divided by length ** length_penalty
    unknown_penalty: float
    eos: int
    limits: Sequence[int] | None = None  # each sentence's own max_length, where that is lower


class Hypothesis(NamedTuple):
    score: np.ndarray  # a scalar
    tokens: np.ndarray  # [length], ending in eos
    token_scores: np.ndarray  # [length]


@functools.cache
def _group_size(vocabulary: int, count: int) -> int:
    """A large divisor; if possible one that leaves a multiple of 32 groups, which torch vectorises whole."""
    sizes = [size for size in range(1, 65) if vocabulary % size == 0 and vocabulary // size >= count]
    return max(sizes, key=lambda size: (size >= 8 and vocabulary // size % 32 == 0, size))


def best_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top `count` of log_probs [B, W, V] + scores [B, W]: their totals, and indices into W * V.

    A maximum is much cheaper than a sort, and the best entries lie in the groups with the best maxima.
    """
    batch, _, vocabulary = log_probs.shape
    size = _group_size(vocabulary, count)
    groups = vocabulary // size  # group j holds the words j, j + groups, j + 2 groups, ...
    maxima = log_probs.unflatten(2, (size, groups)).amax(2).add_(scores[..., None])
    chosen = maxima.flatten(1).topk(count, sorted=False).indices  # [B, count]
    beams = chosen // groups
    first = chosen + beams * (vocabulary - groups)
    members = (first[..., None] + torch.arange(0, vocabulary, groups, device=scores.device)).flatten(1)
    totals = (
        log_probs.flatten(1).gather(1, members).view(batch, count, size) + scores.gather(1, beams)[..., None]
    )
    best = totals.flatten(1).topk(count)
    return best.values, members.gather(1, best.indices)


def _constrain(log_probs: Tensor, length: int, config: SearchConfig, limits: np.ndarray) -> None:
    log_probs[..., PAD] = -math.inf
    if config.unknown_penalty:
        log_probs[..., UNKNOWN] -= config.unknown_penalty
    if ending := np.flatnonzero(length >= limits).tolist():
        log_probs[ending, :, : config.eos] = log_probs[ending, :, config.eos + 1 :] = -math.inf
    if length < config.min_length:
        log_probs[..., config.eos] = -math.inf


def _survivors(alive: np.ndarray) -> np.ndarray:
    """The unfinished sentences' indices. The last ones fill the gaps, so that few rows of the cache move."""
    order = np.arange(alive.sum())
    order[~alive[: len(order)]] = len(order) + alive[len(order) :].nonzero()[0]
    return order


def beam_search(
    steps: Steps, batch: int, config: SearchConfig, device: torch.device
) -> list[list[Hypothesis]]:
    """For each sentence, its `beam` finished hypotheses, best first."""

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    finished: list[list[Hypothesis]] = [[] for _ in range(batch)]
    sentences = np.arange(batch)  # those still being searched
    limits = np.minimum(config.limits or [config.max_length] * batch, config.max_length)
    # The first step has one hypothesis a sentence, as all would be alike.
    paths = np.full((batch, 1, 1), config.eos)  # [B, W, length + 1]
    sums = np.zeros((batch, 1, 1), np.float32)  # each path's running log-probability

    for length in range(config.max_length + 1):
        log_probs = steps(on_device(paths[:, :, -1]))
        _constrain(log_probs, length, config, limits[sentences])
        if (lacking := 2 * config.beam - log_probs.size(2)) > 0:  # a wide beam over a tiny vocabulary
            log_probs = torch.nn.functional.pad(log_probs, (0, lacking), value=-math.inf)
        # Twice the beam, since up to half of them end.
        best = best_candidates(log_probs, on_device(sums[:, :, -1]), 2 * config.beam)
        totals, indices = (part.cpu().numpy() for part in best)
        parents, tokens = np.divmod(indices, log_probs.size(2))
        if lacking > 0:
            tokens[~np.isfinite(totals)] = UNK

        ends = (tokens == config.eos) & np.isfinite(totals)
        alive = np.ones(len(sentences), bool)
        normalizer = np.float32((length + 1) ** config.length_penalty)
        for row, rank in np.argwhere(ends[:, : config.beam]).tolist():
            if alive[row]:
                parent, total, done = parents[row, rank], totals[row, rank], finished[sentences[row]]
                path = np.concatenate([paths[row, parent, 1:], [config.eos]])
                running = np.concatenate([sums[row, parent], [total]])
                done.append(Hypothesis(np.asarray(total / normalizer), path, running[1:] - running[:-1]))
                alive[row] = len(done) < config.beam
        alive &= length < limits[sentences]
        if not alive.any():
            break

        rows = _survivors(alive)[:, None]
        ranks = ends[rows[:, 0]].argsort(axis=1, kind="stable")[:, : config.beam]  # the best that go on
        parents = parents[rows, ranks]
        paths = np.concatenate([paths[rows, parents], tokens[rows, ranks, None]], axis=2)
        sums = np.concatenate([sums[rows, parents], totals[rows, ranks, None]], axis=2)
        sentences = sentences[rows[:, 0]]
        steps.regroup(None if alive.all() else on_device(rows[:, 0]), on_device(parents))

    if not all(finished):
        raise UserError("the model's scores are not finite; use a checkpoint from before it diverged")
    return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in finished]
