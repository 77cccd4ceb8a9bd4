"""Choosing the last or best checkpoints of a run, and averaging their weights."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.vocabulary import require_same_symbols
from fairseq_ext.config.architecture import architecture_of
from fairseq_ext.utils.errors import UserError

# fairseq's own names. An earlier average, such as checkpoint_avg.pt, must not be averaged again.
_SAVED_NAME = re.compile(r"checkpoint(\d+|_\d+_\d+|_best|_last|\.best_.+)\.pt")


@dataclass(frozen=True)
class Saved:
    path: Path
    updates: int
    score: float | None  # the validation metric, if it was measured
    maximize: bool  # whether a higher score is better
    reorderings: int  # how many AEIUOrder events lie before it
    depths: tuple[int, int] = (0, 0)  # of the encoder and the decoder, which change in a run that grows

    def __str__(self) -> str:
        return f"{self.path} (update {self.updates}" + (
            ")" if self.score is None else f", validation {self.score:g})"
        )


def _depths(state: store.Checkpoint) -> tuple[int, int]:
    flags = store.options(state, "model")
    return flags.get("encoder_layers", 0), flags.get("decoder_layers", 0)


def _architecture(state: store.Checkpoint) -> dict[str, object]:
    return architecture_of(store.options(state, "model"))


def files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("checkpoint*.pt")) if _SAVED_NAME.fullmatch(path.name)]


def find(folder: Path) -> list[Saved]:
    """One checkpoint for each update that was saved, oldest first. fairseq saves some under several names."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; name the one that holds the checkpoints")
    found: dict[int, Saved] = {}
    for path in files(folder) or files(folder / "checkpoints"):
        state = store.load(path)
        settings = store.options(state, "checkpoint")
        score = state.get("extra_state", {}).get("val_loss")
        score = None if score is None or math.isnan(score) else float(score)
        maximize = settings.get("maximize_best_checkpoint_metric", False)
        saved = Saved(
            path, store.updates(state), score, maximize, len(store.reorderings(state)), _depths(state)
        )
        if saved.updates not in found or (found[saved.updates].score is None and score is not None):
            found[saved.updates] = saved
    return sorted(found.values(), key=lambda saved: saved.updates)


def choose(found: Sequence[Saved], count: int, best: bool) -> list[Saved]:
    """The last or the best `count` of them, oldest first; fewer if there are fewer."""
    if not best:
        return list(found[-count:])
    ranks = {
        saved: -saved.score if saved.maximize else saved.score for saved in found if saved.score is not None
    }
    return sorted(sorted(ranks, key=ranks.__getitem__)[:count], key=lambda saved: saved.updates)


def _with_ema_weights(state: store.Checkpoint, path: Path) -> store.Checkpoint:
    extra = state.get("extra_state", {})
    if "ema" not in extra:
        raise UserError(f"{path} holds no moving average; train with --store-ema, or drop --ema")
    return state | {"model": extra.get("ema_fp32_params") or extra["ema"]}


def average(paths: Sequence[Path], ema: bool = False) -> store.Checkpoint:
    """The mean of the weights, summed in float64 and stored in float32, with the last file's options.

    With `ema`, of the moving averages that --store-ema keeps beside the weights.
    """
    states = [store.load(path) for path in paths]
    if ema:
        states = [_with_ema_weights(state, path) for state, path in zip(states, paths, strict=True)]
    require_same_symbols(states, paths)
    last = states[-1]
    shapes = {name: tensor.shape for name, tensor in last["model"].items()}
    for path, state in zip(paths, states, strict=True):
        if store.options(last, "model").get("grow_by") and _depths(state) != _depths(last):
            raise UserError(f"{path} and {paths[-1]} lie on two sides of a growth; average fewer checkpoints")
        if {name: tensor.shape for name, tensor in state["model"].items()} != shapes or _architecture(
            state
        ) != _architecture(last):
            raise UserError(f"{path} and {paths[-1]} are different models; keep one run in a folder")
        if store.reorderings(state) != store.reorderings(last):
            raise UserError(
                f"{path} and {paths[-1]} lie on two sides of a reordering; average fewer checkpoints"
            )

    weights: dict[str, torch.Tensor] = {}
    means: dict[object, torch.Tensor] = {}  # tied weights stay one tensor
    for name, tensor in tqdm(
        last["model"].items(), desc="averaging", unit="tensor", disable=None, leave=False
    ):
        key = (tensor.data_ptr(), tensor.shape, tensor.stride())
        if key not in means and tensor.is_floating_point():
            means[key] = torch.stack([state["model"][name].double() for state in states]).mean(0).float()
        weights[name] = means.get(key, tensor)
    averaged = store.for_inference(last, weights)
    store.record(averaged)["averaged"] = [
        {"file": path.name, "updates": store.updates(state), "ema": ema}
        for path, state in zip(paths, states, strict=True)
    ]
    return averaged
