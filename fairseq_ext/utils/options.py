"""Dataclass fields that are also command-line flags, so that each default and its help have one home."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from fairseq_ext.utils.errors import UserError

T = TypeVar("T")
Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and what it demands

POSITIVE: Rule = (lambda value: 0 < value < math.inf, "above 0")
NATURAL: Rule = (lambda value: 0 <= value < math.inf, "0 or more")
RATE: Rule = (lambda value: 0 <= value < 1, "at least 0 and below 1")


def one_of(choices: Collection[str]) -> Rule:
    return (choices.__contains__, "one of " + ", ".join(choices))


@dataclasses.dataclass(frozen=True)
class Option:
    """In a flag, `{side}` stands for encoder or decoder, and `{s}` for enc or dec."""

    help: str
    flag: str | None = None  # None: the field's own name
    rule: Rule | None = None
    aliases: tuple[str, ...] = ()
    as_word: bool = False  # a truth value written as `--flag True`


def option(default: T, help: str, **details: Any) -> T:
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


def for_side(template: str, side: str) -> str:
    return template.format(side=side, s=side[:3])


def options_of(config: Any, side: str = "") -> dict[str, dataclasses.Field[Any]]:
    """The option fields of a config class or instance, by flag name (with underscores)."""
    return {
        for_side(field.metadata["option"].flag or field.name, side): field
        for field in dataclasses.fields(config)
        if "option" in field.metadata
    }


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_rule(name: str, rule: Rule | None, value: Any) -> None:
    if rule and value is not None and not rule[0](value):
        raise UserError(f"{dashed(name)} is {value}, but must be {rule[1]}")


def check_value(name: str, field: dataclasses.Field[Any], value: Any) -> None:
    check_rule(name, field.metadata["option"].rule, value)


def check_options(config: Any, side: str) -> None:
    for name, field in options_of(config, side).items():
        check_value(name, field, getattr(config, field.name))
