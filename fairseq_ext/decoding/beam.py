"""Beam search with the results of fairseq's.

The device finds each sentence's best candidates. The bookkeeping is on a few small numpy arrays, where an
operation costs a tenth of what it does in torch, and needs one transfer a step.
"""

import numpy as np

from fairseq_ext.decoding.search import Decoder, Hypothesis, Rules, SearchConfig, finish, ranked, survivors


def search_beams(decoder: Decoder, batch: int, config: SearchConfig) -> list[list[Hypothesis]]:
    """For each sentence, its `beam` finished hypotheses, best first."""
    finished: list[list[Hypothesis]] = [[] for _ in range(batch)]
    sentences = np.arange(batch)  # those still being searched
    limits = config.limits_of(batch)
    # The first step has one hypothesis a sentence, as all would be alike.
    paths = np.full((batch, 1, 1), config.eos)  # [B, W, length + 1]
    sums = np.zeros((batch, 1, 1), np.float32)  # each path's running log-probability

    for length in range(config.max_length + 1):
        decoder.step(Rules(config, paths, limits))
        # Twice the beam, since up to half of them end.
        totals, parents, tokens = decoder.best(sums[:, :, -1], 2 * config.beam)
        ends = (tokens == config.eos) & np.isfinite(totals)
        alive = length < limits
        for row, rank in np.argwhere(ends[:, : config.beam]).tolist():
            if len(done := finished[sentences[row]]) < config.beam:
                parent = parents[row, rank]
                done.append(finish(paths[row, parent], sums[row, parent], totals[row, rank], config))
                alive[row] &= len(done) < config.beam
        if not alive.any():
            break

        kept = survivors(alive)
        rows = kept[:, None]
        ranks = ends[kept].argsort(axis=1, kind="stable")[:, : config.beam]  # the best that go on
        parents = parents[rows, ranks]
        paths = np.concatenate([paths[rows, parents], tokens[rows, ranks, None]], axis=2)
        sums = np.concatenate([sums[rows, parents], totals[rows, ranks, None]], axis=2)
        sentences, limits = sentences[kept], limits[kept]
        decoder.regroup(None if alive.all() else kept, parents)
    return ranked(finished)
