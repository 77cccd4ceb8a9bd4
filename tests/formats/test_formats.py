"""Files that released versions wrote. Every later release must open them, so never rewrite them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.loading import load_model
from fairseq_ext.workflows.pattern_search.fitness import HeldOut
from tests.helpers import fairseq

V1 = Path(__file__).parent / "v1"
V2 = Path(__file__).parent / "v2"  # Data folder 2, subword state 2 and ONNX folder 1.
V3 = Path(__file__).parent / "v3"  # Data folder 3, checkpoint 2, subword state 3 and ONNX folder 2.
V4 = Path(__file__).parent / "v4"  # The same formats, for imported models.
V5 = Path(__file__).parent / "v5"  # ONNX folder 3, of the model in V2.
EXPECTED_V4 = json.loads((V4 / "expected.json").read_text(encoding="utf-8"))
EXPECTED_V3 = json.loads((V3 / "expected.json").read_text(encoding="utf-8"))
EXPECTED_V2 = json.loads((V2 / "expected.json").read_text(encoding="utf-8"))
EXPECTED = json.loads((V1 / "expected.json").read_text(encoding="utf-8"))
FAMILIES = json.loads((V1 / "families" / "expected.json").read_text(encoding="utf-8"))


def test_the_data_folder():
    data = DataFolder(V1 / "data")
    assert data.sources("test") == EXPECTED["sources"]
    assert data.source_codec.encode(EXPECTED["sources"]) == EXPECTED["ids"]
    assert data.fingerprint() == EXPECTED["fingerprint"]  # or a resume would take it for other data


@pytest.mark.parametrize("name", EXPECTED["logits"])
def test_a_model_gives_its_outputs(name):
    path, expected = V1 / name, EXPECTED["logits"][name]
    tokens = torch.tensor([[*EXPECTED["ids"][0], 2]])
    logits = load_model(store.load(path))(tokens, None, tokens.roll(1))[0]
    assert logits[0, -1, :16].tolist() == pytest.approx(expected, abs=1e-4)
    translator = fairseq_ext.load(path)
    assert translator.source.encode(EXPECTED["sources"]) == EXPECTED["ids"]
    assert all(translator.translate(EXPECTED["sources"]))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_its_outputs(name):
    path, tokens = V1 / "families" / name, torch.tensor([[*EXPECTED["ids"][0], 2]])
    model = load_model(store.load(path))
    translates = len(model.sides) == 2
    logits = (model(tokens, None, tokens.roll(1)) if translates else model(tokens))[0]
    assert logits[0, -1, :16].tolist() == pytest.approx(FAMILIES[name], abs=1e-4)
    if translates:
        assert fairseq_ext.load(path).source.encode(EXPECTED["sources"]) == EXPECTED["ids"]


def test_a_masked_lm_reads_its_text_folder():
    path = V1 / "families" / "lvbert.pt"
    state = store.load(path)
    held_out = HeldOut(state, V1 / "text", "valid", examples=100)
    assert held_out.measure(load_model(state)).loss == pytest.approx(6.6627, abs=1e-3)


def test_training_resumes(tmp_path, caplog):
    shutil.copy(V1 / "checkpoint_last.pt", tmp_path)
    fairseq("train", V1 / "data", "--save-dir", tmp_path, *shlex.split(EXPECTED["resume"]["flags"]))
    state = store.load(tmp_path / "checkpoint_last.pt")
    assert state.validation_score == pytest.approx(EXPECTED["resume"]["loss"], abs=0.002)
    assert "fingerprint" not in caplog.text


def test_a_data_folder_with_weights_tags_and_symbols():
    data = DataFolder(V2 / "data")
    assert data.sources("test") == EXPECTED_V2["sources"]
    assert data.source_codec.encode(EXPECTED_V2["marked"]) == EXPECTED_V2["marked_ids"]
    assert data.fingerprint() == EXPECTED_V2["fingerprint"]


@pytest.mark.parametrize(
    "path", [V2 / "model.pt", V2 / "onnx", V5 / "onnx"], ids=["model", "onnx-1", "onnx-3"]
)
def test_a_model_with_whole_symbols_and_a_shortlist_translates_as_it_did(path):
    translator, sources = fairseq_ext.load(path), EXPECTED_V2["sources"]
    assert translator.source.encode(EXPECTED_V2["marked"]) == EXPECTED_V2["marked_ids"]
    for search in EXPECTED_V2["searches"]:
        best = [found[0] for found in translator.search(sources, **search["flags"])]
        assert [each.text for each in best] == search["texts"]
        assert [each.score for each in best] == pytest.approx(search["scores"], abs=1e-3)
    scores = translator.score_pairs(sources, DataFolder(V2 / "data").references("test")[0])
    assert scores == pytest.approx(EXPECTED_V2["pair_scores"], abs=1e-3)


def test_a_multilingual_checkpoint_that_has_only_its_flags():
    """These are the greedy translations of that release's fairseq-generate, which counts the tag in its limit."""
    translator = fairseq_ext.load(V2 / "multilingual.pt", data=V1 / "data", target_lang="en")
    sources = DataFolder(V1 / "data", "de", "en").sources("test")
    found = translator.translate(sources, beam=1, max_len_a=0, max_len_b=8, protect=False, warn=False)
    assert found == ["Theisisisisisisis", "Theiiiiiii", "Theiiiiiii"]
    assert (translator.source.prefix, translator.target.prefix) == (("__de__",), ("__en__",))


@pytest.mark.parametrize(("name", "target"), [("model.pt", "de"), ("model.pt", "fr"), ("onnx", "fr")])
def test_a_multilingual_folder_and_its_model(name, target):
    expected = EXPECTED_V3[target]
    assert DataFolder(V3 / "data", "en", target).fingerprint() == expected["fingerprint"]
    best = [found[0] for found in fairseq_ext.load(V3 / name, target_lang=target).search(expected["sources"])]
    assert [each.text for each in best] == expected["texts"]
    assert [each.score for each in best] == pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize("name", ["t5.pt", "marian.pt", "nllb.pt", "onnx"])
def test_an_imported_model_in_each_direction(name):
    for target, expected in EXPECTED_V4[name].items():
        best = [
            found[0]
            for found in fairseq_ext.load(V4 / name, target_lang=target).search(EXPECTED_V4["sources"])
        ]
        assert [each.text for each in best] == expected["texts"]
        assert [each.score for each in best] == pytest.approx(expected["scores"], abs=1e-3)


def test_the_data_folder_of_an_imported_model():
    data, expected = DataFolder(V4 / "data"), EXPECTED_V4["data"]
    assert data.fingerprint() == expected["fingerprint"]
    assert [data.sources("train")[0], data.references("train")[0][0]] == expected["first"]
    assert data.target_codec == fairseq_ext.load(V4 / "nllb.pt", data=V4 / "data").target
