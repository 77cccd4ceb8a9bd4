"""The speed benchmark runs, and its systems do the same work. No test here looks at a time."""

import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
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
def test_the_exported_decoders_are_given_the_same_work(cli, model, toy_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    deployment = runpy.run_path(str(FOLDER / "deployment.py"))
    args = Namespace(data=toy_data, work=tmp_path)
    for kind in "onnx", "ctranslate2":
        folder = deployment["exported"](args, model, kind, "int8")
        for shortlist in False, True:
            assert deployment["decoding"](folder, toy_data, 4, 2, 6, shortlist)[1]().tokens == 4 * 2 * 6


@pytest.mark.slow
def test_the_timed_step_starts_from_the_same_cache_each_time(model, toy_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    step, deployment = (runpy.run_path(str(FOLDER / name)) for name in ("step.py", "deployment.py"))
    folder = deployment["exported"](Namespace(data=toy_data, work=tmp_path), model, "onnx")
    timed = step["in_onnx_runtime"](folder)
    first = timed()
    assert first.shape[:2] == (1, step["BEAM"])
    np.testing.assert_allclose(np.exp(first).sum(-1), 1, rtol=1e-4)
    np.testing.assert_array_equal(timed(), first)
