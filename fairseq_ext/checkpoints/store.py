"""The checkpoint: fairseq's dictionary behind typed properties, plus our record under the key `fairseq_ext`."""

import hashlib
import math
import zipfile
from argparse import Namespace
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.checkpoints.multilingual import directions_of, is_multilingual
from fairseq_ext.checkpoints.safe_loading import allow_fairseq_checkpoints, explaining_failures
from fairseq_ext.config.format import Kind, check_format, kind_of
from fairseq_ext.config.resolve import flags_under_hydra
from fairseq_ext.text.directions import Directions, Prompts
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import Decoding
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import whole_file

RECORD = "fairseq_ext"
RECORD_FORMAT = 2  # The record of a model that is neither multilingual nor imported is written as format 1.
Weights = dict[str, Tensor]
Fingerprint = tuple[int, str]  # A dictionary's size, the special symbols included, and its hash.


_GAINS = {
    "bleu",
    "chrf",
    "acc",
    "accuracy",
    "correct",
    "f1",
    "precision",
    "recall",
    "auc",
    "mcc",
    "pearson",
    "spearman",
}
_COSTS = {"loss", "ppl", "wer", "uer", "cer", "ter", "error", "errors"}


def higher_is_better(metric: str) -> bool | None:
    """The direction of a --best-checkpoint-metric, by the words of its name. None if they do not tell."""
    words = set(metric.lower().split("_"))
    return False if words & _COSTS else True if words & _GAINS else None


@dataclass
class Record:
    """What we add to fairseq's checkpoint. It holds plain values only, which pass torch's safe loading."""

    format: int = 1
    # The subword models of source and target, or of one language. `Checkpoint.codecs` opens them.
    codecs: list[dict[str, Any]] = field(default_factory=list)
    text_codec: dict[str, Any] | None = None
    directions: dict[str, Any] | None = None  # of a multilingual model, whose codecs are its first pair's
    prompts: dict[str, Any] | None = None  # of an imported model, whose codecs are its default direction's
    generation: dict[str, Any] = field(
        default_factory=dict
    )  # its own defaults for the options of `translate`
    dictionaries: list[Fingerprint] = field(default_factory=list)
    multi_sentence_share: float = 0.0  # The share of training lines with several sentences.
    length_ratio: float = Decoding.max_len_a  # The default of --max-len-a.
    origin: dict[str, str] | None = None  # The `name` and `licence` of the imported model behind it.
    shortlist: dict[str, Tensor] | None = None
    reorderings: list[dict[str, Any]] = field(default_factory=list)  # AEIUOrder's events, oldest first.
    averaged: list[dict[str, Any]] = field(default_factory=list)  # The checkpoints that this is the mean of.
    training: dict[str, Any] | None = None  # What a resume needs beyond fairseq's own state.
    data_settings: dict[str, Any] | None = None  # In its place, what a stock model trains and validates on.


class Checkpoint:
    """A view of the dictionary that fairseq saves. `path` names it in messages."""

    def __init__(self, state: dict[str, Any], path: Path = Path("the checkpoint")) -> None:
        self.state, self.path = state, path
        stored = state.get(RECORD, {})
        check_format(stored.get("format", 1), path, RECORD_FORMAT)
        self.record = Record(
            **{each.name: stored[each.name] for each in fields(Record) if each.name in stored}
        )
        if state.get("cfg") and (flags := flags_under_hydra(self.model_flags)):
            sizes = [size for size, _ in self.record.dictionaries][-len(Kind[flags["model_kind"]].value) :]
            self.model_flags = flags | {"vocabulary_sizes": sizes}

    def to_state(self) -> dict[str, Any]:
        """The dictionary to save, with the record as it now stands."""
        return self.state | {RECORD: {name: value for name, value in vars(self.record).items() if value}}

    def save(self, path: Path, new: bool = False) -> None:
        """Write the file whole or not at all. A `new` one replaces nothing."""
        with whole_file(path, new) as draft, draft.open("wb") as stream:
            try:
                torch.save(self.to_state(), stream)
            except RuntimeError as error:  # torch buries a failed write under an error of its own.
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def flags(self, section: str) -> dict[str, Any]:
        """The flags of a section such as "model" or "task", however that version of fairseq stored them."""
        found = self.state.get("args") or self.state["cfg"].get(section) or {}
        return dict(vars(found) if isinstance(found, Namespace) else found)

    @property
    def model_flags(self) -> dict[str, Any]:
        return self.flags("model")

    @model_flags.setter
    def model_flags(self, flags: dict[str, Any]) -> None:
        self.state["cfg"] = self.state["cfg"] | {"model": Namespace(**flags)}

    @property
    def kind(self) -> Kind | None:
        """What the model does. It is None for an architecture that is not ours."""
        return kind_of(self.model_flags)

    @property
    def weights(self) -> Weights:
        return self.state["model"]

    @property
    def ema_weights(self) -> list[Weights]:
        """The copies of --store-ema's moving average, the most precise first."""
        extra = self.state.get("extra_state", {})
        return [extra[name] for name in ("ema_fp32_params", "ema") if extra.get(name)]

    @property
    def optimizer_state(self) -> dict[str, Any] | None:
        return self.state.get("last_optimizer_state")

    @property
    def updates(self) -> int:
        return (self.state.get("optimizer_history") or [{}])[-1].get("num_updates", 0)

    @property
    def training_seconds(self) -> float:
        return float(self.state["extra_state"]["previous_training_time"])

    @property
    def validation_score(self) -> float | None:
        """The value of --best-checkpoint-metric, if it was measured for these weights."""
        score = self.state.get("extra_state", {}).get("val_loss")
        return None if score is None or math.isnan(score) else float(score)

    @validation_score.setter
    def validation_score(self, score: float | None) -> None:
        self.state.setdefault("extra_state", {})["val_loss"] = score

    @property
    def codecs(self) -> list[Codec]:
        """The source's and the target's codec, one for a model of one language, or none."""
        return [
            Codec.from_state(each) for each in self.record.codecs or filter(None, [self.record.text_codec])
        ]

    @codecs.setter
    def codecs(self, codecs: list[Codec]) -> None:
        states = [codec.to_state() for codec in codecs]
        self.record.codecs, self.record.text_codec = ([], states[0]) if len(states) == 1 else (states, None)

    @property
    def multilingual(self) -> bool:
        return bool(self.record.directions) or is_multilingual(self.flags("task"))

    @property
    def directions(self) -> Directions:
        """A multilingual model's pairs and tags. Where none are recorded, the task's flags give them."""
        stored = self.record.directions
        return Directions(**stored) if stored else directions_of(self.flags("task"))

    @directions.setter
    def directions(self, directions: Directions) -> None:
        self.record.format, self.record.directions = RECORD_FORMAT, asdict(directions)

    @property
    def prompts(self) -> Prompts | None:
        """An imported model's directions. Training keeps only the one of its data."""
        return Prompts(**self.record.prompts) if self.record.prompts else None

    @prompts.setter
    def prompts(self, prompts: Prompts) -> None:
        self.record.format, self.record.prompts = RECORD_FORMAT, asdict(prompts)

    @property
    def languages(self) -> list[str]:
        """The source and the target language, the one language of a language model, or none."""
        task = self.flags("task")
        named = [task[side] for side in ("source_lang", "target_lang") if task.get(side)]
        return [codec.language for codec in self.codecs] or named

    @property
    def attribution(self) -> str:
        """A sentence that names the pretrained model behind these weights, and its licence. It may be empty."""
        origin = self.record.origin
        return f"Derived from {origin['name']}, whose licence is {origin['licence']}" if origin else ""

    def fingerprint(self) -> str:
        """A hash of the weights."""
        digest = hashlib.sha256()
        for tensor in self.weights.values():
            digest.update(tensor.float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def for_inference(self, weights: Weights) -> "Checkpoint":
        """A copy with these weights and no optimiser. fairseq can decode with it, or fine-tune from it."""
        history = {"optimizer_name": "", "criterion_name": "", "lr_scheduler_state": {}}
        state = {
            "args": self.state.get("args"),
            "cfg": self.state.get("cfg"),
            "model": weights,
            "optimizer_history": [history | {"num_updates": self.updates}],
            "extra_state": {"train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}},
        }
        copy = Checkpoint(state, self.path)
        copy.record = replace(self.record, training=None, data_settings=None)
        return copy


def load(path: Path) -> Checkpoint:
    """Load a checkpoint safely. Tensors are mapped, not read, so looking at a large one is cheap."""
    if (name := Path(path)).suffix != ".pt" and len(name.parts) == 2 and not name.parent.exists():
        raise UserError(f"cannot read {path}: no such file; a Hugging Face model needs `fairseq-ext import`")
    allow_fairseq_checkpoints()
    with explaining_failures(path):
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, dict) or "model" not in state or not (state.get("cfg") or state.get("args")):
        raise UserError(f"{path} is not a fairseq checkpoint: it lacks the model or its options")
    return Checkpoint(state, path)
