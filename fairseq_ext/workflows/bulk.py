"""Resumable decoding of more lines than fit in memory, on every device.

The input is cut into parts of a fixed size. Each part's output is a file that appears whole, and a resume skips it.
"""

import dataclasses
import functools
import hashlib
import logging
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fairseq_ext.api import load
from fairseq_ext.checkpoints import store
from fairseq_ext.decoding import pieces
from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.onnx_engine.folder import read_folder
from fairseq_ext.decoding.options import Options
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.extensions import load_user_dir, user_dirs
from fairseq_ext.utils.files import write_text
from fairseq_ext.utils.processes import end_with_parent
from fairseq_ext.utils.text import chunks

logger = logging.getLogger(__name__)
PART_LINES = 5000
_SECONDS_BETWEEN_LINES = 30


def _fingerprint(model: Path) -> str:
    if not model.is_dir():
        return store.load(model).fingerprint()
    return hashlib.sha256(
        b"".join(hashlib.sha256(path.read_bytes()).digest() for path in sorted(model.glob("*.*")))
    ).hexdigest()[:16]


def _length_ratio(model: Path) -> float:
    return (read_folder(model).facts if model.is_dir() else store.load(model).record).length_ratio


@dataclasses.dataclass(frozen=True)
class Work:
    """The models to decode with, and how to search."""

    models: Sequence[Path]
    search: dict[str, Any]  # The fields of `Options`.
    data: Path | None = None
    device: str | None = None
    precision: str = Decoding.precision
    source_lang: str | None = None
    target_lang: str | None = None
    on_ids: bool = False  # Whether lines hold token ids in place of text.

    def open(self, device: str | None = None) -> LineTranslator:
        return load(
            self.models,
            data=self.data,
            device=device or self.device,
            precision=self.precision,
            source_lang=self.source_lang,
            target_lang=self.target_lang,
        )

    def settings(self) -> dict[str, Any]:
        """The settings that shape the output, which a resume must keep."""
        options = Options(**self.search)
        if options.max_len_a is None:
            options = dataclasses.replace(options, max_len_a=max(map(_length_ratio, self.models)))
        glossary = options.glossary()
        return {
            "the models' weights": list(map(_fingerprint, self.models)),
            "the precision": self.precision,
            "the lines in a part": PART_LINES,
            **options.flags(),
            "--terms": glossary and glossary.fingerprint(),
        }


def translate_ids(
    translator: LineTranslator, rows: Sequence[list[int]], options: Options, first_number: int = 1
) -> list[list[int]]:
    """Translate rows of ids, without end symbols. A translation that the length limit cut comes back empty."""
    by_row = [
        list(map(pieces.Piece, pieces.cut(ids, translator.source, translator.longest, number)))
        for number, ids in enumerate(rows, first_number)
    ]
    found = translator.hypotheses([piece for row in by_row for piece in row], options)
    best = ([found[piece][0] for piece in row] for row in by_row)
    return [
        []
        if any(part.cut for part in parts)
        else [id_ for part in parts for id_ in part.tokens[:-1].tolist()]
        for parts in best
    ]


class _Worker:
    def __init__(self, work: Work, device: str | None) -> None:
        self.work, self.device = work, device

    @functools.cached_property
    def translator(self) -> LineTranslator:
        return self.work.open(self.device)

    def __call__(self, lines: list[str], first_number: int, path: Path) -> int:
        if self.work.on_ids:
            rows = [list(map(int, line.split())) for line in lines]
            rows = translate_ids(
                self.translator, rows, self.translator.options(**self.work.search), first_number
            )
            found = [" ".join(map(str, ids)) for ids in rows]
        else:
            searched = self.translator.search(lines, first_number=first_number, **self.work.search)
            found = ["" if best.cut else best.text for best, *_ in searched]  # `prepare` drops a blank line.
        write_text(path, "".join(line + "\n" for line in found))
        return len(found)


_worker: _Worker  # Each process of the pool has one.


def _start_worker(work: Work, devices: Any, threads: int, extensions: Sequence[Path]) -> None:
    global _worker
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # ONNX Runtime reads this.
    for folder in extensions:
        load_user_dir(folder)
    _worker = _Worker(work, devices.get())


def _decode_in_worker(*part: Any) -> int:
    return _worker(*part)


def _devices(work: Work, wanted: int | None) -> list[str]:
    """Name a device for each process. On a CPU, a process for each thread is faster than one with all."""
    on_cpu = work.device == "cpu" or work.precision == "int8" or work.models[0].is_dir()
    gpus = 0 if on_cpu else torch.cuda.device_count()
    if not gpus:
        return ["cpu"] * (wanted or torch.get_num_threads())
    if work.device not in (None, "cuda"):
        return [str(work.device)]
    if (wanted or gpus) > gpus:
        raise UserError(f"--devices {wanted}, but this machine has {gpus} GPUs; lower it")
    return [f"cuda:{index}" for index in range(wanted or gpus)]


def _in_pool(work: Work, devices: list[str], parts: Iterable[tuple[list[str], int, Path]]) -> Iterator[int]:
    """Decode the parts in a pool of processes, and yield the size of each that is done."""
    context = multiprocessing.get_context("spawn")
    free = context.Queue()
    for device in devices:
        free.put(device)
    threads = max(torch.get_num_threads() // len(devices), 1)
    pool = ProcessPoolExecutor(len(devices), context, _start_worker, (work, free, threads, user_dirs()))
    waiting: deque[Future[int]] = deque()
    try:
        for part in parts:
            waiting.append(pool.submit(_decode_in_worker, *part))
            if len(waiting) > 2 * len(devices):
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool:
        raise UserError(
            "a decoding process died (if for lack of memory, lower --max-tokens); the same command continues"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def decode(work: Work, lines: Iterable[str], total: int, folder: Path, devices: int | None) -> list[Path]:
    """Write the parts that `folder` lacks, and return all of them in order. The caller holds its lock."""
    paths = [folder / f"part-{start // PART_LINES:06d}.txt" for start in range(0, total, PART_LINES)]
    missing = {path for path in paths if not path.exists()}
    parts = (
        (part, index * PART_LINES + 1, path)
        for index, (part, path) in enumerate(zip(chunks(lines, PART_LINES), paths, strict=True))
        if path in missing
    )
    chosen = _devices(work, devices)[: len(missing)]
    done = sum(
        min(PART_LINES, total - index * PART_LINES) for index, path in enumerate(paths) if path not in missing
    )
    logger.info(
        "decoding %s of %s lines on %s", f"{total - done:,}", f"{total:,}", ", ".join(chosen) or "no device"
    )
    alone = _Worker(work, next(iter(chosen), None))
    sizes = _in_pool(work, chosen, parts) if len(chosen) > 1 else (alone(*part) for part in parts)
    reported = started = time.monotonic()
    with tqdm(desc="decoding", total=total, initial=done, unit="line", disable=None, leave=False) as bar:
        for new in accumulate(sizes):
            bar.update(done + new - bar.n)
            if bar.disable and (now := time.monotonic()) - reported > _SECONDS_BETWEEN_LINES:
                reported, rate = now, new / (now - started)
                left = tqdm.format_interval((total - done - new) / rate)
                logger.info(
                    "decoding %.0f%%: %.0f lines a second, %s left", 100 * (done + new) / total, rate, left
                )
    return paths
