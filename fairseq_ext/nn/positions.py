"""The position encodings by name, for `--encoder-positions` and `--decoder-positions`."""

from torch import Tensor, nn

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.config import StackConfig
from fairseq_ext.utils.registry import Registry


class Positions(nn.Module):
    """What the embedding adds, and what each self-attention does with positions. Each has its own instance.

    With a `cache`, T counts hypotheses, which all stand at `cache.position`.
    """

    absolute: str | None = "sinusoidal"  # added to the embedding: sinusoidal, learned or None

    def __init__(self, head_dim: int) -> None:
        super().__init__()

    def rotate(self, qk: Tensor, cache: Cache | None) -> Tensor:
        """Change the queries and keys [B, T, 2, heads, c], before the keys are cached."""
        return qk

    def logits(self, q: Tensor, cache: Cache | None) -> Tensor | None:
        """Queries [B, heads, T, c] -> what to add to the attention logits, [B, heads, T, keys]."""
        return None


class Learned(Positions):
    absolute = "learned"


POSITIONS: Registry[type[Positions]] = Registry(
    "position encoding", {"sinusoidal": Positions, "learned": Learned}
)


def register_positions(name: str, kind: type[Positions]) -> None:
    """Add a value of `--encoder-positions` and `--decoder-positions`."""
    POSITIONS.register(name, kind)


def positions_of(config: StackConfig) -> type[Positions]:
    return POSITIONS.choose(config.positions, f"--{config.side}-positions")
