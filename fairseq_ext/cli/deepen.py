"""`fairseq-ext deepen`: more encoder layers for a trained model, with the same logits."""

import argparse
from pathlib import Path

from fairseq_ext.cli.arguments import add_user_dir, positive_int
from fairseq_ext.workflows.api import deepen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_user_dir(parser)
    parser.epilog = (
        "Train it with `run --from F`; `-- --only-added` then leaves the other weights as they are."
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.pt or a checkpoint, trained here or imported")
    add("--encoder-layers", type=positive_int, required=True, metavar="N", help="the new depth")
    add("--connection", choices=["dlcl"], help="also let each layer read a learned mix of all those below it")
    add("--output", type=Path, required=True, metavar="F", help="a new file")


def run(args: argparse.Namespace) -> None:
    deepen(args.model, encoder_layers=args.encoder_layers, connection=args.connection, output=args.output)
    print(f"Wrote {args.output}, with {args.encoder_layers} encoder layers and the same logits")
