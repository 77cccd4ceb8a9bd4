"""`fairseq-ext run`: train, average, generate and score."""

import argparse
import shlex
from pathlib import Path

from fairseq_ext.cli.arguments import (
    add_search_arguments,
    add_user_dir,
    positive,
    positive_int,
    split_train_flags,
)
from fairseq_ext.scoring import PROTOCOLS
from fairseq_ext.workflows.api import request_of
from fairseq_ext.workflows.run.request import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    about = "a folder from `prepare`, `prepare-text` or fairseq-preprocess"
    parser.add_argument("data", type=Path, metavar="DATA", help=about)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # the defaults are those of Request
    parser.epilog = "Flags after -- go to fairseq-train, and replace the defaults. Run it again to resume."
    add = parser.add_argument
    add("--arch", metavar="A", help="default: a size that suits the corpus, the budget and the device")
    add("--out", type=Path, required=True, metavar="DIR", help="receives model.pt and results.json")
    add("--from", type=Path, dest="start", metavar="MODEL", help="fine-tune this model, on a gentle schedule")
    add("--reverse", action="store_true", help="translate from the folder's target language to its source")
    add("--minutes", type=positive, metavar="M", help="train this long, winding the learning rate down")
    add("--tokens-per-update", type=positive_int, metavar="N", help="over all devices; sets the accumulation")
    add("--grow-by", type=positive_int, metavar="N", help="start with N encoder layers, and add N at a time")
    add("--devices", type=positive_int, metavar="N", help="GPUs to use (default: all), or ranks on a CPU")
    add("--protocol", choices=PROTOCOLS, action="append", dest="protocols", help="also score as a paper does")
    add(
        "--eval-flags",
        type=shlex.split,
        metavar="FLAGS",
        help="for a language model: those of fairseq-eval-lm",
    )
    add_user_dir(parser)
    add("--dry-run", action="store_true", help="print the commands and estimates of their cost, and stop")
    add_search_arguments(parser)
    add("--average-epochs", action="store_true", help="average only checkpoints that end an epoch")
    add(
        "--precision",
        choices=PRECISIONS,
        help="of training; auto is bf16 where the GPU has it (default: fp32)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fp16", action="store_true", help="train in float16 on GPUs")
    add("--bf16", action="store_true", help="train in bfloat16")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--average-last",
        type=positive_int,
        metavar="N",
        help="default: up to 5 from the last tenth of training",
    )
    add("--average-best", type=positive_int, metavar="N", help="by the validation metric")


parse = split_train_flags


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.run import language_model, translation

    request = request_of(**vars(args))
    if language_model.is_language_model(request):
        for split, perplexity in language_model.run(request).items():
            print(f"{split} perplexity {perplexity:.2f}")
    else:
        for name, scores in translation.run(request).items():
            print(name, scores.describe(), sep="\n")
