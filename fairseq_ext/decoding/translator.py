"""The translator of one checkpoint or an ensemble, in torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.checkpoints.vocabulary import require_same_symbols, translation_codecs
from fairseq_ext.config.provenance import check_cached_step
from fairseq_ext.decoding.compiling import CompilingEngine, can_compile
from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.int8 import quantize_
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.text.subwords.dictionary import FIRST_ID
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError

PRECISIONS = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.float32,
}
MULTI_SENTENCE_SHARE = (
    0.25  # A model that trained on this share of lines with several sentences gets whole lines.
)


def splits_sentences(checkpoint: store.Checkpoint, source: Codec) -> bool:
    return bool(source.subwords) and checkpoint.record.multi_sentence_share < MULTI_SENTENCE_SHARE


def shortlist_of(checkpoint: store.Checkpoint) -> Shortlist | None:
    stored = checkpoint.record.shortlist
    return Shortlist(**{name: tensor.numpy() for name, tensor in stored.items()}) if stored else None


def _described(source: Codec, target: Codec) -> str:
    """Name a direction with its tags, on which the models of an ensemble must agree."""
    return "-".join(" ".join([codec.language, *codec.prefix]) for codec in (source, target))


class Translator(LineTranslator):
    def __init__(
        self,
        path: str | os.PathLike[str],
        *others: str | os.PathLike[str],
        data: str | os.PathLike[str] | None = None,
        device: str | None = None,
        precision: str = Decoding.precision,
        source_lang: str | None = None,
        target_lang: str | None = None,
        compiles: bool = True,
    ) -> None:
        """Open checkpoints. Without `compiles`, they stay in torch on a CPU too."""
        if precision not in PRECISIONS:
            raise UserError(f"precision is {precision}, but must be one of {', '.join(PRECISIONS)}")
        self.int8 = precision == "int8"
        self.device = torch.device(
            device or ("cuda" if torch.cuda.is_available() and not self.int8 else "cpu")
        )
        paths = [Path(each) for each in (path, *others)]
        checkpoints = list(map(store.load, paths))
        require_same_symbols(checkpoints)
        folder = None if data is None else Path(data)
        pairs = [translation_codecs(each, folder, source_lang, target_lang) for each in checkpoints]
        directions = [_described(*pair) for pair in pairs]
        for other, direction in zip(paths, directions, strict=True):
            if direction != directions[0]:
                raise UserError(
                    f"{path} translates {directions[0]} and {other} {direction}; ensemble one direction"
                )
        self.source, self.target = pairs[0]
        models = list(map(self._restore, checkpoints))
        for model in models:
            check_cached_step(model)
            model.to(self.device, PRECISIONS[precision])
        engine = self._engine(models)
        engine.length_ratio = max(each.record.length_ratio for each in checkpoints)
        if all(each.kind for each in checkpoints):
            engine.shortlist = next(filter(None, map(shortlist_of, checkpoints)), None)
        first = checkpoints[0]
        compiles = compiles and type(engine) is TorchEngine and can_compile(models, self.int8)
        for model in models if self.int8 and not compiles else ():
            quantize_(model)
        fastest = CompilingEngine(engine, self.int8) if compiles else engine
        # Graphs would not see a change to the weights, so only a translator without them shows its models.
        self.models = [] if compiles else models
        super().__init__(*pairs[0], fastest, splits_sentences(first, self.source), first.record.generation)

    def _restore(self, checkpoint: store.Checkpoint) -> Any:
        return restore_model(
            checkpoint, [FIRST_ID + len(codec.symbols) for codec in (self.source, self.target)]
        )

    def _engine(self, models: Sequence[Any]) -> TorchEngine:
        return TorchEngine(models, self.device)
