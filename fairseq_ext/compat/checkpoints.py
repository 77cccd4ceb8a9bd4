"""Replacements in how fairseq reads and writes checkpoints, and checks of what a checkpoint meets."""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fairseq_ext.checkpoints import store, vocabulary
from fairseq_ext.checkpoints.safe_loading import explaining_failures
from fairseq_ext.compat.wrapping import Original
from fairseq_ext.config.architecture import require_same_architecture
from fairseq_ext.config.format import kind_of
from fairseq_ext.config.provenance import require_extensions
from fairseq_ext.text.directions import choose_pair
from fairseq_ext.text.languages import is_major_language, same_language
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import write_dictionary
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_file

_SIDES = "source_lang", "target_lang"


def load_checkpoint(
    original: Original, path: str, arg_overrides: Any = None, *args: Any, **kwargs: Any
) -> Any:
    flags: dict[str, Any] = {}
    if Path(path).is_file():  # Otherwise it may be one of fairseq's remote paths.
        saved = store.load(Path(path))
        flags = saved.model_flags
        require_extensions(flags.get("extensions", {}), path, presets=True)
        if arg_overrides and saved.kind:
            require_same_architecture(flags, arg_overrides, path)
            if not flags.get("decoder_layers_to_keep"):
                arg_overrides = {**arg_overrides, "encoder_sees_pruning": False}
    with explaining_failures(path):
        state = original(path, arg_overrides, *args, **kwargs)
    if kind_of(flags) and OmegaConf.is_dict(state["cfg"].model):  # Release 0.1 wrote it under Hydra.
        state["cfg"].model = None
        state["cfg"].model = Namespace(**flags | (arg_overrides or {}))
    return state


def symbols_of(task: Any) -> list[Sequence[str]]:
    """The symbols of a task's source and target dictionary. A task without text has none."""
    found = []
    for name in "source_dictionary", "target_dictionary":
        with contextlib.suppress(NotImplementedError, AttributeError, KeyError):
            found.append(getattr(task, name).symbols)
    return found


def require_task_symbols(checkpoint: store.Checkpoint, task: Any) -> None:
    if dictionaries := symbols_of(task):
        vocabulary.require_symbols(checkpoint, dictionaries, getattr(task.cfg, "data", "the data"))


def _in_direction(checkpoint: store.Checkpoint, overrides: dict[str, Any]) -> tuple[Sequence[Codec], Any]:
    """A multilingual model's codecs for the languages in `overrides`, and those overrides completed."""
    directions, (source, target) = checkpoint.directions, map(overrides.get, _SIDES)
    overrides = overrides | {"langs": directions.languages, "lang_dict": None}
    if not (source or target):
        return [], overrides
    pair = choose_pair(directions.pairs, source, target, checkpoint.path)
    return directions.codecs(checkpoint.codecs, pair), overrides | dict(zip(_SIDES, pair, strict=True))


@contextlib.contextmanager
def _stored_dictionaries(checkpoint: store.Checkpoint | None, overrides: Any) -> Iterator[Any]:
    """Supply the checkpoint's dictionaries if the folder that `from_pretrained` names has none."""
    codecs: Sequence[Codec] = checkpoint.codecs if checkpoint else []
    if checkpoint and checkpoint.record.directions:
        codecs, overrides = _in_direction(checkpoint, overrides or {})
    elif checkpoint and checkpoint.prompts:
        codecs = vocabulary.imported_codecs(checkpoint, *map((overrides or {}).get, _SIDES))
    names = [f"dict.{codec.language}.txt" for codec in codecs] if codecs[1:] else ["dict.txt"] * len(codecs)
    if "data" not in (overrides or {}) or all(Path(overrides["data"], name).exists() for name in names):
        yield overrides
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, codec in zip(names, codecs, strict=True):
            write_dictionary(Path(folder, name), codec.symbols, [1] * len(codec.symbols))
        pair = {"source_lang": codecs[0].language, "target_lang": codecs[1].language} if codecs[1:] else {}
        yield {**pair, **overrides, "data": folder}


def _require_direction(checkpoint: store.Checkpoint, task: Any) -> None:
    """Refuse data that runs the other way, or into another language. Labels such as `src` name no language."""
    if getattr(task.cfg, "_name", None) not in ("translation", "deep_translation"):
        return
    if checkpoint.multilingual:
        raise UserError(
            f"{checkpoint.path} is multilingual, and --task {task.cfg._name} gives it no tags; drop the flag"
        )
    asked, trained = [getattr(task.cfg, side) for side in _SIDES], checkpoint.languages
    if len(trained) != 2 or not all(asked) or checkpoint.prompts:  # Prompts refuse in `_codecs_for`.
        return
    (source, target), (asked_source, asked_target) = trained, asked
    reverse = source != target and (asked_source, asked_target) == (target, source)
    known = same_language(asked_target, source) or (
        is_major_language(target) and is_major_language(asked_target)
    )
    if reverse or (known and not same_language(asked_target, target)):
        raise UserError(
            f"{checkpoint.path} translates {source}-{target}, not {asked_source}-{asked_target}; "
            f"give -s {source} -t {target}, or another model"
        )


def _codecs_for(checkpoint: store.Checkpoint, task: Any) -> Sequence[Codec]:
    """The checkpoint's codecs, in the task's direction if it has several."""
    if checkpoint.record.directions and not getattr(task, "training", True):
        return checkpoint.directions.codecs(checkpoint.codecs, (task.args.source_lang, task.args.target_lang))
    if checkpoint.prompts:
        return vocabulary.imported_codecs(checkpoint, *(getattr(task.cfg, side, None) for side in _SIDES))
    return checkpoint.codecs


def load_ensemble(
    original: Original,
    filenames: Sequence[str],
    arg_overrides: Any = None,
    task: Any = None,
    strict: bool = True,
    suffix: str = "",
    num_shards: int = 1,
    state: Any = None,
) -> Any:
    rest = strict, suffix, num_shards, state
    named_otherwise = suffix or num_shards > 1 or state is not None
    names = [
        name for name in filenames if Path(name).is_file() or not (named_otherwise or "://" in str(name))
    ]
    checkpoints = [store.load(Path(name)) for name in names]
    vocabulary.require_same_symbols(checkpoints)
    for checkpoint in checkpoints if task is not None else ():
        _require_direction(checkpoint, task)
        require_task_symbols(checkpoint, task)
    gives_task = checkpoints[0] if checkpoints and task is None else None
    with _stored_dictionaries(gives_task, arg_overrides) as overrides:
        models, cfg, task = original(filenames, overrides, task, *rest)
    for checkpoint in checkpoints:
        require_task_symbols(checkpoint, task)
        _require_direction(checkpoint, task)
        if codecs := _codecs_for(checkpoint, task):
            task.checkpoint_codecs = codecs  # `compat.generation` reads these.
    if checkpoints:  # `compat.commands.length_limit` reads this.
        task.length_ratio = max(checkpoint.record.length_ratio for checkpoint in checkpoints)
    return models, cfg, task


def copy_whole(original: Original, src_path: str, dst_path: str, overwrite: bool = False) -> bool:
    if "://" in src_path + dst_path:
        return original(src_path, dst_path, overwrite)
    with whole_file(Path(dst_path)) as draft:
        shutil.copyfile(src_path, draft)
    return True


def save_if_allowed(original: Original, cfg: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(trainer, "may_save") or trainer.may_save():
        original(cfg, trainer, *args, **kwargs)
