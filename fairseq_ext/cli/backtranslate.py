"""`fairseq-ext backtranslate`: text of one language becomes synthetic pairs."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import positive_int
from fairseq_ext.cli.decoding import add_decoding_arguments, add_model_arguments, opening, searching
from fairseq_ext.workflows.api import backtranslate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "MODEL translates out of the input's language, as from `run --reverse`. Run it again to resume."
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add("--input", type=Path, required=True, metavar="F", help="UTF-8 text, a sentence on each line")
    add("--out", type=Path, required=True, metavar="PREFIX", help="writes PREFIX.L for both languages")
    add("--devices", type=positive_int, metavar="N", help="GPUs, or processes on a CPU (default: all)")
    add_decoding_arguments(parser)


def run(args: argparse.Namespace) -> None:
    synthetic, real = backtranslate(
        args.models, input=args.input, out=args.out, devices=args.devices, **opening(args), **searching(args)
    )
    print(f"Wrote {synthetic} and {real}; give {args.out} to `prepare --train`, with a tag")
