"""Reading what fairseq prints under `--log-format json`. Of an update that was made twice, the later counts."""

import contextlib
import json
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


def _losses(log: Path, prefix: str) -> dict[int, float]:
    with reading(log) as stream:
        records = filter(None, (parse(line.decode(errors="replace")) for line in stream))
        found = [stats for record in records if f"{prefix}loss" in (stats := record.stats)]
    return {int(stats.get(f"{prefix}num_updates", 0)): float(stats[f"{prefix}loss"]) for stats in found}


def training_losses(log: Path) -> dict[int, float]:
    """By update: the mean over the --log-interval that ends with it."""
    return _losses(log, "")


def validation_losses(log: Path) -> dict[int, float]:
    """By update. fairseq-validate states no update, so its loss stands under 0."""
    return _losses(log, "valid_")
