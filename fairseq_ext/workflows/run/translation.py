"""The stages of a run. Each can be cut short, and the same request then continues."""

import logging
import os
import sys
from argparse import Namespace
from typing import Any

import torch
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.checkpoints import average, store
from fairseq_ext.checkpoints.vocabulary import embed_codecs
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import build_model, dictionary_of, parse_training_flags
from fairseq_ext.scoring import PROTOCOLS, Scores, tokenizer_for
from fairseq_ext.training import resume
from fairseq_ext.training.growth import plan_growth
from fairseq_ext.training.reordering import plan_reordering
from fairseq_ext.training.schedule import check_wind_down
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import remove_drafts, write_json
from fairseq_ext.workflows import devices
from fairseq_ext.workflows.commands import execute, script, shown
from fairseq_ext.workflows.folder import locked, wait_for_leader
from fairseq_ext.workflows.progress import Progress, TrainingProgress
from fairseq_ext.workflows.run import plan
from fairseq_ext.workflows.run.evaluation import evaluate, generate_command
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
AVERAGED_SHARE = 0.1  # by default, only checkpoints from this last share of the updates are averaged


def _open_data(request: Request, asked: Namespace) -> DataFolder:
    """Whatever generation or scoring would refuse after training, they must refuse now."""
    for path in request.data.absolute(), request.out.absolute():
        for mark in os.pathsep, "${":
            if mark in str(path):
                raise UserError(f"fairseq cannot read a path with {mark!r} in it, as {path} has; rename it")
    data = DataFolder(request.data, asked.source_lang, asked.target_lang)
    if not data.test_splits:
        raise UserError(f"{request.data} has no test split to score; prepare it with --test")
    for split in asked.train_subset, *asked.valid_subset.split(","), *data.test_splits:
        if not (data.pairs(split) and data.tokens(split)):
            raise UserError(f"the {split} split of {request.data} is empty; prepare it again")
    tokenizer_for(data.target_lang)
    for protocol in request.protocols:
        PROTOCOLS[protocol].check(data.target_lang)
    if not data.target_codec.subwords:
        logger.warning(
            "warning: %s has no raw references, so they are rebuilt from its tokens; for a comparable BLEU, "
            "detokenise the translations and use `fairseq-ext score`",
            request.data,
        )
    return data


def _check_model(cfg: Any, data: DataFolder) -> None:
    """Building it without weights costs nothing, and shows a mistake before anything is written."""
    dictionaries = [dictionary_of(codec.symbols) for codec in (data.source_codec, data.target_codec)]
    try:
        with torch.device("meta"):
            model = build_model(cfg.model, dictionaries)
    except (ValueError, AssertionError) as error:  # how the stock models refuse their flags
        raise UserError(str(error)) from None
    plan_growth(cfg, model)
    plan_reordering(cfg, model)


def _check_resume(request: Request, settings: dict[str, Any]) -> float:
    """Refuse to overwrite or to mix two runs. Returns the seconds trained so far."""
    resuming = request.last_checkpoint.exists()
    for output in () if resuming else (request.model, request.results):
        if output.exists():
            raise UserError(f"{output} exists, with no checkpoint to resume from; choose another --out")
    # A run that was killed in its very first save has only a numbered checkpoint.
    found = [request.last_checkpoint] if resuming else average.files(request.checkpoints)
    if not found:
        return 0.0
    state = store.load(found[0])
    if not (saved := store.record(state).get("training")):
        raise UserError(f"{found[0]} was not trained by fairseq-ext; choose another --out")
    changes = resume.differences(saved["settings"], settings)
    if refused := [phrase for name, phrase in changes.items() if name not in resume.BUDGET]:
        raise UserError(
            f"{request.out} holds a different run: {'; '.join(refused)}; undo that or choose another --out"
        )
    return float(state["extra_state"]["previous_training_time"]) if resuming else 0.0


def _average(request: Request, data: DataFolder, updates: int) -> list[average.Saved]:
    # A killed attempt may have left a checkpoint from beyond the point where time ran out for this one.
    found = [saved for saved in average.find(request.checkpoints) if saved.updates <= updates]
    found = [
        each for each in found if (each.reorderings, each.depths) == (found[-1].reorderings, found[-1].depths)
    ]
    count = request.average_best or request.average_last
    if count is None:
        found = [saved for saved in found if saved.updates >= (1 - AVERAGED_SHARE) * updates]
    chosen = average.choose(found, count or plan.KEPT_CHECKPOINTS, best=bool(request.average_best))
    if not chosen:
        raise UserError(f"{request.checkpoints} holds no validated checkpoint; use --average-last")
    if count and len(chosen) < count:
        logger.warning("warning: only %d of the %d checkpoints to average were saved", len(chosen), count)
    logger.info("averaging %s", ", ".join(map(str, chosen)))
    state = average.average([saved.path for saved in chosen])
    embed_codecs(state, data)
    store.save(state, request.model)
    return chosen


def run(request: Request) -> dict[str, Scores]:
    """The scores of each test set by name. Empty for a dry run, and on every rank but the first."""
    asked = parse_training_flags(
        [str(request.data.absolute()), "--arch", request.arch, *request.train_flags], known_only=True
    )
    data = _open_data(request, asked)
    gpus = 0 if asked.cpu else torch.cuda.device_count()
    ranks = devices.find(gpus, request.devices)
    flags = plan.training_flags(request, data, ranks.ranks, gpu=gpus > 0)
    cfg = convert_namespace_to_omegaconf(parse_training_flags(flags))
    _check_model(cfg, data)
    if cfg.lr_scheduler._name == "wind_down":
        check_wind_down(cfg.lr_scheduler)
    settings = resume.settings_of(cfg, ranks.ranks)
    _check_resume(request, settings)

    train = [*ranks.launcher, script("fairseq-train"), *flags]
    tests = {split: generate_command(request, data, split, asked) for split in data.test_splits}
    commands = [shown(train, ranks.environment), *(shown(command, {}) for command in tests.values())]
    if request.dry_run:
        sys.stdout.writelines(command + "\n" for command in commands)
        return {}
    if not ranks.leader:
        execute(train, None, Progress(), ranks.environment, None)
        wait_for_leader(request.out)
        return {}

    with locked(request.out) as lock:
        seconds_before = _check_resume(request, settings)  # again, as another run may have had the folder
        remove_drafts(request.out)
        progress = TrainingProgress(cfg.optimization, seconds_before)
        execute(train, request.out / "train.log", progress, ranks.environment, lock)
        updates = store.updates(store.load(request.last_checkpoint))
        request.results.unlink(missing_ok=True)  # it must never describe another model.pt
        averaged = _average(request, data, updates)
        scores = {split: evaluate(request, data, split, command, lock) for split, command in tests.items()}
        results = {
            **next(iter(scores.values())).to_json(),
            "arch": request.arch,
            "updates": updates,
            "averaged_updates": [saved.updates for saved in averaged],
            "tests": {
                split: {"name": data.split_names[split], **each.to_json()} for split, each in scores.items()
            },
            "commands": commands,
        }
        write_json(request.results, results)
    return {f"{split} ({data.split_names[split]})": each for split, each in scores.items()}
