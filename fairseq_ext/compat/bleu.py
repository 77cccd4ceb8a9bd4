"""BLEU in fairseq's translation tasks as `fairseq-ext score` gives it: on detokenised text, with every reference.

A folder from `prepare` has its raw references and its subword model. Any other has only the targets' ids, so
those are read as `score` reads a log of fairseq-generate.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sacrebleu.metrics import BLEU, CHRF

from fairseq_ext.compat.commands.length_limit import default_in_validation
from fairseq_ext.compat.wrapping import Original
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.corpus.manifest import Manifest
from fairseq_ext.scoring import tokenizer_for
from fairseq_ext.scoring.fairseq_text import UNKNOWN_IN_REFERENCE, detokenized, is_tokenized, joined
from fairseq_ext.scoring.scores import corpus_score
from fairseq_ext.text.subwords.codec import Codec

logger = logging.getLogger(__name__)
Rows = list[tuple[str, ...]]  # Each sentence's references.


def _prepared(task: Any, split: str) -> tuple[Codec, Rows] | None:
    """The target's codec and the raw references, if `prepare` kept any for this split."""
    from fairseq.utils import split_paths

    path = Path(split_paths(task.cfg.data)[0])
    if split == "train" or not Manifest.read(path):
        return None
    folder, rows = DataFolder(path, task.cfg.source_lang, task.cfg.target_lang), Rows()
    names = (f"{split}{part or ''}" for part in itertools.count())  # fairseq may have combined these.
    while len(rows) < len(task.dataset(split)):
        rows += zip(*folder.references(next(names)), strict=True)
    return folder.target_codec, rows


def _with_split(collate: Original, split: str, *args: Any, **kwargs: Any) -> Any:
    sample = collate(*args, **kwargs)
    return sample | {"split": split} if sample else sample


def load_split(original: Original, task: Any, split: str, *args: Any, **kwargs: Any) -> None:
    """Load a split whose batches name it, and prepare its validation now, so that a refusal comes early."""
    replaced = task.datasets.get(split)
    original(task, split, *args, **kwargs)
    if task.cfg._name in ("translation", "deep_translation"):
        if replaced is not None:  # Its collater is a reference cycle, which would keep that shard in memory.
            del replaced.collater
        dataset = task.dataset(split)
        dataset.collater = functools.partial(_with_split, dataset.collater, split)
        if task.cfg.eval_bleu and hasattr(task, "tokenizer") and split != task.cfg.train_subset:
            _validation(task, split)


class _Validation:
    """--eval-bleu on one split."""

    def __init__(self, task: Any, split: str) -> None:
        self.task, self.language, self.plain = task, task.cfg.target_lang, task.cfg.eval_tokenized_bleu
        prepared: tuple[Codec | None, Rows] = _prepared(task, split) or (None, [])
        self.codec, self.rows = prepared
        self.moses = False
        if not self.codec:
            targets = task.dataset(split).tgt
            lines = [self._words(targets[row], UNKNOWN_IN_REFERENCE) for row in range(len(targets))]
            self.moses = not self.plain and is_tokenized(lines)
            self.rows = list(zip(detokenized(lines, self.language) if self.moses else lines, strict=True))
        elif self.plain:
            self.rows = [
                tuple(self._words(torch.tensor(ids), UNKNOWN_IN_REFERENCE) for ids in self.codec.encode(row))
                for row in self.rows
            ]
        tokenizer = "none" if self.plain else tokenizer_for(self.language, [row[0] for row in self.rows])
        self.metric = BLEU(
            lowercase=bool(self.codec and self.codec.lowercase), tokenize=tokenizer, force=True
        )

    def _words(self, ids: torch.Tensor, unknown: str) -> str:
        """Undo what --eval-bleu-remove-bpe and --eval-bleu-detok name, and any subwords that remain."""
        words = self.task.tgt_dict.string(ids, self.task.cfg.eval_bleu_remove_bpe, unk_string=unknown)
        return self.task.tokenizer.decode(words if self.plain else joined(words))

    def hypotheses(self, found: Sequence[torch.Tensor]) -> list[str]:
        if self.codec and not self.plain:
            return [self.codec.decode(ids.tolist()) for ids in found]
        start = len(self.codec.prefix) if self.codec else 0
        lines = [self._words(ids[start:], "UNKNOWNTOKENINHYP") for ids in found]
        return detokenized(lines, self.language) if self.moses else lines


def _validation(task: Any, split: str) -> _Validation:
    known = vars(task).setdefault("bleu_splits", {})
    return known.get(split) or known.setdefault(split, _Validation(task, split))


def forced_start(target: Codec | None, sample: dict[str, Any]) -> torch.Tensor | None:
    """The ids [B, length] with which an imported model must start its translations, if there are any."""
    source = sample["net_input"]["src_tokens"]
    return source.new_tensor([target.prefix_ids] * len(source)) if target and target.prefix else None


def validation_bleu(original: Original, task: Any, generator: Any, sample: dict[str, Any], model: Any) -> Any:
    if "split" not in sample:
        return original(task, generator, sample, model)
    default_in_validation(task, generator)
    validation = _validation(task, sample["split"])
    found = task.inference_step(generator, [model], sample, forced_start(validation.codec, sample))
    hypotheses = validation.hypotheses([best["tokens"].cpu() for best, *_ in found])
    rows = [validation.rows[number] for number in sample["id"].tolist()]
    if task.cfg.eval_bleu_print_samples:
        logger.info("example hypothesis: %s", hypotheses[0])
        logger.info("example reference: %s", rows[0][0])
    return corpus_score(validation.metric, hypotheses, rows)


class Scorer:
    """--scoring sacrebleu or chrf. For a task that shows it no batches, fairseq's `stock` scorer does the work."""

    def __init__(self, stock: Any, cfg: Any) -> None:
        self.stock, self.cfg = stock, cfg
        self.language = ""
        self.prepared: tuple[Codec, Rows] | None = None
        self.hypotheses: list[str] = []
        self.rows = Rows()

    def add_batch(self, task: Any, sample: dict[str, Any], found: Any) -> None:
        if not self.language:
            self.language, self.prepared = task.cfg.target_lang, _prepared(task, sample["split"])
            self._metric()  # A missing tokeniser is refused now, not after the last batch.
        if self.prepared:
            codec, rows = self.prepared
            self.hypotheses += [codec.decode(best["tokens"].tolist()) for best, *_ in found]
            self.rows += [rows[number] for number in sample["id"].tolist()]

    def add_string(self, reference: str, hypothesis: str) -> None:
        if not self.language:
            self.stock.add_string(reference, hypothesis)
        elif not self.prepared:
            self.hypotheses.append(joined(hypothesis))
            self.rows.append((joined(reference),))

    def _metric(self) -> BLEU | CHRF:
        cfg, lowercase = self.cfg, bool(self.prepared and self.prepared[0].lowercase)
        if cfg._name == "chrf":
            return CHRF(lowercase=lowercase)
        name = "char" if cfg.sacrebleu_char_level else str(cfg.sacrebleu_tokenizer)
        if name == BLEU.TOKENIZER_DEFAULT:
            name = tokenizer_for(self.language, [row[0] for row in self.rows])
        return BLEU(lowercase=lowercase or cfg.sacrebleu_lowercase, tokenize=name, force=True)

    def _score(self) -> Any:
        hypotheses, rows, first = self.hypotheses, self.rows, [row[0] for row in self.rows]
        as_they_are = self.prepared or str(self.cfg.get("sacrebleu_tokenizer")) == "none"
        if not as_they_are and is_tokenized(first):
            hypotheses, first = (detokenized(lines, self.language) for lines in (hypotheses, first))
            rows = list(zip(first, strict=True))
        return corpus_score(self._metric(), hypotheses, rows)

    def score(self) -> float:
        return self._score().score if self.language else self.stock.score()

    def result_string(self) -> str:
        return self._score().format() if self.language else self.stock.result_string()


def build_scorer(original: Original, cfg: Any, dictionary: Any) -> Any:
    scorer = original(cfg, dictionary)
    if getattr(cfg, "_name", None) in ("sacrebleu", "chrf") and dictionary is not None:
        scorer = dictionary.scorer = Scorer(
            scorer, cfg
        )  # The dictionary is all that it shares with the task.
    return scorer


def show_scorer(task: Any, sample: dict[str, Any], found: Any) -> None:
    """Give fairseq-generate's scorer a batch's ids, as the command itself gives it only strings."""
    if "split" in sample and sample["target"] is not None and hasattr(task.tgt_dict, "scorer"):
        task.tgt_dict.scorer.add_batch(task, sample, found)
