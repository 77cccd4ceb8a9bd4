"""The layer aggregations that the DLCL paper compares itself with."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections.base import Connection, Reader
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.ops.norms import build_norm
from fairseq_ext.utils.errors import UserError


class DenseResidual(Connection):
    """Dense connections: x_{l+1} = y_0 + ... + y_l (Britz et al. 2017)."""

    MAX_PRE_NORM_DEPTH = 48  # Each pre-norm layer doubles the sum, and a norm squares it.

    def __init__(self, config: StackConfig) -> None:
        super().__init__(config)
        if config.normalize_before and self.depth > self.MAX_PRE_NORM_DEPTH:
            raise UserError(
                f"dense with pre-norm doubles its sum at every layer and overflows beyond "
                f"{self.MAX_PRE_NORM_DEPTH} layers; use dlcl, or --no-{config.side}-normalize-before"
            )

    def begin(self) -> Reader:
        total: Tensor | None = None

        def read(y: Tensor) -> Tensor:
            nonlocal total
            total = y if total is None else total + y
            return total

        return read

    def mixing_weights(self) -> Tensor:
        return torch.ones(self.depth + 1, self.depth + 1).tril()[..., None]


class _MixedAtTop(Connection, ABC):
    """A residual stack whose output alone mixes all layers."""

    @abstractmethod
    def mix(self, states: Tensor) -> Tensor:
        """[L + 1, B, T, d] -> the stack's output"""

    def begin(self) -> Reader:
        states: list[Tensor] = []

        def read(y: Tensor) -> Tensor:
            states.append(y)
            return y if len(states) <= self.depth else self.mix(torch.stack(states))

        return read


class LayerFusion(_MixedAtTop):
    """The output is a learned sum of all layers, normalised (Wang et al. 2018)."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.full((self.depth + 1,), 1 / (self.depth + 1)))
        self.norm = nn.Identity() if config.normalize_before else build_norm(config)

    def mix(self, states: Tensor) -> Tensor:
        return self.norm(torch.tensordot(self.weight, states, dims=1))

    def mixing_weights(self) -> Tensor:
        return self.weight[None, :, None]


class TransparentAttention(_MixedAtTop):
    """Each decoder layer that attends reads a separate softmax of the encoder's layers (Bapna et al. 2018)."""

    LOGIT_DROPOUT = 0.1

    def __init__(self, config: StackConfig) -> None:
        super().__init__(config)
        readers = sum("x" in layer for layer in config.decoder_layers)
        if not readers:
            raise UserError(
                f"transparent mixes an encoder's layers for its decoder; use --{config.side}-connection fusion"
            )
        self.weight = nn.Parameter(torch.full((readers, self.depth + 1), 1 / (self.depth + 1)))
        self.dropout = Dropout(self.LOGIT_DROPOUT)

    def mix(self, states: Tensor) -> Tensor:
        return torch.tensordot(self.dropout(self.weight).softmax(1), states, dims=1)  # [readers, B, T, d]

    def mixing_weights(self) -> Tensor:
        return self.weight.softmax(1)[..., None]
