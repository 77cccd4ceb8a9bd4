"""`prepare`: raw parallel text to a fairseq data folder.

The first pass cleans the training text into spools and the second encodes it, with the vocabulary learned in
between. Only the validation and test sets are held in memory. Earlier passes collect the pairs that are held
out, so that the filters know them.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from fairseq_ext.corpus.formats import Row
from fairseq_ext.corpus.formats.sets import ParallelSet
from fairseq_ext.corpus.manifest import Language, Manifest
from fairseq_ext.corpus.preparation.filters import FIXES, REASONS, Dropped, SeenLines, describe
from fairseq_ext.corpus.preparation.holdout import hold_out
from fairseq_ext.corpus.preparation.intake import training_text
from fairseq_ext.corpus.preparation.options import PrepareOptions
from fairseq_ext.corpus.preparation.pairs import open_for, options_by_pair
from fairseq_ext.corpus.preparation.splits import HeldOut, SplitWriter, TrainingSet
from fairseq_ext.corpus.preparation.spool import Spool, progress
from fairseq_ext.corpus.preparation.vocabularies import build_codecs, learn_vocabularies
from fairseq_ext.text.cleaning import clean
from fairseq_ext.text.subwords import learning
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID, write_dictionary
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_folder, write_json

log = logging.getLogger(__name__)
MAX_HELD_OUT = 200_000


def prepare(options: PrepareOptions) -> dict[str, Any]:
    """Write the folder `options.out`, whole or not at all, and return what its report.json holds."""
    with whole_folder(Path(options.out)) as folder:
        given = options.sentencepiece_model and learning.load_sentencepiece(options.sentencepiece_model)
        corpora = [
            _Corpus(folder, each) for each in (options_by_pair(options) if options.pairs else [options])
        ]
        held_out: HeldOut = defaultdict(list)  # A sentence that one pair holds out is kept from them all.
        for corpus in corpora:
            corpus.hold_out(held_out)
        spools = [spool for corpus in corpora for spool in corpus.read_training(held_out)]
        vocabularies = (
            [] if options.like else [given, given] if given else learn_vocabularies(spools, options)
        )
        for corpus in corpora:
            corpus.write(corpus.options.given_codecs or build_codecs(vocabularies, corpus.options), held_out)
        return _describe(folder, corpora, options)


class _Corpus:
    """The sets of one pair of languages, on their way into the folder."""

    def __init__(self, folder: Path, options: PrepareOptions) -> None:
        self.folder, self.options = folder, options
        opened = partial(open_for, options)
        self.valid_set = next(map(opened, options.valid_sets), None)
        self.test_sets, self.train_sets = list(map(opened, options.test)), list(map(opened, options.train))
        self.tests = [_held_out(test_set, options) for test_set in self.test_sets]
        held_valid = self._split_training()
        self.valid = (  # each row with its tag
            [("", row) for row in _held_out(self.valid_set, options)]
            if self.valid_set
            else held_valid or _every_nth(self.train_sets, options)
        )
        self.sets: list[TrainingSet] = []
        self.spools: list[Spool] = []
        self.splits: list[SplitWriter] = []

    def _split_training(self) -> list[tuple[str, Row]]:
        """Take the missing sets from the training sets. Add the test set, and return the validation rows."""
        options, sets = self.options, self.train_sets
        tags = [tag for _, tag in options.mixture]
        held = hold_out(list(zip(sets, tags, strict=True)), options.held_out_splits, options.hold_out)
        if rows := [(f"{tag} {row[0]}".lstrip(), row[1]) for tag, row in held.rows.get("test", ())]:
            self.test_sets.append(
                ParallelSet(f"held out of {' '.join(one.name for one in sets)}", rows.__iter__)
            )
            self.tests.append(list(rows))
            self.train_sets = [
                replace(one, rows=partial(lambda one: filter(held.leaves, one.rows()), one), size=None)
                for one in sets
            ]
        return held.rows.get("valid", [])

    def _named(self, name: str) -> str:
        """Name a set in a message."""
        return f"{name} ({'-'.join(self.options.languages)})" if self.options.pairs else name

    def hold_out(self, held_out: HeldOut) -> None:
        for row in chain((row for _, row in self.valid), *self.tests):
            for column, line in enumerate(row):
                held_out[self.options.languages[min(column, 1)]].append((clean(line), row))

    def read_training(self, held_out: HeldOut) -> list[Spool]:
        """Make the first pass over the training sets."""
        options, numbers = self.options, count(1)
        unwanted = [{line.lower() for line, _ in held_out[language]} for language in options.languages]
        # A pair is a duplicate only among sets of one weight and tag, or the filter would undo those.
        seen: defaultdict[tuple[float, str], SeenLines] = defaultdict(SeenLines)
        for one, kind in zip(self.train_sets, options.mixture, strict=True):
            self.sets.append(counts := TrainingSet(one.name, *kind))
            pairs = _pairs(one, numbers, options.valid_every, False)
            text = training_text(pairs, unwanted, seen[kind], counts.dropped, options)
            self.spools.append(
                Spool(self.folder / f"{'-'.join(options.languages)}.{len(self.sets)}.spool", text)
            )
            if not options.keep_copies:
                counts.dropped.refuse_copies(self._named(one.name))
        if self.sets:
            self._check_training(sum(spool.lines for spool in self.spools))
        return self.spools

    def write(self, codecs: Sequence[Codec], held_out: HeldOut) -> None:
        """Encode and write every split."""
        self.codecs, options = codecs, self.options

        def begin(split: str, name: str) -> SplitWriter:
            self.splits.append(SplitWriter(self.folder, split, name, codecs, options))
            return self.splits[-1]

        if self.sets:
            train = begin("train", " ".join(one.name for one in self.sets))
            train.write_train(self.sets, self.spools, held_out)
            self._check_training(train.kept)
            for one in (one for one in self.sets if not one.kept):
                why = describe(one.dropped) or "it is empty"
                log.warning(f"warning: no pair of {self._named(one.name)} is left ({why})")
        if self.valid:
            share = f"one in {options.valid_every}" if options.valid_every else "held out"
            name = self.valid_set.name if self.valid_set else f"{share} of train"
            valid = begin("valid", name)
            valid.write_valid([row for _, row in self.valid], [tag for tag, _ in self.valid])
            _require_pairs(self._named("validation"), valid.kept, valid.dropped)
            valid.dropped.refuse_large_share(self._named(name), options.allow_dropping, in_words=False)
        for number, (test_set, rows) in enumerate(zip(self.test_sets, self.tests, strict=True)):
            begin(f"test{number or ''}", test_set.name).write_test(rows)

    def _check_training(self, kept: int) -> None:
        dropped = {reason: sum(one.dropped[reason] for one in self.sets) for reason in REASONS}
        _require_pairs(self._named("training"), kept, dropped)
        allowed, in_words = self.options.allow_dropping, self.options.length_unit == "words"
        for one in self.sets:
            one.dropped.refuse_large_share(self._named(one.name), allowed, in_words)


def _held_out(parallel: ParallelSet, options: PrepareOptions) -> list[Row]:
    rows = list(islice(parallel.rows(), MAX_HELD_OUT + 1))
    if not rows:
        raise UserError(f"{parallel.name} is empty; give a set with at least one pair")
    if len(rows) > MAX_HELD_OUT:
        raise UserError(f"{parallel.name} has over {MAX_HELD_OUT:,} pairs; validate and test on fewer")
    if not options.keep_copies:
        counts = Dropped()
        counts.note([[clean(row[side]) for row in rows] for side in (0, 1)])
        counts.refuse_copies(parallel.name)
    return rows


def _pairs(one: ParallelSet, numbers: Iterator[int], every: int | None, held_out: bool) -> Iterator[Row]:
    """Yield the pairs of a set that --valid-every holds out, or the others. `numbers` run on between sets."""
    rows = progress(one.rows(), f"{'holding out from' if held_out else 'reading'} {one.name}", one.size)
    return (row[:2] for row in rows if not every or (next(numbers) % every == 0) == held_out)


def _every_nth(sets: Sequence[ParallelSet], options: PrepareOptions) -> list[tuple[str, Row]]:
    """Return the training pairs that --valid-every holds out, each with the tag of its set."""
    if not (every := options.valid_every):
        return []
    numbers, tagged_sets = count(1), zip(sets, options.mixture, strict=True)
    held = ((tag, row) for one, (_, tag) in tagged_sets for row in _pairs(one, numbers, every, True))
    rows = list(islice(held, MAX_HELD_OUT + 1))
    if not rows:
        raise UserError(f"there are fewer than {every} training pairs; lower --valid-every")
    if len(rows) > MAX_HELD_OUT:
        raise UserError(f"--valid-every holds out over {MAX_HELD_OUT:,} pairs; raise it")
    return rows


def _require_pairs(kind: str, kept: int, dropped: dict[str, int]) -> None:
    if not kept:
        fix = FIXES[max(dropped, key=dropped.__getitem__)]
        raise UserError(f"no {kind} pair is left (dropped: {describe(dropped) or 'none'}); {fix}")


def _describe(folder: Path, corpora: Sequence[_Corpus], options: PrepareOptions) -> dict[str, Any]:
    """Write the dictionaries, subword models, manifest and report."""
    source, target = corpora[0].codecs
    counts = [side.counts for corpus in corpora for side in corpus.splits[0].sides]
    separate = options.separate_vocabs or options.separate_dicts
    if joint := not separate and source.symbols == target.symbols:
        counts = [sum(counts[1:], counts[0])] * len(counts)
    codecs, languages = {codec.language: codec for corpus in corpora for codec in corpus.codecs}, {}
    for (language, codec), seen in zip(codecs.items(), counts, strict=False):
        write_dictionary(folder / f"dict.{language}.txt", codec.symbols, seen[FIRST_ID:].tolist())
        suffix = f".{language}" if options.separate_vocabs or source.model != target.model else ""
        model = f"bpe{suffix}.codes" if codec.subwords == "bpe" else f"sentencepiece{suffix}.model"
        (folder / model).write_bytes(codec.model or b"")
        languages[language] = Language(
            codec.tokenizer, codec.lowercase, str(codec.subwords), model, codec.whole
        )
        if codec.imported:
            languages[language] = replace(
                languages[language], imported=True, language_tags=codec.language_tags, prefix=codec.prefix
            )
    pairs = {each.options.languages: {one.split: one.manifest() for one in each.splits} for each in corpora}
    Manifest(languages, pairs, bool(options.pairs)).write(folder)

    leaked = {row for corpus in corpora for row in corpus.splits[0].leaked}
    reports = {
        "-".join(each.options.languages): {one.split: one.report(leaked) for one in each.splits}
        for each in corpora
    }
    report: dict[str, Any] = {"pairs": reports} if options.pairs else reports.popitem()[1]
    report["vocabulary"] = {
        "subwords": source.subwords,
        "joint": joint,
        "requested": options.vocab_size,
        "size": {language: FIRST_ID + len(codec.symbols) for language, codec in codecs.items()},
    }
    write_json(folder / "report.json", report)
    return report
