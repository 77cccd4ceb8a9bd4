"""Softmax over a few logits. On a CPU, torch is several times slower over rows that do not fill a vector register."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

LANES = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)
_LEAST_ROWS = 128  # With fewer, padding costs more than it saves.


def softmax(logits: Tensor) -> Tensor:
    """Take the softmax over the last axis."""
    if logits.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        size = logits.size(-1)
        if 0 < size < LANES and logits.numel() >= _LEAST_ROWS * size:
            return F.pad(logits, (0, LANES - size), value=-math.inf).softmax(-1)[..., :size].contiguous()
    return logits.softmax(-1)
