"""fairseq's commands give the BLEU of `fairseq-ext score`."""

import json
import re
import shutil

import pytest
from fairseq.tasks.translation import TranslationTask

import fairseq_ext
from fairseq_ext.checkpoints import store
from fairseq_ext.cli import main
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.scoring import score
from tests.helpers import fairseq, train

SEARCH = {"beam": 1, "max_len_a": 0, "max_len_b": 16}
GENERATE = ["--beam=1", "--max-len-b=16", "--gen-subset=valid", "--num-workers=0"]
BLEU = ["--eval-bleu", "--eval-bleu-args", json.dumps(SEARCH), "--num-workers=0", "--log-format=json"]


@pytest.fixture(scope="module")
def nist(toy_data, toy_model, tmp_path_factory):
    """A folder with four references, the last partly the model's own; the model's lines; and their scores."""
    root, data = tmp_path_factory.mktemp("nist"), DataFolder(toy_data)
    sources, (first,) = data.sources("valid"), data.references("valid")
    lines = fairseq_ext.load(toy_model).translate(sources, protect=False, **SEARCH)
    references = [first, first[::-1], ["", *first[:-1]], lines[:20] + first[20:]]
    for suffix, texts in zip(("en", "ref0", "ref1", "ref2", "ref3"), (sources, *references), strict=True):
        (root / f"mt.{suffix}").write_text("\n".join(texts) + "\n", encoding="utf-8")
    sets = [f"--train={toy_data.parent / 'text/train'}", f"--valid={root / 'mt'}", f"--test={root / 'mt'}"]
    assert (
        main(["prepare", "-s", "en", "-t", "de", *sets, f"--like={toy_model}", f"--out={root / 'data'}"]) == 0
    )
    scores = score(lines, references, "de")
    assert scores.bleu > score(lines, [first], "de").bleu + 20
    return root / "data", scores


def validated(caplog, *args):
    caplog.set_level("INFO")
    fairseq("validate", *args, *BLEU)
    return float(json.loads(caplog.messages[-1])["valid_bleu"])


def generated(*args):
    log = fairseq("generate", *args, *GENERATE)
    return log, float(re.search(r"with beam=1: \S+ = ([\d.]+)", log)[1])


@pytest.mark.parametrize("flags", [[], ["--eval-bleu-remove-bpe", "--eval-bleu-detok=moses"]])
@pytest.mark.sampled(2)
def test_validate_needs_no_task_and_uses_every_reference(nist, toy_model, caplog, flags):
    assert validated(caplog, nist[0], "--path", toy_model, *flags) == round(nist[1].bleu, 2)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["translation", "deep_translation"])
def test_training_uses_every_reference(nist, toy_model, tmp_path, task):
    data = shutil.copytree(nist[0], tmp_path / "data")
    start = f"--arch dlcl_transformer_tiny --finetune-from-model {toy_model} --lr 1e-12 --max-update 1"
    bleu = f"--eval-bleu --eval-bleu-args '{json.dumps(SEARCH)}' --best-checkpoint-metric bleu"
    path = train(data, tmp_path, f"{start} {bleu} --task {task} --valid-subset test,valid")
    assert store.load(path).validation_score == round(nist[1].bleu, 2)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["translation", "deep_translation"])
def test_validation_has_the_length_limit_of_generate(toy_data, tmp_path, monkeypatch, task):
    lengths, step = [], TranslationTask.inference_step

    def one_endless_sentence(task, generator, models, sample, prefix=None):
        getattr(generator, "plain", generator).min_len = 210  # fairseq asserts that this is within the limit.
        first = {"net_input": {name: sample["net_input"][name][:1] for name in ("src_tokens", "src_lengths")}}
        found = step(task, generator, models, first)
        lengths.append(len(found[0][0]["tokens"]))
        return found * len(sample["id"])

    monkeypatch.setattr(TranslationTask, "inference_step", one_endless_sentence)
    flags = (
        f"--task {task} --max-update 1 --max-tokens-valid 9999 --eval-bleu --eval-bleu-args '{{\"beam\": 1}}'"
    )
    train(toy_data, tmp_path, f"--arch dlcl_transformer_tiny --encoder-layers 1 --decoder-layers 1 {flags}")
    assert min(lengths) > 201


@pytest.mark.slow
def test_a_best_score_on_subwords_is_forgotten(toy_data, tmp_path):
    flags = "--arch transformer --encoder-layers 1 --decoder-layers 1 --best-checkpoint-metric bleu"
    flags += f" --eval-bleu --eval-bleu-args '{json.dumps(SEARCH)}'"
    old = store.load(train(toy_data, tmp_path, f"{flags} --max-update 1"))
    old.state["extra_state"]["best"], old.record.data_settings = 99, None
    old.save(old.path)
    train(toy_data, tmp_path, f"{flags} --max-update 2")
    assert store.load(tmp_path / "checkpoint_best.pt").updates == 2


@pytest.mark.slow
def test_tokenised_bleu_uses_every_reference(nist, toy_data, toy_model, caplog):
    flags = "--path", toy_model, "--eval-tokenized-bleu"
    assert validated(caplog, nist[0], *flags) > validated(caplog, toy_data, *flags) + 20


@pytest.mark.sampled(3)
@pytest.mark.parametrize("flags", ["sacrebleu", "sacrebleu --remove-bpe --nbest 1 --batch-size 7", "chrf"])
def test_generate_and_its_log_give_the_same_score(nist, toy_model, cli, tmp_path, flags):
    data, scores = nist
    log, found = generated(data, "--path", toy_model, "--scoring", *flags.split())
    assert found == round(scores.chrf if flags == "chrf" else scores.bleu, 2)
    (tmp_path / "log").write_text(log, encoding="utf-8")
    outcome = cli("score", tmp_path / "log", "--ref", *data.parent.glob("mt.ref*"), "-t", "de", "--json")
    assert json.loads(outcome.out)["bleu"] == pytest.approx(scores.bleu)


def test_the_forks_sacrebleu_flag_scores_with_sacrebleu(nist, toy_model):
    data, scores = nist
    assert generated(data, "--path", toy_model, "--sacrebleu")[1] == round(scores.bleu, 2)


@pytest.mark.slow
def test_a_forks_data_bin_is_scored_without_bpe_and_moses(tmp_path, cli, caplog):
    """The folder is in the old binary format, and has another tool's manifest."""
    raw = {"en": "The e-mail came, didn't it?", "de": 'Die E-Mail kam heute, sagt "Tom".'}
    split = {
        "en": "The e @-@ mail came , didn &apos;t it ?",
        "de": "Die E @-@ Mail kam heu@@ te , sagt &quot; Tom &quot; .",
    }
    for language, line in split.items():
        (tmp_path / f"train.{language}").write_text(f"{line}\n" * 16)
        (tmp_path / f"valid.{language}").write_text(line.replace("kam heu@@ te", "kam kam te") + "\n")
    data, sets = tmp_path / "bin", [f"--{name}pref={tmp_path / name}" for name in ("train", "valid")]
    fairseq("preprocess", "-s", "en", "-t", "de", *sets, "--dataset-impl=cached", "--destdir", data)
    (data / "manifest.json").write_text('{"files": []}')
    assert DataFolder(data).references("train") == [[split["de"].replace("@@ ", "")] * 16]
    path = train(
        data,
        tmp_path,
        "--arch dlcl_transformer_tiny --encoder-layers 1 --max-update 60 --save-interval 60 --validate-interval 60",
    )
    expected = round(score([raw["de"]], [[raw["de"].replace("heute", "kam te")]], "de").bleu, 2)
    flags = data, "--path", path, "--scoring=sacrebleu"
    log, found = generated(*flags)
    assert found == generated(*flags, "--remove-bpe")[1] == expected
    (tmp_path / "log").write_text(log)
    outcome = cli("score", tmp_path / "log", "--ref", tmp_path / "log", "-t", "de", "--json")
    assert round(json.loads(outcome.out)["bleu"], 2) == expected
    assert validated(caplog, data, "--path", path) == expected
