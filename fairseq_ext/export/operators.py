"""Replacements for the leaf modules of `nn`, which trace to ONNX's fused and 8-bit operators.

They only serve tracing, and compute nothing meaningful in torch.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_ext.decoding.torch_engine.int8 import quantized
from fairseq_ext.export.tracing import GraphCache
from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.positions import Positions, Rotary
from fairseq_ext.nn.sublayers.attention import Kernel
from fairseq_ext.nn.sublayers.feed_forward import FeedForward
from fairseq_ext.nn.vocabulary.embedding import Embedding

# Activations get 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8 would overflow.
_LEVELS = 128


class _OnnxKernel(Kernel):
    """ONNX's Attention and RotaryEmbedding operators, which split the heads themselves."""

    def _attention(self, inputs: Sequence[Tensor | None], *shapes: Any, **attributes: Any) -> Any:
        """Apply Attention to q, k, v, a bias and any pasts. Its outputs have these `shapes`."""
        attributes |= {"q_num_heads": self.heads, "kv_num_heads": self.heads, "scale": self.scale}
        dtypes = [torch.float32] * len(shapes)
        return torch.onnx.ops.symbolic_multi_out(
            "Attention", inputs, attributes, dtypes=dtypes, shapes=shapes
        )

    def rotated(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> Sequence[Tensor]:
        if type(positions) is not Rotary:
            return super().rotated(qkv, positions, cache)
        q, k, v = qkv.chunk(3, dim=2)
        angles = Rotary.angles(q.size(1), self.head_dim, cache, q.device)  # All layers will share them.
        turns = [each.expand(*q.shape[:2], -1) for each in (angles.cos(), angles.sin())]
        attributes: dict[str, Any] = {"interleaved": 1, "num_heads": self.heads}
        q, k = (
            torch.onnx.ops.symbolic("RotaryEmbedding", [x, *turns], attributes, dtype=x.dtype, shape=x.shape)
            for x in (q, k)
        )
        return q, k, v

    def to_self(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, cache: Cache | None
    ) -> Tensor:
        q, k, v = qkv[0].chunk(3, dim=2) if len(qkv) == 1 else qkv
        if not isinstance(cache, GraphCache):
            bias = None if bias is None else bias.expand(-1, -1, q.size(1), -1)
            return self._attention([q, k, v, bias], q.shape)[0]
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


def int8_product(x: Tensor, levels: Tensor, scales: Tensor, relu: bool = False) -> Tensor:
    """Multiply x [..., I], or its ReLU, by levels [I, O]. Each token has a scale, so its batch does not matter."""
    rows, zero = x.reshape(-1, x.size(-1)), torch.tensor(0 if relu else _LEVELS // 2, dtype=torch.uint8)
    peaks = rows.amax(1) if relu else torch.maximum(rows.amax(1), -rows.amin(1))
    steps = peaks.clamp_min(1e-12) / (_LEVELS - 1 if relu else _LEVELS // 2 - 1)
    rounded = torch.onnx.ops.symbolic(  # It saturates at 0, which is the ReLU.
        "com.microsoft::QuantizeLinear",  # ONNX Runtime 1.23 lacks the standard one in this opset.
        [rows, steps, zero.expand(steps.shape)],
        {"axis": 0},
        dtype=torch.uint8,
        shape=rows.shape,
        version=1,
    )
    product = torch.onnx.ops.symbolic(
        "com.microsoft::MatMulIntegerToFloat",
        [rounded, levels, torch.tensor(1.0), scales, zero],
        dtype=x.dtype,
        shape=(rows.size(0), levels.size(1)),
        version=1,
    )
    return (product * steps[:, None]).view(*x.shape[:-1], levels.size(1))


class _Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, relu: bool = False) -> None:
        super().__init__()
        levels, scales = quantized(linear.weight)
        self.levels, self.scales = nn.Buffer(levels.T.contiguous()), nn.Buffer(scales)
        self.bias, self.relu = linear.bias, relu

    def forward(self, x: Tensor) -> Tensor:
        product = int8_product(x, self.levels, self.scales, self.relu)
        return product if self.bias is None else product + self.bias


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
    """The output layer for a batch's shortlist: a weight [d, K], in int8 with `scales` [K], and a mask [B, 1, K]."""

    def forward(self, features: Tensor, mask: Tensor, weight: Tensor, scales: Tensor | None = None) -> Tensor:
        logits = features @ weight if scales is None else int8_product(features, weight, scales)
        return (logits + mask).log_softmax(-1)


def _replaced(module: nn.Module, int8: bool) -> nn.Module:
    """Copy a module with its leaves replaced. The copy shares the weights, and no module has two places in it.

    torch would trace a shared module through a new proxy at each use, which hides its type and identity.
    """
    if isinstance(module, Kernel):
        return _OnnxKernel(module.heads, module.head_dim, 0.0, module.scale)
    if int8 and isinstance(module, nn.Linear):
        return _Int8Linear(module)
    new = copy.copy(module)
    new._modules = {
        name: None if child is None else _replaced(child, int8) for name, child in module._modules.items()
    }
    if int8 and isinstance(module, Embedding) and isinstance(module.table, nn.Embedding):
        new.table = _Int8Table(module.table)
    if int8 and type(module) is FeedForward and isinstance(module.activation, nn.ReLU):
        new.activation, new.fc2 = nn.Identity(), _Int8Linear(module.fc2, relu=True)
    return new


def for_tracing(model: Any, precision: str) -> Any:
    """Return a copy of the model for tracing in this precision. It shares the weights."""
    copied = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    traced: Any = _replaced(copied, precision == "int8")
    if precision == "int8-output":
        traced.decoder.output_projection = _Int8Linear(model.decoder.output_projection)
    return traced.eval()
