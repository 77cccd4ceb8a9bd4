import importlib
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT, Outcome


@pytest.fixture
def study(monkeypatch):
    """The modules of experiments/study, which import each other as a script's neighbours."""
    monkeypatch.syspath_prepend(ROOT / "experiments" / "study")
    names = "compare", "depth", "entrants", "measures", "trials"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture
def compare(study, capfd):
    def call(*args):
        capfd.readouterr()
        status = study.compare.guarded(lambda: study.compare.main([str(arg) for arg in args]))
        return Outcome(status, *capfd.readouterr())

    return call
