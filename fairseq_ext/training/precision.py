"""What a checkpoint needs to resume exactly in half precision, or to go on in another precision."""

import contextlib
from typing import Any

import torch
from fairseq import optim
from torch import Tensor

from fairseq_ext.compat.optimizers import set_scaler

_SCALER_COUNTERS = (
    "loss_scale",
    "_iter",
    "_last_overflow_iter",
    "_last_rescale_iter",
    "_overflows_since_rescale",
)
_AMP_COUNTERS = ("scale", "_growth_tracker")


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


def scaler_counters(optimizer: Any) -> dict[str, float]:
    """The loss scale, and what decides when it next doubles."""
    if isinstance(optimizer, optim.AMPOptimizer):
        return {name: value for name, value in optimizer.scaler.state_dict().items() if name in _AMP_COUNTERS}
    scaler = vars(optimizer).get("scaler")
    return {name: getattr(scaler, name) for name in _SCALER_COUNTERS if hasattr(scaler, name)}


def restore(model: Any, optimizer: Any, weights: dict[str, Tensor], counters: dict[str, float]) -> None:
    for name, master in master_weights(model, optimizer).items():
        if name in weights:
            master.copy_(weights[name])
    known = {name: counters[name] for name in counters.keys() & scaler_counters(optimizer).keys()}
    if isinstance(optimizer, optim.AMPOptimizer):
        set_scaler(optimizer, **known)
    elif known:
        vars(optimizer.scaler).update(known)


def _regrouped(states: list[dict[str, Any]], shapes: list[torch.Size], wanted: int) -> list[dict[str, Any]]:
    """Split one flat parameter's state by `shapes`, or join the states of those, to make `wanted` states."""
    if len(states) == wanted:
        return states
    sample = next(filter(None, states), {})
    moments = [name for name, value in sample.items() if torch.is_tensor(value) and value.dim()]
    if wanted == 1:
        joined = {
            name: torch.cat(
                [
                    state.get(name, torch.zeros(shape)).flatten()
                    for state, shape in zip(states, shapes, strict=True)
                ]
            )
            for name in moments
        }
        return [sample | joined]
    parts = {name: sample[name].split([shape.numel() for shape in shapes]) for name in moments}
    return [
        sample | {name: parts[name][index].view(shape).clone() for name in moments}
        for index, shape in enumerate(shapes)
    ]


def converted(saved: dict[str, Any], optimizer: Any, shapes: list[torch.Size]) -> dict[str, Any]:
    """Convert an optimiser's state from another precision. Only --fp16 keeps one flat tensor."""
    (before,), (group,) = saved["param_groups"], optimizer.optimizer.state_dict()["param_groups"]
    states = _regrouped(
        [saved["state"].get(key, {}) for key in before["params"]], shapes, len(group["params"])
    )
    counts = before.get("step", 0), *(state.get("step", 0) for state in states)  # apex counts in the group.
    steps = int(max(counts))
    moments = {
        key: state | {"step": int(state.get("step", steps))}
        for key, state in zip(group["params"], states, strict=True)
        if state
    }
    return saved | {"state": moments, "param_groups": [group | {"updates": steps, "step": steps}]}


def autocasting(criterion: torch.nn.Module, device: torch.device) -> None:
    """Train the criterion, and so the model, under bfloat16 autocast. fairseq switches autocast off around it."""
    scope = contextlib.ExitStack()

    def enter(*_: Any) -> None:  # Validation stays in float32, as the model is used and compared in that.
        scope.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=criterion.training))

    criterion.register_forward_pre_hook(enter)
    criterion.register_forward_hook(lambda *_: scope.close(), always_call=True)
