"""Time the training of `fairseq-ext run` as users get it: its own command, with data loading, on fresh batches.

    python experiments/benchmarks/runs.py --small data/tatoeba --long data/kyoto --text data/text --release ../0.1.0

All systems of a case start, and then take turns while the others are paused. See docs/speed.md.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from speed import processor
from tabulate import tabulate

from fairseq_ext.workflows.commands import script

# One line is logged for each update, and nothing is validated or saved meanwhile.
TIMED = "--log-interval 1 --max-update 1000000 --save-interval-updates 0 --save-interval 1000 --disable-validation"


class System(NamedTuple):
    data: Path
    flags: str  # of `run`
    cores: int = 1
    source: Path | None = None  # another version's checkout


def cases(args: argparse.Namespace) -> dict[str, dict[str, System]]:
    def against_release(data: Path, flags: str) -> dict[str, System]:
        return {
            "release": System(data, flags, source=args.release),
            "now": System(data, flags),
            "now, --precision fp32": System(data, f"{flags} --precision fp32"),
        }

    def by_cores(data: Path) -> dict[str, System]:
        default = f"--minutes 15 --tokens-per-update {args.tokens_per_update}"
        return {
            "one core": System(data, default),
            f"{args.cores} cores": System(data, default, args.cores),
            f"{args.cores} threads": System(data, f"{default} --devices 1", args.cores),
        }

    return {
        "fast": against_release(args.small, "--arch dlcl_transformer_fast"),
        "fast-long": against_release(args.long, "--arch dlcl_transformer_fast"),
        "delight": against_release(args.small, "--arch delight_transformer_tiny"),
        "language-model": against_release(args.text, "--arch deep_transformer_lm_tiny"),
        "cores": by_cores(args.small),
        "cores-long": by_cores(args.long),
    }


def _family(pid: int) -> Iterator[int]:
    """A process and its descendants. torchrun puts each rank in a process group of its own."""
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text(encoding="ascii").split():
            yield from _family(int(child))


class Training:
    """A system's fairseq-train, which runs only while it is timed."""

    def __init__(self, system: System, folder: str) -> None:
        env = os.environ | {"OMP_NUM_THREADS": str(system.cores), "PYTHONUNBUFFERED": "1"}
        env |= {"PYTHONPATH": str(system.source.absolute())} if system.source else {}
        ask = [script("fairseq-ext"), "run", str(system.data.absolute()), f"--out={folder}", "--dry-run"]
        ask += [*system.flags.split(), "--", *TIMED.split()]
        plan = subprocess.run(ask, env=env, cwd=folder, capture_output=True, text=True)
        if plan.returncode:
            raise SystemExit(plan.stderr)
        command = next(line for line in plan.stdout.splitlines() if "fairseq-train" in line)
        self.process = subprocess.Popen(
            f"exec env {command}",
            shell=True,
            env=env,
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self.output, self.rest = self.process.stdout.fileno() if self.process.stdout else -1, b""

    def send(self, number: int) -> None:
        for pid in list(_family(self.process.pid)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _updates(self) -> Iterator[float]:
        """Yield the target tokens of each update as it ends."""
        while block := os.read(self.output, 1 << 16):
            *lines, self.rest = (self.rest + block).split(b"\n")
            for line in lines:
                if b"| train_inner |" in line:
                    yield float(json.loads(line[line.index(b"{") :])["wpb"])
        raise SystemExit(f"this ended early: {self.process.args!r}")

    def speed(self, seconds: float) -> float:
        """Train for so long, and return the tokens a second. The update that the pause broke is left out."""
        while select.select([self.output], [], [], 0)[0] and os.read(self.output, 1 << 16):
            self.rest = b""
        self.send(signal.SIGCONT)
        updates = self._updates()
        next(updates)
        start, tokens = time.perf_counter(), next(updates)
        while (spent := time.perf_counter() - start) < seconds:
            tokens += next(updates)
        self.send(signal.SIGSTOP)
        return tokens / spent

    def memory(self) -> float:
        """The GiB that its processes hold, with shared pages counted once."""
        rollups = (
            Path(f"/proc/{pid}/smaps_rollup").read_text(encoding="ascii") for pid in _family(self.process.pid)
        )
        return sum(int(text.partition("\nPss:")[2].split()[0]) for text in rollups) / 2**20


def measure(systems: dict[str, System], rounds: int, seconds: float) -> str:
    with contextlib.ExitStack() as stack:
        running = {}
        for name, system in systems.items():
            running[name] = training = Training(system, stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(training.send, signal.SIGKILL)
            training.speed(2 * seconds)  # the warm-up
        speeds: dict[str, list[float]] = {name: [] for name in systems}
        for index in range(rounds):
            for name in list(systems)[:: -1 if index % 2 else 1]:  # so that a drift favours nobody
                speeds[name].append(running[name].speed(seconds))
        rows = []
        for name, measured in speeds.items():
            ratios = [one / first for one, first in zip(measured, next(iter(speeds.values())), strict=True)]
            figures = f"{statistics.median(measured):,.0f}", f"{statistics.median(ratios):.2f}"
            rows.append(
                [name, *figures, f"{min(ratios):.2f}–{max(ratios):.2f}", f"{running[name].memory():.2f}"]
            )
    return tabulate(rows, ["System", "Tokens/s", "Ratio", "Spread", "GiB"], "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--small", type=Path, required=True, help="a prepared folder of short sentences")
    add("--long", type=Path, required=True, help="one of long sentences")
    add("--text", type=Path, required=True, help="a folder from prepare-text")
    add("--release", type=Path, required=True, help="a checkout of the version to compare with")
    add("--cases", nargs="+", metavar="NAME", help="default: all")
    add("--cores", type=int, default=2, help="for the cases that compare with one core")
    add("--tokens-per-update", type=int, default=4096, help="of those cases")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=2, help="of a system's turn")
    known = cases(args := parser.parse_args())
    if unknown := set(args.cases or ()) - set(known):
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(known)}")
    for name in args.cases or known:
        print(
            f"{name}; {processor()}, {args.rounds} round(s)\n\n{measure(known[name], args.rounds, args.seconds)}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
