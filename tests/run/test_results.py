"""What `run` ships, what it says of it, and what it leaves alone."""

import errno
import json
import os
import shutil

import pytest
import torch

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.history import History
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring import score
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of
from tests.conftest import ROOT
from tests.training.helpers import RUN_FLAGS

FLAGS = [*RUN_FLAGS, "--max-update", "4", "--save-interval-updates", "2"]
OPTIONS = {"beam": 1, "max_len_a": 0, "max_len_b": 6, "tokens_per_update": 256}


def run(data, out, *flags, **options):
    return fairseq_ext.run(data, out=out, train_flags=[*FLAGS, *flags], **OPTIONS | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edit_checkpoints(out, edit):
    for path in (out / "checkpoints").glob("*.pt"):
        edit(checkpoint := store.load(path))
        checkpoint.save(path)


@pytest.fixture(scope="module")
def first(toy_data, tmp_path_factory):
    run(toy_data, out := tmp_path_factory.mktemp("run"))
    return out


@pytest.fixture
def finished(first, tmp_path):
    """A copy of a finished run, with checkpoints from updates 2 and 4."""
    return shutil.copytree(first, tmp_path / "out")


def test_the_best_checkpoint_is_shipped_if_it_beats_the_average(toy_data, finished):
    def overfit(checkpoint):
        if checkpoint.updates == 4:
            checkpoint.state["model"] = {name: 3 * weight for name, weight in checkpoint.weights.items()}
            checkpoint.validation_score = 99

    assert json.loads((finished / "results.json").read_text())["averaged_updates"] == [4]
    edit_checkpoints(finished, overfit)
    found, best = run(toy_data, finished), store.load(finished / "checkpoints" / "checkpoint_1_2.pt")
    assert (found["updates"], found["averaged_updates"]) == (4, [2])
    assert found["validation"]["model"] == pytest.approx(best.validation_score, abs=0.002)
    torch.testing.assert_close(dict(store.load(finished / "model.pt").weights), dict(best.weights))


@pytest.mark.parametrize(
    ("loss", "bleu", "tested", "shipped"),
    [
        (3.01, 41, True, [4]),
        (3.01, 39, True, [2]),
        (3.01, 40, True, [2]),
        (3.1, 41, True, [2]),
        (3.01, 41, False, [2]),  # A run that only tries a rate goes by its loss.
    ],
)
def test_validation_bleu_decides_between_close_losses(
    toy_data, finished, monkeypatch, loss, bleu, tested, shipped
):
    def rescore(checkpoint):
        checkpoint.validation_score = 3.0 if checkpoint.updates == 2 else loss

    def validate(path):
        found = (3.0, 40) if store.load(path).updates == 2 else (loss, bleu)
        return {"loss": found[0], "nll_loss": found[0], "bleu": found[1], "chance": 10}

    edit_checkpoints(finished, rescore)
    monkeypatch.setattr("fairseq_ext.workflows.run.weights.FEWEST_JUDGED", 2)
    monkeypatch.setattr("fairseq_ext.workflows.run.weights.validate", lambda plan, path, bleu: validate(path))
    assert run(toy_data, finished, tested=tested)["averaged_updates"] == shipped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--aeiu-order-at 900", "before --aeiu-order-at 900"),
        ("--grow-by 1 --grow-at 900", "1 of the encoder's 2 layers"),
    ],
)
def test_a_run_that_ends_before_its_method_applies_is_no_result(
    toy_data, tmp_path, monkeypatch, flags, words
):
    monkeypatch.setattr("fairseq_ext.workflows.run.weights.FEWEST_JUDGED", 1)
    budget = "--encoder-layers 2 --lr-scheduler inverse_sqrt --max-update 0 --max-epoch 1"
    with pytest.raises(UserError, match=words):
        run(toy_data, tmp_path, *f"{budget} {flags}".split(), tokens_per_update=8192)
    assert not (tmp_path / "model.pt").exists()


@pytest.mark.slow
def test_a_stale_moving_average_is_not_shipped_but_a_named_average_is(toy_data, tmp_path):
    found = run(toy_data, tmp_path, "--store-ema")["validation"]
    assert found["model"] == pytest.approx(found["best_checkpoint"], abs=0.002)
    named = run(toy_data, tmp_path, "--store-ema", average_last=1)["validation"]
    assert named["model"] > named["best_checkpoint"] + 0.1


@pytest.mark.slow
def test_the_highest_bleu_is_the_best(toy_data, tmp_path):
    def as_the_released_code_saved_it(checkpoint):
        checkpoint.validation_score = {2: 20.0, 4: 5.0}[checkpoint.updates]
        checkpoint.state["cfg"]["checkpoint"]["maximize_best_checkpoint_metric"] = False
        checkpoint.record.training["settings"]["--maximize-best-checkpoint-metric"] = False

    flags = (
        "--eval-bleu",
        "--eval-bleu-args",
        '{"beam": 1, "max_len_b": 2}',
        "--best-checkpoint-metric",
        "bleu",
    )
    run(toy_data, tmp_path, *flags)
    edit_checkpoints(tmp_path, as_the_released_code_saved_it)
    found = run(toy_data, tmp_path, *flags)
    assert (found["averaged_updates"], found["validation"]["best_checkpoint"]) == ([2], 20)


@pytest.mark.parametrize("flags", [[], pytest.param(["--disable-validation"], marks=pytest.mark.slow)])
def test_a_run_that_never_learned_fails(cli, toy_data, tmp_path, flags):
    words = ["--tokens-per-update", 128, "--", *RUN_FLAGS, "--max-update", 20, "--lr", 1e-9, *flags]
    assert cli("run", toy_data, "--out", tmp_path, *words).refused("learned nothing", "--lr")
    assert not {"model.pt", "results.json"} & contents(tmp_path).keys()


def test_the_scores_are_those_of_what_translate_gives(toy_data, finished, tmp_path):
    data = shutil.copytree(toy_data, tmp_path / "data")
    sources = DataFolder(data).sources("test")
    sources[:3] = f"{sources[0]} {sources[1]}", "See https://example.org/a now.", sources[2].upper()
    (data / "raw" / "test.en").write_text("".join(line + "\n" for line in sources), encoding="utf-8")
    found = run(data, finished)
    given = fairseq_ext.load(finished / "model.pt").translate(sources, beam=1, max_len_a=0, max_len_b=6)
    assert (finished / "test.hyp.de").read_text(encoding="utf-8").splitlines() == given
    assert found["chrf"] == score(given, DataFolder(data).references("test"), "de").chrf
    assert "https://example.org/a" in given[1]
    searched = fairseq_ext.load(finished / "model.pt").search(sources, beam=1, max_len_a=0, max_len_b=6)
    assert found["cut_lines"] == [number for number, (best,) in enumerate(searched, 1) if best.cut] != []


@pytest.mark.slow
def test_running_again_keeps_the_shortlist(cli, toy_data, finished):
    assert cli("shortlist", finished / "model.pt", "--data", toy_data).status == 0
    before = store.load(finished / "model.pt").record.shortlist
    run(toy_data, finished, "--max-update", "5")
    after = store.load(finished / "model.pt")
    assert after.updates == 5
    torch.testing.assert_close(after.record.shortlist, before)


def test_the_announced_epochs_are_those_that_training_makes(toy_data, first, tmp_path, caplog):
    caplog.set_level("INFO", "fairseq_ext")
    made = max(point.epochs for point in History(first / "history.jsonl").points)
    make_plan(request_of(toy_data, tmp_path, train_flags=[*FLAGS, "--max-update", 400], **OPTIONS))
    assert f"400 updates are {100 * made:.1f} epochs" in caplog.text
    caplog.clear()
    make_plan(request_of(toy_data, tmp_path, minutes=1))  # The machine's speed decides these.
    assert "picked" in caplog.text and "epochs" not in caplog.text


@pytest.mark.parametrize(
    "name",
    ["model.pt", "results.json", "plan.json", "curves.png", "test.hyp.de", "train.log", "history.jsonl"],
)
@pytest.mark.sampled(4)
def test_a_users_file_is_never_replaced(cli, toy_data, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert cli("run", toy_data, "--out", tmp_path, "--dry-run").refused(name, "another --out")
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


@pytest.mark.slow
def test_a_run_shares_a_folder_with_other_files_and_with_its_own_failed_attempt(toy_data, finished):
    shutil.rmtree(finished / "checkpoints")
    for name in "model.pt", "results.json", "test.hyp.de":
        (finished / name).unlink()
    (finished / "settings.json").write_text("// mine")
    assert run(toy_data, finished, "--seed", "2")["updates"] == 4
    assert (finished / "settings.json").read_text() == "// mine"


def test_an_attempt_of_the_released_code_without_a_checkpoint_starts_again(cli, toy_data, tmp_path):
    shutil.copy(ROOT / "tests" / "formats" / "v1" / "run" / "settings.json", tmp_path)
    (tmp_path / "train.log").touch()
    assert cli("run", toy_data, "--out", tmp_path, "--dry-run").status == 0


@pytest.mark.parametrize("failing", [pytest.param("model.pt", marks=pytest.mark.slow), "results.json"])
def test_a_rerun_that_fails_to_write_keeps_the_model_and_its_results(
    toy_data, finished, monkeypatch, failing
):
    def replace(source, target, moved=os.replace):
        if os.path.basename(target) == failing:  # noqa: PTH119
            raise OSError(errno.EFBIG, "File too large")
        moved(source, target)

    before = contents(finished)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(ValueError, match=f"cannot write {finished / failing}: File too large"):
        run(toy_data, finished, "--max-update", "5", max_len_b=3)
    after = contents(finished)
    assert all(after.get(name) == before[name] for name in ("model.pt", "results.json", "test.hyp.de"))
    assert not list(finished.glob(".*.partial"))


@pytest.mark.slow
def test_a_student_never_trains_on_a_cut_translation(toy_data, toy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fairseq_ext.decoding.pieces.limit_of", lambda piece, *_: 99 if len(piece.ids) % 2 else 2
    )
    monkeypatch.setattr("fairseq_ext.workflows.run.pipeline.run", lambda *_: "")
    fairseq_ext.distill(toy_model, data=toy_data, out=tmp_path, teacher_beam=1, train_flags=FLAGS)
    sources, references, targets = (
        list(DataFolder(folder).dataset("train", language))
        for folder, language in ((toy_data, "en"), (toy_data, "de"), (tmp_path / "distilled-data", "de"))
    )
    limited = [len(source) % 2 == 1 for source in sources]  # A source has its end symbol here.
    kept = [target == reference for target, reference in zip(targets, references, strict=True)]
    assert {each for each, cut in zip(kept, limited, strict=True) if cut} == {True}
    assert not all(kept)


@pytest.mark.parametrize(
    "name", ["distilled-data/train.txt", "teacher/part-000000.txt", "teacher/settings.json"]
)
def test_distill_takes_no_file_of_the_users_for_its_own(cli, toy_data, first, tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text('{"mine": 1}')
    outcome = cli("distill", first / "model.pt", "--data", toy_data, "--out", tmp_path, "--dry-run")
    assert outcome.refused(name.partition("/")[0], "another --out")
