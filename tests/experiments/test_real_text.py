"""Real text in its published formats, from raw files to a score. The models are too small to be any good."""

import gzip
import json
import re
from itertools import islice

import pytest
import sacrebleu

pytestmark = pytest.mark.slow

SMALL = "--beam 1 -- --encoder-layers 2 --decoder-layers 1 --encoder-embed-dim 64 --max-update 10 --lr 1e-5"
UNTIED = "--no-share-decoder-input-output-embed"  # or a model this young only repeats one token


def head(source, target, count):
    with gzip.open(source) as lines:
        target.write_bytes(b"".join(islice(lines, count)))
    return target


@pytest.fixture
def check(cli, tmp_path):
    """The score must be sacreBLEU's own, for the written translations and references read by other means."""

    def scored_against(references, language, *flags):
        data, out = tmp_path / "data", tmp_path / "run"
        flags = [*flags, "-t", language, "--valid-every", "50", "--separate-vocabs", "--workers", "1"]
        assert cli("prepare", *flags, "--out", data).status == 0
        outcome = cli("run", data, "--out", out, *SMALL.split(), UNTIED)
        assert outcome.status == 0, outcome.err
        hypotheses = (out / f"test.hyp.{language}").read_text(encoding="utf-8").split("\n")[:-1]
        assert len(hypotheses) == len(references)
        expected = sacrebleu.corpus_chrf(hypotheses, [references]).score
        assert json.loads((out / "results.json").read_text())["chrf"] == pytest.approx(expected)
        assert expected > 0

    return scored_against


def test_chinese_english_tsv(check, corpora, tmp_path):
    folder = corpora / "tatoeba" / "en-zh"
    train = head(folder / "train.tsv.gz", tmp_path / "train.tsv", 1000)
    test = head(folder / "test.tsv.gz", tmp_path / "test.tsv", 100)
    references = [row.split("\t")[0] for row in test.read_text(encoding="utf-8").splitlines()]
    check(references, "en", "-s", "zh", "--tsv-columns", "en", "zh", "--train", train, "--test", test)


def test_newstest_sgml(check, corpora, tmp_path):
    for language in "en", "de":
        head(corpora / f"wmt/train/europarl-20k.de-en.{language}.gz", tmp_path / f"train.{language}", 500)
    test = corpora / "wmt/sgm/excerpt2019/newstest2019-ende"
    sgml = gzip.decompress(test.with_name(f"{test.name}-ref.de.sgm.gz").read_bytes()).decode()
    references = re.findall(r"<seg[^>]*>(.*?)</seg>", sgml)
    check(references, "de", "-s", "en", "--train", tmp_path / "train", "--test", test)
