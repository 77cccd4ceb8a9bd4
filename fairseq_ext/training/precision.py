"""What fairseq leaves out of a half-precision checkpoint, without which a resumed run drifts."""

from typing import Any

import torch
from torch import Tensor

_SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")


def master_weights(model: torch.nn.Module, optimizer: Any) -> dict[str, Tensor]:
    """The optimiser's float32 copies of the weights, as views, by their names in the model's state."""
    masters = getattr(optimizer, "fp32_params", None)
    if masters is None:
        return {}
    halves = optimizer.fp16_params
    if isinstance(masters, dict):  # one flat tensor for each device
        if len(masters) > 1:
            return {}
        masters = next(iter(masters.values())).detach().split([half.numel() for half in halves])
    of = {half: master.detach().view_as(half) for half, master in zip(halves, masters, strict=True)}
    return {name: of[half] for name, half in model.state_dict(keep_vars=True).items() if half in of}


def scaler_counters(optimizer: Any) -> dict[str, int]:
    """They decide when the loss scale next doubles."""
    scaler = vars(optimizer).get("scaler")
    return {name: getattr(scaler, name) for name in _SCALER_COUNTERS if hasattr(scaler, name)}


def restore(model: Any, optimizer: Any, weights: dict[str, Tensor], counters: dict[str, int]) -> None:
    for name, master in master_weights(model, optimizer).items():
        if name in weights:
            master.copy_(weights[name])
    for name in counters.keys() & scaler_counters(optimizer).keys():
        setattr(optimizer.scaler, name, counters[name])
