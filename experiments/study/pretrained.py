"""The fine-tuning experiments of docs/pretrained.md, on t5-small. A second call resumes the first.

    python experiments/study/pretrained.py tune OUT --pairs tico19.en-fr.tmx --test newstest2014
    python experiments/study/pretrained.py deepen OUT --pairs tico19.en-fr.tmx
    python experiments/study/pretrained.py student OUT --pairs train --valid val --test test_2016_flickr

The student's pairs are the first 10,000 English-German ones of Multi30k. Flags after -- go to fairseq-train.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.cli import Parser, guarded
from fairseq_ext.cli.arguments import positive_int, split_train_flags
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring import score
from fairseq_ext.scoring.splits import score_split
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.utils.text import read_lines
from fairseq_ext.workflows import distillation
from fairseq_ext.workflows.folder import read_record
from fairseq_ext.workflows.import_checkpoint import import_pretrained
from fairseq_ext.workflows.run import pipeline
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of

ARMS = {"plain": (False, []), "deepened": (True, []), "only-added": (True, ["--only-added"])}
# T5 was trained without label smoothing, so a smoothed loss would mostly measure how fast each arm learns to hedge.
TRIAL_FLAGS = ["--label-smoothing=0", "--no-epoch-checkpoints"]


def imported(args: argparse.Namespace, target: str) -> Path:
    if not (path := args.out / f"en-{target}.pt").exists():
        import_pretrained(args.model, "en", target).save(path)
    return path


def prepared(model: Path, **sets: Any) -> Path:
    if not (folder := model.with_suffix("")).exists():
        fairseq_ext.prepare(like=model, out=folder, **sets)
    return folder


def tune(args: argparse.Namespace) -> str:
    options = {"test": args.test, "minutes": 15, "train_flags": args.train_flags}
    request = request_of(args.pairs, args.out / "tuned", imported(args, "fr"), **options)
    table = pipeline.run(plan := pipeline.plan_for(request))
    # TICO-19 has curly apostrophes and T5 writes straight ones, so BLEU rewards a mere change of style.
    data, split = plan.data(), plan.data().test_splits[-1]
    paths = (request.out / folder / f"{split}.hyp.fr" for folder in ("before", "."))
    before, after, references = (
        [line.replace("’", "'") for line in lines]
        for lines in (*map(read_lines, paths), data.references(split)[0])
    )
    return f"{table}\nWith one kind of apostrophe:\n{score(after, [references], 'fr', baseline=before).describe()}"


def trial(data: Path, start: Path, out: Path, flags: list[str]) -> dict[str, Any]:
    """Train on one core without decoding, and return the validation loss and what the updates cost."""
    if found := read_record(out / "trial.json"):
        return found
    plan = make_plan(request_of(data, out, start, tokens_per_update=512, devices=1, train_flags=flags))
    out.mkdir(exist_ok=True)
    with (out / "train.log").open("w") as log:
        environment = os.environ | plan.environment | {"OMP_NUM_THREADS": "1"}
        child = subprocess.Popen(plan.train, stdout=log, stderr=log, env=environment)
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise UserError(f"training failed; see {log.name}")
    last = store.load(plan.request.last_checkpoint)
    found = {
        "checkpoint": str(last.path),
        "rate": plan.recipe.lr,
        "loss": last.validation_score,
        "seconds": (last.record.training or {})["cpu_seconds"],
        "gigabytes": usage.ru_maxrss / 1e6,
    }
    write_json(out / "trial.json", found)
    return found


def deepen(args: argparse.Namespace) -> str:
    """Give every arm the same updates and rates. Only the rate that validates best meets the test set."""
    start, deep = imported(args, "fr"), args.out / "deep.pt"
    data = DataFolder(prepared(start, train=args.pairs))
    if not deep.exists():
        layers = 2 * store.load(start).model_flags["encoder_layers"]
        fairseq_ext.deepen(start, encoder_layers=layers, output=deep)
    rows, baseline = [], None
    for name, (deepened, flags) in ARMS.items():
        flags = [*flags, *TRIAL_FLAGS, f"--max-update={args.updates or 100}", *args.train_flags]
        trials = [
            trial(
                data.path, deep if deepened else start, args.out / f"{name}-{rate}", [*flags, f"--lr={rate}"]
            )
            for rate in args.rates
        ]
        best = min(trials, key=lambda each: each["loss"])
        lines = fairseq_ext.load(best["checkpoint"]).translate(data.sources("test"))
        bleu = score_split(lines, data, "test", baseline=baseline).sacrebleu
        baseline, p_value = baseline or lines, bleu.baseline and bleu.baseline.p_value
        losses = [each["loss"] for each in trials]
        rows.append([name, *losses, best["rate"], bleu.score, p_value, best["seconds"], best["gigabytes"]])
    return tabulate(
        rows, ["", *(f"loss at {rate}" for rate in args.rates), "rate", "BLEU", "p", "CPU s", "GB"]
    )


def student(args: argparse.Namespace) -> str:
    teacher = imported(args, "de")
    results = fairseq_ext.distill(
        teacher,
        data=prepared(teacher, train=args.pairs, valid=args.valid, test=args.test),
        out=args.out / "student",
        keep_decoder_layers=1,
        teacher_beam=1,
        beam=1,
        train_flags=[f"--max-update={args.updates or 500}", *args.train_flags],
    )
    return distillation.table(results)


def main(argv: list[str]) -> None:
    experiments = {each.__name__: each for each in (tune, deepen, student)}
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("experiment", choices=experiments)
    add("out", type=Path, metavar="OUT")
    add("--model", default="google-t5/t5-small", help="a Hugging Face model's name or folder")
    add("--pairs", required=True, help="the training set")
    add("--valid", help="the student's validation set")
    add("--test", nargs="+", default=[], help="test sets")
    add("--updates", type=positive_int, help="of deepen (default: 100) and student (default: 500)")
    add("--rates", type=float, nargs="+", default=[1e-3, 3e-3], help="those that deepen tries in each arm")
    args = split_train_flags(parser, argv)
    args.out.mkdir(parents=True, exist_ok=True)
    print(experiments[args.experiment](args))


if __name__ == "__main__":
    sys.exit(guarded(lambda: main(sys.argv[1:])))
