"""The encoder and decoder of `nn` behind fairseq's interfaces."""

from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqEncoder, FairseqIncrementalDecoder
from torch import Tensor, nn

from fairseq_ext.nn import Cache, Embedding, Stack
from fairseq_ext.nn.models import Decoder, Encoder, Memory
from fairseq_ext.nn.packing import Packed
from fairseq_ext.nn.stack import with_zero_gradients

# "encoder_out": one [S, B, d], or one for each layer that attends; "encoder_padding_mask": [B, S] or nothing
EncoderOut = dict[str, list[Tensor]]


class DeepEncoder(Encoder, FairseqEncoder):
    def __init__(self, dictionary: Dictionary, embed: Embedding, stack: Stack) -> None:
        super().__init__(embed, stack)
        self.dictionary = dictionary

    def forward(  # type: ignore[override]
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        cutoff: Tensor | None = None,
        src_padded: bool | None = None,
        packed: Packed | None = None,
        **_: Any,
    ) -> EncoderOut:
        states, padding = self.encode(src_tokens, cutoff, src_padded, packed)
        return {
            "encoder_out": [state.transpose(0, 1) for state in states],
            "encoder_padding_mask": [] if padding is None else [padding],
        }

    def reorder_encoder_out(self, encoder_out: EncoderOut, new_order: Tensor) -> EncoderOut:
        return {
            "encoder_out": [
                memory.transpose(0, 1).index_select(0, new_order).transpose(0, 1)
                for memory in encoder_out["encoder_out"]
            ],
            "encoder_padding_mask": [
                mask.index_select(0, new_order) for mask in encoder_out["encoder_padding_mask"]
            ],
        }


class DeepDecoder(Decoder, FairseqIncrementalDecoder):
    init_incremental_state: Any  # these three are fairseq's, which has no types
    get_incremental_state: Any
    set_incremental_state: Any

    def __init__(
        self,
        dictionary: Dictionary,
        embed: Embedding,
        stack: Stack,
        output_projection: Any,
        adaptive_softmax: nn.Module | None,
    ) -> None:
        super().__init__(embed, stack, output_projection, adaptive_softmax)
        self.dictionary, self.onnx_trace = dictionary, False
        self.init_incremental_state()
        self.need_alignment = False

    def features(
        self,
        tokens: Tensor,
        encoder_out: EncoderOut | None,
        cache: Cache | None = None,
        alignments: list[Tensor] | None = None,
        cutoff: Tensor | None = None,
        packed: Packed | None = None,
    ) -> Tensor:
        """[B, T] -> [B, T, table width]. With a cache that has advanced, T counts hypotheses."""
        memory = None
        if encoder_out:
            states = [state.transpose(0, 1) for state in encoder_out["encoder_out"]]
            memory = Memory(states, next(iter(encoder_out["encoder_padding_mask"]), None))
        return self.decode(tokens, memory, cache, alignments, cutoff, packed)

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: EncoderOut | None = None,
        incremental_state: dict[str, Any] | None = None,
        cutoff: Tensor | None = None,
        packed: Packed | None = None,
        **_: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        cache = None
        if incremental_state is not None:
            prev_output_tokens = prev_output_tokens[:, -1:]
            cache = self.get_incremental_state(incremental_state, "cache") or Cache()
            self.set_incremental_state(incremental_state, "cache", cache)
            cache.advance(prev_output_tokens, self.dtype)
        alignments: list[Tensor] | None = [] if self.need_alignment else None
        x = self.features(prev_output_tokens, encoder_out, cache, alignments, cutoff, packed)
        return x, {"attn": [alignments[-1].float()] if alignments else None}

    def output_layer(self, features: Tensor, **_: Any) -> Tensor:
        return features if self.output_projection is None else self.output_projection(features)

    def forward(  # type: ignore[override]
        self,
        prev_output_tokens: Tensor,
        encoder_out: EncoderOut | None = None,
        incremental_state: dict[str, Any] | None = None,
        features_only: bool = False,
        cutoff: Tensor | None = None,
        packed: Packed | None = None,
        **_: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        x, extra = self.extract_features(prev_output_tokens, encoder_out, incremental_state, cutoff, packed)
        if self.training and self.adaptive_softmax is not None:  # a batch may not reach its rare bands
            x = with_zero_gradients(x, self.adaptive_softmax.parameters())
        elif self.training and features_only and torch.distributed.is_initialized():
            x = with_zero_gradients(x, self.output_projection.parameters())  # DDP would take them for unused
        return x if features_only else self.output_layer(x), extra

    def reorder_incremental_state_scripting(
        self, incremental_state: dict[str, Any], new_order: Tensor
    ) -> None:
        self.reorder_incremental_state(incremental_state, new_order)

    def reorder_incremental_state(self, incremental_state: dict[str, Any], new_order: Tensor) -> None:
        if cache := self.get_incremental_state(incremental_state, "cache"):
            cache.select(new_order)

    def make_generation_fast_(self, need_attn: object = False, **_: Any) -> None:
        self.need_alignment = bool(need_attn)
