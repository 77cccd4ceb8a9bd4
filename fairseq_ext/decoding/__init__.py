"""Searches, the engines that run their steps, and the translator. Nothing here knows of fairseq."""

import importlib
from typing import TYPE_CHECKING, Any

from fairseq_ext.decoding.search import Hypothesis, SearchConfig

if TYPE_CHECKING:
    from fairseq_ext.decoding.graphs import GraphedSteps
    from fairseq_ext.decoding.int8 import quantize_
    from fairseq_ext.decoding.steps import CachedSteps
    from fairseq_ext.decoding.torch_decoder import beam_search

__all__ = ["CachedSteps", "GraphedSteps", "Hypothesis", "SearchConfig", "beam_search", "quantize_"]
_NEED_TORCH = {
    "CachedSteps": "steps",
    "GraphedSteps": "graphs",
    "beam_search": "torch_decoder",
    "quantize_": "int8",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
