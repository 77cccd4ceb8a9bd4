"""What the JSON log of a run tells of its training. Of an update that was made twice, the later counts."""

import json
from pathlib import Path

from fairseq_ext.text import reading


def _losses(log: Path, prefix: str) -> dict[int, float]:
    with reading(log) as stream:
        found = [
            json.loads(line[line.find(b"{") :]) for line in stream if f'"{prefix}loss":'.encode() in line
        ]
    return {int(each.get(f"{prefix}num_updates", 0)): float(each[f"{prefix}loss"]) for each in found}


def training_losses(log: Path) -> dict[int, float]:
    """By update: the mean over the --log-interval that ends with it."""
    return _losses(log, "")


def validation_losses(log: Path) -> dict[int, float]:
    """By update. fairseq-validate states no update, so its loss stands under 0."""
    return _losses(log, "valid_")
