"""The study's choices and sums, on runs whose outcome is set here. test_readme.py trains one for real."""

# ruff: noqa: F811  # Tests name the imported fixtures.

import json
import random
import shutil

import pytest
from scipy import stats

from fairseq_ext.checkpoints import history, store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring import score
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.run.weights import LearnedNothing
from tests.conftest import ROOT
from tests.extensions.conftest import install, uninstall  # noqa: F401

CHECKPOINT = ROOT / "tests" / "formats" / "v1" / "checkpoint_last.pt"
SYSTEMS = """
[base]
arch = deep_transformer_tiny
rates = 0.1 0.2 0.3
[good]
like = base
flags = --dropout 0.1
[ruined]
arch = deep_transformer_tiny
rates = 0.3
against = base good
"""


@pytest.fixture
def started(study, toy_data, monkeypatch):
    """The runs so far. Rate 0.2 has the best validation loss, 0.1 the best test score, and 0.3 diverges."""
    (references,), runs = DataFolder(toy_data).references("test"), []

    def run(request, threads):
        out, command = request.out, request.train_flags
        rate, seed = (command[command.index(flag) + 1] for flag in ("--lr", "--seed"))
        runs.append((out.parent.name, rate, int(seed)))
        out.mkdir(parents=True, exist_ok=True)
        if rate == "0.3":
            return history.Diverged("training diverged at update 3")
        if rate == "1e-09":
            return LearnedNothing("the model learned nothing")
        if seed == "9":
            return UserError("out of memory")
        right = 30 if rate == "0.1" else int(seed) + (26 if out.parent.name == "good" else 2)
        lines = [line if index < right else "nein" for index, line in enumerate(references)]
        if request.tested:
            (out / "test.hyp.de").write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        losses = {4: 1 if rate == "0.1" else 6, 8: 5 if rate == "0.1" else 4}
        found = score(lines, [references], "de").to_json() | {
            "updates": 8,
            "validation": {"model": 9, "nll_loss": losses[8]},
        }
        (out / "results.json").write_text(json.dumps(found))
        for update, loss in losses.items():
            history.append(
                out / "history.jsonl", history.Point(update, "valid", {"loss": 9, "nll_loss": loss})
            )
        shutil.copy(CHECKPOINT, out / "model.pt")
        state = store.load(CHECKPOINT)
        state.state["extra_state"]["previous_training_time"] = 600
        state.record.training["cpu_seconds"] = 120
        state.save(out / "checkpoints" / "checkpoint_last.pt")
        return None

    monkeypatch.setattr(study.trials, "run_apart", run)
    monkeypatch.setattr(
        study.trials.pipeline, "checked_folder", lambda plan: None
    )  # These runs are not real.
    monkeypatch.setattr(study.measures, "TIMED_LINES", 2)
    monkeypatch.setattr(study.measures, "TIMED_ROUNDS", 1)
    return runs


def test_a_study_chooses_on_validation_resumes_and_reports(compare, started, toy_data, tmp_path):
    (tmp_path / "s.ini").write_text(SYSTEMS)
    command = toy_data, tmp_path / "out", "--systems", tmp_path / "s.ini", "--updates", 8, "--jobs", 3
    assert compare(*command, "--seeds", 1, 9).refused("seed9", "out of memory")
    done = compare(*command)
    assert done.status == 0, done.err
    assert sorted(run for run in started if run[2] != 9) == [
        *[("base", "0.1", 1), ("base", "0.2", 1), ("base", "0.2", 2), ("base", "0.3", 1)],
        *[("good", "0.2", 1), ("good", "0.2", 2), ("ruined", "0.3", 1), ("ruined", "0.3", 2)],
    ]

    base, good, ruined = json.loads((tmp_path / "out" / "study.json").read_text())["systems"].values()
    assert (base["rate"], base["tuning"]) == (0.2, {"0.1": 5, "0.2": 4, "0.3": None})
    assert (base["runs"][0]["loss"], base["runs"][0]["curve"]) == (4, [[4, 6], [8, 4]])  # without smoothing
    assert base["parameters"] == sum(
        {t.data_ptr(): t.numel() for name, t in store.load(CHECKPOINT).weights.items()}.values()
    )
    means = [sum(run["bleu"] for run in system["runs"]) / 2 for system in (good, base)]
    assert good["paired"]["bleu"]["difference"] == pytest.approx(means[0] - means[1])
    assert good["paired"]["bleu"]["verdict"] == good["paired"]["chrf"]["verdict"] == "better"
    assert (ruined["paired"], ruined["also_paired"]) == (None, {"good": None})
    assert done.out.count("| good ") == 4  # its own three rows, and one as a baseline
    assert done.out == (tmp_path / "out" / "table.md").read_text(encoding="utf-8")
    for words in "ruined (2 diverged)", f"**+{means[0] - means[1]:.2f} (0.001, ", "**4.000**":
        assert words in done.out
    for name in "quality", "curves", "speed":
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")

    assert compare(*command, "--updates", 9).refused("--updates was 8 and is now 9")


@pytest.fixture
def one_system(tmp_path, monkeypatch):
    """The arguments of a study of one system and seed, which draws no plots."""
    monkeypatch.setattr("fairseq_ext.workflows.study.report.FIGURES", {})

    def arguments(lines):
        (tmp_path / "s.ini").write_text(f"[only]\n{lines}\n")
        return tmp_path / "out", "--systems", tmp_path / "s.ini", "--seeds", 1, "--updates", 8

    return arguments


def test_short_runs_choose_the_rate_of_the_long_one(compare, one_system, started, toy_data, tmp_path, caplog):
    command = *one_system("arch = deep_transformer_tiny\nrates = 0.1 0.2"), "--tuning-updates", 4
    caplog.set_level("INFO")
    compare(toy_data, *command, "--dry-run")
    assert "3 run(s) in all" in caplog.text
    assert "Validation loss after 4 updates at rate" in compare(toy_data, *command).out
    recipes = {
        path.parent.name: json.loads(path.read_text())["recipe"]
        for path in tmp_path.glob("out/runs/only/*/outcome.json")
    }
    assert {name: flags[flags.index("--max-update") + 1] for name, flags in recipes.items()} == {
        "lr0.1-seed1-updates4": "4",
        "lr0.2-seed1-updates4": "4",
        "lr0.2-seed1": "8",
    }
    assert [path.parent.name for path in tmp_path.glob("out/runs/only/*/test.hyp.*")] == ["lr0.2-seed1"]


def test_a_run_that_learned_nothing_is_a_result(compare, one_system, started, toy_data, tmp_path):
    done = compare(toy_data, *one_system("arch = deep_transformer_tiny\nrates = 1e-9"))
    assert "only (1 learned nothing)" in done.out


@pytest.mark.slow
def test_a_study_of_the_released_code_is_scored_again(compare, one_system, started, toy_data, tmp_path):
    command = one_system("arch = deep_transformer_tiny\nrates = 0.2 0.3")
    table = compare(toy_data, *command).out
    for path in tmp_path.glob("out/runs/only/*/*.json"):
        path.write_text(path.read_text().replace("nll_loss", "other").replace("failure", "other"))
    assert compare(toy_data, *command).out.split("\n\n")[0] == table.split("\n\n")[0]
    assert [rate for _, rate, _ in started] == ["0.2", "0.3", "0.2"]


@pytest.mark.slow
def test_another_search_translates_again_and_another_protocol_does_not(
    compare, one_system, started, toy_data, tmp_path, monkeypatch, study
):
    searches, run = [], study.trials.run_apart
    monkeypatch.setattr(
        study.trials, "run_apart", lambda *args: searches.append(args[0].search) or run(*args)
    )
    command = one_system("arch = deep_transformer_tiny\nrates = 0.2")
    for flags in [], ["--protocol", "nist"], ["--beam", 2, "--lenpen", 0.6]:
        done = compare(toy_data, *command, *flags)
        assert ("nist BLEU" in done.out) == ("nist" in flags)
    assert searches == [{}, {"beam": 2, "lenpen": 0.6}]
    assert "beam 2 and length penalty 0.6" in done.out


@pytest.mark.slow
def test_changed_code_of_an_extension_is_trained_anew(
    compare, one_system, started, install, uninstall, toy_data, tmp_path
):
    command = one_system("arch = gated_transformer_tiny\nrates = 0.2")
    for changes, runs in ([], 1), ([("* value", "+ value")], 2), ([], 2):
        uninstall()
        install(*changes)
        assert compare(toy_data, *command).status == 0
        assert len(started) == runs


def test_a_wrong_cached_step_is_refused_before_any_training(
    compare, one_system, started, install, toy_data, tmp_path
):
    install(("self.up(x)", "self.up(x.cumsum(1))"))
    command = one_system("arch = gated_transformer_tiny\nflags = --branch-init zero\nrates = 0.2")
    assert compare(toy_data, *command).refused("system only", "sublayer g", "gated_extension")
    assert not started


@pytest.mark.parametrize(
    "name", ["table.md", "table.tex", "curves.png", "speed.png", "budget.json", "study.json"]
)
def test_a_users_file_is_never_replaced(compare, toy_data, tmp_path, name):
    (tmp_path / name).write_text('{"euros": 100}')
    assert compare(toy_data, tmp_path).refused(name, "another --out")


@pytest.mark.usefixtures("one_system")
def test_one_seed_gives_no_p_over_seeds(compare, started, toy_data, tmp_path):
    (tmp_path / "s.ini").write_text(SYSTEMS)
    done = compare(toy_data, tmp_path / "out", "--systems", tmp_path / "s.ini", "--updates", 8, "--seeds", 1)
    assert "(0.001, one seed)" in done.out and "1.000" not in done.out


def test_a_failure_starts_no_more_runs(compare, started, toy_data, tmp_path):
    (tmp_path / "s.ini").write_text(SYSTEMS)
    assert compare(toy_data, tmp_path / "out", "--systems", tmp_path / "s.ini", "--seeds", 9).refused(
        "memory"
    )
    assert started == [("base", "0.1", 9)]


def test_the_seed_test_is_students_for_two_systems(study):
    ours, theirs = [12.0, 13.5, 12.2], [10.0, 11.9]
    expected = stats.ttest_ind(ours, theirs).pvalue
    assert study.measures.seed_test(ours, theirs, [ours, theirs]) == pytest.approx(expected)
    assert study.measures.seed_test([15], [10], [[15], [10]]) == 1  # one seed shows nothing


def test_equal_systems_are_seldom_told_apart(study):
    rng, told = random.Random(0), 0
    for _ in range(1000):
        everyone = [[rng.gauss(20, 1) for _ in range(2)] for _ in range(10)]
        p_value = study.measures.seed_test(*everyone[:2], everyone)
        told += study.measures.verdict(*everyone[:2], p_value) != "unclear"
    assert 20 < told < 65


@pytest.mark.parametrize(
    ("ours", "theirs", "p_value", "expected"),
    [
        ([12, 13], [10, 11], 0.04, "better"),
        ([10, 11], [12, 13], 0.04, "worse"),
        ([12, 13], [10, 11], 0.06, "unclear"),
        ([11, 15], [10, 14], 0.01, "unclear"),
    ],
)
def test_verdicts(study, ours, theirs, p_value, expected):
    assert study.measures.verdict(ours, theirs, p_value) == expected
