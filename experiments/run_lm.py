"""Train a language model with fairseq's own defaults, and score it. `fairseq-ext run` does so with a recipe."""

import argparse
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.cli import Parser, guarded
from fairseq_ext.cli.arguments import positive_int, split_train_flags
from fairseq_ext.workflows.run import language_model
from fairseq_ext.workflows.run.language_model import batching  # noqa: F401  # released from here
from fairseq_ext.workflows.run.request import Request


def run(args: argparse.Namespace) -> None:
    for split, perplexity in language_model.run(Request(**vars(args)), recipe=False).items():
        print(f"{split} perplexity {perplexity:.2f}")


def main(argv: Sequence[str]) -> int:
    parser = Parser(description=__doc__, epilog="Flags after -- go to fairseq-train.", allow_abbrev=False)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder from fairseq-preprocess --only-source")
    add("--arch", required=True, metavar="A", help="the architecture")
    add("--out", type=Path, required=True, metavar="DIR", help="receives checkpoints/ and results.json")
    add("--tokens-per-update", type=positive_int, required=True, metavar="N", help="over all devices")
    add("--eval-flags", type=shlex.split, required=True, metavar="FLAGS", help="those of fairseq-eval-lm")
    add("--devices", type=positive_int, metavar="N", help="GPUs to use (default: all), or ranks on a CPU")
    add("--dry-run", action="store_true", help="print the commands and stop")
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, name in ("--fp16", "float16"), ("--bf16", "bfloat16"):
        add(flag, action="store_true", help=f"train in {name}")
    return guarded(lambda: run(split_train_flags(parser, list(argv))))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", stream=sys.stderr, force=True)  # fairseq has set its own
    sys.exit(main(sys.argv[1:]))
