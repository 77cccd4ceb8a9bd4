"""`fairseq-ext distill`: train a student on a teacher's translations, and compare the two."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import positive_int, split_train_flags
from fairseq_ext.cli.run import add_run_arguments
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.workflows.api import distill


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("teachers", nargs="+", type=Path, metavar="TEACHER", help="model.pt; several are an ensemble")
    add(
        "--data",
        type=Path,
        required=True,
        metavar="DATA",
        help="a folder with the teacher's vocabulary, or raw pairs",
    )
    add(
        "--teacher-beam",
        type=positive_int,
        metavar="N",
        help=f"the teacher's beam size (default: {Decoding.beam}); --beam is the student's",
    )
    about = "start the student as the first teacher, with N of its decoder's layers"
    add("--keep-decoder-layers", type=positive_int, metavar="N", help=about)


parse = split_train_flags


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.distillation import table

    if "distillation" in (results := distill(**vars(args))):
        print(table(results))
