"""The flags of our architectures: those of `nn.config`, and the ones here that are not part of one stack."""

import argparse
import dataclasses
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from fairseq_ext.nn import DelightConfig, DlclConfig, EmbeddingConfig, StackConfig
from fairseq_ext.nn.config import VocabularyConfig
from fairseq_ext.nn.costs import Lengths
from fairseq_ext.nn.patterns import MAX_SUBLAYERS
from fairseq_ext.ordering.aeiuorder import AeiuConfig
from fairseq_ext.utils.options import (
    NATURAL,
    POSITIVE,
    Rule,
    dashed,
    for_side,
    one_of,
    option,
    options_of,
)

Config = TypeVar("Config")
_LAYERS: Rule = (lambda count: 0 < count <= MAX_SUBLAYERS, f"between 1 and {MAX_SUBLAYERS:,}")
_UPDATES: Rule = (lambda updates: all(update > 0 for update in updates), "updates above 0")


@dataclass(frozen=True)
class LayoutConfig:
    layers: int = option(
        len(StackConfig.layers),
        "number of layers",
        flag="{side}_layers",
        rule=_LAYERS,
        aliases=("delight_{s}_layers",),
    )
    pattern: str | None = option(None, "sublayer order, such as 's*6 (sf)*10 f*6'", flag="{side}_pattern")
    sandwich_coefficient: int | None = option(
        None, "k in s^k (sf)^(n-k) f^k", flag="{side}_sandwich_coefficient", rule=NATURAL
    )
    layers_to_keep: str | None = option(
        None, "prune to these layers, as in 0,2,4", flag="{side}_layers_to_keep"
    )


@dataclass(frozen=True)
class AuthorsConfig:
    """Flags of the DLCL and DeLighT authors' code that restate or confirm other flags."""

    emb_out_dim: int | None = option(None, "width of both stacks", flag="delight_emb_out_dim", rule=POSITIVE)
    ffn_red: int | None = option(
        None, "width over the inner width of f", flag="delight_{s}_ffn_red", rule=POSITIVE
    )
    scaling: str = option(
        "block",
        "block; uniform demands equal depths",
        flag="delight_{s}_scaling",
        rule=one_of(("block", "uniform")),
    )
    history_type: str = option(
        "learnable_dense",
        "learnable_dense, the only type",
        flag="{side}_history_type",
        rule=one_of(("learnable_dense",)),
    )


@dataclass(frozen=True)
class AeiuScheduleConfig:
    aeiu_order_at: tuple[int, ...] = option((), "apply AEIUOrder after each of these updates", rule=_UPDATES)


@dataclass(frozen=True)
class GrowthConfig:
    """They apply to the encoder, or to a language model's one stack."""

    grow_by: int = option(0, "start with this many layers, and add as many at a time", rule=NATURAL)
    grow_at: tuple[int, ...] = option((), "grow after these updates (default: spread out)", rule=_UPDATES)


@dataclass(frozen=True)
class ReportingConfig(Lengths):
    """Flags that watch a run without changing it."""

    print_stats: bool = option(False, "log the parameters, MACs and depth of every block")
    inspect_grad: bool = option(False, "log the gradient norm of every layer", as_word=True)
    divergence_patience: int = option(50, "stop after this many diverged updates (0: never)", rule=NATURAL)


@dataclass(frozen=True)
class PrecisionConfig:
    bf16_autocast: bool = option(
        False, "compute in bfloat16 over float32 weights, with no copies or loss scale"
    )


CONFIGS = (
    LayoutConfig,
    StackConfig,
    DlclConfig,
    DelightConfig,
    EmbeddingConfig,
    VocabularyConfig,
    AuthorsConfig,
    AeiuScheduleConfig,
    AeiuConfig,
    GrowthConfig,
    ReportingConfig,
    PrecisionConfig,
)


def each_flag(sides: tuple[str, ...], configs: tuple[type, ...] = CONFIGS) -> Iterator[tuple[str, str, Any]]:
    """(name, side, field) of every flag, once."""
    seen = set()
    for config in configs:
        for side in sides:
            for name, field in options_of(config, side).items():
                if name not in seen:
                    seen.add(name)
                    yield name, side, field


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither True nor False")
    return word.lower() == "true"


def add_flags(
    parser: argparse.ArgumentParser, sides: tuple[str, ...], configs: tuple[type, ...] = CONFIGS
) -> None:
    """No flag has a default here: a name is in the parsed arguments only if the user gave it."""
    for name, side, field in each_flag(sides, configs):
        about = field.metadata["option"]
        names = [name, *(for_side(alias, side) for alias in about.aliases)]
        if name == f"{sides[0]}_sandwich_coefficient":
            names.append("sandwich_coefficient")
        kind = (typing.get_args(field.type) or (field.type,))[0]
        how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if about.as_word:
            how = {"type": _truth, "metavar": "True|False"}
        elif kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(field.type) is tuple:
            how["nargs"] = "+"
        parser.add_argument(*map(dashed, names), dest=name, default=argparse.SUPPRESS, help=about.help, **how)


def read(config: type[Config], args: object, side: str = "", **fixed: Any) -> Config:
    """A config from resolved arguments. A flag that is newer than a checkpoint takes its default."""
    assert dataclasses.is_dataclass(config)
    values = {
        field.name: getattr(args, name, field.default) for name, field in options_of(config, side).items()
    }
    return config(**values | fixed)
