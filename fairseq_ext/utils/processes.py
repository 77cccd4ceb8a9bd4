"""A process's threads, its garbage collection, and its end with the process that started it."""

import atexit
import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None  # After a fork, loading it may block.


def end_with_parent() -> None:
    """Have Linux send this process SIGTERM when its parent dies, even of SIGKILL."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def collect_garbage_rarely() -> None:
    """Spare a command most full collections, each of which walks over all of torch's objects."""
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


def usable_threads() -> int:
    """The size for a pool of threads or workers: OMP_NUM_THREADS, or else the cores within affinity and quota."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    import joblib

    return int(joblib.cpu_count())


def in_threads(function: Callable[[T], U], items: Sequence[T], threads: int) -> Iterator[U]:
    """Map `function` over `items`, in order. That is faster only if it mostly runs outside Python."""
    if min(threads, len(items)) < 2:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(function, items)


def usable_memory() -> int:
    """The bytes of memory that the machine has, or that a container's quota allows."""
    quotas = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [path.read_text(encoding="ascii").strip() for path in quotas if path.is_file()]
    return min(
        [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdecimal, limits))]
    )


def limit_torch_threads() -> None:
    """Lower torch's default number of threads, which ignores a container's CPU quota."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ and (usable := usable_threads()) < torch.get_num_threads():
        torch.set_num_threads(usable)


@contextlib.contextmanager
def passing_on_sigterm() -> Iterator[None]:
    """On SIGTERM, stop the child processes and wait while they save. A scheduler kills those that outlive us."""

    def stop(number: int, _: object) -> None:
        for process in multiprocessing.active_children():
            process.terminate()
        sys.exit(128 + number)  # Python joins them before it exits.

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
