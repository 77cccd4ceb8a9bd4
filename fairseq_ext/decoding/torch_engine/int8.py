"""Projections with 8-bit weights, for decoding on a CPU through oneDNN."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.utils.defaults import UNK
from fairseq_ext.utils.errors import UserError

# Activations get 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8 would overflow.
_ZERO, _REACH = 64, 63
_OUTLIER = 2  # Milder differences between channels are not worth an operator.
_ROUNDER = 2.0**23  # A float32 this large has no fraction, so adding it rounds into the lowest byte.


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round a float32 matrix to int8 levels, with a scale for each row."""
    scales = weight.detach().abs().amax(1).clamp_min(1e-12) / 127
    return (weight.detach() / scales[:, None]).round().to(torch.int8), scales


class Int8Linear(nn.Module):
    """A linear layer in int8. Each output and each token has a scale, so the batch does not change a result."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._pack(*quantized(linear.weight))
        self.bias = None if linear.bias is None else linear.bias.detach().float()

    def _pack(self, levels: Tensor, scales: Tensor) -> None:
        self.levels = levels
        packed = torch.ops.onednn.qlinear_prepack(levels, None)
        # The activations' zero point is taken off as a bias, which the kernel does faster.
        zero_points, offsets = torch.zeros(len(levels), dtype=torch.long), -_ZERO * levels.sum(1) * scales
        self.operands = packed, scales, zero_points, offsets

    def of_rows(self, rows: Tensor) -> "Int8Linear":
        """Return the projection to these outputs alone."""
        part = copy.copy(self)
        part._pack(self.levels[rows], self.operands[1][rows])
        part.bias = None if self.bias is None else self.bias[rows]
        return part

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        scratch = rows.abs()
        step = scratch.amax(1, keepdim=True).clamp_min_(1e-12).div_(_REACH)  # [N, 1]
        levels = (
            torch.mul(rows, step.reciprocal(), out=scratch).add_(_ROUNDER + _ZERO).view(torch.int32).byte()
        )
        out = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, *self.operands, 1.0, 0, torch.float32, "none", [], ""
        )
        out = out.mul_(step) if self.bias is None else torch.addcmul(self.bias, out, step, out=out)
        return out.view(*x.shape[:-1], -1)


class _Scale(nn.Module):
    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.factors = nn.Buffer(factors)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors


@torch.no_grad()
def balance_output_(model: Any) -> None:
    """Shrink the decoder's largest output channels, and enlarge their weights to match (Xiao et al. 2023).

    The logits stay the same. In T5 one channel is 160 times the median, and would leave the others no levels.
    """
    decoder, chance = model.decoder, torch.Generator().manual_seed(0)
    if (projection := decoder.output_projection) is None:
        return
    source, target = (
        torch.randint(UNK, size, (4, min(16, half.max_positions())), generator=chance)
        for size, half in zip(model.args.vocabulary_sizes, (model.encoder, decoder), strict=True)
    )
    features = decoder.decode(target, model.encoder.encode(source)).flatten(0, 1)
    inputs, weights = (each.norm(dim=0).clamp_min(1e-6) for each in (features, projection.weight))
    factors = (weights / inputs).sqrt()
    if factors.median() > _OUTLIER * factors.min():
        decoder.narrow = nn.Sequential(decoder.narrow, _Scale(factors))
        projection.weight = nn.Parameter(projection.weight / factors)  # The embedding keeps the old one.


def quantize_(model: nn.Module) -> None:
    """Replace every projection. The model can then only decode."""
    weight = next(model.parameters())
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        raise UserError(
            "8-bit decoding needs a float32 model on a CPU, and a torch with oneDNN; add --cpu or drop it"
        )
    balance_output_(model)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Int8Linear(child))
