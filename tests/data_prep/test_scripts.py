"""Each script runs from a copy of data-prep/ whose table of archives points at a loopback server."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fairseq_ext.corpus.binary import Dataset
from fairseq_ext.corpus.folder import DataFolder
from tests.corpus.helpers import write
from tests.data_prep.helpers import archives, lines, pack, plain, serving, sgml

SCRIPTS = Path(__file__).resolve().parents[2] / "data-prep"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
TABLE = [
    row.split() for row in (SCRIPTS / "archives.txt").read_text().splitlines() if not row.startswith("#")
]
DEV = "wmt16/dev.tgz"


@pytest.fixture(scope="module")
def files():
    return {name: pack(name, members) for name, members in archives().items()}


@pytest.fixture
def server(files):
    with serving(files) as server:
        yield server


@pytest.fixture
def script(tmp_path, files, server):
    copy = shutil.copytree(SCRIPTS, tmp_path / "data-prep")
    with (copy / "archives.txt").open("w") as table:
        for name, checksum, _ in TABLE:
            if algorithm := checksum.rpartition(":")[0]:
                checksum = f"{algorithm}:{hashlib.new(algorithm, files[name]).hexdigest()}"
            print(name, checksum, f"{server.address}/publisher/{name}", file=table)
    # The download tests need only the library.
    write(copy / "fetch.sh", f'#!/usr/bin/env bash\nsource "$(dirname "$0")/lib.sh"\nfetch {DEV}\n').chmod(
        0o755
    )

    def run(name, *arguments, status=0):
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        done = subprocess.run(
            [copy / f"{name}.sh", *arguments],
            cwd=tmp_path,
            env={**environment, "PATH": PATH},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        assert not list(tmp_path.rglob(f".{name}.*")), "scratch files were left"
        return done

    return run


def read(folder):
    """How many pairs went into each split, and each test set's name."""
    report = json.loads((folder / "report.json").read_text())
    data = DataFolder(folder)
    counts = [report[split]["kept"] + sum(report[split]["dropped"].values()) for split in data.split_names]
    assert report["train"]["kept"] > counts[0] / 2
    return data, counts, [data.split_names[split] for split in data.test_splits]


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("name", "pair", "counts", "test_set", "seed"),
    [
        ("wmt14_en_de", "en-de", [119, 1, 4], "newstest2014-deen", 21),
        ("wmt16_en_de", "en-de", [125, 3, 4], "newstest2014-deen", 21),
        ("wmt14_en_fr", "en-fr", [1339, 1, 5], "newstest2014-fren", 22),
        ("wmt16_en_ro", "en-ro", [70, 3, 6], "newstest2016-enro", 24),
        ("multi30k", "en-de", [50, 3, 4], "test_2016_flickr", 4),
        ("multi30k_tokenized", "en-de", [50, 3, 4], "test_2016_flickr", 4),
    ],
)
def test_from_download_to_data_folder(script, tmp_path, name, pair, counts, test_set, seed):
    script(name)
    data, found, names = read(tmp_path / "data" / name)
    assert (f"{data.source_lang}-{data.target_lang}", found, names) == (pair, counts, [test_set])
    assert data.joint
    assert json.loads((data.path / "report.json").read_text())["test"]["in_training"] == 0
    assert data.references("test") == [lines(data.target_lang, counts[-1], seed)]


@pytest.mark.slow
def test_kftt_takes_the_untokenised_text(script, tmp_path):
    script("kftt")
    data, counts, names = read(tmp_path / "data/kftt")
    assert (data.source_lang, data.target_lang, counts, names) == ("ja", "en", [50, 3, 4], ["kyoto-test"])
    assert data.references("test") == [lines("en", 4, 4)]


@pytest.mark.slow
def test_wmt18_takes_back_translations(script, tmp_path):
    for name, text in plain("back translated", ("zh", "en"), 15, 50).items():
        write(tmp_path / name, text)
    script("wmt18_zh_en", "out", "--", "--train", "back translated")
    data, counts, names = read(tmp_path / "out")
    assert (counts, names) == ([85, 3, 7, 8], ["newstest2017-zhen", "newstest2018-zhen"])
    assert not data.joint


@pytest.mark.slow
def test_nist_takes_the_users_files(script, server, tmp_path):
    assert "--from FOLDER" in script("nist_zh_en", status=2).stderr
    (tmp_path / "ldc").mkdir()
    sets = plain("train", ("zh", "en"), 50, 60)
    for year in (4, 5, 6, 8):
        sets[f"mt0{year}-src.sgm"] = sgml("zh", year, year)
        sets[f"mt0{year}-ref.sgm"] = sgml("en", year, year, "refset", systems="abcd")
    for name, text in sets.items():
        write(tmp_path / "ldc" / name, text)
    script("nist_zh_en", "--from", "ldc")
    data, counts, names = read(tmp_path / "data/nist_zh_en")
    assert (counts, names) == ([50, 6, 4, 5, 8], ["mt04", "mt05", "mt08"])
    assert data.references("test2") == [lines("en", 8, 8)] * 4
    assert not server.requests


def test_iwslt14_keeps_titles_and_joins_five_test_sets(script, tmp_path):
    script("iwslt14_de_en")
    data, counts, _ = read(tmp_path / "data/iwslt14_de_en")
    assert counts == [66, 3, 10]
    assert data.sources("test") == [line for seed in range(31, 36) for line in lines("de", 2, seed)]
    assert data.references("train")[0][0] == "a title"
    assert data.source_codec.model == data.target_codec.model
    assert not data.joint


def test_tatoeba_keeps_a_sentences_translations_together(script, tmp_path):
    out = "-a $(b) 'c'; d,e"
    script("tatoeba", f"./{out}/data", "--", "-s", "de", "-t", "en")
    data, counts, _ = read(tmp_path / out / "data")
    assert (data.source_lang, counts) == ("de", [312, 4, 4])
    english = lines("en", 160, 40)
    assert data.references("test") == [[english[79]] * 2 + [english[159]] * 2]


@pytest.mark.slow
def test_multi30k_in_four_languages(script, tmp_path):
    script("multi30k_multilingual")
    for target in "de", "fr", "cs":
        data = DataFolder(tmp_path / "data/multi30k_multilingual", "en", target)
        assert data.references("test") == [lines(target, 4, 4)]


@pytest.mark.slow
def test_the_real_multi30k_files_pass_the_real_checksums(corpora, tmp_path):
    command = [SCRIPTS / "multi30k.sh", tmp_path / "out", "--from", corpora, "--", "--workers", "1"]
    subprocess.run(command, env={**os.environ, "PATH": PATH}, check=True)
    assert read(tmp_path / "out")[1] == [29_000, 1014, 1000]


@pytest.mark.slow
def test_wikitext103(script, tmp_path):
    script("wikitext103", "lm", "--", "--workers", "1")
    sizes = {split: Dataset.open(tmp_path / "lm" / split).sizes.tolist() for split in ("train", "valid")}
    assert sizes == {"train": [1, 4, 1] + [7] * 9, "valid": [1, 4, 1, 7, 7]}
    assert "@-@ 9" in (tmp_path / "lm/dict.txt").read_text()


class TestDownloads:
    def test_a_broken_transfer_resumes_and_is_then_kept(self, script, server, files, tmp_path):
        server.breaks[DEV] = 100
        script("fetch")
        script("fetch")
        assert server.requests == [(f"/publisher/{DEV}", 0), (f"/publisher/{DEV}", 100)]
        assert (tmp_path / "data/downloads" / DEV).read_bytes() == files[DEV]

    @pytest.mark.parametrize(("resumes", "have"), [(True, 50), (True, None), (False, 50)])
    def test_an_earlier_run_is_carried_on(self, script, server, files, tmp_path, resumes, have):
        server.resumes = resumes
        (tmp_path / "cache/wmt16").mkdir(parents=True)
        write(tmp_path / f"cache/{DEV}.part", files[DEV][:have])
        script("fetch", "--downloads", "cache")
        assert server.requests[0][1] == (len(files[DEV][:have]) if resumes else 0)
        assert (tmp_path / "cache" / DEV).read_bytes() == files[DEV]

    def test_a_wrong_checksum_is_refused_unless_waived(self, script, server, tmp_path):
        server.files[DEV] = b"something else"
        assert "wrong checksum" in script("fetch", status=2).stderr
        assert not list((tmp_path / "data/downloads/wmt16").iterdir())
        script("fetch", "--no-verify")
        assert "remove it" in script("fetch", status=2).stderr

    def test_a_mirror_replaces_the_publisher(self, script, server):
        del server.files[DEV]
        assert "cannot download" in script("fetch", "--from", f"{server.address}/mirror/", status=2).stderr
        assert server.requests == [(f"/mirror/{DEV}", 0)]

    def test_a_folder_stands_in_and_another_years_archive_is_noticed(self, script, server, files, tmp_path):
        (tmp_path / "copies/wmt16").mkdir(parents=True)
        assert f"there is no ./copies/{DEV}" in script("fetch", "--from", "copies", status=2).stderr
        write(tmp_path / "copies/dev.tgz", files[DEV])
        script("fetch", "--from", "copies")
        write(tmp_path / "copies/dev.tgz", files["wmt17/dev.tgz"])
        assert "checksum" in script("fetch", "--from", "copies", status=2).stderr
        write(tmp_path / "copies" / DEV, files[DEV])
        script("fetch", "--from", "copies")
        assert not server.requests

    def test_a_damaged_archive_without_a_checksum_is_named(self, script, server, tmp_path):
        server.files["iwslt14/de-en.tgz"] = b"<html>moved</html>"
        assert "cannot unpack" in script("iwslt14_de_en", status=2).stderr
        assert not (tmp_path / "data/iwslt14_de_en").exists()

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["data-prep"], "already exists"),
            (["--from", "nowhere"], "neither a folder nor an address"),
            (["--from"], "needs a value"),
            (["--vocab-size", "8000"], "go after --"),
            (["a", "b"], "two output folders"),
        ],
    )
    def test_mistakes_stop_before_any_download(self, script, server, arguments, message):
        assert message in script("multi30k", *arguments, status=2).stderr
        assert not server.requests


def test_help_opens_with_the_scripts_own_description(script):
    assert re.match(r"Multi30k .*\nThe test set .*\n\nusage:", script("multi30k", "--help").stdout)


def test_the_table_of_archives_is_well_formed(files):
    assert sorted(name for name, _, _ in TABLE) == sorted(files)
    for name, checksum, address in TABLE:
        assert re.fullmatch("-|md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", checksum)
        assert address.endswith("/" + name.rpartition("/")[2])


@pytest.mark.slow
def test_shellcheck():
    shellcheck = shutil.which("shellcheck", path=PATH) or pytest.skip("needs shellcheck")
    done = subprocess.run([shellcheck, "-x", *SCRIPTS.glob("*.sh")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
