"""What `run` would do, and what it refuses, before anything is started or written."""

import shlex
import shutil

import pytest

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.config import recipes
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows import devices
from fairseq_ext.workflows.run import recipe
from fairseq_ext.workflows.run.plan import early_flags, make_plan
from fairseq_ext.workflows.run.request import Request
from tests.conftest import ROOT

V1 = ROOT / "tests" / "formats" / "v1"
SLURM = {
    "SLURM_JOB_ID": "4242",
    "SLURM_STEP_NODELIST": "node[07-08]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
    "MASTER_ADDR": "localhost",
}


@pytest.fixture
def planned(cli, toy_data, tmp_path):
    """The parsed flags of the fairseq-train that a dry run prints."""

    def plan(flags):
        outcome = cli("run", toy_data, "--out", tmp_path / "out", "--dry-run", *shlex.split(flags))
        assert outcome.status == 0, outcome.err
        assert not (tmp_path / "out").exists()
        train, test = map(shlex.split, outcome.out.splitlines())
        assert test[:2] == ["fairseq-ext", "translate"]
        return parse_training_flags(train[train.index(str(toy_data)) :])

    return plan


def default_recipe(minutes, corpus, gpus=0, threads=1):
    request, machine = (
        Request(data=ROOT, out=ROOT, minutes=minutes),
        devices.Machine(devices.Devices(1), gpus, threads),
    )
    return recipe.default_recipe(request, early_flags(request), corpus, machine)


@pytest.mark.parametrize(("ranks", "update_freq"), [(1, 16), (8, 2)])
def test_devices_change_the_accumulation_and_not_the_schedule(planned, ranks, update_freq):
    args = planned(f"--arch dlcl_transformer_prenorm_deep_wmt_en_de --devices {ranks} --fp16")
    assert (args.max_tokens, args.update_freq, args.distributed_world_size) == (4096, [update_freq], ranks)
    assert (args.lr, args.warmup_updates, args.max_update, args.fp16) == ([2e-3], 16_000, 50_000, True)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 1e-3",
        "--dropout 0.1",
        "--encoder-connection=dlcl",
        "--encoder-layers 30",
        "--max-update 900000",
        "--encoder-learned-pos",
    ],
)
@pytest.mark.sampled(3)
def test_no_flag_of_fairseq_changes_the_default_model(planned, flags):
    assert planned(f"-- {flags}").arch == planned("").arch == "lean_transformer_tiny"


def test_the_default_recipe_is_muon_unless_a_flag_rules_it_out(planned):
    asked = "", "-- --optimizer adam", "-- --memory-efficient-bf16"
    found = [(args.optimizer, *args.lr) for args in map(planned, asked)]
    assert found == [("fused_muon", recipes.FAST.lr), ("adam", 2.5e-3), ("fused_adam", 2.5e-3)]


@pytest.mark.parametrize(
    ("minutes", "corpus", "gpus", "size", "dropout", "batch"),
    [
        (3, 2_000_000, 0, "tiny", 0.0, 1024),
        (60, 2_000_000, 0, "small", 0.1, 4096),
        (233, 7_000_000, 0, "small", 0.1, 8192),  # 420 core minutes, where docs/study.md has medium behind
        (60, 400_000, 0, "tiny", 0.3, 4096),
        (60, 2_000_000, 1, "medium", 0.3, 8192),
        (600, 130_000_000, 8, "base", 0.3, 32_768),
        (None, 130_000_000, 1, "base", 0.0, 8192),
    ],
)
def test_the_default_follows_the_corpus_the_budget_and_the_device(
    minutes, corpus, gpus, size, dropout, batch
):
    found = default_recipe(minutes, corpus, gpus, threads=2)
    assert (found.arch, found.dropout, found.tokens_per_update) == (
        f"lean_transformer_{size}",
        dropout,
        batch,
    )


def test_the_decay_falls_in_a_long_run_and_fine_tuning_has_none(planned, toy_data, tmp_path):
    short, long = (default_recipe(minutes, 130_000_000, gpus=8) for minutes in (0.1, 600))
    assert short.kept == {"--weight-decay": 0.1}
    assert long.kept["--weight-decay"] == pytest.approx(0.1 * (10_000 / long.updates) ** 0.5, abs=1e-3)
    assert planned("").weight_decay == 0.1
    fairseq_ext.run(toy_data, out=tmp_path / "first", beam=1, max_len_b=2, train_flags=["--max-update", 1])
    assert planned(f"--from {tmp_path / 'first' / 'model.pt'}").weight_decay == 0


def test_only_long_sentences_start_with_the_short_ones(planned, monkeypatch):
    assert planned("").short_first == 0
    monkeypatch.setattr("fairseq_ext.workflows.run.flags.LONG_SENTENCES", 2)
    found = [
        planned(flags).short_first for flags in ("", "-- --short-first 0", "--arch fast_transformer_tiny")
    ]
    assert found == [recipes.LEAN.short_first, 0, 0]


@pytest.mark.parametrize(
    ("arch", "rate"), [("dlcl_transformer_tiny", 2.5e-3), ("delight_transformer_tiny", 5e-3)]
)
def test_a_run_that_began_with_an_earlier_default_keeps_its_model_and_rate(tmp_path, arch, rate):
    request, old = Request(data=V1 / "data", out=tmp_path), store.load(V1 / "checkpoint_last.pt")
    old.record.training["settings"] |= {"--arch": arch, "--lr": [rate]}
    old.save(request.last_checkpoint)
    found = make_plan(request).settings
    assert (found["--arch"], found["--lr"]) == (arch, [rate])


def test_the_budget_counts_the_threads_that_training_gets(monkeypatch):
    picked = []
    for threads in "1", "2":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        picked.append(default_recipe(25, 2_000_000, threads=devices.probe(True, None).threads).arch)
    assert picked == ["lean_transformer_tiny", "lean_transformer_small"]


def test_rdrop_gets_dropout_however_short_the_run(planned):
    assert [planned(f"-- --max-update 1 {flag}").dropout for flag in ("", "--consistency rdrop")] == [0, 0.1]


@pytest.mark.parametrize(("schedule", "warned"), [("inverse_sqrt", True), ("wind_down", False)])
def test_a_warmup_that_outlasts_the_run_draws_a_warning(planned, caplog, schedule, warned):
    planned(f"-- --max-update 100 --warmup-updates 400 --lr-scheduler {schedule}")
    assert ("100 of 400 warm-up updates" in caplog.text) == warned


@pytest.mark.parametrize(("minutes", "warned"), [(10, False), (600, True)])
def test_a_budget_far_beyond_the_corpus_draws_a_warning(caplog, minutes, warned):
    default_recipe(minutes, 50_000)
    assert ("overfit" in caplog.text) == warned


@pytest.mark.parametrize("arch", ["deep_transformer", "deep_transformer_lm", "lvbert_small", "transformer"])
def test_help_lists_the_flags_of_what_was_chosen(capsys, arch):
    chosen = "--optimizer fused_muon --criterion fused_label_smoothed_cross_entropy"
    with pytest.raises(SystemExit) as stop:
        parse_training_flags(f"--arch {arch} --help {chosen}".split())
    shown = capsys.readouterr().out
    assert stop.value.code == 0 and "--muon-steps" in shown and "--simcut-rate" in shown
    assert "coder-layers " in shown and ("--qk-norm" in shown) == (arch != "transformer")


def test_a_tiny_post_norm_model_gets_a_lower_rate(planned):
    assert [planned(f"--arch {name}_transformer_tiny").lr for name in ("dlcl", "deepnorm")] == [
        [2.5e-3],
        [1e-3],
    ]


def test_the_users_flags_replace_the_defaults(planned):
    args = planned(
        "--tokens-per-update 3000 --minutes 6 --bf16 -- --max-tokens=1024 --lr 0.5 --wind-down-share 0.4"
    )
    assert (args.max_tokens, args.update_freq, args.lr, args.wind_down_share) == (1000, [3], [0.5], 0.4)
    assert (args.stop_time_hours, args.max_update, args.lr_scheduler) == (0.1, 0, "wind_down")
    assert args.bf16 and not args.tpu
    args = planned("--arch deep_transformer -- --max-sentences 8 --optimizer sgd --warmup-init-lr 1e-5")
    assert (args.batch_size, args.max_tokens, args.update_freq, args.warmup_init_lr) == (8, None, [1], 1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fp16 --bf16", "not allowed with"),
        ("--bf16 -- --fp16", "--fp16 after -- contradicts the precision bf16"),
        ("--bf16 --precision fp32", "--bf16 contradicts --precision fp32"),
        ("--fp16 -- --cpu", "needs a GPU"),
        ("--minutes 0", "must be above 0"),
        ("--minutes 5 -- --stop-time-hours 1", "contradicts --minutes"),
        ("--tokens-per-update 999 -- --update-freq 2", "derives the batches"),
        ("--tokens-per-update 64 --devices 2 -- --cpu", "raise it"),
        ("--average-best 2 --average-last 2", "contradicts"),
        ("--average-best 2 -- --disable-validation", "contradicts --disable-validation"),
        ("-- --save-dir elsewhere", "contradicts --out"),
        ("-- --arch transformer", "contradicts run's own --arch"),
        ("-- --distributed-world-size 2", "--devices"),
        ("-- --restore-file other.pt", "--continue-once"),
        ("-- --reset-optimizer", "on every resume"),
        ("-- --no-last-checkpoints", "checkpoint_last.pt"),
        ("-- --max-update 50 --aeiu-order-at 50", "--aeiu-order-at 50 is not before"),
        ("-- --max-tokens 4 --update-freq 2", "would be skipped; raise --max-tokens"),
        ("-- --max-source-positions 4 --max-target-positions 4", "skipped; raise --max-source-positions"),
        ("-- --no-such-flag", "--no-such-flag"),
        ("-- --valid-subset dev", "no dev split"),
        ("-- --encoder-attention-heads 5", "heads"),
        ("-- --wind-down-share 2", "--wind-down-share"),
        ("-- --muon-momentum 1.5", "--muon-momentum is 1.5"),
        ("-- --muon-steps 0", "--muon-steps is 0"),
        ("-- --muon-lr-scale -1", "--muon-lr-scale is -1"),
        ("-- --consistency simcut --simcut-rate 1.5", "--simcut-rate is 1.5"),
        ("-- --consistency simcut --consistency-weight -1", "--consistency-weight is -1"),
        ("-- --consistency-weight 5", "without --consistency"),
        ("-- --consistency rdrop --dropout 0 --encoder-layerdrop 0.1 --max-update 1", "without dropout"),
        ("--arch transformer -- --optimizer fused_muon", "architecture of fairseq-ext"),
        ("--arch transformer -- --consistency simcut", "architecture of fairseq-ext"),
        ("--arch deep_transformer -- --muon-steps=3", "--muon-steps needs --optimizer fused_muon"),
        ("-- --criterion cross_entropy --consistency simcut", "needs --criterion fused_label_smoothed"),
        ("--arch no_such_arch", "no_such_arch"),
        ("--arch transformer_lm", "not a translation model"),
        ("--arch transformer -- --share-all-embeddings --decoder-embed-dim 64", "--share-all-embeddings"),
    ],
)
@pytest.mark.sampled(4)
def test_mistakes_are_refused_before_anything_is_written(cli, toy_data, tmp_path, flags, words):
    assert cli("run", toy_data, "--out", tmp_path / "out", *shlex.split(flags)).refused(words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fp16", "needs a GPU"),
        ("--fp16 --devices 2 -- --cpu", "needs a GPU"),
        ("-- --optimizer fused_muon --memory-efficient-bf16", "fused_muon"),
        ("-- --optimizer fused_muon --fp16-adam-stats", "fused_muon"),
        ("--beam 100000", "--beam"),
    ],
)
@pytest.mark.sampled(2)
def test_a_dry_run_refuses_what_training_would(cli, toy_data, tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert cli("run", toy_data, "--out", tmp_path, "--dry-run", *flags.split()).refused(words)


def test_a_model_is_not_fine_tuned_backwards_by_accident(cli, planned, toy_data, toy_model, tmp_path):
    outcome = cli("run", toy_data, "--from", toy_model, "--reverse", "--out", tmp_path / "out")
    assert outcome.refused("translates en-de, not de-en", "--reverse")
    assert planned(f"--reverse -- --finetune-from-model {toy_model}").source_lang == "de"


def test_unusable_folders_are_refused(cli, toy_data, tmp_path):
    assert cli("run", tmp_path / "nowhere", "--out", tmp_path / "out").refused("not a data folder")
    assert cli("run", toy_data, "--out", tmp_path / "12:30").refused("':'", "rename it")
    data = shutil.copytree(toy_data, tmp_path / "data")
    (data / "test.en-de.de.bin").write_bytes(b"")
    assert cli("run", data, "--out", tmp_path / "out").refused("cut short")
    (tmp_path / "model.pt").write_text("precious")
    assert cli("run", toy_data, "--out", tmp_path).refused("model.pt already exists")
    assert cli("run", toy_data, "--out", tmp_path / "model.pt" / "out", "--dry-run").refused("cannot write")


def test_accumulation_keeps_the_tokens_per_update():
    for total in 512, 25_000, 65_536:
        for ranks in 1, 3, 8:
            max_tokens, update_freq = devices.accumulation(total, ranks, 3584)
            assert max_tokens <= 3584
            assert 0.98 * total <= ranks * max_tokens * update_freq <= total


def test_one_machine():
    assert devices.find(0, None, {}) == devices.find(4, 1, {}) == devices.Devices(1)
    assert (
        "--nproc-per-node=4" in devices.find(4, None, {"SLURM_NTASKS": "4"}).launcher
    )  # sbatch without srun
    with pytest.raises(UserError, match="has 4 GPUs"):
        devices.find(4, 8, {})


def test_a_slurm_task_for_each_node_starts_a_rank_for_each_gpu():
    found = devices.find(8, None, SLURM)
    assert (found.ranks, found.leader) == (16, False)
    assert {"--nnodes=2", "--node-rank=1", "--nproc-per-node=8", "--master-addr=localhost"} <= set(
        found.launcher
    )


@pytest.mark.parametrize(("visible", "device"), [(4, "3"), (1, "0")])
def test_a_slurm_task_for_each_gpu_is_one_rank(visible, device):
    found = devices.find(
        visible, 8, SLURM | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "7", "SLURM_LOCALID": "3"}
    )
    assert not found.launcher
    assert [found.environment[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["8", "7", device]


def test_launchers_that_cannot_work_are_refused(monkeypatch, tmp_path):
    with pytest.raises(UserError, match="contradicts the launcher's 16 ranks"):
        devices.find(8, 8, SLURM)
    with pytest.raises(UserError, match="not MASTER_ADDR"):
        devices.find(0, None, {"RANK": "0", "WORLD_SIZE": "2"})
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"scontrol cannot list .* set MASTER_ADDR"):
        devices.find(8, None, SLURM | {"MASTER_ADDR": ""})


@pytest.mark.parametrize(
    "keywords", [{"minutes": -1}, {"tokens_per_update": 0}, {"devices": 0}, {"precision": "fp8"}]
)
def test_python_refuses_what_the_command_refuses(toy_data, tmp_path, keywords):
    with pytest.raises(UserError, match="must be"):
        fairseq_ext.run(toy_data, out=tmp_path, dry_run=True, **keywords)


@pytest.mark.parametrize(("precision", "size"), [(None, "small"), ("fp32", "tiny")])
def test_bfloat16_units_raise_the_budget_only_if_they_are_used(precision, size):
    request = Request(data=ROOT, out=ROOT, minutes=15, precision=precision)
    machine = devices.Machine(devices.Devices(1), 0, 1, bf16=True)
    found = recipe.default_recipe(request, early_flags(request), 2_000_000, machine)
    assert found.arch == f"lean_transformer_{size}"
