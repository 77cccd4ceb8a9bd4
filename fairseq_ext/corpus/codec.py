"""One language's raw text to fairseq ids and back, the same in `prepare` and in `translate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from fairseq_ext.corpus.cleaning import clean
from fairseq_ext.corpus.dictionary import FIRST_ID, SPECIALS, UNK, is_filler
from fairseq_ext.corpus.subwords import MODELS, Presplit, Subwords
from fairseq_ext.corpus.tokenizers import TOKENIZERS, tokenize, word_tokenizer
from fairseq_ext.utils.errors import UserError

STATE_VERSION = 1


@dataclass(frozen=True)
class Codec:
    """`symbols[i]` has id `i + 4`. Without `subwords`, text is only split on spaces and looked up."""

    language: str
    symbols: list[str] = field(repr=False)
    subwords: str | None = None
    model: bytes | None = field(default=None, repr=False)
    tokenizer: str = "none"  # as `tokenizers.stored_name` gives it
    lowercase: bool = False

    def __post_init__(self) -> None:
        if self.subwords not in (None, *MODELS) or self.tokenizer.partition(":")[0] not in TOKENIZERS:
            raise UserError(f"unknown text processing {self.tokenizer}, {self.subwords}; upgrade fairseq-ext")

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Ids without the end-of-sentence symbol. A blank line gives none."""
        cleaned = list(map(clean, lines) if self.subwords else lines)
        return self.encode_tokenized(tokenize(cleaned, self.tokenizer, self.language, self.lowercase))

    def encode_tokenized(self, lines: list[str], threads: int = 1) -> list[list[int]]:
        """The last step of `encode`, for lines that are already cleaned and tokenised."""
        return self._subwords.encode(lines, threads) if lines else []

    def decode(self, ids: Sequence[int]) -> str:
        """One line of raw text. Of the special symbols only the unknown one shows."""
        pieces = [self._symbol(id_) for id_ in ids if id_ >= UNK]
        return self.detokenize(self._subwords.join([piece for piece in pieces if not is_filler(piece)]))

    def detokenize(self, words: str) -> str:
        """The last step of `decode`, for text whose subwords are already joined."""
        # Byte pieces can spell anything, a line break included.
        return clean(word_tokenizer(self.tokenizer, self.language).join(words))

    def starts_word(self, previous_id: int, id: int) -> bool:
        """Whether a line may be cut between these two tokens."""
        return self._subwords.starts_word(self._symbol(previous_id), self._symbol(id))

    def to_state(self) -> dict[str, Any]:
        """Plain values only, so that a checkpoint holding them passes torch's safe loading."""
        return {"version": STATE_VERSION, **{item.name: getattr(self, item.name) for item in fields(self)}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Codec":
        if state["version"] > STATE_VERSION:
            raise UserError("this vocabulary was written by a newer fairseq-ext; upgrade it")
        return cls(**{item.name: state[item.name] for item in fields(cls)})

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.to_state(),)  # leaves the loaded subword model behind

    def _symbol(self, id_: int) -> str:
        return SPECIALS[id_] if id_ < FIRST_ID else self.symbols[id_ - FIRST_ID]

    @cached_property
    def _subwords(self) -> Subwords:
        if self.subwords is None:
            return Presplit(self.symbols)
        try:
            return MODELS[self.subwords](self.symbols, self.model or b"")
        except (RuntimeError, ValueError):
            raise UserError(
                f"the {self.language} subword model is damaged; copy or prepare it again"
            ) from None
