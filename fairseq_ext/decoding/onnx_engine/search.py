"""Beam search inside ONNX Runtime, with the results of `beam.search_beams`.

That saves a fixed cost for each step, which counts in a small batch. A call runs until some sentence is done, and
returns every step's candidates. Finished hypotheses are read backwards from those.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fairseq_ext.decoding.onnx_engine.state import State
from fairseq_ext.decoding.search import Hypothesis, SearchConfig, group_size
from fairseq_ext.decoding.search.hypotheses import endings, ranked, survivors, traced_back
from fairseq_ext.utils.defaults import EOS, PAD

_MOST_CANDIDATES = 200_000  # in a step; beyond that, single steps are as fast, and need less memory
_MOST_STEPS = 64  # in one call, so that the caller can stop a long search
_MAY_NOT_END, _MUST_END = 1, 2


class Loop(NamedTuple):
    session: Any
    inputs: Collection[str]
    columns: int
    has_fixed_width: bool  # From format 3 on, the beam cannot widen within a call.


def suits_loop(config: SearchConfig, batch: int, columns: int) -> bool:
    plain = config.temperature == 1 and not (config.no_repeat_ngram_size or config.unknown_penalty)
    return (
        plain and config.eos == EOS and 2 * config.beam <= columns <= _MOST_CANDIDATES / (batch * config.beam)
    )


@functools.lru_cache(maxsize=256)
def _constants(columns: int, beam: int) -> dict[str, np.ndarray]:
    bans = np.zeros((4, columns), np.float32)
    bans[_MUST_END:], bans[:, PAD], bans[:, EOS] = -np.inf, -np.inf, (0, -np.inf, 0, -np.inf)
    return {
        "bans": bans,
        "columns": np.arange(columns),
        "width": np.array([columns]),
        "size": np.array([group_size(columns, 2 * beam)]),
        "beam": np.array([beam]),
        "count": np.array([2 * beam]),
        "counted": (np.arange(2 * beam)[:, None] < beam).astype(np.float32),
    }


def _start(batch: int, width: int, beam: int) -> dict[str, np.ndarray]:
    sums = np.zeros((batch, width), np.float32)
    sums[:, 1:] = -np.inf
    return {
        "first_tokens": np.full((batch, width), EOS),
        "first_parents": np.zeros((batch, width), np.int64),
        "first_sums": sums,
        "first_wanted": np.full((batch, 1), beam, np.float32),
    }


def search_in_graph(
    loop: Loop, state: State, shared: dict[str, np.ndarray], batch: int, config: SearchConfig
) -> list[list[Hypothesis]]:
    """Run the search graph. `state` has its inputs with a row for each sentence, and `shared` any others."""
    beam, start, arrays = config.beam, 0, state.arrays
    sentences, limits, wanted = np.arange(batch), config.limits_of(batch), np.full(batch, beam)
    calls = []  # of each call: its first step, its sentences, and its candidates
    # A lone sentence starts with copies that cannot win, which costs less than a call for its first step.
    first = _start(batch, beam if loop.has_fixed_width and batch == 1 else 1, beam)
    arrays |= first
    constants = _constants(loop.columns, beam)
    shared = {name: constants[name] for name in constants.keys() & loop.inputs} | shared

    while True:
        if config.on_step:
            config.on_step()
        width = arrays["first_tokens"].shape[1]
        most = 1 if loop.has_fixed_width and width < beam else _MOST_STEPS
        lengths = np.arange(start, min(limits.min() + 1, start + most))[:, None, None]
        schedule = _MAY_NOT_END * (lengths < config.min_length) + _MUST_END * (lengths == limits[:, None])
        span = {"start": np.array([start]), "steps": np.array(len(lengths)), "schedule": schedule}
        _, *last, totals, parents, tokens, going = loop.session.run(None, arrays | shared | span)
        calls.append((start, sentences, history := [totals, parents, tokens, going]))
        start += len(totals)
        wanted = wanted - endings(totals, tokens, config).sum((0, 2))
        if not (alive := (wanted > 0) & (start <= limits)).any():
            break
        arrays.update(
            zip([*first, *state.pasts], last, strict=True), first_wanted=wanted.astype(np.float32)[:, None]
        )
        if not alive.all():
            state.keep_rows(kept := survivors(alive))
            sentences, limits, wanted = sentences[kept], limits[kept], wanted[kept]
        if loop.has_fixed_width:
            state.slots += [width] * len(totals)
            state.compact(arrays["first_parents"])

    if len(calls) > 1:
        history = [np.zeros((start, batch, each.shape[2]), each.dtype) for each in history]
        for step, rows, records in calls:
            for whole, record in zip(history, records, strict=True):
                whole[step : step + len(record), rows] = record
    totals, parents, tokens, going = history
    return ranked(traced_back(totals, parents, tokens, going, config))
