"""Reading a data folder, whether `prepare` or fairseq-preprocess wrote it."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fairseq_ext.corpus.binary import Dataset
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.text.directions import Pair, listed
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import read_dictionary
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.text import read_lines

# SPLIT.SOURCE-TARGET.LANGUAGE.idx
_INDEX_NAME = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+-[^.]+)\.(?P<language>[^.]+)\.idx")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 16, 1 << 16


def multilingual_pairs(path: Path) -> list[Pair]:
    """Return the pairs of a folder from `prepare --pairs`, and none for any other path."""
    manifest = Manifest.read(path)
    return list(manifest.pairs) if manifest and manifest.multilingual else []


class DataFolder:
    """One direction of a folder. The languages are needed only to reverse it or to choose among several."""

    def __init__(
        self, path: str | os.PathLike[str], source_lang: str | None = None, target_lang: str | None = None
    ) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise UserError(f"{self.path} is not a data folder; make one with `fairseq-ext prepare`")
        self._manifest = Manifest.read(self.path)
        self._indexes = [m for file in sorted(self.path.iterdir()) if (m := _INDEX_NAME.fullmatch(file.name))]
        self.source_lang, self.target_lang = self._direction(source_lang, target_lang)
        described, pair = self._manifest.pairs if self._manifest else {}, (self.source_lang, self.target_lang)
        self._reversed = pair not in described
        self._splits = described.get(pair[::-1] if self._reversed else pair, {})
        self.source_codec, self.target_codec = self._codec(self.source_lang), self._codec(self.target_lang)
        if self._reversed and (self.source_codec.prefix or self.target_codec.prefix):
            raise UserError(
                f"the rows of {self.path} ask for {self.target_lang}-{self.source_lang}, so it cannot be read in "
                f"reverse; prepare it again with -s {self.source_lang} -t {self.target_lang}"
            )
        self.joint = self.source_codec.symbols == self.target_codec.symbols

    @cached_property
    def split_names(self) -> dict[str, str]:
        """Each split's name in fairseq, and the name of the set that it was made from."""
        if self._manifest:
            return {split: entry.name for split, entry in self._splits.items()}
        return {split: split for split in self._prefixes}

    @property
    def test_splits(self) -> list[str]:
        splits = [split for split in self.split_names if re.fullmatch(r"test\d*", split)]
        return sorted(splits, key=lambda split: int(split.removeprefix("test") or 0))

    def target_tags(self, split: str) -> Sequence[str]:
        """Return the tags that start the target lines, as they do when a tagged folder is read in reverse."""
        return self._splits[split].tags if self._reversed and split in self._splits else ()

    def source_file(self, split: str) -> Path | None:
        """Return the file of a split's raw sources, if the folder has one."""
        raw = self._splits[split].raw if split in self._splits else None
        return self.path / raw[self.source_lang][0] if raw else None

    def sources(self, split: str) -> list[str]:
        return self._texts(split, self.source_codec)[0]

    def source_ids(self, split: str) -> list[list[int]]:
        """Return the ids of each source as fairseq reads them, with the end symbol."""
        return list(self.dataset(split, self.source_lang))

    def sample_source_ids(self, split: str, count: int) -> list[list[int]]:
        """Return the ids of up to `count` evenly spaced sources after their prefix, without reading the others."""
        dataset = self.dataset(split, self.source_lang)
        ends, ids = dataset.sizes.cumsum(dtype=np.int64), np.memmap(dataset.data, dataset.type, "r")
        rows = range(0, len(ends), -(-len(ends) // count))
        starts = ends - dataset.sizes + len(self.source_codec.prefix)
        return [(ids[starts[row] : ends[row]] - dataset.shift).tolist() for row in rows]

    def text_ids(self, split: str, language: str) -> Iterator[list[int]]:
        """Yield the ids of each sentence as `Codec.encode` gives them: without the prefix and the end symbol."""
        codec = self.source_codec if language == self.source_lang else self.target_codec
        return (ids[len(codec.prefix) : -1] for ids in self.dataset(split, language))

    def references(self, split: str) -> list[list[str]]:
        """Return one list of raw lines for each reference."""
        return self._texts(split, self.target_codec)

    def pairs(self, split: str) -> int:
        return len(self.dataset(split, self.source_lang).sizes)

    def tokens(self, split: str) -> int:
        """Return the number of target tokens, end symbols included, as fairseq counts them."""
        return self.dataset(split, self.target_lang).tokens

    def longest(self, split: str) -> int:
        """Return the length in tokens of the longest sentence on either side."""
        sides = self.source_lang, self.target_lang
        return max(int(self.dataset(split, language).sizes.max(initial=0)) for language in sides)

    def longer_than(self, split: str, tokens: int) -> int:
        """Count the pairs with a side of more than this many tokens."""
        sides = [self.dataset(split, language).sizes for language in (self.source_lang, self.target_lang)]
        return int((np.maximum(*sides) > tokens).sum())

    def fingerprint(self) -> str:
        """Return a hash of the dictionaries, the manifest's checksums, and a sample of each data file."""
        digest = hashlib.sha256()
        for codec in (self.source_codec, self.target_codec):
            digest.update("\n".join([codec.language, *codec.symbols]).encode())
        for entry in self._splits.values():
            digest.update((entry.sha256 + (str(entry.weights) if entry.weights else "")).encode())
        for prefix in self._prefixes.values():
            for language in (self.source_lang, self.target_lang):
                for suffix in ("idx", "bin"):
                    digest.update(file_sample(self.path / f"{prefix}.{language}.{suffix}"))
        return digest.hexdigest()[:16]

    def _direction(self, source: str | None, target: str | None) -> tuple[str, str]:
        if self._manifest:
            found = list(self._manifest.pairs)
        else:
            codes = sorted(path.name[len("dict.") : -len(".txt")] for path in self.path.glob("dict.*.txt"))
            possible = [(a, b) for a in codes for b in codes if a != b]
            written = {match["pair"] for match in self._indexes}
            found = [pair for pair in possible if "-".join(pair) in written] or possible
        if not found:
            raise UserError(
                f"{self.path} is not a folder of parallel data; make one with `fairseq-ext prepare`"
            )
        for directions in (found, [(b, a) for a, b in found]):
            fitting = [(a, b) for a, b in directions if source in (None, a) and target in (None, b)]
            if len(fitting) == 1:
                return fitting[0]
        raise UserError(
            f"{self.path} holds {listed(found)}; name the source and target language of one of them"
        )

    def _codec(self, language: str) -> Codec:
        symbols = read_dictionary(self.path / f"dict.{language}.txt")
        if not self._manifest:
            return Codec(language, symbols)
        entry = self._manifest.languages[language]
        if not (self.path / entry.model).is_file():
            raise UserError(f"{self.path / entry.model} is missing; copy or prepare the data again")
        model = (self.path / entry.model).read_bytes()
        whole, tags, prefix = map(tuple, (entry.whole, entry.language_tags, entry.prefix))
        return Codec(
            language,
            symbols,
            entry.subwords,
            model,
            entry.tokenizer,
            entry.lowercase,
            whole,
            tags,
            prefix,
            entry.imported,
        )

    @cached_property
    def _prefixes(self) -> dict[str, str]:
        """The start of each split's file names. As in fairseq, the reverse direction serves if ours is missing."""
        pairs = (f"{self.target_lang}-{self.source_lang}", f"{self.source_lang}-{self.target_lang}")
        return {
            m["split"]: f"{m['split']}.{pair}" for pair in pairs for m in self._indexes if m["pair"] == pair
        }

    def dataset(self, split: str, language: str) -> Dataset:
        if split not in self._prefixes:
            raise UserError(f"{self.path} has no {split} split; it has {', '.join(self._prefixes) or 'none'}")
        return Dataset.open(self.path / f"{self._prefixes[split]}.{language}")

    def _texts(self, split: str, codec: Codec) -> list[list[str]]:
        entry = self._splits.get(split)
        if entry and entry.raw:
            return [list(read_lines(self.path / name)) for name in entry.raw[codec.language]]
        return [[codec.decode(ids) for ids in self.text_ids(split, codec.language)]]


def open_any(path: Path, pairs: Sequence[Pair]) -> DataFolder:
    """Open the first of these pairs that the folder has, for their shared vocabulary; without any, its only one."""
    for pair in pairs:
        with contextlib.suppress(UserError):
            return DataFolder(path, *pair)
    return DataFolder(path, *pairs[0]) if pairs else DataFolder(path)


def file_sample(path: Path) -> bytes:
    """Return the size of a file and evenly spaced blocks of it, which cover all of a small one."""
    if not path.is_file():
        return b""
    size = path.stat().st_size
    blocks = [b"%d" % size]
    with path.open("rb") as stream:
        for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            stream.seek(start)
            blocks.append(stream.read(_BLOCK_BYTES))
    return b"".join(blocks)
