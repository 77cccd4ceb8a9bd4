"""`fairseq_ext.load`, which imports fairseq only for a checkpoint of one of fairseq's own architectures."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError

if TYPE_CHECKING:
    from fairseq_ext.decoding.lines import LineTranslator

Location = str | os.PathLike[str]


def paths_of(given: Location | Sequence[Location]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def load(
    path: Location | Sequence[Location],
    *others: Location,
    data: Location | None = None,
    device: str | None = None,
    precision: str = Decoding.precision,
    source_lang: str | None = None,
    target_lang: str | None = None,
    compiles: bool = True,
) -> LineTranslator:
    """Open a checkpoint or an ONNX folder; several are an ensemble.

    `data` is for one without a vocabulary, and the languages choose a direction of a multilingual one.
    Without `compiles`, a checkpoint stays in torch on a CPU too.
    """
    if not (paths := [*paths_of(path), *paths_of(others)]):
        raise UserError("name at least one model")
    if any(each.is_dir() for each in paths):
        from fairseq_ext.decoding.onnx_engine.engine import open_folders
        from fairseq_ext.text.directions import choose_pair

        opened = open_folders(paths, data, device, precision)
        choose_pair([(opened.source.language, opened.target.language)], source_lang, target_lang, paths[0])
        return opened

    from fairseq_ext.checkpoints import store
    from fairseq_ext.decoding.translator import Translator

    kind = Translator
    if not all(store.load(each).kind for each in paths):
        from fairseq_ext.plugin import translator

        kind = translator.Translator
    return kind(
        *paths,
        data=data,
        device=device,
        precision=precision,
        source_lang=source_lang,
        target_lang=target_lang,
        compiles=compiles,
    )


def load_directions(
    path: Path, source_lang: str | None = None, target_lang: str | None = None, **options: Any
) -> list[LineTranslator]:
    """Open every direction of a model that has these languages. They share one copy of the weights."""
    if path.is_dir():
        return [load(path, source_lang=source_lang, target_lang=target_lang, **options)]

    from fairseq_ext.checkpoints import store, vocabulary
    from fairseq_ext.decoding.lines import LineTranslator

    checkpoint, data = store.load(path), options.get("data")
    pairs = vocabulary.translation_pairs(checkpoint, data, source_lang, target_lang)
    first = load(path, source_lang=pairs[0][0], target_lang=pairs[0][1], **options)
    prompts = checkpoint.prompts  # An imported model's directions share one loaded subword model.
    others = (
        prompts.codecs((first.source, first.target), *pair, path)
        if prompts
        else vocabulary.translation_codecs(checkpoint, data, *pair)
        for pair in pairs[1:]
    )
    return [
        first,
        *(
            LineTranslator(*codecs, first.engine, first.splits_sentences, first.generation)
            for codecs in others
        ),
    ]
