"""Which two of a header's names, or of a JSON object's keys, are the source and the target."""

import re
from collections.abc import Sequence

from fairseq_ext.corpus.languages import matching
from fairseq_ext.utils.errors import UserError

Columns = tuple[int, int]

_ROLES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
# What may stand beside a language, as in `text_en` or `German translation`.
_FILLERS = {"text", "sentence", "segment", "original", "translation", "source", "target", "src", "tgt", "trg"}


def label_of(name: str) -> str:
    """`en` for `Text (EN)`, and `english_us` for `English (US)`. Empty for what reads as a sentence."""
    words = [word for word in re.split(r"[-\s_():]+", name.strip().strip('"').lower()) if word]
    if len(words) > 1:
        words = [word for word in words if word not in _FILLERS] or words[:1]
    if len(words) > 1 and re.search(r"\w\s+\w", name):
        return ""
    return "_".join(words)


def language_columns(names: Sequence[str], languages: tuple[str, str], place: str) -> list[int | None]:
    """The column that is named after each language, if there is one."""
    labels = list(map(label_of, names))
    found = [matching(labels, *pair) for pair in (languages, languages[::-1])]
    for language, columns in zip(languages, found, strict=True):
        if all(found) and len({labels[column] for column in columns}) > 1:
            raise UserError(
                f"{place}: {' and '.join(names[column] for column in columns)} could each be {language}; "
                f"give one of them as the language, or rename the right one to {language}"
            )
    return [columns[0] if columns else None for columns in found]


def named_columns(names: Sequence[str], languages: tuple[str, str], place: str) -> Columns | None:
    """By the names of both languages, or else by `source` and `target`."""
    source, target = language_columns(names, languages, place)
    if source is not None and target is not None:
        return source, target
    labels = list(map(label_of, names))
    for first, second in _ROLES:
        if first in labels and second in labels:
            return labels.index(first), labels.index(second)
    return None
