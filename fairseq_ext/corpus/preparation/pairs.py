"""`prepare --pairs`: which of the given sets belong to which pair of languages."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.formats import document_of, in_document
from fairseq_ext.corpus.formats.headers import HEAD_ROWS
from fairseq_ext.corpus.formats.locating import locate
from fairseq_ext.corpus.formats.sets import ParallelSet, open_set
from fairseq_ext.corpus.preparation.options import Location, PrepareOptions
from fairseq_ext.text.directions import Pair
from fairseq_ext.utils.errors import UserError


def _named_pair(location: Location, pairs: Sequence[Pair]) -> Pair | None:
    """Return the last pair, in either order, that the path names, as `opus/en-de/train` and `test.de-en` do."""
    path = os.fspath(location)
    found = [
        (match.start(), each)
        for pair in pairs
        for each in (pair, pair[::-1])
        for match in re.finditer(rf"(?<![^\W_]){'-'.join(each)}(?![^\W_])", path)
    ]
    return max(found, key=lambda item: (item[0], len(item[1][1])))[1] if found else None


def _sets_of(pair: Pair, locations: Sequence[Location], pairs: Sequence[Pair]) -> list[int]:
    """Return the places of the sets that name this pair or no pair. Failing the first, the reverse will do."""
    names = [_named_pair(location, pairs) for location in locations]
    also_reversed = pair not in names or pair[::-1] not in pairs
    return [
        n for n, name in enumerate(names) if name in (None, pair) or (also_reversed and name == pair[::-1])
    ]


def open_for(options: PrepareOptions, location: Location) -> ParallelSet:
    """Open a set in the options' direction. A file's columns are in the order of the pair that it names."""
    as_given = Path(location).is_file() or "," in os.fspath(location)
    if not (as_given and _named_pair(location, options.pairs) == options.languages[::-1]):
        return open_set(location, options.languages, options.tsv_columns)
    found = open_set(location, options.languages[::-1], options.tsv_columns)
    return replace(
        found, rows=lambda: (in_document((row[1], row[0]), document_of(row)) for row in found.rows())
    )


def _refuse_unlabelled(by_pair: Sequence[PrepareOptions]) -> None:
    """Refuse a set that gives one text as two languages, as a TSV file without a header would."""
    language_of: dict[object, tuple[str, Pair]] = {}
    for options in by_pair:
        pair = options.languages
        for location in *options.train, *options.valid_sets, *options.test:
            rows = list(islice(open_for(options, location).rows(), HEAD_ROWS))
            files = tuple(locate(os.fspath(location), pair)[1])
            for language, lines in zip(pair, zip(*rows, strict=False), strict=False):
                first, first_pair = language_of.setdefault((files, lines), (language, pair))
                if first != language and first_pair != pair:
                    raise UserError(
                        f"{location} gives the same text as {first} and as {language}; put its pair in its "
                        f"name, as in train.{'-'.join(first_pair)}.tsv, or name its columns' languages"
                    )


def options_by_pair(options: PrepareOptions) -> list[PrepareOptions]:
    """Return the options of each pair, with its languages and its sets alone."""
    by_pair, given = [], {"train": options.train, "valid": options.valid_sets, "test": options.test}
    for pair in options.pairs:
        places = {flag: _sets_of(pair, locations, options.pairs) for flag, locations in given.items()}
        for flag in (flag for flag in given if given[flag] and not places[flag]):
            raise UserError(f"no --{flag} set is for {'-'.join(pair)}; add one, or drop the pair")
        sets: dict[str, Any] = {flag: [given[flag][n] for n in found] for flag, found in places.items()}
        if len(sets["valid"]) > 1:
            raise UserError(
                f"{sets['valid'][0]} and {sets['valid'][1]} are both for {'-'.join(pair)}; "
                "give one --valid set for each pair, with the pair in its name"
            )
        tags = [options.tags[n] for n in places["train"] if options.tags]
        by_pair.append(
            replace(
                options, source_lang=pair[0], target_lang=pair[1], tags=tags, symbols=options.whole, **sets
            )
        )
    _refuse_unlabelled(by_pair)
    return by_pair
