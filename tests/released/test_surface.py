"""What release 0.1.0 offered still works. surface.json was recorded from it, and is never rewritten."""

import importlib
import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pytest
from fairseq import models, registry, tasks

from fairseq_ext import cli
from fairseq_ext.utils import moves

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_every_module_and_name_imports():
    missing = [
        f"{path}.{name}"
        for path, names in SURFACE["modules"].items()
        for module in [importlib.import_module(path)]
        for name in names.split()
        if not hasattr(module, name)
    ]
    assert missing == []


def test_an_old_path_is_the_same_module_as_its_new_one():
    for old, new in moves.MODULES.items():
        if new:
            assert importlib.import_module(f"fairseq_ext.{old}") is importlib.import_module(
                f"fairseq_ext.{new}"
            )


@pytest.mark.parametrize(
    "code",
    [
        "import fairseq_ext.errors; fairseq_ext.errors.UserError",
        "from fairseq_ext.pipeline import devices; from fairseq_ext.plugin.training.trainer import DeepTrainer",
        "from fairseq_ext.nn.basic import Linear, LayerNorm; import sys; assert 'fairseq' not in sys.modules",
    ],
)
def test_old_imports_work_first_in_a_new_process(code):
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_commands_keep_their_flags(command):
    parser = ArgumentParser()
    importlib.import_module(f"fairseq_ext.cli.{cli.COMMANDS[command][0]}").add_arguments(parser)
    assert set(SURFACE["commands"][command].split()) <= parser._option_string_actions.keys()


def test_registries_keep_their_names():
    tables = {name: entry["registry"] for name, entry in registry.REGISTRIES.items()}
    tables |= {"arch": models.ARCH_MODEL_REGISTRY, "task": tasks.TASK_REGISTRY}
    for kind, names in SURFACE["registries"].items():
        assert set(names.split()) <= tables[kind].keys()


@pytest.mark.parametrize("arch", SURFACE["model_flags"])
def test_models_keep_their_flags(arch):
    parser = ArgumentParser()
    models.ARCH_MODEL_REGISTRY[arch].add_args(parser)
    assert set(SURFACE["model_flags"][arch].split()) <= parser._option_string_actions.keys()


@pytest.mark.parametrize("arch", SURFACE["presets"])
def test_a_preset_keeps_its_meaning(arch):
    """Each is recorded as its differences from the first of its kind."""
    first = (
        "lvbert_small" if "lvbert" in arch else "deep_transformer_lm" if "_lm" in arch else "deep_transformer"
    )
    released, args = SURFACE["presets"][first] | SURFACE["presets"][arch], Namespace()
    models.ARCH_CONFIG_REGISTRY[arch](args)
    assert json.loads(json.dumps({name: getattr(args, name) for name in released})) == released
