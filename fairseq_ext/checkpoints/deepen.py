"""Changing the depth of a trained model: a deeper encoder with the same logits, or a shallower decoder."""

from argparse import Namespace
from typing import Any

import torch
from torch import nn

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import require_ours, restore_model
from fairseq_ext.config.build import build_resolved, kept_layers
from fairseq_ext.config.format import Kind
from fairseq_ext.config.resolve import layers_of
from fairseq_ext.nn import Stack
from fairseq_ext.nn.connections.deepened import Deepened
from fairseq_ext.nn.patterns import MAX_SUBLAYERS, format_layers
from fairseq_ext.nn.sublayers import Sublayer
from fairseq_ext.utils.errors import UserError

_TOLERANCE = 1e-5  # of the largest output


def _rebuilt(flags: dict[str, Any]) -> Any:
    """Build an untrained model. The same flags give the same weights, so that a resume knows its start."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build_resolved(Namespace(**flags), flags["vocabulary_sizes"]).eval()


def _checkpoint_of(model: Any, original: store.Checkpoint) -> store.Checkpoint:
    checkpoint = original.for_inference(model.state_dict())
    checkpoint.model_flags = vars(model.args)
    return checkpoint


def _copy_corners(source: nn.Module, target: nn.Module) -> None:
    """Copy the weights that have the same name. Where their sizes differ, the first rows and columns are copied."""
    weights = source.state_dict()
    for name, tensor in target.state_dict().items():
        if name in weights:
            corner = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, weights[name].shape, strict=True))
            tensor[corner] = weights[name][corner]


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def _silence(sublayer: Sublayer) -> None:
    """Zero the output matrix and its bias."""
    for output in sublayer.branch.value_weights()[-1:]:
        output.zero_()
        for module in sublayer.branch.modules():
            if getattr(module, "weight", None) is output and getattr(module, "bias", None) is not None:
                module.get_parameter("bias").zero_()


def _deepen_stack(old: Stack, new: Stack) -> None:
    """Give the new layers the weights of the top ones, whose sizes suit the stack, and silence them."""
    if isinstance(new.connection, Deepened) and not isinstance(old.connection, Deepened):
        new.connection.own.load_state_dict(old.connection.state_dict())
    for layer, index in zip(
        new.layers[len(old.layers) :], _copied(len(old.layers), len(new.layers)), strict=True
    ):
        if _shapes(old.layers[index]).items() <= _shapes(layer).items():  # DeLighT's blocks differ in size.
            _copy_corners(old.layers[index], layer)
        for sublayer in (each for each in layer.modules() if isinstance(each, Sublayer)):
            _silence(sublayer)
    x = torch.randn(2, 5, old.config.embed_dim, generator=torch.Generator().manual_seed(0))
    before, after = old(x), new(x)
    if not before.isfinite().all():
        raise UserError("the model's encoder gives values that are not finite; deepen an earlier checkpoint")
    if not (after - before).abs().max() <= _TOLERANCE * before.abs().max():
        raise UserError(
            "an extension's sublayer still has an output when the last of its value_weights() is zero, "
            "so new layers would change the logits; make that matrix its last step"
        )


def _copied(depth: int, new_depth: int) -> list[int]:
    """Return the old layer that each new one copies: the top ones, or all of them several times."""
    return [(index - new_depth) % depth for index in range(depth, new_depth)]


@torch.no_grad()
def deepen(checkpoint: store.Checkpoint, layers: int, mix: bool = False) -> store.Checkpoint:
    """Return a model with `layers` encoder layers, and with a learned `mix` of them, that has the same logits."""
    flags = require_ours(checkpoint)
    if checkpoint.kind is Kind.LANGUAGE_MODEL:
        raise UserError(f"{checkpoint.path} is a language model, with no encoder; give a translation model")
    old = restore_model(checkpoint)
    config = old.encoder.stack.config
    depth = len(config.layers)
    if layers < depth or (layers == depth and mix <= config.added.mix):
        raise UserError(f"{checkpoint.path} has {depth} encoder layers already; raise --encoder-layers")
    if layers * max(map(len, config.layers)) > MAX_SUBLAYERS:
        raise UserError(f"{layers:,} layers have over {MAX_SUBLAYERS:,} sublayers; lower --encoder-layers")

    unpruned = layers_of(old.args, "encoder")
    pattern = (*unpruned, *(config.layers[index] for index in _copied(depth, layers)))
    if kept := kept_layers(old.args, "encoder"):
        flags["encoder_layers_to_keep"] = ",".join(map(str, [*kept, *range(len(unpruned), len(pattern))]))
    flags |= {
        "encoder_pattern": format_layers(pattern),
        "encoder_layers": len(pattern),
        "encoder_added_layers": flags.get("encoder_added_layers", 0) + layers - depth,
        "encoder_added_mix": mix or config.added.mix,
    }
    _copy_corners(old, new := _rebuilt(flags))
    for name, stack in new.named_modules():  # ELECTRA's generator has the encoder's pattern too.
        if isinstance(stack, Stack) and not stack.config.causal:
            _deepen_stack(old.get_submodule(name), stack)
    return _checkpoint_of(new, checkpoint)


@torch.no_grad()
def with_decoder_layers(checkpoint: store.Checkpoint, layers: int) -> store.Checkpoint:
    """Return a translation model with only `layers` of its decoder's layers, for a student to start from.

    They are spread from the first to the last. A connection that mixes layers keeps the lowest ones instead.
    """
    flags, old = require_ours(checkpoint), restore_model(checkpoint)
    stack = old.decoder.stack
    if layers >= (depth := len(stack.layers)):
        raise UserError(f"{checkpoint.path} has {depth} decoder layer(s); keep fewer, or use --from")
    if stack.connection.prunable:
        chosen = [round(step * (depth - 1) / max(layers - 1, 1)) for step in range(layers)]
        numbers = kept_layers(old.args, "decoder") or range(depth)
        flags["decoder_layers_to_keep"] = ",".join(str(numbers[index]) for index in chosen)
        stack.keep_layers(chosen)
    else:
        flags |= {"decoder_pattern": format_layers(stack.config.layers[:layers]), "decoder_layers": layers}
    _copy_corners(old, new := _rebuilt(flags))
    return _checkpoint_of(new, checkpoint)
