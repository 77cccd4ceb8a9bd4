"""The output projection and label-smoothed cross-entropy in one, a few hundred tokens at a time.

With z = W x, smoothing e and u = e / (V - 1), as fairseq defines it:

    loss = logsumexp(z) - (1 - e - u) z[target] - u sum(z)
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

_CPU_ROWS, _GPU_ROWS = 256, 1024


def _shares(smoothing: float, vocabulary: int) -> tuple[float, float]:
    """The target's extra share of the probability, and the share of every word."""
    uniform = smoothing / (vocabulary - 1)
    return 1 - smoothing - uniform, uniform


def chunk_rows(features: Tensor) -> int:
    return _CPU_ROWS if features.is_cpu else _GPU_ROWS


def takes_gradients_early(features: Tensor) -> bool:
    """Half-precision gradients must wait for the loss scale, so there the backward pass recomputes the logits."""
    full_precision = features.dtype == torch.float32 and not torch.is_autocast_enabled(features.device.type)
    return full_precision and torch.is_grad_enabled()


def smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    extra, uniform = _shares(smoothing, log_probs.size(1))
    nll = -log_probs.gather(1, targets[:, None]).sum()
    return extra * nll - uniform * log_probs.sum(), nll


def plain_loss(features: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return smoothed_loss(
        F.log_softmax(F.linear(features, weight), dim=-1, dtype=torch.float32), targets, smoothing
    )


class _LossWithGradients(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is stored or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, smoothing: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        extra, uniform = _shares(smoothing, len(weight))
        weight_sum, feature_sum = weight.sum(0), features.sum(0)
        # The uniform term has rank one, and needs no pass over the logits.
        features_grad = (-uniform * weight_sum).repeat(len(features), 1)
        weight_grad = (-uniform * feature_sum).repeat(len(weight), 1)
        buffer = features.new_empty(min(rows, len(features)), len(weight))
        normalizers, target_logits = features.new_zeros(2).unbind()
        for x, target, x_grad in zip(
            features.split(rows), targets[:, None].split(rows), features_grad.split(rows), strict=True
        ):
            logits = torch.mm(x, weight.T, out=buffer[: len(x)])
            target_logits += logits.gather(1, target).sum()
            top = logits.amax(1)
            probs = torch.softmax(logits, 1, out=logits)
            normalizers += (top - probs.amax(1).log()).sum()
            logits_grad = probs.scatter_add_(1, target, probs.new_full(target.shape, -extra))
            x_grad.addmm_(logits_grad, weight)
            weight_grad.addmm_(logits_grad.T, x)
        ctx.save_for_backward(features_grad, weight_grad)
        nll = normalizers - target_logits
        ctx.mark_non_differentiable(nll)
        return normalizers - extra * target_logits - uniform * (feature_sum @ weight_sum), nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        features_grad, weight_grad = ctx.saved_tensors
        return grad * features_grad, grad * weight_grad, None, None, None


def fused_label_smoothed_loss(
    features: Tensor, weight: Tensor, targets: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Features [N, d], weight [V, d], targets [N] -> summed loss and summed negative log-likelihood."""
    rows = chunk_rows(features)
    if takes_gradients_early(features):
        return _LossWithGradients.apply(features, weight, targets, smoothing, rows)
    chunks = [
        checkpoint(plain_loss, x, weight, target, smoothing, use_reentrant=False, preserve_rng_state=False)
        for x, target in zip(features.split(rows), targets.split(rows), strict=True)
    ]
    loss, nll = (torch.stack(parts).sum() for parts in zip(*chunks, strict=True))
    return loss, nll.detach()
