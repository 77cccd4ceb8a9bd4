"""Everything that `prepare` can be asked for, with its defaults and limits."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fairseq_ext.corpus.preparation.filters import LARGE_SHARE, REASONS
from fairseq_ext.text.cleaning import clean
from fairseq_ext.text.directions import LANGUAGE_TAG, Pair, languages_of
from fairseq_ext.text.languages import best_match, same_language
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import SPECIALS, is_filler
from fairseq_ext.text.subwords.foreign import with_subwords
from fairseq_ext.text.subwords.models import MODELS
from fairseq_ext.text.tokenizers import TOKENIZERS, stored_name
from fairseq_ext.utils.defaults import POSITIONS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import between, check_options, check_rule, dashed, one_of, option
from fairseq_ext.utils.processes import usable_threads

MAX_TOKENS = POSITIONS - 1  # The end symbol takes one position.
MAX_WEIGHT_RATIO = 1000
NO_TAG = "-"
LENGTH_UNITS = ("subwords", "words")
_VOCABULARY = ("subwords", "vocab_size", "joint_vocab", "separate_vocabs", "separate_dicts", "min_count")
_TEXT_PROCESSING = ("tokenizer", "lowercase", "sentencepiece_model", "bpe_codes")
VOCABULARY_SIZE = between(1, 1_000_000)

Location = str | os.PathLike[str]
Processing = tuple[str, str, bool, tuple[str, ...]]  # a side's arguments of `tokenize`


@dataclass(frozen=True, kw_only=True)
class PrepareOptions:
    """Each field is the flag of the same name; docs/data.md describes them."""

    source_lang: str
    target_lang: str
    pairs: Sequence[Pair] = ()  # all those of a multilingual folder, the one above among them
    out: Path
    like: Sequence[Codec] = ()  # of a model or another folder, from `checkpoints.vocabulary.codecs_like`
    train: Sequence[Location] = option((), "training sets", metavar="P")
    weights: Sequence[float] = option((), "one for each training set: how often it is read", metavar="W")
    tags: Sequence[str] = option(
        (), "one for each training set, to start its sources; - for none", metavar="T"
    )
    valid: Location | Sequence[Location] | None = None
    valid_every: int | None = option(None, "instead of --valid, hold out every Nth pair", rule=between(2))
    test: Sequence[Location] = option((), "sets for test, test1, ...", metavar="P")
    hold_out: int | None = option(
        None,
        "without --valid, the pairs to hold out for validation and for test (default: a tenth, at most 1,000)",
        rule=between(0, 100_000),
    )
    tsv_columns: Sequence[str] | None = option(None, "each column's language, without a header", metavar="L")

    tokenizer: str = option("none", f"{', '.join(TOKENIZERS)}; jieba for Chinese", rule=one_of(TOKENIZERS))
    lowercase: bool = option(False, "lower-case both sides")
    subwords: str = option("sentencepiece", " or ".join(MODELS), rule=one_of(MODELS))
    vocab_size: int | None = option(
        None, "most pieces or merges (default: by the text)", rule=VOCABULARY_SIZE
    )
    joint_vocab: bool = option(False, "one vocabulary (default: if the languages share a script)")
    separate_vocabs: bool = option(False, "a vocabulary for each language (default: if their scripts differ)")
    separate_dicts: bool = option(False, "joint BPE merges, but a dictionary for each language")
    min_count: int = option(1, "with BPE, leave out pieces seen fewer times", rule=between(1))
    sentencepiece_model: Path | None = option(None, "use this model instead of learning one")
    bpe_codes: Path | None = option(None, "with --like, if that carries only a dictionary")
    symbols: Sequence[str] = option((), "words that are never split, such as <sep>", metavar="S")

    max_length: int = option(250, "drop pairs with a longer side", rule=between(1, MAX_TOKENS))
    max_ratio: float = option(9.0, "drop pairs whose lengths differ by a larger factor", rule=between(1))
    length_unit: str = option("subwords", "of both limits: subwords or words", rule=one_of(LENGTH_UNITS))
    keep_duplicates: bool = option(False, "keep repeated training pairs")
    keep_overlap: bool = option(False, "keep pairs that share a sentence with valid or test")
    keep_copies: bool = option(False, "keep pairs whose two sides are the same text")
    allow_dropping: Sequence[str] = option(
        (), f"go on though these filters take over {LARGE_SHARE:.0%}: {', '.join(REASONS)}", metavar="REASON"
    )

    workers: int = field(default_factory=lambda: min(usable_threads(), 32))

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_lang, self.target_lang

    @property
    def valid_sets(self) -> Sequence[Location]:
        return [self.valid] if isinstance(self.valid, str | os.PathLike) else self.valid or []

    @property
    def held_out_splits(self) -> list[str]:
        """The splits that --hold-out takes from the training sets."""
        if self.valid or self.hold_out == 0 or not self.train:
            return []
        return ["test"] * (not self.test) if self.valid_every else ["test", "valid"]

    @property
    def language_tags(self) -> list[str]:
        return [LANGUAGE_TAG.format(language) for language in sorted(languages_of(self.pairs))]

    @property
    def mixture(self) -> list[tuple[float, str]]:
        """Each training set's weight and tag."""
        count = len(self.train)
        tags = ["" if tag == NO_TAG else tag for tag in self.tags]
        return list(zip(self.weights or [1.0] * count, tags or [""] * count, strict=True))

    @property
    def whole(self) -> tuple[str, ...]:
        """The symbols that are never split."""
        reserved = self.like[0].whole if self.like else ()
        return tuple(dict.fromkeys([*reserved, *self.symbols, *(tag for _, tag in self.mixture if tag)]))

    @cached_property
    def given_codecs(self) -> list[Codec]:
        """The codecs of `like`, in this folder's direction. A new language takes the vocabulary of its side."""
        like = [codec if codec.subwords else self._with_subwords(codec) for codec in self.like]
        theirs = [codec.language for codec in like]

        def agreement(codes: Sequence[str]) -> int:
            return sum((a == b) + same_language(a, b) for a, b in zip(theirs, codes, strict=False))

        turned = agreement(self.languages[::-1]) > agreement(self.languages)
        return [
            codec.for_language(code)
            for codec, code in zip(like[::-1] if turned else like, self.languages, strict=False)
        ]

    def _with_subwords(self, codec: Codec) -> Codec:
        """Complete from the flags a codec that has only a dictionary, as one from fairseq-preprocess has."""
        if not (path := self.bpe_codes or self.sentencepiece_model):
            raise UserError(
                "--like carries no subword model; add its --bpe-codes or --sentencepiece-model, and its --tokenizer"
            )
        kind = "bpe" if self.bpe_codes else "sentencepiece"
        return with_subwords(codec, kind, path, self.tokenizer, self.lowercase)

    @property
    def text_processing(self) -> list[Processing]:
        given = [(codec.tokenizer, codec.language, codec.lowercase) for codec in self.given_codecs]
        asked = [(stored_name(self.tokenizer, code), code, self.lowercase) for code in self.languages]
        return [(*side, self.whole) for side in given or asked]

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()
        self._check_mixture()
        if self.pairs:
            self._check_pairs()
        elif len(self.valid_sets) > 1:
            raise UserError("give one set to --valid; several are for --pairs")

    def _check_values(self) -> None:
        for code in self.languages:
            # fairseq finds the languages by splitting file names at dots and hyphens.
            if not re.fullmatch(r"[A-Za-z]\w{0,31}", code, re.ASCII):
                raise UserError(f"{code!r} cannot name a language; use letters, digits and _, as in zh_CN")
        check_options(self)
        check_rule("workers", between(1, 256), self.workers)
        for reason in self.allow_dropping:
            check_rule("allow_dropping", one_of(REASONS), reason)

    def _check_combinations(self) -> None:
        if self.source_lang.lower() == self.target_lang.lower():
            raise UserError(f"both languages are {self.source_lang}; give the two sides different names")
        has_subwords = bool(self.like and self.like[0].subwords)
        for name in (*_VOCABULARY, *_TEXT_PROCESSING * has_subwords) if self.like else ():
            if getattr(self, name) != getattr(PrepareOptions, name):
                raise UserError(f"--like brings its own vocabulary; remove {dashed(name)}")
        if self.like and self.like[0].imported and any(codec.prefix for codec in self.like):
            theirs = [codec.language for codec in self.like]
            if not (
                self.pairs or all(best_match(a, [b]) for a, b in zip(self.languages, theirs, strict=True))
            ):
                raise UserError(
                    f"--like knows the prefix of {'-'.join(theirs)} alone; give it the imported model itself"
                )
        if self.bpe_codes and (self.sentencepiece_model or not self.like):
            raise UserError(
                "--bpe-codes goes with --like, for a model that carries only a dictionary; remove it"
            )
        if self.like and not (self.train or self.valid or self.test):
            raise UserError("give at least one of --train, --valid and --test")
        if self.hold_out and not self.held_out_splits:
            raise UserError("--hold-out takes the missing sets from --train; drop it, or --valid and --test")
        if not (self.like or (self.train and (self.test or self.held_out_splits))):
            raise UserError("give at least one set each to --train and --test, or --train alone to split it")
        if self.valid_every and not self.train:
            raise UserError("--valid-every holds out training pairs; give --train")
        validations = bool(self.valid) + bool(self.valid_every) + ("valid" in self.held_out_splits)
        if validations not in ((0, 1) if self.like else (1,)):
            raise UserError("give either --valid, or --valid-every to hold out training pairs")
        if self.tsv_columns and any(list(self.tsv_columns).count(code) != 1 for code in self.languages):
            raise UserError(f"--tsv-columns must name {self.source_lang} and {self.target_lang} once each")
        for flag, given in (("--min-count", self.min_count > 1), ("--separate-dicts", self.separate_dicts)):
            if given and self.subwords != "bpe":
                raise UserError(f"{flag} applies only to BPE; remove it, or add --subwords bpe")
        if self.joint_vocab + self.separate_dicts + self.separate_vocabs > 1:
            raise UserError(
                "--joint-vocab, --separate-dicts and --separate-vocabs exclude each other; choose one"
            )
        if self.sentencepiece_model and (self.vocab_size or self.separate_vocabs or self.subwords == "bpe"):
            raise UserError(
                "--sentencepiece-model brings its own vocabulary; "
                "remove --vocab-size, --separate-vocabs and --subwords bpe"
            )

    def _check_pairs(self) -> None:
        for pair in (pair for n, pair in enumerate(self.pairs) if pair in self.pairs[:n]):
            raise UserError(f"--pairs has {'-'.join(pair)} twice; drop one")
        for name in filter(vars(self).get, ("separate_vocabs", "separate_dicts")):
            raise UserError(f"--pairs makes one vocabulary for all languages; remove {dashed(name)}")
        if self.weights:
            raise UserError("--weights is for one pair; balance several with --sampling-method in training")
        if not self.like:
            return
        if self.like[0].imported:
            raise UserError(
                "an imported model trains on one pair at a time; give -s and -t instead of --pairs"
            )
        if self.like[0].symbols != self.like[1].symbols:
            raise UserError("--like has two vocabularies, and --pairs needs one; remove --like")
        for tag in (tag for tag in self.language_tags if tag not in self.like[0].symbols):
            raise UserError(
                f"the vocabulary of --like has no language tag {tag}, and cannot grow; remove that pair, or --like"
            )

    def _check_mixture(self) -> None:
        for flag, values in ("--weights", self.weights), ("--tags", self.tags):
            if values and len(values) != len(self.train):
                raise UserError(
                    f"{flag} has {len(values)} values for {len(self.train)} --train sets; give one for each"
                )
        if not all(0 < weight <= MAX_WEIGHT_RATIO * min(self.weights) < math.inf for weight in self.weights):
            raise UserError(
                f"--weights must be above 0, and within a factor of {MAX_WEIGHT_RATIO:,} of each other"
            )
        for symbol in self.whole:
            if (
                len(symbol) < 2
                or clean(symbol).split() != [symbol]
                or symbol in SPECIALS
                or is_filler(symbol)
            ):
                raise UserError(
                    f"{symbol!r} cannot be a tag or symbol; write one word of your own, as in <bt>"
                )
            if self.like and symbol not in self.like[0].whole:
                raise UserError(
                    f"the vocabulary of --like has no symbol {symbol}, and cannot grow; "
                    "drop it, or reserve it with --symbols in the first `prepare`"
                )
