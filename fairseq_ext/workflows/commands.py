"""Running fairseq's commands: a full log on disk, a progress bar on the terminal, and no orphans."""

import contextlib
import logging
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fairseq_ext.utils.errors import ERROR_PREFIX, UserError
from fairseq_ext.utils.processes import end_with_parent
from fairseq_ext.workflows.progress import Progress

logger = logging.getLogger(__name__)
_CHILD_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}


def script(name: str) -> str:
    """One of fairseq's commands, from this Python's environment whether or not it is activated."""
    folders = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise UserError(f"{name} is not on the PATH; run `fairseq-ext setup`")


def shown(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """As one would type it in a shell."""
    return " ".join(
        [*(f"{name}={shlex.quote(text)}" for name, text in environment.items()), shlex.join(command)]
    )


def _output(child: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Its lines until it ends, even if a stuck process that it left behind still holds the pipe open."""
    assert child.stdout
    rest = b""
    while True:
        ended = child.poll() is not None
        if select.select([child.stdout], [], [], 1)[0]:
            if not (block := os.read(child.stdout.fileno(), 1 << 16)):
                break
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
        elif ended:
            break
    if rest:
        yield rest


@contextlib.contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """SIGTERM and Ctrl-C reach the command as SIGTERM, on which a trainer saves; a second Ctrl-C kills it."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else signal.SIGTERM)

    handlers = {number: signal.signal(number, forward) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield received
    except BaseException:
        child.terminate()
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def execute(
    command: Sequence[str],
    log: Path | None,
    progress: Progress,
    environment: Mapping[str, str],
    lock: int | None,
) -> None:
    """Run to the end. A failure ends this process too, with the command's own one line if it has one."""
    logger.info("+ %s", shown(command, environment))
    tail: deque[str] = deque(maxlen=25)
    problem = None
    with (
        contextlib.closing(progress),
        Path(log or os.devnull).open("ab", buffering=0) as stream,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment, **_CHILD_ENVIRONMENT},
            pass_fds=() if lock is None else (lock,),  # so that the folder stays locked while it saves
            start_new_session=True,
            preexec_fn=end_with_parent,
        ) as child,
        _forwarding_signals(child) as signals,
    ):
        for raw in _output(child):
            with contextlib.suppress(OSError):  # a full disk is reported by the next checkpoint
                stream.write(raw + b"\n")
            tail.append(line := raw.decode(errors="replace"))
            progress.read(line)
            problem = problem or line.partition(ERROR_PREFIX)[2].strip()
    if signals:
        sys.exit(128 + signals[0])
    if child.returncode == 0:
        return
    if problem:
        raise UserError(problem)
    if child.returncode == 128 + signal.SIGTERM:  # the signal went straight to the trainer
        sys.exit(child.returncode)
    killed = child.returncode == -signal.SIGKILL or any("SIGKILL" in line for line in tail)
    cause = "was killed (if for lack of memory, lower --max-tokens)" if killed else "failed"
    where = f"; the whole log is {log}" if log else ""
    sys.exit(
        "\n".join([*tail, f"fairseq {cause}; the same command continues from the last checkpoint{where}"])
    )
