"""Replacements for the leaf modules of `nn`, which trace to ONNX's fused and 8-bit operators.

They only serve tracing, and compute nothing meaningful in torch.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.decoding.graphs.recorder import operator
from fairseq_ext.decoding.graphs.tracing import GraphCache
from fairseq_ext.decoding.torch_engine.int8 import balance_output_, quantized
from fairseq_ext.nn import NORMS
from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.connections.dlcl import Dlcl
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.positions import Positions, Rotary
from fairseq_ext.nn.sublayers.attention import Kernel
from fairseq_ext.nn.sublayers.convolution import ShortConvolution
from fairseq_ext.nn.sublayers.feed_forward import FeedForward
from fairseq_ext.nn.vocabulary.embedding import Embedding

# Activations get 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8 would overflow.
_LEVELS = 128
_WIDE = 512  # From this width on, a division costs more than a second operator.
_LEAST_INT8 = 20_000  # weights; with fewer, rounding the input costs more than the product saves


class _OnnxKernel(Kernel):
    """ONNX's Attention and RotaryEmbedding operators, which split the heads themselves."""

    def _attention(self, inputs: Sequence[Tensor | None], *shapes: Any, **attributes: Any) -> Any:
        """Apply Attention to q, k, v, a bias and any pasts. Its outputs have these `shapes`."""
        attributes |= {"q_num_heads": self.heads, "kv_num_heads": self.heads, "scale": self.scale}
        return operator("Attention", inputs, *shapes, **attributes)

    def rotated(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> Sequence[Tensor]:
        if type(positions) is not Rotary:
            return super().rotated(qkv, positions, cache)
        q, k, v = qkv.chunk(3, dim=2)
        angles = Rotary.angles(q.size(1), self.head_dim, cache, q.device)  # All layers will share them.
        turns = [each.expand(*q.shape[:2], -1) for each in (angles.cos(), angles.sin())]
        attributes: dict[str, Any] = {"interleaved": 1, "num_heads": self.heads}
        q, k = (operator("RotaryEmbedding", [x, *turns], x.shape, **attributes) for x in (q, k))
        return q, k, v

    def to_self(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, cache: Cache | None
    ) -> Tensor:
        q, k, v = qkv[0].chunk(3, dim=2) if len(qkv) == 1 else qkv
        if not isinstance(cache, GraphCache):
            bias = None if bias is None else bias.expand(-1, -1, q.size(1), -1)
            return self._attention([q, k, v, bias], q.shape)
        pasts = [cache.past(lambda: q.new_zeros(q.size(0), self.heads, 0, self.head_dim)) for _ in "kv"]
        longer = [(past.size(0), self.heads, past.size(2) + k.size(1), self.head_dim) for past in pasts]
        output, *presents = self._attention([q, k, v, bias, *pasts], q.shape, *longer)
        cache.presents += presents
        return output

    def to_memory(self, q: Tensor, project: Callable[[], Tensor], context: Context) -> Tensor:
        assert isinstance(context.cache, GraphCache) and context.memory_bias is not None
        parts = enumerate(project().chunk(2, dim=2))
        k, v = (context.cache.constant((self, index), part.clone) for index, part in parts)
        inputs = q, k, v, context.memory_bias.expand(-1, -1, q.size(1), -1)
        # Outputs that nothing reads are dropped from the graph. Mode 3 gives the weights after the softmax.
        shapes = q.shape, (), (), (q.size(0), self.heads, q.size(1), k.size(1))
        output, _, _, weights = self._attention(inputs, *shapes, qk_matmul_output_mode=3)
        if context.alignments is not None:
            context.alignments.append(weights)  # The engine averages the heads.
        return output


def _product(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, relu: bool = False
) -> Tensor:
    """Multiply x [..., I] by a weight [I, O], which is in int8 if it has `scales` [O].

    In int8 each token has a scale, so its batch does not matter, and `relu` applies to x at no cost.
    """
    shape = (*x.shape[:-1], weight.size(1))
    if scales is None:
        product = operator("MatMul", [x, weight], shape)
    else:
        zero = 0 if relu else _LEVELS // 2
        step, point = torch.tensor(1 / (_LEVELS - 1 - zero)), torch.tensor(zero, dtype=torch.uint8)
        peaks = x.amax(-1, keepdim=True).clamp_min(1e-12) if relu else x.abs().amax(-1, keepdim=True)
        unit = x * peaks.reciprocal() if x.size(-1) >= _WIDE else x / peaks
        # Rounding saturates at 0, which is the ReLU. ONNX Runtime 1.23 lacks the standard operator in this opset.
        levels = operator("com.microsoft::QuantizeLinear", [unit, step, point], x.shape, dtype=torch.uint8)
        inputs = levels, weight, peaks, scales * step, point
        product = operator("com.microsoft::MatMulIntegerToFloat", inputs, shape)
    return product if bias is None else product + bias


class _OnnxLinear(nn.Module):
    def __init__(self, linear: nn.Linear, int8: bool) -> None:
        super().__init__()
        weight, scales = quantized(linear.weight) if int8 else (linear.weight.detach(), None)
        self.register_buffer("matrix", weight.T)
        self.register_buffer("scales", scales)
        self.bias, self.relu = linear.bias, False

    def forward(self, x: Any) -> Tensor:
        return _product(x, self.get_buffer("matrix"), self._buffers["scales"], self.bias, self.relu)


class _OnnxNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, getattr(norm, "bias", None), norm.eps

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return operator("RMSNormalization", [x, self.weight], x.shape, epsilon=self.eps)
        return operator("LayerNormalization", [x, self.weight, self.bias], x.shape, epsilon=self.eps)


class _OnnxShortConvolution(nn.Module):
    """The sum of the taps, term by term. ONNX Runtime's depthwise convolution wants the channels first."""

    def __init__(self, convolution: ShortConvolution) -> None:
        super().__init__()
        self.taps = convolution.taps

    def forward(self, x: Tensor, context: Context) -> Tensor:
        before, own = self.taps[0], x * (1 + self.taps[1])
        if isinstance(context.cache, GraphCache):
            return own + context.cache.previous(x) * before
        assert context.padding is not None
        padded = nn.functional.pad(x * (context.padding == 0)[..., None], (0, 0, 1, 1))
        return own + padded[:, :-2] * before + padded[:, 2:] * self.taps[2]


class _Int8Table(nn.Module):
    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        levels, scales = quantized(table.weight)
        self.levels, self.scales = nn.Buffer(levels), nn.Buffer(scales[:, None])
        self.embedding_dim = table.embedding_dim

    def forward(self, tokens: Tensor) -> Tensor:
        levels, scales = (nn.functional.embedding(tokens, each) for each in (self.levels, self.scales))
        return levels.float() * scales


class ShortOutput(nn.Module):
    """The output layer for a batch's shortlist: a mask [B, 1, K], a weight [d, K], and any scales and bias [K]."""

    def forward(self, features: Tensor, mask: Tensor, parts: dict[str, Tensor]) -> list[Tensor]:
        logits = _product(features, parts["weight"], parts.get("scales"), parts.get("bias"))
        return [(logits + mask).log_softmax(-1)]


def _replaced(module: nn.Module, int8: bool) -> nn.Module:
    """Copy a module with its leaves replaced. The copy shares the weights, and no module has two places in it.

    torch would trace a shared module through a new proxy at each use, which hides its type and identity.
    """
    if isinstance(module, Kernel):
        return _OnnxKernel(module.heads, module.head_dim, 0.0, module.scale)
    if isinstance(module, nn.Linear) and type(module) in (nn.Linear, Linear):
        return _OnnxLinear(module, int8 and module.weight.numel() >= _LEAST_INT8)
    if type(module) is ShortConvolution:
        return _OnnxShortConvolution(module)
    if type(module) in (NORMS["ln"], NORMS["rms"]):
        return _OnnxNorm(module)
    new: Any = copy.copy(module)
    new._modules = {
        name: None if child is None else _replaced(child, int8) for name, child in module._modules.items()
    }
    if int8 and isinstance(module, Embedding) and isinstance(module.table, nn.Embedding):
        new.table = _Int8Table(module.table)
    if type(module) is FeedForward and isinstance(module.activation, nn.ReLU) and new.fc2.scales is not None:
        new.activation, new.fc2.relu = nn.Identity(), True
    if isinstance(module, Dlcl):
        new.is_traced = True
    return new


def for_tracing(model: Any, precision: str) -> tuple[Any, nn.Linear | None]:
    """Return a copy of the model for tracing in this precision, and its output projection in float32."""
    copied = copy.deepcopy(
        model, {id(weight): weight for weight in model.parameters()}
    )  # It shares the weights.
    if precision != "float32":
        balance_output_(copied)
    projection, copied.decoder.output_projection = copied.decoder.output_projection, None
    traced: Any = _replaced(copied, precision == "int8")
    if projection is not None:
        traced.decoder.output_projection = _OnnxLinear(projection, precision != "float32")
    return traced, projection
