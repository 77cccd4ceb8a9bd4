"""Imports fairseq, then patches it and registers the plug-in."""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from fairseq_ext.compat.importing_fairseq import importing_fairseq


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with importing_fairseq():
            super().exec_module(module)
        extend_fairseq()


def extend_fairseq() -> None:
    from fairseq_ext.compat import patches

    patches.apply()
    import fairseq_ext.plugin  # noqa: F401


def patched_spec() -> ModuleSpec | None:
    """The spec that Python would have found for fairseq, with a loader that patches it."""
    for finder in sys.meta_path:
        if not hasattr(finder, "finds_fairseq") and (spec := finder.find_spec("fairseq", None)):
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(spec.loader.name, spec.loader.path)
            return spec
    return None
