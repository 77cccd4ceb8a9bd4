"""What a user asks of `study`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SYSTEMS = Path(__file__).with_name("systems.ini")


@dataclass(frozen=True, kw_only=True)
class StudyRequest:
    data: Path
    out: Path
    systems: Path = SYSTEMS
    only: Sequence[str] = ()
    seeds: Sequence[int] = (1, 2)
    updates: int = 1000
    minutes: float | None = None  # if given, in place of the updates
    tokens_per_update: int = 1024
    jobs: int = 1
    train_flags: Sequence[str] = ()
