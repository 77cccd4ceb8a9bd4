"""Writes a training's history (`checkpoints.history`), if the launcher has named a file for it."""

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.checkpoints import history
from fairseq_ext.compat.wrapping import Original, wraps
from fairseq_ext.utils.errors import UserError

_training_time: Callable[[], float] = float


def _record(event: history.Event) -> None:
    if path := os.environ.get(history.VARIABLE):
        history.append(Path(path), event)


def _is_recording_rank() -> bool:
    first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return first and history.VARIABLE in os.environ


def record_start(trainer: Any) -> None:
    global _training_time
    if _is_recording_rank():
        _training_time = trainer.cumulative_training_time
        _record(history.Start(trainer.get_num_updates()))


def progress_bar(original: Original, batches: Any, *args: Any, **options: Any) -> Any:
    """fairseq's progress bar, which also records the statistics that it is given."""
    from fairseq.logging.progress_bar import format_stat

    def record(show: Original, stats: dict[str, Any], tag: str | None = None, step: Any = None) -> None:
        values = {}
        for name, value in stats.items():
            with contextlib.suppress(TypeError, ValueError):  # A task may log more than numbers.
                values[name] = float(format_stat(value))
        subset = tag if validating else None
        epochs = 0.0 if validating else options["epoch"] - 1 + batches.n / len(batches)
        update = int(stats.get("num_updates", 0))
        _record(history.Point(update, subset, values, epochs, float(_training_time())))
        show(stats, tag=tag, step=step)

    bar, validating = original(batches, *args, **options), options.get("prefix", "").startswith("valid")
    if _is_recording_rank() and (validating or options.get("epoch")):
        wraps(bar, "print" if validating else "log", record)
    return bar


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or record.name.startswith("fairseq_ext"):
            _record(history.Message(record.getMessage()))


def _record_signal(number: int, _: object) -> None:
    _record(history.Outcome("stopped"))
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


_MESSAGES = _Messages()


@contextlib.contextmanager
def recording(finishes: bool = False) -> Iterator[None]:
    """Record the block's messages and its failure; with `finishes`, its success too."""
    if history.VARIABLE not in os.environ:
        yield
        return
    logging.getLogger().addHandler(_MESSAGES)
    signal.signal(signal.SIGTERM, _record_signal)  # Our trainer replaces this with a handler that saves.
    try:
        yield
    except UserError as error:
        _record(history.Outcome("diverged" if isinstance(error, history.Diverged) else "refused", str(error)))
        raise
    except BaseException as error:
        terminated = getattr(error, "code", 0) == 128 + signal.SIGTERM
        stopped = terminated or isinstance(error, (KeyboardInterrupt, history.RankEnded))
        _record(history.Outcome("stopped") if stopped else history.Outcome("crashed", repr(error)))
        raise
    if finishes:
        _record(history.Outcome("finished"))
