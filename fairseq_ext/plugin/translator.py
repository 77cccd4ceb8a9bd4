"""The translator for any checkpoint: stock architectures run in fairseq's own models, under our searches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.models.transformer import TransformerModelBase
from fairseq.sequence_generator import EnsembleModel
from torch import Tensor

from fairseq_ext.checkpoints import store
from fairseq_ext.decoding import translator
from fairseq_ext.decoding.search import SearchConfig
from fairseq_ext.decoding.torch_engine.decoder import TorchDecoder
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.plugin.generator import INT8_NEEDS
from fairseq_ext.plugin.loading import dictionary_of, load_model
from fairseq_ext.plugin.models import DeepModel
from fairseq_ext.utils.defaults import PAD
from fairseq_ext.utils.errors import UserError


class _StockDecoder(TorchDecoder):
    """fairseq's incremental decoding, which has a row for each hypothesis."""

    def __init__(self, models: Sequence[Any], source: Tensor, temperature: float) -> None:
        super().__init__(source.device)
        self.ensemble, self.temperature = EnsembleModel(models), temperature
        inputs = {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}
        self.memory = self.ensemble.forward_encoder(inputs)
        self.states: list[dict[str, Any]] = [{} for _ in models]
        self.paths = source.new_zeros(len(source), 1, 0)  # [B, W, length]

    def advance(self, tokens: Tensor) -> Tensor:
        self.paths = torch.cat([self.paths, tokens[..., None]], dim=2)
        paths = self.paths.flatten(0, 1)
        log_probs, _ = self.ensemble.forward_decoder(paths, self.memory, self.states, self.temperature)
        return log_probs.float().unflatten(0, tokens.shape)

    def reorder(self, sentences: Tensor | None, parents: Tensor) -> None:
        rows = torch.arange(len(parents), device=self.device) if sentences is None else sentences
        order = (rows[:, None] * self.paths.size(1) + parents).flatten()
        self.ensemble.reorder_incremental_state(self.states, order)
        self.memory = self.ensemble.reorder_encoder_out(self.memory, order)
        self.paths = self.paths[rows[:, None], parents]


class _StockEngine(TorchEngine):
    @torch.inference_mode()
    def decoder(self, source: np.ndarray | Tensor, config: SearchConfig) -> TorchDecoder:
        return _StockDecoder(self.models, torch.as_tensor(source, device=self.device), config.temperature)

    def forced(self, model: Any, source: Tensor, previous: Tensor) -> Tensor:
        output = model(source, (source != PAD).sum(1), previous)
        return model.get_normalized_probs(output, log_probs=True).float()

    def forced_attention(self, model: Any, source: Tensor, previous: Tensor) -> Tensor:
        if isinstance(model, DeepModel):
            return super().forced_attention(model, source, previous)
        if not isinstance(model, TransformerModelBase):
            raise UserError("of fairseq's architectures, only the transformer gives alignments")
        return model(source, (source != PAD).sum(1), previous)[1]["attn"][0]


class Translator(translator.Translator):
    def _restore(self, checkpoint: store.Checkpoint) -> Any:
        if self.int8 and not checkpoint.kind:
            raise UserError(INT8_NEEDS)
        self.dictionaries = [dictionary_of(codec.symbols) for codec in (self.source, self.target)]
        return load_model(checkpoint, self.dictionaries)

    def _engine(self, models: Sequence[Any]) -> TorchEngine:
        ours = all(isinstance(model, DeepModel) for model in models)
        return super()._engine(models) if ours else _StockEngine(models, self.device)
