"""Time decoding with a trained model on real text, beside its rivals. See docs/speed.md.

    python experiments/benchmarks/decoding.py MODEL --source test.en --reference test.de --work exports

batches   all lines in one call, beside CTranslate2 if it can run MODEL, and else beside torch
single    the same, one line at a time
server    `serve` with 16 clients that each send a line at a time, beside the translator alone
generate  fairseq-generate on the test set of --data, with MODEL a stock checkpoint, beside its import

Each system has its own process, so its peak memory is its own. Their rounds alternate.
"""

import argparse
import asyncio
import contextlib
import io
import json
import logging
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import fairseq_ext
from fairseq_ext.decoding.onnx_engine.folder import read_folder
from fairseq_ext.decoding.options import Options
from fairseq_ext.decoding.pieces import Piece
from fairseq_ext.utils.processes import usable_threads
from fairseq_ext.utils.text import chunks, read_lines

BEAM, LONGEST, CLIENTS = 4, 200, 16
COMMAND = [sys.executable, "-m", "fairseq_ext"]
Round = Callable[[], tuple[float, list[str]]]  # It gives its seconds and the translations.
System = Callable[[], contextlib.AbstractContextManager[Round]]


def timed(work: Callable[[], Any], text: Callable[[Any], str] = str) -> tuple[float, list[str]]:
    started = time.perf_counter()
    found = work()
    return time.perf_counter() - started, list(map(text, found))


@contextlib.contextmanager
def ours(model: Path, lines: list[str], size: int, in_torch: bool = False) -> Iterator[Round]:
    """Search `size` lines a call, from ids to ids."""
    translator = fairseq_ext.load(model, device="cpu", compiles=not in_torch)
    calls = [[Piece(tuple(ids)) for ids in translator.source.encode(part)] for part in chunks(lines, size)]
    options = Options(beam=BEAM, max_len_a=0, max_len_b=LONGEST)

    def search() -> list[Any]:
        found = ((call, translator.hypotheses(call, options)) for call in calls)
        return [by_piece[piece][0].tokens for call, by_piece in found for piece in call]

    yield partial(timed, search, translator.target.decode)


@contextlib.contextmanager
def rival(folder: Path, onnx: Path, lines: list[str], size: int, tokens: int) -> Iterator[Round]:
    """Do the same in CTranslate2, in batches of `tokens`. Its `intra_threads` were slower, for single lines too."""
    sys.modules["torch"] = None  # Its converters would import it.
    import ctranslate2

    translator = ctranslate2.Translator(str(folder), inter_threads=usable_threads(), intra_threads=1)
    source, target = read_folder(onnx).codecs
    words = ["<s>", "<pad>", "</s>", "<unk>", *source.symbols]
    rows = [[*source.prefix, *(words[id_] for id_ in ids)] for ids in source.encode(lines)]
    ids = {word: id_ for id_, word in enumerate(target.symbols, 4)}
    options = {"beam_size": BEAM, "max_decoding_length": LONGEST, "batch_type": "tokens"}

    def search() -> list[Any]:
        calls = (
            translator.translate_batch(part, max_batch_size=tokens, **options) for part in chunks(rows, size)
        )
        return list(chain.from_iterable(calls))

    yield partial(
        timed, search, lambda found: target.decode([ids.get(word, 3) for word in found.hypotheses[0]])
    )


@contextlib.contextmanager
def alone(model: Path, lines: list[str], size: int) -> Iterator[Round]:
    """Translate raw lines as the server does, `size` a call."""
    translate = partial(fairseq_ext.load(model).translate, warn=False)
    yield partial(timed, lambda: list(chain.from_iterable(map(translate, chunks(lines, size)))))


async def _ask(port: int, lines: list[str], pair: dict[str, str]) -> list[str]:
    """Send a line a request, on connections that stay open. The client is bare, as it shares the server's cores."""
    replies, waiting = [""] * len(lines), iter(enumerate(lines))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, line in waiting:
            body = json.dumps(pair | {"q": line}).encode()
            head = b"POST /translate HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            size = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[0]
            replies[index] = json.loads(await reader.readexactly(int(size)))["translatedText"]
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return replies


@contextlib.contextmanager
def served(model: Path, lines: list[str]) -> Iterator[Round]:
    source, target = read_folder(model).codecs
    pair = {"source": source.language, "target": target.language}
    with subprocess.Popen(
        [*COMMAND, "serve", model, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            port = int(child.stderr.readline().rpartition(":")[2])
            yield partial(timed, lambda: asyncio.run(_ask(port, lines, pair)))
        finally:
            child.terminate()


@contextlib.contextmanager
def generated(data: Path, model: Path, task: str) -> Iterator[Round]:
    """Run fairseq-generate anew in each round. The seconds are its own timer's, so they include our compiling."""
    from fairseq import options
    from fairseq_cli import generate

    from fairseq_ext.corpus.folder import DataFolder

    flags = f"--task {task} --beam {BEAM} --batch-size 64 --num-workers 0 --cpu --post-process sentencepiece"
    args = options.parse_args_and_arch(
        options.get_generation_parser(), [str(data), "--path", str(model), *flags.split()]
    )
    timer, count = generate.StopwatchMeter(), len(DataFolder(data).sources("test"))
    generate.StopwatchMeter = lambda: timer

    def run() -> tuple[float, list[str]]:
        timer.reset()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            generate.main(args)
        found = dict(re.findall(r"^D-(\d+)\t\S+\t(.*)", output.getvalue(), re.MULTILINE))
        return timer.sum, [found[str(number)] for number in range(count)]

    yield run


def _made(path: Path, *words: object) -> Path | None:
    """Run a command that writes `path`, unless an earlier case has. Return None if it refuses."""
    if not path.exists():
        subprocess.run([*COMMAND, *map(str, words), "--output", path], stdout=subprocess.DEVNULL, check=False)
    return path if path.exists() else None


def systems(case: str, args: argparse.Namespace, lines: list[str]) -> dict[str, System]:
    """Return the systems of a case. Ratios refer to the first."""
    if case == "generate":
        imported = _made(args.work / "imported.pt", "import", args.model, "--data", args.data)
        return {
            "stock fairseq": partial(generated, args.data, args.model, "translation"),
            "ours": partial(generated, args.data, imported, "deep_translation"),
        }
    onnx = _made(args.work / "onnx", "export", args.model, "--int8", "--format", "onnx") or sys.exit(2)
    if case == "server":
        return {
            "translator, all lines a call": partial(alone, onnx, lines, len(lines)),
            f"translator, {CLIENTS} lines a call": partial(alone, onnx, lines, CLIENTS),
            f"server, {CLIENTS} clients": partial(served, onnx, lines),
        }
    size = 1 if case == "single" else len(lines)
    if theirs := _made(args.work / "ctranslate2", "export", args.model, "--int8", "--format", "ctranslate2"):
        found = {"CTranslate2 int8": partial(rival, theirs, onnx, lines, size, args.rival_tokens)}
    else:
        found = {"torch": partial(ours, args.model, lines, size, in_torch=True)}
    found["ours int8"] = partial(ours, onnx, lines, size)
    return found | ({"ours float32": partial(ours, args.model, lines, size)} if args.float32 else {})


def _peak() -> float:
    """Return the peak MiB of this process or of its server, on Linux. getrusage would count the parent's."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    texts = (Path(f"/proc/{process}/status").read_text() for process in ("self", *children))
    return max(int(size) for text in texts for size in re.findall(r"VmHWM:\s*(\d+)", text)) / 1024


def _work(pipe: Connection, system: System) -> None:
    """Set one system up, then run a round whenever asked."""
    logging.disable(logging.INFO)
    with system() as run:
        while pipe.recv():
            pipe.send((*run(), _peak()))


def measure(chosen: dict[str, System], rounds: int) -> dict[str, list[tuple[float, list[str], float]]]:
    """Return the seconds, translations and peak MiB of each system's rounds."""
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    results: dict[str, list[Any]] = {name: [] for name in chosen}
    try:
        for name, system in chosen.items():
            pipes[name], theirs = context.Pipe()
            workers.append(context.Process(target=_work, args=(theirs, system)))
            workers[-1].start()
            theirs.close()
        for index in range(1 + rounds):
            for name in list(pipes)[:: -1 if index % 2 else 1]:  # so that a drift favours nobody
                pipes[name].send(True)
                results[name].append(pipes[name].recv())
    finally:
        for pipe, worker in zip(pipes.values(), workers, strict=True):
            with contextlib.suppress(OSError):
                pipe.send(False)
            worker.join()
    return {name: each[1:] for name, each in results.items()}  # The first round warms up.


def table(
    results: dict[str, list[tuple[float, list[str], float]]], references: list[str], language: str
) -> str:
    from tabulate import tabulate

    from fairseq_ext.scoring import score

    rows, first = [], next(iter(results.values()))
    for name, rounds in results.items():
        ratios = [base[0] / each[0] for base, each in zip(first, rounds, strict=True)]
        _, texts, peak = rounds[-1]
        speed = len(texts) / statistics.median(each[0] for each in rounds)
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
        same = sum(map(str.__eq__, texts, first[-1][1]))
        bleu = score(texts, [references], language).bleu
        rows.append([name, f"{speed:,.1f}", ratio, f"{bleu:.2f}", f"{same} of {len(texts)}", f"{peak:,.0f}"])
    headers = ["System", "Lines/s", "Ratio", "BLEU", "As the first", "Peak MiB"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path)
    add("--source", type=Path, required=True, help="raw lines")
    add(
        "--reference",
        type=Path,
        required=True,
        help="their translations, named with the language, as in test.de",
    )
    add("--work", type=Path, required=True, help="a folder for this model's exports")
    add("--data", type=Path, help="for generate: the folder whose test set --source is")
    cases = ["batches", "single", "server"]
    add("--cases", nargs="+", choices=[*cases, "generate"], default=cases)
    add("--lines", type=int, help="use only the first N")
    add("--rounds", type=int, default=5)
    add("--float32", action="store_true", help="also time MODEL itself")
    add("--rival-tokens", type=int, default=512, help="in a batch of CTranslate2's; give its fastest")
    args = parser.parse_args()
    if "generate" in args.cases and (args.lines or not args.data):
        parser.error("generate needs --data, and takes no --lines")
    args.work.mkdir(parents=True, exist_ok=True)
    lines, references = (list(read_lines(path))[: args.lines] for path in (args.source, args.reference))
    for case in args.cases:
        if case != "generate":  # We translate equal lines once, and CTranslate2 does not.
            distinct = dict(zip(lines, references, strict=True))
            lines, references = list(distinct), list(distinct.values())
        results = measure(systems(case, args, lines), args.rounds)
        print(
            f"{case}, {usable_threads()} thread(s)\n\n{table(results, references, args.reference.suffix[1:])}\n"
        )


if __name__ == "__main__":
    main()
