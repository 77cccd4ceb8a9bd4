"""Time fairseq-ext beside stock fairseq and CTranslate2, in alternation, on the same real batches.

    python experiments/benchmarks/speed.py --small data/tatoeba --large data/news --trained runs/stock/model.pt

Each system lives in a process of its own, so that peak memory is its own too. See docs/speed.md.
"""

import argparse
import contextlib
import importlib.util
import logging
import multiprocessing
import platform
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from systems import DLCL, OURS, STOCK, Round, Work, decoding, training
from tabulate import tabulate

from fairseq_ext.nn.ops.products import has_bf16_units

COMMON = (
    "--encoder-normalize-before --decoder-normalize-before --share-all-embeddings "
    "--dropout 0.1 --attention-dropout 0.1 --activation-dropout 0.1"
)
NARROW = (
    f"{COMMON} --decoder-layers 2 --encoder-embed-dim 128 --encoder-ffn-embed-dim 512 "
    "--encoder-attention-heads 4 --decoder-attention-heads 4"
)
DEEP = f"{COMMON} --encoder-layers 30 --decoder-layers 6"
DELIGHT = f"{OURS} --arch delight_transformer_wmt14_en_de"
SMOKE = (
    "--encoder-layers 2 --decoder-layers 1 --encoder-embed-dim 32 --encoder-ffn-embed-dim 32 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)
Setup = Callable[[], tuple[Round, Round]]


@dataclass(frozen=True)
class Case:
    title: str
    threads: int
    rounds: int
    systems: dict[str, Setup]  # the first is the one that ratios refer to


def cases(args: argparse.Namespace) -> dict[str, Case]:
    gpu, shrink = args.gpu, SMOKE if args.smoke else ""
    half = "float16" if gpu else "float32"

    def train(data: Path, size: str, tokens: int, updates: int, **systems: str) -> dict[str, Setup]:
        if gpu:  # a GPU is timed on the batches that it would be given
            tokens, updates = 4096, 20
        fp16 = {name: "--fp16" if gpu and "--bf16" not in flags else "" for name, flags in systems.items()}
        return {
            name.replace("_", " "): partial(
                training, data, f"{flags} {size} {fp16[name]} {shrink}", tokens, updates, gpu
            )
            for name, flags in systems.items()
        }

    def decode(data: Path, size: str, batch: tuple[int, int], flags: str = OURS, **options: object) -> Setup:
        return partial(decoding, data, f"{flags} {size} {shrink}", batch, gpu, **options)

    trained = partial(decode, args.small, NARROW, (64, 12), stock_checkpoint=args.trained)
    deep = partial(decode, args.large, DEEP, (32, 1), length=8 if args.smoke else 28)
    base = partial(decode, args.large, batch=(32, 1), length=8 if args.smoke else 20)
    small = {"stock": trained(flags=STOCK), "ours": trained()}
    small |= {"ours --cuda-graphs": trained(flags=f"{OURS} --cuda-graphs")} if gpu else {}
    rivals = {}
    if importlib.util.find_spec("ctranslate2"):
        small["CTranslate2"] = trained(ctranslate2=half)
        rivals = {"CTranslate2": deep(ctranslate2=half), "CTranslate2 int8": deep(ctranslate2="int8")}
    best = "" if gpu or not has_bf16_units() else "--bf16-autocast"  # as `run --precision auto` chooses
    three = {"stock": STOCK, "ours": f"{OURS} {best}", "ours_DLCL": f"{DLCL} {best}"}
    three |= {"ours_DLCL,_float32": DLCL} if best else {}
    faster = {"ours_bf16": f"{OURS} --bf16", "ours_compiled": f"{OURS} --compile-layers"} if gpu else {}
    fastest = "--cuda-graphs" if gpu else "--int8"
    depths = {f"DLCL_{layers}_layers": f"{DLCL} --encoder-layers {layers}" for layers in (30, 100, 200, 300)}
    sized = {"stock_Base": f"{STOCK} {COMMON}", "our_Base": f"{OURS} {COMMON}", "DeLighT": DELIGHT}
    sized_best = {name: flags if STOCK in flags else f"{flags} {best}" for name, flags in sized.items()}
    thin = f"{NARROW} --encoder-layers 600 --encoder-embed-dim 32 --encoder-ffn-embed-dim 64"
    blocks = {"residual": OURS, "DLCL": DLCL, "blocks_of_6": f"{DLCL} --encoder-history-block-size 6"}
    optimizers = {"Adam": f"{DLCL} {best}", "Muon": f"{DLCL} {best} --optimizer fused_muon"}
    return {
        "train-small": Case(
            "Training, 12-2, width 128",
            1,
            7,
            train(args.small, f"{NARROW} --encoder-layers 12", 2048, 2, **three),
        ),
        "train-deep": Case(
            "Training, 30-6, width 512", 1, 3, train(args.large, DEEP, 1024, 1, **three, **faster)
        ),
        "muon-small": Case(
            "Training, 12-2, width 128",
            1,
            7,
            train(args.small, f"{NARROW} --encoder-layers 12", 2048, 2, **optimizers),
        ),
        "muon-deep": Case(
            "Training, 30-6, 4,096 tokens", 1, 3, train(args.large, DEEP, 4096, 1, **optimizers)
        ),
        "memory": Case(
            "Training, 30-6, 4,096 tokens",
            2,
            1,
            train(args.large, DEEP, 4096, 1, stock=STOCK, ours_DLCL=f"{DLCL} {best}"),
        ),
        "depth": Case("Training by depth, width 128", 2, 1, train(args.small, NARROW, 1024, 1, **depths)),
        "blocks": Case("Training, 600-2, width 32", 1, 3, train(args.small, thin, 512, 1, **blocks)),
        "one-decoder-layer": Case(
            "Beam 4, width 512",
            1,
            3,
            {
                "6-6": base(size="", flags=f"{OURS} {COMMON}"),
                "12-1": base(size="", flags=f"{OURS} {COMMON} --arch deep_shallow_transformer"),
            },
        ),
        "decode-small": Case("Beam 4, trained 6-2, width 128", 2, 7, small),
        "decode-deep": Case(
            "Beam 4, 30-6, width 512",
            1,
            3,
            {
                "stock": deep(flags=STOCK),
                "ours": deep(),
                f"ours DLCL {fastest}": deep(flags=f"{DLCL} {fastest}"),
                **rivals,
            },
        ),
        "delight-train": Case(
            "Training, DeLighT beside Base", 1, 3, train(args.large, "", 512, 1, **sized_best)
        ),
        "delight-decode": Case(
            "Beam 4, DeLighT beside Base",
            1,
            3,
            {name.replace("_", " "): base(size="", flags=flags) for name, flags in sized.items()},
        ),
    }


def timed(work: Round, gpu: bool) -> tuple[Work, float]:
    start = time.perf_counter()
    done = work()
    if gpu:
        torch.cuda.synchronize()
    return done, time.perf_counter() - start


def serve(pipe: Connection, setup: Setup, threads: int, gpu: bool) -> None:
    """Set one system up, then run a round whenever asked."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    warm_up, work = setup()
    warm_up()
    pipe.send(None)
    while pipe.recv():
        done, seconds = timed(work, gpu)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send(
            (done.tokens / seconds, done.operations / seconds, torch.cuda.memory_reserved() if gpu else peak)
        )


@contextlib.contextmanager
def started(case: Case, gpu: bool) -> Iterator[dict[str, Connection]]:
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, setup in case.systems.items():
            pipes[name], theirs = context.Pipe()
            workers.append(context.Process(target=serve, args=(theirs, setup, case.threads, gpu)))
            workers[-1].start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        yield pipes
    finally:
        for worker in workers:
            worker.kill()


def product_rate(threads: int, gpu: bool) -> float:
    """Operations a second in the best of several large matrix products."""
    torch.set_num_threads(threads)
    x = torch.randn(8192, 8192, device="cuda").half() if gpu else torch.randn(1024, 1024)
    out = torch.empty_like(x)

    def product() -> Work:
        torch.mm(x, x.T, out=out)
        return Work(0, 2 * len(x) ** 3)

    return max(done.operations / seconds for done, seconds in (timed(product, gpu) for _ in range(20)))


def processor() -> str:
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name") or platform.machine()
    return f"{name} with{'' if has_bf16_units() else 'out'} bfloat16 units"


def measure(case: Case, rounds: int, gpu: bool) -> str:
    results: dict[str, list[tuple[float, float, int]]] = {name: [] for name in case.systems}
    with started(case, gpu) as pipes:
        rate, names = product_rate(case.threads, gpu), list(pipes)
        for index in range(rounds):
            for name in names[::-1] if index % 2 else names:  # so that a drift favours nobody
                pipes[name].send(True)
                results[name].append(pipes[name].recv())
    rows = []
    for name, measured in results.items():
        speeds, operations, peaks = zip(*measured, strict=True)
        ratios = [speed / first for speed, (first, _, _) in zip(speeds, results[names[0]], strict=True)]
        rows.append(
            [
                name,
                f"{statistics.median(speeds):,.0f}",
                f"{statistics.median(ratios):.2f}",
                f"{min(ratios):.2f}–{max(ratios):.2f}",
                f"{max(peaks) / 2**30:.2f}",
                f"{statistics.median(operations) / rate:.0%}" if any(operations) else "",
            ]
        )
    where = torch.cuda.get_device_name() if gpu else f"{processor()}, {case.threads} thread(s)"
    headers = ["System", "Tokens/s", "Ratio", "Spread", "Peak GiB", "Of product rate"]
    table = tabulate(rows, headers, "github", disable_numparse=True)
    return f"{case.title}; {where}, {rounds} round(s), products at {rate / 1e9:,.0f} GFLOP/s\n\n{table}\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--small", type=Path, required=True, help="a prepared folder with about 4,000 joint pieces")
    add("--large", type=Path, required=True, help="one with about 32,000, and long test sentences")
    add(
        "--trained",
        type=Path,
        help="for decode-small: a stock --arch transformer checkpoint, trained on --small",
    )
    add("--gpu", action="store_true", help="run on a GPU, in float16")
    add(
        "--cases", nargs="+", metavar="NAME", help="default: all; on a GPU, the four train- and decode- cases"
    )
    add("--rounds", type=int, help="default: each case's own")
    add("--smoke", action="store_true", help="tiny models, to test the benchmark itself")
    args = parser.parse_args()
    known = cases(args)
    chosen = args.cases or [name for name in known if not args.gpu or name.startswith(("train", "decode"))]
    if unknown := set(chosen) - set(known):
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(known)}")
    if "decode-small" in chosen and not args.trained:
        parser.error("decode-small needs --trained")
    for name in chosen:
        print(measure(known[name], args.rounds or known[name].rounds, args.gpu), flush=True)


if __name__ == "__main__":
    main()
