"""Training every system over rates and seeds, each through `fairseq-ext run`."""

import contextlib
import io
import json
import logging
import math
import os
import re
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import run as run_command

import torch

from fairseq_ext.training.divergence import DIVERGED
from fairseq_ext.utils.errors import ERROR_PREFIX, UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.utils.processes import end_with_parent
from fairseq_ext.workflows.logs import validation_losses
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.translation import run
from fairseq_ext.workflows.study.systems import System

logger = logging.getLogger(__name__)
VALIDATIONS = 4


@dataclass(frozen=True)
class Budget:
    """The same for every run: either updates or minutes."""

    updates: int | None
    minutes: float | None
    tokens_per_update: int
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    system: System
    rate: float
    seed: int
    data: Path
    out: Path
    budget: Budget

    @property
    def folder(self) -> Path:
        return self.out / "runs" / self.system.name / f"lr{self.rate:g}-seed{self.seed}"

    @property
    def flags(self) -> list[str]:
        flags = ["--seed", str(self.seed), "--lr", f"{self.rate:g}", "--lr-scheduler", "wind_down"]
        if updates := self.budget.updates:
            flags += ["--max-update", str(updates), "--warmup-updates", str(max(updates // 5, 1))]
            flags += [
                "--save-interval-updates",
                str(max(updates // VALIDATIONS, 1)),
                "--no-epoch-checkpoints",
            ]
        return [*flags, *map(self._filled, self.system.flags), *self.budget.flags]

    def _filled(self, word: str) -> str:
        if not (share := re.fullmatch(r"([0-9]{1,3})%", word)):
            return word.replace("{seed}", str(self.seed))
        if not self.budget.updates:
            raise UserError(f"{word} is a share of --updates; leave this system out of a study by --minutes")
        return str(math.ceil(self.budget.updates * int(share[1]) / 100))

    @property
    def request(self) -> Request:
        return Request(
            data=self.data.absolute(),
            out=self.folder.absolute(),
            arch=self.system.arch,
            minutes=self.budget.minutes,
            tokens_per_update=self.budget.tokens_per_update,
            train_flags=self.flags,
        )

    def check(self) -> None:
        """Whatever `run` would refuse, without training."""
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                run(replace(self.request, dry_run=True))
        except UserError as error:
            raise UserError(f"system {self.system.name}: {error}") from None

    @property
    def _outcome(self) -> Path:
        return self.folder / "outcome.json"

    @property
    def finished(self) -> bool:
        recipe = [self.system.arch, *self.flags]
        return self._outcome.is_file() and json.loads(self._outcome.read_bytes())["recipe"] == recipe

    @property
    def diverged(self) -> bool:
        return json.loads(self._outcome.read_bytes())["diverged"]

    @property
    def losses(self) -> dict[int, float]:
        return validation_losses(self.folder / "train.log")

    @property
    def loss(self) -> float:
        """On the validation data, at the end."""
        return math.inf if self.diverged else max(self.losses.items())[1]

    def train(self, threads: int | None) -> "Trial":
        if self.finished:
            return self
        command = [sys.executable, "-m", "fairseq_ext", "run", str(self.data.absolute())]
        command += ["--arch", self.system.arch, "--out", str(self.folder.absolute())]
        command += ["--tokens-per-update", str(self.budget.tokens_per_update)]
        command += ["--minutes", str(self.budget.minutes)] if self.budget.minutes else []
        logger.info("training %s", self.folder)
        ended = run_command(
            [*command, "--", *self.flags],
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {}),
            preexec_fn=end_with_parent,
        )
        problem = ended.stderr.rstrip().rpartition("\n")[2].removeprefix(ERROR_PREFIX).strip()
        diverged = problem.startswith(DIVERGED)
        if ended.returncode and not diverged:
            raise UserError(f"{self.folder} stopped with status {ended.returncode}: {problem}")
        write_json(self._outcome, {"recipe": [self.system.arch, *self.flags], "diverged": diverged})
        logger.info("%s: %s", self.folder, "diverged" if diverged else f"validation loss {self.loss:.3f}")
        return self


@dataclass(frozen=True)
class Entry:
    """One system's runs."""

    tuning: list[Trial]  # the first seed at each rate; empty if another system chose the rate
    seeds: list[Trial]  # each seed at the chosen rate


def train_all(
    systems: dict[str, System], seeds: list[int], data: Path, out: Path, budget: Budget, jobs: int
) -> dict[str, Entry]:
    """The first seed runs at every rate. Its validation loss picks the rate of all other runs."""
    threads = max(torch.get_num_threads() // jobs, 1) if jobs > 1 else None
    stopping = threading.Event()

    def train(system: System, rate: float, seed: int) -> Trial:
        trial = Trial(system, rate, seed, data, out, budget)
        try:
            return trial if stopping.is_set() else trial.train(threads)
        except UserError:
            stopping.set()
            logger.info("%s failed; the runs under way will finish, and no more will start", trial.folder)
            raise

    def at_best_rate(system: System, seed: int) -> Trial:
        tried = [each.result() for each in tuning[system.tuned]]
        best = tried[0] if stopping.is_set() else min(tried, key=lambda each: each.loss)
        return train(system, best.rate, seed)

    pool = ThreadPoolExecutor(jobs)  # first in, first out, so a task only waits for those already running
    try:
        tuning: dict[str, list[Future[Trial]]] = {
            name: [pool.submit(train, system, rate, seeds[0]) for rate in system.rates]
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
