"""The position encodings by name, for `--encoder-positions` and `--decoder-positions`."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.config import StackConfig
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.registry import Registry


class Positions(nn.Module):
    """A position encoding: what the embedding adds, and what a self-attention does. Each sublayer has one.

    With a `cache`, T counts hypotheses, which all stand at `cache.position`.
    """

    absolute: str | None = "sinusoidal"  # added to the embedding: sinusoidal, learned or None

    def __init__(self, head_dim: int) -> None:
        super().__init__()

    def rotate(self, qk: Tensor, cache: Cache | None) -> Tensor:
        """Change the queries and keys [B, T, 2, heads, c], before the keys are cached."""
        return qk

    def turns(self, length: int, dim: int) -> Tensor | None:
        """Return `rotate` as complex factors [T, c / 2], for packed sentences. Extensions are never packed."""
        return None

    def logits(self, q: Tensor, cache: Cache | None) -> Tensor | None:
        """Return what to add to the attention logits [B, heads, T, keys] of the queries [B, heads, T, c]."""
        return None


class Learned(Positions):
    absolute = "learned"


class Relative(Positions):
    """Relative positions (Shaw et al. 2018): logit[i, j] gains q_i . A[clip(j - i)] / sqrt(c).

    All heads share the table A. As in the deep encoders' code, values get no table and the sinusoids stay.
    """

    REACH = 8

    def __init__(self, head_dim: int) -> None:
        super().__init__(head_dim)
        self.table = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2 * self.REACH + 1, head_dim)))

    def logits(self, q: Tensor, cache: Cache | None) -> Tensor:
        if cache is None:
            places = torch.arange(q.size(2), device=q.device)
            distances = places - places[:, None]  # [T, keys]
        else:
            distances = cache.distances(q.device)  # [keys]
        rows = distances.clamp(-self.REACH, self.REACH) + self.REACH
        by_distance = q @ (self.table.T * q.size(3) ** -0.5)  # [B, heads, T, 17]
        return by_distance.gather(3, rows.expand(*q.shape[:3], -1))


def _turns(angles: Tensor) -> Tensor:
    """Turn angles [T, c / 2] into unit complex numbers [T, 1, 1, c / 2]."""
    return torch.complex(angles.cos(), angles.sin()).view(-1, 1, 1, angles.size(-1))


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # Training may use the result next.
def _shared_turns(angles: Callable[..., Tensor], length: int, dim: int, device: torch.device) -> Tensor:
    """Compute the rotations once for all layers, which saves each layer eight kernels."""
    return _turns(angles(length, dim, None, device))


class Rotary(Positions):
    """Rotary positions (Su et al. 2021): at position p, a head's channels 2r and 2r + 1 turn by p * 10000^(-2r / c).

    Logits depend on distances alone, so padding on the left needs no correction.
    """

    absolute = None

    def __init__(self, head_dim: int) -> None:
        super().__init__(head_dim)
        if head_dim % 2:
            raise UserError(
                f"rotary positions turn pairs of channels, and a head has {head_dim}; change the heads"
            )

    @staticmethod
    def angles(length: int, dim: int, cache: Cache | None, device: torch.device) -> Tensor:
        """Return angles [T, c / 2], or [c / 2] in a decoding step, in float32: bfloat16 cannot count past 256."""
        channels = torch.arange(0, dim, 2, dtype=torch.float32, device=device)
        frequencies = torch.exp(channels * (-math.log(10000) / dim))
        places = torch.arange(length, device=device)[:, None] if cache is None else cache.position
        return places * frequencies

    def turns(self, length: int, dim: int) -> Tensor:
        return _shared_turns(self.angles, length, dim, torch.device("cpu")).view(length, -1)

    def rotate(self, qk: Tensor, cache: Cache | None) -> Tensor:
        _, length, _, _, dim = qk.shape
        pairs = qk.float().unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # Compilers have no complex numbers.
            angles = self.angles(length, dim, cache, qk.device).view(-1, 1, 1, dim // 2)
            cos, sin, (first, second) = angles.cos(), angles.sin(), pairs.unbind(-1)
            turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
        else:  # This takes one pass over memory.
            if cache is None:
                turns = _shared_turns(self.angles, length, dim, qk.device)
            else:
                turns = _turns(self.angles(length, dim, cache, qk.device))
            turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
        return turned.flatten(-2).to(qk.dtype)


class Bucketed(Positions):
    """T5's positions. The sublayers hold nothing, since their stack has one `BucketBias` for them all."""

    absolute = None


class BucketBias(nn.Module):
    """A learned logit for each head and bucket of distances (Raffel et al. 2020).

    Half of a direction's buckets hold one distance each. The others widen geometrically, up to the reach.
    """

    buckets: Tensor  # [2 * reach + 1], for each key's position minus the query's

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.reach, self.causal = config.position_reach, config.causal
        count = config.position_buckets // (1 if config.causal else 2)  # in one direction
        exact = count // 2
        if self.reach <= exact:
            raise UserError(f"--position-reach {self.reach} is too short for so many buckets; raise it")
        offsets = torch.arange(-self.reach, self.reach + 1)
        distances = (-offsets).clamp_min(0) if config.causal else offsets.abs()
        steps = (distances.clamp_min(exact).float() / exact).log() / math.log(self.reach / exact)
        far = (exact + (steps * (count - exact)).long()).clamp_max(count - 1)
        buckets = torch.where(distances < exact, distances, far)
        if not config.causal:
            buckets += count * (offsets > 0)
        self.register_buffer("buckets", buckets, persistent=False)
        table = torch.empty(config.position_buckets, config.attention_heads)
        self.table = nn.Parameter(table.normal_(std=config.embed_dim**-0.5))

    def forward(self, length: int, mask: Tensor | None, cache: Cache | None) -> Tensor:
        """Return the logits [B or 1, heads, T or 1, keys], with `mask` added and the future hidden."""
        if cache is None:
            places = torch.arange(length, device=self.table.device)
            offsets = places - places[:, None]  # [T, keys]
        else:
            offsets = cache.distances(self.table.device)[None]  # [1, keys]
        rows = F.embedding(self.buckets[offsets.clamp(-self.reach, self.reach) + self.reach], self.table)
        logits = rows.permute(2, 0, 1)[None].contiguous()
        if self.causal and cache is None:
            logits = logits.masked_fill(offsets > 0, -math.inf)
        return logits if mask is None else logits + mask


POSITIONS: Registry[type[Positions]] = Registry(
    "position encoding",
    {
        "sinusoidal": Positions,
        "learned": Learned,
        "relative": Relative,
        "rotary": Rotary,
        "bucketed": Bucketed,
    },
)


def register_positions(name: str, kind: type[Positions]) -> None:
    """Add a value of `--encoder-positions` and `--decoder-positions`."""
    POSITIONS.register(name, kind)


def positions_of(config: StackConfig) -> type[Positions]:
    return POSITIONS.choose(config.positions, f"--{config.side}-positions")
