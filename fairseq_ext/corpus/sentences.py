"""Splitting a line into sentences, and joining their translations."""

from collections.abc import Iterable

from fairseq_ext.corpus.languages import base_language

_WITHOUT_SPACES = ("zh", "ja")


def split_sentences(line: str, language: str) -> list[str]:
    """A piece without a letter, such as the `1.` of a list, stays with its neighbour."""
    import sentencex

    pieces = [""]
    for piece in sentencex.segment(base_language(language), line):
        if any(map(str.isalpha, piece)) and any(map(str.isalpha, pieces[-1])):
            pieces.append("")
        pieces[-1] += piece
    return [piece.strip() for piece in pieces] if len(pieces) > 1 else [line]


def join_sentences(sentences: Iterable[str], language: str) -> str:
    return ("" if base_language(language) in _WITHOUT_SPACES else " ").join(filter(None, sentences))
