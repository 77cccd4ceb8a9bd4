"""A study from start to finish. Cut short, the same request continues."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import dashed
from fairseq_ext.workflows.folder import OutputFolder
from fairseq_ext.workflows.run.corpus import asked_pairs
from fairseq_ext.workflows.run.plan import Plan, early_flags
from fairseq_ext.workflows.study.measures import measure
from fairseq_ext.workflows.study.report import RESULTS, check_files, write_report
from fairseq_ext.workflows.study.request import StudyRequest
from fairseq_ext.workflows.study.systems import System, check_shared_flags, choose, read_systems
from fairseq_ext.workflows.study.trials import Trial, checked, train_all, tunes_apart

logger = logging.getLogger(__name__)


class _Once(logging.Filter):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return new


@contextlib.contextmanager
def each_message_once() -> Iterator[None]:
    """Drop repeated log lines. Every plan and every score would otherwise say the same of the data."""
    with contextlib.ExitStack() as undo:
        for handler in logging.root.handlers:
            handler.addFilter(once := _Once())
            undo.callback(handler.removeFilter, once)
        yield


def _describe_runs(request: StudyRequest, systems: dict[str, System], plans: list[Plan]) -> str:
    """Log what a study would train, and return the command of each system's first run."""
    seeds, total = len(set(request.seeds)), 0
    for system, plan in zip(systems.values(), plans, strict=True):
        tunes = system.tuned == system.name
        total += (runs := seeds + tunes * (len(system.rates) - (not tunes_apart(request, system))))
        rate = " or ".join(f"{rate:g}" for rate in system.rates) if tunes else f"of {system.tuned}"
        estimate = plan.estimate.describe() if plan.estimate else "no estimate"
        logger.info("%s: %d run(s) at the rate %s; for each, %s", system.name, runs, rate, estimate)
    logger.info("%d run(s) in all; the commands are those of each system's first rate and seed", total)
    return "".join(plan.commands()[0] + "\n" for plan in plans)


@each_message_once()
def run_study(request: StudyRequest) -> str:
    """Fill the folder `request.out`, and return its tables as Markdown, or a dry run's commands."""
    systems = choose(read_systems(request.systems), request.only)
    check_shared_flags(request.train_flags, systems)
    asked = early_flags(Trial(request, next(iter(systems.values())), None, request.seeds[0]).request)
    if asked_pairs(request.data, asked):
        raise UserError(
            "study takes one pair, and this is multilingual; choose it after --, as in -- -s en -t de"
        )
    data = DataFolder(request.data, asked.source_lang, asked.target_lang)
    settings = {
        "the data": data.fingerprint(),
        **{dashed(name): value for name, value in request.budget.items()},
        "--jobs": request.jobs,  # It decides the threads of a run, and so its time.
        "--precision": request.precision,
        "the flags after --": list(request.train_flags),
    }
    folder = OutputFolder(request.out, "study", settings, settings_name="budget.json", results_name=RESULTS)
    folder.check()
    check_files(request)
    plans = []
    first: dict[str, str] = {}  # From resolved settings to the first system that has them.
    for name, system in systems.items():
        systems[name], plan = checked(request, replace(system, rates=systems[system.tuned].rates))
        plans.append(plan)
        if (twin := first.setdefault(repr((plan.settings, systems[name].rates)), name)) != name:
            logger.warning("warning: [%s] trains the same model as [%s]; check its flags", name, twin)
    if request.dry_run:
        return _describe_runs(request, systems, plans)
    with folder.open():
        return write_report(request, measure(request, train_all(request, systems), data, plan.machine))
