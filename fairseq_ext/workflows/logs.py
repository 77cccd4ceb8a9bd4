"""What the JSON log of a run tells of its training. Of an update that was made twice, the later counts."""

import contextlib
import json
from pathlib import Path

from fairseq_ext.utils.text import reading


def _losses(log: Path, prefix: str) -> dict[int, float]:
    losses = {}
    with reading(log) as stream:
        for line in stream:
            if f'"{prefix}loss":'.encode() in line:
                with contextlib.suppress(ValueError):  # a kill, or another rank, may have cut the line
                    record = json.loads(line[line.find(b"{") :])
                    losses[int(record.get(f"{prefix}num_updates", 0))] = float(record[f"{prefix}loss"])
    return losses


def training_losses(log: Path) -> dict[int, float]:
    """By update: the mean over the --log-interval that ends with it."""
    return _losses(log, "")


def validation_losses(log: Path) -> dict[int, float]:
    """By update. fairseq-validate states no update, so its loss stands under 0."""
    return _losses(log, "valid_")
