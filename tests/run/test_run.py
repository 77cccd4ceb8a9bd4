"""`fairseq-ext run` from end to end, through the real fairseq-train."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.history import Diverged, History
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring import score
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows import folder
from fairseq_ext.workflows.commands import HISTORY, train
from fairseq_ext.workflows.run import pipeline
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import Request
from tests.conftest import ROOT
from tests.helpers import fairseq
from tests.training import helpers
from tests.training.helpers import DEADLINE, RUN_FLAGS, Child, last, wait_until

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's death")


def words(data, out, *own, train="--max-update 4"):
    return [
        "run",
        data,
        "--out",
        out,
        "--beam",
        1,
        "--tokens-per-update",
        512,
        *own,
        "--",
        *RUN_FLAGS,
        *train.split(),
    ]


def results(out):
    return json.loads((out / "results.json").read_text(encoding="utf-8"))


def lines(path):
    return path.read_text(encoding="utf-8").split("\n")[:-1]


def updates_logged(out):
    return len(History(out / HISTORY).series("loss"))


def test_a_run_folder_of_the_released_code_resumes_with_its_losses(cli, tmp_path, caplog):
    """392c398 trained these three updates without --arch, and itself went on to the losses below."""
    v1 = ROOT / "tests" / "formats" / "v1"
    out = shutil.copytree(v1 / "run", tmp_path / "out")
    flags = (
        "--encoder-embed-dim 8 --encoder-ffn-embed-dim 8 --encoder-attention-heads 1 --decoder-attention-heads 1 "
        "--encoder-layers 1 --decoder-layers 1 --log-interval 1"
    )
    command = ["run", v1 / "data", "--out", out, "--beam", 1, "--", *flags.split()]
    assert cli(*command, "--dropout", 0.3).refused("--dropout was 0.0 and is now 0.3")
    data = shutil.copytree(v1 / "data", tmp_path / "data")
    with (data / "train.en-de.de.bin").open("r+b") as stream:
        stream.write(b"\x05\x00\x05\x00")
    assert cli("run", data, *command[2:]).refused("data's fingerprint")
    assert cli(*command, "--max-update", 6).status == 0
    assert History(out / HISTORY).series("loss") == pytest.approx({4: 8.15, 5: 8.048, 6: 7.996}, abs=0.002)
    plan = json.loads((out / "plan.json").read_text())
    assert (plan["recipe"]["arch"], plan["budget"]["max_update"]) == ("fast_transformer_tiny", 6)
    assert shlex.join(plan["train"]) == results(out)["commands"][0]

    # A resume reads the plan. A new run of this length would get a larger batch and more dropout.
    plan["recipe"]["precision"] = "tf32"
    (out / "plan.json").write_text(json.dumps(plan))
    caplog.clear()
    longer = cli(*command[:6], "--minutes", 500, "--dry-run", *command[6:])
    assert "goes on with fast_transformer_tiny, dropout 0 " in caplog.text
    assert "--dropout 0.0" in longer.out and longer.out.startswith("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 ")


@pytest.mark.slow
def test_a_run_that_only_tries_a_rate_translates_no_test_set(toy_data, tmp_path):
    flags = [*RUN_FLAGS, "--max-update", "4"]
    assert not pipeline.run(make_plan(Request(data=toy_data, out=tmp_path, tested=False, train_flags=flags)))
    assert results(tmp_path)["validation"]["nll_loss"] > 0 and "bleu" not in results(tmp_path)
    assert not list(tmp_path.glob("*.hyp.*"))


@pytest.mark.slow
def test_a_timed_run_on_awkward_paths_and_test_sets(cli, toy_data, tmp_path, monkeypatch, warned):
    root, text = tmp_path / """it's "Köln" 北京 $x [1] a,b=c \\""", toy_data.parent / "text"
    root.mkdir()
    monkeypatch.chdir(root)
    for language in "en", "de":
        first, second, *_ = lines(text / f"test.{language}")
        odd = [first, "", " ".join([second] * 12), second]
        (root / f"odd.{language}").write_text("\n".join(odd) + "\n", encoding="utf-8")
    with (root / "odd.en").open("a") as source, (root / "odd.de").open("a", encoding="utf-8") as target:
        print(*[lines(text / "test.en")[2]] * 150, file=source)
        print(lines(text / "test.de")[2], file=target)
    sets = ["--train", text / "train", "--valid", "odd", "--test", text / "test", "odd"]
    assert cli("prepare", "-s", "en", "-t", "de", *sets, "--workers=1", "--out", "data").status == 0

    outcome = cli(
        *words("data", "out", "--minutes", 0.05, "--average-best", 2, train="--save-interval-updates 3")
    )
    assert outcome.status == 0, outcome.err
    out, found = root / "out", results(root / "out")
    assert {split: test["name"] for split, test in found["tests"].items()} == {"test": "test", "test1": "odd"}
    assert found["bleu"] == score(lines(out / "test.hyp.de"), [lines(text / "test.de")], "de").bleu
    assert outcome.out.count("sacreBLEU") == 2
    hypotheses = lines(out / "test1.hyp.de")
    assert len(hypotheses) == 5
    assert hypotheses[1] == ""
    assert warned("line 5")
    assert hypotheses[4:] == fairseq_ext.load(out / "model.pt").translate(lines(root / "odd.en")[4:], beam=1)
    state = last(out / "checkpoints")
    assert state.state["extra_state"]["previous_training_time"] > 3
    assert state.state["optimizer_history"][-1]["lr_scheduler_state"]["seconds"] > 0
    assert found["updates"] == state.updates


@linux
@pytest.mark.slow
def test_a_run_that_is_killed_continues_to_the_same_model(cli, toy_data, tmp_path, monkeypatch, caplog):
    def command(out, *own, more=""):
        flags = f"--lr-scheduler inverse_sqrt --max-update {budget} {more}"
        return words(toy_data, out, "--average-last", 2, *own, train=flags)

    out, budget = tmp_path / "out", 99_999  # so that it cannot finish before it is killed
    child = Child(tmp_path / "log", helpers.fairseq_ext, *command(out))
    wait_until(lambda: updates_logged(out) or not child.process.is_alive())
    (trainer,) = helpers.descendants(child.pid)
    os.kill(trainer, signal.SIGSTOP)  # so that it is still at work when the second run comes
    try:
        os.kill(child.pid, signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
        monkeypatch.setattr(folder, "WAIT_SECONDS", 0.3)
        assert cli(*command(out)).refused("another run is using")
    finally:
        os.kill(trainer, signal.SIGCONT)
    wait_until(lambda: not helpers.is_running(trainer))
    budget = last(out / "checkpoints").updates + 25  # past the end of an epoch
    assert not (out / "model.pt").exists()

    assert cli(*command(out, more="--lr 0.5 --seed 7")).refused("is now 0.5", "--seed was 1 and is now 7")
    assert cli(*command(out, "--arch", "deep_transformer_tiny")).refused("--arch was lean_transformer_tiny")
    data = shutil.copytree(toy_data, tmp_path / "data")
    with (data / "train.en-de.de.bin").open("r+b") as stream:
        stream.write(b"\x05\x00\x05\x00")
    assert cli("run", data, *command(out)[2:]).refused("data's fingerprint")
    assert cli(*command(out)).status == 0
    assert results(out)["updates"] == results(out)["averaged_updates"][1] == budget

    whole = tmp_path / "whole"
    plan = cli(*command(whole, "--dry-run")).out.splitlines()[0]
    fairseq("train", *shlex.split(plan)[1:])
    assert cli("average", whole, "--last", 2, "--output", whole / "model.pt").status == 0
    helpers.assert_same_weights(store.load(out / "model.pt"), store.load(whole / "model.pt"))

    before, logged = results(out), updates_logged(out)
    assert cli(*command(out)).status == 0
    assert (results(out), updates_logged(out)) == (before, logged)


@linux
@pytest.mark.slow
def test_the_stock_model_on_two_devices_and_a_plain_folder(cli, toy_data, tmp_path, caplog, warned):
    source = DataFolder(toy_data)
    for codec in source.source_codec, source.target_codec:
        for split in "train", "valid", "test":
            texts = lines(toy_data.parent / "text" / f"{split}.{codec.language}")
            texts += [" ".join(texts * 5)] if split == "test" else []
            pieces = (" ".join(codec.symbols[index - 4] for index in ids) for ids in codec.encode(texts))
            (tmp_path / f"{split}.{codec.language}").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    sets = [f"--{split}pref={tmp_path / split}" for split in ("train", "valid", "test")]
    fairseq("preprocess", "-s", "en", "-t", "de", *sets, "--destdir", tmp_path / "data")

    def command(budget):
        own = ["--arch", "transformer_iwslt_de_en", "--devices", 2]
        return words(tmp_path / "data", out, *own, train=f"--num-workers 1 --max-update {budget}")

    out = tmp_path / "out"
    child = Child(tmp_path / "log", helpers.fairseq_ext, *command(99_999))
    wait_until(lambda: updates_logged(out) or not child.process.is_alive())
    started = helpers.descendants(child.pid)
    os.kill(child.pid, signal.SIGTERM)
    assert child.wait() == 143, child.output
    wait_until(lambda: not any(map(helpers.is_running, started)))
    updates = last(out / "checkpoints").updates
    assert updates >= updates_logged(out) > 0

    assert cli(*command(updates + 2), "--no-scale-embedding").refused("--no-scale-embedding")
    outcome = cli(*command(updates + 2))
    assert outcome.status == 0, outcome.err
    assert f"{tmp_path / 'data'} has no raw references" in caplog.text
    assert warned("line 31")
    assert last(out / "checkpoints").record.training["layout"][0] == 2
    assert results(out)["updates"] == updates + 2
    assert len(lines(out / "test.hyp.de")) == 31
    assert "▁" not in (out / "test.hyp.de").read_text(encoding="utf-8")


def assert_one_leader_scored(out, outputs):
    assert last(out / "checkpoints").record.training["layout"][0] == 2
    assert results(out)["updates"] == 4
    assert ["sacreBLEU" in output for output in outputs] == [True, False]
    assert last(out / "checkpoints").state["cfg"]["dataset"]["max_tokens"] == 256


@pytest.mark.slow
def test_two_machines_under_torchrun(toy_data, tmp_path):
    place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={helpers.free_port()}"]
    machines = []
    for node in range(2):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *place,
            f"--node-rank={node}",
            "-m",
            "fairseq_ext",
        ]
        with (tmp_path / f"{node}.log").open("w") as log:
            command = [*launcher, *map(str, words(toy_data, tmp_path / "out"))]
            machines.append(subprocess.Popen(command, stdout=log, stderr=log))
    try:
        statuses = [machine.wait(DEADLINE) for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    outputs = [(tmp_path / f"{node}.log").read_text() for node in range(2)]
    assert statuses == [0, 0], outputs
    assert_one_leader_scored(tmp_path / "out", outputs)


@pytest.mark.slow
def test_two_slurm_tasks(toy_data, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(
        '#!/bin/sh\n[ "$*" = "show hostnames node[1-2]" ] && printf "localhost\\nlocalhost\\n"\n'
    )
    scontrol.chmod(0o755)
    step = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "MASTER_PORT": str(helpers.free_port()),
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_NODELIST": "node[1-2]",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_LOCALID": "0",
    }
    command = words(toy_data, tmp_path / "out")
    tasks = [
        Child(
            tmp_path / f"{task}.log", helpers.fairseq_ext, *command, environment=step | {"SLURM_PROCID": task}
        )
        for task in "01"
    ]
    assert tasks[1].wait() == 0, tasks[1].output
    assert (tmp_path / "out" / "results.json").exists(), "a task left before the leader was done"
    assert tasks[0].wait() == 0, tasks[0].output
    assert_one_leader_scored(tmp_path / "out", [task.output for task in tasks])


def python(code, folder):
    train([sys.executable, "-c", code], folder)


@pytest.mark.parametrize(("status", "kind"), [("refused", UserError), ("diverged", Diverged)])
def test_the_recorded_outcome_becomes_our_error_whatever_was_printed(tmp_path, status, kind):
    line = json.dumps({"event": "Outcome", "status": status, "message": "out of memory; use less"})
    code = f"import os; print({line!r}, file=open(os.environ['FAIRSEQ_EXT_HISTORY'], 'a'), flush=True)"
    with pytest.raises(UserError, match=r"^out of memory; use less$") as error:
        python(f"print('fairseq-ext: error: noise'); {code}; exit(1)", tmp_path)
    assert error.type is kind


def test_a_command_that_dies_ends_the_run_even_if_its_child_lingers(tmp_path):
    code = "import os, time\nif pid := os.fork(): print(pid); os.kill(os.getpid(), 9)\ntime.sleep(999)"
    with pytest.raises(SystemExit, match=r"was killed.*the same command continues.*the whole log is"):
        python(code, tmp_path)
    os.kill(int((tmp_path / "train.log").read_text()), signal.SIGKILL)


@pytest.mark.slow
def test_a_rank_that_outlives_a_killed_one_does_not_hide_the_cause(tmp_path):
    code = """
from multiprocessing import Pipe
from types import SimpleNamespace
from fairseq_ext.compat.recording import recording
from fairseq_ext.training.exchange import SharedMemory

ours, theirs = Pipe()
theirs.close()
with recording():
    SharedMemory.collect(SimpleNamespace(rank=1, _peers=[ours]))
"""
    with pytest.raises(
        SystemExit, match=r"another rank has ended\nfairseq was killed .if for lack of memory"
    ):
        python(code, tmp_path)
