"""JSON Lines: an object a line, with a key for each language at its top level or under `translation`."""

import json
import logging
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.formats import Languages, Row, in_document
from fairseq_ext.corpus.formats.headers import DOCUMENT_FIELD, in_order, read_header, unless_swapped
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import one_line, read_lines

log = logging.getLogger(__name__)


def read_jsonl(path: Path, languages: Languages) -> Iterator[Row]:
    """Yield the pairs. Objects that lack a side, or have null for it, are left out."""
    lines = (_record(line, path, number) for number, line in enumerate(read_lines(path), 1) if line.strip())
    header = read_header(tuple(next(lines, {})), languages, str(path))
    if header and not header.states_languages:
        return unless_swapped(
            _pairs(path, languages), languages, path, "swap -s and -t, or name the keys by language"
        )
    return _pairs(path, languages)


def _pairs(path: Path, languages: Languages) -> Iterator[Row]:
    header_of = lru_cache(maxsize=64)(lambda keys: read_header(keys, languages, str(path)))
    pairs, left_out, first = 0, 0, ""
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        record = _record(line, path, number)
        keys = tuple(record)
        if (header := header_of(keys)) and all(record[keys[n]] is not None for n in header.columns):
            pairs += 1
            pair = tuple(_text(record, keys[n], path, number) for n in header.columns)
            pair = in_order(pair, [record[keys[n]] for n in header.language_fields], languages, path, number)
            yield in_document(pair, None if header.document is None else record[keys[header.document]])
        else:
            left_out += 1
            first = first or f"line {number} has the keys {', '.join(map(repr, keys))[:200]}"
    if left_out and not pairs:
        raise UserError(
            f"{path} has no {'-'.join(languages)} pairs ({first}); give two of its keys as -s and -t"
        )
    if left_out:
        log.warning(
            f"warning: {path}: left out {left_out:,} objects that lack {' or '.join(languages)} ({first})"
        )


def _record(line: str, path: Path, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(
            f"{path}, line {number}: not a whole JSON object; write one object a line, with no array around them"
        )
    if isinstance(inner := record.get("translation"), dict):
        return {key: value for key, value in record.items() if DOCUMENT_FIELD.fullmatch(key)} | inner
    return record


def _text(record: dict[str, Any], key: str, path: Path, number: int) -> str:
    text = record[key]
    if not isinstance(text, str):
        raise UserError(f"{path}, line {number}: {key} is {json.dumps(text)[:40]}; make it one string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{path}, line {number}: {key} has half of a surrogate pair; remove it") from None
    return one_line(text)
