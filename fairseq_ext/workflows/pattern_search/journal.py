"""`search.json`: what a search depends on, and every score so far. With it the search resumes."""

import json
from pathlib import Path
from typing import Any

from fairseq_ext.training.resume import differences
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.workflows.pattern_search.fitness import Fitness

FORMAT = 1
FILE_NAME = "search.json"


class Journal:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = folder / FILE_NAME, settings
        self.scores: dict[str, Fitness] = {}  # by path
        if not self.path.exists():
            return
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format_version"] > FORMAT:
                raise UserError(f"{self.path} was written by a newer fairseq-ext; upgrade it")
            changes = differences(stored["settings"], settings)
            self.scores = {path: Fitness(**fitness) for path, fitness in stored["scores"].items()}
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            raise UserError(f"{self.path} is damaged; choose another --out") from None
        if changes:
            raise UserError(
                f"{folder} holds a different search: {'; '.join(changes.values())}; undo that or choose another --out"
            )

    def add(self, path: str, fitness: Fitness) -> None:
        self.scores[path] = fitness
        scores = {path: fitness._asdict() for path, fitness in self.scores.items()}
        write_json(self.path, {"format_version": FORMAT, "settings": self.settings, "scores": scores})
