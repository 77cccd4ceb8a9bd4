"""The parallel data of a run: one direction of its folder, or the several of a multilingual model."""

import contextlib
import filecmp
import logging
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.folder import DataFolder, multilingual_pairs
from fairseq_ext.corpus.manifest import FILE_NAME
from fairseq_ext.scoring import PROTOCOLS, tokenizer_for
from fairseq_ext.text.directions import Pair, parse_pairs
from fairseq_ext.text.languages import base_language
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.api import prepare
from fairseq_ext.workflows.run.request import Request

logger = logging.getLogger(__name__)
PREPARED = "data"  # in --out, for a run that was given raw text


@dataclass(frozen=True)
class Corpus:
    """The directions that a run trains. The counts are over all of them, and a length includes the language tag."""

    directions: list[DataFolder]
    multilingual: bool

    @property
    def pairs(self) -> list[Pair]:
        return [(each.source_lang, each.target_lang) for each in self.directions]

    def tokens(self, split: str) -> int:
        return sum(each.tokens(split) for each in self.directions)

    def size(self, split: str) -> int:
        return sum(each.pairs(split) for each in self.directions)

    def longest(self, split: str) -> int:
        return max(each.longest(split) for each in self.directions) + self.multilingual

    def longer_than(self, split: str, tokens: int) -> int:
        return sum(each.longer_than(split, tokens - self.multilingual) for each in self.directions)


def _check(request: Request, asked: Namespace, data: DataFolder) -> None:
    """Refuse now whatever decoding or scoring would refuse after training."""
    if not data.test_splits:
        raise UserError(f"{request.data} has no test split to score; prepare it with --test or --hold-out")
    for split in asked.train_subset, *asked.valid_subset.split(","), *data.test_splits:
        if not (data.pairs(split) and data.tokens(split)):
            raise UserError(f"the {split} split of {request.data} is empty; prepare it again")
    if tags := data.target_tags(asked.train_subset):
        raise UserError(
            f"the {data.target_lang} side of {request.data} has the tag {tags[0]}, which this model would learn "
            "to write; use a folder without --tags"
        )
    tokenizer_for(data.target_lang)
    for protocol in request.protocols:
        PROTOCOLS[protocol].check(data.target_lang)


def _check_direction(start: Path, data: DataFolder) -> None:
    """Refuse to fine-tune a model backwards, which a joint vocabulary would let pass."""
    checkpoint = store.load(start)
    if checkpoint.prompts and (data.source_codec.prefix or data.target_codec.prefix):
        return  # The rows ask for their direction, and the model's languages are only its default.
    languages = [base_language(each) for each in checkpoint.languages]
    if languages == [base_language(data.target_lang), base_language(data.source_lang)] != languages[::-1]:
        raise UserError(
            f"{start} translates {'-'.join(languages)}, not {data.source_lang}-{data.target_lang}; add or drop "
            f"--reverse, or to retrain it in this direction use -- --finetune-from-model {start}"
        )


def asked_pairs(data: Path, asked: Namespace) -> list[Pair]:
    """The pairs of a multilingual model: those of --lang-pairs, or of the folder unless -s or -t takes one."""
    if not (asked.source_lang or asked.target_lang):
        return parse_pairs(asked.lang_pairs) if asked.lang_pairs else multilingual_pairs(data)
    if asked.lang_pairs:
        raise UserError("--lang-pairs contradicts -s and -t, which train a bilingual model; drop one")
    return []


@contextlib.contextmanager
def with_data_folder(request: Request, asked: Namespace, like: Path | None) -> Iterator[Request]:
    """Yield the request with a data folder. Raw text is first prepared in --out, for the model `like`.

    If the block fails, a new folder is removed, since it would stand in the way of a corrected command.
    """
    if request.data.is_dir() or not (like or request.data.is_file()):
        if request.test:
            raise UserError(f"--test goes with raw text; give it to the `prepare` that makes {request.data}")
        yield request
        return
    if not like:
        raise UserError(
            f"{request.data} is a file; add --from to fine-tune on it, or run `fairseq-ext prepare`"
        )
    if request.dry_run:
        raise UserError(f"--dry-run needs a data folder; make one with `fairseq-ext prepare --like {like}`")
    if request.reverse:
        raise UserError("--reverse needs a data folder; give raw pairs' direction as in -- -s de -t en")
    with contextlib.ExitStack() as undo:
        if not request.out.exists():
            request.out.mkdir(parents=True, exist_ok=True)
            undo.callback(_remove_if_empty, request.out)
        if _prepare(request, asked, like, folder := request.out / PREPARED):
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
        yield replace(request, data=folder, test=())
        undo.pop_all()
    logger.info("the data is in %s, where report.json counts what was kept and dropped", folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _prepare(request: Request, asked: Namespace, like: Path, folder: Path) -> bool:
    """Prepare the raw text as `folder`, and return whether that is new. An earlier one must hold the same data."""
    languages = {
        "source_lang": asked.source_lang,
        "target_lang": asked.target_lang,
        "pairs": asked.lang_pairs,
    }
    with tempfile.TemporaryDirectory(dir=request.out) as scratch:
        prepare(
            out=(draft := Path(scratch, PREPARED)),
            like=like,
            train=request.data,
            test=request.test,
            **languages,
        )
        if not folder.exists():
            with contextlib.suppress(OSError):  # Another rank may have been quicker.
                draft.rename(folder)
        manifest = folder / FILE_NAME
        if draft.exists() and not (
            manifest.is_file() and filecmp.cmp(manifest, draft / FILE_NAME, shallow=False)
        ):
            raise UserError(
                f"{folder} holds other data than these files give; undo that or choose another --out"
            )
        return not draft.exists()


def open_corpus(request: Request, asked: Namespace) -> Corpus:
    """Open and check the data. `asked` are the flags after `--`."""
    pairs = asked_pairs(request.data, asked)
    directions = [
        DataFolder(request.data, *pair) for pair in pairs or [(asked.source_lang, asked.target_lang)]
    ]
    if request.reverse:
        directions = [DataFolder(request.data, each.target_lang, each.source_lang) for each in directions]
    first = directions[0]
    for data in directions:
        _check(request, asked, data)
    if len({(*each.source_codec.symbols, "", *each.target_codec.symbols) for each in directions}) > 1:
        raise UserError(f"the pairs of {request.data} differ in their dictionaries; use `prepare --pairs`")
    if request.start and not pairs and store.load(request.start).multilingual:
        pair = f"{first.source_lang}-{first.target_lang}"
        raise UserError(
            f"{request.start} is multilingual; keep its tags with -- --lang-pairs {pair}, and no -s or -t"
        )
    if request.start and not pairs and not request.last_checkpoint.exists():
        _check_direction(request.start, first)
    if not first.target_codec.subwords:
        logger.info(
            "%s has no raw references, so they are rebuilt from its tokens; "
            "to use raw ones, give them to `fairseq-ext score` with the translations",
            request.data,
        )
    return Corpus(directions, bool(pairs))
