"""The flags of the masked language model, and how they are resolved."""

from argparse import Namespace
from typing import Any

from fairseq_ext.config.flags import (
    AeiuScheduleConfig,
    LayoutConfig,
    PrecisionConfig,
    ReportingConfig,
    each_flag,
)
from fairseq_ext.config.presets import BERT_SMALL, Preset
from fairseq_ext.config.resolve import resolve
from fairseq_ext.nn import DelightConfig, DlclConfig, StackConfig
from fairseq_ext.nn.bert import BertConfig
from fairseq_ext.nn.models import ENCODER_ONLY
from fairseq_ext.ordering.aeiuorder import AeiuConfig
from fairseq_ext.utils.options import check_value, options_of

PRETRAINED = "lvbert_pretrained"
# Fine-tuning inherits these. BertConfig comes first, as its --encoder-positions is the longest input.
MODEL_CONFIGS = (BertConfig, LayoutConfig, StackConfig, DlclConfig, DelightConfig)
RUN_CONFIGS = (AeiuScheduleConfig, AeiuConfig, ReportingConfig, PrecisionConfig)


def inherited_preset(pretrained: dict[str, Any]) -> Preset:
    """The flags of a pre-trained model, as the preset of its fine-tuning."""
    names = {name for name, _, _ in each_flag(ENCODER_ONLY, MODEL_CONFIGS)}
    return BERT_SMALL | {name: pretrained[name] for name in names & pretrained.keys()}


def resolve_masked_lm(args: Namespace, preset: Preset) -> None:
    if not hasattr(args, "fairseq_ext_format"):
        for name, field in options_of(BertConfig).items():
            check_value(name, field, vars(args).setdefault(name, preset.get(name, field.default)))
    resolve(args, preset, ENCODER_ONLY)
