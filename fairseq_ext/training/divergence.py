"""Notices a run that has diverged, long before its gradients overflow or its budget ends."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from fairseq_ext.nn.models import Model
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
RISKY_POST_NORM_SUBLAYERS = 24
DIVERGED = "training diverged"  # how the error starts
_SMOOTHING = 0.9
_FACTOR, _MARGIN = 1.5, 1.0  # a loss above _FACTOR * best + _MARGIN bits has diverged


def warn_of_post_norm(side: str, layers: int, more_advice: str = "") -> None:
    message = "a post-norm %s of %d layers often diverges; consider --%s-normalize-before%s"
    logger.warning(message, side, layers, side, more_advice)


def warn_of_deep_post_norm(model: Model, risky_sublayers: int) -> None:
    for side, stack in model.stacks().items():
        config = stack.config
        deep = len("".join(config.layers)) >= risky_sublayers * (1.5 if config.memory_dim else 1)
        if deep and config.connection == "residual" and not config.normalize_before:
            warn_of_post_norm(side, len(config.layers), f", or --{side}-connection dlcl or deepnorm")


def warn_of_stock_post_norm(args: Any) -> None:
    """The warning that our own models give, for fairseq's Transformer."""
    for side in "encoder", "decoder":
        layers = getattr(args, f"{side}_layers", 0)
        if 2 * layers >= RISKY_POST_NORM_SUBLAYERS and not getattr(args, f"{side}_normalize_before", True):
            warn_of_post_norm(side, layers)


def diverged(update: int, symptom: str, fp16: bool) -> UserError:
    return UserError(
        f"{DIVERGED} at update {update}: {symptom}; the last checkpoint is intact. Lower --lr, "
        f"raise --warmup-updates or set --clip-norm 1{', and prefer --bf16 to --fp16' if fp16 else ''}; "
        "a deep stack needs pre-norm, dlcl or deepnorm"
    )


@dataclass
class LossWatch:
    first: float | None = None
    smoothed: float | None = None
    best: float = math.inf
    strikes: int = 0  # updates in a row that look diverged

    def ruined(self, validation_loss: float) -> bool:
        """Far worse than at the start, or not a number. Overfitting does not get there."""
        return self.first is not None and not validation_loss <= _FACTOR * self.first + _MARGIN

    def observe(self, loss: float) -> None:
        self.first = loss if self.first is None else self.first
        self.smoothed = (
            loss if self.smoothed is None else _SMOOTHING * self.smoothed + (1 - _SMOOTHING) * loss
        )
        self.best = min(self.best, self.smoothed)
        self.strikes = self.strikes + 1 if self.smoothed > _FACTOR * self.best + _MARGIN else 0
