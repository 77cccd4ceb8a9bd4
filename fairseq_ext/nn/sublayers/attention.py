"""Self- and cross-attention, each with one product for all of its projections."""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.ops.norms import QkNorm
from fairseq_ext.nn.ops.products import onednn_takes_all
from fairseq_ext.nn.ops.softmax import LANES, softmax
from fairseq_ext.nn.positions import Positions
from fairseq_ext.nn.sublayers.branch import Branch
from fairseq_ext.nn.sublayers.delight import DExTra

SHORT_QUERY = 48 if LANES == 8 else 16
# cuDNN's kernel is left out. It plans anew for each shape, and every batch and decoding step has another.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _causal_bias(length: int, like: Tensor) -> Tensor:
    return like.new_full((length, length), -math.inf).triu_(1)


def attention_weights(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Return the softmax weights [B, heads, T, S] of queries [B, heads, T, c] on keys [B, heads, S, c]."""
    if causal:
        bias = _causal_bias(q.size(2), q)
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], -1)
    return softmax(scores * scale if bias is None else torch.add(bias, scores, alpha=scale))


def _short(q: Tensor) -> int:
    """Return the most queries for which two batched products beat torch's fused CPU kernel."""
    return 1024 if q.dtype == torch.bfloat16 else 128 if onednn_takes_all() else SHORT_QUERY


def _weighted(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dropout: Dropout, scale: float
) -> Tensor:
    """Attend from q [B, heads, T, c] to k and v [B, heads, S, c]: [B, heads, T, c]. `causal` excludes a bias."""
    # torch's fused CPU kernel has no dropout.
    if dropout.uses_fast_mask(q) or (
        q.is_cpu and not torch.compiler.is_compiling() and q.size(2) <= _short(q)
    ):
        weights = dropout(attention_weights(q, k, bias, causal, scale))
        return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).view(q.shape)
    with contextlib.nullcontext() if q.is_cpu else sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout.rate, is_causal=causal, scale=scale)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dropout: Dropout, scale: float
) -> Tensor:
    """Attend as `_weighted` does, and put the heads side by side: [B, T, heads * c]."""
    return _weighted(q, k, v, bias, causal, dropout, scale).transpose(1, 2).flatten(2)


class Kernel(nn.Module):
    """The part of attention that depends on the engine: splitting heads, caching keys, and the products.

    Its inputs and outputs have the heads side by side, d = heads * c. Export puts ONNX's operators in its place.
    """

    def __init__(self, heads: int, head_dim: int, dropout: float, scale: float | None = None) -> None:
        super().__init__()
        self.heads, self.head_dim, self.dropout = heads, head_dim, Dropout(dropout)
        self.scale = scale or head_dim**-0.5

    def by_head(self, x: Tensor) -> Tensor:
        """[B, T, d] -> [B, heads, T, c]"""
        return x.unflatten(2, (self.heads, self.head_dim)).transpose(1, 2)

    def unpack(self, x: Tensor) -> Tensor:
        """[B, T, n * d] -> [B, T, n, heads, c]"""
        return x.unflatten(2, (-1, self.heads, self.head_dim))

    def rotated(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> Sequence[Tensor]:
        """Rotate the queries and keys in [B, T, 3 d]. The result is in the form that suits `to_self`."""
        qk, v = self.unpack(qkv).split((2, 1), dim=2)
        qk = positions.rotate(qk, cache)
        if cache is not None:  # The cache takes keys and values in one copy.
            return [torch.cat([qk, v], dim=2).flatten(2)]
        return [part.flatten(2) for part in (*qk.unbind(2), v)]

    def to_self(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, cache: Cache | None
    ) -> Tensor:
        """Attend with queries, keys and values that are three tensors [B, T, d], or one [B, T, 3 d]."""
        if cache is not None:
            packed = self.unpack(qkv[0] if len(qkv) == 1 else torch.cat(list(qkv), dim=2)).transpose(1, 3)
            q, (k, v) = packed[:, :, 0], cache.extend(self, packed[:, :, 1:]).unbind(2)
        elif len(qkv) == 1:
            q, k, v = (part.transpose(1, 2) for part in self.unpack(qkv[0]).unbind(2))
        else:
            q, k, v = map(self.by_head, qkv)
        return attend(q, k, v, bias, causal, self.dropout, self.scale)

    def to_memory(self, q: Tensor, project: Callable[[], Tensor], context: Context) -> Tensor:
        """Attend from q [B, T, d] to the keys and values [B, S, 2 d] that `project` computes."""
        if context.packing and context.memory_packing:
            (q,), (k, v) = (
                context.packing.to_rows(self.unpack(q)),
                context.memory_packing.to_rows(self.unpack(project())),
            )
            return context.packing.to_tokens(
                _weighted(q, k, v, context.memory_bias, False, self.dropout, self.scale)
            )
        q = self.by_head(q)
        if context.cache is None:
            k, v = (part.transpose(1, 2) for part in self.unpack(project()).unbind(2))
        else:
            k, v = context.cache.constant(self, lambda: self.unpack(project()).transpose(1, 3)).unbind(2)
        if context.alignments is not None:
            context.alignments.append(attention_weights(q, k, context.memory_bias, False, self.scale).mean(1))
        return attend(q, k, v, context.memory_bias, False, self.dropout, self.scale)


class SelfAttention(Branch):
    """Multi-head self-attention. With a `unit` that narrows the input first, it is DeLighT's."""

    def __init__(
        self,
        dim: int,
        heads: int,
        dropout: float = 0.0,
        *,
        causal: bool = False,
        unit: DExTra | None = None,
        positions: type[Positions] = Positions,
        qk_norm: QkNorm | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        value_residual: bool = False,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        inputs = dim if unit is None else unit.outputs
        self.inner_dim = heads * head_dim if head_dim else inputs
        self.unit = unit
        self.qkv = Linear(inputs, 3 * self.inner_dim, bias=bias, parts=("q", "k", "v"))
        self.positions = positions(self.inner_dim // heads)
        self.kernel = Kernel(heads, self.inner_dim // heads, dropout, scale)
        self.out = Linear(self.inner_dim, dim, bias=bias)
        self.qk_norm = qk_norm
        self.value_mix = nn.Parameter(torch.full((2,), 0.5)) if value_residual else None
        self.changes_qk = qk_norm is not None or positions.rotate is not Positions.rotate
        self.adds_logits = positions.logits is not Positions.logits

    def _mixed(self, v: Tensor, context: Context) -> Tensor:
        """Apply the value residual, a V + b V_1 (Zhou et al. 2024). V_1 is from the first sublayer that runs.

        That one mixes with itself, which starts as no change. So all layers are alike, and can be moved or skipped.
        """
        if self.value_mix is None:
            return v
        kind = "s" if self.unit is None else "d"  # Their values have different widths.
        owner, first = context.first_values.get(kind, (self, v))
        if owner is self:
            context.first_values[kind] = self, v
            return v * self.value_mix.sum()
        return torch.addcmul(self.value_mix[0] * v, self.value_mix[1], first)

    def _project(self, x: Tensor, context: Context) -> Sequence[Tensor]:
        """Return the queries, keys and values. They stay one tensor if nothing needs them apart."""
        qkv = self.qkv(x if self.unit is None else self.unit(x))  # [B, T, 3 d]
        if context.packing:  # The three are [R, heads, L, c].
            turns = self.positions.turns(context.packing.length, self.kernel.head_dim)
            q, k, v = context.packing.to_rows(self.kernel.unpack(qkv), turns)
            if self.qk_norm is not None:  # It commutes with the rotation.
                q, k = self.qk_norm.scale(self.qk_norm(q)), self.qk_norm(k)
            return q, k, self._mixed(v, context)
        if self.value_mix is not None:
            q, k, v = qkv.chunk(3, dim=2)
            qkv = torch.cat([q, k, self._mixed(v, context)], dim=2)
        if not self.changes_qk:
            return qkv.chunk(3, dim=2) if self.adds_logits else [qkv]
        if self.qk_norm is None:
            return self.kernel.rotated(qkv, self.positions, context.cache)
        qk, v = self.kernel.unpack(qkv).split((2, 1), dim=2)
        q, k = self.positions.rotate(self.qk_norm(qk), context.cache).unbind(2)
        return [part.flatten(2) for part in (self.qk_norm.scale(q), k, v)]

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        context = context or Context()
        cache, bias, packing = context.cache, context.bias, context.packing
        causal = self.causal and cache is None and not packing
        if context.position_bias is not None:  # DeLighT's one head takes the first head's logits.
            bias, causal = context.position_bias[:, : self.heads], False
        qkv = self._project(x, context)
        if self.adds_logits:
            q = qkv[0] if packing else self.kernel.by_head(qkv[0][..., : self.inner_dim])
            if (logits := self.positions.logits(q, cache)) is not None:
                mask = _causal_bias(x.size(1), logits) if causal else bias
                bias, causal = logits if mask is None else logits + mask, False
        if not packing:
            return self.out(self.kernel.to_self(qkv, bias, causal, cache))
        q, k, v = qkv
        return self.out(
            packing.to_tokens(_weighted(q, k, v, bias, False, self.kernel.dropout, self.kernel.scale))
        )

    def value_weights(self) -> list[Tensor]:
        return [self.qkv.part("v"), self.out.weight]


class CrossAttention(Branch):
    """Attention to `context.memory`. The `light` form is DeLighT's: one head of half the width."""

    def __init__(
        self,
        dim: int,
        memory_dim: int,
        heads: int,
        dropout: float = 0.0,
        *,
        light: bool = False,
        qk_norm: QkNorm | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.heads = 1 if light else heads
        self.qk_norm = qk_norm
        self.inner_dim = dim // 2 if light else heads * head_dim if head_dim else dim
        # The usual form is initialised as if q, k and v were one matrix.
        self.q = Linear(dim, self.inner_dim, bias=bias, gain=1.0 if light else math.sqrt(1 / 2))
        self.kv = Linear(
            memory_dim,
            2 * self.inner_dim,
            bias=bias,
            gain=1.0 if light else math.sqrt(3 / 4),
            parts=("k", "v"),
        )
        self.kernel = Kernel(self.heads, self.inner_dim // self.heads, dropout, scale)
        self.out = Linear(self.inner_dim, dim, bias=bias)

    def _project(self, memory: Tensor | None) -> Tensor:
        """Return the keys and values [B, S, 2 d] of a memory [B, S, memory_dim]."""
        if memory is None:
            raise ValueError("cross-attention needs the encoder's output as its memory")
        if self.qk_norm is None:
            return self.kv(memory)
        k, v = self.kernel.unpack(self.kv(memory)).unbind(2)
        return torch.stack([self.qk_norm(k), v], dim=2).flatten(2)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        context, q = context or Context(), self.q(x)
        if self.qk_norm is not None:
            q = self.qk_norm.scale(self.qk_norm(self.kernel.unpack(q))).flatten(2)
        return self.out(self.kernel.to_memory(q, lambda: self._project(context.memory), context))

    def value_weights(self) -> list[Tensor]:
        return [self.kv.part("v"), self.out.weight]
