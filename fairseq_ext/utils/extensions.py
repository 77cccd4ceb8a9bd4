"""Importing other people's extensions: installed ones by their entry point, and others by --user-dir."""

import functools
import importlib
import logging
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
GROUP = "fairseq_ext"
_loaded: set[str] = set()  # an extension that imports fairseq comes back here while it loads
_user_dirs: dict[Path, None] = {}


@functools.cache
def load_installed() -> None:
    """An entry point names a module that registers its parts when imported, or a function that does."""
    for point in entry_points(group=GROUP):
        if point.value not in _loaded:
            _loaded.add(point.value)
            try:
                if callable(found := point.load()):
                    found()
            except Exception as error:  # one broken extension must not stop models that do not use it
                logger.warning(
                    "warning: the extension %s (%s) did not load: %r", point.name, point.value, error
                )


def is_this_package(user_dir: str | os.PathLike[str]) -> bool:
    """Whether the folder holds fairseq-ext itself, which is loaded already."""
    folder = Path(user_dir).resolve()
    for package in folder, folder / GROUP, folder.parent:
        if package.name == GROUP and (package / "plugin").is_dir():
            _warn_of_copy(package)
            return True
    return False


@functools.cache
def _warn_of_copy(package: Path) -> None:
    loaded = Path(__file__).resolve().parents[1]
    if package != loaded:
        logger.warning("using the installed %s, not %s; set PYTHONPATH to use that copy", loaded, package)


def user_dirs() -> list[Path]:
    """Those loaded so far, for a spawned process to load too."""
    return list(_user_dirs)


def load_user_dir(user_dir: str | os.PathLike[str]) -> None:
    """Import a package by its folder, under the name that fairseq's --user-dir gives it."""
    folder = Path(os.path.abspath(user_dir))  # noqa: PTH100  # as in fairseq, a link keeps its own name
    if not folder.is_dir():
        raise UserError(
            f"--user-dir {user_dir} is not a folder; name the one with the extension's __init__.py"
        )
    if is_this_package(folder):
        return
    if folder.name not in sys.modules:
        sys.path.insert(0, str(folder.parent))
    places = getattr(importlib.import_module(folder.name), "__path__", ())
    if not any(Path(place).resolve() == folder.resolve() for place in places):
        raise UserError(
            f"another module named {folder.name} is loaded, so --user-dir {user_dir} cannot be; rename it"
        )
    _user_dirs[folder] = None
