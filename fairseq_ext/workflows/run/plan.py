"""The fairseq-train flags of a run. The user's own flags replace the defaults, which suit the model's size."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, FairseqEncoderDecoderModel

from fairseq_ext.config import presets, recipes
from fairseq_ext.config.recipes import Schedule
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.plugin.models import DeepModel
from fairseq_ext.plugin.warm_start import starting_checkpoint
from fairseq_ext.utils.defaults import POSITIONS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.devices import accumulation
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
MAX_TOKENS = 4096  # in one batch on one device, unless --max-tokens says otherwise
SHORTEST_BATCH = 64
KEPT_CHECKPOINTS = 5
GENTLE_RATE = 0.25  # of the preset's, in fine-tuning


_FOREIGN_FLAGS = {
    "-a": "use run's own --arch",
    "--distributed-world-size": "use --devices",
    "--restore-file": "use --continue-once or --finetune-from-model, which let the run resume",
    **dict.fromkeys(
        ("--reset-optimizer", "--reset-lr-scheduler", "--reset-dataloader", "--reset-meters"),
        "it would reset on every resume, so use --finetune-from-model",
    ),
    **dict.fromkeys(
        ("--no-save", "--no-last-checkpoints", "--no-save-optimizer-state", "--checkpoint-suffix"),
        "it needs a whole checkpoint_last.pt, so drop the flag or use fairseq-train",
    ),
}


class Flags:
    """The user's flags, and defaults for those that are missing."""

    def __init__(self, given: Sequence[str]) -> None:
        self.given = list(given)
        self.names = {flag.partition("=")[0] for flag in given if flag.startswith("-")}
        self.added: list[str] = []

    def default(self, name: str, *values: object) -> bool:
        """Add a flag unless the user gave it; say whether it was added."""
        if name not in self.names:
            self.added += [name, *map(str, values)]
        return name not in self.names

    def fixed(self, name: str, value: object, owner: str) -> None:
        if not self.default(name, value):
            raise UserError(f"{name} after -- contradicts {owner}; drop one")

    def all(self) -> list[str]:
        return self.added + self.given


def _batching(
    flags: Flags, request: Request, data: DataFolder, args: Any, schedule: Schedule, ranks: int
) -> None:
    longest = max(getattr(args, f"max_{side}_positions", POSITIONS) for side in ("source", "target"))
    flags.default("--skip-invalid-size-inputs-valid-test")  # of validation; every test line is translated
    if "--update-freq" in flags.names or (args.batch_size and args.max_tokens is None):
        if request.tokens_per_update:
            raise UserError(
                "--tokens-per-update derives the batches; drop it, or --update-freq and --batch-size"
            )
        if not args.batch_size:
            flags.default("--max-tokens", MAX_TOKENS)
        flags.default("--max-tokens-valid", max(args.max_tokens or MAX_TOKENS, longest))
        return
    if args.max_tokens is not None and args.max_tokens < 1:
        raise UserError(f"--max-tokens is {args.max_tokens}, but must be above 0")
    total = request.tokens_per_update or schedule.tokens_per_update
    if total < SHORTEST_BATCH * ranks:
        raise UserError(
            f"{total} tokens per update leave {ranks} devices under {SHORTEST_BATCH} each; raise it"
        )
    share = -(-total // schedule.batches)
    ceiling = min(share if share >= data.longest(args.train_subset) else total, MAX_TOKENS)
    max_tokens, update_freq = accumulation(total, ranks, args.max_tokens or ceiling)
    flags.default("--update-freq", update_freq)
    if not flags.default("--max-tokens", max_tokens) and max_tokens != args.max_tokens:
        flags.given += ["--max-tokens", str(max_tokens)]  # the user's is a ceiling; the later one counts
    flags.default("--max-tokens-valid", max(max_tokens, longest))  # room for the longest sentence
    logger.info(
        "%d tokens per update = %d device(s) x %d tokens x %d accumulated",
        total,
        ranks,
        max_tokens,
        update_freq,
    )
    if too_long := data.longer_than(args.train_subset, max_tokens):
        logger.warning(
            "warning: %s training pairs over the batch's %d tokens are skipped; raise --tokens-per-update",
            *(f"{too_long:,}", max_tokens),
        )


def _budget(flags: Flags, request: Request, args: Any, schedule: Schedule) -> None:
    if request.minutes:
        flags.fixed("--stop-time-hours", f"{request.minutes / 60:.6g}", "--minutes")
    timed = request.minutes or "--stop-time-hours" in flags.names
    if not timed and "--max-epoch" not in flags.names:
        flags.default("--max-update", schedule.updates)
    open_ended = "--max-epoch" in flags.names and "--max-update" not in flags.names
    scheduler = "wind_down" if timed else "inverse_sqrt" if open_ended else schedule.scheduler
    if not flags.default("--lr-scheduler", scheduler):
        scheduler = args.lr_scheduler
    flags.default("--lr", schedule.lr)
    if hasattr(args, "warmup_updates"):
        flags.default("--warmup-updates", schedule.warmup)
    if scheduler == "inverse_sqrt":
        flags.default("--warmup-init-lr", 1e-7)


def add_optimizer(flags: Flags, request: Request, schedule: Schedule) -> None:
    """With its rate, schedule and budget."""
    flags.default("--optimizer", schedule.optimizer)
    args = parse_training_flags(flags.all(), known_only=True)  # the scheduler may still bring flags
    if hasattr(args, "adam_betas"):
        flags.default("--adam-betas", f"(0.9,{schedule.beta2})")
    for name, value in schedule.optimizer_flags:
        flags.default(name, value)
    _budget(flags, request, args, schedule)


def add_saving(flags: Flags, request: Request) -> None:
    flags.default("--save-interval-updates", 1000)
    if request.average_best and "--disable-validation" in flags.names:
        raise UserError("--average-best contradicts --disable-validation; drop one")
    if request.average_epochs:  # the others serve only to resume
        if "--no-epoch-checkpoints" in flags.names:
            raise UserError("--average-epochs contradicts --no-epoch-checkpoints; drop one")
        flags.default("--keep-interval-updates", 1)
    if request.average_best and (request.average_best > 1 or request.average_epochs):
        return  # any checkpoint may turn out to be among the best
    for name in "--keep-interval-updates", "--keep-last-epochs":
        if name not in flags.added:
            flags.default(name, max(request.average_last or 0, KEPT_CHECKPOINTS))


def schedule_of(args: Any) -> Schedule:
    """A preset states its own. Of someone else's architecture only the name and the depth are known."""
    if table := presets.table_of(args.arch):
        return table[args.arch]["recipe"](vars(args))
    return (recipes.tiny if args.arch.endswith(("_tiny", "_toy")) else recipes.by_depth)(vars(args))


def check_fp16(args: Any, gpu: bool, dry_run: bool) -> None:
    """A dry run may be meant for another machine."""
    if args.fp16 and not gpu and not dry_run:
        raise UserError("--fp16 needs a GPU, and there is none; drop it, or use --bf16")


def first_flags(request: Request, task: str, refuse_foreign: bool = True) -> Flags:
    flags = Flags(request.train_flags)
    if refuse_foreign and (foreign := sorted(flags.names & _FOREIGN_FLAGS.keys())):
        raise UserError(f"{foreign[0]} does not work under run; {_FOREIGN_FLAGS[foreign[0]]}")
    flags.added.append(str(request.data.absolute()))
    flags.fixed("--arch", request.arch, "run's own --arch")
    flags.fixed("--save-dir", request.checkpoints.absolute(), "--out")
    flags.default("--task", task)
    if request.grow_by:
        if not issubclass(ARCH_MODEL_REGISTRY[request.arch], DeepModel):
            raise UserError(f"the stock {request.arch} cannot grow; use --arch deep_transformer")
        flags.fixed("--grow-by", request.grow_by, "run's own --grow-by")
    for name, wanted in (
        ("--fp16", request.fp16),
        ("--bf16", request.bf16),
        ("--bf16-autocast", request.precision == "bf16-autocast"),
    ):
        if wanted:
            flags.default(name)
    return flags


def last_flags(flags: Flags, ranks: int, gpu: bool) -> list[str]:
    flags.default("--distributed-world-size", ranks)
    flags.default("--num-workers", int(gpu))
    flags.default("--log-interval", 20)
    flags.default("--log-format", "json")
    return flags.all()


def training_flags(request: Request, data: DataFolder, ranks: int, gpu: bool) -> list[str]:
    if not issubclass(ARCH_MODEL_REGISTRY[request.arch], FairseqEncoderDecoderModel):
        raise UserError(
            f"{request.arch} is not a translation model; train it with fairseq-train and its own task"
        )
    flags = first_flags(request, "deep_translation")
    for name, short, language in (
        ("--source-lang", "-s", data.source_lang),
        ("--target-lang", "-t", data.target_lang),
    ):
        if short not in flags.names:
            flags.default(name, language)
    flags.default("--criterion", "fused_label_smoothed_cross_entropy")

    args = parse_training_flags(flags.all(), known_only=True)  # the scheduler may still bring flags
    check_fp16(args, gpu, request.dry_run)
    schedule = schedule_of(args)
    if picks := request.picks:
        flags.default("--dropout", picks.dropout)
        schedule = replace(schedule, tokens_per_update=picks.tokens_per_update, updates=picks.updates)
        if picks.gentle:
            schedule = replace(schedule, lr=round(schedule.lr * GENTLE_RATE, 6), scheduler="wind_down")
    sharing = {"--share-all-embeddings", "--no-share-all-embeddings", "--no-share-decoder-input-output-embed"}
    if (
        schedule.share_embeddings
        and not starting_checkpoint(args)
        and data.joint
        and args.encoder_embed_dim == args.decoder_embed_dim
        and not sharing & flags.names
    ):
        flags.default("--share-all-embeddings")
    if hasattr(args, "label_smoothing"):
        flags.default("--label-smoothing", 0.1)
    add_optimizer(flags, request, schedule)
    _batching(flags, request, data, args, schedule, ranks)
    add_saving(flags, request)
    return last_flags(flags, ranks, gpu)
