"""What a study finds. `measure` gives the content of study.json, from which the table and plots are made."""

import json
import logging
import statistics
import time
from dataclasses import asdict
from typing import Any

import torch
from trials import Budget, Entry, Trial

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.inspection.costs import Lengths
from fairseq_ext.inspection.summary import summarize
from fairseq_ext.plugin.loading import load_model
from fairseq_ext.scoring import score
from fairseq_ext.text import read_lines

logger = logging.getLogger("fairseq_ext.study")
METRICS = ("bleu", "chrf")
LEVEL = 0.05
TIMED_LINES, TIMED_ROUNDS = 500, 3


def _run(trial: Trial) -> dict[str, Any]:
    if trial.diverged:
        return {"seed": trial.seed, "diverged": True}
    results = json.loads((trial.folder / "results.json").read_bytes())
    state = store.load(trial.folder / "checkpoints" / "checkpoint_last.pt")
    seconds = state["extra_state"]["previous_training_time"]
    if not torch.cuda.is_available():  # time spent waiting for a busy core is no cost of the system's
        seconds = min(seconds, store.record(state)["training"]["cpu_seconds"])
    return {
        "seed": trial.seed,
        "diverged": False,
        **{name: results[name] for name in (*METRICS, "updates", "bleu_signature", "chrf_signature")},
        "minutes": seconds / 60,
        "loss": trial.loss,
        "curve": sorted(trial.losses.items()),
    }


def verdict(ours: list[float], theirs: list[float], p_values: list[float]) -> str:
    """A difference counts if it is significant for every seed, and each of our runs beats each of theirs."""
    if len(ours) < 2 or max(p_values) >= LEVEL:
        return "unclear"
    return "better" if min(ours) > max(theirs) else "worse" if max(ours) < min(theirs) else "unclear"


def _paired(ours: Entry, theirs: Entry, data: DataFolder) -> dict[str, Any] | None:
    """A bootstrap over the test lines for each seed, which gave both systems the same batches."""
    if any(trial.diverged for trial in (*ours.seeds, *theirs.seeds)):
        return None
    split, tests = data.test_splits[0], []
    for pair in zip(ours.seeds, theirs.seeds, strict=True):
        lines, baseline = (list(read_lines(each.folder / f"{split}.hyp.{data.target_lang}")) for each in pair)
        tests.append(score(lines, data.references(split), data.target_lang, baseline=baseline).to_json())
    found = {}
    for name in METRICS:
        scores = [test[name] for test in tests]
        others, p_values = ([test[f"{name}_baseline"][key] for test in tests] for key in ("score", "p_value"))
        found[name] = {
            "difference": statistics.fmean(scores) - statistics.fmean(others),
            "p_values": p_values,
            "verdict": verdict(scores, others, p_values),
        }
    return found


def _decoding_speeds(trials: dict[str, Trial], data: DataFolder) -> dict[str, float]:
    """Lines a second. The systems take turns, so that a slow spell of the machine falls on all of them."""
    sources = data.sources(data.test_splits[0])
    lines = sources[:: max(len(sources) // TIMED_LINES, 1)][:TIMED_LINES]
    speeds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(TIMED_ROUNDS):
        for name, trial in trials.items():
            translator = fairseq_ext.load(trial.folder / "model.pt")
            translator.translate(lines[:8])
            started = time.perf_counter()
            translator.translate(lines)
            speeds[name].append(len(lines) / (time.perf_counter() - started))
    return {name: statistics.median(each) for name, each in speeds.items()}


def _size(trial: Trial) -> dict[str, int]:
    path = trial.folder / "model.pt"
    summary = summarize(load_model(store.load(path), path), Lengths())
    return {"parameters": summary.parameters, "macs": summary.macs}


def measure(entries: dict[str, Entry], data: DataFolder, budget: Budget) -> dict[str, Any]:
    sound = {name: each for name, entry in entries.items() for each in entry.seeds[::-1] if not each.diverged}
    logger.info("timing the decoders; leave the machine alone")
    speeds = _decoding_speeds(sound, data)
    logger.info("testing the differences")
    systems = {}
    for name, entry in entries.items():
        system = entry.seeds[0].system
        systems[name] = {
            "arch": system.arch,
            "flags": system.flags,
            "rate": entry.seeds[0].rate,
            "tuning": {f"{each.rate:g}": None if each.diverged else each.loss for each in entry.tuning},
            "runs": [_run(trial) for trial in entry.seeds],
            "against": system.against,
            "paired": _paired(entry, entries[system.against], data) if system.against else None,
            **({**_size(sound[name]), "lines_per_second": speeds[name]} if name in sound else {}),
        }
    return {"budget": asdict(budget), "systems": systems}


def values(system: dict[str, Any], key: str) -> list[float]:
    """Over the seeds that did not diverge."""
    return [run[key] for run in system["runs"] if not run["diverged"]]
