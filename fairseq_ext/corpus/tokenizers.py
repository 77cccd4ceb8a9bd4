"""Splitting cleaned text into words, as the papers did before BPE, and joining words again."""

import logging
import re
from functools import cache
from typing import Protocol

from fairseq_ext.corpus.cleaning import MAX_WORD_LENGTH, parts_of
from fairseq_ext.corpus.languages import base_language, without_region

TOKENIZERS = ("none", "moses", "moses-aggressive")
CHINESE = ("zh", "zho", "cmn")


class Tokenizer(Protocol):
    def split(self, line: str) -> str: ...

    def join(self, words: str) -> str: ...


class Untouched:
    def split(self, line: str) -> str:
        return line

    def join(self, words: str) -> str:
        return words


class Moses:
    """The aggressive kind also normalises punctuation and splits hyphens, as fairseq's WMT scripts do."""

    def __init__(self, language: str, aggressive: bool) -> None:
        from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

        self._aggressive = aggressive
        self._normalizer = MosesPunctNormalizer(language)
        self._tokenizer = MosesTokenizer(language)
        self._detokenizer = MosesDetokenizer(language)

    def split(self, line: str) -> str:
        if len(line) > MAX_WORD_LENGTH:
            line = " ".join(part for word in line.split() for part in parts_of(word))
        if self._aggressive:
            line = self._normalizer.normalize(line)
        return " ".join(self._tokenizer.tokenize(line, aggressive_dash_splits=self._aggressive, escape=False))

    def join(self, words: str) -> str:
        return self._detokenizer.detokenize(words.split(), unescape=False)


class Jieba:
    # A space survives only between Latin words or numbers.
    _SURPLUS_SPACE = re.compile("(?<![0-9A-Za-zÀ-ɏ]) | (?![0-9A-Za-zÀ-ɏ])")

    def __init__(self) -> None:
        import jieba

        jieba.setLogLevel(logging.ERROR)
        self._segmenter = jieba.Tokenizer()

    def split(self, line: str) -> str:
        return " ".join(word for word in self._segmenter.cut(line) if word != " ")

    def join(self, words: str) -> str:
        return self._SURPLUS_SPACE.sub("", words)


def stored_name(name: str, language: str) -> str:
    """The tokeniser as folders and checkpoints record it: `moses` for `en`, but `moses:en` for `eng`.

    A plain name applies the language code as it is spelt, as in the folders of the first release. That
    release refuses a name with a colon, so it cannot tokenise such data by the wrong rules.
    """
    if name == "none" or without_region(language) in (base_language(language), *CHINESE):
        return name
    return f"{name}:{base_language(language)}"


@cache
def word_tokenizer(name: str, language: str) -> Tokenizer:
    """`name` is as `stored_name` gives it."""
    name, _, rules = name.partition(":")
    language = rules or language
    if name == "none":
        return Untouched()
    if without_region(language) in CHINESE:
        return Jieba()
    return Moses(without_region(language), aggressive=name == "moses-aggressive")


def tokenize(lines: list[str], name: str, language: str, lowercase: bool) -> list[str]:
    """Cleaned lines as the subword model sees them. Moses reads capitals, so lower-casing comes last."""
    if name != "none":
        lines = list(map(word_tokenizer(name, language).split, lines))
    return list(map(str.lower, lines)) if lowercase else lines
