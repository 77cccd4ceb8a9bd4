"""Replacements in fairseq's models and data sets."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from fairseq_ext.compat.wrapping import Original


def without_private_kernel(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    layer.can_use_fastpath = False


def prepare_for_inference(original: Original, model: Any, cfg: Any) -> None:
    if getattr(getattr(cfg, "common", None), "bf16", False):
        model.bfloat16()
    original(model, cfg)


def find_nans(original: Original, detector: Any, model: Any, forward: bool = True, **_: Any) -> None:
    original(detector, model, forward, backward=False)


class _OldNumpy:
    """numpy with the alias that `--sample-break-mode eos` and `--num-batch-buckets` still ask for."""

    compat = SimpleNamespace(long=int)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def restore_numpy_alias() -> None:
    from fairseq.data import language_pair_dataset, token_block_dataset

    token_block_dataset.np = language_pair_dataset.np = _OldNumpy()
