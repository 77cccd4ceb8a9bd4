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
from fairseq_ext.decoding.search import Decoder, Hypothesis, Pace, SearchConfig
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.int8 import Int8Linear, quantize_

logger = logging.getLogger(__name__)
# In source tokens: the work in which torch loses as much time as compiling takes, and the fixed cost of a call.
WORTH_COMPILING, _A_CALL = 1500, 100
_MOST_WEIGHTS = 300_000_000  # in float32; ONNX Runtime holds a second copy of them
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


class CompilingEngine(TorchEngine):
    """An engine for models that `can_compile`, and whose weights no longer change.

    The switch depends on the work so far, never on a clock. Graphs that fail their check are not used.
    """

    def __init__(self, models: Sequence[Any], int8: bool = False) -> None:
        super().__init__(models, torch.device("cpu"))
        self.int8 = int8
        self.compiled: OnnxEngine | None = None
        # The two engines round differently in int8, so there the first sentence already decides.
        self.work_left: float = 0 if int8 else WORTH_COMPILING

    def _engine(self, graphs: Sequence[Graphs]) -> OnnxEngine:
        return OnnxEngine(graphs, self.max_positions, self.length_ratio, self.shortlist)

    def _graphs(self, model: Any) -> Graphs:
        from fairseq_ext.decoding.graphs.checking import check_graphs
        from fairseq_ext.decoding.graphs.writing import write_graphs

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder, precision = Path(name), "int8" if self.int8 else "float32"
            pasts = write_graphs(model, folder, precision, bool(self.shortlist))
            graphs = Graphs(
                list(folder.iterdir()), pasts, model.args.vocabulary_sizes[1], torch.get_num_threads()
            )
        check_graphs(model, self._engine([graphs]), self.int8, _CHECKED_STEPS)
        return graphs

    def expect(self, tokens: int) -> Pace:
        self.work_left -= tokens + _A_CALL
        if self.work_left < 0:
            self.work_left = math.inf
            try:
                self.compiled = self._engine(list(map(self._graphs, self.models)))
            except Exception:  # ONNX Runtime's errors have no other base class.
                logger.debug("this model stays in torch", exc_info=True)
                for model in self.models if self.int8 else ():
                    quantize_(model)
        return self.compiled.expect(tokens) if self.compiled else Pace()

    def decoder(self, source: Any, config: SearchConfig) -> Decoder:
        return self.compiled.decoder(source, config) if self.compiled else super().decoder(source, config)

    def whole_search(self, source: np.ndarray, config: SearchConfig) -> list[list[Hypothesis]] | None:
        return self.compiled.whole_search(source, config) if self.compiled else None

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.compiled.score(source, target) if self.compiled else super().score(source, target)

    def attention(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.compiled.attention(source, target) if self.compiled else super().attention(source, target)
