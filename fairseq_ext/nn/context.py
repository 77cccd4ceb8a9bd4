"""The context of a sublayer: the masks, the encoder's output and the cache."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.packing import Packing


@dataclass
class Context:
    padding: Tensor | None = None  # [B, T], True at pads
    bias: Tensor | None = None  # [B, 1, 1 or T, keys], added to self-attention scores
    position_bias: Tensor | None = None  # [B or 1, heads, T or 1, keys], bucketed logits with all masks added
    memory: Tensor | None = None  # [B, S, memory_dim], the encoder's output
    memory_bias: Tensor | None = None  # [B, 1, 1, S]
    cache: Cache | None = None  # set when decoding step by step; T then counts hypotheses
    alignments: list[Tensor] | None = None  # if a list, cross-attention appends its [B, T, S] weights
    packing: Packing | None = None  # If set, x is [1, N, d], and the biases are those of the packing's rows.
    memory_packing: Packing | None = None
    first_values: dict[str, tuple[nn.Module, Tensor]] = field(default_factory=dict)  # of the first s and d


def padding_bias(padding: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """[B, S], True at pads -> [B, 1, 1, S], minus infinity at pads."""
    if padding is None:
        return None
    return torch.zeros_like(padding, dtype=dtype).masked_fill_(padding, -math.inf)[:, None, None]
