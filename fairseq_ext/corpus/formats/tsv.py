"""Tab-separated pairs. Quotation marks are text, as corpora have them unbalanced."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from fairseq_ext.corpus.cleaning import UNSPACED
from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.languages import without_region
from fairseq_ext.corpus.tokenizers import CHINESE
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import read_lines

HEAD_ROWS = 100  # these decide the layout
TITLE_ROWS = 5  # that may stand above a header

# How a spreadsheet wraps a cell in quotation marks: the inner ones are doubled.
_WRAPPED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_HAN = re.compile(f"[{UNSPACED}]")

Line = tuple[int, list[str]]  # its number and its cells


def read_tsv(path: Path, languages: tuple[str, str], columns: Sequence[str] | None) -> Iterator[Row]:
    lines = tsv_lines(path)
    head = list(islice(lines, HEAD_ROWS))
    if not head:
        return iter(())
    skip, named = _header(head, languages)
    wanted = (columns.index(languages[0]), columns.index(languages[1])) if columns else named or (0, 1)
    model = head[max(skip - 1, 0)]
    text_of = cell_reader(head[skip:], wanted)

    def pair(line: Line) -> Row:
        number, row = line
        if len(row) <= max(wanted):
            raise UserError(
                f"{path}, line {number}: expected {max(wanted) + 1} tab-separated columns, found "
                f"{len(row)}; mend the line, or for one file per language give the prefix that they share"
            )
        if any(map(str.strip, row[len(model[1]) :])):
            raise UserError(
                f"{path}, line {number}: {len(row)} columns, but line {model[0]} has {len(model[1])}; "
                "remove tabs from the text"
            )
        return text_of(row[wanted[0]]), text_of(row[wanted[1]])

    first = list(map(pair, head[skip:]))
    if not (columns or named):
        _refuse_swapped(path, first, languages)
    return chain(first, map(pair, lines))


def tsv_lines(path: Path) -> Iterator[Line]:
    """A row with no text in any column is layout, not a pair."""
    return ((number, line.split("\t")) for number, line in enumerate(read_lines(path), 1) if line.strip())


def _header(head: list[Line], languages: tuple[str, str]) -> tuple[int, tuple[int, int] | None]:
    """How many rows to skip, and the source and target columns, if a row near the top names them."""
    for skip, (_, cells) in enumerate(head[: TITLE_ROWS + 1], start=1):
        names = [cell.strip(' "').lower() for cell in cells]
        for source, target in ([code.lower() for code in languages], ("source", "target"), ("src", "tgt")):
            if source in names and target in names:
                return skip, (names.index(source), names.index(target))
    return 0, None


def cell_reader(head: Sequence[Line], columns: Sequence[int]) -> Callable[[str], str]:
    """What turns a cell of these columns into its text, given the first lines of the file."""
    cells = [row[n] for _, row in head for n in columns if n < len(row) and row[n]]
    all_wrapped = len(cells) > 2 and all(map(_WRAPPED.fullmatch, cells))
    return lambda cell: _unwrapped(cell, all_wrapped)


def _unwrapped(cell: str, all_wrapped: bool) -> str:
    """A lone wrapped cell may well be speech, unless it has doubled marks inside."""
    if (all_wrapped or '""' in cell[1:-1]) and _WRAPPED.fullmatch(cell):
        return cell[1:-1].replace('""', '"')
    return cell


def _refuse_swapped(path: Path, head: list[Row], languages: tuple[str, str]) -> None:
    """Nothing in the file says which column is which, but Chinese shows."""
    expected = [without_region(code) in CHINESE for code in languages]
    found = [2 * sum(bool(_HAN.search(row[side])) for row in head) > len(head) for side in (0, 1)]
    if expected[0] != expected[1] and found == expected[::-1]:
        raise UserError(
            f"{path} has its Chinese in the other column; add --tsv-columns {languages[1]} {languages[0]}"
        )
