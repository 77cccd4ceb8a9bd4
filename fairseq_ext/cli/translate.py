"""`fairseq-ext translate`: raw lines in, raw lines out."""

import argparse
import sys
from pathlib import Path

from fairseq_ext.api import load
from fairseq_ext.cli.arguments import add_search_arguments, add_user_dir, positive_int
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.files import refuse_existing, write_text
from fairseq_ext.utils.text import read_lines, stream_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user_dir(parser)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="model.pt, or any checkpoint of a run")
    add("--input", type=Path, metavar="F", help="UTF-8 text (default: standard input)")
    add("--output", type=Path, metavar="F", help="a new file (default: standard output)")
    add("--data", type=Path, metavar="DATA", help="the data folder, if the checkpoint carries no vocabulary")
    add("--cpu", action="store_const", const="cpu", dest="device", help="do not use a GPU")
    add(
        "--max-tokens",
        type=positive_int,
        default=argparse.SUPPRESS,
        metavar="N",
        help="source tokens a batch",
    )
    about = "translate a line sentence by sentence (default: if the model was trained on single sentences)"
    add("--split", action=argparse.BooleanOptionalAction, help=about)
    add_search_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, precision in ("--fp16", "float16"), ("--bf16", "bfloat16"), ("--int8", "int8"):
        add(
            flag,
            action="store_const",
            const=precision,
            dest="precision",
            help=f"decode in {precision} (inexact)",
        )
    parser.set_defaults(precision=Decoding.precision)


def run(args: argparse.Namespace) -> None:
    if args.output:
        refuse_existing(args.output)
    translator = load(args.model, data=args.data, device=args.device, precision=args.precision)
    search = {
        name: getattr(args, name)
        for name in ("beam", "lenpen", "max_tokens", "max_len_a", "max_len_b", "split")
        if name in args
    }
    if args.input is None and args.output is None and sys.stdin.isatty():  # answer each line as it is typed
        for number, line in enumerate(stream_lines(sys.stdin.buffer, "standard input"), 1):
            print(*translator.translate([line], first_number=number, **search), flush=True)
        return
    lines = read_lines(args.input) if args.input else stream_lines(sys.stdin.buffer, "standard input")
    text = "".join(line + "\n" for line in translator.translate(lines, progress=True, **search))
    if args.output:
        write_text(args.output, text)
    else:
        sys.stdout.buffer.write(text.encode())
