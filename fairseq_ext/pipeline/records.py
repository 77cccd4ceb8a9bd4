"""What the folder of a run tells of its training."""

import json
from pathlib import Path

from fairseq_ext.text import reading


def validation_losses(log: Path) -> dict[int, float]:
    """By update, from fairseq's JSON log. fairseq-validate states no update, so its loss stands under 0."""
    with reading(log) as stream:
        found = [json.loads(line[line.find(b"{") :]) for line in stream if b'"valid_loss":' in line]
    return {int(each.get("valid_num_updates", 0)): float(each["valid_loss"]) for each in found}
