import os

# Before torch is imported: a second thread on a busy machine slows training many times over.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import gc
import itertools
import shutil
import sys
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fairseq_ext.cli import main
from fairseq_ext.corpus.synthetic import sentence_pairs
from fairseq_ext.decoding.search import Hypothesis
from tests.forking import Subprocess

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure():
    # Containers often switch bytecode caches off, and then every process of the tests compiles the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # A full collection walks over all of torch. At Python's thresholds that takes a fifth of the tests' time.
    gc.set_threshold(20_000, 10, 100)


def pytest_runtest_setup():
    if "fairseq" in sys.modules:  # tests that do not need it are spared its import
        from tests import configs

        configs.install()


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks added here
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(itertools.count)
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and next(cases[item.function]) % mark.args[0]:
            item.add_marker("slow")
    if not (config.getoption("--slow") or "slow" in config.getoption("markexpr")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Keep what earlier tests imported out of later collections, such as those that growing a model asks for."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora, which is not part of the repository."""
    folder = Path(os.environ.get("FAIRSEQ_EXT_CORPORA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real corpora; set FAIRSEQ_EXT_CORPORA to their folder")
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *words):
        """True for exit status 2 with one error line, the last, that holds all the words."""
        last = self.err.rstrip("\n").rpartition("\n")[2]
        assert self.status == 2, self.err
        assert last.startswith("fairseq-ext: error:"), self.err
        assert "Traceback" not in self.err
        assert all(str(word) in last for word in words), last
        return True


@pytest.fixture
def cli(capfd):
    """Run `fairseq-ext ARGS` in this process."""

    def call(*args):
        capfd.readouterr()
        status = main([str(arg) for arg in args])
        return Outcome(status, *capfd.readouterr())

    return call


@pytest.fixture
def warned(caplog):
    """Whether one of our warnings so far holds all these facts: flags, numbers and names, not phrases."""

    def search(*facts):
        ours = [
            each
            for each in caplog.records
            if each.name.startswith("fairseq_ext") and each.levelname == "WARNING"
        ]
        return any(all(str(fact) in each.getMessage() for fact in facts) for each in ours)

    return search


@pytest.fixture(autouse=True)
def _skip_without_gpu(request):
    if request.node.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A prepared folder of 600 synthetic pairs, with the raw text in `../text`. Do not write to it."""
    root = tmp_path_factory.mktemp("toy")
    (root / "text").mkdir()
    pairs = sentence_pairs(660, seed=0)
    for split, part in ("train", pairs[:600]), ("valid", pairs[600:630]), ("test", pairs[630:]):
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            (root / "text" / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    sets = [f"--{split}={root / 'text' / split}" for split in ("train", "valid", "test")]
    assert main(["prepare", "-s", "en", "-t", "de", *sets, "--workers=1", f"--out={root / 'data'}"]) == 0
    return root / "data"


@pytest.fixture(scope="session", autouse=True)
def _forked_commands():
    with mock.patch("fairseq_ext.workflows.commands.subprocess", Subprocess()):
        yield


@pytest.fixture
def trials_in_process(monkeypatch):
    """A study's runs stay in this process, which spares each of them seconds of imports."""
    from fairseq_ext.workflows.study import trials

    def run_here(request, threads):
        trials.pipeline.run(trials.make_plan(request))

    monkeypatch.setattr(trials, "run_apart", run_here)
    # A study starts its runs from threads, which cannot handle signals.
    monkeypatch.setattr("fairseq_ext.workflows.commands._forwarding_signals", lambda _: nullcontext([]))


@pytest.fixture(scope="session")
def toy_model(toy_data, tmp_path_factory):
    """A checkpoint that has begun to learn, and whose data folder is gone. Do not write to it."""
    from tests.helpers import train

    folder = tmp_path_factory.mktemp("toy-model")
    data = shutil.copytree(toy_data, folder / "data")
    path = train(
        data,
        folder,
        "--arch dlcl_transformer_tiny --encoder-layers 2 --max-update 100 --no-epoch-checkpoints",
    )
    shutil.rmtree(data)
    return path


@pytest.fixture
def echo(monkeypatch):
    """A search that returns its source, so that anything lost on the way shows. Lists the sources' lengths."""
    seen = []

    def search(engine, batch, **_):
        rows = [np.array([*piece.ids, 2]) for piece in batch]
        seen.extend(map(len, rows))
        return [[Hypothesis(0.0, row, np.zeros(len(row)))] for row in rows]

    monkeypatch.setattr("fairseq_ext.decoding.pieces._search", search)
    return seen
