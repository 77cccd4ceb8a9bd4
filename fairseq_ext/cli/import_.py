"""`fairseq-ext import`: a Hugging Face model, or a checkpoint of fairseq, DLCL or DeLighT, becomes one of ours."""

import argparse
from pathlib import Path

from fairseq_ext.text.tokenizers import TOKENIZERS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import refuse_existing
from fairseq_ext.utils.options import dashed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face model's name or folder; or a checkpoint of fairseq, DLCL or DeLighT",
    )
    add("--output", type=Path, required=True, metavar="F", help="a new file")
    add("-s", "--source-lang", metavar="L", help="a Hugging Face model's default source language")
    add("-t", "--target-lang", metavar="L", help="its default target language")
    add("--prefix", metavar="TEXT", help="a T5's task prefix, for a direction that its configuration lacks")
    add("--data", type=Path, metavar="DATA", help="the folder with a checkpoint's dictionaries")
    add(
        "--tokenizer",
        choices=TOKENIZERS,
        help="what split the words before the subwords (default: Moses for BPE, none for SentencePiece)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, about in ("--bpe-codes", "BPE codes"), ("--sentencepiece-model", "SentencePiece model"):
        add(flag, type=Path, nargs="+", metavar="F", help=f"its {about}, or the source's and the target's")


def _import_pretrained(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.import_checkpoint import import_pretrained

    for name in "data", "tokenizer", "bpe_codes", "sentencepiece_model":
        if getattr(args, name):
            raise UserError(
                f"{args.model} is no checkpoint file, and a Hugging Face model brings its own vocabulary; "
                f"name the file, or drop {dashed(name)}"
            )
    checkpoint = import_pretrained(args.model, args.source_lang, args.target_lang, args.prefix)
    checkpoint.save(args.output, new=True)
    print(f"Wrote {args.output}, which translates {' to '.join(checkpoint.languages)}")
    print(checkpoint.attribution)


def _import_checkpoint(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.import_checkpoint import import_checkpoint

    if not Path(args.model).is_file():
        raise UserError(f"there is no file {args.model}")
    if not args.data:
        raise UserError(
            f"give the dictionaries of the checkpoint {args.model} with --data; "
            "for a Hugging Face model, name its folder instead"
        )
    if args.source_lang or args.target_lang or args.prefix is not None:
        raise UserError("a checkpoint knows its languages; drop -s, -t and --prefix")
    files = args.bpe_codes or args.sentencepiece_model or []
    if len(files) > 2:
        raise UserError("name one subword model, or the source's and then the target's")
    if args.tokenizer and not files:
        raise UserError("--tokenizer needs --bpe-codes or --sentencepiece-model; add one")
    subwords = ("bpe" if args.bpe_codes else "sentencepiece", files) if files else None
    checkpoint = import_checkpoint(Path(args.model), args.data, subwords, args.tokenizer)
    checkpoint.save(args.output, new=True)
    print(f"Wrote {args.output} as --arch {checkpoint.model_flags['arch']}")
    for codec in checkpoint.codecs if files else ():
        case = "lower-cased, " * codec.lowercase
        print(f"{codec.language}: {case}tokenizer {codec.tokenizer}, then {codec.subwords}")


def run(args: argparse.Namespace) -> None:
    refuse_existing(args.output)
    is_checkpoint = Path(args.model).is_file() or args.model.endswith(".pt")
    (_import_checkpoint if is_checkpoint else _import_pretrained)(args)
