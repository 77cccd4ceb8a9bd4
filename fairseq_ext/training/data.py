"""What the trainer needs to know of its data folder and its batches."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq import utils

from fairseq_ext.checkpoints import multilingual
from fairseq_ext.checkpoints.store import Checkpoint
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.text_folder import read_codec
from fairseq_ext.decoding.pieces import length_ratio
from fairseq_ext.text.directions import Pair
from fairseq_ext.text.sentences import split_sentences
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError

_SAMPLED_LINES = 1000


def is_translation(cfg: Any) -> bool:
    """Whether the task reads a local folder of binarised parallel text."""
    if cfg.task._name not in ("translation", "deep_translation"):
        return False
    return cfg.dataset.dataset_impl in (None, "mmap") and Path(utils.split_paths(cfg.task.data)[0]).is_dir()


def open_data(cfg: Any) -> DataFolder:
    return DataFolder(Path(utils.split_paths(cfg.data)[0]), cfg.source_lang, cfg.target_lang)


def multilingual_flags(cfg: Any) -> dict[str, Any] | None:
    """The flags of fairseq's multilingual task, if that is the task."""
    return vars(cfg.task) if cfg.task._name == multilingual.TASK else None


def _open_pairs(cfg: Any, pairs: Sequence[Pair]) -> list[DataFolder]:
    """Open those of a multilingual task's pairs that have their dictionaries in a local folder."""
    folders = []
    for pair in pairs if cfg.dataset.dataset_impl in (None, "mmap") else ():
        with contextlib.suppress(UserError):
            folders.append(DataFolder(utils.split_paths(cfg.task.data)[0], *pair))
    return folders


def _shared_codecs(task: Any, pair: Pair, folders: Sequence[DataFolder]) -> list[Codec]:
    """A multilingual task's dictionaries, with the data's subword models unless a flag names other dictionaries."""
    known = [folders[0].source_codec, folders[0].target_codec] if folders else []
    codecs = []
    for side, dictionary in enumerate((task.source_dictionary, task.target_dictionary)):
        codec = Codec(pair[side], dictionary.symbols[FIRST_ID:])
        if known and codec.symbols[: len(known[side].symbols)] == known[side].symbols:
            codec = replace(known[side].for_language(codec.language), symbols=codec.symbols)
        codecs.append(codec)
    return codecs


class DataFacts:
    """What a checkpoint records of the data that it was trained on."""

    def __init__(self, cfg: Any, task: Any) -> None:
        self.split, self.directions, folders = cfg.dataset.train_subset, None, []
        if is_translation(cfg):
            folders = [open_data(cfg.task)]
            self.codecs = [folders[0].source_codec, folders[0].target_codec]
        elif flags := multilingual_flags(cfg):
            directions = multilingual.directions_of(flags)
            folders = _open_pairs(cfg, directions.pairs)
            self.codecs = _shared_codecs(task, directions.pairs[0], folders)
            tokenizers = {code: self.codecs[0].for_language(code).tokenizer for code in directions.languages}
            self.directions = replace(directions, tokenizers=tokenizers)
        elif cfg.task._name == "language_modeling":
            self.codecs = list(filter(None, [read_codec(Path(utils.split_paths(cfg.task.data)[0]))]))
        else:
            self.codecs = list(filter(None, [getattr(task, "codec", None)]))
        self.folders = [folder for folder in folders if self.split in folder.split_names]

    @functools.cached_property
    def multi_sentence_share(self) -> float:
        """The share of evenly spaced training sources that hold more than one sentence."""
        several = [
            len(split_sentences(folder.source_codec.decode(ids), folder.source_lang)) > 1
            for folder in self.folders
            if folder.source_codec.subwords
            for ids in folder.sample_source_ids(self.split, -(-_SAMPLED_LINES // len(self.folders)))
        ]
        return sum(several) / max(len(several), 1)

    @functools.cached_property
    def length_ratio(self) -> float:
        """The greatest of the pairs' ratios."""
        ratios = (
            length_ratio(
                *(
                    folder.dataset(self.split, codec.language).sizes - len(codec.prefix)
                    for codec in (folder.source_codec, folder.target_codec)
                )
            )
            for folder in self.folders
        )
        return max(ratios, default=Decoding.max_len_a)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.codecs = self.codecs
        if self.directions:
            checkpoint.directions = self.directions
        checkpoint.record.multi_sentence_share = self.multi_sentence_share
        checkpoint.record.length_ratio = self.length_ratio
