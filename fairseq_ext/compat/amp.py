"""Replacements in fairseq's `--amp`."""

from typing import Any

import torch

from fairseq_ext.compat.wrapping import Original

_DEFAULT_SCALE = 128  # of both flags


def start(original: Original, optimizer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, cfg, *args, **kwargs)
    common = cfg.common
    scale = common.fp16_init_scale if common.amp_init_scale == _DEFAULT_SCALE else common.amp_init_scale
    set_scaler(
        optimizer,
        scale=float(scale),
        **({"growth_interval": common.amp_scale_window} if common.amp_scale_window else {}),
    )


def set_scaler(optimizer: Any, **values: float) -> None:
    if state := optimizer.scaler.state_dict():  # empty without a GPU
        optimizer.scaler.load_state_dict(state | values)


def clip_grad_norm(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    norm = original(optimizer, *args, **kwargs)
    optimizer.finite = bool(torch.isfinite(norm).all())
    return norm


def step(original: Original, optimizer: Any) -> None:
    """`clip_grad_norm` has unscaled the gradients already."""
    if optimizer.finite:
        optimizer.fp32_optimizer.step()
    optimizer.scaler.update()


def state_dict(original: Original, optimizer: Any) -> dict[str, Any]:
    scaler = optimizer.scaler.state_dict()
    return original(optimizer) | (
        {"loss_scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]} if scaler else {}
    )


def load_state_dict(
    original: Original, optimizer: Any, state: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    original(optimizer, state, *args, **kwargs)
    if "loss_scale" in state:
        set_scaler(optimizer, scale=float(state["loss_scale"]), _growth_tracker=state.get("good_steps", 0))
