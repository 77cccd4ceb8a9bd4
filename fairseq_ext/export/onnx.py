"""Any translation model as a folder of ONNX graphs, which is checked against the model as it is written."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map
from tqdm import tqdm

from fairseq_ext.config.provenance import check_cached_step
from fairseq_ext.decoding.compiling import is_built_in
from fairseq_ext.decoding.graphs.checking import check_graphs
from fairseq_ext.decoding.graphs.recorder import OPSET
from fairseq_ext.decoding.graphs.writing import Function, Tracer, write_graphs, write_recorded
from fairseq_ext.decoding.onnx_engine import folder as onnx_folder
from fairseq_ext.decoding.onnx_engine.engine import OnnxEngine
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(max(before := logging.root.manager.disable, logging.WARNING))
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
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


def _trace(path: Path, function: Function) -> None:
    """Trace a function into a file, with its weights beside it. Unused inputs are left out."""
    import onnxscript.optimizer

    axes = {
        id(tensor): dict.fromkeys(free, torch.export.Dim.AUTO) for tensor, free in function.named.values()
    }
    shapes = tree_map(lambda tensor: axes[id(tensor)], function.inputs)
    try:
        exported = torch.export.export(
            function.module.eval(), function.inputs, dynamic_shapes=shapes, strict=False
        )
        program = torch.onnx.export(
            exported, input_names=list(function.named), opset_version=OPSET, dynamo=True, verbose=False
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
    program.save(path, external_data=True)


def write_exported(functions: dict[str, Function], folder: Path) -> None:
    """Trace with torch's exporter, which is slow but takes any operation."""
    if torch.__version__ < "2.9":
        raise UserError(
            f"this model needs torch 2.9 or later to export, and this is {torch.__version__}; upgrade it"
        )
    with _quietly():
        for name in tqdm(functions, "tracing", unit="graph", disable=None, leave=False):
            _trace(folder / f"{name}.onnx", functions[name])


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
    sizes = [FIRST_ID + len(codec.symbols) for codec in codecs]
    if sizes != list(model.args.vocabulary_sizes):
        raise UserError(
            "the model and the data have different vocabularies; use the folder that it was trained on"
        )
    check_cached_step(model)
    positions = [model.encoder.max_positions(), model.decoder.max_positions()]

    def written(tracer: Tracer) -> float:
        pasts = write_graphs(model.eval(), folder, precision, bool(shortlist), tracer)
        facts = onnx_folder.Facts(
            precision, positions, splits_sentences, pasts, length_ratio, generation or {}
        )
        onnx_folder.describe(folder, codecs, shortlist, facts)
        return check_graphs(model, OnnxEngine.of([onnx_folder.read_folder(folder)]), precision != "float32")

    if is_built_in(model):
        try:
            return written(write_recorded)
        except Exception:  # ONNX Runtime's errors have no other base class.
            for path in folder.iterdir():
                path.unlink()
    return written(write_exported)
