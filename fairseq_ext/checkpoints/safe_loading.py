"""The allow-list that lets fairseq's checkpoints load with torch's safe loading left on."""

import argparse
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fairseq_ext.utils.errors import UserError


class OldMeter:
    """Stands in for the progress meters that fairseq 0.9 and earlier pickled. It has no behaviour."""


@functools.cache
def allow_fairseq_checkpoints() -> None:
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    torch.serialization.add_safe_globals(
        [
            argparse.Namespace,
            np.ndarray,
            np.dtype,
            *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
            *(
                (maker, f"numpy.{core}.multiarray.{maker.__name__}")
                for maker in makers
                for core in ("core", "_core")
            ),
            *((OldMeter, f"fairseq.meters.{kind}Meter") for kind in ("Average", "Time", "Stopwatch")),
        ]
    )


@contextmanager
def explaining_failures(path: object) -> Iterator[None]:
    """Turn torch.load's failures into one line, without its advice to switch safe loading off."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        if "allocate memory" in str(error):
            raise
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} holds {found[1]}, which is outside the allow-list and could run code; "
                "have it saved again with tensors and plain values only"
            ) from None
        raise UserError(
            f"{path} is truncated or is not a checkpoint; copy it again or use an earlier one"
        ) from None
