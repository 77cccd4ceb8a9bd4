"""What a translation tells its caller besides the text."""

import re
from unittest import mock

import pytest

import fairseq_ext
from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.utils.errors import UserError
from tests.helpers import fairseq

LINES = ["The man sees the dog.", "We sleep.", "", "We sleep. The man sees the dog."]
SEARCHES = [{}, {"sampling": True}, {"terms": {"dog": "Katze"}}]


@pytest.fixture(scope="module")
def translator(toy_model):
    return fairseq_ext.load(toy_model)


def test_a_translation_says_whether_it_was_cut(translator):
    found = translator.search(LINES, nbest=30, sampling=True, max_len_a=0, max_len_b=6, alignments=True)
    every = [each for nbest in found for each in nbest if each.text]
    assert {each.cut for each in every} == {True, False}
    for each in every:
        assert each.cut == any(len(alignment.target) == 6 for alignment in each.alignments)


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_every_search_marks_a_cut(translator, options):
    ((best,),) = translator.search(LINES[:1], max_len_a=0, max_len_b=1, **options)
    assert best.cut


def test_alignments_are_those_of_fairseq_generate(translator, toy_data, toy_model):
    output = fairseq(
        "generate",
        toy_data,
        "--path",
        toy_model,
        "--num-workers=0",
        "--beam=1",
        "--max-len-b=9",
        "--print-alignment",
    )
    tokens, links = (dict(re.findall(rf"^{kind}-(\d+)\t(?:.*\t)?(.*)$", output, re.M)) for kind in "HA")
    lines = (toy_data / "raw/test.en").read_text().splitlines()
    assert len(links) == len(lines) > 0
    for index, (best,) in enumerate(
        translator.search(lines, beam=1, max_len_a=0, max_len_b=9, alignments=True)
    ):
        (alignment,) = best.alignments
        assert " ".join(alignment.target) == tokens[str(index)]
        assert " ".join(f"{source}-{target}" for source, target in alignment.pairs) == links[str(index)]


def test_a_line_has_an_alignment_for_each_sentence(translator):
    found = translator.search(LINES, alignments=True)
    assert [len(best.alignments) for (best,) in found] == [1, 1, 0, 2]
    first = found[3][0].alignments[0]
    assert "".join(first.source) == "▁We▁sleep."
    assert first.weights.shape == (len(first.target), len(first.source))


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_a_caller_can_stop_a_search_between_steps(toy_model, options):
    translator = fairseq_ext.load(toy_model)  # A new one runs in torch, which pauses at every step.
    steps = [0, 1]
    with pytest.raises(IndexError):
        translator.search(LINES[:1], on_step=steps.pop, **options)


def test_an_absurd_beam_is_refused(translator, toy_data, toy_model):
    with pytest.raises(UserError, match=r"--beam is 100000.*1,000"):
        fairseq("generate", toy_data, "--path", toy_model, "--num-workers=0", "--beam=100000")
    with pytest.raises(UserError, match=r"--beam is 100000.*1,000"):
        translator.search([], beam=100_000)
    with pytest.raises(UserError, match=r"beam of 1000.*memory.*--beam"):
        translator.search(["the dog " * 150], beam=1000)


def test_a_large_file_is_translated_in_parts(cli, toy_model, translator, tmp_path, monkeypatch):
    monkeypatch.setattr("fairseq_ext.cli.translate._PART", 250)
    lines, search = (
        ["The dog sleeps.", "", "We sleep.", "The dog sleeps.", "The cat eats."],
        LineTranslator.search,
    )
    (path := tmp_path / "in.en").write_text("\n".join(lines))
    with mock.patch.object(LineTranslator, "search", autospec=True, side_effect=search) as spy:
        found = cli("translate", toy_model, "--input", path, "--sampling").out.splitlines()
        assert [len(call.args[1]) for call in spy.call_args_list] == [0, 3, 2]
        path.write_bytes(path.read_bytes() + b"\n\xff")
        assert cli("translate", toy_model, "--input", path).refused("line 6")
        assert spy.call_count == 4  # Nothing was translated before that.
    assert found == translator.translate(lines, sampling=True)
