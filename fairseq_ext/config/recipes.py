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
    scheduler: str = "inverse_sqrt"
    share_embeddings: bool = False  # if the vocabulary is joint


TINY = Schedule(
    lr=2.5e-3,
    warmup=400,
    updates=10_000,
    tokens_per_update=1024,
    beta2=0.98,
    scheduler="wind_down",
    share_embeddings=True,
)
TINY_POST_NORM = replace(TINY, lr=1e-3)  # at the pre-norm rate it hardly learns
BASE = Schedule(lr=7e-4, warmup=4000, updates=100_000, tokens_per_update=32_768, beta2=0.98)
DEEP = Schedule(lr=2e-3, warmup=16_000, updates=50_000, tokens_per_update=65_536, beta2=0.997)  # DLCL's
DEEP_FROM_LAYERS = 20


def by_depth(flags: Flags) -> Schedule:
    return DEEP if flags.get("encoder_layers", 0) >= DEEP_FROM_LAYERS else BASE


def tiny(flags: Flags) -> Schedule:
    pre_norm = flags.get("encoder_normalize_before", True) and flags.get("decoder_normalize_before", True)
    return TINY if pre_norm else TINY_POST_NORM
