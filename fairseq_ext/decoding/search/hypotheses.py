"""The bookkeeping that all searches share: open hypotheses, and how they become finished ones.

`Beams` follows a search step by step on the host. A search that runs on a GPU or inside an ONNX graph records its
candidates instead, and `traced_back` reads the finished hypotheses from that record.
"""

from collections.abc import Iterator

import numpy as np

from fairseq_ext.decoding.search import Decoder, Hypothesis, Rules, SearchConfig, length_factor
from fairseq_ext.utils.errors import UserError

NOT_FINITE = (
    "the model's scores are not finite; drop any --fp16, or use a checkpoint from before it diverged, "
    "or a usual --temperature"
)


def _hypothesis(tokens: np.ndarray, sums: np.ndarray, limit: int, config: SearchConfig) -> Hypothesis:
    """Score `tokens`, which end in eos, from their running log-probabilities."""
    score = sums[-1] / length_factor(len(tokens), config.length_penalty)
    return Hypothesis(score, tokens, sums, len(tokens) > limit)


def ranked(finished: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
    """Sort each sentence's hypotheses, best first."""
    if not all(finished):
        raise UserError(NOT_FINITE)
    return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in finished]


def survivors(alive: np.ndarray) -> np.ndarray:
    """Return the indices of the unfinished rows. The last ones fill the gaps, so that few rows of a cache move."""
    order = np.arange(alive.sum())
    order[~alive[: len(order)]] = len(order) + alive[len(order) :].nonzero()[0]
    return order


class Beams:
    """The open hypotheses of a batch. Each row is a sentence that is still being searched."""

    def __init__(self, decoder: Decoder, batch: int, config: SearchConfig) -> None:
        self.decoder, self.config = decoder, config
        self.finished: list[list[Hypothesis]] = [[] for _ in range(batch)]  # by sentence, not by row
        self.sentences, self.limits = np.arange(batch), config.limits_of(batch)
        self.rows = np.arange(batch)[:, None]
        # The first step has one hypothesis a sentence, as all would be alike.
        self.paths = np.full((batch, 1, 1), config.eos)  # [B, W, length + 1]
        self.sums = np.zeros((batch, 1, 1), np.float32)  # the running log-probability of each path

    def steps(self) -> Iterator[int]:
        """Run the decoder and yield the length of the paths, for as long as a sentence is open."""
        while len(self.sentences):
            if self.config.on_step:
                self.config.on_step()
            self.decoder.step(Rules(self.config, self.paths, self.limits))
            yield self.paths.shape[2] - 1

    def finished_in(self, row: int) -> list[Hypothesis]:
        return self.finished[self.sentences[row]]

    def finish(self, row: int, parent: int, total: float) -> None:
        """End a path at the log-probability `total`."""
        path, running = self.paths[row, parent], self.sums[row, parent]
        tokens, sums = np.empty_like(path), np.empty_like(running)
        tokens[:-1], tokens[-1], sums[:-1], sums[-1] = path[1:], self.config.eos, running[1:], total
        self.finished_in(row).append(_hypothesis(tokens, sums, int(self.limits[row]), self.config))

    def extend(
        self, totals: np.ndarray, parents: np.ndarray, tokens: np.ndarray, alive: np.ndarray | None
    ) -> None:
        """Continue with these candidates, each [B, W], in the rows that are `alive` [B] (None: all)."""
        kept, rows = None, self.rows
        if alive is not None and not alive.all():
            kept = survivors(alive)
            self.sentences, self.limits, self.rows = (
                self.sentences[kept],
                self.limits[kept],
                rows[: len(kept)],
            )
            if not len(kept):
                return
            totals, parents, tokens, rows = totals[kept], parents[kept], tokens[kept], kept[:, None]
        if self.config.allowed:
            tokens = self.config.allowed.tokens[tokens]  # The decoder gave columns of the shortlist.
        self.paths = np.concatenate([self.paths[rows, parents], tokens[..., None]], axis=2)
        self.sums = np.concatenate([self.sums[rows, parents], totals[..., None]], axis=2)
        self.decoder.regroup(kept, parents)


def endings(totals: np.ndarray, tokens: np.ndarray, config: SearchConfig) -> np.ndarray:
    """Mark the candidates [..., 2 W] that finish a hypothesis, among the best W: [..., W]."""
    return (tokens[..., : config.beam] == config.eos) & np.isfinite(totals[..., : config.beam])


def traced_back(
    totals: np.ndarray, parents: np.ndarray, tokens: np.ndarray, going: np.ndarray, config: SearchConfig
) -> list[list[Hypothesis]]:
    """Return the first `beam` hypotheses that ended in each sentence.

    `totals`, `parents` and `tokens` [T, B, 2 W] are each step's candidates, and `going` [T, B, W] the ranks of
    those that went on. A parent indexes the `going` of the step before.
    """
    steps, batch, count = totals.shape
    rows, lengths, ranks = endings(totals, tokens, config).swapaxes(0, 1).nonzero()
    first = np.arange(len(rows)) - rows.searchsorted(rows) < config.beam
    rows, lengths, ranks = rows[first], lengths[first], ranks[first]
    # A candidate is named by its flat index. Following `previous` then takes one operation a step.
    places, previous = np.arange(steps * batch).reshape(steps, batch, 1), np.zeros_like(parents)
    previous[1:] = going.take(places[:-1] * config.beam + parents[1:]) + places[:-1] * count
    chain = [(lengths * batch + rows) * count + ranks]
    for _ in range(lengths.max(initial=0)):
        chain.append(previous.take(chain[-1]))
    paths = np.array(chain[::-1]).T  # [hypotheses, longest], padded on the left

    finished: list[list[Hypothesis]] = [[] for _ in range(batch)]
    limits = config.limits_of(batch).tolist()
    for row, start, path, sums in zip(
        rows.tolist(), (-1 - lengths).tolist(), tokens.take(paths), totals.take(paths), strict=True
    ):
        finished[row].append(_hypothesis(path[start:], sums[start:], limits[row], config))
    return finished
