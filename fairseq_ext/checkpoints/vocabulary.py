"""A translation checkpoint carries its vocabularies and subword models, so one file is enough."""

from pathlib import Path

from fairseq_ext.checkpoints.store import Checkpoint, options, record
from fairseq_ext.corpus.codec import Codec
from fairseq_ext.corpus.folder import DataFolder
from fairseq_ext.utils.errors import UserError


def embed_codecs(state: Checkpoint, data: DataFolder) -> None:
    record(state)["codecs"] = [data.source_codec.to_state(), data.target_codec.to_state()]


def data_folder(state: Checkpoint, path: Path | str) -> DataFolder:
    """A data folder, opened in the direction that the checkpoint was trained in."""
    task = options(state, "task")
    return DataFolder(Path(path), task.get("source_lang"), task.get("target_lang"))


def codecs(state: Checkpoint, name: Path, data: Path | None = None) -> tuple[Codec, Codec]:
    """The source and target codec: the checkpoint's own, else those of `data`."""
    if stored := record(state).get("codecs"):
        return Codec.from_state(stored[0]), Codec.from_state(stored[1])
    if data is None:
        raise UserError(f"{name} carries no translation vocabulary; name its data folder with --data")
    folder = data_folder(state, data)
    return folder.source_codec, folder.target_codec
