"""Train a list of systems over seeds at equal cost, and compare them. Run it again to resume.

    python experiments/study/compare.py DATA OUT [--updates N] [--seeds 1 2] [--jobs N] [-- FAIRSEQ-TRAIN FLAGS]

Writes OUT/table.md, study.json, quality.png and curves.png. docs/study.md describes the method.
"""

import argparse
import logging
import sys
from pathlib import Path

from entrants import check_flags, choose, read_systems
from pinning import pin

from fairseq_ext.cli import Parser, guarded
from fairseq_ext.cli.arguments import positive, positive_int, split_train_flags
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json, write_text
from fairseq_ext.workflows.folder import locked


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder from `fairseq-ext prepare`")
    add("out", type=Path, metavar="OUT")
    add(
        "--systems",
        type=Path,
        default=Path(__file__).with_name("systems.ini"),
        metavar="F",
        help="your own list",
    )
    add("--only", nargs="+", metavar="NAME", help="these systems, and those that they refer to")
    add("--seeds", type=positive_int, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--tokens-per-update", type=positive_int, default=1024, metavar="N", help="default: %(default)s")
    add("--jobs", type=positive_int, default=1, metavar="N", help="runs at once, sharing the cores")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--updates", type=positive_int, default=1000, metavar="N", help="of each run (default: %(default)s)")
    add("--minutes", type=positive, metavar="M", help="equal time in place of equal updates")
    return split_train_flags(parser, argv)


def main(argv: list[str]) -> None:
    args = parse(argv)
    systems = read_systems(args.systems)
    systems = choose(systems, args.only or list(systems))
    data, seeds = DataFolder(args.data), list(dict.fromkeys(args.seeds))
    if not data.target_codec.subwords:
        raise UserError(f"{args.data} has no raw text to score against; make it with `fairseq-ext prepare`")
    check_flags(flags := tuple(args.train_flags), "after --")
    from trials import Budget, Trial, train_all

    budget = Budget(None if args.minutes else args.updates, args.minutes, args.tokens_per_update, flags)
    logging.getLogger("fairseq_ext.workflows.run.plan").setLevel(logging.WARNING)
    for system in systems.values():
        Trial(system, system.rates[0], seeds[0], args.data, args.out, budget).check()
    with locked(args.out):
        settings = {
            "the data": data.fingerprint(),
            "--updates": budget.updates,
            "--minutes": budget.minutes,
            "--tokens-per-update": budget.tokens_per_update,
            "--jobs": args.jobs,  # it decides the threads of a run, and so its time
            "the flags after --": list(flags),
        }
        pin(args.out / "budget.json", settings)
        entries = train_all(systems, seeds, args.data, args.out, budget, args.jobs)
        from figures import draw_curves, draw_quality
        from measures import measure
        from tables import markdown

        study = measure(entries, data, budget)
        write_json(args.out / "study.json", study)
        write_text(args.out / "table.md", table := markdown(study))
        draw_quality(study, args.out / "quality.png")
        draw_curves(study, args.out / "curves.png")
    print(table, end="")


if __name__ == "__main__":
    sys.exit(guarded(lambda: main(sys.argv[1:])))
