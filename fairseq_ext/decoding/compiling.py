"""A checkpoint's engine on a CPU, which moves from torch to ONNX Runtime once that pays."""

import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairseq_ext.decoding.onnx_engine.engine import Graphs, OnnxEngine
from fairseq_ext.decoding.search import Decoder, Engine, Hypothesis, Pace, SearchConfig
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.int8 import Int8Linear, quantize_
from fairseq_ext.utils.allocator import return_freed_memory

logger = logging.getLogger(__name__)
# In source tokens: the work in which torch loses as much time as compiling takes, and the fixed cost of a call.
WORTH_COMPILING, _A_CALL = 1500, 100
_MOST_WEIGHTS = 300_000_000  # in float32; compiling holds a second copy of them
_CHECKED_STEPS = 4


def is_built_in(model: torch.nn.Module) -> bool:
    """Tell whether no extension's code runs in a model. Such code may branch on a size, which no trace shows."""
    return all(type(each).__module__.startswith(("fairseq_ext.", "torch.")) for each in model.modules())


def can_compile(models: Sequence[Any], int8: bool = False) -> bool:
    weights = [weight for model in models for weight in model.parameters()]
    return (
        all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        and (int8 or sum(map(torch.numel, weights)) <= _MOST_WEIGHTS)
        and not any(isinstance(each, Int8Linear) for model in models for each in model.modules())
        and all(is_built_in(model) and not any(each.training for each in model.modules()) for model in models)
    )


def _engine_of(graphs: Sequence[Graphs], plain: TorchEngine) -> OnnxEngine:
    return OnnxEngine(graphs, plain.max_positions, plain.length_ratio, plain.shortlist)


def _checked_graphs(model: Any, plain: TorchEngine, int8: bool) -> Graphs:
    from fairseq_ext.decoding.graphs.checking import check_graphs
    from fairseq_ext.decoding.graphs.writing import write_graphs

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        pasts = write_graphs(
            model, folder := Path(name), "int8" if int8 else "float32", bool(plain.shortlist)
        )
        return_freed_memory()
        graphs = Graphs(
            list(folder.iterdir()), pasts, model.args.vocabulary_sizes[1], torch.get_num_threads()
        )
    check_graphs(model, _engine_of([graphs], plain), int8, _CHECKED_STEPS)
    return graphs


def _compiled(plain: TorchEngine, int8: bool) -> Engine:
    """Return the same engine in ONNX Runtime, or in torch if its graphs cannot be recorded or fail their check."""
    try:
        return _engine_of([_checked_graphs(model, plain, int8) for model in plain.models], plain)
    except Exception:  # ONNX Runtime's errors have no other base class.
        logger.debug("this model stays in torch", exc_info=True)
    for model in plain.models if int8 else ():
        quantize_(model)
    return plain


class CompilingEngine:
    """An engine for models that `can_compile`, and whose weights no longer change.

    The switch depends on the work so far, never on a clock. It lets go of the modules, to free their weights.
    """

    def __init__(self, plain: TorchEngine, int8: bool = False) -> None:
        self.current: Engine = plain
        self.max_positions, self.length_ratio, self.shortlist = (
            plain.max_positions,
            plain.length_ratio,
            plain.shortlist,
        )
        # The two engines round differently in int8, so there the first sentence already decides.
        self.int8, self.work_left = int8, 0.0 if int8 else WORTH_COMPILING

    def expect(self, tokens: int) -> Pace:
        self.work_left -= tokens + _A_CALL
        if self.work_left < 0 and isinstance(self.current, TorchEngine):
            self.work_left = math.inf
            self.current = _compiled(self.current, self.int8)
            return_freed_memory()
        return self.current.expect(tokens)

    def decoder(self, source: np.ndarray, config: SearchConfig) -> Decoder:
        return self.current.decoder(source, config)

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return self.current.whole_search(source, config)

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.current.score(source, target)

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.current.attention(source, target)
