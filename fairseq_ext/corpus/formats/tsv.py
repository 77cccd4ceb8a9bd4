"""Tab-separated pairs. Quotation marks are text unless a spreadsheet added them: corpora have unbalanced ones."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import mode

from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.formats.table import HEAD_ROWS, TITLE_ROWS, Line, choose_layout, split_lines
from fairseq_ext.utils.errors import UserError

__all__ = ["HEAD_ROWS", "TITLE_ROWS", "Line", "cell_reader", "read_tsv", "tsv_lines"]

_FIX = (
    "fix the line, save as .csv if cells hold tabs or line breaks, or for a file per language give the prefix"
)


def read_tsv(path: Path, languages: tuple[str, str], columns: Sequence[str] | None) -> Iterator[Row]:
    lines = tsv_lines(path)
    head = list(islice(lines, HEAD_ROWS))
    if not head:
        return
    layout = choose_layout(path, head, languages, columns)
    text_of = cell_reader(head[layout.skip :], layout.columns)
    width = len(layout.model[1]) if layout.skip else mode(len(cells) for _, cells in reversed(head))
    body = _whole_cells(path, chain(head[layout.skip :], lines), width)
    for source, target in layout.pairs(path, body, "tab", _FIX):
        yield text_of(source), text_of(target)


def tsv_lines(path: Path) -> Iterator[Line]:
    """The rows that hold any text, with their quotation marks."""
    lines = split_lines(path, delimiter="\t", quoting=csv.QUOTE_NONE)
    return (line for line in lines if set(line[1]) != {'""'})  # an empty row with every cell quoted


def cell_reader(head: Sequence[Line], columns: Sequence[int]) -> Callable[[str], str]:
    """A function from a cell of these columns to its text, given the first lines of the file."""
    cells = [row[n] for _, row in head for n in columns if n < len(row) and row[n]]
    all_quoted = len(cells) > 2 and all(_unquoted(cell) is not None for cell in cells)

    def text_of(cell: str) -> str:
        # One quoted cell among plain ones is direct speech, unless it has doubled marks inside.
        text = _unquoted(cell) if all_quoted or '""' in cell[1:-1] else None
        return cell if text is None else text

    return text_of


def _unquoted(cell: str) -> str | None:
    """The text of a cell that is quoted by CSV's rules, or None for any other cell."""
    if not cell.startswith('"'):
        return None
    try:
        return next(csv.reader([cell], csv.excel_tab, strict=True))[0]
    except csv.Error:
        return None


def _whole_cells(path: Path, lines: Iterable[Line], width: int) -> Iterator[Line]:
    """Refuses a quoted cell that was cut in two by a tab or line break inside it."""
    previous: list[str] = []
    for number, cells in lines:
        if len(cells) != width:
            halves = list(pairwise(cells)) if len(cells) > width else []
            if previous and len(previous) + len(cells) == width + 1:
                halves.append((previous[-1], cells[0]))
            if any(_unquoted(a + b) is not None and a.count('"') % 2 for a, b in halves):
                raise UserError(
                    f"{path}, line {number}: a quoted cell holds a tab or line break; save as .csv"
                )
        previous = cells
        yield number, cells
