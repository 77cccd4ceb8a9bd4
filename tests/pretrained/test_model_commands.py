"""The commands that read or change a model's weights, on imported models."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.workflows.api import prepare
from fairseq_ext.workflows.import_checkpoint import import_pretrained
from tests.helpers import NO_DROPOUT, count_parameters, fairseq
from tests.pretrained.saved_models import GATED, save_model

pytestmark = pytest.mark.slow
CHANGES = {"t5": GATED, "marian": {}, "m2m_100": {}}
NOTICE = "Derived from theirs, whose licence is cc-by-4.0"


class Imported(NamedTuple):
    path: Path
    data: Path
    theirs: Any


@pytest.fixture(scope="module", params=CHANGES)
def model(request, toy_data, tmp_path_factory):
    pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp(request.param)
    theirs = save_model(request.param, root / "theirs", **CHANGES[request.param])
    import_pretrained(str(root / "theirs"), "en", "de").save(root / "model.pt")
    sets = {name: toy_data.parent / "text" / name for name in ("train", "valid", "test")}
    prepare(out=root / "data", like=root / "model.pt", workers=1, **sets)
    return Imported(root / "model.pt", root / "data", theirs)


def test_inspect_counts_every_parameter_and_shows_the_licence(model, cli, tmp_path):
    found = json.loads(cli("inspect", model.path, "--json", "--html", tmp_path / "page.html").out)
    assert found["parameters"] == sum(stack["parameters"] for stack in found["stacks"].values())
    if model.theirs.config.model_type != "marian":  # Its bias is no parameter there, and its sinusoids are.
        assert found["parameters"] == count_parameters(model.theirs)
    kinds = {each["kind"] for each in found["stacks"]["encoder"]["spectra"]}
    assert ("f.gate" in kinds) == (model.theirs.config.model_type == "t5")
    assert found["origin"] == {"name": "theirs", "licence": "cc-by-4.0"}
    assert NOTICE in (tmp_path / "page.html").read_text()
    assert "cc-by-4.0" in cli("inspect", model.path).out


@pytest.mark.parametrize("granularity", ["matrix", "layer"])
def test_reordering_moves_only_the_layers_weights(granularity, model, cli, tmp_path):
    flags = "--granularity", granularity, "--direction=random", "--output", tmp_path / "out.pt"
    assert cli("reorder", model.path, *flags).status == 0
    before, after = store.load(model.path), store.load(tmp_path / "out.pt")
    moved = [name for name, tensor in before.weights.items() if not tensor.equal(after.weights[name])]
    assert moved and all(".stack.layers." in name for name in moved)
    values = [
        torch.cat([each.weights[name].flatten() for name in moved]).sort().values for each in (before, after)
    ]
    assert values[0].equal(values[1])
    assert (after.attribution, after.prompts) == (NOTICE, before.prompts)


def test_the_fused_loss_trains_it_as_fairseqs_does_and_the_average_keeps_the_licence(model, cli, tmp_path):
    usual = f"--arch deep_transformer --finetune-from-model {model.path} {NO_DROPOUT} --label-smoothing 0.1"
    usual += (
        " --optimizer sgd --lr 0.01 --max-tokens 400 --max-update 2 --save-interval-updates 1 --num-workers 0"
    )
    for name, task, loss in ("stock", "", ""), ("fused", "deep_", "fused_"):
        how = f"--task={task}translation", f"--criterion={loss}label_smoothed_cross_entropy"
        fairseq("train", model.data, "--save-dir", tmp_path / name, *how, *usual.split())
        assert cli("average", tmp_path / name, "--last=2", "--output", tmp_path / f"{name}.pt").status == 0
    start, stock, fused = map(store.load, (model.path, tmp_path / "stock.pt", tmp_path / "fused.pt"))
    torch.testing.assert_close(fused.weights, stock.weights, atol=1e-5, rtol=1e-4)
    assert [name for name, tensor in start.weights.items() if tensor.equal(fused.weights[name])] == []
    assert stock.attribution == fused.attribution == NOTICE
    assert count_parameters(restore_model(fused)) == count_parameters(restore_model(start))


@pytest.mark.parametrize("model", ["marian"], indirect=True)
@pytest.mark.parametrize("form", ["torch", "int8", "onnx"])
def test_a_shortlist_of_all_words_changes_no_score(form, model, cli, tmp_path):
    """An output bias that the shortlist forgot would show."""
    checkpoint, path = store.load(model.path), tmp_path / "listed.pt"
    sources, targets = checkpoint.model_flags["vocabulary_sizes"]
    everything = Shortlist(torch.zeros(sources, 1, dtype=torch.int32), torch.ones(targets, dtype=torch.bool))
    checkpoint.record.shortlist = everything._asdict()
    checkpoint.save(path)
    if form == "onnx":
        pytest.importorskip("onnxscript")
        assert cli("export", path, "--format=onnx", "--output", tmp_path / "onnx").status == 0
        path = tmp_path / "onnx"
        assert (path / "NOTICE.txt").read_text() == f"{NOTICE}\n"
    translator = fairseq_ext.load(path, precision="int8" if form == "int8" else "float32")
    plain, listed = (
        translator.search(["The bird sings."], max_len_a=0, max_len_b=6, shortlist=wanted)[0][0]
        for wanted in (False, True)
    )
    assert (listed.text, listed.score) == (plain.text, pytest.approx(plain.score, abs=1e-4))


def test_a_shortlist_keeps_only_the_direction_of_its_data(model, cli, tmp_path):
    assert cli("shortlist", model.path, "--data", model.data).refused("only en-de", "--output")
    assert cli("shortlist", model.path, "--data", model.data, "--output", tmp_path / "out.pt").status == 0
    assert cli("translate", tmp_path / "out.pt", "-t", "fr", "--shortlist").refused("en-de")
    assert store.load(tmp_path / "out.pt").codecs == store.load(model.path).codecs


def test_ctranslate2_gets_its_function_and_its_licence(model, cli, tmp_path):
    pytest.importorskip("ctranslate2")
    outcome = cli("export", model.path, "--format=ctranslate2", "--output", tmp_path / "out")
    assert float(outcome.out.partition("within ")[2].split()[0]) < 1e-4
    assert (tmp_path / "out/NOTICE.txt").read_text() == f"{NOTICE}\n"
