"""`manifest.json`: what a data folder holds beyond fairseq's own files.

Folders outlive releases. A reader ignores keys that it does not know, so a key with a default may be added
freely. Anything that would make an older reader misread a folder needs a higher `FORMAT_VERSION`.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fairseq_ext.text.directions import Pair, languages_of, parse_pairs
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json

# Version 3 is for several pairs or an imported model, and 2 for weights or whole symbols. Others are written as 1.
FORMAT_VERSION = 3
FILE_NAME = "manifest.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Language:
    tokenizer: str  # as `tokenizers.stored_name` gives it
    lowercase: bool
    subwords: str
    model: str  # relative to the folder, as are all paths here
    whole: Sequence[str] = ()  # symbols that are never split
    imported: bool = False  # This and the rest are the fields of an imported model's `Codec`.
    language_tags: Sequence[str] = ()
    prefix: Sequence[str] = ()  # It starts every row of this language's files.


@dataclass(frozen=True)
class Split:
    name: str  # as the user gave it
    raw: dict[str, list[str]]  # by language: one source file, a file for each reference; none for train
    sha256: str  # of the ids and the raw text
    weights: Sequence[
        tuple[int, float]
    ] = ()  # each set's number of pairs and its weight, if the weights differ
    tags: Sequence[str] = ()  # the tags that its sources start with


@dataclass(frozen=True)
class Manifest:
    languages: dict[str, Language]
    pairs: dict[Pair, dict[str, Split]]  # each pair's splits
    multilingual: bool = False  # It is from `prepare --pairs`, even if with only one.

    def write(self, folder: Path) -> None:
        languages = {code: _stored(each) for code, each in self.languages.items()}
        pairs = {
            "-".join(pair): {name: _stored(split) for name, split in splits.items()}
            for pair, splits in self.pairs.items()
        }
        stored = {"format_version": FORMAT_VERSION, "languages": languages, "pairs": pairs}
        if not self.multilingual:
            ((source, target),), (splits,) = self.pairs, pairs.values()
            plain = not any(
                {"whole", "weights"} & each.keys() for each in (*languages.values(), *splits.values())
            )
            version = 3 if self.languages[source].imported else 1 if plain else 2
            stored = {"format_version": version, "source_lang": source, "target_lang": target}
            stored |= {"languages": languages, "splits": splits}
        write_json(folder / FILE_NAME, stored)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        path = folder / FILE_NAME
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if not any(key in stored for key in ("format_version", "splits")):
                return None  # Another tool's file has the same name.
            if stored["format_version"] <= FORMAT_VERSION:
                if multilingual := "pairs" in stored:
                    found = dict(
                        zip(parse_pairs(list(stored["pairs"])), stored["pairs"].values(), strict=True)
                    )
                else:
                    found = {(stored["source_lang"], stored["target_lang"]): stored["splits"]}
                languages = {
                    code: _known(Language, stored["languages"][code]) for code in languages_of(found)
                }
                pairs = {
                    pair: {name: _known(Split, split) for name, split in splits.items()}
                    for pair, splits in found.items()
                }
                return cls(languages, pairs, multilingual)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged; copy or prepare the data again") from None
        raise UserError(
            f"{folder} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade fairseq-ext"
        )


def _stored(entry: Language | Split) -> dict[str, Any]:
    return {
        key: value
        for key, value in asdict(entry).items()
        if value != () and (key, value) != ("imported", False)
    }


def _known(kind: type[T], stored: dict[str, Any]) -> T:
    """Build a dataclass from the stored keys that this release knows."""
    names = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in stored.items() if key in names})


def repeated_rows(weights: Sequence[tuple[int, float]]) -> np.ndarray:
    """Return the rows that an epoch reads, from each set's number of pairs and its weight.

    The lightest set is read once. A weight 2.5 times as great reads every pair twice, and every other one thrice.
    """
    least = min(weight for pairs, weight in weights if pairs)
    counts = [np.diff(np.floor(np.arange(pairs + 1) * (weight / least) + 1e-6)) for pairs, weight in weights]
    return np.repeat(np.arange(sum(map(len, counts))), np.concatenate(counts).astype(np.int64))
