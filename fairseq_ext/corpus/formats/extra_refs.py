"""The references of Ott et al. (2018): `S-n`, `T-n` or `Rk-n`, a tab, and the text."""

import re
from collections.abc import Iterator
from pathlib import Path

from fairseq_ext.corpus.formats import Row
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import read_lines

_LINE = re.compile(r"\s*(S|T|R\d+)-(\d+)(?:\t(.*))?")


def read_extra_refs(path: Path) -> Iterator[Row]:
    sentences: dict[str, dict[str, str]] = {}
    for number, line in enumerate(read_lines(path), start=1):
        if match := _LINE.fullmatch(line):
            sentences.setdefault(match[2], {})[match[1]] = match[3] or ""
        elif line.strip():
            raise UserError(f"{path}, line {number}: expected S-n, T-n or Rk-n and a tab; fix the line")
    extra = {label for texts in sentences.values() for label in texts} - {"S", "T"}
    labels = ["S", "T", *sorted(extra, key=lambda label: (len(label), label))]
    for id_, texts in sentences.items():
        if missing := [label for label in labels if label not in texts]:
            raise UserError(f"{path} has no line {missing[0]}-{id_}; give every sentence the same references")
        yield tuple(texts[label] for label in labels)
