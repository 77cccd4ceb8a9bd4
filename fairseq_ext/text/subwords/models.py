"""Subword models: tokenised text to fairseq ids, and symbols back to text."""

import io
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sentencepiece import SentencePieceProcessor

from fairseq_ext.text.cleaning import UNSPACED, parts_of
from fairseq_ext.text.subwords.dictionary import FIRST_ID, SPECIALS, UNK

WORD_START = "▁"
CONTINUED = "@@"
UNKNOWN_MARK = "⁇"  # SentencePiece's spelling of the unknown symbol in text
CACHED_WORDS = 200_000
_WORTH_A_THREAD = 32  # lines; SentencePiece starts a thread for any list

_STARTS_WORD = re.compile(f"[{WORD_START}{UNSPACED}]")


def _ids_of(symbols: Sequence[str]) -> dict[str, int]:
    return {symbol: id_ for id_, symbol in enumerate(symbols, start=FIRST_ID)}


class SentencePiece:
    def __init__(self, symbols: Sequence[str], model: bytes) -> None:
        self._processor = SentencePieceProcessor(model_proto=model)
        ids = _ids_of(symbols)
        pieces = self._processor.id_to_piece(list(range(self._processor.get_piece_size())))
        self._ids = [ids.get(piece, UNK) for piece in pieces]
        # The models that we learn number their pieces as fairseq does, which saves a look-up for every token.
        self._same_ids = self._processor.unk_id() == UNK and pieces == [*SPECIALS, *symbols][: len(pieces)]

    def _encoded(self, lines: list[str], threads: int, kind: type) -> list[list[Any]]:
        if len(lines) < _WORTH_A_THREAD:
            return [self._processor.encode(line, out_type=kind) for line in lines]
        return self._processor.encode(lines, out_type=kind, num_threads=threads)

    def encode(self, lines: list[str], threads: int) -> list[list[int]]:
        rows = self._encoded(lines, threads, int)
        return rows if self._same_ids else [[self._ids[piece] for piece in row] for row in rows]

    def join(self, pieces: Sequence[str]) -> str:
        return self._processor.decode([self._processor.piece_to_id(piece) for piece in pieces])

    def starts_word(self, previous: str, piece: str) -> bool:
        return previous != WORD_START and bool(_STARTS_WORD.match(piece))


class ImportedPieces(SentencePiece):
    """The SentencePiece model of an imported model, whose dictionary may hold pieces that it lacks.

    Marian's two models share one dictionary, so a character that one does not know is looked up by its spelling.
    """

    def __init__(self, symbols: Sequence[str], model: bytes) -> None:
        self._processor, self._known = SentencePieceProcessor(model_proto=model), _ids_of(symbols)

    def encode(self, lines: list[str], threads: int) -> list[list[int]]:
        rows = self._encoded(lines, threads, str)
        return [[self._known.get(piece, UNK) for piece in row] for row in rows]

    def join(self, pieces: Sequence[str]) -> str:
        spelt = [UNKNOWN_MARK if piece == SPECIALS[UNK] else piece for piece in pieces]
        return self._processor.decode_pieces(spelt).replace(WORD_START, " ")


class Presplit:
    """A dictionary alone, as from fairseq-preprocess. Text comes already split, with either kind of mark or none."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._ids = _ids_of(symbols)
        starts = sum(symbol.startswith(WORD_START) for symbol in symbols)
        self._marks_starts = starts > sum(symbol.endswith(CONTINUED) for symbol in symbols)

    def encode(self, lines: list[str], threads: int) -> list[list[int]]:
        return [[self._ids.get(token, UNK) for token in line.split()] for line in lines]

    def join(self, pieces: Sequence[str]) -> str:
        if self._marks_starts:
            return "".join(pieces).replace(WORD_START, " ")
        return (" ".join(pieces) + " ").replace(f"{CONTINUED} ", "").rstrip()

    def starts_word(self, previous: str, piece: str) -> bool:
        return bool(_STARTS_WORD.match(piece)) if self._marks_starts else not previous.endswith(CONTINUED)


class Bpe(Presplit):
    """subword-nmt's BPE. A piece that the dictionary lacks is split again into pieces that it has."""

    def __init__(self, symbols: Sequence[str], model: bytes) -> None:
        from subword_nmt.apply_bpe import BPE

        self._bpe = BPE(io.StringIO(model.decode()), vocab=set(symbols))
        self._ids, self._marks_starts = _ids_of(symbols), False
        self._encode_word = lru_cache(CACHED_WORDS)(self._split)

    def _split(self, word: str) -> tuple[int, ...]:
        self._bpe.cache = {}  # subword-nmt's cache has no bound. Another thread may be reading the old one.
        return tuple(self._ids.get(piece, UNK) for piece in self._bpe.segment_tokens(parts_of(word)))

    def encode(self, lines: list[str], threads: int) -> list[list[int]]:
        return [[id_ for word in line.split() for id_ in self._encode_word(word)] for line in lines]


Subwords = SentencePiece | Presplit
MODELS: dict[str, type[SentencePiece] | type[Bpe]] = {"sentencepiece": SentencePiece, "bpe": Bpe}
