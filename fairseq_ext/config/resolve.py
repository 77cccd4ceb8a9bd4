"""Resolving an `--arch` and the user's flags into a value for every flag. An explicit flag beats a preset.

The values are written into the arguments, which fairseq stores in each checkpoint: a saved model therefore
does not depend on what its preset means in a later release.
"""

import functools
import logging
from argparse import Namespace
from typing import Any

from fairseq_ext.config.flags import OPTIONS, Sides, extension_configs, inert_options, model_options, read
from fairseq_ext.config.format import FORMAT, Kind, check_format
from fairseq_ext.config.presets import Preset, sides_in, table_of
from fairseq_ext.config.provenance import extensions_used, require_extensions
from fairseq_ext.nn import DelightConfig, DlclConfig, StackConfig, patterns
from fairseq_ext.nn.config import AddedConfig
from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.nn.sublayers.supernet import pattern_letters
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.extensions import load_installed
from fairseq_ext.utils.options import check_rule, dashed, for_side

logger = logging.getLogger(__name__)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("warning: %s", message)


class _Settings:
    """The value of each flag: the user's, or else the preset's, or else the default."""

    def __init__(self, explicit: dict[str, Any], preset: Preset, sides: Sides) -> None:
        self.explicit, self.preset = explicit, preset
        self.options = model_options(TWO_STACKS) | model_options(sides)  # A preset may read the other side.

    def __getitem__(self, name: str) -> Any:
        if name in self.explicit:
            return self.explicit[name]
        value = self.preset[name] if name in self.preset else self.options[name].default
        return value(self) if callable(value) else value

    def restate(self, name: str, value: Any, cause: str) -> None:
        """Set `name` to `value`, as the flag `cause` implies, unless the user said otherwise."""
        if self.explicit.setdefault(name, value) != value:
            raise UserError(f"{dashed(cause)} contradicts {dashed(name)} {self.explicit[name]}; drop one")


def _apply_authors_flags(settings: _Settings, side: str) -> None:
    """Translate the DeLighT authors' size flags into fairseq's."""
    prefix = f"delight_{side[:3]}"
    if width := settings["delight_emb_out_dim"]:
        settings.restate(f"{side}_embed_dim", width, "delight_emb_out_dim")
    if reduction := settings[f"{prefix}_ffn_red"]:
        settings.restate(
            f"{side}_ffn_embed_dim", settings[f"{side}_embed_dim"] // reduction, f"{prefix}_ffn_red"
        )
    if (
        settings[f"{prefix}_scaling"] == "uniform"
        and settings[f"{prefix}_min_depth"] != settings[f"{prefix}_max_depth"]
    ):
        raise UserError(f"{dashed(prefix)}-scaling uniform needs equal minimum and maximum depths; set them")


def _layers(settings: _Settings, side: str, attends: bool) -> tuple[str, ...]:
    """Work out each layer's letters from the pattern, or else from the block and the number of layers."""
    pattern_flag, sandwich_flag = f"{side}_pattern", f"{side}_sandwich_coefficient"
    pattern, coefficient, explicit = settings[pattern_flag], settings[sandwich_flag], settings.explicit
    if pattern_flag in explicit and sandwich_flag in explicit:
        raise UserError(f"{dashed(pattern_flag)} contradicts {dashed(sandwich_flag)}; drop one")
    count = explicit.get(f"{side}_layers")
    if pattern is None or sandwich_flag in explicit:
        count, block = settings[f"{side}_layers"], settings[f"{side}_block"]
        block = block if attends else block.replace("x", "")
        if coefficient and block.count("f") > 1:
            raise UserError(
                f"{dashed(sandwich_flag)} needs layers with one f, not {block}; use {dashed(pattern_flag)}"
            )
        pattern = patterns.sandwich(count, coefficient, block[:-1]) if coefficient else f"({block})*{count}"
    expanded = patterns.expand(pattern, pattern_letters(), dashed(pattern_flag))
    size = 3 if attends else 2
    layers = patterns.divide(expanded, size, count, dashed(pattern_flag))
    fixed = pattern_flag not in explicit and pattern == settings.preset.get(pattern_flag)
    if fixed and layers != patterns.divide(expanded, size):
        raise UserError(
            f"--{side}-layers {count} cannot resize this preset, whose order of sublayers is fixed; "
            f"give another {dashed(pattern_flag)}, or {dashed(pattern_flag)} '{pattern}' to regroup this one"
        )
    return layers


def _refuse_idle_positions(flags: dict[str, Any], given: set[str], side: str) -> None:
    flag, kind = f"--{side}-positions", flags[f"{side}_positions"]
    if flags[f"{side}_learned_pos"] and kind in ("sinusoidal", "rotary", "bucketed"):
        raise UserError(f"--{side}-learned-pos contradicts {flag} {kind}; drop one")
    if f"{side}_positions" not in given:
        return
    if kind in ("sinusoidal", "learned") and not flags["token_positional_embeddings"]:
        raise UserError(f"{flag} {kind} contradicts --no-token-positional-embeddings; drop one")
    if kind in ("rotary", "relative", "bucketed") and not patterns.may_attend(flags[f"{side}_pattern"]):
        raise UserError(f"{flag} {kind} acts in self-attention, and the {side} has none; add an s or drop it")


def _refuse_inert_flags(flags: dict[str, Any], given: set[str]) -> None:
    """Refuse a flag for a part that the model lacks, since it shows that another model was meant."""
    for name, each in inert_options(flags).items():
        switched_off = not flags[name] and not each.default
        if name in given and each.part and not switched_off:
            problem = f"{dashed(name)} does nothing without {for_side(each.part.name, each.side)}"
            if not each.part.tolerated:
                raise UserError(f"{problem}; add that or drop it")
            _warn_once(problem)


def resolve(args: Namespace, preset: Preset, sides: Sides, imported: bool = False) -> None:
    """Write a value for every flag into `args`, which at first holds only the flags that the user gave."""
    load_installed()
    flags = vars(args)
    if "fairseq_ext_format" in flags:  # They are resolved already, or come from a checkpoint.
        check_format(args.fairseq_ext_format, "this checkpoint")
        require_extensions(flags.get("extensions", {}), "this checkpoint")
        return
    options = model_options(sides)
    given = options.keys() & flags.keys()
    for name in sorted(given):
        check_rule(name, options[name].rule, flags[name])
    settings = _Settings({name: flags[name] for name in given}, preset, sides)
    for side in sides:
        _apply_authors_flags(settings, side)
    flags.update({name: settings[name] for name in options})
    for side in sides:
        layers = _layers(settings, side, attends=side == "decoder" and "encoder" in sides)
        flags.update({f"{side}_pattern": patterns.format_layers(layers), f"{side}_layers": len(layers)})
        _refuse_idle_positions(flags, given, side)
    flags.update(fairseq_ext_format=FORMAT, model_kind=Kind(sides).name, encoder_sees_pruning=False)
    if not imported:  # A foreign checkpoint holds every flag, used or not.
        _refuse_inert_flags(flags, given)
    for name in OPTIONS.providers.keys() & inert_options(flags).keys():
        del flags[name]  # A model must not depend on an extension just because that is installed.
    if sides == TWO_STACKS and flags["share_all_embeddings"] and "share_all_embeddings" not in given:
        args.shares_only_if_joint = True  # `build.settle_sharing` removes this once it sees the vocabularies.
    args.extensions = extensions_used(flags)


def flags_under_hydra(stored: dict[str, Any]) -> dict[str, Any] | None:
    """Resolve a model that release 0.1 trained under Hydra. It stored only the config, and read only its flat keys."""
    if "fairseq_ext_format" in stored or "extensions" not in stored:
        return None
    load_installed()
    require_extensions(stored["extensions"], "this checkpoint", presets=True)
    if not (table := table_of(arch := stored.get("_name", ""))):
        return None
    sides = sides_in(table)
    given = {name: value for name, value in stored.items() if name in model_options(sides)}
    args = Namespace(_name=arch, arch=arch, **given)
    resolve(args, table[arch], sides, imported=True)
    vars(args).pop("shares_only_if_joint", None)
    return vars(args)


def layers_of(args: Namespace, side: str) -> tuple[str, ...]:
    return patterns.divide(patterns.expand(getattr(args, f"{side}_pattern"), pattern_letters()), layer_size=2)


def stack_config(args: Namespace, side: str, **fixed: Any) -> StackConfig:
    """Read one stack's config. `fixed` are fields that no flag sets, such as the encoder's width in a decoder."""
    return read(
        StackConfig,
        args,
        side,
        layers=layers_of(args, side),
        causal=side == "decoder",
        dlcl=read(DlclConfig, args, side),
        delight=read(DelightConfig, args, side),
        added=read(AddedConfig, args) if side == "encoder" else AddedConfig(),
        extensions=tuple(read(config, args, side) for config in extension_configs()),
        **fixed,
    )
