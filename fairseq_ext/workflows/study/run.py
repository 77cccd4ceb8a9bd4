"""A study from start to finish. Cut short, the same request continues."""

import logging

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_text
from fairseq_ext.workflows.folder import OutputFolder
from fairseq_ext.workflows.run import plan
from fairseq_ext.workflows.study.figures import draw_curves, draw_quality
from fairseq_ext.workflows.study.measures import measure
from fairseq_ext.workflows.study.request import StudyRequest
from fairseq_ext.workflows.study.systems import check_flags, choose, read_systems
from fairseq_ext.workflows.study.tables import markdown
from fairseq_ext.workflows.study.trials import Budget, Trial, train_all


def run_study(request: StudyRequest) -> str:
    """Fill the folder `request.out`, and return its tables as Markdown."""
    systems = read_systems(request.systems)
    systems = choose(systems, list(request.only or systems))
    data, seeds, out = DataFolder(request.data), list(dict.fromkeys(request.seeds)), request.out
    if not data.target_codec.subwords:
        raise UserError(
            f"{request.data} has no raw text to score against; make it with `fairseq-ext prepare`"
        )
    check_flags(flags := tuple(request.train_flags), "after --")
    budget = Budget(
        None if request.minutes else request.updates, request.minutes, request.tokens_per_update, flags
    )
    settings = {
        "the data": data.fingerprint(),
        "--updates": budget.updates,
        "--minutes": budget.minutes,
        "--tokens-per-update": budget.tokens_per_update,
        "--jobs": request.jobs,  # it decides the threads of a run, and so its time
        "the flags after --": list(flags),
    }
    folder = OutputFolder(out, "study", settings, settings_name="budget.json", results_name="study.json")
    folder.check()
    plan.logger.setLevel(logging.WARNING)  # or every check would log its batch size
    try:
        for system in systems.values():
            Trial(system, system.rates[0], seeds[0], request.data, out, budget).check()
    finally:
        plan.logger.setLevel(logging.NOTSET)

    with folder.open():
        study = measure(train_all(systems, seeds, request.data, out, budget, request.jobs), data, budget)
        folder.write_results(study)
        write_text(out / "table.md", table := markdown(study))
        draw_quality(study, out / "quality.png")
        draw_curves(study, out / "curves.png")
    return table
