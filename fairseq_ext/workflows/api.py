"""The long jobs as functions. A keyword is the command's flag, as in `tokens_per_update=4096`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq_ext.api import Location, paths_of
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import refuse_existing
from fairseq_ext.utils.options import check_rule, one_of
from fairseq_ext.workflows.run.request import Request, request_of

_SIDES = "source_lang", "target_lang"


def prepare(*, out: Location, like: Location | None = None, **options: Any) -> dict[str, Any]:
    """`fairseq-ext prepare`. Returns what report.json holds."""
    from fairseq_ext.corpus.preparation import prepare as preparing
    from fairseq_ext.text.directions import parse_pairs

    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & {"train", "test"}:
        options[name] = paths_of(options[name])
    for name in options.keys() & {"sentencepiece_model", "bpe_codes"}:
        options[name] = Path(options[name])
    named = "source_lang" in options or "target_lang" in options
    pairs = parse_pairs(options["pairs"]) if options.get("pairs") else []
    if pairs and named:
        raise UserError("--pairs names the languages; drop -s and -t")
    if like is not None:
        from fairseq_ext.checkpoints.vocabulary import codecs_like, pairs_like  # loads torch

        codecs = options["like"] = codecs_like(Path(like), 2, *map(options.get, _SIDES))
        if codecs[0].imported or not (named or pairs or (pairs := pairs_like(Path(like)))):
            options = {side: codec.language for side, codec in zip(_SIDES, codecs, strict=True)} | options
    if pairs:
        options |= {"pairs": pairs, "source_lang": pairs[0][0], "target_lang": pairs[0][1]}
    if "source_lang" not in options or "target_lang" not in options:
        raise UserError("the languages are required; give --source-lang and --target-lang, as in -s en -t de")
    return preparing.prepare(preparing.PrepareOptions(out=Path(out), **options))


def _results(request: Request) -> dict[str, Any]:
    return (
        {} if request.dry_run or not request.results.is_file() else json.loads(request.results.read_bytes())
    )


def run(data: Location, *, out: Location, **options: Any) -> dict[str, Any]:
    """`fairseq-ext run`. `start` is --from, and `train_flags` what follows --. Returns what results.json holds."""
    from fairseq_ext.workflows.run import pipeline

    pipeline.run(pipeline.plan_for(request := request_of(data, out, **options)))
    return _results(request)


def distill(
    teachers: Location | Sequence[Location],
    *,
    data: Location,
    out: Location,
    teacher_beam: int = Decoding.beam,
    keep_decoder_layers: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`fairseq-ext distill`, with the keywords of `run`. Returns what results.json holds."""
    from fairseq_ext.workflows import distillation

    request = request_of(data, out, **options)
    distillation.run(paths_of(teachers), request, teacher_beam, keep_decoder_layers)
    return _results(request)


def deepen(model: Location, *, encoder_layers: int, output: Location, connection: str | None = None) -> Path:
    """`fairseq-ext deepen`. Returns the file that it wrote."""
    refuse_existing(output := Path(output))
    check_rule("connection", one_of(["dlcl"]), connection)
    from fairseq_ext.checkpoints import deepen as deepening
    from fairseq_ext.checkpoints import store

    deepening.deepen(store.load(Path(model)), encoder_layers, mix=bool(connection)).save(output, new=True)
    return output


def backtranslate(
    models: Location | Sequence[Location],
    *,
    input: Location,
    out: Location,
    devices: int | None = None,
    data: Location | None = None,
    device: str | None = None,
    precision: str = Decoding.precision,
    source_lang: str | None = None,
    target_lang: str | None = None,
    **search: Any,
) -> list[Path]:
    """`fairseq-ext backtranslate`, with the keywords of `translate`. Returns the two files that it wrote."""
    from fairseq_ext.workflows import backtranslation, bulk

    folder = None if data is None else Path(data)
    work = bulk.Work(paths_of(models), search, folder, device, precision, source_lang, target_lang)
    return backtranslation.run(work, Path(input), Path(out), devices)
