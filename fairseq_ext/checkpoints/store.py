"""Checkpoints on disk: fairseq's dictionary, plus our own record under the key `fairseq_ext`."""

import hashlib
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.checkpoints.safe_loading import allow_fairseq_checkpoints, explaining_failures
from fairseq_ext.config.format import FORMAT, check_format
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_file

RECORD = "fairseq_ext"
Checkpoint = dict[str, Any]


def load(path: Path) -> Checkpoint:
    """Load safely. Tensors are mapped, not read, so looking at a large checkpoint is cheap."""
    allow_fairseq_checkpoints()
    with explaining_failures(path):
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, dict) or "model" not in state or not (state.get("cfg") or state.get("args")):
        raise UserError(f"{path} is not a fairseq checkpoint: it lacks the model or its options")
    check_format(state.get(RECORD, {}).get("format", FORMAT), path)
    return state


def save(state: Checkpoint, path: Path) -> None:
    with whole_file(path) as draft, draft.open("wb") as stream:
        try:
            torch.save(state, stream)
        except RuntimeError as error:  # torch buries a failed write under an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def record(state: Checkpoint) -> dict[str, Any]:
    """Our part of a checkpoint, created if it is missing."""
    return state.setdefault(RECORD, {"format": FORMAT})


def options(state: Checkpoint, section: str) -> dict[str, Any]:
    """The flags of "model", "task" or "checkpoint", however that version of fairseq stored them."""
    found = state.get("args") or state["cfg"].get(section) or {}
    return dict(vars(found) if isinstance(found, Namespace) else found)


def updates(state: Checkpoint) -> int:
    return (state.get("optimizer_history") or [{}])[-1].get("num_updates", 0)


def fingerprint(state: Checkpoint) -> str:
    """Of the weights."""
    digest = hashlib.sha256()
    for tensor in state["model"].values():
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def reorderings(state: Checkpoint) -> list[dict[str, Any]]:
    """The AEIUOrder events that these weights have been through, oldest first."""
    return state.get(RECORD, {}).get("reorderings", [])


def for_inference(state: Checkpoint, weights: dict[str, torch.Tensor]) -> Checkpoint:
    """These weights without the optimiser's state. fairseq can still decode with it, or fine-tune from it."""
    history = {
        "optimizer_name": "",
        "criterion_name": "",
        "lr_scheduler_state": {},
        "num_updates": updates(state),
    }
    return {
        "args": state.get("args"),
        "cfg": state.get("cfg"),
        "model": weights,
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
        RECORD: {key: value for key, value in record(state).items() if key != "training"},
    }


def is_ours(state: Checkpoint) -> bool:
    return "fairseq_ext_format" in options(state, "model")
