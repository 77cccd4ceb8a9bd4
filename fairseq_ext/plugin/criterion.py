"""`--criterion fused_label_smoothed_cross_entropy`: fairseq's loss without the tokens x vocabulary matrix."""

from typing import Any

from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
)
from torch import Tensor

from fairseq_ext.nn import fused_label_smoothed_loss


class FusedLabelSmoothedCrossEntropy(LabelSmoothedCrossEntropyCriterion):
    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        projection = getattr(model.decoder, "output_projection", None)
        if projection is None or projection.bias is not None or self.report_accuracy or not reduce:
            return super().forward(model, sample, reduce)  # these need every logit

        if getattr(model, "find_unused_parameters", False):  # DDP would count the projection among them
            return super().forward(model, sample, reduce)

        features = model(**sample["net_input"], features_only=True)[0]
        targets = sample["target"].clone()
        targets[:, : self.ignore_prefix_size] = self.padding_idx
        real = (targets.flatten() != self.padding_idx).nonzero()[:, 0]
        loss, nll = fused_label_smoothed_loss(
            features.flatten(0, 1).index_select(0, real), projection.weight, targets.flatten()[real], self.eps
        )
        sample_size = len(targets) if self.sentence_avg else sample["ntokens"]
        counts = {"ntokens": sample["ntokens"], "nsentences": len(targets), "sample_size": sample_size}
        return loss, sample_size, {"loss": loss.detach(), "nll_loss": nll, **counts}
