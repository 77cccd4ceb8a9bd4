"""Turns fairseq's output into a progress bar, or without a terminal into a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from fairseq_ext.training.budget import share_spent
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows import logs

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_DRAWINGS = 30, 60


class Progress:
    """Shows only warnings, and what fairseq-ext itself logs."""

    def __init__(self) -> None:
        self.seen: set[str] = set()  # every rank repeats a warning

    def read(self, line: str) -> None:
        if not (record := logs.parse(line)):
            return
        if record.name.startswith("fairseq_ext") or record.level != "INFO":
            if record.message not in self.seen:
                self.seen.add(record.message)
                tqdm.write(record.message, sys.stderr)
        elif stats := record.stats:
            self.show(stats)

    def show(self, stats: dict[str, Any]) -> None:
        """One of fairseq's JSON records."""

    def close(self) -> None:
        """The command has ended."""


class DecodingProgress(Progress):
    def __init__(self, split: str, sentences: int) -> None:
        super().__init__()
        self.hypotheses: dict[int, list[str]] = {}  # the pieces of each, by its line's index
        self.bar = tqdm(desc=f"translating {split}", total=sentences, unit="line", disable=None, leave=False)

    def read(self, line: str) -> None:
        label, *columns = line.split("\t", 2)  # fairseq-generate's H-n, score, pieces
        if label.startswith("H-") and len(columns) == 2:
            self.hypotheses[int(label[2:])] = [piece for piece in columns[1].split(" ") if piece]
            self.bar.update()
        elif "samples have invalid sizes" not in line:  # those are translated afterwards, not skipped
            super().read(line)

    def close(self) -> None:
        self.bar.close()


class TrainingProgress(Progress):
    """`draw` is called now and then, and at the end."""

    def __init__(self, budget: Any, seconds_before: float, draw: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.budget, self.seconds_before, self.draw = budget, seconds_before, draw
        self.first: tuple[float, float] | None = None  # the time and the share done at the first record
        self.reported = self.drawn = time.monotonic()
        self.validation = ""
        layout = "training {percentage:3.0f}% |{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, bar_format=layout, disable=None, leave=False)

    def show(self, stats: dict[str, Any]) -> None:
        if "valid_loss" in stats:
            bleu = f", BLEU {stats['valid_bleu']}" if "valid_bleu" in stats else ""
            self.validation = f", validation loss {stats['valid_loss']}{bleu}"
        if not {"update", "num_updates", "loss"} <= stats.keys():
            return
        now = time.monotonic()
        seconds = self.seconds_before + (now - self.first[0] if self.first else 0)
        done = min(
            share_spent(self.budget, float(stats["num_updates"]), seconds, float(stats["update"])), 1.0
        )
        started, done_before = self.first = self.first or (now, done)
        speed = f", {float(stats['wps']):,.0f} tokens/s" if float(stats.get("wps") or 0) else ""
        summary = f"update {stats['num_updates']}, loss {stats['loss']}{self.validation}{speed}"
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update(done - self.bar.n)
        if self.bar.disable and now - self.reported > _SECONDS_BETWEEN_LINES:
            self.reported = now
            if done > done_before:
                summary += (
                    f", {tqdm.format_interval((1 - done) * (now - started) / (done - done_before))} left"
                )
            print(f"training {done:.0%}: {summary}", file=sys.stderr)
        if now - self.drawn > _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def _draw(self) -> None:
        self.drawn = time.monotonic()
        with contextlib.suppress(UserError):  # a full disk is reported by the next checkpoint
            self.draw()

    def close(self) -> None:
        self.bar.close()
        self._draw()
