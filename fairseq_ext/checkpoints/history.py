"""A training's history: its statistics by update, its messages and how it ended.

A launcher names the file with `launch`, and every rank appends one JSON object a line (`compat.recording`).
Reading it needs neither torch nor fairseq.
"""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fairseq_ext.utils.errors import UserError

VARIABLE = "FAIRSEQ_EXT_HISTORY"  # the environment variable that names the file


class Diverged(UserError):
    """Training stopped because its loss or its gradients blew up."""


class RankEnded(RuntimeError):
    """Another rank has ended. This one only stops, so that it is not taken for the cause."""


@dataclass(frozen=True)
class Launch:
    """A new attempt begins, so the messages and the outcome of the last one no longer count."""


@dataclass(frozen=True)
class Start:
    """Training begins after this update. What a killed attempt recorded beyond it no longer counts."""

    update: int


@dataclass(frozen=True)
class Point:
    """fairseq's statistics (`loss`, `lr`, `wps`, `bleu`, ...) of one --log-interval or one validation."""

    update: int
    subset: str | None  # the validation set; None for training
    stats: dict[str, float]
    epochs: float = 0.0  # trained so far
    seconds: float = 0.0  # trained so far, over all attempts


@dataclass(frozen=True)
class Message:
    """A warning, or a line that fairseq-ext logged for the user."""

    text: str


@dataclass(frozen=True)
class Outcome:
    """How training ended. `stopped` is by a signal or a rank; `refused` and `diverged` carry a UserError's message."""

    status: Literal["finished", "stopped", "refused", "diverged", "crashed"]
    message: str = ""


Event = Launch | Start | Point | Message | Outcome
_KINDS = {kind.__name__: kind for kind in (Launch, Start, Point, Message, Outcome)}


def append(path: Path, event: Event) -> None:
    """Add an event in one write, since all ranks share the file."""
    line = json.dumps({"event": type(event).__name__, **dataclasses.asdict(event)}) + "\n"
    if isinstance(event, Launch):
        line = "\n" + line  # A full disk may have cut the last line short.
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as stream:
        stream.write(line.encode())  # If the disk is full, the next checkpoint reports it.


def launch(path: Path) -> dict[str, str]:
    """Begin an attempt, and return the environment that makes fairseq-train record it in `path`."""
    append(path, Launch())
    return {VARIABLE: str(path.absolute())}


class History:
    """The contents of a history file. `refresh` follows a training that is still running."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.points: list[Point] = []
        self.outcome: Outcome | None = None  # of the latest attempt; None while it runs, or after SIGKILL
        self._offset = 0
        self._messages: set[Message] = set()
        self.refresh()

    def series(self, name: str, subset: str | None = None) -> dict[int, float]:
        """One statistic by update: of training, or of a validation set such as `valid`."""
        return {p.update: p.stats[name] for p in self.points if p.subset == subset and name in p.stats}

    def refresh(self) -> list[Point | Message]:
        """Read on, and return the new points and messages. A message that ranks repeat comes once."""
        news: list[Point | Message] = []
        for event in self._new_events():
            match event:
                case Launch():
                    self.outcome, self._messages = None, set()
                case Start():
                    self.points = [point for point in self.points if point.update <= event.update]
                case Point():
                    self.points.append(event)
                    news.append(event)
                case Message() if event not in self._messages:
                    self._messages.add(event)
                    news.append(event)
                case Outcome() if self.outcome is None or self.outcome.status == "finished":
                    self.outcome = event  # The first rank to fail knows the cause.
        return news

    def _new_events(self) -> list[Event]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as stream:
            stream.seek(self._offset)
            lines = [line for line in stream if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        events = []
        for line in lines:
            with contextlib.suppress(ValueError):  # The line is blank, or a full disk cut it short.
                fields = json.loads(line)
                events.append(_KINDS[fields.pop("event")](**fields))
        return events
