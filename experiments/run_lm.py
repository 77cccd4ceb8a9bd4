"""For the language-model recipes, what `fairseq-ext run` is for translation: train or resume, then score."""

import argparse
import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fairseq_ext.cli import Parser, guarded
from fairseq_ext.cli.arguments import positive_int, split_train_flags
from fairseq_ext.corpus.dictionary import read_dictionary
from fairseq_ext.plugin.loading import build_model, dictionary_of, parse_training_flags
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.workflows import devices
from fairseq_ext.workflows.commands import execute, script, shown
from fairseq_ext.workflows.folder import locked, wait_for_leader
from fairseq_ext.workflows.progress import Progress, TrainingProgress
from fairseq_ext.workflows.run.plan import MAX_TOKENS, check_fp16

logger = logging.getLogger("fairseq_ext.run_lm")
LARGEST_ROUNDING = 0.1  # of the tokens per update
DERIVED_FLAGS = ("--update-freq", "--batch-size", "--distributed-world-size", "--save-dir")


def batching(tokens_per_update: int, ranks: int, sample: int, max_tokens: int) -> tuple[int, int]:
    """(--max-tokens, --update-freq). A batch holds whole samples, so the total may be rounded."""
    if not 0 < sample <= max_tokens:
        raise UserError(f"--max-tokens {max_tokens} has no room for a sample of {sample} tokens; raise it")
    samples, update_freq = devices.accumulation(
        max(tokens_per_update // sample, 1), ranks, max_tokens // sample
    )
    batch = max(samples, 1) * sample
    total = ranks * batch * update_freq
    if abs(total / tokens_per_update - 1) > LARGEST_ROUNDING:
        raise UserError(
            f"{ranks} devices with samples of {sample} make {total} tokens per update, not {tokens_per_update}; "
            "change the devices, or --tokens-per-update"
        )
    logger.info(
        "%d tokens per update = %d device(s) x %d tokens x %d accumulated", total, ranks, batch, update_freq
    )
    return batch, update_freq


def perplexity(command: Sequence[str], log: Path, lock: int) -> float:
    log.unlink(missing_ok=True)
    os.environ.pop("RANK", None)  # or, under torchrun, fairseq-eval-lm would wait for the other ranks
    execute(command, log, Progress(), {}, lock)
    if found := re.search(r"Perplexity: (\S+)", log.read_text(encoding="utf-8", errors="replace")):
        return float(found[1])
    raise UserError(f"{log} holds no perplexity; free some space and run again")


def run(args: argparse.Namespace) -> None:
    for flag in args.train_flags:
        if flag.partition("=")[0] in DERIVED_FLAGS:
            raise UserError(f"{flag} follows from --tokens-per-update, --devices and OUT; set those instead")
    checkpoints, results = args.out / "checkpoints", args.out / "results.json"
    if results.exists() and not (checkpoints / "checkpoint_last.pt").exists():
        raise UserError(f"{results} exists, with no checkpoint to resume from; choose another OUT")
    flags = [str(args.data), "--task=language_modeling", f"--arch={args.arch}", f"--save-dir={checkpoints}"]
    flags += ["--no-epoch-checkpoints", "--log-format=json", "--log-interval=20"]
    flags += ["--ddp-backend=legacy_ddp"]  # the adaptive loss refuses the default
    flags += ["--required-batch-size-multiple=1"]  # or fairseq would shrink the batches
    flags += [*args.precision, *args.train_flags]

    asked = parse_training_flags(flags)
    gpus = 0 if asked.cpu else torch.cuda.device_count()
    check_fp16(asked, gpus > 0, args.dry_run)
    with torch.device("meta"):  # shows a mistake before anything is written
        build_model(asked, [dictionary_of(read_dictionary(args.data / "dict.txt"))])
    ranks = devices.find(gpus, args.devices)
    batch, update_freq = batching(
        args.tokens_per_update, ranks.ranks, asked.tokens_per_sample, asked.max_tokens or MAX_TOKENS
    )
    flags += [
        f"--max-tokens={batch}",
        f"--update-freq={update_freq}",
        f"--distributed-world-size={ranks.ranks}",
    ]
    flags.insert(1, f"--num-workers={int(gpus > 0)}")  # before the user's

    train = [*ranks.launcher, script("fairseq-train"), *flags]
    test = [script("fairseq-eval-lm"), str(args.data), f"--path={checkpoints / 'checkpoint_best.pt'}"]
    test += ["--gen-subset=test", "--log-format=none", *args.eval_flags, *([] if gpus else ["--cpu"])]
    test += ["--num-workers=0"]  # the context is carried from each batch to the next
    commands = [shown(train, ranks.environment), shown(test, {})]
    if args.dry_run:
        print(*commands, sep="\n")
        return
    if not ranks.leader:
        execute(train, None, Progress(), ranks.environment, None)
        wait_for_leader(args.out)
        return

    with locked(args.out) as lock:
        progress = TrainingProgress(asked, seconds_before=0.0)
        execute(train, args.out / "train.log", progress, ranks.environment, lock)
        results.unlink(missing_ok=True)  # it must never describe another checkpoint
        found = perplexity(test, args.out / "eval-test.log", lock)
        write_json(results, {"perplexity": found, "arch": args.arch, "commands": commands})
    print(f"test perplexity {found:.2f}")


def main(argv: Sequence[str]) -> int:
    parser = Parser(description=__doc__, epilog="Flags after -- go to fairseq-train.", allow_abbrev=False)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder from fairseq-preprocess --only-source")
    add("--arch", required=True, metavar="A", help="the architecture")
    add("--out", type=Path, required=True, metavar="DIR", help="receives checkpoints/ and results.json")
    add("--tokens-per-update", type=positive_int, required=True, metavar="N", help="over all devices")
    add("--eval-flags", type=shlex.split, required=True, metavar="FLAGS", help="those of fairseq-eval-lm")
    add("--devices", type=positive_int, metavar="N", help="GPUs to use (default: all), or ranks on a CPU")
    add("--dry-run", action="store_true", help="print the commands and stop")
    add = parser.add_mutually_exclusive_group().add_argument
    for flag, name in ("--fp16", "float16"), ("--bf16", "bfloat16"):
        add(flag, action="store_const", const=[flag], default=[], dest="precision", help=f"train in {name}")
    return guarded(lambda: run(split_train_flags(parser, list(argv))))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", stream=sys.stderr, force=True)  # fairseq has set its own
    sys.exit(main(sys.argv[1:]))
