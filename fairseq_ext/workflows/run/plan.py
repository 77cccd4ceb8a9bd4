"""The plan of a run, resolved once from the request, the data and the machine.

Making a plan shows every mistake in the request, and writes nothing.
"""

import logging
import os
from argparse import ArgumentError, ArgumentParser, Namespace
from dataclasses import dataclass, replace
from typing import Any

import torch
from fairseq import options, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.models import ARCH_MODEL_REGISTRY, FairseqEncoderDecoderModel, FairseqLanguageModel

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.multilingual import directions_of
from fairseq_ext.config.provenance import check_cached_step
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.options import Options
from fairseq_ext.plugin.loading import (
    build_model,
    checked_model,
    dictionary_of,
    parse_flags,
    parse_training_flags,
)
from fairseq_ext.text.directions import Pair
from fairseq_ext.text.subwords.dictionary import read_dictionary
from fairseq_ext.training import passes
from fairseq_ext.training.data import multilingual_flags
from fairseq_ext.training.preflight import component
from fairseq_ext.training.settings import settings_of
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.extensions import package_fingerprint
from fairseq_ext.utils.options import dashed
from fairseq_ext.workflows.commands import script, shown
from fairseq_ext.workflows.devices import Machine, probe
from fairseq_ext.workflows.folder import Settings
from fairseq_ext.workflows.progress import Budget
from fairseq_ext.workflows.run import cores
from fairseq_ext.workflows.run.corpus import Corpus, open_corpus
from fairseq_ext.workflows.run.estimates import Estimate, estimate, updates_per_epoch
from fairseq_ext.workflows.run.flags import Flags, training_flags
from fairseq_ext.workflows.run.folder import STARTING_WEIGHTS, read_begun, recipe_of
from fairseq_ext.workflows.run.recipe import Recipe, choose_recipe
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
MOST_SKIPPED = 0.2  # of the training pairs


@dataclass(frozen=True, kw_only=True)
class Plan:
    request: Request
    recipe: Recipe  # with the user's flags applied
    machine: Machine
    languages: Pair | None  # None for a language model
    pairs: list[Pair]  # all those of a multilingual model, and none for another
    train_split: str
    budget: Budget
    ema: bool  # whether training keeps a moving average of the weights
    environment: dict[str, str]
    train: tuple[str, ...]  # the fairseq-train command
    tests: dict[str, tuple[str, ...]]  # for each test split, the command that decodes or scores it
    estimate: Estimate | None  # only in a dry run of a translation model
    extensions: dict[str, str]  # a hash of the code of each extension that the run uses
    settings: Settings  # all that shapes the losses, which a resume compares

    def data(self) -> DataFolder:
        return DataFolder(self.request.data, *self.languages or ())

    def commands(self) -> list[str]:
        """The commands as one would type them."""
        return [shown(self.train, self.environment), *(shown(test, {}) for test in self.tests.values())]


def early_flags(request: Request) -> Namespace:
    """The few flags after `--` that decide the recipe. fairseq's parser needs an --arch, which it chooses."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in "--continue-once", "--finetune-from-model", "--user-dir", "--lang-pairs":
        parser.add_argument(name)
    for name in "--max-update", "--max-epoch":
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("-s", "--source-lang")
    parser.add_argument("-t", "--target-lang")
    parser.add_argument("--consistency", default="none")
    parser.add_argument("--train-subset", default="train")
    parser.add_argument("--valid-subset", default="valid")
    parser.add_argument("--cpu", action="store_true")
    try:
        return parser.parse_known_args(request.train_flags)[0]
    except ArgumentError as error:
        raise UserError(str(error)) from None


def _check_request(request: Request, asked: Namespace) -> None:
    for path in (each.absolute() for each in (request.data, request.out, request.start) if each):
        for mark in os.pathsep, "${":
            if mark in str(path):
                raise UserError(f"fairseq cannot read a path with {mark!r} in it, as {path} has; rename it")
    if request.reverse and (asked.source_lang or asked.target_lang or asked.lang_pairs):
        raise UserError("--reverse contradicts the languages after --; drop one")
    if request.start and asked.continue_once:
        raise UserError("--continue-once after -- contradicts --from; drop one")


def _is_language_model(request: Request) -> bool:
    """Whether the request is for a language model. Without an architecture, the data says so."""
    monolingual = (request.data / "dict.txt").is_file()
    if (model := ARCH_MODEL_REGISTRY.get(request.arch)) is None:  # fairseq's parser refuses an unknown one.
        return monolingual and not (request.start or request.reverse)
    if issubclass(model, FairseqEncoderDecoderModel):
        return False
    if not issubclass(model, FairseqLanguageModel):
        raise UserError(
            f"{request.arch} is not a translation model; train it with fairseq-train and its own task"
        )
    if not monolingual:
        raise UserError(
            f"{request.arch} is not a translation model, and {request.data} has no dict.txt; give it a folder "
            "from `fairseq-ext prepare-text` or fairseq-preprocess --only-source"
        )
    return True


def _parallel_data(request: Request, asked: Namespace) -> Corpus:
    if request.eval_flags is not None:
        raise UserError("--eval-flags is for language models; use --beam and --lenpen")
    Options(**request.search)
    return open_corpus(request, asked)


def _symbols(request: Request, cfg: Any, data: Corpus | None) -> list[list[str]]:
    """The model's dictionaries: the source's and the target's, or a language model's one."""
    if not data:
        return [read_dictionary(request.data / "dict.txt")]
    symbols = [data.directions[0].source_codec.symbols, data.directions[0].target_codec.symbols]
    if not (flags := multilingual_flags(cfg)):
        return symbols
    if flags["lang_tok_replacing_bos_eos"]:
        raise UserError("run cannot score a model with --lang-tok-replacing-bos-eos; use fairseq-train")
    return list(map(directions_of(flags).with_tags, symbols))


def _translate_commands(request: Request, data: Corpus, shared: list[str]) -> dict[str, tuple[str, ...]]:
    """For each test set with raw text, the command that gives the translations that `run` scores."""
    search = [str(word) for name, value in request.search.items() for word in (dashed(name), value)]
    command, commands = ("fairseq-ext", "translate", str(request.model.absolute()), *search, *shared), {}
    for each, (source, target) in zip(data.directions, data.pairs, strict=True):
        direction, suffix = (
            (["-s", source, "-t", target], f".{source}-{target}") if data.multilingual else ([], "")
        )
        for split in each.test_splits:
            if path := each.source_file(split):
                commands[split + suffix] = (*command, *direction, "--input", str(path.absolute()))
    return commands


def _perplexity_command(
    request: Request, cfg: Any, model: Any, shared: list[str]
) -> dict[str, tuple[str, ...]]:
    """The fairseq-eval-lm command for the test split, or else the validation split."""
    for name in *request.search, *["protocol"] * bool(request.protocols), *["reverse"] * request.reverse:
        raise UserError(f"{dashed(name)} is for translation; drop it, or use --eval-flags")
    split = "test" if (request.data / "test.idx").exists() else "valid"
    flags = [str(request.data.absolute()), f"--path={request.model.absolute()}", f"--gen-subset={split}"]
    flags += [
        "--log-format=none",
        "--distributed-world-size=1",
        "--num-workers=0",
        *["--cpu"] * cfg.common.cpu,
    ]
    flags += [f"--tokens-per-sample={cfg.task.tokens_per_sample}", *(request.eval_flags or ()), *shared]
    args = parse_flags(options.get_eval_lm_parser, flags)
    if args.context_window >= (length := args.tokens_per_sample):
        raise UserError(f"--context-window {args.context_window} fills a sample of {length} tokens; lower it")
    if length > model.max_positions():
        raise UserError(
            f"--tokens-per-sample {length} is above the model's {model.max_positions()} positions; lower it"
        )
    return {split: (script("fairseq-eval-lm"), *flags)}


def _check_lengths(cfg: Any, data: Corpus) -> None:
    """Count the training pairs that fairseq will skip as too long, and refuse a large share."""
    limits = {"--max-tokens, and --tokens-per-update with it": cfg.dataset.max_tokens}
    if not getattr(cfg.task, "truncate_source", False):
        positions = (getattr(cfg.task, f"max_{side}_positions", 0) for side in ("source", "target"))
        limits["--max-source-positions and --max-target-positions"] = max(positions)
    limit, flags = min(((limit, flags) for flags, limit in limits.items() if limit), default=(0, ""))
    split = cfg.dataset.train_subset
    if limit and (skipped := data.longer_than(split, limit)):
        finding = f"{skipped:,} of {data.size(split):,} training pairs have over {limit} tokens"
        if skipped > MOST_SKIPPED * data.size(split):
            raise UserError(f"{finding}, and would be skipped; raise {flags}, or prepare with --max-length")
        logger.warning("warning: %s, and are skipped; raise %s", finding, flags)


def _warn_of_endless_warmup(cfg: Any) -> None:
    """A paper's warm-up may outlast a shortened run. `wind_down` shortens its warm-up by itself."""
    warmup, updates = cfg.lr_scheduler.get("warmup_updates", 0), cfg.optimization.max_update
    if 0 < updates < warmup and cfg.lr_scheduler._name != "wind_down":
        logger.warning(
            "warning: training ends after %s of %s warm-up updates, before the rate reaches %g; "
            "lower --warmup-updates",
            *(f"{updates:,}", f"{warmup:,}", cfg.optimization.lr[0]),
        )


def _extensions(cfg: Any, model: Any) -> dict[str, str]:
    """Hash the extensions behind the model's parts and preset, and the task, criterion, optimiser and schedule."""
    classes = [
        type(model),
        *(component(cfg, kind) for kind in ("task", "criterion", "optimizer", "lr_scheduler")),
    ]
    packages = {each.__module__.partition(".")[0] for each in classes} - {"fairseq", "fairseq_ext"}
    for providers in getattr(cfg.model, "extensions", {}).values():
        packages.update(providers.values())
    return {package: package_fingerprint(package) for package in sorted(packages)}


@torch.no_grad()
def _check_decoding(cfg: Any, dictionaries: list[Any]) -> None:
    """Refuse an extension whose cached step is wrong, since the test scores would be too."""
    model = build_model(cfg.model, dictionaries)
    for parameter in model.parameters():  # A branch that starts at zero would hide the mistake.
        parameter += 0.02 * torch.randn_like(parameter)
    check_cached_step(model)


def _fit_to_cpu(
    request: Request, recipe: Recipe, data: Corpus | None, machine: Machine, cfg: Any, model: Any
) -> tuple[Recipe, Machine, list[str]]:
    """Choose the precision and the ranks where the request leaves them open, and return the flags that follow."""
    if recipe.precision == "auto":
        recipe = replace(recipe, precision="bf16-autocast" if cores.gains_from_bf16(cfg, model) else "fp32")
    joins = passes.joins(cfg, model)
    flags = training_flags(request, recipe, data, machine, joins)
    args, given = parse_training_flags(flags), Flags(request.train_flags).names
    launched = request.devices or machine.devices.ranks > 1 or "RANK" in os.environ
    if launched or not args.max_tokens or given & {"--update-freq", "--ddp-backend"}:
        return recipe, machine, flags
    machine = cores.with_ranks(machine, model, args.update_freq[-1], args.update_freq[-1] * args.max_tokens)
    return recipe, machine, training_flags(request, recipe, data, machine, joins)


def _log_update(request: Request, recipe: Recipe, cfg: Any, machine: Machine) -> None:
    ranks, batch, batches = machine.devices.ranks, cfg.dataset.max_tokens, cfg.optimization.update_freq[-1]
    if batch:
        message = "%d tokens per update = %d device(s) x %d tokens x %d accumulated"
        logger.info(message, ranks * batch * batches, ranks, batch, batches)
    if request.precision == "auto" or (
        not request.precision and (machine.gpus or recipe.precision != "fp32")
    ):
        logger.info("the precision is %s; --precision names another", recipe.precision)


def make_plan(request: Request, recipe: Recipe | None = None) -> Plan:
    """Resolve a request. `recipe` is that of another plan, to train the same model on other data."""
    asked = early_flags(request)
    utils.import_user_module(asked)
    _check_request(request, asked)
    data = None if _is_language_model(request) else _parallel_data(request, asked)
    machine = probe(asked.cpu, request.devices)
    if not recipe:
        begun, corpus = read_begun(request), data.tokens(asked.train_subset) if data else None
        recipe = choose_recipe(request, asked, corpus, machine, begun.recipe if begun else None)

    flags = training_flags(request, recipe, data, machine)
    cfg = convert_namespace_to_omegaconf(parse_training_flags(flags))
    model = checked_model(cfg, dictionaries := list(map(dictionary_of, _symbols(request, cfg, data))))
    if not machine.gpus:  # What suits a CPU depends on the model, which the first flags have shown.
        recipe, machine, fitted = _fit_to_cpu(request, recipe, data, machine, cfg, model)
        if fitted != flags:
            cfg = convert_namespace_to_omegaconf(parse_training_flags(flags := fitted))
            model = checked_model(cfg, dictionaries)
    _log_update(request, recipe, cfg, machine)
    if (extensions := _extensions(cfg, model)) and data:
        _check_decoding(cfg, dictionaries)
    if data:
        _check_lengths(cfg, data)
    _warn_of_endless_warmup(cfg)
    devices, limits = machine.devices, cfg.optimization
    if data and limits.max_update and not (request.arch or limits.stop_time_hours or limits.max_epoch):
        epochs = limits.max_update / updates_per_epoch(cfg, devices.ranks)
        logger.info("%s updates are %.1f epochs", f"{limits.max_update:,}", epochs)
    settings = settings_of(cfg, devices.ranks)
    if 0 < limits.max_update <= (at := max(settings.get("--aeiu-order-at") or [0])):
        raise UserError(f"--aeiu-order-at {at} is not before --max-update {limits.max_update}; change one")
    settings[STARTING_WEIGHTS] = store.load(request.start).fingerprint() if request.start else None
    tf32 = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"} if recipe.precision == "tf32" else {}
    user_dir = [f"--user-dir={asked.user_dir}"] if asked.user_dir else []
    tests = (
        _translate_commands(request, data, user_dir)
        if data
        else _perplexity_command(request, cfg, model, user_dir)
    )
    return Plan(
        request=request,
        recipe=recipe_of(settings, recipe.precision),
        machine=machine,
        languages=data.pairs[0] if data else None,
        pairs=data.pairs if data and data.multilingual else [],
        train_split=asked.train_subset,
        budget=Budget(limits.max_update, limits.stop_time_hours, limits.max_epoch),
        ema=cfg.ema.store_ema,
        environment=devices.environment | tf32,
        train=(*devices.launcher, script("fairseq-train"), *flags),
        tests=tests,
        estimate=estimate(cfg, model, data, devices.ranks) if data and request.dry_run else None,
        extensions=extensions,
        settings=settings,
    )
