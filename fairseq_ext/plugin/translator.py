"""The translator for any checkpoint: stock architectures run in fairseq's own models and search."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_ext.checkpoints import store
from fairseq_ext.decoding import SearchConfig, translator
from fairseq_ext.decoding.translator import Piece
from fairseq_ext.plugin.generator import INT8_NEEDS
from fairseq_ext.plugin.loading import dictionary_of, load_model
from fairseq_ext.plugin.models import DeepModel
from fairseq_ext.utils.defaults import PAD
from fairseq_ext.utils.errors import UserError


class Translator(translator.Translator):
    def _restore(self, state: store.Checkpoint, path: Path) -> Any:
        if self.int8 and not store.is_ours(state):
            raise UserError(INT8_NEEDS)
        self.dictionaries = [dictionary_of(codec.symbols) for codec in (self.source, self.target)]
        return load_model(state, path, self.dictionaries)

    def _search(self, source: Tensor, config: SearchConfig) -> list[list[int]]:
        if isinstance(self.model, DeepModel):
            return super()._search(source, config)
        generator = SequenceGenerator(
            [self.model],
            self.dictionaries[1],
            beam_size=config.beam,
            max_len_b=config.max_length,
            len_penalty=config.length_penalty,
        )
        sample = {"net_input": {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}}
        return [best["tokens"].tolist() for best, *_ in generator.generate([self.model], sample)]

    def _batches(self, pieces: list[Piece], max_tokens: int) -> Iterator[list[Piece]]:
        """fairseq's search has one length limit for a batch, so its batches hold one length."""
        for _, alike in groupby(pieces, key=len):
            yield from super()._batches(list(alike), max_tokens)
