"""Tries the largest batches before the first update, so that a lack of memory shows at once."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.modules import LayerDropModuleList

from fairseq_ext.nn import Stack
from fairseq_ext.training.passes import Passes, collated
from fairseq_ext.utils.errors import UserError

_BATCHES_AT_ONCE = 4096


def _advice(cfg: Any, validating: bool) -> str:
    unit = "max_tokens" if cfg.dataset.max_tokens else "batch_size"
    flag, size = "--" + unit.replace("_", "-"), cfg.dataset[unit]
    if validating:
        return f"out of memory in validation; use {flag}-valid {max((cfg.dataset[unit + '_valid'] or size) // 2, 1)}"
    if (joined := getattr(cfg.criterion, "join_batches", 1)) > 1:
        return f"out of memory; use --join-batches {joined // 2}, which changes no update"
    return (
        f"out of memory; use {flag} {max(size // 2, 1)} with --update-freq {2 * cfg.optimization.update_freq[0]} "
        "(`fairseq-ext run` derives the latter), which keeps the tokens per update, or add --checkpoint-activations"
    )


@contextlib.contextmanager
def advising(cfg: Any, validating: bool = False) -> Iterator[None]:
    """Turn a lack of memory into advice that ends the rank. fairseq would skip batches, or hang."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
            raise UserError(_advice(cfg, validating)) from None
        raise


def _sides(dataset: Any) -> Sequence[np.ndarray]:
    """The sentence lengths of each side; none for a kind of data set that does not tell."""
    sizes = getattr(dataset, "sizes", None)
    if isinstance(sizes, np.ndarray):
        return list(sizes.reshape(len(sizes), -1).T)
    return sizes if isinstance(sizes, list) and all(isinstance(side, np.ndarray) for side in sizes) else []


def hardest_batches(dataset: Any, batches: Sequence[Any]) -> list[Any]:
    """The batch with the most padded tokens, and the one with the most attention scores."""
    if not (sides := _sides(dataset)):
        return []
    counts = np.fromiter(map(len, batches), np.int64, len(batches))
    longest = np.empty((len(sides), len(batches)), np.int64)
    for first in range(0, len(batches), _BATCHES_AT_ONCE):
        part = slice(first, first + _BATCHES_AT_ONCE)
        members, starts = np.concatenate(batches[part]), counts[part].cumsum() - counts[part]
        longest[:, part] = [np.maximum.reduceat(side[members], starts) for side in sides]
    return [batches[(counts * (longest**power).sum(0)).argmax()] for power in (1, 2)]


@contextlib.contextmanager
def without_layerdrop(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for part in model.modules():
            if isinstance(part, Stack):
                undo.callback(setattr, part, "config", part.config)
                part.config = dataclasses.replace(part.config, layerdrop=0.0)
            elif isinstance(part, LayerDropModuleList):
                undo.callback(setattr, part, "p", part.p)
                part.p = 0.0
        yield


def try_hardest_batches(trainer: Any, epoch_itr: Any) -> None:
    """Forward and backward without an update, with room set aside for Adam's two moments.

    The second batch finds the gradients of the first in memory, as under accumulation.
    """
    model, optimizer, dataset = trainer.model, trainer.optimizer, epoch_itr.dataset
    moments = 0 if optimizer.optimizer.state else 2 * sum(p.numel() for p in optimizer.params)
    reserve = torch.empty(moments, device=trainer.device)
    with without_layerdrop(model), getattr(model, "no_sync", contextlib.nullcontext)():
        for batch in hardest_batches(dataset, epoch_itr.frozen_batches):
            copies = min(trainer.batches_per_pass, max(trainer.cfg.optimization.update_freq))
            sample, _ = trainer._prepare_sample(Passes([collated(epoch_itr, batch)] * copies, trainer)[0])
            trainer.task.train_step(
                sample, model.train(), trainer.criterion, optimizer, trainer.get_num_updates()
            )
    trainer.zero_grad()
    del reserve
