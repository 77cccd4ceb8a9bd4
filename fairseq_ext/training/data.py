"""What the trainer needs to know of its data folder and its batches."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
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
from fairseq_ext.utils.defaults import PAD, Decoding
from fairseq_ext.utils.errors import UserError

_SAMPLED_LINES = 1000
_SEED_STRIDE = 10_000_019  # This is more than any run's updates, which fairseq adds to the seed.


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


class SeededBatches(list[Any]):
    """One rank's share of an update. A batch's seed follows its place in the update, whichever rank has it."""

    def __init__(self, samples: list[Any], trainer: Any) -> None:
        # At the end of an epoch fairseq would not count a rank's real batches if a filler follows them.
        real = samples if trainer.is_fsdp else [sample for sample in samples if sample]
        super().__init__(real or samples[:1])
        self.seed = trainer.cfg.common.seed + trainer.get_num_updates()
        self.rank, self.ranks = trainer.data_parallel_rank, trainer.data_parallel_world_size

    def __iter__(self) -> Iterator[Any]:
        for index, batch in enumerate(super().__iter__()):
            if place := index * self.ranks + self.rank:  # The first batch keeps fairseq's seed.
                utils.set_torch_seed(self.seed + place * _SEED_STRIDE)
            yield batch


def with_padding_facts(sample: dict[str, Any]) -> dict[str, Any]:
    """Add to a batch on the CPU what the model and the loss would otherwise read back from the GPU."""
    inputs, target = sample.get("net_input", {}), sample.get("target")
    if (
        "real_targets" in sample
        or "prev_output_tokens" not in inputs
        or not isinstance(target, torch.Tensor)
        or target.device.type != "cpu"
    ):
        return sample
    real = torch.from_numpy(np.flatnonzero(target.numpy() != PAD))
    padded = bool((inputs["src_tokens"].numpy() == PAD).any())
    return sample | {"net_input": inputs | {"src_padded": padded}, "real_targets": real}
