"""A translation run: train, average, generate and score. Cut short, the same request continues."""

import logging
from argparse import Namespace

import torch

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import dictionary_of
from fairseq_ext.scoring import PROTOCOLS, Scores, tokenizer_for
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows import devices
from fairseq_ext.workflows.run import plan
from fairseq_ext.workflows.run.evaluation import evaluate, generate_command
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.training import Training, asked_flags, check_paths

logger = logging.getLogger(__name__)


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


def run(request: Request) -> dict[str, Scores]:
    """The scores of each test set by name. Empty for a dry run, and on every rank but the first."""
    asked = asked_flags(request)
    data = _open_data(request, asked)
    gpus = 0 if asked.cpu else torch.cuda.device_count()
    ranks = devices.find(gpus, request.devices)
    dictionaries = [dictionary_of(codec.symbols) for codec in (data.source_codec, data.target_codec)]
    training = Training(
        request, plan.training_flags(request, data, ranks.ranks, gpu=gpus > 0), ranks, dictionaries
    )
    tests = {split: generate_command(request, data, split, asked) for split in data.test_splits}
    commands = training.shown(*tests.values())
    if training.stops_early(commands):
        return {}

    with training.finished() as lock:
        model = training.write_model(request, data)
        scores = {split: evaluate(request, data, split, command, lock) for split, command in tests.items()}
        results = {
            **next(iter(scores.values())).to_json(),
            **model,
            "tests": {
                split: {"name": data.split_names[split], **each.to_json()} for split, each in scores.items()
            },
            "commands": commands,
        }
        training.folder.write_results(results)
    return {f"{split} ({data.split_names[split]})": each for split, each in scores.items()}
