"""The systems that speed.py times. Each is set up in its own process, and returns a round of work to repeat."""

import itertools
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer

from fairseq_ext.export.ctranslate2 import write_ctranslate2
from fairseq_ext.plugin.loading import load_model, parse_training_flags
from fairseq_ext.workflows.import_checkpoint import import_checkpoint

BEAM = 4
STOCK = "--arch transformer --task translation --criterion label_smoothed_cross_entropy --optimizer adam"
OURS = (
    "--arch deep_transformer --task deep_translation --criterion fused_label_smoothed_cross_entropy "
    "--optimizer fused_adam"
)
DLCL = f"{OURS} --encoder-connection dlcl --decoder-connection dlcl"


@dataclass(frozen=True)
class Work:
    tokens: int  # on the target side
    operations: float  # in the model's own projections, without padding or attention scores


Round = Callable[[], Work]


def setup(data: Path, flags: str, gpu: bool) -> tuple[Any, Any, Any]:
    words = [str(data), *shlex.split(flags), "--distributed-world-size=1", *([] if gpu else ["--cpu"])]
    cfg = convert_namespace_to_omegaconf(parse_training_flags(words))
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(1)
    return cfg, task, task.build_model(cfg.model)


def _products(model: Any) -> tuple[int, int]:
    """Multiply-adds for each source token, and for each target token."""
    source = target = 0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "GroupLinear":
            reads_source = name.endswith((".kv", "encoder_attn.k_proj", "encoder_attn.v_proj"))
            if name.startswith("encoder") or reads_source:
                source += module.weight.numel()
            else:
                target += module.weight.numel()
    return source, target


def training(data: Path, flags: str, tokens: int, updates: int, gpu: bool) -> tuple[Round, Round]:
    """Whole updates through fairseq's trainer. Each round has new batches, the same for all systems."""
    cfg, task, model = setup(data, f"{flags} --label-smoothing 0.1 --lr 1e-4", gpu)
    per_source, per_target = _products(model)
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    task.load_dataset("train")
    epoch = task.get_batch_iterator(task.dataset("train"), max_tokens=tokens, required_batch_size_multiple=8)
    supply = itertools.cycle(list(itertools.islice(epoch.next_epoch_itr(), 16 * updates)))

    def train() -> Work:
        batches = list(itertools.islice(supply, updates))
        for batch in batches:
            trainer.train_step([batch])
        source = sum(int(batch["net_input"]["src_lengths"].sum()) for batch in batches)
        target = sum(batch["ntokens"] for batch in batches)
        return Work(target, 6 * (source * per_source + target * per_target))

    return train, train


def _test_batches(task: Any, size: int, count: int, length: int | None) -> list[torch.Tensor]:
    """Sorted batches from the start of the test set; with `length`, its sentences cut to that many tokens."""
    task.load_dataset("test")
    rows = list(task.dataset("test").src)
    if length:
        rows = [torch.cat([row[: length - 1], row[-1:]]) for row in rows if len(row) >= length]
    rows = sorted(rows[: size * count], key=len)
    return [
        torch.nn.utils.rnn.pad_sequence(rows[start : start + size], True, task.src_dict.pad(), "left")
        for start in range(0, len(rows), size)
    ]


def fairseq_search(task: Any, model: Any, limits: tuple[int, int]) -> Callable[[torch.Tensor], list[int]]:
    options = type("Options", (), {"beam": BEAM, "min_len": limits[0], "max_len_b": limits[1]})
    model.make_generation_fast_(beamable_mm_beam_size=BEAM, need_attn=False)
    generator, gpu = task.build_generator([model], options), next(model.parameters()).is_cuda
    if engine := getattr(generator, "engine", None):  # Ours compiles now, and not within a timed round.
        engine.expect(10**6)

    def search(tokens: torch.Tensor) -> list[int]:
        sample = {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != task.src_dict.pad()).sum(1)}}
        found = task.inference_step(generator, [model], utils.move_to_cuda(sample) if gpu else sample)
        return [len(hypotheses[0]["tokens"]) for hypotheses in found]

    return search


def _ctranslate2_search(
    task: Any, model: Any, limits: tuple[int, int], precision: str, gpu: bool
) -> Callable[[torch.Tensor], list[int]]:
    import ctranslate2

    source, target = task.src_dict, task.tgt_dict
    with tempfile.TemporaryDirectory() as folder:
        write_ctranslate2(
            model, source.symbols[source.nspecial :], target.symbols[target.nspecial :], Path(folder)
        )
        device, threads = "cuda" if gpu else "cpu", torch.get_num_threads()
        translator = ctranslate2.Translator(folder, device, compute_type=precision, intra_threads=threads)

    def search(tokens: torch.Tensor) -> list[int]:
        rows = [[source[token] for token in row[:-1] if token != source.pad()] for row in tokens.tolist()]
        lengths = {"min_decoding_length": limits[0], "max_decoding_length": limits[1]}
        return [
            len(found.hypotheses[0]) + 1
            for found in translator.translate_batch(rows, beam_size=BEAM, **lengths)
        ]

    return search


def decoding(
    data: Path,
    flags: str,
    batch: tuple[int, int],
    gpu: bool,
    *,
    stock_checkpoint: Path | None = None,
    length: int | None = None,
    ctranslate2: str | None = None,
) -> tuple[Round, Round]:
    """Beam search over `batch` = (sentences, batches). Untrained models are made to emit `length` tokens."""
    cfg, task, model = setup(data, flags, gpu)
    if stock_checkpoint and cfg.task._name == "translation":
        (model,), _ = checkpoint_utils.load_model_ensemble([str(stock_checkpoint)], task=task)
    elif stock_checkpoint:
        model = load_model(import_checkpoint(stock_checkpoint, data))
    per_source, per_target = _products(model.eval())
    limits = (length - 1, length - 1) if length else (1, 200)
    if ctranslate2:
        search = _ctranslate2_search(task, model, limits, ctranslate2, gpu)
    else:
        search = fairseq_search(task, model.half().cuda() if gpu else model, limits)
    batches = _test_batches(task, *batch, length)

    def decode(batches: list[torch.Tensor]) -> Work:
        target = sum(sum(search(tokens)) for tokens in batches)
        source = sum(int((tokens != task.src_dict.pad()).sum()) for tokens in batches)
        return Work(target, 2 * (source * per_source + BEAM * target * per_target))

    return lambda: decode(batches if gpu else [batches[0][:1]]), lambda: decode(batches)
