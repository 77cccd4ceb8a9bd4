"""The flags of fairseq's multilingual task: checked for training, and taken from the checkpoint for decoding."""

import glob
import os
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.multilingual import TASK, is_multilingual, pairs_of, tag_kinds, tagged_languages
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.text.directions import choose_pair, languages_of, parse_pairs
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import dashed

_SPELLING = "lang_tok_style", "lang_tok_replacing_bos_eos", "langtoks_specs"
_PLACES = "encoder_langtok", "decoder_langtok", "langtoks"


def training_problems(args: Namespace) -> Iterator[str]:
    if not args.lang_pairs:
        yield f"--task {TASK} needs the pairs; add them, as in --lang-pairs en-de,en-fr"
        return
    pairs, (on_source, on_target) = pairs_of(vars(args)), tag_kinds(vars(args))
    for language in sorted({*languages_of(pairs)} - {*tagged_languages(vars(args))}):
        yield f"{'--lang-dict' if args.lang_dict else '--langs'} lacks {language}, which --lang-pairs has; add it"
    folders = [folder for folder in map(Path, args.data.split(os.pathsep)) if folder.is_dir()]
    for folder in folders:
        if (manifest := Manifest.read(folder)) and any(each.prefix for each in manifest.languages.values()):
            yield f"the rows of {folder} ask for their direction already; drop --task {TASK} and --lang-pairs"
    for pair in pairs if folders else ():
        names = (glob.escape(f"{args.train_subset}.{a}-{b}.") + "*" for a, b in (pair, pair[::-1]))
        if not any(any(folder.glob(name)) for name in names for folder in folders):
            yield f"{args.data} has no {args.train_subset} split for {'-'.join(pair)}; correct --lang-pairs"
    ((source, targets),) = Counter(source for source, _ in set(pairs)).most_common(1)
    if targets > 1 and not (on_target or (on_source or "").startswith("tgt")):
        yield f"nothing would tell the model which language to translate {source} into; add --encoder-langtok tgt"


def _checkpoints(paths: str | None) -> list[store.Checkpoint]:
    return [store.load(path) for path in map(Path, (paths or "").split(os.pathsep)) if path.is_file()]


def default_to_trained_task(parser: ArgumentParser, words: list[str]) -> None:
    """Let a decoding command of a multilingual checkpoint leave out --task."""
    if "--beam" in parser._option_string_actions:
        first = ArgumentParser(add_help=False, allow_abbrev=False)
        first.add_argument("--path", nargs="?")
        if any(each.multilingual for each in _checkpoints(first.parse_known_args(words)[0].path)):
            parser.set_defaults(task=TASK)


def _take_tags(checkpoint: store.Checkpoint, given: Namespace, args: Namespace) -> None:
    """Set the flags of the tags as they were in training, and refuse those that were given otherwise."""
    trained = checkpoint.flags("task")
    on_source, on_target = kinds = tag_kinds(trained)
    values = {name: trained[name] for name in _SPELLING}
    values |= {"encoder_langtok": on_source, "decoder_langtok": bool(on_target), "langtoks": {"main": kinds}}
    named = given.langs or given.lang_dict
    # The user's languages stand in for a file that only the machine of the training may have had.
    if checkpoint.record.directions or not (named and trained.get("lang_dict")):
        values |= {"langs": list(checkpoint.directions.languages), "lang_dict": None}
    asked = vars(given) | {
        "langtoks": given.langtoks and {"main": tag_kinds(vars(given))},
        "langs": tagged_languages(vars(given)) if named else None,
        "lang_dict": None,
    }
    for name, value in values.items():
        if asked[name] not in (None, value):
            flag = "--lang-dict" if name == "langs" and given.lang_dict else dashed(name)
            shown = ",".join(value) if isinstance(value, list) else value
            how = f"with {dashed(name)} {shown}" if value else "without it"
            raise UserError(f"{flag} contradicts {checkpoint.path}, which was trained {how}; drop the flag")
    vars(args).update(values, extra_data=trained.get("extra_data"))


def _take_direction(checkpoint: store.Checkpoint, given: Namespace, args: Namespace) -> None:
    """Settle -s and -t. An untrained pair is zero-shot translation, which --lang-pairs must ask for by naming it."""
    pairs, known = pairs_of(checkpoint.flags("task")), set(tagged_languages(vars(args)))
    for pair in parse_pairs(given.lang_pairs) if given.lang_pairs else ():
        if pair not in pairs and known.issuperset(pair):
            pairs.append(pair)
    args.source_lang, args.target_lang = choose_pair(
        pairs, args.source_lang, args.target_lang, checkpoint.path
    )
    args.lang_pairs = ",".join(map("-".join, pairs))


def inherit_from_training(parser: ArgumentParser, words: list[str], args: Namespace) -> None:
    """Give a decoding command the tags of its checkpoints, and one of their directions."""
    if not is_multilingual(vars(args)):
        return
    given = parser.parse_known_args(words, Namespace(**dict.fromkeys((*_SPELLING, *_PLACES))))[0]
    first: store.Checkpoint | None = None
    for checkpoint in _checkpoints(args.path):
        if checkpoint.multilingual:
            first = first or checkpoint
            if tag_kinds(first.flags("task")) != tag_kinds(checkpoint.flags("task")):
                raise UserError(
                    f"{first.path} and {checkpoint.path} place their language tags differently; decode one"
                )
            _take_tags(checkpoint, given, args)
            _take_direction(checkpoint, given, args)
        elif checkpoint.kind:  # A stock model may have met these tags under another of fairseq's tasks.
            raise UserError(f"{checkpoint.path} is not multilingual; decode it alone, and without --task")
