"""The translation model and the language model, and their registration under every `--arch`."""

import functools
import logging
from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq.data import Dictionary
from fairseq.models import (
    BaseFairseqModel,
    FairseqEncoderDecoderModel,
    FairseqLanguageModel,
    register_model,
    register_model_architecture,
)

from fairseq_ext.errors import UserError
from fairseq_ext.inspection.summary import summarize
from fairseq_ext.inspection.tables import describe
from fairseq_ext.nn import Embedding, EmbeddingConfig, Stack, StackConfig, supernet
from fairseq_ext.nn.dropout import Dropout
from fairseq_ext.nn.embedding import lookup_table
from fairseq_ext.plugin import presets
from fairseq_ext.plugin.coders import DeepDecoder, DeepEncoder
from fairseq_ext.plugin.flags import ReportingConfig, VocabularyConfig, add_flags, read
from fairseq_ext.plugin.resolve import DECODER_ONLY, TWO_STACKS, resolve, stack_config
from fairseq_ext.plugin.vocabulary import Table, output_layers, target_table

logger = logging.getLogger(__name__)
RISKY_POST_NORM_SUBLAYERS = 24


def warn_of_post_norm(side: str, layers: int, more_advice: str = "") -> None:
    message = "a post-norm %s of %d layers often diverges; consider --%s-normalize-before%s"
    logger.warning(message, side, layers, side, more_advice)


def _table_dim(args: Namespace, stack: StackConfig) -> int:
    return args.delight_emb_map_dim if args.embedding == "dextra" else stack.embed_dim


def _embedding(args: Namespace, table: Table, stack: StackConfig) -> Embedding:
    limit = getattr(args, "max_target_positions" if stack.causal else "max_source_positions", None)
    limit = limit or getattr(args, "tokens_per_sample", None) or EmbeddingConfig.max_positions
    return Embedding(table, read(EmbeddingConfig, args, stack.side, max_positions=limit), stack)


def _kept_layers(args: Namespace, side: str) -> list[int]:
    listed = getattr(args, f"{side}_layers_to_keep")
    return (
        sorted({int(part) if part.strip().isdecimal() else -1 for part in listed.split(",")})
        if listed
        else []
    )


def build_stack(args: Namespace, config: StackConfig) -> Stack:
    stack = Stack(config)
    if kept := _kept_layers(args, config.side):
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


def _decoder(args: Namespace, dictionary: Dictionary, config: StackConfig) -> DeepDecoder:
    vocabulary = read(VocabularyConfig, args)
    table = target_table(vocabulary, len(dictionary), _table_dim(args, config))
    outputs = output_layers(vocabulary, table, len(dictionary))
    return DeepDecoder(dictionary, _embedding(args, table, config), build_stack(args, config), *outputs)


def pin_vocabulary_sizes(args: Namespace, *dictionaries: Dictionary) -> None:
    """Record the sizes, so that a checkpoint can be rebuilt without its data and refuses other data."""
    sizes = [len(dictionary) for dictionary in dictionaries]
    if vars(args).setdefault("vocabulary_sizes", sizes) != sizes:
        raise UserError(
            f"the model has vocabularies of {args.vocabulary_sizes} entries and the data of {sizes}; "
            "use the data folder that it was trained on"
        )


class DeepModel(BaseFairseqModel):
    """What our models have in common. `args` holds their resolved flags."""

    sides: tuple[str, ...]
    risky_post_norm_sublayers = RISKY_POST_NORM_SUBLAYERS
    args: Namespace

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        add_flags(parser, cls.sides)

    def stacks(self) -> dict[str, Stack]:
        return {side: getattr(self, side).stack for side in self.sides}

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True, **_: Any) -> Any:
        """fairseq's own pruning would also drop every layer of a stack that is not being pruned."""
        for side in self.sides:
            if kept := _kept_layers(self.args, side):
                state_dict = _prune(state_dict, side, kept)
        return super().load_state_dict(state_dict, strict)

    def set_num_updates(self, num_updates: int) -> None:
        """An update has one LayerDrop draw and one supernet path, however it is split over ranks and batches."""
        for index, stack in enumerate(self.stacks().values()):
            stack.layerdrop_seed = hash((getattr(self.args, "seed", 1), num_updates, index))
            if supernet.OPEN in "".join(stack.config.layers):
                supernet.draw_path(stack, stack.layerdrop_seed)

    def make_generation_fast_(self, retain_dropout: bool = False, **kwargs: Any) -> None:
        super().make_generation_fast_(**kwargs)
        chosen = kwargs.get("retain_dropout_modules")
        for module in self.modules() if retain_dropout else ():
            for child in module.children():
                if isinstance(child, Dropout) and (not chosen or type(module).__name__ in chosen):
                    child.train()

    def report(self) -> None:
        if (reporting := read(ReportingConfig, self.args)).print_stats:
            logger.info("%s", describe(summarize(self, reporting)))

    def warn_of_risks(self) -> None:
        self.report()
        for side, stack in self.stacks().items():
            config = stack.config
            deep = len("".join(config.layers)) >= self.risky_post_norm_sublayers * (
                1.5 if config.memory_dim else 1
            )
            if deep and config.connection == "residual" and not config.normalize_before:
                warn_of_post_norm(side, len(config.layers), f", or --{side}-connection dlcl or deepnorm")


@register_model("deep_transformer")
class DeepTransformer(DeepModel, FairseqEncoderDecoderModel):
    sides = TWO_STACKS

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "DeepTransformer":
        source, target = task.source_dictionary, task.target_dictionary
        pin_vocabulary_sizes(args, source, target)
        if getattr(args, "left_pad_target", False):
            raise UserError("--left-pad-target is not supported: the decoder pads on the right; drop it")
        decoder = _decoder(args, target, stack_config(args, "decoder", memory_dim=args.encoder_embed_dim))
        config = stack_config(args, "encoder", decoder_layers=decoder.stack.config.layers)
        table = decoder.embed.table
        if not args.share_all_embeddings:
            table = lookup_table(len(source), _table_dim(args, config))
        elif source != target or table.embedding_dim != _table_dim(args, config):
            raise UserError(
                "--share-all-embeddings needs one joint vocabulary and equal widths; use --no-share-all-embeddings"
            )
        model = cls(DeepEncoder(source, _embedding(args, table, config), build_stack(args, config)), decoder)
        model.args = args
        return model


@register_model("deep_transformer_lm")
class DeepLanguageModel(DeepModel, FairseqLanguageModel):
    sides = DECODER_ONLY

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "DeepLanguageModel":
        pin_vocabulary_sizes(args, task.target_dictionary)
        model = cls(_decoder(args, task.target_dictionary, stack_config(args, "decoder")))
        model.args = args
        return model


for _model, _table, _sides in (
    ("deep_transformer", presets.TRANSLATION, TWO_STACKS),
    ("deep_transformer_lm", presets.LANGUAGE_MODELS, DECODER_ONLY),
):
    for _arch, _preset in _table.items():
        register_model_architecture(_model, _arch)(functools.partial(resolve, preset=_preset, sides=_sides))
