"""Waits for `import fairseq`. Every Python start runs this file, so it imports nothing but `sys`."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class FairseqFinder:
    finds_fairseq = True  # a marker, as the installed hook is a second copy of this class

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "fairseq":
            return None
        from fairseq_ext.startup.importer import patched_spec

        return patched_spec()


def install() -> None:
    if not any(hasattr(finder, "finds_fairseq") for finder in sys.meta_path):
        sys.meta_path.insert(0, FairseqFinder)
        if "fairseq" in sys.modules:  # reached through --user-dir, without the start-up hook
            from fairseq_ext.startup.importer import extend_fairseq

            extend_fairseq()
