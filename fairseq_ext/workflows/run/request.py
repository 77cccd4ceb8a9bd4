"""What a user asks of `run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairseq_ext.utils.defaults import Decoding

BEST_PER_MINUTE, BEST_RATE = "delight_transformer_tiny", 5e-3  # the default in format 1's run folders
PRECISIONS = ("auto", "fp32", "tf32", "bf16", "bf16-autocast", "fp16")


@dataclass(frozen=True)
class Picks:
    """What the default recipe chose, besides the preset. The user's flags replace these too."""

    dropout: float
    tokens_per_update: int
    updates: int
    gentle: bool = False  # for fine-tuning: a lower rate, which winds down


@dataclass(frozen=True, kw_only=True)
class Request:
    data: Path
    out: Path
    arch: str = "dlcl_transformer_tiny"
    start: Path | None = None  # --from
    reverse: bool = False
    minutes: float | None = None
    tokens_per_update: int | None = None
    grow_by: int | None = None
    devices: int | None = None
    fp16: bool = False
    bf16: bool = False
    precision: str | None = None  # one of PRECISIONS, unless a flag names another
    average_last: int | None = None
    average_best: int | None = None
    average_epochs: bool = False  # only checkpoints from the end of an epoch
    beam: int = Decoding.beam
    lenpen: float = Decoding.lenpen
    max_len_a: float = Decoding.max_len_a
    max_len_b: int = Decoding.max_len_b
    protocols: Sequence[str] = ()
    eval_flags: Sequence[str] | None = None  # a language model's, for fairseq-eval-lm
    dry_run: bool = False
    train_flags: Sequence[str] = ()
    picks: Picks | None = None

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"

    @property
    def model(self) -> Path:
        return self.out / "model.pt"

    @property
    def results(self) -> Path:
        return self.out / "results.json"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoints / "checkpoint_last.pt"
