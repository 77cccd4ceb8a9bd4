"""The patches that must be in place while fairseq is being imported."""

import dataclasses
import importlib
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def _hashable_configs() -> Iterator[None]:
    """fairseq uses config instances as defaults, which Python 3.11+ allows only if they are hashable."""
    original = dataclasses.dataclass

    def dataclass(cls: type | None = None, /, **options: Any) -> Any:
        def decorate(cls: type) -> type:
            made: Any = original(cls, **options)
            if made.__hash__ is None and made.__module__.startswith("fairseq."):
                made.__hash__ = object.__hash__
            return made

        return decorate if cls is None else decorate(cls)

    dataclasses.dataclass = dataclass
    try:
        yield
    finally:
        dataclasses.dataclass = original
        for module in list(sys.modules.values()):  # those that ran `from dataclasses import dataclass`
            if type(module) is ModuleType and vars(module).get("dataclass") is dataclass:
                vars(module)["dataclass"] = original


@contextmanager
def importing_fairseq() -> Iterator[None]:
    importlib.import_module("torch")  # first, so that its dataclasses are made as usual
    logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r"`torch\.jit\.script\w*` is deprecated")
    with _hashable_configs():
        yield
