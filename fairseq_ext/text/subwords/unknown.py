"""Characters that an imported model's vocabulary lacks. The model would drop them, or write its unknown symbol.

Punctuation and the letters of ordinary words are shown as characters that look like them, so that the word is still
translated. Names, other scripts and symbols are protected instead.
"""

import unicodedata

import regex

from fairseq_ext.text.spans import SLOT, Kind, Span
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import UNK

_LOOKALIKES = {
    **dict.fromkeys("‘’‚‹›ʼ", "'"),
    **dict.fromkeys("“”„«»「」『』", '"'),
    **dict.fromkeys("‐‒–—―−", "-"),
    **{"。": ".", "、": ",", "œ": "oe", "æ": "ae", "ß": "ss"},
}
# SentencePiece's usual normalisation turns 10² into 102, and 1½ into 11⁄2.
_FLATTENED = regex.compile(
    r"[\p{Decomposition_Type=Super}\p{Decomposition_Type=Sub}\p{Decomposition_Type=Fraction}](?<!\p{L})"
)
_NUMBER_BEFORE = regex.compile(r"(?r)\d+(?:[.,]\d+)*")  # It is matched backwards.
_NUMBER_AFTER = regex.compile(r" ?\d+(?:[.,]\d+)*")
_CHARACTER = regex.compile(r"\X")  # with its accents
# A word, where spaces delimit words, or else one character.
_UNIT = regex.compile(r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}])(?=\p{L})\X)+|\X")


def _lacking(characters: set[str], codec: Codec) -> set[str]:
    listed = list(characters)
    spelt = zip(listed, codec.encode(listed), strict=True)
    return {
        each for each, ids in spelt if UNK in ids or (_FLATTENED.match(each) and codec.decode(ids) != each)
    }


def _lookalikes(text: str, codec: Codec) -> dict[str, str | None]:
    """Map each character of a text that the vocabulary lacks to a similar one that it has, or to None."""
    if not (codec.imported and (_FLATTENED.search(text) or UNK in codec.encode([text])[0])):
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
    """Return what `respelt` would spoil or cannot mend: runs of words, symbols with their numbers, and marks."""
    found = _lookalikes(text, codec)
    ranges: list[tuple[int, int, Kind]] = []
    for unit in _UNIT.finditer(text) if found else ():
        others = [found[each] for each in _CHARACTER.findall(unit[0]) if each in found and each != SLOT]
        if not others or (all(others) and not unit[0][0].isupper()):
            continue
        start, end = unit.span()
        if unit[0][0].isalpha():
            if ranges and ranges[-1][2] == "word" and text[ranges[-1][1] : start] in ("", " "):
                start = ranges.pop()[0]
            ranges.append((start, end, "word"))
        elif number := _NUMBER_BEFORE.match(text, 0, start) or _NUMBER_AFTER.match(text, end):
            ranges.append((min(start, number.start()), max(end, number.end()), "number"))
        else:
            ranges.append((start, end, "mark"))
    return [Span(start, end, text[start:end], kind) for start, end, kind in ranges]
