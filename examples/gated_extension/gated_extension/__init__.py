"""An extension of fairseq-ext. Importing it adds the letter g, `--encoder-connection rezero` and a preset."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fairseq_ext import register_connection, register_preset, register_sublayer
from fairseq_ext.nn import BoundLayer, Branch, Connection, Context, Linear, StackConfig
from fairseq_ext.utils.errors import UserError


class GatedFeedForward(Branch):
    """SwiGLU: down(swish(gate(x)) * value(x)). The stack adds the norm, the dropout and the skip path."""

    def __init__(self, dim: int, inner: int) -> None:
        super().__init__()
        self.up = Linear(dim, 2 * inner, parts=("value", "gate"))  # one product for two matrices
        self.down = Linear(inner, dim)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        """[B, T, d] -> [B, T, d]"""
        value, gate = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)

    def value_weights(self) -> list[Tensor]:
        return [self.up.part("value"), self.down.weight]


class ReZero(Connection):
    """x + a_i G_i(norm(x)), with one gain for each sublayer that starts at 0. It acts between sublayers."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__(config)
        if not config.normalize_before:
            raise UserError(f"rezero needs pre-norm; add --{config.side}-normalize-before")
        self.gains = nn.Parameter(torch.zeros(len("".join(config.layers))))

    def step(self, layer: BoundLayer, x: Tensor, reader: Any) -> Tensor:
        for sublayer in layer.sublayers:
            x = x + self.gains[sublayer.index] * sublayer.branch(x)
        return x


register_sublayer(
    "g",
    "gated feed-forward",
    lambda config, ordinal: GatedFeedForward(config.embed_dim, config.ffn_embed_dim),
)
register_connection("rezero", ReZero)
register_preset(
    "gated_transformer_tiny",
    base="deep_transformer_tiny",
    encoder_block="sg",  # the layer that --encoder-layers repeats
    decoder_block="sxg",
    encoder_layers=4,
    encoder_connection="rezero",
)
