"""What a user asks of `run`. It imports nothing heavy, so that --help stays quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq_ext.api import Location, paths_of
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import POSITIVE, check_options, one_of, option

DEFAULT_ARCH = "lean_transformer_tiny"  # A larger budget and corpus get a larger size of it.
PRECISIONS = ("auto", "fp32", "tf32", "bf16", "bf16-autocast", "fp16")
SEARCH = ("beam", "lenpen", "max_len_a", "max_len_b")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is the flag of the same name. None leaves the choice to the plan."""

    data: Path
    out: Path
    start: Path | None = None  # --from
    student: bool = False  # `start` is what `distill` kept of a teacher, and has much to learn again.
    test: Sequence[str] = option((), "where DATA is a file, further test sets", metavar="P")
    arch: str | None = option(None, "the architecture (default: a size that suits the job)", metavar="A")
    reverse: bool = option(False, "translate from the folder's target language to its source")
    minutes: float | None = option(None, "train this long, winding the learning rate down", rule=POSITIVE)
    tokens_per_update: int | None = option(None, "over all devices; sets the accumulation", rule=POSITIVE)
    grow_by: int | None = option(None, "start with N encoder layers, and add N at a time", rule=POSITIVE)
    devices: int | None = option(
        None, "GPUs to use (default: all), or ranks on a CPU (default: what is fastest)", rule=POSITIVE
    )
    precision: str | None = option(
        None,
        f"{', '.join(PRECISIONS)}; auto is bfloat16 where that is faster (default: auto; on a GPU with --arch, fp32)",
        rule=one_of(PRECISIONS),
        metavar="P",
    )
    average_last: int | None = option(
        None,
        "average the last N checkpoints (default: up to 5 from the last tenth of training)",
        rule=POSITIVE,
    )
    average_best: int | None = option(None, "average the N checkpoints that validate best", rule=POSITIVE)
    average_epochs: bool = option(False, "average only checkpoints that end an epoch")
    beam: int | None = None
    lenpen: float | None = None
    max_len_a: float | None = None
    max_len_b: int | None = None
    protocols: Sequence[str] = ()
    eval_flags: Sequence[str] | None = None
    dry_run: bool = option(False, "print the plan and estimates of its cost, and stop")
    train_flags: Sequence[str] = ()  # Those after --.
    tested: bool = True  # A run that only tries a rate is judged by its loss, and decodes nothing.
    fairseq_defaults: bool = False  # A language model gets fairseq's loss, optimiser and schedule, not ours.

    def __post_init__(self) -> None:
        check_options(self)
        if self.average_last and self.average_best:
            raise UserError("--average-last contradicts --average-best; drop one")

    @property
    def search(self) -> dict[str, Any]:
        """The keywords of `translate` that were given."""
        return {name: getattr(self, name) for name in SEARCH if getattr(self, name) is not None}

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoints / "checkpoint_last.pt"

    @property
    def model(self) -> Path:
        return self.out / "model.pt"

    @property
    def results(self) -> Path:
        return self.out / "results.json"


def request_of(data: Location, out: Location, start: Location | None = None, **options: Any) -> Request:
    """The request for a command's or a function's keywords. `fp16` and `bf16` are short for a precision."""
    for name in filter(lambda name: options.pop(name, False), ("fp16", "bf16")):
        if options.get("precision") not in (None, "auto", name):
            raise UserError(f"--{name} contradicts --precision {options['precision']}; drop one")
        options["precision"] = name
    options["test"] = tuple(map(str, paths_of(options.get("test") or ())))
    options["train_flags"] = tuple(map(str, options.get("train_flags", ())))
    return Request(data=Path(data), out=Path(out), start=None if start is None else Path(start), **options)
