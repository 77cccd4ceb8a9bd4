"""How `fairseq-ext run` trains a preset, unless the user's flags say otherwise."""

from dataclasses import dataclass, replace
from typing import Any

Flags = Any  # the resolved model flags, by name


@dataclass(frozen=True)
class Schedule:
    lr: float
    warmup: int
    updates: int
    tokens_per_update: int
    beta2: float
    beta1: float = 0.9
    scheduler: str = "inverse_sqrt"
    share_embeddings: bool = False  # if the vocabulary is joint
    optimizer: str = "fused_adam"
    flags: tuple[tuple[str, float], ...] = ()
    batches: int = 1  # The fewest batches in an update. Each holds sentences of one length.
    short_first: float = 0.0  # if the sentences are long


TINY = Schedule(
    lr=2.5e-3,
    warmup=400,
    updates=10_000,
    tokens_per_update=1024,
    beta2=0.98,
    scheduler="wind_down",
    share_embeddings=True,
)
TINY_POST_NORM = replace(TINY, lr=1e-3)  # At the pre-norm rate it hardly learns.
BASE = Schedule(lr=7e-4, warmup=4000, updates=100_000, tokens_per_update=32_768, beta2=0.98)
DEEP = Schedule(lr=2e-3, warmup=16_000, updates=50_000, tokens_per_update=65_536, beta2=0.997)  # DLCL's
DEEP_FROM_LAYERS = 20
FAST = Schedule(
    lr=0.016,  # at width 128
    warmup=50,
    updates=10_000,
    tokens_per_update=1024,
    beta2=0.98,
    scheduler="wind_down",
    share_embeddings=True,
    optimizer="fused_muon",
    flags=(("--muon-momentum", 0.85), ("--muon-lr-scale", 0.55), ("--muon-steps", 3)),
    batches=2,
)
DECAY = 0.1  # of all weights; most of its gain is in the tables
LEAN = replace(
    FAST,
    beta1=0.5,  # Adam has only the tables, gains and taps. This beat 0.8 and 0.9 in short runs.
    beta2=0.99,
    share_embeddings=False,
    short_first=0.25,
    flags=(
        ("--muon-momentum", 0.93),
        ("--muon-lr-scale", 0.7),
        ("--muon-steps", 3),
        ("--muon-depth", 3),
        ("--weight-decay", DECAY),
    ),
)
_ADAM_ONLY = ("fp16_adam_stats", "memory_efficient_fp16", "memory_efficient_bf16")


def by_depth(flags: Flags) -> Schedule:
    return DEEP if flags.get("encoder_layers", 0) >= DEEP_FROM_LAYERS else BASE


def tiny(flags: Flags) -> Schedule:
    pre_norm = flags.get("encoder_normalize_before", True) and flags.get("decoder_normalize_before", True)
    return TINY if pre_norm else TINY_POST_NORM


def fast(flags: Flags, muon: Schedule = FAST) -> Schedule:
    """Muon's schedule, whose rate falls with the width as the initial weights do. Other optimisers get Adam's."""
    sharded = flags.get("zero_sharding") == "os" or flags.get("ddp_backend") == "fully_sharded"
    if flags.get("optimizer") not in (None, muon.optimizer) or sharded or any(map(flags.get, _ADAM_ONLY)):
        return tiny(flags)
    width = max(flags["encoder_embed_dim"], 128)
    return replace(muon, lr=round(muon.lr * (128 / width) ** 0.5, 4))


def lean(flags: Flags) -> Schedule:
    return fast(flags, LEAN)
