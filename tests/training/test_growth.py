"""Shallow-to-deep growth during training."""

import json
import math
import signal
from unittest import mock

import pytest
import torch

from fairseq_ext.checkpoints import store
from fairseq_ext.decoding.translator import Translator
from fairseq_ext.training import memory, precision
from fairseq_ext.training.techniques.growth import Growth
from fairseq_ext.utils.errors import UserError
from tests.training.helpers import MODEL, RUN_FLAGS, last, traced

GROWING = f"{MODEL} --encoder-layers 6 --encoder-history-block-size 2 --grow-by 2 --disable-validation"
SCHEDULE = "--lr-scheduler inverse_sqrt --warmup-updates 3 --warmup-init-lr 1e-7"
STAGED = f"{GROWING} {SCHEDULE} --grow-at 2 5 --max-update 8 --save-interval-updates 1"


def saved(folder, update):
    (path,) = [*folder.glob(f"checkpoint_*_{update}.pt")]
    return path


def depth(path):
    return store.load(path).model_flags["encoder_layers"]


@pytest.fixture(scope="module")
def unbroken(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    return folder, traced(toy_data, folder, STAGED)


def test_stages_restart_the_optimiser_and_the_schedule(unbroken):
    folder, trace = unbroken
    assert [depth(saved(folder, update)) for update in range(1, 9)] == [2, 2, 4, 4, 4, 6, 6, 6]
    for update, steps in (2, 2), (3, 1), (5, 3), (6, 1), (8, 3):
        moments = store.load(saved(folder, update)).optimizer_state["state"]
        assert {int(state["step"]) for state in moments.values()} == {steps}
    # The first growth falls inside the warm-up. The second sets the counter from 5 back to 3.
    rates = [rate for _, _, rate in trace]
    assert rates[2:6] == pytest.approx(
        [2e-3, 3e-3, 3e-3 * math.sqrt(3 / 4), 3e-3 * math.sqrt(3 / 5)], rel=1e-3
    )
    assert rates[6:] == pytest.approx([3e-3 * math.sqrt(3 / 4), 3e-3 * math.sqrt(3 / 5)])


def test_a_checkpoint_of_any_stage_translates(unbroken):
    for update in 1, 4:
        translator = Translator(saved(unbroken[0], update), compiles=False)
        assert len(translator.models[0].encoder.stack.layers) == depth(saved(unbroken[0], update))
        assert len(translator.translate(["the dog"], beam=1)) == 1


@pytest.mark.slow
def test_a_resume_equals_an_unbroken_run(toy_data, unbroken, tmp_path):
    for stop in 2, 4, 6:  # just before a growth, inside a stage, and just after a growth
        with pytest.raises(SystemExit):
            traced(
                toy_data,
                tmp_path,
                STAGED,
                lambda done, stop=stop: done == stop and signal.raise_signal(signal.SIGTERM),
            )
        assert last(tmp_path).updates == stop
    traced(toy_data, tmp_path, STAGED)
    assert sorted(set(traced(toy_data, tmp_path, STAGED)))[-1] == unbroken[1][-1]
    torch.testing.assert_close(last(tmp_path).weights, last(unbroken[0]).weights, rtol=0, atol=0)


def test_half_precision_keeps_its_master_weights(toy_data, tmp_path):
    grow, seen = Growth._grow, []

    def watched(growth):
        model = growth.trainer.get_model()
        seen.append(
            {k: v.clone() for k, v in precision.master_weights(model, growth.trainer.optimizer).items()}
        )
        grow(growth)
        seen.append(
            {k: v.clone() for k, v in precision.master_weights(model, growth.trainer.optimizer).items()}
        )

    with mock.patch.object(Growth, "_grow", watched):
        traced(toy_data, tmp_path, f"{GROWING} --encoder-layers 4 --grow-at 2 --max-update 3 --bf16")
    before, after = seen
    name = "encoder.stack.layers.{}.1.branch.fc1.weight"
    assert not torch.equal(before[name.format(1)], before[name.format(1)].bfloat16().float())
    assert torch.equal(after[name.format(3)], before[name.format(1)])
    assert all(torch.equal(after[key], before[key]) for key in before if "connection.weight" not in key)


def test_memory_is_tried_at_full_depth_and_a_shallow_end_is_named(toy_data, tmp_path, warned):
    depths = []
    with mock.patch.object(
        memory,
        "try_hardest_batches",
        lambda trainer, _: depths.append(len(trainer.model.encoder.stack.layers)),
    ):
        traced(toy_data, tmp_path, f"{GROWING} --grow-at 5 6 --max-update 0 --stop-time-hours 1e-9")
    assert depths == [6]
    assert warned(2, 6, "encoder")


@pytest.mark.slow
def test_patience_counts_only_at_full_depth(toy_data, tmp_path):
    flags = GROWING.replace("--disable-validation", "--validate-interval-updates 1 --patience 1")
    traced(toy_data, tmp_path, f"{flags} --lr 1e-12 --grow-at 3 4 --max-update 20")
    assert (depth(tmp_path / "checkpoint_last.pt"), last(tmp_path).updates) == (6, 6)


@pytest.mark.slow
def test_the_rate_stays_positive_without_the_optimisers_state(toy_data, tmp_path):
    flags = f"{GROWING} {SCHEDULE} --encoder-layers 4 --grow-at 5 --max-update 6 --no-save-optimizer-state"
    traced(toy_data, tmp_path, flags)
    assert [rate > 0 for _, _, rate in traced(toy_data, tmp_path, flags)] == [True] * 12


def test_stages_follow_a_budget_of_epochs_and_combine_with_aeiuorder(toy_data, tmp_path):
    grow, grown = Growth._grow, []
    with mock.patch.object(
        Growth, "_grow", lambda self: (grown.append(self.trainer.get_num_updates()), grow(self))
    ):
        traced(
            toy_data, tmp_path, f"{GROWING} --max-update 0 --max-epoch 1 --max-tokens 1000 --aeiu-order-at 7"
        )
    state = last(tmp_path)
    updates = state.updates
    assert grown == pytest.approx([updates / 4, updates / 2], abs=1)
    assert len(state.record.reorderings[0]["stacks"]["encoder"]["permutations"]["f.fc1"]) == 6


@pytest.mark.slow
def test_a_shallow_model_can_be_grown_later(toy_data, unbroken, tmp_path):
    start = f"--finetune-from-model {saved(unbroken[0], 4)}"
    traced(toy_data, tmp_path / "on", f"{GROWING} --grow-at 1 2 --max-update 3 {start}")
    assert depth(tmp_path / "on" / "checkpoint_last.pt") == 6
    with pytest.raises(UserError, match="has 4 encoder layers, which do not grow to 12"):
        traced(toy_data, tmp_path / "off", f"{GROWING} --encoder-layers 12 --grow-by 6 {start}")


def test_a_language_model_grows(lm_data, tmp_path):
    flags = "--task language_modeling --tokens-per-sample 32 --arch deep_transformer_lm_tiny --grow-by 2"
    traced(lm_data, tmp_path, f"{flags} --max-update 3 --save-interval-updates 1 --disable-validation")
    layers = [store.load(saved(tmp_path, n)).model_flags["decoder_layers"] for n in (1, 2)]
    assert layers == [2, 4]


@pytest.mark.slow
def test_run_grows_and_averages_only_the_last_stage(cli, toy_data, tmp_path):
    flags = [*RUN_FLAGS, "--encoder-layers", 3, "--max-update", 8, "--save-interval-updates", 2]
    done = cli(
        "run",
        toy_data,
        "--out",
        tmp_path,
        "--arch",
        "deep_transformer_tiny",
        "--grow-by",
        1,
        "--beam",
        1,
        "--average-last",
        4,
        "--",
        *flags,
    )
    assert done.status == 0, done.err
    assert [depth(saved(tmp_path / "checkpoints", update)) for update in (4, 6)] == [2, 3]
    assert json.loads((tmp_path / "results.json").read_text())["averaged_updates"] == [6, 8]
    assert depth(tmp_path / "model.pt") == 3
    assert cli("average", tmp_path, "--last", 4, "--output", tmp_path / "mixed.pt").refused(
        "two sides of a growth"
    )


@pytest.mark.parametrize(
    ("arch", "flags", "words"),
    [
        ("deep_transformer_tiny", "--grow-by 3", "must divide the encoder's 8 layers"),
        ("deep_transformer_tiny", "--grow-by 8", "two or more stages"),
        ("deep_transformer_tiny", "-- --grow-at 5", "does nothing without --grow-by"),
        ("deep_transformer_tiny", "--grow-by 2 -- --grow-at 5 4 9", "needs 3 rising updates"),
        ("deep_transformer_tiny", "--grow-by 4 -- --grow-at 9 --max-update 9", "is not before"),
        ("deep_transformer_tiny", "--grow-by 4 -- --store-ema", "--store-ema"),
        ("deep_transformer_tiny", "--grow-by 4 -- --grow-by 2", "contradicts"),
        ("deep_transformer_tiny", "--grow-by 4 -- --heartbeat-timeout 9", "--heartbeat-timeout"),
        ("deep_transformer_tiny", "--grow-by 4 -- --aeiu-order-at 3 --aeiu-decoder same", "--grow-by breaks"),
        ("deep_transformer_tiny", "-- --aeiu-order-at 3 --aeiu-decoder same", "needs equal depths"),
        ("deep_transformer_tiny", "-- --aeiu-direction random", "without --aeiu-order-at"),
        ("deepnorm_transformer_tiny", "--grow-by 4", "residual or dlcl"),
        ("sandwich_transformer_tiny", "--grow-by 4", "must repeat every 4 layers"),
        ("delight_transformer_tiny", "--grow-by 1", "cannot copy d"),
        ("sdt_transformer_tiny", "--grow-by 4", "would split blocks of 3"),
        ("transformer", "--grow-by 2", "cannot grow"),
    ],
)
def test_refusals(cli, toy_data, tmp_path, arch, flags, words):
    assert cli("run", toy_data, "--out", tmp_path / "run", "--arch", arch, *flags.split()).refused(words)
    assert not (tmp_path / "run").exists()
