"""The systems of a study, read from a file such as systems.ini."""

import configparser
import math
import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import read_lines

KEYS = ("label", "arch", "flags", "rates", "like", "against")
MOST_LINES, LONGEST_LABEL = 10_000, 80
_FORMAT = "give each system one [name] and lines of key = value, and indent a line that continues another"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}")  # It names a folder, on any file system.
_RATE_FLAGS = ("--lr", "--learning-rate", "--max-lr")  # The last is the peak in DeLighT's commands.
_STUDY_FLAGS = (
    "--seed",
    "--max-update",
    "--max-epoch",
    "--stop-time-hours",
    "--patience",
    "--disable-validation",
    "--valid-subset",
)


@dataclass(frozen=True)
class System:
    name: str
    label: str  # in tables and figures
    arch: str
    flags: tuple[str, ...]
    rates: tuple[float, ...]  # If the list has none, the plan gives one: that of the flags or the preset.
    tuned: str  # the system whose validation loss chooses the rate: itself, or the one that it is like
    against: str | None
    also_against: tuple[str, ...] = ()
    code: str = ""  # A hash of the extensions that it uses, which is known once it has a plan.


def _among(flags: Sequence[str], names: Sequence[str]) -> str | None:
    return next((name for flag in flags if (name := flag.partition("=")[0]) in names), None)


def _check_flags(flags: Sequence[str], where: str) -> None:
    if name := _among(flags, _STUDY_FLAGS):
        raise UserError(
            f"{where}: the study sets validation, and has --seeds, --updates and --minutes; drop {name}"
        )


def check_shared_flags(flags: Sequence[str], systems: dict[str, System]) -> None:
    """Refuse those of the flags after `--` that would overrule the study or a system's rate."""
    _check_flags(flags, "after --")
    for system in systems.values():
        if (name := _among(flags, _RATE_FLAGS)) and (system.rates or _among(system.flags, _RATE_FLAGS)):
            raise UserError(f"{name} after -- contradicts the rate of [{system.name}]; drop one")


def _system(section: configparser.SectionProxy, above: dict[str, System], where: str) -> System:
    name = section.name
    if not _NAME.fullmatch(name):
        raise UserError(
            f"{where}: name a system with up to 64 letters, digits and _.+-; label takes any text"
        )
    label = unicodedata.normalize("NFC", " ".join(section.get("label", "").split())) or name
    if len(label) > LONGEST_LABEL or not label.isprintable():
        raise UserError(f"{where}: write a label of up to {LONGEST_LABEL} printable characters")
    for other in above.values():  # Some file systems ignore case.
        if other.name.lower() == name.lower() or other.label == label:
            raise UserError(f"{where}: it has the name or the label of [{other.name}]; change one")
    if unknown := sorted(section.keys() - set(KEYS)):
        raise UserError(f"{where}: there is no key {unknown[0]!r}; the keys are {', '.join(KEYS)}")
    baselines = list(dict.fromkeys(section.get("against", "").replace(",", " ").split()))
    for key, named in ("like", [section.get("like", "")]), ("against", baselines or [""]):
        if key in section and (absent := [each for each in named if each not in above]):
            raise UserError(f"{where}: {key} = {absent[0]} is not a system above it; name one")
    try:
        flags = tuple(shlex.split(section.get("flags", "")))
        rates = tuple(dict.fromkeys(map(float, section.get("rates", "").split())))
    except ValueError as error:
        raise UserError(f"{where}: {error}; write flags as in a shell, and rates as in 0.001 0.002") from None
    _check_flags(flags, where)
    if (rate_flag := _among(flags, _RATE_FLAGS)) and rates:
        raise UserError(f"{where}: {rate_flag} contradicts rates; drop one")
    if like := above.get(section.get("like", "")):
        if rates:
            raise UserError(f"{where}: it takes the rate of {like.name}; drop rates or like")
        arch, (against, *others) = section.get("arch", like.arch), baselines or [like.name]
        rates, tuned = ((), name) if rate_flag else (like.rates, like.tuned)
        return System(name, label, arch, like.flags + flags, rates, tuned, against, tuple(others))
    if not section.get("arch"):
        raise UserError(f"{where}: give an arch, or like")
    if not all(0 < rate < math.inf for rate in rates):
        raise UserError(f"{where}: give rates above 0")
    baseline = next(iter(baselines or above), None)
    return System(name, label, section["arch"], flags, rates, name, baseline, tuple(baselines[1:]))


def read_systems(path: Path) -> dict[str, System]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",), default_section="")
    lines = []
    for line in read_lines(path):
        lines.append(line.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
        if len(lines) > MOST_LINES:
            raise UserError(f"{path} has over {MOST_LINES:,} lines; name a list of systems")
    try:
        parser.read_file(lines, str(path))
    except configparser.Error as error:
        raise UserError(f"{str(error)[:300]}; {_FORMAT}") from None
    systems: dict[str, System] = {}
    for name in parser.sections():
        systems[name] = _system(parser[name], systems, f"{path}, [{name}]")
    if not systems:
        raise UserError(f"{path} lists no system; {_FORMAT}")
    return systems


def choose(systems: dict[str, System], names: Sequence[str]) -> dict[str, System]:
    """Pick the named systems, and those that they are measured against or take their rate from. No name picks all."""
    if unknown := [name for name in names if name not in systems]:
        raise UserError(f"--only {unknown[0]} is not listed; choose from {', '.join(systems)}")
    wanted: set[str | None] = set(names or systems)
    for system in reversed(systems.values()):
        if system.name in wanted:
            wanted |= {system.tuned, system.against, *system.also_against}
    return {name: system for name, system in systems.items() if name in wanted}
