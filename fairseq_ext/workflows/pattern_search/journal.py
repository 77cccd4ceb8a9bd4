"""A search's folder. `search.json` holds its settings and every score so far, with which it resumes."""

from pathlib import Path

from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.files import write_json
from fairseq_ext.workflows.folder import OutputFolder, Settings
from fairseq_ext.workflows.pattern_search.fitness import Fitness

FORMAT = 1
FILE_NAME = "search.json"


class Journal(OutputFolder):
    def __init__(self, folder: Path, settings: Settings) -> None:
        super().__init__(folder, "search", settings, settings_name=FILE_NAME)
        self.scores: dict[str, Fitness] = {}  # by path
        self.check()

    def outputs(self) -> list[Path]:
        return [path for path in self.path.glob("*") if not path.name.startswith(".")]

    def recorded_settings(self) -> Settings | None:
        if (stored := self.read_record()) is None:
            return None
        try:
            if stored["format_version"] > FORMAT:
                raise UserError(f"{self.settings_file} was written by a newer fairseq-ext; upgrade it")
            self.scores = {path: Fitness(**fitness) for path, fitness in stored["scores"].items()}
            return {**stored["settings"]}
        except (KeyError, TypeError, AttributeError):
            raise self.damaged() from None

    def record_settings(self) -> None:
        if self.scores:  # until then the folder is free for another search
            scores = {path: fitness._asdict() for path, fitness in self.scores.items()}
            write_json(
                self.settings_file, {"format_version": FORMAT, "settings": self.settings, "scores": scores}
            )

    def add(self, path: str, fitness: Fitness) -> None:
        self.scores[path] = fitness
        self.record_settings()
