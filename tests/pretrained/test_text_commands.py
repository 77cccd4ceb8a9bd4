"""Every command on imported models that have learnt two toy directions in transformers."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq.models.transformer import TransformerModel
from sentencepiece import SentencePieceProcessor

import fairseq_ext
from fairseq_ext.api import load_directions
from fairseq_ext.checkpoints import store
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.decoding.pieces import Piece, limit_of
from fairseq_ext.utils.defaults import EOS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.workflows.api import prepare
from fairseq_ext.workflows.import_checkpoint import import_pretrained
from tests.helpers import fairseq
from tests.mistakes.helpers import column, interactive
from tests.multilingual.helpers import generated, is_in, sentences, write, write_sets
from tests.pretrained.saved_models import save_model

pytestmark = pytest.mark.slow
ENGLISH = sentences("en", "test")
SETTINGS = {"num_beams": 3, "length_penalty": 0.5, "max_length": 90, "early_stopping": True}
# By target language: what transformers' users put before a source, and the target's code.
ASKING = {
    "t5": {"de": ("translate English to German: ", None), "fr": ("translate English to French: ", None)},
    "marian-tags": {"de": (">>deu<< ", None), "fr": (">>fra<< ", None)},
    "nllb": {"de": ("", "deu_Latn"), "fr": ("", "fra_Latn")},
}


class Imported(NamedTuple):
    family: str
    path: Path  # Its default direction is en-de.
    data: Path  # en-fr
    theirs: Any
    tokenizer: Any

    def batch(self, language, split):
        lead, code = ASKING[self.family][language]
        self.tokenizer.tgt_lang = code
        sources, targets = [lead + line for line in sentences("en", split)], sentences(language, split)
        found = self.tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        found["labels"][found["labels"] == self.tokenizer.pad_token_id] = -100
        return found


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    AutoTokenizer = pytest.importorskip("transformers").AutoTokenizer

    done = {}

    def get(family):
        if family in done:
            return done[family]
        root = tmp_path_factory.mktemp(family)
        pairs = [
            pair
            for code in ("de", "fr")
            for pair in zip(sentences("en", "train"), sentences(code, "train"), strict=True)
        ]
        theirs = save_model(family, root / "theirs", pairs)
        tokenizer = AutoTokenizer.from_pretrained(root / "theirs")
        model = done[family] = Imported(family, root / "model.pt", root / "data", theirs, tokenizer)
        batches = [model.batch(language, "train") for language in ("de", "fr")]
        optimizer = torch.optim.Adam(theirs.parameters(), 5e-3)
        for _ in range(70):
            rows = torch.randint(len(batches[0]["labels"]), (8,))
            sum(
                theirs(**{name: each[rows] for name, each in batch.items()}).loss for batch in batches
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
        theirs.generation_config.update(**SETTINGS)
        theirs.save_pretrained(root / "theirs")
        import_pretrained(str(root / "theirs"), "en", "de").save(model.path)
        write_sets(root)
        sets = {"train": root / "train", "valid": root / "valid", "test": root / "test"}
        prepare(out=model.data, like=model.path, target_lang="fr", workers=1, **sets)
        return model

    return get


@pytest.fixture(params=ASKING)
def model(request, imported):
    return imported(request.param)


@pytest.mark.parametrize("language", ["de", "fr"])
def test_translations_and_scores_are_those_of_transformers(model, language):
    translator, batch = fairseq_ext.load(model.path, target_lang=language), model.batch(language, "test")
    labels, forced = batch.pop("labels"), len(translator.target.prefix)
    first = {"forced_bos_token_id": int(labels[0, 0])} if forced else {}
    rows = model.theirs.generate(**batch, **first, num_beams=translator.options().width)
    expected = model.tokenizer.batch_decode(rows, skip_special_tokens=True)
    assert translator.translate(ENGLISH) == expected
    assert is_in(language, expected)
    with torch.no_grad():
        logits = model.theirs(**batch, labels=labels).logits.transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")[:, forced:].sum(1)
    scores = translator.score_pairs(ENGLISH, sentences(language, "test"), lenpen=0)
    assert scores == pytest.approx((-losses / np.log(2)).tolist(), abs=1e-3)


def test_its_settings_are_the_defaults_and_flags_win(imported):
    translator = fairseq_ext.load(imported("marian-tags").path)

    def settled(**flags):
        options = translator.options(**flags)
        return options.width, options.lenpen, limit_of(Piece((5, 5)), options, translator.engine)

    assert settled() == (3, 0.5, 88)
    assert settled(beam=2, lenpen=1.0, max_len_b=5) == (2, 1.0, 11)
    assert settled(nbest=5, max_len_a=1) == (5, 0.5, 35)
    assert settled(sampling=True) == (1, 0.5, 88)
    assert limit_of(Piece((5,) * 99), translator.options(), translator.engine) == 232


def test_the_options_of_translate(cli, model, tmp_path):
    translator = fairseq_ext.load(model.path, target_lang="fr")
    (nbest,) = translator.search(ENGLISH[:1], nbest=3, alignments=True)
    assert len(nbest) == 3
    assert "".join(nbest[0].alignments[0].source).replace("▁", " ").strip() == ENGLISH[0]
    assert is_in("fr", translator.translate(ENGLISH, sampling_topk=1))
    assert "Haus" in translator.translate(["one two"], terms={"two": "Haus"})[0]
    (found,) = translator.translate(["one Dvořák two https://example.org/~a ≤ three"])
    assert all(each in found for each in ("Dvořák", "https://example.org/~a", "≤"))
    page = write(tmp_path / "page.html", ["<p>one <b>two</b> three</p>"])
    assert re.fullmatch(
        r"<p>[a-z ]*<b>[a-z ]+</b>[a-z ]*</p>\n", cli("translate", model.path, "--input", page).out
    )
    back = "--input", write(tmp_path / "in.en", ENGLISH), "--out", tmp_path / "back"
    assert cli("backtranslate", model.path, "-t", "fr", *back).status == 0
    assert (tmp_path / "back.fr").read_text().splitlines() == translator.translate(ENGLISH)
    assert cli("translate", model.path, "-t", "ja").refused("into ja", "fr")


def test_prepared_rows_are_those_of_transformers(cli, model, tmp_path):
    data, batch = DataFolder(model.data), model.batch("fr", "valid")
    sides = (data.source_codec, batch["input_ids"]), (data.target_codec, batch["labels"])
    for codec, rows in sides:
        found = [
            [*(codec.symbols[id_ - 4] for id_ in ids[:-1]), "</s>"]
            for ids in data.dataset("valid", codec.language)
        ]
        kept = [
            [id_ for id_ in row if id_ not in (-100, model.tokenizer.pad_token_id)] for row in rows.tolist()
        ]
        assert found == list(map(model.tokenizer.convert_ids_to_tokens, kept))
    assert (data.sources("train"), data.references("train")) == (
        sentences("en", "train"),
        [sentences("fr", "train")],
    )
    with pytest.raises(UserError, match="in reverse"):
        DataFolder(model.data, "fr", "en")

    dirty = "one\u00adtwo ﬁve\u200bsix"  # Our cleaning would join these words.
    train = write(tmp_path / "dirty.tsv", [f"{dirty}\tun deux"])
    sets = "--train", train, "--valid", model.data / "raw/valid"
    assert cli("prepare", "--like", model.data, *sets, "--out", tmp_path / "more").status == 0
    codec = data.source_codec
    assert DataFolder(tmp_path / "more").source_ids("train") == [
        [*codec.prefix_ids, *codec.encode([dirty])[0], EOS]
    ]
    assert codec.encode([dirty]) != codec.encode(["onetwo fivesix"])
    other = "--train", train, "--out", tmp_path / "other"
    assert cli("prepare", "--like", model.data, "-t", "de", *other).refused("prefix of en-fr")
    assert cli("prepare", "--like", model.path, "--pairs", "en-de", "en-fr", *other).refused("one pair")


def test_fairseqs_decoding_commands(model, tmp_path):
    expected = fairseq_ext.load(model.path, target_lang="fr").translate(ENGLISH, beam=1)
    for task in "translation", "deep_translation":
        assert generated(model.data, model.path, "--task", task, "--max-len-b", 60) == expected
    log = fairseq(
        "generate", model.data, "--path", model.path, "--beam=1", "--scoring=sacrebleu", "--num-workers=0"
    )
    assert not re.search("^[THD]-.*(Latn|<<|French)", log, re.MULTILINE)
    found = interactive(model.data, f"{ENGLISH[0]}\n\n", "--path", model.path, "--beam", 1, "--max-len-b", 60)
    assert column(found, "D") == [expected[0], ""]
    shutil.copy(model.path, tmp_path)
    assert (
        TransformerModel.from_pretrained(str(tmp_path), target_lang="fr").translate(ENGLISH, beam=1)
        == expected
    )
    with pytest.raises(UserError, match="sources must start with"):
        interactive(model.data, "▁ o n e\n", "--path", model.path)


def test_fine_tuning_and_distilling(cli, model, tmp_path):
    brief = "--", "--max-update=2", "--max-tokens=400"
    tuned = cli("run", model.data, "--from", model.path, "--out", tmp_path / "tuned", *brief, "--eval-bleu")
    assert tuned.status == 0, tuned.err
    before = (tmp_path / "tuned/before/test.hyp.fr").read_text().splitlines()
    assert before == fairseq_ext.load(model.path, target_lang="fr").translate(ENGLISH)
    translator = fairseq_ext.load(tmp_path / "tuned/model.pt")
    assert translator.generation == store.load(model.path).record.generation
    assert is_in("fr", translator.translate(ENGLISH))
    assert cli("translate", tmp_path / "tuned/model.pt", "-t", "de").refused("en-fr")

    tagged = "--out", tmp_path / "tagged", "--", "--lang-pairs=en-fr"
    assert cli("run", model.data, *tagged).refused("direction already")

    student = "--data", model.data, "--out", tmp_path / "student", "--beam=1", "--max-len-b=1"
    assert cli("distill", model.path, *student, "--arch=dlcl_transformer_tiny", *brief).status == 0
    taught = DataFolder(tmp_path / "student/distilled-data")
    teacher = fairseq_ext.load(model.path, target_lang="fr")
    assert taught.references("train")[0][:9] == teacher.translate(sentences("en", "train")[:9], beam=4)
    assert (
        next(iter(taught.dataset("train", "fr")))[: len(teacher.target.prefix)] == teacher.target.prefix_ids
    )


def test_a_shortlist_and_an_onnx_folder(cli, model, tmp_path):
    listed, folder = tmp_path / "listed.pt", tmp_path / "onnx"
    assert cli("shortlist", model.path, "--data", model.data, "--frequent=30", "--output", listed).status == 0
    assert cli("export", listed, "-t", "fr", "--format=onnx", "--output", folder).status == 0
    plain, exported = fairseq_ext.load(listed, target_lang="fr"), fairseq_ext.load(folder)
    assert exported.options() == plain.options()
    for shortlist in False, True:
        found = exported.translate(ENGLISH, shortlist=shortlist)
        assert found == plain.translate(ENGLISH, shortlist=shortlist)
        assert is_in("fr", found)


def test_a_ctranslate2_folder(cli, model, tmp_path):
    ctranslate2, out = pytest.importorskip("ctranslate2"), tmp_path / "fr"
    outcome = cli("export", model.path, "-t", "fr", "--format=ctranslate2", "--output", out)
    assert outcome.status == 0, outcome.err
    steps, plain = json.loads((out / "text.json").read_text()), fairseq_ext.load(model.path, target_lang="fr")
    source, target = (SentencePieceProcessor(str(out / f"{side}.spm")) for side in ("source", "target"))
    before, prefix = (steps[side].get("prefix", []) for side in ("source", "target"))
    assert steps["translate_batch"]["beam_size"] == plain.options().width
    found = ctranslate2.Translator(str(out)).translate_batch(
        [before + row for row in source.encode(ENGLISH, out_type=str)],
        [prefix] * len(ENGLISH),
        **steps["translate_batch"] | {"beam_size": 1},
    )
    assert [target.decode(each.hypotheses[0][len(prefix) :]) for each in found] == plain.translate(
        ENGLISH, beam=1
    )


def test_serve_has_its_directions_on_one_copy_of_the_weights(cli, imported, monkeypatch):
    with mock.patch("fairseq_ext.serving.server.serve") as serve:
        assert cli("serve", imported("t5").path, "--port=0").status == 0
    translators = serve.call_args.args[0]
    assert [each.target.language for each in translators] == ["de", "fr"]
    assert len({id(each.engine.engine) for each in translators}) == 1
    assert len({id(each.source._subwords) for each in translators}) == 1
    assert all(is_in(each.target.language, each.translate(ENGLISH)) for each in translators)

    def pairs(*languages):
        return [
            (each.source.language, each.target.language)
            for each in load_directions(imported("nllb").path, *languages)
        ]

    monkeypatch.setattr("fairseq_ext.checkpoints.vocabulary.MOST_DIRECTIONS", 10)
    assert pairs() == [("en", "de")]
    assert pairs("en")[:3] == [("en", "de"), ("en", "arb_Arab"), ("en", "fra_Latn")]
    assert pairs("fr", "ko") == [("fr", "ko")]
