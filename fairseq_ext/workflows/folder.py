"""One run at a time in a folder. The kernel frees the lock of a process that dies, so none goes stale."""

import contextlib
import fcntl
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
WAIT_SECONDS = 60.0  # the trainer of a killed run may still be saving
_NAME = ".lock"


@contextlib.contextmanager
def locked(out: Path) -> Iterator[int]:
    """Yields the file descriptor, which a child can inherit to keep the lock for as long as it lives."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = None
    with (out / _NAME).open("a") as stream:
        while True:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if deadline is None:
                    deadline = time.monotonic() + WAIT_SECONDS
                    logger.info("waiting up to %d seconds for another run to leave %s", WAIT_SECONDS, out)
                if time.monotonic() > deadline:
                    raise UserError(
                        f"another run is using {out}; wait for it, or choose another --out"
                    ) from None
                time.sleep(0.2)
                continue
            except OSError as error:  # some cluster file systems have no locks
                logger.warning("warning: cannot lock %s (%s); start only one run in it", out, error.strerror)
            break
        yield stream.fileno()


def wait_for_leader(out: Path) -> None:
    """A launcher may end a job some minutes after its first rank has left, while the leader still scores."""
    with contextlib.suppress(OSError), (out / _NAME).open() as stream:
        fcntl.flock(stream, fcntl.LOCK_SH)
