"""An imported T5 beside transformers, English to German at beam 4: sacreBLEU, speed and peak memory.

    pip install transformers
    python experiments/benchmarks/pretrained.py bleu newstest2014.en newstest2014.de OUT
    python experiments/benchmarks/pretrained.py speed newstest2014.en newstest2014.de OUT

transformers and our `torch` engine get whole lines, the same batches and the model's own search settings. `default`
is `translate` as it comes: it splits sentences, protects spans, and moves to ONNX Runtime.

`bleu` keeps each system's translations in OUT, and translates again only if they are missing. `speed` times a sample
in alternating rounds, each in a new process. The time leaves out loading, and the memory includes it.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import sacrebleu
from tabulate import tabulate

import fairseq_ext
from fairseq_ext.decoding.pieces import batches
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.files import write_text
from fairseq_ext.utils.processes import usable_threads
from fairseq_ext.utils.text import read_lines

T = TypeVar("T")
Translate = Callable[[list[str]], list[str]]


def load_default(args: argparse.Namespace) -> Translate:
    return fairseq_ext.load(args.out / "model.pt", device="cpu").translate


def load_torch(args: argparse.Namespace) -> Translate:
    translator = fairseq_ext.load(args.out / "model.pt", device="cpu", compiles=False)
    return lambda lines: translator.translate(lines, split=False, protect=False, max_tokens=args.max_tokens)


def load_transformers(args: argparse.Namespace) -> Translate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.set_num_threads(usable_threads())
    tokenizer, model = (
        AutoTokenizer.from_pretrained(args.model),
        AutoModelForSeq2SeqLM.from_pretrained(args.model),
    )
    settings = dict(model.config.task_specific_params["translation_en_to_de"])
    prefix = settings.pop("prefix")

    @torch.inference_mode()
    def translate(lines: list[str]) -> list[str]:
        lengths, found = dict(zip(lines, map(len, tokenizer(lines).input_ids), strict=True)), {}
        for batch in batches(list(lengths), lengths.__getitem__, args.max_tokens):
            inputs = tokenizer([prefix + line for line in batch], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, **settings)
            texts = tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            found.update(zip(batch, texts, strict=True))
        return [found[line] for line in lines]

    return translate


SYSTEMS = {"transformers": load_transformers, "torch": load_torch, "default": load_default}


class Run(NamedTuple):
    translations: list[str]
    seconds: float
    megabytes: float


def run(system: str, args: argparse.Namespace, lines: list[str]) -> Run:
    translate = SYSTEMS[system](args)
    start = time.perf_counter()
    translations = translate(lines)
    return Run(
        translations, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    )


def apart(function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a new process, which inherits no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def import_model(args: argparse.Namespace) -> None:
    from fairseq_ext.workflows.import_checkpoint import import_pretrained

    import_pretrained(args.model, "en", "de").save(args.out / "model.pt")


def compare_bleu(args: argparse.Namespace, lines: list[str]) -> None:
    references, outputs, metric = list(read_lines(args.reference)), [], sacrebleu.BLEU()
    for system in SYSTEMS:
        if not (path := args.out / f"{system}.de").exists():
            result = apart(run, system, args, lines)
            write_text(path, "".join(f"{line}\n" for line in result.translations))
            print(f"{system}: {result.seconds:.0f} s, and a peak of {result.megabytes:.0f} MB")
        outputs.append(list(read_lines(path)))
        bleu, equal = (
            metric.corpus_score(outputs[-1], [references]),
            sum(map(str.__eq__, outputs[0], outputs[-1])),
        )
        print(f"{system}: {bleu}; {equal} of {len(lines)} lines equal transformers'", flush=True)
    print(metric.get_signature())


def compare_speed(args: argparse.Namespace, lines: list[str]) -> None:
    sample = lines[:: args.every]
    rounds = [[apart(run, system, args, sample) for system in SYSTEMS] for _ in range(args.rounds)]
    rows = []
    for system, runs in zip(SYSTEMS, zip(*rounds, strict=True), strict=True):
        rate = len(sample) / statistics.median(each.seconds for each in runs)
        ratios = (
            f"{theirs.seconds / ours.seconds:.2f}" for ours, (theirs, *_) in zip(runs, rounds, strict=True)
        )
        rows.append([system, rate, ", ".join(ratios), max(each.megabytes for each in runs)])
    print(f"{len(sample)} lines on {usable_threads()} threads")
    print(tabulate(rows, ("", "Lines/s", "Ratio by round", "Peak MB"), "github", ("", ".1f", "", ".0f")))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("what", choices=("bleu", "speed"))
    for name in "source", "reference", "out":
        add(name, type=Path)
    add("--model", default="google-t5/t5-small")
    add("--max-tokens", type=int, default=Decoding.max_tokens, help="source tokens in a batch")
    add("--every", type=int, default=15, metavar="N", help="time every Nth line")
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if not (args.out / "model.pt").exists():
        apart(import_model, args)
    (compare_bleu if args.what == "bleu" else compare_speed)(args, list(read_lines(args.source)))


if __name__ == "__main__":
    main()
