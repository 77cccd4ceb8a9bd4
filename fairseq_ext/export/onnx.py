"""Any translation model as a folder of ONNX graphs, which is checked against the model as it is written."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # noqa: F401  # If it is missing, the user hears so before the tracing.
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from tqdm import tqdm

from fairseq_ext.config.provenance import check_cached_step, extension_fingerprints
from fairseq_ext.decoding.onnx_engine import folder as onnx_folder
from fairseq_ext.decoding.onnx_engine.engine import OnnxEngine
from fairseq_ext.decoding.search import Engine, Rules, SearchConfig, padded
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.int8 import quantized
from fairseq_ext.export import operators, tracing
from fairseq_ext.export.candidates import write_candidates
from fairseq_ext.export.search_loop import write_searches
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import EOS, FIRST_ID
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError

OPSET = 23
TOLERANCE = 1e-3  # on a token's log-probability, in float32
INT8_TOLERANCE = 0.2  # on the mean divergence of a step's distribution, in nats; sound models stay far below
_LARGEST_FILE = 1_500_000_000  # bytes of weights; ONNX's own limit is 2 GB
_PROBE_LENGTHS, _PROBE_STEPS, _PROBE_BEAM = (22, 1, 10, 15), 12, 3
_DYNAMIC = torch.export.Dim.AUTO


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(max(before := logging.root.manager.disable, logging.WARNING))
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _skip_idle_reshapes(graph: Any) -> None:
    """Bypass chains of reshapes that end in their first shape. A view is free in torch, but an operator here."""
    for node in graph:
        origin = result = node.outputs[0]
        while origin.producer() is not None and origin.producer().op_type == "Reshape":
            origin = origin.producer().inputs[0]
            if result.shape and not result.is_graph_output() and origin.shape == result.shape:
                result.replace_all_uses_with(origin)


def _trace(path: Path, module: nn.Module, inputs: tuple[Any, ...], shapes: Any, names: Sequence[str]) -> None:
    """Trace a module into a file. `names` are those of its inputs, and unused inputs are left out."""
    try:
        exported = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes, strict=False)
        program = torch.onnx.export(
            exported, input_names=names, opset_version=OPSET, dynamo=True, verbose=False
        )
    except Exception as error:  # An extension's module may raise anything.
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise UserError(f"torch cannot trace this model's {path.stem}: {cause}") from error
    assert program
    _skip_idle_reshapes(graph := program.model.graph)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    for value in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        graph.inputs.remove(value)
    for part in graph, *graph, *graph.inputs, *graph.outputs:  # Their metadata holds local paths.
        part.metadata_props.clear()
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)
    program.save(path, external_data=size > _LARGEST_FILE)


def _sized(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[dict[int, Any]]:
    """Mark as dynamic the axes in which each tensor differs from its counterpart in `others`."""
    return [
        {axis: _DYNAMIC for axis, size in enumerate(tensor.shape) if size != other.size(axis)}
        for tensor, other in zip(tensors, others, strict=True)
    ]


def _example(model: Any, batch: int, length: int, width: int, steps: int) -> tuple[Any, ...]:
    """Return example inputs for a step. torch would take sizes of 0 or 1 for fixed ones."""
    source, beams = torch.full((batch, length), EOS), torch.zeros(batch, width, dtype=torch.long)
    memory, cache = tracing.first_step(model, source)
    encoded, pasts = tracing.Encoding(model)(source), cache.presents
    step = tracing.Step(model, len(memory.states))
    for position in range(1, steps + 1):
        features, *outputs = step(beams, beams, torch.tensor([position]), encoded, pasts)
        pasts = outputs[: len(pasts)]
    return source, beams, [each.contiguous() for each in encoded], pasts, features


def _write_graphs(model: Any, folder: Path, precision: str, shortlist: bool) -> list[list[int]]:
    """Write all graphs. Return the shape of each past before the first step, without its first axis."""
    projection, traced = model.decoder.output_projection, operators.for_tracing(model, precision)
    length = min(7, model.encoder.max_positions())
    source, beams, encoded, pasts, features = _example(traced, 5, length, 3, 1)
    _, _, other_encoded, other_pasts, _ = _example(traced, 2, length - 1, 2, 2)
    memory, first = tracing.first_step(traced, source)
    both, batch = {0: _DYNAMIC, 1: _DYNAMIC}, {0: _DYNAMIC}
    names = ["tokens", "parents", "position", *(f"encoded_{index}" for index in range(len(encoded)))]
    names += [f"past_{index}" for index in range(len(pasts))]
    graphs: dict[str, tuple[Any, ...]] = {  # module, example inputs, their dynamic axes, their names
        "encoder": (tracing.Encoding(traced), (source,), (both,), ["source"]),
        "decoder": (
            tracing.Step(traced, len(memory.states)),
            (beams, beams.clone(), torch.tensor([2]), encoded, pasts),
            (both, both, {}, _sized(encoded, other_encoded), _sized(pasts, other_pasts)),
            names,
        ),
        "output": (tracing.Output(traced), (features,), (both,), ["features"]),
    }
    if shortlist and projection is not None:
        weight = projection.weight.detach()
        weight, *scales = (weight,) if precision == "float32" else quantized(weight)
        np.savez(folder / onnx_folder.PROJECTION, *(each.numpy() for each in (weight, *scales)))
        table = weight[:6].T.contiguous(), *(each[:6].clone() for each in scales)
        inputs = features, torch.zeros(5, 1, 6), *table
        shapes = both, batch | {2: _DYNAMIC}, {1: _DYNAMIC}, batch
        names = ["features", "mask", "weight", "scales"]
        graphs["shortlist"] = operators.ShortOutput(), inputs, shapes[: len(inputs)], names[: len(inputs)]
    for name in tqdm(graphs, "tracing", unit="graph", disable=None, leave=False):
        _trace(folder / f"{name}.onnx", *graphs[name])
    write_candidates(folder / "candidates.onnx")
    write_searches(folder)
    return [list(past.shape[1:]) for past in first.pasts]


def _probe_source(engine: Engine, words: int, chance: np.random.Generator) -> np.ndarray:
    rows = [chance.integers(FIRST_ID, words, min(n, engine.max_positions[0] - 1)) for n in _PROBE_LENGTHS]
    return padded([(*row, EOS) for row in rows], left=True)


def _probe(engine: Engine, sizes: Sequence[int], shortlist: Shortlist | None) -> np.ndarray:
    """Return log-probabilities along random paths, with padding, beams that trade places and a sentence that leaves."""
    chance = np.random.default_rng(0)
    source, steps = _probe_source(engine, sizes[0], chance), min(_PROBE_STEPS, engine.max_positions[1])
    config = SearchConfig(_PROBE_BEAM, steps, allowed=shortlist and shortlist.allowed(source))
    decoder, paths, found = engine.decoder(source, config), np.full((len(source), 1, 1), EOS), []
    columns = np.arange(len(config.allowed.tokens) if config.allowed else sizes[1])
    for step in range(steps):
        decoder.step(Rules(config, paths, config.limits_of(len(paths))))
        found.append(decoder.at(np.tile(columns, (*paths.shape[:2], 1))).reshape(-1, len(columns)))
        kept = np.array([0, 3, 2]) if step == 2 else np.arange(len(paths))
        decoder.regroup(
            kept if step == 2 else None, chance.integers(0, paths.shape[1], (len(kept), _PROBE_BEAM))
        )
        paths = chance.integers(FIRST_ID, sizes[1], (len(kept), _PROBE_BEAM, 1))
    return np.concatenate(found)


def _check_search(engine: OnnxEngine, words: int, int8: bool) -> None:
    """Check that single steps give the scores that the search graph gives its own hypotheses."""
    source = _probe_source(engine, words, np.random.default_rng(0))[:1]
    config = SearchConfig(2, min(_PROBE_STEPS, engine.max_positions[1] - 1))
    for found in (engine.whole_search(source, config) or [[]])[0]:
        gap = np.abs(engine.score(source, found.tokens[None])[0] - found.token_scores).mean()
        if not gap <= (INT8_TOLERANCE if int8 else TOLERANCE):
            raise UserError(
                f"the search graph's scores are off by {gap:.2g}; report this, with the model's flags"
            )


def _whom_to_tell(model: Any) -> str:
    if extensions := " or ".join(extension_fingerprints(vars(model.args))):
        return f"check that {extensions} keeps its state in the cache, and does not branch on a tensor's size"
    return "report this, with the model's flags"


def _check(model: Any, folder: Path, sizes: Sequence[int], int8: bool, shortlist: Shortlist | None) -> float:
    engines = TorchEngine([model], torch.device("cpu")), OnnxEngine([onnx_folder.read_folder(folder)])
    gaps = []
    for listed in [None, *filter(None, [shortlist])]:
        ours, theirs = (_probe(engine, sizes, listed) for engine in engines)
        possible = ours != -np.inf
        gap, weights = np.abs(ours[possible] - theirs[possible]), np.exp(ours[possible])
        divergence = weights @ (ours[possible] - theirs[possible]) / len(ours)
        if not (divergence <= INT8_TOLERANCE if int8 else gap.max() <= TOLERANCE):  # NaN fails too.
            fix = "export in float32" if int8 else _whom_to_tell(model)
            fix = "training has diverged" if np.isnan(ours).any() else fix
            raise UserError(
                f"the graphs' log-probabilities differ from the model's by up to {gap.max():.2g}; {fix}"
            )
        gaps.append(float(gap.max()))
    _check_search(engines[1], sizes[0], int8)
    return max(gaps)


def write_onnx(
    model: Any,
    codecs: Sequence[Codec],
    folder: Path,
    precision: str = "float32",
    shortlist: Shortlist | None = None,
    splits_sentences: bool = False,
    length_ratio: float = Decoding.max_len_a,
    generation: dict[str, Any] | None = None,
) -> float:
    """Fill the empty `folder`, and return the largest difference in log-probability that it showed against `model`.

    `precision` is float32, int8, or int8-output, which quantises only the projection onto the vocabulary.
    """
    if precision == "int8-output" and model.decoder.output_projection is None:
        raise UserError("an adaptive softmax has no one output projection for int8-output; use --int8")
    if torch.__version__ < "2.9":
        raise UserError(
            f"--format onnx needs torch 2.9 or later, and this is {torch.__version__}; upgrade it"
        )
    sizes = [FIRST_ID + len(codec.symbols) for codec in codecs]
    if sizes != list(model.args.vocabulary_sizes):
        raise UserError(
            "the model and the data have different vocabularies; use the folder that it was trained on"
        )
    check_cached_step(model)
    with _quietly():
        pasts = _write_graphs(model.eval(), folder, precision, bool(shortlist))
    positions = [model.encoder.max_positions(), model.decoder.max_positions()]
    facts = onnx_folder.Facts(precision, positions, splits_sentences, pasts, length_ratio, generation or {})
    onnx_folder.describe(folder, codecs, shortlist, facts)
    return _check(model, folder, sizes, precision != "float32", shortlist)
