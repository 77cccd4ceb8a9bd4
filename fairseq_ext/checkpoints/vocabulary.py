"""Checks that a checkpoint meets only data and other checkpoints with its own vocabularies."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from fairseq_ext.checkpoints.store import Checkpoint, Fingerprint, load
from fairseq_ext.config.format import Kind
from fairseq_ext.corpus.folder import DataFolder, multilingual_pairs, open_any
from fairseq_ext.corpus.text_folder import read_codec
from fairseq_ext.text.directions import Pair, choose_pair, fitting_pairs
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import SPECIALS
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
MOST_DIRECTIONS = 256  # that are opened at once; NLLB has 40,000
_PREPARE = {1: "prepare-text", 2: "prepare"}  # The command for each number of languages.


def fingerprint(symbols: Sequence[str]) -> Fingerprint:
    return len(symbols), hashlib.sha256("\n".join(symbols).encode()).hexdigest()[:16]


def fingerprints(checkpoint: Checkpoint) -> list[Fingerprint]:
    """The fingerprints of the source and the target dictionary, or none if the checkpoint records no symbols."""
    found = [fingerprint([*SPECIALS, *codec.symbols]) for codec in checkpoint.codecs]
    found = found or [(size, digest) for size, digest in checkpoint.record.dictionaries]
    return [found[0], found[-1]] if found else []


def require_symbols(checkpoint: Checkpoint, dictionaries: Sequence[Sequence[str]], data: object) -> None:
    """Refuse data with other symbols. `dictionaries` are source and target, or one that serves for both.

    A task may append symbols, such as a mask, so only the recorded ones are compared here. The sizes are
    compared when the weights load.
    """
    sides = dictionaries[0], dictionaries[-1]
    for (size, digest), symbols in zip(fingerprints(checkpoint), sides, strict=False):
        if fingerprint(symbols[:size]) != (size, digest):
            codecs, name = checkpoint.codecs, checkpoint.path
            fix = "give its own dictionaries to `fairseq-preprocess --srcdict`"
            if codecs and codecs[0].subwords:
                fix = f"make matching data with `fairseq-ext {_PREPARE[len(codecs)]} --like {name}`"
            raise UserError(f"{name} was trained with another vocabulary than {data} has; {fix}")


def require_folder(checkpoint: Checkpoint, data: DataFolder) -> None:
    sides = [[*SPECIALS, *codec.symbols] for codec in (data.source_codec, data.target_codec)]
    if checkpoint.multilingual:
        sides = list(map(checkpoint.directions.with_tags, sides))
    require_symbols(checkpoint, sides, data.path)
    if (codecs := checkpoint.codecs) and codecs[0].imported:
        theirs = imported_codecs(checkpoint, data.source_lang, data.target_lang)
        if [each.prefix for each in theirs] != [data.source_codec.prefix, data.target_codec.prefix]:
            raise UserError(
                f"{data.path} does not ask for its direction as {checkpoint.path} does; "
                f"make it with `fairseq-ext prepare --like {checkpoint.path}`"
            )


def imported_codecs(checkpoint: Checkpoint, source: str | None, target: str | None) -> Sequence[Codec]:
    """An imported model's codecs for these languages, or else its default ones. A trained model has one direction."""
    codecs, prompts = checkpoint.codecs, checkpoint.prompts
    return prompts.codecs(codecs, source, target, checkpoint.path) if prompts else codecs


def require_same_symbols(checkpoints: Sequence[Checkpoint]) -> None:
    known = [(each.path, found) for each in checkpoints if (found := fingerprints(each))]
    for name, found in known:
        if found != known[0][1]:
            raise UserError(
                f"{known[0][0]} and {name} have different vocabularies; train both on one folder, "
                "or on folders from `fairseq-ext prepare --like`"
            )


def data_folder(checkpoint: Checkpoint, path: Path | str) -> DataFolder:
    """Open a data folder in the checkpoint's direction, and refuse one with other symbols."""
    if checkpoint.multilingual:
        raise UserError(f"{checkpoint.path} is multilingual, and this command takes a model of one pair")
    task = checkpoint.flags("task")
    pair = task.get("source_lang"), task.get("target_lang")
    try:
        folder = DataFolder(Path(path), *pair)
    except UserError:
        if not checkpoint.prompts:
            raise
        folder = DataFolder(Path(path))  # An imported model may have this direction too.
    require_folder(checkpoint, folder)
    return folder


def _shared_codecs(checkpoint: Checkpoint, data: Path | None) -> list[Codec]:
    """The codecs in the checkpoint, or else those of `data`, which must have the model's symbols."""
    name, codecs = checkpoint.path, checkpoint.codecs
    if checkpoint.kind not in (Kind.TRANSLATION, None):
        raise UserError(f"{name} is a language model, and does not translate; name a translation model")
    task = checkpoint.flags("task")
    if task.get("lang_tok_replacing_bos_eos") or (task.get("lang_pairs") and not checkpoint.multilingual):
        how = "--lang-tok-replacing-bos-eos" if checkpoint.multilingual else f"--task {task.get('task')}"
        raise UserError(f"{name} was trained with {how}; decode it with fairseq-interactive")
    if data is not None:
        if checkpoint.multilingual:
            require_folder(checkpoint, folder := open_any(data, checkpoint.directions.pairs))
        else:
            folder = data_folder(checkpoint, data)
            codecs = list(imported_codecs(checkpoint, folder.source_lang, folder.target_lang))
        codecs = codecs or [folder.source_codec, folder.target_codec]
    if len(codecs) != 2:
        raise UserError(f"{name} carries no translation vocabulary; name its data folder with --data")
    return codecs


def _pairs(checkpoint: Checkpoint, codecs: Sequence[Codec]) -> list[Pair]:
    if checkpoint.multilingual:
        return list(checkpoint.directions.pairs)
    return [(codecs[0].language, codecs[1].language)]


def translation_pairs(
    checkpoint: Checkpoint, data: Path | None = None, source: str | None = None, target: str | None = None
) -> list[Pair]:
    """The pairs that a model translates, among those with these languages. With `data`, its pair leads."""
    pairs = _pairs(checkpoint, _shared_codecs(checkpoint, data))
    if not (prompts := checkpoint.prompts):
        return fitting_pairs(pairs, source, target, checkpoint.path)
    found = prompts.pairs(pairs[0], source, target, checkpoint.path)
    if len(found) > MOST_DIRECTIONS:
        logger.info(
            "%s has too many directions to open all; -s or -t alone opens a language's", checkpoint.path
        )
        return found[:1]
    return found


def translation_codecs(
    checkpoint: Checkpoint, data: Path | None = None, source: str | None = None, target: str | None = None
) -> tuple[Codec, Codec]:
    """The source's and the target's codec. The languages choose among the model's directions."""
    codecs = _shared_codecs(checkpoint, data)
    if prompts := checkpoint.prompts:
        return prompts.codecs(codecs, source, target, checkpoint.path)
    pair = choose_pair(_pairs(checkpoint, codecs), source, target, checkpoint.path)
    return checkpoint.directions.codecs(codecs, pair) if checkpoint.multilingual else (codecs[0], codecs[1])


def pairs_like(path: Path) -> list[Pair]:
    """The pairs of a multilingual checkpoint or data folder, and none for another."""
    if path.is_dir():
        return multilingual_pairs(path)
    return list(checkpoint.directions.pairs) if (checkpoint := load(path)).multilingual else []


def codecs_like(path: Path, count: int, source: str | None = None, target: str | None = None) -> list[Codec]:
    """The codecs of a checkpoint or a data folder of `count` languages, to prepare more text alike.

    The languages choose among the directions of an imported model.
    """
    if (path / "model.pt").is_file():
        raise UserError(f"{path} is a run's folder; name {path / 'model.pt'}")
    if not path.is_dir():
        found = list(imported_codecs(load(path), source, target))
    elif (path / "dict.txt").is_file():
        found = list(filter(None, [read_codec(path)]))
    else:
        folder = open_any(path, multilingual_pairs(path))
        found = [folder.source_codec, folder.target_codec]
    if not found or (count == 1 and not found[0].subwords):
        raise UserError(
            f"{path} carries no subword model; name the folder that `fairseq-ext {_PREPARE[count]}` wrote, "
            "or give its dictionaries to `fairseq-preprocess --srcdict`"
        )
    if len(found) != count:
        raise UserError(f"{path} has {len(found)} language(s); use `fairseq-ext {_PREPARE[len(found)]}`")
    return found
