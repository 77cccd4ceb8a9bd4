"""What `run` chooses on a CPU: the precision, the ranks and the passes."""

import pytest

from fairseq_ext.checkpoints import store
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.workflows.run import cores
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of
from tests.training.helpers import assert_same_weights, last


@pytest.fixture
def machine(monkeypatch):
    def pose(threads, bf16=True, memory=1 << 40):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
        monkeypatch.setattr("fairseq_ext.workflows.devices.has_bf16_units", lambda: bf16)
        monkeypatch.setattr(cores, "usable_memory", lambda: memory)

    return pose


def planned(data, out, flags="", **options):
    plan = make_plan(request_of(data, out, train_flags=flags.split(), **options))
    return plan, parse_training_flags(plan.train[len(plan.machine.devices.launcher) + 1 :])


@pytest.mark.parametrize(
    ("bf16", "options", "expected"),
    [
        (True, {}, "bf16-autocast"),
        (True, {"arch": "delight_transformer_tiny"}, "bf16-autocast"),
        (False, {}, "fp32"),
        (True, {"precision": "fp32"}, "fp32"),
        (True, {"flags": "--encoder-embed-dim 32"}, "fp32"),
        (True, {"arch": "transformer_tiny"}, "fp32"),
    ],
)
def test_bfloat16_is_picked_where_it_is_faster(machine, toy_data, tmp_path, bf16, options, expected):
    machine(1, bf16)
    plan, _ = planned(toy_data, tmp_path, **options)
    assert (plan.recipe.precision, "--bf16-autocast" in plan.train) == (expected, expected != "fp32")


@pytest.mark.parametrize(
    ("threads", "memory", "ranks", "each"), [(1, 99, 1, 1), (6, 99, 4, 1), (32, 99, 16, 2), (8, 3, 2, 4)]
)
def test_the_ranks_follow_the_machine_and_the_update_does_not(
    machine, toy_data, tmp_path, threads, memory, ranks, each
):
    machine(threads, memory=memory << 30)
    plan, args = planned(toy_data, tmp_path, tokens_per_update=4096)
    assert (args.distributed_world_size, args.update_freq, args.max_tokens) == (ranks, [16 // ranks], 256)
    assert args.join_batches == min(16 // ranks, 8)
    assert int(plan.environment.get("OMP_NUM_THREADS", threads)) == each


def test_the_default_update_gives_every_core_a_rank(machine, toy_data, tmp_path):
    machine(6)
    assert planned(toy_data, tmp_path, minutes=15)[1].distributed_world_size == 6


def test_the_users_devices_and_batches_are_kept(machine, toy_data, tmp_path):
    machine(4)
    assert planned(toy_data, tmp_path, devices=1)[1].distributed_world_size == 1
    _, args = planned(toy_data, tmp_path, "--max-tokens 512", tokens_per_update=4096)
    assert (args.max_tokens, args.join_batches, args.distributed_world_size) == (512, 1, 4)


def test_a_model_that_cannot_join_batches_keeps_large_ones(machine, toy_data, tmp_path):
    machine(1)
    _, args = planned(toy_data, tmp_path, "--attention-dropout 0.1", tokens_per_update=4096)
    assert (args.max_tokens, args.join_batches) == (2048, 1)


@pytest.mark.slow
def test_a_run_goes_on_with_other_cores_and_without_bfloat16(machine, cli, toy_data, tmp_path):
    def run(name, updates, *options):
        flags = f"--max-update {updates} --lr-scheduler fixed --lr 1e-3 --adam-eps 1e-4 --dropout 0.1"
        done = cli(
            "run",
            toy_data,
            "--out",
            tmp_path / name,
            "--beam",
            1,
            "--max-len-b",
            2,
            *options,
            "--",
            *flags.split(),
        )
        assert done.status == 0, done.err
        return last(tmp_path / name / "checkpoints")

    machine(2, bf16=False)
    assert run("moved", 2).record.training["layout"][0] == 2
    machine(1, bf16=False)
    assert_same_weights(run("moved", 4), run("stayed", 4), tolerance=2e-4)

    saved = store.load(tmp_path / "moved/checkpoints/checkpoint_last.pt")
    assert saved.record.training["layout"][0] == 1
    machine(1, bf16=True)
    assert run("halved", 1).model_flags["bf16_autocast"]
    machine(1, bf16=False)
    assert not run("halved", 2).model_flags["bf16_autocast"]
