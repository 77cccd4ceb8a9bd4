"""What `run` chooses where the request is silent: the model, its dropout, batch and budget, and the precision."""

import logging
import math
from argparse import Namespace
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from fairseq_ext.checkpoints import store
from fairseq_ext.config.recipes import DECAY
from fairseq_ext.plugin.warm_start import starting_checkpoint
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.devices import Machine
from fairseq_ext.workflows.run import fine_tuning
from fairseq_ext.workflows.run.request import DEFAULT_ARCH, Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """The model and training that `run` chose. None leaves a value to the preset, and the user's flags win."""

    arch: str
    dropout: float | None = None
    tokens_per_update: int | None = None
    updates: int | None = None
    lr: float | None = None
    precision: str = "fp32"  # On a CPU it stays auto until the model is known.
    kept: dict[str, Any] = field(default_factory=dict)  # values of KEPT; a run that has begun has them all


class Size(NamedTuple):
    arch: str
    tokens_per_minute: int  # of target text, on one core
    least_budget: int  # in minutes of one core
    least_corpus: int  # in target tokens


SIZES = (
    Size(DEFAULT_ARCH, 270_000, 0, 0),
    Size("lean_transformer_small", 170_000, 40, 1_000_000),
    Size("lean_transformer_medium", 65_000, 600, 2_000_000),  # It still trails `small` at 420 on Kyoto.
    Size("lean_transformer_base", 12_000, 5_000, 30_000_000),
)
GROWING = Size("lean_transformer_thin", 130_000, 0, 0)  # --grow-by needs depth.
LANGUAGE_MODEL = "deep_transformer_lm_tiny"
BATCH_MULTIPLE = "--required-batch-size-multiple"
KEPT = (BATCH_MULTIPLE, "--muon-momentum", "--muon-lr-scale", "--muon-steps", "--weight-decay")
SMALL_BATCH = 256  # tokens
CORE_SCALING = 0.85  # n cores do the work of n ** 0.85. Two were measured at 1.6 to 1.8, and more never.
BF16_CORE = 4  # A Zen 5 core in bfloat16 does the work of so many of the Zen 3 cores that SIZES counts.
MOST_THREADS = 32  # Further threads are not counted.
CORES_PER_GPU = 300  # This is an estimate, not a measurement.
LEAST_PER_GPU = 2048  # tokens in an update
CPU_BUDGET, GPU_BUDGET = 45, 60 * CORES_PER_GPU  # in minutes of one core, without --minutes
MOST_EPOCHS, FEWEST_UPDATES = 60, 1000  # without --minutes
DROPOUT_FROM_EPOCHS = ((40, 0.3), (15, 0.2), (4, 0.1), (0, 0.0))  # These epochs count every batch as full.
RDROP_DROPOUT = 0.1  # R-Drop's two passes differ only by their dropout, so it needs at least this much.
NEEDLESS_EPOCHS = 200
FULL_DECAY_UPDATES = 10_000  # In a longer run, the weight decay falls with the root of the updates.
_PRECISION_FLAGS = {
    **{f"--{name}": name for name in ("fp16", "bf16", "bf16-autocast", "amp")},
    **{f"--memory-efficient-{name}": name for name in ("fp16", "bf16")},
}


def _batch_for(tokens: float, gpus: int) -> int:
    """The tokens per update. They grow with the square root of the tokens trained on, and fill every GPU."""
    return max(min(2 ** int(math.log2(tokens + 1) / 2), 32_768), 1024, LEAST_PER_GPU * gpus)


def default_recipe(request: Request, asked: Namespace, corpus: int, machine: Machine) -> Recipe:
    """The size that suits `corpus` target tokens and the budget. A limit after `--` changes only the dropout."""
    gpus, threads = machine.gpus, min(machine.threads, MOST_THREADS)
    in_bf16 = machine.bf16 and request.precision != "fp32"
    cores = CORES_PER_GPU * gpus or threads**CORE_SCALING * (BF16_CORE if in_bf16 else 1)
    budget = request.minutes * cores if request.minutes else GPU_BUDGET * gpus or CPU_BUDGET
    fitting = [size for size in SIZES if budget >= size.least_budget and corpus >= size.least_corpus]
    size = GROWING if request.grow_by else fitting[-1]
    tokens = budget * size.tokens_per_minute / (1 if asked.consistency == "none" else 2)
    useful = min(tokens, MOST_EPOCHS * corpus)
    batch = request.tokens_per_update or _batch_for(useful, gpus)
    if not (request.tokens_per_update or gpus):  # Every core gets as many small batches.
        batch = max(round(batch / (SMALL_BATCH * threads)), 1) * SMALL_BATCH * threads
    updates = max(int(round(useful / batch, -2)), FEWEST_UPDATES)
    limits = [tokens if request.minutes else 0, asked.max_update * batch, asked.max_epoch * corpus]
    epochs = min((each for each in limits if each > 0), default=updates * batch) / corpus
    dropout = next(rate for least, rate in DROPOUT_FROM_EPOCHS if epochs >= least)
    if asked.consistency == "rdrop":
        dropout = max(dropout, RDROP_DROPOUT)
    logger.info(
        "the default recipe picked %s, dropout %g and %d tokens per update, for a corpus of %s tokens on %s; "
        "your own flags replace these",
        *(size.arch, dropout, batch, f"{corpus:,}"),
        f"{gpus} GPU(s)" if gpus else f"{threads} CPU thread(s)",
    )
    if request.minutes and epochs > NEEDLESS_EPOCHS:
        logger.warning("warning: so many epochs are likely to overfit; lower --minutes, or add data")
    decay = round(DECAY * min(FULL_DECAY_UPDATES / updates, 1) ** 0.5, 3)
    return Recipe(size.arch, dropout, batch, updates, kept={"--weight-decay": decay})


def _precision(request: Request, machine: Machine, begun: Recipe | None) -> str:
    for flag in filter(_PRECISION_FLAGS.__contains__, request.train_flags):
        if request.precision not in (None, "auto", _PRECISION_FLAGS[flag]):
            raise UserError(f"{flag} after -- contradicts the precision {request.precision}; drop one")
        return _PRECISION_FLAGS[flag]
    if (precision := request.precision or ("fp32" if request.arch and machine.gpus else "auto")) != "auto":
        return precision
    if begun and (machine.bf16 or "bf16" not in begun.precision):  # Emulated bfloat16 would be very slow.
        return begun.precision
    return "fp32" if not machine.bf16 else "bf16" if machine.gpus else "auto"


def choose_recipe(
    request: Request, asked: Namespace, corpus: int | None, machine: Machine, begun: Recipe | None
) -> Recipe:
    """Choose the recipe. `corpus` is None for a language model, and `begun` is the recipe of a run to resume."""
    if request.arch and not request.start:
        recipe = Recipe(request.arch)
    elif begun:  # Another budget or machine must not change the model.
        recipe = replace(begun, arch=request.arch or begun.arch, updates=begun.updates or FEWEST_UPDATES)
        logger.info(
            "this folder goes on with %s, dropout %g and %d tokens per update, as it began; "
            "for a choice that suits another budget, use another --out",
            *(recipe.arch, recipe.dropout or 0, recipe.tokens_per_update or 0),
        )
    elif request.start:
        recipe = Recipe(**fine_tuning.choices(request, corpus or 0, partial(_batch_for, gpus=machine.gpus)))
    elif start := starting_checkpoint(asked):
        recipe = Recipe(store.load(start).model_flags.get("arch", DEFAULT_ARCH))
    else:
        recipe = Recipe(LANGUAGE_MODEL) if corpus is None else default_recipe(request, asked, corpus, machine)
    return replace(recipe, precision=_precision(request, machine, begun))
