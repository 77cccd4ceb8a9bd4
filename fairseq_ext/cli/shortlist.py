"""`fairseq-ext shortlist`: store in a model the target words that each source word makes likely."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import add_user_dir, positive_int
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import refuse_existing

MOST_WORDS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user_dir(parser)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="model.pt; its weights stay as they are")
    add("--data", type=Path, required=True, metavar="DATA", help="the folder that it was trained on")
    add("--output", type=Path, metavar="F", help="a new file (default: MODEL itself)")
    add(
        "--best",
        type=positive_int,
        default=100,
        metavar="N",
        help="for each source word (default: %(default)s)",
    )
    add(
        "--frequent",
        type=positive_int,
        default=500,
        metavar="N",
        help="always allowed (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from fairseq_ext.checkpoints import store
    from fairseq_ext.checkpoints.loading import require_ours
    from fairseq_ext.checkpoints.vocabulary import data_folder, translation_codecs, translation_pairs
    from fairseq_ext.corpus.lexicon import likely_words
    from fairseq_ext.decoding.shortlist import Shortlist

    if args.output:
        refuse_existing(args.output)
    if args.best > MOST_WORDS:
        raise UserError(f"--best is {args.best}, but must be at most {MOST_WORDS}")
    require_ours(checkpoint := store.load(args.model))
    translation_pairs(checkpoint, args.data)  # Only a translation model can have a shortlist.
    data = data_folder(checkpoint, args.data)
    if checkpoint.prompts:  # An imported model may have many directions, and the words suit only the data's.
        pair = {"source_lang": data.source_lang, "target_lang": data.target_lang}
        if not args.output:
            raise UserError(
                f"with a shortlist, {args.model} would translate only {'-'.join(pair.values())}; give --output"
            )
        checkpoint.codecs, checkpoint.record.prompts = list(translation_codecs(checkpoint, args.data)), None
        checkpoint.state["cfg"]["task"].update(pair)
    shortlist = Shortlist(*likely_words(data, "train", args.best, args.frequent))
    checkpoint.record.shortlist = {name: torch.from_numpy(each) for name, each in shortlist._asdict().items()}
    checkpoint.save(args.output or args.model, new=bool(args.output))
    print(f"Wrote a shortlist into {args.output or args.model}; decode with --shortlist")
