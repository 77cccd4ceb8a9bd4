"""Installs a copy of the start-up hook beside the package, so that starting Python does not import the package."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StartUpHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A copy, because hatch leaves a force-included file out of its usual place.
        self.folder = tempfile.TemporaryDirectory()
        copy = shutil.copy(Path(self.root, "fairseq_ext", "startup", "hook.py"), self.folder.name)
        build_data["force_include"][copy] = "_fairseq_ext_hook.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
