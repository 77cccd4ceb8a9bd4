"""`--criterion fused_label_smoothed_cross_entropy`: fairseq's loss without the tokens x vocabulary matrix."""

import math
from dataclasses import dataclass, field
from typing import Any, Optional

import torch
from fairseq import metrics
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from fairseq.dataclass import ChoiceEnum
from torch import Tensor, nn

from fairseq_ext.nn import Decoder, fused_label_smoothed_loss
from fairseq_ext.nn.losses.consistency import PAPERS_WEIGHT, fused_consistency_loss
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.packing import Packed
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import NATURAL, POSITIVE, RATE, check_rule

Consistency: Any = ChoiceEnum(["none", *PAPERS_WEIGHT])


@dataclass
class FusedLossConfig(LabelSmoothedCrossEntropyCriterionConfig):
    consistency: Consistency = field(
        default="none", metadata={"help": "make two passes over each batch agree"}
    )
    consistency_weight: Optional[float] = field(  # noqa: UP045  # fairseq recognises only this spelling
        default=None, metadata={"help": "alpha (default: rdrop 5, simcut 3)"}
    )
    simcut_rate: float = field(default=0.05, metadata={"help": "share of the tokens that simcut zeroes"})
    join_batches: int = field(
        default=1, metadata={"help": "on a CPU, run up to this many batches of an update as one pass"}
    )


def _without_bias(features: Tensor, projection: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return features and a weight whose product is the logits. A bias becomes the weight of a constant feature."""
    if projection.bias is None:
        return features, projection.weight
    weight = torch.cat([projection.weight, projection.bias[:, None]], dim=1)
    return nn.functional.pad(features, (0, 1), value=1.0), weight


class FusedLabelSmoothedCrossEntropy(LabelSmoothedCrossEntropyCriterion):
    def __init__(
        self,
        task: Any,
        sentence_avg: bool,
        label_smoothing: float,
        ignore_prefix_size: int = 0,
        report_accuracy: bool = False,
        consistency: str = FusedLossConfig.consistency,
        consistency_weight: float | None = None,
        simcut_rate: float = FusedLossConfig.simcut_rate,
    ) -> None:
        super().__init__(task, sentence_avg, label_smoothing, ignore_prefix_size, report_accuracy)
        self.consistency, self.simcut_rate = str(consistency), simcut_rate
        self.alpha = (
            PAPERS_WEIGHT.get(self.consistency, 0.0) if consistency_weight is None else consistency_weight
        )

    @staticmethod
    def check_training(cfg: Any, model: Any) -> None:
        flags, consistency = cfg.criterion, str(cfg.criterion.consistency)
        if flags.consistency_weight is not None and consistency == "none":
            raise UserError("--consistency-weight does nothing without --consistency; add that or drop it")
        if flags.simcut_rate != FusedLossConfig.simcut_rate and consistency != "simcut":
            raise UserError("--simcut-rate does nothing without --consistency simcut; add that or drop it")
        check_rule("consistency_weight", NATURAL, flags.consistency_weight)
        check_rule("simcut_rate", RATE, flags.simcut_rate)
        check_rule("join_batches", POSITIVE, flags.join_batches)
        if consistency == "none":
            return
        if flags.report_accuracy:
            raise UserError(
                "--report-accuracy needs all logits at once, which --consistency never holds; drop one"
            )
        if not (isinstance(model.decoder, Decoder) and getattr(model.decoder, "output_projection", None)):
            raise UserError(
                "--consistency needs an architecture of fairseq-ext without an adaptive softmax; drop it"
            )
        rates = (module.p for module in model.modules() if isinstance(module, Dropout | nn.Dropout))
        if consistency == "rdrop" and not any(rates):  # LayerDrop skips the same layers in both passes.
            raise UserError("--consistency rdrop does nothing without dropout; give --dropout a rate above 0")

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        projection = getattr(model.decoder, "output_projection", None)
        two_passes = self.consistency != "none" and model.training
        if projection is None or self.report_accuracy or not reduce:
            return super().forward(model, sample, reduce)  # these need every logit
        if getattr(model, "find_unused_parameters", False) and not two_passes:
            return super().forward(model, sample, reduce)  # DDP would take a stock projection for unused

        copies = 1 + two_passes  # They share a call, as DDP allows one forward pass for each backward pass.
        batches = sample.get("packed_batches")
        features, words = (
            self._packed(model, batches, copies) if batches else self._padded(model, sample, copies)
        )
        if two_passes:
            objective, loss, nll, kl = fused_consistency_loss(
                *_without_bias(features, projection), words, self.consistency, self.alpha, self.eps
            )
            sums = {"loss": loss, "nll_loss": nll, "kl": kl}
        else:
            objective, nll = fused_label_smoothed_loss(
                *_without_bias(features.squeeze(0), projection), words, self.eps
            )
            sums = {"loss": objective.detach(), "nll_loss": nll}
        parts = list(batches.values()) if batches else [sample]
        tokens, sentences = sum(each["ntokens"] for each in parts), sum(len(each["target"]) for each in parts)
        sample_size = sentences if self.sentence_avg else tokens
        return (
            objective,
            sample_size,
            sums | {"ntokens": tokens, "nsentences": sentences, "sample_size": sample_size},
        )

    def _padded(self, model: Any, sample: dict[str, Any], copies: int) -> tuple[Tensor, Tensor]:
        """Return the features [copies, n, d] and the words [n] of the targets that count."""
        inputs, targets, real = sample["net_input"], sample["target"], sample.get("real_targets")
        if real is None or self.ignore_prefix_size:
            counted = targets != self.padding_idx
            counted[:, : self.ignore_prefix_size] = False
            real = counted.flatten().nonzero()[:, 0]
        if copies == 2:
            inputs = {
                name: torch.cat([each, each]) if torch.is_tensor(each) else each
                for name, each in inputs.items()
            }
            if self.consistency == "simcut":
                rates = torch.tensor([0.0, self.simcut_rate], device=targets.device)
                inputs["cutoff"] = rates.repeat_interleave(len(targets))[:, None]
        features = model(**inputs, features_only=True)[0].flatten(0, 1).unflatten(0, (copies, -1))
        return features.index_select(1, real), targets.flatten()[real]

    def _packed(self, model: Any, batches: dict[int, Any], copies: int) -> tuple[Tensor, Tensor]:
        """Return the same as `_padded`, for batches by their place in the update."""
        places = [2 * place + copy for copy in range(copies) for place in batches]
        samples = [*batches.values()] * copies
        sources, previous = (
            [each["net_input"][name] for each in samples] for name in ("src_tokens", "prev_output_tokens")
        )
        packed = Packed(sources, targets := [each["target"] for each in samples], places, model.packed_sizes)
        features = model(
            packed.source_tokens(sources),
            None,
            packed.target_tokens(previous),
            packed=packed,
            features_only=True,
        )[0]
        count = packed.target.count // copies
        features = features.squeeze(0)[: packed.target.count].unflatten(0, (copies, count))
        words = packed.target_tokens(targets)[0, :count]
        if self.ignore_prefix_size:
            counted = torch.from_numpy(packed.target.positions[:count] >= self.ignore_prefix_size)
            return features[:, counted], words[counted]
        return features, words

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        super().reduce_metrics(logging_outputs)
        if any("kl" in log for log in logging_outputs):
            kl, tokens = (sum(log.get(name, 0) for log in logging_outputs) for name in ("kl", "ntokens"))
            metrics.log_scalar("kl", kl / tokens / math.log(2), tokens, round=3)
