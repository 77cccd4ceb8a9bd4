"""Beam search with the results of fairseq's.

The device finds each sentence's best candidates. The bookkeeping is on a few small numpy arrays, where an
operation costs a tenth of what it does in torch, and needs one transfer a step.
"""

import numpy as np

from fairseq_ext.decoding.search import Decoder, Engine, Hypothesis, SearchConfig
from fairseq_ext.decoding.search.hypotheses import Beams, ranked


def search_batch(engine: Engine, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]]:
    """Search in the engine's fastest way."""
    return engine.whole_search(source, config) or search_beams(
        engine.decoder(source, config), len(source), config
    )


def search_beams(decoder: Decoder, batch: int, config: SearchConfig) -> list[list[Hypothesis]]:
    """Return up to `beam` distinct hypotheses for each sentence, best first."""
    beams, width = Beams(decoder, batch, config), config.beam
    shortest = int(beams.limits.min())
    for length in beams.steps():
        # There are twice as many candidates as beams, since up to half of them end.
        totals, parents, tokens = decoder.best(beams.sums[:, :, -1], 2 * width)
        ends, alive = tokens == config.eos, None
        going: tuple[np.ndarray | slice, ...] = np.s_[:, :width]
        if length >= shortest or ends[going].any():
            ends &= np.isfinite(totals)
            alive = length < beams.limits
            for row, rank in zip(*(each.tolist() for each in ends[going].nonzero()), strict=True):
                if len(done := beams.finished_in(row)) < width:
                    beams.finish(row, parents[row, rank], totals[row, rank])
                    if len(done) == width:
                        alive[row] = False
            going = beams.rows, ends.argsort(axis=1, kind="stable")[:, :width]
        beams.extend(totals[going], parents[going], tokens[going], alive)
    return ranked(beams.finished)
