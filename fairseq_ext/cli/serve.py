"""`fairseq-ext serve`: translation over HTTP, with LibreTranslate's interface."""

import argparse
import os
import re

from fairseq_ext.api import load_directions
from fairseq_ext.cli.arguments import positive_int
from fairseq_ext.cli.decoding import add_decoding_arguments, add_model_arguments, opening, searching
from fairseq_ext.utils.errors import UserError

KEY_VARIABLE = "FAIRSEQ_EXT_API_KEY"


def origin(text: str) -> str:
    """Spell an origin as browsers send it."""
    if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/*\s]+/?", text):
        raise argparse.ArgumentTypeError(f"{text} is no origin; give one such as https://example.org, or '*'")
    return text.lower().removesuffix("/")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "checkpoints or ONNX folders; a multilingual one serves all its pairs")
    add = parser.add_argument
    about = "the address to listen on (default: %(default)s, this machine alone)"
    add("--host", default="127.0.0.1", metavar="H", help=about)
    add("--port", type=int, default=5000, metavar="N", help="0 takes a free one (default: %(default)s)")
    about = f"demand this key; ${KEY_VARIABLE} gives it too, and keeps it out of the process list"
    add("--api-key", default=os.environ.get(KEY_VARIABLE), metavar="KEY", help=about)
    about = "let web pages from this origin, or from '*', call the server; repeat for more"
    add("--allow-origin", type=origin, action="append", default=[], dest="origins", metavar="URL", help=about)
    about = "on loopback, also answer to this Host header, such as a reverse proxy's; repeat for more"
    add("--allow-host", action="append", default=[], dest="hosts", metavar="NAME", help=about)
    about = "the most characters in a request (default: %(default)s)"
    add("--max-characters", type=positive_int, default=10_000, metavar="N", help=about)
    about = "the most requests that wait for a model (default: %(default)s)"
    add("--max-queue", type=positive_int, default=256, metavar="N", help=about)
    # A sample would depend on the other requests in its batch.
    add_decoding_arguments(parser, without=("sampling", "sampling_topk", "sampling_topp", "seed"))


def run(args: argparse.Namespace) -> None:
    from fairseq_ext.serving.server import listen, serve

    search = searching(args)
    if args.api_key == "" or not args.host:
        raise UserError(f"--host, --api-key or ${KEY_VARIABLE} is empty; give it a value, or leave it out")
    with listen(args.host, args.port) as listener:
        translators = [each for path in args.models for each in load_directions(path, **opening(args))]
        names = "api_key", "max_characters", "max_queue", "host", "hosts", "origins"
        serve(translators, listener, search, **{name: getattr(args, name) for name in names})
