"""A translation run: train, average, generate and score. Cut short, the same request continues."""

import logging
from argparse import Namespace
from typing import Any

import torch

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import dictionary_of
from fairseq_ext.scoring import PROTOCOLS, Scores, tokenizer_for
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows import devices
from fairseq_ext.workflows.run import plan
from fairseq_ext.workflows.run.estimates import estimate
from fairseq_ext.workflows.run.evaluation import evaluate, generate_command
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.training import Training, asked_flags, check_paths

logger = logging.getLogger(__name__)
BEFORE = "before"  # the folder, and the key of results.json, for the model that --from names


def _open_data(request: Request, asked: Namespace) -> DataFolder:
    """Whatever generation or scoring would refuse after training, they must refuse now."""
    check_paths(request)
    if request.eval_flags is not None:
        raise UserError("--eval-flags is for language models; use --beam and --lenpen")
    data = DataFolder(request.data, asked.source_lang, asked.target_lang)
    if not data.test_splits:
        raise UserError(f"{request.data} has no test split to score; prepare it with --test")
    for split in asked.train_subset, *asked.valid_subset.split(","), *data.test_splits:
        if not (data.pairs(split) and data.tokens(split)):
            raise UserError(f"the {split} split of {request.data} is empty; prepare it again")
    if tags := data.target_tags(asked.train_subset):
        raise UserError(
            f"the {data.target_lang} side of {request.data} has the tag {tags[0]}, which this model would learn "
            "to write; use a folder without --tags"
        )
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


class Planned:
    """The commands of a run. Making it shows any mistake in the request, and writes nothing."""

    def __init__(self, request: Request) -> None:
        self.asked = asked_flags(request)
        data = self.data = _open_data(request, self.asked)
        gpus = 0 if self.asked.cpu else torch.cuda.device_count()
        ranks = devices.find(gpus, request.devices)
        dictionaries = [dictionary_of(codec.symbols) for codec in (data.source_codec, data.target_codec)]
        flags = plan.training_flags(request, data, ranks.ranks, gpu=gpus > 0)
        self.training = Training(request, flags, ranks, dictionaries)


def _summary(scores: dict[str, Scores], data: DataFolder) -> dict[str, Any]:
    tests = {split: {"name": data.split_names[split], **each.to_json()} for split, each in scores.items()}
    return {**next(iter(scores.values())).to_json(), "tests": tests}


def run(request: Request) -> dict[str, Scores]:
    """The scores of each test set by name. Empty for a dry run, and on every rank but the first."""
    planned = Planned(request)
    data, training = planned.data, planned.training
    models = {BEFORE: request.start} if request.start else {}
    models[""] = request.model
    tests = {
        (stage, split): generate_command(request, data, split, planned.asked, model)
        for stage, model in models.items()
        for split in data.test_splits
    }
    commands = training.shown(*tests.values())
    if request.dry_run:
        logger.info("%s", estimate(training.cfg, training.model, data, training.devices.ranks).describe())
    if training.stops_early(commands):
        return {}

    with training.finished() as lock:
        model = training.write_model(request, data)
        scores: dict[str, dict[str, Scores]] = {stage: {} for stage in models}
        for (stage, split), command in tests.items():
            scores[stage][split] = evaluate(request, data, split, command, lock, models[stage], stage)
        before = {BEFORE: _summary(scores[BEFORE], data)} if request.start else {}
        training.folder.write_results({**_summary(scores[""], data), **model, **before, "commands": commands})
    return {
        f"{split} ({data.split_names[split]})" + (stage and ", before fine-tuning"): scores[stage][split]
        for stage, split in tests
    }
