"""Replacements in how fairseq reads and writes checkpoints."""

import shutil
from pathlib import Path
from typing import Any

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.safe_loading import explaining_failures
from fairseq_ext.compat.wrapping import Original
from fairseq_ext.config.provenance import require_extensions
from fairseq_ext.utils.files import whole_file


def load_checkpoint(original: Original, path: str, *args: Any, **kwargs: Any) -> Any:
    with explaining_failures(path):
        state = original(path, *args, **kwargs)
    if state.get("cfg") and store.is_ours(state):
        require_extensions(store.options(state, "model").get("extensions", {}), path, presets=True)
    return state


def copy_whole(original: Original, src_path: str, dst_path: str, overwrite: bool = False) -> bool:
    if "://" in src_path + dst_path:
        return original(src_path, dst_path, overwrite)
    with whole_file(Path(dst_path)) as draft:
        shutil.copyfile(src_path, draft)
    return True


def save_if_allowed(original: Original, cfg: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(trainer, "may_save") or trainer.may_save():
        original(cfg, trainer, *args, **kwargs)
