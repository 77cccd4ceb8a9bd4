"""The translation model and the language model behind fairseq's interfaces."""

import functools
from argparse import ArgumentParser, Namespace
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel, FairseqEncoderDecoderModel, FairseqLanguageModel

from fairseq_ext.config import build
from fairseq_ext.config.flags import add_flags
from fairseq_ext.nn.models import DECODER_ONLY, TWO_STACKS, Model
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.plugin.encoder_decoder import DeepDecoder, DeepEncoder
from fairseq_ext.training.trainer import DeepTrainer
from fairseq_ext.utils.errors import UserError


def pin_vocabulary_sizes(args: Namespace, *dictionaries: Dictionary) -> None:
    build.pin_sizes(args, [len(dictionary) for dictionary in dictionaries])


class DeepModel(Model, BaseFairseqModel):
    trainer_class = DeepTrainer

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        add_flags(parser, cls.sides)

    def load_state_dict(self, state_dict: Any, strict: bool = True, *_: Any, **__: Any) -> Any:
        """Load and prune. fairseq's pruning would also drop every layer of a stack that is not being pruned."""
        return super().load_state_dict(build.pruned_weights(self, state_dict), strict)

    def set_num_updates(self, num_updates: int) -> None:
        self.seed_update(getattr(self.args, "seed", 1), num_updates)

    def make_generation_fast_(self, retain_dropout: bool = False, **kwargs: Any) -> None:
        super().make_generation_fast_(**kwargs)
        chosen = kwargs.get("retain_dropout_modules")
        for module in self.modules() if retain_dropout else ():
            for child in module.children():
                if isinstance(child, Dropout) and (not chosen or type(module).__name__ in chosen):
                    child.train()


class DeepTransformer(DeepModel, FairseqEncoderDecoderModel):
    sides = TWO_STACKS

    @property
    def packs(self) -> bool:
        """Whether `forward` takes packed sentences, which a subclass's may not."""
        return type(self) is DeepTransformer and all(stack.packs for stack in self.stacks().values())

    @property
    def packed_sizes(self) -> int:
        """How finely to round a packed length. Each takes a kernel for every shape of weight, and DExTra has many."""
        return 4 if any("d" in "".join(stack.config.layers) for stack in self.stacks().values()) else 16

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "DeepTransformer":
        source, target = task.source_dictionary, task.target_dictionary
        pin_vocabulary_sizes(args, source, target)
        if utils.eval_bool(getattr(args, "left_pad_target", False)):  # the multilingual tasks hold a string
            raise UserError("--left-pad-target is not supported: the decoder pads on the right; drop it")
        build.settle_sharing(args, joint=source == target)
        kinds = functools.partial(DeepEncoder, source), functools.partial(DeepDecoder, target)
        model = cls(*build.build_encoder_and_decoder(args, args.vocabulary_sizes, *kinds))
        model.args = args
        return model


class DeepLanguageModel(DeepModel, FairseqLanguageModel):
    sides = DECODER_ONLY

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "DeepLanguageModel":
        dictionary = task.target_dictionary
        pin_vocabulary_sizes(args, dictionary)
        model = cls(build.build_decoder(args, len(dictionary), functools.partial(DeepDecoder, dictionary)))
        model.args = args
        return model
