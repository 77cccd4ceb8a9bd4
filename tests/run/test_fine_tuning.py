"""`run --from` on raw text and on pretrained models, and students that start as their teacher."""

import json
from pathlib import Path

import pytest
import torch

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.synthetic import sentence_pairs
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.scoring import score
from fairseq_ext.workflows.run import weights
from fairseq_ext.workflows.run.pipeline import plan_for
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of

NLLB = Path(__file__).parents[1] / "formats/v4/nllb.pt"  # Its default direction is en-de.
SEARCH = "--beam=1", "--max-len-a=0", "--max-len-b=12"
QUICK = *SEARCH, "--tokens-per-update=256", "--", "--max-update=6"


def results(out):
    return json.loads((out / "results.json").read_text())


def lines(path):
    return path.read_text().splitlines()


def table_of(pairs, path):
    path.write_text("en\tde\n" + "".join(f"{source}\t{target}\n" for source, target in pairs))
    return path


@pytest.fixture
def memory(tmp_path):
    return table_of(sentence_pairs(200, seed=5), tmp_path / "memory.tsv")


@pytest.mark.slow
def test_one_file_gives_a_model_and_one_table(cli, toy_data, toy_model, memory, tmp_path):
    news, out = toy_data.parent / "text/test", tmp_path / "out"
    command = "run", memory, "--from", toy_model, "--test", news, "--out", out, *QUICK
    outcome, found = cli(*command), results(out)
    rows = [line.split() for line in outcome.out.splitlines()]
    assert rows[0][-4:] == ["before", "after", "difference", "p"]
    for split, row in ("test", rows[2]), ("test1", rows[4]):
        before, after = (lines(out / folder / f"{split}.hyp.de") for folder in ("before", "."))
        bleu = score(after, [lines(out / f"data/raw/{split}.de")], "de", baseline=before).sacrebleu
        figures = bleu.baseline.score, bleu.score, bleu.score - bleu.baseline.score, bleu.baseline.p_value
        assert (row[0], list(map(float, row[-4:]))) == (split, pytest.approx(figures, abs=0.006))
        assert found["tests"][split]["bleu_baseline"]["score"] == found["before"]["tests"][split]["bleu"]
    assert found["validation"]["model"] < found["start"]["validation"]
    assert not found["start"]["kept"]

    assert cli(*command).out == outcome.out
    table_of(sentence_pairs(200, seed=6), memory)
    assert cli(*command).refused("other data")
    assert results(out) == found


def test_raw_text_needs_a_model_and_a_folder_takes_no_tests(cli, toy_data, toy_model, memory, tmp_path):
    out = "--out", tmp_path / "out"
    assert cli("run", memory, *out).refused("--from")
    assert cli("run", memory, "--from", toy_model, "--dry-run", *out).refused("prepare --like")
    assert cli("run", toy_data, "--from", toy_model, *out, "--test", memory).refused("--test", "prepare")
    assert cli("run", memory, "--from", toy_model, "--reverse", *out).refused("-- -s de -t en")
    assert cli("run", memory, "--from", toy_model, *out, "-t", "fr").refused("-t fr", "after --")
    assert cli("run", memory, "--from", "google-t5/t5-small", *out).refused("fairseq-ext import")
    assert not (tmp_path / "out").exists()


def test_an_imported_model_is_tuned_against_its_default_direction(memory, tmp_path):
    plan = plan_for(request_of(memory, tmp_path / "out", NLLB, train_flags=["-s", "de", "-t", "en"]))
    assert tuple(plan.languages) == ("de", "en")


def test_a_refused_command_removes_only_the_data_that_it_made(cli, memory, tmp_path):
    command = "run", memory, "--from", NLLB, "--out", (out := tmp_path / "out"), "--", "--only-added"
    assert cli(*command).refused("deepen")
    assert not out.exists()
    data = plan_for(request_of(memory, out, NLLB)).request.data
    assert cli(*command).refused("deepen")
    assert (data / "manifest.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--average-last=1",)])
def test_a_worse_model_is_never_handed_back(cli, warned, toy_data, toy_model, tmp_path, flags):
    assert (
        cli("run", toy_data, "--from", toy_model, "--out", tmp_path, *flags, *QUICK, "--lr=0.3").status == 0
    )
    found = results(tmp_path)
    assert store.load(tmp_path / "model.pt").fingerprint() == store.load(toy_model).fingerprint()
    assert warned(toy_model, "--lr")
    assert found["start"] == {"kept": True, "validation": found["validation"]["model"]}
    assert found["validation"]["model"] < found["validation"]["best_checkpoint"]
    assert (found["averaged_updates"], found["bleu"]) == ([], found["before"]["bleu"])


@pytest.mark.parametrize(("bleu", "kept"), [(9.0, True), (11.0, False)])
@pytest.mark.parametrize(("nll", "updates"), [(2.1, 3), (1.5, 100)])
def test_a_better_loss_does_not_excuse_a_worse_bleu(
    toy_data, toy_model, tmp_path, monkeypatch, bleu, kept, nll, updates
):
    store.load(toy_model).save(trained := tmp_path / "model.pt")
    ours, theirs = {"loss": 3.0, "nll_loss": nll, "bleu": bleu}, {"loss": 3.5, "nll_loss": 2.0, "bleu": 10.0}
    monkeypatch.setattr(weights, "validate", lambda _, path, bleu: ours if path == trained else theirs)
    plan = make_plan(request_of(toy_data, tmp_path / "out", toy_model))
    assert weights._against_start(plan, trained, ours, "loss", False, updates)[1]["kept"] is kept


def test_a_pretrained_models_rate_follows_the_size_of_its_weights(toy_data, toy_model, tmp_path):
    checkpoint = store.load(toy_model)
    checkpoint.record.origin = {"name": "a/b", "licence": "mit"}
    for size, rate in (0.06, 9e-5), (0.6, 9e-4):
        checkpoint.state["model"] = {
            name: torch.full_like(each, size) for name, each in checkpoint.weights.items()
        }
        checkpoint.save(start := tmp_path / f"{size}.pt")
        args = parse_training_flags(make_plan(request_of(toy_data, tmp_path / "out", start)).train[1:])
        assert (args.lr, args.optimizer, args.lr_scheduler) == ([rate], "fused_adam", "wind_down")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "marian", "nllb"])
def test_an_imported_model_is_deepened_tuned_and_distilled(cli, memory, tmp_path, family):
    pytest.importorskip("transformers")
    from tests.pretrained.saved_models import save_model

    (folder := tmp_path / "saved").mkdir()
    save_model(family, folder)
    start, deep, tuned = tmp_path / "start.pt", tmp_path / "deep.pt", tmp_path / "tuned/model.pt"
    assert cli("import", folder, "-s=en", "-t=de", "--output", start).status == 0
    fairseq_ext.deepen(start, encoder_layers=4, connection="dlcl", output=deep)
    sources = ["The dog sees a house.", "Hello!"]
    before, after = (
        fairseq_ext.load(each).search(sources, max_len_a=0, max_len_b=6) for each in (start, deep)
    )
    assert [best.score for best, *_ in after] == pytest.approx([best.score for best, *_ in before], abs=1e-5)

    assert cli("run", memory, "--from", deep, "--out", tuned.parent, *QUICK).status == 0
    assert not results(tuned.parent)["start"]["kept"]
    flags = "--keep-decoder-layers=1", "--teacher-beam=1", "--out", tmp_path / "student"
    assert (
        cli("distill", tuned, "--data", table_of(sentence_pairs(12, seed=5), memory), *flags, *QUICK).status
        == 0
    )
    for each in tuned, tmp_path / "student/model.pt":
        ours, theirs = store.load(each).record, store.load(start).record
        assert (ours.origin, ours.generation) == (theirs.origin, theirs.generation)


@pytest.mark.slow
def test_a_student_starts_from_its_teachers_layers(cli, toy_data, toy_model, tmp_path):
    command = "distill", toy_model, "--data", toy_data, "--teacher-beam=1", "--out", (out := tmp_path / "out")
    assert cli(*command, "--keep-decoder-layers=2").refused("2 decoder layer")
    assert cli(*command, "--keep-decoder-layers=1", "--from", toy_model).refused("--from")
    assert cli(*command, "--keep-decoder-layers=1", "--dry-run").status == 0
    assert not out.exists()
    for _ in "first", "resumed":
        assert cli(*command, "--keep-decoder-layers=1", *QUICK, "--lr=1e-5").status == 0
    student, teacher = store.load(out / "model.pt"), store.load(toy_model)
    assert student.model_flags["decoder_layers"] == 1
    layers = {name: each for name, each in student.weights.items() if ".layers." in name}
    torch.testing.assert_close(layers, {name: teacher.weights[name] for name in layers}, atol=1e-4, rtol=0)
    assert "before" not in results(out)
