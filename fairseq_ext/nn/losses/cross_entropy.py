"""The output projection and label-smoothed cross-entropy in one, a few hundred tokens at a time.

With z = W x, smoothing e and u = e / (V - 1), as fairseq defines it:

    loss = logsumexp(z) - (1 - e - u) z[target] - u sum(z)
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fairseq_ext.nn.ops.products import linear, multiply, sum_outer, summing_in_float32

_CPU_ROWS, _GPU_ROWS = 256, 1024
_ROW_STEP = 32  # The last chunk is padded to a multiple, so that oneDNN meets few shapes.
_HALF_FACTOR = 2.0**14


def _shares(smoothing: float, vocabulary: int) -> tuple[float, float]:
    """Split the smoothed label into the target's extra probability and the probability of every word."""
    uniform = smoothing / (vocabulary - 1)
    return 1 - smoothing - uniform, uniform


def chunk_rows(features: Tensor) -> int:
    return _CPU_ROWS if features.is_cpu else _GPU_ROWS


def takes_gradients_early(features: Tensor) -> bool:
    """Tell whether this is float32 training, where the forward pass can take gradients without a loss scale."""
    full_precision = features.dtype == torch.float32 and not torch.is_autocast_enabled(features.device.type)
    return full_precision and torch.is_grad_enabled()


def smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    extra, uniform = _shares(smoothing, log_probs.size(1))
    nll = -log_probs.gather(1, targets[:, None]).sum()
    return extra * nll - uniform * log_probs.sum(), nll


def plain_loss(features: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return smoothed_loss(
        F.log_softmax(linear(features, weight), dim=-1, dtype=torch.float32), targets, smoothing
    )


def _softmax_(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite logits [N, V] with their softmax. Return the sums of the targets' [N, 1] logits and of their NLL."""
    chosen = logits.gather(1, targets).float().sum()
    if (
        logits.dtype == torch.bfloat16
    ):  # Maxima are slow in it. The NLL that is logged then ends at 87 a token.
        probs = torch.softmax(logits, 1, out=logits).gather(1, targets).float()
        return chosen, -probs.clamp_min_(torch.finfo().tiny).log_().sum()
    top = logits.amax(1)
    return chosen, (top - torch.softmax(logits, 1, out=logits).amax(1).log()).sum() - chosen


class _LossWithGradients(torch.autograd.Function):
    """The loss, with each chunk's gradients taken in the forward pass, so that no logits are stored or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, smoothing: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        extra, uniform = _shares(smoothing, len(weight))
        count, wants_weight_grad = len(features), ctx.needs_input_grad[1]
        weight_sum, feature_sum = weight.sum(0).float(), features.sum(0).float()
        features = F.pad(features, (0, 0, 0, -count % _ROW_STEP))
        # The uniform term has rank one, and needs no pass over the logits.
        features_grad = (-uniform * weight_sum).to(weight.dtype).repeat(len(features), 1)
        weight_grad = (-uniform * feature_sum).to(weight.dtype).repeat(len(weight) * wants_weight_grad, 1)
        buffer = features.new_empty(min(rows, len(features)), len(weight))
        nll, target_logits = weight_sum.new_zeros(2).unbind()
        for x, target, x_grad in zip(
            features.split(rows), targets[:, None].split(rows), features_grad.split(rows), strict=True
        ):
            logits = multiply(x, weight.T, buffer[: len(x)])
            chosen, chunk_nll = _softmax_(logits[: len(target)], target)
            nll += chunk_nll
            target_logits += chosen
            logits[torch.arange(len(target), device=x.device), target[:, 0]] -= extra
            multiply(logits, weight, x_grad, add=True)
            if wants_weight_grad:
                sum_outer(logits, x, weight_grad, add=True)
        ctx.save_for_backward(features_grad[:count], weight_grad if wants_weight_grad else None)
        ctx.mark_non_differentiable(nll)
        return nll + (1 - extra) * target_logits - uniform * (feature_sum @ weight_sum), nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        features_grad, weight_grad = ctx.saved_tensors
        return grad * features_grad, None if weight_grad is None else grad * weight_grad, None, None, None


class _HalfLossWithGradients(torch.autograd.Function):
    """`_LossWithGradients` for half precision, where the loss scale is not yet known.

    The logits' gradient lies within 1, so a fixed factor keeps its small entries. The products sum in float32, and
    take the factor off again before they round.
    """

    @staticmethod
    @summing_in_float32()
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, smoothing: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        extra, uniform = _shares(smoothing, len(weight))
        features_grad, weight_grad, sums = torch.zeros_like(features), torch.zeros_like(weight), []
        for x, target, x_grad in zip(
            features.split(rows), targets[:, None].split(rows), features_grad.split(rows), strict=True
        ):
            logits = x @ weight.T
            log_probs = F.log_softmax(logits, dim=1, dtype=torch.float32)
            sums += [log_probs.gather(1, target).sum(), log_probs.sum()]
            excess = (
                log_probs.exp_()
                .scatter_add_(1, target, log_probs.new_full(target.shape, -extra))
                .sub_(uniform)
            )
            logits_grad = torch.mul(excess, _HALF_FACTOR, out=logits)
            x_grad.addmm_(logits_grad, weight, alpha=1 / _HALF_FACTOR)
            weight_grad.addmm_(logits_grad.T, x, alpha=1 / _HALF_FACTOR)
        ctx.save_for_backward(features_grad, weight_grad)
        nll, everything = torch.stack(sums).view(-1, 2).sum(0).neg_().unbind()
        ctx.mark_non_differentiable(nll := nll.clone())
        return extra * nll + uniform * everything, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad.reshape(1, 1)  # With dimensions it stays in float32. A loss scale may not fit float16.
        scaled = [torch.mul(each, scale, out=torch.empty_like(each)) for each in ctx.saved_tensors]
        return *scaled, None, None, None


def fused_label_smoothed_loss(
    features: Tensor, weight: Tensor, targets: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Features [N, d], weight [V, d], targets [N] -> summed loss and summed negative log-likelihood."""
    rows, device = chunk_rows(features), features.device.type
    if takes_gradients_early(features):
        return _LossWithGradients.apply(features, weight, targets, smoothing, rows)
    if torch.is_grad_enabled() and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
        with torch.autocast(device, enabled=False):
            kind = (
                _LossWithGradients if features.is_cpu and dtype == torch.bfloat16 else _HalfLossWithGradients
            )
            return kind.apply(features.to(dtype), weight.to(dtype), targets, smoothing, rows)
    chunks = zip(features.split(rows), targets.split(rows), strict=True)
    sums = (plain_loss(x, weight, target, smoothing) for x, target in chunks)
    loss, nll = (torch.stack(parts).sum() for parts in zip(*sums, strict=True))
    return loss, nll.detach()
