"""The one stack behind every encoder, decoder and language model."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairseq_ext.nn.cache import Cache
from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections import CONNECTIONS
from fairseq_ext.nn.connections.base import BoundLayer
from fairseq_ext.nn.connections.deepened import before_deepening, build_connection
from fairseq_ext.nn.context import Context, padding_bias
from fairseq_ext.nn.ops.norms import NORMS, build_norm
from fairseq_ext.nn.packing import Packed
from fairseq_ext.nn.positions import POSITIONS, BucketBias, positions_of
from fairseq_ext.nn.sublayers import SUBLAYERS, Layer, Sublayer
from fairseq_ext.nn.sublayers.supernet import OPEN, Choice, pattern_letters
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import check_options

_MOST_SHAPES = 1024


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*parameters)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(torch.zeros_like, ctx.saved_tensors)


def with_zero_gradients(x: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Return x, with zero gradients for parameters that the pass left out. DDP would wait for them otherwise."""
    return _ZeroGradients.apply(x, *parameters)


@functools.cache
def _compiled(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile one function for all layers, so that layers of one shape share their kernels."""
    from torch._dynamo import config

    compiled = torch.compile(forward, dynamic=True)

    def run(*inputs: Any) -> Tensor:
        # Each shape of layer counts as a recompilation, and torch would give up after eight.
        with config.patch(cache_size_limit=_MOST_SHAPES, accumulated_cache_size_limit=_MOST_SHAPES):
            return compiled(*inputs)

    return run


def _check(config: StackConfig) -> None:
    for part in config, config.dlcl, config.delight, config.added, *config.extensions:
        check_options(part, config.side)
    positions_of(config)
    letters = set("".join(config.layers))
    if not letters or not letters <= set(pattern_letters()):
        raise UserError(
            f"the {config.side}'s layers must be made of the letters {', '.join(pattern_letters())}"
        )
    if config.added.layers >= len(config.layers):
        raise UserError(f"--encoder-added-layers must be below the {len(config.layers)} layers; lower it")
    if config.memory_dim is not None and "x" not in letters:
        raise UserError("--decoder-pattern has no x, so it would never read the source; add one")


class Stack(nn.Module):
    """Layers of sublayers, joined by a connection."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        _check(config)
        self.config = config
        self.layerdrop_seed: int | None = None  # If set, it alone decides which layers are skipped.
        self.memory_rows: list[int] | None = None  # the entries of `memory` that pruning left in use
        self.connection = build_connection(config)
        own = before_deepening(config)
        configs = [own] * len(own.layers) + [
            dataclasses.replace(own, normalize_before=True)
        ] * config.added.layers
        ordinals: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self.layers = nn.ModuleList(
            Layer(
                Choice(each, next(ordinals[letter]), self.connection)
                if letter == OPEN
                else Sublayer(letter, each, next(ordinals[letter]), self.connection)
                for letter in letters
            )
            for letters, each in zip(config.layers, configs, strict=True)
        )
        self.position_bias = BucketBias(config) if config.positions == "bucketed" else None
        self.norm = build_norm(config) if config.normalize_before and config.final_norm else nn.Identity()

    def forward(
        self,
        x: Tensor,
        padding: Tensor | None = None,
        *,
        memory: Sequence[Tensor] = (),
        memory_padding: Tensor | None = None,
        cache: Cache | None = None,
        alignments: list[Tensor] | None = None,
        packed: Packed | None = None,
    ) -> Tensor:
        """[B, T, d] -> [B, T, d]; under transparent attention [readers, B, T, d].

        `padding` [B, T] and `memory_padding` [B, S] are True at pads. A causal stack must be padded on the
        right, and needs no mask. `memory` holds one [B, S, memory_dim], or one for each layer with an x.
        A `packed` pass needs no masks, and its tensors are [1, N, d].
        """
        if self.config.causal:
            padding = None
        memory_bias = padding_bias(memory_padding, x.dtype)
        if cache is not None and memory_bias is not None:  # The mask must follow the cache's sentences.
            memory_bias = cache.constant(self, memory_bias.clone)
        bias = padding_bias(padding, x.dtype) if cache is None else cache.bias
        packing, length = None, x.size(1)
        if packed:
            packing = packed.target if self.config.causal else packed.source
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
            bias, length = packing.bias(packing, self.config.causal, dtype), packing.length
            memory_bias = packing.bias(packed.source, False, dtype) if memory else None
        context = Context(
            padding=padding,
            bias=bias,
            position_bias=None if self.position_bias is None else self.position_bias(length, bias, cache),
            memory=memory[0] if memory else None,
            memory_bias=memory_bias,
            cache=cache,
            alignments=alignments,
            packing=packing,
            memory_packing=packed.source if packed else None,
        )
        memories = iter(memory if self.memory_rows is None else (memory[row] for row in self.memory_rows))
        read = self.connection.begin()
        x, sublayers = read(x), 0
        for layer, letters, skipped in zip(self.layers, self.config.layers, self._skipped(), strict=True):
            if len(memory) > 1 and "x" in letters:
                context = dataclasses.replace(context, memory=next(memories))
            if skipped:
                x = read(self._skip(layer, x, context))
            else:
                x = read(self.connection.step(BoundLayer(layer, sublayers, context, self._run), x, read))
            sublayers += len(letters)
        return self.norm(x)

    @property
    def packs(self) -> bool:
        """Whether the stack takes packed sentences. An extension's parts expect one sentence a row."""
        config = self.config
        parts = (
            (SUBLAYERS, "".join(config.layers) + config.candidates),
            (CONNECTIONS, [config.connection]),
            (POSITIONS, [config.positions]),
            (NORMS, [config.norm_type]),
        )
        return not (config.compile_layers or any(table.providers_of(names) for table, names in parts))

    def _run(self, module: nn.Module, *inputs: Any) -> Tensor:
        """Call a layer or a sublayer; in training, compiled or recomputed if the config says so."""
        if not (self.training and torch.is_grad_enabled()):
            return module(*inputs)
        run = (
            functools.partial(_compiled(type(module).forward), module)
            if self.config.compile_layers
            else module
        )
        return (
            checkpoint(run, *inputs, use_reentrant=False)
            if self.config.checkpoint_activations
            else run(*inputs)
        )

    def _skip(self, layer: nn.Module, x: Tensor, context: Context) -> Tensor:
        """Skip a layer under LayerDrop. What layers share gets zero gradients too, in case no layer runs."""
        shared = [each for each in (context.memory, context.position_bias) if each is not None]
        return with_zero_gradients(x, [*layer.parameters(), *self.connection.parameters(), *shared])

    def _skipped(self) -> list[bool]:
        if not (self.training and self.config.layerdrop):
            return [False] * len(self.layers)
        generator = (
            None if self.layerdrop_seed is None else torch.Generator().manual_seed(self.layerdrop_seed)
        )
        return (torch.rand(len(self.layers), generator=generator) < self.config.layerdrop).tolist()

    def keep_layers(self, indices: Sequence[int]) -> None:
        """Prune to these layers, counted from 0, as after training with LayerDrop."""
        flag = f"--{self.config.side}-layers-to-keep"
        if not self.connection.prunable:
            raise UserError(f"{flag} cannot prune under {self.config.connection}, which mixes all layers")
        if not indices or not all(0 <= index < len(self.layers) for index in indices):
            raise UserError(f"{flag} takes layer numbers from 0 to {len(self.layers) - 1}")
        readers = [index for index, letters in enumerate(self.config.layers) if "x" in letters]
        self.memory_rows = [readers.index(index) for index in indices if index in readers]
        own = len(self.layers) - self.config.added.layers
        added = dataclasses.replace(self.config.added, layers=sum(index >= own for index in indices))
        self.connection.keep_layers(indices)
        self.layers = nn.ModuleList(self.layers[index] for index in indices)
        layers = tuple(self.config.layers[index] for index in indices)
        self.config = dataclasses.replace(self.config, layers=layers, added=added)

    def added_parameters(self) -> list[nn.Parameter]:
        """List the parameters that `fairseq-ext deepen` added."""
        layers = self.layers[len(self.layers) - self.config.added.layers :]
        return [
            *layers.parameters(),
            *(self.connection.get_submodule("mix").parameters() if self.config.added.mix else ()),
        ]
