"""What `run --from` chooses for a model that is trained already: the budget, the optimiser and its rate."""

import logging
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import require_ours
from fairseq_ext.config.format import Kind
from fairseq_ext.config.recipes import Schedule
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
EPOCHS, FEWEST_UPDATES, MOST_UPDATES = 8, 100, 20_000
LEAST_DROPOUT = 0.1
RATE_SHARE = 0.25  # of the preset's


def choices(request: Request, corpus: int, batch_for: Callable[[float], int]) -> dict[str, Any]:
    """The fields of the recipe for `corpus` target tokens. `batch_for` gives the batch for a number of tokens."""
    assert request.start
    flags = require_ours(start := store.load(request.start))
    if start.kind is not Kind.TRANSLATION:
        raise UserError(f"--from takes a translation model; use -- --finetune-from-model {start.path}")
    tokens = EPOCHS * corpus
    batch = request.tokens_per_update or batch_for(tokens)
    updates = min(max(round(tokens / batch / 10) * 10, FEWEST_UPDATES), MOST_UPDATES)
    dropout = max(flags["dropout"], LEAST_DROPOUT)
    message = "fine-tuning picked %d updates of %d tokens and dropout %g; your own flags replace these"
    logger.info(message, updates, batch, dropout)
    arch = request.arch or flags["arch"]
    return {"arch": arch, "dropout": dropout, "tokens_per_update": batch, "updates": updates}


def schedule(preset: Schedule, args: Namespace) -> Schedule:
    """The schedule for fine-tuning, given the preset's and the parsed flags of fairseq-train."""
    return replace(preset, lr=round(preset.lr * RATE_SHARE, 6), scheduler="wind_down")
