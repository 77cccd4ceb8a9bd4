"""A model of `nn` as three functions of tensors, which torch can trace: encoding, one decoding step, and the output.

They call the model's modules with a `GraphCache`, since a graph must take its state as inputs and return it.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from fairseq_ext.decoding.graphs.recorder import operator
from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.models import EncoderDecoder, Memory


class GraphCache(Cache):
    """A cache whose state is lists of tensors, in the order of their use. Missing ones start as in a first step."""

    def __init__(self, constants: Sequence[Tensor] = (), pasts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.given_constants, self.given_pasts = list(constants), list(pasts)
        self.constants: dict[Hashable, Tensor] = {}
        self.pasts: list[Tensor] = []
        self.presents: list[Tensor] = []
        self._distances: Tensor | None = None

    def past(self, first: Callable[[], Tensor]) -> Tensor:
        """Return the next piece of state, [B, ...]. The caller appends its successor to `presents`."""
        self.pasts.append(self.given_pasts.pop(0) if self.given_pasts else first())
        return self.pasts[-1]

    def _of_parents(self, past: Tensor) -> Tensor:
        """[B, W before, ...] -> [B, W, ...]"""
        shape = (*self.parents.shape, *past.shape[2:])
        return operator("GatherND", [past, self.parents[..., None]], shape, batch_dims=1)

    def begin(self, parents: Tensor, position: Tensor) -> None:
        """Begin a step, as `follow` and `advance` do together."""
        self.parents, self.position, (batch, width) = parents, position, parents.shape
        beams = torch.arange(width)
        new = torch.where(beams[:, None] == beams, 0.0, -math.inf).expand(batch, -1, -1)
        earlier = self._of_parents(self.past(lambda: torch.zeros(batch, 1, 0)))
        self.presents.append(torch.cat([earlier, new], dim=2))
        self.bias = self.presents[-1][:, None]

    def distances(self, device: torch.device) -> Tensor:
        if self._distances is None:
            batch, width = self.parents.shape
            earlier = self.past(lambda: torch.zeros(batch, 0)) - 1
            self.presents.append(torch.cat([earlier, torch.zeros(batch, width)], dim=1))
            self._distances = self.presents[-1][0].long()
        return self._distances

    def extend(self, owner: nn.Module, new: Tensor) -> Tensor:
        self.presents.append(torch.cat([self.past(lambda: new[:, :, :, :0]), new], dim=3))
        return self.presents[-1]

    def constant(self, owner: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if owner not in self.constants:
            self.constants[owner] = self.given_constants.pop(0) if self.given_constants else compute()
        return self.constants[owner]

    def previous(self, new: Tensor) -> Tensor:
        """Keep `new` [B, W, d] for the next step. Return that of each hypothesis's parent, or zeros at first."""
        past = self.past(lambda: new.new_zeros(new.size(0), 1, new.size(2)))
        self.presents.append(new)
        return self._of_parents(past)

    def window(self, owner: nn.Module, new: Tensor, size: int) -> Tensor:
        past = self._of_parents(self.past(lambda: new.new_zeros(new.size(0), 1, size, new.size(2))))
        self.presents.append(torch.cat([past[:, :, 1:], new[:, :, None]], dim=2))
        return self.presents[-1]


def first_step(model: EncoderDecoder, source: Tensor) -> tuple[Memory, GraphCache]:
    """Encode and run one step, whose cache then holds the batch's constants and the initial state."""
    memory, cache = model.encoder.encode(source, padded=True), GraphCache()
    zeros = torch.zeros_like(source[:, :1])
    cache.begin(zeros, torch.zeros(1, dtype=torch.long))
    model.decoder.decode(zeros, memory, cache)
    return memory, cache


def encoded(memory: Memory, cache: GraphCache) -> list[Tensor]:
    assert memory.padding is not None
    return [memory.padding, *memory.states, *cache.constants.values()]


class Encoding(nn.Module):
    """The encoder graph: source [B, S] -> the padding, the encoder's states, and the constants of the steps."""

    def __init__(self, model: EncoderDecoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Tensor) -> list[Tensor]:
        return encoded(*first_step(self.model, source))


class Step(nn.Module):
    """The decoder graph: tokens and parents [B, W] -> features [B, W, d], the next pasts, the last attention."""

    def __init__(self, model: EncoderDecoder, states: int) -> None:
        super().__init__()
        self.decoder, self.states = model.decoder, states

    def forward(
        self, tokens: Tensor, parents: Tensor, position: Tensor, encoded: list[Tensor], pasts: list[Tensor]
    ) -> list[Tensor]:
        cache = GraphCache(encoded[1 + self.states :], pasts)
        cache.begin(parents, position)
        memory = Memory(encoded[1 : 1 + self.states], encoded[0])
        weights: list[Tensor] = []
        return [self.decoder.decode(tokens, memory, cache, weights), *cache.presents, *weights[-1:]]


class Output(nn.Module):
    """The output graph: features [B, W, d] -> log-probabilities [B, W, V]."""

    def __init__(self, model: EncoderDecoder) -> None:
        super().__init__()
        self.decoder = model.decoder

    def forward(self, features: Tensor) -> list[Tensor]:
        return [self.decoder.logits(features).log_softmax(-1)]
