"""What a study finds: the figures of study.json, from which the table and the plots are made."""

import logging
import math
import statistics
import time
from typing import Any

from scipy import stats

from fairseq_ext.api import load
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.inspection.summary import summarize
from fairseq_ext.nn.costs import Lengths
from fairseq_ext.scoring import Scores
from fairseq_ext.scoring.splits import score_split
from fairseq_ext.utils.text import read_lines
from fairseq_ext.workflows.devices import Machine
from fairseq_ext.workflows.run.scoring import source_lines
from fairseq_ext.workflows.study.request import StudyRequest
from fairseq_ext.workflows.study.results import Found, Study, scores
from fairseq_ext.workflows.study.trials import Entry, Trial

logger = logging.getLogger(__name__)
LEVEL = 0.05
TIMED_LINES, TIMED_ROUNDS = 500, 3


def _score(trial: Trial, data: DataFolder, split: str, baseline: Trial | None = None) -> Scores:
    """Score the stored translations, so that another protocol needs no decoding."""
    name, protocols = f"{split}.hyp.{data.target_lang}", trial.study.protocols
    ours = list(read_lines(trial.folder / name))
    theirs = list(read_lines(baseline.folder / name)) if baseline else None
    return score_split(ours, data, split, protocols, theirs)


def _run(trial: Trial, data: DataFolder, machine: Machine) -> dict[str, Any]:
    if trial.failure:
        return {"seed": trial.seed, "diverged": True, "failure": trial.failure}
    tests = {split: _score(trial, data, split).to_json() for split in data.test_splits}
    checkpoint = store.load(trial.request.last_checkpoint)
    seconds = checkpoint.training_seconds
    if checkpoint.record.training and not machine.gpus:  # Waiting for a busy core is no cost of the system's.
        seconds = min(seconds, checkpoint.record.training["cpu_seconds"])
    return {
        "seed": trial.seed,
        "diverged": False,
        **tests[data.test_splits[0]],
        "tests": tests,
        "updates": trial.results["updates"],
        "minutes": seconds / 60,
        "loss": trial.loss,
        "curve": sorted(trial.losses.items()),
    }


def seed_test(ours: list[float], theirs: list[float], everyone: list[list[float]]) -> float:
    """The p of a t-test on two means. Few seeds say little of one system's spread, so all systems' is pooled."""
    groups = [group for group in everyone if len(group) > 1]
    freedom = sum(len(group) - 1 for group in groups)
    gap = abs(statistics.fmean(ours) - statistics.fmean(theirs))
    if not (freedom and gap):
        return 1.0
    variance = sum(statistics.variance(group) * (len(group) - 1) for group in groups) / freedom
    error = math.sqrt(variance * (1 / len(ours) + 1 / len(theirs)))
    return float(2 * stats.t.sf(gap / error, freedom)) if error else 0.0


def verdict(ours: list[float], theirs: list[float], p_value: float) -> str:
    """Judge a difference. It counts if it is significant, and the two systems' runs do not overlap."""
    if p_value >= LEVEL:
        return "unclear"
    return "better" if min(ours) > max(theirs) else "worse" if max(ours) < min(theirs) else "unclear"


def _paired(ours: Entry, theirs: Entry, data: DataFolder, systems: dict[str, Found]) -> dict[str, Any] | None:
    """Test each difference twice: by a paired bootstrap over the lines for each seed, and by a t-test over seeds."""
    if any(trial.failure for trial in (*ours.seeds, *theirs.seeds)):
        return None
    tests: dict[str, dict[str, Any]] = {split: {} for split in data.test_splits}
    for split, found in tests.items():
        seeds = [_score(a, data, split, b) for a, b in zip(ours.seeds, theirs.seeds, strict=True)]
        measures = [{"bleu": each.sacrebleu, "chrf": each.sacrebleu_chrf, **each.protocols} for each in seeds]
        for metric in measures[0]:
            scored = [each[metric].score for each in measures]
            compared = [baseline for each in measures if (baseline := each[metric].baseline)]
            others, p_values = [each.score for each in compared], [each.p_value for each in compared]
            of_seeds = seed_test(scored, others, [scores(each, split, metric) for each in systems.values()])
            found[metric] = {
                "difference": statistics.fmean(scored) - statistics.fmean(others),
                "p_lines": p_values,
                "p_seeds": of_seeds,
                "verdict": verdict(scored, others, max(*p_values, of_seeds)),
            }
    return tests[data.test_splits[0]] | {"tests": tests}


def _decoding_speeds(trials: dict[str, Trial], data: DataFolder, device: str) -> dict[str, float]:
    """Each system's lines a second. They take turns, so that a slow spell of the machine falls on all of them."""
    sources = source_lines(data, data.test_splits[0])
    lines = sources[:: max(len(sources) // TIMED_LINES, 1)][:TIMED_LINES]
    speeds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(TIMED_ROUNDS):
        for name, trial in trials.items():
            translator = load(trial.request.model, device=device, compiles=False)  # torch runs them all.
            translator.translate(lines[:8], split=False, warn=False, **trial.study.search)
            started = time.perf_counter()
            translator.translate(lines, split=False, warn=False, **trial.study.search)
            speeds[name].append(len(lines) / (time.perf_counter() - started))
    return {name: statistics.median(each) for name, each in speeds.items()}


def _size(trial: Trial) -> dict[str, int]:
    path = trial.request.model
    summary = summarize(restore_model(store.load(path)), Lengths())
    return {"parameters": summary.parameters, "macs": summary.macs}


def _test_sets(data: DataFolder) -> dict[str, dict[str, Any]]:
    names = [" ".join(data.split_names[split].split()) for split in data.test_splits]
    return {
        split: {
            "name": name if names.count(name) == 1 else f"{name} ({split})",
            "references": len(data.references(split)),
        }
        for split, name in zip(data.test_splits, names, strict=True)
    }


def measure(request: StudyRequest, entries: dict[str, Entry], data: DataFolder, machine: Machine) -> Study:
    """Score, time and compare the trained systems."""
    sound = {name: each for name, entry in entries.items() for each in entry.seeds[::-1] if not each.failure}
    logger.info("timing the decoders; leave the machine alone")
    speeds = _decoding_speeds(sound, data, machine.device)
    logger.info("testing the differences")
    systems: dict[str, dict[str, Any]] = {}
    for name, entry in entries.items():
        system = entry.seeds[0].system
        systems[name] = {
            "label": system.label,
            "arch": system.arch,
            "flags": system.flags,
            "rate": entry.seeds[0].rate,
            "tuning": {f"{each.rate:g}": None if each.failure else each.loss for each in entry.tuning},
            "runs": [_run(trial, data, machine) for trial in entry.seeds],
            "against": system.against,
            **({**_size(sound[name]), "lines_per_second": speeds[name]} if name in sound else {}),
        }
    for name, found in systems.items():
        against = found["against"]
        found["paired"] = _paired(entries[name], entries[against], data, systems) if against else None
        others = entries[name].seeds[0].system.also_against
        found["also_paired"] = {
            other: _paired(entries[name], entries[other], data, systems) for other in others
        }
    return {
        "budget": request.budget
        | {"tuning_updates": request.tuning_updates, "flags": list(request.train_flags)},
        "search": request.search,
        "protocols": list(dict.fromkeys(request.protocols)),
        "tests": _test_sets(data),
        "uncased": data.target_codec.lowercase,
        "raw_references": bool(data.target_codec.subwords),
        "device": "GPU" if machine.gpus else "CPU",
        "systems": systems,
    }
