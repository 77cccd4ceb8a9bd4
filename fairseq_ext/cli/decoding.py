"""The arguments of the commands that open a model and decode with it."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from fairseq_ext.cli.arguments import (
    add_direction,
    add_options,
    add_user_dir,
)
from fairseq_ext.decoding.options import Options
from fairseq_ext.text.glossary import Glossary
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.options import options_of

UNSET = argparse.SUPPRESS  # so that the library's default applies
_MODELS = "model.pt, any checkpoint, or an ONNX folder; several are an ensemble"


def add_model_arguments(parser: argparse.ArgumentParser, about: str = _MODELS) -> None:
    add_user_dir(parser)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL", help=about)
    add_direction(parser)
    add("--data", type=Path, metavar="DATA", help="the data folder, if the checkpoint carries no vocabulary")
    add("--cpu", action="store_const", const="cpu", dest="device", help="do not use a GPU")
    add_options(parser, Options, "max_tokens")
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, precision in ("--fp16", "float16"), ("--bf16", "bfloat16"), ("--int8", "int8"):
        add(flag, action="store_const", const=precision, dest="precision", help=f"in {precision} (inexact)")
    parser.set_defaults(precision=Decoding.precision)


def add_decoding_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    skipped = {"nbest", "max_tokens", *without}
    add_options(parser, Options, *(name for name in options_of(Options) if name not in skipped))
    add_protection_arguments(parser.add_argument)


def add_protection_arguments(add: Callable[..., object]) -> None:
    about = "give numbers, URLs, tags, placeholders, list markers and the like to the model as they are"
    add("--no-protect", action="store_false", dest="protect", default=UNSET, help=about)
    about = "also keep whatever this regular expression matches unchanged; may be given several times"
    add("--protect-pattern", action="append", default=UNSET, metavar="REGEX", help=about)


def opening(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `load`."""
    return {
        name: getattr(args, name) for name in ("data", "device", "precision", "source_lang", "target_lang")
    }


def searching(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `translate`, checked before any model is loaded."""
    found = {item.name: getattr(args, item.name) for item in fields(Options) if item.name in args}
    Options(**found)
    return found | {"terms": Glossary.read(Path(args.terms))} if "terms" in args else found
