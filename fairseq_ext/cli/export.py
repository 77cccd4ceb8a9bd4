"""`fairseq-ext export`: a translation model becomes a folder for ONNX Runtime or CTranslate2."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import add_direction, add_user_dir
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import refuse_existing, whole_folder, write_text

QUANTIZATIONS = {"onnx": ("int8", "int8-output"), "ctranslate2": ("int8", "float16", "bfloat16")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user_dir(parser)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="model.pt, or any checkpoint of a run")
    add("--format", required=True, choices=list(QUANTIZATIONS), help="onnx takes every architecture")
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    add_direction(parser)
    add("--data", type=Path, metavar="DATA", help="the data folder, if the checkpoint carries no vocabulary")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--int8", action="store_const", const="int8", dest="quantization", help="8-bit weights (inexact)")
    add(
        "--quantization",
        choices=list(dict.fromkeys(each for names in QUANTIZATIONS.values() for each in names)),
        help="int8-output (onnx) quantises the output layer alone; float16 and bfloat16 are for ctranslate2",
    )


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.checkpoints import store
    from fairseq_ext.checkpoints.loading import restore_model
    from fairseq_ext.checkpoints.vocabulary import translation_codecs
    from fairseq_ext.decoding.translator import shortlist_of, splits_sentences
    from fairseq_ext.export import ctranslate2

    refuse_existing(args.output)
    if args.quantization not in (None, *QUANTIZATIONS[args.format]):
        raise UserError(
            f"--format {args.format} has no {args.quantization}; drop --quantization, or use --int8"
        )
    if args.format == "ctranslate2":
        ctranslate2.require_ctranslate2()
    checkpoint = store.load(args.model)
    model, shortlist = restore_model(checkpoint), shortlist_of(checkpoint)
    if args.format == "ctranslate2":
        ctranslate2.check_exportable(model)
    source, target = translation_codecs(checkpoint, args.data, args.source_lang, args.target_lang)
    generation = checkpoint.record.generation
    with whole_folder(args.output) as draft:
        if args.format == "onnx":
            from fairseq_ext.export.onnx import write_onnx

            splits, ratio = splits_sentences(checkpoint, source), checkpoint.record.length_ratio
            precision = args.quantization or "float32"
            gap = write_onnx(model, (source, target), draft, precision, shortlist, splits, ratio, generation)
        else:
            gap = ctranslate2.write_ctranslate2(
                model, source.symbols, target.symbols, draft, args.quantization, source.prefix
            )
            ctranslate2.write_text_processing(source, target, draft, generation)
            if shortlist:
                ctranslate2.write_vmap(shortlist, source.symbols, target.symbols, draft)
        if checkpoint.attribution:
            write_text(draft / "NOTICE.txt", f"{checkpoint.attribution}\n")
    # Rounding moves the least likely words most, so the largest gap says nothing of a quantised model.
    checked = f"; its log-probabilities are within {gap:.1e} of the model's on a test batch"
    print(f"Wrote {args.output}{'' if args.quantization else checked}")
