"""`--optimizer fused_muon`: Muon for the hidden matrices, and Adam for everything else.

    m = 0.95 m + 0.05 g,   u = 0.05 g + 0.95 m,   W = (1 - lr wd) W - lr s orthogonalize(u)

s = 0.2 sqrt(the longer side) is Moonlight's scale, which gives an update about the size of Adam's, so that one
--lr serves both. Every layer adds its update to the residual stream, so with --muon-depth N, s is multiplied by
N / L for the output matrices of a stack of L > N layers. Each rank orthogonalises a share of the matrices, and
keeps all of the state.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from fairseq.optim import FairseqOptimizer
from fairseq.optim.adam import FairseqAdamConfig
from torch import Tensor, nn

from fairseq_ext.nn import Branch, DExTra, Stack
from fairseq_ext.nn.ops.orthogonal import STEPS, orthogonalize
from fairseq_ext.nn.sublayers.delight import GroupLinear
from fairseq_ext.training.exchange import Exchange
from fairseq_ext.training.optimizers.adam import PerParameterAdam, TorchAdam
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import NATURAL, POSITIVE, RATE, check_rule

_BATCH_ELEMENTS = 1 << 24  # bounds the memory of one batched product
_CPU_BATCH_ELEMENTS = 1 << 19  # keeps it in the cache
_RULES = {"muon_momentum": RATE, "muon_steps": POSITIVE, "muon_lr_scale": POSITIVE, "muon_depth": NATURAL}


class Matrices(NamedTuple):
    """Marks a parameter as this many matrices, one above the other."""

    number: int
    depth: int = 1  # For a sublayer's output matrix, this is the number of layers in its stack.


def mark_matrices(model: nn.Module) -> None:
    """Mark the projections in sublayers and DExTra units for Muon. Fused and grouped ones count apart."""
    depths = {
        branch.value_weights()[-1]: len(stack.layers)
        for stack in model.modules()
        if isinstance(stack, Stack)
        for branch in stack.modules()
        if isinstance(branch, Branch)
    }
    for owner in model.modules():
        for module in owner.modules() if isinstance(owner, Branch | DExTra) else ():
            if isinstance(module, nn.Linear | GroupLinear):
                count = (
                    len(module.weight)
                    if isinstance(module, GroupLinear)
                    else len(getattr(module, "parts", ()))
                )
                # param_group is the one attribute that fairseq's float32 copies inherit.
                vars(module.weight)["param_group"] = Matrices(count or 1, depths.get(module.weight, 1))


def _stacked(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A view [count, m, n] of a tensor in the shape of this parameter."""
    return tensor.view(vars(parameter)["param_group"].number, -1, tensor.size(-1))


def _is_matrix(parameter: Tensor) -> bool:
    return isinstance(getattr(parameter, "param_group", None), Matrices)


class MuonAndAdam(TorchAdam):
    """One group in the model's order, with Muon's momentum under Adam's key, as reordering expects."""

    supports_flat_params = False
    bf16 = False  # whether a CPU iterates in bfloat16, as a GPU always does
    exchange: Exchange | None = None
    depth = math.inf  # the most layers whose output matrices take a whole step

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        everything = group["params"]
        if matrices := [each for each in everything if _is_matrix(each) and each.grad is not None]:
            self._muon(matrices, group)
        group["params"] = [each for each in everything if not _is_matrix(each)]
        try:
            return super().step(closure)
        finally:
            group["params"] = everything

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:  # torch's Adam looks for a step count when it loads a state
                self.state[weight].update(step=weight.new_zeros(()), exp_avg=torch.zeros_like(weight))
        momentum, rate = group["muon_momentum"], group["lr"] * group["muon_lr_scale"]
        momenta = [self.state[each]["exp_avg"] for each in weights]
        torch._foreach_lerp_(momenta, [each.grad for each in weights], 1 - momentum)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        dtype = torch.bfloat16 if self.bf16 or not weights[0].is_cpu else weights[0].dtype
        kinds = defaultdict(list)  # The weights of one kind have one shape and one step.
        for weight in weights:
            kinds[_stacked(weight, weight).shape[1:], weight.param_group.depth].append(weight)

        def apply(alike: list[Any], updates: list[Tensor]) -> None:
            step = rate * 0.2 * math.sqrt(max(_stacked(alike[0], alike[0]).shape[1:]))
            torch._foreach_add_(alike, updates, alpha=-step * min(self.depth / alike[0].param_group.depth, 1))

        if not (exchange := self.exchange):
            for alike in kinds.values():
                for batch, updates in self._updates(alike, group, dtype):
                    apply(batch, updates)
            return
        with exchange.gathering(weights, dtype) as views:
            gathered = dict(zip(weights, views, strict=True))
            for alike in _share(kinds.values(), exchange):
                for batch, updates in self._updates(alike, group, dtype):
                    torch._foreach_copy_([gathered[each] for each in batch], updates)
        for alike in kinds.values():
            apply(alike, [gathered[each] for each in alike])

    def _updates(
        self, alike: list[Any], group: dict[str, Any], dtype: torch.dtype
    ) -> Iterator[tuple[list[Any], list[Tensor]]]:
        """Yield batches of these weights, whose matrices have one shape, with their orthogonalised directions."""
        elements = _CPU_BATCH_ELEMENTS if alike[0].is_cpu else _BATCH_ELEMENTS
        size = max(elements // max(each.numel() for each in alike), 1)
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            momenta = [self.state[each]["exp_avg"] for each in batch]
            directions = torch._foreach_lerp([each.grad for each in batch], momenta, group["muon_momentum"])
            stacked = list(map(_stacked, batch, directions))
            matrices = torch.cat(stacked) if len(stacked) > 1 else stacked[0]
            updates = orthogonalize(matrices.to(dtype), group["muon_steps"]).split(list(map(len, stacked)))
            yield batch, [update.view_as(each) for update, each in zip(updates, batch, strict=True)]


def _share(groups: Iterable[list[Any]], exchange: Exchange) -> Iterator[list[Any]]:
    """Yield this rank's part of each group of weights. A weight goes to the rank with the least work so far."""
    work = [0] * exchange.ranks
    for alike in groups:
        mine = []
        for weight in alike:
            rank = work.index(min(work))
            work[rank] += weight.numel() * min(_stacked(weight, weight).shape[1:])
            mine += [weight] * (rank == exchange.rank)
        if mine:
            yield mine


@dataclass
class FusedMuonConfig(FairseqAdamConfig):
    muon_momentum: float = field(default=0.95, metadata={"help": "Nesterov momentum of the hidden matrices"})
    muon_steps: int = field(
        default=STEPS, metadata={"help": "Newton-Schulz steps; fewer are faster and rougher"}
    )
    muon_lr_scale: float = field(default=1.0, metadata={"help": "factor on --lr for the hidden matrices"})
    muon_depth: int = field(
        default=0,
        metadata={
            "help": "in a stack of L layers, L above this N, output matrices take N/L of a step; 0 is off"
        },
    )


class FusedMuon(PerParameterAdam):
    prepare_model = staticmethod(mark_matrices)

    @classmethod
    def check_training(cls, cfg: Any, model: Any) -> None:
        super().check_training(cfg, model)
        for name, rule in _RULES.items():
            check_rule(name, rule, cfg.optimizer[name])
        if cfg.optimization.use_bmuf or cfg.distributed_training.zero_sharding == "os":
            raise UserError(
                "--optimizer fused_muon works with neither --use-bmuf nor --zero-sharding; drop one"
            )
        mark_matrices(model)
        if not any(map(_is_matrix, model.parameters())):
            raise UserError(
                "--optimizer fused_muon needs an architecture of fairseq-ext; use one, or fused_adam"
            )

    def __init__(self, cfg: FusedMuonConfig, params: Iterable[Any]) -> None:
        FairseqOptimizer.__init__(self, cfg)
        self._optimizer = MuonAndAdam(params, fused=True, **super().optimizer_config)
        self._optimizer.param_groups[0].update(self.optimizer_config)
        self._optimizer.depth = cfg.muon_depth or math.inf

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return super().optimizer_config | {
            name: getattr(self.cfg, name) for name in ("muon_momentum", "muon_steps", "muon_lr_scale")
        }
