"""The speed benchmark runs, and its systems do the same work. No test here looks at a time."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import SMALL, train

FOLDER = Path(__file__).parents[1] / "experiments" / "benchmarks"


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
