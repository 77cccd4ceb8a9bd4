"""Registering our names with fairseq, such that another plug-in that wants the same name gets it."""

from collections.abc import Callable
from typing import Any

from fairseq_ext.compat.wrapping import Original

_ours: set[tuple[str, str]] = set()  # (registry, name)


def _tables(registry: str) -> list[dict[str, Any]]:
    """The table of classes, then the others that are kept by the same names."""
    from fairseq import models, tasks
    from fairseq.registry import REGISTRIES

    if registry == "task":
        return [tasks.TASK_REGISTRY, tasks.TASK_DATACLASS_REGISTRY]
    if registry == "model":
        return [models.MODEL_REGISTRY, models.MODEL_DATACLASS_REGISTRY]
    if registry == "arch":
        return [models.ARCH_MODEL_REGISTRY, models.ARCH_MODEL_NAME_REGISTRY, models.ARCH_CONFIG_REGISTRY]
    return [REGISTRIES[registry]["registry"], REGISTRIES[registry]["dataclass_registry"]]


def _give_up(registry: str, name: str) -> None:
    from fairseq import models

    if (registry, name) in _ours:
        _ours.remove((registry, name))
        if registry == "arch":
            models.ARCH_MODEL_INV_REGISTRY[models.ARCH_MODEL_NAME_REGISTRY[name]].remove(name)
        for table in _tables(registry):
            table.pop(name, None)


def giving_way(registry: str) -> Callable[..., Any]:
    """A replacement for fairseq's `register_task`, `register_optimizer` and the like."""

    def register(original: Original, name: str, *args: Any, **kwargs: Any) -> Any:
        _give_up(registry, name)
        return original(name, *args, **kwargs)

    return register


def architecture_giving_way(original: Original, model_name: str, arch_name: str) -> Any:
    _give_up("arch", arch_name)
    return original(model_name, arch_name)


def register(registry: str, name: str, kind: type, flags: type | None) -> None:
    from fairseq import criterions, models, optim, tasks
    from fairseq.optim import lr_scheduler

    if name in _tables(registry)[0]:
        return
    owners = {
        "task": tasks,
        "model": models,
        "criterion": criterions,
        "optimizer": optim,
        "lr_scheduler": lr_scheduler,
    }
    # fairseq also refuses a second class of the same name, so ours are entered under a longer one.
    short, kind.__name__ = kind.__name__, f"fairseq_ext.{kind.__name__}"
    try:
        getattr(owners[registry], f"register_{registry}")(name, dataclass=flags)(kind)
    finally:
        kind.__name__ = short
    _ours.add((registry, name))


def register_architecture(model: str, kind: type, arch: str, resolve: Callable[[Any], None]) -> None:
    from fairseq import models

    _give_up("arch", arch)
    if arch not in models.ARCH_MODEL_REGISTRY:
        for table, entry in zip(_tables("arch"), (kind, model, resolve), strict=True):
            table[arch] = entry
        models.ARCH_MODEL_INV_REGISTRY.setdefault(model, []).append(arch)
        _ours.add(("arch", arch))
