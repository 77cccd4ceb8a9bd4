"""Holding out validation and test sets from the training sets, by document where the files name documents.

A hash of its name decides whether a document is held out, so the choice depends on neither order nor a seed.
Without documents, all pairs with one source sentence go together.
"""

import contextlib
import hashlib
import heapq
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fairseq_ext.corpus.formats import Row, document_of
from fairseq_ext.corpus.formats.sets import ParallelSet
from fairseq_ext.corpus.preparation.spool import progress
from fairseq_ext.text.cleaning import clean
from fairseq_ext.utils.errors import UserError

log = logging.getLogger(__name__)
SHARE, MOST_PAIRS = 0.1, 1000  # of each held-out set, by default
SLACK = 1.2  # Whole documents may make a set this much larger than asked.
_CANDIDATES = 10_000  # Only this many groups are remembered, beyond the pairs asked for.

TaggedSet = tuple[ParallelSet, str]


@dataclass
class HoldOut:
    """The split of each held-out group of pairs, and the pairs of each split with the tag of their set."""

    by_document: bool = False
    splits: dict[bytes, str] = field(default_factory=dict)
    rows: dict[str, list[tuple[str, Row]]] = field(default_factory=dict)

    def group(self, row: Row) -> bytes:
        name = (self.by_document and document_of(row)) or clean(row[0]).lower()
        return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()

    def leaves(self, row: Row) -> bool:
        """Tell whether a pair stays in training."""
        return not self.splits or self.group(row) not in self.splits


@contextlib.contextmanager
def _quiet_readers() -> Iterator[None]:
    """Silence what the readers report, since they say it again when the training pairs are read."""
    readers = logging.getLogger("fairseq_ext.corpus.formats")
    with contextlib.ExitStack() as undo:
        undo.callback(readers.setLevel, readers.level)
        readers.setLevel(logging.ERROR)
        yield


def _pairs(sets: Sequence[TaggedSet]) -> Iterator[tuple[str, Row]]:
    for one, tag in sets:
        rows = progress(one.rows(), f"holding out from {one.name}", one.size)
        yield from ((tag, row) for row in rows if row[0].strip() and row[1].strip())


def _choose(sets: Sequence[TaggedSet], splits: Sequence[str], size: int | None, by_document: bool) -> HoldOut:
    """Choose each split's groups. None may fill over half of its set, so that no one document decides a score."""
    held, sizes, total, kept = HoldOut(by_document), Counter[bytes](), 0, _CANDIDATES + 2 * (size or 0)
    bound, named = b"\xff" * 8, False
    for _, row in _pairs(sets):
        total, named = total + 1, named or bool(document_of(row))
        if (group := held.group(row)) <= bound:
            sizes[group] += 1
        if len(sizes) > 2 * kept:
            lowest = heapq.nsmallest(kept, sizes)
            bound, sizes = lowest[-1], Counter({group: sizes[group] for group in lowest})
    held.by_document &= named
    wanted = size or min(round(SHARE * total), MOST_PAIRS)
    if 2 * wanted * len(splits) > total and size:
        raise UserError(f"--hold-out {size} would take over half of the {total:,} training pairs; lower it")
    for split in splits:
        count = 0
        for group in sorted(sizes.keys() - held.splits.keys()):
            if count < wanted and sizes[group] <= min((wanted + 1) // 2, SLACK * wanted - count):
                held.splits[group], count = split, count + sizes[group]
        if held.by_document and 2 * count < wanted:
            log.info(
                "the documents are too few or too large to hold out whole, so single sentences are held out"
            )
            return _choose(sets, splits, size, by_document=False)
        if not count:
            raise UserError(f"{total:,} training pairs are too few, or too alike, to hold any out; add more")
    return held


def hold_out(sets: Sequence[TaggedSet], splits: Sequence[str], size: int | None) -> HoldOut:
    """Hold out about `size` pairs for each of `splits`. A repeated pair is taken once."""
    if not splits:
        return HoldOut()
    with _quiet_readers():
        held = _choose(sets, splits, size, by_document=True)
        found = {
            (tag, row[:2]): split for tag, row in _pairs(sets) if (split := held.splits.get(held.group(row)))
        }
    for split in splits:
        held.rows[split] = [pair for pair, its_split in found.items() if its_split == split]
        groups = f"{list(held.splits.values()).count(split):,} documents with " if held.by_document else ""
        log.info(f"held out {groups}{len(held.rows[split]):,} pairs for {split}")
    return held
