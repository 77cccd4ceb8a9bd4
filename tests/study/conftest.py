import importlib
from types import SimpleNamespace

import pytest

from fairseq_ext.workflows.study import measures, systems, trials
from tests.conftest import ROOT


@pytest.fixture
def study(monkeypatch):
    """The study's modules, and the script of the depth experiments."""
    monkeypatch.syspath_prepend(ROOT / "experiments" / "study")
    return SimpleNamespace(
        depth=importlib.import_module("depth"), systems=systems, measures=measures, trials=trials
    )


@pytest.fixture
def compare(cli):
    return lambda data, out, *args: cli("study", data, "--out", out, *args)
