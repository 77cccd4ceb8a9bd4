"""Carrying out a plan: train or resume, choose the weights, and score them."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fairseq_ext.utils.files import write_json
from fairseq_ext.workflows.commands import train
from fairseq_ext.workflows.folder import wait_for_leader
from fairseq_ext.workflows.run.corpus import with_data_folder
from fairseq_ext.workflows.run.curves import draw_curves
from fairseq_ext.workflows.run.folder import RunFolder
from fairseq_ext.workflows.run.plan import Plan, early_flags, make_plan
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.scoring import score_language_model, score_translation
from fairseq_ext.workflows.run.weights import write_model

logger = logging.getLogger(__name__)


def plan_for(request: Request, like: Path | None = None) -> Plan:
    """Plan a run. Raw text is first prepared for the model `like`, or else for that of --from."""
    with with_data_folder(request, early_flags(request), like or request.start) as prepared:
        return make_plan(prepared)


def checked_folder(plan: Plan) -> RunFolder:
    """The plan's folder, unless it holds another run or files that this one would replace."""
    folder = RunFolder(plan.request, asdict(plan))
    folder.check()
    return folder


def print_plan(plan: Plan) -> None:
    """Show a dry run's result. Only the commands go to standard output, one to a line."""
    for name in "recipe", "budget", "machine":
        logger.info("%s: %s", name, json.dumps(asdict(getattr(plan, name))))
    if plan.estimate:
        logger.info("%s", plan.estimate.describe())
    print(*plan.commands(), sep="\n")


def run(plan: Plan, more_results: Callable[[Path], dict[str, Any]] = lambda model: {}) -> str:
    """Fill the plan's folder, and return the scores as text. A dry run and all ranks but the first return none.

    `more_results` is given the new model, and adds keys to results.json.
    """
    request, folder = plan.request, checked_folder(plan)
    if request.dry_run:
        print_plan(plan)
        return ""
    if not plan.machine.devices.leader:
        train(plan.train, logs := Path(tempfile.mkdtemp(prefix="fairseq-ext-")), environment=plan.environment)
        shutil.rmtree(logs)  # After a failure the log stays, and the error names it.
        wait_for_leader(request.out)
        return ""
    with folder.open() as lock:
        train(plan.train, request.out, plan.budget, plan.environment, lock, draw_curves)
        with folder.drafts() as draft:
            results, model = draft(request.results), draft(request.model)  # The first draft moves last.
            about_model = write_model(plan, model)
            scores: dict[str, Any] = {}
            text = ""
            if request.tested:
                scores, text = (
                    score_translation(plan, model, draft)
                    if plan.languages
                    else score_language_model(plan, model)
                )
            write_json(results, {**scores, **about_model, **more_results(model), "commands": plan.commands()})
    return text
