"""experiments/gpu.sh, rehearsed on a CPU."""

import json
import os
import subprocess

import pytest

from tests.experiments.helpers import EXPERIMENTS, PATH


def piece(data, out, *stages, **variables):
    env = os.environ | {"PATH": PATH, "OUT": str(out), "SMOKE": "1", "JOBS": "1"} | variables
    return subprocess.run([EXPERIMENTS / "gpu.sh", data, *stages], env=env, capture_output=True, text=True)


def test_an_unknown_stage_is_refused(toy_data, tmp_path):
    done = piece(toy_data, tmp_path, "recipe", "chek")
    assert done.returncode == 2 and "no stage chek" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_stops_in_time_and_carries_on(toy_data, tmp_path):
    stopped = piece(toy_data, tmp_path, "recipe", PIECE="2")
    assert stopped.returncode == 3 and "run this again" in stopped.stderr
    done = piece(toy_data, tmp_path, "benchmark", "recipe", "study")
    assert done.returncode == 0, done.stderr
    assert "ours DLCL" in (tmp_path / "train-small.txt").read_text()
    assert "3-2, width 128" in (tmp_path / "study.txt").read_text()
    assert json.loads((tmp_path / "recipe/results.json").read_text())["updates"] == 3
    again = piece(toy_data, tmp_path, "benchmark", "recipe", "study")
    assert (again.returncode, again.stdout) == (0, "")
