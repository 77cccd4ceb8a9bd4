"""Checking a model's graphs against the model, on sizes other than those that they were traced with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fairseq_ext.config.provenance import extension_fingerprints
from fairseq_ext.decoding.onnx_engine.engine import OnnxEngine
from fairseq_ext.decoding.search import Engine, Rules, SearchConfig, padded
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.text.subwords.dictionary import EOS, FIRST_ID
from fairseq_ext.utils.errors import UserError

TOLERANCE = 1e-3  # on a token's log-probability, in float32
INT8_TOLERANCE = (
    0.2  # on the median divergence of a step's distribution, in nats; sound models stay far below
)
_PROBE_LENGTHS, _PROBE_BEAM = (22, 1, 10, 15), 3


def _probe_source(engine: Engine, words: int, chance: np.random.Generator) -> np.ndarray:
    rows = [chance.integers(FIRST_ID, words, min(n, engine.max_positions[0] - 1)) for n in _PROBE_LENGTHS]
    return padded([(*row, EOS) for row in rows], left=True)


def _probe(engine: Engine, sizes: Sequence[int], shortlist: Shortlist | None, steps: int) -> np.ndarray:
    """Return log-probabilities along random paths, with padding, beams that trade places and a sentence that leaves."""
    chance = np.random.default_rng(0)
    source, steps = _probe_source(engine, sizes[0], chance), min(steps, engine.max_positions[1])
    config = SearchConfig(_PROBE_BEAM, steps, allowed=shortlist and shortlist.allowed(source))
    decoder, paths, found = engine.decoder(source, config), np.full((len(source), 1, 1), EOS), []
    columns = np.arange(len(config.allowed.tokens) if config.allowed else sizes[1])
    for step in range(steps):
        decoder.step(Rules(config, paths, config.limits_of(len(paths))))
        found.append(decoder.at(np.tile(columns, (*paths.shape[:2], 1))).reshape(-1, len(columns)))
        kept = np.array([0, 3, 2]) if step == 2 else np.arange(len(paths))
        decoder.regroup(
            kept if step == 2 else None, chance.integers(0, paths.shape[1], (len(kept), _PROBE_BEAM))
        )
        paths = chance.integers(FIRST_ID, sizes[1], (len(kept), _PROBE_BEAM, 1))
    return np.concatenate(found)


def _check_search(engine: OnnxEngine, words: int, int8: bool, steps: int) -> None:
    """Check that single steps give the scores that the search graph gives its own hypotheses."""
    source = _probe_source(engine, words, np.random.default_rng(0))[:1]
    config = SearchConfig(2, min(steps, engine.max_positions[1] - 1))
    for found in (engine.whole_search(source, config) or [[]])[0]:
        gap = np.abs(engine.score(source, found.tokens[None])[0] - found.token_scores).mean()
        if not gap <= (INT8_TOLERANCE if int8 else TOLERANCE):
            raise UserError(
                f"the search graph's scores are off by {gap:.2g}; report this, with the model's flags"
            )


def _whom_to_tell(model: Any) -> str:
    if extensions := " or ".join(extension_fingerprints(vars(model.args))):
        return f"check that {extensions} keeps its state in the cache, and does not branch on a tensor's size"
    return "report this, with the model's flags"


def check_graphs(model: Any, graphs: OnnxEngine, int8: bool, steps: int = 12) -> float:
    """Return the largest difference in a log-probability. If the graphs are wrong, raise `UserError`."""
    engines = TorchEngine([model], torch.device("cpu")), graphs
    sizes, gaps = model.args.vocabulary_sizes, []
    for listed in [None, *filter(None, [graphs.shortlist])]:
        ours, theirs = (_probe(engine, sizes, listed, steps) for engine in engines)
        gap = np.subtract(ours, theirs, where=ours != -np.inf, out=np.zeros_like(ours))
        # The median passes over random sentences that a model's attention is chaotic on.
        divergence, gap = np.median((np.exp(ours) * gap).sum(1)), np.abs(gap)
        if not (divergence <= INT8_TOLERANCE if int8 else gap.max() <= TOLERANCE):  # NaN fails too.
            fix = "export in float32" if int8 else _whom_to_tell(model)
            fix = "training has diverged" if np.isnan(ours).any() else fix
            raise UserError(
                f"the graphs' log-probabilities differ from the model's by up to {gap.max():.2g}; {fix}"
            )
        gaps.append(float(gap.max()))
    _check_search(graphs, sizes[0], int8, steps)
    return max(gaps)
