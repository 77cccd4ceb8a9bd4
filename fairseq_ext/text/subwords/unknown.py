"""Characters that an imported model's vocabulary lacks. The model would drop them, or write its unknown symbol.

Punctuation and the letters of ordinary words are shown as characters that look like them, so that the word is still
translated. Names, other scripts and symbols are protected instead.
"""

import unicodedata

import regex

from fairseq_ext.text.spans import SLOT, Span
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import UNK

_LOOKALIKES = {
    **dict.fromkeys("‘’‚‹›ʼ", "'"),
    **dict.fromkeys("“”„«»「」『』", '"'),
    **dict.fromkeys("‐‒–—―−", "-"),
    **{"。": ".", "、": ",", "œ": "oe", "æ": "ae", "ß": "ss"},
}
_CHARACTER = regex.compile(r"\X")  # with its accents
# A word, where spaces delimit words, or else one character.
_UNIT = regex.compile(r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}])(?=\p{L})\X)+|\X")


def _lacking(characters: set[str], codec: Codec) -> set[str]:
    listed = list(characters)
    return {each for each, ids in zip(listed, codec.encode(listed), strict=True) if UNK in ids}


def _lookalikes(text: str, codec: Codec) -> dict[str, str | None]:
    """Map each character of a text that the vocabulary lacks to a similar one that it has, or to None."""
    if not codec.imported or UNK not in codec.encode([text])[0]:
        return {}
    similar = {}
    for each in _lacking({*_CHARACTER.findall(text)}, codec):
        bare = unicodedata.normalize("NFD", each)[0]
        similar[each] = _LOOKALIKES.get(each, bare if bare.isascii() and bare.isalpha() else each)
    lacking = _lacking({*similar.values()}, codec)
    return {each: None if other in lacking else other for each, other in similar.items()}


def respelt(text: str, codec: Codec) -> str:
    """Return a text with lookalikes in the place of the characters that the vocabulary lacks."""
    found = _lookalikes(text, codec)
    return _CHARACTER.sub(lambda match: found.get(match[0]) or match[0], text) if found else text


def unspellable(text: str, codec: Codec) -> list[Span]:
    """Return what `respelt` would spoil or cannot mend: runs of words as spans, and other characters as marks."""
    found, spans = _lookalikes(text, codec), list[Span]()
    for unit in _UNIT.finditer(text) if found else ():
        others = [found[each] for each in _CHARACTER.findall(unit[0]) if each in found and each != SLOT]
        if not others or (all(others) and not unit[0][0].isupper()):
            continue
        start, end = unit.span()
        if not unit[0][0].isalnum():
            spans.append(Span(start, end, unit[0], "mark"))
            continue
        if spans and spans[-1].kind == "word" and text[spans[-1].end : start] in ("", " "):
            start = spans.pop().start
        spans.append(Span(start, end, text[start:end]))
    return spans
