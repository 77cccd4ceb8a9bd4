"""Which two of a table's column names, or of a JSON object's keys, are the source and the target."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from fairseq_ext.corpus.formats import Languages, Row
from fairseq_ext.text.identification import are_swapped
from fairseq_ext.text.languages import matching
from fairseq_ext.utils.errors import UserError

HEAD_ROWS = 100  # A file's layout is decided from this many rows.

# The names of the source and of the target, the clearest first, and then in German, French and Spanish.
_ROLES = (
    ("source", "src", "original", "input", "text", "sentence",
     "quelle", "quelltext", "ausgangstext", "origen"),
    ("target", "tgt", "trg", "translation", "translated", "reference", "output",
     "ziel", "zieltext", "übersetzung", "cible", "traduction", "destino", "traducción"),
)  # fmt: skip
# These words may also stand beside a language, as in `text_en` or `German translation`.
ROLE_WORDS = {"segment", *_ROLES[0], *_ROLES[1]}
_LANGUAGE_FIELDS = [re.compile(rf"\s*({'|'.join(role)})[-_ ]?lang(uage)?\s*", re.I) for role in _ROLES]
DOCUMENT_FIELD = re.compile(r'[\s"]*(doc(ument)?|file)[-_ ]?(id|name)?[\s"]*', re.I)


class Header(NamedTuple):
    columns: tuple[int, ...]  # of the source and the target
    by_language: bool = False  # False if they are named by role, as `source` and `target`
    language_fields: tuple[int, ...] = ()  # the columns, such as `src_lang`, that give each row's languages
    document: int | None = None  # the column, such as `doc_id`, that names each row's document

    @property
    def states_languages(self) -> bool:
        return self.by_language or bool(self.language_fields)


def label_of(name: str) -> str:
    """Return `en` for `Text (EN)`, `english_us` for `English (US)`, and nothing for a sentence."""
    words = [word for word in re.split(r"[-\s_():]+", name.strip().strip('"').lower()) if word]
    words = [word for word in words if word not in ROLE_WORDS] or words[:1]
    return "" if len(words) > 1 and re.search(r"\w\s+\w", name) else "_".join(words)


def read_header(names: Sequence[str], languages: Languages, place: str) -> Header | None:
    """Find the columns by the names of both languages, or else by their roles."""
    labels = list(map(label_of, names))
    found = [matching(labels, *pair) for pair in (languages, languages[::-1])]
    document = next((n for n, name in enumerate(names) if DOCUMENT_FIELD.fullmatch(name)), None)
    if all(found):
        for language, columns in zip(languages, found, strict=True):
            if len({labels[column] for column in columns}) > 1:
                raise UserError(
                    f"{place}: {' and '.join(names[column] for column in columns)} could each be {language}; "
                    f"give one of them as the language, or rename the right one to {language}"
                )
        return Header((found[0][0], found[1][0]), by_language=True, document=document)
    found = [[labels.index(word) for word in role if word in labels] for role in _ROLES]
    if not all(found):
        return None
    fields = [[n for n, name in enumerate(names) if field.fullmatch(name)] for field in _LANGUAGE_FIELDS]
    return Header(
        (found[0][0], found[1][0]), False, (fields[0][0], fields[1][0]) if all(fields) else (), document
    )


@lru_cache(maxsize=64)
def _order(stated: tuple[str, ...], languages: Languages) -> list[int]:
    return [*matching(stated, *languages), *matching(stated, *languages[::-1])]


def in_order(pair: Row, stated: Sequence[object], languages: Languages, path: object, line: int) -> Row:
    """Return a pair in the order of `languages`, given the languages that the file states for it, if any."""
    if not any(stated):
        return pair
    names = tuple(str(each).strip().strip('"')[:40] for each in stated)
    if sorted(order := _order(names, languages)) != [0, 1]:
        raise UserError(
            f"{path}, line {line} says that it is {'-'.join(names)}; keep only the {'-'.join(languages)} pairs"
        )
    return pair[order[0]], pair[order[1]]


def unless_swapped(rows: Iterator[Row], languages: Languages, name: object, fix: str) -> Iterator[Row]:
    """Pass on the rows of a set that does not state its languages, unless its sides are surely swapped."""
    head = list(islice(rows, HEAD_ROWS))
    if head and are_swapped(head, languages):
        raise UserError(f"{name} is {'-'.join(languages[::-1])}, not {'-'.join(languages)}; {fix}")
    return chain(head, rows)
