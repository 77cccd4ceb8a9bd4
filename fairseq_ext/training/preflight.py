"""Every refusal of a training that needs only its flags and the model's structure.

A task, criterion, optimiser or schedule states what it needs on its class:

    check_training(cfg, model)   raises a UserError for a run that it cannot serve
    separate_parameters = True   an optimiser that cannot work on flattened parameters
    prepare_model(model)         is called before an optimiser is built
"""

from typing import Any

from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY

from fairseq_ext.config.flags import PrecisionConfig, ReportingConfig, read
from fairseq_ext.nn.sublayers import supernet
from fairseq_ext.training.techniques.growth import plan_growth
from fairseq_ext.training.techniques.reordering import plan_reordering
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import check_options


def component(cfg: Any, kind: str) -> Any:
    """The class of the run's `task`, `criterion`, `optimizer` or `lr_scheduler`."""
    registry = TASK_REGISTRY if kind == "task" else REGISTRIES[kind]["registry"]
    return registry.get(getattr(cfg[kind], "_name", None))


def needs_separate_parameters(cfg: Any, model: Any) -> str | None:
    """The part of the run, if any, that cannot work on flattened parameters."""
    if supernet.choices(model):
        return "a supernet"
    separate = getattr(component(cfg, "optimizer"), "separate_parameters", False)
    return f"--optimizer {cfg.optimizer._name}" if separate else None


def check_training(cfg: Any, model: Any) -> None:
    """Raise a UserError unless this run can train. The model may be on the meta device."""
    common = cfg.common
    check_options(read(ReportingConfig, cfg.model), "")  # A stock model has not checked them.
    if cfg.optimizer is None:
        raise UserError("training needs an optimiser; add one such as --optimizer fused_adam")
    if common.amp and common.fp16:
        raise UserError("--amp contradicts --fp16; drop one")
    if read(PrecisionConfig, cfg.model).bf16_autocast and (common.fp16 or common.bf16 or common.amp):
        raise UserError("--bf16-autocast contradicts --fp16, --bf16 and --amp; drop one")
    if cfg.distributed_training.ddp_backend == "fully_sharded" and (
        who := needs_separate_parameters(cfg, model)
    ):
        raise UserError(f"{who} needs separate parameters, which fully_sharded merges; drop --ddp-backend")
    for kind in "task", "criterion", "optimizer", "lr_scheduler":
        if check := getattr(component(cfg, kind), "check_training", None):
            check(cfg, model)
    plan_growth(cfg, model)
    plan_reordering(cfg, model)
