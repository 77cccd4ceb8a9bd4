"""What `run --from` chooses for a model that is trained already: the budget, the optimiser and its rate."""

import logging
import statistics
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
STUDENT_FACTOR = 2  # on the rate, for a student that has lost layers
# Adam moves each weight by about the rate, and T5's matrices are several times as large as Marian's. So this rate
# is a share of the weights' size. On a CPU, Muon's step would cost such a model more than a small batch does.
PRETRAINED = Schedule(
    lr=1.5e-3, warmup=200, updates=MOST_UPDATES, tokens_per_update=1024, beta2=0.98, scheduler="wind_down"
)


def choices(request: Request, corpus: int, batch_for: Callable[[float], int]) -> dict[str, Any]:
    """The fields of the recipe for `corpus` target tokens. `batch_for` gives the batch for a number of tokens."""
    assert request.start
    flags = require_ours(start := store.load(request.start))
    if start.kind is not Kind.TRANSLATION:
        raise UserError(f"--from takes a translation model; use -- --finetune-from-model {start.path}")
    tokens = EPOCHS * corpus
    batch = request.tokens_per_update or batch_for(tokens)
    updates = min(max(round(tokens / batch / 10) * 10, FEWEST_UPDATES), MOST_UPDATES)
    dropout = 0.0 if request.student else max(flags["dropout"], LEAST_DROPOUT)
    message = "fine-tuning picked %d updates of %d tokens and dropout %g; your own flags replace these"
    logger.info(message, updates, batch, dropout)
    arch = request.arch or flags["arch"]
    return {"arch": arch, "dropout": dropout, "tokens_per_update": batch, "updates": updates}


def _weight_size(start: store.Checkpoint) -> float:
    """The median of the root mean squares of the decoder's matrices. `deepen` leaves zeros in the encoder's."""
    return statistics.median(
        weight.float().square().mean().sqrt().item()
        for name, weight in start.weights.items()
        if name.startswith("decoder.stack.layers.") and weight.dim() == 2
    )


def schedule(request: Request, preset: Schedule) -> Schedule:
    """The schedule for fine-tuning. A pretrained model has no preset of its own, so its weights give the rate."""
    assert request.start
    factor = STUDENT_FACTOR if request.student else 1
    if (start := store.load(request.start)).record.origin:
        return replace(PRETRAINED, lr=float(f"{PRETRAINED.lr * _weight_size(start) * factor:.1g}"))
    return replace(preset, lr=round(preset.lr * RATE_SHARE * factor, 6), scheduler="wind_down")
