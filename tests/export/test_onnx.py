"""ONNX folders: every kind of model goes, and what comes out translates as the checkpoint does."""

import os
import select
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.decoding.graphs import operators, search_loop
from fairseq_ext.decoding.onnx_engine.folder import read_folder
from fairseq_ext.decoding.search import SearchConfig, padded
from fairseq_ext.decoding.search.beam import search_beams
from fairseq_ext.decoding.shortlist import Shortlist
from fairseq_ext.export import onnx as export
from fairseq_ext.nn import Connection
from fairseq_ext.testing import VOCABULARY, Case
from fairseq_ext.text.subwords.codec import Codec
from fairseq_ext.utils.defaults import EOS
from fairseq_ext.utils.errors import UserError
from tests.conftest import ROOT

pytestmark = pytest.mark.slow
CODEC = Codec("en", [f"w{id_}" for id_ in range(4, VOCABULARY)])
# Tracing is slow, so each case holds many parts. Together they hold every sublayer, connection and position.
CASES = [
    {"encoder_pattern": "sc|f|f|f|f|f|f|f|f", "encoder_connection": "dlcl", "encoder_positions": "relative"}
    | {"decoder_pattern": "csx", "decoder_ode": "rk2", "decoder_positions": "relative", "norm_type": "rms"}
    | {"share_all_embeddings": True, "short_conv": True, "value_residual": True},
    {
        "encoder_pattern": "sf|f",
        "encoder_connection": "transparent",
        "encoder_positions": "learned",
        "qk_norm": True,
    }
    | {"decoder_pattern": "sx|xf", "decoder_connection": "attention_residual", "decoder_positions": "rotary"},
    {"encoder_pattern": "f|f", "encoder_connection": "admin", "encoder_normalize_before": False}
    | {"decoder_pattern": "x|f", "decoder_connection": "fusion", "adaptive_input": True}
    | {"adaptive_input_cutoff": "10,20", "adaptive_softmax_cutoff": "10,20", "activation_fn": "prelu"},
]


def random_shortlist():
    chance = torch.Generator().manual_seed(0)
    return Shortlist(
        torch.randint(VOCABULARY, (VOCABULARY, 2), generator=chance).numpy(),
        (torch.arange(VOCABULARY) < 6).numpy(),
    )


def assert_the_search_graph_equals_single_steps(engine, listed=False):
    """Sentences leave the batch at their own limits, or by ending; some must end before they may."""
    chance = np.random.default_rng(0)
    for _ in range(25):
        batch, beam, least = chance.integers((1, 1, 0), (6, 5, 4)).tolist()
        source = padded(
            [(*chance.integers(4, VOCABULARY, n), EOS) for n in chance.integers(1, 7, batch)], True
        )
        limits, allowed = (
            chance.integers(least, 12, batch).tolist(),
            listed and engine.shortlist.allowed(source),
        )
        config = SearchConfig(beam, max(limits), least, 0.6, 0.0, EOS, limits, allowed=allowed or None)
        decoder = engine.decoder(source, config)
        expected = search_beams(decoder, batch, config)
        for ours, theirs in zip(engine.whole_search(source, config), expected, strict=True):
            for found, plain in zip(ours, theirs, strict=True):
                assert found.tokens.tolist() == plain.tokens.tolist()
                np.testing.assert_allclose(found.token_scores, plain.token_scores, atol=1e-4)
                np.testing.assert_allclose(found.score, plain.score, atol=1e-4)


@pytest.mark.parametrize("flags", CASES, ids=range(len(CASES)))
def test_every_part_traces(flags, tmp_path):
    shortlist = random_shortlist() if "adaptive_input" in flags else None
    assert export.write_onnx(Case(flags=flags).perturbed(), [CODEC] * 2, tmp_path, shortlist=shortlist) < 1e-4
    assert_the_search_graph_equals_single_steps(fairseq_ext.load(tmp_path).engine)


class Twice(Connection):
    def step(self, layer, x, reader):
        return layer(layer(x))


def test_delight_in_int8_does_not_depend_on_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(operators, "_LEAST_INT8", 0)
    flags = {
        "encoder_pattern": "d",
        "decoder_pattern": "dx",
        "delight_emb_map_dim": 32,
        "delight_emb_depth": 2,
    }
    flags |= {f"delight_{side}_{end}_depth": 2 for side in ("enc", "dec") for end in ("min", "max")}
    model = Case("delight_transformer_tiny", flags).perturbed()
    assert 1e-3 < export.write_onnx(model, [CODEC] * 2, tmp_path, "int8", shortlist=random_shortlist()) < 1.5
    translator, lines = fairseq_ext.load(tmp_path), ["w5 w9 w30", "w7 w7 w8", "w21 w4 w11"]
    options = {"shortlist": True, "max_len_a": 0, "max_len_b": 6}
    together = [best for best, *_ in translator.search(lines, **options)]
    alone = [translator.search([line], **options)[0][0] for line in lines]
    assert [each.text for each in together] == [each.text for each in alone]
    assert [each.score for each in together] == pytest.approx([each.score for each in alone], abs=0.01)
    assert_the_search_graph_equals_single_steps(translator.engine, listed=True)


def test_int8_for_the_output_alone(cli, toy_model, tmp_path):
    flags = "--quantization", "int8-output", "--output", tmp_path / "out"
    assert cli("export", toy_model, "--format", "ctranslate2", *flags).refused("no int8-output")
    assert cli("export", toy_model, "--format", "onnx", *flags).status == 0
    integers = {
        name: [each.op_type for each in onnx.load(tmp_path / f"out/{name}.onnx").graph.node].count(
            "QuantizeLinear"
        )
        for name in ("encoder", "decoder", "output")
    }
    assert integers == {"encoder": 0, "decoder": 0, "output": 1}
    pairs = ["The dog sleeps."], ["Der Hund schläft."]
    expected = fairseq_ext.load(toy_model).score_pairs(*pairs)
    assert fairseq_ext.load(tmp_path / "out").score_pairs(*pairs) == pytest.approx(expected, rel=0.02)
    with pytest.raises(UserError, match="adaptive softmax"):
        export.write_onnx(Case(flags=CASES[2]).perturbed(), [CODEC] * 2, tmp_path, "int8-output")


def test_an_exported_model_from_start_to_end(cli, toy_data, toy_model, tmp_path, monkeypatch):
    """One test, as each worker of `pytest -n` would export again."""
    model, folder = tmp_path / "model.pt", tmp_path / "Ann's model"
    assert (
        cli(
            "shortlist", toy_model, "--data", toy_data, "--output", model, "--best", 8, "--frequent", 20
        ).status
        == 0
    )
    checkpoint = store.load(model)
    checkpoint.record.length_ratio = 2.5
    checkpoint.save(model)
    assert cli("export", model, "--format", "onnx", "--output", folder).status == 0
    assert not any(os.fsencode(ROOT) in path.read_bytes() for path in folder.iterdir())
    ours, exported = fairseq_ext.load(model), fairseq_ext.load(folder)
    lines = [*(toy_data / "raw/test.en").read_text().splitlines(), "", "We <b>sleep</b>. The dog sleeps."]
    for options in (
        {},
        {"beam": 1, "max_tokens": 1},
        {"nbest": 3, "no_repeat_ngram_size": 2, "min_len": 9, "temperature": 0.7, "shortlist": True},
        {"sampling_topp": 0.8},
        {"sampling": True, "shortlist": True},
        {"terms": {"the": "Katze"}},
    ):
        found, expected = (
            [each for own in one.search(lines, **options) for each in own] for one in (exported, ours)
        )
        assert [each.text for each in found] == [each.text for each in expected], options
        assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=1e-3)
    assert exported.score_pairs(lines, lines) == pytest.approx(ours.score_pairs(lines, lines), abs=1e-3)
    for (found,), (expected,) in zip(
        *(one.search(lines[-4:], alignments=True) for one in (exported, ours)), strict=True
    ):
        for alignment, other in zip(found.alignments, expected.alignments, strict=True):
            np.testing.assert_allclose(alignment.weights, other.weights, atol=1e-4)
    assert exported.engine.length_ratio == ours.engine.length_ratio == 2.5
    assert fairseq_ext.load(folder, folder).translate(lines) == ours.translate(lines)
    for options in {}, {"shortlist": True, "beam": 2}, {"nbest": 4, "min_len": 6}:  # inside the search graph
        with mock.patch.object(exported.engine, "decoder", side_effect=AssertionError):
            found = [each.text for own in exported.search(lines[:8], **options) for each in own]
        assert found == [each.text for own in ours.search(lines[:8], **options) for each in own], options

    opened = fairseq_ext.load(folder)
    folder.rename(tmp_path / "moved")
    assert opened.translate(lines, shortlist=True) == ours.translate(lines, shortlist=True)
    (tmp_path / "moved").rename(folder)

    # Through a pipe that stays open, where none of the heavy packages can be imported.
    absent = ["torch", "fairseq", "scipy", "matplotlib", "sacrebleu", "lxml", "tabulate", "filelock", "onnx"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "from fairseq_ext.cli import main; sys.exit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", code, "translate", folder], stdin=-1, stdout=-1, text=True
    ) as child:
        for line, expected in zip(lines[:2], ours.translate(lines[:2]), strict=True):
            print(line, file=child.stdin, flush=True)
            assert select.select([child.stdout], [], [], 120)[0]
            assert child.stdout.readline() == expected + "\n"
    assert child.returncode == 0

    assert cli("translate", folder, model).refused("alone")
    assert cli("translate", folder, "--int8").refused("export with --int8")
    for path in folder.iterdir():  # one bit of any file
        whole = bytearray(before := path.read_bytes())
        whole[whole.index(b"pasts") if path.name == "model.json" else whole.rindex(b"e")] ^= 1
        path.write_bytes(whole)
        assert cli("translate", folder).refused(path.name, "changed")
        path.write_bytes(before.replace(b"\n", b"\r\n") if path.suffix == ".json" else before)
    assert fairseq_ext.load(folder).translate(lines) == ours.translate(lines)
    (folder / "decoder.onnx").write_bytes((folder / "decoder.onnx").read_bytes()[:-9])
    assert cli("translate", folder).refused("decoder.onnx", "cut short")


def test_an_unusual_model_exports_and_graphs_that_disagree_are_refused(tmp_path, monkeypatch):
    """The graphs are traced once, and then stand in for a faulty export of the same model or another."""
    flags = {"encoder_pattern": "f", "decoder_pattern": "x|x", "share_all_embeddings": True}
    model = Case(flags=flags).perturbed()
    model.decoder.stack.connection.__class__ = Twice  # A layer that runs twice, beside a shared module.
    assert model.encoder.embed.table is model.decoder.embed.table
    assert export.write_onnx(model, [CODEC] * 2, tmp_path) < 1e-4
    pasts = read_folder(tmp_path).facts.pasts
    monkeypatch.setattr(export, "write_graphs", lambda *_: (tmp_path / "model.json").unlink() or pasts)

    wrong = search_loop._BOOKS.replace("Add(members, chosen_sums)", "Sub(members, chosen_sums)")
    monkeypatch.setattr(search_loop, "_BOOKS", wrong)
    search_loop.write_searches(tmp_path)
    with pytest.raises(UserError, match="search graph"):
        export.write_onnx(model, [CODEC] * 2, tmp_path)
    model.decoder.output_projection.weight.detach().mul_(1.01)
    with pytest.raises(UserError, match=r"differ from the model's.*report this"):
        export.write_onnx(model, [CODEC] * 2, tmp_path)
