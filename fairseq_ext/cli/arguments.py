"""Argument types and parsing that several commands share."""

import argparse
import math
import typing
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Any

from fairseq_ext.decoding.options import Options
from fairseq_ext.utils.extensions import load_user_dir
from fairseq_ext.utils.files import refuse_existing
from fairseq_ext.utils.options import dashed, options_of
from fairseq_ext.workflows.run.request import SEARCH

_METAVARS = {int: "N", float: "X", Path: "F"}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return value


def add_options(group: Any, config: type, *names: str) -> None:
    """Add flags for these options of a dataclass, or for all. The dataclass applies their defaults and rules."""
    options = options_of(config)
    for each in map(options.__getitem__, names or options):
        kind = typing.get_args(each.type)[0] if typing.get_origin(each.type) is UnionType else each.type
        how: dict[str, Any] = {}
        if typing.get_origin(kind) is Sequence:
            (kind,), how = typing.get_args(kind), {"nargs": "+", "action": "extend"}
        if kind is bool:
            how["action"] = argparse.BooleanOptionalAction if each.default is None else "store_true"
        else:
            how |= {
                "type": kind if kind in _METAVARS else str,
                "metavar": each.metavar or _METAVARS.get(kind),
            }
        about = f"{each.help} (default: {each.default})" if each.default else each.help
        flags = map(dashed, (each.name, *each.aliases))
        group.add_argument(*flags, default=argparse.SUPPRESS, help=about.replace("%", "%%"), **how)


def check_new_figure(path: Path) -> None:
    """Refuse now a figure that could not be written after the work."""
    from fairseq_ext.inspection.plotting import check_suffix

    check_suffix(path)
    refuse_existing(path)


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, Options, *SEARCH)


class _ImportUserDir(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, folder: Any, flag: object = None) -> None:
        load_user_dir(folder)
        if "train_flags" in args:  # The commands that it starts need the extension too.
            args.train_flags = ["--user-dir", str(Path(folder).absolute()), *args.train_flags]


def add_direction(parser: argparse.ArgumentParser) -> None:
    for flags, word in (("-s", "--source-lang"), "from"), (("-t", "--target-lang"), "into"):
        parser.add_argument(
            *flags, metavar="L", help=f"the language that a multilingual model translates {word}"
        )


def add_user_dir(parser: argparse.ArgumentParser) -> None:
    about = "the folder of an extension that is not installed"
    parser.add_argument(
        "--user-dir", action=_ImportUserDir, default=argparse.SUPPRESS, metavar="DIR", help=about
    )


def split_train_flags(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Whatever follows -- becomes `train_flags`, for fairseq-train."""
    cut = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:cut], argparse.Namespace(train_flags=argv[cut + 1 :]))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; put fairseq-train's flags after --")
    return args
