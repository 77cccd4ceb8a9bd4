"""The encoder-decoder and the language model: embeddings and stacks put together."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.packing import Packed
from fairseq_ext.nn.stack import Stack
from fairseq_ext.nn.sublayers import supernet
from fairseq_ext.nn.vocabulary.embedding import Embedding
from fairseq_ext.utils.defaults import PAD

TWO_STACKS, ENCODER_ONLY, DECODER_ONLY = ("encoder", "decoder"), ("encoder",), ("decoder",)


class Memory(NamedTuple):
    """The encoder's output."""

    states: list[Tensor]  # one [B, S, d]; under transparent attention, one for each decoder layer with an x
    padding: Tensor | None  # [B, S], True at pads


class Encoder(nn.Module):
    def __init__(self, embed: Embedding, stack: Stack) -> None:
        nn.Module.__init__(self)  # In the plug-in's subclass, super() is fairseq's encoder.
        self.embed = embed
        self.stack = stack

    def encode(
        self,
        tokens: Tensor,
        cutoff: Tensor | None = None,
        padded: bool | None = None,
        packed: Packed | None = None,
    ) -> Memory:
        """Encode [B, S], padded on either side. Saying whether it is `padded` saves a wait for the GPU."""
        pads = tokens == PAD
        padding = (
            pads if (pads.any() if padded is None else padded) else None
        )  # Attention is faster unmasked.
        x = self.stack(
            self.embed(tokens, None, cutoff, packed.source if packed else None), padding, packed=packed
        )
        return Memory(list(x.unbind()) if x.dim() == 4 else [x], padding)

    def forward(self, tokens: Tensor) -> Any:
        return self.encode(tokens)

    def max_positions(self) -> int:
        return self.embed.config.max_positions


class Decoder(nn.Module):
    """An embedding, a causal stack, and either an `output_projection` or an adaptive softmax."""

    def __init__(self, embed: Embedding, stack: Stack, output_projection: Any, adaptive_softmax: Any) -> None:
        nn.Module.__init__(self)
        width, table_width = stack.config.embed_dim, embed.table.embedding_dim
        self.embed = embed
        self.stack = stack
        self.narrow = nn.Identity() if width == table_width else Linear(width, table_width, bias=False)
        self.output_projection = output_projection
        self.adaptive_softmax = adaptive_softmax

    def decode(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        cache: Cache | None = None,
        alignments: list[Tensor] | None = None,
        cutoff: Tensor | None = None,
        packed: Packed | None = None,
    ) -> Tensor:
        """[B, T], padded on the right -> features [B, T, table width]. With a cache, T counts hypotheses."""
        states, padding = memory or ((), None)
        x = self.embed(
            tokens, None if cache is None else cache.position, cutoff, packed.target if packed else None
        )
        x = self.stack(
            x, memory=states, memory_padding=padding, cache=cache, alignments=alignments, packed=packed
        )
        scale = self.embed.config.output_scale
        return self.narrow(x if scale == 1 else x * scale)

    def logits(self, features: Tensor) -> Tensor:
        """[B, T, table width] -> [B, T, V]. An adaptive softmax gives log-probabilities."""
        if self.adaptive_softmax is None:
            return self.output_projection(features)
        return self.adaptive_softmax.get_log_prob(features)

    def forward(self, tokens: Tensor, memory: Any = None) -> Any:
        return self.logits(self.decode(tokens, memory))

    @property
    def dtype(self) -> torch.dtype:
        return self.embed.sinusoids.dtype

    def max_positions(self) -> int:
        return self.embed.config.max_positions


class Model(nn.Module):
    """The base class of the translation model, the language model and the masked LM."""

    sides: tuple[str, ...]  # the attributes that hold a `stack`
    args: Any  # the resolved flags, if it was built from flags

    def stacks(self) -> dict[str, Stack]:
        return {side: getattr(self, side).stack for side in self.sides}

    def seed_update(self, seed: int, update: int) -> None:
        """Fix this update's LayerDrop draw and supernet path, so that all its ranks and batches share them."""
        for index, stack in enumerate(self.stacks().values()):
            stack.layerdrop_seed = hash((seed, update, index))
            if supernet.OPEN in "".join(stack.config.layers):
                supernet.draw_path(stack, stack.layerdrop_seed)


class EncoderDecoder(Model):
    sides = TWO_STACKS

    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Source [B, S] and the target shifted right [B, T] -> logits [B, T, V]"""
        return self.decoder(previous, self.encoder(source))


class LanguageModel(Model):
    sides = DECODER_ONLY

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens: Tensor) -> Tensor:
        """[B, T] -> logits of the next token, [B, T, V]"""
        return self.decoder(tokens)
