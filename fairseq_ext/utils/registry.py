"""A table of named parts that other packages can add to."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from fairseq_ext.utils.errors import UserError

T = TypeVar("T")


def _calling_package() -> str:
    """The nearest package on the call stack that is not this one."""
    frame: FrameType | None = sys._getframe()
    while frame and (package := frame.f_globals.get("__name__", "").partition(".")[0]) == "fairseq_ext":
        frame = frame.f_back
    return package


class Registry(dict[str, T]):
    """It remembers who added each entry, so that a checkpoint can name the extension that it needs."""

    def __init__(self, kind: str, entries: dict[str, T]) -> None:
        super().__init__(entries)
        self.kind = kind
        self.providers: dict[str, str] = {}  # the package behind each entry that is not built in
        self._listeners: list[Callable[[str, T], None]] = []

    def register(self, name: str, entry: T) -> None:
        provider = _calling_package()
        if name in self and self.providers.get(name) != provider:
            owner = self.providers.get(name, "fairseq-ext")
            raise UserError(
                f"{provider} registers the {self.kind} {name}, which {owner} has already; rename it"
            )
        self[name], self.providers[name] = entry, provider
        for listener in self._listeners:
            listener(name, entry)

    def subscribe(self, listener: Callable[[str, T], None]) -> None:
        """Call `listener` with every entry, those that are registered later included."""
        self._listeners.append(listener)
        for name, entry in list(self.items()):
            listener(name, entry)

    def choose(self, name: str, flag: str) -> T:
        if name not in self:
            raise UserError(f"{flag} is {name}; choose from {', '.join(self)}")
        return self[name]
