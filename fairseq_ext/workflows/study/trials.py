"""Training every system over rates and seeds. Each trial is a plan of `run`, carried out in a process of its own."""

import contextlib
import io
import json
import logging
import math
import multiprocessing
import os
import re
import threading
import zlib
from argparse import ArgumentParser
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.checkpoints.history import Diverged, History
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.utils.processes import end_with_parent, passing_on_sigterm, usable_threads
from fairseq_ext.workflows.commands import HISTORY
from fairseq_ext.workflows.run import pipeline
from fairseq_ext.workflows.run.plan import Plan, make_plan
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.weights import LearnedNothing
from fairseq_ext.workflows.study.request import StudyRequest
from fairseq_ext.workflows.study.systems import System

logger = logging.getLogger(__name__)
VALIDATIONS = 4
OUTCOME = "outcome.json"
FAILURES: dict[type, str] = {Diverged: "diverged", LearnedNothing: "learned nothing"}


def _run_quietly(request: Request, threads: int, parent: Connection) -> None:
    """The body of a trial's process. It sends back None, or the error that ended the run."""
    end_with_parent()
    logging.disable()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.setdefault("WANDB_NAME", "/".join(request.out.parts[-2:]))
    torch.set_num_threads(threads)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            pipeline.run(make_plan(request))
        parent.send(None)
    except (UserError, OSError, SystemExit, KeyboardInterrupt) as error:
        parent.send(error)


def run_apart(request: Request, threads: int) -> BaseException | None:
    """Carry out a run in a new process, and return the error that ended it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run_quietly, args=(request, threads, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return UserError("its process died; the same command continues")
    finally:
        process.join()


@dataclass(frozen=True)
class Trial:
    """One system at one rate and seed."""

    study: StudyRequest
    system: System
    rate: float | None  # None leaves it to the flags or the preset.
    seed: int
    short: bool = field(default=False, kw_only=True)  # whether it only tries its rate, for --tuning-updates

    @property
    def updates(self) -> int:
        return (self.short and self.study.tuning_updates) or self.study.updates

    @property
    def minutes(self) -> float | None:
        return None if self.short else self.study.minutes

    @property
    def folder(self) -> Path:
        """Changed code of an extension gets new folders, so no score of the old code is reused or lost."""
        code = self.system.code and f"-code{self.system.code}"
        length = f"-updates{self.updates}" * self.short
        name = f"lr{self.rate or 0:g}-seed{self.seed}{length}{code}"
        return self.study.out / "runs" / self.system.name / name

    @property
    def flags(self) -> list[str]:
        rate = ["--lr", f"{self.rate:g}"] if self.rate else []
        flags = ["--seed", str(self.seed), *rate, "--lr-scheduler", "wind_down"]
        if not self.minutes:
            updates = self.updates
            flags += ["--max-update", str(updates), "--warmup-updates", str(max(updates // 5, 1))]
            flags += [
                "--save-interval-updates",
                str(max(updates // VALIDATIONS, 1)),
                "--no-epoch-checkpoints",
            ]
        return [*flags, *map(self._filled, self.system.flags), *self.study.train_flags]

    def _filled(self, word: str) -> str:
        if not (share := re.fullmatch(r"([0-9]{1,3})%", word)):
            return word.replace("{seed}", str(self.seed))
        if self.minutes:
            raise UserError(f"{word} is a share of --updates; leave this system out of a study by --minutes")
        return str(math.ceil(self.updates * int(share[1]) / 100))

    @property
    def request(self) -> Request:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--tensorboard-logdir", nargs="?")
        flags = self.flags
        if board := parser.parse_known_args(flags)[0].tensorboard_logdir:  # Each trial gets its own curves.
            flags += ["--tensorboard-logdir", str(Path(board, *self.folder.parts[-2:]))]
        return Request(
            data=self.study.data,
            out=self.folder,
            arch=self.system.arch,
            minutes=self.minutes,
            tokens_per_update=self.study.tokens_per_update,
            precision=self.study.precision,
            protocols=self.study.protocols,
            dry_run=self.study.dry_run,
            tested=not self.short,
            train_flags=flags,
            **self.study.search,
        )

    def _read(self, name: str) -> dict[str, Any]:
        return json.loads(path.read_bytes()) if (path := self.folder / name).is_file() else {}

    @property
    def results(self) -> dict[str, Any]:
        return self._read(self.request.results.name)

    @property
    def failure(self) -> str | None:
        """Why the trial gave no model, if it gave none."""
        outcome = self._read(OUTCOME)
        return outcome.get("failure", "diverged") if outcome["diverged"] else None

    @property
    def losses(self) -> dict[int, float]:
        """The validation loss by update, in bits a token without label smoothing."""
        history = History(self.folder / HISTORY)
        return history.series("nll_loss", "valid") or history.series("loss", "valid")

    @property
    def loss(self) -> float:
        """The same loss of the trial's model."""
        return math.inf if self.failure else self.results["validation"]["nll_loss"]

    @property
    def recipe(self) -> list[str]:
        return [self.system.arch, *self.flags]

    def check_folder(self) -> None:
        """Refuse a folder that holds a run of other flags."""
        if self.folder.is_dir() and self._read(OUTCOME).get("recipe") != self.recipe:
            pipeline.checked_folder(make_plan(self.request))

    def train(self) -> "Trial":
        """Train and score, unless that is done. A run that gives no model is a result, and a crash is an error."""
        recipe, search, outcome = self.recipe, self.study.search, self._read(OUTCOME)
        # A run of release 0.1, which scored otherwise, or of another search trains no further but is scored again.
        scored = "nll_loss" in self.results.get("validation", ()) and outcome.get("search", {}) == search
        if outcome.get("recipe") == recipe and (self.failure or scored):
            return self
        logger.info("%s %s", "scoring" if outcome else "training", self.folder)
        (self.folder / OUTCOME).unlink(missing_ok=True)  # The translations are about to change.
        error = run_apart(self.request, max(usable_threads() // self.study.jobs, 1))
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise error
        if error and type(error) not in FAILURES:
            raise UserError(f"{self.folder}: {error}")
        failure = FAILURES[type(error)] if error else None
        outcome = {"recipe": recipe, "search": search, "diverged": bool(error), "failure": failure}
        write_json(self.folder / OUTCOME, outcome)
        logger.info("%s: %s", self.folder, failure or f"validation loss {self.loss:.3f}")
        return self


def checked(study: StudyRequest, system: System) -> tuple[System, Plan]:
    """Refuse whatever `run` would refuse. Return the system with a rate and its code's hash, and its first plan."""

    def first_plan(system: System) -> Plan:
        return make_plan(Trial(study, system, next(iter(system.rates), None), study.seeds[0]).request)

    try:
        plan = first_plan(listed := system)
        code = f"{zlib.crc32(repr(plan.extensions).encode()):08x}" if plan.extensions else ""
        if (system := replace(system, code=code, rates=system.rates or (plan.recipe.lr or 0.0,))) != listed:
            plan = first_plan(system)
        pipeline.checked_folder(plan)
        for rate, seed, short in product(system.rates, study.seeds, {False, tunes_apart(study, system)}):
            Trial(study, system, rate, seed, short=short).check_folder()
    except UserError as error:
        mend = str(error).replace("undo that or choose another --out", "undo that or rename the system")
        raise UserError(f"system {system.name}: {mend}") from None
    return system, plan


def tunes_apart(study: StudyRequest, system: System) -> bool:
    """Tell whether short runs choose this system's rate."""
    return bool(study.tuning_updates) and len(system.rates) > 1


@dataclass(frozen=True)
class Entry:
    """One system's runs."""

    tuning: list[Trial]  # The first seed at each rate. It is empty if another system chose the rate.
    seeds: list[Trial]  # Each seed at the chosen rate.


@passing_on_sigterm()
def train_all(study: StudyRequest, systems: dict[str, System]) -> dict[str, Entry]:
    """Run the first seed at every rate. Its validation loss picks the rate of all other runs."""
    seeds, stopping = list(dict.fromkeys(study.seeds)), threading.Event()

    def train(system: System, rate: float | None, seed: int, short: bool = False) -> Trial:
        trial = Trial(study, system, rate, seed, short=short)
        try:
            return trial if stopping.is_set() else trial.train()
        except BaseException:
            stopping.set()
            logger.info("%s did not finish, so no more runs will start", trial.folder)
            raise

    def at_best_rate(system: System, seed: int) -> Trial:
        tried = [each.result() for each in tuning[system.tuned]]
        best = tried[0] if stopping.is_set() else min(tried, key=lambda each: each.loss)
        return train(system, best.rate, seed)

    # The pool is first in, first out, so a task waits only for those that are already running.
    pool = ThreadPoolExecutor(study.jobs)
    try:
        tuning: dict[str, list[Future[Trial]]] = {
            name: [
                pool.submit(train, system, rate, seeds[0], tunes_apart(study, system))
                for rate in system.rates
            ]
            for name, system in systems.items()
            if system.tuned == name
        }
        chosen = {
            (name, seed): pool.submit(at_best_rate, system, seed)
            for seed in seeds
            for name, system in systems.items()
        }
        for future in as_completed(
            [*(each for futures in tuning.values() for each in futures), *chosen.values()]
        ):
            future.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
    return {
        name: Entry(
            [each.result() for each in tuning.get(name, ())], [chosen[name, s].result() for s in seeds]
        )
        for name in systems
    }
