"""`fairseq-ext run`: train a model, choose its weights, and score it."""

import argparse
import shlex
from pathlib import Path

from fairseq_ext.cli.arguments import add_options, add_search_arguments, add_user_dir, split_train_flags
from fairseq_ext.scoring import PROTOCOLS
from fairseq_ext.workflows.run.request import Request, request_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    about = "a folder from `prepare`, `prepare-text` or fairseq-preprocess; with --from, also a file of pairs"
    parser.add_argument("data", type=Path, metavar="DATA", help=about)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # The defaults are those of Request.
    parser.epilog = "Flags after -- go to fairseq-train, and replace the defaults. Run it again to resume."
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="receives model.pt and results.json")
    add("--from", type=Path, dest="start", metavar="MODEL", help="fine-tune this model, on a gentle schedule")
    add_options(parser, Request)
    add("--protocol", choices=PROTOCOLS, action="append", dest="protocols", help="also score as a paper does")
    add(
        "--eval-flags",
        type=shlex.split,
        metavar="FLAGS",
        help="flags of fairseq-eval-lm, which scores a language model",
    )
    add_user_dir(parser)
    add_search_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fp16", action="store_true", help="train in float16 on GPUs")
    add("--bf16", action="store_true", help="train in bfloat16")


parse = split_train_flags


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.run import pipeline

    print(pipeline.run(pipeline.plan_for(request_of(**vars(args)))), end="")
