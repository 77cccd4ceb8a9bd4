"""A study's folder holds runs of one set of settings."""

import json
from pathlib import Path
from typing import Any

from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json


def pin(path: Path, settings: dict[str, Any]) -> None:
    """Record the settings, by the names that a user knows them by, or refuse others than those recorded."""
    before = json.loads(path.read_bytes()) if path.is_file() else settings
    for name, value in settings.items():
        if before.get(name) != value:
            raise UserError(
                f"{path.parent} holds runs with {name} {before.get(name)}, not {value}; undo that or choose another OUT"
            )
    write_json(path, settings)
