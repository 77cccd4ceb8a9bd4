"""CSV as spreadsheets and data frames write it: a header, quoted cells, and commas or semicolons."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.formats.columns import named_columns
from fairseq_ext.corpus.formats.table import HEAD_ROWS, TITLE_ROWS, choose_layout, split_lines
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import one_line

_SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab"}


def read_csv(path: Path, languages: tuple[str, str], columns: Sequence[str] | None) -> Iterator[Row]:
    separator = _separator_of_header(path, languages)
    if not (separator or columns):
        raise UserError(
            f"{path} has no header that names {' and '.join(languages)}; check -s and -t, make "
            f"`{','.join(languages)}` the first line, or for a file without a header add --tsv-columns"
        )
    separator = separator or ","
    lines = split_lines(path, delimiter=separator, skipinitialspace=True, strict=True)
    head = list(islice(lines, HEAD_ROWS))
    if not head:
        return
    layout = choose_layout(path, head, languages, columns)
    name = _SEPARATORS[separator]
    fix = f"give every row all its columns, and put text that holds a {name} in quotation marks"
    for source, target in layout.pairs(path, chain(head[layout.skip :], lines), name, fix):
        yield one_line(source), one_line(target)


def _separator_of_header(path: Path, languages: tuple[str, str]) -> str | None:
    for separator in _SEPARATORS:
        for number, cells in islice(split_lines(path, delimiter=separator), TITLE_ROWS + 1):
            if named_columns(cells, languages, f"{path}, line {number}"):
                return separator
    return None
