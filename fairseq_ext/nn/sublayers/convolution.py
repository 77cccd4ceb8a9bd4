"""LV-BERT's convolution sublayer (Yu et al. 2021). It ignores padding, and is causal in a decoder.

V      = GLU(x)
A[t]   = softmax over taps of kernels(pointwise(depthwise(V)))[t], one kernel a head
O[t,i] = sum_j A[t, head(i), j] * V[t+j, i]
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.ops.softmax import softmax
from fairseq_ext.nn.sublayers.branch import Branch


class DynamicConvolution(Branch):
    def __init__(
        self,
        dim: int,
        heads: int,
        kernel_size: int = StackConfig.kernel_size,
        *,
        causal: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.kernel_size = kernel_size
        self.causal = causal
        self.glu = Linear(dim, 2 * dim, bias=bias, parts=("value", "gate"))
        self.depthwise = nn.Parameter(torch.empty(kernel_size, dim))
        self.pointwise = Linear(dim, dim, bias=bias)
        self.kernels = Linear(dim, heads * kernel_size, bias=bias)
        self.out = Linear(dim, dim, bias=bias)
        for weight in self.depthwise, self.glu.weight, self.pointwise.weight, self.out.weight:
            std = 1 / kernel_size if weight is self.depthwise else 0.02
            nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)

    def _taps(self, summary: Tensor) -> Tensor:
        """[B, T, d] -> [B, T, heads, K]"""
        return softmax(self.kernels(self.pointwise(summary)).unflatten(-1, (self.heads, -1)))

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        context = context or Context()
        values = F.glu(self.glu(x))
        if context.cache is not None:
            return self.out(self._step(context.cache.window(self, values, self.kernel_size)))
        if context.padding is not None:
            values = values.masked_fill(context.padding[..., None], 0)
        return self.out(self._sequence(values))

    def _step(self, window: Tensor) -> Tensor:
        """[B, W, K, d] -> [B, W, d]"""
        taps = self._taps((window * self.depthwise).sum(2))
        return (window.unflatten(-1, (self.heads, -1)) * taps.mT[..., None]).sum(2).flatten(2)

    def _sequence(self, values: Tensor) -> Tensor:
        """[B, T, d] -> [B, T, d]"""
        _, length, dim = values.shape
        reach = self.kernel_size - 1
        before = reach if self.causal else reach // 2
        padded = F.pad(values, (0, 0, before, reach - before))  # [B, T + reach, d]
        # As an image of height 1 the tensor is already channels-last, which spares two copies.
        summary = F.conv2d(padded.mT[:, :, None], self.depthwise.T[:, None, None], groups=dim)[:, :, 0].mT
        taps = self._taps(summary).transpose(1, 2)  # [B, heads, T, K]
        # Reading rows one element short shifts row t by t: the kernels become a band matrix.
        band = F.pad(taps, (0, length)).flatten(2)[..., :-length].unflatten(2, (length, length + reach))
        return (band @ padded.unflatten(-1, (self.heads, -1)).transpose(1, 2)).transpose(1, 2).flatten(2)

    def value_weights(self) -> list[Tensor]:
        return [self.glu.part("value"), self.out.weight]
