"""How a Hugging Face model reads and writes text: its codecs, its directions and its generation settings.

Our ids begin with fairseq's four special symbols, so the rows of the model's vocabulary are put in a new order.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from fairseq_ext.checkpoints.importers import tokenizers
from fairseq_ext.checkpoints.importers.tokenizers import Side, read_json
from fairseq_ext.checkpoints.store import Checkpoint
from fairseq_ext.text.directions import Prompts
from fairseq_ext.text.languages import language_name
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.defaults import BOS, PAD, SPECIALS
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "vocab.json",
    "target_vocab.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
)
_T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_NLLB_TAG = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
# The settings that our searches lack, each with the value that asks for nothing.
_LACKING = {
    "do_sample": False,
    "repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "begin_suppress_tokens": [],
}


@dataclass(frozen=True)
class Text:
    """A model's text processing, and the new order of its vocabulary."""

    codecs: list[Codec]  # of the default direction
    rows: tuple[list[int], list[int]]  # for the source and the target, the model's row for each of our ids
    starts_with_bos: bool  # whether the decoder starts from our bos, and not from the end symbol
    forbidden: list[int]  # the target ids that must get no probability
    prompts: Prompts
    generation: dict[str, Any]

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.codecs, checkpoint.prompts = self.codecs, self.prompts
        checkpoint.record.generation = self.generation


def _order(side: Side, size: int, config: dict[str, Any], name: str) -> tuple[list[int], list[int]]:
    """Return the model's row for each of our ids, and the ids whose row is only a copy."""
    start, pad, eos = (config[f"{kind}_token_id"] for kind in ("decoder_start", "pad", "eos"))
    if max(side.rows.values()) >= size or side.rows.get("</s>") != eos or "<unk>" not in side.rows:
        raise UserError(f"the tokeniser of {name} does not fit its config.json; save the two together again")
    bos, copies = side.rows.get("<s>", pad) if start == eos else start, []
    spare = set(range(size)) - {*side.rows.values()}
    if bos == pad and spare and config["model_type"] == "t5":
        pad = max(spare)  # No row is added, so the model needs no output bias.
    elif bos in (pad, side.rows["<unk>"]):
        copies = [BOS]
    specials = [bos, pad, eos, side.rows["<unk>"]]
    rows = [*specials, *(row for row in range(size) if row not in specials)]
    if copies:  # A size that 8 divides suits tensor cores and our top-k.
        copies += range(len(rows), len(rows) + -len(rows) % 8)
    return rows + [pad] * (len(copies) - 1), copies


def _codec(side: Side, rows: Sequence[int]) -> Codec:
    """Name each row. One without a symbol that a dictionary file can hold becomes a filler."""
    usable = (each for each in side.rows if each not in SPECIALS and not re.search("[\n\r]", each))
    names = {side.rows[each]: each for each in usable}
    fillers = (name for n in count() if (name := f"madeupword{n:04d}") not in side.rows)
    symbols = [names.pop(row) if row in names else next(fillers) for row in rows[FIRST_ID:]]
    tags = tuple(tag for tag in side.tags if tag not in SPECIALS)
    return Codec("", symbols, "sentencepiece", side.model, language_tags=tags, imported=True)


def _t5_tasks(config: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    named = (config.get("task_specific_params") or {}).items()
    return {(found[1], found[2]): task for key, task in named if (found := _T5_TASK.fullmatch(key))}


def _t5_prompts(side: Side, prefixes: dict[tuple[str, str], str], name: str) -> Prompts:
    if not prefixes:
        raise UserError(
            f"{name} names no translation task; give -s, -t and its --prefix, such as "
            "'translate English to German:', or '' for none"
        )
    processor = SentencePieceProcessor(model_proto=side.model)
    tasks = [(*pair, " ".join(processor.encode(text, out_type=str))) for pair, text in prefixes.items()]
    for piece in (piece for task in tasks for piece in task[2].split() if piece not in side.rows):
        raise UserError(f"the vocabulary of {name} cannot spell {piece!r}; give another --prefix")
    return Prompts(tasks=tasks)


def _marian_languages(stated: str | None) -> list[str]:
    """Return the languages of a side, or none for a group such as `mul`, `gem` or `ROMANCE`."""
    codes = (stated or "").split("+")
    names = list(map(language_name, codes))
    return [] if any(a == b or b.endswith("languages") for a, b in zip(codes, names, strict=True)) else codes


def _tag_prompts(family: str, side: Side, settings: dict[str, Any], name: str) -> Prompts:
    """Return the directions of a model that is told them by tags, or that has only one."""
    if family == "marian":
        sources, targets = (_marian_languages(settings.get(key)) for key in ("source_lang", "target_lang"))
        tagged = [tag[2:-2] for tag in side.tags if tag.startswith(">>")]
        return Prompts(sources, tagged or targets, ">>{target}<<" if tagged else "")
    if family == "m2m_100":
        codes = [tag[2:-2] for tag in side.tags if tag.startswith("__")]
        return Prompts(codes, codes, "__{source}__", "__{target}__")
    if not (codes := list(filter(_NLLB_TAG.fullmatch, side.tags))):
        raise UserError(f"the tokeniser of {name} has no language tags; copy it from the model's base")
    return Prompts(codes, codes, "{source}", "{target}")


def _generation(settings: dict[str, Any], prefix: int, name: str) -> dict[str, Any]:
    """Return the settings as options of `translate`. transformers counts the start, the prefix and the end."""
    lacking = [key for key, plain in _LACKING.items() if settings.get(key, plain) != plain]
    lacking += ["bad_words_ids"] * any(len(words) > 1 for words in settings.get("bad_words_ids", ()))
    if lacking:
        logger.warning("warning: our searches lack %s, so they decode %s without", ", ".join(lacking), name)
    longest = (
        settings["max_new_tokens"] + 1 if "max_new_tokens" in settings else settings.get("max_length", 0)
    )
    found = {
        "beam": settings.get("num_beams", 1),  # A saved 1 is transformers' default, and no choice.
        "min_len": settings.get("min_length", 0) - 1 - prefix,
        "no_repeat_ngram_size": settings.get("no_repeat_ngram_size", 0),
        "least_limit": longest - 2 - prefix,
    }
    lenpen = {"lenpen": float(settings["length_penalty"])} if "length_penalty" in settings else {}
    return {key: value for key, value in found.items() if value > 1} | lenpen


def read_text(
    folder: Path,
    config: dict[str, Any],
    source_lang: str | None,
    target_lang: str | None,
    name: str,
    prefix: str | None = None,
) -> Text:
    """Read the text side of the model `name`. The languages are its default direction, and `prefix` a T5's for it."""
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    family = config["model_type"]
    if family == "m2m_100" and not (folder / "vocab.json").is_file():
        family = "nllb"  # It is the same network with another tokeniser.
    if prefix is not None and not (family == "t5" and source_lang and target_lang):
        raise UserError(
            "--prefix is for a T5 model, with the -s and -t that it asks for; add them, or drop it"
        )
    readers = {"t5": tokenizers.t5, "marian": tokenizers.marian, "m2m_100": tokenizers.m2m_100}
    try:
        sides = readers.get(family, tokenizers.nllb)(folder, settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"the tokeniser files of {name} are damaged ({error!r}); save them again") from None

    stated = config | read_json(folder / "generation_config.json")
    stated = {key: value for key, value in stated.items() if value is not None}
    pad, eos = (sides[1].rows.get(symbol) for symbol in ("<pad>", "</s>"))
    usual = {"decoder_start_token_id": pad if family in ("t5", "marian") else eos, "pad_token_id": pad}
    stated = usual | stated | {"eos_token_id": config.get("eos_token_id", eos)}
    sizes = config["vocab_size"], config.get("decoder_vocab_size") or config["vocab_size"]
    source_ids = {f"{kind}_token_id": sides[0].rows.get("<pad>") for kind in ("decoder_start", "pad")}
    target_rows, copies = _order(sides[1], sizes[1], stated, name)
    separate = sides[0].rows != sides[1].rows
    source_rows = _order(sides[0], sizes[0], stated | source_ids, name)[0] if separate else target_rows
    shared = [_codec(*each) for each in zip(sides, (source_rows, target_rows), strict=True)]

    tasks = _t5_tasks(config)
    if family == "t5":
        prefixes = {pair: task.get("prefix", "") for pair, task in tasks.items()}
        given = {} if prefix is None else {(str(source_lang), str(target_lang)): prefix}
        prompts = _t5_prompts(sides[0], prefixes | given, name)
    else:
        prompts = _tag_prompts(family, sides[0], settings, name)
    if "forced_bos_token_id" in stated:
        first = next(
            (each for each, row in sides[1].rows.items() if row == stated["forced_bos_token_id"]), ""
        )
        if not prompts.target_prefix or first.strip("_") not in prompts.targets:
            raise UserError(f"{name} forces a first token that is no language, which import lacks; unset it")
        target_lang = target_lang or first.strip("_")
    codecs = prompts.codecs(shared, *prompts.completed(source_lang, target_lang, name), name)

    stated |= tasks.get(prompts.codes((codecs[0].language, codecs[1].language), name), {})
    banned = {words[0] for words in stated.get("bad_words_ids", ()) if len(words) == 1}
    banned |= {*stated.get("suppress_tokens", ())}
    # The searches never write the padding. Its probability still counts, unless the model renormalises.
    kept = () if stated.get("renormalize_logits") else (PAD,)
    forbidden = {id_ for id_, row in enumerate(target_rows) if row in banned and id_ not in kept}
    return Text(
        list(codecs),
        (source_rows, target_rows),
        stated["decoder_start_token_id"] != eos,
        sorted({*copies, *forbidden}),
        prompts,
        _generation(stated, len(codecs[1].prefix), name),
    )
