"""The embedding of tokens and positions. As in fairseq, padding has id 1 and positions start at 2."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fairseq_ext.nn.config import EmbeddingConfig, StackConfig
from fairseq_ext.nn.ops.dropout import Dropout, SentenceDropout
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.ops.norms import build_norm
from fairseq_ext.nn.packing import Packing
from fairseq_ext.nn.positions import positions_of
from fairseq_ext.nn.sublayers.delight import DExTra, default_max_groups
from fairseq_ext.utils.defaults import BOS, EOS, PAD
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import check_options

FIRST_POSITION = PAD + 1


def lookup_table(size: int, dim: int, padding_idx: int | None = PAD) -> nn.Embedding:
    weight = torch.empty(size, dim).normal_(std=dim**-0.5)
    if padding_idx is not None:
        weight[padding_idx] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=padding_idx)


def sinusoids(count: int, dim: int, form: str = EmbeddingConfig.sinusoids) -> Tensor:
    """Return the positional encodings [count, dim]: sines, then cosines. The first token has row 2.

    fairseq's frequencies end at 1 / 10000. Marian's stop one step short, and its first token has the angle 0.
    """
    half = dim // 2
    if form == "marian":
        frequencies = 10000 ** (torch.arange(half, dtype=torch.float64) * -2 / dim)
        angles = (torch.arange(count) - FIRST_POSITION)[:, None] * frequencies
    else:
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / max(half - 1, 1)))
        angles = torch.arange(count)[:, None] * frequencies
    table = torch.cat([angles.sin(), angles.cos()], dim=1).to(torch.get_default_dtype())
    return F.pad(table, (0, dim % 2))


class AdaptiveTable(nn.Module):
    """Adaptive input (Baevski and Auli 2019): rarer bands of words get narrower tables, projected to `dim`."""

    def __init__(self, size: int, dim: int, cutoffs: Sequence[int], factor: float) -> None:
        super().__init__()
        self.embedding_dim = dim
        self.bands = list(pairwise([0, *cutoffs, size]))
        widths = [int(dim // factor**band) for band in range(len(self.bands))]
        if min(widths) < 1:
            raise UserError(f"--adaptive-input-factor {factor} leaves the last band no width; lower it")
        self.tables = nn.ModuleList(
            lookup_table(end - start, width, PAD if start == 0 else None)
            for (start, end), width in zip(self.bands, widths, strict=True)
        )
        self.projections = nn.ModuleList(Linear(width, dim, bias=False) for width in widths)

    def forward(self, tokens: Tensor, scale_bands: bool = False) -> Tensor:
        """[B, T] -> [B, T, dim]. With `scale_bands`, each band is multiplied by the root of its width."""
        if not self.training:  # Every token goes through every band, so that no shape depends on the tokens.
            total = None
            for (start, end), table, projection in zip(
                self.bands, self.tables, self.projections, strict=True
            ):
                rows = table((tokens - start).clamp(0, end - start - 1))
                band = projection(rows * math.sqrt(rows.size(2)) if scale_bands else rows)
                total = band if total is None else torch.where((tokens >= start)[..., None], band, total)
            return cast(Tensor, total)
        flat = tokens.flatten()
        places, values = [], []
        for (start, end), table, projection in zip(self.bands, self.tables, self.projections, strict=True):
            places.append(((flat >= start) & (flat < end)).nonzero()[:, 0])
            rows = table(flat[places[-1]] - start)
            values.append(projection(rows * math.sqrt(rows.size(1)) if scale_bands else rows))
        return torch.cat(values)[torch.cat(places).argsort()].view(*tokens.shape, -1)

    def weights_for_band(self, band: int) -> tuple[Tensor, Tensor]:
        """Return the table and the projection that an adaptive softmax ties itself to."""
        return self.tables[band].get_parameter("weight"), self.projections[band].get_parameter("weight")


class Embedding(nn.Module):
    """The first layer's input, in one of two forms.

    lookup:  Drop(sqrt(d) E[token] + PE)
    dextra:  SentenceDrop(DExTra(SentenceDrop(sqrt(e) E[token])) + PE), with a table of width e
    """

    sinusoids: Tensor

    def __init__(
        self, table: nn.Embedding | AdaptiveTable, config: EmbeddingConfig, stack: StackConfig
    ) -> None:
        super().__init__()
        check_options(config, stack.side)
        dim = stack.embed_dim
        self.config = config
        self.table = table
        self.starts_from_bos = stack.causal and config.start_symbol == "bos"
        self.unit: DExTra | None = None
        self.dropout = Dropout(stack.dropout)
        if config.embedding == "dextra":
            self.table_dropout = SentenceDropout(config.delight_emb_dropout)
            self.unit = DExTra(
                table.embedding_dim,
                dim,
                inner=dim // 2,
                depth=config.delight_emb_depth,
                width_mult=config.delight_emb_width_mult,
                max_groups=config.delight_emb_max_groups or default_max_groups(dim),
                activation=stack.activation_fn,
                dropout=stack.delight.dropout,
                shuffle=stack.delight.glt_shuffle,
                define=stack.delight.define_iclr,
            )
            if config.token_positional_embeddings:
                self.dropout = SentenceDropout(config.pe_dropout)
        rows = FIRST_POSITION + config.max_positions
        absolute = "learned" if config.learned_pos else positions_of(stack).absolute
        self.adds_positions = config.token_positional_embeddings and absolute is not None
        self.positions = lookup_table(rows, dim) if self.adds_positions and absolute == "learned" else None
        self.register_buffer("sinusoids", sinusoids(rows, dim, config.sinusoids), persistent=False)
        self.norm = build_norm(stack) if config.layernorm_embedding else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        position: int | Tensor | None = None,
        cutoff: Tensor | None = None,
        packing: Packing | None = None,
    ) -> Tensor:
        """[B, T] -> [B, T, d]. In a decoding step all tokens stand at one `position`, counted from 0.

        `cutoff` [B, 1] is each row's chance that a token's embedding is zeroed, as in SimCut. The end symbol,
        which also starts the decoder's input, is spared.
        """
        scale = self.config.scale_embedding
        # Batches and searches always start a translation with the end symbol, and feed it nowhere else.
        rows = tokens.masked_fill(tokens == EOS, BOS) if self.starts_from_bos else tokens
        if isinstance(self.table, AdaptiveTable) and self.unit is not None:
            x = self.table(rows, scale_bands=scale)
        else:
            x = self.table(rows) * (math.sqrt(self.table.embedding_dim) if scale else 1.0)
        if self.unit is not None:
            x = self.unit(self.table_dropout(x, packing))
        if cutoff is not None:
            zeroed = (torch.rand(tokens.shape, device=tokens.device) < cutoff) & (tokens != EOS)
            x = x.masked_fill(zeroed[..., None], 0)
        if self.adds_positions:
            x = x + self._encode_positions(tokens, position, packing)
        return self.dropout(self.norm(x), packing)

    def _encode_positions(
        self, tokens: Tensor, position: int | Tensor | None, packing: Packing | None
    ) -> Tensor:
        if position is not None:
            table = self.sinusoids if self.positions is None else self.positions.weight
            return table[FIRST_POSITION + position]
        real = tokens != PAD
        places = (
            torch.from_numpy(packing.positions)[None] + FIRST_POSITION
            if packing
            else real.cumsum(1) * real + PAD
        )
        if self.positions is not None:
            return self.positions(places)
        rows = FIRST_POSITION + (int(packing.lengths.max()) if packing else tokens.size(1))
        if rows > len(self.sinusoids):  # A language model got a longer context.
            longer = sinusoids(rows, self.sinusoids.size(1), self.config.sinusoids)
            self.sinusoids = longer.to(self.sinusoids)
        return F.embedding(places, self.sinusoids)
