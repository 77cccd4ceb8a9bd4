"""`distill`: a student trains on its teacher's translations of the training sources (Kim and Rush 2016)."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fairseq_ext.api import load
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.deepen import with_decoder_layers
from fairseq_ext.checkpoints.vocabulary import require_folder
from fairseq_ext.corpus.binary import Writer
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring.splits import score_split
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_folder
from fairseq_ext.utils.options import POSITIVE, check_rule
from fairseq_ext.utils.text import read_lines
from fairseq_ext.workflows import bulk
from fairseq_ext.workflows.folder import OutputFolder
from fairseq_ext.workflows.run import pipeline
from fairseq_ext.workflows.run.plan import Plan, make_plan
from fairseq_ext.workflows.run.request import Request
from fairseq_ext.workflows.run.scoring import source_lines

logger = logging.getLogger(__name__)
TEACHER, DATA = "teacher", "distilled-data"  # in --out
START = "student-start.pt"  # in TEACHER
_WARM_UP_LINES = 8


def _write_data(data: DataFolder, split: str, parts: Sequence[Path], out: Path) -> None:
    """Write a copy of the folder in which the teacher's translations are the training targets.

    A pair whose translation was cut, and so is blank, keeps its reference.
    """
    with whole_folder(out) as draft:
        for path in data.path.iterdir():
            if path.name == "raw":
                shutil.copytree(path, draft / path.name)
            elif path.is_file() and path.name != "report.json":
                shutil.copyfile(path, draft / path.name)
        codec, references, kept = data.target_codec, data.text_ids(split, data.target_lang), 0
        writer = Writer(
            draft / data.dataset(split, data.target_lang).data.stem, FIRST_ID + len(codec.symbols)
        )
        for part in parts:
            rows = [list(map(int, line.split())) for line in read_lines(part)]
            writer.add(
                [
                    codec.prefix_ids + (row or reference)
                    for row, reference in zip(rows, references, strict=False)
                ]
            )
            kept += rows.count([])
        writer.finish()
    if kept:
        logger.info("%s translations reached the length limit, so their references stay", f"{kept:,}")


def _direction(model: Path, plan: Plan) -> dict[str, Any]:
    """The keywords that put a multilingual teacher in the student's direction."""
    languages = plan.languages if store.load(model).multilingual else None
    return dict(zip(("source_lang", "target_lang"), languages or (), strict=False))


def _measure(models: Sequence[Path], search: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The quality, size and speed of a model or an ensemble on the first test set."""
    data = plan.data()
    split = data.test_splits[0]
    direction = _direction(models[0], plan)  # Both are timed in torch, which runs every architecture.
    translator = load(models, data=data.path, device=plan.machine.device, compiles=False, **direction)
    sources = source_lines(data, split)
    translator.translate(sources[:_WARM_UP_LINES], warn=False, **search)
    started = time.perf_counter()
    lines = translator.translate(sources, **search)
    seconds = time.perf_counter() - started
    scores = score_split(lines, data, split)
    return {
        "beam": translator.options(**search).width,
        "bleu": scores.bleu,
        "chrf": scores.chrf,
        "parameters": sum(
            each.numel() for model in vars(translator)["models"] for each in model.parameters()
        ),
        "lines_per_second": len(lines) / seconds,
    }


def table(results: dict[str, Any]) -> str:
    rows = [
        [
            name,
            *(model[key] for key in ("beam", "bleu", "chrf", "parameters")),
            round(model["lines_per_second"]),
        ]
        for name, model in results["distillation"].items()
    ]
    return tabulate(rows, ["", "beam", "BLEU", "chrF", "parameters", "lines/s"], floatfmt=".2f", intfmt=",")


def run(teachers: Sequence[Path], request: Request, beam: int, kept_layers: int | None = None) -> None:
    """Fill `request.out` as `run` does, and add the key `distillation` to its results.

    With `kept_layers`, the student starts as the first teacher with that many of its decoder's layers.
    """
    if kept_layers is None:
        _distil(teachers, request, beam)
        return
    check_rule("keep_decoder_layers", POSITIVE, kept_layers)
    if request.start or request.arch:
        raise UserError("--keep-decoder-layers starts from the teacher; drop it, or --from and --arch")
    with tempfile.TemporaryDirectory() as scratch:  # Nothing is written in --out before the plan is checked.
        with_decoder_layers(store.load(teachers[0]), kept_layers).save(start := Path(scratch, START))
        _distil(teachers, replace(request, start=start, student=True), beam)


def _distil(teachers: Sequence[Path], request: Request, beam: int) -> None:
    plan = pipeline.plan_for(request, like=teachers[0])  # Any mistake shows before the long decoding.
    request = plan.request
    if plan.languages is None:
        raise UserError(f"{request.data} is not parallel text; make it with `fairseq-ext prepare`")
    if plan.pairs:
        raise UserError(
            f"distill trains a student of one pair; choose it, as in -- -s {plan.languages[0]} -t {plan.languages[1]}"
        )
    data, distilled = plan.data(), request.out / DATA
    direction = _direction(teachers[0], plan)
    work = bulk.Work(teachers, {"beam": beam}, request.data, plan.machine.device, on_ids=True, **direction)
    for path in teachers:
        require_folder(store.load(path), data)
    if (language := work.open("cpu").source.language) == data.target_lang:
        raise UserError(f"{teachers[0]} translates from {language}; add --reverse, or name another teacher")
    settings = {"the data's fingerprint": data.fingerprint(), **work.settings()}
    folder = OutputFolder(request.out / TEACHER, "distillation", settings, outputs=["part-*"])
    folder.check()
    if distilled.exists() and folder.recorded_settings() is None:
        raise UserError(f"{distilled} already exists, with no distillation to resume; choose another --out")

    if not distilled.exists():
        if request.checkpoints.exists():
            raise UserError(f"{request.out} holds a run without {DATA}; choose another --out")
        pipeline.checked_folder(plan)
        if request.dry_run:
            pipeline.print_plan(plan)
            return
        if plan.machine.devices.leader:
            with folder.open():
                lines = (" ".join(map(str, ids)) for ids in data.text_ids(plan.train_split, data.source_lang))
                parts = bulk.decode(work, lines, data.pairs(plan.train_split), folder.path, request.devices)
                _write_data(data, plan.train_split, parts, distilled)
                for part in parts:
                    part.unlink()
        while not distilled.exists():  # The other ranks wait for the first.
            time.sleep(1)

    def compare(student: Path) -> dict[str, Any]:
        teacher = {"models": list(map(str, teachers)), **_measure(teachers, work.search, plan)}
        taught = {"models": [str(request.model)], **_measure([student], request.search, plan)}
        return {"distillation": {"teacher": teacher, "student": taught}}

    if (
        request.start and request.student and not request.dry_run
    ):  # The recorded command names a file that stays.
        store.load(request.start).save(folder.path / START)
        request = replace(request, start=folder.path / START)
    pipeline.run(make_plan(replace(request, data=distilled), plan.recipe), compare)
