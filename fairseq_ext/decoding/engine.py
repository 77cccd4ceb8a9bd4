"""Beam search over one model or an ensemble, in torch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.decoding.beam import Hypothesis, SearchConfig, beam_search
from fairseq_ext.decoding.graphs import GraphedSteps
from fairseq_ext.decoding.steps import CachedSteps
from fairseq_ext.nn import Cache
from fairseq_ext.nn.models import Memory
from fairseq_ext.utils.allocator import reuse_freed_memory
from fairseq_ext.utils.errors import UserError


class TorchEngine:
    """Each of `models` has an `encoder` and a `decoder` of `nn`."""

    def __init__(self, models: Sequence[Any], temperature: float = 1.0, cuda_graphs: bool = False) -> None:
        reuse_freed_memory()
        self.models, self.temperature, self.cuda_graphs = list(models), temperature, cuda_graphs

    def _log_probs(self, memories: list[Memory], tokens: Tensor, cache: Cache) -> Tensor:
        """[B, W] -> [B, W, V]. The models of an ensemble share one cache."""
        each = []
        for model, memory in zip(self.models, memories, strict=True):
            logits = model.decoder.logits(model.decoder.decode(tokens, memory, cache)).float()
            if self.temperature != 1:
                logits /= self.temperature
            each.append(torch.log_softmax(logits, -1, out=logits))
        return each[0] if len(each) == 1 else torch.stack(each).logsumexp(0) - math.log(len(each))

    @torch.inference_mode()
    def search(self, source: Tensor, config: SearchConfig) -> list[list[Hypothesis]]:
        """For each row of `source` [B, S], its hypotheses, best first."""
        if self.cuda_graphs and not source.is_cuda:
            raise UserError("--cuda-graphs needs a GPU; drop it")
        step = functools.partial(self._log_probs, [model.encoder.encode(source) for model in self.models])
        dtype = self.models[0].decoder.dtype
        steps = GraphedSteps(step, dtype, config) if self.cuda_graphs else CachedSteps(step, dtype)
        return beam_search(steps, len(source), config, source.device)
