"""The settings that shape a run, and how they differ between a checkpoint and a new command."""

import glob
import hashlib
import math
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.dataclass.utils import eval_str_list
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from omegaconf import OmegaConf

from fairseq_ext.checkpoints.multilingual import directions_of
from fairseq_ext.checkpoints.store import higher_is_better
from fairseq_ext.compat.datasets import training_weights
from fairseq_ext.config.architecture import free_on_resume
from fairseq_ext.corpus.folder import file_sample
from fairseq_ext.training.data import is_translation, multilingual_flags, open_data
from fairseq_ext.utils.options import dashed, flags_changing

BUDGET = ("--max-update", "--max-epoch", "--stop-time-hours", "--patience")
PRECISION = ("--fp16", "--bf16", "--amp", "--bf16-autocast")
TOKENS_PER_UPDATE = "tokens per update"
TRAINING_DATA, VALIDATION_DATA = "the training data's fingerprint", "the validation data's fingerprint"
PAIRS, LANGUAGE_TAGS = "--lang-pairs", "the language tag"
ALL_DATA = "the data's fingerprint"  # Release 0.1 stored only this one.
# Our options declare what they change. These flags of fairseq change no loss, or are counted in another form.
_NO_EFFECT = {
    *("_name", "tpu", "data", "update_freq", "total_num_update", "batch_size", "batch_size_valid"),
    *("offload_activations", "join_batches", "eval_bleu", "eval_bleu_args", "eval_bleu_print_samples"),
}
# Of these sections only a few flags count; the rest are about logs, files and speed.
_CHOSEN = {
    "common": ("seed", "fp16", "bf16", "amp"),
    "dataset": ("required_batch_size_multiple", "curriculum"),
    "checkpoint": ("patience", "maximize_best_checkpoint_metric"),
}
_SAMPLING = (
    "sampling_method",
    "sampling_temperature",
    "sampling_weights",
    "virtual_data_size",
    "virtual_epoch_size",
)
_ADDED = {"--consistency": "none"}  # how runs were trained before the flag existed
_HASHED_BYTES = 1 << 20
_DATA_SUFFIXES = (".bin", ".idx", ".tsv")


def _values(section: Any) -> dict[str, Any]:
    if isinstance(section, Namespace):  # It holds every flag of the command.
        return {}
    values: Any = OmegaConf.to_container(section, resolve=True, enum_to_str=True)
    return {name: value for name, value in values.items() if not isinstance(value, dict)}


def _model_values(model: Any) -> dict[str, Any]:
    if not isinstance(model, Namespace):
        return _values(model)
    parser = ArgumentParser(add_help=False)
    ARCH_MODEL_REGISTRY[model.arch].add_args(parser)
    return {flag.dest: getattr(model, flag.dest, None) for flag in parser._actions}


def _monolingual_fingerprint(cfg: Any) -> str:
    """A hash of the size and the start of the dictionary and of each training file."""
    digest = hashlib.sha256()
    for folder in utils.split_paths(getattr(cfg.task, "data", None) or ""):
        subset = cfg.dataset.train_subset
        pairs = (
            sorted(path.name for path in Path(folder).glob(f"{subset}.*-*.*"))
            if "lang_pairs" in cfg.task
            else []
        )
        for name in "dict.txt", f"{subset}.idx", f"{subset}.bin", *pairs:
            if (path := Path(folder, name)).is_file():
                with path.open("rb") as stream:
                    digest.update(b"%d" % path.stat().st_size + stream.read(_HASHED_BYTES))
    return digest.hexdigest()[:16]


def _fingerprint(cfg: Any, subsets: str, pairs: str) -> str:
    """A hash of the files of these subsets, with their numbered parts, in every shard of the data.

    `pairs` is a pattern for what follows a subset's name, such as `en-de|de-en`.
    """
    digest = hashlib.sha256()
    for folder in map(Path, utils.split_paths(getattr(cfg.task, "data", None) or "")):
        for subset in subsets.split(","):
            for path in sorted(folder.glob(f"{glob.escape(subset)}*")):
                if (
                    re.match(rf"\d*\.({pairs})", path.name.removeprefix(subset))
                    and path.suffix in _DATA_SUFFIXES
                ):
                    digest.update(file_sample(path))
            digest.update(str(subset == "train" and training_weights(folder)).encode())
    return digest.hexdigest()[:16]


def settings_of(cfg: Any, ranks: int) -> dict[str, Any]:
    """Everything that shapes the losses or the stopping point, under the name that a user knows it by."""
    flags = {"arch": cfg.model._name}
    flags |= {name: cfg[name]._name for name in ("task", "criterion", "optimizer", "lr_scheduler")}
    flags |= _model_values(cfg.model)
    for name in "task", "criterion", "optimizer", "lr_scheduler", "optimization":
        flags |= _values(cfg[name])
    flags |= {name: cfg[section][name] for section, names in _CHOSEN.items() for name in names}
    free = _NO_EFFECT | free_on_resume(vars(cfg.model) if isinstance(cfg.model, Namespace) else {})
    if higher_is_better(cfg.checkpoint.best_checkpoint_metric):
        free |= {"maximize_best_checkpoint_metric"}  # The metric implies it.
    if task_config := TASK_DATACLASS_REGISTRY.get(cfg.task._name):
        free |= flags_changing("nothing", task_config)
    settings = {dashed(name): value for name, value in flags.items() if name not in free}
    batches = ranks * cfg.optimization.update_freq[-1]
    settings[TOKENS_PER_UPDATE] = batches * (cfg.dataset.max_tokens or 0)
    settings["sentences per update"] = batches * (cfg.dataset.batch_size or 0)
    return settings | data_settings(cfg)


def _multilingual_settings(flags: dict[str, Any]) -> dict[str, Any]:
    directions = directions_of(flags)
    on_source, on_target = directions.source_prefix or "none", directions.target_prefix or "none"
    return {
        PAIRS: ",".join(map("-".join, directions.pairs)),
        LANGUAGE_TAGS: f"{on_source} on sources and {on_target} on targets",
        **{dashed(name): flags[name] for name in _SAMPLING},
    }


def data_settings(cfg: Any) -> dict[str, Any]:
    """The settings that say what a run trains on, and what its best score is measured on."""
    settings = {
        "--train-subset": cfg.dataset.train_subset,
        "--valid-subset": cfg.dataset.valid_subset,
        "--best-checkpoint-metric": cfg.checkpoint.best_checkpoint_metric,
    }
    pairs = ""
    if is_translation(cfg):
        data = open_data(cfg.task)
        settings |= {"--source-lang": data.source_lang, "--target-lang": data.target_lang}
        pairs = "{0}-{1}|{1}-{0}".format(*map(re.escape, (data.source_lang, data.target_lang)))
        settings[ALL_DATA] = data.fingerprint()
    else:
        settings |= _multilingual_settings(flags) if (flags := multilingual_flags(cfg)) else {}
        settings[ALL_DATA] = _monolingual_fingerprint(cfg)
    settings[TRAINING_DATA] = _fingerprint(cfg, cfg.dataset.train_subset, pairs)
    settings[VALIDATION_DATA] = _fingerprint(cfg, cfg.dataset.valid_subset, pairs)
    return settings


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describe each changed setting in a phrase. A changed --arch implies the rest, so it stands alone."""

    def same(name: str) -> bool:
        if name == TOKENS_PER_UPDATE:  # Splitting it over other devices rounds it.
            return math.isclose(before[name], now[name], rel_tol=0.02)
        if name == "--adam-betas":  # Flags give them as a string, and Hydra as a list.
            return eval_str_list(before[name]) == eval_str_list(now[name])
        return before[name] == now[name]

    def shown(value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    before = {name: value for name, value in _ADDED.items() if name in now} | before
    changed = [name for name in now if name in before and not same(name)]
    if TRAINING_DATA in changed or VALIDATION_DATA in changed:
        changed = [name for name in changed if name != ALL_DATA]
    return {
        name: f"{name} was {shown(before[name])} and is now {shown(now[name])}"
        for name in (["--arch"] if "--arch" in changed else changed)
    }
