"""Imports point one way."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "fairseq_ext"
# From the bottom up. A module belongs to the longest name that it starts with, and "" holds the loose files.
WITHOUT_FAIRSEQ = ["", "nn", "ordering", "decoding", "corpus", "scoring", "glue.tasks", "glue.reading"]
LAYERS = [
    *WITHOUT_FAIRSEQ,
    *("compat", "environment", "checkpoints", "inspection", "plugin", "inspection.sources", "translator"),
    *("pipeline", "search", "glue", "cli", "__main__"),
]


def layer(module):
    return max((name for name in LAYERS if not name or f"{module}.".startswith(f"{name}.")), key=len)


def imports():
    """(module of ours, what it imports), inside functions too. The package's own front door is left out."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, start + alias.name) for alias in node.names)


def test_no_module_imports_from_a_higher_layer():
    ours = [(a, b.removeprefix("fairseq_ext.")) for a, b in imports() if b.startswith("fairseq_ext.")]
    assert len(ours) > 500
    assert [(a, b) for a, b in ours if LAYERS.index(layer(b)) > LAYERS.index(layer(a))] == []


def test_the_lower_layers_know_nothing_of_fairseq():
    users = {
        layer(module) for module, name in imports() if name.partition(".")[0] in ("fairseq", "fairseq_cli")
    }
    assert "plugin" in users
    assert users.isdisjoint(WITHOUT_FAIRSEQ)
