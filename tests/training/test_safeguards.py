"""Memory, divergence, and what the trainer reports."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.nn.sublayers import Layer
from fairseq_ext.plugin.task import DeepTranslationTask
from fairseq_ext.training import memory
from fairseq_ext.training.divergence import LossWatch
from fairseq_ext.utils.errors import UserError
from tests.helpers import SMALL, fairseq, train
from tests.training.helpers import FAST, LAYERS, MODEL, assert_same_run, last, trace, traced, weights

LM = "--arch deep_transformer_lm_tiny --decoder-layers 2 --task language_modeling --dropout 0.2 --cpu"
STOCK = f"--arch transformer {LAYERS} {FAST} --cpu"
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 9}' --best-checkpoint-metric bleu"""


@pytest.mark.parametrize("sides", [1, 2])
def test_hardest_batches_are_those_that_a_plain_loop_finds(sides, monkeypatch):
    monkeypatch.setattr(memory, "_BATCHES_AT_ONCE", 7)
    random = np.random.default_rng(0)
    sizes = random.geometric(0.02, (900, sides)).astype(np.int32)
    batches = tuple(np.split(random.permutation(900), np.unique(random.integers(1, 900, 60))))
    found = memory.hardest_batches(SimpleNamespace(sizes=sizes.squeeze()), batches)
    for batch, power in zip(found, (1, 2), strict=True):
        assert batch is max(batches, key=lambda each: len(each) * (sizes[each].max(0) ** power).sum())


def test_a_data_set_without_sizes_is_not_probed():
    assert memory.hardest_batches(object(), [[0]]) == []


@pytest.mark.parametrize("flags", [f"{MODEL} --encoder-layerdrop 0.5", f"{LM} --sample-break-mode eos"])
@pytest.mark.slow
def test_the_probe_leaves_no_trace(toy_data, lm_data, tmp_path, monkeypatch, flags):
    data = lm_data if flags.startswith(LM) else toy_data
    picks, hardest = [], memory.hardest_batches
    monkeypatch.setattr(memory, "hardest_batches", lambda *args: picks.extend(hardest(*args)) or picks)
    traced(data, tmp_path / "probed", flags)
    assert len(picks) == 2
    monkeypatch.setattr(memory, "hardest_batches", lambda *_: [])
    traced(data, tmp_path / "plain", flags)
    assert_same_run(tmp_path / "probed", tmp_path / "plain")


@pytest.mark.slow
def test_memory_runs_out_before_the_first_update_and_the_advice_works(toy_data, tmp_path, monkeypatch):
    """Only the corpus's hardest batch is too much, and only when no layer is dropped."""
    loads, forward, limit = [], Layer.forward, math.inf

    def limited(layer, x, context):
        if layer.training and context.memory is None:
            loads.append(x.size(0) * x.size(1) ** 2)
            if loads[-1] >= limit:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(layer, x, context)

    monkeypatch.setattr(Layer, "forward", limited)
    train(toy_data, tmp_path / "epoch", f"{MODEL} --max-update 0 --max-epoch 1")
    limit = max(loads[:4])
    assert limit >= sorted(loads)[-5]
    flags = f"{MODEL} --encoder-layerdrop 0.99 {BLEU}"
    with pytest.raises(UserError, match=r"out of memory; use --max-tokens 200 with --update-freq 2 "):
        traced(toy_data, tmp_path, flags)
    assert not trace(tmp_path)
    assert len(traced(toy_data, tmp_path, f"{flags} --max-tokens 200 --update-freq 2")) == 4


def test_memory_advice_in_validation(toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr(DeepTranslationTask, "valid_step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory in validation; use --max-tokens-valid 200"):
        train(toy_data, tmp_path, f"{MODEL} --max-update 1")


@pytest.mark.parametrize("arch", ["dlcl_transformer_tiny", "transformer"])
def test_a_missing_optimiser_is_named(toy_data, tmp_path, arch):
    flags = f"--arch {arch} {SMALL} {LAYERS} --max-tokens 400 --max-update 1 --cpu"
    with pytest.raises(UserError, match="--optimizer fused_adam"):
        fairseq("train", toy_data, "--save-dir", tmp_path, *flags.split())


def blown_up(flags, rate, budget):
    """A healthy first epoch of three updates, then this learning rate."""
    return f"{flags} --max-tokens 1000 --update-freq 4 --lr 1e-3,{rate} --save-interval-updates 1 {budget}"


@pytest.mark.parametrize(
    ("flags", "symptom"),
    [
        (blown_up(MODEL, 30, "--max-update 99 --divergence-patience 3"), "the loss rose from"),
        (blown_up(STOCK, 30, "--max-update 99 --divergence-patience 3"), "the loss rose from"),
        (blown_up(MODEL, 30, "--max-update 0 --max-epoch 2"), "the loss rose from"),
        (blown_up(MODEL, 1e30, "--max-update 99"), "the gradients overflow"),
    ],
)
@pytest.mark.slow
def test_divergence_stops_early_and_the_last_good_checkpoint_survives(toy_data, tmp_path, flags, symptom):
    with pytest.raises(UserError, match=f"training diverged at update .*{symptom}.*Lower --lr") as error:
        traced(toy_data, tmp_path, flags)
    assert "deepnorm" not in str(error.value)
    assert len(trace(tmp_path)) < 10
    assert last(tmp_path).updates == 3
    assert all(tensor.abs().max() < 10 for tensor in weights(last(tmp_path)).values())


def test_the_watch_can_be_switched_off(toy_data, tmp_path):
    assert len(traced(toy_data, tmp_path, blown_up(MODEL, 30, "--max-update 6 --divergence-patience 0"))) == 6


def test_noisy_batches_and_spikes_that_heal_are_not_divergence():
    random, watch, longest = np.random.default_rng(0), LossWatch(), 0
    for update in range(20_000):
        spike = 8 if update % 5000 in range(2000, 2010) else 0
        watch.observe(spike + (2 + 10 * 0.999**update) * random.uniform(0.6, 1.4))
        longest = max(longest, watch.strikes)
    assert 0 < longest < 50


@pytest.mark.slow
def test_a_healthy_run_on_tiny_batches_at_a_high_rate_is_never_doubted(toy_data, tmp_path):
    flags = f"{MODEL} --max-tokens 64 --lr 1e-2 --label-smoothing 0 --max-update 120 --divergence-patience 1"
    losses = [loss for _, loss, _ in traced(toy_data, tmp_path, flags)]
    assert len(losses) == 120
    assert np.mean(losses[-20:]) < losses[0] - 2


@pytest.mark.parametrize(
    ("flags", "risky"),
    [
        ("--arch deep_transformer_tiny --no-encoder-normalize-before", True),
        ("--arch deep_transformer_tiny", False),
        ("--arch deepnorm_transformer_tiny", False),
        ("--arch transformer", True),
        ("--arch transformer --encoder-normalize-before", False),
    ],
)
@pytest.mark.slow
def test_a_deep_post_norm_stack_draws_a_warning(toy_data, tmp_path, warned, flags, risky):
    train(
        toy_data, tmp_path, f"{flags} {FAST} --encoder-layers 12 --decoder-layers 3 --max-update 1 --no-save"
    )
    assert warned(12, "--encoder-normalize-before") == risky
    assert not warned("deepnorm")


def test_inspect_grad_records_every_layer_in_any_precision(toy_data, tmp_path):
    norms = []
    for name, precision in ("full", ""), ("half", "--bf16"):
        train(
            toy_data,
            tmp_path / name,
            f"{MODEL} --inspect-grad True --log-interval 2 --max-update 2 --disable-validation {precision}",
        )
        record = json.loads((tmp_path / name / "gradients.jsonl").read_text())
        assert (record["update"], len(record["encoder"]), len(record["decoder"])) == (2, 2, 1)
        norms.append(record["encoder"] + record["decoder"])
    assert min(norms[0]) > 0
    assert norms[1] == pytest.approx(norms[0], rel=0.1)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (MODEL, "--bf16 --cpu"),
        (STOCK, "--bf16 --cpu"),
        pytest.param(MODEL, "--bf16", marks=pytest.mark.gpu),
        pytest.param(MODEL, "--fp16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_half_precision_trains_and_decodes(toy_data, tmp_path, model, precision):
    losses = traced(toy_data, tmp_path, f"{model.replace('--cpu', '')} {precision} --max-update 12")
    assert losses[-1][1] < losses[0][1] - 0.3
    scores = []
    for flags in precision, "--cpu":
        words = ["--task", "deep_translation", "--max-len-b", 4, "--num-workers", 0, *flags.split()]
        lines = fairseq("generate", toy_data, "--path", tmp_path / "checkpoint_last.pt", *words).splitlines()
        scores.append([float(line.split("\t")[1]) for line in sorted(lines) if line.startswith("H-")])
    assert len(scores[0]) == 30
    assert scores[0] != scores[1]
    assert scores[0] == pytest.approx(scores[1], abs=0.3)


def test_validation_bleu_into_chinese_counts_characters(cli, tmp_path, monkeypatch):
    lines = {"en": [f"i like {n} cats" for n in range(60)], "zh": [f"我喜欢猫和鸟{n}" for n in range(60)]}
    for language, texts in lines.items():
        (tmp_path / f"train.{language}").write_text("\n".join(texts[1:]) + "\n", encoding="utf-8")
    (tmp_path / "valid.en").write_text("i like cats\n")
    (tmp_path / "valid.zh").write_text("我喜欢猫和鸟\n", encoding="utf-8")
    sets = ["--train", tmp_path / "train", "--valid", tmp_path / "valid", "--test", tmp_path / "valid"]
    assert (
        cli("prepare", "-s", "en", "-t", "zh", *sets, "--workers=1", "--out", tmp_path / "data").status == 0
    )

    def nearly_right(task, *_):
        return [
            [{"tokens": torch.tensor(DataFolder(task.cfg.data).target_codec.encode(["我喜欢猫和猫"])[0])}]
        ]

    monkeypatch.setattr(DeepTranslationTask, "inference_step", nearly_right)
    state = store.load(
        train(tmp_path / "data", tmp_path / "run", f"{MODEL} -s en -t zh {BLEU} --max-update 1")
    )
    assert state.validation_score == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25, abs=0.01)


def test_validation_bleu_does_not_disturb_training(toy_data, tmp_path):
    traced(toy_data, tmp_path / "plain", MODEL)
    traced(toy_data, tmp_path / "bleu", f"{MODEL} {BLEU} --validate-interval-updates 2")
    assert_same_run(tmp_path / "bleu", tmp_path / "plain")
