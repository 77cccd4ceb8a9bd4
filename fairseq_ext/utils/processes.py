"""No orphans: a process that trains must not outlive the one that started it."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None  # now: after a fork, loading may block


def end_with_parent() -> None:
    """Have Linux send this process SIGTERM when its parent dies, even of SIGKILL."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
