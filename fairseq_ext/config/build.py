"""Building a model of `nn` from resolved flags."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from fairseq_ext.config import presets
from fairseq_ext.config.flags import offered_options, read, sides_of
from fairseq_ext.config.resolve import layers_of, resolve, stack_config
from fairseq_ext.nn import (
    Decoder,
    Embedding,
    EmbeddingConfig,
    Encoder,
    EncoderDecoder,
    LanguageModel,
    Stack,
    StackConfig,
)
from fairseq_ext.nn.bert import BertConfig, MaskedLm
from fairseq_ext.nn.config import VocabularyConfig
from fairseq_ext.nn.models import DECODER_ONLY, ENCODER_ONLY, TWO_STACKS, Model
from fairseq_ext.nn.vocabulary.embedding import lookup_table
from fairseq_ext.nn.vocabulary.tables import Table, output_layers, target_table
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.extensions import load_installed

_SHARING_NEEDS = (
    "--share-all-embeddings needs one joint vocabulary and equal widths; use --no-share-all-embeddings"
)


def _table_dim(args: Namespace, stack: StackConfig) -> int:
    return args.delight_emb_map_dim if args.embedding == "dextra" else stack.embed_dim


def _embedding(args: Namespace, table: Table, stack: StackConfig) -> Embedding:
    limit = getattr(args, "max_target_positions" if stack.causal else "max_source_positions", None)
    limit = limit or getattr(args, "tokens_per_sample", None) or EmbeddingConfig.max_positions
    return Embedding(table, read(EmbeddingConfig, args, stack.side, max_positions=limit), stack)


def kept_layers(args: Namespace, side: str) -> list[int]:
    listed = getattr(args, f"{side}_layers_to_keep")
    return (
        sorted({int(part) if part.strip().isdecimal() else -1 for part in listed.split(",")})
        if listed
        else []
    )


def _build_stack(args: Namespace, config: StackConfig) -> Stack:
    stack = Stack(config)
    if kept := kept_layers(args, config.side):
        stack.keep_layers(kept)
    return stack


def _prune(weights: dict[str, Any], side: str, kept: list[int]) -> dict[str, Any]:
    """Renumber the kept layers and drop the others, unless these weights are already pruned."""
    prefix = f"{side}.stack.layers."
    inside = {name: name.removeprefix(prefix).split(".", 1) for name in weights if name.startswith(prefix)}
    if len({layer for layer, _ in inside.values()}) == len(kept):
        return weights
    return {name: tensor for name, tensor in weights.items() if name not in inside} | {
        f"{prefix}{kept.index(int(layer))}.{rest}": weights[name]
        for name, (layer, rest) in inside.items()
        if int(layer) in kept
    }


def pruned_weights(model: Model, weights: dict[str, Any]) -> dict[str, Any]:
    """Drop from a checkpoint's weights the layers that --{side}-layers-to-keep leaves out."""
    for side in model.sides:
        if kept := kept_layers(model.args, side):
            weights = _prune(weights, side, kept)
    return weights


def pin_sizes(args: Namespace, sizes: Sequence[int]) -> None:
    """Record the vocabulary sizes, so that a checkpoint can be rebuilt without its data."""
    if list(vars(args).setdefault("vocabulary_sizes", list(sizes))) != list(sizes):
        raise UserError(
            f"the model has vocabularies of {args.vocabulary_sizes} entries and the data of {list(sizes)}; "
            "use the data folder that it was trained on"
        )


def settle_sharing(args: Namespace, joint: bool) -> None:
    """Give separate vocabularies separate tables, unless the user or a checkpoint demands a shared one."""
    if vars(args).pop("shares_only_if_joint", False):
        args.share_all_embeddings = joint
    if args.share_all_embeddings and not joint:
        raise UserError(_SHARING_NEEDS)


def build_decoder(
    args: Namespace, size: int, kind: Callable[..., Decoder] = Decoder, **fixed: Any
) -> Decoder:
    config, vocabulary = stack_config(args, "decoder", **fixed), read(VocabularyConfig, args)
    table = target_table(vocabulary, size, _table_dim(args, config))
    outputs = output_layers(vocabulary, table, size)
    return kind(_embedding(args, table, config), _build_stack(args, config), *outputs)


def build_encoder_and_decoder(
    args: Namespace,
    sizes: Sequence[int],
    encoder_kind: Callable[..., Encoder] = Encoder,
    decoder_kind: Callable[..., Decoder] = Decoder,
) -> tuple[Encoder, Decoder]:
    """Build both halves of a translation model. The plug-in passes its subclasses as the kinds."""
    decoder = build_decoder(args, sizes[1], decoder_kind, memory_dim=args.encoder_embed_dim)
    # Release 0.1.0 sized the encoder's connection by the pruned decoder, and models trained so still do.
    pruned = getattr(args, "encoder_sees_pruning", True)
    if pruned:
        decoder.stack.memory_rows = None
    config = stack_config(
        args, "encoder", decoder_layers=decoder.stack.config.layers if pruned else layers_of(args, "decoder")
    )
    table = decoder.embed.table
    if not args.share_all_embeddings:
        table = lookup_table(sizes[0], _table_dim(args, config))
    elif table.embedding_dim != _table_dim(args, config):
        raise UserError(_SHARING_NEEDS)
    encoder = encoder_kind(_embedding(args, table, config), _build_stack(args, config))
    if config.added.only_added:
        added = set(encoder.stack.added_parameters())
        for parameter in *encoder.parameters(), *decoder.parameters():
            parameter.requires_grad = parameter in added
    return encoder, decoder


def masked_lm_parts(args: Namespace, size: int) -> tuple[BertConfig, Stack, int, str | None, int]:
    """Return the arguments of `MaskedLm`, whose objective is --criterion."""
    config = read(BertConfig, args)
    stack = _build_stack(args, stack_config(args, "encoder", positions=config.position_type))
    return config, stack, size, getattr(args, "criterion", None), getattr(args, "num_classes", 1)


def build_resolved(args: Namespace, sizes: Sequence[int]) -> Model:
    """Build the model that resolved flags describe, for a source and a target vocabulary size, or a joint one."""
    sides = sides_of(vars(args))
    pin_sizes(args, [sizes[0], sizes[-1]] if sides == TWO_STACKS else sizes[-1:])
    model: Model
    if sides == ENCODER_ONLY:
        model = MaskedLm(*masked_lm_parts(args, sizes[-1]))
    elif sides == DECODER_ONLY:
        model = LanguageModel(build_decoder(args, sizes[-1]))
    else:
        settle_sharing(args, joint=sizes[0] == sizes[-1])
        model = EncoderDecoder(*build_encoder_and_decoder(args, args.vocabulary_sizes))
    model.args = args
    return model


def build_model(arch: str, *vocabulary_sizes: int, **flags: Any) -> Model:
    """Build an untrained model of this `--arch`, with flags written as in `encoder_layers=12`."""
    load_installed()
    if (table := presets.table_of(arch)) is None:
        raise UserError(f"{arch} is not an architecture of fairseq-ext; use one such as deep_transformer")
    if len(vocabulary_sizes) not in (1, 2):
        raise UserError("give one vocabulary size, or a source and a target size")
    sides = presets.sides_in(table)
    known = {*offered_options(sides), "max_source_positions", "max_target_positions"}
    if unknown := sorted(flags.keys() - known - ({"criterion"} if sides == ENCODER_ONLY else set())):
        raise UserError(f"{arch} has no flag {unknown[0]}; see `fairseq-train --arch {arch} --help`")
    args = Namespace(arch=arch, **flags)
    resolve(args, table[arch], sides)
    return build_resolved(args, vocabulary_sizes)
