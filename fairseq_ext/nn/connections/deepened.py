"""The connection of a trained stack that was given more layers, or a learned mix, by `fairseq-ext deepen`.

The stack's own connection keeps its depth, and takes the added layers for a part of its top layer. They are plain
pre-norm layers, so with zero output matrices they change nothing under any connection. The mix is DLCL without
norms, which is the identity while W[l,l] = 1 and the rest are 0 (DenseFormer, Pagliardini et al. 2024).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.nn.config import DlclConfig, StackConfig
from fairseq_ext.nn.connections import CONNECTIONS
from fairseq_ext.nn.connections.base import BoundLayer, Connection, Reader
from fairseq_ext.nn.connections.dlcl import Dlcl


def _identity_mix(depth: int) -> Dlcl:
    mix = Dlcl(StackConfig(layers=("",) * depth, dlcl=DlclConfig(history_norm=False)))
    mix.weight.detach().copy_(torch.eye(depth + 1)[..., None])
    return mix


class _Pass:
    """The reader of one forward pass."""

    def __init__(self, connection: "Deepened") -> None:
        self.own = connection.own.begin()
        self.mix = None if connection.mix is None else connection.mix.begin()
        self.added = range(connection.own_depth, connection.depth)
        self.layer = -1  # the one that runs next, counted from 0

    def __call__(self, y: Tensor) -> Tensor:
        self.layer += 1
        y = y if self.mix is None else self.mix(y)
        return y if self.layer in self.added else self.own(y)


class Deepened(Connection):
    takes_ode_steps = True  # Its own connection decides that.

    def __init__(self, config: StackConfig, own: Connection) -> None:
        super().__init__(config)
        self.own, self.own_depth = own, own.depth
        self.mix = _identity_mix(self.depth) if config.added.mix else None
        self.residual_scale, self.init_gain = own.residual_scale, own.init_gain
        self.prunable, self.calls = own.prunable, own.calls

    def begin(self) -> Reader:
        return _Pass(self)

    def step(self, layer: BoundLayer, x: Tensor, reader: Any) -> Tensor:
        return layer(x) if reader.layer in reader.added else self.own.step(layer, x, reader.own)

    def keep_layers(self, indices: Sequence[int]) -> None:
        self.own_depth, self.depth = sum(index < self.own_depth for index in indices), len(indices)
        self.mix = None if self.mix is None else _identity_mix(self.depth)

    def mixing_weights(self) -> Tensor | None:
        return (self.own if self.mix is None else self.mix).mixing_weights()


def before_deepening(config: StackConfig) -> StackConfig:
    """Return the config without the added layers. Sizes and scales that depend on the depth come from it."""
    return replace(config, layers=config.layers[: len(config.layers) - config.added.layers])


def build_connection(config: StackConfig) -> Connection:
    """Build a stack's connection. A pre-norm residual stack with added layers is still an ordinary one."""
    kind = CONNECTIONS.choose(config.connection, f"--{config.side}-connection")
    ordinary = config.connection == "residual" and config.normalize_before and config.ode == "none"
    if config.added.mix or (config.added.layers and not ordinary):
        return Deepened(config, kind(before_deepening(config)))
    return kind(config)
