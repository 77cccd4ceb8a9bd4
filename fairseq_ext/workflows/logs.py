"""Reading what fairseq prints under `--log-format json`. Of an update that was made twice, the later counts."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.utils.text import reading


class Record(NamedTuple):
    """One line: `time | level | name | message`."""

    level: str
    name: str
    message: str

    @property
    def stats(self) -> dict[str, Any]:
        """Empty unless the message is JSON. A kill, or another rank, may have cut the line."""
        with contextlib.suppress(ValueError):
            if self.message.startswith("{"):
                return json.loads(self.message)
        return {}


def parse(line: str) -> Record | None:
    fields = line.split(" | ", 3)
    return Record(*fields[1:]) if len(fields) == 4 and fields[1].isupper() and fields[1].isalpha() else None


def series(log: Path, keys: Sequence[str]) -> dict[str, dict[int, float]]:
    """For each key, such as `lr` or `valid_bleu`, its values by update."""
    found: dict[str, dict[int, float]] = {key: {} for key in keys}
    with reading(log) as stream:
        for record in filter(None, (parse(line.decode(errors="replace")) for line in stream)):
            stats = record.stats
            for key in found.keys() & stats.keys():
                update = stats.get("valid_num_updates" if key.startswith("valid_") else "num_updates", 0)
                if stats[key] is not None:
                    found[key][int(update)] = float(stats[key])
    return found


def training_losses(log: Path) -> dict[int, float]:
    """By update: the mean over the --log-interval that ends with it."""
    return series(log, ["loss"])["loss"]


def validation_losses(log: Path) -> dict[int, float]:
    """By update. fairseq-validate states no update, so its loss stands under 0."""
    return series(log, ["valid_loss"])["valid_loss"]
