"""`fairseq-ext study`: train a list of systems over seeds at equal cost, and compare them."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import (
    add_search_arguments,
    add_user_dir,
    positive,
    positive_int,
    split_train_flags,
)
from fairseq_ext.scoring import PROTOCOLS
from fairseq_ext.workflows.run.request import PRECISIONS
from fairseq_ext.workflows.study.request import StudyRequest

FIGURES = {
    "curves": "the validation losses",
    "speed": "BLEU against decoding time",
    "quality": "BLEU and costs",
}
parse = split_train_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # The defaults are those of StudyRequest.
    parser.epilog = "Flags after -- go to fairseq-train in every run. Run it again to resume."
    add, seeds = parser.add_argument, " ".join(map(str, StudyRequest.seeds))
    add("data", type=Path, metavar="DATA", help="a folder from `prepare` or fairseq-preprocess")
    add("--out", type=Path, required=True, metavar="DIR", help="receives the runs, tables and figures")
    add("--systems", type=Path, metavar="F", help="your own list of systems")
    add("--only", nargs="+", metavar="NAME", help="these systems, and those that they refer to")
    add("--seeds", type=positive_int, nargs="+", metavar="N", help=f"one run for each (default: {seeds})")
    about = f"the batch of every run, over all devices (default: {StudyRequest.tokens_per_update})"
    add("--tokens-per-update", type=positive_int, metavar="N", help=about)
    about = "choose each rate on runs of only this many updates"
    add("--tuning-updates", type=positive_int, metavar="N", help=about)
    add("--jobs", type=positive_int, metavar="N", help="runs at once, sharing the cores")
    add("--precision", choices=PRECISIONS, help="of every run, as for `run`")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--updates", type=positive_int, metavar="N", help=f"of each run (default: {StudyRequest.updates})")
    add("--minutes", type=positive, metavar="M", help="equal time in place of equal updates")
    add_report_arguments(parser)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "score the tables and figures as a paper does (default: sacreBLEU)"
    add("--protocol", choices=PROTOCOLS, action="append", dest="protocols", help=about)
    add_search_arguments(parser)
    for name, shows in FIGURES.items():
        about = f"also draw {shows} here, as PDF, SVG or PNG by the suffix"
        add(f"--{name}-figure", type=Path, metavar="F", help=about)
    add_user_dir(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--dry-run", action="store_true", help="check every system, print its command and cost, and stop")
    about = (
        "only write the tables and figures again, from study.json: for new labels, --only or other figures"
    )
    add("--redraw", action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    if (request := StudyRequest(**vars(args))).redraw:
        from fairseq_ext.workflows.study.report import redraw as carry_out
    else:
        from fairseq_ext.workflows.study.run import run_study as carry_out

    print(carry_out(request), end="")
