"""One reader for each format that parallel text comes in."""

Row = tuple[str, ...]  # a source line, then its references
Languages = tuple[str, str]  # of the source and the target


class _DocumentRow(Row):
    document: str


def in_document(row: Row, name: object) -> Row:
    """Return the row, marked with the name of its document if it has one."""
    if name in (None, ""):
        return row
    marked = _DocumentRow(row)
    marked.document = str(name)
    return marked


def document_of(row: Row) -> str:
    return getattr(row, "document", "")
