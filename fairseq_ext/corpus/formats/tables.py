"""TSV and CSV files. The csv module splits them; this one finds the header and checks the columns."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import mode
from typing import Any

from fairseq_ext.corpus.formats import Languages, Row, document_of, in_document
from fairseq_ext.corpus.formats.headers import (
    HEAD_ROWS,
    ROLE_WORDS,
    Header,
    in_order,
    label_of,
    read_header,
    unless_swapped,
)
from fairseq_ext.text.languages import base_language, is_major_language, matching
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import MAX_LINE_BYTES, one_line, read_lines

TITLE_ROWS = 5  # At most this many rows may stand above a header.

_SEPARATORS = ",;\t"
_TSV_FIX = (
    "fix the line, save as .csv if cells hold tabs or line breaks, or for a file per language give the prefix"
)
_CSV_FIX = "give every row all its columns, and put text that holds the separator in quotation marks"
_IDENTIFIER = re.compile(r"(?=.*\d)([!-~]+|[-\d\s.,:/]+)|https?://\S+")
_CATEGORY = re.compile(r"[-\w]+", re.ASCII)
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')

Line = tuple[int, list[str]]  # its number and its cells

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def read_tsv(path: Path, languages: Languages, given: Sequence[str] | None) -> Iterator[Row]:
    """Yield the pairs of a TSV file. `given` is --tsv-columns."""
    lines = tsv_lines(path)
    if head := list(islice(lines, HEAD_ROWS)):
        skip, header = _layout(path, head, languages, given)
        text_of = cell_reader(islice(tsv_lines(path), skip, None), header.columns)
        width = len(head[skip - 1][1]) if skip else mode(len(cells) for _, cells in reversed(head))
        body = _whole_cells(path, chain(head[max(skip - 1, 0) :], lines), width)
        for row in _pairs(path, body, bool(skip), header, languages, _TSV_FIX):
            yield in_document((text_of(row[0]), text_of(row[1])), document_of(row))


def read_csv(path: Path, languages: Languages, given: Sequence[str] | None) -> Iterator[Row]:
    """Yield the pairs of a CSV file. `given` is --tsv-columns."""
    lines = _split(path, delimiter=_separator(path, languages, given), skipinitialspace=True, strict=True)
    if head := list(islice(lines, HEAD_ROWS)):
        skip, header = _layout(path, head, languages, given)
        body = chain(head[max(skip - 1, 0) :], lines)
        for row in _pairs(path, body, bool(skip), header, languages, _CSV_FIX):
            yield in_document((one_line(row[0]), one_line(row[1])), document_of(row))


def tsv_lines(path: Path) -> Iterator[Line]:
    """Yield the rows that hold any text. Quotation marks stay, since corpora have unbalanced ones."""
    return (line for line in _split(path, delimiter="\t", quoting=csv.QUOTE_NONE) if set(line[1]) != {'""'})


def cell_reader(lines: Iterable[Line], columns: Sequence[int]) -> Callable[[str], str]:
    """Return a function that removes a spreadsheet's quoting from a cell of these columns of a TSV file.

    `lines` are all the rows below the header. They are read only if a cell could also be direct speech.
    """
    cells = (row[n] for _, row in lines for n in columns if n < len(row) and row[n] not in ("", '""'))
    from_spreadsheet = cache(lambda: _quoted_by_rule(cells))

    def text_of(cell: str) -> str:
        quoted = cell[:1] == '"' and _QUOTED.fullmatch(cell) and ('""' in cell[1:-1] or from_spreadsheet())
        return cell[1:-1].replace('""', '"') if quoted else cell

    return text_of


def _quoted_by_rule(cells: Iterable[str]) -> bool:
    """Tell whether a spreadsheet wrote these cells.

    It leaves no bare quotation mark. It doubles those in the text, and quotes either every cell or exactly those
    that hold a comma or semicolon.
    """
    rules, doubled, count, quoted_count = [{","}, {";"}, {",", ";"}], False, 0, 0
    for cell in cells:
        quoted = bool(_QUOTED.fullmatch(cell))
        if '"' in cell and not quoted:
            return False
        doubled, count, quoted_count = doubled or '""' in cell[1:-1], count + 1, quoted_count + quoted
        rules = [marks for marks in rules if marks.isdisjoint(cell) != quoted]
    return doubled or bool(rules) or quoted_count == count > 2


def _split(path: Path, **dialect: Any) -> Iterator[Line]:
    """Yield the rows that hold any text, each with the number of its first line."""
    # Python 3.10's reader refuses the stray NUL bytes of crawled text.
    reader = csv.reader((line.replace("\0", "") + "\n" for line in read_lines(path)), **dialect)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: not valid CSV ({error}); "
            "put the cell in quotation marks and double those inside it"
        ) from None


def _separator(path: Path, languages: Languages, given: Sequence[str] | None) -> str:
    """Return the separator of a CSV file: its header's, or else the one that splits its rows most evenly."""
    for separator in _SEPARATORS:
        if _find_header(path, list(islice(_split(path, delimiter=separator), TITLE_ROWS + 2)), languages)[1]:
            return separator
    if not given:
        raise UserError(
            f"{path} has no header that names {' and '.join(languages)}; check -s and -t, make "
            f"`{','.join(languages)}` the first line, or for a file without a header add --tsv-columns"
        )
    needed = max(map(given.index, languages)) + 1
    fits = {separator: _fit(path, separator, needed) for separator in _SEPARATORS}
    best, second, _ = sorted(fits, key=fits.__getitem__, reverse=True)
    if fits[best] == fits[second] != (0, 0):
        raise UserError(
            f"{path} could be separated by {best!r} or by {second!r}; add a header that names the languages, "
            f"such as `{best.join(given)}` or `{second.join(given)}`"
        )
    return best


def _fit(path: Path, separator: str, needed: int) -> tuple[int, int]:
    """Count the first rows that a separator splits to one width, and those where it is not followed by a space."""
    rows = []
    with suppress(UserError):  # Quoting is valid only under the right separator.
        for _, cells in islice(_split(path, delimiter=separator, strict=True), HEAD_ROWS):
            rows += [cells] * (len(cells) >= needed)
    width = mode(map(len, rows)) if rows else 0
    even = [cells for cells in rows if len(cells) == width]
    return len(even), sum(not any(cell.startswith(" ") for cell in cells[1:]) for cells in even)


def _whole_cells(path: Path, lines: Iterable[Line], width: int) -> Iterator[Line]:
    """Pass on the rows of a TSV file, and refuse a quoted cell that a tab or line break has cut in two."""
    previous: list[str] = []
    for number, cells in lines:
        if len(cells) != width:
            halves = list(pairwise(cells)) if len(cells) > width else []
            if previous and len(previous) + len(cells) == width + 1:
                halves.append((previous[-1], cells[0]))
            if any(_QUOTED.fullmatch(a + b) and a.count('"') % 2 for a, b in halves):
                raise UserError(
                    f"{path}, line {number}: a quoted cell holds a tab or line break; save as .csv"
                )
        previous = cells
        yield number, cells


def _pairs(
    path: Path, lines: Iterator[Line], has_header: bool, header: Header, languages: Languages, fix: str
) -> Iterator[Row]:
    """Yield the chosen cells of each row. No row may be wider than the first, which may be the header."""
    (source, target), _, fields, document = header
    needed, (first_number, first) = max(source, target, *fields) + 1, next(lines)
    for number, cells in chain([(first_number, first)], lines):
        if has_header and cells == first:  # Files that were joined end to end repeat their header.
            continue
        if len(cells) < needed:
            raise UserError(f"{path}, line {number}: expected {needed} columns, found {len(cells)}; {fix}")
        if any(map(str.strip, cells[len(first) :])):
            raise UserError(
                f"{path}, line {number}: {len(cells)} columns, but line {first_number} has {len(first)}; {fix}"
            )
        pair = in_order((cells[source], cells[target]), [cells[n] for n in fields], languages, path, number)
        yield pair if document is None or document >= len(cells) else in_document(pair, cells[document])


def _layout(
    path: Path, head: list[Line], languages: Languages, given: Sequence[str] | None
) -> tuple[int, Header]:
    """Return how many rows stand above the pairs, and the columns: as given, as named, or else the first two."""
    skip, header = _find_header(path, head, languages)
    if given:
        columns = tuple(map(given.index, languages))
        if header and header.by_language and header.columns != columns:
            raise UserError(
                f"{path}, line {head[skip - 1][0]}: the header and --tsv-columns name different columns; "
                "fix the header or leave out the flag"
            )
        return skip, Header(columns)
    columns = header.columns if header else (0, 1)
    body = [cells for _, cells in head[skip:] if len(cells) > max(columns)]
    if not header or len(head[skip - 1][1]) > 2:
        _refuse_identifiers(path, body, columns, languages)
    if not header:
        _refuse_unclear_header(path, head[0], languages)
    if not (header and header.states_languages):
        pairs = (tuple(cells[n] for n in columns) for cells in body)
        unless_swapped(pairs, languages, path, f"add {_columns_flag(columns[::-1], languages)}")
    return skip, header or Header(columns)


def _find_header(path: Path, head: list[Line], languages: Languages) -> tuple[int, Header | None]:
    """Return the header near the top, if any, and how many rows end with it. One that names languages wins."""
    found: tuple[int, Header | None] = 0, None
    for skip, (number, cells) in enumerate(head[: TITLE_ROWS + 1], start=1):
        if header := read_header(cells, languages, f"{path}, line {number}"):
            below = next((row for _, row in head[skip:] if row != cells), [])
            if all(below[column : column + 1] == [cells[column]] for column in header.columns):
                break  # Every row starts with its languages, as in `eng deu Hello. Hallo.`
            if header.states_languages:
                return skip, header
            found = found if found[0] else (skip, header)
    return found


def _columns_flag(columns: Sequence[int], languages: Languages) -> str:
    names = dict(zip(columns, languages, strict=False))
    return " ".join(["--tsv-columns", *(names.get(n, "id") for n in range(max(names) + 1))])


def _is_text(cells: list[str]) -> bool:
    """Tell a column of sentences from one of numbers, ids, addresses or a few repeated labels."""
    repeated = len(cells) > 1 and len(set(cells)) <= max(1, len(cells) // 5)
    identifiers = sum(map(bool, map(_IDENTIFIER.fullmatch, cells)))
    return identifiers < 0.9 * len(cells) and not (repeated and all(map(_CATEGORY.fullmatch, cells)))


def _refuse_identifiers(
    path: Path, rows: list[list[str]], chosen: Sequence[int], languages: Languages
) -> None:
    width = max(map(len, rows), default=0)
    columns = [[cell for row in rows if n < len(row) and (cell := row[n].strip(' "'))] for n in range(width)]
    texts = [n for n, cells in enumerate(columns) if _is_text(cells)]
    if texts and (wrong := [n for n in chosen if n not in texts]):
        example = _columns_flag(texts if len(texts) > 1 else chosen, languages)
        cells = columns[wrong[0]]
        holds = f"ids, numbers or labels such as {cells[0][:40]!r}" if cells else "no text"
        raise UserError(
            f"{path}: column {wrong[0] + 1} holds {holds}; "
            f"say which columns hold the sentences, as in {example}"
        )


def _refuse_unclear_header(path: Path, first: Line, languages: Languages) -> None:
    """Refuse a first row that may be a header or a pair, such as `French English`, `Original Deutsch` or `0 1`."""
    labels = list(map(label_of, first[1]))
    named = any(matching(labels, code, "") for code in languages) or not ROLE_WORDS.isdisjoint(labels)
    others = set(map(base_language, filter(is_major_language, labels)))
    numbered = len(set(labels)) > 1 and all(map(_IDENTIFIER.fullmatch, labels))
    if len(labels) > 1 and (named or len(others) > 1 or numbered):
        raise UserError(
            f"{path}, line {first[0]} looks like a header ({', '.join(first[1])[:80]}) but does not name both "
            f"{' and '.join(languages)}; fix it or -s and -t, or if it is a pair, add --tsv-columns"
        )
