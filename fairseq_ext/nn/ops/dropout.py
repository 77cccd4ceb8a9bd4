"""Dropout. On a CPU torch spends more on its random numbers than on anything but matrix products.

Here each call draws one short random sequence, and each row of its mask is a window of that sequence. So a mask costs a
copy, and the backward pass makes it again. The sequence is seeded from torch's generator, so seeds and recomputation
work as usual.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fairseq_ext.nn.packing import Packing

_START_BITS = 13  # A window starts at one of 2 ** 13 places.
_WINDOW = 1024  # the length of a window, unless each token has its own
_LEVELS = 1 << 16
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mask:
    """A mask for tensors in the shape and type of x. It acts on their bits, which is faster than a product in bfloat16.

    With `keys` [N] for an x of N rows, a row's window follows from its key, wherever the row stands.
    """

    def __init__(self, x: Tensor, p: float, keys: np.ndarray | None = None) -> None:
        self.dtype, size = x.dtype, x.element_size()
        generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
        multiplier = np.uint64(generator.random_raw() | 1)
        width = _WINDOW if keys is None else x.size(-1)
        draws = generator.random_raw(((1 << _START_BITS) + width + 3) // 4).view(np.uint16)
        bits = np.negative(
            draws >= min(round(p * _LEVELS), _LEVELS - 1), dtype=f"i{size}"
        )  # All are set, or none.
        self._windows = np.ndarray(1 << _START_BITS, f"V{width * size}", bits, 0, size)
        # The top bits of a product with a random odd number are a universal hash.
        numbers = generator.random_raw(-(-x.numel() // width)) if keys is None else keys.view(np.uint64)
        self._starts = (numbers * multiplier >> np.uint64(64 - _START_BITS)).view(np.int64)

    def __call__(self, x: Tensor) -> Tensor:
        """Return a copy of x with the dropped elements at zero."""
        bits = torch.from_numpy(self._windows[self._starts].view(f"i{self.dtype.itemsize}"))
        return (
            bits[: x.numel()].view(x.shape).bitwise_and_(x.to(self.dtype).view(bits.dtype)).view(self.dtype)
        )


class _Masked(torch.autograd.Function):
    """The fused operation residual + scale * mask * x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, mask: Mask, scale: float) -> Tensor:
        ctx.mask, ctx.scale = mask, scale
        return mask(x).mul_(scale) if residual is None else torch.add(residual, mask(x), alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        masked = (
            _Masked.apply(grad, None, ctx.mask, ctx.scale)
            if torch.is_grad_enabled()
            else ctx.mask(grad).mul_(ctx.scale)
        )
        return masked, grad if ctx.needs_input_grad[1] else None, None, None


class _MaskedRelu(torch.autograd.Function):
    """The fused scale * mask * relu(x). Its zeros show where the gradient is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask, scale: float) -> Tensor:
        out = mask(x)
        out.view(_INTEGERS[out.element_size()]).clamp_min_(
            0
        )  # A negative float has the bits of a negative integer.
        ctx.save_for_backward(out.mul_(scale))
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0).mul_(ctx.scale), None, None


class Dropout(nn.Module):
    """Dropout. Given the `packing` of x [1, N, d], a token's mask does not depend on the other batches in the pass."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def uses_fast_mask(self, x: Tensor) -> bool:
        return self.rate > 0 and x.is_cpu and not torch.compiler.is_compiling()

    def _mask(self, x: Tensor, packing: Packing | None) -> Mask:
        return Mask(x, self.p, packing.keys if packing else None)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        if self.uses_fast_mask(x):
            return _Masked.apply(x, None, self._mask(x, packing), 1 / (1 - self.p))
        return F.dropout(x, self.p) if self.rate else x

    def add(self, x: Tensor, residual: Tensor, scale: float, packing: Packing | None = None) -> Tensor:
        """Compute residual + scale * dropout(x)."""
        if self.uses_fast_mask(x):
            return _Masked.apply(x, residual, self._mask(x, packing), scale / (1 - self.p))
        return torch.add(residual, self.forward(x) if self.training else x, alpha=scale)

    def after_relu_(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Compute dropout(relu(x)). It may overwrite x."""
        if self.uses_fast_mask(x):
            return _MaskedRelu.apply(x, self._mask(x, packing), 1 / (1 - self.p))
        return self.forward(x.relu_())

    def extra_repr(self) -> str:
        return f"p={self.p}"


class SentenceDropout(Dropout):
    """Dropout with one mask for each sentence and channel, shared by all positions."""

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:  # [B, T, d]
        if not self.rate:
            return x
        if packing:
            return x * F.dropout(x.new_ones(len(packing.lengths), x.size(2)), self.p)[packing.sentences]
        return x * F.dropout(x.new_ones(x.size(0), 1, x.size(2)), self.p)
