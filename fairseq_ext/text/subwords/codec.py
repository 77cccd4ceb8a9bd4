"""One language's raw text to fairseq ids and back, the same in `prepare` and in `translate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from fairseq_ext.text.cleaning import clean
from fairseq_ext.text.languages import same_language
from fairseq_ext.text.subwords.dictionary import FIRST_ID, SPECIALS, UNK, is_filler
from fairseq_ext.text.subwords.models import CONTINUED, MODELS, ImportedPieces, Presplit, Subwords
from fairseq_ext.text.tokenizers import is_known, split_at, stored_name, tokenize, word_tokenizer
from fairseq_ext.utils.errors import UserError

STATE_VERSION = 3
# The version that added each later field. A state has the lowest version that holds those in use.
_SINCE = {"whole": 2, "language_tags": 3, "prefix": 3, "imported": 3}
_TUPLES = "whole", "language_tags", "prefix"


@dataclass(frozen=True)
class Codec:
    """A language's tokeniser, subword model and dictionary.

    `symbols[i]` has id `i + 4`. Without `subwords`, text is only split on spaces and looked up.
    """

    language: str
    symbols: list[str] = field(repr=False)
    subwords: str | None = None
    model: bytes | None = field(default=None, repr=False)
    tokenizer: str = "none"  # as `tokenizers.stored_name` gives it
    lowercase: bool = False
    whole: tuple[str, ...] = ()  # tags and other symbols that are never split; each counts as a word
    language_tags: tuple[str, ...] = field(default=(), repr=False)  # a model's symbols that are no text
    prefix: tuple[str, ...] = ()  # the symbols that tell such a model its direction; `encode` leaves them out
    # An imported model reads text that we have not cleaned, and each row of its data folders starts with the prefix.
    imported: bool = False

    def __post_init__(self) -> None:
        if self.subwords not in (None, *MODELS) or not is_known(self.tokenizer):
            raise UserError(f"unknown text processing {self.tokenizer}, {self.subwords}; upgrade fairseq-ext")

    def for_language(self, language: str) -> "Codec":
        """Return the codec with the same vocabulary and kind of tokeniser, for another language."""
        same = language == self.language or (":" in self.tokenizer and same_language(language, self.language))
        tokenizer = self.tokenizer if same else stored_name(self.tokenizer.partition(":")[0], language)
        return replace(self, language=language, tokenizer=tokenizer)

    def with_prefix(self, language: str, prefix: Sequence[str]) -> "Codec":
        """Return an imported model's codec for another direction. The two share the loaded subword model."""
        other = replace(self, language=language, prefix=tuple(prefix))
        vars(other)["_subwords"] = self._subwords
        return other

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Return each line's ids, without the end-of-sentence symbol. A blank line gives none."""
        cleaned = list(map(clean, lines) if self.subwords and not self.imported else lines)
        return self.encode_tokenized(
            tokenize(cleaned, self.tokenizer, self.language, self.lowercase, self.whole)
        )

    def encode_tokenized(self, lines: list[str], threads: int = 1) -> list[list[int]]:
        """Return the ids of lines that are already cleaned and tokenised."""
        if not (self.whole and lines):
            return self._subwords.encode(lines, threads) if lines else []
        parts = [split_at(line, self.whole) for line in lines]  # text and symbols take turns
        texts = iter(self._subwords.encode([text.strip() for row in parts for text in row[::2]], threads))
        ids = (
            ([self._whole_ids[part]] if n % 2 else next(texts) for n, part in enumerate(row)) for row in parts
        )
        return [list(chain.from_iterable(row)) for row in ids]

    def leading_symbols(self, line: str) -> tuple[str, str]:
        """Return the whole symbols that a line starts with, each with a space after it, and the rest."""
        parts, count = split_at(line, self.whole), 0
        while count + 1 < len(parts) and not parts[count].strip():
            count += 2
        return "".join(f"{symbol} " for symbol in parts[1:count:2]), "".join(parts[count:]).lstrip()

    def decode(self, ids: Sequence[int]) -> str:
        """Return one line of raw text. Special symbols are left out, except for the unknown one."""
        symbols = (self._symbol(id_) for id_ in ids if id_ >= UNK)
        pieces = [each for each in symbols if not (is_filler(each) or each in self._tags)]
        runs = groupby(pieces, self.whole.__contains__) if self.whole else [(False, iter(pieces))]
        texts = (
            " ".join(run) if whole else self.detokenize(self._subwords.join(list(run))) for whole, run in runs
        )
        return " ".join(filter(None, texts))

    def detokenize(self, words: str) -> str:
        """Return raw text for words whose subwords are already joined."""
        # Byte pieces can spell anything, a line break included.
        if self.imported:
            return " ".join(words.split())
        return clean(word_tokenizer(self.tokenizer, self.language).join(words))

    def starts_word(self, previous_id: int, id: int) -> bool:
        """Tell whether a line may be cut between these two tokens."""
        return self._subwords.starts_word(self._symbol(previous_id), self._symbol(id))

    def ends_word(self, previous_id: int, id: int) -> bool:
        """Tell whether `id` leaves the word before it whole: it starts another, or is punctuation or the end."""
        if min(previous_id, id) < FIRST_ID or self.starts_word(previous_id, id):
            return True
        symbol = self._symbol(id)
        spelt_in_bytes = symbol.startswith("<0x")
        return not (symbol[0].isalnum() or spelt_in_bytes or self._symbol(previous_id).endswith(CONTINUED))

    def to_state(self) -> dict[str, Any]:
        """Return the codec as plain values, so that a checkpoint holding them passes torch's safe loading."""
        names = [item.name for item in fields(self) if item.name not in _SINCE or getattr(self, item.name)]
        version = max(_SINCE.get(name, 1) for name in names)
        return {"version": version} | {name: getattr(self, name) for name in names}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Codec":
        if state["version"] > STATE_VERSION:
            raise UserError("this vocabulary was written by a newer fairseq-ext; upgrade it")
        values = {item.name: state[item.name] for item in fields(cls) if item.name in state}
        values.update((name, tuple(state.get(name, ()))) for name in _TUPLES)  # JSON has only lists.
        return cls(**values)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.to_state(),)  # The loaded subword model is not pickled.

    def _symbol(self, id_: int) -> str:
        return SPECIALS[id_] if id_ < FIRST_ID else self.symbols[id_ - FIRST_ID]

    @cached_property
    def prefix_ids(self) -> list[int]:
        return [FIRST_ID + self.symbols.index(symbol) for symbol in self.prefix]

    @cached_property
    def _tags(self) -> frozenset[str]:
        return frozenset(self.language_tags)

    @cached_property
    def _whole_ids(self) -> dict[str, int]:
        return {symbol: FIRST_ID + self.symbols.index(symbol) for symbol in self.whole}

    @cached_property
    def _subwords(self) -> Subwords:
        if self.subwords is None:
            return Presplit(self.symbols)
        try:
            kind = ImportedPieces if self.imported else MODELS[self.subwords]
            return kind(self.symbols, self.model or b"")
        except (RuntimeError, ValueError):
            raise UserError(
                f"the {self.language} subword model is damaged; copy or prepare it again"
            ) from None
