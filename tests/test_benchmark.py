"""The speed benchmark runs, and its systems do the same work. No test here looks at a time."""

import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from tests.helpers import SMALL, train

FOLDER = Path(__file__).parents[1] / "experiments" / "benchmarks"


@pytest.fixture
def model(toy_data, tmp_path):
    return train(
        toy_data,
        tmp_path,
        "--arch deep_transformer --task deep_translation --encoder-layers 1 --decoder-layers 1",
    )


@pytest.mark.slow
def test_it_prints_a_table(toy_data):
    data = [f"--{name}={toy_data}" for name in ("small", "large", "trained")]
    command = [sys.executable, FOLDER / "speed.py", *data, "--smoke", "--cases", "memory"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [[cell.strip() for cell in line.split("|")] for line in result.stdout.splitlines() if "|" in line]
    assert [row[1] for row in rows[2:]] == ["stock", "ours DLCL"]
    assert rows[2][3] == "1.00"


@pytest.mark.slow
def test_every_decoder_is_given_the_same_work(toy_data, tmp_path):
    systems = runpy.run_path(str(FOLDER / "systems.py"))
    checkpoint = train(toy_data, tmp_path, "--arch transformer --encoder-layers 1 --decoder-layers 1")
    works = [
        systems["decoding"](
            toy_data, f"{systems[name]} {SMALL}", (4, 2), False, stock_checkpoint=checkpoint, length=6, **more
        )[1]()
        for name, more in [("STOCK", {}), ("OURS", {}), ("OURS", {"ctranslate2": "float32"})]
    ]
    assert works[0].tokens == 4 * 2 * 6
    assert works[0] == works[1] == works[2]


@pytest.mark.slow
def test_the_decoding_benchmark_gives_its_systems_the_same_work(model, toy_data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", sys.modules["torch"])  # The rival's process hides it.
    benchmark = runpy.run_path(str(FOLDER / "decoding.py"))
    args = Namespace(model=model, work=tmp_path, float32=True, rival_tokens=64)
    lines, results = (toy_data / "raw/test.en").read_text().splitlines()[:6], {}
    for case in "server", "batches":
        for name, system in reversed(benchmark["systems"](case, args, lines).items()):
            with system() as run:
                results[name] = [(*run(), 1.0)]
    assert len(results) == 6 and all(len(texts) == 6 and all(texts) for ((_, texts, _),) in results.values())
    assert "1.00 (1.00–1.00) | 100.00 | 6 of 6" in benchmark["table"](
        results, results["server, 16 clients"][0][1], "de"
    )
