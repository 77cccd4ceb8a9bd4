"""What a user asks of `study`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq_ext.workflows.run.request import SEARCH

SYSTEMS = Path(__file__).with_name("systems.ini")


@dataclass(frozen=True, kw_only=True)
class StudyRequest:
    """Each field is the flag of the same name."""

    data: Path
    out: Path
    systems: Path = SYSTEMS
    only: Sequence[str] = ()
    seeds: Sequence[int] = (1, 2)
    updates: int = 1000
    minutes: float | None = None  # if given, in place of the updates
    tuning_updates: int | None = None  # if given, the rates are tried on runs of this length
    tokens_per_update: int = 1024
    jobs: int = 1
    precision: str | None = None
    beam: int | None = None
    lenpen: float | None = None
    max_len_a: float | None = None
    max_len_b: int | None = None
    protocols: Sequence[str] = ()
    curves_figure: Path | None = None
    speed_figure: Path | None = None
    quality_figure: Path | None = None
    dry_run: bool = False
    redraw: bool = False
    train_flags: Sequence[str] = ()

    @property
    def search(self) -> dict[str, Any]:
        """The keywords of `translate` that were given."""
        return {name: getattr(self, name) for name in SEARCH if getattr(self, name) is not None}

    @property
    def budget(self) -> dict[str, Any]:
        updates = None if self.minutes else self.updates
        return {"updates": updates, "minutes": self.minutes, "tokens_per_update": self.tokens_per_update}
