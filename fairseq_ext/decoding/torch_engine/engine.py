"""One model or an ensemble, in torch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.decoding.search import Decoder, Hypothesis, Pace, SearchConfig
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.decoding.torch_engine.decoder import CachedDecoder
from fairseq_ext.decoding.torch_engine.int8 import Int8Linear
from fairseq_ext.nn import Cache
from fairseq_ext.nn.models import Memory
from fairseq_ext.utils.allocator import reuse_freed_memory
from fairseq_ext.utils.defaults import EOS, PAD, Decoding

Head = Callable[[Tensor], Tensor]


def mean_probability(each: Sequence[Tensor]) -> Tensor:
    """Average the probabilities of an ensemble. The inputs and the result are logarithms."""
    return each[0] if len(each) == 1 else torch.stack(list(each)).logsumexp(0) - math.log(len(each))


def _head(decoder: Any, columns: Tensor | None) -> Head:
    """Return the function from features to the logits of the words in `columns` (None: all)."""
    if columns is None:
        return decoder.logits
    projection = decoder.output_projection
    if isinstance(projection, Int8Linear):
        return projection.of_rows(columns)
    if isinstance(projection, torch.nn.Linear):
        bias = None if projection.bias is None else projection.bias[columns]
        return functools.partial(torch.nn.functional.linear, weight=projection.weight[columns], bias=bias)
    return lambda features: decoder.logits(features).index_select(2, columns)


class TorchEngine:
    """The searches' `Engine` for models that have an `encoder` and a `decoder` of `nn`."""

    def __init__(self, models: Sequence[Any], device: torch.device) -> None:
        reuse_freed_memory()
        self.shortlist: Shortlist | None = None
        self.length_ratio = Decoding.max_len_a
        self.models, self.device = list(models), device
        self.max_positions = (
            min(model.encoder.max_positions() for model in self.models),
            min(model.decoder.max_positions() for model in self.models),
        )

    def expect(self, tokens: int) -> Pace:
        return Pace()

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return None

    def log_probs(
        self,
        heads: Sequence[Head],
        memories: list[Memory],
        mask: Tensor | None,
        temperature: float,
        tokens: Tensor,
        cache: Cache,
    ) -> Tensor:
        """Map tokens [B, W] to log-probabilities [B, W, V]. The models of an ensemble share one cache."""
        each = []
        for model, head, memory in zip(self.models, heads, memories, strict=True):
            logits = head(model.decoder.decode(tokens, memory, cache)).float()
            if mask is not None:
                logits += cache.constant(model, mask.clone)  # The cache drops finished sentences.
            if temperature != 1:
                logits /= temperature
            each.append(torch.log_softmax(logits, -1, out=logits))
        return mean_probability(each)

    @torch.inference_mode()
    def decoder(self, source: np.ndarray | Tensor, config: SearchConfig) -> Decoder:
        source = torch.as_tensor(source, device=self.device)
        memories = [model.encoder.encode(source) for model in self.models]
        columns = mask = None
        if config.allowed:
            columns, mask = (torch.from_numpy(each).to(self.device) for each in config.allowed)
        heads = [_head(model.decoder, columns) for model in self.models]
        step = functools.partial(self.log_probs, heads, memories, mask, config.temperature)
        return CachedDecoder(step, self.models[0].decoder.dtype, self.device)

    def forced(self, model: Any, source: Tensor, previous: Tensor) -> Tensor:
        """Return the log-probabilities [B, T, V] after each token of `previous` [B, T]."""
        features = model.decoder.decode(previous, model.encoder.encode(source))
        return model.decoder.logits(features).float().log_softmax(-1)

    def forced_attention(self, model: Any, source: Tensor, previous: Tensor) -> Tensor:
        """Return the last cross-attention's weights [B, T, S] at each token of `previous` [B, T]."""
        layers: list[Tensor] = []
        model.decoder.decode(previous, model.encoder.encode(source), alignments=layers)
        return layers[-1]

    def _forced_inputs(self, source: np.ndarray, target: np.ndarray) -> tuple[Tensor, Tensor]:
        previous = np.where(target == PAD, PAD, np.insert(target[:, :-1], 0, EOS, axis=1))
        return torch.as_tensor(source, device=self.device), torch.as_tensor(previous, device=self.device)

    @torch.inference_mode()
    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        inputs, wanted = self._forced_inputs(source, target), torch.as_tensor(target, device=self.device)
        each = [self.forced(model, *inputs).gather(2, wanted[..., None]) for model in self.models]
        return mean_probability(each)[..., 0].cpu().numpy()

    @torch.inference_mode()
    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        inputs = self._forced_inputs(source, target)
        each = [self.forced_attention(model, *inputs).float() for model in self.models]
        return torch.stack(each).mean(0).cpu().numpy()
