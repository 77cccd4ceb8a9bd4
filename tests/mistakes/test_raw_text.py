"""Raw text goes in and comes out whole, by every way of decoding."""

import shutil
from itertools import pairwise

import pytest

import fairseq_ext
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.plugin.models import DeepLanguageModel, DeepTransformer
from fairseq_ext.text.sentences import split_sentences
from tests.helpers import fairseq, train
from tests.mistakes.helpers import MODEL, column, generate, interactive

SENTENCES = ["The man sees the dog.", "We sleep.", "Today my friend has bought the big book."]


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Smith paid $3.50.", "Where is the bank?"]),
        ("de", ["Am 3. Mai kam z. B. Anna.", "Sie lacht."]),
        ("en", ['He said, "I am tired.', "It's late.", 'Go."', "(It rains.", "We stay.)", "Fine."]),
        ("en", ["'I'm tired.", "I can't go.'", "“Stop!” he cried.", "Smith et al. (See Fig. 2) show it."]),
        ("de", ["„Ich bin müde.", "Ich will schlafen“, sagte er."]),
        ("en", ["1. Open the door."]),
        (
            "en",
            ["1. Open the door.", "2. Close it.", "a. Lock it.", '"Stop!" Tom said.', "It is approx. five."],
        ),
        ("de", ["Er lebte im 19. Jahrhundert.", "Ludwig XIV. Starb 1715.", "Dann kam ein anderer."]),
        ("en", ["It is approx. 5 km (incl. VAT).", "Call Tel. 555 1234."]),
        ("it", ["Vedi pag. 5.", "Sì."]),
        ("de", ["Es kostet 5 Euro inkl. Versand.", "Das ist gut."]),
        ("pt", ["A Av. Paulista é longa.", "Sim."]),
        ("nb", ["Han levde i det 19. århundre.", "Hun kom 17. Mai."]),
        ("et", ["Ta elas 19. sajandil.", "Tere."]),
        ("hu", ["A 19. században élt.", "Ott volt II. Rákóczi Ferenc."]),
        ("tr", ["O 19. yüzyılda yaşadı.", "Sonra 2. Dünya Savaşı bitti."]),
        ("pl", ["Żył w 19. wieku.", "Zna go prof. Nowak."]),
        ("sv", ["Han gillar frukt, t.ex. äpplen.", "Hon gillar bilar, t.ex. Volvo."]),
        ("ro", ["Dl. Popescu a venit.", "Dna. Ionescu nu."]),
        ("fr", ["M. Dupont est là.", "Il a vu J. Martin."]),
        ("ja", ["「はい。」と言った。", "「はい。そうです。」と言った。", "彼は来た。"]),
        ("ko", ['"네." 라고 말했다.', "그는 왔다."]),
        ("en", ["hello there.", "how are you?"]),
        ("en", [f"This is sentence {number} of a long line." for number in range(200)]),
        ("zh", ["你好。", "银行在哪里？"]),
    ],
)
def test_sentences_end_where_a_reader_would_end_them(language, sentences):
    assert split_sentences(" ".join(sentences), language) == sentences


def test_a_forgotten_space_still_ends_a_sentence():
    assert split_sentences("I went home.It was late.", "en") == ["I went home.", "It was late."]
    assert len(split_sentences("Call System.Exit now, or os.Exit.", "en")) == 1


def test_a_line_is_translated_sentence_by_sentence(cli, model, tmp_path):
    translator, line = fairseq_ext.load(model), " ".join(SENTENCES)
    assert translator.translate([line]) == [" ".join(translator.translate(SENTENCES))]
    (tmp_path / "in").write_text(line)
    unsplit = cli("translate", model, "--input", tmp_path / "in", "--no-split").out
    assert unsplit.splitlines() == translator.translate([line], split=False) != translator.translate([line])


def test_a_model_of_paragraphs_gets_whole_lines(cli, toy_data, tmp_path):
    for language in "en", "de":
        lines = (toy_data.parent / "text" / f"train.{language}").read_text(encoding="utf-8").splitlines()
        (tmp_path / f"text.{language}").write_text(
            "\n".join(map(" ".join, pairwise(lines))), encoding="utf-8"
        )
    assert (
        cli(
            "prepare",
            "--like",
            toy_data,
            "--train",
            tmp_path / "text",
            "--valid-every",
            50,
            "--out",
            tmp_path / "data",
        ).status
        == 0
    )
    assert not fairseq_ext.load(train(tmp_path / "data", tmp_path, MODEL)).splits_sentences


def test_cut_lines_are_named(model, warned):
    translator = fairseq_ext.load(model)
    translator.translate(SENTENCES)
    assert not warned("--max-len-b")
    translator.translate(["", SENTENCES[2], "", SENTENCES[0]], max_len_a=0, max_len_b=2)
    assert warned("lines 2, 4", "--max-len-b")


@pytest.mark.parametrize("task", ["translation", "deep_translation"])
def test_interactive_reads_and_writes_raw_text(toy_data, model, task):
    codec = DataFolder(toy_data).source_codec
    pieces = " ".join(codec.symbols[id_ - 4] for id_ in codec.encode(SENTENCES[:1])[0])
    output = interactive(toy_data, f"{SENTENCES[0]}\n\n{pieces}\n", "--path", model, "--task", task)
    (expected,) = fairseq_ext.load(model).translate(SENTENCES[:1], beam=2, lenpen=1)
    assert column(output, "S") == [pieces, "", pieces]
    assert column(output, "D") == [expected, "", expected]
    assert "▁" in column(output, "H")[0]


def test_generate_keeps_its_lines_in_pieces(toy_data, model):
    output = generate(toy_data, "--path", model)
    assert all(line.startswith("▁") for kind in "STHD" for line in column(output, kind))


def test_the_hub_needs_only_the_checkpoint(model, tmp_path):
    shutil.copy(model, tmp_path / "model.pt")
    hub = DeepTransformer.from_pretrained(str(tmp_path)).eval()
    assert hub.translate(SENTENCES, beam=2) == fairseq_ext.load(model).translate(SENTENCES, beam=2, lenpen=1)
    source = hub.encode(SENTENCES[0])
    assert hub.decode(source) == SENTENCES[0]
    best = hub.generate(source, beam=2, verbose=True)[0]
    assert best["attention"].shape == (len(source), len(best["tokens"]))


def test_the_hub_scores_and_continues_text_with_a_language_model(cli, toy_data, tmp_path):
    text, data = toy_data.parent / "text", tmp_path / "data"
    assert (
        cli("prepare-text", "--train", text / "train.en", "--valid", text / "valid.en", "--out", data).status
        == 0
    )
    flags = (
        "--task language_modeling --arch deep_transformer_lm_tiny --decoder-layers 1 --decoder-embed-dim 32"
    )
    fairseq(
        "train",
        data,
        *f"{flags} --optimizer adam --max-update 1 --max-tokens 1024 --num-workers 0".split(),
        "--save-dir",
        tmp_path,
    )
    shutil.rmtree(data)
    hub = DeepLanguageModel.from_pretrained(str(tmp_path), "checkpoint_last.pt").eval()
    assert hub.sample("We sleep", max_len_b=8).startswith("We sleep")
    assert hub.score(SENTENCES[0])["positional_scores"].isfinite().all()


@pytest.mark.parametrize("shape", ['"{} {} {}"', "({} {}) {}", "<i>“{} {}”</i> {}"])
def test_each_sentence_of_a_quotation_is_translated(model, shape):
    translator = fairseq_ext.load(model)
    assert translator.translate([shape.format(*SENTENCES)]) == [
        shape.format(*translator.translate(SENTENCES))
    ]
