"""Raw lines in, raw lines out: the same number, in the same order."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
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
from fairseq_ext.decoding.beam import SearchConfig
from fairseq_ext.decoding.engine import TorchEngine
from fairseq_ext.decoding.int8 import quantize_
from fairseq_ext.utils.defaults import Decoding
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
        progress: bool = False,
    ) -> list[str]:
        """One translation for each line. `max_tokens` bounds the source tokens of a batch."""
        if isinstance(lines, str):
            raise TypeError("translate takes a list of lines, not one string")
        if beam < 1 or max_tokens < 1 or not math.isfinite(lenpen):
            raise UserError("beam and max-tokens must be at least 1, and lenpen a number")
        encoded = self.source.encode([one_line(line) for line in lines])
        split = [self._split(ids, number) for number, ids in enumerate(encoded, start=1)]
        pieces = sorted({piece for line in split for piece in line}, key=lambda piece: (-len(piece), piece))

        outputs: dict[tuple[int, ...], list[int]] = {}
        with tqdm(total=len(pieces), unit="line", disable=None if progress else True, leave=False) as bar:
            for limit, batch in _batches(pieces, max_tokens):
                rows = [torch.tensor([*piece, EOS]) for piece in batch]
                source = pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side="left")
                limit = min(limit, self.model.decoder.max_positions() - 1)
                config = SearchConfig(
                    beam, limit, min_length=1, length_penalty=lenpen, unknown_penalty=0, eos=EOS
                )
                outputs |= zip(batch, self._search(source.to(self.device), config), strict=True)
                bar.update(len(batch))
        return [self.target.decode([token for piece in line for token in outputs[piece]]) for line in split]

    def _split(self, ids: list[int], number: int) -> list[tuple[int, ...]]:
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


def _batches(pieces: list[tuple[int, ...]], max_tokens: int) -> Iterator[tuple[int, list[tuple[int, ...]]]]:
    """(longest output, batch) from pieces sorted longest first. A piece's limit does not depend on its batch."""
    for limit, group in groupby(pieces, key=lambda piece: 64 * (len(piece) // 24 + 1)):
        rest = list(group)
        start = 0
        while start < len(rest):
            size = max(1, max_tokens // (len(rest[start]) + 1))
            yield limit, rest[start : start + size]
            start += size
