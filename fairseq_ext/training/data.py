"""The data folder of a translation task."""

from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_ext.corpus.folder import DataFolder


def open_data(cfg: Any) -> DataFolder:
    return DataFolder(Path(utils.split_paths(cfg.data)[0]), cfg.source_lang, cfg.target_lang)
