"""Writing a model's graphs into a folder, with either tracer."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fairseq_ext.decoding.graphs import operators, tracing
from fairseq_ext.decoding.graphs.recorder import Weights, record
from fairseq_ext.decoding.graphs.search_loop import write_searches
from fairseq_ext.decoding.onnx_engine.folder import PROJECTION, WEIGHTS
from fairseq_ext.decoding.torch_engine.int8 import quantized
from fairseq_ext.utils.defaults import EOS

_BATCH, _WIDTH, _LENGTH, _COLUMNS = 11, 13, 19, 23  # primes that a model's own sizes are seldom multiples of
Named = dict[str, tuple[Tensor, Collection[int]]]  # each input tensor, with its dynamic axes


class Function(NamedTuple):
    """A module to trace, with example inputs."""

    module: nn.Module
    inputs: tuple[Any, ...]
    named: Named


Tracer = Callable[[dict[str, Function], Path], None]  # It writes a graph for each function.


def _example(model: Any, batch: int, length: int, width: int, steps: int) -> tuple[Any, ...]:
    """Return example inputs for a step. torch would take sizes of 0 or 1 for fixed ones."""
    source, beams = torch.full((batch, length), EOS), torch.zeros(batch, width, dtype=torch.long)
    memory, cache = tracing.first_step(model, source)
    encoded, pasts = tracing.encoded(memory, cache), cache.presents
    step = tracing.Step(model, len(memory.states))
    for position in range(1, steps + 1):
        features, *outputs = step(beams, beams, torch.tensor([position]), encoded, pasts)
        pasts = outputs[: len(pasts)]
    copies = ([each.clone(memory_format=torch.contiguous_format) for each in row] for row in (encoded, pasts))
    return source, beams, *copies, features, step, cache.pasts


def _numbered(name: str, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> Named:
    """Name these inputs. Their dynamic axes are those in which they differ from their counterparts in `others`."""
    return {
        f"{name}_{index}": (
            tensor,
            [axis for axis in range(other.dim()) if tensor.size(axis) != other.size(axis)],
        )
        for index, (tensor, other) in enumerate(zip(tensors, others, strict=True))
    }


def _plain(module: nn.Module, **named: tuple[Tensor, Collection[int]]) -> Function:
    return Function(module, tuple(tensor for tensor, _ in named.values()), named)


def _shortlist(projection: nn.Linear, features: Tensor, int8: bool, folder: Path) -> Function:
    """Write the projection as tables with a row for each word, and return the output layer for a part of them."""
    tables = {"weight": projection.weight.detach()}
    if int8:
        tables["weight"], tables["scales"] = quantized(projection.weight)
    if projection.bias is not None:
        tables["bias"] = projection.bias.detach()
    arrays: dict[str, Any] = {name: each.numpy() for name, each in tables.items()}
    np.savez(folder / PROJECTION, **arrays)
    parts = {name: each.new_zeros(*each.shape[1:], _COLUMNS) for name, each in tables.items()}
    mask = torch.zeros(len(features), 1, _COLUMNS)
    named: Named = {"features": (features, (0, 1)), "mask": (mask, (0, 2))}
    named |= {name: (part, [part.dim() - 1]) for name, part in parts.items()}
    return Function(operators.ShortOutput(), (features, mask, parts), named)


def write_recorded(functions: dict[str, Function], folder: Path) -> None:
    """Trace with the recorder, which may raise `Unrecordable`."""
    with (folder / WEIGHTS).open("wb") as stream:
        weights = Weights(stream)
        for name, function in functions.items():
            onnx.save(record(*function, (_BATCH, _WIDTH, _LENGTH), weights), folder / f"{name}.onnx")


@torch.inference_mode(False)
@torch.no_grad()
def write_graphs(
    model: Any,
    folder: Path,
    precision: str,
    shortlist: bool,
    tracer: Tracer = write_recorded,
) -> list[list[int]]:
    """Write all graphs. Return the shape of each past before the first step, without its first axis."""
    traced, projection = operators.for_tracing(model, precision)
    length = min(_LENGTH, model.encoder.max_positions())
    source, tokens, encoded, pasts, features, step, first = _example(traced, _BATCH, length, _WIDTH, 1)
    _, _, other_encoded, other_pasts, *_ = _example(traced, 2, length - 1, 2, 2)
    parents, position, both = tokens.clone(), torch.tensor([2]), (0, 1)
    named: Named = {"tokens": (tokens, both), "parents": (parents, both), "position": (position, ())}
    named |= _numbered("encoded", encoded, other_encoded) | _numbered("past", pasts, other_pasts)
    functions = {
        "encoder": _plain(tracing.Encoding(traced), source=(source, both)),
        "decoder": Function(step, (tokens, parents, position, encoded, pasts), named),
        "output": _plain(tracing.Output(traced), features=(features, both)),
    }
    if shortlist and projection is not None:
        functions["shortlist"] = _shortlist(projection, features, precision != "float32", folder)
    tracer(functions, folder)
    write_searches(folder)
    return [list(past.shape[1:]) for past in first]
