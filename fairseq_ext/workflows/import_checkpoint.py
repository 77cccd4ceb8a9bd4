"""`import`: converts a checkpoint of fairseq or of a fork, or a Hugging Face model, into one of ours."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.models import ARCH_CONFIG_REGISTRY
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.importers.fairseq import convert
from fairseq_ext.checkpoints.loading import load_weights
from fairseq_ext.checkpoints.vocabulary import (
    data_folder,
    fingerprint,
    require_symbols,
)
from fairseq_ext.nn.vocabulary.embedding import FIRST_POSITION
from fairseq_ext.plugin.loading import build_model, dictionary_of, parse_training_flags
from fairseq_ext.text.subwords.dictionary import read_dictionary
from fairseq_ext.text.subwords.foreign import with_subwords
from fairseq_ext.utils.defaults import SPECIALS
from fairseq_ext.utils.errors import UserError

_KEPT_TASK_OPTIONS = (
    "max_source_positions",
    "max_target_positions",
    "tokens_per_sample",
    "sample_break_mode",
    "add_bos_token",
)


def _training_flags(data: str, arch: str, task: Sequence[str], flags: dict[str, Any]) -> Namespace:
    """Return the arguments that fairseq-train would have stored for a model with these flags."""
    args, resolved = parse_training_flags([data, "--arch", arch, *task]), Namespace(**flags)
    ARCH_CONFIG_REGISTRY[arch](resolved, imported=True)
    return Namespace(**vars(args) | vars(resolved))


def _stored(cfg: Any) -> dict[str, Any]:
    return {"args": None, "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)}


def import_pretrained(
    name: str, source: str | None = None, target: str | None = None, prefix: str | None = None
) -> store.Checkpoint:
    """Convert a Hugging Face model, named by its folder or as on the hub."""
    from fairseq_ext.checkpoints.importers.huggingface import read_pretrained  # It needs an extra.

    flags, weights, text, origin = read_pretrained(name, source, target, prefix)
    task = ["--task=deep_translation", "-s", text.codecs[0].language, "-t", text.codecs[1].language]
    cfg = convert_namespace_to_omegaconf(_training_flags("data", "deep_transformer", task, flags))
    with torch.device("meta"):  # Comparing names and shapes needs no second copy of a large model.
        model = build_model(cfg.model, [dictionary_of(codec.symbols) for codec in text.codecs])
    load_weights(model, {key: tensor.to("meta") for key, tensor in weights.items()}, Path(name))
    checkpoint = store.Checkpoint(_stored(cfg)).for_inference(
        {key: weights[key] for key in model.state_dict()}
    )
    text.save(checkpoint)
    checkpoint.record.origin = origin
    return checkpoint


def import_checkpoint(
    path: Path, data: Path, subwords: tuple[str, Sequence[Path]] | None = None, tokenizer: str | None = None
) -> store.Checkpoint:
    """Convert a checkpoint. `subwords` are the kind and the files of the subword models that `data` lacks."""
    checkpoint = store.load(path)
    if checkpoint.kind:
        raise UserError(f"{path} is already a fairseq-ext checkpoint; use it as it is")
    arch, flags, weights = convert(checkpoint.model_flags, checkpoint.weights)
    if arch.endswith("_lm"):
        if subwords:
            raise UserError(f"{path} is a language model, which reads no raw text; drop the subword model")
        task, symbols = ["--task=language_modeling"], [read_dictionary(data / "dict.txt")]
        require_symbols(checkpoint, [[*SPECIALS, *symbols[0]]], data)
        checkpoint.record.dictionaries = [fingerprint([*SPECIALS, *symbols[0]])]
    else:
        folder = data_folder(checkpoint, data)
        codecs = [folder.source_codec, folder.target_codec]
        if subwords:
            if codecs[0].subwords:
                raise UserError(f"{data} has a subword model already; drop the one that you named")
            kind, files = subwords
            sides = zip(codecs, (files[0], files[-1]), strict=True)
            codecs = [with_subwords(codec, kind, file, tokenizer) for codec, file in sides]
        checkpoint.codecs = codecs
        task = ["--task=deep_translation", "-s", folder.source_lang, "-t", folder.target_lang]
        symbols = [folder.source_codec.symbols, folder.target_codec.symbols]

    args, theirs = _training_flags(str(data.absolute()), arch, task, flags), checkpoint.flags("task")
    vars(args).update({name: theirs[name] for name in _KEPT_TASK_OPTIONS if theirs.get(name)})
    for side, limit in ("encoder", "max_source_positions"), ("decoder", "max_target_positions"):
        if (table := weights.get(f"{side}.embed.positions.weight")) is not None:
            setattr(args, limit, len(table) - FIRST_POSITION)

    cfg = convert_namespace_to_omegaconf(args)
    model = build_model(cfg.model, [dictionary_of(each) for each in symbols])
    load_weights(model, weights, path)
    checkpoint.state.update(_stored(cfg))
    return checkpoint.for_inference(dict(model.state_dict()))
