"""The list of systems, and what the study refuses before it trains."""

import shlex
from dataclasses import replace

import pytest

from fairseq_ext.config import recipes
from fairseq_ext.workflows.study.request import StudyRequest
from tests.conftest import ROOT

LISTED = """# a comment
[base]
arch = deep_transformer_tiny
flags = --encoder-pattern "(sf)*2 cf"
    --dropout 0.1
rates = 1e-3 0.002  # two

[other]
arch = dlcl_transformer_tiny
rates = 0.001

[shuffled]
like = other
flags = --aeiu-order-at 25% --aeiu-seed {seed}
"""


def read(study, path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return study.systems.read_systems(path)


def test_reading(study, tmp_path):
    base, other, shuffled = read(study, tmp_path / "s.ini", LISTED).values()
    assert base.flags == ("--encoder-pattern", "(sf)*2 cf", "--dropout", "0.1")
    assert (base.rates, base.against, other.against) == ((0.001, 0.002), None, "base")
    assert (shuffled.arch, shuffled.tuned, shuffled.against) == ("dlcl_transformer_tiny", "other", "other")
    trial = study.trials.Trial(StudyRequest(data=tmp_path, out=tmp_path, updates=10), shuffled, 0.001, 7)
    assert trial.flags[-4:] == ["--aeiu-order-at", "3", "--aeiu-seed", "7"]


def test_a_file_from_windows_reads_the_same(study, tmp_path):
    windows = read(
        study, tmp_path / "w.ini", LISTED.replace(" 25", "\xa025").replace("\n", " \r\n"), "utf-8-sig"
    )
    assert windows == read(study, tmp_path / "s.ini", LISTED)


def test_a_label_is_any_text_on_one_line(study, tmp_path):
    base, *_, last = read(
        study, tmp_path / "s.ini", LISTED + "label = Pre\u0301-norm,\n  50% deeper\n"
    ).values()
    assert (base.label, last.label) == ("base", "Pré-norm, 50% deeper")


def test_only_brings_the_systems_referred_to(study, tmp_path):
    systems = read(study, tmp_path / "s.ini", LISTED)
    assert list(study.systems.choose(systems, ["shuffled"])) == ["base", "other", "shuffled"]
    assert list(study.systems.choose(systems, ["base"])) == ["base"]


@pytest.mark.slow
def test_the_shipped_systems_are_valid(study, toy_data, tmp_path):
    request = StudyRequest(data=toy_data, out=tmp_path / "out")
    systems = study.systems.read_systems(request.systems)
    for system in systems.values():
        study.trials.checked(request, system)
    assert {"shallow-wide", "dlcl", "delight", "aeiuorder", "random-order"} < systems.keys()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/study/*.ini")), ids=lambda path: path.name)
def test_the_systems_of_the_manual_are_valid_and_all_differ(study, toy_data, tmp_path, path):
    request = StudyRequest(data=toy_data, out=tmp_path / "out", updates=4000)
    systems = study.systems.read_systems(path).values()
    trials = [study.trials.Trial(request, each, max(each.rates, default=None), 1) for each in systems]
    for trial in trials:
        study.trials.checked(request, trial.system)
    assert len({(trial.system.arch, *trial.flags) for trial in trials}) == len(trials)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (LISTED, "", "lists no system"),
        ("[base]\n", "", "no section headers"),
        ("[other]", "[base]", "already exists"),
        ("--dropout 0.1", "\n--short-conv", "indent a line that continues"),
        ("[other]", "[../other]", "letters, digits"),
        ("[other]", "[BASE]", "name or the label of [base]"),
        ("[other]\n", "[other]\nlabel = base\n", "name or the label of [base]"),
        ("[other]\n", "[other]\nlabel = a\x1bb\n", "printable"),
        ("arch = dlcl_transformer_tiny\n", "", "give an arch"),
        ("--dropout 0.1", "--lr 0.1", "--lr contradicts rates"),
        ("--dropout 0.1", "--max-lr=0.1", "--max-lr contradicts rates"),
        ("rates = 0.001\n", "rate = 0.001\n", "no key 'rate'"),
        ("rates = 0.001\n", "rates = 0,001\n", "'0,001'"),
        ("rates = 0.001\n", "rates = nan\n", "rates above 0"),
        ("like = other", "like = shuffled", "not a system above"),
        ("like = other", "like = other\nrates = 1", "drop rates or like"),
        ('cf"', "cf", "No closing quotation"),
        ("--dropout 0.1", "--max-update=5", "drop --max-update"),
        ("--aeiu-seed", "--no-such-flag", "system shuffled: unrecognized"),
    ],
)
def test_a_mistake_is_refused_before_any_training(compare, toy_data, tmp_path, old, new, words):
    (tmp_path / "s.ini").write_text(LISTED.replace(old, new))
    assert compare(toy_data, tmp_path / "out", "--systems", tmp_path / "s.ini").refused(words)
    assert not (tmp_path / "out").exists()


def test_other_refusals(compare, toy_data, tmp_path):
    out = tmp_path / "out"
    assert compare(toy_data, out, "--only", "bert").refused("--only bert", "dlcl")
    assert compare(toy_data, out, "--only", "aeiuorder", "--minutes", 1).refused("25%", "--minutes")
    assert compare(toy_data, out, "--", "--seed", 4).refused("drop --seed")
    assert compare(toy_data, out, "--", "--lr", 1).refused("--lr after --", "[shallow-wide]")
    assert compare(toy_data, out, "--protocol", "ro-no-diacritics").refused("not de")
    assert compare(toy_data, out, "--speed-figure", "speed.jpg").refused(".pdf")
    assert compare(toy_data, out, "--speed-figure", out / "curves.png").refused("two figures")
    assert compare(toy_data, out, "--redraw").refused("no results")
    assert compare(toy_data, out, "--", "--valid-subset=test").refused("drop --valid-subset")
    assert compare(tmp_path, out).refused("fairseq-ext prepare")


def test_a_system_may_stand_against_several(study, tmp_path):
    systems = read(study, tmp_path / "s.ini", LISTED + "against = other, base\n")
    assert (systems["shuffled"].against, systems["shuffled"].also_against) == ("other", ("base",))
    with pytest.raises(ValueError, match="against = none"):
        read(study, tmp_path / "s.ini", LISTED + "against = other none\n")


def test_a_dry_run_shows_each_systems_rate_and_writes_nothing(compare, toy_data, tmp_path, caplog):
    (tmp_path / "s.ini").write_text(
        "[Base]\narch = deep_transformer_tiny\n"
        "[DLCL]\nlike = Base\nflags = --encoder-connection dlcl --lr 0.004\n"
        "[DLCL+R]\nlike = DLCL\nflags = --aeiu-order-at 25%\n"
    )
    flags = "--systems", tmp_path / "s.ini", "--dry-run", "--", "--tensorboard-logdir", "board"
    done = compare(toy_data, tmp_path / "out", *flags)
    runs = [f"Base/lr{recipes.tiny({}).lr:g}-seed1", "DLCL/lr0.004-seed1", "DLCL+R/lr0.004-seed1"]
    for command, run in zip(done.out.splitlines(), runs, strict=True):
        assert f"/runs/{run}/checkpoints" in command and shlex.split(command)[-1] == f"board/{run}"
    assert "6 run(s) in all" in caplog.text and caplog.text.count("tokens per update") == 1
    assert not (tmp_path / "out").exists()


def test_a_flag_that_the_preset_has_already_gets_a_warning(compare, toy_data, tmp_path, caplog):
    (tmp_path / "s.ini").write_text(
        "[lean]\narch = lean_transformer_tiny\n"
        "[same]\nlike = lean\nflags = --short-conv\n"
        "[other]\nlike = lean\nflags = --no-short-conv\n"
    )
    assert compare(toy_data, tmp_path / "out", "--systems", tmp_path / "s.ini", "--dry-run").status == 0
    assert "[same] trains the same model as [lean]" in caplog.text and "[other]" not in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16-autocast"])
def test_every_run_gets_the_precision(compare, toy_data, tmp_path, precision):
    flags = "--only", "dlcl", "--precision", precision, "--dry-run"
    commands = compare(toy_data, tmp_path / "out", *flags).out.splitlines()
    assert {"--bf16-autocast" in command for command in commands} == {precision != "fp32"}


@pytest.mark.slow
def test_changed_flags_of_any_begun_run_are_refused_by_the_check(study, toy_data, tmp_path):
    request = StudyRequest(data=toy_data, out=tmp_path / "out", updates=2)
    system = study.systems.System("a", "a", "deep_transformer_tiny", (), (0.001, 0.002), "a", None)
    study.trials.Trial(request, system, 0.002, 2).train()  # neither the first rate nor the first seed
    study.trials.checked(request, system)
    with pytest.raises(ValueError, match=r"--short-conv was False and is now True; undo that or rename"):
        study.trials.checked(request, replace(system, flags=("--short-conv",)))
