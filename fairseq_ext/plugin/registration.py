"""Every name that we add to fairseq's registries."""

import functools
from collections.abc import Callable
from typing import Any

from fairseq.optim.adam import FairseqAdamConfig

from fairseq_ext.compat.registries import register, register_architecture
from fairseq_ext.config import presets
from fairseq_ext.config.bert_presets import PRETRAINED
from fairseq_ext.config.resolve import resolve
from fairseq_ext.nn.masked_lm import RTD
from fairseq_ext.nn.models import DECODER_ONLY, TWO_STACKS
from fairseq_ext.plugin.bert.detection import DetectionConfig, ReplacedTokenDetection
from fairseq_ext.plugin.bert.finetuning import GlueConfig, GlueTask
from fairseq_ext.plugin.bert.model import MaskedLanguageModel, resolve_bert
from fairseq_ext.plugin.bert.pretraining import DeepMaskedLmConfig, DeepMaskedLmTask
from fairseq_ext.plugin.criterion import FusedLabelSmoothedCrossEntropy, FusedLossConfig
from fairseq_ext.plugin.models import DeepLanguageModel, DeepTransformer
from fairseq_ext.plugin.task import DeepTranslationConfig, DeepTranslationTask
from fairseq_ext.plugin.warm_start import resolve_from_checkpoint
from fairseq_ext.training.adam import FusedAdam
from fairseq_ext.training.bert_adam import BertAdam, BertAdamConfig
from fairseq_ext.training.muon import FusedMuon, FusedMuonConfig
from fairseq_ext.training.radam import RAdam
from fairseq_ext.training.schedule import WindDown, WindDownConfig
from fairseq_ext.utils.extensions import load_installed

# fairseq's registry, our name, the class, and the dataclass of its flags
COMPONENTS: list[tuple[str, str, type, type | None]] = [
    ("model", "deep_transformer", DeepTransformer, None),
    ("model", "deep_transformer_lm", DeepLanguageModel, None),
    ("model", "lvbert", MaskedLanguageModel, None),
    ("task", "deep_translation", DeepTranslationTask, DeepTranslationConfig),
    ("task", "deep_masked_lm", DeepMaskedLmTask, DeepMaskedLmConfig),
    ("task", "glue", GlueTask, GlueConfig),
    (
        "criterion",
        "fused_label_smoothed_cross_entropy",
        FusedLabelSmoothedCrossEntropy,
        FusedLossConfig,
    ),
    ("criterion", RTD, ReplacedTokenDetection, DetectionConfig),
    ("optimizer", "fused_adam", FusedAdam, FairseqAdamConfig),
    ("optimizer", "fused_muon", FusedMuon, FusedMuonConfig),
    ("optimizer", "torch_radam", RAdam, FairseqAdamConfig),
    ("optimizer", "bert_adam", BertAdam, BertAdamConfig),
    ("lr_scheduler", "wind_down", WindDown, WindDownConfig),
]


def _add_preset(model: str, kind: type, resolver: Callable[..., None], arch: str, preset: Any) -> None:
    register_architecture(
        model, kind, arch, functools.partial(resolve_from_checkpoint, resolver, preset=preset)
    )


def register_all() -> None:
    for component in COMPONENTS:
        register(*component)
    translation, language_model = (
        functools.partial(resolve, sides=sides) for sides in (TWO_STACKS, DECODER_ONLY)
    )
    presets.TRANSLATION.subscribe(
        functools.partial(_add_preset, "deep_transformer", DeepTransformer, translation)
    )
    presets.LANGUAGE_MODELS.subscribe(
        functools.partial(_add_preset, "deep_transformer_lm", DeepLanguageModel, language_model)
    )
    presets.MASKED_LMS.subscribe(functools.partial(_add_preset, "lvbert", MaskedLanguageModel, resolve_bert))
    _add_preset("lvbert", MaskedLanguageModel, resolve_bert, PRETRAINED, None)
    load_installed()
