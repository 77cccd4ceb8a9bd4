"""`fairseq-ext study DATA --out OUT`, with the list of systems beside this file as its default."""

import sys
from pathlib import Path

from fairseq_ext.cli import Parser, guarded, study


def main(argv: list[str]) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    study.add_options(parser)
    parser.set_defaults(systems=Path(__file__).with_name("systems.ini"))
    study.run(study.parse(parser, argv))


if __name__ == "__main__":
    sys.exit(guarded(lambda: main(sys.argv[1:])))
