"""Outputs that appear whole or not at all."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import OPENERS


def refuse_existing(path: Path) -> None:
    """Refuse an output that would replace something. An empty folder holds nothing to lose."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists; remove it or choose another name")


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def remove_drafts(folder: Path) -> None:
    """Clear away the files that a killed process left unfinished, in a folder that only we write to."""
    for draft in folder.glob(".*.partial"):
        if draft.is_file():
            draft.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` once it is safely on disk."""
    draft = _draft_of(path)
    try:
        yield draft
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename not in (None, str(draft)) and error.filename2 != str(draft):
            raise
        fix = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "fix that"
        raise UserError(f"cannot write {path}: {error.strerror}; {fix} and run the command again") from None
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder to fill, which becomes `path`. An existing output is refused."""
    refuse_existing(path)
    path = path.resolve()
    draft = _draft_of(path)
    draft.mkdir()
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_lines(path: Path | None, batches: Iterable[Iterable[str]]) -> None:
    """To a file that appears whole, compressed as its suffix says; or to standard output, a batch at a time."""
    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if path:
            stream = stack.enter_context(
                OPENERS.get(path.suffix, open)(stack.enter_context(whole_file(path)), "wb")
            )
        for lines in batches:
            stream.write("".join(line + "\n" for line in lines).encode())
            stream.flush()


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
