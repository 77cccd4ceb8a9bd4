"""`fairseq-ext export`: a translation model becomes a CTranslate2 folder."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import add_user_dir
from fairseq_ext.utils.files import refuse_existing, whole_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user_dir(parser)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="model.pt, or any checkpoint of a run")
    add("--format", required=True, choices=["ctranslate2"], help="what to write")
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--quantization", choices=["int8", "float16", "bfloat16"], help="round the weights (inexact)")
    add("--data", type=Path, metavar="DATA", help="the data folder, if the checkpoint carries no vocabulary")


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.checkpoints import store
    from fairseq_ext.checkpoints.loading import restore_model
    from fairseq_ext.checkpoints.vocabulary import codecs
    from fairseq_ext.export import ctranslate2 as export

    refuse_existing(args.output)
    export.require_ctranslate2()
    state = store.load(args.model)
    model = restore_model(state, args.model)
    export.check_exportable(model)
    source, target = codecs(state, args.model, args.data)
    with whole_folder(args.output) as draft:
        gap = export.write_ctranslate2(model, source.symbols, target.symbols, draft, args.quantization)
        export.write_text_processing(source, target, draft)
    print(f"Wrote {args.output}; its log-probabilities are within {gap:.1e} of the model's on a test batch")
