"""Multiply-accumulates and depth, by the rules of the DeLighT paper (Mehta et al. 2021).

Our parts are counted from their weights and shapes. An extension's parts are run under torch's FLOP counter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections import CONNECTIONS
from fairseq_ext.nn.connections.base import BoundLayer
from fairseq_ext.nn.connections.deepened import build_connection
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.norms import QkNorm
from fairseq_ext.nn.positions import Positions
from fairseq_ext.nn.stack import Stack
from fairseq_ext.nn.sublayers import SUBLAYERS
from fairseq_ext.nn.sublayers.attention import CrossAttention, SelfAttention
from fairseq_ext.nn.sublayers.convolution import DynamicConvolution
from fairseq_ext.nn.sublayers.delight import DExTra
from fairseq_ext.nn.sublayers.supernet import Choice
from fairseq_ext.utils.options import POSITIVE, option

FREE = (QkNorm, Positions, nn.LayerNorm, nn.RMSNorm, nn.PReLU, nn.Embedding)


@dataclass(frozen=True)
class Lengths:
    """The sentence that MACs are counted for, under the flag names of DeLighT's authors."""

    changes = "nothing"

    src_len_ps: int = option(20, "source tokens to count MACs for", rule=POSITIVE)
    tgt_len_ps: int = option(20, "target tokens to count MACs for", rule=POSITIVE)


@dataclass(frozen=True)
class Workload:
    """What a stack computes for one sentence."""

    tokens: int
    pairs: int  # of a query and a key, in self-attention
    memory_tokens: int = 0
    memory_pairs: int = 0
    passes: int = 1

    @classmethod
    def encoding(cls, length: int) -> "Workload":
        return cls(length, length**2)

    @classmethod
    def decoding(cls, length: int, source_length: int) -> "Workload":
        """Count decoding without a cache: step t pays for t tokens, and projects the whole source again."""
        tokens = length * (length + 1) // 2
        pairs = tokens * (2 * length + 1) // 3  # the sum of t^2
        return cls(tokens, pairs, length * source_length, tokens * source_length, length)


def _weights(module: nn.Module) -> int:
    """Count the weights and biases that each token meets. A tied one counts wherever it is used."""
    direct = 0 if isinstance(module, FREE) else sum(each.numel() for each in module.parameters(recurse=False))
    return direct + sum(map(_weights, module.children()))


@singledispatch
def macs(module: nn.Module, work: Workload) -> int:
    return _weights(module) * work.tokens


@macs.register
def _(module: SelfAttention, work: Workload) -> int:
    return _weights(module) * work.tokens + 2 * module.inner_dim * work.pairs


@macs.register
def _(module: CrossAttention, work: Workload) -> int:
    on_memory = _weights(module.kv)
    projections = (_weights(module) - on_memory) * work.tokens + on_memory * work.memory_tokens
    return projections + 2 * module.inner_dim * work.memory_pairs


@macs.register
def _(module: DynamicConvolution, work: Workload) -> int:
    return (_weights(module) + module.kernel_size * module.out.in_features) * work.tokens


def _measured(run: Callable[[Tensor], object], dim: int, work: Workload) -> int:
    """Count the matrix products of `run` on [1, T, dim], from three short passes and a parabola through them."""
    from torch.utils.flop_counter import FlopCounterMode  # It is slow to import.

    with_bias = {torch.ops.aten.addmm: lambda _, a, b, **__: 2 * a[0] * (a[1] + 1) * b[1]}
    counts = []
    for length in 1, 2, 3:
        with (
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=with_bias) as counter,
        ):
            run(torch.zeros(1, length, dim))
        counts.append(counter.get_total_flops() // 2)
    per_pair = (counts[2] - 2 * counts[1] + counts[0]) // 2
    per_token = counts[1] - counts[0] - 3 * per_pair
    return (counts[0] - per_token - per_pair) * work.passes + per_token * work.tokens + per_pair * work.pairs


def _sublayer_macs(sublayer: Any, config: StackConfig, work: Workload) -> int:
    if isinstance(sublayer, Choice):  # A supernet is charged for its average path.
        return sum(_sublayer_macs(each, config, work) for each in sublayer.values()) // len(sublayer)
    if sublayer.letter not in SUBLAYERS.providers:
        return sum(macs(part, work) for part in (sublayer.conv, sublayer.branch) if part is not None)
    branch = SUBLAYERS[sublayer.letter].build(config, sublayer.ordinal).eval()
    memory = (
        torch.zeros(1, work.memory_pairs // work.tokens, config.memory_dim) if config.memory_dim else None
    )
    measured = _measured(lambda x: branch(x, Context(memory=memory)), config.embed_dim, work)
    return max(measured, macs(branch, work))  # The counter misses weights that act element by element.


def _run_connection(connection: Any, costs: list[list[int]], x: Tensor) -> list[int]:
    """Run a connection over stand-ins for sublayers of these `costs`. Return what it spends in each layer."""
    spent: list[int] = []

    def charge(called: Any, x: Tensor, *_: Any) -> Tensor:
        spent[-1] += sum(each.active.cost for each in called) if isinstance(called, list) else called.cost
        return x.clone()

    read = connection.begin()
    x, first = read(x), 0
    for layer in costs:
        spent.append(0)
        stand_ins = [SimpleNamespace(active=SimpleNamespace(cost=cost, norm=nn.Identity())) for cost in layer]
        x = read(connection.step(BoundLayer(stand_ins, first, Context(), charge), x, read))
        first += len(layer)
    return spent


@torch.no_grad()
def stack_macs(stack: Stack, work: Workload) -> tuple[list[int], int]:
    """Count the MACs of each layer, as often as it runs, and those of the connection itself."""
    config = stack.config
    with (
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):  # Extensions' parts are built anew, to be run.
        costs = [[_sublayer_macs(each, config, work) for each in layer.children()] for layer in stack.layers]
        if config.connection not in CONNECTIONS.providers:  # Ours only form weighted sums, which are free.
            calls = [stack.connection.calls] * (len(costs) - config.added.layers) + [1] * config.added.layers
            return [count * sum(layer) for count, layer in zip(calls, costs, strict=True)], 0
        run = partial(_run_connection, build_connection(config).eval(), costs)
        return run(torch.zeros(1, 1, config.embed_dim)), _measured(run, config.embed_dim, work)


@singledispatch
def depth(module: nn.Module) -> int:
    """Count the learnable layers in sequence."""
    direct = sum(each.dim() > 1 and name != "bias" for name, each in module.named_parameters(recurse=False))
    return direct + sum(map(depth, module.children()))


@depth.register
def _(module: Positions) -> int:
    return 0


@depth.register
def _(module: Choice) -> int:
    return max(map(depth, module.values()))


@depth.register
def _(module: CrossAttention) -> int:
    return depth(module.q) + depth(module.out)  # Keys and values are projected beside the queries.


@depth.register
def _(module: DExTra) -> int:
    return len(module.group_layers)  # The paper leaves out the two dense layers of its code.
