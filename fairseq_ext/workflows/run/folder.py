"""A run's folder. It stores the plan, from which the same command resumes."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.checkpoints import average, store
from fairseq_ext.training.settings import BUDGET, PRECISION, TOKENS_PER_UPDATE
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.workflows.commands import HISTORY, LOG
from fairseq_ext.workflows.folder import SETTINGS, OutputFolder, Settings, as_json, damaged, read_record
from fairseq_ext.workflows.run.curves import CURVES
from fairseq_ext.workflows.run.recipe import KEPT, Recipe
from fairseq_ext.workflows.run.request import Request

PLAN, FORMAT = "plan.json", 1
BEFORE = "before"  # The folder, and the key of results.json, for the model that --from names.
STARTING_WEIGHTS = "the fingerprint of --from"


class Begun(NamedTuple):
    """What a resume must keep."""

    recipe: Recipe
    settings: Settings


def recipe_of(settings: Settings, precision: str) -> Recipe:
    """The recipe that gives these settings again."""
    return Recipe(
        arch=settings["--arch"],
        dropout=settings.get("--dropout"),
        tokens_per_update=settings[TOKENS_PER_UPDATE],
        updates=settings["--max-update"] or None,
        lr=settings["--lr"][0],
        precision=precision,
        kept={name: settings[name] for name in KEPT if name in settings},
    )


def _read_plan(out: Path) -> dict[str, Any] | None:
    if (plan := read_record(out / PLAN)) is None:
        return None
    if not plan.keys() >= {"format", "recipe", "settings"}:
        raise damaged(out / PLAN)
    if plan["format"] > FORMAT:
        raise UserError(f"{out / PLAN} was written by a newer fairseq-ext; upgrade it")
    return plan


def _attempted(out: Path) -> bool:
    """Whether a run has started in this folder, even one that saved no checkpoint."""
    if _read_plan(out):
        return True
    with contextlib.suppress(UserError):  # Release 0.1 wrote this file, but so may the user.
        return "--arch" in (read_record(out / SETTINGS) or {})
    return False


def read_begun(request: Request) -> Begun | None:
    """The run in `request.out`. A run begins with its first checkpoint, and until then any plan may follow."""
    if not (saved := average.files(request.checkpoints)):
        return None
    # fairseq-train records the settings in a checkpoint too, unless the model is a stock language model.
    trained = (store.load(saved[-1]).record.training or {}).get("settings", {})
    if plan := _read_plan(request.out):
        return Begun(Recipe(**plan["recipe"]), plan["settings"] | trained)
    # Release 0.1 stored no plan, only the settings.
    settings = {STARTING_WEIGHTS: None} | (read_record(request.out / SETTINGS) or {}) | trained
    if "--arch" not in settings:
        raise UserError(f"{saved[-1]} was not trained by fairseq-ext; choose another --out")
    precision = next((name[2:] for name in PRECISION if settings.get(name)), "fp32")
    return Begun(recipe_of(settings, precision), settings)


class RunFolder(OutputFolder):
    def __init__(self, request: Request, plan: dict[str, Any]) -> None:
        outputs = [request.model.name, "test*.hyp.*", f"{BEFORE}/test*.hyp.*", "eval-*.log"]
        if not _attempted(request.out):
            outputs += [LOG, HISTORY, CURVES]
        super().__init__(
            request.out,
            "run",
            plan["settings"],
            may_change=BUDGET + PRECISION,
            outputs=outputs,
            settings_name=PLAN,
        )
        self.request, self.plan = request, plan

    def recorded_settings(self) -> Settings | None:
        # Without the last checkpoint, training would start again and replace a finished model.
        if not self.request.last_checkpoint.exists() and self.request.model.exists():
            return None
        return begun.settings if (begun := read_begun(self.request)) else None

    def record_settings(self) -> None:
        write_json(self.settings_file, {"format": FORMAT, **as_json(self.plan)})
