"""experiments/study/pretrained.py, on a tiny T5."""

import importlib

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "words"),
    [("tune", ["difference", "apostrophe"]), ("deepen", ["only-added"]), ("student", ["teacher"])],
)
def test_each_experiment_ends_with_its_table(
    study, toy_data, tmp_path, monkeypatch, capsys, experiment, words
):
    pytest.importorskip("transformers")
    from tests.pretrained.saved_models import save_model

    script = importlib.import_module("pretrained")
    monkeypatch.setattr(script, "ARMS", {"only-added": script.ARMS["only-added"]})
    (model := tmp_path / "t5").mkdir()
    save_model("t5", model)
    for language, name in ("en", "en"), ("de", "de"), ("de", "fr"):
        (tmp_path / f"pairs.{name}").write_bytes((toy_data.parent / f"text/valid.{language}").read_bytes())
    flags = [f"--model={model}", f"--pairs={tmp_path / 'pairs'}", "--rates=0.01", "--", "--max-update=2"]
    script.main([experiment, str(tmp_path / "out"), *flags])
    printed = capsys.readouterr().out
    assert all(word in printed for word in words)
