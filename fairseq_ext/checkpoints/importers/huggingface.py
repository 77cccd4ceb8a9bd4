"""A Hugging Face translation model as our flags, weights and text processing."""

from typing import NamedTuple

import torch

from fairseq_ext.checkpoints.importers import m2m100, marian, t5
from fairseq_ext.checkpoints.importers.hub import Repository
from fairseq_ext.checkpoints.importers.settings import Flags, Settings
from fairseq_ext.checkpoints.importers.text import FILES, Text, read_text
from fairseq_ext.checkpoints.store import Weights
from fairseq_ext.utils.errors import UserError

FAMILIES = {"marian": marian, "m2m_100": m2m100, "t5": t5}  # by `model_type`
_FORBIDDEN = -100.0  # The bias of a banned symbol. A lower one would swell the smoothed loss.
_SOURCE, _TARGET, _OUTPUT = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"


class Pretrained(NamedTuple):
    flags: Flags
    weights: Weights
    text: Text
    origin: dict[str, str]


def _require_supported(settings: Settings) -> None:
    if (kind := settings["model_type"]) not in FAMILIES:
        raise UserError(
            f"cannot import {settings.name}: there is no importer for the model type {kind}; "
            "choose a Marian, M2M-100, NLLB or T5 model"
        )
    if "auto_map" in settings:
        raise UserError(
            f"cannot import {settings.name}: it needs code of its own (auto_map), which is never run; "
            "choose another model"
        )
    if "quantization_config" in settings:
        raise settings.lacking("a reader of quantised weights")
    for name in settings.get("architectures", ()):
        if not name.endswith(("ForConditionalGeneration", "MTModel", "WithLMHeadModel")):
            raise settings.lacking(f"the architecture {name}")


def _with_tables(theirs: Weights, name: str) -> Weights:
    """Give the source's table, the target's and the output matrix a name each. Files hold a tied tensor once."""
    weights = {key.removeprefix("model."): tensor.float() for key, tensor in theirs.items()}
    names = "shared.weight", _TARGET, _SOURCE, _OUTPUT
    if (shared := next((weights[each] for each in names if each in weights), None)) is None:
        raise UserError(f"the weights of {name} have no embedding table; save or download the model again")
    weights.pop("shared.weight", None)
    output = weights.pop(_OUTPUT, weights.get(_TARGET, shared))
    return {_SOURCE: shared, _TARGET: shared, "decoder.embed_out": output} | weights


def _in_our_order(weights: Weights, text: Text, name: str) -> Flags:
    """Put the vocabulary's rows in the order of our ids, and tie equal tables. Return the flags for that."""
    source, target = "encoder.embed.table.weight", "decoder.embed.table.weight"
    output, bias = "decoder.output_projection.weight", "decoder.output_projection.bias"
    joint = text.codecs[0].symbols == text.codecs[1].symbols and torch.equal(weights[source], weights[target])
    tied = torch.equal(weights[output], weights[target])
    if text.forbidden:
        weights.setdefault(bias, torch.zeros(len(weights[output])))
    for key, side, same in (target, 1, False), (source, 0, joint), (output, 1, tied), (bias, 1, False):
        if key in weights:
            if max(text.rows[side]) >= len(weights[key]):
                raise UserError(
                    f"the tokeniser of {name} has more symbols than its weights; use its own files"
                )
            weights[key] = weights[target] if same else weights[key][list(text.rows[side])]
    if text.forbidden:
        weights[bias][list(text.forbidden)] = _FORBIDDEN
    return {
        "share_all_embeddings": joint,
        "share_decoder_input_output_embed": tied,
        "output_bias": bias in weights,
        "start_symbol": "bos" if text.starts_with_bos else "eos",
    }


def read_pretrained(name: str, source: str | None, target: str | None, prefix: str | None) -> Pretrained:
    """Read a model by its name or folder. What its small files rule out is refused before the weights are fetched."""
    repository = Repository(name)
    _require_supported(settings := Settings(name, repository.config))
    family = FAMILIES[settings["model_type"]]
    flags = family.flags(settings)
    text = read_text(repository.fetch(FILES), repository.config, source, target, name, prefix)
    origin = repository.origin()
    weights = family.convert(_with_tables(repository.weights(), name), flags)
    return Pretrained(flags | _in_our_order(weights, text, name), weights, text, origin)
