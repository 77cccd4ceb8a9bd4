"""What a checkpoint records of its task's data folder."""

from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_ext.corpus.codec import Codec
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.monolingual import read_codec
from fairseq_ext.corpus.sentences import split_sentences

_SAMPLED_LINES = 1000


def open_data(cfg: Any) -> DataFolder:
    return DataFolder(Path(utils.split_paths(cfg.data)[0]), cfg.source_lang, cfg.target_lang)


def text_codec(cfg: Any, task: Any) -> Codec | None:
    """That of a task with one language, if its data records one."""
    if cfg.task._name == "language_modeling":
        return read_codec(Path(utils.split_paths(cfg.task.data)[0]))
    return getattr(task, "codec", None)


def multi_sentence_share(data: DataFolder, split: str) -> float:
    """Of evenly spaced training sources, the share that hold more than one sentence."""
    codec = data.source_codec
    if not codec.subwords or split not in data.split_names:
        return 0.0
    lines = [codec.decode(ids) for ids in data.sample_source_ids(split, _SAMPLED_LINES)]
    return sum(len(split_sentences(line, codec.language)) > 1 for line in lines) / max(len(lines), 1)
