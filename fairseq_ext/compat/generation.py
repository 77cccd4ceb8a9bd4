"""Replacements in fairseq's decoding, for a checkpoint that carries its subword model."""

from collections.abc import Sequence
from typing import Any

import torch

from fairseq_ext.compat.bleu import forced_start, show_scorer
from fairseq_ext.compat.commands.length_limit import mark_cut
from fairseq_ext.compat.wrapping import Original
from fairseq_ext.nn import Decoder
from fairseq_ext.text.directions import listed, parse_pairs
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.models import CONTINUED, WORD_START
from fairseq_ext.utils.defaults import EOS, PAD, SPECIALS, UNK, WIDEST
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import between, check_rule


class CheckpointBpe:
    """The checkpoint's text processing, in the place of fairseq's `--bpe`."""

    def __init__(self, codecs: Sequence[Codec]) -> None:
        self.source, self.target = codecs[0], codecs[-1]
        self.source_symbols = [*SPECIALS, *self.source.symbols]
        self.known = set(self.source_symbols)
        self.target_ids = {symbol: id_ for id_, symbol in enumerate([*SPECIALS, *self.target.symbols])}

    def _is_split(self, line: str) -> bool:
        if self.source.subwords == "sentencepiece":
            return line.lstrip().startswith(WORD_START)
        return f"{CONTINUED} " in line or self.known.issuperset(line.split())

    def encode(self, line: str) -> str:
        if self._is_split(line):
            return line
        prefix = self.source.prefix_ids if self.source.imported else []  # The multilingual task adds its own.
        return " ".join(self.source_symbols[id_] for id_ in prefix + self.source.encode([line])[0])

    def decode(self, pieces: str) -> str:
        """Turn pieces into text. Under --post-process, fairseq has already joined them."""
        ids = [self.target_ids.get(piece, UNK) for piece in pieces.split()]
        joined = ids.count(UNK) > pieces.split().count(SPECIALS[UNK])
        if self.target.subwords == "sentencepiece":
            joined |= WORD_START not in pieces
        return self.target.detokenize(pieces) if joined else self.target.decode(ids)


def _codecs(task: Any) -> Sequence[Codec]:
    """The checkpoint's codecs. fairseq-generate gets none, as scripts compare its T- and H- lines as pieces."""
    return () if task.datasets else getattr(task, "checkpoint_codecs", ())


def _checkpoint_bpe(task: Any) -> CheckpointBpe | None:
    codecs = _codecs(task)
    return CheckpointBpe(codecs) if codecs and codecs[0].subwords else None


def build_bpe(original: Original, task: Any, args: Any) -> Any:
    return original(task, args) or _checkpoint_bpe(task)


def _keep_attention(models: Sequence[Any]) -> None:
    for model in models:
        if isinstance(getattr(model, "decoder", None), Decoder):
            model.decoder.need_alignment = True


def hub_interface(original: Original, hub: Any, cfg: Any, task: Any, models: Sequence[Any]) -> None:
    if hasattr(task, "data_manager") and task.training:  # the multilingual task, without a direction
        pairs = listed(parse_pairs(task.lang_pairs))
        raise UserError(f"the model translates {pairs}; choose one with source_lang and target_lang")
    original(hub, cfg, task, models)
    hub.bpe = hub.bpe or _checkpoint_bpe(task)
    _keep_attention(models)  # A stock model's hypotheses always hold it.


def build_generator(
    original: Original, task: Any, models: Sequence[Any], args: Any, *more: Any, **options: Any
) -> Any:
    check_rule("beam", between(1, WIDEST), getattr(args, "beam", 1))
    fused = (options.get("extra_gen_cls_kwargs") or {}).get("lm_model")
    if fused is not None and fused.decoder.dictionary.symbols != task.target_dictionary.symbols:
        raise UserError(
            "the model of --lm-path has another vocabulary than the target side; "
            "binarise its text with `fairseq-preprocess --only-source --srcdict` and the target's dictionary"
        )
    return original(task, models, args, *more, **options)


def _require_prefix(source: torch.Tensor, codec: Codec) -> None:
    """Refuse sources [B, S] that lack an imported model's prefix, as those from fairseq-preprocess do."""
    if codec.prefix and any(
        row[row != PAD][: len(codec.prefix)].tolist() != codec.prefix_ids for row in source
    ):
        raise UserError(
            f"this model's sources must start with {' '.join(codec.prefix)}; "
            "make the data with `fairseq-ext prepare --like`, or give fairseq-interactive raw text and no --bpe"
        )


def inference_step(
    original: Original,
    task: Any,
    generator: Any,
    models: Any,
    sample: Any,
    prefix_tokens: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forced = any(each is not None for each in (prefix_tokens, *args, *kwargs.values()))
    codecs: Sequence[Codec] = getattr(task, "checkpoint_codecs", ())
    if codecs and codecs[0].imported:
        _require_prefix(sample["net_input"]["src_tokens"], codecs[0])
        generator.symbols_to_strip_from_output.update(codecs[1].prefix_ids)
        if prefix_tokens is None:
            prefix_tokens = forced_start(codecs[1], sample)
    found = original(task, generator, models, sample, prefix_tokens, *args, **kwargs)
    scores_references = hasattr(generator, "softmax_batch")
    if len(_codecs(task)) == 2 and not (forced or scores_references):
        lengths = (source := sample["net_input"]["src_tokens"]).ne(PAD).sum(1)
        for row in (lengths <= 1 + len(codecs[0].prefix)).nonzero()[:, 0].tolist():
            blank = {"tokens": source.new_full((1,), EOS), "attention": torch.empty(0), "alignment": []}
            found[row] = [blank | {"score": torch.zeros(()), "positional_scores": torch.zeros(1)}]
    mark_cut(task, generator, sample, found)
    show_scorer(task, sample, found)
    return found


def block_ngrams(
    original: Original, blocker: Any, tokens: Any, lprobs: Any, bsz: int, beam_size: int, step: int
) -> Any:
    return original(blocker, tokens[:, : step + 1], lprobs, bsz, beam_size, step)
