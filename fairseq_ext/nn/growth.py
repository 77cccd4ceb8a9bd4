"""Shallow-to-deep growth (Li et al. 2020): a stack gains copies of its top layers."""

import dataclasses
from collections.abc import Sequence

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections import CONNECTIONS
from fairseq_ext.nn.stack import Stack
from fairseq_ext.nn.sublayers.supernet import OPEN
from fairseq_ext.utils.errors import UserError


def check_growth(config: StackConfig, step: int) -> None:
    """Refuse a stack that cannot be grown by adding `step` layers at a time."""
    side, layers, block = config.side, config.layers, config.dlcl.history_block_size
    if config.added.layers or config.added.mix:
        raise UserError("a deepened model cannot grow; drop --grow-by, and deepen it again")
    if not CONNECTIONS[config.connection].growable:
        able = " or ".join(name for name, kind in CONNECTIONS.items() if kind.growable)
        raise UserError(f"a stack cannot grow under {config.connection}; use --{side}-connection {able}")
    if len(layers) % step or len(layers) <= step:
        raise UserError(
            f"--grow-by {step} must divide the {side}'s {len(layers)} layers into two or more stages; "
            f"change it or --{side}-layers"
        )
    if layers[step:] != layers[:-step]:
        raise UserError(
            f"growth copies layers, so the {side}'s order of sublayers must repeat every {step} layers; "
            f"choose another --arch or --{side}-pattern"
        )
    if fixed := sorted({"d", OPEN} & set("".join(layers))):
        raise UserError(f"growth cannot copy {fixed[0]}, which differs from layer to layer; drop --grow-by")
    if config.connection == "dlcl" and step % block:
        raise UserError(f"--grow-by {step} would split blocks of {block} layers; use a multiple of {block}")


def resized(stack: Stack, layers: Sequence[str]) -> Stack:
    """Copy `stack` in float32 at the depth of `layers`. A deeper copy repeats the top layers."""
    new = Stack(dataclasses.replace(stack.config, layers=tuple(layers)))
    added = len(new.layers) - len(stack.layers)
    for index, layer in enumerate(new.layers):
        source = stack.layers[index if index < len(stack.layers) else index - added]
        layer.load_state_dict(source.state_dict())
    new.connection.inherit(stack.connection)
    new.norm.load_state_dict(stack.norm.state_dict())
    return new.train(stack.training)
