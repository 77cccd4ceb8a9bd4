"""The searches' `Decoder` in torch, on the model's device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fairseq_ext.decoding.search import Rules, group_size
from fairseq_ext.nn import Cache
from fairseq_ext.utils.defaults import UNK


def best_candidates(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the top `count` of log_probs [B, W, V] + scores [B, W]: their totals, and indices into W * V.

    A maximum is much cheaper than a sort, and the best entries lie in the groups with the best maxima.
    """
    batch, _, vocabulary = log_probs.shape
    size = group_size(vocabulary, count)
    groups = vocabulary // size  # Group j holds the words j, j + groups, j + 2 groups and so on.
    maxima = log_probs.unflatten(2, (size, groups)).amax(2).add_(scores[..., None])
    chosen = maxima.flatten(1).topk(count, sorted=False).indices  # [B, count]
    beams = chosen // groups
    first = chosen + beams * (vocabulary - groups)
    members = (first[..., None] + torch.arange(0, vocabulary, groups, device=scores.device)).flatten(1)
    totals = (
        log_probs.flatten(1).gather(1, members).view(batch, count, size) + scores.gather(1, beams)[..., None]
    )
    best = totals.flatten(1).topk(count)
    return best.values, members.gather(1, best.indices)


class TorchDecoder(ABC):
    log_probs: Tensor  # [B, W, V]

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Feed tokens [B, W], and return float32 log-probabilities [B, W, V] that the caller may overwrite."""

    @abstractmethod
    def reorder(self, sentences: Tensor | None, parents: Tensor) -> None:
        """Do `regroup` on the device."""

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    @torch.inference_mode()
    def step(self, rules: Rules) -> None:
        self.log_probs = self.advance(self._tensor(rules.paths[:, :, -1]))
        rules.apply(self.log_probs)

    def best(self, sums: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        log_probs = self.log_probs
        if (lacking := count - log_probs.size(2)) > 0:  # a wide beam over a tiny vocabulary
            log_probs = torch.nn.functional.pad(log_probs, (0, lacking), value=-math.inf)
        best = best_candidates(log_probs, self._tensor(sums), count)
        totals, indices = (part.cpu().numpy() for part in best)
        parents, tokens = np.divmod(indices, log_probs.size(2))
        if lacking > 0:
            tokens[~np.isfinite(totals)] = UNK
        return totals, parents, tokens

    def top(self, count: int, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        log_probs = self.log_probs if rows is None else self.log_probs[self._tensor(rows)]
        values, tokens = log_probs.topk(min(count, log_probs.size(2)))
        return values.cpu().numpy(), tokens.cpu().numpy()

    def at(self, tokens: np.ndarray) -> np.ndarray:
        return self.log_probs.gather(2, self._tensor(tokens)).cpu().numpy()

    def draw(self, uniform: np.ndarray) -> np.ndarray:
        mass = (self.log_probs - self.log_probs.amax(2, keepdim=True)).exp_().cumsum_(2)
        return (mass < self._tensor(uniform) * mass[..., -1:]).sum(2, keepdim=True).cpu().numpy()

    @torch.inference_mode()
    def regroup(self, sentences: np.ndarray | None, parents: np.ndarray) -> None:
        self.reorder(None if sentences is None else self._tensor(sentences), self._tensor(parents))


class CachedDecoder(TorchDecoder):
    """The decoder for our models, whose hypotheses share a `Cache`."""

    def __init__(
        self, model: Callable[[Tensor, Cache], Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(device)
        self.model, self.dtype, self.cache = model, dtype, Cache()

    def advance(self, tokens: Tensor) -> Tensor:
        self.cache.advance(tokens, self.dtype)
        return self.model(tokens, self.cache)

    def reorder(self, sentences: Tensor | None, parents: Tensor) -> None:
        if sentences is not None:
            self.cache.select(sentences)
        self.cache.follow(parents)
