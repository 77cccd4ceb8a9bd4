"""AEIUOrder on a well-trained model, by every spectral metric, against random orders. Nothing is trained afterwards.

    fairseq-ext import google-t5/t5-small -s en -t de --output t5.pt
    python experiments/benchmarks/pretrained_order.py t5.pt newstest2013.en newstest2013.de

The loss is in nats a token. BLEU is of greedy search, for the order with the lowest loss in its group.
experiments/aeiuorder.sh compares orders after more training.
"""

import argparse
import functools
import itertools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
from scipy.stats import spearmanr
from tabulate import tabulate

from fairseq_ext.decoding.pieces import batches
from fairseq_ext.decoding.search import padded
from fairseq_ext.decoding.translator import Translator
from fairseq_ext.ordering.aeiuorder import METRICS, AeiuConfig, AeiuOrder, Event
from fairseq_ext.ordering.matrices import Matrix, sites
from fairseq_ext.ordering.spectral import SpectralMetrics
from fairseq_ext.ordering.units import Unit
from fairseq_ext.utils.defaults import EOS, PAD
from fairseq_ext.utils.text import read_lines

# From the default to the mildest: a granularity, and the decoder's rule.
SETTINGS = ("matrix", "reverse"), ("layer", "reverse"), ("layer", "none")


class Bench:
    """A model that can be put in any order and scored. Each matrix is measured once."""

    def __init__(self, path: Path, sources: list[str], references: list[str]) -> None:
        self.translator: Any = Translator(path, compiles=False)
        self.model, self.sources, self.references = self.translator.models[0], sources, references
        self.trained = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.measured = functools.cache(self._measure)
        pairs = list(
            zip(
                self.translator.source.encode(sources), self.translator.target.encode(references), strict=True
            )
        )
        self.batches = [
            [padded([(*pair[side], EOS) for pair in batch], left=side == 0) for side in (0, 1)]
            for batch in batches(pairs, lambda pair: len(pair[1]) + 1, 400)
        ]

    def _measure(self, matrix: Matrix) -> SpectralMetrics:
        return matrix.measure(self.trained, mp_fit=True, randomize=True)[0]

    def reorder(self, config: AeiuConfig) -> Event:
        def score(unit: Unit, _: object) -> float:
            values = (getattr(self.measured(matrix), config.metric) for matrix in unit.matrices)
            return METRICS[config.metric] * statistics.fmean(values)

        order: Any = AeiuOrder(self.model.stacks(), config)
        order._score = score
        self.model.load_state_dict(self.trained)
        order.apply(event := order.plan(self.trained, 0), [self.model.state_dict()])
        return event

    def loss(self) -> float:
        scores = [
            self.translator.engine.score(source, target)[target != PAD] for source, target in self.batches
        ]
        return -float(np.concatenate(scores).mean())

    def bleu(self) -> float:
        found = self.translator.translate(self.sources, beam=1, max_len_a=1.5, max_len_b=10, warn=False)
        return sacrebleu.corpus_bleu(found, [self.references]).score


def print_spectra(bench: Bench) -> None:
    """Print each metric's range, and its rank correlation with depth, averaged over the kinds of matrix."""
    rows = []
    for (side, stack), metric in itertools.product(bench.model.stacks().items(), METRICS):
        kinds: dict[str, list[float]] = {}
        for matrix in (matrix for site in sites(side, stack) for matrix in site.matrices):
            kinds.setdefault(matrix.kind, []).append(getattr(bench.measured(matrix), metric))
        trend = statistics.fmean(spearmanr(range(len(each)), each).statistic for each in kinds.values())
        rows.append([side, metric, *np.percentile(list(kinds.values()), [0, 50, 100]), trend])
    print(
        tabulate(rows, ("Stack", "Metric", "Least", "Median", "Most", "With depth"), "github", ".2f"),
        flush=True,
    )


def print_orders(bench: Bench, granularity: str, decoder: str, randoms: int) -> None:
    config = functools.partial(AeiuConfig, granularity=granularity, decoder=decoder)
    groups = {
        direction: {metric: config(direction=direction, metric=metric) for metric in METRICS}
        for direction in ("best-first", "best-last")
    } | {"random": {f"seed {seed}": config(direction="random", seed=seed) for seed in range(1, randoms + 1)}}
    print(f"\n--granularity {granularity} --decoder {decoder}")
    for group, orders in groups.items():
        losses = {}
        for name, order in orders.items():
            layers = bench.reorder(order)["stacks"]["encoder"]["permutations"].get("layer")
            losses[name] = bench.loss()
            print(
                f"  {group} {name}: {losses[name]:.2f}",
                *(["with the encoder's layers", *layers] if layers else ()),
            )
        bench.reorder(orders[best := min(losses, key=losses.__getitem__)])
        print(
            f"{group}: median loss {statistics.median(losses.values()):.2f}; BLEU of {best} {bench.bleu():.1f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in "model", "source", "reference":
        parser.add_argument(name, type=Path)
    parser.add_argument("--every", type=int, default=30, metavar="N", help="score every Nth line")
    parser.add_argument("--randoms", type=int, default=10, metavar="N", help="random orders for each setting")
    args = parser.parse_args()
    bench = Bench(
        args.model, *(list(read_lines(path))[:: args.every] for path in (args.source, args.reference))
    )
    print(f"unchanged, on {len(bench.sources)} lines: loss {bench.loss():.2f}, BLEU {bench.bleu():.1f}\n")
    print_spectra(bench)
    for granularity, decoder in SETTINGS:
        print_orders(bench, granularity, decoder, args.randoms)


if __name__ == "__main__":
    main()
