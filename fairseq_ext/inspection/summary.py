"""The facts about a model. The fields of these classes are the keys of `inspect --json`."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import nn
from tqdm import tqdm

from fairseq_ext.nn import Stack
from fairseq_ext.nn.costs import Lengths, Workload, depth, macs, stack_macs
from fairseq_ext.nn.patterns import format_layers
from fairseq_ext.ordering.matrices import Weights, sites
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Block:
    name: str  # embedding, layer N, positions, connection, norm or output
    sublayers: str
    parameters: int  # a tied tensor counts in the first block that uses it
    macs: int
    depth: int


@dataclass(frozen=True)
class Spectrum:
    """The spectral metrics of one matrix. A grouped matrix has its groups' means, and their standard error."""

    kind: str
    layer: int
    position: int
    shape: tuple[int, ...]
    alpha: float
    sigma: float
    alpha_weighted: float
    log_alpha_norm: float
    log_norm: float
    log_spectral_norm: float
    stable_rank: float


@dataclass(frozen=True)
class StackSummary:
    pattern: str
    connection: str
    normalize_before: bool
    width: int
    parameters: int
    macs: int
    depth: int
    blocks: list[Block]
    mixing_weights: list[list[float | None]] | None  # [readers, L + 1]; None for a weight that is not finite
    spectra: list[Spectrum]

    def describe(self) -> str:
        norm = "pre-norm" if self.normalize_before else "post-norm"
        return f"{self.pattern}, {self.connection}, {norm}, width {self.width}"

    def layers(self) -> int:
        return sum(bool(block.sublayers) for block in self.blocks)

    def readers(self) -> list[str]:
        """Name the layer that each row of the mixing weights feeds."""
        rows = len(self.mixing_weights or ())
        if self.connection == "transparent":
            return [f"decoder {number}" for number in range(1, rows + 1)]
        return [*(f"layer {number}" for number in range(1, rows)), "output"]


@dataclass(frozen=True)
class Summary:
    arch: str
    parameters: int
    macs: int
    depth: int
    vocabulary_sizes: list[int]
    source_length: int | None
    target_length: int
    stacks: dict[str, StackSummary]
    updates: int | None = None  # of a checkpoint
    origin: dict[str, str] | None = None  # the name and licence of the pretrained model that it comes from
    reorderings: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def layers(self) -> str:
        """Count each stack's layers, as in "8 + 2"."""
        return " + ".join(str(stack.layers()) for stack in self.stacks.values())

    def workload(self) -> str:
        """Say which sentence lengths the MACs are counted for."""
        if self.source_length is None:
            return f"{self.target_length} tokens"
        if "decoder" not in self.stacks:
            return f"{self.source_length} tokens"
        return f"{self.source_length} source and {self.target_length} target tokens"


def rounded(weight: float, digits: int) -> str:
    """Write a weight with this many decimals, and without a minus sign if they are all zero."""
    return f"{round(weight, digits) + 0.0:.{digits}f}"


def _blocks(owner: nn.Module, stack: Stack, work: Workload, counted: set[int]) -> Iterator[Block]:
    def parameters(*modules: nn.Module) -> int:
        new = {id(each): each.numel() for m in modules for each in m.parameters() if id(each) not in counted}
        counted.update(new)
        return sum(new.values())

    parts, (by_layer, of_connection) = list(owner.children()), stack_macs(stack, work)
    embed, head = parts[: parts.index(stack)], parts[parts.index(stack) + 1 :]
    yield Block("embedding", "", parameters(*embed), sum(macs(part, work) for part in embed), 0)
    for number, (letters, layer) in enumerate(zip(stack.config.layers, stack.layers, strict=True), 1):
        yield Block(f"layer {number}", letters, parameters(layer), by_layer[number - 1], depth(layer))
    shared = {"positions": stack.position_bias, "connection": stack.connection, "norm": stack.norm}
    for name, module in shared.items():
        cost = of_connection if name == "connection" else 0
        if (count := 0 if module is None else parameters(module)) or cost:
            yield Block(name, "", count, cost, 0)
    if head:
        yield Block("output", "", parameters(*head), sum(macs(part, work) for part in head), 0)


def _mixing_weights(stack: Stack) -> list[list[float | None]] | None:
    weights = stack.connection.mixing_weights()  # [readers, L + 1, channels]
    if weights is None:
        return None
    rows = (weights.detach().float().mean(2) + 0.0).tolist()  # Adding 0 turns a masked -0 into 0.
    return [[weight if math.isfinite(weight) else None for weight in row] for row in rows]


def _spectra(side: str, stack: Stack, weights: Weights) -> list[Spectrum]:
    """Measure the stack's matrices. One whose fit fails is left out, so a diverged model can be inspected."""
    found, failures = [], []
    matrices = [(site, matrix) for site in sites(side, stack) for matrix in site.matrices if matrix.fittable]
    for site, matrix in tqdm(matrices, desc=f"fitting the {side}", unit="matrix", disable=None, leave=False):
        try:
            groups = matrix.measure(weights)
        except UserError as error:
            failures.append(error)
            continue
        names = Spectrum.__annotations__.keys() & vars(groups[0]).keys()
        values = {name: fmean(getattr(group, name) for group in groups) for name in names}
        values["sigma"] = math.hypot(*(group.sigma for group in groups)) / len(groups)
        found.append(Spectrum(matrix.kind, site.layer, site.position, matrix.shape, **values))
    if failures:
        logger.warning("warning: no fit for %d of the %s's matrices: %s", len(failures), side, failures[0])
    return found


def summarize(model: Any, lengths: Lengths, trained: bool = False) -> Summary:
    """Describe a model. Only a `trained` one has its weights read; any other may be on the meta device."""
    source = lengths.src_len_ps if "encoder" in model.sides else None
    counted: set[int] = set()
    stacks = {}
    for side, stack in model.stacks().items():
        config = stack.config
        work = Workload.encoding(lengths.src_len_ps)
        if config.causal:
            work = Workload.decoding(lengths.tgt_len_ps, lengths.src_len_ps)
        blocks = list(_blocks(getattr(model, side), stack, work, counted))
        stacks[side] = StackSummary(
            pattern=format_layers(config.layers),
            connection=f"{config.connection} + dlcl".removeprefix("residual + ")
            if config.added.mix
            else config.connection,
            normalize_before=config.normalize_before,
            width=config.embed_dim,
            parameters=sum(block.parameters for block in blocks),
            macs=sum(block.macs for block in blocks),
            depth=sum(block.depth for block in blocks),
            blocks=blocks,
            mixing_weights=_mixing_weights(stack) if trained else None,
            spectra=_spectra(side, stack, model.state_dict()) if trained else [],
        )
    return Summary(
        arch=model.args.arch,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        macs=sum(stack.macs for stack in stacks.values()),
        depth=sum(stack.depth for stack in stacks.values()),
        vocabulary_sizes=list(model.args.vocabulary_sizes),
        source_length=source,
        target_length=lengths.tgt_len_ps,
        stacks=stacks,
    )
