"""Fine-tuning, distillation and back-translation, by the commands of their guide."""

import json
import re
import shlex
import shutil

import pytest

import fairseq_ext
from fairseq_ext.checkpoints import history, store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.workflows import bulk, progress
from fairseq_ext.workflows.commands import HISTORY
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of
from fairseq_ext.workflows.run.weights import candidates, choose_checkpoints
from tests.conftest import ROOT
from tests.helpers import SMALL, train

GUIDE = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for block in re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
    for line in block.replace("\\\n", " ").splitlines()
]


def uncut(model, lines, **flags):
    return ["" if best.cut else best.text for (best,) in fairseq_ext.load(model).search(lines, **flags)]


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_the_guide(cli, toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(toy_data.parent / "text", tmp_path / "here"))
    for name, origin in {"domain": "valid", "domain-test": "test", "mono": "train"}.items():
        for language in "en", "de":
            lines = (toy_data.parent / "text" / f"{origin}.{language}").read_text().splitlines(True)
            (tmp_path / "here" / f"{name}.{language}").write_text(
                "".join(lines[:60] * (4 if name == "domain" else 1))
            )
    outcomes = []
    for words in COMMANDS:
        if words[0] in ("run", "distill"):
            words = [*words, "--max-len-a", 0, "--max-len-b", 8, "--", "--max-update", 4, "--log-interval", 1]
            words += [*SMALL.split(), "--eval-bleu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 4}']
        if "synthetic" in words and words[0] == "prepare":  # The untrained model never ends a sentence.
            words = [*words, "--allow-dropping", "empty"]
        outcomes.append(outcome := cli(*words))
        assert outcome.status == 0, (words, outcome.err)

    runs = tmp_path / "here" / "runs"
    tuned, general = results(runs / "tuned"), results(runs / "general")
    assert tuned["before"]["bleu"] == general["bleu"]  # the two test sets are the same here
    assert (runs / "tuned/before/test.hyp.de").read_text() == (runs / "general/test.hyp.de").read_text()
    assert (runs / "reverse/test.hyp.en").is_file()
    assert (runs / "general/curves.png").read_bytes().startswith(b"\x89PNG")
    series = history.History(runs / "general" / HISTORY).series
    assert series("lr") and series("loss") and series("loss", "valid") and series("bleu", "valid")

    student, data = results(runs / "student"), DataFolder(runs / "student/distilled-data")
    assert student["distillation"]["student"]["bleu"] == pytest.approx(student["bleu"])
    assert student["distillation"]["teacher"]["beam"] == 4
    assert student["distillation"]["teacher"]["parameters"] > 0
    teacher = fairseq_ext.load(runs / "general/model.pt")
    assert data.references("train")[0][:20] == teacher.translate(data.sources("train")[:20], split=False)
    assert data.references("test") == DataFolder(toy_data).references("test")

    again = [words for words in COMMANDS if words[0] == "distill" or "--from" in words]
    for words in again:
        other = [str(word).replace("runs/general/", "runs/tuned/") for word in words]
        assert cli(*other).refused("holds a different", "weights" if words[0] == "distill" else "--from")
    assert cli("run", "data/mixed", "--reverse", "--out", "x").refused("<bt>")

    (tmp_path / "here" / "glossary.tsv").write_text("dog\tKatze\n")
    for line in (
        "translate runs/general/model.pt runs/tuned/model.pt --input domain-test.en --nbest 3 --json",
        "translate runs/tuned/model.pt --input domain-test.en --terms glossary.tsv --output glossed.de",
        "score-pairs runs/general/model.pt --source synthetic.en --target synthetic.de",
    ):
        outcome = cli(*line.split())
        assert outcome.status == 0, (line, outcome.err)


def test_fine_tuning_is_gentle_and_takes_the_architecture(toy_data, tmp_path):
    stock = train(
        toy_data, tmp_path, "--arch transformer --encoder-layers 2 --decoder-layers 1 --max-update 1"
    )
    from fairseq_ext.workflows.import_checkpoint import import_checkpoint

    import_checkpoint(stock, toy_data).save(tmp_path / "imported.pt")
    args = parse_training_flags(
        make_plan(request_of(toy_data, tmp_path / "out", tmp_path / "imported.pt")).train[1:]
    )
    assert (args.encoder_layers, args.encoder_embed_dim, args.encoder_normalize_before) == (2, 32, False)
    assert (args.lr, args.lr_scheduler, args.max_update, args.max_tokens) == (
        [7e-4 / 4],
        "wind_down",
        100,
        1024,
    )
    with pytest.raises(ValueError, match="fairseq-ext import"):
        make_plan(request_of(toy_data, tmp_path / "out", start=stock))


def test_back_translation_resumes_with_no_line_lost_or_doubled(
    cli, toy_data, toy_model, tmp_path, monkeypatch
):
    lines = [*(toy_data / "raw/test.en").read_text().splitlines(), "", "42"]
    (tmp_path / "mono").write_text("\ufeff" + "\r\n".join(lines))
    command = [
        "backtranslate",
        toy_model,
        "--input",
        tmp_path / "mono",
        "--out",
        tmp_path / "bt",
        "--sampling",
    ]
    monkeypatch.setattr(bulk, "PART_LINES", 7)
    decode, seen = bulk._Worker.__call__, []

    def dying(worker, part, first_number, path):
        seen.append(first_number)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return decode(worker, part, first_number, path)

    monkeypatch.setattr(bulk._Worker, "__call__", dying)
    assert cli(*command).status == 130
    assert not (tmp_path / "bt.de").exists()
    assert cli(*command, "--seed", 2).refused("--seed was 1")
    (tmp_path / "bt.de").write_text("the user's")
    assert cli(*command).refused("bt.de already exists")
    assert (tmp_path / "bt.de").read_text() == "the user's"
    (tmp_path / "bt.de").unlink()
    assert cli(*command).status == 0
    assert seen == [1, 8, 15, 15, 22, 29]
    assert (tmp_path / "bt.en").read_text().splitlines() == lines
    assert (tmp_path / "bt.de").read_text().splitlines() == uncut(toy_model, lines, sampling=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bt.de", "bt.en", "mono"]
    assert cli(*command).refused("already exists")


def test_a_back_translation_that_was_cut_is_left_blank(toy_data, toy_model, tmp_path):
    text, limit = toy_data / "raw/test.en", {"max_len_a": 0, "max_len_b": 2, "min_len": 2}
    synthetic, _ = fairseq_ext.backtranslate(toy_model, input=text, out=tmp_path / "bt", **limit)
    assert synthetic.read_text() == "\n" * 30
    assert all(fairseq_ext.load(toy_model).translate(text.read_text().splitlines(), **limit))


@pytest.mark.slow
def test_several_devices_give_the_lines_of_one(toy_data, toy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "PART_LINES", 4)
    text = toy_data / "raw/test.en"
    synthetic, _ = fairseq_ext.backtranslate(
        toy_model, input=text, out=tmp_path / "bt", devices=2, sampling=True
    )
    expected = uncut(toy_model, text.read_text().splitlines(), sampling=True)
    assert synthetic.read_text().splitlines() == expected


def test_only_the_ends_of_epochs_are_averaged_on_request(toy_data, tmp_path):
    flags = "--arch deep_transformer_tiny --encoder-layers 1 --max-tokens 4000 --save-interval-updates 1 --max-update 7"
    train(toy_data, tmp_path / "checkpoints", flags)
    ends = sorted(store.load(path).updates for path in tmp_path.glob("checkpoints/checkpoint[0-9].pt"))
    request = request_of(
        toy_data, tmp_path, arch="deep_transformer_tiny", average_last=3, average_epochs=True
    )
    assert (
        [saved.updates for saved in choose_checkpoints(request, candidates(request, 7))]
        == sorted({*ends, 7})[-3:]
        != [5, 6, 7]
    )


@pytest.mark.parametrize(
    ("has_bf16", "options", "expected"),
    [
        (True, {}, "bf16"),
        (False, {}, "fp32"),
        (True, {"fp16": True}, "fp16"),
        (True, {"train_flags": ["--cpu"]}, "fp32"),
    ],
)
def test_the_precision_follows_the_gpu_unless_told(
    toy_data, tmp_path, monkeypatch, has_bf16, options, expected
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr("fairseq_ext.workflows.devices.has_bf16_units", lambda: False)
    request = request_of(toy_data, tmp_path, arch="deep_transformer_tiny", precision="auto", **options)
    plan = make_plan(request)
    assert (plan.recipe.precision, "--bf16" in plan.train) == (expected, expected == "bf16")


def test_the_estimates_are_near_what_is_measured(toy_data, tmp_path):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from tests.helpers import build, sentences

    request = request_of(
        toy_data,
        tmp_path,
        arch="ode_transformer_tiny",
        tokens_per_update=400,
        train_flags=["--max-update", 50],
        dry_run=True,
    )
    planned = make_plan(request)
    found = planned.estimate
    model, batch = (
        build("--arch ode_transformer_tiny", 4 + len(planned.data().target_codec.symbols)),
        sentences([10] * 40, True),
    )
    kept = {}
    keep = lambda x: kept.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) and x  # noqa: E731
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}  # which torch leaves out
    with (
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
    ):
        model(batch, None, batch)[0].sum().backward()
    assert found.flops_per_update == pytest.approx(counter.get_total_flops(), rel=0.2)
    assert found.memory == pytest.approx(12 * found.parameters + sum(kept.values()), rel=0.3)
    assert found.updates == 50 and found.disk > 3 * 12 * found.parameters


def test_redirected_output_gives_the_speed_and_the_time_left(capsys, monkeypatch, tmp_path):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    drawings = []
    followed = history.History(tmp_path / HISTORY)
    shown = progress.Progress(followed, progress.Budget(max_update=100), lambda _: drawings.append(clock[0]))
    for clock[0], update in (10.0, 20), (70.0, 40):
        history.append(followed.path, history.Point(update, None, {"loss": 5, "wps": 1234.5}))
        shown.refresh()
    err = capsys.readouterr().err
    assert "1,234 tokens/s" in err and "03:00 left" in err
    assert drawings == [70]
