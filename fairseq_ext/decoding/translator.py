"""Raw lines in, raw lines out: the same number, in the same order."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.checkpoints.vocabulary import codecs
from fairseq_ext.corpus.dictionary import EOS, FIRST_ID, PAD
from fairseq_ext.corpus.sentences import join_sentences, split_sentences
from fairseq_ext.decoding.beam import SearchConfig
from fairseq_ext.decoding.engine import TorchEngine
from fairseq_ext.decoding.int8 import quantize_
from fairseq_ext.utils.defaults import Decoding, length_limit
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import one_line

logger = logging.getLogger(__name__)

PRECISIONS = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.float32,
}
LONGEST_PIECE = 400  # tokens; a longer line's translation might not fit the usual 1,024 positions
_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’»«)\]]*$")
Piece = tuple[int, ...]  # what the model translates at once
MULTI_SENTENCE_SHARE = 0.25  # of its training lines; from here on a model is given whole lines


def warn_of_capped(numbers: Sequence[int], text: str = "") -> None:
    if numbers:
        shown = ", ".join(map(str, numbers[:20])) + (
            f" and {len(numbers) - 20:,} more" if len(numbers) > 20 else ""
        )
        message = "warning: the translation of %sline %s was cut at the length limit; see --max-len-a and --max-len-b"
        logger.warning(message, text and f"{text} ", shown)


class Translator:
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        data: str | os.PathLike[str] | None = None,
        device: str | None = None,
        precision: str = Decoding.precision,
    ) -> None:
        if precision not in PRECISIONS:
            raise UserError(f"precision is {precision}, but must be one of {', '.join(PRECISIONS)}")
        self.int8 = precision == "int8"
        self.device = torch.device(
            device or ("cuda" if torch.cuda.is_available() and not self.int8 else "cpu")
        )
        state = store.load(Path(path))
        self.source, self.target = codecs(state, Path(path), None if data is None else Path(data))
        self.model = self._restore(state, Path(path)).to(self.device, PRECISIONS[precision])
        if self.int8:
            quantize_(self.model)
        share = store.record(state).get("multi_sentence_share", 0.0)
        self.splits_sentences = bool(self.source.subwords) and share < MULTI_SENTENCE_SHARE
        self.longest = min(LONGEST_PIECE, self.model.encoder.max_positions() - 1)

    def _restore(self, state: store.Checkpoint, path: Path) -> Any:
        return restore_model(
            state, path, [FIRST_ID + len(codec.symbols) for codec in (self.source, self.target)]
        )

    def _search(self, source: Tensor, config: SearchConfig) -> list[list[int]]:
        """The best hypothesis for each row of `source` [B, S]."""
        return [best.tokens.tolist() for best, *_ in TorchEngine([self.model]).search(source, config)]

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = Decoding.beam,
        lenpen: float = Decoding.lenpen,
        max_tokens: int = Decoding.max_tokens,
        max_len_a: float = Decoding.max_len_a,
        max_len_b: int = Decoding.max_len_b,
        split: bool | None = None,
        progress: bool = False,
        first_number: int = 1,
    ) -> list[str]:
        """One translation for each line. `max_tokens` bounds the source tokens of a batch.

        With `split`, a line is translated sentence by sentence. By default that is done if the model was
        trained on single sentences. Warnings count the lines from `first_number`.
        """
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string")
        if beam < 1 or max_tokens < 1 or not math.isfinite(lenpen):
            raise UserError("beam and max-tokens must be at least 1, and lenpen a number")
        if not (0 <= max_len_a < math.inf and max_len_b >= 0 and max_len_a + max_len_b >= 1):
            raise UserError("max-len-a and max-len-b must be 0 or more, and allow at least one token")
        if split and not self.source.subwords:
            raise UserError(
                "this model reads text that is already in subwords, which cannot be split; drop --split"
            )
        split = self.splits_sentences if split is None else split
        cut = [self._pieces(one_line(line), split, number) for number, line in enumerate(lines, first_number)]
        distinct = {piece for line in cut for sentence in line for piece in sentence}
        most = self.model.decoder.max_positions() - 1
        limits = {piece: min(length_limit(len(piece) + 1, max_len_a, max_len_b), most) for piece in distinct}

        outputs: dict[Piece, list[int]] = {}
        with tqdm(
            total=len(distinct), unit="sentence", disable=None if progress else True, leave=False
        ) as bar:
            for batch in self._batches(sorted(distinct, key=lambda piece: (-len(piece), piece)), max_tokens):
                rows = [torch.tensor([*piece, EOS]) for piece in batch]
                source = pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side="left")
                own = [limits[piece] for piece in batch]
                config = SearchConfig(beam, max(own), 1, lenpen, unknown_penalty=0, eos=EOS, limits=own)
                outputs |= zip(batch, self._search(source.to(self.device), config), strict=True)
                bar.update(len(batch))
        capped = {piece for piece, tokens in outputs.items() if len(tokens) > limits[piece]}
        warn_of_capped(
            [number for number, line in enumerate(cut, first_number) if not capped.isdisjoint(chain(*line))]
        )

        def text(sentence: list[Piece]) -> str:
            return self.target.decode([token for piece in sentence for token in outputs[piece]])

        return [join_sentences(map(text, line), self.target.language) for line in cut]

    def _pieces(self, line: str, split: bool, number: int) -> list[list[Piece]]:
        """For each sentence of the line, its pieces: usually one."""
        sentences = split_sentences(line, self.source.language) if split else [line]
        return [self._split(ids, number) for ids in self.source.encode(sentences)]

    def _batches(self, pieces: list[Piece], max_tokens: int) -> Iterator[list[Piece]]:
        """From pieces sorted longest first."""
        start = 0
        while start < len(pieces):
            size = max(1, max_tokens // (len(pieces[start]) + 1))
            yield pieces[start : start + size]
            start += size

    def _split(self, ids: list[int], number: int) -> list[Piece]:
        """A blank line has no pieces. An over-long one is cut at its sentences, else at words, else anywhere."""
        if len(ids) <= self.longest:
            return [tuple(ids)] if ids else []
        pieces, start, word = [], 0, 0
        for end in range(1, len(ids)):
            sentence_ends = bool(_SENTENCE_END.search(self.source.decode(ids[max(start, end - 3) : end])))
            starts_word = self.source.starts_word(ids[end - 1], ids[end])
            word = end if starts_word else word
            if sentence_ends and (
                starts_word or self.source.decode(ids[end - 1 : end]) in ("。", "！", "？")
            ):
                cut = end
            elif end - start >= self.longest:
                cut = word if word > start else end
            else:
                continue
            pieces.append(tuple(ids[start:cut]))
            start = cut
        pieces.append(tuple(ids[start:]))
        logger.warning(
            "warning: line %d has %d tokens, over the limit of %d; it is translated in %d pieces",
            *(number, len(ids), self.longest, len(pieces)),
        )
        return pieces
