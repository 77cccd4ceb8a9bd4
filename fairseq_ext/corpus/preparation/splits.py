"""Encoding and writing one split of a data folder."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.binary import Writer
from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.manifest import Split
from fairseq_ext.corpus.preparation.filters import Batch, Dropped
from fairseq_ext.corpus.preparation.options import MAX_TOKENS, PrepareOptions
from fairseq_ext.corpus.preparation.spool import Spool
from fairseq_ext.text.cleaning import clean
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID, UNK
from fairseq_ext.text.subwords.unknown import respelt
from fairseq_ext.text.tokenizers import tokenize

log = logging.getLogger(__name__)

RAW_FOLDER = "raw"
HeldOut = dict[str, list[tuple[str, Row]]]  # by language, each validation or test sentence with its row


@dataclass
class TrainingSet:
    name: str
    weight: float
    tag: str
    kept: int = 0
    dropped: Dropped = field(default_factory=Dropped)


class SplitWriter:
    """The files of one split. Each `write_` method applies the rules of its kind of split, and finishes them."""

    def __init__(
        self, folder: Path, split: str, name: str, codecs: Sequence[Codec], options: PrepareOptions
    ) -> None:
        self.split, self.name = split, name
        self._folder, self._codecs, self._options = folder, codecs, options
        stem = f"{split}.{options.source_lang}-{options.target_lang}"
        self._raw_stem = stem if options.pairs else split
        self.sides = [Writer(folder / f"{stem}.{c.language}", FIRST_ID + len(c.symbols)) for c in codecs]
        self.dropped = Dropped()
        self._sets: Sequence[TrainingSet] = ()
        self.leaked: set[Row] = set()  # the held-out rows that share a sentence with this training split
        self._rows: Sequence[Row] = ()
        self._truncated = 0
        self._raw: dict[str, list[str]] = {}
        self._digest = hashlib.sha256()
        self._by_subwords = options.length_unit == "subwords"
        self._prefixes = [codec.prefix_ids if codec.imported else [] for codec in codecs]
        self._room = MAX_TOKENS - max(map(len, self._prefixes))
        self._max_length = min(options.max_length, self._room) if self._by_subwords else self._room

    def write_train(self, sets: Sequence[TrainingSet], spools: Sequence[Spool], held_out: HeldOut) -> None:
        """Write the training sets one after another. A tag does not count towards a pair's length."""
        self._sets, max_ratio = sets, self._options.max_ratio if self._by_subwords else math.inf
        watched = self._watched(held_out) if self._options.keep_overlap else ()
        for one, spool in zip(sets, spools, strict=True):
            (tag,) = self._codecs[0].encode([one.tag])
            for batch in spool.drain(f"encoding {one.name}"):
                sides = zip(self._codecs, batch, strict=True)
                ids: Batch = [codec.encode_tokenized(lines, self._options.workers) for codec, lines in sides]
                self._respell(ids, batch)
                max_length = min(self._max_length, self._room - len(tag))
                sources, targets, *texts = one.dropped.by_length([*ids, *batch], ids, max_length, max_ratio)
                self._add([[tag + row for row in sources] if tag else sources, targets])
                one.kept += len(sources)
                for rows_by_text, lines in zip(watched, texts, strict=False):
                    for text in rows_by_text.keys() & map(str.lower, map(clean, lines)):
                        self.leaked.update(rows_by_text.pop(text))
            for reason, count in one.dropped.items():
                self.dropped[reason] += count
        self._finish()

    def write_valid(self, rows: list[Row], tags: list[str]) -> None:
        """Drop only the pairs that would stop fairseq-train, or are longer than any training pair may be."""
        pairs = zip(tags, rows, strict=True)
        tagged = [(f"{tag} {row[0]}", *row[1:]) if tag and row[0].strip() else row for tag, row in pairs]
        ids = self._encode(tagged)
        self._respell(ids, [[row[side] for row in tagged] for side in (0, 1)])
        self.dropped.note(ids)
        *ids, tagged, self._rows = self.dropped.by_length(
            [*ids, tagged, rows], ids, self._max_length, math.inf
        )
        self._add(ids)
        self._keep_raw(tagged)
        self._finish()

    def write_test(self, rows: list[Row]) -> None:
        """Keep every line, in order."""
        ids = self._encode(rows)
        if too_long := [
            n for n, pair in enumerate(zip(*ids, strict=True), 1) if max(map(len, pair)) > self._room
        ]:
            lines = ", ".join(map(str, too_long[:10])) + (", …" if len(too_long) > 10 else "")
            log.warning(
                f"warning: {self.name}, line {lines}: cut to {self._room:,} tokens; references stay whole"
            )
        self._rows, self._truncated = rows, len(too_long)
        self._add([[row[: self._room] for row in side] for side in ids])
        self._keep_raw(rows)
        self._finish()

    @property
    def kept(self) -> int:
        return self.sides[0].sentences

    def manifest(self) -> Split:
        weighted = len({one.weight for one in self._sets if one.kept}) > 1
        weights = tuple((one.kept, one.weight) for one in self._sets if weighted)
        tags = tuple(one.tag for one in self._sets if one.tag)
        return Split(self.name, self._raw, self._digest.hexdigest(), weights, tags)

    def report(self, leaked: set[Row]) -> dict[str, Any]:
        sides = dict(zip(self._options.languages, self.sides, strict=True))
        tokens = {code: int(side.counts.sum()) for code, side in sides.items()}
        in_training = sum(row in leaked for row in self._rows)
        return {
            "name": self.name,
            "kept": self.kept,
            "dropped": dict(self.dropped),
            "truncated": self._truncated,
            "references": len(self._raw[self._options.target_lang]) if self._raw else 1,
            "tokens": tokens,
            "unknown_rate": {code: int(side.counts[UNK]) / tokens[code] for code, side in sides.items()},
            **({"sets": list(map(vars, self._sets))} if self._sets else {"in_training": in_training}),
        }

    def _watched(self, held_out: HeldOut) -> list[dict[str, list[Row]]]:
        """For each side, map the held-out sentences, tokenised and in lower case, to the rows that have them."""
        watched: list[dict[str, list[Row]]] = [{}, {}]
        for side, language in enumerate(self._options.languages):
            for line, row in held_out[language]:
                (text,) = tokenize([line], *self._options.text_processing[side])
                watched[side].setdefault(text.lower(), []).append(row)
        return watched

    def _encode(self, rows: Sequence[Row]) -> Batch:
        return [codec.encode([row[side] for row in rows]) for side, codec in enumerate(self._codecs)]

    def _respell(self, ids: Batch, texts: Batch) -> None:
        """Give an imported model lookalikes for the characters that it lacks, so that it does not learn to write ⁇."""
        for codec, rows, lines in zip(self._codecs, ids, texts, strict=True):
            for number in [n for n, row in enumerate(rows) if UNK in row] if codec.imported else ():
                (rows[number],) = codec.encode([respelt(lines[number], codec)])

    def _add(self, ids: Batch) -> None:
        for writer, prefix, rows in zip(self.sides, self._prefixes, ids, strict=True):
            writer.add([prefix + row for row in rows] if prefix else rows)

    def _keep_raw(self, rows: Sequence[Row]) -> None:
        (self._folder / RAW_FOLDER).mkdir(exist_ok=True)
        for column, lines in enumerate(zip(*rows, strict=True)):
            language = self._options.languages[min(column, 1)]
            name = f"{RAW_FOLDER}/{self._raw_stem}.{language}" + (f".{column - 1}" if column > 1 else "")
            # A stray line break may have left a run of spaces, which no metric counts.
            text = "".join(" ".join(filter(None, line.strip().split(" "))) + "\n" for line in lines).encode()
            (self._folder / name).write_bytes(text)
            self._raw.setdefault(language, []).append(name)
            self._digest.update(text)

    def _finish(self) -> None:
        for writer in self.sides:
            writer.finish()
            self._digest.update(writer.digest.digest())
