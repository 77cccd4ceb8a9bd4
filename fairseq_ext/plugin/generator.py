"""The fast search behind fairseq's generator interface. Options that it lacks go to fairseq's search."""

import logging
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from fairseq import search
from fairseq.sequence_generator import SequenceGenerator

from fairseq_ext.decoding.compiling import CompilingEngine, can_compile
from fairseq_ext.decoding.pieces import in_batches
from fairseq_ext.decoding.search import Engine, Hypothesis, SearchConfig
from fairseq_ext.decoding.search.beam import search_batch
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.graph_search import GraphSearch
from fairseq_ext.decoding.torch_engine.int8 import quantize_
from fairseq_ext.plugin.models import DeepTransformer
from fairseq_ext.utils.defaults import PAD, length_limit
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
INT8_NEEDS = "8-bit decoding needs a model of fairseq-ext; convert it with `fairseq-ext import`"


def accelerate(generator: Any, *, int8: bool, cuda_graphs: bool, limit_by_sentence: bool = False) -> Any:
    """Return the fast search if it supports the options of fairseq's `generator`, and that generator otherwise."""
    models = list(generator.model.models) if isinstance(generator, SequenceGenerator) else []
    ours = bool(models) and all(isinstance(model, DeepTransformer) for model in models)
    if int8:
        if not ours:
            raise UserError(INT8_NEEDS)
        for model in models:
            quantize_(model)
    if (
        ours
        and type(generator) is SequenceGenerator
        and type(generator.search) is search.BeamSearch
        and generator.lm_model is None
        and generator.repeat_ngram_blocker is None
        and generator.token_indices_to_suppress is None
        and generator.vocab_size >= 2 * generator.beam_size + generator.tgt_dict.nspecial
        and all(
            model.decoder.adaptive_softmax is None and not model.decoder.need_alignment for model in models
        )
    ):
        return FastGenerator(generator, cuda_graphs, limit_by_sentence)
    if cuda_graphs:
        logger.warning(
            "warning: --cuda-graphs is not used, as this model or search needs fairseq's own generator"
        )
    return generator


def _searched(engine: Engine, source: torch.Tensor, config: SearchConfig) -> list[list[Hypothesis]]:
    """Search a batch, in parts of the size that suits the engine."""
    rows, limits = source.cpu().numpy(), config.limits_of(len(source))

    def search(part: Sequence[int]) -> list[list[Hypothesis]]:
        chosen = rows[part]
        return search_batch(
            engine, chosen[:, (chosen != PAD).any(0)], replace(config, limits=limits[part].tolist())
        )

    lengths = dict(enumerate((rows != PAD).sum(1).tolist()))
    found = ChainMap(*in_batches(engine, search, lengths, rows.size, config.beam))
    return [found[row] for row in lengths]


class FastGenerator:
    def __init__(self, plain: SequenceGenerator, cuda_graphs: bool, limit_by_sentence: bool = False) -> None:
        self.plain = plain
        self.cuda_graphs, self.limit_by_sentence = cuda_graphs, limit_by_sentence
        self.graphs: GraphSearch | None = None  # The graphs serve many batches.
        # A generator that validates in training sees changing weights. fairseq's decoding commands freeze them.
        models = list(plain.model.models)
        frozen = all(model._is_generation_fast for model in models)
        self.engine = (
            CompilingEngine(TorchEngine(models, torch.device("cpu")))
            if frozen and can_compile(models)
            else None
        )

    def __getattr__(self, name: str) -> Any:
        """The options, such as `eos` and `max_len_b`, are those of fairseq's generator."""
        return getattr(object.__getattribute__(self, "plain"), name)

    def generate(
        self, models: list[Any], sample: dict[str, Any], **extras: Any
    ) -> list[list[dict[str, Any]]]:
        plain, source = self.plain, sample["net_input"]["src_tokens"]
        limit = min(length_limit(source.size(1), plain.max_len_a, plain.max_len_b), plain.max_len - 1)
        if limit < plain.min_len or any(value is not None for value in extras.values()):
            return plain.generate(models, sample, **extras)
        lengths = (source != PAD).sum(1).tolist() if self.limit_by_sentence else []
        config = SearchConfig(
            beam=plain.beam_size,
            max_length=limit,
            min_length=plain.min_len,
            length_penalty=plain.len_penalty if plain.normalize_scores else 0.0,
            unknown_penalty=plain.unk_penalty,
            eos=plain.eos,
            temperature=plain.temperature,
            limits=[
                max(length_limit(each, plain.max_len_a, plain.max_len_b), plain.min_len) for each in lengths
            ],
        )
        engine = TorchEngine(plain.model.models, source.device)
        if not self.cuda_graphs:
            found = _searched(self.engine or engine, source, config)
        elif source.is_cpu:
            raise UserError("--cuda-graphs needs a GPU; drop it")
        else:
            self.graphs = self.graphs or GraphSearch(engine)
            found = self.graphs(source, config)
        nothing = torch.empty(0)
        return [
            [
                {
                    "tokens": torch.from_numpy(hypothesis.tokens),
                    "score": torch.from_numpy(np.asarray(hypothesis.score)),
                    "positional_scores": torch.from_numpy(hypothesis.token_scores),
                    "cut": hypothesis.cut,
                    "attention": nothing,
                    "alignment": nothing,
                }
                for hypothesis in hypotheses
            ]
            for hypotheses in found
        ]
